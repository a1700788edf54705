//! Images, and the named kernels that resample them or change their colours.
//!
//! An image is u8 or f32, and `[h, w]` or `[h, w, channels]`. It is computed on the input's scale,
//! as rows of `w * channels` samples, so that a few channels do not make a short inner axis.

use excubecl_ir::{DType, TensorType};

use super::{Built, Call, require, shaped};
use crate::{Builder, Tensor};

/// Tables with an entry for each row, or each sample of a row, stay within some megabytes.
const MAX_SIDE: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub struct Size {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
}

impl Size {
    pub fn of(image: &TensorType, role: &str) -> Result<Size, String> {
        let size = match (image.dtype, &image.shape[..]) {
            (DType::U8 | DType::F32, &[height, width]) => Size { height, width, channels: 1 },
            (DType::U8 | DType::F32, &[height, width, channels]) => Size { height, width, channels },
            _ => return Err(format!("{role} of u8 or f32, [h, w] or [h, w, channels], got {image}")),
        };
        let fits =
            [size.height, size.width.saturating_mul(size.channels)].iter().all(|side| (1..=MAX_SIDE).contains(side));
        require(fits, || format!("{role} of 1 to {MAX_SIDE} rows and samples to a row, got {image}"))?;
        Ok(size)
    }

    pub fn rows(self) -> [usize; 2] {
        [self.height, self.width * self.channels]
    }
}

impl<'b> Call<'_, 'b> {
    /// The only input as rows, with its size and the output's.
    pub fn images(&self) -> Result<(Tensor<'b>, Size, Size), String> {
        let (from, to) = (Size::of(&self.inputs[0].tensor_type(), "an input")?, Size::of(self.output, "an output")?);
        require(from.channels == to.channels, || {
            format!("an output of {} channels, got {}", from.channels, self.output)
        })?;
        Ok((self.inputs[0].reshape(&from.rows()), from, to))
    }

    /// Samples in the output's type. A u8 rounds, with halves up, and saturates.
    pub fn quantize(&self, samples: Tensor<'b>) -> Tensor<'b> {
        let rounds = samples.dtype() == DType::F32 && self.output.dtype == DType::U8;
        if rounds { samples + 0.5 } else { samples }.cast(self.output.dtype)
    }
}

/// The pixels at the given places along axis 0, or along axis 1 where each pixel has `channels` samples.
pub fn pick<'b>(rows: Tensor<'b>, axis: usize, channels: usize, places: impl Iterator<Item = usize>) -> Tensor<'b> {
    let samples = places.flat_map(|place| place * channels..(place + 1) * channels);
    rows.take(table(rows.builder(), DType::S32, samples.map(|sample| sample as u32)), axis)
}

fn table(builder: &Builder, dtype: DType, bits: impl Iterator<Item = u32>) -> Tensor<'_> {
    let bytes: Vec<_> = bits.flat_map(u32::to_ne_bytes).collect();
    let len = bytes.len() / dtype.size();
    builder.literal(bytes, dtype, &[len])
}

pub fn resize<'b>(call: &Call<'_, 'b>) -> Built<'b> {
    let (mut rows, from, to) = call.images()?;
    let is_nearest = call.parameters.choice("method", &[("bilinear", false), ("nearest", true)])?;
    let mut passes = [(0, 1, from.height, to.height), (1, from.channels, from.width, to.width)];
    // Picking columns is the slow pass, so it goes where there are fewer rows.
    if to.height > from.height {
        passes.reverse();
    }
    for (axis, channels, old, new) in passes.into_iter().filter(|(_, _, old, new)| old != new) {
        if is_nearest {
            rows = pick(rows, axis, channels, (0..new).map(|at| (2 * at + 1) * old / (2 * new)));
            continue;
        }
        let centres =
            (0..new).map(|at| ((at as f64 + 0.5) * old as f64 / new as f64 - 0.5).clamp(0.0, old as f64 - 1.0));
        let neighbour =
            |round: fn(f64) -> f64| pick(rows, axis, channels, centres.clone().map(|at| round(at) as usize));
        let [before, after] = [f64::floor, f64::ceil].map(|round| neighbour(round).cast(DType::F32));
        let fractions = centres.flat_map(|at| std::iter::repeat_n((at.fract() as f32).to_bits(), channels));
        rows = before
            + (after - before) * table(rows.builder(), DType::F32, fractions).broadcast_axes(&before.shape(), &[axis]);
    }
    Ok(call.quantize(rows).reshape(&call.output.shape))
}

pub fn nv12_to_rgb<'b>(call: &Call<'_, 'b>) -> Built<'b> {
    let (y, uv) = (call.inputs[0], call.inputs[1]);
    let Size { height, width, channels } = Size::of(&y.tensor_type(), "a Y plane")?;
    require(channels == 1, || format!("a Y plane of [h, w], got {y:?}"))?;
    Size::of(call.output, "an output")?;
    let (uv_height, uv_width) = (height.div_ceil(2), width.div_ceil(2));
    let uv_shape: &[usize] = if uv.rank() == 2 { &[uv_height, 2 * uv_width] } else { &[uv_height, uv_width, 2] };
    let uv = shaped(uv, "a UV plane", y.dtype(), uv_shape)?.reshape(&[uv_height, 2 * uv_width]);

    // The shares of red and blue in luma, from each standard.
    let matrices = [("bt601", (0.299, 0.114)), ("bt709", (0.2126, 0.0722)), ("bt2020", (0.2627, 0.0593))];
    let (red, blue) = call.parameters.choice("matrix", &matrices)?;
    let ranges = [("limited", (16.0, 255.0 / 219.0, 255.0 / 224.0)), ("full", (0.0, 1.0, 1.0))];
    let (black, luma_gain, chroma_gain) = call.parameters.choice("range", &ranges)?;
    let (red_from_v, blue_from_u) = (2.0 * (1.0 - red) * chroma_gain, 2.0 * (1.0 - blue) * chroma_gain);
    let green = 1.0 - red - blue;

    // Chroma is widened first, so that each row of it is dense, and then serves two rows of luma.
    let [u, v] = [0, 1].map(|part| pick(uv, 1, 1, (0..width).map(|x| x / 2 * 2 + part)).cast(DType::F32) - 128.0);
    let chroma = [v * red_from_v, u * (-blue_from_u * blue / green) - v * (red_from_v * red / green), u * blue_from_u];
    let luma = (y.reshape(&[height, width]).cast(DType::F32) - black) * luma_gain;
    let colours = chroma.map(|rows| {
        let doubled = rows.broadcast_axes(&[uv_height, 2, width], &[0, 2]).reshape(&[2 * uv_height, width]);
        luma + doubled.slice_axis(0, 0, height)
    });
    Ok(y.builder().stack(&colours.map(|colour| call.quantize(colour)), 2))
}
