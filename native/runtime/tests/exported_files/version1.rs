//! `version1.excubecl` was exported on x86-64 from [`model`], and is never written again. `version1.outputs` holds
//! its two outputs for [`inputs`], end to end. The C tests read both files too.

use excubecl_frontend::{Builder, Tensor};
use excubecl_ir::{Axis, DType, Function, Reduction, Routine, SortOutput, Type, Unary};
use excubecl_runtime::file::{DeviceKind, Exported, Port};
use excubecl_runtime::{Buffer, Device, jit};

use crate::{bytes_of, floats, kept, values_of};

const TOKENS: usize = 8;
const WIDTH: usize = 16;
const WORDS: usize = 10;

/// Embeds, attends, loops, branches, scatters, scans and sorts. The first two parameters are the file's inputs.
fn model() -> Function {
    let builder = Builder::new();
    let ids = builder.parameter(DType::S32, &[TOKENS]);
    let x = builder.parameter(DType::F32, &[TOKENS, WIDTH]);
    let table = builder.parameter(DType::F32, &[WORDS, WIDTH]);
    let weights = builder.parameter(DType::F32, &[WIDTH, WIDTH]);

    let embedded = table.take(ids, 0) + x;
    let scores = embedded.matmul(weights).matmul(embedded.transpose(&[1, 0])) * 0.25;
    let attended = softmax(scores).matmul(embedded);
    let trips = ids.reduce(Reduction::Max, &[0]);
    let state = builder.while_loop(
        &[builder.full(0.0, DType::S32, &[]), attended],
        |state| state[0].less(trips),
        |state| vec![state[0] + 1.0, (state[1].matmul(weights) * 0.5 + x).unary(Unary::Tanh)],
    );
    let is_large = x.reduce(Reduction::Max, &[0, 1]).greater(0.5);
    let y = builder.cond(is_large, || vec![softmax(state[1])], || vec![state[1]])[0];

    let ones = builder.full(1.0, DType::S32, &[TOKENS]);
    let counts = builder.full(0.0, DType::S32, &[WORDS]).scatter(ids.reshape(&[TOKENS, 1]), ones, &[0], true);
    let axis = Axis { outer: 1, len: WORDS, inner: 1 };
    let [totals] =
        builder.routine(Routine::Scan { reduction: Reduction::Sum, axis, reverse: false }, &[counts], [&[WORDS]]);
    let sort = Routine::Sort { axis, descending: true, keep: WORDS, output: SortOutput::Indices };
    let [order] = builder.routine(sort, &[totals], [&[WORDS]]);
    builder.finish(&[y, order]).unwrap()
}

fn softmax(x: Tensor) -> Tensor {
    let exponentials = (x - x.reduce_keeping(Reduction::Max, &[1])).unary(Unary::Exp);
    exponentials / exponentials.reduce_keeping(Reduction::Sum, &[1])
}

/// Multiples of a quarter around 0, which repeat after `period`.
fn pattern(len: usize, period: usize) -> Buffer {
    floats(&(0..len).map(|at| ((at % period) as f32 - (period / 2) as f32) / 4.0).collect::<Vec<_>>())
}

fn inputs() -> Vec<Buffer> {
    let ids: [i32; TOKENS] = std::array::from_fn(|at| (at * 3 % WORDS) as i32);
    let ids = Buffer::from_bytes(Device::Cpu, Type::new(DType::S32, TOKENS), bytemuck::cast_slice(&ids));
    vec![ids.unwrap(), pattern(TOKENS * WIDTH, 7)]
}

fn weights() -> Vec<Buffer> {
    vec![pattern(WORDS * WIDTH, 5), pattern(WIDTH * WIDTH, 3)]
}

fn assert_as_kept(results: &[Buffer]) {
    let expected = std::fs::read(kept("version1.outputs")).unwrap();
    let (y, order) = expected.split_at(4 * TOKENS * WIDTH);
    for (found, expected) in values_of(&results[0]).into_iter().zip(y.as_chunks().0) {
        let expected = f32::from_le_bytes(*expected);
        assert!((found - expected).abs() <= 1e-5, "{found} is not {expected}");
    }
    assert_eq!(bytes_of(&results[1]), order);
}

#[test]
fn it_runs_on_the_cpu() {
    let file = Exported::open(&kept("version1.excubecl")).unwrap();
    assert_eq!(file.manifest().plans().map(|plan| plan.device).collect::<Vec<_>>(), [DeviceKind::Cpu, DeviceKind::Gpu]);
    let loaded = file.load(Device::Cpu).unwrap();
    let entry = loaded.entry().unwrap();
    assert_eq!((file.version(), &entry.name[..]), (1, "main"));
    assert_eq!(entry.inputs, Port::numbered(&model().inputs[..2]));
    assert_eq!(entry.outputs, Port::numbered(&model().outputs));
    assert_as_kept(&entry.executable.run(inputs()).unwrap());
}

#[cfg(feature = "gpu")]
#[test]
fn it_runs_with_every_kernel_on_a_gpu() {
    if !crate::adapter::is_present(Device::gpu_count()) {
        return;
    }
    let device = Device::best_gpu().unwrap();
    let executable =
        Exported::open(&kept("version1.excubecl")).unwrap().load(device).unwrap().entries()[0].executable.clone();
    assert!((0..executable.program().kernels.len()).all(|kernel| executable.placement(kernel).device == device));
    assert_as_kept(&executable.run(inputs()).unwrap());
}

/// `version1_narrow.excubecl` has only a GPU plan, whose shader gives each element four bytes. It multiplies seven bf16
/// by f16 weights, and adds whether each product is positive to seven u8 in reverse.
#[cfg(feature = "gpu")]
#[test]
fn its_narrow_elements_are_read_and_written_at_their_own_size_on_a_gpu() {
    if !crate::adapter::is_present(Device::gpu_count()) {
        return;
    }
    let device = Device::best_gpu().unwrap();
    let file = Exported::open(&kept("version1_narrow.excubecl")).unwrap();
    let executable = file.load(device).unwrap().entries()[0].executable.clone();
    assert_eq!((file.version(), executable.placement(0).device), (1, device));

    let halves =
        |dtype: DType, values: [f32; 7]| values.map(|value| (dtype.encode(value) as u16).to_le_bytes()).concat();
    let buffer = |dtype, bytes: &[u8]| Buffer::from_bytes(Device::Cpu, Type::new(dtype, 7), bytes).unwrap();
    let x = buffer(DType::BF16, &halves(DType::BF16, [1.0, 2.0, 3.0, -4.0, -5.0, 6.0, -7.0]));
    let results = executable.run(vec![x, buffer(DType::U8, &[10, 20, 30, 40, 50, 60, 255])]).unwrap();
    assert_eq!(bytes_of(&results[0]), halves(DType::F16, [0.5, -2.0, 6.0, -1.0, 20.0, 48.0, -7.0]));
    assert_eq!(bytes_of(&results[1]), [0, 60, 51, 40, 31, 21, 10]);
}

#[test]
fn the_kept_outputs_are_those_of_the_unoptimised_graph() {
    let compiled = jit::compile(model(), jit::Options { optimize: false, ..Default::default() }).unwrap();
    let results = compiled.executable.run([inputs(), weights()].concat()).unwrap();
    assert_as_kept(&results);
}
