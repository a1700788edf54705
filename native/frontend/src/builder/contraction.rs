//! Ops that combine many elements into one: reductions, products and convolutions.

use std::fmt;

use excubecl_ir::{Contraction, DType, Dims, Layout, Op, Reduction};

use super::indexing::still;
use super::{Padding, Tensor, Window, are_axes, other_axes};

/// What one operand's axes do in a product. The rest are kept.
#[derive(Clone, Copy, Debug)]
pub struct DotAxes<'a> {
    pub contract: &'a [usize],
    pub batch: &'a [usize],
}

/// A convolution, with Nx's meanings. Each permutation lists the axes that are the batch (for the kernel,
/// the output features), the features and then each spatial axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conv {
    pub strides: Dims,
    /// One per spatial axis. Interior padding is the input's dilation less one.
    pub padding: Vec<Padding>,
    pub kernel_dilation: Dims,
    pub feature_groups: usize,
    pub batch_groups: usize,
    pub input_permutation: Dims,
    pub kernel_permutation: Dims,
    pub output_permutation: Dims,
}

impl fmt::Display for DotAxes<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "contracted axes {:?}, batch axes {:?}", self.contract, self.batch)
    }
}

impl fmt::Display for Conv {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Conv { strides, kernel_dilation, feature_groups, batch_groups, .. } = self;
        let padding: Vec<_> = self.padding.iter().map(|axis| [axis.low, axis.high]).collect();
        write!(formatter, "strides {strides:?}, padding {padding:?}, kernel dilation {kernel_dilation:?}, ")?;
        write!(formatter, "{feature_groups} feature groups and {batch_groups} batch groups")
    }
}

impl Conv {
    /// Channels first, with unit strides and no padding.
    pub fn plain(spatial_rank: usize) -> Conv {
        let (ones, in_order) = (Dims::from_elem(1, spatial_rank), Dims::from_iter(0..spatial_rank + 2));
        Conv {
            strides: ones.clone(),
            padding: vec![Padding::default(); spatial_rank],
            kernel_dilation: ones,
            feature_groups: 1,
            batch_groups: 1,
            input_permutation: in_order.clone(),
            kernel_permutation: in_order.clone(),
            output_permutation: in_order,
        }
    }
}

/// An axis of a product: its size, and its stride in each operand.
type SharedAxis = (usize, [isize; 2]);

impl<'b> Tensor<'b> {
    /// Drops the reduced axes.
    pub fn reduce(self, reduction: Reduction, axes: &[usize]) -> Tensor<'b> {
        let (shape, dtype) = (self.shape(), self.dtype());
        if !are_axes(axes, shape.len()) {
            return self.reject("reduce", format!("over the axes {axes:?}"));
        }
        let kept: Dims = other_axes(axes, shape.len()).iter().map(|&axis| shape[axis]).collect();
        if self.is_empty() {
            return self.builder.constant(reduction.identity(dtype), dtype, &kept);
        }
        if axes.iter().all(|&axis| shape[axis] == 1) {
            return self.reshape(&kept);
        }
        let layout = Layout::reducing(&shape, |axis| axes.contains(&axis));
        self.builder.push(Op::Reduce(reduction, layout), &[self], dtype, &kept)
    }

    /// Leaves the reduced axes, with size 1.
    pub fn reduce_keeping(self, reduction: Reduction, axes: &[usize]) -> Tensor<'b> {
        let kept = self.shape().into_iter().enumerate().map(|(axis, size)| if axes.contains(&axis) { 1 } else { size });
        self.reduce(reduction, axes).reshape(&kept.collect::<Dims>())
    }

    /// The result is `[batch.., this tensor's other axes.., the other's..]`. Operands may be of any type.
    pub fn dot(self, axes: DotAxes, other: Tensor<'b>, other_axes: DotAxes, dtype: DType) -> Tensor<'b> {
        let operands = axes.split(self).zip(other_axes.split(other));
        let agree =
            |(lhs, rhs): &([Layout; 3], [Layout; 3])| lhs[0].shape == rhs[0].shape && lhs[2].shape == rhs[2].shape;
        let Some(([batch, rows, depth], [other_batch, columns, other_depth])) = operands.filter(agree) else {
            return self.reject("multiply", format!("({axes}) by {other:?} ({other_axes})"));
        };
        let lhs = Layout::from_axes(batch.axes().chain(rows.axes()).chain(still(&columns)).chain(depth.axes()), 0);
        let rhs = other_batch.axes().chain(still(&rows)).chain(columns.axes()).chain(other_depth.axes());
        self.contract(lhs, other, Layout::from_axes(rhs, 0), depth.rank(), dtype)
    }

    /// Multiplies the last two axes, for each index of those before them.
    pub fn matmul(self, other: Tensor<'b>) -> Tensor<'b> {
        let Some(rows) = self.rank().checked_sub(2) else { return self.reject("multiply", format!("by {other:?}")) };
        let batch: &Dims = &(0..rows).collect();
        self.dot(DotAxes { contract: &[rows + 1], batch }, other, DotAxes { contract: &[rows], batch }, self.dtype())
    }

    /// Operands may be of any type.
    pub fn conv(self, kernel: Tensor<'b>, conv: &Conv, dtype: DType) -> Tensor<'b> {
        self.try_conv(kernel, conv, dtype)
            .unwrap_or_else(|| self.reject("convolve", format!("with {kernel:?}, {conv}")))
    }

    fn try_conv(self, kernel: Tensor<'b>, conv: &Conv, dtype: DType) -> Option<Tensor<'b>> {
        let rank = self.rank();
        let permutes = |axes: &&Dims| axes.len() == rank && are_axes(axes, rank);
        let fits = [&conv.input_permutation, &conv.kernel_permutation, &conv.output_permutation].iter().all(permutes)
            && [conv.strides.len(), conv.padding.len(), conv.kernel_dilation.len()] == [rank.checked_sub(2)?; 3]
            && kernel.rank() == rank;
        fits.then_some(())?;
        if let Some(result) = self.conv_by_phases(kernel, conv, dtype) {
            return Some(result);
        }

        let mut padding = vec![Padding::default(); rank];
        conv.input_permutation[2..].iter().zip(&conv.padding).for_each(|(&axis, &edges)| padding[axis] = edges);
        let padded = self.pad(0.0, &padding);
        self.builder.check().ok()?;
        let input = padded.layout().select(conv.input_permutation.iter().copied());
        let weights = kernel.layout().select(conv.kernel_permutation.iter().copied());

        let divided = |size: usize, groups: usize| size.checked_div(groups).filter(|part| part * groups == size);
        let batch = divided(input.shape[0], conv.batch_groups)?;
        let channels = divided(input.shape[1], conv.feature_groups).filter(|&channels| channels == weights.shape[1])?;
        let features = divided(divided(weights.shape[0], conv.feature_groups)?, conv.batch_groups)?;
        let times = |count: usize, stride: isize| count as isize * stride;

        // The axes of the product that make up each axis of the output, and those that are summed.
        let mut outputs: Vec<Vec<SharedAxis>> = vec![vec![]; rank];
        let mut summed: Vec<SharedAxis> = vec![(channels, [input.strides[1], weights.strides[1]])];
        outputs[conv.output_permutation[0]] = vec![(batch, [input.strides[0], 0])];
        outputs[conv.output_permutation[1]] = vec![
            (
                conv.feature_groups,
                [times(channels, input.strides[1]), times(conv.batch_groups * features, weights.strides[0])],
            ),
            (conv.batch_groups, [times(batch, input.strides[0]), times(features, weights.strides[0])]),
            (features, [0, weights.strides[0]]),
        ];
        for (spatial, (axis, (size, weight_stride))) in input.axes().zip(weights.axes()).skip(2).enumerate() {
            let window = Window { size, stride: conv.strides[spatial], dilation: conv.kernel_dilation[spatial] };
            let [(count, stride), (_, step)] = window.split(axis)?;
            outputs[conv.output_permutation[spatial + 2]] = vec![(count, [stride, 0])];
            summed.push((size, [step, weight_stride]));
        }
        let shape: Dims = outputs.iter().map(|parts| parts.iter().map(|(size, _)| size).product()).collect();
        let axes = || outputs.iter().flatten().chain(&summed);
        let [lhs, rhs] = [0, 1].map(|side| Layout::from_axes(axes().map(|(size, strides)| (*size, strides[side])), 0));
        Some(padded.contract(lhs, kernel, rhs, summed.len(), dtype).reshape(&shape))
    }

    /// Sums the products of two views of one shape over its last `depth_rank` axes.
    fn contract(self, lhs: Layout, other: Tensor<'b>, rhs: Layout, depth_rank: usize, dtype: DType) -> Tensor<'b> {
        let kept_rank = lhs.rank() - depth_rank;
        let kept = Dims::from(&lhs.shape[..kept_rank]);
        if lhs.is_empty() {
            return self.builder.full(0.0, dtype, &kept);
        }
        if !dtype.is_float() {
            let products = self.cast(dtype).view(lhs) * other.cast(dtype).view(rhs);
            return products.reduce(Reduction::Sum, &(kept_rank..kept_rank + depth_rank).collect::<Dims>());
        }
        let out = Layout::reducing(&lhs.shape, |axis| axis >= kept_rank);
        self.builder.push(Op::Contract(Box::new(Contraction { lhs, rhs, out })), &[self, other], dtype, &kept)
    }
}

impl DotAxes<'_> {
    /// The tensor's batch axes, kept axes and contracted axes.
    fn split(self, tensor: Tensor) -> Option<[Layout; 3]> {
        let (layout, named) = (tensor.layout(), [self.batch, self.contract].concat());
        are_axes(&named, layout.rank()).then(|| {
            [self.batch, &other_axes(&named, layout.rank()), self.contract]
                .map(|axes| layout.select(axes.iter().copied()))
        })
    }
}
