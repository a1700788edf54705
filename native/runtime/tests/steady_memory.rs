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
    let [x, wide, narrow] = [[64, 96], [96, 512], [512, 96]].map(|shape| builder.parameter(DType::F32, &shape));
    let y = (0..3).fold(x, |x, _| x.matmul(wide).unary(Unary::Tanh).matmul(narrow));
    let function = builder.finish(&[y]).unwrap();
    let mut tensors = function
        .graph
        .parameters
        .iter()
        .map(|&ty| Buffer::from_bytes(Device::Cpu, ty, &vec![0x3c; ty.size()]).unwrap());
    let input = tensors.next().unwrap();
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("steady.excubecl");
    export(&function, &[None, tensors.next(), tensors.next()], &ExportOptions::default(), &path).unwrap();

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
