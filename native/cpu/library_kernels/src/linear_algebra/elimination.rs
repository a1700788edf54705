//! LU and Cholesky factorisations, in place. Each level of recursion halves the columns.

use excubecl_host::{Context, dispatch_narrow};

use super::matrix::{Block, View};
use super::number::{Number, subtract_multiple};
use super::product::{Triangle, add_product, halved, solve_triangle};
use crate::work::{Done, for_both, keep_loop_as_written};

/// Up to this many columns are eliminated one at a time.
const LEAF: usize = 16;
/// Up to this size, updating a whole square costs less than keeping to its triangle.
const MAX_SQUARE_UPDATE: usize = 96;
/// Stands for the root of a zero pivot while it is a divisor. No true root is as small.
const ZERO_ROOT: f64 = 1e-200;

fn half(columns: usize) -> usize {
    (columns / 2).next_multiple_of(LEAF / 2)
}

/// Factors `a`, which is not wide. Step `i` swaps row `i` with row `pivots[i]`, the first of greatest magnitude.
/// As in Nx, a zero pivot divides nothing.
pub fn lu<T: Number>(context: &Context, a: Block<T>, pivots: &mut [usize]) -> Done {
    if a.columns() <= LEAF {
        dispatch_narrow!(context.level, _simd => lu_leaf(a, pivots));
        return Ok(());
    }
    let half = half(a.columns());
    let ([mut left, mut right], (first, second)) = (a.split_columns(half), pivots.split_at_mut(half));
    lu(context, left.reborrow(), first)?;
    eliminate(context, left.view(), first, right.reborrow())?;
    let (l21, rest) = (left.part(half.., ..), right.part(half.., ..));
    lu(context, rest, second)?;
    swap_rows(l21, second);
    second.iter_mut().for_each(|pivot| *pivot += half);
    Ok(())
}

/// Zeroes each pivot of the factors that is only what rounding left of the terms that made it. Otherwise a
/// singular f32 matrix, such as that of 1 to 9, would get a huge inverse from the error of working in f64.
pub fn zero_cancelled_pivots<T: Number>(mut a: Block<T>) {
    /// Far below what f32 resolves, and 256 times the precision of f64.
    const RESIDUE: f64 = 256.0 * f64::EPSILON;
    for step in 1..a.columns() {
        let (factors, pivot) = (a.view(), a.view().at(step, step).magnitude());
        let above = &factors.column(step)[..step];
        // No multiplier exceeds 1, so most pivots pass without a walk along their row.
        let may_be_residue = above.iter().fold(false, |may, u| may | (pivot < RESIDUE * step as f64 * u.magnitude()));
        let terms = above.iter().enumerate().map(|(at, &u)| (factors.at(step, at) * u).magnitude());
        if may_be_residue && pivot < RESIDUE * terms.sum::<f64>() {
            a.set(step, step, T::of(0.0));
        }
    }
}

/// Brings later columns up to date with factored ones. A thread takes its columns through all three steps.
fn eliminate<T: Number>(context: &Context, factors: View<T>, pivots: &[usize], mut later: Block<T>) -> Done {
    let (count, columns) = (pivots.len(), later.columns());
    if let Some(each) = halved(context, factors.rows * count * columns).filter(|_| columns >= 3 * LEAF) {
        return for_both(context, later.split_columns(half(columns)), &|later| {
            eliminate(&each, factors, pivots, later)
        });
    }
    swap_rows(later.reborrow(), pivots);
    let [mut upper, rest] = later.split_rows(count);
    solve_triangle(context, Triangle::UnitLower, factors.part(..count, ..), upper.reborrow())?;
    add_product(context, rest, -1.0, factors.part(count.., ..), upper.view())
}

#[inline(always)]
fn lu_leaf<T: Number>(mut a: Block<T>, pivots: &mut [usize]) {
    for (step, pivot) in pivots.iter_mut().enumerate() {
        let [done, mut rest] = a.reborrow().split_columns(step);
        let column = rest.column(0);
        let (head, tail) = column.split_at_mut(step);
        for earlier in 0..step {
            let (factor, multipliers) = (head[earlier], &done.view().column(earlier)[earlier + 1..]);
            head[earlier + 1..].iter_mut().zip(multipliers).for_each(|(to, &multiplier)| *to -= factor * multiplier);
        }
        let below = done.view().part(step.., ..);
        let mut row = subtract_product::<T, 16>(tail, 0, below, head);
        row = subtract_product::<T, 4>(tail, row, below, head);
        subtract_product::<T, 1>(tail, row, below, head);
        *pivot = step + first_greatest(tail);
        (0..a.columns()).for_each(|column| a.column(column).swap(step, *pivot));
        let (head, tail) = a.column(step).split_at_mut(step + 1);
        let divisor = head[step];
        if divisor != T::of(0.0) {
            for element in tail {
                *element = element.over(divisor);
            }
        }
    }
}

/// `to -= a * x`, for whole runs of `RUN` rows from `row` on, each held in registers. Gives the row after them.
#[inline(always)]
fn subtract_product<T: Number, const RUN: usize>(to: &mut [T], mut row: usize, a: View<T>, x: &[T]) -> usize {
    for to in to[row..].as_chunks_mut::<RUN>().0 {
        let (mut sums, a) = (*to, a.part(row..row + RUN, ..x.len()));
        for (column, &factor) in x.iter().enumerate() {
            sums.iter_mut().zip(&a.column(column)[..RUN]).for_each(|(sum, &element)| *sum -= factor * element);
            keep_loop_as_written();
        }
        (*to, row) = (sums, row + RUN);
    }
    row
}

/// The index of the first element of greatest magnitude.
#[inline(always)]
fn first_greatest<T: Number>(x: &[T]) -> usize {
    let (mut best, mut greatest) = (0, -1.0);
    for (at, element) in x.iter().enumerate() {
        if element.magnitude() > greatest {
            std::hint::cold_path();
            (best, greatest) = (at, element.magnitude());
        }
    }
    best
}

fn swap_rows<T: Number>(mut a: Block<T>, pivots: &[usize]) {
    // Many matrices need few swaps or none.
    let Some(first) = pivots.iter().enumerate().position(|(row, &pivot)| row != pivot) else { return };
    for column in 0..a.columns() {
        let column = a.column(column);
        pivots.iter().enumerate().skip(first).for_each(|(row, &pivot)| column.swap(row, pivot));
    }
}

/// Replaces the lower triangle with its factor, which has NaNs if a pivot is negative. As in Nx, a zero pivot
/// above zeros, as from a constant feature's covariances, gives a column of zeros.
pub fn cholesky<T: Number>(context: &Context, mut a: Block<T>) -> Done {
    cholesky_part(context, a.reborrow())?;
    for at in 0..a.rows() {
        if a.view().at(at, at) == T::of(ZERO_ROOT) {
            a.set(at, at, T::of(0.0));
        }
    }
    Ok(())
}

fn cholesky_part<T: Number>(context: &Context, a: Block<T>) -> Done {
    if a.columns() <= LEAF {
        cholesky_leaf(a);
        return Ok(());
    }
    let half = half(a.columns());
    let [mut l11, _, mut l21, mut rest] = a.split_both(half);
    cholesky_part(context, l11.reborrow())?;
    solve_triangle(context, Triangle::Lower, l11.view().conjugated(), l21.reborrow().transposed())?;
    subtract_gram(context, rest.reborrow(), l21.view())?;
    cholesky_part(context, rest)
}

/// Works on a copy, because `a` may be transposed.
fn cholesky_leaf<T: Number>(mut a: Block<T>) {
    let (size, mut factor) = (a.rows(), [[T::of(0.0); LEAF]; LEAF]);
    for step in 0..size {
        let (done, rest) = factor.split_at_mut(step);
        let column = &mut rest[0][step..size];
        column.iter_mut().zip(step..).for_each(|(element, row)| *element = a.view().at(row, step));
        done.iter().for_each(|earlier| subtract_multiple(column, earlier[step].conjugated(), &earlier[step..]));
        let root = T::of(if column[0].re() == 0.0 { ZERO_ROOT } else { column[0].re().sqrt() });
        column[0] = root;
        column[1..].iter_mut().for_each(|element| *element = element.over(root));
        column.iter().zip(step..).for_each(|(&element, row)| a.set(row, step, element));
    }
}

/// `to -= a * aᴴ`, on at least the lower triangle.
fn subtract_gram<T: Number>(context: &Context, to: Block<T>, a: View<T>) -> Done {
    if to.columns() <= MAX_SQUARE_UPDATE {
        return add_product(context, to, -1.0, a, a.adjoint());
    }
    let half = half(to.columns());
    let ([first, _, between, second], top, bottom) = (to.split_both(half), a.part(..half, ..), a.part(half.., ..));
    add_product(context, between, -1.0, bottom, top.adjoint())?;
    let each = halved(context, half * half * a.columns).unwrap_or(*context);
    for_both(context, [(first, top), (second, bottom)], &|(to, a)| subtract_gram(&each, to, a))
}
