//! Computes one block of a product, down any length of depth.

use std::ops::Range;

use fearless_simd::Level;

use excubecl_host::OutOfMemory;

use super::packed::Packed;
use super::{Method, ProductPlan, SMALL_BYTES};
use crate::axes::Parts;
use crate::operand::{Reader, Region};
use crate::tile::{Sums, TILE_ROWS};
use crate::vector::{MAX_LANES, Real, Widths};
use crate::workspace::Buffer;
use crate::{dots, tile};

/// Calls of the inner loop that add into the same sums. Longer depths carry on in f64, to bound the error.
const MAX_CALLS: usize = 48;

/// From this many panels on, a copy of a left operand that is strided along the depth pays for itself.
const MIN_PANELS_TO_COPY: usize = 3;

/// Lines that [`Method::Dots`] takes at a time when it has to copy them, so that the copy stays in cache.
const COPIED_LINES: usize = 8;

/// Part of one matrix of the result, and the part of the depth to sum.
pub struct Piece {
    pub batch: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub depth: Range<usize>,
}

/// One thread's means of computing pieces.
pub struct Summer<'a, T> {
    pub plan: &'a ProductPlan,
    pub level: Level,
    pub widths: Widths,
    pub left: Reader<'a, T>,
    pub right: Reader<'a, T>,
    pub packed: Option<&'a Packed>,
    pub totals: &'a mut Buffer,
}

impl<T: Real> Summer<'_, T> {
    /// Writes the piece's rows `stride` apart.
    ///
    /// # Safety
    /// The piece is inside the product, and `to` has room for its rows in whole vectors.
    #[inline]
    pub unsafe fn sum(&mut self, piece: &Piece, to: *mut T, stride: usize) -> Result<(), OutOfMemory> {
        let per_call = self.plan.depth_per_call(self.widths);
        let sums = Sums { start: to, stride, columns: piece.columns.len(), add: false };
        // SAFETY: the caller's promise.
        unsafe {
            match piece.depth.len() <= per_call * MAX_CALLS {
                true => self.sum_short(piece, &piece.depth, per_call, sums),
                false => self.sum_long(piece, per_call, sums),
            }
        }
    }

    unsafe fn sum_long(&mut self, piece: &Piece, per_call: usize, sums: Sums<T>) -> Result<(), OutOfMemory> {
        let len = piece.rows.len() * sums.columns;
        // SAFETY: the buffer is initialised, and nothing else uses it until this returns.
        let totals = unsafe { std::slice::from_raw_parts_mut(self.totals.reserve::<f64>(len)?, len) };
        totals.fill(0.0);
        for depth in Parts::within(piece.depth.len(), MAX_LANES, per_call * MAX_CALLS).from(piece.depth.start) {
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
                match self.plan.method {
                    Method::Dots => self.add_dots(&left, &right, sums)?,
                    Method::Tiles | Method::Stream => self.add_tiles(&left, &right, sums)?,
                }
            }
            sums.add = true;
        }
        Ok(())
    }

    #[inline]
    unsafe fn add_tiles(&mut self, left: &Region, right: &Region, sums: Sums<T>) -> Result<(), OutOfMemory> {
        let (plan, widths) = (self.plan, self.widths);
        let panel_count = widths.panels(sums.columns);
        let (panels, ahead) = match self.packed {
            Some(packed) => {
                // Next comes the rest of these panels, and after that the start of the next block's.
                let panels = packed.panels::<T>(right);
                let skipped = if right.depth.end == plan.right.depth.len { panel_count - 1 } else { 0 };
                (panels, right.depth.len() as isize * panels.step + skipped as isize * panels.panel_step)
            }
            None => {
                let span = right.depth.len() * plan.right.depth.stride.unsigned_abs() * size_of::<T>();
                (self.right.panels(right, left.lines.len() <= TILE_ROWS || span <= SMALL_BYTES)?, 0)
            }
        };
        let is_strided = plan.left.depth.stride.unsigned_abs() >= MAX_LANES && left.depth.len() >= MAX_LANES;
        let lines = self.left.lines(left, is_strided && panel_count >= MIN_PANELS_TO_COPY)?;
        // SAFETY: the readers give the regions' elements, and the caller has room for the sums.
        unsafe { tile::multiply(self.level, lines, panels, ahead, sums) };
        Ok(())
    }

    unsafe fn add_dots(&mut self, left: &Region, right: &Region, sums: Sums<T>) -> Result<(), OutOfMemory> {
        let groups = |reader: &Reader<T>, region: &Region| {
            let limit = if reader.has_contiguous_lines(region) { usize::MAX } else { COPIED_LINES };
            Parts::within(region.lines.len(), COPIED_LINES, limit).from(region.lines.start)
        };
        for rows in groups(&self.left, left) {
            let start = sums.start.wrapping_add((rows.start - left.lines.start) * sums.stride);
            let rows = self.left.lines(&Region { lines: rows, depth: left.depth.clone(), ..*left }, true)?;
            for columns in groups(&self.right, right) {
                let sums = Sums { start: start.wrapping_add(columns.start - right.lines.start), ..sums };
                let columns =
                    self.right.lines(&Region { lines: columns, depth: right.depth.clone(), ..*right }, true)?;
                // SAFETY: the lines are contiguous, and a plan uses dots only on depths that fill a vector.
                unsafe { dots::multiply(self.level, rows, columns, sums) };
            }
        }
        Ok(())
    }
}
