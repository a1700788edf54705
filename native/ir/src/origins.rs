//! Where nodes came from, so that a report can name the caller's own ops. Nothing that decides a program reads it.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};

/// The number that a graph's maker gave to one of its own ops.
pub type Origin = u32;

/// One for each node, as far as they are known. All are equal, so they never tell two graphs apart.
#[derive(Clone, Debug, Default)]
pub struct Origins(Vec<Option<Origin>>);

impl Origins {
    pub fn of(&self, node: usize) -> Option<Origin> {
        self.0.get(node).copied().flatten()
    }

    /// Gives this origin to those of the first `count` nodes that have not been given any.
    pub fn extend_to(&mut self, count: usize, origin: Option<Origin>) {
        self.0.resize(count.max(self.0.len()), origin);
    }
}

impl PartialEq for Origins {
    fn eq(&self, _: &Origins) -> bool {
        true
    }
}

impl Eq for Origins {}

impl PartialOrd for Origins {
    fn partial_cmp(&self, other: &Origins) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Origins {
    fn cmp(&self, _: &Origins) -> Ordering {
        Ordering::Equal
    }
}

impl Hash for Origins {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}
