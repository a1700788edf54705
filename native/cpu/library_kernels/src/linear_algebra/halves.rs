//! Eigenvectors of a symmetric tridiagonal matrix by Cuppen's divide and conquer. Its elements are at most about 1.
//!
//! The matrix is two smaller ones plus a term of rank one. In the basis of their eigenvectors it is `D + z zᵀ`, which
//! `secular.rs` solves. Most of the time goes to products, which are several times quicker than rotations.

use excubecl_host::{Context, OutOfMemory};

use super::condense::Bands;
use super::matrix::{Block, Matrix};
use super::product::{add_product, halved};
use super::rotations::{NEGLIGIBLE, diagonalize_symmetric};
use super::secular::{exact_terms, find_roots, write_vectors};
use crate::work::{Done, Room, for_both};

/// Up to this size, rotations are the quicker.
const LEAF: usize = 32;
/// A term that changes the matrix by this share of its greatest eigenvalue is left out.
const NEGLIGIBLE_SHARE: f64 = 4.0 * f64::EPSILON;

/// Leaves the eigenvalues on the diagonal, or NaN if they were not found, and gives the vectors as columns. The band
/// beside the diagonal is not negative.
pub fn diagonalize(context: &Context, bands: &mut Bands) -> Result<Matrix<f64>, OutOfMemory> {
    let mut vectors = Matrix::zeros(bands.diagonal.len(), bands.diagonal.len())?;
    solve(context, &mut bands.diagonal, &bands.beside, vectors.block())?;
    Ok(vectors)
}

fn solve(context: &Context, values: &mut [f64], beside: &[f64], mut vectors: Block<f64>) -> Done {
    let (size, half) = (values.len(), values.len() / 2);
    if size <= LEAF {
        return solve_by_rotations(context, values, beside, vectors);
    }
    let coupling = beside[half - 1];
    values[half - 1] -= coupling;
    values[half] -= coupling;
    let ((first, second), [top, _, _, bottom]) = (values.split_at_mut(half), vectors.reborrow().split_both(half));
    let halves = [(first, &beside[..half], top), (second, &beside[half..], bottom)];
    // Rotations take as long for each element as a thousand of a product's multiply-adds.
    match halved(context, size * size * size + 1000 * size * LEAF) {
        Some(each) => for_both(context, halves, &|(values, beside, vectors)| solve(&each, values, beside, vectors))?,
        None => halves.into_iter().try_for_each(|(values, beside, vectors)| solve(context, values, beside, vectors))?,
    }
    join(context, values, coupling, vectors)
}

fn solve_by_rotations(context: &Context, values: &mut [f64], beside: &[f64], mut vectors: Block<f64>) -> Done {
    let size = values.len();
    let (mut bands, mut rotated) = (Bands::new(size)?, Matrix::<f64>::identity(size, size)?);
    bands.diagonal.copy_from_slice(values);
    bands.beside.copy_from_slice(beside);
    if !diagonalize_symmetric(context, &mut bands, &mut rotated)? {
        bands.diagonal.fill(f64::NAN);
    }
    values.copy_from_slice(&bands.diagonal);
    (0..size).for_each(|column| vectors.column(column).copy_from_slice(rotated.column(column)));
    Ok(())
}

// A column's kind: the rows that it fills while it has a part in `z`, in the order that products need.
const TOP: u8 = 0;
const BOTH: u8 = 1;
const BOTTOM: u8 = 2;
/// It is an eigenvector of the whole already.
const SETTLED: u8 = 3;

/// From the eigenvalues and vectors of the halves to those of the whole.
fn join(context: &Context, values: &mut [f64], coupling: f64, mut vectors: Block<f64>) -> Done {
    let (size, half) = (values.len(), values.len() / 2);
    let (mut z, mut kinds) = (Room::<f64>::new(size)?, Room::<u8>::new(size)?);
    for column in 0..size {
        let (row, kind) = if column < half { (half - 1, TOP) } else { (half, BOTTOM) };
        (z[column], kinds[column]) = (coupling.sqrt() * vectors.column(column)[row], kind);
    }
    let mut rising = collect(size, |column| column)?;
    excubecl_ir::sort_indices(&mut rising, |column| in_order(values[column]));
    settle(values, &mut z, &mut kinds, &rising, vectors.reborrow());

    // The columns that are not settled come first in both orders.
    excubecl_ir::sort_indices(
        &mut rising,
        |column| if kinds[column] == SETTLED { i64::MAX } else { in_order(values[column]) },
    );
    let mut by_kind = collect(size, |rank| rank)?;
    excubecl_ir::sort_indices(&mut by_kind, |rank| kinds[rising[rank]]);
    let count_below = |kind: u8| kinds.iter().filter(|&&own| own < kind).count();
    let (first_in_bottom, end_in_top, count) = (count_below(BOTH), count_below(BOTTOM), count_below(SETTLED));

    let (poles, terms) = (collect(count, |rank| values[rising[rank]])?, collect(count, |rank| z[rising[rank]])?);
    let roots = find_roots(context, &poles, &terms)?;
    let terms = exact_terms(context, &poles, &terms, &roots)?;
    let (poles, terms) = (collect(count, |at| poles[by_kind[at]])?, collect(count, |at| terms[by_kind[at]])?);
    let mut weights = Matrix::new(count, count)?;
    write_vectors(context, &poles, &terms, &roots, weights.block())?;

    let (mut basis, old_values) = (Matrix::new(size, size)?, collect(size, |at| values[rising[by_kind[at]]])?);
    (0..size).for_each(|at| basis.column_mut(at).copy_from_slice(vectors.column(rising[by_kind[at]])));
    for (at, value) in values.iter_mut().enumerate() {
        *value = roots.get(at).map_or(old_values[at], |[pole, offset]| pole + offset);
        if at < count { vectors.column(at).fill(0.0) } else { vectors.column(at).copy_from_slice(basis.column(at)) }
    }
    for (rows, columns) in [(0..half, 0..end_in_top), (half..size, first_in_bottom..count)] {
        let (part, weights) = (basis.view().part(rows.clone(), columns.clone()), weights.view().part(columns, ..));
        add_product(context, vectors.reborrow().part(rows, ..count), 1.0, part, weights)?;
    }
    Ok(())
}

/// Settles each column whose part in `z` is negligible, and one of any two whose values are nearly equal, by turning
/// the pair until the other has both their parts. The values that are left differ.
fn settle(values: &mut [f64], z: &mut [f64], kinds: &mut [u8], rising: &[usize], mut vectors: Block<f64>) {
    let norm = z.iter().map(|term| term * term).sum::<f64>().sqrt();
    let greatest = values.iter().fold(norm * norm, |greatest, value| greatest.max(value.abs()));
    let (tolerance, mut last) = (NEGLIGIBLE + NEGLIGIBLE_SHARE * greatest, None);
    for &column in rising {
        if z[column].abs() * norm <= tolerance {
            kinds[column] = SETTLED;
            continue;
        }
        let Some(previous) = last.replace(column) else { continue };
        let length = (z[previous] * z[previous] + z[column] * z[column]).sqrt();
        let (cosine, sine, gap) = (z[column] / length, z[previous] / length, values[column] - values[previous]);
        if (gap * cosine * sine).abs() > tolerance {
            continue;
        }
        let [mut left, mut right] = vectors.reborrow().split_columns(previous.max(column));
        let (mut a, mut b) = (left.column(previous.min(column)), right.column(0));
        if previous > column {
            std::mem::swap(&mut a, &mut b);
        }
        for (a, b) in a.iter_mut().zip(b) {
            (*a, *b) = (cosine * *a - sine * *b, cosine * *b + sine * *a);
        }
        values[previous] += gap * sine * sine;
        values[column] -= gap * sine * sine;
        z[column] = length;
        kinds[column] = if kinds[previous] == kinds[column] { kinds[column] } else { BOTH };
        kinds[previous] = SETTLED;
    }
}

fn collect<T: bytemuck::Pod>(len: usize, element: impl Fn(usize) -> T) -> Result<Room<T>, OutOfMemory> {
    let mut room = Room::new(len)?;
    room.iter_mut().enumerate().for_each(|(at, to)| *to = element(at));
    Ok(room)
}

/// An integer that rises with the number.
fn in_order(value: f64) -> i64 {
    let magnitude = value.abs().to_bits() as i64;
    if value < 0.0 { -magnitude } else { magnitude }
}
