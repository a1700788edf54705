//! Attention against an f64 reference.

use fastrand::Rng;

use excubecl_host::{Context, Input, Memory, Output};
use excubecl_ir::{Attention, Body, DType, Kernel, Lane, Layout, Precision, Scalar, Type};
use excubecl_matrix_kernels::AttentionPlan;

use crate::operands::{Tensor, positions, random_layout, run_everywhere};

fn reference(attention: &Attention, tensors: &[Tensor]) -> Vec<f64> {
    let [queries, keys, depth, width] = attention.sizes();
    let read = |(layout, tensor): (&Layout, &Tensor)| positions(layout).iter().map(|&at| tensor.values[at]).collect();
    let dense: Vec<Vec<f64>> = attention.layouts().zip(tensors).map(read).collect();
    let mut results = Vec::new();
    for (row, query) in dense[0].chunks(depth).enumerate() {
        let first_key = row / queries * keys;
        let score = |key: usize| {
            let dot: f64 = query.iter().zip(&dense[1][(first_key + key) * depth..]).map(|(a, b)| a * b).sum();
            dot * attention.scale.to_float(Lane::F32) + dense.get(3).map_or(0.0, |bias| bias[row * keys + key])
        };
        let scores: Vec<f64> = (0..keys).map(score).collect();
        let greatest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let weights: Vec<f64> = scores.iter().map(|score| (score - greatest).exp()).collect();
        let total: f64 = weights.iter().sum();
        let weighed = |key: usize, column| weights[key] * dense[2][(first_key + key) * width + column];
        results.extend((0..width).map(|column| (0..keys).map(|key| weighed(key, column)).sum::<f64>() / total));
    }
    results
}

fn check(layouts: &[Layout], tensors: &[Tensor], dtype: DType) {
    let [query, key, value] = [0, 1, 2].map(|input| layouts[input].clone());
    let scale = Scalar::from_float(0.4, DType::F32);
    let attention = Attention { query, key, value, bias: layouts.get(3).cloned(), scale };
    let expected = reference(&attention, tensors);
    let (inputs, result) =
        (tensors.iter().map(|tensor| tensor.ty).collect::<Vec<_>>(), Type::new(dtype, expected.len()));
    let plan = AttentionPlan::new(&attention, &inputs, &[result], Precision::Exact);
    let kernel = Kernel { inputs, outputs: vec![result], body: Body::Attention(Box::new(attention)) };
    kernel.verify().unwrap();
    // The values are at most 1, so a result is too, and bf16 rounds it by at most 2^-9.
    let tolerance = 1e-5 + if dtype == DType::BF16 { 1.0 / 512.0 } else { 0.0 };
    let compare = |level: &str, results: &[f64]| {
        for (at, (actual, expected)) in results.iter().zip(&expected).enumerate() {
            let is_close = (actual - expected).abs() <= tolerance || (actual.is_nan() && expected.is_nan());
            assert!(is_close, "{level}: {actual} at {at} should be {expected}, for {kernel:?}");
        }
    };
    let tensors: Vec<&Tensor> = tensors.iter().collect();
    run_everywhere(
        &tensors,
        result,
        // SAFETY: the kernel is valid, and the operands are made from its types.
        |context, inputs, outputs| unsafe { plan.run(context, inputs, outputs) }.unwrap(),
        compare,
    );
}

fn check_random(rng: &mut Rng, batch: &[usize], [queries, keys, depth, width]: [usize; 4]) {
    let matrices = [[queries, depth], [keys, depth], [keys, width], [queries, keys]];
    let (mut layouts, mut tensors) = (Vec::new(), Vec::new());
    for (input, matrix) in matrices.iter().enumerate().take(rng.usize(3..=4)) {
        let broadcast = rng.usize(..) & if input == 3 { usize::MAX } else { rng.usize(..2) };
        layouts.push(random_layout(rng, &[batch, matrix].concat(), |axis| broadcast >> axis & 1 == 0));
        let dtype = [DType::BF16, DType::F16, DType::F8E4M3].get(rng.usize(..12)).copied().unwrap_or(DType::F32);
        tensors.push(Tensor::random(rng, dtype, &layouts[input]));
    }
    check(&layouts, &tensors, if rng.usize(..4) == 0 { DType::BF16 } else { DType::F32 });
}

#[test]
fn any_strides_and_types_agree_with_the_reference() {
    let mut rng = Rng::with_seed(4);
    for _ in 0..300 {
        let batch: Vec<usize> = (0..rng.usize(..3)).map(|_| rng.usize(1..4)).collect();
        let sizes = [16, 70, 40, 40].map(|limit| rng.usize(1..=limit));
        check_random(&mut rng, &batch, sizes);
    }
}

#[test]
fn sizes_across_block_and_thread_boundaries_agree_with_the_reference() {
    let mut rng = Rng::with_seed(5);
    for sizes in [[128, 128, 32, 32], [400, 20, 8, 5], [30, 600, 16, 16], [1, 1000, 64, 64], [3, 257, 270, 70]] {
        for _ in 0..6 {
            check_random(&mut rng, &[2], sizes);
        }
    }
}

#[test]
fn masked_rows_are_finite_or_nan_as_in_a_plain_softmax() {
    const KEYS: usize = 603;
    let masks: [fn(usize) -> f64; 8] = [
        |_| f32::MIN.into(),
        |_| f64::NEG_INFINITY,
        |key| if key < 500 { f64::NEG_INFINITY } else { 0.0 },
        |key| if key < 500 { f32::MIN.into() } else { 0.0 },
        |key| if key > 2 { f64::NEG_INFINITY } else { 0.0 },
        |key| if key == 7 { f64::NAN } else { 0.0 },
        |key| if key == KEYS - 1 { f64::NAN } else { f64::NEG_INFINITY },
        |key| if key == 300 { f64::INFINITY } else { 0.0 },
    ];
    let mut rng = Rng::with_seed(6);
    for (batch, queries) in [(1, masks.len()), (masks.len(), 1)] {
        let shapes = [[queries, 16], [KEYS, 16], [KEYS, 8], [queries, KEYS]];
        let layouts = shapes.map(|[rows, columns]| Layout::contiguous(&[batch, rows, columns]));
        let mut tensors: Vec<_> =
            layouts[..3].iter().map(|layout| Tensor::random(&mut rng, DType::F32, layout)).collect();
        tensors.push(Tensor::new(DType::F32, masks.iter().flat_map(|mask| (0..KEYS).map(mask))));
        check(&layouts, &tensors, DType::F32);
    }
}

#[test]
fn a_broadcast_depth_beyond_any_memory_is_an_error() {
    let (deep, value) = (Layout::uniform(&[1, 1 << 50], 0), Layout::uniform(&[1, 1], 0));
    let scale = Scalar::from_float(1.0, DType::F32);
    let attention = Attention { query: deep.clone(), key: deep, value, bias: None, scale };
    let one = Type::new(DType::F32, 1);
    let plan = AttentionPlan::new(&attention, &[one; 3], &[one], Precision::Exact);
    Kernel { inputs: vec![one; 3], outputs: vec![one], body: Body::Attention(Box::new(attention)) }.verify().unwrap();
    let [input, mut output] = [(); 2].map(|()| Memory::zeroed(one.size()).unwrap());
    let inputs = [Input::new(&input, false); 3];
    // SAFETY: it gives up before it reads or writes an operand.
    assert!(unsafe { plan.run(&Context::serial(), &inputs, &[Output::new(&mut output)]) }.is_err());
}
