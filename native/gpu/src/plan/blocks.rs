//! Decodes a quantised matrix's words, which lie as [`Quantized`] describes.

use excubecl_ir::{Lane, Quantized, Type};

use super::frame::{Lanes, Words};
use crate::shader::Value;

/// A quantised product's operand that holds the words.
pub const MATRIX: usize = 1;
/// A one in each byte of a word.
pub const BYTES: usize = 0x0101_0101;
/// No two neighbours in [`Quantized::LEVELS`] are closer.
const LEAST_STEP: usize = 7;

// What the steps add beyond the least must fit a nibble.
const _: () = assert!(Quantized::LEVELS[0] == 0 && Quantized::LEVELS[15] as usize - 15 * LEAST_STEP < 16);

/// A matrix that planners see as a dense `[lines, pitch]`, and that is decoded as it is loaded.
#[derive(Clone, Copy)]
pub struct Blocks(pub Quantized);

impl Blocks {
    /// A power of two, so that a position comes apart without a division.
    pub fn pitch(self) -> usize {
        self.0.depth.next_power_of_two().max(Quantized::GROUP_DEPTH)
    }

    pub fn dense(self) -> Type {
        Type::new(self.0.dtype, self.0.lines.saturating_mul(self.pitch()))
    }

    /// `width` elements from a multiple of that.
    pub fn load<'a>(self, words: &Words<'a>, position: Value<'a>, width: usize) -> Lanes<'a> {
        let (Blocks(matrix), code) = (self, position.code());
        let (line, depth) =
            (position >> code.word(self.pitch().ilog2()), position & code.word(self.pitch() as u32 - 1));
        let group = self.group_start(line, depth / Quantized::GROUP_DEPTH);
        let block = (depth / Quantized::BLOCK_LEN) & 1;
        let scale = scale(words.load(group)[0], block);
        let elements = (0..width).step_by(Quantized::WORD_CODES).flat_map(|first| {
            let (word, byte) = ((depth + first) & (Quantized::BLOCK_LEN - 1)).div_rem(Quantized::WORD_CODES);
            let levels = self.levels(words.load(self.codes_start(group, block, word))[0], block) >> (byte * 8);
            (0..width.min(Quantized::WORD_CODES)).map(move |at| element(matrix, levels >> (8 * at), scale))
        });
        elements.collect()
    }

    /// Where a line's group starts, with its scales.
    pub fn group_start<'a>(self, line: Value<'a>, group: Value<'a>) -> Value<'a> {
        let (panel, in_panel) = line.div_rem(Quantized::PANEL_LINES);
        panel * line.code().word(self.0.panel_words() as u32) + group * Quantized::group_words(self.0.bits) + in_panel
    }

    /// Where a word of a group's first or second block is.
    pub fn codes_start<'a>(self, group_start: Value<'a>, block: Value<'a>, word: Value<'a>) -> Value<'a> {
        let [first, second] = [0, 1].map(|block| Quantized::block_start(self.0.bits, block).0);
        group_start + first + block * (second - first) + word * Quantized::PANEL_LINES
    }

    /// A word's four codes of one block, as bytes that are each 128 more than a multiple of the scale.
    pub fn levels<'a>(self, word: Value<'a>, block: Value<'a>) -> Value<'a> {
        if self.0.bits == 8 {
            return word;
        }
        // All four at once: a code carries into bit 4 for each step that it has passed.
        let codes = (word >> (block * 4)) & (15 * BYTES);
        let steps = Quantized::LEVELS.windows(2).map(|pair| usize::from(pair[1] - pair[0]) - LEAST_STEP);
        let passed = steps.zip(1..).filter(|&(extra, _)| extra > 0);
        let extras = passed.map(|(extra, code)| ((codes + (16 - code) * BYTES) & (16 * BYTES)) * extra);
        let evenly = codes * LEAST_STEP + (128 - Quantized::bias(4) as usize) * BYTES;
        extras.reduce(|sum, extra| sum + extra).map_or(evenly, |extras| evenly + (extras >> 4))
    }
}

/// That of a group's first or second block.
pub fn scale<'a>(scales: Value<'a>, block: Value<'a>) -> Value<'a> {
    (scales >> (block * 16) << 16).bitcast(Lane::F32)
}

/// The element that the lowest byte of [`Blocks::levels`] stands for.
pub fn element<'a>(matrix: Quantized, levels: Value<'a>, scale: Value<'a>) -> Value<'a> {
    let exact = ((levels & 255) - 128).bitcast(Lane::S32).convert(Lane::F32) * scale;
    if matrix.dtype.is_narrow() { exact.opaque().rounded_to(matrix.dtype) } else { exact }
}
