//! Windows that overlap, in time that does not grow with the window.
//!
//! A box is reduced one axis at a time. Along an axis, a long window is the end of one block and the start of the
//! next, which two scans give. Nothing is subtracted, so a NaN or a huge term affects only its own windows.

use excubecl_ir::{Axis, Reduction, Routine};

use crate::trace::WindowAxis;
use crate::{Padding, Tensor};

/// An axis that a window does not extend or move along.
pub const UNTOUCHED: WindowAxis = (1, 1, 1, 0, 0);

/// How many windows along this axis, of `len` elements, read each element.
pub fn overlap((size, stride, dilation, low, high): WindowAxis, len: usize) -> usize {
    let padded = len.saturating_add_signed(low.saturating_add(high));
    let positions = padded.saturating_sub((size - 1).saturating_mul(dilation)).div_ceil(stride);
    if dilation == 0 { 1 } else { positions.saturating_mul(size) / padded.max(1) }
}

/// Reduces windows of at least two elements along one axis, of a tensor in a lane's type. They must fit.
pub fn reduce_by_scans<'b>(reduction: Reduction, a: Tensor<'b>, axis: usize, window: WindowAxis) -> Tensor<'b> {
    let (size, stride, dilation, low, high) = window;
    let (builder, shape) = (a.builder(), a.shape());
    let (outer, inner) = (shape[..axis].iter().product(), shape[axis + 1..].iter().product());
    let identity = builder.constant(reduction.identity(a.dtype()), a.dtype(), &[]);

    // With blocks this long, a window ends as far into a block as it starts in the one before.
    let block = (size - 1) * dilation;
    let positions = shape[axis].saturating_add_signed(low + high) - block;
    let blocks = positions.div_ceil(block);
    // What fills the last block lies beyond every window.
    let padding = Padding { low, high: high + (blocks * block - positions) as isize, interior: 0 };
    let whole =
        a.reshape(&[outer, shape[axis], inner]).pad(identity, &[Padding::default(), padding, Padding::default()]);
    let scan = |start, reverse| {
        let within_blocks = Axis { outer: outer * blocks, len: size - 1, inner: dilation * inner };
        let part = whole.slice_axis(1, start, blocks * block);
        let [totals] =
            builder.routine(Routine::Scan { reduction, axis: within_blocks, reverse }, &[part], [&part.shape()]);
        totals.slice(&[0; 3], &[outer, positions, inner], &[1, stride, 1])
    };
    let mut reduced_shape = shape.clone();
    reduced_shape[axis] = positions.div_ceil(stride);
    scan(0, true).binary(reduction.binary(), scan(block, false)).reshape(&reduced_shape)
}
