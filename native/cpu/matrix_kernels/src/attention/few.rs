//! Both products for a few queries, as in decoding. They read keys and values once, where and as they are stored.

use std::ops::Range;

use fearless_simd::Level;
use fearless_simd::prelude::*;
use half::{bf16, f16};

use excubecl_host::{Input, dispatch};
use excubecl_ir::DType;

use super::AttentionPlan;
use crate::axes::Axes;
use crate::operand::Operand;
use crate::stored::Stored;
use crate::tile::{Lines, MAX_TERMS, Sums};
use crate::vector::{CACHE_LINE, MAX_LANES, load, panel_vectors, prefetch, store};

/// With more, transposing the keys for the micro-kernel is cheaper.
pub const MAX_QUERIES: usize = 8;

/// Keys whose sums are in registers together.
const QUAD: usize = 4;

/// A cache is in memory between tokens, and a head's keys are too far apart for the processor to fetch by itself. On
/// Zen 5, 16 to 64 are alike.
const KEYS_AHEAD: usize = 32;

/// Whether the loops here can read a key or a value that runs along these axes.
pub fn can_read(dtype: DType, along: &Axes) -> bool {
    let is_long_enough = (MAX_LANES..=MAX_LANES * MAX_TERMS).contains(&along.len);
    matches!(dtype, DType::F32 | DType::BF16 | DType::F16) && along.stride == 1 && is_long_enough
}

/// Evenly spaced keys or values, each contiguous.
#[derive(Clone, Copy)]
pub struct Stripes {
    start: *const u8,
    /// In bytes.
    step: isize,
    len: usize,
    /// How much of each to prefetch.
    bytes: usize,
    dtype: DType,
}

impl Stripes {
    /// The keys and the values of a matrix, from one on. The matrix need not exist, if they are only prefetched.
    #[inline]
    pub fn of(plan: &AttentionPlan, inputs: &[Input], batch: usize, first: usize) -> [Stripes; 2] {
        let stripes = |operand: &Operand, input: &Input, keys: &Axes, len| {
            let size = operand.dtype.size() as isize;
            let position = operand.offset as isize + operand.batch.offset(batch) + keys.offset(first);
            let start = input.as_ptr().wrapping_offset(position * size);
            Stripes { start, step: keys.stride * size, len, bytes: len * operand.dtype.size(), dtype: operand.dtype }
        };
        let AttentionPlan { key, value, .. } = plan;
        [stripes(key, &inputs[1], &key.lines, key.depth.len), stripes(value, &inputs[2], &value.depth, value.lines.len)]
    }

    #[inline(always)]
    fn at<E>(self, key: usize) -> *const E {
        self.start.wrapping_offset(key as isize * self.step).cast()
    }

    #[inline(always)]
    fn prefetch(self, keys: Range<usize>) {
        let mut at = 0;
        while at < self.bytes {
            keys.clone().for_each(|key| prefetch(self.at::<u8>(key).wrapping_add(at)));
            at += CACHE_LINE;
        }
    }
}

/// Calls `$function` for the instruction set, the stored type and each set of at most four of the queries.
macro_rules! for_sets_of_queries {
    ($level:expr, $dtype:expr, $count:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            DType::F32 => for_sets_of_queries!(@f32, $level, $count, $function($($argument),*)),
            DType::BF16 => for_sets_of_queries!(@bf16, $level, $count, $function($($argument),*)),
            _ => for_sets_of_queries!(@f16, $level, $count, $function($($argument),*)),
        }
    };
    (@$E:ty, $level:expr, $count:expr, $function:ident($($argument:expr),*)) => {
        dispatch!($level, simd => for first in (0..$count).step_by(4) {
            // SAFETY: the queries' rows hold `count` of them, and each arm takes no more than are left from `first`.
            unsafe {
                match $count - first {
                    1 => $function::<_, $E, 1>(simd, first, $($argument),*),
                    2 => $function::<_, $E, 2>(simd, first, $($argument),*),
                    3 => $function::<_, $E, 3>(simd, first, $($argument),*),
                    _ => $function::<_, $E, 4>(simd, first, $($argument),*),
                }
            }
        })
    };
}

/// Multiplies each query by as many keys as `scores` has columns, and meanwhile fetches their values.
///
/// # Safety
/// The queries are contiguous and as long as the keys, which exist, and the scores have a row for each query.
pub unsafe fn score(level: Level, queries: Lines<f32>, [keys, values]: [Stripes; 2], scores: Sums<f32>) {
    for_sets_of_queries!(level, keys.dtype, queries.lines.len(), score_set(queries, keys, values, scores))
}

#[inline(always)]
unsafe fn score_set<S: Simd, E: Stored<f32>, const ROWS: usize>(
    simd: S,
    first_row: usize,
    queries: Lines<f32>,
    keys: Stripes,
    values: Stripes,
    scores: Sums<f32>,
) {
    let (lanes, zero) = (S::f32s::LEN, S::f32s::splat(simd, 0.0));
    keys.prefetch(0..KEYS_AHEAD.min(scores.columns));
    let rows: [_; ROWS] =
        std::array::from_fn(|row| queries.start.wrapping_offset(queries.lines[first_row + row] + queries.depth[0]));
    let is_new = new_lanes(simd, keys.len);
    for first in (0..scores.columns).step_by(lanes) {
        let mut quads = [[zero; MAX_LANES / QUAD]; ROWS];
        for quad in 0..lanes / QUAD {
            let key = first + quad * QUAD;
            if key >= scores.columns {
                break;
            }
            if key + KEYS_AHEAD < scores.columns {
                keys.prefetch(key + KEYS_AHEAD..key + KEYS_AHEAD + QUAD);
            }
            values.prefetch(key..key + QUAD);
            // The padding of the scores repeats the last key.
            let lines: [*const E; QUAD] = std::array::from_fn(|at| keys.at((key + at).min(scores.columns - 1)));
            let mut totals = [[zero; QUAD]; ROWS];
            // SAFETY: every vector lies inside its line, which is at least one vector long.
            unsafe {
                for at in (0..keys.len / lanes).map(|vector| vector * lanes) {
                    for (key, line) in lines.iter().enumerate() {
                        let factor = E::load(simd, line.add(at));
                        for (totals, row) in totals.iter_mut().zip(rows) {
                            totals[key] = factor.mul_add(load::<S, S::f32s>(simd, row.add(at)), totals[key]);
                        }
                    }
                }
                if !keys.len.is_multiple_of(lanes) {
                    for (key, line) in lines.iter().enumerate() {
                        let factor = E::load(simd, line.add(keys.len - lanes));
                        for (totals, row) in totals.iter_mut().zip(rows) {
                            let query: S::f32s = load(simd, row.add(keys.len - lanes));
                            totals[key] = is_new.select(factor.mul_add(query, totals[key]), totals[key]);
                        }
                    }
                }
            }
            for (quads, totals) in quads.iter_mut().zip(totals) {
                quads[quad] = sum_fours::<S>(totals);
            }
        }
        for (row, quads) in quads.into_iter().enumerate() {
            let sums = match lanes / QUAD {
                1 => quads[0],
                2 => sum_pairs::<S>(quads[0], quads[1]),
                _ => sum_fours::<S>(quads),
            };
            // SAFETY: the row is padded to whole vectors.
            unsafe { store(sums, scores.start.add((first_row + row) * scores.stride + first)) };
        }
    }
}

/// The last vector of a line overlaps the one before, and only these of its lanes count.
#[inline(always)]
fn new_lanes<S: Simd>(simd: S, len: usize) -> S::mask32s {
    let lanes = S::f32s::LEN;
    S::f32s::from_fn(simd, |lane| lane as f32).simd_ge((lanes - len % lanes) as f32)
}

/// The sums of neighbouring lanes: those of `a`, then those of `b`.
#[inline(always)]
fn sum_pairs<S: Simd>(a: S::f32s, b: S::f32s) -> S::f32s {
    a.unzip_low(b) + a.unzip_high(b)
}

#[inline(always)]
fn sum_fours<S: Simd>([a, b, c, d]: [S::f32s; 4]) -> S::f32s {
    sum_pairs::<S>(sum_pairs::<S>(a, b), sum_pairs::<S>(c, d))
}

/// Multiplies `rows` rows of weights by the values, and meanwhile fetches as many of the stripes `ahead`.
///
/// # Safety
/// There is a value for each column of the weights, and the sums have the rows, each as long as a value.
pub unsafe fn mix(level: Level, weights: Sums<f32>, rows: usize, [values, ahead]: [Stripes; 2], sums: Sums<f32>) {
    for_sets_of_queries!(level, values.dtype, rows, mix_set(weights, values, ahead, sums))
}

#[inline(always)]
unsafe fn mix_set<S: Simd, E: Stored<f32>, const ROWS: usize>(
    simd: S,
    first_row: usize,
    weights: Sums<f32>,
    values: Stripes,
    ahead: Stripes,
    sums: Sums<f32>,
) {
    let [weights, sums] =
        [weights, sums].map(|rows| Sums { start: rows.start.wrapping_add(first_row * rows.stride), ..rows });
    let (lanes, mut column) = (S::f32s::LEN, 0);
    while column < values.len {
        let ahead = Stripes { bytes: if column == 0 { ahead.bytes } else { 0 }, ..ahead };
        // SAFETY: that many vectors are left, or for one, the value is at least a vector long.
        column += lanes
            * unsafe {
                match (values.len - column) / lanes {
                    4.. if panel_vectors::<S>() == 4 => {
                        mix_tile::<S, E, ROWS, 4>(simd, weights, [values, ahead], sums, column)
                    }
                    2.. => mix_tile::<S, E, ROWS, 2>(simd, weights, [values, ahead], sums, column),
                    _ => mix_tile::<S, E, ROWS, 1>(simd, weights, [values, ahead], sums, column),
                }
            };
    }
}

/// Computes `VECTORS` vectors of each row, from a column on, and returns their number.
#[inline(always)]
unsafe fn mix_tile<S: Simd, E: Stored<f32>, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    weights: Sums<f32>,
    [values, ahead]: [Stripes; 2],
    sums: Sums<f32>,
    column: usize,
) -> usize {
    let lanes = S::f32s::LEN;
    let first = column.min(values.len - lanes);
    let mut tile = [[S::f32s::splat(simd, 0.0); VECTORS]; ROWS];
    // SAFETY: the tile lies inside the values and the sums, and there is a weight for each row and key.
    unsafe {
        for key in 0..weights.columns {
            ahead.prefetch(key..key + 1);
            let mut factors = tile[0];
            for (vector, factor) in factors.iter_mut().enumerate() {
                *factor = E::load(simd, values.at::<E>(key).add(first + vector * lanes));
            }
            for (row, totals) in tile.iter_mut().enumerate() {
                let weight = S::f32s::splat(simd, *weights.start.add(row * weights.stride + key));
                for (total, factor) in totals.iter_mut().zip(factors) {
                    *total = factor.mul_add(weight, *total);
                }
            }
        }
        for (row, totals) in tile.into_iter().enumerate() {
            for (vector, mut total) in totals.into_iter().enumerate() {
                let place = sums.start.add(row * sums.stride + first + vector * lanes);
                if sums.add {
                    total += load::<S, S::f32s>(simd, place);
                }
                if VECTORS == 1 && first < column {
                    total = new_lanes(simd, values.len).select(total, load(simd, place));
                }
                store(total, place);
            }
        }
    }
    VECTORS
}
