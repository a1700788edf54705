//! After its first run, an exported program that works on the caller's memory allocates no tensors and no working
//! memory: not on another thread, nor after a pause. It watches the whole process, so it has one to itself.
#![cfg(feature = "jit")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use excubecl_cpu::{Scratch, memory_stats, release_scratch};
use excubecl_frontend::{Builder, Conv, Tensor};
use excubecl_ir::{Axis, DType, Decomposition, Matrices, Reduction, Routine, SortOutput, Unary};
use excubecl_runtime::file::{ExportOptions, Exported, export};
use excubecl_runtime::{Buffer, Context, Device, KeepPooled};

const THREADS: usize = 4;
const SIZE: usize = 192;
/// Lists of a run's slots and of a block's offsets are still allocated.
const MAX_BOOKKEEPING: usize = 4096;

static LARGEST: AtomicUsize = AtomicUsize::new(0);

struct Watched;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.fetch_max(layout.size(), Relaxed);
        // SAFETY: the system's allocator has the same contract.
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
    excubecl_runtime::set_thread_count(THREADS);
    let _kept = KeepPooled::default();
    a_program_repeats_in_the_same_memory();
    helpers_that_missed_the_first_run_find_their_memory();
}

/// Every kind of kernel, with temporaries from one element up.
fn model<'b>(x: Tensor<'b>, weights: [Tensor<'b>; 5]) -> Tensor<'b> {
    let (builder, square) = (x.builder(), &[SIZE, SIZE][..]);
    // Packed, a weight is as large as a temporary, whose block it must not take.
    let x = weights.into_iter().fold(x, |x, weight| x.matmul(weight).unary(Unary::Tanh));
    let filters = weights[0].reshape(&[64, 64, 3, 3]);
    let image = x.reshape(&[1, 64, 24, 24]).conv(filters, &Conv::plain(2), DType::F32);
    let x = x * image.reduce(Reduction::Max, &[0, 1, 2, 3]).unary(Unary::Tanh).broadcast(square);
    let [x] = builder.routine(Routine::Fft { rows: SIZE, len: SIZE / 2, inverse: false }, &[x], [square]);
    let axis = Axis { outer: SIZE, len: SIZE, inner: 1 };
    let sort = Routine::Sort { axis, descending: false, keep: SIZE, output: SortOutput::Values };
    let [x] = builder.routine(sort, &[x], [square]);
    let eigh = Routine::Decompose(Decomposition::Eigh, Matrices { batch: 4, rows: 96, columns: 96, complex: false });
    builder.routine(eigh, &[x], [&[4, 96], square])[1]
}

fn a_program_repeats_in_the_same_memory() {
    let builder = Builder::new();
    let [x, weights @ ..] = [(); 6].map(|()| builder.parameter(DType::F32, &[SIZE, SIZE]));
    let function = builder.finish(&[model(x, weights)]).unwrap();
    let ty = function.graph.parameters[0];
    let filled = |byte| Buffer::from_bytes(Device::Cpu, ty, &vec![byte; ty.size()]).unwrap();
    let (input, frozen) =
        (filled(0x3c), [0, 0x37, 0x38, 0x39, 0x3a, 0x3b].map(|byte| (byte > 0).then(|| filled(byte))));
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("steady.excubecl");
    export(&function, &frozen, &ExportOptions::default(), &path).unwrap();

    let executable = Exported::open(&path).unwrap().load(Device::Cpu).unwrap().entries()[0].executable.clone();
    let mut output = vec![0f32; input.ty().len];
    let mut run = || {
        executable.run_into(vec![input.clone()], &mut [Some(bytemuck::cast_slice_mut(&mut output))]).unwrap();
        memory_stats().allocations
    };
    let after_the_first = run();
    LARGEST.store(0, Relaxed);
    for _ in 0..20 {
        assert_eq!(std::thread::scope(|scope| scope.spawn(&mut run).join().unwrap()), after_the_first);
    }
    // The pool would by now have given idle blocks back.
    std::thread::sleep(Duration::from_millis(4500));
    assert_eq!(run(), after_the_first);
    assert!(LARGEST.load(Relaxed) <= MAX_BOOKKEEPING, "{LARGEST:?} bytes were allocated at once");
}

fn helpers_that_missed_the_first_run_find_their_memory() {
    let take = || [100, 900_000, 3 << 20, 3 << 20].map(|len| Scratch::new(len).unwrap());
    Context::parallel().for_each(THREADS, &|task| drop((task == 0).then(take)));
    release_scratch();
    let (after_the_first, holders, started) = (memory_stats().allocations, AtomicUsize::new(0), Instant::now());
    Context::parallel().for_each(THREADS, &|_| {
        let _held = take();
        holders.fetch_add(1, Relaxed);
        while holders.load(Relaxed) < THREADS {
            assert!(started.elapsed() < Duration::from_secs(300), "a thread never joined in");
            std::thread::yield_now();
        }
    });
    assert_eq!(memory_stats().allocations, after_the_first);
}
