//! The named kernel that resamples an image, with half-pixel centres.

use std::iter::repeat_n;

use excubecl_ir::{DType, Reduction};

use super::image::{samples, table};
use super::{Built, Call, require};
use crate::{Builder, Tensor};

/// One axis of an image's rows, with its pixels before and after.
#[derive(Clone, Copy)]
struct Axis<'b> {
    builder: &'b Builder,
    index: usize,
    /// The samples to a pixel along it.
    channels: usize,
    old: usize,
    new: usize,
}

pub fn resize<'b>(call: &Call<'_, 'b>) -> Built<'b> {
    let (image, from, to) = call.images()?;
    let is_nearest = call.parameters.choice("method", &[("bilinear", false), ("nearest", true)])?;
    let antialiases = call.parameters.choice("antialias", &[("false", false), ("true", true)])?;
    require(!(is_nearest && antialiases), || "the bilinear method for antialiasing, got nearest".into())?;
    let builder = image.builder();
    let down = Axis { builder, index: 0, channels: 1, old: from.height, new: to.height };
    let across = Axis { builder, index: 1, channels: from.channels, old: from.width, new: to.width };
    let result = if is_nearest && from != to {
        image.take_grid(down.nearest(), across.nearest())
    } else if !antialiases && down.new < down.old && across.new != across.old {
        // No row serves many of the result's, so nothing between the two passes is worth keeping.
        across.interpolate(|columns| down.interpolate(|rows| image.take_grid(rows, columns)))
    } else {
        // Picking columns is the slow pass, so it goes where there are fewer rows.
        let passes = if down.new > down.old { [across, down] } else { [down, across] };
        passes.into_iter().filter(|axis| axis.old != axis.new).fold(image, |rows, axis| {
            match antialiases && axis.new < axis.old {
                true => axis.average(rows),
                false => axis.interpolate(|places| rows.take(places, axis.index)),
            }
        })
    };
    Ok(call.quantize(result).reshape(&call.output.shape))
}

impl<'b> Axis<'b> {
    fn nearest(self) -> Tensor<'b> {
        self.places((0..self.new).map(|at| (2 * at + 1) * self.old / (2 * self.new)))
    }

    /// Between the two pixels around each centre. `take` gives the samples at a list of indices on this axis.
    fn interpolate(self, take: impl Fn(Tensor<'b>) -> Tensor<'b>) -> Tensor<'b> {
        let centres = (0..self.new).map(|at| self.centre(at).clamp(0.0, self.old as f64 - 1.0));
        let neighbour = |round: fn(f64) -> f64| take(self.places(centres.clone().map(|at| round(at) as usize)));
        let [before, after] = [f64::floor, f64::ceil].map(|round| neighbour(round).cast(DType::F32));
        before + (after - before) * self.weights(centres.map(f64::fract)).broadcast_axes(&before.shape(), &[self.index])
    }

    /// Weighs the pixels within one new pixel of each centre by a triangle, as Pillow does. Those beyond the edges
    /// are left out.
    fn average(self, rows: Tensor<'b>) -> Tensor<'b> {
        let radius = self.old as f64 / self.new as f64;
        let count = ((2.0 * radius).ceil() as usize).min(self.old);
        let first = |at: usize| ((self.centre(at) - radius + 1.0).max(0.0) as usize).min(self.old - count);
        let height = |at: usize, tap: usize| (radius - ((first(at) + tap) as f64 - self.centre(at)).abs()).max(0.0);
        let totals: Vec<f64> = (0..self.new).map(|at| (0..count).map(|tap| height(at, tap)).sum()).collect();
        let taps = (0..count).flat_map(|tap| (0..self.new).map(move |at| (at, tap)));

        let shape = [count, self.new * self.channels];
        let places = self.places(taps.clone().map(|(at, tap)| first(at) + tap)).reshape(&shape);
        let weights = self.weights(taps.map(|(at, tap)| height(at, tap) / totals[at])).reshape(&shape);
        let terms = rows.take(places, self.index).cast(DType::F32);
        let weights = weights.broadcast_axes(&terms.shape(), &[self.index, self.index + 1]);
        (terms * weights).reduce(Reduction::Sum, &[self.index])
    }

    /// Where a new pixel is among the old ones.
    fn centre(self, at: usize) -> f64 {
        (at as f64 + 0.5) * self.old as f64 / self.new as f64 - 0.5
    }

    fn places(self, pixels: impl Iterator<Item = usize>) -> Tensor<'b> {
        samples(self.builder, self.channels, pixels)
    }

    /// Each pixel's weight, for each of its samples.
    fn weights(self, weights: impl Iterator<Item = f64>) -> Tensor<'b> {
        table(self.builder, DType::F32, weights.flat_map(|weight| repeat_n((weight as f32).to_bits(), self.channels)))
    }
}
