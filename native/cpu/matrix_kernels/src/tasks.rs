//! How many threads a kernel takes, and giving each of them a workspace.

use excubecl_host::{Context, OutOfMemory, awake_helpers};

use crate::workspace::Workspace;

/// The least work, in nanoseconds, that pays for waking another thread.
const NANOS_PER_THREAD: u64 = 10_000;
/// The same for a helper that is awake, which joins a job and leaves it in about a microsecond.
const NANOS_PER_AWAKE_THREAD: u64 = 3_000;

/// How many threads to use for work of this cost. It depends on how many are awake.
#[inline]
pub fn threads_for(context: &Context, cost: u64) -> usize {
    let awake = ((cost / NANOS_PER_AWAKE_THREAD).min(context.threads as u64) as usize).min(awake_helpers() + 1);
    threads_to_wake(context, cost).max(awake)
}

/// How many threads work of this cost is worth, even if they are asleep.
#[inline]
pub fn threads_to_wake(context: &Context, cost: u64) -> usize {
    (cost / NANOS_PER_THREAD).clamp(1, context.threads as u64) as usize
}

/// Whether that many equal tasks keep the threads busy for about equally long.
pub fn is_balanced(tasks: usize, threads: usize) -> bool {
    threads == 1 || tasks >= 16 * threads || (tasks >= 2 * threads && tasks.is_multiple_of(threads))
}

/// One thread's work: it does each task that the iterator gives it.
type Worker<'a> = dyn Fn(&mut Workspace, &mut dyn Iterator<Item = usize>) -> Result<(), OutOfMemory> + Sync + 'a;

/// Has each of `0..count` done once.
#[inline]
pub fn share(context: &Context, threads: usize, count: usize, worker: &Worker) -> Result<(), OutOfMemory> {
    Context { threads, ..*context }.share(count, &|tasks| Workspace::with(|space| worker(space, tasks)))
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
