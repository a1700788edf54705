// Between rows of packed 8-bit texels and a buffer with one word for each channel of each pixel.

struct Arguments {
    width: u32,
    // Of the buffer, and of the texture.
    channels: u32,
    texel_bytes: u32,
    // Words from one packed row to the next.
    pitch: u32,
    is_bgra: u32,
    is_float: u32,
}

@group(0) @binding(0) var<storage, read> source: array<u32>;
@group(0) @binding(1) var<storage, read_write> destination: array<u32>;
@group(0) @binding(2) var<uniform> arguments: Arguments;

// A channel's byte in its texel, and the other way round.
fn swizzled(channel: u32) -> u32 {
    return select(channel, 2u - channel, arguments.is_bgra != 0u && channel < 3u);
}

// Writes one element of a row.
fn unpack(element: u32, row: u32) {
    let row_len = arguments.width * arguments.channels;
    if element >= row_len {
        return;
    }
    let at = element / arguments.channels * arguments.texel_bytes + swizzled(element % arguments.channels);
    let value = (source[row * arguments.pitch + at / 4u] >> (at % 4u * 8u)) & 255u;
    destination[row * row_len + element] = select(value, bitcast<u32>(f32(value) / 255.0), arguments.is_float != 0u);
}

// Writes one word of a packed row.
fn pack(word: u32, row: u32) {
    if word >= arguments.pitch {
        return;
    }
    var packed = 0u;
    for (var part = 0u; part < 4u; part++) {
        let column = (word * 4u + part) / arguments.texel_bytes;
        let channel = swizzled((word * 4u + part) % arguments.texel_bytes);
        var value = 255u;
        if column < arguments.width && channel < arguments.channels {
            value = source[(row * arguments.width + column) * arguments.channels + channel];
            if arguments.is_float != 0u {
                value = u32(saturate(bitcast<f32>(value)) * 255.0 + 0.5);
            }
        }
        packed |= (value & 255u) << (part * 8u);
    }
    destination[row * arguments.pitch + word] = packed;
}
