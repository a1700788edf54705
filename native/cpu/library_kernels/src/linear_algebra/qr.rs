//! Blocked Householder QR with Nx's signs, which faer's does not have; nor is a small column dropped, as there.
//!
//! Each reflection is `I - v vᴴ`, where `v` is zero or has the squared norm 2. The product of a panel of
//! them is `I - V S⁻¹ Vᴴ`, where `S` is `Vᴴ V` above a diagonal of ones.

use excubecl_host::{Context, OutOfMemory, dispatch};
use faer::linalg::matmul::dot::inner_prod;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{ColRef, Conj, MatMut, MatRef};

use super::matrix::{
    Matrix, Number, Triangle, adjoint, column_of, multiply, plain, solve_triangle, subtract_multiple, subtract_product,
};
use crate::work::Done;

/// Reflections applied together. Wider panels make faster products, but more arithmetic.
const PANEL: usize = 64;
/// Up to this many columns are reflected one at a time.
const LEAF: usize = 8;

/// The Q of a factorisation.
pub struct Reflections<T> {
    v: Matrix<T>,
    /// Each panel's `S`, side by side.
    s: Matrix<T>,
}

impl<T: Number> Reflections<T> {
    /// Replaces `a` with R.
    pub fn factor(context: &Context, a: &mut Matrix<T>) -> Result<Self, OutOfMemory> {
        let (rows, columns) = (a.rows, a.columns);
        // Nx leaves the last element of a square matrix as it is.
        let count = if rows == columns { rows - 1 } else { rows.min(columns) };
        let (mut v, mut s) = (Matrix::zeros(rows, count)?, Matrix::zeros(PANEL.min(count), count)?);
        let mut scratch = Matrix::new(s.rows, columns)?;
        for start in (0..count).step_by(PANEL) {
            let width = PANEL.min(count - start);
            let (panel, rest) = a.view_mut().get_mut(start.., start..).split_at_col_mut(width);
            let mut v = v.view_mut().get_mut(start.., start..start + width);
            let mut s = s.view_mut().get_mut(..width, start..start + width);
            factor_panel(context, panel, v.rb_mut(), s.rb_mut(), &mut scratch);
            reflect(context, v.rb(), s.rb(), true, rest, &mut scratch);
        }
        Ok(Reflections { v, s })
    }

    /// The leading columns of Q.
    pub fn q(&self, context: &Context, columns: usize) -> Result<Matrix<T>, OutOfMemory> {
        let mut q = Matrix::identity(self.v.rows, columns)?;
        self.apply_to(context, &mut q, true)?;
        Ok(q)
    }

    /// `a = Q * a`
    pub fn apply(&self, context: &Context, a: &mut Matrix<T>) -> Done {
        self.apply_to(context, a, false)
    }

    /// A panel leaves the identity's earlier columns as they are.
    fn apply_to(&self, context: &Context, a: &mut Matrix<T>, is_identity: bool) -> Done {
        let mut scratch = Matrix::new(self.s.rows, a.columns)?;
        for start in (0..self.v.columns).step_by(PANEL).rev() {
            let panel = start..self.v.columns.min(start + PANEL);
            let (v, s) = (self.v.view().get(start.., panel.clone()), self.s.view().get(..panel.len(), panel));
            let changed = a.view_mut().get_mut(start.., if is_identity { start } else { 0 }..);
            reflect(context, v, s, false, changed, &mut scratch);
        }
        Ok(())
    }
}

/// Multiplies `a` by the product of the reflections, or by its inverse.
fn reflect<T: Number>(
    context: &Context,
    v: MatRef<T>,
    s: MatRef<T>,
    inverse: bool,
    a: MatMut<T>,
    scratch: &mut Matrix<T>,
) {
    if a.ncols() == 0 {
        return;
    }
    let mut weights = scratch.view_mut().get_mut(..v.ncols(), ..a.ncols());
    multiply(context, weights.rb_mut(), adjoint(v), plain(a.rb()));
    let (triangle, s) = if inverse { (Triangle::Lower, adjoint(s)) } else { (Triangle::Upper, plain(s)) };
    solve_triangle(context, triangle, s, weights.rb_mut());
    subtract_product(context, a, plain(v), plain(weights.rb()));
}

fn factor_panel<T: Number>(context: &Context, a: MatMut<T>, v: MatMut<T>, s: MatMut<T>, scratch: &mut Matrix<T>) {
    if a.ncols() <= LEAF {
        return dispatch!(context.level, _simd => factor_leaf(a, v, s));
    }
    let half = (a.ncols() / 2).next_multiple_of(LEAF);
    let ((left, mut right), (mut v1, v2)) = (a.split_at_col_mut(half), v.split_at_col_mut(half));
    let (mut s11, s12, _, s22) = s.split_at_mut(half, half);
    factor_panel(context, left, v1.rb_mut(), s11.rb_mut(), scratch);
    reflect(context, v1.rb(), s11.rb(), true, right.rb_mut(), scratch);
    let mut v2 = v2.get_mut(half.., ..);
    factor_panel(context, right.get_mut(half.., ..), v2.rb_mut(), s22, scratch);
    multiply(context, s12, adjoint(v1.rb().get(half.., ..)), plain(v2.rb()));
}

#[inline(always)]
fn factor_leaf<T: Number>(mut a: MatMut<T>, mut v: MatMut<T>, mut s: MatMut<T>) {
    for step in 0..a.ncols() {
        let (mut earlier, current) = v.rb_mut().split_at_col_mut(step);
        let reflection = &mut column_of(current, 0)[step..];
        make_reflection(&mut column_of(a.rb_mut(), step)[step..], reflection);
        for later in step + 1..a.ncols() {
            let column = &mut column_of(a.rb_mut(), later)[step..];
            subtract_multiple(column, dot(reflection, column), reflection);
        }
        for other in 0..step {
            s[(other, step)] = dot(&column_of(earlier.rb_mut(), other)[step..], reflection);
        }
        s[(step, step)] = T::of(1.0);
    }
}

/// `aᴴ b`
#[inline(never)]
fn dot<T: Number>(a: &[T], b: &[T]) -> T {
    inner_prod(ColRef::from_slice(a).transpose(), Conj::Yes, ColRef::from_slice(b), Conj::No)
}

/// Fills in the `v`, zero until now, that clears all of `x` but its head, and reflects `x`.
///
/// A real head becomes positive, unless there is nothing to clear. A complex one turns to the opposite phase.
#[inline(never)]
fn make_reflection<T: Number>(x: &mut [T], v: &mut [T]) {
    let (head, tail_norm) = (x[0], ColRef::from_slice(&x[1..]).norm_l2());
    let norm = head.magnitude().hypot(tail_norm);
    let is_clear = norm < f64::MIN_POSITIVE || T::PARTS == 1 && tail_norm <= f64::EPSILON * head.magnitude();
    if !is_clear || !norm.is_finite() {
        x[0] = if T::PARTS == 1 { T::of(norm) } else { head.phase().scaled(-norm) };
        // Relative to `norm`, so that nothing underflows. Subtracting would cancel for a positive real head.
        let (head, tail_norm) = (head.scaled(norm.recip()), tail_norm / norm);
        let lead = match T::PARTS {
            1 if head.re() > 0.0 => T::of(-tail_norm * tail_norm / (head.re() + 1.0)),
            _ => head - x[0].phase(),
        };
        let scale = std::f64::consts::SQRT_2 / lead.magnitude().hypot(tail_norm);
        v[0] = lead.scaled(scale);
        let reciprocal = norm.recip();
        v[1..].iter_mut().zip(&x[1..]).for_each(|(v, x)| *v = x.scaled(reciprocal).scaled(scale));
    }
    x[1..].fill(T::of(0.0));
}
