//! Threads for work that would hold a dirty scheduler too long, so that shorter calls find one free.
//!
//! A function that hands work over gives `{:waiting, tag}`, and `{tag, outcome}` follows as a message, with a result or
//! an exception. Jobs start in order. A thread starts when there is a job for it, and ends when there has been none.

use std::collections::VecDeque;
use std::time::Duration;

use excubecl_runtime::{Context, Device};
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustler::{Encoder, Env, OwnedEnv, Term};

use crate::call::guarded;
use crate::error::Result;

const STACK: usize = 2 << 20;

/// For long kernels. There are as many threads as cores, but enough that a few kernels of minutes do not hold up all
/// the others.
pub static LONG: Workers = Workers::new("excubecl-long", || Context::parallel().threads.max(4), Duration::ZERO);

/// For whatever may wait for a GPU. They mostly sleep, so there may be many. They linger, because starting a thread
/// takes longer than queueing an op.
pub static GPU: Workers = Workers::new("excubecl-feed", || 64, Duration::from_secs(30));

rustler::atoms! { waiting }

type Job = Box<dyn FnOnce() + Send>;

pub struct Workers {
    name: &'static str,
    most_threads: fn() -> usize,
    /// How long a thread waits for another job.
    patience: Duration,
    queue: Mutex<Queue>,
    has_jobs: Condvar,
}

struct Queue {
    jobs: VecDeque<Job>,
    threads: usize,
    idle_threads: usize,
}

impl Workers {
    const fn new(name: &'static str, most_threads: fn() -> usize, patience: Duration) -> Workers {
        let queue = Mutex::new(Queue { jobs: VecDeque::new(), threads: 0, idle_threads: 0 });
        Workers { name, most_threads, patience, queue, has_jobs: Condvar::new() }
    }

    /// Does the work for the calling process, unless that has died by then.
    pub fn hand_over<'a>(
        &'static self,
        env: Env<'a>,
        work: impl for<'b> FnOnce(Env<'b>) -> Result<Term<'b>> + Send + 'static,
    ) -> Result<Term<'a>> {
        let (caller, tag, mut message) = (env.pid(), env.make_ref(), OwnedEnv::new());
        let saved_tag = message.save(tag);
        self.submit(Box::new(move || {
            // SAFETY: a thread that the VM does not manage passes no environment.
            if unsafe { rustler::sys::enif_is_process_alive(std::ptr::null_mut(), caller.as_c_arg()) } != 0 {
                // If the caller has died since, the results are freed with the message.
                let _ = message.send_and_clear(&caller, |env| {
                    (saved_tag.load(env), guarded(|| work(env)).unwrap_or_else(|error| error.exception(env)))
                });
            }
        }))?;
        Ok((waiting(), tag).encode(env))
    }

    fn submit(&'static self, job: Job) -> Result<()> {
        let mut queue = self.queue.lock();
        if queue.jobs.len() >= queue.idle_threads && queue.threads < (self.most_threads)() {
            match std::thread::Builder::new().name(self.name.into()).stack_size(STACK).spawn(|| self.work()) {
                Ok(_) => queue.threads += 1,
                Err(_) if queue.threads > 0 => {}
                Err(_) => return Err(excubecl_runtime::Error::OutOfMemory { device: Device::Cpu, bytes: STACK }.into()),
            }
        }
        queue.jobs.push_back(job);
        drop(queue);
        self.has_jobs.notify_one();
        Ok(())
    }

    fn work(&self) {
        let mut queue = self.queue.lock();
        loop {
            queue.idle_threads += 1;
            self.has_jobs.wait_while_for(&mut queue, |queue| queue.jobs.is_empty(), self.patience);
            queue.idle_threads -= 1;
            let Some(job) = queue.jobs.pop_front() else { break };
            MutexGuard::unlocked(&mut queue, job);
        }
        queue.threads -= 1;
    }
}
