//! Sort, argsort and top-k. An element's index breaks ties, which makes both directions stable.

mod items;
mod keys;

use std::ops::Range;

use excubecl_host::{Context, Input, Output, dispatch_narrow};
use excubecl_ir::{Axis, DType, SortOutput};

use crate::work::{Done, Room, Shared, elements, for_ranges, keep_loop_as_written};
use items::Item;
use keys::{Bits, Keys};

/// Elements compared at once with the worst one kept: one bit of a mask each.
const CHUNK: usize = 32;
/// Selecting beats sorting everything when it keeps at most one in this many.
const MIN_SELECTION_RATIO: usize = 8;
/// Up to this many, the best so far are kept in order by insertion.
const MAX_INSERTION_KEEP: usize = 16;
/// A first bound comes from up to this many elements, which are then still in L1.
const MAX_SAMPLE: usize = 2048;

pub struct SortPlan {
    pub axis: Axis,
    pub descending: bool,
    pub keep: usize,
    pub output: SortOutput,
    pub dtype: DType,
}

impl SortPlan {
    pub fn cost(&self) -> usize {
        let Axis { outer, len, inner } = self.axis;
        (outer * inner).saturating_mul(if self.selects() { len / 2 + 100 * self.keep } else { 10 * len })
    }

    fn selects(&self) -> bool {
        self.keep < self.axis.len && self.keep <= MAX_INSERTION_KEEP || self.keep * MIN_SELECTION_RATIO <= self.axis.len
    }

    pub fn run(&self, context: &Context, input: &Input, outputs: &[Output]) -> Done {
        let needs_indices = self.output != SortOutput::Values || self.selects();
        let sort_lines = match (self.dtype.size(), needs_indices) {
            (1, false) => Self::sort_values::<u8, u32>,
            (2, false) => Self::sort_values::<u16, u32>,
            (4, false) => Self::sort_values::<u32, u32>,
            (_, false) => Self::sort_values::<u64, u64>,
            (1, true) => Self::sort_indices::<u8, u64>,
            (2, true) => Self::sort_indices::<u16, u64>,
            (4, true) => Self::sort_indices::<u32, u64>,
            (_, true) => Self::sort_indices::<u64, u128>,
        };
        let lines = self.axis.outer * self.axis.inner;
        let within_line = Context { threads: context.threads.div_ceil(lines), ..*context };
        for_ranges(context, lines, self.cost(), &|lines| sort_lines(self, &within_line, input, outputs, lines))
    }

    /// The elements of a line, gathered into `copy` if they are apart.
    fn read<'a, B: Bits>(&self, input: &'a [B], line: usize, copy: &'a mut [B]) -> &'a [B] {
        let Axis { len, inner, .. } = self.axis;
        if inner == 1 {
            return &input[line * len..][..len];
        }
        let from = input[line / inner * len * inner + line % inner..].iter().step_by(inner);
        copy.iter_mut().zip(from).for_each(|(to, &element)| *to = element);
        copy
    }

    /// Writes results from `place` on, in a line that only the calling task has.
    fn write<T: Bits>(&self, output: &Output, line: usize, place: usize, results: impl ExactSizeIterator<Item = T>) {
        let (inner, output) = (self.axis.inner, Shared::new(output));
        if inner == 1 {
            // SAFETY: the line belongs to this task.
            let to = unsafe { output.part(line * self.keep + place, results.len()) };
            return to.iter_mut().zip(results).for_each(|(to, result)| *to = result);
        }
        let start = (line / inner * self.keep + place) * inner + line % inner;
        // SAFETY: as above.
        results.enumerate().for_each(|(step, result)| unsafe { output.part(start + step * inner, 1)[0] = result });
    }

    fn copy_len(&self) -> usize {
        if self.axis.inner == 1 { 0 } else { self.axis.len }
    }

    fn spare_len<B>(&self) -> usize {
        if !self.selects() && items::uses_radix(self.axis.len, size_of::<B>()) { self.axis.len } else { 0 }
    }

    /// Sorts bare keys, and turns them back into elements.
    fn sort_values<B: Bits, I: Item>(
        &self,
        context: &Context,
        input: &Input,
        outputs: &[Output],
        lines: Range<usize>,
    ) -> Done {
        let keys = Keys::<B>::new(self.dtype, self.descending);
        let item = |key: B| I::from_bits(key.into().into());
        let (mut copy, mut spare) = (Room::new(self.copy_len())?, Room::new(self.spare_len::<B>())?);
        let mut items = Room::new(self.axis.len)?;
        for line in lines {
            let elements = self.read(elements(input), line, &mut copy);
            items.iter_mut().zip(elements).for_each(|(to, &element)| *to = item(keys.key(element)));
            items::sort(context, &mut items, &mut spare, 0..size_of::<B>())?;
            let kept = &items[..self.keep];
            self.write(&outputs[0], line, 0, kept.iter().map(|item| keys.element(B::truncated(item.bits() as u64))));
            // Zeros and NaNs get their own bits back, in their first order.
            for key in keys.shared() {
                let start = kept.partition_point(|&other| other < item(key));
                let places = (start..kept.len()).take_while(|&place| kept[place] == item(key));
                for (place, &element) in places.zip(elements.iter().filter(|&&element| keys.key(element) == key)) {
                    self.write(&outputs[0], line, place, std::iter::once(element));
                }
            }
        }
        Ok(())
    }

    fn sort_indices<B: Bits, I: Item>(
        &self,
        context: &Context,
        input: &Input,
        outputs: &[Output],
        lines: Range<usize>,
    ) -> Done {
        let keys = Keys::<B>::new(self.dtype, self.descending);
        let (mut copy, mut spare) = (Room::new(self.copy_len())?, Room::new(self.spare_len::<B>())?);
        let mut items: Room<I> = Room::new(if self.selects() { 2 * self.keep + CHUNK } else { self.axis.len })?;
        for line in lines {
            let elements = self.read(elements(input), line, &mut copy);
            if self.selects() {
                select(context, keys, elements, self.keep, &mut items);
            } else {
                fill_indexed(keys, elements, &mut items);
                items::sort(context, &mut items, &mut spare, 4..4 + size_of::<B>())?;
            }
            let indices = items[..self.keep].iter().map(|item| item.bits() as u32);
            if self.output != SortOutput::Indices {
                self.write(&outputs[0], line, 0, indices.clone().map(|index| elements[index as usize]));
            }
            if self.output != SortOutput::Values {
                self.write(&outputs[outputs.len() - 1], line, 0, indices);
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn indexed<B: Bits, I: Item>(key: B, index: usize) -> I {
    I::from_bits(u128::from(key.into()) << 32 | index as u128)
}

fn fill_indexed<B: Bits, I: Item>(keys: Keys<B>, elements: &[B], items: &mut [I]) {
    for (index, (item, &element)) in items.iter_mut().zip(elements).enumerate() {
        *item = indexed(keys.key(element), index);
    }
}

/// Leaves the least `keep` items, in order, at the front of `best`.
///
/// Once some have been seen, few elements beat the worst one kept, so most are only compared in vectors.
fn select<B: Bits, I: Item>(context: &Context, keys: Keys<B>, elements: &[B], keep: usize, best: &mut [I]) {
    let key_of = |item: I| B::truncated((item.bits() >> 32) as u64);
    fill_indexed(keys, &elements[..keep], best);
    best[..keep].sort_unstable();
    let mut bound = key_of(best[keep - 1]);
    if keep <= MAX_INSERTION_KEEP && elements.len() >= 2 * CHUNK {
        let sample = &elements[..elements.len().min(MAX_SAMPLE)];
        bound = bound.min(dispatch_narrow!(context.level, _simd => first_bound(keys, sample, keep)));
    }
    let (mut start, mut held) = (keep, keep);
    while start < elements.len() {
        let (skipped, mut mask) = dispatch_narrow!(context.level, _simd => find_chunk(keys, &elements[start..], bound));
        start += skipped;
        while mask != 0 {
            let index = start + mask.trailing_zeros() as usize;
            mask &= mask - 1;
            let item = indexed(keys.key(elements[index]), index);
            if keep <= MAX_INSERTION_KEEP {
                // Without branches: where an item lands cannot be predicted.
                best[..keep].iter_mut().fold(item, |item: I, kept| std::mem::replace(kept, item.min(*kept)).max(item));
                bound = bound.min(key_of(best[keep - 1]));
            } else {
                best[held] = item;
                held += 1;
            }
        }
        if held >= 2 * keep {
            bound = key_of(*best[..held].select_nth_unstable(keep - 1).1);
            held = keep;
        }
        start += CHUNK;
    }
    if keep > MAX_INSERTION_KEEP {
        best[..held].select_nth_unstable(keep - 1);
        best[..keep].sort_unstable();
    }
}

/// A key that at least `keep` elements are below, or else the greatest key, from the least key of each lane.
/// It spares the many insertions at the start of a line.
#[inline(always)]
fn first_bound<B: Bits>(keys: Keys<B>, elements: &[B], keep: usize) -> B {
    let mut least = [!B::ZERO; CHUNK];
    for chunk in elements.as_chunks::<CHUNK>().0 {
        for (least, &element) in least.iter_mut().zip(chunk) {
            *least = keys.key(element).min(*least);
        }
        keep_loop_as_written();
    }
    let mut ranks = [0u32; CHUNK];
    for other in least {
        for (rank, &key) in ranks.iter_mut().zip(&least) {
            *rank += u32::from(other < key);
        }
        keep_loop_as_written();
    }
    let bounds = least.into_iter().zip(ranks).map(|(key, rank)| if rank >= keep as u32 { key } else { !B::ZERO });
    bounds.fold(!B::ZERO, B::min)
}

/// The start of the first chunk that has keys below `bound`, and a bit for each of those.
#[inline(always)]
fn find_chunk<B: Bits>(keys: Keys<B>, elements: &[B], bound: B) -> (usize, u32) {
    let (chunks, rest) = elements.as_chunks::<CHUNK>();
    for (index, chunk) in chunks.iter().enumerate() {
        let mask = mask_below(keys, chunk, bound);
        if mask != 0 {
            return (index * CHUNK, mask);
        }
    }
    (chunks.len() * CHUNK, mask_below(keys, rest, bound))
}

#[inline(always)]
fn mask_below<B: Bits>(keys: Keys<B>, chunk: &[B], bound: B) -> u32 {
    let mut mask = 0;
    for (bit, &element) in chunk.iter().enumerate() {
        mask |= u32::from(keys.key(element) < bound) << bit;
    }
    mask
}
