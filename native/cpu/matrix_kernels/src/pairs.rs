//! Copies a block of an operand as 16-bit halves, so that two steps of the depth can share a lane.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, u16x8, u64x2};

use excubecl_host::dispatch_narrow;
use excubecl_ir::DType;

use crate::axes::Axes;
use crate::terms::Terms;
use crate::tile::Panels;
use crate::vector::{Widths, load, store};
#[cfg(target_arch = "x86_64")]
use crate::{rounded::ToHalves, stored::RunLoop};

/// Elements that are copied at once. It divides the width of a panel.
const CHUNK: usize = 8;

/// A matrix of halves, whose rows are contiguous.
#[derive(Clone, Copy)]
pub struct Halves {
    pub start: *mut u16,
    pub rows: usize,
    pub columns: usize,
    /// How far apart the rows are. It is even, and has room for whole vectors of columns.
    pub step: usize,
}

impl Halves {
    /// Copies the elements at `rows[i] + axes.offset(range.start + j)`. An odd row ends with a zero.
    ///
    /// # Safety
    /// Those can be read as `dtype`, for which `terms` were chosen, and it has their shape.
    pub unsafe fn fill(
        self,
        level: Level,
        terms: Terms,
        (from, dtype): (*const u8, DType),
        rows: &[isize],
        axes: &Axes,
        range: &Range<usize>,
    ) {
        for run in axes.runs(range.clone()) {
            let from = from.wrapping_offset(axes.offset(run.start) * dtype.size() as isize);
            let to = Halves { start: self.start.wrapping_add(run.start - range.start), columns: run.len(), ..self };
            #[cfg(target_arch = "x86_64")]
            if terms == Terms::Bf16Pairs {
                // SAFETY: the run lies inside `range`, and `to` starts at its column.
                unsafe { f32::run_loop(level, dtype, &ToHalves { from, rows, stride: axes.stride, to }) };
                continue;
            }
            debug_assert!(terms.are_integers());
            // SAFETY: the run lies inside `range`, `to` starts at its column, and each arm reads the stored type.
            dispatch_narrow!(level, simd => unsafe {
                match dtype.size() {
                    1 if dtype.is_signed_integer() => to.fill_run::<_, i8>(simd, from.cast(), rows, axes.stride),
                    1 => to.fill_run::<_, u8>(simd, from, rows, axes.stride),
                    _ => to.fill_run::<_, u16>(simd, from.cast(), rows, axes.stride),
                }
            })
        }
        if self.columns % 2 == 1 {
            // SAFETY: the step is even, so there is room.
            (0..self.rows).for_each(|row| unsafe { *self.start.add(row * self.step + self.columns) = 0 });
        }
    }

    #[inline(always)]
    unsafe fn fill_run<S: Simd, E: Half>(self, simd: S, from: *const E, rows: &[isize], stride: isize) {
        for (row, &offset) in rows.iter().enumerate() {
            // SAFETY: each column is an element of the source, and has its place in the row.
            unsafe {
                let (from, to) = (from.wrapping_offset(offset), self.start.add(row * self.step));
                if stride == 1 && self.columns >= CHUNK {
                    let last = self.columns - CHUNK;
                    for at in (0..last.div_ceil(CHUNK)).map(|chunk| chunk * CHUNK) {
                        store(E::load(simd, from.add(at)), to.add(at));
                    }
                    store(E::load(simd, from.add(last)), to.add(last));
                } else {
                    for at in 0..self.columns {
                        *to.add(at) = (*from.offset(at as isize * stride)).into() as u16;
                    }
                }
            }
        }
    }

    /// Makes a row of pairs from every two rows, with zeros after an odd last one. The lanes past the last column
    /// get what the room after the rows held.
    ///
    /// # Safety
    /// `to` has 32-bit elements, and room for the pairs in whole chunks and vectors.
    pub unsafe fn interleave<T: Copy>(self, level: Level, widths: Widths, to: Panels<T>) {
        dispatch_narrow!(level, simd => {
            for at in (0..widths.padded(self.columns)).step_by(CHUNK) {
                let to = to.skip(0, at >> widths.panel.trailing_zeros());
                // SAFETY: both sides have room for the chunk, in each of their rows.
                unsafe {
                    let row = |row: usize| u16::load(simd, self.start.add(row * self.step + at));
                    let place = |pair: usize| to.skip(pair, 0).start.add(at & (widths.panel - 1)).cast();
                    for pair in 0..self.rows / 2 {
                        store_pairs(row(2 * pair), row(2 * pair + 1), place(pair));
                    }
                    if self.rows % 2 == 1 {
                        store_pairs(row(self.rows - 1), u16x8::splat(simd, 0), place(self.rows / 2));
                    }
                }
            }
        })
    }
}

/// # Safety
/// `to` has room for both.
#[inline(always)]
unsafe fn store_pairs<S: Simd>(low: u16x8<S>, high: u16x8<S>, to: *mut u16) {
    let (before, after) = low.interleave(high);
    // SAFETY: the two chunks follow one another in the room at `to`.
    unsafe {
        store(before, to);
        store(after, to.add(CHUNK));
    }
}

/// A type that can be widened to 16 bits a chunk at a time.
trait Half: Copy + Into<i32> {
    /// # Safety
    /// A chunk can be read at `from`.
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> u16x8<S>;
}

impl Half for u16 {
    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const u16) -> u16x8<S> {
        // SAFETY: a chunk of `u16` is one vector.
        unsafe { load(simd, from) }
    }
}

impl Half for u8 {
    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const u8) -> u16x8<S> {
        // SAFETY: a chunk of bytes is one word.
        let bytes = u64x2::splat(simd, unsafe { from.cast::<u64>().read_unaligned() });
        simd.widen_u8x16(bytes.bitcast()).0
    }
}

impl Half for i8 {
    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const i8) -> u16x8<S> {
        // SAFETY: a chunk of bytes is one word.
        let bytes = u64x2::splat(simd, unsafe { from.cast::<u64>().read_unaligned() });
        simd.widen_i8x16(bytes.bitcast()).0.bitcast()
    }
}
