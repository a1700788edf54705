//! Decides when gathered work is submitted, and waits for it.
//!
//! A submission costs the host far more than a dispatch in it, so work is held back until there is much of it or a
//! result is wanted. One that fails loses the work of every caller in it, so the device then counts as lost.

use std::collections::VecDeque;

use parking_lot::MutexGuard;

use super::Gpu;
use super::batch::{Batch, Encode};
use super::binding::Bound;
use super::ledger::Ledger;
use crate::Error;

/// The first batch after a read-back is short, because the device is idle. Each further one is twice as long.
const FIRST_BATCH: usize = 128;
const LONGEST_BATCH: usize = 1024;
/// A tenth of a millisecond's work for a quick GPU, which is about what a submission costs the host.
const WORTH_SUBMITTING: u64 = 1 << 30;
/// How many submissions the host may be ahead, which bounds both memory and the wait of the next reader.
const MAX_IN_FLIGHT: usize = 8;

pub(super) struct Queue {
    queue: wgpu::Queue,
    ledger: Ledger,
    batch: Batch,
    /// The length at which the batch is submitted.
    batch_len: usize,
    /// Those that no read-back has vouched for yet, the oldest first.
    in_flight: VecDeque<Submission>,
}

#[derive(Clone)]
pub(super) struct Submission {
    index: wgpu::SubmissionIndex,
    /// That of its last seal.
    pub serial: u64,
}

impl Queue {
    pub fn new(queue: wgpu::Queue, ledger: Ledger) -> Queue {
        Queue { queue, ledger, batch: Batch::default(), batch_len: FIRST_BATCH, in_flight: VecDeque::new() }
    }

    fn seal(&mut self) {
        self.ledger.seal(&mut self.batch);
    }
}

impl Gpu {
    /// Waits for all queued work, and makes sure that it was done.
    pub fn sync(&self) -> Result<(), Error> {
        let queue = self.queue.lock();
        let is_settled = queue.batch.is_empty() && queue.in_flight.is_empty();
        drop(queue);
        if is_settled { self.check() } else { self.read_back(&mut []) }
    }

    /// For the end of a run. It starts the queued work if that is long, and leaves short work to share a submission.
    pub fn start_long_work(&self) -> Result<(), Error> {
        let mut queue = self.queue.lock();
        if queue.batch.cost >= WORTH_SUBMITTING {
            self.submit(&mut queue)?;
        }
        self.keep_pace(queue)
    }

    /// Whether the device is still working. It neither submits nor waits.
    pub fn is_busy(&self) -> bool {
        matches!(self.guarded(|| self.device.poll(wgpu::PollType::Poll)), Ok(Ok(wgpu::PollStatus::Poll)))
    }

    /// For tests: loses the queued work and tells nobody, as a driver does that kills a submission.
    #[doc(hidden)]
    pub fn drop_queued_work(&self) {
        let mut queue = self.queue.lock();
        queue.seal();
        queue.batch = Batch::default();
    }

    pub(super) fn enqueue_dispatch(
        &self,
        bound: Bound,
        arguments: &[u32],
        workgroups: [u32; 2],
        cost: u64,
    ) -> Result<(), Error> {
        self.gather(cost, |queue| queue.batch.dispatch(bound, arguments, workgroups))
    }

    pub(super) fn enqueue(&self, cost: u64, encode: Encode) -> Result<(), Error> {
        self.gather(cost, |queue| {
            if queue.batch.ends_with_dispatch() {
                queue.seal();
            }
            queue.batch.encode(encode);
        })
    }

    /// Submits the queued work, then these copies to `staging`, and one of the ledger to its start.
    pub(super) fn submit_reading(&self, staging: &wgpu::Buffer, copies: Vec<Encode>) -> Result<Submission, Error> {
        let queue = &mut *self.queue.lock();
        queue.seal();
        queue.ledger.copy_to(staging, &mut queue.batch);
        copies.into_iter().for_each(|copy| queue.batch.encode(copy));
        queue.batch_len = FIRST_BATCH;
        self.submit_sealed(queue)
    }

    /// Notes that this submission, and so each before it, is known to have been done.
    pub(super) fn settle(&self, done: &Submission) {
        self.queue.lock().in_flight.retain(|submission| submission.serial > done.serial);
    }

    pub(super) fn wait(&self, submission: &Submission) -> Result<(), Error> {
        self.counters.waits.count();
        let wait = wgpu::PollType::Wait { submission_index: Some(submission.index.clone()), timeout: None };
        let polled = self.guarded(|| self.device.poll(wait));
        polled
            .and_then(|status| status.map(drop).map_err(|error| Error::Driver(error.to_string())))
            .map_err(|error| self.lose(error))
    }

    pub(super) fn lose(&self, reason: impl ToString) -> Error {
        Error::Lost(self.lost.get_or_init(|| reason.to_string()).trim().into())
    }

    fn gather(&self, cost: u64, add: impl FnOnce(&mut Queue)) -> Result<(), Error> {
        self.check()?;
        let mut queue = self.queue.lock();
        if !queue.batch.is_empty() && queue.batch.cost.saturating_add(cost) > self.limits.submission_cost {
            self.submit(&mut queue)?;
        }
        add(&mut queue);
        queue.batch.cost += cost;
        if queue.batch.len() >= queue.batch_len || queue.batch.is_full() {
            queue.batch_len = LONGEST_BATCH.min(2 * queue.batch_len);
            self.submit(&mut queue)?;
        }
        self.keep_pace(queue)
    }

    fn submit(&self, queue: &mut Queue) -> Result<Submission, Error> {
        queue.seal();
        self.submit_sealed(queue)
    }

    fn submit_sealed(&self, queue: &mut Queue) -> Result<Submission, Error> {
        self.counters.submissions.count();
        let index = self.guarded(|| queue.batch.submit(&self.device, &queue.queue, &self.arguments));
        let submission = Submission { index: index.map_err(|error| self.lose(error))?, serial: queue.ledger.serial };
        queue.in_flight.push_back(submission.clone());
        Ok(submission)
    }

    /// Waits, with the queue unlocked, if the device is too far behind.
    fn keep_pace(&self, mut queue: MutexGuard<Queue>) -> Result<(), Error> {
        let excess = queue.in_flight.len().saturating_sub(MAX_IN_FLIGHT);
        let overdue = queue.in_flight.drain(..excess).next_back();
        drop(queue);
        overdue.map_or(Ok(()), |submission| self.wait(&submission))
    }
}
