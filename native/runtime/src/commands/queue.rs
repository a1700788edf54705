//! The one queue of commands. Each waits only for the earlier ones that share a buffer with it.
//!
//! A command only ever waits for earlier ones, so there is no deadlock. No work and no watcher runs under
//! the lock. Workers start when there is something for them, and end when the queue has been empty a while.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use smallvec::SmallVec;

use crate::{Error, Result};

/// Each command already spreads over the thread pool. A second keeps one long command from holding up all others.
const MAX_RUNNING: usize = 2;
/// One more is always free to tell watchers.
const MAX_WORKERS: usize = MAX_RUNNING + 1;
const IDLE_LIFE: Duration = Duration::from_secs(1);

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    last_number: 0,
    unfinished: BTreeMap::new(),
    ready: BTreeSet::new(),
    to_tell: Vec::new(),
    workers: 0,
    idle: 0,
    running: 0,
});
static HAS_WORK: Condvar = Condvar::new();

pub(super) trait Work: Send {
    /// Visits each of its buffers once, with whether it writes that one.
    fn visit_buffers(&self, visit: &mut dyn FnMut(&History, bool));
    fn perform(self: Box<Self>) -> Result<()>;
}

/// The numbers of the last commands to use and to write a buffer. Touched only under the queue's lock.
#[derive(Default)]
pub(super) struct History {
    last_use: AtomicU64,
    last_write: AtomicU64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    Pending,
    Running,
    Finished(Result<()>),
}

/// A handle on submitted work. It holds no buffer, and dropping it does not cancel the work.
#[derive(Clone)]
pub struct Command(Arc<State>);

struct State {
    number: u64,
    progress: Mutex<Progress>,
    finished: Condvar,
}

type Watcher = Box<dyn FnOnce() + Send>;

struct Queue {
    last_number: u64,
    unfinished: BTreeMap<u64, Entry>,
    /// Those that wait only for a worker.
    ready: BTreeSet<u64>,
    to_tell: Vec<Watcher>,
    workers: usize,
    idle: usize,
    /// How many commands the workers are running.
    running: usize,
}

struct Entry {
    command: Command,
    is_fence: bool,
    /// Taken when it starts.
    work: Option<Box<dyn Work>>,
    /// How many times it is among the followers of others.
    obstacles: usize,
    followers: SmallVec<[u64; 4]>,
    watchers: Vec<Watcher>,
}

impl Command {
    /// A command that finishes when all earlier ones have, whether or not they succeed.
    pub fn fence() -> Command {
        let mut queue = QUEUE.lock();
        let command = queue.push(None, 0, true);
        queue.release_fences();
        command
    }

    pub fn progress(&self) -> Progress {
        self.0.progress.lock().clone()
    }

    /// Blocks this thread until it has finished.
    pub fn wait(&self) -> Result<()> {
        let mut progress = self.0.progress.lock();
        loop {
            match &*progress {
                Progress::Finished(outcome) => return outcome.clone(),
                _ => self.0.finished.wait(&mut progress),
            }
        }
    }

    /// Has a worker thread call `watcher` when it finishes. Gives false, and calls nothing, if it has already.
    pub fn watch(&self, watcher: impl FnOnce() + Send + 'static) -> Result<bool> {
        let mut queue = QUEUE.lock();
        if !queue.unfinished.contains_key(&self.0.number) {
            return Ok(false);
        }
        queue.ensure_a_worker()?;
        queue.entry(self.0.number).watchers.push(Box::new(watcher));
        Ok(true)
    }

    fn set(&self, progress: Progress) {
        *self.0.progress.lock() = progress;
        self.0.finished.notify_all();
    }
}

/// How many commands have not finished.
pub fn backlog() -> usize {
    QUEUE.lock().unfinished.len()
}

pub(super) fn writer(history: &History) -> Option<Command> {
    QUEUE.lock().unfinished.get(&history.last_write.load(Relaxed)).map(|entry| entry.command.clone())
}

/// Queues the work. With `here`, this thread does it at once if no earlier command is in its way.
pub(super) fn start(work: Box<dyn Work>, here: bool) -> Result<Command> {
    let mut queue = QUEUE.lock();
    let mut is_blocked = false;
    work.visit_buffers(&mut |history, _| is_blocked |= queue.unfinished.contains_key(&history.last_use.load(Relaxed)));
    let is_queued = is_blocked || !here;
    if is_queued {
        queue.ensure_a_worker()?;
    }
    let (number, mut obstacles) = (queue.last_number + 1, 0);
    work.visit_buffers(&mut |history, writes| {
        if let Some(earlier) = queue.unfinished.get_mut(&history.last_use.load(Relaxed)) {
            earlier.followers.push(number);
            obstacles += 1;
        }
        history.last_use.store(number, Relaxed);
        if writes {
            history.last_write.store(number, Relaxed);
        }
    });
    let command = queue.push(Some(work), obstacles, false);
    if !is_queued {
        perform(&mut queue, number);
    } else if !is_blocked {
        queue.ready.insert(number);
    }
    queue.wake();
    Ok(command)
}

/// Lets go of the lock meanwhile.
fn perform(queue: &mut MutexGuard<Queue>, number: u64) {
    let entry = queue.entry(number);
    let work = entry.work.take().expect("a command starts once");
    entry.command.set(Progress::Running);
    let outcome = MutexGuard::unlocked(queue, || catch_unwind(AssertUnwindSafe(|| work.perform())));
    queue.finish(number, outcome.unwrap_or_else(|panic| Err(Error::from_panic(panic))));
    queue.release_fences();
}

fn work() {
    let mut queue = QUEUE.lock();
    loop {
        if !queue.to_tell.is_empty() {
            let watchers = std::mem::take(&mut queue.to_tell);
            let tell = |watcher| drop(catch_unwind(AssertUnwindSafe(watcher)));
            MutexGuard::unlocked(&mut queue, || watchers.into_iter().for_each(tell));
        } else if queue.running < MAX_RUNNING
            && let Some(number) = queue.ready.pop_first()
        {
            queue.running += 1;
            queue.wake();
            perform(&mut queue, number);
            queue.running -= 1;
        } else {
            queue.idle += 1;
            let timed_out = HAS_WORK.wait_for(&mut queue, IDLE_LIFE).timed_out();
            queue.idle -= 1;
            if timed_out && queue.unfinished.is_empty() && queue.to_tell.is_empty() {
                queue.workers -= 1;
                return;
            }
        }
    }
}

impl Queue {
    fn push(&mut self, work: Option<Box<dyn Work>>, obstacles: usize, is_fence: bool) -> Command {
        self.last_number += 1;
        let state =
            State { number: self.last_number, progress: Mutex::new(Progress::Pending), finished: Condvar::new() };
        let command = Command(Arc::new(state));
        let (followers, watchers) = Default::default();
        let entry = Entry { command: command.clone(), is_fence, work, obstacles, followers, watchers };
        self.unfinished.insert(self.last_number, entry);
        command
    }

    fn entry(&mut self, number: u64) -> &mut Entry {
        self.unfinished.get_mut(&number).expect("the command is unfinished")
    }

    fn finish(&mut self, number: u64, outcome: Result<()>) {
        let entry = self.unfinished.remove(&number).expect("a command finishes once");
        entry.command.set(Progress::Finished(outcome));
        self.to_tell.extend(entry.watchers);
        for follower in entry.followers {
            let obstacles = &mut self.entry(follower).obstacles;
            *obstacles -= 1;
            if *obstacles == 0 {
                self.ready.insert(follower);
            }
        }
    }

    fn release_fences(&mut self) {
        while let Some((&number, Entry { is_fence: true, .. })) = self.unfinished.first_key_value() {
            self.finish(number, Ok(()));
        }
    }

    /// A worker stays until the queue is empty, so whatever is queued after this will be done.
    fn ensure_a_worker(&mut self) -> Result<()> {
        let cannot_start = |error| Error::Internal(format!("cannot start a thread for commands: {error}"));
        if self.workers == 0 { self.spawn().map_err(cannot_start) } else { Ok(()) }
    }

    fn wake(&mut self) {
        let has_work = !self.to_tell.is_empty() || !self.ready.is_empty() && self.running < MAX_RUNNING;
        if has_work && !HAS_WORK.notify_one() && self.idle == 0 && self.workers < MAX_WORKERS {
            // The workers that there are will get to it.
            let _ = self.spawn();
        }
    }

    fn spawn(&mut self) -> std::io::Result<()> {
        std::thread::Builder::new().name("excubecl-commands".into()).spawn(work)?;
        self.workers += 1;
        Ok(())
    }
}
