//! Dot products of a few lines with many, with vectors running along the depth.
//!
//! It reads a matrix once, in memory order, where the micro-kernel would have to transpose it first.
//! A sum's order depends only on its length.

use fearless_simd::Level;
use fearless_simd::prelude::*;

use excubecl_host::dispatch;

use crate::tile::{Lines, Sums};
use crate::vector::{MAX_LANES, Real, Vector, load, prefetch};

/// The least depth that fills a vector.
pub const MIN_DEPTH: usize = MAX_LANES;

/// With more lines than this on both sides, transposing for the micro-kernel is cheaper.
pub const MAX_FEW: usize = 4;

/// Lines of the larger side that are read together.
const GROUP: usize = 4;

/// Computes `left · rightᵀ`, writing nothing past the end of a row of `sums`.
///
/// # Safety
/// Every element that the three describe is valid. Both operands' lines are contiguous, and of one length,
/// which is at least [`MIN_DEPTH`].
pub unsafe fn multiply<T: Real>(level: Level, left: Lines<T>, right: Lines<T>, sums: Sums<T>) {
    let pairs = match left.lines.len() <= right.lines.len() {
        true => Pairs { few: left, many: right, sums, steps: [sums.stride, 1] },
        false => Pairs { few: right, many: left, sums, steps: [1, sums.stride] },
    };
    // SAFETY: the caller's promise.
    dispatch!(level, simd => unsafe { multiply_groups(simd, &pairs) })
}

struct Pairs<'a, T> {
    few: Lines<'a, T>,
    many: Lines<'a, T>,
    sums: Sums<T>,
    /// How far the result moves for a line of `few`, and for one of `many`.
    steps: [usize; 2],
}

#[inline(always)]
unsafe fn multiply_groups<S: Simd, T: Real>(simd: S, pairs: &Pairs<T>) {
    let (few, many) = (pairs.few.lines.len(), pairs.many.lines.len());
    let mut first = 0;
    while first < many {
        let is_whole = first + GROUP <= many;
        let mut line = 0;
        while line < few {
            // SAFETY: that many lines are left on each side.
            line += unsafe {
                match (few - line, is_whole) {
                    (2.., true) => multiply_group::<S, T, 2, GROUP>(simd, pairs, line, first),
                    (_, true) => multiply_group::<S, T, 1, GROUP>(simd, pairs, line, first),
                    (_, false) => multiply_group::<S, T, 1, 1>(simd, pairs, line, first),
                }
            };
        }
        first += if is_whole { GROUP } else { 1 };
    }
}

/// Computes `FEW` by `MANY` results, and returns `FEW`.
#[inline(always)]
unsafe fn multiply_group<S: Simd, T: Real, const FEW: usize, const MANY: usize>(
    simd: S,
    pairs: &Pairs<T>,
    first_few: usize,
    first_many: usize,
) -> usize {
    let start = |of: &Lines<T>, line: usize| of.start.wrapping_offset(of.lines[line] + of.depth[0]);
    let few: [_; FEW] = std::array::from_fn(|line| start(&pairs.few, first_few + line));
    let many: [_; MANY] = std::array::from_fn(|line| start(&pairs.many, first_many + line));
    let ahead = pairs.many.lines.get(first_many + 2 * MANY).map_or(0, |next| next - pairs.many.lines[first_many]);
    let (len, lanes) = (pairs.few.depth.len(), Vector::<S, T>::LEN);
    let zero = Vector::<S, T>::splat(simd, T::default());
    let mut totals = [[zero; MANY]; FEW];
    // SAFETY: every vector lies inside its line, which is at least one vector long.
    unsafe {
        for at in (0..len / lanes).map(|vector| vector * lanes) {
            for (index, line) in many.iter().enumerate() {
                prefetch(line.wrapping_offset(ahead).wrapping_add(at));
                let factor: Vector<S, T> = load(simd, line.add(at));
                for (totals, other) in totals.iter_mut().zip(few) {
                    totals[index] = factor.mul_add(load::<S, Vector<S, T>>(simd, other.add(at)), totals[index]);
                }
            }
        }
        if len % lanes != 0 {
            // The last vector overlaps the one before, and only its new lanes count.
            let lane = Vector::<S, T>::from_fn(simd, |lane| T::from(lane as u8));
            let is_new = lane.simd_ge(Vector::<S, T>::splat(simd, T::from((lanes - len % lanes) as u8)));
            for (index, line) in many.iter().enumerate() {
                let factor: Vector<S, T> = load(simd, line.add(len - lanes));
                for (totals, other) in totals.iter_mut().zip(few) {
                    let other: Vector<S, T> = load(simd, other.add(len - lanes));
                    totals[index] = is_new.select(factor.mul_add(other, totals[index]), totals[index]);
                }
            }
        }
        for (line, totals) in totals.iter().enumerate() {
            for (index, total) in totals.iter().enumerate() {
                let place = (first_few + line) * pairs.steps[0] + (first_many + index) * pairs.steps[1];
                let (place, total) = (pairs.sums.start.add(place), total.reduce_sum());
                *place = if pairs.sums.add { *place + total } else { total };
            }
        }
    }
    FEW
}
