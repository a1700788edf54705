//! Sorts unsigned integers. Equal items cannot be told apart, so every method gives the same result.

use std::ops::Range;

use bytemuck::Pod;
use excubecl_host::Context;

use crate::work::{Done, GROUP, Room, for_both};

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
pub fn sort<I: Item>(context: &Context, items: &mut Room<I>, spare: &mut Room<I>, key_bytes: Range<usize>) -> Done {
    if size_of::<I>() <= 8 && uses_radix(items.len(), key_bytes.len()) {
        radix_sort(items, spare, key_bytes);
        Ok(())
    } else {
        split_sort(context, items, context.threads)
    }
}

fn split_sort<I: Item>(context: &Context, items: &mut [I], threads: usize) -> Done {
    if threads == 1 || items.len() < 2 * MIN_SPLIT_LEN {
        items.sort_unstable();
        return Ok(());
    }
    let (low, _, high) = items.select_nth_unstable(items.len() / 2);
    for_both(context, [low, high], &|half| split_sort(context, half, threads.div_ceil(2)))
}

fn radix_sort<I: Item>(items: &mut Room<I>, spare: &mut Room<I>, key_bytes: Range<usize>) {
    let mut counts = [[0u32; 256]; MAX_RADIX_PASSES];
    let lowest = 8 * key_bytes.start;
    let key = |item: I| (item.bits() as u64 >> lowest) as u32;
    let mut count =
        |key: u32| counts.iter_mut().zip(key.to_le_bytes()).for_each(|(counts, digit)| counts[usize::from(digit)] += 1);
    let (groups, rest) = items.as_chunks::<GROUP>();
    groups.iter().for_each(|group| group.map(key).into_iter().for_each(&mut count));
    rest.iter().map(|&item| key(item)).for_each(count);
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
        let mut claim = |item: I| {
            let place = &mut places[digit(item)];
            std::mem::replace(place, *place + 1) as usize
        };
        let (groups, rest) = items.as_chunks::<GROUP>();
        for &group in groups {
            let places = group.map(&mut claim);
            places.into_iter().zip(group).for_each(|(place, item)| sorted[place] = item);
        }
        rest.iter().for_each(|&item| sorted[claim(item)] = item);
        std::mem::swap(items, spare);
    }
}
