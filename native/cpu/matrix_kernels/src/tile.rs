//! The micro-kernel: a tile of sums stays in registers while it runs down the depth.
//!
//! The left operand is read one element at a time through offset tables, so it needs no particular layout.
//! Each sum takes its terms in depth order, whatever tile it falls in, so results depend only on where the
//! caller cuts the depth.

use std::ops::Range;

use fearless_simd::Level;
use fearless_simd::prelude::*;

use excubecl_host::dispatch;

use crate::ahead::{Ahead, Pieces};
use crate::terms::{Floats, IntegerPairs, MultiplyAdd, Terms, Words, from_words, words};
use crate::vector::{CACHE_LINE, Real, Vector, Widths, load, opaque, panel_vectors, prefetch, store};

pub const TILE_ROWS: usize = 6;

/// The most terms that one call should add. With more, equal f32 terms drift towards an error of 1e-5.
pub const MAX_TERMS: usize = 256;

/// Depth steps per turn of the inner loop, and so per prefetch.
const UNROLL: usize = 4;

/// A matrix whose element `(i, k)` is at `start + lines[i] + depth[k]`.
#[derive(Clone, Copy)]
pub struct Lines<'a, T> {
    pub start: *const T,
    pub lines: &'a [isize],
    pub depth: &'a [isize],
}

impl<T> Lines<'_, T> {
    pub fn select(self, lines: Range<usize>) -> Self {
        Lines { lines: &self.lines[lines], ..self }
    }
}

/// A matrix whose element `(k, j)` is at `start + k * step + j / panel * panel_step + j % panel`, for the
/// panel width of the instruction set. Its rows extend to a whole number of vectors.
#[derive(Clone, Copy)]
pub struct Panels<T> {
    pub start: *mut T,
    pub step: isize,
    pub panel_step: isize,
}

impl<T> Panels<T> {
    /// Each panel is one run of memory.
    pub fn packed(start: *mut T, depth: usize, widths: Widths) -> Self {
        Panels { start, step: widths.panel as isize, panel_step: (depth * widths.panel) as isize }
    }

    /// Each row is one run of memory.
    pub fn row_major(start: *mut T, step: isize, widths: Widths) -> Self {
        Panels { start, step, panel_step: widths.panel as isize }
    }

    /// The first rows of the first panels, to be fetched.
    #[inline]
    pub fn ahead(self, rows: usize, panels: usize) -> Ahead {
        let steps = [self.step, self.panel_step].map(|step| step * size_of::<T>() as isize);
        Ahead::grid(self.start.cast(), rows, panels, steps)
    }

    /// The part from this row and panel on.
    #[inline(always)]
    pub fn skip(self, rows: usize, panels: usize) -> Self {
        let start = self.start.wrapping_offset(rows as isize * self.step + panels as isize * self.panel_step);
        Panels { start, ..self }
    }
}

/// Where results go: rows `stride` apart, each with room for a whole number of vectors.
#[derive(Clone, Copy)]
pub struct Sums<T> {
    pub start: *mut T,
    pub stride: usize,
    pub columns: usize,
    /// Whether to add to what is there.
    pub add: bool,
}

/// Computes `left · right`. Meanwhile it fetches the packed panels that lie `ahead` elements past `right`.
///
/// # Safety
/// Every element that the three describe is valid, and `sums` overlaps neither operand.
pub unsafe fn multiply<T: Real>(level: Level, left: Lines<T>, right: Panels<T>, ahead: isize, sums: Sums<T>) {
    let next = Panels { start: right.start.wrapping_offset(ahead), ..right };
    let ahead = match ahead {
        0 => Ahead::NOTHING,
        _ => next.ahead(left.depth.len(), Widths::of::<T>(level).panels(sums.columns)),
    };
    // SAFETY: the strip is the three operands as given, and `ahead` is only prefetched.
    unsafe { multiply_floats(level, Strip::new(left, right, ahead, sums)) }
}

/// # Safety
/// As for [`multiply`], for each of the strip's repeats.
unsafe fn multiply_floats<T: Real>(level: Level, strip: Strip<T>) {
    // SAFETY: floats are terms that every instruction set has.
    dispatch!(level, simd => unsafe { multiply_strips::<_, T, Floats>(simd, strip) })
}

/// As [`multiply`], `count` times, for at most a vector of columns. The operands move on by `steps`, and the sums by their rows.
///
/// # Safety
/// As for [`multiply`], each time.
pub unsafe fn multiply_each<T: Real>(
    level: Level,
    left: Lines<T>,
    right: Panels<T>,
    sums: Sums<T>,
    count: usize,
    steps: [isize; 2],
) {
    let repeats = Repeats { count, steps, sums: left.lines.len() * sums.stride };
    let strip = Strip { repeats, ..Strip::new(left, right, Ahead::NOTHING, sums) };
    // SAFETY: the repeats are the `count` products whose elements are valid.
    unsafe { multiply_floats(level, strip) }
}

/// How often a strip is computed, and how far its operands and its sums move each time.
#[derive(Clone, Copy)]
struct Repeats {
    count: usize,
    steps: [isize; 2],
    sums: usize,
}

const ONCE: Repeats = Repeats { count: 1, steps: [0; 2], sums: 0 };

/// As [`multiply`], for elements that hold any `terms`.
///
/// # Safety
/// As for [`multiply`], with terms that were chosen for `level`.
#[inline]
pub unsafe fn multiply_terms<T: Real>(
    level: Level,
    terms: Terms,
    left: Lines<T>,
    right: Panels<T>,
    ahead: Ahead,
    sums: Sums<T>,
) {
    if const { size_of::<T>() != size_of::<u32>() } || terms == Terms::Floats {
        // SAFETY: the strip is the three operands as given, and every instruction set has floats.
        unsafe { multiply_floats(level, Strip::new(left, right, ahead, sums)) }
    } else if const { size_of::<T>() == size_of::<u32>() } {
        let strip = Strip { converts: terms == Terms::BytePairs, ..Strip::new(left, right, ahead, sums) };
        // SAFETY: the strip is the three operands as given, and `level` has the instructions for these terms.
        unsafe {
            match terms {
                #[cfg(target_arch = "x86_64")]
                Terms::Bf16Pairs => {
                    let simd = level.as_avx512().expect("bf16 pairs are chosen only for AVX-512");
                    multiply_strips::<_, T, crate::terms::Bf16Pairs>(simd, strip)
                }
                Terms::Words => dispatch!(level, simd => multiply_strips::<_, T, Words>(simd, strip)),
                _ => dispatch!(level, simd => multiply_strips::<_, T, IntegerPairs>(simd, strip)),
            }
        }
    }
}

/// One row of tiles.
#[derive(Clone, Copy)]
struct Strip<'a, T> {
    left: Lines<'a, T>,
    right: Panels<T>,
    sums: Sums<T>,
    /// What is still to be fetched.
    ahead: Ahead,
    repeats: Repeats,
    /// Whether integer sums are stored as floats.
    converts: bool,
}

impl<'a, T> Strip<'a, T> {
    /// Every row, for [`multiply_strips`] to divide.
    #[inline(always)]
    fn new(left: Lines<'a, T>, right: Panels<T>, ahead: Ahead, sums: Sums<T>) -> Self {
        Strip { left, right, sums, ahead, repeats: ONCE, converts: false }
    }
}

#[inline(always)]
unsafe fn multiply_strips<S: Simd, T: Real, M: MultiplyAdd>(simd: S, mut strip: Strip<T>) {
    let Strip { left, sums, .. } = strip;
    let panels = sums.columns.div_ceil(panel_vectors::<S>() * Vector::<S, T>::LEN);
    strip.ahead.spread(|| left.lines.len().div_ceil(TILE_ROWS) * panels, left.depth.len() / UNROLL);
    let mut lines = left.lines;
    while !lines.is_empty() {
        // Fewer than four rows cannot hide the latency of a multiply-add, so the last two strips even out.
        let rows = match lines.len() {
            3..TILE_ROWS if !M::IS_COMMON => 2,
            rows @ ..=TILE_ROWS => rows,
            _ if !M::IS_COMMON => TILE_ROWS,
            rows @ ..10 => rows.div_ceil(2),
            _ => TILE_ROWS,
        };
        (strip.left.lines, lines) = lines.split_at(rows);
        // SAFETY: the strip has the next `rows` lines, and its sums start at the first of them.
        unsafe {
            match rows {
                1 => multiply_strip::<S, T, M, 1>(simd, &mut strip),
                2 => multiply_strip::<S, T, M, 2>(simd, &mut strip),
                3 if const { M::IS_COMMON } => multiply_strip::<S, T, M, 3>(simd, &mut strip),
                4 if const { M::IS_COMMON } => multiply_strip::<S, T, M, 4>(simd, &mut strip),
                5 if const { M::IS_COMMON } => multiply_strip::<S, T, M, 5>(simd, &mut strip),
                _ => multiply_strip::<S, T, M, TILE_ROWS>(simd, &mut strip),
            }
        }
        strip.sums.start = strip.sums.start.wrapping_add(rows * sums.stride);
    }
}

/// Kept apart from its caller, so that the inner loop has all the registers.
#[inline(never)]
unsafe fn multiply_strip<S: Simd, T: Real, M: MultiplyAdd, const ROWS: usize>(simd: S, strip: &mut Strip<T>) {
    simd.vectorize(
        #[inline(always)]
        || {
            let rows: [_; ROWS] = std::array::from_fn(|row| strip.left.start.wrapping_offset(strip.left.lines[row]));
            let vectors = strip.sums.columns.div_ceil(Vector::<S, T>::LEN);
            let is_wide = panel_vectors::<S>() == 4;
            if M::IS_COMMON && strip.repeats.count > 1 {
                let (mut strip, mut rows, Repeats { count, steps, sums }) = (*strip, rows, strip.repeats);
                for _ in 0..count {
                    // SAFETY: the operands and the sums have moved on to this repeat.
                    unsafe { multiply_tile::<S, T, M, ROWS, 1>(simd, &mut strip, rows, 0) };
                    rows = rows.map(|row| row.wrapping_offset(steps[0]));
                    strip.right.start = strip.right.start.wrapping_offset(steps[1]);
                    strip.sums.start = strip.sums.start.wrapping_add(sums);
                }
                return;
            }
            let mut done = 0;
            while done < vectors {
                // SAFETY: the tile lies inside the strip. Only the last can be narrower than a panel.
                done += unsafe {
                    match vectors - done {
                        8.. if ROWS == 1 && M::IS_COMMON => multiply_tile::<S, T, M, ROWS, 8>(simd, strip, rows, done),
                        4.. if ROWS <= 2 || is_wide => multiply_tile::<S, T, M, ROWS, 4>(simd, strip, rows, done),
                        3 if (ROWS <= 2 && M::IS_COMMON) || is_wide => {
                            multiply_tile::<S, T, M, ROWS, 3>(simd, strip, rows, done)
                        }
                        2.. => multiply_tile::<S, T, M, ROWS, 2>(simd, strip, rows, done),
                        _ => multiply_tile::<S, T, M, ROWS, 1>(simd, strip, rows, done),
                    }
                };
            }
        },
    )
}

/// Computes `VECTORS` vectors of each row, from the `first`th on, and returns their number.
#[inline(always)]
unsafe fn multiply_tile<S: Simd, T: Real, M: MultiplyAdd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    strip: &mut Strip<T>,
    rows: [*const T; ROWS],
    first: usize,
) -> usize {
    let mut tile = [[Vector::<S, T>::splat(simd, T::default()); VECTORS]; ROWS];
    let mut right = strip.right.skip(0, first / panel_vectors::<S>());
    let Pieces { start: mut piece, step: piece_step, count: mut pieces } = strip.ahead.take();
    let piece_lines = (panel_vectors::<S>() * size_of::<Vector<S, T>>()).div_ceil(CACHE_LINE);
    // To save code, rarer terms unroll only their main tile, and only on wide vectors.
    let is_main = ROWS == TILE_ROWS && VECTORS == panel_vectors::<S>() && size_of::<S::f32s>() > 16;
    let unrolls = M::IS_COMMON || (M::UNROLLS && is_main);
    let (turns, rest) = if unrolls { strip.left.depth.as_chunks::<UNROLL>() } else { (&[][..], strip.left.depth) };
    // SAFETY: the tile lies inside the operands and the sums.
    unsafe {
        for turn in turns {
            if pieces > 0 {
                (0..piece_lines).for_each(|line| prefetch(piece.wrapping_add(line * CACHE_LINE)));
                (piece, pieces) = (piece.wrapping_offset(piece_step), pieces - 1);
            }
            for &at in turn {
                add_terms::<S, T, M, ROWS, VECTORS>(simd, &mut tile, rows, at, &mut right);
            }
        }
        for &at in rest {
            add_terms::<S, T, M, ROWS, VECTORS>(simd, &mut tile, rows, at, &mut right);
        }
        let Sums { start, stride, add, .. } = strip.sums;
        let place = |row: usize, vector: usize| start.add(row * stride + (first + vector) * Vector::<S, T>::LEN);
        if M::SUMS_INTEGERS && strip.converts {
            for sum in tile.as_flattened_mut() {
                *sum = from_words::<S, T>(S::f32s::float_from(words::<S, T>(*sum)).bitcast());
            }
        }
        if add {
            for (row, sums) in tile.iter_mut().enumerate() {
                for (vector, sum) in sums.iter_mut().enumerate() {
                    let before: Vector<S, T> = load(simd, place(row, vector));
                    *sum = if M::SUMS_INTEGERS && !strip.converts {
                        from_words::<S, T>(words::<S, T>(*sum) + words::<S, T>(before))
                    } else {
                        *sum + before
                    };
                }
            }
        }
        for (row, sums) in tile.iter().enumerate() {
            for (vector, &sum) in sums.iter().enumerate() {
                store(sum, place(row, vector));
            }
        }
    }
    VECTORS
}

/// Takes one step down the depth.
#[inline(always)]
unsafe fn add_terms<S: Simd, T: Real, M: MultiplyAdd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    tile: &mut [[Vector<S, T>; VECTORS]; ROWS],
    rows: [*const T; ROWS],
    at: isize,
    right: &mut Panels<T>,
) {
    let mut factors = tile[0];
    for (vector, factor) in factors.iter_mut().enumerate() {
        let panel = right.skip(0, vector / panel_vectors::<S>()).start;
        // SAFETY: the vector is in this row of the right operand.
        *factor = unsafe { load(simd, panel.add(vector % panel_vectors::<S>() * Vector::<S, T>::LEN)) };
    }
    // Written out, because the C library's optimiser leaves a loop around assembly rolled, with the sums in memory.
    macro_rules! add_rows {
        ($($row:literal)*) => {$(
            if let (Some(sums), Some(row)) = (tile.get_mut($row), rows.get($row)) {
                // SAFETY: a line's offset plus a depth offset is an element of the left operand.
                let element = Vector::<S, T>::splat(simd, unsafe { *row.wrapping_offset(at) });
                for (sum, &factor) in sums.iter_mut().zip(&factors) {
                    // SAFETY: the caller chose the terms for this instruction set.
                    *sum = unsafe { M::apply::<S, T>(factor, element, *sum) };
                }
            }
        )*};
    }
    const { assert!(ROWS <= 6) };
    add_rows!(0 1 2 3 4 5);
    right.start = opaque(right.skip(1, 0).start);
}
