//! The loops that transforms are made of. Each reads one buffer and writes another.

use excubecl_host::dispatch_narrow;
use excubecl_host::fearless_simd::Level;
use excubecl_host::fearless_simd::prelude::*;
use excubecl_matrix_kernels::{Vector, load, opaque, store};
use num_complex::Complex;

use super::butterflies::{Butterfly, MAX_RADIX};
use super::lanes::*;
use crate::work::keep_loop_as_written;

/// A step of Stockham's algorithm, down the columns of a matrix. It takes rows `[radix][count]`, and gives rows
/// `[count][radix]`, which the next step sees as `count` rows that are `radix` times as wide.
pub struct Pass {
    pub radix: usize,
    pub count: usize,
    pub inverse: bool,
    pub roots: Vec<Factor>,
    /// `radix - 1` for each of `1..count`.
    pub twiddles: Vec<Factor>,
}

impl Pass {
    /// Takes any number of whole matrices, which are at least a vector wide.
    pub fn run<T: Float>(&self, level: Level, columns: usize, from: &[Complex<T>], to: &mut [Complex<T>]) {
        dispatch_narrow!(level, simd => match self.radix {
            2 => self.run_up_to::<_, T, 2>(simd, columns, from, to),
            3 => self.run_up_to::<_, T, 3>(simd, columns, from, to),
            4 => self.run_up_to::<_, T, 4>(simd, columns, from, to),
            5 => self.run_up_to::<_, T, 5>(simd, columns, from, to),
            6 => self.run_up_to::<_, T, 6>(simd, columns, from, to),
            7 => self.run_up_to::<_, T, 7>(simd, columns, from, to),
            8 => self.run_up_to::<_, T, 8>(simd, columns, from, to),
            9 => self.run_up_to::<_, T, 9>(simd, columns, from, to),
            10 => self.run_up_to::<_, T, 10>(simd, columns, from, to),
            12 => self.run_up_to::<_, T, 12>(simd, columns, from, to),
            16 => self.run_up_to::<_, T, 16>(simd, columns, from, to),
            _ => self.run_up_to::<_, T, MAX_RADIX>(simd, columns, from, to),
        })
    }

    /// `RADIX` is the radix, unless it is the greatest, which stands for any odd one from 11 on.
    #[inline(always)]
    fn run_up_to<S: Simd, T: Float, const RADIX: usize>(
        &self,
        simd: S,
        columns: usize,
        from: &[Complex<T>],
        to: &mut [Complex<T>],
    ) {
        let radix = if RADIX == MAX_RADIX { self.radix.max(11) | 1 } else { RADIX };
        let (part, butterfly) =
            (self.count * columns, Butterfly::<S, T>::new(simd, &self.roots[..radix], self.inverse));
        assert!(columns >= width::<S, T>());
        let mut x = [pairs::<S, T>(simd, 0.0, 0.0); RADIX];
        let x = &mut x[..radix];
        for (from, to) in from.chunks_exact(radix * part).zip(to.chunks_exact_mut(radix * part)) {
            for group in 0..self.count {
                let twiddles = group.checked_sub(1).map(|at| &self.twiddles[at * (radix - 1)..][..radix - 1]);
                for column in starts(columns, width::<S, T>()) {
                    // SAFETY: each vector is inside a row of the matrix.
                    unsafe { load_rows(simd, from.as_ptr().add(group * columns + column), part, x) };
                    butterfly.apply(x);
                    if let Some(twiddles) = twiddles {
                        for (x, twiddle) in x[1..].iter_mut().zip(twiddles) {
                            *x = turned(*x, spread::<S, T>(simd, twiddle));
                        }
                    }
                    // SAFETY: as above.
                    unsafe { store_rows::<S, T>(x, to.as_mut_ptr().add(group * radix * columns + column), columns) };
                }
            }
        }
    }

    /// Whether it can be run together with the transposition that follows, on vectors of this width.
    pub fn can_transpose(radix: usize, width: usize) -> bool {
        [2, 4, 8].contains(&radix) && radix >= width
    }

    /// [`Pass::run`] and then [`transpose`], if this is the only pass down the columns, and [`Pass::can_transpose`].
    pub fn run_and_transpose<T: Float>(
        &self,
        level: Level,
        columns: usize,
        twiddles: &[Complex<T>],
        from: &[Complex<T>],
        to: &mut [Complex<T>],
    ) {
        dispatch_narrow!(level, simd => match self.radix {
            2 => self.transposing::<_, T, 2>(simd, columns, twiddles, from, to),
            4 => self.transposing::<_, T, 4>(simd, columns, twiddles, from, to),
            _ => self.transposing::<_, T, 8>(simd, columns, twiddles, from, to),
        })
    }

    #[inline(always)]
    fn transposing<S: Simd, T: Float, const RADIX: usize>(
        &self,
        simd: S,
        columns: usize,
        twiddles: &[Complex<T>],
        from: &[Complex<T>],
        to: &mut [Complex<T>],
    ) {
        let (width, butterfly) = (width::<S, T>(), Butterfly::<S, T>::new(simd, &self.roots[..RADIX], self.inverse));
        assert!(self.radix == RADIX && RADIX.min(columns) >= width);
        for (from, to) in from.chunks_exact(RADIX * columns).zip(to.chunks_exact_mut(RADIX * columns)) {
            for (column, twiddles) in starts(columns, width).zip(twiddles.chunks_exact(RADIX * width)) {
                let mut x = [pairs::<S, T>(simd, 0.0, 0.0); RADIX];
                // SAFETY: each vector is inside a row of the matrix.
                unsafe { load_rows(simd, from.as_ptr().add(column), columns, &mut x) };
                butterfly.apply(&mut x);
                for (row, x) in x.iter_mut().enumerate().skip(1) {
                    *x = product::<S, T>(*x, vector(simd, twiddles, row * width));
                }
                for (at, square) in x.chunks_exact_mut(width).enumerate() {
                    transpose_square(square);
                    // SAFETY: the square is inside the transposed matrix.
                    unsafe { store_rows::<S, T>(square, to.as_mut_ptr().add(column * RADIX + at * width), RADIX) };
                }
            }
        }
    }
}

/// Transposes any number of matrices, times `twiddles` unless that is empty. Each side is at least a vector long.
pub fn transpose<T: Float>(
    level: Level,
    shape: [usize; 2],
    twiddles: &[Complex<T>],
    from: &[Complex<T>],
    to: &mut [Complex<T>],
) {
    #[inline(always)]
    fn run<S: Simd, T: Float>(
        simd: S,
        [rows, columns]: [usize; 2],
        twiddles: &[Complex<T>],
        from: &[Complex<T>],
        to: &mut [Complex<T>],
    ) {
        let (width, mut square) = (width::<S, T>(), [pairs::<S, T>(simd, 0.0, 0.0); MAX_WIDTH]);
        let square = &mut square[..width];
        assert!(rows.min(columns) >= width);
        for (from, to) in from.chunks_exact(rows * columns).zip(to.chunks_exact_mut(rows * columns)) {
            let mut twiddles = twiddles;
            for column in starts(columns, width) {
                for row in starts(rows, width) {
                    // SAFETY: the square is inside the matrix.
                    unsafe { load_rows(simd, from.as_ptr().add(row * columns + column), columns, square) };
                    if let Some(factors) = twiddles.split_off(..width * width) {
                        for (at, x) in square.iter_mut().enumerate() {
                            *x = product::<S, T>(*x, vector(simd, factors, at * width));
                        }
                    }
                    transpose_square(square);
                    // SAFETY: as above.
                    unsafe { store_rows::<S, T>(square, to.as_mut_ptr().add(column * rows + row), rows) };
                }
            }
        }
    }
    dispatch_narrow!(level, simd => run(simd, shape, twiddles, from, to))
}

/// The row and column of each twiddle factor of [`transpose`], in the order that it reads them.
pub fn transposition_order([rows, columns]: [usize; 2], width: usize) -> impl Iterator<Item = [usize; 2]> {
    let squares = starts(columns, width).flat_map(move |column| starts(rows, width).map(move |row| (row, column)));
    squares.flat_map(move |(row, column)| (0..width * width).map(move |at| [row + at / width, column + at % width]))
}

/// `from`, or its conjugate, times `factors`, of which there are at least a vector.
pub fn multiply<T: Float>(
    level: Level,
    from: &[Complex<T>],
    conjugate: bool,
    factors: &[Complex<T>],
    to: &mut [Complex<T>],
) {
    #[inline(always)]
    fn run<S: Simd, T: Float>(simd: S, from: &[Complex<T>], sign: f64, factors: &[Complex<T>], to: &mut [Complex<T>]) {
        for at in starts(factors.len(), width::<S, T>()) {
            let x = vector(simd, from, at) * pairs::<S, T>(simd, 1.0, sign);
            put::<S, T>(product::<S, T>(x, vector(simd, factors, at)), to, at);
            keep_loop_as_written();
        }
    }
    dispatch_narrow!(level, simd => run(simd, from, if conjugate { -1.0 } else { 1.0 }, factors, to))
}

/// Goes between the spectrum of a real signal of length `2 * half`, and that of its pairs taken as complex numbers.
/// `factors` are for the terms `1..=half / 2`, which are at least a vector. The terms 0 and `half` are left alone.
pub fn untangle<T: Float>(
    level: Level,
    half: usize,
    scale: f64,
    factors: &[Complex<T>],
    from: &[Complex<T>],
    to: &mut [Complex<T>],
) {
    #[inline(always)]
    fn run<S: Simd, T: Float>(
        simd: S,
        half: usize,
        scale: f64,
        factors: &[Complex<T>],
        from: &[Complex<T>],
        to: &mut [Complex<T>],
    ) {
        let (width, conjugate) = (width::<S, T>(), pairs::<S, T>(simd, 1.0, -1.0));
        for at in starts(factors.len(), width) {
            let (front, back) = (at + 1, half - at - width);
            let (a, b) = (vector(simd, from, front), reversed(vector(simd, from, back)) * conjugate);
            let (even, odd) = ((a + b) * T::from_f64(scale), product::<S, T>(a - b, vector(simd, factors, at)));
            put::<S, T>(even + odd, to, front);
            put::<S, T>(reversed(even - odd) * conjugate, to, back);
            keep_loop_as_written();
        }
    }
    dispatch_narrow!(level, simd => run(simd, half, scale, factors, from, to))
}

/// # Safety
/// A vector can be read at `from` and at each `step` after it, for each of `rows`.
#[inline(always)]
unsafe fn load_rows<S: Simd, T: Float>(simd: S, from: *const Complex<T>, step: usize, rows: &mut [Vector<S, T>]) {
    let mut from = from.cast_mut();
    for row in rows {
        // SAFETY: `from` has moved on by one step for each earlier row.
        *row = unsafe { load(simd, from.cast()) };
        from = opaque(from.wrapping_add(step));
    }
}

/// # Safety
/// As for [`load_rows`], to write.
#[inline(always)]
unsafe fn store_rows<S: Simd, T: Float>(rows: &[Vector<S, T>], mut to: *mut Complex<T>, step: usize) {
    for &row in rows {
        // SAFETY: `to` has moved on by one step for each earlier row.
        unsafe { store(row, to.cast()) };
        to = opaque(to.wrapping_add(step));
    }
}

#[inline(always)]
fn vector<S: Simd, T: Float>(simd: S, from: &[Complex<T>], at: usize) -> Vector<S, T> {
    Vector::<S, T>::from_slice(simd, bytemuck::cast_slice(&from[at..][..width::<S, T>()]))
}

#[inline(always)]
fn put<S: Simd, T: Float>(vector: Vector<S, T>, to: &mut [Complex<T>], at: usize) {
    vector.store_slice(bytemuck::cast_slice_mut(&mut to[at..][..width::<S, T>()]));
}
