//! How much a run may do before it pauses.

use std::time::{Duration, Instant};

/// Short enough that a killed caller stops soon, and long enough that pausing costs under 1%.
pub const SLICE: Duration = Duration::from_millis(10);

/// The estimated nanoseconds of work between two looks at the clock.
const CLOCK_INTERVAL: u64 = 200_000;

pub(super) struct Budget {
    /// Estimated nanoseconds.
    pub left: u64,
    /// Until when it is topped up, and for steps of at most what cost.
    top_up: Option<(Instant, u64)>,
}

impl Budget {
    pub fn fixed(nanoseconds: u64) -> Budget {
        Budget { left: nanoseconds, top_up: None }
    }

    /// A slice of real time. It always affords a first step of up to `max_cost`.
    pub fn slice(time: Duration, first_cost: u64, max_cost: u64) -> Budget {
        Budget { left: first_cost.min(max_cost), top_up: Some((Instant::now() + time, max_cost)) }
    }

    /// Gives false, and takes nothing, if it cannot afford this.
    #[inline]
    pub fn spend(&mut self, cost: u64) -> bool {
        self.left.checked_sub(cost).map(|left| self.left = left).is_some() || self.spend_by_the_clock(cost)
    }

    #[cold]
    fn spend_by_the_clock(&mut self, cost: u64) -> bool {
        let goes_on = self.top_up.is_some_and(|(end, max_cost)| cost <= max_cost && Instant::now() < end);
        if goes_on {
            self.left = CLOCK_INTERVAL;
        }
        goes_on
    }
}
