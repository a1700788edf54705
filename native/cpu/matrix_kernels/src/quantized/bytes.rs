//! Quantises rows of the left operand to bytes, in the matrix's own blocks, and multiplies code by code.
//!
//! Each block's sum is an exact integer, and the blocks are added in order, so a result depends on nothing but its own
//! row and line.

use std::ops::Range;

use excubecl_host::OutOfMemory;
use excubecl_ir::Quantized;
use fearless_simd::prelude::*;

use super::Piece;
use super::floats::scales;
use super::instructions::{InstructionSet, Instructions, Integers, with_instructions};
use crate::operand::{Reader, Region};
use crate::vector::{load, prefetch, store};
use crate::workspace::Buffer;

const BLOCK_LEN: usize = Quantized::BLOCK_LEN;
const LINES: usize = Quantized::PANEL_LINES;

/// The left operand is read this much of the depth at a time, in case it has to be copied.
const READ_DEPTH: usize = 1024;
/// How many words ahead a single row prefetches. It reads the matrix from end to end.
const STREAM_AHEAD: usize = 1024;
/// It also touches pages this far ahead, because finding a page takes several trips to memory. With the head start of
/// [`start_fetching`], that made a model's short products 8% quicker.
const PAGES_AHEAD: usize = 8 * PAGE_WORDS;
const PAGE_WORDS: usize = 1024;

/// A loop of at most eight turns, written out. The compiler may leave one around assembly rolled, with the sums in memory.
macro_rules! unrolled {
    ($index:ident < $count:expr => $body:expr) => {
        unrolled!($index < $count => $body, 0 1 2 3 4 5 6 7)
    };
    ($index:ident < $count:expr => $body:expr, $($at:literal)*) => {{
        $(if const { $at < $count } {
            let $index: usize = $at;
            $body;
        })*
    }};
}

/// One block of one row.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct RowBlock {
    codes: [i8; BLOCK_LEN],
    scale: f32,
    /// What taking the bias off the matrix's levels adds to the block's sum.
    correction: i32,
}

/// Quantised rows, in tiles. A tile has its first block of each row, then its second, and so on.
pub struct Rows {
    pub range: Range<usize>,
    set: InstructionSet,
    matrix: Quantized,
    blocks: *mut RowBlock,
}

/// A tile of results, and what it is made from.
#[derive(Clone, Copy)]
struct Tile {
    rows: *const RowBlock,
    panel: *const u32,
    /// Words to the next panel, or 0 if there is none.
    panel_step: usize,
    groups: usize,
    /// Words from each that is read to the one that is prefetched.
    ahead: usize,
    sums: *mut f32,
    stride: usize,
}

/// Asks for the words that come before the first that a tile prefetches.
pub fn start_fetching(words: *const u32) {
    let near = (0..STREAM_AHEAD).step_by(LINES);
    near.chain((STREAM_AHEAD..PAGES_AHEAD).step_by(PAGE_WORDS)).for_each(|word| prefetch(words.wrapping_add(word)));
}

/// The first row and the height of each tile. The last may reach past the rows, which are then padded with zeros.
fn tiles<S: Simd>(_: S, rows: usize) -> impl Iterator<Item = (usize, usize)> {
    // Six rows of two vectors take 24 of AVX-512's registers, half for integer sums and half for floats.
    let most = if S::f32s::LEN == LINES { 6 } else { 4 };
    (0..rows).step_by(most).map(move |first| (first, (rows - first).min(most).next_power_of_two().min(most)))
}

impl Rows {
    /// They stay in `buffer` until its next use.
    pub fn new(
        set: InstructionSet,
        matrix: Quantized,
        left: &mut Reader<f32>,
        range: Range<usize>,
        buffer: &mut Buffer,
    ) -> Result<Rows, OutOfMemory> {
        let blocks = buffer.reserve(range.len().next_multiple_of(super::ROW_UNIT) * 2 * matrix.groups())?;
        let rows = Rows { range, set, matrix, blocks };
        with_instructions!(set, instructions => rows.fill(instructions.simd(), left))?;
        Ok(rows)
    }

    fn fill<S: Simd>(&self, simd: S, left: &mut Reader<f32>) -> Result<(), OutOfMemory> {
        let (count, bias) = (2 * self.matrix.groups(), Quantized::bias(self.matrix.bits));
        for (first, height) in tiles(simd, self.range.len()) {
            // SAFETY: the buffer has room for whole tiles, and any bytes are a block.
            let tile = unsafe { std::slice::from_raw_parts_mut(self.blocks.add(first * count), height * count) };
            let lines = self.range.start + first..self.range.end.min(self.range.start + first + height);
            if lines.len() < height || !self.matrix.depth.is_multiple_of(Quantized::GROUP_DEPTH) {
                tile.fill(RowBlock::default());
            }
            for start in (0..self.matrix.depth).step_by(READ_DEPTH) {
                let depth = start..self.matrix.depth.min(start + READ_DEPTH);
                let read = left.lines(&Region { batch: 0, lines: lines.clone(), depth }, true)?;
                for (row, &line) in read.lines.iter().enumerate() {
                    // SAFETY: the reader gives each line as one run.
                    let run = unsafe {
                        std::slice::from_raw_parts(read.start.offset(line + read.depth[0]), read.depth.len())
                    };
                    let blocks = &mut tile[start / BLOCK_LEN * height + row..];
                    simd.vectorize(
                        #[inline(always)]
                        || quantize_run(simd, run, bias, blocks, height),
                    );
                }
            }
        }
        Ok(())
    }

    /// # Safety
    /// The piece has these rows and is inside the product, and `words` holds the matrix.
    pub(super) unsafe fn multiply(&self, words: *const u32, piece: &Piece) {
        // SAFETY: both calls have the matrix's own bits.
        with_instructions!(self.set, instructions => unsafe {
            match self.matrix.bits {
                4 => self.multiply_with::<_, 4>(instructions, words, piece),
                _ => self.multiply_with::<_, 8>(instructions, words, piece),
            }
        })
    }

    unsafe fn multiply_with<I: Instructions, const BITS: usize>(
        &self,
        instructions: I,
        words: *const u32,
        piece: &Piece,
    ) {
        let (panel_words, groups, is_single) = (self.matrix.panel_words(), self.matrix.groups(), self.range.len() == 1);
        let lanes = Integers::<I>::LEN;
        let width = if lanes == LINES && !is_single { 2 } else { 1 };
        for panel in (piece.columns.start / LINES..piece.columns.end.div_ceil(LINES)).step_by(width) {
            for (first, height) in tiles(instructions.simd(), self.range.len()) {
                let tile = Tile {
                    rows: self.blocks.wrapping_add(first * 2 * groups),
                    panel: words.wrapping_add(panel * panel_words),
                    panel_step: if panel + 1 < self.matrix.panels() { panel_words } else { 0 },
                    groups,
                    ahead: if is_single { STREAM_AHEAD } else { width * panel_words },
                    sums: piece.sums.wrapping_add(first * piece.stride + panel * LINES - piece.columns.start),
                    stride: piece.stride,
                };
                // SAFETY: the tile's panels are in the matrix, and the piece has room for whole tiles.
                unsafe {
                    match (lanes, height) {
                        (LINES, _) if is_single => multiply_tile::<I, BITS, 1, 1>(instructions, &tile),
                        (4, 1) => multiply_tile::<I, BITS, 1, 4>(instructions, &tile),
                        (4, 2) => multiply_tile::<I, BITS, 2, 4>(instructions, &tile),
                        (4, _) => multiply_tile::<I, BITS, 4, 4>(instructions, &tile),
                        (_, 1) => multiply_tile::<I, BITS, 1, 2>(instructions, &tile),
                        (_, 2) => multiply_tile::<I, BITS, 2, 2>(instructions, &tile),
                        (LINES, 6) => multiply_tile::<I, BITS, 6, 2>(instructions, &tile),
                        _ => multiply_tile::<I, BITS, 4, 2>(instructions, &tile),
                    }
                }
            }
        }
    }
}

/// Fills every `step`th block. The last is padded with zeros.
#[inline(always)]
fn quantize_run<S: Simd>(simd: S, run: &[f32], bias: i32, blocks: &mut [RowBlock], step: usize) {
    let (whole, rest) = run.as_chunks::<BLOCK_LEN>();
    for (at, elements) in whole.iter().enumerate() {
        blocks[at * step] = quantize_block(simd, elements, bias);
    }
    if !rest.is_empty() {
        let mut elements = [0.0; BLOCK_LEN];
        elements[..rest.len()].copy_from_slice(rest);
        blocks[whole.len() * step] = quantize_block(simd, &elements, bias);
    }
}

#[inline(always)]
fn quantize_block<S: Simd>(simd: S, elements: &[f32; BLOCK_LEN], bias: i32) -> RowBlock {
    use fearless_simd::{f32x16, i16x32, i32x16, u32x16};
    /// Adding this to a small float rounds it to an integer, and leaves that in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    let (low, high) = (f32x16::from_slice(simd, &elements[..16]), f32x16::from_slice(simd, &elements[16..]));
    // Magnitudes order as their bits do, with NaN greatest, so a block that is not finite makes its results NaN.
    let largest = low.abs().bitcast::<u32x16<S>>().max(high.abs().bitcast::<u32x16<S>>()).reduce_max();
    // Below this the factor would overflow.
    let largest = f32::from_bits(largest.max((128.0 * f32::MIN_POSITIVE).to_bits()));
    let (factor, rounder) = (f32x16::splat(simd, 127.0 / largest), f32x16::splat(simd, ROUNDER));
    let low = low.mul_add(factor, rounder).bitcast::<i32x16<S>>() - rounder.bitcast::<i32x16<S>>();
    let high = high.mul_add(factor, rounder).bitcast::<i32x16<S>>() - rounder.bitcast::<i32x16<S>>();
    let codes: i16x32<S> = low.narrow(high);
    let (first, second) = codes.split();
    RowBlock {
        codes: first.narrow(second).into(),
        scale: if largest.is_finite() { largest * (1.0 / 127.0) } else { f32::NAN },
        correction: (low + high).reduce_sum().wrapping_mul(-bias),
    }
}

/// Kept apart from its caller, so that the inner loop has all the registers.
#[inline(never)]
unsafe fn multiply_tile<I: Instructions, const BITS: usize, const ROWS: usize, const VECTORS: usize>(
    instructions: I,
    tile: &Tile,
) {
    type Floats<I> = <<I as Instructions>::Simd as Simd>::f32s;
    let (simd, lanes) = (instructions.simd(), Integers::<I>::LEN);
    simd.vectorize(
        #[inline(always)]
        || {
            let Tile { mut rows, panel, panel_step, groups, ahead, sums, stride } = *tile;
            let mut group: [_; VECTORS] = std::array::from_fn(|vector| {
                panel.wrapping_add(vector * lanes / LINES * panel_step + vector * lanes % LINES)
            });
            let mut totals = [[Floats::<I>::splat(simd, 0.0); VECTORS]; ROWS];
            // SAFETY: the caller's tile has this many groups of each panel, two blocks of each row for each of them,
            // and room for its sums.
            unsafe {
                // One block a turn: given two, the compiler puts off the first one's scaling, and spills its sums.
                for block in (0..2 * groups).map(|block| block % 2) {
                    add_block::<I, BITS, ROWS, VECTORS>(instructions, &mut totals, rows, group, block, ahead);
                    rows = rows.add(ROWS);
                    group = group.map(|words| words.wrapping_add(block * Quantized::group_words(BITS)));
                }
                for (row, totals) in totals.iter().enumerate() {
                    for (vector, &total) in totals.iter().enumerate() {
                        store(total, sums.add(row * stride + vector * lanes));
                    }
                }
            }
        },
    )
}

/// Adds the terms of a group's first or second block.
#[inline(always)]
unsafe fn add_block<I: Instructions, const BITS: usize, const ROWS: usize, const VECTORS: usize>(
    instructions: I,
    totals: &mut [[<I::Simd as Simd>::f32s; VECTORS]; ROWS],
    rows: *const RowBlock,
    group: [*const u32; VECTORS],
    block: usize,
    ahead: usize,
) {
    let (simd, (start, bit)) = (instructions.simd(), Quantized::block_start(BITS, block));
    let mut sums = [[Integers::<I>::splat(simd, 0); VECTORS]; ROWS];
    // SAFETY: every word read is in the group, and `rows` has a block for each row.
    unsafe {
        if BITS == 4 || !I::UNBIASES_8_BITS {
            unrolled!(row < ROWS => sums[row] = [Integers::<I>::splat(simd, (*rows.add(row)).correction); VECTORS]);
        }
        unrolled!(word < Quantized::BLOCK_WORDS => {
            let mut levels = sums[0];
            unrolled!(vector < VECTORS => {
                let from = group[vector].add(start + word * LINES);
                // In 4 bits both blocks read the same words, and each fetches half of those ahead.
                if (vector * Integers::<I>::LEN).is_multiple_of(LINES) && (BITS == 8 || word.is_multiple_of(2)) {
                    prefetch(from.wrapping_add(ahead + if BITS == 4 { block * LINES } else { 0 }));
                }
                levels[vector] = load(simd, from.cast());
                if BITS == 4 {
                    levels[vector] = instructions.levels(levels[vector] >> bit as u32);
                }
            });
            add_word::<I, BITS, ROWS, VECTORS>(instructions, &mut sums, &levels, rows.cast::<i32>().add(word).cast());
        });
        unrolled!(vector < VECTORS => {
            if (vector * Integers::<I>::LEN).is_multiple_of(LINES) {
                prefetch(group[vector].wrapping_add(ahead));
            }
            if ROWS == 1 && vector == 0 {
                prefetch(group[vector].wrapping_add(PAGES_AHEAD));
            }
            let scale = scales(simd, group[vector], block);
            unrolled!(row < ROWS => {
                let sum = <I::Simd as Simd>::f32s::float_from(sums[row][vector]);
                totals[row][vector] = sum.mul_add(scale * (*rows.add(row)).scale, totals[row][vector]);
            })
        });
    }
}

/// Adds four terms to each sum. `first` points at the first row's four bytes, and the others are a block apart.
#[inline(always)]
unsafe fn add_word<I: Instructions, const BITS: usize, const ROWS: usize, const VECTORS: usize>(
    instructions: I,
    sums: &mut [[Integers<I>; VECTORS]; ROWS],
    levels: &[Integers<I>; VECTORS],
    first: *const RowBlock,
) {
    unrolled!(row < ROWS => {
        // SAFETY: the tile has a block for each row.
        let bytes = Integers::<I>::splat(instructions.simd(), unsafe { first.add(row).cast::<i32>().read() });
        unrolled!(vector < VECTORS => sums[row][vector] = instructions.add::<BITS>(sums[row][vector], levels[vector], bytes))
    })
}
