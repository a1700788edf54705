//! Reflects a square matrix into a real tridiagonal or bidiagonal one. Its elements are at most about 1.
//!
//! Each step passes once over the remaining columns: while a column is in cache, it gets the previous
//! step's update and adds to this step's product.

use excubecl_host::{Context, OutOfMemory, dispatch, dispatch_narrow};
use parking_lot::Mutex;

use super::matrix::{Block, Matrix};
use super::number::{Number, dot, norm, subtract_multiple};
use super::reflections::{Reflections, make_reflection};
use crate::work::{Room, keep_loop_as_written};

/// The columns of a step are shared out in parts of at least this many elements, about 10 µs each.
const MIN_PART: usize = 1 << 15;
const MAX_PARTS: usize = 8;
/// A row with a smaller norm is rounding error, and products with it could underflow.
const NEGLIGIBLE_NORM: f64 = 1e-100;

/// A diagonal, and the one beside it, whose last entry is unused.
pub struct Bands {
    pub diagonal: Room<f64>,
    pub beside: Room<f64>,
}

impl Bands {
    pub fn new(size: usize) -> Result<Bands, OutOfMemory> {
        Ok(Bands { diagonal: Room::zeros(size)?, beside: Room::zeros(size)? })
    }
}

/// Takes the index of the first of some columns, those columns, and sums to add to.
type Visit<'a, T> = &'a (dyn Fn(usize, Block<T>, &mut [T]) + Sync);

/// Shares out the columns by size alone, and leaves the total of the parts' sums in the first column of `sums`.
fn sweep<T: Number>(context: &Context, mut a: Block<T>, is_triangle: bool, sums: &mut Matrix<T>, visit: Visit<T>) {
    let (rows, columns) = (a.rows(), a.columns());
    let count = 1 << ((rows * columns / MIN_PART) >> u32::from(is_triangle)).clamp(1, MAX_PARTS).ilog2();
    (0..count).for_each(|part| sums.column_mut(part)[..rows].fill(T::of(0.0)));
    if count == 1 {
        return visit(0, a, &mut sums.column_mut(0)[..rows]);
    }
    let (mut parts, mut first, mut all_sums) =
        ([const { Mutex::new(None) }; MAX_PARTS], 0, sums.block().part(..rows, ..));
    for (index, part) in parts.iter_mut().enumerate().take(count) {
        let share_left = 1.0 - (index + 1) as f64 / count as f64;
        let end = columns - (columns as f64 * if is_triangle { share_left.sqrt() } else { share_left }) as usize;
        let (own, own_sums);
        ([own, a], [own_sums, all_sums]) = (a.split_columns(end - first), all_sums.split_columns(1));
        *part.get_mut() = Some((std::mem::replace(&mut first, end), own, own_sums));
    }
    context.for_each(count, &|index| {
        let (first, own, mut sums) = parts[index].lock().take().expect("each part is visited once");
        visit(first, own, sums.column(0));
    });
    let [mut total, others] = sums.block().part(..rows, ..count).split_columns(1);
    (1..count).for_each(|part| subtract_multiple(total.column(0), T::of(-1.0), others.view().column(part - 1)));
}

fn sums_for<T: Number>(size: usize) -> Result<Matrix<T>, OutOfMemory> {
    Matrix::new(size, (size * size / MIN_PART).clamp(1, MAX_PARTS))
}

/// A unitary matrix: reflections times a diagonal of phases.
pub struct Basis<T> {
    reflections: Reflections<T>,
    phases: Room<T>,
}

impl<T: Number> Basis<T> {
    pub fn times(&self, context: &Context, real: Matrix<f64>) -> Result<Matrix<T>, OutOfMemory> {
        let mut product = Matrix::<T>::new(real.rows, real.columns)?;
        for column in 0..real.columns {
            let turned = self.phases.iter().zip(real.column(column)).map(|(phase, &element)| phase.scaled(element));
            product.column_mut(column).iter_mut().zip(turned).for_each(|(to, element)| *to = element);
        }
        drop(real);
        self.reflections.apply(context, &mut product)?;
        Ok(product)
    }
}

/// Gives `T` and `Q`, where `a = Q T Qᴴ`. Reads the lower triangle.
pub fn tridiagonalize<T: Number>(context: &Context, mut a: Matrix<T>) -> Result<(Bands, Basis<T>), OutOfMemory> {
    let size = a.rows;
    let (mut reflections, mut sums) = (Reflections::new(size, size - 1, 1)?, sums_for(size)?);
    // The update that is owed is `a -= v wᴴ + w vᴴ`.
    let (mut v, mut w) = (Room::<T>::zeros(size)?, Room::<T>::zeros(size)?);
    for step in 0..size {
        let (column, next) = (&mut a.column_mut(step)[step..], step + 1);
        update_symmetric(column, &v[step..], &w[step..]);
        if next == size {
            break;
        }
        let u = &mut reflections.v.column_mut(step)[next..];
        make_reflection(context, &mut column[1..], u);
        let (u, v, w) = (&*u, &mut v[next..], &mut w[next..]);
        sweep(context, a.block().part(next.., next..), true, &mut sums, &|first, mut part, sums| {
            dispatch!(context.level, _simd => for at in first..first + part.columns() {
                let column = &mut part.column(at - first)[at..];
                update_and_multiply(column, [&v[at..], &w[at..], &u[at..]], &mut sums[at..]);
            })
        });
        v.copy_from_slice(u);
        w.copy_from_slice(&sums.column(0)[..u.len()]);
        subtract_multiple(w, dot(u, w).scaled(0.5), u);
    }
    let (mut bands, mut phases) = (Bands::new(size)?, Room::<T>::new(size)?);
    phases[0] = T::of(1.0);
    (0..size).for_each(|at| bands.diagonal[at] = a.at(at, at).re());
    for at in 1..size {
        bands.beside[at - 1] = a.at(at, at - 1).magnitude();
        phases[at] = (phases[at - 1] * a.at(at, at - 1).phase()).phase();
    }
    Ok((bands, Basis { reflections, phases }))
}

/// `column -= v * conj(w[0]) + w * conj(v[0])`, where the column starts on the diagonal, which is real.
#[inline(always)]
fn update_symmetric<T: Number>(column: &mut [T], v: &[T], w: &[T]) {
    subtract_multiple(column, w[0].conjugated(), v);
    subtract_multiple(column, v[0].conjugated(), w);
    if T::PARTS == 2 {
        column[0] = T::of(column[0].re());
    }
}

/// [`update_symmetric`], and then the share of `sums += a u` that the column and its mirror image have, in one pass.
#[inline(always)]
fn update_and_multiply<T: Number>(column: &mut [T], [v, w, u]: [&[T]; 3], sums: &mut [T]) {
    const RUN: usize = 8;
    update_symmetric(&mut column[..1], v, w);
    let (factors, len) = ([w[0].conjugated(), v[0].conjugated(), u[0]], column.len());
    let (mut dots, mut total) = ([T::of(0.0); RUN], column[0] * u[0]);
    let (v, w, u, sums) = (&v[..len], &w[..len], &u[..len], &mut sums[..len]);
    let first_run = 1 + (len - 1) % RUN;
    for at in 1..first_run {
        column[at] -= factors[0] * v[at] + factors[1] * w[at];
        sums[at] += factors[2] * column[at];
        total += column[at].conjugated() * u[at];
    }
    let [v, w, u] = [v[first_run..].as_chunks::<RUN>().0, w[first_run..].as_chunks().0, u[first_run..].as_chunks().0];
    let runs = column[first_run..].as_chunks_mut::<RUN>().0.iter_mut().zip(sums[first_run..].as_chunks_mut::<RUN>().0);
    for ((((column, sums), &v), &w), &u) in runs.zip(v).zip(w).zip(u) {
        let (mut elements, mut added) = (*column, *sums);
        for lane in 0..RUN {
            elements[lane] -= factors[0] * v[lane] + factors[1] * w[lane];
            added[lane] += factors[2] * elements[lane];
            dots[lane] += elements[lane].conjugated() * u[lane];
        }
        (*column, *sums) = (elements, added);
        keep_loop_as_written();
    }
    // Without the barrier, this last step makes the compiler choose narrow vectors for the loop.
    let [a, b, c, d, e, f, g, h] = std::hint::black_box(dots);
    sums[0] += ((a + e) + (c + g)) + ((b + f) + (d + h)) + total;
}

/// Gives the upper bidiagonal `B`, and `[U, V]`, where the square at the top of `a` is `U B Vᴴ`.
pub fn bidiagonalize<T: Number>(context: &Context, a: &mut Matrix<T>) -> Result<(Bands, [Matrix<T>; 2]), OutOfMemory> {
    let size = a.columns;
    let (mut left, mut right) = (Reflections::new(size, size - 1, 0)?, Reflections::new(size, size - 1, 1)?);
    // The update that is owed is `a -= z vᴴ`.
    let (mut v, mut z) = (Room::<T>::zeros(size)?, Room::<T>::zeros(size)?);
    let (mut row, mut sums) = (Room::<T>::new(size)?, sums_for(size)?);
    for step in 0..size {
        let (column, next) = (&mut a.column_mut(step)[step..size], step + 1);
        subtract_multiple(column, v[step].conjugated(), &z[step..]);
        if next == size {
            break;
        }
        let u = &mut left.v.column_mut(step)[step..];
        make_reflection(context, column, u);
        let u = &*u;
        // The next `v` is the reflected row, scaled, in all but its first element.
        sweep(context, a.block().part(step..size, next..), false, &mut sums, &|first, mut part, sums| {
            dispatch_narrow!(context.level, _simd => for at in first..first + part.columns() {
                let column = part.column(at - first);
                subtract_multiple(column, v[next + at].conjugated(), &z[step..]);
                subtract_multiple(column, dot(u, column), u);
                if at > 0 {
                    subtract_multiple(sums, -column[0].conjugated(), column);
                }
            })
        });
        let (row, reflection) = (&mut row[next..], &mut right.v.column_mut(step)[next..]);
        row.iter_mut().enumerate().for_each(|(at, element)| *element = a.at(step, next + at).conjugated());
        let ratio = if norm(row) > NEGLIGIBLE_NORM { make_reflection(context, row, reflection) } else { 0.0 };
        a.column_mut(next)[step] = row[0].conjugated();
        v[next..].copy_from_slice(reflection);
        z[step..].iter_mut().zip(sums.column(0)).for_each(|(z, sum)| *z = sum.scaled(ratio));
        subtract_multiple(&mut z[next..], -reflection[0], &a.column(next)[next..]);
    }
    let (mut bands, mut phase) = (Bands::new(size)?, T::of(1.0));
    let (mut u, mut v) = (left.to_matrix(context, size)?, right.to_matrix(context, size)?);
    for at in 0..size {
        v.scale_column(at, phase);
        (bands.diagonal[at], phase) = (a.at(at, at).magnitude(), (phase * a.at(at, at).phase()).phase());
        u.scale_column(at, phase);
        if at + 1 < size {
            (bands.beside[at], phase) = (a.at(at, at + 1).magnitude(), phase * a.at(at, at + 1).phase().conjugated());
        }
    }
    Ok((bands, [u, v]))
}
