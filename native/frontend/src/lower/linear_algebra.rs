//! Batched decompositions and solvers. They compute in f32 or f64, whichever holds the result.

use excubecl_ir::{Binary, Decomposition, Dims, Matrices, Routine, TensorType};

use super::elementwise::binary;
use super::value::Value;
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
    let a = &[a.cast(dtype)];
    let matrix = |ty: &TensorType| TensorType { dtype, complex, shape: ty.shape.clone() };
    let real = |ty: &TensorType| TensorType::real(dtype, &ty.shape);
    let is_square = |ty: &TensorType| ty.shape.last_chunk().is_some_and(|[rows, columns]| rows == columns);
    Some(match (op, types) {
        (TraceOp::Qr, [q, r]) => run(Decomposition::Qr { full: is_square(q) }, a, [matrix(q), matrix(r)])?.into(),
        (TraceOp::Lu, [p, l, u]) => run(Decomposition::Lu, a, [real(p), matrix(l), matrix(u)])?.into(),
        (TraceOp::Cholesky, [l]) => run(Decomposition::Cholesky, a, [matrix(l)])?.into(),
        (TraceOp::Eigh, [values, vectors]) => run(Decomposition::Eigh, a, [real(values), matrix(vectors)])?.into(),
        (TraceOp::Svd, [u, s, v]) => {
            run(Decomposition::Svd { full: is_square(u) && is_square(v) }, a, [matrix(u), real(s), matrix(v)])?.into()
        }
        _ => return None,
    })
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

/// Up to 3 x 3 it expands by cofactors, which is exact for small integers and fuses across a batch.
pub fn determinant<'b>(a: Value<'b>, ty: &TensorType) -> Option<Value<'b>> {
    let wide = widened(ty, ty.complex);
    let (a, size) = (a.convert(&wide), matrices(a)?);
    if size.rows > 3 || size.rows != size.columns {
        return Some(run(Decomposition::Determinant, &[a], [wide])?[0]);
    }
    let a = a.reshape(&[size.batch, size.rows, size.columns]);
    minor(a, 0, &(0..size.columns).collect::<Dims>())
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
