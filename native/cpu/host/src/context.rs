//! Where and how a kernel may run.

use fearless_simd::Level;
use rayon::prelude::*;

#[derive(Clone, Copy, Debug)]
pub struct Context {
    pub level: Level,
    /// The threads of the rayon pool that the caller is inside, or 1 to stay on the calling thread.
    /// Results never depend on it.
    pub threads: usize,
}

impl Context {
    /// Calls `task` with each of `0..count`, in any order and on any of the threads.
    pub fn for_each(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        if self.threads == 1 || count == 1 {
            (0..count).for_each(task)
        } else {
            (0..count).into_par_iter().for_each(task)
        }
    }
}
