//! Diagonalises tridiagonal and bidiagonal matrices by implicit QR sweeps. Their elements are at most about 1.
//!
//! The rotations are logged, and then applied to the vectors many sweeps at a time, a strip of rows to a
//! task, with the strip in cache.

use std::ops::Range;

use excubecl_host::{Context, OutOfMemory, dispatch};
use parking_lot::Mutex;

use super::condense::Bands;
use super::matrix::Matrix;
use super::number::{Number, hypot};
use crate::work::{Room, TASK_COST, keep_loop_as_written};

/// Reals of a column in a strip: enough vectors to hide the latency of a rotation.
const STRIP: usize = 16;
/// A log of this many rotations, 128 KB, stays in L2 beside a strip.
const LOG_LEN: usize = 1 << 13;
/// Elements this small beside the greatest, which is about 1, are rounding error.
const NEGLIGIBLE: f64 = f64::EPSILON / 16.0;
/// Beside its neighbours on the diagonal, an element this small is dropped. A shift is itself off by a few
/// units in the last place, so sweeps over clustered values stall if less is asked.
const SPLIT_RATIO: f64 = 2.0 * f64::EPSILON;
/// A value takes about two sweeps.
const MAX_SWEEPS_PER_VALUE: usize = 60;

/// The cosine and sine that turn `(x, y)` onto the first axis, and where it lands.
#[inline(always)]
fn rotation(x: f64, y: f64) -> (f64, f64, f64) {
    let length = hypot(x, y);
    if length < f64::MIN_POSITIVE { (1.0, 0.0, x) } else { (x / length, y / length, length) }
}

/// A matrix as strips, with the rotations of neighbouring columns that it has yet to get.
struct Rotated {
    columns: usize,
    strips: Room<[f64; STRIP]>,
    log: Log,
}

/// For each sweep, its first column and its length, and then the cosine and sine of each rotation.
struct Log {
    entries: Room<[f64; 2]>,
    len: usize,
}

impl Log {
    #[inline(always)]
    fn push(&mut self, entry: [f64; 2]) {
        self.entries[self.len] = entry;
        self.len += 1;
    }
}

impl Rotated {
    fn new<T: Number>(matrix: &Matrix<T>) -> Result<Self, OutOfMemory> {
        let size = matrix.columns;
        let mut strips = Room::<[f64; STRIP]>::zeros((matrix.rows * T::PARTS).div_ceil(STRIP) * size)?;
        for column in 0..size {
            let reals = bytemuck::cast_slice::<T, f64>(matrix.column(column)).chunks(STRIP);
            strips[column..]
                .iter_mut()
                .step_by(size)
                .zip(reals)
                .for_each(|(to, from)| to[..from.len()].copy_from_slice(from));
        }
        let log = Log { entries: Room::new(LOG_LEN.min(2 * size * size) + size)?, len: 0 };
        Ok(Rotated { columns: size, strips, log })
    }

    /// Makes room in the log for a sweep.
    fn begin(&mut self, context: &Context, sweep: Range<usize>) {
        if self.log.len + sweep.len() >= self.log.entries.len() {
            self.flush(context);
        }
        self.log.push([sweep.start as f64, sweep.len() as f64]);
    }

    fn flush(&mut self, context: &Context) {
        let (size, log) = (self.columns, &self.log.entries[..self.log.len]);
        let tasks = (self.strips.len() / size * log.len() / TASK_COST).clamp(1, context.threads);
        let strips = Mutex::new(self.strips.chunks_exact_mut(size));
        context.for_each(tasks, &|_| {
            for strip in std::iter::from_fn(|| strips.lock().next()) {
                dispatch!(context.level, _simd => rotate(strip, log));
            }
        });
        self.log.len = 0;
    }

    fn finish<T: Number>(mut self, context: &Context, matrix: &mut Matrix<T>) {
        self.flush(context);
        let size = self.columns;
        for column in 0..size {
            let reals = bytemuck::cast_slice_mut::<T, f64>(matrix.column_mut(column)).chunks_mut(STRIP);
            reals
                .zip(self.strips[column..].iter().step_by(size))
                .for_each(|(to, from)| to.copy_from_slice(&from[..to.len()]));
        }
    }
}

#[inline(always)]
fn rotate(strip: &mut [[f64; STRIP]], mut log: &[[f64; 2]]) {
    while let Some(&[first, len]) = log.split_off_first() {
        let (first, sweep) = (first as usize, &log[..len as usize]);
        log = &log[sweep.len()..];
        let mut carried = strip[first];
        for (column, &[cosine, sine]) in (first..).zip(sweep) {
            let (next, mut done) = (strip[column + 1], [0.0; STRIP]);
            for lane in 0..STRIP {
                done[lane] = cosine * carried[lane] + sine * next[lane];
                carried[lane] = cosine * next[lane] - sine * carried[lane];
            }
            strip[column] = done;
            keep_loop_as_written();
        }
        strip[first + sweep.len()] = carried;
    }
}

/// Takes a block's first index, its diagonal and the band beside that.
type Sweep<'a> = dyn FnMut(usize, &mut [f64], &mut [f64]) + 'a;

/// Sweeps the last block that is not yet diagonal until there is none. Gives false if that takes too long.
fn converge(Bands { diagonal: d, beside: e }: &mut Bands, sweep: &mut Sweep) -> bool {
    let (d, e) = (&mut d[..], &mut e[..]);
    let (mut last, mut sweeps_left) = (d.len() - 1, MAX_SWEEPS_PER_VALUE * d.len());
    while last > 0 && sweeps_left > 0 {
        let is_split = |at: &usize| e[at - 1].abs() <= NEGLIGIBLE + SPLIT_RATIO * (d[at - 1].abs() + d[*at].abs());
        let first = (1..=last).rfind(is_split).unwrap_or(0);
        if first > 0 {
            e[first - 1] = 0.0;
        }
        if first == last {
            last -= 1;
        } else {
            sweep(first, &mut d[first..=last], &mut e[first..last]);
            sweeps_left -= 1;
        }
    }
    last == 0
}

/// Leaves the eigenvalues on the diagonal, and rotates `vectors` to match. Gives whether it converged.
pub fn diagonalize_symmetric<T: Number>(
    context: &Context,
    bands: &mut Bands,
    vectors: &mut Matrix<T>,
) -> Result<bool, OutOfMemory> {
    let mut rotated = Rotated::new(vectors)?;
    let converged = converge(bands, &mut |first, d, e| {
        rotated.begin(context, first..first + e.len());
        symmetric_sweep(d, e, &mut rotated.log);
    });
    rotated.finish(context, vectors);
    Ok(converged)
}

/// With Wilkinson's shift.
fn symmetric_sweep(d: &mut [f64], e: &mut [f64], log: &mut Log) {
    let last = e.len();
    let (gap, corner) = ((d[last - 1] - d[last]) / 2.0, e[last - 1]);
    let shift = d[last] - corner * corner / (gap + hypot(gap, corner).copysign(gap));
    let (mut x, mut bulge) = (d[0] - shift, e[0]);
    for at in 0..last {
        let (cosine, sine, length) = rotation(x, bulge);
        log.push([cosine, sine]);
        if at > 0 {
            e[at - 1] = length;
        }
        let mixed = sine * (d[at + 1] - d[at]) + 2.0 * cosine * e[at];
        (d[at], d[at + 1], x) = (d[at] + sine * mixed, d[at + 1] - sine * mixed, cosine * mixed - e[at]);
        if at + 1 < last {
            (bulge, e[at + 1]) = (sine * e[at + 1], cosine * e[at + 1]);
        }
    }
    e[last - 1] = x;
}

/// Leaves the singular values, of either sign, on the diagonal, and rotates `u` and `v` to match.
pub fn diagonalize_bidiagonal<T: Number>(
    context: &Context,
    bands: &mut Bands,
    [left, right]: &mut [Matrix<T>; 2],
) -> Result<bool, OutOfMemory> {
    let (mut u, mut v) = (Rotated::new(left)?, Rotated::new(right)?);
    let converged = converge(bands, &mut |first, d, e| {
        [&mut u, &mut v].into_iter().for_each(|side| side.begin(context, first..first + e.len()));
        match d.iter().position(|value| value.abs() <= NEGLIGIBLE) {
            Some(at) => {
                d[at] = 0.0;
                unshifted_sweep(d, e, &mut u.log, &mut v.log);
            }
            None => shifted_sweep(d, e, &mut u.log, &mut v.log),
        }
    });
    u.finish(context, left);
    v.finish(context, right);
    Ok(converged)
}

/// Golub and Kahan's, shifted by the lesser singular value of the last two rows.
fn shifted_sweep(d: &mut [f64], e: &mut [f64], left: &mut Log, right: &mut Log) {
    let last = e.len();
    let (a, b, c) = (d[last - 1].abs(), e[last - 1], d[last].abs());
    let shift = 2.0 * a * c / (hypot(a + c, b) + hypot(a - c, b));
    let (mut x, mut bulge) = ((d[0].abs() - shift) * (d[0].signum() + shift / d[0]), e[0]);
    for at in 0..last {
        let (cosine, sine, length) = rotation(x, bulge);
        right.push([cosine, sine]);
        if at > 0 {
            e[at - 1] = length;
        }
        let (beside, below) = (cosine * e[at] - sine * d[at], cosine * d[at + 1]);
        let (cosine, sine, length) = rotation(cosine * d[at] + sine * e[at], sine * d[at + 1]);
        left.push([cosine, sine]);
        (d[at], d[at + 1], x) = (length, cosine * below - sine * beside, cosine * beside + sine * below);
        if at + 1 < last {
            (bulge, e[at + 1]) = (sine * e[at + 1], cosine * e[at + 1]);
        }
    }
    e[last - 1] = x;
}

/// Demmel and Kahan's, which moves a zero on the diagonal to the end and splits it off.
fn unshifted_sweep(d: &mut [f64], e: &mut [f64], left: &mut Log, right: &mut Log) {
    let last = e.len();
    let (mut right_cosine, mut left_cosine, mut left_sine) = (1.0, 1.0, 0.0);
    for at in 0..last {
        let (cosine, sine, length) = rotation(d[at] * right_cosine, e[at]);
        right.push([cosine, sine]);
        if at > 0 {
            e[at - 1] = left_sine * length;
        }
        right_cosine = cosine;
        (left_cosine, left_sine, d[at]) = rotation(left_cosine * length, d[at + 1] * sine);
        left.push([left_cosine, left_sine]);
    }
    let corner = d[last] * right_cosine;
    (d[last], e[last - 1]) = (corner * left_cosine, corner * left_sine);
}
