//! What a device has been asked to do so far. [`super::Usage`] says what each counts.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Default)]
pub(super) struct Counters {
    pub shaders_compiled: Counter,
    pub submissions: Counter,
    pub dispatches: Counter,
    pub waits: Counter,
    pub bind_groups: Counter,
}

#[derive(Default)]
pub(super) struct Counter(AtomicUsize);

impl Counter {
    pub fn count(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }
}
