//! Seeded views, reductions and products that are large enough for the vectorised, tiled and cut forms.
//! `EXCUBECL_GRAPHS` sets how many to try.

use excubecl_frontend::{Builder, Tensor};
use excubecl_ir::DType::{self, F32, S32, S64};
use excubecl_ir::Reduction;
use fastrand::Rng;

use crate::harness::{Check, Tolerance};

/// A tensor of this shape that is stored in another order, in part, backwards or only once along some axes.
fn view<'b>(b: &'b Builder, rng: &mut Rng, dtype: DType, shape: &[usize]) -> Tensor<'b> {
    let mut order: Vec<_> = (0..shape.len()).collect();
    if rng.bool() {
        rng.shuffle(&mut order);
    }
    let sizes: Vec<_> = order.iter().map(|&axis| if rng.u8(0..7) == 0 { 1 } else { shape[axis] }).collect();
    let starts: Vec<_> = sizes.iter().map(|_| [0, 0, 0, 0, 1, 4][rng.usize(0..6)]).collect();
    let stored: Vec<_> = sizes.iter().zip(&starts).map(|(size, start)| size + start).collect();
    let mut x = b.parameter(dtype, &stored).slice(&starts, &sizes, &vec![1; shape.len()]);
    let axis = rng.usize(0..shape.len());
    match rng.u8(0..6) {
        0 => x = x.reverse(&[axis]),
        1 => x = x.take(b.parameter(S32, &[sizes[axis]]), axis),
        _ => {}
    }
    let back: Vec<_> = (0..shape.len()).filter_map(|axis| order.iter().position(|&at| at == axis)).collect();
    x.transpose(&back).broadcast(shape)
}

fn graph<'b>(b: &'b Builder, rng: &mut Rng) -> Vec<Tensor<'b>> {
    let mut shape: Vec<usize> = (0..2).map(|_| [2, 3, 8, 16, 20, 33, 64, 100][rng.usize(0..8)]).collect();
    let last = (70_000 / (shape[0] * shape[1]) + 1).next_multiple_of([1, 4, 16][rng.usize(0..3)]);
    shape.insert(rng.usize(0..3), last);
    let dtype = [F32, F32, S32, S64][rng.usize(0..4)];
    let (x, y) = (view(b, rng, dtype, &shape), view(b, rng, dtype, &shape));
    let axes = [&[0][..], &[1], &[2], &[0, 1], &[0, 2], &[1, 2], &[0, 1, 2]][rng.usize(0..7)];
    let squares = x * x + y * y;
    match rng.u8(0..5) {
        0 => vec![squares, (x - y).transpose(&[2, 0, 1])],
        1 => vec![squares.reduce(Reduction::Sum, axes), x.reduce(Reduction::Min, axes)],
        2 => vec![y - squares.reduce_keeping(Reduction::Max, axes)],
        3 => vec![b.concatenate(&[x, squares], axes[0])],
        _ => {
            let columns = [1, 4, 9, 40][rng.usize(0..4)];
            let product = x.cast(F32).matmul(view(b, rng, F32, &[shape[0], shape[2], columns]));
            vec![product + view(b, rng, F32, &product.shape())]
        }
    }
}

#[test]
fn random_shapes_match() {
    let count = std::env::var("EXCUBECL_GRAPHS").map_or(20, |count| count.parse().expect("a number"));
    for seed in 0..count {
        let mut check = Check::new(format!("seed {seed}"), Tolerance::Sum);
        check.devices = check.devices.into_iter().skip(seed as usize % 2).take(1).collect();
        check.run(|b| graph(b, &mut Rng::with_seed(seed)));
    }
}
