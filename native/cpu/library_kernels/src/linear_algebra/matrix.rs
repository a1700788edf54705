//! Column-major working matrices of real or complex f64, and the products and solves that the blocked
//! algorithms spend their time in. Work is divided by size alone, so rounding never depends on the threads.

use bytemuck::Pod;
use excubecl_host::{Context, OutOfMemory};
use faer::linalg::matmul::matmul_with_conj;
use faer::linalg::triangular_solve::{
    solve_lower_triangular_in_place_with_conj, solve_unit_lower_triangular_in_place_with_conj,
    solve_upper_triangular_in_place_with_conj,
};
use faer::traits::ComplexField;
use faer::{Accum, Conj, MatMut, MatRef, Par, c64};

use crate::work::{Room, for_both};

/// The fewest multiply-adds worth dividing between two threads: about 50 µs.
const MIN_SPLIT_WORK: usize = 1 << 20;
/// Each halving packs one operand again, so work is halved only this many times.
const MAX_SPLITS: u32 = 3;

pub trait Number: ComplexField<Real = f64> + Pod + Send + Sync {
    const PARTS: usize;
    fn new(re: f64, im: f64) -> Self;
    fn parts(self) -> [f64; 2];
    fn magnitude(self) -> f64;
    fn over(self, divisor: Self) -> Self;

    #[inline(always)]
    fn of(re: f64) -> Self {
        Self::new(re, 0.0)
    }

    #[inline(always)]
    fn re(self) -> f64 {
        self.parts()[0]
    }

    #[inline(always)]
    fn conjugated(self) -> Self {
        Self::new(self.re(), -self.parts()[1])
    }

    #[inline(always)]
    fn scaled(self, factor: f64) -> Self {
        Self::new(self.re() * factor, self.parts()[1] * factor)
    }

    /// The number of magnitude 1 in the same direction, or 1 for zero.
    fn phase(self) -> Self {
        let ([re, im], magnitude) = (self.parts(), self.magnitude());
        if magnitude == 0.0 { Self::of(1.0) } else { Self::new(re / magnitude, im / magnitude) }
    }
}

impl Number for f64 {
    const PARTS: usize = 1;

    fn new(re: f64, _: f64) -> f64 {
        re
    }

    fn parts(self) -> [f64; 2] {
        [self, 0.0]
    }

    fn magnitude(self) -> f64 {
        self.abs()
    }

    fn over(self, divisor: f64) -> f64 {
        self / divisor
    }
}

impl Number for c64 {
    const PARTS: usize = 2;

    fn new(re: f64, im: f64) -> c64 {
        c64 { re, im }
    }

    fn parts(self) -> [f64; 2] {
        [self.re, self.im]
    }

    fn magnitude(self) -> f64 {
        self.norm()
    }

    fn over(self, divisor: c64) -> c64 {
        self * c64::recip_impl(&divisor)
    }
}

pub struct Matrix<T> {
    pub elements: Room<T>,
    pub rows: usize,
    pub columns: usize,
}

impl<T: Number> Matrix<T> {
    /// Its contents are arbitrary.
    pub fn new(rows: usize, columns: usize) -> Result<Self, OutOfMemory> {
        Ok(Matrix { elements: Room::new(rows.saturating_mul(columns))?, rows, columns })
    }

    pub fn zeros(rows: usize, columns: usize) -> Result<Self, OutOfMemory> {
        Ok(Matrix { elements: Room::zeros(rows.saturating_mul(columns))?, rows, columns })
    }

    pub fn identity(rows: usize, columns: usize) -> Result<Self, OutOfMemory> {
        let mut matrix = Matrix::zeros(rows, columns)?;
        (0..rows.min(columns)).for_each(|at| matrix.column_mut(at)[at] = T::of(1.0));
        Ok(matrix)
    }

    pub fn view(&self) -> MatRef<'_, T> {
        MatRef::from_column_major_slice(&self.elements, self.rows, self.columns)
    }

    pub fn view_mut(&mut self) -> MatMut<'_, T> {
        MatMut::from_column_major_slice_mut(&mut self.elements, self.rows, self.columns)
    }

    #[inline(always)]
    pub fn at(&self, row: usize, column: usize) -> T {
        self.elements[column * self.rows + row]
    }

    #[inline(always)]
    pub fn column(&self, column: usize) -> &[T] {
        &self.elements[column * self.rows..][..self.rows]
    }

    #[inline(always)]
    pub fn column_mut(&mut self, column: usize) -> &mut [T] {
        &mut self.elements[column * self.rows..][..self.rows]
    }
}

/// One column of a view of a [`Matrix`].
#[inline(always)]
pub fn column_of<T>(view: MatMut<'_, T>, column: usize) -> &mut [T] {
    view.col_mut(column).try_as_col_major_mut().expect("working matrices are column-major").as_slice_mut()
}

/// `to -= factor * from`
#[inline(always)]
pub fn subtract_multiple<T: Number>(to: &mut [T], factor: T, from: &[T]) {
    for (to, &from) in to.iter_mut().zip(from) {
        *to -= factor * from;
    }
}

/// A factor of a product, and whether it is to be conjugated.
pub type Factor<'a, T> = (MatRef<'a, T>, Conj);

pub fn plain<T>(matrix: MatRef<'_, T>) -> Factor<'_, T> {
    (matrix, Conj::No)
}

pub fn adjoint<T>(matrix: MatRef<'_, T>) -> Factor<'_, T> {
    (matrix.transpose(), Conj::Yes)
}

/// `to = lhs * rhs`
pub fn multiply<T: Number>(context: &Context, to: MatMut<T>, lhs: Factor<T>, rhs: Factor<T>) {
    split_product(context, to, Accum::Replace, lhs, rhs, MAX_SPLITS)
}

/// `to -= lhs * rhs`
pub fn subtract_product<T: Number>(context: &Context, to: MatMut<T>, lhs: Factor<T>, rhs: Factor<T>) {
    split_product(context, to, Accum::Add, lhs, rhs, MAX_SPLITS)
}

fn split_product<T: Number>(
    context: &Context,
    to: MatMut<T>,
    accum: Accum,
    lhs: Factor<T>,
    rhs: Factor<T>,
    splits: u32,
) {
    let (rows, columns) = to.shape();
    let half = (rows.max(columns) / 2).next_multiple_of(8);
    // Further halvings need more work than the first, which is the only one that two cores gain from.
    if splits == 0 || half < 16 || rows * columns * lhs.0.ncols() < MIN_SPLIT_WORK << (3 * (MAX_SPLITS - splits)) {
        let sign = T::of(if accum == Accum::Add { -1.0 } else { 1.0 });
        return matmul_with_conj(to, accum, lhs.0, lhs.1, rhs.0, rhs.1, sign, Par::Seq);
    }
    let halves = if rows > columns {
        let ((top, bottom), (upper, lower)) = (to.split_at_row_mut(half), lhs.0.split_at_row(half));
        [(top, upper, rhs.0), (bottom, lower, rhs.0)]
    } else {
        let ((left, right), (first, second)) = (to.split_at_col_mut(half), rhs.0.split_at_col(half));
        [(left, lhs.0, first), (right, lhs.0, second)]
    };
    for_both(context, halves, &|(to, a, b)| split_product(context, to, accum, (a, lhs.1), (b, rhs.1), splits - 1));
}

/// The part of a matrix that a solve reads.
#[derive(Clone, Copy)]
pub enum Triangle {
    Lower,
    /// Below the diagonal, which is taken to be ones.
    UnitLower,
    Upper,
}

/// Replaces `b` with the `x` of `a * x = b`.
pub fn solve_triangle<T: Number>(context: &Context, triangle: Triangle, a: Factor<T>, b: MatMut<T>) {
    split_solve(context, triangle, a, b, MAX_SPLITS)
}

fn split_solve<T: Number>(context: &Context, triangle: Triangle, a: Factor<T>, b: MatMut<T>, splits: u32) {
    let (rows, columns) = b.shape();
    if splits > 0 && columns >= 32 && rows * rows * columns >= MIN_SPLIT_WORK << (3 * (MAX_SPLITS - splits)) {
        let halves = b.split_at_col_mut((columns / 2).next_multiple_of(8)).into();
        return for_both(context, halves, &|half| split_solve(context, triangle, a, half, splits - 1));
    }
    match triangle {
        Triangle::Lower => solve_lower_triangular_in_place_with_conj(a.0, a.1, b, Par::Seq),
        Triangle::UnitLower => solve_unit_lower_triangular_in_place_with_conj(a.0, a.1, b, Par::Seq),
        Triangle::Upper => solve_upper_triangular_in_place_with_conj(a.0, a.1, b, Par::Seq),
    }
}
