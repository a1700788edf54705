//! Where and how a kernel may run.

use fearless_simd::Level;

use crate::{OutOfMemory, level, thread_count, threads};

/// One thread's work: it does each task that the iterator gives it.
pub type Worker<'a> = dyn Fn(&mut dyn Iterator<Item = usize>) -> Result<(), OutOfMemory> + Sync + 'a;

#[derive(Clone, Copy, Debug)]
pub struct Context {
    pub level: Level,
    /// How many threads may share the work, the caller's included. Results never depend on it.
    pub threads: usize,
}

impl Context {
    /// Stays on the calling thread.
    #[inline]
    pub fn serial() -> Context {
        Context { level: level(), threads: 1 }
    }

    /// Lets the pool's threads help the calling one. Nothing wakes them until there is work to share.
    #[inline]
    pub fn parallel() -> Context {
        Context { level: level(), threads: thread_count() }
    }

    /// Has each of `0..count` done once, in any order and on any of the threads, unless a worker fails.
    ///
    /// Each thread starts on a contiguous share, so that it can prefetch for its next task, and consecutive kernels
    /// find their data in its cache. One that finishes early takes tasks from the others' shares.
    #[inline]
    pub fn share(&self, count: usize, worker: &Worker) -> Result<(), OutOfMemory> {
        match self.threads.min(count) {
            0 | 1 => worker(&mut (0..count)),
            seats => threads::share(seats, count, worker),
        }
    }

    /// As [`Context::share`], for tasks that need no set-up and cannot fail.
    #[inline]
    pub fn for_each(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        let worker = |tasks: &mut dyn Iterator<Item = usize>| {
            tasks.for_each(task);
            Ok(())
        };
        self.share(count, &worker).expect("no task fails");
    }
}
