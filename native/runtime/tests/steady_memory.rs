//! After its first run, an exported program that works on the caller's memory allocates no tensors, even after a
//! pause. It watches the whole process, so it has one to itself.
#![cfg(feature = "jit")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use excubecl_frontend::Builder;
use excubecl_ir::{DType, Unary};
use excubecl_runtime::file::{ExportOptions, Exported, export};
use excubecl_runtime::{Buffer, Device, KeepPooled, MemoryStats};

static LARGEST: AtomicUsize = AtomicUsize::new(0);

struct Watched;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.fetch_max(layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watched = Watched;

#[test]
fn later_runs_allocate_no_tensors() {
    // A helper thread gets its scratch memory whenever it first joins in.
    excubecl_runtime::set_thread_count(1);
    let builder = Builder::new();
    // Packed, a weight is as large as a temporary, whose block it must not take.
    let [x, weights @ ..] = [(); 6].map(|()| builder.parameter(DType::F32, &[192, 192]));
    let y = weights.into_iter().fold(x, |x, weight| x.matmul(weight).unary(Unary::Tanh));
    let function = builder.finish(&[y]).unwrap();
    let ty = function.graph.parameters[0];
    let filled = |byte| Buffer::from_bytes(Device::Cpu, ty, &vec![byte; ty.size()]).unwrap();
    let (input, frozen) =
        (filled(0x3c), [0, 0x37, 0x38, 0x39, 0x3a, 0x3b].map(|byte| (byte > 0).then(|| filled(byte))));
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("steady.excubecl");
    export(&function, &frozen, &ExportOptions::default(), &path).unwrap();

    let (executable, _kept) =
        (Exported::open(&path).unwrap().load(Device::Cpu).unwrap().executable, KeepPooled::default());
    let mut output = vec![0f32; input.ty().len];
    let mut run = || {
        executable.run_into(vec![input.clone()], &mut [Some(bytemuck::cast_slice_mut(&mut output))]).unwrap();
        MemoryStats::all()
    };
    let after_the_first = run();
    LARGEST.store(0, Relaxed);
    assert_eq!(run(), after_the_first);
    // The pool would by now have given idle blocks back.
    std::thread::sleep(std::time::Duration::from_millis(4500));
    assert_eq!(MemoryStats::all(), after_the_first);
    assert_eq!(run(), after_the_first);
    assert!(LARGEST.load(Relaxed) < 2048, "{LARGEST:?} bytes were allocated at once");
}
