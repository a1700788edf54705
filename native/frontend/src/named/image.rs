//! Images, and cropping them.
//!
//! An image is u8 or f32, and `[h, w]` or `[h, w, channels]`. It is computed on the input's scale,
//! as rows of `w * channels` samples, so that a few channels do not make a short inner axis.

use excubecl_ir::{DType, TensorType};

use super::{Built, Call, Parameter, require};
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
    rows.take(samples(rows.builder(), channels, places), axis)
}

/// The indices of the samples of the pixels at these places.
pub fn samples(builder: &Builder, channels: usize, places: impl Iterator<Item = usize>) -> Tensor<'_> {
    let samples = places.flat_map(|place| place * channels..(place + 1) * channels);
    table(builder, DType::U32, samples.map(|sample| sample as u32))
}

/// A list of 32-bit constants.
pub fn table(builder: &Builder, dtype: DType, bits: impl Iterator<Item = u32>) -> Tensor<'_> {
    let bytes: Vec<_> = bits.flat_map(u32::to_ne_bytes).collect();
    let len = bytes.len() / dtype.size();
    builder.literal(bytes, dtype, &[len])
}

pub fn crop<'b>(call: &Call<'_, 'b>) -> Built<'b> {
    let (rows, from, to) = call.images()?;
    let start = |name: &str, old: usize, new: usize| {
        let room = old.checked_sub(new);
        let room = room
            .ok_or_else(|| format!("an output within {} x {} pixels, got {}", from.height, from.width, call.output))?;
        let fits = |value: &Parameter| value.sizes().filter(|sizes| sizes.len() == 1 && sizes[0] <= room);
        let given = call.parameters.get(name, &format!("from 0 to {room}"), fits)?;
        Ok::<_, String>(given.map_or(room / 2, |sizes| sizes[0]))
    };
    let (top, left) = (start("top", from.height, to.height)?, start("left", from.width, to.width)?);
    let inside = rows.slice(&[top, left * from.channels], &to.rows(), &[1, 1]);
    Ok(call.quantize(inside).reshape(&call.output.shape))
}
