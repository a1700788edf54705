//! The one private thread pool, and how a caller shares a job with it.
//!
//! The caller always works on its own job, and waits only for helpers that have really joined, so a slow
//! wake-up or a busy pool never makes it slower than working alone. Helpers watch for the next job for a
//! moment, then go back to the pool and sleep.
//!
//! A token of a language model is hundreds of jobs of a few microseconds. So opening, joining and leaving a job take
//! no lock, and all go through the one cache line of its [`Board`].

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{LazyLock, OnceLock};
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
/// With more jobs open than this, there is no helper to spare for another.
static BOARDS: LazyLock<Box<[Board]>> = LazyLock::new(|| (0..4 * thread_count()).map(|_| Board::default()).collect());
/// How many helpers are awake, or about to be.
static HELPERS: Padded = Padded(AtomicUsize::new(0));
/// Whether helpers have been dismissed since the latest job opened.
static IS_DISMISSED: AtomicBool = AtomicBool::new(false);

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
    IS_DISMISSED.store(true, Relaxed);
}

/// How many helpers could join a job without being woken.
#[inline]
pub fn awake_helpers() -> usize {
    HELPERS.0.load(Relaxed)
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
    outcome: Mutex<std::thread::Result<Result<(), OutOfMemory>>>,
}

/// Where a job is offered to the helpers.
#[derive(Default)]
#[repr(align(128))]
struct Board {
    /// The job's free seats, plus [`Board::OCCUPANT`] for its owner and for each helper inside. 0 if there is no job.
    state: AtomicUsize,
    job: AtomicPtr<Job<'static>>,
}

impl Board {
    const OCCUPANT: usize = 1 << (usize::BITS / 2);
    const FREE_SEATS: usize = Board::OCCUPANT - 1;

    /// # Safety
    /// The job lives until the board that this gives is closed.
    unsafe fn open(job: &Job) -> Option<&'static Board> {
        let is_taken = |board: &&Board| board.state.compare_exchange(0, Board::OCCUPANT, Acquire, Relaxed).is_ok();
        let board = BOARDS.iter().find(is_taken)?;
        board.job.store(std::ptr::from_ref(job).cast_mut().cast(), Relaxed);
        board.state.store(Board::OCCUPANT + (job.next.len() - 1).min(Board::FREE_SEATS / 2), SeqCst);
        Some(board)
    }

    fn has_free_seat(&self) -> bool {
        self.state.load(SeqCst) & Board::FREE_SEATS > 0
    }

    /// Works on the job, if it still has a free seat.
    fn join(&self) {
        let enter = |state: usize| (state & Board::FREE_SEATS > 0).then(|| state - 1 + Board::OCCUPANT);
        if let Ok(state) = self.state.fetch_update(Acquire, Relaxed, enter) {
            // SAFETY: the owner keeps the job alive, and on this board, until no helper is inside.
            let job = unsafe { &*self.job.load(Relaxed) };
            job.work(job.next.len() - (state & Board::FREE_SEATS));
            self.state.fetch_sub(Board::OCCUPANT, Release);
        }
    }

    /// Lets no more helpers in, and waits for those inside.
    fn close(&self) {
        self.state.fetch_and(!Board::FREE_SEATS, Relaxed);
        while !spin_until(|| self.state.load(Acquire) == Board::OCCUPANT, std::thread::yield_now) {
            std::thread::sleep(Duration::from_micros(20));
        }
        self.state.store(0, Release);
    }
}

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
        outcome: Mutex::new(Ok(Ok(()))),
    };
    claim_core();
    if IS_DISMISSED.load(Relaxed) {
        IS_DISMISSED.store(false, Relaxed);
    }
    // SAFETY: the board is closed below, and `work` catches any panic.
    let board = unsafe { Board::open(&job) };
    if let Some(pool) = pool() {
        let wanted = seats.min(thread_count()) - 1;
        while HELPERS.0.fetch_update(SeqCst, SeqCst, |awake| (awake < wanted).then_some(awake + 1)).is_ok() {
            pool.spawn(help);
        }
    }
    job.work(0);
    board.inspect(|board| board.close());
    job.outcome.into_inner().unwrap_or_else(|panic| resume_unwind(panic))
}

fn help() {
    let open_board = || BOARDS.iter().find(|board| board.has_free_seat());
    loop {
        leave_claimed_core();
        let has_news = spin_until(|| open_board().is_some() || IS_DISMISSED.load(Relaxed), std::hint::spin_loop);
        if open_board().inspect(|board| board.join()).is_some() || (has_news && !IS_DISMISSED.load(Relaxed)) {
            continue;
        }
        release_scratch();
        HELPERS.0.fetch_sub(1, SeqCst);
        // A job that opened just now counted on this helper.
        if open_board().is_none() {
            return;
        }
        HELPERS.0.fetch_add(1, SeqCst);
    }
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
