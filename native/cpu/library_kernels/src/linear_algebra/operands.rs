//! Copies between a routine's row-major operands and column-major working matrices.

use std::ops::Range;

use excubecl_host::{Input, OutOfMemory, Output};

use super::matrix::{Matrix, View};
use super::number::Number;
use crate::work::{Shared, elements};

/// Rows copied together between the two orders: a cache line of f64.
const BAND: usize = 8;

/// One member of the batch.
pub struct Operands<'a, 'b> {
    pub inputs: &'a [Input<'b>],
    pub outputs: &'a [Output<'b>],
    pub index: usize,
    pub double: bool,
}

impl Operands<'_, '_> {
    /// The first input where it lies, if it needs no conversion.
    pub fn in_place<T: Number>(&self, size: usize) -> Option<View<'_, T>> {
        self.double.then(|| View::row_major(&elements(&self.inputs[0])[self.index * size * size..], size))
    }

    /// A working copy of the first input.
    pub fn read<T: Number>(&self, shape @ [rows, columns]: [usize; 2]) -> Result<Matrix<T>, OutOfMemory> {
        fn copy<T: Number, F: Copy + Into<f64>>(from: &[F], to: &mut Matrix<T>) {
            let row_len = to.columns * T::PARTS;
            let bands = from.chunks_exact(BAND * row_len);
            let rest = bands.remainder().chunks_exact(row_len).zip(bands.len() * BAND..);
            for (band, from) in bands.enumerate() {
                let rows: [_; BAND] = std::array::from_fn(|row| &from[row * row_len..][..row_len]);
                for column in 0..to.columns {
                    for (to, row) in to.column_mut(column)[band * BAND..][..BAND].iter_mut().zip(rows) {
                        *to = number(&row[column * T::PARTS..]);
                    }
                }
            }
            for (from, row) in rest {
                from.chunks_exact(T::PARTS)
                    .enumerate()
                    .for_each(|(column, parts)| to.column_mut(column)[row] = number(parts));
            }
        }
        let (mut matrix, range) = (Matrix::new(rows, columns)?, self.range::<T>(shape));
        match self.double {
            true => copy(&elements::<f64>(&self.inputs[0])[range], &mut matrix),
            false => copy(&elements::<f32>(&self.inputs[0])[range], &mut matrix),
        }
        Ok(matrix)
    }

    /// The adjoint of some rows and columns of an input, which is a straight copy. `origins` may give its rows another order.
    pub fn read_adjoint<T: Number>(
        &self,
        input: usize,
        shape @ [_, width]: [usize; 2],
        [rows, columns]: [Range<usize>; 2],
        origins: Option<&[usize]>,
    ) -> Result<Matrix<T>, OutOfMemory> {
        fn copy<T: Number, F: Copy + Into<f64>>(from: &[F], to: &mut [T]) {
            to.iter_mut()
                .zip(from.chunks_exact(T::PARTS))
                .for_each(|(to, parts)| *to = number::<T, F>(parts).conjugated());
        }
        let (mut matrix, input, first) =
            (Matrix::new(columns.len(), rows.len())?, &self.inputs[input], self.range::<T>(shape).start);
        for (at, row) in rows.enumerate() {
            let start = first + (origins.map_or(row, |origins| origins[row]) * width + columns.start) * T::PARTS;
            match self.double {
                true => copy(&elements::<f64>(input)[start..], matrix.column_mut(at)),
                false => copy(&elements::<f32>(input)[start..], matrix.column_mut(at)),
            }
        }
        Ok(matrix)
    }

    /// Fills an output.
    pub fn write<T: Number>(
        &self,
        output: usize,
        shape @ [rows, columns]: [usize; 2],
        element: &dyn Fn(usize, usize) -> T,
    ) {
        // SAFETY: this member of the batch belongs to the calling task.
        let mut to = unsafe { self.destination(output, self.range::<T>(shape)) };
        for start in (0..rows).step_by(BAND) {
            for column in 0..columns {
                for row in start..rows.min(start + BAND) {
                    to.put(row * columns + column, &[element(row, column)], |element| element);
                }
            }
        }
    }

    /// The inverse of [`Operands::read_adjoint`], to an output from this row and column on.
    ///
    /// # Safety
    /// No other thread writes these elements.
    pub unsafe fn write_adjoint<T: Number>(
        &self,
        output: usize,
        shape @ [_, width]: [usize; 2],
        [top, left]: [usize; 2],
        matrix: &Matrix<T>,
    ) {
        for row in 0..matrix.columns {
            let start = self.range::<T>(shape).start + ((top + row) * width + left) * T::PARTS;
            // SAFETY: these reals are one row of the region, which only this thread writes.
            let mut to = unsafe { self.destination(output, start..start + matrix.rows * T::PARTS) };
            to.put(0, matrix.column(row), T::conjugated);
        }
    }

    /// The reals of this member of the batch, in an operand of the given shape.
    fn range<T: Number>(&self, [rows, columns]: [usize; 2]) -> Range<usize> {
        let len = rows * columns * T::PARTS;
        self.index * len..(self.index + 1) * len
    }

    /// # Safety
    /// Nothing else uses these reals of the output.
    #[inline(always)]
    unsafe fn destination(&self, output: usize, reals: Range<usize>) -> Destination<'_> {
        let output = &self.outputs[output];
        // SAFETY: the reals are of the output's type, and only this thread uses them.
        unsafe {
            match self.double {
                true => Destination::Double(Shared::new(output).part(reals.start, reals.len())),
                false => Destination::Single(Shared::new(output).part(reals.start, reals.len())),
            }
        }
    }
}

#[inline(always)]
fn number<T: Number, F: Copy + Into<f64>>(parts: &[F]) -> T {
    T::new(parts[0].into(), parts[T::PARTS - 1].into())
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
