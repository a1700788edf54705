//! Column-major working matrices, and borrowed blocks of them.

use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};

use excubecl_host::OutOfMemory;

use super::number::Number;
use crate::work::Room;

pub struct Matrix<T> {
    elements: Room<T>,
    pub rows: usize,
    pub columns: usize,
    /// From one column to the next.
    pub pitch: usize,
}

impl<T: Number> Matrix<T> {
    /// Its contents are arbitrary.
    pub fn new(rows: usize, columns: usize) -> Result<Self, OutOfMemory> {
        // An odd number of cache lines keeps the elements of a row from competing for a few cache sets.
        let line = 64 / size_of::<T>();
        let pitch = if rows < 4 * line { rows } else { (rows.div_ceil(line) | 1) * line };
        Ok(Matrix { elements: Room::new(pitch.saturating_mul(columns))?, rows, columns, pitch })
    }

    pub fn filled(rows: usize, columns: usize, value: T) -> Result<Self, OutOfMemory> {
        let mut matrix = Matrix::new(rows, columns)?;
        matrix.elements.fill(value);
        Ok(matrix)
    }

    pub fn zeros(rows: usize, columns: usize) -> Result<Self, OutOfMemory> {
        Matrix::filled(rows, columns, T::of(0.0))
    }

    pub fn identity(rows: usize, columns: usize) -> Result<Self, OutOfMemory> {
        let mut matrix = Matrix::zeros(rows, columns)?;
        (0..rows.min(columns)).for_each(|at| matrix.column_mut(at)[at] = T::of(1.0));
        Ok(matrix)
    }

    #[inline(always)]
    pub fn at(&self, row: usize, column: usize) -> T {
        self.elements[column * self.pitch + row]
    }

    #[inline(always)]
    pub fn column(&self, column: usize) -> &[T] {
        &self.elements[column * self.pitch..][..self.rows]
    }

    #[inline(always)]
    pub fn column_mut(&mut self, column: usize) -> &mut [T] {
        &mut self.elements[column * self.pitch..][..self.rows]
    }

    pub fn scale_column(&mut self, column: usize, factor: T) {
        self.column_mut(column).iter_mut().for_each(|element| *element *= factor);
    }

    pub fn view(&self) -> View<'_, T> {
        self.view_from(self.elements.as_ptr().cast_mut())
    }

    pub fn block(&mut self) -> Block<'_, T> {
        let start = self.elements.as_mut_ptr();
        Block(self.view_from(start))
    }

    fn view_from(&self, start: *mut T) -> View<'_, T> {
        let (rows, columns) = (self.rows, self.columns);
        View { start, rows, columns, steps: [1, self.pitch], is_conjugated: false, borrow: PhantomData }
    }
}

/// Part of a matrix, to read, perhaps transposed or conjugated. One of its steps is 1.
#[derive(Clone, Copy)]
pub struct View<'a, T> {
    start: *mut T,
    pub rows: usize,
    pub columns: usize,
    /// From one row to the next, and from one column to the next.
    pub steps: [usize; 2],
    pub is_conjugated: bool,
    borrow: PhantomData<&'a [T]>,
}

// SAFETY: it stands for a shared borrow of its elements, and a `Block` for an exclusive one.
unsafe impl<T: Number> Send for View<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Number> Sync for View<'_, T> {}

#[inline(always)]
fn bounded(range: impl RangeBounds<usize>, size: usize) -> Range<usize> {
    let start = if let Bound::Included(&start) = range.start_bound() { start } else { 0 };
    let end = if let Bound::Excluded(&end) = range.end_bound() { end } else { size };
    assert!(start <= end && end <= size);
    start..end
}

impl<'a, T: Number> View<'a, T> {
    /// The square matrix whose rows are the first of `elements`.
    pub fn row_major(elements: &'a [T], size: usize) -> Self {
        let start = elements[..size * size].as_ptr().cast_mut();
        View { start, rows: size, columns: size, steps: [size, 1], is_conjugated: false, borrow: PhantomData }
    }

    /// Takes half-open ranges.
    #[inline(always)]
    pub fn part(self, rows: impl RangeBounds<usize>, columns: impl RangeBounds<usize>) -> Self {
        let (rows, columns) = (bounded(rows, self.rows), bounded(columns, self.columns));
        let start = self.start.wrapping_add(rows.start * self.steps[0] + columns.start * self.steps[1]);
        View { start, rows: rows.len(), columns: columns.len(), ..self }
    }

    pub fn transposed(self) -> Self {
        View { rows: self.columns, columns: self.rows, steps: [self.steps[1], self.steps[0]], ..self }
    }

    pub fn conjugated(self) -> Self {
        View { is_conjugated: !self.is_conjugated, ..self }
    }

    pub fn adjoint(self) -> Self {
        self.transposed().conjugated()
    }

    pub fn start(self) -> *const T {
        self.start
    }

    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> T {
        // SAFETY: the part has checked that the element is in the view.
        let element = unsafe { *self.part(row..row + 1, column..column + 1).start };
        if self.is_conjugated { element.conjugated() } else { element }
    }

    /// A column as it is stored, of a view whose rows are adjacent.
    #[inline(always)]
    pub fn column(self, column: usize) -> &'a [T] {
        assert!(self.steps[0] == 1 && column < self.columns);
        // SAFETY: those are elements of the view.
        unsafe { std::slice::from_raw_parts(self.start.wrapping_add(column * self.steps[1]), self.rows) }
    }
}

/// Part of a matrix, to write, perhaps transposed.
pub struct Block<'a, T>(View<'a, T>);

impl<'a, T: Number> Block<'a, T> {
    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.0.rows
    }

    #[inline(always)]
    pub fn columns(&self) -> usize {
        self.0.columns
    }

    #[inline(always)]
    pub fn view(&self) -> View<'_, T> {
        self.0
    }

    #[inline(always)]
    pub fn reborrow(&mut self) -> Block<'_, T> {
        Block(self.0)
    }

    #[inline(always)]
    pub fn part(self, rows: impl RangeBounds<usize>, columns: impl RangeBounds<usize>) -> Self {
        Block(self.0.part(rows, columns))
    }

    pub fn transposed(self) -> Self {
        Block(self.0.transposed())
    }

    #[inline(always)]
    pub fn split_rows(self, at: usize) -> [Self; 2] {
        [Block(self.0.part(..at, ..)), Block(self.0.part(at.., ..))]
    }

    #[inline(always)]
    pub fn split_columns(self, at: usize) -> [Self; 2] {
        [Block(self.0.part(.., ..at)), Block(self.0.part(.., at..))]
    }

    /// Top left, top right, bottom left and bottom right.
    pub fn split_both(self, at: usize) -> [Self; 4] {
        let [[a, b], [c, d]] = self.split_rows(at).map(|rows| rows.split_columns(at));
        [a, b, c, d]
    }

    pub fn start(&mut self) -> *mut T {
        self.0.start
    }

    #[inline(always)]
    pub fn set(&mut self, row: usize, column: usize, value: T) {
        // SAFETY: the part has checked that the element is in the block, which is borrowed exclusively.
        unsafe { *self.0.part(row..row + 1, column..column + 1).start = value }
    }

    #[inline(always)]
    pub fn column(&mut self, column: usize) -> &mut [T] {
        assert!(self.0.steps[0] == 1 && column < self.0.columns);
        // SAFETY: those are elements of the block, which is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.0.start.wrapping_add(column * self.0.steps[1]), self.0.rows) }
    }
}
