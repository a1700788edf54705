//! Threads for kernels that would hold a dirty scheduler too long, so that shorter calls find one free.
//!
//! Jobs start in order. A thread starts when there is a job for it, and ends when there is none.

use std::collections::VecDeque;

use excubecl_runtime::{Context, Device, Error};
use parking_lot::Mutex;

/// There are as many threads as cores, but enough that a few kernels of minutes do not hold up all the others.
const LEAST_THREADS: usize = 4;
const STACK: usize = 2 << 20;

type Job = Box<dyn FnOnce() + Send>;

struct Queue {
    jobs: VecDeque<Job>,
    threads: usize,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue { jobs: VecDeque::new(), threads: 0 });

/// The job must not panic.
pub fn submit(job: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    let mut queue = QUEUE.lock();
    if queue.threads < Context::parallel().threads.max(LEAST_THREADS) {
        match std::thread::Builder::new().name("excubecl-long".into()).stack_size(STACK).spawn(work) {
            Ok(_) => queue.threads += 1,
            Err(_) if queue.threads > 0 => {}
            Err(_) => return Err(Error::OutOfMemory { device: Device::Cpu, bytes: STACK }),
        }
    }
    queue.jobs.push_back(Box::new(job));
    Ok(())
}

fn work() {
    let next = || {
        let mut queue = QUEUE.lock();
        let job = queue.jobs.pop_front();
        queue.threads -= usize::from(job.is_none());
        job
    };
    std::iter::from_fn(next).for_each(|job| job());
}
