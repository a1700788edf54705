//! Dot products of a few lines with many, with vectors running along the depth.
//!
//! It reads a matrix once, as a few long runs of memory, where the micro-kernel would have to transpose it first.
//! A sum's order depends only on its length.

use fearless_simd::prelude::*;

use crate::gather::Source;
use crate::stored::{Loop, Stored};
use crate::tile::Lines;
use crate::vector::{MAX_LANES, Real, Vector, load, panel_vectors, prefetch_near};

/// The least depth that fills a vector.
pub const MIN_DEPTH: usize = MAX_LANES;

/// With more lines than this on both sides, transposing for the micro-kernel is cheaper.
pub const MAX_FEW: usize = 4;

/// Lines of the larger side that are read together.
const GROUP: usize = 4;

/// How far ahead to prefetch in each run: together, about what memory delivers in the time that one request takes.
const AHEAD_BYTES: usize = 1024;

/// The dot product of each line of `few` with each row of `many`.
///
/// Those are contiguous and of one length, which is at least [`MIN_DEPTH`].
pub struct Dots<'a, T> {
    pub few: Lines<'a, T>,
    pub many: Source<'a>,
    pub results: *mut T,
    /// How far the result moves for a line of `few`, and for a row of `many`.
    pub steps: [usize; 2],
    /// Whether to add to the results that are there.
    pub add: bool,
}

impl<T: Real> Loop<T> for Dots<'_, T> {
    #[inline(always)]
    unsafe fn run<S: Simd, E: Stored<T>>(&self, simd: S) {
        let (few, many) = (self.few.lines.len(), self.many.rows.len());
        let rows_ahead = AHEAD_BYTES.div_ceil(size_of::<E>() * self.few.depth.len());
        let ahead = (self.many.rows[many.min(2) - 1] - self.many.rows[0]) * rows_ahead as isize;
        let gap = many / GROUP;
        for first in (0..gap).chain(gap * GROUP..many) {
            let mut line = 0;
            while line < few {
                let rows = [first, gap];
                // SAFETY: that many lines are left on each side.
                line += unsafe {
                    match (few - line, first < gap) {
                        (4.., true) if const { panel_vectors::<S>() == 4 } => {
                            multiply_group::<S, T, E, 4, GROUP>(simd, self, line, rows, ahead)
                        }
                        (2.., true) => multiply_group::<S, T, E, 2, GROUP>(simd, self, line, rows, ahead),
                        (_, true) => multiply_group::<S, T, E, 1, GROUP>(simd, self, line, rows, ahead),
                        (_, false) => multiply_group::<S, T, E, 1, 1>(simd, self, line, rows, ahead),
                    }
                };
            }
        }
    }
}

/// Computes `FEW` by `MANY` results, for rows that are `gap` apart, and returns `FEW`.
#[inline(always)]
unsafe fn multiply_group<S: Simd, T: Real, E: Stored<T>, const FEW: usize, const MANY: usize>(
    simd: S,
    dots: &Dots<T>,
    first_few: usize,
    [first_many, gap]: [usize; 2],
    ahead: isize,
) -> usize {
    let (Lines { start, lines, depth }, Source { rows, columns, .. }) = (dots.few, dots.many);
    let few: [_; FEW] = std::array::from_fn(|line| start.wrapping_offset(lines[first_few + line] + depth[0]));
    let first = dots.many.start.cast::<E>().wrapping_offset(columns[0]);
    let many: [_; MANY] = std::array::from_fn(|row| first.wrapping_offset(rows[first_many + row * gap]));
    let (len, lanes) = (depth.len(), Vector::<S, T>::LEN);
    let zero = Vector::<S, T>::splat(simd, T::default());
    let mut totals = [[zero; MANY]; FEW];
    // SAFETY: every vector lies inside its line, which is at least one vector long.
    unsafe {
        for at in (0..len / lanes).map(|vector| vector * lanes) {
            for (index, line) in many.iter().enumerate() {
                prefetch_near(line.wrapping_offset(ahead).wrapping_add(at));
                let factor = E::load(simd, line.add(at));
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
                let factor = E::load(simd, line.add(len - lanes));
                for (totals, other) in totals.iter_mut().zip(few) {
                    let other: Vector<S, T> = load(simd, other.add(len - lanes));
                    totals[index] = is_new.select(factor.mul_add(other, totals[index]), totals[index]);
                }
            }
        }
        for (line, totals) in totals.iter().enumerate() {
            for (index, total) in totals.iter().enumerate() {
                let place = (first_few + line) * dots.steps[0] + (first_many + index * gap) * dots.steps[1];
                let (place, total) = (dots.results.add(place), total.reduce_sum());
                *place = if dots.add { *place + total } else { total };
            }
        }
    }
    FEW
}
