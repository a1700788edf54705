//! Ops that look along axes: reductions, scans and sorts.

use excubecl_ir::{Axis, Binary, DType, Dims, Reduction, Routine, SortOutput};

use super::elementwise::{binary, is_nan};
use super::value::Value;
use crate::Tensor;

pub fn reduce<'b>(reduction: Reduction, a: Value<'b>, axes: &[usize]) -> Option<Value<'b>> {
    match (a.is_complex(), reduction) {
        (false, _) | (true, Reduction::Sum) => Some(a.map(|part| part.reduce(reduction, axes))),
        (true, Reduction::Product) if a.re.is_empty() => Some(a.re.reduce(reduction, axes).into()),
        (true, Reduction::Product) => {
            let (mut rows, [mut len, _]) = as_rows(a, axes)?;
            while len > 1 {
                let slice = |start, len| rows.map(|part| part.slice_axis(0, start, len));
                let pairs = binary(Binary::Multiply, slice(0, len / 2), slice(len / 2, len / 2))?;
                rows = Value::map_all(&[pairs, slice(len - len % 2, len % 2)], |parts| {
                    a.re.builder().concatenate(parts, 0)
                });
                len = len.div_ceil(2);
            }
            Some(rows)
        }
        (true, Reduction::Min | Reduction::Max) => None,
    }
}

/// A matrix with a row for each index of `axes` and a column for each index of the others, and its shape.
pub fn as_rows<'b>(a: Value<'b>, axes: &[usize]) -> Option<(Value<'b>, [usize; 2])> {
    let shape = a.shape();
    let (along, kept): (Dims, Dims) = (0..shape.len()).partition(|axis| axes.contains(axis));
    let matrix = [&along, &kept].map(|axes| axes.iter().map(|&axis| shape[axis]).product());
    (along.len() == axes.len()).then(|| (a.transpose(&[along, kept].concat()).reshape(&matrix), matrix))
}

/// The narrowest usual type that counts to `len`.
pub fn index_type(len: usize) -> DType {
    if i32::try_from(len).is_ok() { DType::S32 } else { DType::S64 }
}

/// A type that has infinities, if it is a float, and every value of this one.
pub fn widened(dtype: DType) -> DType {
    if dtype.is_float() { dtype.lane().dtype() } else { dtype }
}

/// Gives `count` positions. The first NaN wins over any number.
pub fn arg_extreme(extreme: Reduction, a: Tensor, axis: Option<usize>, last: bool, count: usize) -> Option<Tensor> {
    // For all of a vectorized tensor with `keep_axis`, Nx names only the first of the axes that it means.
    let takes_the_rest = |axis| axis_of(&a.shape(), axis).is_some_and(|axis| axis.outer == count);
    let (a, axis) = match axis {
        Some(axis) if !takes_the_rest(axis) => (a, axis),
        _ => (a.reshape(&[count, a.len().checked_div(count)?]), 1),
    };
    let (a, shape) = (a.cast(widened(a.dtype())), a.shape());
    let len = shape.get(axis).copied().filter(|&len| len > 0)?;
    let positions = a.builder().iota(index_type(2 * len), &shape, Some(axis));
    let best = a.reduce_keeping(extreme, &[axis]);
    if !last && a.dtype().is_float() {
        // Only a NaN fails to fall short of infinity once it is capped, so one comparison serves rows with and without.
        let sign = if extreme == Reduction::Max { 1.0 } else { -1.0 };
        let largest = if a.dtype() == DType::F64 { f64::MAX } else { f32::MAX.into() };
        let constant = |value: f64| a.builder().full(sign * value, a.dtype(), &best.shape());
        let cap = is_nan(best).select(constant(largest), constant(f64::INFINITY));
        let goal = is_nan(best).select(constant(f64::INFINITY), best);
        let falls_short = if extreme == Reduction::Max { a.min(cap).less(goal) } else { goal.less(a.max(cap)) };
        return Some(
            falls_short
                .select(a.builder().full((len - 1) as f64, positions.dtype(), &shape), positions)
                .reduce(Reduction::Min, &[axis]),
        );
    }
    let is_extreme = a.equal(best);
    if !last {
        return Some(is_extreme.select(positions, (len - 1) as f64).reduce(Reduction::Min, &[axis]));
    }
    // Numbers rank after every NaN, and backwards.
    let worst = (2 * len - 1) as f64;
    let rank = is_nan(a).select(positions, is_extreme.select(worst - positions, worst)).reduce(Reduction::Min, &[axis]);
    Some(rank.min(worst - rank))
}

/// A scalar has one axis of one element.
fn axis_of(shape: &[usize], axis: usize) -> Option<Axis> {
    let shape = if shape.is_empty() { &[1] } else { shape };
    let len = *shape.get(axis)?;
    Some(Axis { outer: shape[..axis].iter().product(), len, inner: shape[axis + 1..].iter().product() })
}

pub fn scan(reduction: Reduction, a: Value, axis: usize, reverse: bool) -> Option<Value> {
    let shape = a.shape();
    let routine = Routine::Scan { reduction, axis: axis_of(&shape, axis)?, reverse };
    let wide = a.cast(a.re.dtype().lane().dtype());
    (!a.is_complex() || reduction == Reduction::Sum)
        .then(|| wide.map(|part| part.builder().routine(routine.clone(), &[part], [&shape])[0]))
}

pub fn sort(a: Tensor, axis: usize, descending: bool, gives_indices: bool) -> Option<Tensor> {
    let axis = axis_of(&a.shape(), axis)?;
    let output = if gives_indices { SortOutput::Indices } else { SortOutput::Values };
    Some(a.builder().routine(Routine::Sort { axis, descending, keep: axis.len, output }, &[a], [&a.shape()])[0])
}

pub fn top_k<'b>(a: Tensor<'b>, shape: &[usize]) -> Option<Vec<Value<'b>>> {
    let axis = axis_of(&a.shape(), shape.len().checked_sub(1)?)?;
    let routine = Routine::Sort { axis, descending: true, keep: *shape.last()?, output: SortOutput::Both };
    Some(a.builder().routine(routine, &[a], [shape; 2]).map(Value::from).into())
}
