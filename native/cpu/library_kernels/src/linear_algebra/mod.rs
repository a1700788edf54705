//! Batched decompositions and solves, with Nx's conventions.
//!
//! The algorithms are our own, on the micro-kernel of matrix products: faer 0.24 added 3 MB, and its SVD of a
//! rank-deficient 140 x 140 matrix was wrong in the fourth digit.
//!
//! As in NumPy, f32 is computed in f64 and rounded once, which also halves the code. Singular input gives
//! infinities or NaNs, never an error.

mod condense;
mod elimination;
mod matrix;
mod number;
mod product;
mod reflections;
mod rotations;
mod spectral;

use excubecl_host::{Context, Input, OutOfMemory, Output};
use excubecl_ir::{Decomposition, Matrices};
use num_complex::Complex64;

use crate::work::{Done, Room, Shared, elements, for_ranges};
use matrix::Matrix;
use number::Number;
use product::{Triangle, solve_triangle};
use reflections::Reflections;

/// Rows copied together between row-major and column-major order: a cache line of f64.
const BAND: usize = 8;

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
            Decomposition::Svd { full } => (0.1 * if full { long } else { short } + 0.5 * short, 200.0),
            Decomposition::Eigh => (0.2 * short, 100.0),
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
        let is_wide_svd = matches!(self.decomposition, Decomposition::Svd { .. }) && rows < columns;
        // An adjoint is a straight copy. Its transpose is the conjugate, which these can work on as well.
        let is_adjoint = is_wide_svd
            || matches!(self.decomposition, Decomposition::Cholesky | Decomposition::TriangularSolve { .. });
        let mut a = operands.read::<T>(0, rows, columns, is_adjoint)?;
        match self.decomposition {
            Decomposition::Qr { full } => {
                let inner = if full { rows } else { short };
                let q = Reflections::factor(context, &mut a)?.to_matrix(context, inner)?;
                operands.write(0, rows, inner, &|row, column| q.at(row, column));
                operands.write(1, inner, columns, &|row, column| a.at(row, column));
            }
            Decomposition::Lu => {
                let pivots = lu(context, &mut a)?;
                let mut origins = Room::<usize>::new(rows)?;
                origins.iter_mut().enumerate().for_each(|(row, origin)| *origin = row);
                pivots.iter().enumerate().for_each(|(row, &pivot)| origins.swap(row, pivot));
                let one_if = |condition: bool| f64::from(u8::from(condition));
                operands.write(0, rows, rows, &|row, column| one_if(origins[column] == row));
                let lower = |row, column| if row > column { a.at(row, column) } else { T::of(one_if(row == column)) };
                operands.write(1, rows, rows, &lower);
                operands.write(2, rows, rows, &|row, column| if row <= column { a.at(row, column) } else { zero });
            }
            Decomposition::Cholesky => {
                elimination::cholesky(context, a.block().transposed())?;
                (0..rows).for_each(|row| a.column_mut(row)[row + 1..].fill(zero));
                operands.write_adjoint(0, &a);
            }
            Decomposition::Eigh => {
                let spectrum = spectral::eigh(context, a)?;
                operands.write(0, 1, rows, &|_, column| spectrum.value(column));
                operands.write(1, rows, rows, &|row, column| spectrum.vectors.at(row, spectrum.column(column)));
            }
            Decomposition::Svd { full } => {
                let left_count = if full { a.rows } else { short };
                let (left, spectrum) = spectral::svd(context, a, left_count)?;
                let (u, v) = if is_wide_svd { (&spectrum.vectors, &left) } else { (&left, &spectrum.vectors) };
                operands.write(0, rows, u.columns, &|row, column| u.at(row, spectrum.column(column)));
                operands.write(1, 1, short, &|_, column| spectrum.value(column));
                operands.write(2, v.columns, columns, &|row, column| v.at(column, spectrum.column(row)).conjugated());
            }
            Decomposition::Determinant => {
                let pivots = lu(context, &mut a)?;
                let signed = (0..rows).map(|at| if pivots[at] == at { a.at(at, at) } else { -a.at(at, at) });
                let determinant = signed.fold(T::of(1.0), |product, factor| product * factor);
                operands.write(0, 1, 1, &|_, _| determinant);
            }
            Decomposition::Solve { width } | Decomposition::TriangularSolve { width, .. } => {
                let mut b = operands.read::<T>(1, rows, width, true)?;
                let (triangles, a): (&[Triangle], _) = match self.decomposition {
                    Decomposition::TriangularSolve { lower: true, .. } => (&[Triangle::Lower], a.view().transposed()),
                    Decomposition::TriangularSolve { lower: false, .. } => (&[Triangle::Upper], a.view().transposed()),
                    _ => {
                        for (row, &pivot) in
                            lu(context, &mut a)?.iter().enumerate().filter(|(row, pivot)| row != *pivot)
                        {
                            let [mut before, mut after] = b.block().split_columns(pivot);
                            before.column(row).swap_with_slice(after.column(0));
                        }
                        (&[Triangle::UnitLower, Triangle::Upper], a.view().conjugated())
                    }
                };
                triangles
                    .iter()
                    .try_for_each(|&triangle| solve_triangle(context, triangle, a, b.block().transposed()))?;
                operands.write_adjoint(0, &b);
            }
        }
        Ok(())
    }
}

fn lu<T: Number>(context: &Context, a: &mut Matrix<T>) -> Result<Room<usize>, OutOfMemory> {
    let mut pivots = Room::new(a.rows)?;
    elimination::lu(context, a.block(), &mut pivots)?;
    Ok(pivots)
}

/// One member of the batch, which only one task has.
struct Operands<'a, 'b> {
    inputs: &'a [Input<'b>],
    outputs: &'a [Output<'b>],
    index: usize,
    double: bool,
}

impl Operands<'_, '_> {
    /// A working copy of an input of the given shape, or of its adjoint.
    fn read<T: Number>(
        &self,
        input: usize,
        rows: usize,
        columns: usize,
        adjoint: bool,
    ) -> Result<Matrix<T>, OutOfMemory> {
        fn copy<T: Number, F: Copy + Into<f64>>(from: &[F], to: &mut Matrix<T>, adjoint: bool) {
            let element = |parts: &[F]| T::new(parts[0].into(), parts[T::PARTS - 1].into());
            if adjoint {
                for (column, from) in (0..to.columns).zip(from.chunks_exact(to.rows * T::PARTS)) {
                    let elements = to.column_mut(column).iter_mut().zip(from.chunks_exact(T::PARTS));
                    elements.for_each(|(to, parts)| *to = element(parts).conjugated());
                }
                return;
            }
            let (rows, columns, pitch, to) = (to.rows, to.columns, to.pitch, to.elements_mut());
            for_each_in_bands(rows, columns, |row, column| {
                to[column * pitch + row] = element(&from[(row * columns + column) * T::PARTS..]);
            });
        }
        let mut matrix = if adjoint { Matrix::new(columns, rows)? } else { Matrix::new(rows, columns)? };
        let start = self.index * rows * columns * T::PARTS;
        match self.double {
            true => copy(&elements::<f64>(&self.inputs[input])[start..], &mut matrix, adjoint),
            false => copy(&elements::<f32>(&self.inputs[input])[start..], &mut matrix, adjoint),
        }
        Ok(matrix)
    }

    /// Fills an output of the given shape.
    fn write<T: Number>(&self, output: usize, rows: usize, columns: usize, element: &impl Fn(usize, usize) -> T) {
        let mut to = self.destination(output, rows * columns * T::PARTS);
        for_each_in_bands(rows, columns, |row, column| {
            to.put(row * columns + column, &[element(row, column)], |element| element)
        });
    }

    fn write_adjoint<T: Number>(&self, output: usize, matrix: &Matrix<T>) {
        let mut to = self.destination(output, matrix.rows * matrix.columns * T::PARTS);
        (0..matrix.columns).for_each(|column| to.put(column * matrix.rows, matrix.column(column), T::conjugated));
    }

    fn destination(&self, output: usize, len: usize) -> Destination<'_> {
        let (output, start) = (&self.outputs[output], self.index * len);
        // SAFETY: this member of the batch belongs to the calling task, which fills each output once.
        unsafe {
            match self.double {
                true => Destination::Double(Shared::new(output).part(start, len)),
                false => Destination::Single(Shared::new(output).part(start, len)),
            }
        }
    }
}

enum Destination<'a> {
    Single(&'a mut [f32]),
    Double(&'a mut [f64]),
}

impl Destination<'_> {
    /// Zeros come out positive: their sign is an accident of the algorithm.
    #[inline(always)]
    fn put<T: Number>(&mut self, at: usize, run: &[T], map: impl Fn(T) -> T) {
        #[inline(always)]
        fn fill<T: Number, F>(to: &mut [F], run: &[T], map: impl Fn(T) -> T, round: impl Fn(f64) -> F) {
            for (to, &element) in to[..run.len() * T::PARTS].chunks_exact_mut(T::PARTS).zip(run) {
                to.iter_mut().zip(map(element).parts()).for_each(|(to, part)| *to = round(part + 0.0));
            }
        }
        match self {
            Destination::Single(to) => fill(&mut to[at * T::PARTS..], run, map, |part| part as f32),
            Destination::Double(to) => fill(&mut to[at * T::PARTS..], run, map, |part| part),
        }
    }
}

/// Visits every index in an order that suits both a row-major and a column-major matrix.
#[inline(always)]
fn for_each_in_bands(rows: usize, columns: usize, mut visit: impl FnMut(usize, usize)) {
    for start in (0..rows).step_by(BAND) {
        for column in 0..columns {
            (start..rows.min(start + BAND)).for_each(|row| visit(row, column));
        }
    }
}
