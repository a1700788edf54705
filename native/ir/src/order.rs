//! Sorts indices. The standard library's sort adds some 5 KB for each type of key, so planning shares one copy.

use std::cmp::Ordering;

/// Stable.
#[inline]
pub fn sort_indices<K: Ord>(indices: &mut [usize], key: impl Fn(usize) -> K) {
    sort(indices, &|a, b| key(a).cmp(&key(b)));
}

#[inline(never)]
fn sort(indices: &mut [usize], compare: &dyn Fn(usize, usize) -> Ordering) {
    indices.sort_by(|&a, &b| compare(a, b));
}
