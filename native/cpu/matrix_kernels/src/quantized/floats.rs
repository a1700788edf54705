//! Multiplies by the very values that a quantised matrix decodes to.

use std::ops::Range;

use excubecl_fused_kernels::round_to;
use excubecl_host::{OutOfMemory, dispatch};
use excubecl_ir::{DType, Quantized};
use fearless_simd::Level;
use fearless_simd::prelude::*;

use super::instructions::levels;
use super::{COLUMN_UNIT, Piece, QuantizedPlan};
use crate::axes::Steps;
use crate::gather::{Source, gather};
use crate::operand::{Reader, Region};
use crate::tile::{self, Panels, Sums};
use crate::vector::{Widths, load, prefetch, store};
use crate::workspace::Buffer;

/// This many terms of a unit of columns are decoded at a time, and stay in L1 for the micro-kernel.
const TERMS: usize = 128;

pub struct Room<'a> {
    pub decoded: &'a mut Buffer,
    pub transposed: &'a mut Buffer,
    pub steps: &'a mut [Steps; 2],
}

/// # Safety
/// The piece is inside the plan's product, and `words` holds its matrix.
pub(super) unsafe fn multiply(
    plan: &QuantizedPlan,
    level: Level,
    left: &mut Reader<f32>,
    words: *const u32,
    piece: &Piece,
    Room { decoded, transposed, steps: [term_steps, column_steps] }: Room,
) -> Result<(), OutOfMemory> {
    let (widths, term_count) = (Widths::of::<f32>(level), plan.left.depth.len);
    let decoded = decoded.reserve::<f32>(TERMS * COLUMN_UNIT)?;
    for column in piece.columns.clone().step_by(COLUMN_UNIT) {
        let columns = column..piece.columns.end.min(column + COLUMN_UNIT);
        for term in (0..term_count).step_by(TERMS) {
            let terms = term..term_count.min(term + TERMS);
            // SAFETY: both ranges start at a whole unit inside the matrix, and each buffer holds `TERMS` by a unit.
            let right = unsafe {
                if plan.sums_lines {
                    decode(level, plan.matrix, words, [terms.clone(), columns.clone()], decoded, TERMS);
                    let (rows, columns) = (term_steps.of(1, terms.len()), column_steps.of(TERMS, columns.len()));
                    let right = Panels::packed(transposed.reserve(TERMS * COLUMN_UNIT)?, TERMS, widths);
                    gather(level, widths, Source { start: decoded.cast(), dtype: DType::F32, rows, columns }, right);
                    right
                } else {
                    decode(level, plan.matrix, words, [columns.clone(), terms.clone()], decoded, COLUMN_UNIT);
                    Panels::row_major(decoded, COLUMN_UNIT as isize, widths)
                }
            };
            let left = left.lines(&Region { batch: 0, lines: piece.rows.clone(), depth: terms }, false)?;
            let start = piece.sums.wrapping_add(column - piece.columns.start);
            let sums = Sums { start, stride: piece.stride, columns: columns.len(), add: term > 0 };
            // SAFETY: the right operand has just been decoded in whole vectors, and the piece has room for as many.
            unsafe { tile::multiply(level, left, right, 0, sums) };
        }
    }
    Ok(())
}

/// Writes a row for each step of the depth, `stride` apart, and rounds both ranges up to whole panels and groups.
///
/// # Safety
/// The ranges are in the matrix, and start at a panel and a group. `to` has room.
unsafe fn decode(
    level: Level,
    matrix: Quantized,
    words: *const u32,
    [lines, depth]: [Range<usize>; 2],
    to: *mut f32,
    stride: usize,
) {
    let ahead = COLUMN_UNIT / Quantized::PANEL_LINES * matrix.panel_words();
    dispatch!(level, simd => for line in lines.clone().step_by(Quantized::PANEL_LINES) {
        for step in depth.clone().step_by(Quantized::GROUP_DEPTH) {
            let group = line / Quantized::PANEL_LINES * matrix.panel_words()
                + step / Quantized::GROUP_DEPTH * Quantized::group_words(matrix.bits);
            let to = to.wrapping_add((step - depth.start) * stride + line - lines.start);
            // SAFETY: the group is in the matrix, and has its place in `to`.
            unsafe {
                let from = words.add(group);
                // Naming the common type takes the choice of rounding out of its loop.
                match matrix.dtype {
                    DType::F32 => decode_group(simd, matrix.bits, DType::F32, from, ahead, to, stride),
                    narrow => decode_group(simd, matrix.bits, narrow, from, ahead, to, stride),
                }
            }
        }
    })
}

#[inline(always)]
unsafe fn decode_group<S: Simd>(
    simd: S,
    bits: usize,
    dtype: DType,
    group: *const u32,
    ahead: usize,
    to: *mut f32,
    stride: usize,
) {
    let mask = S::i32s::splat(simd, 0xff);
    for line in (0..Quantized::PANEL_LINES).step_by(S::f32s::LEN) {
        for block in 0..2 {
            let (start, bit) = Quantized::block_start(bits, block);
            // SAFETY: every word read is in the group, and every element written in its place.
            unsafe {
                let scale = scales(simd, group.add(line), block);
                let offset = scale * -Quantized::bias(bits) as f32;
                for word in 0..Quantized::BLOCK_WORDS {
                    let from = group.add(start + word * Quantized::PANEL_LINES + line);
                    prefetch(from.wrapping_add(ahead));
                    let codes = load::<S, S::i32s>(simd, from.cast());
                    let levels = if bits == 4 { levels(simd, codes >> bit as u32) } else { codes };
                    for byte in 0..Quantized::WORD_CODES {
                        let level = S::f32s::float_from((levels >> (8 * byte as u32)) & mask);
                        let step = block * Quantized::BLOCK_LEN + word * Quantized::WORD_CODES + byte;
                        store(round_to::<S>(dtype, level.mul_add(scale, offset)), to.add(step * stride + line));
                    }
                }
            }
        }
    }
}

/// The scales of a group's first or second block, for a vector of lines.
///
/// # Safety
/// A vector of words can be read at `from`.
#[inline(always)]
pub unsafe fn scales<S: Simd>(simd: S, from: *const u32, block: usize) -> S::f32s {
    // SAFETY: that is all that it reads.
    let pairs = unsafe { load::<S, S::u32s>(simd, from) };
    (pairs >> (16 * block as u32) << 16).bitcast()
}
