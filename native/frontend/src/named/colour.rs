//! Named kernels that change an image's colours.

use excubecl_ir::{DType, Layout};

use super::image::Size;
use super::{Built, Call, require, shaped};

/// The shares of red and blue in luma, from each standard.
const MATRICES: &[(&str, (f64, f64))] =
    &[("bt601", (0.299, 0.114)), ("bt709", (0.2126, 0.0722)), ("bt2020", (0.2627, 0.0593))];

pub fn nv12_to_rgb<'b>(call: &Call<'_, 'b>) -> Built<'b> {
    let (y, uv) = (call.inputs[0], call.inputs[1]);
    let Size { height, width, channels } = Size::of(&y.tensor_type(), "a Y plane")?;
    require(channels == 1, || format!("a Y plane of [h, w], got {y:?}"))?;
    Size::of(call.output, "an output")?;
    let (uv_height, uv_width) = (height.div_ceil(2), width.div_ceil(2));
    let uv_shape: &[usize] = if uv.rank() == 2 { &[uv_height, 2 * uv_width] } else { &[uv_height, uv_width, 2] };
    let uv = shaped(uv, "a UV plane", y.dtype(), uv_shape)?.reshape(&[uv_height, uv_width, 2]);

    let (red, blue) = call.parameters.choice("matrix", MATRICES)?;
    let ranges = [("limited", (16.0, 255.0 / 219.0, 255.0 / 224.0)), ("full", (0.0, 1.0, 1.0))];
    let (black, luma_gain, chroma_gain) = call.parameters.choice("range", &ranges)?;
    let (red_from_v, blue_from_u) = (2.0 * (1.0 - red) * chroma_gain, 2.0 * (1.0 - blue) * chroma_gain);
    let green = 1.0 - red - blue;

    let [u, v] = [0, 1].map(|part| uv.slice_axis(2, part, 1).reshape(&[uv_height, uv_width]).cast(DType::F32) - 128.0);
    let chroma = [v * red_from_v, u * (-blue_from_u * blue / green) - v * (red_from_v * red / green), u * blue_from_u];
    // A square of four pixels shares its chroma, so each of its corners is an image of the chroma's size.
    let corners = [(0, 0), (0, 1), (1, 0), (1, 1)].into_iter().filter(|&(down, right)| down < height && right < width);
    let parts = corners.flat_map(|(down, right)| {
        let shape = [(height - down).div_ceil(2), (width - right).div_ceil(2)];
        let layout = move |samples: usize, channel: usize| {
            let axes = [(shape[0], (2 * width * samples) as isize), (shape[1], 2 * samples as isize)];
            Layout::from_axes(axes, (down * width + right) * samples + channel)
        };
        let luma = (y.view(layout(1, 0)).cast(DType::F32) - black) * luma_gain;
        [0, 1, 2]
            .map(|channel| (call.quantize(luma + chroma[channel].slice(&[0, 0], &shape, &[1, 1])), layout(3, channel)))
    });
    Ok(y.builder().assemble(parts, call.output.dtype, &[height, width, 3]))
}

/// A fourth channel is ignored.
pub fn rgb_to_gray<'b>(call: &Call<'_, 'b>) -> Built<'b> {
    let image = call.inputs[0];
    let (from, to) = (Size::of(&image.tensor_type(), "an input")?, Size::of(call.output, "an output")?);
    require(matches!(from.channels, 3 | 4), || format!("an input of 3 or 4 channels, got {image:?}"))?;
    require(to == Size { channels: 1, ..from }, || {
        format!("an output of {} x {} pixels with one channel, got {}", from.height, from.width, call.output)
    })?;
    let (red, blue) = call.parameters.choice("matrix", MATRICES)?;
    let [r, g, b] = [0, 1, 2].map(|channel| image.slice_axis(2, channel, 1).cast(DType::F32));
    Ok(call.quantize(r * red + g * (1.0 - red - blue) + b * blue).reshape(&call.output.shape))
}
