//! Sorts unsigned integers. Equal items cannot be told apart, so every method gives the same result.

use std::ops::Range;

use bytemuck::Pod;
use excubecl_host::Context;

use crate::work::{Room, for_both};

/// Below this many items per pass, clearing and summing the counters costs more than comparing does.
const MIN_RADIX_LEN_PER_PASS: usize = 32;
/// With more key bytes than this, comparing is faster than a pass per byte.
const MAX_RADIX_PASSES: usize = 4;
/// A part this long takes several times longer to sort than to hand to another thread.
const MIN_SPLIT_LEN: usize = 1 << 14;

/// A key, alone or above the 32-bit index of its element.
pub trait Item: Pod + Ord + Send + Sync {
    fn from_bits(bits: u128) -> Self;
    fn bits(self) -> u128;
}

macro_rules! item {
    ($($item:ty),*) => {$(
        impl Item for $item {
            #[inline(always)]
            fn from_bits(bits: u128) -> Self {
                bits as Self
            }

            #[inline(always)]
            fn bits(self) -> u128 {
                self.into()
            }
        }
    )*};
}

item!(u32, u64, u128);

/// Whether [`sort`] needs spare room for `len` items with keys of this many bytes.
pub fn uses_radix(len: usize, key_size: usize) -> bool {
    key_size <= MAX_RADIX_PASSES && len >= MIN_RADIX_LEN_PER_PASS * key_size
}

/// Sorts items whose keys are in the given bytes, and which are already in order on the bytes below those.
pub fn sort<I: Item>(context: &Context, items: &mut Room<I>, spare: &mut Room<I>, key_bytes: Range<usize>) {
    if size_of::<I>() <= 8 && uses_radix(items.len(), key_bytes.len()) {
        radix_sort(items, spare, key_bytes)
    } else {
        split_sort(context, items, context.threads)
    }
}

fn split_sort<I: Item>(context: &Context, items: &mut [I], threads: usize) {
    if threads == 1 || items.len() < 2 * MIN_SPLIT_LEN {
        return items.sort_unstable();
    }
    let (low, _, high) = items.select_nth_unstable(items.len() / 2);
    for_both(context, [low, high], &|half| split_sort(context, half, threads.div_ceil(2)));
}

fn radix_sort<I: Item>(items: &mut Room<I>, spare: &mut Room<I>, key_bytes: Range<usize>) {
    let mut counts = [[0u32; 256]; MAX_RADIX_PASSES];
    let lowest = 8 * key_bytes.start;
    for item in items.iter() {
        let key = (item.bits() as u64 >> lowest) as u32;
        counts.iter_mut().zip(key.to_le_bytes()).for_each(|(counts, digit)| counts[usize::from(digit)] += 1);
    }
    for (byte, places) in key_bytes.zip(&mut counts) {
        let digit = |item: I| usize::from((item.bits() as u64 >> (8 * byte)) as u8);
        if places[digit(items[0])] as usize == items.len() {
            continue;
        }
        let mut next = 0;
        for place in places.iter_mut() {
            next += std::mem::replace(place, next);
        }
        let sorted = &mut spare[..];
        for &item in items.iter() {
            let place = &mut places[digit(item)];
            sorted[*place as usize] = item;
            *place += 1;
        }
        std::mem::swap(items, spare);
    }
}
