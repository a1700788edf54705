//! A few rows times a matrix whose rows are contiguous.
//!
//! It reads the matrix once, in its own type, adding a few of its rows at a time to sums that stay in cache. Those
//! rows lie far apart, so that each is part of a long run of memory: on Zen 5 that reads bf16 half as fast again as
//! neighbouring rows do. A sum's order depends only on its length.

use fearless_simd::prelude::*;

use crate::gather::Source;
use crate::stored::{Loop, Stored};
use crate::tile::{Lines, Sums};
use crate::vector::{CACHE_LINE, Real, Vector, load, prefetch_near, store};

/// With more rows than this, the micro-kernel is faster.
pub const MAX_ROWS: usize = 4;

/// Rows of the matrix that are read side by side.
const GROUP: usize = 8;

/// How many bytes ahead a narrow type is fetched in each run. On Zen 5 that gains a tenth, but loses as much in f32.
const AHEAD_BYTES: usize = 1024;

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
        // SAFETY: each row of the sums has `columns` elements, and every step is inside the depth.
        unsafe {
            (0..self.left.lines.len()).for_each(|row| start.add(row * stride).write_bytes(0, columns));
            for group in 0..depth / GROUP {
                match self.left.lines.len() {
                    1 => self.add_rows::<S, E, 1, GROUP>(simd, group, depth / GROUP),
                    _ => self.add_rows::<S, E, MAX_ROWS, GROUP>(simd, group, depth / GROUP),
                }
            }
            for row in depth / GROUP * GROUP..depth {
                self.add_rows::<S, E, MAX_ROWS, 1>(simd, row, 0);
            }
        }
    }
}

impl<T: Real> Stream<'_, T> {
    /// How many elements on from a row its run of memory is about [`AHEAD_BYTES`] later.
    fn ahead<E>(&self) -> isize {
        let (elements, columns) = (AHEAD_BYTES / size_of::<E>(), self.sums.columns);
        match self.right.rows {
            [first, second, ..] if columns <= elements => (second - first) * elements.div_ceil(columns) as isize,
            _ => elements as isize,
        }
    }

    /// Adds the terms of `COUNT` steps of the depth, which are `gap` apart, to at most `LINES` lines.
    #[inline(always)]
    unsafe fn add_rows<S: Simd, E: Stored<T>, const LINES: usize, const COUNT: usize>(
        &self,
        simd: S,
        first: usize,
        gap: usize,
    ) {
        let Stream { left, right, sums } = *self;
        let (lanes, zero) = (Vector::<S, T>::LEN, Vector::<S, T>::splat(simd, T::default()));
        let start = right.start.cast::<E>().wrapping_offset(right.columns[0]);
        let rows: [_; COUNT] = std::array::from_fn(|row| start.wrapping_offset(right.rows[first + row * gap]));
        let (lines, whole) = (left.lines.len().clamp(1, LINES), sums.columns - sums.columns % lanes);
        let ahead = if size_of::<E>() < size_of::<f32>() { self.ahead::<E>() } else { 0 };
        if first == 0 && size_of::<E>() < size_of::<f32>() {
            // Nothing came before to fetch the start of each run.
            for at in (0..sums.columns.min(AHEAD_BYTES / size_of::<E>())).step_by(CACHE_LINE / size_of::<E>()) {
                rows.iter().for_each(|row| prefetch_near(row.wrapping_add(at)));
            }
        }
        let mut factors = [[T::default(); COUNT]; LINES];
        // SAFETY: a line's offset plus a depth offset is an element of the left operand, and every column read or
        // written is one of the `sums.columns`.
        unsafe {
            for (factors, offset) in factors.iter_mut().zip(left.lines) {
                *factors =
                    std::array::from_fn(|row| *left.start.wrapping_offset(offset + left.depth[first + row * gap]));
            }
            for at in (0..whole / lanes).map(|vector| vector * lanes) {
                if size_of::<E>() < size_of::<f32>() && (at * size_of::<E>()).is_multiple_of(CACHE_LINE) {
                    rows.iter().for_each(|row| prefetch_near(row.wrapping_offset(at as isize + ahead)));
                }
                let mut vectors = [zero; COUNT];
                for (vector, row) in vectors.iter_mut().zip(rows) {
                    *vector = E::load(simd, row.add(at));
                }
                for (line, factors) in factors[..lines].iter().enumerate() {
                    let (mut sum, total) = (zero, sums.start.add(line * sums.stride + at));
                    for (vector, &factor) in vectors.iter().zip(factors) {
                        sum = vector.mul_add(Vector::<S, T>::splat(simd, factor), sum);
                    }
                    store(load::<S, Vector<S, T>>(simd, total) + sum, total);
                }
            }
            for (line, factors) in factors[..lines].iter().enumerate() {
                for at in whole..sums.columns {
                    let terms = rows.iter().zip(factors).map(|(row, &factor)| (*row.add(at)).widen() * factor);
                    *sums.start.add(line * sums.stride + at) += terms.fold(T::default(), |sum, term| sum + term);
                }
            }
        }
    }
}
