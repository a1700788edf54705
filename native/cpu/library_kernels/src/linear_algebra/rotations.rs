//! Diagonalises tridiagonal and bidiagonal matrices by implicit QR sweeps. Their elements are at most about 1.
//!
//! The rotations are logged, and then applied to the vectors many sweeps at a time, a strip of rows to a
//! task, with the strip in cache. Meanwhile one thread makes the next sweeps.

use excubecl_host::{Context, OutOfMemory, dispatch};
use parking_lot::Mutex;

use super::condense::Bands;
use super::matrix::Matrix;
use super::number::{Number, SAFE_SQUARES, hypot};
use crate::work::{Room, TASK_COST, keep_loop_as_written};

/// Reals of a column in a strip: enough vectors to hide the latency of a rotation.
const STRIP: usize = 16;
/// The rotations logged at a time, for each column. Fewer would leave a strip too little to do once it is in cache.
const ROTATIONS_PER_COLUMN: usize = 16;
/// Elements this small beside the greatest, which is about 1, are rounding error.
pub const NEGLIGIBLE: f64 = f64::EPSILON / 16.0;
/// Beside its neighbours on the diagonal, an element this small is dropped. A shift is itself off by a few
/// units in the last place, so sweeps over clustered values stall if less is asked.
const SPLIT_RATIO: f64 = 2.0 * f64::EPSILON;
/// A value takes about two sweeps.
const MAX_SWEEPS_PER_VALUE: usize = 60;

/// The cosine and sine that turn `(x, y)` onto the first axis, and where it lands.
#[inline(always)]
fn rotation(x: f64, y: f64) -> (f64, f64, f64) {
    let square = x * x + y * y;
    if SAFE_SQUARES.contains(&square) {
        // Each rotation waits for the last, so the root and the quotient are taken side by side.
        let (length, reciprocal) = (square.sqrt(), square.recip());
        return (x * reciprocal * length, y * reciprocal * length, length);
    }
    let length = x.hypot(y);
    if length < f64::MIN_POSITIVE { (1.0, 0.0, x) } else { (x / length, y / length, length) }
}

/// For each sweep, its first column and its length, and then the cosine and sine of each rotation.
struct Log {
    entries: Room<[f64; 2]>,
    len: usize,
}

impl Log {
    /// One for each of `N` matrices with this many columns.
    fn several<const N: usize>(columns: usize) -> Result<[Log; N], OutOfMemory> {
        let new = || Ok(Log { entries: Room::new(columns * ROTATIONS_PER_COLUMN)?, len: 0 });
        all(std::array::from_fn(|_| new()))
    }

    #[inline(always)]
    fn push(&mut self, entry: [f64; 2]) {
        self.entries[self.len] = entry;
        self.len += 1;
    }
}

fn all<T, const N: usize>(results: [Result<T, OutOfMemory>; N]) -> Result<[T; N], OutOfMemory> {
    if let Some(&Err(error)) = results.iter().find(|result| result.is_err()) {
        return Err(error);
    }
    Ok(results.map(|result| result.expect("none failed")))
}

fn to_strips<T: Number>(matrix: &Matrix<T>) -> Result<Room<[f64; STRIP]>, OutOfMemory> {
    let size = matrix.columns;
    let mut strips = Room::<[f64; STRIP]>::zeros((matrix.rows * T::PARTS).div_ceil(STRIP) * size)?;
    for column in 0..size {
        let reals = bytemuck::cast_slice::<T, f64>(matrix.column(column)).chunks(STRIP);
        for (to, from) in strips[column..].iter_mut().step_by(size).zip(reals) {
            to[..from.len()].copy_from_slice(from);
        }
    }
    Ok(strips)
}

fn from_strips<T: Number>(strips: &[[f64; STRIP]], matrix: &mut Matrix<T>) {
    let size = matrix.columns;
    for column in 0..size {
        let reals = bytemuck::cast_slice_mut::<T, f64>(matrix.column_mut(column)).chunks_mut(STRIP);
        for (to, from) in reals.zip(strips[column..].iter().step_by(size)) {
            to.copy_from_slice(&from[..to.len()]);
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

/// Takes a block's diagonal, the band beside that, and a log for each matrix of vectors.
type Sweep<const N: usize> = fn(&mut [f64], &mut [f64], &mut [Log; N]);

/// Sweeps the last block that is not yet diagonal, until there is none or that has taken too long.
struct Sweeper<'a, const N: usize> {
    bands: &'a mut Bands,
    sweep: Sweep<N>,
    /// Everything after this index is diagonal.
    last: usize,
    sweeps_left: usize,
    logs: [Log; N],
}

impl<const N: usize> Sweeper<'_, N> {
    /// Starts the logs afresh, and goes on until they are full.
    fn fill_logs(&mut self) {
        let (d, e) = (&mut self.bands.diagonal[..], &mut self.bands.beside[..]);
        self.logs.iter_mut().for_each(|log| log.len = 0);
        while self.last > 0 && self.sweeps_left > 0 && self.logs[0].len + self.last < self.logs[0].entries.len() {
            let is_split = |at: &usize| e[at - 1].abs() <= NEGLIGIBLE + SPLIT_RATIO * (d[at - 1].abs() + d[*at].abs());
            let (first, last) = ((1..=self.last).rfind(is_split).unwrap_or(0), self.last);
            if first > 0 {
                e[first - 1] = 0.0;
            }
            if first == last {
                self.last -= 1;
            } else {
                self.logs.iter_mut().for_each(|log| log.push([first as f64, (last - first) as f64]));
                (self.sweep)(&mut d[first..=last], &mut e[first..last], &mut self.logs);
                self.sweeps_left -= 1;
            }
        }
    }
}

/// Diagonalises the bands, and rotates each of the matrices to match. Gives whether it converged.
fn diagonalize<T: Number, const N: usize>(
    context: &Context,
    bands: &mut Bands,
    vectors: [&mut Matrix<T>; N],
    sweep: Sweep<N>,
) -> Result<bool, OutOfMemory> {
    let size = bands.diagonal.len();
    let (mut strips, mut logs) = (all(vectors.each_ref().map(|matrix| to_strips(matrix)))?, Log::several(size)?);
    let (last, sweeps_left) = (size - 1, MAX_SWEEPS_PER_VALUE * size);
    let mut sweeper = Mutex::new(Sweeper { bands, sweep, last, sweeps_left, logs: Log::several(size)? });
    sweeper.get_mut().fill_logs();
    while sweeper.get_mut().logs[0].len > 0 {
        std::mem::swap(&mut logs, &mut sweeper.get_mut().logs);
        let tasks = (N * strips[0].len() / size * logs[0].len / TASK_COST).clamp(1, context.threads);
        let waiting = strips
            .iter_mut()
            .zip(&logs)
            .flat_map(|(strips, log)| strips.chunks_exact_mut(size).map(move |strip| (strip, &log.entries[..log.len])));
        let waiting = Mutex::new(waiting);
        context.for_each(tasks, &|task| {
            if task == 0 {
                sweeper.lock().fill_logs();
            }
            for (strip, log) in std::iter::from_fn(|| waiting.lock().next()) {
                dispatch!(context.level, _simd => rotate(strip, log));
            }
        });
    }
    strips.iter().zip(vectors).for_each(|(strips, matrix)| from_strips(strips, matrix));
    Ok(sweeper.into_inner().last == 0)
}

/// Leaves the eigenvalues on the diagonal, and rotates `vectors` to match. Gives whether it converged.
pub fn diagonalize_symmetric(
    context: &Context,
    bands: &mut Bands,
    vectors: &mut Matrix<f64>,
) -> Result<bool, OutOfMemory> {
    diagonalize(context, bands, [vectors], |d, e, [log]| symmetric_sweep(d, e, log))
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

/// Leaves the singular values, of either sign, on the diagonal, and rotates the left and right vectors to match.
pub fn diagonalize_bidiagonal<T: Number>(
    context: &Context,
    bands: &mut Bands,
    vectors: &mut [Matrix<T>; 2],
) -> Result<bool, OutOfMemory> {
    diagonalize(context, bands, vectors.each_mut(), |d, e, [left, right]| {
        match d.iter().position(|value| value.abs() <= NEGLIGIBLE) {
            Some(at) => {
                d[at] = 0.0;
                unshifted_sweep(d, e, left, right);
            }
            None => shifted_sweep(d, e, left, right),
        }
    })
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
