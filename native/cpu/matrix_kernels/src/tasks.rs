//! Shares numbered tasks between threads.
//!
//! Each thread starts on a run of neighbouring tasks, so it can prefetch for its next one and reuse what the
//! last left in cache. A thread that finishes early takes tasks from the others' runs.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use smallvec::SmallVec;

use excubecl_host::{Context, OutOfMemory};

use crate::axes::Parts;
use crate::workspace::Workspace;

/// The least work, in nanoseconds, that pays for another thread.
const NANOS_PER_THREAD: u64 = 10_000;

/// How many threads to use for work of this cost.
#[inline]
pub fn threads_for(context: &Context, cost: u64) -> usize {
    (cost / NANOS_PER_THREAD).clamp(1, context.threads as u64) as usize
}

/// Whether that many equal tasks keep the threads busy for about equally long.
pub fn is_balanced(tasks: usize, threads: usize) -> bool {
    threads == 1 || tasks >= 16 * threads || (tasks >= 2 * threads && tasks.is_multiple_of(threads))
}

/// Aligned so that two threads' counters never share a cache line.
#[repr(align(128))]
struct Run {
    next: AtomicUsize,
    end: usize,
}

/// One thread's work: it does each task that the iterator gives it.
type Worker<'a> = dyn Fn(&mut Workspace, &mut dyn Iterator<Item = usize>) -> Result<(), OutOfMemory> + Sync + 'a;

/// Has each of `0..count` done once.
#[inline]
pub fn share(context: &Context, threads: usize, count: usize, worker: &Worker) -> Result<(), OutOfMemory> {
    match threads.min(count) {
        1 => Workspace::with(|space| worker(space, &mut (0..count))),
        threads => share_runs(context, Parts { len: count, unit: 1, count: threads }, worker),
    }
}

fn share_runs(context: &Context, parts: Parts, worker: &Worker) -> Result<(), OutOfMemory> {
    let runs: SmallVec<[Run; 4]> = parts.from(0).map(|run| Run { next: run.start.into(), end: run.end }).collect();
    let failure = OnceLock::new();
    context.for_each(runs.len(), &|thread| {
        let mut tasks = runs[thread..].iter().chain(&runs[..thread]).flat_map(|run| {
            std::iter::repeat_with(|| run.next.fetch_add(1, Ordering::Relaxed)).take_while(|&task| task < run.end)
        });
        if let Err(error) = Workspace::with(|space| worker(space, &mut tasks)) {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// A pointer to memory that a kernel's threads share, each writing only elements of its own.
#[derive(Clone, Copy)]
pub struct Shared<T>(pub *mut T);

// SAFETY: it gives out only a raw pointer.
unsafe impl<T> Sync for Shared<T> {}

impl<T> Shared<T> {
    pub fn at(&self, index: usize) -> *mut T {
        self.0.wrapping_add(index)
    }
}
