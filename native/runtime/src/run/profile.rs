//! The timings of one run's launches.

use std::time::{Duration, Instant};

/// Bounds the memory of a long loop's profile. Totals count every launch all the same.
const MAX_EVENTS: usize = 100_000;

#[derive(Clone, Debug)]
pub struct Profile {
    /// One for each step of the program.
    pub totals: Vec<Total>,
    /// The first launches, in order.
    pub events: Vec<Event>,
    origin: Instant,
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
        Profile { totals: vec![Total::default(); steps], events: vec![], origin: Instant::now() }
    }

    /// Of a launch that has just ended.
    pub(super) fn record(&mut self, step: usize, started: Instant) {
        let time = started.elapsed();
        self.totals[step].calls += 1;
        self.totals[step].time += time;
        if self.events.len() < MAX_EVENTS {
            self.events.push(Event { step, start: started - self.origin, time });
        }
    }
}
