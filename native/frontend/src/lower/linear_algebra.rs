//! Batched decompositions and solvers. They compute in f32 or f64, whichever holds the result.

use excubecl_ir::{Binary, DType, Decomposition, Dims, Matrices, Routine, TensorType, Unary};

use super::elementwise::binary;
use super::value::Value;
use crate::Tensor;
use crate::trace::{TraceOp, Transform};

/// The elements that a routine computes in.
fn widened(ty: &TensorType, complex: bool) -> TensorType {
    TensorType { dtype: ty.dtype.lane().dtype(), complex, shape: ty.shape.clone() }
}

fn matrices(a: Value) -> Option<Matrices> {
    let shape = a.shape();
    let (batch, &[rows, columns]) = shape.split_last_chunk()?;
    Some(Matrices { batch: batch.iter().product(), rows, columns, complex: a.is_complex() })
}

fn swap_last_axes(a: Value) -> Option<Value> {
    let rows = a.re.rank().checked_sub(2)?;
    Some(a.transpose(&(0..rows).chain([rows + 1, rows]).collect::<Dims>()))
}

fn run<'b, const N: usize>(
    decomposition: Decomposition,
    operands: &[Value<'b>],
    results: [TensorType; N],
) -> Option<[Value<'b>; N]> {
    let routine = Routine::Decompose(decomposition, matrices(operands[0])?);
    let packed: Vec<_> = operands.iter().map(|operand| operand.pack()).collect();
    let lens = results.each_ref().map(|ty| [ty.flat().len]);
    let stored = operands[0].re.builder().routine(routine, &packed, lens.each_ref().map(|len| &len[..]));
    Some(std::array::from_fn(|at| Value::unpack(stored[at], &results[at])))
}

pub fn decompose<'b>(op: &TraceOp, a: Value<'b>, types: &[TensorType]) -> Option<Vec<Value<'b>>> {
    let (dtype, complex) = (types.last()?.dtype.lane().dtype(), a.is_complex());
    let (size, a) = (matrices(a)?, &[a.cast(dtype)]);
    let matrix = |ty: &TensorType| TensorType { dtype, complex, shape: ty.shape.clone() };
    let real = |ty: &TensorType| TensorType::real(dtype, &ty.shape);
    let is_square = |ty: &TensorType| ty.shape.last_chunk().is_some_and(|[rows, columns]| rows == columns);
    Some(match (op, types) {
        (TraceOp::Qr, [q, r]) => run(Decomposition::Qr { full: is_square(q) }, a, [matrix(q), matrix(r)])?.into(),
        (TraceOp::Lu, [p, l, u]) => run(Decomposition::Lu, a, [real(p), matrix(l), matrix(u)])?.into(),
        (TraceOp::Cholesky, [l]) => run(Decomposition::Cholesky, a, [matrix(l)])?.into(),
        (&TraceOp::Eigh(eps), [values, vectors]) => {
            let [values, vectors] = run(Decomposition::Eigh, a, [real(values), matrix(vectors)])?;
            // Nx zeroes all up to `eps`, so a semidefinite matrix has no negative value. We keep those that are sound.
            let noise = noise(values.re, (size.rows as f64).sqrt(), size)?;
            vec![zero_below(values.re, noise.min(eps)), vectors]
        }
        (&TraceOp::Svd(full), [u, s, v]) => {
            let [u, s, v] = run(Decomposition::Svd { full }, a, [matrix(u), real(s), matrix(v)])?;
            // `pinv` inverts all but the tiniest values, and relies on the reduced form to cut off at this bound.
            let noise = noise(s.re, size.rows.min(size.columns) as f64, size)?;
            vec![u, if full { s } else { zero_below(s.re, noise) }, v]
        }
        _ => return None,
    })
}

/// How large rounding may make a zero among values that fall in magnitude. An f32 matrix is factored in f64, so only
/// its own rounding counts, as `f32_units` of its precision. In f64 the factoring adds error with each row and column.
fn noise(values: Tensor, f32_units: f64, size: Matrices) -> Option<Tensor> {
    let share = match values.dtype() {
        DType::F64 => (size.rows + size.columns) as f64 * f64::EPSILON,
        _ => f32_units * f64::from(f32::EPSILON),
    };
    Some(values.slice_axis(values.rank().checked_sub(1)?, 0, 1).unary(Unary::Abs) * share)
}

fn zero_below<'b>(values: Tensor<'b>, bound: Tensor<'b>) -> Value<'b> {
    values.unary(Unary::Abs).less(bound).select(values.full_like(0.0), values).into()
}

/// Solves `a x = b`, where `b` is vectors or matrices. With `lower`, `a` is that triangle.
pub fn solve<'b>(a: Value<'b>, b: Value<'b>, lower: Option<bool>, ty: &TensorType) -> Option<Value<'b>> {
    let wide = TensorType { shape: b.shape(), ..widened(ty, ty.complex) };
    let width = if b.re.rank() < a.re.rank() { 1 } else { *wide.shape.last()? };
    let solver = lower.map_or(Decomposition::Solve { width }, |lower| Decomposition::TriangularSolve { width, lower });
    Some(run(solver, &[a.convert(&wide), b.convert(&wide)], [wide])?[0])
}

/// With the matrix on the right, `x a = b` is solved as `aᵀ xᵀ = bᵀ`.
pub fn triangular_solve<'b>(
    a: Value<'b>,
    b: Value<'b>,
    lower: bool,
    left: bool,
    transform: Transform,
    ty: &TensorType,
) -> Option<Value<'b>> {
    let transposes = left == (transform == Transform::Transpose);
    let a = if transform == Transform::Conjugate { a.conjugate() } else { a };
    let a = if transposes { swap_last_axes(a)? } else { a };
    let oriented = |x: Value<'b>| if left || b.re.rank() < a.re.rank() { Some(x) } else { swap_last_axes(x) };
    oriented(solve(a, oriented(b)?, Some(lower != transposes), ty)?)
}

/// Up to 3 x 3 it expands by cofactors, which fuses across a batch. As in Nx, integers expand exactly.
pub fn determinant<'b>(a: Value<'b>, ty: &TensorType) -> Option<Value<'b>> {
    let wide = widened(ty, ty.complex);
    let size = matrices(a)?;
    if size.rows > 3 || size.rows != size.columns {
        return Some(run(Decomposition::Determinant, &[a.convert(&wide)], [wide])?[0]);
    }
    let a = a.reshape(&[size.batch, size.rows, size.columns]);
    let expand = |a| minor(a, 0, &(0..size.columns).collect::<Dims>());
    let rounded = expand(a.convert(&wide))?;
    if a.re.dtype().is_float() {
        return Some(rounded);
    }
    // Terms may wrap, so long as their sum fits.
    let (exact, fits) = (expand(a.cast(DType::S64))?, rounded.re.unary(Unary::Abs).less(2f64.powi(62)));
    Some(fits.select(exact.re.cast(wide.dtype), rounded.re).into())
}

/// The determinant of the given columns, from `row` down.
fn minor<'b>(a: Value<'b>, row: usize, columns: &[usize]) -> Option<Value<'b>> {
    let element = |column| a.map(|part| part.slice_axis(1, row, 1).slice_axis(2, column, 1));
    if let [column] = *columns {
        return Some(element(column));
    }
    // From the last term back, `term - rest` alternates the signs.
    columns.iter().rev().try_fold(None, |rest, &column| {
        let others: Dims = columns.iter().copied().filter(|&other| other != column).collect();
        let term = binary(Binary::Multiply, element(column), minor(a, row + 1, &others)?)?;
        rest.map_or(Some(term), |rest| binary(Binary::Subtract, term, rest)).map(Some)
    })?
}
