//! Householder reflections, and the QR factorisation with Nx's signs.
//!
//! Each reflection is `I - v vᴴ`, where `v` is zero or has the squared norm 2. The product of a panel of
//! them is `I - V S⁻¹ Vᴴ`, where `S` is `Vᴴ V` above a diagonal of ones.

use excubecl_host::{Context, OutOfMemory, dispatch_narrow};

use super::matrix::{Block, Matrix, View};
use super::number::{Number, dot, hypot, norm, subtract_multiple};
use super::product::{Triangle, add_product, solve_triangle};
use crate::work::Done;

/// Reflections applied together. Wider panels make faster products, but more arithmetic.
const PANEL: usize = 48;
/// Up to this many columns are factored one at a time.
const LEAF: usize = 8;
/// Reflections are applied one at a time to up to this many columns, which do not repay forming `S`.
const MAX_UNBLOCKED: usize = 16;
/// Earlier reflections may leave this share of a head in a tail of zeros. Clearing it would flip signs that Nx keeps.
const NEGLIGIBLE_TAIL: f64 = 4.0 * f64::EPSILON;

/// A product of reflections, of which the `i`th leaves the first `i + shift` rows alone.
pub struct Reflections<T> {
    pub v: Matrix<T>,
    shift: usize,
}

impl<T: Number> Reflections<T> {
    /// As many as asked for, all still the identity.
    pub fn new(rows: usize, count: usize, shift: usize) -> Result<Self, OutOfMemory> {
        Ok(Reflections { v: Matrix::zeros(rows, count)?, shift })
    }

    /// Replaces `a` with R, and gives Q.
    pub fn factor(context: &Context, a: &mut Matrix<T>) -> Result<Self, OutOfMemory> {
        // Nx leaves the last element of a square matrix as it is.
        let count = if a.rows == a.columns { a.rows - 1 } else { a.rows.min(a.columns) };
        let mut q = Reflections::new(a.rows, count, 0)?;
        factor(context, a.block(), q.v.block())?;
        Ok(q)
    }

    /// The leading columns of the product.
    pub fn to_matrix(&self, context: &Context, columns: usize) -> Result<Matrix<T>, OutOfMemory> {
        let mut q = Matrix::identity(self.v.rows, columns)?;
        self.apply_to(context, &mut q, true)?;
        Ok(q)
    }

    /// Multiplies `a` from the left.
    pub fn apply(&self, context: &Context, a: &mut Matrix<T>) -> Done {
        self.apply_to(context, a, false)
    }

    /// A panel leaves the identity's earlier columns as they are.
    fn apply_to(&self, context: &Context, a: &mut Matrix<T>, is_identity: bool) -> Done {
        (0..self.v.columns).step_by(PANEL).rev().try_for_each(|start| {
            let first = start + self.shift;
            let v = self.v.view().part(first.., start..self.v.columns.min(start + PANEL));
            reflect(context, v, false, a.block().part(first.., if is_identity { first } else { 0 }..))
        })
    }
}

/// Clears as many columns of `a` below the diagonal as `v` has, and reflects the others to match.
fn factor<T: Number>(context: &Context, mut a: Block<T>, mut v: Block<T>) -> Done {
    while v.columns() > 0 {
        let width = if v.columns() <= LEAF { v.columns() } else { (v.columns() / 2).next_multiple_of(LEAF).min(PANEL) };
        let ([mut panel, mut rest], [mut done, later]) = (a.split_columns(width), v.split_columns(width));
        if width > LEAF {
            factor(context, panel, done.reborrow())?;
        } else {
            for step in 0..width {
                let reflection = &mut done.column(step)[step..];
                make_reflection(context, &mut panel.column(step)[step..], reflection);
                reflect_each(context, reflection, panel.reborrow().part(step.., step + 1..));
            }
        }
        reflect(context, done.view(), true, rest.reborrow())?;
        (a, v) = (rest.part(width.., ..), later.part(width.., ..));
    }
    Ok(())
}

/// Multiplies `a` by the product of the reflections, or by its inverse.
fn reflect<T: Number>(context: &Context, v: View<T>, inverse: bool, mut a: Block<T>) -> Done {
    let count = v.columns;
    if a.columns() <= MAX_UNBLOCKED || count <= 2 {
        for at in (0..count).map(|step| if inverse { step } else { count - 1 - step }) {
            reflect_each(context, &v.column(at)[at..], a.reborrow().part(at.., ..));
        }
        return Ok(());
    }
    let mut products = Matrix::zeros(count, count + a.columns())?;
    let [mut s, mut weights] = products.block().split_columns(count);
    add_product(context, s.reborrow(), 1.0, v.adjoint(), v)?;
    add_product(context, weights.reborrow(), 1.0, v.adjoint(), a.view())?;
    // `Vᴴ V` is Hermitian, so its lower triangle is that of `Sᴴ`.
    let triangle = if inverse { Triangle::UnitLower } else { Triangle::UnitUpper };
    solve_triangle(context, triangle, s.view(), weights.reborrow())?;
    add_product(context, a, -1.0, v, weights.view())
}

fn reflect_each<T: Number>(context: &Context, v: &[T], mut a: Block<T>) {
    dispatch_narrow!(context.level, _simd => for column in 0..a.columns() {
        let column = a.column(column);
        subtract_multiple(column, dot(v, column), v);
    })
}

/// Fills in the `v`, zero until now, that clears all of `x` but its head, and reflects `x`. Gives the
/// ratio of the tail of `v` to the tail that `x` had.
///
/// A real head becomes positive, unless there is nothing to clear. A complex one turns to the opposite phase.
pub fn make_reflection<T: Number>(context: &Context, x: &mut [T], v: &mut [T]) -> f64 {
    let (head, tail_norm) = (x[0], dispatch_narrow!(context.level, _simd => norm(&x[1..])));
    let norm = hypot(head.magnitude(), tail_norm);
    let is_clear = norm < f64::MIN_POSITIVE || T::PARTS == 1 && tail_norm <= NEGLIGIBLE_TAIL * head.magnitude();
    if is_clear && norm.is_finite() {
        x[1..].fill(T::of(0.0));
        return 0.0;
    }
    let (direction, reciprocal) = (if T::PARTS == 1 { T::of(1.0) } else { -head.phase() }, norm.recip());
    x[0] = direction.scaled(norm);
    // Relative to `norm`, so that nothing underflows. Subtracting would cancel for a positive real head.
    let (head, tail_norm) = (head.scaled(reciprocal), tail_norm * reciprocal);
    let lead = match T::PARTS {
        1 if head.re() > 0.0 => T::of(-tail_norm * tail_norm / (head.re() + 1.0)),
        _ => head - direction,
    };
    let scale = std::f64::consts::SQRT_2 / hypot(lead.magnitude(), tail_norm);
    v[0] = lead.scaled(scale);
    for (v, x) in v[1..].iter_mut().zip(&mut x[1..]) {
        *v = std::mem::replace(x, T::of(0.0)).scaled(reciprocal).scaled(scale);
    }
    reciprocal * scale
}
