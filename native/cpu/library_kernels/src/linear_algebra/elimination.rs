//! LU and Cholesky factorisations, in place. Each level of recursion halves the columns.

use excubecl_host::{Context, dispatch};

use super::matrix::{Block, View};
use super::number::{Number, subtract_multiple};
use super::product::{Triangle, add_product, halved, solve_triangle};
use crate::work::{Done, for_both};

/// Up to this many columns are eliminated one at a time.
const LEAF: usize = 16;
/// Up to this size, updating a whole square costs less than keeping to its triangle.
const MAX_SQUARE_UPDATE: usize = 96;

fn half(columns: usize) -> usize {
    (columns / 2).next_multiple_of(LEAF / 2)
}

/// Factors `a`, which is not wide. Step `i` swaps row `i` with row `pivots[i]`, the first of greatest magnitude.
/// As in Nx, a zero pivot divides nothing.
pub fn lu<T: Number>(context: &Context, a: Block<T>, pivots: &mut [usize]) -> Done {
    if a.columns() <= LEAF {
        dispatch!(context.level, _simd => lu_leaf(a, pivots));
        return Ok(());
    }
    let half = half(a.columns());
    let ([mut left, mut right], (first, second)) = (a.split_columns(half), pivots.split_at_mut(half));
    lu(context, left.reborrow(), first)?;
    swap_rows(right.reborrow(), first);
    let ([l11, l21], [mut u12, mut rest]) = (left.split_rows(half), right.split_rows(half));
    solve_triangle(context, Triangle::UnitLower, l11.view(), u12.reborrow())?;
    add_product(context, rest.reborrow(), -1.0, l21.view(), u12.view())?;
    lu(context, rest, second)?;
    swap_rows(l21, second);
    second.iter_mut().for_each(|pivot| *pivot += half);
    Ok(())
}

#[inline(always)]
fn lu_leaf<T: Number>(mut a: Block<T>, pivots: &mut [usize]) {
    for (step, pivot) in pivots.iter_mut().enumerate() {
        let [done, mut rest] = a.reborrow().split_columns(step);
        let column = rest.column(0);
        for earlier in 0..step {
            let (head, tail) = column.split_at_mut(earlier + 1);
            subtract_multiple(tail, head[earlier], &done.view().column(earlier)[earlier + 1..]);
        }
        let mut greatest = -1.0;
        *pivot = step;
        for (row, element) in column.iter().enumerate().skip(step) {
            if element.magnitude() > greatest {
                std::hint::cold_path();
                (*pivot, greatest) = (row, element.magnitude());
            }
        }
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

fn swap_rows<T: Number>(mut a: Block<T>, pivots: &[usize]) {
    for column in 0..a.columns() {
        let column = a.column(column);
        pivots.iter().enumerate().for_each(|(row, &pivot)| column.swap(row, pivot));
    }
}

/// Replaces the lower triangle with its factor, which has NaNs if `a` is not positive definite.
pub fn cholesky<T: Number>(context: &Context, a: Block<T>) -> Done {
    if a.columns() <= LEAF {
        cholesky_leaf(a);
        return Ok(());
    }
    let half = half(a.columns());
    let [mut l11, _, mut l21, mut rest] = a.split_both(half);
    cholesky(context, l11.reborrow())?;
    solve_triangle(context, Triangle::Lower, l11.view().conjugated(), l21.reborrow().transposed())?;
    subtract_gram(context, rest.reborrow(), l21.view())?;
    cholesky(context, rest)
}

/// Works on a copy, because `a` may be transposed.
fn cholesky_leaf<T: Number>(mut a: Block<T>) {
    let (size, mut factor) = (a.rows(), [[T::of(0.0); LEAF]; LEAF]);
    for step in 0..size {
        let (done, rest) = factor.split_at_mut(step);
        let column = &mut rest[0][step..size];
        column.iter_mut().zip(step..).for_each(|(element, row)| *element = a.view().at(row, step));
        done.iter().for_each(|earlier| subtract_multiple(column, earlier[step].conjugated(), &earlier[step..]));
        let root = T::of(column[0].re().sqrt());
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
