//! Named kernels that compute each pixel from its neighbours.
//!
//! Neighbours are shifted views of the image, which fuse into one pass. Only the borders, where edges are
//! replicated, are computed from padded copies.

use excubecl_ir::{Binary, DType, Layout, Unary};

use super::image::{Size, pick};
use super::{Built, Call, Parameter};
use crate::Tensor;

/// Each tap is a few nodes of the graph.
const MAX_BLUR_SIZE: usize = 255;
/// OpenCV's weights for each radius, from the edge to the centre.
const SMALL_GAUSSIANS: [&[f64]; 5] =
    [&[1.0], &[1.0, 2.0], &[1.0, 4.0, 6.0], &[2.0, 7.0, 14.0, 18.0], &[4.0, 13.0, 30.0, 51.0, 60.0]];

/// Rows of samples, seen from each pixel that has all its neighbours.
#[derive(Clone, Copy)]
struct Patch<'b> {
    rows: Tensor<'b>,
    channels: usize,
    /// How many more rows and columns of pixels it has than the result.
    margin: [usize; 2],
}

impl<'b> Patch<'b> {
    /// The neighbour this far down and to the right of the top left one.
    fn at(self, down: usize, right: usize, dtype: DType) -> Tensor<'b> {
        let shape = self.rows.shape();
        let lengths = [shape[0] - self.margin[0], shape[1] - self.margin[1] * self.channels];
        self.rows.slice(&[down, right * self.channels], &lengths, &[1, 1]).cast(dtype)
    }
}

/// An output of the input's size replicates the edges, and one that is smaller by twice the radius has none.
fn apply<'b>(call: &Call<'_, 'b>, radius: usize, stencil: impl Fn(Patch<'b>) -> Tensor<'b>) -> Built<'b> {
    let (rows, from, to) = call.images()?;
    let Size { height, width, channels } = from;
    let compute = |rows| call.quantize(stencil(Patch { rows, channels, margin: [2 * radius; 2] }));
    if from == (Size { height: to.height + 2 * radius, width: to.width + 2 * radius, channels }) {
        return Ok(compute(rows).reshape(&call.output.shape));
    }
    if from != to {
        return Err(format!(
            "an output of {height} x {width} pixels, or {} fewer each way, got {}",
            2 * radius,
            call.output
        ));
    }
    let (top, left) = (radius.min(height), radius.min(width));
    let (bottom, right) = (top.max(height - top), left.max(width - left));
    let regions = [
        (top..bottom, left..right),
        (0..top, 0..width),
        (bottom..height, 0..width),
        (top..bottom, 0..left),
        (top..bottom, right..width),
    ];
    let parts = regions.into_iter().filter(|(down, across)| !down.is_empty() && !across.is_empty());
    let parts = parts.map(|(down, across)| {
        let mut patch = rows;
        let mut axes = [(0, 1, &down, height), (1, channels, &across, width)];
        axes.sort_by_key(|(_, _, range, _)| range.len());
        for (axis, channels, range, size) in axes {
            patch = match range.start >= radius && range.end + radius <= size {
                true => {
                    patch.slice_axis(axis, (range.start - radius) * channels, (range.len() + 2 * radius) * channels)
                }
                false => {
                    let places =
                        (range.start..range.end + 2 * radius).map(|at| at.saturating_sub(radius).min(size - 1));
                    pick(patch, axis, channels, places)
                }
            };
        }
        let axes = [(down.len(), (width * channels) as isize), (across.len() * channels, 1)];
        (compute(patch), Layout::from_axes(axes, (down.start * width + across.start) * channels))
    });
    Ok(rows.builder().assemble(parts, call.output.dtype, &call.output.shape))
}

/// The weights from the edge to the centre, in any scale. Without a sigma they are OpenCV's.
fn gaussian(radius: usize, sigma: Option<f64>) -> Vec<f64> {
    if let (None, Some(weights)) = (sigma, SMALL_GAUSSIANS.get(radius)) {
        return weights.to_vec();
    }
    let sigma = sigma.unwrap_or(0.3 * radius as f64 + 0.5);
    (0..=radius).rev().map(|distance| (-0.5 * (distance as f64 / sigma).powi(2)).exp()).collect()
}

/// The weighted sum of `tap(0)` to `tap(2 * radius)`, with weights from the edge to the centre.
fn symmetric<'b>(weights: &[f64], tap: impl Fn(usize) -> Tensor<'b>) -> Tensor<'b> {
    let radius = weights.len() - 1;
    // From the centre out, each term joins the sum so far, which an interpreter keeps in registers.
    let terms = weights[..radius].iter().enumerate().rev();
    terms.fold(tap(radius) * weights[radius], |sum, (at, &weight)| match weight {
        1.0 => sum + tap(at) + tap(2 * radius - at),
        _ => sum + (tap(at) + tap(2 * radius - at)) * weight,
    })
}

pub fn gaussian_blur<'b>(call: &Call<'_, 'b>) -> Built<'b> {
    let odd = |value: &Parameter| value.number().filter(|size| size % 2.0 == 1.0 && *size <= MAX_BLUR_SIZE as f64);
    let size = call.parameters.get("size", &format!("odd, from 1 to {MAX_BLUR_SIZE}"), odd)?;
    let sigma = call.parameters.get("sigma", "positive", |value| value.number().filter(|&sigma| sigma > 0.0))?;
    let radius = size.map_or(1, |size| size as usize / 2);
    let weights = &gaussian(radius, sigma);
    let total = (2.0 * weights.iter().sum::<f64>() - weights[radius]).powi(2);
    // Whole weights add up to a power of two, so bytes need no floats, which are slower to get to and from.
    let is_whole = sigma.is_none() && radius < SMALL_GAUSSIANS.len();
    let is_bytes = call.inputs[0].dtype() == DType::U8;
    let dtype = if is_whole && is_bytes && call.output.dtype == DType::U8 { DType::S32 } else { DType::F32 };
    apply(call, radius, |patch| {
        // Nine taps of f32 cost less than a second pass over memory. More taps, or ones to widen, cost more.
        let sum = if radius <= 1 && !is_bytes {
            symmetric(weights, |right| symmetric(weights, |down| patch.at(down, right, dtype)))
        } else {
            let rows = symmetric(weights, |down| Patch { margin: [2 * radius, 0], ..patch }.at(down, 0, dtype));
            symmetric(weights, |right| Patch { rows, margin: [0, 2 * radius], ..patch }.at(0, right, dtype))
        };
        match dtype {
            DType::S32 => (sum + total / 2.0).binary(Binary::RightShift, f64::from((total as u32).ilog2())),
            _ => sum * total.recip(),
        }
    })
}

pub fn sobel<'b>(call: &Call<'_, 'b>) -> Built<'b> {
    let dtype = if call.inputs[0].dtype() == DType::U8 { DType::S32 } else { DType::F32 };
    apply(call, 1, |patch| {
        let at = |down, right| patch.at(down, right, dtype);
        // Each diagonal's difference is in both gradients.
        let (falling, rising) = (at(2, 2) - at(0, 0), at(0, 2) - at(2, 0));
        let across = (at(1, 2) - at(1, 0)) * 2.0 + falling + rising;
        let down = (at(2, 1) - at(0, 1)) * 2.0 + falling - rising;
        (across * across + down * down).cast(DType::F32).unary(Unary::Sqrt)
    })
}
