//! Computes one block of a product, down any length of depth.

use std::ops::Range;

use fearless_simd::Level;

use excubecl_host::OutOfMemory;

use super::{Factors, Method, SMALL_BYTES};
use crate::ahead::Ahead;
use crate::axes::Parts;
use crate::dots::Dots;
use crate::operand::{Reader, Region};
use crate::packed::Packed;
use crate::stream::{self, Stream};
use crate::terms::Terms;
use crate::tile::{self, Lines, MAX_TERMS, Sums, TILE_ROWS};
use crate::vector::{MAX_LANES, Real, Widths};
use crate::workspace::Buffer;

/// Calls of the inner loop that add into the same sums. Longer depths carry on in f64, to bound the error.
const MAX_CALLS: usize = 48;

/// From this many panels on, a copy of a left operand that is strided along the depth pays for itself.
const MIN_PANELS_TO_COPY: usize = 3;

/// Up to this depth, finding a strip of six rows takes about as long as multiplying it.
const SMALL_DEPTH: usize = 16;

/// The most elements of the left operand that are kept as pairs.
const MAX_KEPT_LEN: usize = 1 << 20;

/// Part of one matrix of the result, and the part of the depth to sum.
pub struct Piece {
    pub batch: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub depth: Range<usize>,
}

/// One thread's means of computing pieces.
pub struct Summer<'a, T> {
    pub factors: &'a Factors,
    pub terms: Terms,
    pub level: Level,
    pub widths: Widths,
    pub left: Reader<'a, T>,
    pub right: Reader<'a, T>,
    pub packed: Option<&'a Packed>,
    /// Whether to read the right operand where it lies, for any number of rows.
    pub is_in_place: bool,
    /// Whether the next piece may have the same rows, with the same elements.
    pub keeps_left: bool,
    /// What the next piece is likely to read of the right operand.
    pub following: Option<Region>,
    pub totals: &'a mut Buffer,
}

impl<T: Real> Summer<'_, T> {
    /// Writes the piece's rows `stride` apart.
    ///
    /// # Safety
    /// The piece is inside the product, and `to` has room for its rows as [`Factors::padded`] has them.
    #[inline]
    pub unsafe fn sum(&mut self, piece: &Piece, to: *mut T, stride: usize) -> Result<(), OutOfMemory> {
        let (per_call, max_depth) = self.limits();
        let sums = Sums { start: to, stride, columns: piece.columns.len(), add: false };
        // SAFETY: both ways read only the piece, and write only its padded rows.
        unsafe {
            match piece.depth.len() <= max_depth {
                true => self.sum_short(piece, &piece.depth, per_call, sums),
                false => self.sum_long(piece, sums),
            }
        }
    }

    /// As [`Summer::sum`] for each of these matrices, whose rows follow one another.
    ///
    /// # Safety
    /// As for [`Summer::sum`].
    #[inline]
    pub unsafe fn sum_each(
        &mut self,
        batches: Range<usize>,
        piece: &mut Piece,
        to: *mut T,
        stride: usize,
    ) -> Result<(), OutOfMemory> {
        let matrix_len = piece.rows.len() * stride;
        // SAFETY: each matrix's rows take `matrix_len` elements of the room.
        unsafe {
            if batches.len() > 1 && self.sum_small(&batches, piece, to, stride)? {
                return Ok(());
            }
            batches.enumerate().try_for_each(|(index, batch)| {
                piece.batch = batch;
                self.sum(piece, to.add(index * matrix_len), stride)
            })
        }
    }

    /// Gives false, unless the matrices are small, and differ only in where they start.
    unsafe fn sum_small(
        &mut self,
        batches: &Range<usize>,
        piece: &Piece,
        to: *mut T,
        stride: usize,
    ) -> Result<bool, OutOfMemory> {
        let Factors { left, right, method, .. } = self.factors;
        let region = |batch, lines: &Range<usize>| Region { batch, lines: lines.clone(), depth: piece.depth.clone() };
        let is_plain = *method == Method::Tiles
            && self.terms == Terms::Floats
            && left.dtype == T::DTYPE
            && piece.depth.len() <= SMALL_DEPTH;
        if !is_plain
            || piece.columns.len() > self.widths.vector
            || ![left, right].iter().all(|operand| operand.batch.is_evenly_spaced(batches))
        {
            return Ok(false);
        }
        let ends =
            [batches.start, batches.end - 1].map(|batch| self.right.panels_in_place(&region(batch, &piece.columns)));
        let (panels, step) = match ends {
            [Some(panels), Some(_)] => (panels, right.batch.stride),
            _ => {
                let panels = self.right.stacked_panels(&region(batches.start, &piece.columns), batches.len())?;
                (panels, piece.depth.len() as isize * panels.step)
            }
        };
        let lines = self.left.lines(&region(batches.start, &piece.rows), false)?;
        let sums = Sums { start: to, stride, columns: piece.columns.len(), add: false };
        // SAFETY: the first and last matrices can be read, and so can those between.
        unsafe { tile::multiply_each(self.level, lines, panels, sums, batches.len(), [left.batch.stride, step]) };
        Ok(true)
    }

    /// The most depth that one call of the inner loop takes, and the most that is summed in `T`.
    #[inline]
    fn limits(&self) -> (usize, usize) {
        match self.factors.method {
            Method::Tiles => match self.terms {
                Terms::Words => (MAX_TERMS, usize::MAX),
                // One call's sums are exact, so it takes as many pairs as it would floats.
                Terms::IntegerPairs => (2 * MAX_TERMS, usize::MAX),
                Terms::BytePairs => (2 * MAX_TERMS, MAX_TERMS * MAX_CALLS),
                _ => (MAX_TERMS, MAX_TERMS * MAX_CALLS),
            },
            Method::Stream => (stream::MAX_DEPTH, stream::MAX_DEPTH),
            Method::Dots => (MAX_TERMS * self.widths.vector, MAX_TERMS * self.widths.vector * MAX_CALLS),
        }
    }

    unsafe fn sum_long(&mut self, piece: &Piece, sums: Sums<T>) -> Result<(), OutOfMemory> {
        let (per_call, max_depth) = self.limits();
        let len = piece.rows.len() * sums.columns;
        // SAFETY: the buffer is initialised, and nothing else uses it until this returns.
        let totals = unsafe { std::slice::from_raw_parts_mut(self.totals.reserve::<f64>(len)?, len) };
        totals.fill(0.0);
        for depth in Parts::within(piece.depth.len(), MAX_LANES, max_depth).from(piece.depth.start) {
            // SAFETY: this is part of the piece.
            unsafe { self.sum_short(piece, &depth, per_call, sums)? };
            for (row, totals) in totals.chunks_exact_mut(sums.columns).enumerate() {
                // SAFETY: the row has just been written.
                let row = unsafe { std::slice::from_raw_parts_mut(sums.start.add(row * sums.stride), sums.columns) };
                for (total, sum) in totals.iter_mut().zip(row) {
                    *total += (*sum).into();
                    *sum = T::from_f64(*total);
                }
            }
        }
        Ok(())
    }

    unsafe fn sum_short(
        &mut self,
        piece: &Piece,
        depth: &Range<usize>,
        per_call: usize,
        mut sums: Sums<T>,
    ) -> Result<(), OutOfMemory> {
        for depth in Parts::within(depth.len(), MAX_LANES, per_call).from(depth.start) {
            let left = Region { batch: piece.batch, lines: piece.rows.clone(), depth: depth.clone() };
            let right = Region { batch: piece.batch, lines: piece.columns.clone(), depth };
            // SAFETY: the regions are part of the piece.
            unsafe {
                match self.factors.method {
                    Method::Dots => self.add_dots(&left, &right, sums)?,
                    Method::Tiles => self.add_tiles(piece, &left, &right, sums)?,
                    Method::Stream => self.stream(&left, &right, sums)?,
                }
            }
            sums.add = true;
        }
        Ok(())
    }

    /// The right operand's memory for the next call: the rest of the piece, or else the start of the next one.
    #[inline]
    fn ahead(&self, piece: &Piece, now: &Region) -> Ahead {
        let next = match &self.following {
            _ if now.depth.end < piece.depth.end => Region { depth: now.depth.end..piece.depth.end, ..now.clone() },
            Some(following) if following != now => following.clone(),
            _ => return Ahead::NOTHING,
        };
        let next = Region { depth: next.depth.start..next.depth.end.min(next.depth.start + now.depth.len()), ..next };
        match self.packed {
            Some(packed) => packed
                .panels::<T>(&next)
                .ahead(self.terms.elements(next.depth.len()), self.widths.panels(next.lines.len())),
            None => self.right.ahead(&next),
        }
    }

    #[inline]
    unsafe fn add_tiles(
        &mut self,
        piece: &Piece,
        left: &Region,
        right: &Region,
        sums: Sums<T>,
    ) -> Result<(), OutOfMemory> {
        let (factors, terms, widths) = (self.factors, self.terms, self.widths);
        let (panel_count, ahead) = (widths.panels(sums.columns), self.ahead(piece, right));
        let panels = match self.packed {
            Some(packed) => packed.panels::<T>(right),
            None if terms.are_pairs() => self.right.paired_panels(terms, right)?,
            None => {
                let span = right.depth.len() * factors.right.depth.stride.unsigned_abs() * size_of::<T>();
                self.right.panels(right, self.is_in_place || left.lines.len() <= TILE_ROWS || span <= SMALL_BYTES)?
            }
        };
        let is_strided = factors.left.depth.stride.unsigned_abs() >= MAX_LANES && left.depth.len() >= MAX_LANES;
        let (mut left, mut sums) =
            (Region { batch: left.batch, lines: left.lines.clone(), depth: left.depth.clone() }, sums);
        let strips = left.lines.len() / TILE_ROWS;
        let is_thin = terms == Terms::Floats && sums.columns <= widths.vector && left.depth.len() <= SMALL_DEPTH;
        if is_thin && strips > 2 && factors.left.dtype == T::DTYPE && factors.left.lines.is_evenly_spaced(&left.lines) {
            // The strips differ only in where they start.
            let (first, rows) = (left.lines.start, (strips - 1) * TILE_ROWS);
            let strip = self
                .left
                .lines(&Region { lines: first..first + TILE_ROWS, depth: left.depth.clone(), ..left }, false)?;
            let step = factors.left.lines.stride * TILE_ROWS as isize;
            // SAFETY: these are rows of the region.
            unsafe { tile::multiply_each(self.level, strip, panels, sums, strips - 1, [step, 0]) };
            (left.lines.start, sums.start) = (first + rows, sums.start.wrapping_add(rows * sums.stride));
        }
        let left = &left;
        let lines = match terms.are_pairs() {
            true if self.keeps_left && piece.rows.len() * piece.depth.len() <= MAX_KEPT_LEN => {
                let whole =
                    self.left.kept_paired_lines(terms, &Region { depth: piece.depth.clone(), ..left.clone() })?;
                let first = (left.depth.start - piece.depth.start) / 2;
                Lines { depth: &whole.depth[first..][..terms.elements(left.depth.len())], ..whole }
            }
            true => self.left.paired_lines(terms, left)?,
            false => self.left.lines(left, is_strided && panel_count >= MIN_PANELS_TO_COPY)?,
        };
        // SAFETY: the readers give the regions' elements, and the caller has room for the sums.
        unsafe { tile::multiply_terms(self.level, terms, lines, panels, ahead, sums) };
        Ok(())
    }

    unsafe fn add_dots(&mut self, left: &Region, right: &Region, sums: Sums<T>) -> Result<(), OutOfMemory> {
        let (few, many, steps) = match self.factors.left.lines.len <= self.factors.right.lines.len {
            true => (self.left.lines(left, true)?, self.right.stored_lines(right)?, [sums.stride, 1]),
            false => (self.right.lines(right, true)?, self.left.stored_lines(left)?, [1, sums.stride]),
        };
        // SAFETY: the lines are contiguous, and a plan uses dots only on depths that fill a vector.
        unsafe { T::run_loop(self.level, many.dtype, &Dots { few, many, results: sums.start, steps, add: sums.add }) };
        Ok(())
    }

    unsafe fn stream(&mut self, left: &Region, right: &Region, mut sums: Sums<T>) -> Result<(), OutOfMemory> {
        let left = self.left.lines(left, false)?;
        for run in self.factors.right.lines.runs(right.lines.clone()) {
            sums.columns = run.len();
            let right = self.right.stored_rows(&Region {
                lines: run.start..run.start + 1,
                depth: right.depth.clone(),
                ..*right
            });
            // SAFETY: a plan streams only a readable type whose runs of columns are contiguous.
            unsafe { T::run_loop(self.level, right.dtype, &Stream { left, right, sums }) };
            sums.start = sums.start.wrapping_add(run.len());
        }
        Ok(())
    }
}
