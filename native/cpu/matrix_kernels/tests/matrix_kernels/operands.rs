//! Random strided operands, and a way to run a plan under every condition that must not change its result.

use fastrand::Rng;

use excubecl_host::{Context, Input, Memory, Output, level_name, levels};
use excubecl_ir::{DType, Layout, Scalar, Type};

pub struct Tensor {
    pub ty: Type,
    pub values: Vec<f64>,
    memory: Memory,
}

impl Tensor {
    /// Rounds the values to `dtype`.
    pub fn new(dtype: DType, values: impl IntoIterator<Item = f64>) -> Tensor {
        let mut bytes = Vec::new();
        for value in values {
            let Scalar(bits) = Scalar::from_float(value, dtype);
            let is_encoded = dtype.is_narrow_float();
            let bits = if is_encoded { dtype.encode(f32::from_bits(bits as u32)).into() } else { bits };
            bytes.extend(&bits.to_le_bytes()[..dtype.size()]);
        }
        let values = decode(&bytes, dtype);
        Tensor { ty: Type::new(dtype, values.len()), values, memory: Memory::copy_of(&bytes).unwrap() }
    }

    /// Just long enough for `layout`, and NaN wherever a float type is not read through it.
    pub fn random(rng: &mut Rng, dtype: DType, layout: &Layout) -> Tensor {
        let mut values = vec![f64::NAN; layout.extent().unwrap().end];
        let moving = layout.select((0..layout.rank()).filter(|&axis| layout.strides[axis] != 0));
        let range = if dtype.is_float() { 2.0 } else { 200.0 };
        positions(&moving).into_iter().for_each(|at| values[at] = (rng.f64() - 0.5) * range);
        Tensor::new(dtype, values)
    }
}

fn decode(bytes: &[u8], dtype: DType) -> Vec<f64> {
    bytes.chunks(dtype.size()).map(|element| Scalar::read(element, dtype).to_float(dtype.lane())).collect()
}

pub fn positions(layout: &Layout) -> Vec<usize> {
    (0..layout.len()).map(|flat| layout.position(flat)).collect()
}

/// Mostly dense, but also transposed, gapped, reversed or overlapping. Only the `moving` axes get a stride.
pub fn random_layout(rng: &mut Rng, shape: &[usize], moving: impl Fn(usize) -> bool) -> Layout {
    let mut order: Vec<usize> = (0..shape.len()).rev().filter(|&axis| moving(axis)).collect();
    if rng.bool() {
        rng.shuffle(&mut order);
    }
    let mut layout = Layout::uniform(shape, rng.usize(..3));
    let mut stride = 1;
    for axis in order {
        match rng.usize(..16) {
            0 => stride += rng.usize(1..4),
            1 => stride = stride.div_ceil(3),
            _ => {}
        }
        layout.strides[axis] = stride as isize;
        if rng.usize(..12) == 0 {
            layout.strides[axis] *= -1;
            layout.offset += stride * (shape[axis] - 1);
        }
        stride *= shape[axis];
    }
    layout
}

/// Runs a kernel on each instruction set, and passes its name and result to `check`.
///
/// Asserts that the bits are the same with one thread and with several, and with inputs that are fixed or not.
pub fn run_everywhere(
    tensors: &[&Tensor],
    result: Type,
    run: impl Fn(&Context, &[Input], &[Output]),
    check: impl Fn(&str, &[f64]),
) {
    for &level in levels() {
        let results = [(1, false), (2, true), (1, true), (5, true)].map(|(threads, is_fixed)| {
            run_once(tensors, is_fixed, result, |inputs, outputs| run(&Context { level, threads }, inputs, outputs))
        });
        check(level_name(level), &decode(&results[0], result.dtype));
        assert!(results.iter().all(|other| *other == results[0]), "threads or fixed inputs changed the result");
    }
}

fn run_once(tensors: &[&Tensor], is_fixed: bool, result: Type, run: impl Fn(&[Input], &[Output])) -> Vec<u8> {
    let input = |at: usize| Input::new(&tensors[at].memory, is_fixed);
    let mut memory = Memory::copy_of(&vec![0xff; result.size() + 256]).unwrap();
    run(&(0..tensors.len()).map(input).collect::<Vec<_>>(), &[Output::new(&mut memory[..result.size()])]);
    assert!(memory[result.size()..].iter().all(|&byte| byte == 0xff), "it wrote past its output");
    memory[..result.size()].to_vec()
}
