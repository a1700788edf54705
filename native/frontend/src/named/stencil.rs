//! Named kernels that compute each pixel from its neighbours.
//!
//! Neighbours are shifted views of the image, which fuse into one pass. Only the borders, where edges are
//! replicated, are computed from padded copies.

use std::ops::Range;

use excubecl_ir::{Binary, DType, Layout, Unary};

use super::image::{Size, pick, samples};
use super::{Built, Call, Parameter};
use crate::Tensor;

/// Each tap is a few nodes of the graph.
const MAX_BLUR_SIZE: usize = 255;
/// Rows of fewer samples leave vectors mostly empty.
const MIN_ROW: usize = 64;
/// OpenCV's weights for each radius, from the edge to the centre.
const SMALL_GAUSSIANS: [&[f64]; 5] =
    [&[1.0], &[1.0, 2.0], &[1.0, 4.0, 6.0], &[2.0, 7.0, 14.0, 18.0], &[4.0, 13.0, 30.0, 51.0, 60.0]];

/// Rows of samples, end to end. A stencil runs straight through them, and what it makes of the seams is not used.
#[derive(Clone, Copy)]
struct Patch<'b> {
    samples: Tensor<'b>,
    /// The samples in a row, and in a pixel.
    pitch: usize,
    channels: usize,
    /// How many more rows and columns of pixels it has than the result.
    margin: [usize; 2],
}

impl<'b> Patch<'b> {
    /// The neighbour this far down and to the right of the top left one.
    fn at(self, down: usize, right: usize, dtype: DType) -> Tensor<'b> {
        let distance = |[down, right]: [usize; 2]| down * self.pitch + right * self.channels;
        self.samples.slice_axis(0, distance([down, right]), self.samples.len() - distance(self.margin)).cast(dtype)
    }
}

/// An output of the input's size replicates the edges, and one that is smaller by twice the radius has none.
fn apply<'b>(call: &Call<'_, 'b>, radius: usize, stencil: impl Fn(Patch<'b>) -> Tensor<'b>) -> Built<'b> {
    let (rows, from, to) = call.images()?;
    let Size { height, width, channels } = from;
    // The result for so many rows and columns of pixels, from the rows that begin with their top left neighbour.
    let compute = |samples: Tensor<'b>, pitch: usize, [down, across]: [usize; 2]| {
        let result = call.quantize(stencil(Patch { samples, pitch, channels, margin: [2 * radius; 2] }));
        result.view(Layout::from_axes([(down, pitch as isize), (across * channels, 1)], 0))
    };
    let valid = |size| compute(rows.reshape(&[rows.len()]), width * channels, size);
    if from == (Size { height: to.height + 2 * radius, width: to.width + 2 * radius, channels }) {
        return Ok(valid([to.height, to.width]).reshape(&call.output.shape));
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
        let axes = [(down.len(), (width * channels) as isize), (across.len() * channels, 1)];
        let layout = Layout::from_axes(axes, (down.start * width + across.start) * channels);
        let size = [down.len(), across.len()];
        if size.map(|len| len + 2 * radius) == [height, width] && [down.start, across.start] == [radius; 2] {
            return (valid(size), layout);
        }
        let around = |range: Range<usize>, size: usize| range.map(move |at| at.saturating_sub(radius).min(size - 1));
        let places = samples(rows.builder(), 1, around(down.start..down.end + 2 * radius + 1, height));
        let columns = samples(rows.builder(), channels, around(across.start..across.end + 2 * radius, width));
        // It ends within a further row. Taps that were whole rows would each be gathered again.
        let (padded, pitch) = (rows.take_grid(places, columns), columns.len());
        let padded = padded.reshape(&[padded.len()]).slice_axis(0, 0, padded.len() - pitch + 1);
        let part = compute(padded, pitch, size);
        // Picking its columns has a narrow part computed whole, seams and all, as one long row.
        (if across.len() * channels < MIN_ROW { pick(part, 1, channels, 0..across.len()) } else { part }, layout)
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
            let samples = symmetric(weights, |down| Patch { margin: [2 * radius, 0], ..patch }.at(down, 0, dtype));
            symmetric(weights, |right| Patch { samples, margin: [0, 2 * radius], ..patch }.at(0, right, dtype))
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
