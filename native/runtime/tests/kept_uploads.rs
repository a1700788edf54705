//! A GPU's copies of host buffers are only a cache. It counts the whole process's, so it has one to itself.
#![cfg(all(feature = "jit", feature = "gpu", target_pointer_width = "64"))]

#[path = "../../gpu/tests/support/adapter.rs"]
mod adapter;

use excubecl_frontend::Builder;
use excubecl_ir::{DType, Reduction, Type};
use excubecl_runtime::jit::{self, Options};
use excubecl_runtime::{Buffer, Device, Error, MemoryStats};

const LEN: usize = 1 << 16;

#[test]
fn they_go_before_an_allocation_fails_and_come_back() {
    if !adapter::is_present(Device::gpu_count()) {
        return;
    }
    let (builder, device) = (Builder::new(), Device::Gpu(0));
    let function = builder.finish(&[builder.parameter(DType::F32, &[LEN]).reduce(Reduction::Sum, &[0])]).unwrap();
    let executable = jit::compile(function, Options { device, ..Options::default() }).unwrap().executable.clone();
    let ty = Type::new(DType::F32, LEN);
    let weights = Buffer::from_bytes(Device::Cpu, ty, bytemuck::cast_slice(&vec![1f32; LEN])).unwrap();
    let cached = || MemoryStats::all().iter().map(|stats| stats.cached_bytes).sum::<usize>();
    let run = || {
        let mut sum = [0; 4];
        executable.run(vec![weights.clone()]).unwrap()[0].read(&mut sum).unwrap();
        assert_eq!(f32::from_ne_bytes(sum), LEN as f32);
        cached()
    };
    assert_eq!([run(), run(), run()], [0, ty.size(), ty.size()]);

    // No GPU holds this many elements, and their pages are never touched.
    let huge = Type::new(DType::U8, 1 << 32);
    let refusal = Buffer::from_bytes(device, huge, &vec![0; huge.size()]).unwrap_err();
    assert_eq!((refusal, cached()), (Error::OutOfMemory { device, bytes: huge.size() }, 0));
    assert_eq!(run(), ty.size());
    drop(weights);
    assert_eq!(cached(), 0);
}
