//! Batched decompositions and solves, with Nx's conventions.
//!
//! The algorithms are our own, on the micro-kernel of matrix products: faer 0.24 added 3 MB, and its SVD of a
//! rank-deficient 140 x 140 matrix was wrong in the fourth digit.
//!
//! As in NumPy, f32 is computed in f64 and rounded once, which also halves the code. Singular input gives
//! infinities or NaNs, never an error.

mod condense;
mod elimination;
mod halves;
mod matrix;
mod number;
mod operands;
mod product;
mod reflections;
mod rotations;
mod secular;
mod spectral;
mod thin;

use excubecl_host::{Context, Input, OutOfMemory, Output};
use excubecl_ir::{Decomposition, Matrices};
use num_complex::Complex64;

use crate::work::{Done, Room, for_ranges};
use matrix::{Matrix, View};
use number::Number;
use operands::Operands;
use product::{Triangle, sides_per_thread, solve_triangle};
use reflections::Reflections;
use thin::Thin;

pub struct DecompositionPlan {
    pub decomposition: Decomposition,
    pub matrices: Matrices,
    pub double: bool,
}

impl DecompositionPlan {
    pub fn cost(&self) -> usize {
        let Matrices { batch, rows, columns, complex } = self.matrices;
        let (long, short) = (rows.max(columns) as f64, rows.min(columns) as f64);
        // Nanoseconds per element of the matrix, in terms that grow with it and terms that do not.
        let (growing, fixed) = match self.decomposition {
            Decomposition::Qr { full } => (0.1 * if full { long } else { short }, 10.0),
            // A QR, and then the SVD of a square.
            Decomposition::Svd { full } => {
                (0.1 * if full { long } else { short }, 10.0 + (0.5 * short + 200.0) * short / long)
            }
            Decomposition::Eigh => (0.08 * short, 30.0),
            Decomposition::Solve { width } => (0.03 * short + 0.1 * width as f64, 5.0),
            Decomposition::TriangularSolve { width, .. } => (0.05 * width as f64, 2.0),
            Decomposition::Lu | Decomposition::Cholesky | Decomposition::Determinant => (0.03 * short, 5.0),
        };
        (batch as f64 * (200.0 + long * short * (growing + fixed) * if complex { 3.0 } else { 1.0 })) as usize
    }

    pub fn run(&self, context: &Context, inputs: &[Input], outputs: &[Output]) -> Done {
        let batch = self.matrices.batch;
        let within_matrix = Context { threads: context.threads.div_ceil(batch), ..*context };
        let decompose = if self.matrices.complex { Self::decompose::<Complex64> } else { Self::decompose::<f64> };
        for_ranges(context, batch, self.cost(), &|mut range| {
            range.try_for_each(|index| {
                decompose(self, &within_matrix, &Operands { inputs, outputs, index, double: self.double })
            })
        })
    }

    fn decompose<T: Number>(&self, context: &Context, operands: &Operands) -> Done {
        let Matrices { rows, columns, .. } = self.matrices;
        let (zero, short) = (T::of(0.0), rows.min(columns));
        let (shape, square) = ([rows, columns], [rows; 2]);
        let read_adjoint = || operands.read_adjoint::<T>(0, shape, [0..rows, 0..columns], None);
        match self.decomposition {
            Decomposition::Qr { full } => {
                if !full
                    && rows > columns
                    && T::PARTS == 1
                    && let Some(thin) = Thin::<T>::new(context, operands, shape)?
                    && thin.has_signs_of_nx()?
                {
                    return thin.write_qr(context);
                }
                let (mut a, inner) = (operands.read::<T>(shape)?, if full { rows } else { short });
                let q = Reflections::factor(context, &mut a)?.to_matrix(context, inner)?;
                operands.write(0, [rows, inner], &|row, column| q.at(row, column));
                operands.write(1, [inner, columns], &|row, column| a.at(row, column));
            }
            Decomposition::Lu => {
                let (a, pivots) = lu::<T>(context, operands, rows)?;
                let origins = origins(&pivots)?;
                let one_if = |condition: bool| f64::from(u8::from(condition));
                operands.write(0, square, &|row, column| one_if(origins[column] == row));
                let lower = |row, column| if row > column { a.at(row, column) } else { T::of(one_if(row == column)) };
                operands.write(1, square, &lower);
                operands.write(2, square, &|row, column| if row <= column { a.at(row, column) } else { zero });
            }
            Decomposition::Cholesky => {
                // The adjoint's transpose is the conjugate, whose factor is the conjugate too.
                let mut a = read_adjoint()?;
                elimination::cholesky(context, a.block().transposed())?;
                (0..rows).for_each(|row| a.column_mut(row)[row + 1..].fill(zero));
                // SAFETY: this member of the batch belongs to the calling task.
                unsafe { operands.write_adjoint(0, square, [0, 0], &a) };
            }
            Decomposition::Eigh => {
                let spectrum = spectral::eigh(context, operands.read::<T>(shape)?)?;
                operands.write(0, [1, rows], &|_, column| spectrum.value(column));
                operands.write(1, square, &|row, column| spectrum.vectors.at(row, spectrum.column(column)));
            }
            Decomposition::Svd { full } => {
                if !full && let Some(thin) = Thin::<T>::new(context, operands, shape)? {
                    return thin.write_svd(context);
                }
                let a = if rows < columns { read_adjoint()? } else { operands.read(shape)? };
                let left_count = if full { a.rows } else { short };
                let (left, spectrum) = spectral::svd(context, a, left_count)?;
                let (u, v) = if rows < columns { (&spectrum.vectors, &left) } else { (&left, &spectrum.vectors) };
                operands.write(0, [rows, u.columns], &|row, column| u.at(row, spectrum.column(column)));
                operands.write(1, [1, short], &|_, column| spectrum.value(column));
                operands.write(2, [v.columns, columns], &|row, column| v.at(column, spectrum.column(row)).conjugated());
            }
            Decomposition::Determinant => {
                let (a, pivots) = lu::<T>(context, operands, rows)?;
                let signed = (0..rows).map(|at| if pivots[at] == at { a.at(at, at) } else { -a.at(at, at) });
                let determinant = signed.fold(T::of(1.0), |product, factor| product * factor);
                // The other pivots may have overflowed.
                let is_singular = (0..rows).any(|at| a.at(at, at) == zero);
                operands.write(0, [1, 1], &|_, _| if is_singular { zero } else { determinant });
            }
            Decomposition::Solve { width } => {
                let (a, pivots) = lu::<T>(context, operands, rows)?;
                let triangles = [Triangle::UnitLower, Triangle::Upper];
                solve(context, operands, &triangles, a.view(), width, Some(&origins(&pivots)?))?;
            }
            Decomposition::TriangularSolve { width, lower } => {
                let mut copy = None;
                let a = match operands.in_place(rows) {
                    Some(a) => a,
                    None => copy.insert(read_adjoint()?).view().adjoint(),
                };
                solve(context, operands, &[if lower { Triangle::Lower } else { Triangle::Upper }], a, width, None)?;
            }
        }
        Ok(())
    }
}

/// The factors of the first input, and their pivots.
fn lu<T: Number>(context: &Context, operands: &Operands, size: usize) -> Result<(Matrix<T>, Room<usize>), OutOfMemory> {
    let (mut a, mut pivots) = (operands.read([size; 2])?, Room::new(size)?);
    elimination::lu(context, a.block(), &mut pivots)?;
    if !operands.double {
        elimination::zero_cancelled_pivots(a.block());
    }
    Ok((a, pivots))
}

/// The row that ends up in each place.
fn origins(pivots: &[usize]) -> Result<Room<usize>, OutOfMemory> {
    let mut origins = Room::<usize>::new(pivots.len())?;
    origins.iter_mut().enumerate().for_each(|(row, origin)| *origin = row);
    pivots.iter().enumerate().for_each(|(row, &pivot)| origins.swap(row, pivot));
    Ok(origins)
}

/// Solves with each triangle of `a` in turn. A thread takes its right-hand sides all the way from the second input to
/// the output, so that they never pass between caches.
fn solve<T: Number>(
    context: &Context,
    operands: &Operands,
    triangles: &[Triangle],
    a: View<T>,
    width: usize,
    origins: Option<&[usize]>,
) -> Done {
    let (shape, part_width) = ([a.rows, width], sides_per_thread(context, a.rows, width));
    let parts = width.div_ceil(part_width);
    let each = Context { threads: context.threads.div_ceil(parts), ..*context };
    for_ranges(context, parts, usize::MAX, &|parts| {
        let columns = parts.start * part_width..width.min(parts.end * part_width);
        let mut b = operands.read_adjoint::<T>(1, shape, [0..a.rows, columns.clone()], origins)?;
        for &triangle in triangles {
            solve_triangle(&each, triangle, a.conjugated(), b.block().transposed())?;
        }
        // SAFETY: the columns belong to this task.
        unsafe { operands.write_adjoint(0, shape, [0, columns.start], &b) };
        Ok(())
    })
}
