//! Buffers, shader reuse, stored kernels and failures.

use excubecl_frontend::{Builder, Tensor};
use excubecl_gpu::{Error, Gpu, GpuKernel, Limits, adapter_count};
use excubecl_ir::DType::{self, F32, F64, S32};
use excubecl_ir::Precision::Exact;
use excubecl_ir::{Axis, Kernel, Reduction, Routine, SortOutput, Type, Unary};
use fastrand::Rng;

use crate::harness::{TIGHT, download, floats, open, program, random, stored, upload};

fn kernel(build: impl for<'b> Fn(&'b Builder) -> Tensor<'b>) -> Kernel {
    program(|b| vec![build(b)], Limits::PORTABLE.target()).kernels.remove(0)
}

fn doubling(len: usize) -> Kernel {
    kernel(|b| b.parameter(F32, &[len]) * 2.0)
}

fn double(gpu: &Gpu, kernel: &GpuKernel, values: &[f32]) -> Result<Vec<u8>, Error> {
    let ty = Type::new(F32, values.len());
    let (input, output) = (gpu.upload(ty, bytemuck::cast_slice(values))?, gpu.allocate(ty)?);
    gpu.launch(kernel, &[&input], &[&output])?;
    let mut bytes = vec![0; ty.size()];
    gpu.download(&output, &mut bytes).map(|()| bytes)
}

#[test]
fn every_type_survives_upload_copy_and_download() {
    let Some(gpu) = open(TIGHT) else { return };
    for (dtype, len) in DType::ALL.into_iter().flat_map(|dtype| [0, 1, 9001].map(|len| (dtype, len))) {
        let ty = Type::new(dtype, len);
        let bytes = random(&mut Rng::with_seed(1), ty);
        let original = gpu.upload(ty, &bytes).unwrap();
        let copy = gpu.copy(&original).unwrap();
        gpu.write(&original, &vec![0; bytes.len()]).unwrap();
        assert_eq!(download(&gpu, &copy), bytes, "{ty:?}");
        assert_eq!(gpu.usage().live_bytes, 2 * copy.size());
    }
    assert_eq!(gpu.usage().live_bytes, 0);
}

#[test]
fn a_general_op_on_a_new_shape_compiles_no_shader() {
    let Some(gpu) = open(Limits::WIDEST) else { return };
    let run_ops = |[a, b, c]: [usize; 3]| {
        let axis = Axis { outer: a, len: b, inner: c };
        let sort = Routine::Sort { axis, descending: a > 2, keep: b, output: SortOutput::Values };
        let kernels = [
            kernel(|builder| builder.parameter(F32, &[a, b, c]).unary(Unary::Exp)),
            kernel(|builder| builder.parameter(F32, &[a, b, c]) + (a + 1) as f64),
            kernel(|builder| builder.parameter(F32, &[a, b, c]) + builder.parameter(F32, &[b, 1])),
            kernel(|builder| builder.parameter(F32, &[a, b, c]).transpose(&[2, 1, 0])),
            kernel(|builder| builder.parameter(F32, &[a, b, c]).reduce(Reduction::Sum, &[a % 3])),
            kernel(|builder| builder.parameter(F32, &[a, b, c]).take(builder.parameter(S32, &[a + 1]), 1)),
            kernel(|builder| {
                builder.parameter(F32, &[a + 20, b + 20]).matmul(builder.parameter(F32, &[b + 20, c + 20]))
            }),
            kernel(|builder| builder.routine(sort.clone(), &[builder.parameter(F32, &[a, b, c])], [&[a, b, c]])[0]),
        ];
        for kernel in kernels {
            let values =
                |types: &[Type]| types.iter().map(|&ty| random(&mut Rng::with_seed(1), ty)).collect::<Vec<_>>();
            let [inputs, outputs] = [&kernel.inputs, &kernel.outputs].map(|types| upload(&gpu, types, &values(types)));
            gpu.launch(
                &gpu.prepare_general(&kernel, Exact).unwrap(),
                &Vec::from_iter(&inputs),
                &Vec::from_iter(&outputs),
            )
            .unwrap();
        }
        gpu.usage().shaders_compiled
    };
    let compiled = run_ops([2, 3, 5]);
    for shape in [[4, 8, 16], [3, 17, 31], [7, 100, 2], [2, 2, 2], [8, 256, 64], [3, 301, 417]] {
        assert_eq!(run_ops(shape), compiled, "{shape:?}");
    }
}

#[test]
fn a_kernel_planned_without_a_device_can_be_stored_and_launched() {
    let planned = GpuKernel::new(&doubling(5000), TIGHT, Exact).unwrap();
    assert!(planned.wgsl().all(|source| source.contains("@compute")));
    let bytes = postcard::to_stdvec(&planned).unwrap();
    let Some(gpu) = open(Limits::WIDEST) else { return };
    let doubled = double(&gpu, &postcard::from_bytes(&bytes).unwrap(), &[1.5; 5000]);
    assert_eq!(doubled.unwrap(), stored(&floats([3.0; 5000]), F32));
}

#[test]
fn threads_share_a_device() {
    let Some(gpu) = &open(Limits::WIDEST) else { return };
    let kernel = &gpu.prepare(&doubling(3), Exact).unwrap();
    std::thread::scope(|scope| {
        for thread in 0..4 {
            scope.spawn(move || {
                for value in (0..30).map(|round| (thread * 100 + round) as f32) {
                    assert_eq!(double(gpu, kernel, &[value; 3]).unwrap(), stored(&floats([2.0 * value; 3]), F32));
                }
            });
        }
    });
}

#[test]
fn what_cannot_be_computed_is_refused_with_a_reason() {
    let refusal = |kernel| GpuKernel::new(&kernel, Limits::PORTABLE, Exact).unwrap_err().to_string();
    assert!(refusal(kernel(|b| b.parameter(F64, &[4]).unary(Unary::Exp))).contains("f64"));
    assert!(refusal(kernel(|b| b.parameter(F32, &[1 << 30]).reduce(Reduction::Sum, &[0]))).contains("buffers"));
    assert!(refusal(kernel(|b| b.iota(F32, &[1 << 40], None).reduce(Reduction::Sum, &[0]))).contains("32 bits"));
}

#[test]
fn misuse_and_exhaustion_are_errors_that_leave_the_device_working() {
    let (Some(gpu), Some(other)) = (open(Limits::WIDEST), open(Limits::WIDEST)) else { return };
    let count = adapter_count();
    assert_eq!(Gpu::open(count, Limits::WIDEST).err(), Some(Error::NoSuchAdapter { index: count, count }));
    assert_eq!(gpu.allocate(Type::new(F32, 1 << 40)).err(), Some(Error::OutOfMemory));
    assert!(matches!(gpu.upload(Type::new(F32, 2), &[0; 7]), Err(Error::Invalid(_))));
    let kernel = gpu.prepare(&doubling(2), Exact).unwrap();
    assert!(matches!(double(&gpu, &kernel, &[1.0; 3]), Err(Error::Invalid(_))));
    assert!(matches!(gpu.copy(&other.allocate(Type::new(F32, 2)).unwrap()), Err(Error::Invalid(_))));
    assert_eq!(double(&gpu, &kernel, &[1.0; 2]).unwrap(), stored(&floats([2.0; 2]), F32));
}

#[test]
fn a_lost_device_is_an_error_and_can_be_opened_again() {
    let Some(gpu) = open(Limits::WIDEST) else { return };
    let kernel = gpu.prepare(&doubling(2), Exact).unwrap();
    let buffer = gpu.upload(Type::new(F32, 2), &[0; 8]).unwrap();
    gpu.device().destroy();
    assert!(matches!(gpu.download(&buffer, &mut [0; 8]), Err(Error::Lost(_))));
    assert!(gpu.is_lost() && matches!(double(&gpu, &kernel, &[1.0; 2]), Err(Error::Lost(_))));
    let reopened = open(Limits::WIDEST).unwrap();
    assert_eq!(double(&reopened, &kernel, &[1.0; 2]).unwrap(), stored(&floats([2.0; 2]), F32));
}

#[test]
fn subgroups_are_used_only_where_the_limits_allow() {
    let sum = kernel(|b| b.parameter(F32, &[40, 50]).reduce(Reduction::Sum, &[1]));
    let shuffles =
        |limits| GpuKernel::new(&sum, limits, Exact).unwrap().wgsl().any(|source| source.contains("subgroupShuffle"));
    assert!(shuffles(Limits::WIDEST) && !shuffles(Limits::PORTABLE));
}
