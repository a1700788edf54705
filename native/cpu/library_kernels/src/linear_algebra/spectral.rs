//! Eigenvalues and singular values. Input that is not finite gives NaN throughout, without iterating.
//!
//! Values fall in magnitude. Each eigenvector or right singular vector is turned so that its greatest
//! component is real and positive, which is what Nx's rotations give for a matrix near to diagonal.

use excubecl_host::{Context, OutOfMemory};

use super::condense::{Bands, bidiagonalize, tridiagonalize};
use super::halves::diagonalize;
use super::matrix::Matrix;
use super::number::{Number, magnitude_scale};
use super::reflections::Reflections;
use super::rotations::diagonalize_bidiagonal;
use crate::work::Room;

/// Up to this size, Jacobi's method is the faster, and picks the basis that Nx does for a repeated eigenvalue.
const MAX_JACOBI_SIZE: usize = 4;
/// Jacobi's method converges quadratically, in about five sweeps at these sizes.
const MAX_SWEEPS: usize = 30;

/// Values, and vectors as columns.
pub struct Spectrum<T> {
    values: Room<f64>,
    pub vectors: Matrix<T>,
    /// The indices of the values, by falling magnitude.
    order: Room<usize>,
}

impl<T: Number> Spectrum<T> {
    fn new(mut values: Room<f64>, scale: f64, vectors: Matrix<T>) -> Result<Self, OutOfMemory> {
        let mut order = Room::new(values.len())?;
        order.iter_mut().enumerate().for_each(|(at, index)| *index = at);
        excubecl_ir::sort_indices(&mut order, |at| std::cmp::Reverse(values[at].abs().to_bits()));
        values.iter_mut().for_each(|value| *value *= scale);
        Ok(Spectrum { values, vectors, order })
    }

    fn unknown(size: usize) -> Result<Self, OutOfMemory> {
        Spectrum::new(Room::zeros(size)?, f64::NAN, unknown(size, size)?)
    }

    pub fn value(&self, rank: usize) -> f64 {
        self.values[self.order[rank]]
    }

    /// The column of the vector with this rank. Vectors beyond the last value keep their places.
    #[inline(always)]
    pub fn column(&self, rank: usize) -> usize {
        self.order.get(rank).copied().unwrap_or(rank)
    }
}

fn unknown<T: Number>(rows: usize, columns: usize) -> Result<Matrix<T>, OutOfMemory> {
    Matrix::filled(rows, columns, T::new(f64::NAN, f64::NAN))
}

/// Reads the lower triangle.
pub fn eigh<T: Number>(context: &Context, mut a: Matrix<T>) -> Result<Spectrum<T>, OutOfMemory> {
    let size = a.rows;
    (1..size).for_each(|column| a.column_mut(column)[..column].fill(T::of(0.0)));
    let Some(scale) = normalize(&mut a) else { return Spectrum::unknown(size) };
    let (mut bands, mut vectors);
    if size <= MAX_JACOBI_SIZE {
        (bands, vectors) = (Bands::new(size)?, Matrix::identity(size, size)?);
        jacobi(&mut a, &mut vectors);
        (0..size).for_each(|at| bands.diagonal[at] = a.at(at, at).re());
    } else {
        let basis;
        (bands, basis) = tridiagonalize(context, a)?;
        vectors = basis.times(context, diagonalize(context, &mut bands)?)?;
        if bands.diagonal.iter().any(|value| value.is_nan()) {
            return Spectrum::unknown(size);
        }
    }
    orient(&mut vectors, None);
    Spectrum::new(bands.diagonal, scale, vectors)
}

/// The left singular vectors, `left_count` of them, and the values with the right ones. `a` is not wide.
pub fn svd<T: Number>(
    context: &Context,
    mut a: Matrix<T>,
    left_count: usize,
) -> Result<(Matrix<T>, Spectrum<T>), OutOfMemory> {
    let (rows, size) = (a.rows, a.columns);
    let no_answer = || Ok((unknown(rows, left_count)?, Spectrum::unknown(size)?));
    let Some(scale) = normalize(&mut a) else { return no_answer() };
    let q = (rows > size).then(|| Reflections::factor(context, &mut a)).transpose()?;
    let (mut bands, mut vectors) = bidiagonalize(context, &mut a)?;
    drop(a);
    if !diagonalize_bidiagonal(context, &mut bands, &mut vectors)? {
        return no_answer();
    }
    let [mut left, mut right] = vectors;
    for (column, value) in bands.diagonal.iter_mut().enumerate().filter(|(_, value)| **value < 0.0) {
        *value = -*value;
        left.scale_column(column, T::of(-1.0));
    }
    orient(&mut right, Some(&mut left));
    if let Some(q) = q {
        let square = std::mem::replace(&mut left, Matrix::identity(rows, left_count)?);
        (0..size).for_each(|column| left.column_mut(column)[..size].copy_from_slice(square.column(column)));
        q.apply(context, &mut left)?;
    }
    Ok((left, Spectrum::new(bands.diagonal, scale, right)?))
}

/// Divides by a power of two near the greatest element, so that squares stay in range, and gives that
/// power, or `None` if an element is not finite.
fn normalize<T: Number>(a: &mut Matrix<T>) -> Option<f64> {
    let scale =
        (0..a.columns).map(|column| magnitude_scale(bytemuck::cast_slice(a.column(column)))).fold(0.0, f64::max);
    (0..a.columns).for_each(|column| a.scale_column(column, T::of(scale.recip())));
    scale.is_finite().then_some(scale)
}

/// Turns each vector, and its partner with it, so that its first greatest component is real and positive.
fn orient<T: Number>(vectors: &mut Matrix<T>, mut partners: Option<&mut Matrix<T>>) {
    // Components that differ only by rounding count as equal.
    const MARGIN: f64 = 1.0 + 1e-9;
    let square = |element: T| (element * element.conjugated()).re();
    for column in 0..vectors.columns {
        let (mut best, mut bound) = (T::of(0.0), 0.0);
        for &element in vectors.column(column) {
            if square(element) > bound {
                std::hint::cold_path();
                (best, bound) = (element, square(element) * MARGIN);
            }
        }
        let turn = best.phase().conjugated();
        for matrix in std::iter::once(&mut *vectors).chain(partners.as_deref_mut()) {
            matrix.scale_column(column, turn);
        }
    }
}

/// Diagonalises `a` by rotations, which it gathers in `vectors`. Distant pairs go first, as in Nx.
fn jacobi<T: Number>(a: &mut Matrix<T>, vectors: &mut Matrix<T>) {
    let size = a.rows;
    for column in 0..size {
        (0..column).for_each(|row| a.column_mut(column)[row] = a.at(column, row).conjugated());
    }
    for _ in 0..MAX_SWEEPS {
        let mut is_diagonal = true;
        for (p, q) in (1..size).rev().flat_map(|gap| (0..size - gap).map(move |p| (p, p + gap))) {
            let (first, second, between) = (a.at(p, p).re(), a.at(q, q).re(), a.at(p, q));
            let magnitude = between.magnitude();
            if magnitude <= f64::EPSILON / 4.0 * (first.abs() + second.abs()) {
                continue;
            }
            is_diagonal = false;
            let cotangent = (second - first) / (2.0 * magnitude);
            let tangent = (cotangent + (1.0 + cotangent * cotangent).sqrt().copysign(cotangent)).recip();
            let cosine = (1.0 + tangent * tangent).sqrt().recip();
            let sine = between.phase().scaled(tangent * cosine);
            for matrix in [&mut *a, &mut *vectors] {
                for row in 0..size {
                    let (x, y) = (matrix.at(row, p), matrix.at(row, q));
                    matrix.column_mut(p)[row] = x.scaled(cosine) - y * sine.conjugated();
                    matrix.column_mut(q)[row] = x * sine + y.scaled(cosine);
                }
            }
            for (at, other, value) in [(p, q, first - tangent * magnitude), (q, p, second + tangent * magnitude)] {
                a.column_mut(at)[at] = T::of(value);
                a.column_mut(at)[other] = T::of(0.0);
                (0..size).for_each(|column| a.column_mut(column)[at] = a.at(column, at).conjugated());
            }
        }
        if is_diagonal {
            return;
        }
    }
}
