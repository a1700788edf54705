//! Named kernels on arrays of any meaning. Inputs and output share one element type, unless the kernel converts.

use excubecl_ir::{Dims, Reduction, Scalar, Unary};

use super::{Built, Call, Parameter, require, shaped};
use crate::{Conv, DotAxes, Padding, Tensor};

/// Shapes broadcast as NumPy's do: from the last axis back, sizes are equal, or one is 1 or missing.
pub fn fold<'b>(call: &Call<'_, 'b>, combine: fn(Tensor<'b>, Tensor<'b>) -> Tensor<'b>) -> Built<'b> {
    call.inputs[1..].iter().try_fold(call.inputs[0], |result, &input| {
        let mut sizes = result.shape().into_iter().rev().zip(input.shape().into_iter().rev());
        let fits = input.dtype() == result.dtype() && sizes.all(|(a, b)| a == b || a == 1 || b == 1);
        require(fits, || format!("inputs of one type whose shapes broadcast, got {result:?} and {input:?}"))?;
        Ok(combine(result, input))
    })
}

/// `(x * scale - mean) / std`, in the output's type.
pub fn normalize<'b>(call: &Call<'_, 'b>) -> Built<'b> {
    let (x, dtype) = (call.inputs[0], call.output.dtype);
    require(x.rank() > 0, || format!("an input with an axis, got {x:?}"))?;
    require(dtype.is_float(), || format!("an output of a float type, got {}", call.output))?;
    let (axis, lane) = (call.axis(x)?, dtype.lane().dtype());
    let channels = x.shape()[axis];
    let per_channel = |name: &str, default: f64, kind: &str, is_allowed: fn(f64) -> bool| {
        let parse = |value: &Parameter| {
            let numbers = value.numbers().filter(|numbers| [1, channels].contains(&numbers.len()))?;
            numbers.iter().all(|&number| number.is_finite() && is_allowed(number)).then(|| numbers.to_vec())
        };
        let expected = format!("one {kind} number, or one for each of {channels} channels");
        let numbers = call.parameters.get(name, &expected, parse)?.unwrap_or(vec![default]);
        let stored = |&number: &f64| Scalar::from_float(number, lane).0.to_le_bytes().into_iter().take(lane.size());
        let table = x.builder().literal(numbers.iter().flat_map(stored).collect::<Vec<_>>(), lane, &[numbers.len()]);
        Ok::<_, String>(table.broadcast_axes(&x.shape(), &[axis]))
    };
    let scaled = x.cast(lane) * per_channel("scale", 1.0, "finite", |_| true)?;
    let centred = scaled - per_channel("mean", 0.0, "finite", |_| true)?;
    Ok((centred / per_channel("std", 1.0, "positive", |std| std > 0.0)?).cast(dtype))
}

impl Call<'_, '_> {
    /// The parameter `axis`, by default the tensor's last.
    fn axis(&self, x: Tensor) -> Result<usize, String> {
        let one_axis = |value: &Parameter| value.axes(x.rank()).filter(|axes| axes.len() == 1);
        Ok(self.parameters.get("axis", &format!("an axis of {x:?}"), one_axis)?.map_or(x.rank() - 1, |axes| axes[0]))
    }
}

pub fn float(input: Tensor) -> Built {
    require(input.dtype().is_float(), || format!("an input of a float type, got {input:?}"))?;
    Ok(input)
}

/// A float input with a last axis, in the type that it is computed in.
fn float_rows(input: Tensor) -> Built {
    require(input.rank() > 0, || format!("an input with an axis, got {input:?}"))?;
    Ok(float(input)?.cast(input.dtype().lane().dtype()))
}

pub fn softmax<'b>(call: &Call<'_, 'b>) -> Built<'b> {
    let x = float_rows(call.inputs[0])?;
    let axis = &[call.axis(x)?];
    let exponentials = (x - x.reduce_keeping(Reduction::Max, axis)).unary(Unary::Exp);
    Ok((exponentials / exponentials.reduce_keeping(Reduction::Sum, axis)).cast(call.inputs[0].dtype()))
}

pub fn layer_norm<'b>(call: &Call<'_, 'b>) -> Built<'b> {
    let (x, dtype) = (float_rows(call.inputs[0])?, call.inputs[0].dtype());
    let epsilon =
        call.parameters.get("epsilon", "0 or more", |value| value.number().filter(|&number| number >= 0.0))?;
    let (axis, width) = (x.rank() - 1, x.shape()[x.rank() - 1]);
    let mean = |x: Tensor<'b>| x.reduce_keeping(Reduction::Sum, &[axis]) / width as f64;
    let centred = x - mean(x);
    let mut result = centred * (mean(centred * centred) + epsilon.unwrap_or(1e-5)).unary(Unary::Rsqrt);
    if let Some(&gain) = call.inputs.get(1) {
        result = result * shaped(gain, "a gain", dtype, &[width])?.cast(x.dtype());
    }
    if let Some(&bias) = call.inputs.get(2) {
        result = result + shaped(bias, "a bias", dtype, &[width])?.cast(x.dtype());
    }
    Ok(result.cast(dtype))
}

/// `[batch.., m, k]` by `[batch.., k, n]`, or by one `[k, n]` for the whole batch.
pub fn matmul<'b>(call: &Call<'_, 'b>) -> Built<'b> {
    let (a, b) = (call.inputs[0], call.inputs[1]);
    require(a.rank() >= 2 && b.rank() >= 2, || format!("two matrices or batches of them, got {a:?} and {b:?}"))?;
    let (shape, depth) = (a.shape(), a.rank() - 1);
    let batch = if b.rank() == 2 { &[] } else { &shape[..depth - 1] };
    shaped(b, "a second input", a.dtype(), &[batch, &[shape[depth], b.shape()[b.rank() - 1]]].concat())?;
    let [ours, theirs] = [DotAxes { contract: &[depth], batch: &[] }, DotAxes { contract: &[0], batch: &[] }];
    Ok(if b.rank() == 2 { a.dot(ours, b, theirs, a.dtype()) } else { a.matmul(b) })
}

/// The same for both axes, or one for each.
fn pair(sizes: &[usize]) -> Option<[usize; 2]> {
    matches!(sizes.len(), 1 | 2).then(|| [sizes[0], sizes[sizes.len() - 1]])
}

pub fn conv2d<'b>(call: &Call<'_, 'b>) -> Built<'b> {
    let (x, kernel) = (call.inputs[0], call.inputs[1]);
    let (&[_, channels, height, width], &[features, _, rows, columns]) = (&x.shape()[..], &kernel.shape()[..]) else {
        return Err(format!("an NCHW input and an OIHW kernel, got {x:?} and {kernel:?}"));
    };
    shaped(kernel, "a kernel", x.dtype(), &[features, channels, rows, columns])?;
    let positive = |value: &Parameter| pair(&value.sizes()?).filter(|strides| !strides.contains(&0));
    let strides = call.parameters.get("strides", "one or two positive integers", positive)?.unwrap_or([1, 1]);
    let same = |size: usize, window: usize, stride: usize| {
        let total = (size.next_multiple_of(stride) + window).saturating_sub(stride + size);
        [total / 2, total.div_ceil(2)]
    };
    let edges = |value: &Parameter| match value.sizes().as_deref() {
        Some(&[top, bottom, left, right]) => Some([[top, bottom], [left, right]]),
        Some(sizes) => Some(pair(sizes)?.map(|edge| [edge; 2])),
        None if value.is("same") => Some([same(height, rows, strides[0]), same(width, columns, strides[1])]),
        None => value.is("valid").then_some([[0; 2]; 2]),
    };
    let edges = call.parameters.get("padding", "valid, same, or one, two or four sizes", edges)?.unwrap_or_default();
    let fits = rows <= height + edges[0][0] + edges[0][1] && columns <= width + edges[1][0] + edges[1][1];
    require(fits, || format!("a kernel no larger than the padded input, got {kernel:?} for {x:?}"))?;
    let padding = edges.map(|[low, high]| Padding { low: low as isize, high: high as isize, interior: 0 });
    let conv = Conv { strides: strides[..].into(), padding: padding.into(), ..Conv::plain(2) };
    let result = x.conv(kernel, &conv, x.dtype());
    let Some(&bias) = call.inputs.get(2) else { return Ok(result) };
    Ok(result + shaped(bias, "a bias", x.dtype(), &[features])?.reshape(&[features, 1, 1]))
}

/// The output may drop the reduced axes or keep them, and a single value may also be a `[1]`.
pub fn reduce<'b>(call: &Call<'_, 'b>, reduction: Reduction) -> Built<'b> {
    let (x, wanted) = (call.inputs[0], &call.output.shape);
    let axes = call.parameters.get("axes", &format!("distinct axes of {x:?}"), |value| value.axes(x.rank()))?;
    let axes = axes.unwrap_or_else(|| (0..x.rank()).collect());
    let kept = x.shape().into_iter().enumerate().map(|(axis, size)| if axes.contains(&axis) { 1 } else { size });
    let result = x.reduce(reduction, &axes);
    let is_allowed = kept.eq(wanted.iter().copied()) || result.len() == 1 && wanted[..] == [1];
    Ok(if is_allowed { result.reshape(wanted) } else { result })
}

pub fn transpose<'b>(call: &Call<'_, 'b>) -> Built<'b> {
    let x = call.inputs[0];
    let permutation = |value: &Parameter| value.axes(x.rank()).filter(|axes| axes.len() == x.rank());
    let axes = call.parameters.get("axes", &format!("each axis of {x:?} once"), permutation)?;
    Ok(x.transpose(&axes.unwrap_or_else(|| (0..x.rank()).rev().collect::<Dims>())))
}

pub fn reshape<'b>(call: &Call<'_, 'b>) -> Built<'b> {
    let x = call.inputs[0];
    require(call.output.flat().len == x.len(), || format!("an output of {} elements, got {}", x.len(), call.output))?;
    Ok(x.reshape(&call.output.shape))
}
