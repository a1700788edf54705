//! Handles. No number is given out twice, or for two kinds of object, so a stale one is always an error.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use excubecl_runtime::{Error, Result};
use parking_lot::RwLock;

/// Odd, so that multiplying by it maps the counter one to one. It scatters handles, so that a small or
/// mistyped number is none.
const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;

static COUNTER: AtomicU64 = AtomicU64::new(1);

/// A call holds its objects, so one that another thread frees meanwhile lives until the call ends.
pub struct Table<T> {
    noun: &'static str,
    objects: RwLock<BTreeMap<u64, Arc<T>>>,
}

impl<T> Table<T> {
    pub const fn new(noun: &'static str) -> Table<T> {
        Table { noun, objects: RwLock::new(BTreeMap::new()) }
    }

    pub fn insert(&self, object: T) -> u64 {
        let handle = COUNTER.fetch_add(1, Ordering::Relaxed).wrapping_mul(SCATTER);
        self.objects.write().insert(handle, Arc::new(object));
        handle
    }

    pub fn get(&self, handle: u64) -> Result<Arc<T>> {
        self.objects.read().get(&handle).cloned().ok_or_else(|| self.unknown(handle))
    }

    pub fn remove(&self, handle: u64) -> Result<()> {
        // Dropped after the lock, because a release callback may call the library.
        let object = self.objects.write().remove(&handle);
        object.map(drop).ok_or_else(|| self.unknown(handle))
    }

    fn unknown(&self, handle: u64) -> Error {
        Error::invalid(format!("{handle:#x} is not a {}'s handle: it was freed, or never was one", self.noun))
    }
}
