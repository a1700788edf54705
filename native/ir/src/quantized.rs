//! A matrix held as small integer codes, with a scale for each block of them.
//!
//! The matrix has *lines*, and blocks run along its *depth*, which is the axis that products sum over. It is stored as
//! u32 words, in *panels* of 16 lines. A panel is a run of *groups*, each of two blocks of the depth, and a group is
//! a run of 16-word vectors with one word for each line:
//!
//! | Vector | In 8 bits | In 4 bits |
//! |---|---|---|
//! | 0 | The two blocks' scales, as bf16, the first in the low half | The same |
//! | 1 to 8 | Four codes of the first block, the first in the low byte | Four of the first block in the low nibbles, and of the second in the high ones |
//! | 9 to 16 | Four codes of the second block | |
//!
//! So one layout serves a dot-product instruction, for one row or many, and a line can be gathered with plain strides.
//! An element is `(level - bias) * scale`, which is exact in f32, rounded to the matrix's type. A code of 8 bits is its
//! own level, and one of 4 bits picks from [`Quantized::LEVELS`].

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{DType, Layout, Product, Role, Type};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Quantized {
    /// Of a code: 4 or 8.
    pub bits: usize,
    pub lines: usize,
    pub depth: usize,
    /// Whether the matrix that it stands for is `[lines, depth]`, and not `[depth, lines]`.
    pub is_depth_last: bool,
    /// f32, f16 or bf16.
    pub dtype: DType,
}

/// How a product reads a quantised matrix as its right operand.
#[derive(Clone, Debug, PartialEq)]
pub enum Reading {
    /// These lines are its columns, and it sums over the whole depth.
    Lines(Range<usize>),
    /// The depth gives its columns, and it sums over all the lines.
    Depth,
}

impl Quantized {
    pub const PANEL_LINES: usize = 16;
    pub const BLOCK_LEN: usize = 32;
    pub const GROUP_DEPTH: usize = 2 * Quantized::BLOCK_LEN;
    /// The codes of one block in a word.
    pub const WORD_CODES: usize = 4;
    /// The words that hold a line's block.
    pub const BLOCK_WORDS: usize = Quantized::BLOCK_LEN / Quantized::WORD_CODES;

    /// Closer together near zero, where most weights are. They are Lloyd's optimum for normally distributed blocks, and
    /// stay under 128 so that they can be read as signed, and added in pairs without saturating.
    pub const LEVELS: [u8; 16] = [0, 11, 20, 29, 36, 43, 50, 57, 64, 71, 78, 85, 92, 100, 109, 120];

    /// The other methods need this to hold.
    pub fn is_valid(self) -> bool {
        matches!(self.bits, 4 | 8)
            && matches!(self.dtype, DType::F32 | DType::F16 | DType::BF16)
            && self.lines.checked_mul(self.depth).is_some_and(|len| (1..=1 << 48).contains(&len))
    }

    pub fn decoded(self) -> Type {
        Type::new(self.dtype, self.lines * self.depth)
    }

    pub fn stored(self) -> Type {
        Type::new(DType::U32, self.panels() * self.panel_words())
    }

    #[inline]
    pub fn panels(self) -> usize {
        self.lines.div_ceil(Quantized::PANEL_LINES)
    }

    /// In a panel.
    #[inline]
    pub fn groups(self) -> usize {
        self.depth.div_ceil(Quantized::GROUP_DEPTH)
    }

    #[inline]
    pub fn panel_words(self) -> usize {
        self.groups() * Quantized::group_words(self.bits)
    }

    #[inline]
    pub const fn group_words(bits: usize) -> usize {
        Quantized::PANEL_LINES * (1 + 2 * bits)
    }

    /// The level of zero.
    #[inline]
    pub const fn bias(bits: usize) -> i32 {
        if bits == 4 { 64 } else { 128 }
    }

    /// Where the codes of a group's first or second block start: at which word of the group, and which bit of a byte.
    #[inline]
    pub const fn block_start(bits: usize, block: usize) -> (usize, usize) {
        match bits {
            4 => (Quantized::PANEL_LINES, 4 * block),
            _ => (Quantized::PANEL_LINES * (1 + block * Quantized::BLOCK_WORDS), 0),
        }
    }

    /// The decoded matrix's strides, along the lines and along the depth.
    pub fn strides(self) -> [usize; 2] {
        if self.is_depth_last { [self.depth, 1] } else { [1, self.lines] }
    }

    /// How a product with no batch reads it, given the right layout's column axes and its summed ones, if in a way
    /// that needs no decoded copy.
    pub fn reading(self, columns: &Layout, summed: &Layout) -> Option<Reading> {
        let [line_stride, depth_stride] = self.strides();
        let along = |len: usize, stride: usize, offset| Layout::from_axes([(len, stride as isize)], offset).coalesced();
        let (columns, summed, offset) = (columns.coalesced(), summed.coalesced(), columns.offset);
        let lines = offset / line_stride..offset / line_stride + columns.len();
        if summed == along(self.depth, depth_stride, offset)
            && columns == along(lines.len(), line_stride, lines.start * line_stride)
            && lines.end <= self.lines
        {
            return Some(Reading::Lines(lines));
        }
        let is_whole = summed == along(self.lines, line_stride, 0) && columns == along(self.depth, depth_stride, 0);
        is_whole.then_some(Reading::Depth)
    }

    /// As [`Quantized::reading`], for a kernel.
    pub fn reading_in(self, product: &Product) -> Option<Reading> {
        let [columns, summed] = [Role::Column, Role::Depth].map(|role| product.rhs.select(product.axes(role)));
        self.reading(&columns, &summed).filter(|_| product.size(Role::Batch) == 1)
    }
}
