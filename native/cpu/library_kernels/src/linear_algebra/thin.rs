//! The reduced QR and SVD of a long, thin f32 matrix, as two products and a small factorisation.
//!
//! For a tall `A`, R is the Cholesky factor of `Aᴴ A`, and Q is `A R⁻¹`. That squares the condition number, which f64
//! has the digits for unless the columns are nearly dependent. Reflections take over then. A wide matrix is treated
//! as its adjoint.

use std::ops::Range;

use excubecl_host::{Context, OutOfMemory};
use parking_lot::Mutex;

use super::elimination::cholesky;
use super::matrix::{Matrix, View};
use super::number::{Number, subtract_multiple};
use super::operands::Operands;
use super::product::{Triangle, add_product, solve_triangle};
use super::spectral;
use crate::work::{Done, for_ranges};

/// A shorter matrix is as quick to reflect.
const MIN_LONG_SIDE: usize = 64;
/// The most that the squared condition number may be, with the columns scaled alike. The vectors then err by about
/// 1e-8, which is under f32's rounding.
const MAX_SQUARED_CONDITION: f64 = 1e8;
/// Rows of the tall matrix that are widened at a time, and stay in cache.
const PIECE: usize = 256;
/// Rows of `Aᴴ A` that are summed together, as far as the diagonal.
const BAND: usize = 32;
/// The most sums that `Aᴴ A` is made of, each from its own rows.
const MAX_PARTS: usize = 8;

/// The matrix, with its R.
pub struct Thin<'a, T> {
    source: Source<'a>,
    r: Matrix<T>,
    inverse: Matrix<T>,
}

#[derive(Clone, Copy)]
struct Source<'a> {
    operands: &'a Operands<'a, 'a>,
    shape: [usize; 2],
    is_wide: bool,
    long: usize,
    short: usize,
}

impl<'a, T: Number> Thin<'a, T> {
    /// `None` if this method does not suit the matrix.
    pub fn new(
        context: &Context,
        operands: &'a Operands<'a, 'a>,
        shape @ [rows, columns]: [usize; 2],
    ) -> Result<Option<Self>, OutOfMemory> {
        let (long, short) = (rows.max(columns), rows.min(columns));
        if operands.double || long < MIN_LONG_SIDE.max(2 * short) {
            return Ok(None);
        }
        let source = Source { operands, shape, is_wide: rows < columns, long, short };
        let mut gram = source.gram::<T>(context)?;
        let mut squared_norms = Matrix::<f64>::new(short, 1)?;
        (0..short).for_each(|at| squared_norms.column_mut(0)[at] = gram.at(at, at).re());
        cholesky(context, gram.block())?;
        let (mut r, mut inverse) = (Matrix::zeros(short, short)?, Matrix::identity(short, short)?);
        for column in 0..short {
            (0..=column).for_each(|row| r.column_mut(column)[row] = gram.at(column, row).conjugated());
        }
        solve_triangle(context, Triangle::Upper, r.view(), inverse.block())?;

        // A matrix that is singular or not finite gives no number here.
        let mut squared_condition = 0.0;
        for column in 0..short {
            for (&element, squared_norm) in inverse.column(column).iter().zip(squared_norms.column(0)) {
                squared_condition += (element * element.conjugated()).re() * squared_norm;
            }
        }
        Ok((squared_condition <= MAX_SQUARED_CONDITION).then_some(Thin { source, r, inverse }))
    }

    /// Whether a real R's diagonal is positive in Nx too. It leaves a negative head alone if there are only zeros below it,
    /// and that column of the Q here is then an axis, reversed.
    pub fn has_signs_of_nx(&self) -> Result<bool, OutOfMemory> {
        let size = self.source.short;
        let top = self.source.read::<T>(0..size)?;
        let diagonal_of_q = |at| (0..=at).map(|term| top.at(term, at).re() * self.inverse.at(term, at).re()).sum();
        Ok((0..size).map(diagonal_of_q).all(|element: f64| element > -0.999))
    }

    /// Of a tall matrix.
    pub fn write_qr(self, context: &Context) -> Done {
        self.source.operands.write(1, [self.source.short; 2], &|row, column| self.r.at(row, column));
        self.source.write_product(context, 0, self.inverse.view())
    }

    pub fn write_svd(self, context: &Context) -> Done {
        let Source { operands, is_wide, short, .. } = self.source;
        let (left, spectrum) = spectral::svd(context, self.r, short)?;
        let (mut ranked, mut weights) = (Matrix::new(short, short)?, Matrix::zeros(short, short)?);
        (0..short).for_each(|rank| ranked.column_mut(rank).copy_from_slice(left.column(spectrum.column(rank))));
        add_product(context, weights.block(), 1.0, self.inverse.view(), ranked.view())?;
        let right = |row, rank| spectrum.vectors.at(row, spectrum.column(rank));
        match is_wide {
            true => operands.write(0, [short; 2], &right),
            false => operands.write(2, [short; 2], &|row, column| right(column, row).conjugated()),
        }
        operands.write(1, [1, short], &|_, rank| spectrum.value(rank));
        self.source.write_product(context, if is_wide { 2 } else { 0 }, weights.view())
    }
}

impl Source<'_> {
    fn piece_count(self) -> usize {
        self.long.div_ceil(PIECE)
    }

    /// The piece's rows of the tall matrix.
    fn piece(self, index: usize) -> Range<usize> {
        index * PIECE..self.long.min((index + 1) * PIECE)
    }

    /// Where some rows of the tall matrix lie in the operand.
    fn region(self, rows: Range<usize>) -> [Range<usize>; 2] {
        if self.is_wide { [0..self.short, rows] } else { [rows, 0..self.short] }
    }

    /// Some rows of the tall matrix: as they are if the operand is wide, and else their adjoint.
    fn read<T: Number>(self, rows: Range<usize>) -> Result<Matrix<T>, OutOfMemory> {
        self.operands.read_adjoint(0, self.shape, self.region(rows), None)
    }

    /// Roughly how many nanoseconds a product with a square matrix takes.
    fn cost(self) -> usize {
        self.long * self.short * (1 + self.short / 32)
    }

    /// The lower triangle of `Aᴴ A`. How it is summed depends only on the shape.
    fn gram<T: Number>(self, context: &Context) -> Result<Matrix<T>, OutOfMemory> {
        let (pieces, size) = (self.piece_count(), self.short);
        let count = 1 << pieces.min(self.long / size / 2).clamp(1, MAX_PARTS).ilog2();
        let each = Context { threads: context.threads.div_ceil(count), ..*context };
        let parts: [Mutex<Option<Matrix<T>>>; MAX_PARTS] = Default::default();
        for_ranges(context, count, self.cost(), &|range| {
            for part in range {
                let mut sum = Matrix::zeros(size, size)?;
                for index in pieces * part / count..pieces * (part + 1) / count {
                    let piece = self.read(self.piece(index))?;
                    let rows = if self.is_wide { piece.view() } else { piece.view().adjoint() };
                    for first in (0..size).step_by(BAND) {
                        let band = first..size.min(first + BAND);
                        let (to, a) = (sum.block().part(band.clone(), ..band.end), rows.part(.., band.clone()));
                        add_product(&each, to, 1.0, a.adjoint(), rows.part(.., ..band.end))?;
                    }
                }
                *parts[part].lock() = Some(sum);
            }
            Ok(())
        })?;
        let mut parts = parts.into_iter().filter_map(Mutex::into_inner);
        let mut total = parts.next().expect("there is at least one part");
        for part in parts {
            (0..size).for_each(|column| subtract_multiple(total.column_mut(column), T::of(-1.0), part.column(column)));
        }
        Ok(total)
    }

    /// Writes the tall matrix times `weights`, or the adjoint of that if the operand is wide.
    fn write_product<T: Number>(self, context: &Context, output: usize, weights: View<T>) -> Done {
        let each = Context { threads: context.threads.div_ceil(self.piece_count()), ..*context };
        for_ranges(context, self.piece_count(), self.cost(), &|range| {
            for rows in range.map(|index| self.piece(index)) {
                let piece = self.read(rows.clone())?;
                let mut product = Matrix::zeros(piece.rows, piece.columns)?;
                let [a, b] = if self.is_wide { [piece.view(), weights] } else { [weights.adjoint(), piece.view()] };
                add_product(&each, product.block(), 1.0, a, b)?;
                let corner = self.region(rows).map(|range| range.start);
                // SAFETY: pieces do not overlap, and each belongs to one task.
                unsafe { self.operands.write_adjoint(output, self.shape, corner, &product) };
            }
            Ok(())
        })
    }
}
