//! Memory, threads and conversions.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use excubecl_host::{Context, Memory, OutOfMemory, Scratch, levels, memory_stats, narrow, trim, widen};
use excubecl_ir::{DType, Lane, Scalar};

/// One test, because the counts belong to the whole process.
#[test]
fn memory_is_aligned_counted_reused_and_returned() {
    // First, as the pool's bound follows the most that has been live.
    the_pool_grows_only_for_sizes_that_come_back();

    let lens = [0, 1, 512, 513, 70_000, 5 << 20];
    let blocks = lens.map(|len| Memory::zeroed(len).unwrap());
    assert!(blocks.iter().all(|block| block.as_ptr().addr() % 64 == 0 && block.iter().all(|&byte| byte == 0)));
    assert_eq!(memory_stats().live_bytes, lens.iter().sum());

    let largest = blocks[5].as_ptr();
    drop(blocks);
    assert_eq!(memory_stats().live_bytes, 0);
    assert_eq!(Memory::new((5 << 20) - 100).unwrap().as_ptr(), largest);
    // The pool holds a gibibyte at most, and would keep these for two seconds if they fitted.
    drop([(); 3].map(|()| Memory::new(500 << 20).unwrap()));
    while memory_stats().pooled_bytes > 1 << 30 {
        std::thread::yield_now();
    }
    assert!(memory_stats().pooled_bytes > 0);
    trim();
    assert_eq!(memory_stats().pooled_bytes, 0);

    for len in [1 << 60, usize::MAX] {
        assert_eq!(Memory::new(len).unwrap_err(), OutOfMemory(len));
    }
    let [outer, inner] = [100, 100].map(|len| Scratch::new(len).unwrap());
    assert_ne!(outer.start(), inner.start());
}

fn the_pool_grows_only_for_sizes_that_come_back() {
    let hold = |count: usize, len: usize| drop((0..count).map(|_| Memory::new(len).unwrap()).collect::<Vec<_>>());
    // Well before idle blocks are returned.
    let settles_below = |bytes: usize| {
        (0..1000).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(1));
            memory_stats().pooled_bytes < bytes
        })
    };
    // Never more than 48 MB at once, but so many times that in all that repeating it finds nothing to reuse.
    for _ in 0..3 {
        for eighths in 8..=48 {
            hold(8, eighths << 17);
            assert!(settles_below(100 << 20), "{:?}", memory_stats());
        }
    }
    trim();

    let pass = || [12, 18, 27].into_iter().for_each(|megabytes| hold(2, megabytes << 20));
    pass();
    assert!(settles_below(100 << 20), "{:?}", memory_stats());
    pass();
    let allocations = memory_stats().allocations;
    (0..3).for_each(|_| pass());
    assert_eq!(memory_stats().allocations, allocations);
    trim();
}

#[test]
fn every_task_runs_once_with_many_callers_and_nested_jobs() {
    let context = Context { threads: 4, ..Context::serial() };
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                for count in 0..100 {
                    let runs: Vec<_> = (0..3 * count).map(|_| AtomicUsize::new(0)).collect();
                    context.for_each(count, &|outer| {
                        context.for_each(3, &|inner| _ = runs[3 * outer + inner].fetch_add(1, Relaxed))
                    });
                    assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
                }
            });
        }
    });
}

#[test]
fn a_failure_in_a_task_reaches_the_caller() {
    let outcome = Context { threads: 2, ..Context::serial() }
        .share(8, &|tasks| tasks.filter(|&task| task == 7).try_for_each(|task| Err(OutOfMemory(task))));
    assert_eq!(outcome, Err(OutOfMemory(7)));
}

#[test]
#[should_panic(expected = "task 7")]
fn a_panic_in_a_task_reaches_the_caller() {
    Context { threads: 2, ..Context::serial() }.for_each(8, &|task| assert!(task != 7, "task {task}"));
}

#[test]
fn every_narrow_value_widens_as_it_is_defined_and_narrows_back() {
    let stored: Vec<u16> = (0..=u16::MAX).collect();
    let bytes: Vec<u8> = stored.iter().flat_map(|bits| bits.to_le_bytes()).collect();
    for dtype in DType::ALL.into_iter().filter(|dtype| matches!(dtype.bits(), 8 | 16)) {
        for (&level, stride) in levels().iter().flat_map(|level| [1, 2, 3].map(|stride| (level, stride))) {
            let (size, len) = (dtype.size(), stored.len() / stride);
            let (mut lanes, mut back) = (vec![0u32; len], vec![0u16; stored.len()]);
            // SAFETY: each buffer holds `len` elements at its stride.
            unsafe {
                widen(level, dtype, stored.as_ptr().cast(), stride as isize, lanes.as_mut_ptr().cast(), len);
                narrow(level, dtype, lanes.as_ptr().cast(), back.as_mut_ptr().cast(), stride as isize, len);
            }
            let back: Vec<u8> = back.iter().flat_map(|bits| bits.to_le_bytes()).collect();
            let is_nan = |value: Scalar| dtype.is_float() && value.to_float(Lane::F32).is_nan();
            for (at, &lane) in lanes.iter().enumerate() {
                let [expected, returned] =
                    [&bytes, &back].map(|bytes| Scalar::read(&bytes[at * stride * size..], dtype));
                for actual in [Scalar(lane.into()), returned] {
                    assert!(actual == expected || (is_nan(actual) && is_nan(expected)), "{dtype:?} at {at}");
                }
            }
        }
    }
}
