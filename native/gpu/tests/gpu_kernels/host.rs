//! What the host does for a device: checking it, submitting, binding and waiting.

use excubecl_frontend::{Builder, Tensor};
use excubecl_gpu::{Error, Gpu, GpuBuffer, GpuKernel, Limits, Nest, Probe, Read, enumerations};
use excubecl_ir::DType::{F32, S32, S64, U8};
use excubecl_ir::{Kernel, Precision, Reduction, Target, Type, Unary};

use crate::harness::{Check, TIGHT, Tolerance, download, floats, open, program};

const VECTOR: Type = Type { dtype: F32, len: 4 };

fn kernel(build: impl for<'b> Fn(&'b Builder) -> Tensor<'b>) -> Kernel {
    program(|b| vec![build(b)], Limits::PORTABLE.target()).kernels.remove(0)
}

fn increment(gpu: &Gpu) -> GpuKernel {
    gpu.prepare(&kernel(|b| b.parameter(F32, &[4]) + 1.0), Precision::Exact).unwrap()
}

/// Adds one so many times, through temporaries, as a run would.
fn count_up(gpu: &Gpu, increment: &GpuKernel, start: &GpuBuffer, steps: usize) -> GpuBuffer {
    let mut value = None;
    for step in 1..=steps {
        let next = if step < steps { gpu.allocate_temporary(VECTOR) } else { gpu.allocate(VECTOR) }.unwrap();
        gpu.launch(increment, &[value.as_ref().unwrap_or(start)], &[&next]).unwrap();
        value = Some(next);
    }
    value.unwrap()
}

fn zeros(gpu: &Gpu) -> GpuBuffer {
    gpu.upload(VECTOR, &[0; 16]).unwrap()
}

fn first(gpu: &Gpu, vector: &GpuBuffer) -> f32 {
    f32::from_le_bytes(download(gpu, vector).as_chunks().0[0])
}

fn check_on(gpu: Gpu, name: &str, tolerance: Tolerance) -> Check {
    Check { devices: vec![Box::leak(Box::new(gpu))], ..Check::new(name, tolerance) }
}

#[test]
fn work_that_the_driver_drops_is_an_error_and_not_stale_numbers() {
    for later_steps in [0, 1, 300] {
        let Some(gpu) = &open(Limits::WIDEST) else { return };
        let (increment, start) = (increment(gpu), zeros(gpu));
        assert_eq!(first(gpu, &count_up(gpu, &increment, &start, 2)), 2.0);
        let mut result = count_up(gpu, &increment, &start, 3);
        gpu.drop_queued_work();
        if later_steps > 0 {
            result = count_up(gpu, &increment, &result, later_steps);
        }
        let error = gpu.download(&result, &mut [0; 16]).unwrap_err();
        assert!(matches!(&error, Error::Lost(reason) if reason.contains("dropped")), "{error}");
        assert!(gpu.is_lost() && gpu.sync().is_err());
    }
}

#[test]
fn no_submission_holds_more_than_its_bound() {
    let cost = GpuKernel::new(&kernel(|b| b.parameter(F32, &[4]) + 1.0), TIGHT, Precision::Exact).unwrap().cost();
    let Some(gpu) = &open(Limits { submission_cost: 5 * cost, ..Limits::WIDEST }) else { return };
    let start = zeros(gpu);
    gpu.sync().unwrap();
    let before = gpu.usage().submissions;
    assert_eq!(first(gpu, &count_up(gpu, &increment(gpu), &start, 100)), 100.0);
    assert_eq!(gpu.usage().submissions - before, 20);
}

#[test]
fn a_kernel_too_long_for_one_submission_is_split() {
    let huge = kernel(|b| b.parameter(F32, &[4096, 4096]).matmul(b.parameter(F32, &[4096, 4096])));
    let huge = GpuKernel::new(&huge, Limits::PORTABLE, Precision::Exact).unwrap();
    assert!(huge.cost() >= 1 << 36);
    assert!(huge.cost() / huge.wgsl().count() as u64 <= Limits::PORTABLE.submission_cost);

    let Some(gpu) = open(Limits { submission_cost: 1 << 16, workgroups: 11, ..Limits::WIDEST }) else { return };
    let check = check_on(gpu, "split", Tolerance::Sum);
    for kernel in check.run(|b| {
        let product = b.parameter(F32, &[300, 40]).matmul(b.parameter(F32, &[40, 150]));
        vec![product, b.parameter(F32, &[90_001]) * 3.0, b.parameter(F32, &[700, 50]).reduce(Reduction::Sum, &[1])]
    }) {
        assert!(check.devices[0].prepare(&kernel, Precision::Exact).unwrap().wgsl().count() > 2);
    }
}

#[test]
fn the_parts_of_a_long_first_stage_share_no_submission() {
    let sum = kernel(|b| b.parameter(F32, &[1 << 18]).reduce(Reduction::Sum, &[0]));
    let cost = GpuKernel::new(&sum, Limits::PORTABLE, Precision::Exact).unwrap().cost();
    let Some(gpu) = &open(Limits { submission_cost: cost.div_ceil(4), ..Limits::WIDEST }) else { return };
    let ones = gpu.upload(sum.inputs[0], bytemuck::cast_slice(&vec![1f32; 1 << 18])).unwrap();
    let total = gpu.allocate(sum.outputs[0]).unwrap();
    gpu.sync().unwrap();
    let before = gpu.usage();
    gpu.launch(&gpu.prepare(&sum, Precision::Exact).unwrap(), &[&ones], &[&total]).unwrap();
    assert_eq!(first(gpu, &total), (1 << 18) as f32);
    let after = gpu.usage();
    assert_eq!((after.dispatches - before.dispatches, after.submissions - before.submissions), (5, 5));
}

/// Each has at most 2^32 multiply-adds, which a tiled product does well within one submission.
#[test]
fn kernels_that_are_slow_for_their_size_are_split_too() {
    let dispatches = |kernel| GpuKernel::new(&kernel, Limits::PORTABLE, Precision::Exact).unwrap().wgsl().count();
    let product = |dtype| kernel(|b| b.parameter(dtype, &[2048, 1024]).matmul(b.parameter(dtype, &[1024, 2048])));
    assert_eq!(dispatches(product(F32)), 1);
    assert!(dispatches(product(S32)) >= 8);

    let len = 1 << 24;
    let histogram =
        kernel(|b| b.parameter(F32, &[4]).scatter(b.parameter(S32, &[len, 1]), b.parameter(F32, &[len]), &[0], true));
    assert_eq!(dispatches(histogram), 2);
}

#[test]
fn a_loop_whose_puts_could_tear_an_element_is_no_shader() {
    for (dtype, puts, nests) in [(S32, 5, 1), (S64, 1, 1), (S64, 5, 0)] {
        let program = program(
            |b| {
                let (indices, updates) = (b.parameter(S32, &[puts, 1]), b.parameter(dtype, &[puts]));
                b.while_loop(
                    &[b.parameter(S32, &[]), b.parameter(dtype, &[9])],
                    |state| state[0].less(7.0),
                    |state| vec![state[0] + 1.0, state[1].scatter(indices + state[0], updates, &[0], false)],
                )
            },
            Limits::PORTABLE.target(),
        );
        assert_eq!(Nest::find_all(&program, Limits::PORTABLE).len(), nests, "{puts} of {dtype:?}");
    }
}

#[test]
fn a_wide_kernel_stays_within_the_29_buffers_of_metal() {
    let Some(gpu) = open(Limits::WIDEST) else { return };
    assert!(gpu.device().limits().max_buffers_and_acceleration_structures_per_shader_stage <= 29);
    let check = Check { target: Some(Target::CPU), ..check_on(gpu, "a wide sum", Tolerance::Exact) };
    for count in [28, 40] {
        let kernels =
            check.run(|b| vec![(1..count).fold(b.parameter(F32, &[9]), |sum, _| sum + b.parameter(F32, &[9]))]);
        assert_eq!(kernels[0].inputs.len(), count);
    }
}

#[test]
fn opening_a_lost_adapter_again_enumerates_again() {
    let Some(gpu) = open(Limits::PORTABLE) else { return };
    gpu.device().destroy();
    drop(gpu);
    let before = enumerations();
    let gpu = &open(Limits::PORTABLE).unwrap();
    assert!(enumerations() > before);
    assert_eq!(first(gpu, &count_up(gpu, &increment(gpu), &zeros(gpu), 1)), 1.0);
}

#[test]
fn many_dispatches_take_few_submissions_and_one_wait() {
    let Some(gpu) = &open(Limits::WIDEST) else { return };
    let (increment, before) = (increment(gpu), gpu.usage());
    assert_eq!(first(gpu, &count_up(gpu, &increment, &zeros(gpu), 600)), 600.0);
    let after = gpu.usage();
    assert_eq!(after.dispatches - before.dispatches, 600);
    assert_eq!((after.submissions - before.submissions, after.waits - before.waits), (3, 1));
}

#[test]
fn a_repeated_run_binds_only_a_result_that_is_new() {
    let Some(gpu) = &open(Limits::WIDEST) else { return };
    let (increment, start) = (increment(gpu), zeros(gpu));
    let run = || {
        let before = gpu.usage().bind_groups;
        let result = count_up(gpu, &increment, &start, 9);
        assert_eq!(first(gpu, &result), 9.0);
        (gpu.usage().bind_groups - before, result)
    };
    let [made, repeats @ ..] = [(); 3].map(|()| run().0);
    assert_eq!(repeats, [0, 0]);
    let held = [run(), run(), run()];
    assert_eq!(held.each_ref().map(|(groups, _)| *groups), [0, 1, 1]);

    // Groups go with their buffers, which they would otherwise keep alive.
    drop(held);
    gpu.trim().unwrap();
    assert_eq!(run().0, made);
}

#[test]
fn shaders_that_were_compiled_ahead_are_not_compiled_at_launch() {
    let Some(gpu) = &open(Limits::WIDEST) else { return };
    let ops = [Unary::Exp, Unary::Abs, Unary::Floor, Unary::Exp];
    let kernels = ops.map(|op| gpu.prepare(&kernel(|b| b.parameter(F32, &[4]).unary(op)), Precision::Exact).unwrap());
    let before = gpu.usage().shaders_compiled;
    gpu.compile_shaders(&kernels);
    assert_eq!(gpu.usage().shaders_compiled, before + 3);
    let results = kernels.map(|kernel| first(gpu, &count_up(gpu, &kernel, &zeros(gpu), 1)));
    assert_eq!((results, gpu.usage().shaders_compiled), ([1.0, 0.0, 0.0, 1.0], before + 3));
}

#[test]
fn parts_of_several_buffers_are_read_with_one_wait() {
    let Some(gpu) = &open(TIGHT) else { return };
    let bytes: Vec<u8> = (0..40_001u32).map(|at| (at % 251) as u8).collect();
    let buffer = &gpu.upload(Type::new(U8, bytes.len()), &bytes).unwrap();
    let ranges = [0..1, 5..5, 3..10, 16_383..16_386, 7..40_001, 40_000..40_001];
    let mut parts = ranges.clone().map(|range| vec![0; range.len()]);
    let before = gpu.usage().waits;
    gpu.read(ranges.iter().zip(&mut parts).map(|(range, bytes)| Read { buffer, offset: range.start, bytes })).unwrap();
    assert_eq!(gpu.usage().waits, before + 1);
    assert_eq!(parts, ranges.map(|range| bytes[range].to_vec()));
    assert!(matches!(gpu.read([Read { buffer, offset: 40_000, bytes: &mut [0; 2] }]), Err(Error::Invalid(_))));
}

#[test]
fn the_adapter_passes_its_self_check() {
    let Some(gpu) = open(Limits::WIDEST) else { return };
    assert_eq!(gpu.failed_features(), [""; 0]);
}

#[test]
fn a_feature_that_loses_the_device_is_left_unused_on_a_new_one() {
    let Some(sound) = open(Limits::WIDEST) else { return };
    let is_dropped = |gpu: &Gpu| {
        let vector = zeros(gpu);
        gpu.drop_queued_work();
        gpu.download(&vector, &mut [0; 16]).map(|()| true)
    };
    let mut probes = Probe::ALL.to_vec();
    probes.iter_mut().find(|probe| probe.feature == "nans").unwrap().passes = is_dropped;
    let gpu = &Gpu::open_checking(0, Limits::WIDEST, &probes).unwrap();
    assert_eq!((gpu.failed_features(), gpu.limits()), (&["nans"][..], Limits { nans: false, ..sound.limits() }));
    assert_eq!(first(gpu, &count_up(gpu, &increment(gpu), &zeros(gpu), 2)), 2.0);
}

#[test]
fn a_feature_that_fails_its_check_is_left_unused() {
    let Some(sound) = open(Limits::WIDEST) else { return };
    let probe = |feature| *Probe::ALL.iter().find(|probe| probe.feature == feature).unwrap();
    let probes = [
        Probe { passes: |_| Err(Error::Driver("it refused the shader".into())), ..probe("subgroups") },
        Probe { passes: |_| Ok(false), ..probe("nans") },
    ];
    let gpu = Gpu::open_checking(0, Limits::WIDEST, &probes).unwrap();
    assert_eq!(gpu.failed_features(), &["subgroups", "nans"][usize::from(!sound.limits().subgroups)..]);
    assert_eq!(gpu.limits(), Limits { subgroups: false, nans: false, ..sound.limits() });

    let sums = check_on(gpu, "without features", Tolerance::Sum);
    let gpu = sums.devices[0];
    let wgsl = |gpu: &Gpu, kernel| gpu.prepare(kernel, Precision::Exact).unwrap().listing();
    let kernels = sums.run(|b| vec![b.parameter(F32, &[40, 50]).reduce(Reduction::Sum, &[1])]);
    assert!(!wgsl(gpu, &kernels[0]).contains("subgroup"));

    let values = [0.0, -0.0, 1.5, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    let (left, right): (Vec<_>, Vec<_>) = values.iter().flat_map(|&a| values.map(|b| (a, b))).unzip();
    let arithmetic = Check { tolerance: Tolerance::Exact, ..sums }.with(vec![floats(left), floats(right)]);
    let kernels = arithmetic.run(|builder| {
        let [a, b] = [0, 1].map(|_| builder.parameter(F32, &[36]));
        vec![a + b, a - b, a * b, a / b]
    });
    assert_ne!(wgsl(gpu, &kernels[0]), wgsl(&sound, &kernels[0]));
}
