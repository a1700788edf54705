//! The timings of one run's launches.

use std::time::{Duration, Instant};

/// Bounds the memory of a long loop's profile. Totals count every launch all the same.
const MAX_EVENTS: usize = 100_000;

#[derive(Clone, Debug)]
pub struct Profile {
    /// One for each step of the program. A loop kernel's last step has the time that it spent outside its launches.
    pub totals: Vec<Total>,
    /// The first launches, in order.
    pub events: Vec<Event>,
    origin: Instant,
    /// The time of all that has been recorded as an event, or would have been if there were room.
    recorded: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Total {
    pub calls: u64,
    pub time: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct Event {
    pub step: usize,
    /// Since the profile began.
    pub start: Duration,
    pub time: Duration,
}

impl Profile {
    pub(super) fn new(steps: usize) -> Profile {
        Profile {
            totals: vec![Total::default(); steps],
            events: vec![],
            origin: Instant::now(),
            recorded: Duration::ZERO,
        }
    }

    /// Of a launch that has just ended.
    pub(super) fn record(&mut self, step: usize, started: Instant) {
        let time = started.elapsed();
        self.totals[step].calls += 1;
        self.totals[step].time += time;
        self.recorded += time;
        if self.events.len() < MAX_EVENTS {
            self.events.push(Event { step, start: started - self.origin, time });
        }
    }

    /// The start of a stretch of a loop kernel, for [`Profile::record_loop`].
    pub(super) fn mark(&self) -> (Instant, Duration) {
        (Instant::now(), self.recorded)
    }

    /// Of a stretch that has just ended. A loop is one call, however often it pauses.
    pub(super) fn record_loop(&mut self, step: usize, (started, recorded): (Instant, Duration), is_over: bool) {
        let (launches, calls) = (self.recorded - recorded, self.totals[step].calls);
        if launches.is_zero() {
            self.record(step, started);
        } else {
            self.totals[step].time += started.elapsed().saturating_sub(launches);
        }
        self.totals[step].calls = calls + u64::from(is_over);
    }
}
