//! Where and how a kernel may run.

use fearless_simd::Level;

use crate::{level, thread_count, threads};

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

    /// Calls `task` with each of `0..count`, in any order and on any of the threads.
    ///
    /// Each thread starts on a contiguous share, so that consecutive kernels find their data in its cache.
    #[inline]
    pub fn for_each(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        match self.threads.min(count) {
            0 | 1 => (0..count).for_each(task),
            seats => threads::share(seats, count, task),
        }
    }
}
