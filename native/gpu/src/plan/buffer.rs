//! An operand's elements, as values of its lane.
//!
//! They lie on the device as they do in host memory, so several narrow ones share a word. A thread that stores less
//! than a word changes its own bits atomically, because its neighbours may be storing theirs.

use excubecl_ir::{DType, Lane};

use super::blocks::Blocks;
use super::frame::{Lanes, Mode, Words};
use crate::shader::{Atomic, Value};

/// An operand, read or written so many elements at a time.
pub struct Buffer<'a> {
    words: Words<'a>,
    dtype: DType,
    width: usize,
    /// The quantised matrix that the words hold, if they are not the elements themselves.
    blocks: Option<Blocks>,
}

/// How many words are touched at a time, and in which way, to reach `width` elements.
pub fn word_access(dtype: DType, width: usize, mode: Mode) -> (usize, Mode) {
    let bytes = width * dtype.size();
    (bytes.div_ceil(4), if bytes < 4 && mode == Mode::Write { Mode::Atomic } else { mode })
}

impl<'a> Buffer<'a> {
    pub fn new(words: Words<'a>, dtype: DType, width: usize) -> Buffer<'a> {
        Buffer { words, dtype, width, blocks: None }
    }

    /// Only for reading.
    pub fn decoding(words: Words<'a>, blocks: Blocks, width: usize) -> Buffer<'a> {
        Buffer { words, dtype: blocks.0.dtype, width, blocks: Some(blocks) }
    }

    pub fn load(&self, position: Value<'a>) -> Lanes<'a> {
        if let Some(blocks) = self.blocks {
            return blocks.load(&self.words, position, self.width);
        }
        let (size, mut words) = (self.dtype.size(), self.words.load(self.first_word(position)));
        if size >= 4 {
            return words.chunks(size / 4).map(|element| Value::from_words(element, self.dtype.lane())).collect();
        }
        if self.shares_words() {
            words[0] = words[0] >> self.first_bit(position);
        }
        (0..self.width).map(|at| widen(words[at * size / 4] >> (at * size % 4 * 8), self.dtype)).collect()
    }

    pub fn get(&self, position: Value<'a>) -> Value<'a> {
        self.load(position)[0]
    }

    /// Floats are rounded to the operand's type. No other thread may store the same elements.
    pub fn store(&self, position: Value<'a>, elements: &[Value<'a>]) {
        let (first, words) = (self.first_word(position), self.pack(elements));
        if !self.shares_words() {
            return self.words.store(first, &words);
        }
        let [mask, bits] = self.in_word(position, words[0]);
        self.words.visit(first, |word| {
            word.atomic(Atomic::And, mask ^ u32::MAX as usize);
            word.atomic(Atomic::Or, bits);
        });
    }

    /// As [`Buffer::store`], where other threads may. One of them wins, where `store` could mix their bits.
    pub fn store_contested(&self, position: Value<'a>, elements: &[Value<'a>]) {
        if !self.shares_words() {
            return self.store(position, elements);
        }
        let ([mask, bits], code) = (self.in_word(position, self.pack(elements)[0]), position.code());
        self.words.visit(self.first_word(position), |word| {
            let read = || word.atomic(Atomic::Or, code.literal(0));
            let before = read();
            let (seen, is_done) = (before.variable(), code.literal(0).variable());
            // Once the elements have changed, another thread has won.
            code.repeat_while(
                || (is_done.get() | ((seen.get() ^ before) & mask)).equals(0),
                || {
                    is_done.set(word.compare_exchange(seen.get(), (seen.get() | mask) ^ mask | bits));
                    code.when(is_done.get().equals(0), || seen.set(read()));
                },
            );
        });
    }

    /// Updates one word of an element of 32 bits or more, and gives what it was.
    pub fn atomic(&self, position: Value<'a>, word: usize, op: Atomic, operand: Value<'a>) -> Value<'a> {
        self.words.read(self.first_word(position) + word, |place| place.atomic(op, operand))
    }

    fn shares_words(&self) -> bool {
        self.width * self.dtype.size() < 4
    }

    fn first_word(&self, position: Value<'a>) -> Value<'a> {
        match self.dtype.size() {
            size @ 4.. => position * (size / 4),
            size => position / (4 / size),
        }
    }

    fn first_bit(&self, position: Value<'a>) -> Value<'a> {
        (position * (8 * self.dtype.size())) & 31
    }

    /// Which bits of their word the elements take, and what those are to hold.
    fn in_word(&self, position: Value<'a>, packed: Value<'a>) -> [Value<'a>; 2] {
        let mask = position.code().literal((1 << (8 * self.width * self.dtype.size())) - 1);
        [mask, packed].map(|bits| bits << self.first_bit(position))
    }

    fn pack(&self, elements: &[Value<'a>]) -> Lanes<'a> {
        let size = self.dtype.size();
        if size >= 4 {
            return elements.iter().flat_map(|element| element.words()).collect();
        }
        let word = |elements: &[Value<'a>]| {
            let fields =
                elements.iter().enumerate().map(|(at, &element)| narrow(element, self.dtype) << (8 * size * at));
            fields.reduce(|word, field| word | field)
        };
        elements.chunks(4 / size).filter_map(word).collect()
    }
}

/// The narrow element in the low bits of a word, whatever lies above it.
fn widen(word: Value, dtype: DType) -> Value {
    let (mask, sign) = ((1usize << dtype.bits()) - 1, 1usize << (dtype.bits() - 1));
    match dtype.lane() {
        Lane::F32 => word.decode(dtype),
        Lane::S32 => (((word & mask) ^ sign) - sign).bitcast(Lane::S32),
        _ => word & mask,
    }
}

/// Its bytes, with zeros above them. A float is made opaque, or a compiler could assume that it is no NaN.
fn narrow(element: Value, dtype: DType) -> Value {
    match dtype.lane() {
        Lane::F32 => element.opaque().encode(dtype),
        _ => element.bitcast(Lane::U32) & ((1 << (8 * dtype.size())) - 1),
    }
}
