//! The one private thread pool, and how a caller shares a job with it.
//!
//! The caller always works on its own job, and waits only for helpers that have really joined, so a slow
//! wake-up or a busy pool never makes it slower than working alone. Helpers watch for the next job for a
//! moment, then go back to the pool and sleep.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rayon_core::{ThreadPool, ThreadPoolBuilder};
use smallvec::SmallVec;

use crate::placement::{claim_core, leave_claimed_core};
use crate::{OutOfMemory, Worker, release_scratch};

/// Waking a sleeping thread takes 20 to 50 µs, as long as a small kernel. This bridges the gaps between the
/// kernels of a program, and between the calls of a loop in Elixir.
const LINGER: Duration = Duration::from_micros(200);

static THREAD_COUNT: OnceLock<usize> = OnceLock::new();
static OPEN_JOBS: Mutex<Vec<OpenJob>> = Mutex::new(Vec::new());
/// Changes whenever a job opens.
static EPOCH: Padded = Padded(AtomicUsize::new(0));
/// How many helpers are awake, or about to be.
static HELPERS: Padded = Padded(AtomicUsize::new(0));

/// The epoch in which helpers were last dismissed.
static DISMISSED_IN: AtomicUsize = AtomicUsize::new(0);

thread_local!(static SHARING: Cell<usize> = const { Cell::new(1) });

/// Fixes the number of threads. Gives false if another number is already in use.
pub fn set_thread_count(count: usize) -> bool {
    *THREAD_COUNT.get_or_init(|| count.max(1)) == count.max(1)
}

/// What [`set_thread_count`] or the variable `EXCUBECL_THREADS` says, or else one for each processor.
#[inline]
pub fn thread_count() -> usize {
    *THREAD_COUNT.get_or_init(|| {
        let configured = std::env::var("EXCUBECL_THREADS").ok().and_then(|count| count.parse().ok());
        configured.or_else(|| std::thread::available_parallelism().ok()).map_or(1, std::num::NonZero::get)
    })
}

/// Sends waiting helpers to sleep. A caller that is about to wake a thread does this, because one that lands on a
/// helper's core would otherwise wait for up to [`LINGER`]. Yielding instead loses the core to threads that spin.
pub fn dismiss_helpers() {
    DISMISSED_IN.store(EPOCH.0.load(Relaxed), Relaxed);
}

/// `None` if the system refuses to start threads.
fn pool() -> Option<&'static ThreadPool> {
    static POOL: OnceLock<Option<ThreadPool>> = OnceLock::new();
    let builder = || ThreadPoolBuilder::new().num_threads(thread_count()).thread_name(|at| format!("excubecl-{at}"));
    POOL.get_or_init(|| builder().build().ok()).as_ref()
}

/// How many threads may be doing what this one is: the seats of its job, and of those that that is part of.
pub(crate) fn sharing_now() -> usize {
    SHARING.get()
}

/// A counter with its cache line, and the one fetched along with it, to itself.
#[repr(align(128))]
struct Padded(AtomicUsize);

struct Job<'a> {
    worker: &'a Worker<'a>,
    count: usize,
    sharing: usize,
    /// For each seat, the next task of its share.
    next: SmallVec<[Padded; 4]>,
    helpers_inside: AtomicUsize,
    outcome: Mutex<std::thread::Result<Result<(), OutOfMemory>>>,
}

struct OpenJob {
    job: *const Job<'static>,
    free_seats: std::ops::Range<usize>,
}

// SAFETY: a `Job` is `Sync`, and outlives its entry in `OPEN_JOBS`.
unsafe impl Send for OpenJob {}

impl Job<'_> {
    /// Does the seat's own share, then what is left of the others.
    ///
    /// The first task is always the caller's. It may hold working memory besides a task's, and so a program's first
    /// run shows the most that a thread needs.
    fn work(&self, seat: usize) {
        let seats = self.next.len();
        let unclaimed = (seat..seats).chain(0..seat).flat_map(|share| {
            let end = self.count * (share + 1) / seats;
            std::iter::repeat_with(move || self.next[share].0.fetch_add(1, Relaxed)).take_while(move |&task| task < end)
        });
        let mut tasks = (0..self.count.min(usize::from(seat == 0))).chain(unclaimed);
        let outer = SHARING.replace(self.sharing);
        let outcome = catch_unwind(AssertUnwindSafe(|| (self.worker)(&mut tasks)));
        SHARING.set(outer);
        if !matches!(outcome, Ok(Ok(()))) {
            *self.outcome.lock() = outcome;
        }
    }
}

/// Runs the tasks `0..count` on at most `seats` threads, of which the caller's is one.
pub(crate) fn share(seats: usize, count: usize, worker: &Worker) -> Result<(), OutOfMemory> {
    let job = Job {
        worker,
        count,
        sharing: (seats * sharing_now()).min(thread_count()),
        next: (0..seats).map(|seat| Padded((count * seat / seats).max(1).into())).collect(),
        helpers_inside: 0.into(),
        outcome: Mutex::new(Ok(Ok(()))),
    };
    let address = (&raw const job).cast::<Job<'static>>();
    claim_core();
    OPEN_JOBS.lock().push(OpenJob { job: address, free_seats: 1..seats });
    EPOCH.0.fetch_add(1, SeqCst);
    if let Some(pool) = pool() {
        let wanted = seats.min(thread_count()) - 1;
        while HELPERS.0.fetch_update(SeqCst, SeqCst, |awake| (awake < wanted).then_some(awake + 1)).is_ok() {
            pool.spawn(help);
        }
    }
    job.work(0);
    OPEN_JOBS.lock().retain(|open| open.job != address);
    while !spin_until(|| job.helpers_inside.load(Acquire) == 0, std::thread::yield_now) {
        std::thread::sleep(Duration::from_micros(20));
    }
    job.outcome.into_inner().unwrap_or_else(|panic| resume_unwind(panic))
}

fn help() {
    loop {
        let epoch = EPOCH.0.load(SeqCst);
        leave_claimed_core();
        while join_a_job() {}
        let has_news = || EPOCH.0.load(SeqCst) != epoch;
        spin_until(|| has_news() || DISMISSED_IN.load(Relaxed) == epoch, std::hint::spin_loop);
        if !has_news() {
            release_scratch();
            HELPERS.0.fetch_sub(1, SeqCst);
            // A job that opened just now counted on this helper.
            if !has_news() {
                return;
            }
            HELPERS.0.fetch_add(1, SeqCst);
        }
    }
}

fn join_a_job() -> bool {
    let mut jobs = OPEN_JOBS.lock();
    let Some((job, seat)) = jobs.iter_mut().find_map(|open| Some((open.job, open.free_seats.next()?))) else {
        return false;
    };
    // SAFETY: the owner keeps the job alive while it is listed, and then until no helper is inside.
    let job = unsafe { &*job };
    job.helpers_inside.fetch_add(1, Relaxed);
    drop(jobs);
    job.work(seat);
    job.helpers_inside.fetch_sub(1, Release);
    true
}

/// Gives false if the condition still fails after [`LINGER`].
fn spin_until(condition: impl Fn() -> bool, pause: impl Fn()) -> bool {
    let mut start = None;
    loop {
        for _ in 0..256 {
            if condition() {
                return true;
            }
            std::hint::spin_loop();
        }
        if start.get_or_insert_with(Instant::now).elapsed() > LINGER {
            return false;
        }
        pause();
    }
}
