//! The softmax over keys that arrive a block at a time.
//!
//! A row gives NaN exactly when the whole-row form does: for a NaN or +inf score, or when every score is -inf.

use std::f32::consts::{LN_2, LOG2_E};

use fearless_simd::Level;
use fearless_simd::prelude::*;

use excubecl_host::dispatch;

use crate::tile::Sums;
use crate::vector::{load, store};

/// What a query has seen so far.
#[derive(Clone, Copy)]
pub struct Running {
    greatest: f32,
    /// The sum of the weights, which are relative to `greatest`.
    total: f32,
}

impl Running {
    /// The least finite score, so that a first block of -inf gets weights of 0 and not NaN.
    const START: Running = Running { greatest: f32::MIN, total: 0.0 };
}

/// The least of the rows' greatest scores.
pub fn least_greatest(running: &[Running]) -> f32 {
    running.iter().fold(f32::INFINITY, |least, running| least.min(running.greatest))
}

/// What some queries have made of the keys that they have seen: their weighted sums of values, not yet normalised.
#[derive(Clone, Copy)]
pub struct Partial {
    pub running: *mut Running,
    /// Rows `stride` apart, which is `width` in whole vectors.
    pub sums: *mut f32,
    pub stride: usize,
    pub width: usize,
}

impl Partial {
    pub fn skip(self, rows: usize) -> Partial {
        Partial { running: self.running.wrapping_add(rows), sums: self.sums.wrapping_add(rows * self.stride), ..self }
    }

    pub fn sums(self, add: bool) -> Sums<f32> {
        Sums { start: self.sums, stride: self.stride, columns: self.width, add }
    }

    /// # Safety
    /// It has so many rows, and nothing else uses them meanwhile.
    pub unsafe fn running<'a>(self, rows: usize) -> &'a mut [Running] {
        // SAFETY: the rows are its own, working memory is initialised, and any bits are a pair of floats.
        unsafe { std::slice::from_raw_parts_mut(self.running, rows) }
    }

    /// Forgets all keys. Unless `clears`, the sums are left for the first block of keys to overwrite.
    ///
    /// # Safety
    /// As for [`Partial::running`].
    pub unsafe fn start(self, rows: usize, clears: bool) {
        // SAFETY: it has this many rows of totals and of sums, and nothing else uses them.
        unsafe {
            self.running(rows).fill(Running::START);
            if clears {
                self.sums.write_bytes(0, rows * self.stride);
            }
        }
    }

    /// # Safety
    /// It has both rows.
    pub unsafe fn copy_row(self, from: usize, to: usize) {
        let (from, to) = (self.skip(from), self.skip(to));
        // SAFETY: both rows exist, and each has `stride` sums.
        unsafe {
            *to.running = *from.running;
            to.sums.copy_from(from.sums, self.stride);
        }
    }
}

/// Adds to `whole` what the same queries made of other keys.
///
/// # Safety
/// Each has so many rows of its own.
pub unsafe fn merge(level: Level, whole: Partial, part: Partial, rows: usize) {
    dispatch!(level, simd => for row in 0..rows {
        // SAFETY: both have this row, and they share no memory.
        unsafe { merge_row(simd, whole.skip(row), part.skip(row)) };
    })
}

#[inline(always)]
unsafe fn merge_row<S: Simd>(simd: S, whole: Partial, part: Partial) {
    // SAFETY: both rows exist, padded to whole vectors.
    unsafe {
        let (own, other) = (*whole.running, *part.running);
        let greatest = own.greatest.max(other.greatest);
        let own_factor = weight_of(simd, S::f32s::splat(simd, own.greatest - greatest));
        let other_factor = weight_of(simd, S::f32s::splat(simd, other.greatest - greatest));
        *whole.running = Running { greatest, total: own.total * own_factor[0] + other.total * other_factor[0] };
        for at in (0..whole.stride).step_by(S::f32s::LEN) {
            let added = load::<S, S::f32s>(simd, part.sums.add(at)) * other_factor;
            store(load::<S, S::f32s>(simd, whole.sums.add(at)).mul_add(own_factor, added), whole.sums.add(at));
        }
    }
}

/// Scales the scores and turns them into weights, and rescales the `sums` of earlier blocks to match them.
///
/// # Safety
/// The scores and the sums have a row for each of `running`.
pub unsafe fn weigh(level: Level, scores: Sums<f32>, scale: f32, running: &mut [Running], sums: Sums<f32>) {
    // SAFETY: `weigh_rows` visits one row of each for each of `running`.
    dispatch!(level, simd => unsafe { weigh_rows(simd, scores, scale, running, sums) })
}

#[inline(always)]
unsafe fn weigh_rows<S: Simd>(simd: S, rows: Sums<f32>, scale: f32, running: &mut [Running], sums: Sums<f32>) {
    let lanes = S::f32s::LEN;
    // Each step is taken for all rows before the next, so that one row's reduction overlaps another's loop.
    for (row, running) in running.iter_mut().enumerate() {
        // SAFETY: the row exists, padded to whole vectors.
        let greatest = unsafe { scale_row(simd, rows.start.add(row * rows.stride), rows.columns, scale) };
        if sums.add && greatest > running.greatest {
            let factor = weight_of(simd, S::f32s::splat(simd, running.greatest - greatest));
            running.total *= factor[0];
            for vector in 0..sums.columns.div_ceil(lanes) {
                let at = sums.start.wrapping_add(row * sums.stride + vector * lanes);
                // SAFETY: the row exists, padded to whole vectors, and an earlier block has written it.
                unsafe { store(load::<S, S::f32s>(simd, at) * factor, at) };
            }
        }
        running.greatest = running.greatest.max(greatest);
    }
    for (row, running) in running.iter_mut().enumerate() {
        let (greatest, mut total) = (S::f32s::splat(simd, running.greatest), S::f32s::splat(simd, 0.0));
        for vector in 0..rows.columns.div_ceil(lanes) {
            let at = rows.start.wrapping_add(row * rows.stride + vector * lanes);
            // SAFETY: `scale_row` has written the whole padded row.
            unsafe {
                let weight = weight_of(simd, load::<S, S::f32s>(simd, at) - greatest);
                total += weight;
                store(weight, at);
            }
        }
        running.total += total.reduce_sum();
    }
}

/// `exp(x)` for `x <= 0`, to a relative error of 3e-7 with fused multiply-add, and NaN for NaN.
///
/// Unlike the general function it gives 0 in place of a subnormal, which would count for nothing beside the row's
/// weight of 1, and which many processors multiply a hundred times slower.
#[inline(always)]
fn weight_of<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    /// Adding it rounds to an integer, and leaves that integer in the low bits as a biased exponent.
    const ROUNDER: f32 = ((3 << 22) + 127) as f32;
    /// The minimax fit of `exp` within `ln(2) / 2` of 0, from the fifth power down.
    const COEFFICIENTS: [f32; 6] = [0.008290285, 0.041898098, 0.16667637, 0.49999148, 0.9999997, 1.0];
    let rounded = x.mul_add(LOG2_E, ROUNDER);
    let rest = (rounded - ROUNDER).mul_add(-LN_2, x);
    let mut series = S::f32s::splat(simd, COEFFICIENTS[0]);
    for &coefficient in &COEFFICIENTS[1..] {
        series = series.mul_add(rest, coefficient);
    }
    let (zero, vanishes) = (S::f32s::splat(simd, 0.0), x.simd_lt(-87.0));
    let power = vanishes.select(zero, (rounded.bitcast::<S::u32s>() << 23).bitcast());
    vanishes.select(zero, series) * power
}

/// Applies the scale, pads the row with -inf, and returns its greatest score.
#[inline(always)]
unsafe fn scale_row<S: Simd>(simd: S, row: *mut f32, len: usize, scale: f32) -> f32 {
    let lanes = S::f32s::LEN;
    let (whole, least) = (len / lanes * lanes, S::f32s::splat(simd, f32::NEG_INFINITY));
    let mut greatest = least;
    // SAFETY: the row is padded to whole vectors.
    unsafe {
        for at in (0..len / lanes).map(|vector| vector * lanes) {
            let scores = load::<S, S::f32s>(simd, row.add(at)) * scale;
            greatest = greatest.max(scores);
            store(scores, row.add(at));
        }
        if whole < len {
            let scores = load::<S, S::f32s>(simd, row.add(whole)) * scale;
            let scores = S::f32s::from_fn(simd, |lane| lane as f32).simd_lt((len - whole) as f32).select(scores, least);
            greatest = greatest.max(scores);
            store(scores, row.add(whole));
        }
    }
    greatest.reduce_max()
}

/// Divides each row of `sums` by its total.
///
/// # Safety
/// The sums have a row for each of `running`.
pub unsafe fn normalize(level: Level, running: &[Running], sums: Sums<f32>) {
    dispatch!(level, simd => for (row, running) in running.iter().enumerate() {
        // SAFETY: the sums have a row for this total.
        unsafe { normalize_row(simd, sums.start.add(row * sums.stride), sums.columns, running.total) };
    })
}

#[inline(always)]
unsafe fn normalize_row<S: Simd>(simd: S, row: *mut f32, len: usize, total: f32) {
    let factor = total.recip();
    for at in (0..len.div_ceil(S::f32s::LEN)).map(|vector| row.wrapping_add(vector * S::f32s::LEN)) {
        // SAFETY: the row is padded to whole vectors.
        unsafe { store(load::<S, S::f32s>(simd, at) * factor, at) };
    }
}
