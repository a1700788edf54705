// Between rows of packed 8-bit texels and a buffer with a byte or a float for each channel of each pixel.

struct Arguments {
    width: u32,
    // Of the buffer, and of the texture.
    channels: u32,
    texel_bytes: u32,
    // Words from one packed row to the next.
    pitch: u32,
    is_bgra: u32,
    is_float: u32,
    // The elements of the buffer, and how many of its words a row of the dispatch unpacks.
    len: u32,
    row_words: u32,
}

@group(0) @binding(0) var<storage, read> source: array<u32>;
@group(0) @binding(1) var<storage, read_write> destination: array<u32>;
@group(0) @binding(2) var<uniform> arguments: Arguments;

// A channel's byte in its texel, and the other way round.
fn swizzled(channel: u32) -> u32 {
    return select(channel, 2u - channel, arguments.is_bgra != 0u && channel < 3u);
}

fn source_byte(at: u32) -> u32 {
    return (source[at / 4u] >> (at % 4u * 8u)) & 255u;
}

// The byte of the packed rows that an element of the buffer takes.
fn channel_of(element: u32) -> u32 {
    let pixel = element / arguments.channels;
    let in_row = pixel % arguments.width * arguments.texel_bytes + swizzled(element % arguments.channels);
    return source_byte(pixel / arguments.width * arguments.pitch * 4u + in_row);
}

// Writes one word of the buffer.
fn unpack(column: u32, row: u32) {
    let word = row * arguments.row_words + column;
    let first = select(word * 4u, word, arguments.is_float != 0u);
    if column >= arguments.row_words || first >= arguments.len {
        return;
    }
    if arguments.is_float != 0u {
        destination[word] = bitcast<u32>(f32(channel_of(first)) / 255.0);
        return;
    }
    var packed = 0u;
    for (var part = 0u; part < 4u; part++) {
        packed |= channel_of(min(first + part, arguments.len - 1u)) << (part * 8u);
    }
    destination[word] = packed;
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
            let element = (row * arguments.width + column) * arguments.channels + channel;
            if arguments.is_float != 0u {
                value = u32(saturate(bitcast<f32>(source[element])) * 255.0 + 0.5);
            } else {
                value = source_byte(element);
            }
        }
        packed |= (value & 255u) << (part * 8u);
    }
    destination[row * arguments.pitch + word] = packed;
}
