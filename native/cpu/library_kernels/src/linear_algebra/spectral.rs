//! Eigenvalues and singular values. Input that is not finite gives NaN throughout, without iterating.
//!
//! Values fall in magnitude. Each eigenvector or right singular vector is turned so that its greatest
//! component is real and positive, which is what Nx's rotations give for a matrix near to diagonal.

use excubecl_host::{Context, OutOfMemory};
use faer::Par;
use faer::diag::DiagMut;
use faer::dyn_stack::{MemStack, StackReq};
use faer::linalg::evd::{self, ComputeEigenvectors};
use faer::linalg::svd::{self, ComputeSvdVectors};

use super::matrix::{Matrix, Number};
use super::qr::Reflections;
use crate::work::{Room, with_capacity};

/// Up to this size, Jacobi's method is the faster, and picks the basis that Nx does for a repeated eigenvalue.
const MAX_JACOBI_SIZE: usize = 4;
/// Jacobi's method converges quadratically, in about five sweeps at these sizes.
const MAX_SWEEPS: usize = 30;

/// Values, and vectors as columns.
pub struct Spectrum<T> {
    pub values: Vec<f64>,
    pub vectors: Matrix<T>,
    /// The columns of `vectors` that go with the values, one by one.
    pub order: Vec<usize>,
}

/// Reads the lower triangle.
pub fn eigh<T: Number>(mut a: Matrix<T>) -> Result<Spectrum<T>, OutOfMemory> {
    let size = a.rows;
    let (mut diagonal, mut vectors) = (Room::<T>::zeros(size)?, Matrix::identity(size, size)?);
    let mut scale = normalize(&mut a);
    if scale.is_some() && size <= MAX_JACOBI_SIZE {
        jacobi(&mut a, &mut vectors);
        diagonal.iter_mut().enumerate().for_each(|(at, value)| *value = a.at(at, at));
    } else if scale.is_some() {
        let needed = evd::self_adjoint_evd_scratch::<T>(size, ComputeEigenvectors::Yes, Par::Seq, Default::default());
        let (values, vectors) = (DiagMut::from_slice_mut(&mut diagonal), Some(vectors.view_mut()));
        let mut memory = scratch(needed)?;
        let stack = MemStack::new(memory.spare_capacity_mut());
        scale = evd::self_adjoint_evd(a.view(), values, vectors, Par::Seq, stack, Default::default()).ok().and(scale);
    }
    orient(&mut vectors, None);
    let mut spectrum = Spectrum::new(&diagonal, scale, vectors)?;
    spectrum
        .order
        .sort_unstable_by(|&a, &b| spectrum.values[b].abs().total_cmp(&spectrum.values[a].abs()).then(a.cmp(&b)));
    Ok(spectrum)
}

/// The left singular vectors, `left_count` of them, and the values with the right ones. `a` is not wide.
pub fn svd<T: Number>(
    context: &Context,
    mut a: Matrix<T>,
    left_count: usize,
) -> Result<(Matrix<T>, Spectrum<T>), OutOfMemory> {
    let size = a.columns;
    let mut diagonal = Room::<T>::zeros(size)?;
    let (mut left, mut right) = (Matrix::identity(a.rows, left_count)?, Matrix::identity(size, size)?);
    let mut scale = normalize(&mut a);
    if scale.is_some() {
        let reflections = (a.rows > size).then(|| Reflections::factor(context, &mut a)).transpose()?;
        let all = ComputeSvdVectors::Full;
        let mut memory = scratch(svd::svd_scratch::<T>(size, size, all, all, Par::Seq, Default::default()))?;
        let stack = MemStack::new(memory.spare_capacity_mut());
        let (square, values) = (a.view().get(..size, ..), DiagMut::from_slice_mut(&mut diagonal));
        let (u, v) = (left.view_mut().get_mut(..size, ..size), right.view_mut());
        scale = svd::svd(square, values, Some(u), Some(v), Par::Seq, stack, Default::default()).ok().and(scale);
        orient(&mut right, Some(&mut left));
        reflections.map_or(Ok(()), |reflections| reflections.apply(context, &mut left))?;
    }
    if scale.is_none() {
        left.elements.fill(T::new(f64::NAN, f64::NAN));
    }
    Ok((left, Spectrum::new(&diagonal, scale, right)?))
}

impl<T: Number> Spectrum<T> {
    /// Without a scale, there was no answer.
    fn new(diagonal: &[T], scale: Option<f64>, mut vectors: Matrix<T>) -> Result<Self, OutOfMemory> {
        let (mut values, mut order) = (with_capacity(diagonal.len())?, with_capacity(diagonal.len())?);
        values.extend(diagonal.iter().map(|value| value.re() * scale.unwrap_or(f64::NAN)));
        order.extend(0..diagonal.len());
        if scale.is_none() {
            vectors.elements.fill(T::new(f64::NAN, f64::NAN));
        }
        Ok(Spectrum { values, vectors, order })
    }
}

fn scratch(needed: StackReq) -> Result<Vec<u8>, OutOfMemory> {
    with_capacity(needed.unaligned_bytes_required())
}

/// Divides by a power of two near the greatest element, so that squares stay in range, and gives that
/// power, or `None` if an element is not finite.
fn normalize<T: Number>(a: &mut Matrix<T>) -> Option<f64> {
    const EXPONENT: u64 = 0x7ff << 52;
    let parts: &mut [f64] = bytemuck::cast_slice_mut(&mut a.elements);
    let exponent = parts.iter().fold(0, |greatest, part| greatest.max(part.to_bits() & EXPONENT));
    let scale = f64::from_bits(exponent).max(f64::MIN_POSITIVE);
    let reciprocal = scale.recip();
    parts.iter_mut().for_each(|part| *part *= reciprocal);
    scale.is_finite().then_some(scale)
}

/// Turns each vector, and its partner with it, so that its first greatest component is real and positive.
fn orient<T: Number>(vectors: &mut Matrix<T>, mut partners: Option<&mut Matrix<T>>) {
    // Components that differ only by rounding count as equal.
    const MARGIN: f64 = 1.0 + 1e-9;
    let square = |element: T| (element * element.conjugated()).re();
    for column in 0..vectors.columns {
        let pick = |best: T, &element: &T| if square(element) > square(best) * MARGIN { element } else { best };
        let turn = vectors.column(column).iter().fold(T::of(0.0), pick).phase().conjugated();
        for matrix in std::iter::once(&mut *vectors).chain(partners.as_deref_mut()) {
            matrix.column_mut(column).iter_mut().for_each(|element| *element *= turn);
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
