//! LU and Cholesky factorisations, in place, by halving. Each level of recursion halves the columns.
//!
//! faer's own would do, but its LU divides by a zero pivot, where Nx goes on to a zero determinant.

use excubecl_host::{Context, dispatch};
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Conj, MatMut, MatRef};

use super::matrix::{Number, Triangle, adjoint, column_of, plain, solve_triangle, subtract_multiple, subtract_product};
use crate::work::for_both;

/// Up to this many columns are eliminated one at a time.
const LEAF: usize = 16;
/// Below this size, updating a whole square costs less than keeping to its triangle.
const MIN_TRIANGULAR_UPDATE: usize = 128;

fn half(columns: usize) -> usize {
    (columns / 2).next_multiple_of(LEAF / 2)
}

/// Factors `a`, which is not wide. Step `i` swaps row `i` with row `pivots[i]`, the first of greatest magnitude.
pub fn lu<T: Number>(context: &Context, a: MatMut<T>, pivots: &mut [usize]) {
    if a.ncols() <= LEAF {
        return dispatch!(context.level, _simd => lu_leaf(a, pivots));
    }
    let half = half(a.ncols());
    let ((mut left, mut right), (first, second)) = (a.split_at_col_mut(half), pivots.split_at_mut(half));
    lu(context, left.rb_mut(), first);
    swap_rows(right.rb_mut(), first);
    let ((l11, l21), (mut u12, mut rest)) = (left.split_at_row_mut(half), right.split_at_row_mut(half));
    solve_triangle(context, Triangle::UnitLower, plain(l11.rb()), u12.rb_mut());
    subtract_product(context, rest.rb_mut(), plain(l21.rb()), plain(u12.rb()));
    lu(context, rest, second);
    swap_rows(l21, second);
    second.iter_mut().for_each(|pivot| *pivot += half);
}

#[inline(always)]
fn lu_leaf<T: Number>(mut a: MatMut<T>, pivots: &mut [usize]) {
    for (step, pivot) in pivots.iter_mut().enumerate() {
        let (mut done, rest) = a.rb_mut().split_at_col_mut(step);
        let column = column_of(rest, 0);
        for earlier in 0..step {
            let (head, tail) = column.split_at_mut(earlier + 1);
            subtract_multiple(tail, head[earlier], &column_of(done.rb_mut(), earlier)[earlier + 1..]);
        }
        let mut greatest = -1.0;
        *pivot = step;
        for (row, element) in column.iter().enumerate().skip(step) {
            if element.magnitude() > greatest {
                std::hint::cold_path();
                (*pivot, greatest) = (row, element.magnitude());
            }
        }
        (0..a.ncols()).for_each(|column| column_of(a.rb_mut(), column).swap(step, *pivot));
        let (head, tail) = column_of(a.rb_mut(), step).split_at_mut(step + 1);
        let divisor = head[step];
        if divisor != T::of(0.0) {
            for element in tail {
                *element = element.over(divisor);
            }
        }
    }
}

pub fn swap_rows<T>(mut a: MatMut<T>, pivots: &[usize]) {
    for column in 0..a.ncols() {
        let column = column_of(a.rb_mut(), column);
        pivots.iter().enumerate().for_each(|(row, &pivot)| column.swap(row, pivot));
    }
}

/// Replaces the lower triangle with its factor, which has NaNs if `a` is not positive definite.
pub fn cholesky<T: Number>(context: &Context, a: MatMut<T>) {
    if a.ncols() <= LEAF {
        return cholesky_leaf(a);
    }
    let half = half(a.ncols());
    let (mut l11, _, mut l21, mut rest) = a.split_at_mut(half, half);
    cholesky(context, l11.rb_mut());
    solve_triangle(context, Triangle::Lower, (l11.rb(), Conj::Yes), l21.rb_mut().transpose_mut());
    subtract_gram(context, rest.rb_mut(), l21.rb());
    cholesky(context, rest);
}

fn cholesky_leaf<T: Number>(mut a: MatMut<T>) {
    for step in 0..a.ncols() {
        let (mut done, rest) = a.rb_mut().split_at_col_mut(step);
        let column = &mut column_of(rest, 0)[step..];
        for earlier in 0..step {
            let earlier = &column_of(done.rb_mut(), earlier)[step..];
            subtract_multiple(column, earlier[0].conjugated(), earlier);
        }
        let root = T::of(column[0].re().sqrt());
        column[0] = root;
        column[1..].iter_mut().for_each(|element| *element = element.over(root));
    }
}

/// `to -= a * aᴴ`, on at least the lower triangle.
fn subtract_gram<T: Number>(context: &Context, to: MatMut<T>, a: MatRef<T>) {
    if to.ncols() <= MIN_TRIANGULAR_UPDATE {
        return subtract_product(context, to, plain(a), adjoint(a));
    }
    let half = half(to.ncols());
    let ((first, _, between, second), (top, bottom)) = (to.split_at_mut(half, half), a.split_at_row(half));
    subtract_product(context, between, plain(bottom), adjoint(top));
    for_both(context, [(first, top), (second, bottom)], &|(to, a)| subtract_gram(context, to, a));
}
