//! A few rows times a matrix whose rows are contiguous.
//!
//! It reads the matrix once, in its own type and nearly in memory order, adding a few of its rows at a time to sums
//! that stay in cache. A sum's order depends only on its length.

use fearless_simd::prelude::*;

use crate::gather::Source;
use crate::stored::{Loop, Stored};
use crate::tile::{Lines, Sums};
use crate::vector::{Real, Vector, load, store};

/// With more rows than this, the micro-kernel is faster.
pub const MAX_ROWS: usize = 4;

/// Rows of the matrix that are read side by side.
const GROUP: usize = 8;

/// Columns of those rows that fit half of L1, as f32.
const BAND: usize = 512;

/// The most terms that one call should add, which it does a group at a time.
pub const MAX_DEPTH: usize = 128 * GROUP;

/// `left · right`, where `right` has the same number of contiguous columns as `sums`, from its first column on.
///
/// It writes nothing past the end of a row of the sums, and does not add to what is there.
pub struct Stream<'a, T> {
    pub left: Lines<'a, T>,
    pub right: Source<'a>,
    pub sums: Sums<T>,
}

impl<T: Real> Loop<T> for Stream<'_, T> {
    #[inline(always)]
    unsafe fn run<S: Simd, E: Stored<T>>(&self, simd: S) {
        let Sums { start, stride, columns, .. } = self.sums;
        let depth = self.left.depth.len();
        // SAFETY: the caller's promise.
        unsafe {
            (0..self.left.lines.len()).for_each(|row| start.add(row * stride).write_bytes(0, columns));
            for group in 0..depth / GROUP {
                self.add_rows::<S, E, GROUP>(simd, group * GROUP);
            }
            for row in depth / GROUP * GROUP..depth {
                self.add_rows::<S, E, 1>(simd, row);
            }
        }
    }
}

impl<T: Real> Stream<'_, T> {
    /// Adds the terms of `COUNT` steps of the depth.
    #[inline(always)]
    unsafe fn add_rows<S: Simd, E: Stored<T>, const COUNT: usize>(&self, simd: S, first: usize) {
        let Stream { left, right, sums } = *self;
        let (lanes, zero) = (Vector::<S, T>::LEN, Vector::<S, T>::splat(simd, T::default()));
        let start = right.start.cast::<E>().wrapping_offset(right.columns[0]);
        let rows: [_; COUNT] = std::array::from_fn(|row| start.wrapping_offset(right.rows[first + row]));
        // Later lines find a band of the matrix in L1. A software prefetch measured slower, from any level.
        for band in (0..sums.columns).step_by(BAND) {
            let end = sums.columns.min(band + BAND);
            let whole = end - (end - band) % lanes;
            for (line, &offset) in left.lines.iter().enumerate() {
                // SAFETY: a line's offset plus a depth offset is an element of the left operand, and every column
                // read or written is one of the `sums.columns`.
                unsafe {
                    let factors: [T; COUNT] =
                        std::array::from_fn(|row| *left.start.wrapping_offset(offset + left.depth[first + row]));
                    let totals = sums.start.add(line * sums.stride);
                    for at in (band..whole).step_by(lanes) {
                        let mut sum = zero;
                        for (row, factor) in rows.into_iter().zip(factors) {
                            sum = E::load(simd, row.add(at)).mul_add(Vector::<S, T>::splat(simd, factor), sum);
                        }
                        store(load::<S, Vector<S, T>>(simd, totals.add(at)) + sum, totals.add(at));
                    }
                    for at in whole..end {
                        let terms = rows.iter().zip(factors).map(|(row, factor)| (*row.add(at)).widen() * factor);
                        *totals.add(at) += terms.fold(T::default(), |sum, term| sum + term);
                    }
                }
            }
        }
    }
}
