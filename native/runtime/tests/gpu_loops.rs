//! Loops on small values run on a GPU as one kernel, with the bits of their launches and few waits.
//!
//! The counters are the whole process's, so its tests take turns.
#![cfg(all(feature = "jit", feature = "gpu"))]

#[path = "../../gpu/tests/support/adapter.rs"]
mod adapter;

use std::sync::Arc;

use excubecl_frontend::{Builder, Tensor};
use excubecl_ir::DType::{F32, S32, U32, U64};
use excubecl_ir::{Binary, Reduction, Unary};
use excubecl_runtime::jit::{Compiled, Options};
use excubecl_runtime::{Buffer, Device, Executable, GpuStats, Run, Status};
use parking_lot::{Mutex, MutexGuard};

const GPU: Device = Device::Gpu(0);

fn turn() -> Option<MutexGuard<'static, ()>> {
    static TURN: Mutex<()> = Mutex::new(());
    adapter::is_present(Device::gpu_count()).then(|| TURN.lock())
}

fn compile(device: Device, build: impl for<'b> Fn(&'b Builder) -> Vec<Tensor<'b>>) -> Arc<Executable> {
    let builder = Builder::new();
    let function = builder.finish(&build(&builder)).unwrap();
    Compiled::new(function.into(), Options { device, ..Options::default() }).unwrap().executable
}

fn start(executable: &Arc<Executable>, arguments: &[&[u32]]) -> Run {
    let buffer = |(ty, words): (_, &&[u32])| Buffer::from_bytes(Device::Cpu, ty, bytemuck::cast_slice(words)).unwrap();
    Run::new(executable.clone(), executable.parameter_types().zip(arguments).map(buffer)).unwrap()
}

/// The results' words, and how often the host waited for the device to get there.
fn finish(mut run: Run) -> (Vec<Vec<u32>>, usize) {
    let before = GpuStats::total().waits;
    let results = run.finish().unwrap();
    let waits = GpuStats::total().waits - before;
    let read = |result: &Buffer| {
        let mut words = vec![0; result.ty().size() / 4];
        result.read(bytemuck::cast_slice_mut(&mut words)).map(|()| words).unwrap()
    };
    (results.iter().map(read).collect(), waits)
}

/// The number of steps that take each of `1..=last` to 1, in all.
fn collatz(b: &Builder) -> Vec<Tensor<'_>> {
    let (last, zero) = (b.parameter(U32, &[]), b.full(0.0, U32, &[]));
    let descend = |start, steps| {
        b.while_loop(
            &[start, steps],
            |state| state[0].greater(1.0),
            |state| {
                let is_odd = state[0].binary(Binary::BitwiseAnd, 1.0).predicate();
                let next =
                    b.cond(is_odd, || vec![state[0] * 3.0 + 1.0], || vec![state[0].binary(Binary::RightShift, 1.0)]);
                vec![next[0], state[1] + 1.0]
            },
        )[1]
    };
    let state = b.while_loop(
        &[zero, zero],
        |state| state[0].less(last),
        |state| vec![state[0] + 1.0, descend(state[0] + 1.0, state[1])],
    );
    vec![state[1]]
}

#[test]
fn a_nest_with_branches_waits_seldom_on_the_gpu() {
    let Some(_turn) = turn() else { return };
    let (expected, _) = finish(start(&compile(Device::Cpu, collatz), &[&[300]]));
    let (found, waits) = finish(start(&compile(GPU, collatz), &[&[300]]));
    assert_eq!((&found, expected[0][0] > 10_000), (&expected, true));
    // Step by step it would wait twice for each trip. More than one dispatch shows that it can go on from a pause.
    assert!((2..expected[0][0] as usize / 200).contains(&waits), "{waits} waits");
    assert_eq!(finish(start(&compile(GPU, collatz), &[&[0]])).0, [[0]]);
}

/// Products, reductions, a scatter and an update in place, on state that moves and is swapped.
fn churn(b: &Builder, history: usize) -> Vec<Tensor<'_>> {
    let (trips, matrix, vector) = (b.parameter(S32, &[]), b.parameter(F32, &[12, 12]), b.parameter(F32, &[12, 1]));
    let table: Vec<u8> = (0..12).flat_map(|at| (at as f32 * 0.3).to_le_bytes()).collect();
    let initial = [b.full(0.0, S32, &[]), vector, vector * 0.5, b.full(0.0, F32, &[history]), b.full(0.0, S32, &[7])];
    b.while_loop(
        &initial,
        |state| state[0].less(trips),
        |state| {
            let (trip, newer, older) = (state[0], state[1], state[2]);
            let next = (matrix.matmul(newer) + older + b.literal(table.clone(), F32, &[12, 1])).unary(Unary::Sin);
            let size = (next * next).reduce(Reduction::Sum, &[0]);
            let bins = (next * 3.0 + 3.5).cast(S32);
            let counts = state[4].scatter(bins, b.full(1.0, S32, &[12]), &[0], true);
            vec![trip + 1.0, next, newer, state[3].place(&[trip], size), counts]
        },
    )
}

#[test]
fn a_loop_gives_the_bits_of_its_launches_on_the_gpu() {
    let Some(_turn) = turn() else { return };
    let numbers: Vec<_> = (0..144).map(|at| (at as f32).cos().to_bits()).collect();
    // The larger history does not fit shared memory, and would be too much to copy in each trip.
    for history in [150, 100_000] {
        let executable = compile(GPU, |b| churn(b, history));
        let run = || start(&executable, &[&[150], &numbers, &numbers[..12]]);
        let mut launching = run();
        launching.avoid_loop_kernels();
        let ((expected, _), before) = (finish(launching), GpuStats::total().dispatches);
        let (found, _) = finish(run());
        let dispatches = GpuStats::total().dispatches - before;
        assert_eq!((found[4].iter().sum::<u32>(), &found), (150 * 12, &expected));
        assert!(dispatches < 40, "{dispatches} dispatches");
    }
}

/// Mesa's software driver ends a shader's loops after 65,535 iterations in all.
#[test]
fn many_trips_with_inner_loops_are_all_taken_on_the_gpu() {
    let Some(_turn) = turn() else { return };
    let executable = compile(GPU, |b| {
        let (limit, ones) = (b.parameter(U32, &[]), b.parameter(U32, &[4000]));
        let add = |state: &[_]| -> Vec<Tensor> { vec![state[0] + ones.min(state[0]).reduce(Reduction::Sum, &[0])] };
        b.while_loop(&[b.full(1.0, U32, &[])], |state| state[0].less(limit), add)
    });
    assert_eq!(finish(start(&executable, &[&[12_000_000], &[1; 4000]])).0, [[12_000_001]]);
}

#[test]
fn an_endless_loop_pauses_and_can_be_dropped_on_the_gpu() {
    let Some(_turn) = turn() else { return };
    let executable = compile(GPU, |b| {
        let (trips, zero) = (b.parameter(U64, &[]), b.full(0.0, U64, &[]));
        let next = |state: &[_]| -> Vec<Tensor> { vec![state[0] + 1.0, state[1] * 3.0 + state[0]] };
        vec![b.while_loop(&[zero, zero], |state| state[0].less(trips), next)[1]]
    });
    // The low word of this count is 5, and the high one must not be forgotten.
    let mut run = start(&executable, &[&[5, 1 << 20]]);
    (0..3).for_each(|_| assert!(matches!(run.resume().unwrap(), Status::Paused)));
    drop(run);
    assert_eq!(finish(start(&executable, &[&[5, 0]])).0, [[58, 0]]);
}
