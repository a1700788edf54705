//! A softmax between two matrix products, with the masks and biases on its scores.

use serde::{Deserialize, Serialize};

use crate::{Layout, Scalar};

/// `softmax(scale * query · keyᵀ) · value` for each batch index, computed in f32, with each mask applied in turn
/// before the softmax.
///
/// The operands are in the order of [`Attention::layouts`]. Query, key, value and biases are of any float type of at
/// most 32 bits. The result is a dense `[batch.., queries, width]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Attention {
    /// `[batch.., queries, depth]`
    pub query: Layout,
    /// `[batch.., keys, depth]`
    pub key: Layout,
    /// `[batch.., keys, width]`
    pub value: Layout,
    pub masks: Vec<Mask>,
    /// An f32.
    pub scale: Scalar,
}

/// Adds the sum of its biases to a score that passes all its tests, and the fill to any other.
///
/// Its layouts are `[batch.., queries, keys]`, but may repeat a vector along the rows, the columns or the diagonals.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mask {
    pub tests: Vec<(KeyTest, Layout)>,
    pub biases: Vec<Layout>,
    /// An f32.
    pub fill: Scalar,
    /// Whether the fill takes the score's place instead.
    pub replaces: bool,
}

/// What an operand must say of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum KeyTest {
    /// Of a u8.
    NonZero,
    Zero,
    /// The key's index is less than an s32, which is the same for all of a query's keys.
    Before,
    /// It is no less than that.
    From,
}

impl KeyTest {
    /// Whether it gives one end of a range of keys.
    pub fn is_limit(self) -> bool {
        matches!(self, KeyTest::Before | KeyTest::From)
    }

    pub fn negated(self) -> KeyTest {
        match self {
            KeyTest::NonZero => KeyTest::Zero,
            KeyTest::Zero => KeyTest::NonZero,
            KeyTest::Before => KeyTest::From,
            KeyTest::From => KeyTest::Before,
        }
    }
}

impl Mask {
    pub fn bias(layout: Layout) -> Mask {
        Mask { tests: Vec::new(), biases: vec![layout], fill: Scalar(0), replaces: false }
    }

    pub fn layouts(&self) -> impl Iterator<Item = &Layout> {
        self.tests.iter().map(|(_, layout)| layout).chain(&self.biases)
    }
}

impl Attention {
    /// The index of the first operand that belongs to a mask.
    pub const FIRST_MASK_OPERAND: usize = 3;
    /// The most operands that all its masks have together.
    pub const MAX_MASK_OPERANDS: usize = 8;

    pub fn layouts(&self) -> impl Iterator<Item = &Layout> {
        [&self.query, &self.key, &self.value].into_iter().chain(self.masks.iter().flat_map(Mask::layouts))
    }

    /// Each mask, with the index of its first operand.
    pub fn numbered_masks(&self) -> impl Iterator<Item = (&Mask, usize)> {
        self.masks.iter().scan(Attention::FIRST_MASK_OPERAND, |next, mask| {
            Some((mask, std::mem::replace(next, *next + mask.layouts().count())))
        })
    }

    pub fn batch(&self) -> &[usize] {
        &self.query.shape[..self.query.rank() - 2]
    }

    /// The sizes of `[queries, keys, depth, width]`.
    pub fn sizes(&self) -> [usize; 4] {
        let at = self.batch().len();
        [self.query.shape[at], self.key.shape[at], self.query.shape[at + 1], self.value.shape[at + 1]]
    }
}

/// Attention with at most a bias, as older exported files hold it. The compiler makes none.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BiasedAttention {
    pub query: Layout,
    pub key: Layout,
    pub value: Layout,
    pub bias: Option<Layout>,
    pub scale: Scalar,
}

impl BiasedAttention {
    pub fn upgraded(&self) -> Attention {
        let BiasedAttention { query, key, value, bias, scale } = self.clone();
        Attention { query, key, value, masks: bias.into_iter().map(Mask::bias).collect(), scale }
    }
}
