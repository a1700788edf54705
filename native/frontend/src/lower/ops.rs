//! The table from each of Nx's ops, elementwise and control flow aside, to its lowering.

use excubecl_ir::{DType, Dims, Reduction, Routine, TensorType};

use super::value::Value;
use super::{fourier, linear_algebra, reduction, window};
use crate::trace::{ConvAxis, TraceOp, quantized};
use crate::{Builder, Conv, DotAxes, Padding, Tensor};

/// The results, still to be converted and reshaped to `types`, or `None` if the operands do not fit.
pub fn lower<'b>(
    builder: &'b Builder,
    op: &TraceOp,
    operands: &[Value<'b>],
    types: &[TensorType],
) -> Option<Vec<Value<'b>>> {
    match (op, operands, types) {
        (TraceOp::TopK, &[a], [values, _]) => reduction::top_k(a.real()?, &values.shape),
        (TraceOp::Qr | TraceOp::Lu | TraceOp::Cholesky | TraceOp::Eigh(_) | TraceOp::Svd(_), &[a], _) => {
            linear_algebra::decompose(op, a, types)
        }
        (_, _, [ty]) => Some(vec![single(builder, op, operands, ty)?]),
        _ => None,
    }
}

fn single<'b>(builder: &'b Builder, op: &TraceOp, operands: &[Value<'b>], ty: &TensorType) -> Option<Value<'b>> {
    let promoted = |values: &[Value<'b>], op: &dyn Fn(&[Tensor<'b>]) -> Tensor<'b>| {
        Value::map_all(&values.iter().map(|value| value.cast(ty.dtype)).collect::<Vec<_>>(), op)
    };
    let reals = |values: &[Value<'b>]| values.iter().map(|value| value.real()).collect::<Option<Vec<_>>>();
    Some(match (op, operands) {
        (TraceOp::Literal(bytes), []) => {
            Value::unpack(builder.literal(bytes.0.clone(), ty.dtype, &[ty.flat().len]), ty)
        }
        (TraceOp::Iota(axis), []) => builder.iota(ty.dtype, &ty.shape, *axis).into(),
        (TraceOp::Eye, []) => {
            let along = |back| Some(builder.iota(DType::U32, &ty.shape, Some(ty.shape.len().checked_sub(back)?)));
            along(2)?.equal(along(1)?).into()
        }

        (TraceOp::Reshape, &[a]) => a,
        (TraceOp::Broadcast(axes), &[a]) => a.map(|a| a.broadcast_axes(&ty.shape, axes)),
        (TraceOp::Transpose(axes), &[a]) => a.transpose(axes),
        (TraceOp::Reverse(axes), &[a]) => a.map(|a| a.reverse(axes)),
        (TraceOp::Pad(config), [_, _]) => {
            let padding: Vec<_> = config.iter().map(|&(low, high, interior)| Padding { low, high, interior }).collect();
            promoted(operands, &|parts| parts[0].pad(parts[1], &padding))
        }
        (TraceOp::Concatenate(axis), _) => promoted(operands, &|parts| builder.concatenate(parts, *axis)),
        (TraceOp::Stack(axis), _) => promoted(operands, &|parts| builder.stack(parts, *axis)),
        (TraceOp::Slice(lengths, strides), [a, starts @ ..]) => {
            let starts = reals(starts)?;
            a.map(|a| a.dynamic_slice(&starts, lengths, strides))
        }
        (TraceOp::PutSlice, [_, _, starts @ ..]) => {
            let starts = reals(starts)?;
            promoted(&operands[..2], &|parts| parts[0].place(&starts, parts[1]))
        }
        (TraceOp::Gather(axes), &[a, indices]) => a.map(|a| a.gather(indices.re, axes)),
        (TraceOp::Take(axis), &[a, indices]) => a.map(|a| a.take(indices.re, *axis)),
        (TraceOp::TakeAlongAxis(axis), &[a, indices]) => a.map(|a| a.take_along_axis(indices.re, *axis)),
        (TraceOp::IndexedAdd(axes) | TraceOp::IndexedPut(axes), &[target, indices, updates]) => {
            let add = matches!(op, TraceOp::IndexedAdd(_));
            promoted(&[target, updates], &|parts| parts[0].scatter(indices.re, parts[1], axes, add))
        }

        (TraceOp::Reduce(reduction, axes), &[a]) => reduction::reduce(*reduction, a.cast(ty.dtype), axes)?,
        (TraceOp::All(_), &[a]) if a.re.is_empty() => builder.full(1.0, ty.dtype, &ty.shape).into(),
        (TraceOp::All(axes), &[a]) => a.truth().reduce(Reduction::Min, axes).into(),
        (TraceOp::Any(axes), &[a]) => a.truth().reduce(Reduction::Max, axes).into(),
        (TraceOp::ArgExtreme(extreme, axis, last), &[a]) => {
            reduction::arg_extreme(*extreme, a.real()?, *axis, *last, ty.flat().len)?.into()
        }
        (TraceOp::Window(reduction, axes), &[a]) => window::reduce(*reduction, a.cast(ty.dtype), axes)?,
        (TraceOp::WindowScatter(extreme, axes), &[a, source, initial]) => {
            let [source, initial] = [source.real()?, initial.real()?].map(|operand| operand.cast(ty.dtype));
            window::scatter(*extreme, a.real()?, source, initial, axes)?.into()
        }
        (TraceOp::Cumulative(reduction, axis, reverse), &[a]) => reduction::scan(*reduction, a, *axis, *reverse)?,
        (TraceOp::Sort(axis, descending) | TraceOp::Argsort(axis, descending), &[a]) => {
            reduction::sort(a.real()?, *axis, *descending, matches!(op, TraceOp::Argsort(..)))?.into()
        }

        (TraceOp::Dot(contract, batch, other_contract, other_batch), &[a, b]) => {
            let axes = [DotAxes { contract, batch }, DotAxes { contract: other_contract, batch: other_batch }];
            a.bilinear(b, |a, b| a.dot(axes[0], b, axes[1], ty.dtype))
        }
        (TraceOp::Conv(axes, feature_groups, batch_groups, permutations), &[input, kernel]) => {
            let conv = conv(axes, *feature_groups, *batch_groups, permutations);
            input.bilinear(kernel, |input, kernel| input.conv(kernel, &conv, ty.dtype))
        }
        (TraceOp::Fft(axis, inverse), &[a]) => fourier::complex(a, *axis, *inverse, ty)?,
        (TraceOp::RealFft(axis, len, inverse), &[a]) => fourier::real(a, *axis, *len, *inverse, ty)?,
        (TraceOp::TriangularSolve(lower, left, transform), &[a, b]) => {
            linear_algebra::triangular_solve(a, b, *lower, *left, *transform, ty)?
        }
        (TraceOp::Solve, &[a, b]) => linear_algebra::solve(a, b, None, ty)?,
        (TraceOp::Quantize(matrix), &[a]) => {
            builder.routine(Routine::Quantize(quantized(*matrix)), &[a.real()?], [&ty.shape])[0].into()
        }
        (TraceOp::Determinant, &[a]) => linear_algebra::determinant(a, ty)?,
        _ => return None,
    })
}

fn conv(axes: &[ConvAxis], feature_groups: usize, batch_groups: usize, permutations: &[Dims; 3]) -> Conv {
    let [input_permutation, kernel_permutation, output_permutation] = permutations.clone();
    let padding = |&(_, dilation, _, low, high): &ConvAxis| Padding { low, high, interior: dilation.saturating_sub(1) };
    Conv {
        strides: axes.iter().map(|axis| axis.0).collect(),
        padding: axes.iter().map(padding).collect(),
        kernel_dilation: axes.iter().map(|axis| axis.2).collect(),
        feature_groups,
        batch_groups,
        input_permutation,
        kernel_permutation,
        output_permutation,
    }
}
