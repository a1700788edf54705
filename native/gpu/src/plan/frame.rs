//! One dispatch while it is recorded: its code, and how that reaches the operands.
//!
//! An operand that is split across buffers takes a binding for each that the dispatch touches. A packed one has
//! been copied into a buffer that it shares with others. Planners see neither.

use std::cell::RefCell;
use std::ops::{Deref, Range};

use excubecl_ir::Type;
use smallvec::SmallVec;

use super::blocks::{Blocks, MATRIX};
pub use super::buffer::Buffer;
use super::buffer::word_access;
use crate::Limits;
use crate::kernel::{Span, padded_words};
use crate::shader::{Array, Binding, Code, Recorder, Value, Variable};

/// One element, or several neighbours.
pub type Lanes<'a> = SmallVec<[Value<'a>; 4]>;

pub struct Frame<'a> {
    code: Recorder,
    operands: &'a [Type],
    blocks: Option<Blocks>,
    limits: Limits,
    packing: &'a Packing,
    bindings: RefCell<Vec<(Span, Binding)>>,
    touched: RefCell<Vec<Touched>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Read,
    Write,
    Atomic,
}

#[derive(Clone)]
struct Touched {
    span: Span,
    /// The strongest in which it is used.
    mode: Mode,
}

/// Operands that lie one after another in a scratch operand.
#[derive(Default)]
pub struct Packing {
    pub operand: usize,
    members: Vec<Touched>,
}

pub struct Recorded {
    pub code: Code,
    pub arguments: Vec<u32>,
    pub bindings: Vec<Span>,
    touched: Vec<Touched>,
}

/// An operand, read or written so many words at a time.
pub struct Words<'a> {
    code: &'a Recorder,
    count: usize,
    parts: SmallVec<[Array<'a>; 1]>,
    part_words: usize,
    /// How many words the bindings give at a time.
    vector: usize,
    /// Added to a word's place in the operand to give its place in the parts.
    shift: Option<Value<'a>>,
}

impl Deref for Frame<'_> {
    type Target = Recorder;

    fn deref(&self) -> &Recorder {
        &self.code
    }
}

impl<'a> Frame<'a> {
    pub fn new(operands: &'a [Type], blocks: Option<Blocks>, limits: Limits, packing: &'a Packing) -> Frame<'a> {
        let (bindings, touched) = Default::default();
        Frame { code: Recorder::new(), operands, blocks, limits, packing, bindings, touched }
    }

    /// `None` if something does not fit 32-bit indices.
    pub fn finish(self) -> Option<Recorded> {
        let (spans, bindings): (Vec<Span>, _) = self.bindings.into_inner().into_iter().unzip();
        let (code, arguments) = self.code.finish(bindings)?;
        let recorded = Recorded { code, arguments, bindings: spans, touched: self.touched.into_inner() };
        recorded.bindings.iter().all(|span| u32::try_from(span.words.end).is_ok()).then_some(recorded)
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub fn operand(&self, operand: usize) -> Type {
        self.operands[operand]
    }

    /// A whole operand, an element at a time.
    pub fn whole(&self, operand: usize, mode: Mode) -> Buffer<'_> {
        self.buffer(operand, 0..self.operands[operand].len, 1, mode)
    }

    /// Only `elements`, widened to whole vectors of four, may be touched, at multiples of `width`: 1, 2, 4 or 8.
    pub fn buffer(&self, operand: usize, elements: Range<usize>, width: usize, mode: Mode) -> Buffer<'_> {
        if let Some(blocks) = self.blocks.filter(|_| operand == MATRIX) {
            return Buffer::decoding(self.words(operand, 0..blocks.0.stored().len, 1, mode), blocks, width);
        }
        let (dtype, unit) = (self.operands[operand].dtype, width.max(4));
        let words =
            elements.start / unit * unit * dtype.size() / 4..elements.end.next_multiple_of(unit) * dtype.size() / 4;
        let (count, mode) = word_access(dtype, width, mode);
        Buffer::new(self.words(operand, words, count, mode), dtype, width)
    }

    /// Only `words` may be touched, at multiples of `count`.
    fn words(&self, operand: usize, words: Range<usize>, count: usize, mode: Mode) -> Words<'_> {
        let part_words = self.limits.buffer_words();
        self.touch(operand, &words, mode);
        let bind = |operand: usize, part: usize, width: usize, mode: Mode| {
            let end = padded_words(self.stored(operand)).min((part + 1) * part_words);
            let binding = Binding { width, writes: mode != Mode::Read, atomic: mode == Mode::Atomic };
            let wanted = (Span { operand, words: part * part_words..end }, binding);
            let mut bindings = self.bindings.borrow_mut();
            let known = bindings.iter().position(|binding| *binding == wanted);
            let index = known.unwrap_or(bindings.len());
            bindings.extend(known.is_none().then_some(wanted));
            self.code.binding(index)
        };
        let (parts, vector, shift) = match self.packing.shift(operand) {
            Some(shift) => {
                ([bind(self.packing.operand, 0, 1, mode.max(Mode::Write))].into_iter().collect(), 1, Some(shift))
            }
            None => {
                let vector = if mode == Mode::Atomic { 1 } else { count.min(4) };
                let first = words.start / part_words;
                let parts = (first..words.end.div_ceil(part_words)).map(|part| bind(operand, part, vector, mode));
                (parts.collect(), vector, (first > 0).then(|| (first * part_words).wrapping_neg()))
            }
        };
        let shift = shift.map(|shift| self.word(shift as u32));
        Words { code: &self.code, count, parts, part_words, vector, shift }
    }

    fn stored(&self, operand: usize) -> Type {
        self.blocks.filter(|_| operand == MATRIX).map_or(self.operands[operand], |blocks| blocks.0.stored())
    }

    fn touch(&self, operand: usize, words: &Range<usize>, mode: Mode) {
        let mut touched = self.touched.borrow_mut();
        match touched.iter_mut().find(|touched| touched.span.operand == operand) {
            Some(Touched { span, mode: strongest }) => {
                span.words = span.words.start.min(words.start)..span.words.end.max(words.end);
                *strongest = mode.max(*strongest);
            }
            None => touched.push(Touched { span: Span { operand, words: words.clone() }, mode }),
        }
    }
}

impl<'a> Words<'a> {
    pub fn load(&self, first: Value<'a>) -> Lanes<'a> {
        let vectors = (0..self.count).step_by(self.vector).map(|word| self.read(first + word, Variable::get));
        vectors.flat_map(|vector| vector.components(self.vector)).collect()
    }

    pub fn store(&self, first: Value<'a>, words: &[Value<'a>]) {
        for (at, vector) in words.chunks(self.vector).enumerate() {
            let vector = Value::vector(vector);
            self.visit(first + at * self.vector, |place| place.set(vector));
        }
    }

    /// As [`Words::visit`], with a result.
    pub fn read(&self, word: Value<'a>, read: impl Fn(Variable<'a>) -> Value<'a>) -> Value<'a> {
        if let [only] = self.parts[..] {
            return read(only.at(self.shifted(word) / self.vector));
        }
        let result = Value::vector(&vec![self.code.literal(0); self.vector]).variable();
        self.visit(word, |place| result.set(read(place)));
        result.get()
    }

    /// Gives the place of the vector that starts at this word.
    pub fn visit(&self, word: Value<'a>, visit: impl Fn(Variable<'a>)) {
        let word = self.shifted(word);
        if let [only] = self.parts[..] {
            return visit(only.at(word / self.vector));
        }
        let (part, word) = word.div_rem(self.part_words);
        for (index, array) in self.parts.iter().enumerate() {
            self.code.when(part.equals(index), || visit(array.at(word / self.vector)));
        }
    }

    fn shifted(&self, word: Value<'a>) -> Value<'a> {
        self.shift.map_or(word, |shift| word + shift)
    }
}

impl Recorded {
    /// The fewest of the smallest operands that must share a buffer for the rest to be bound.
    pub fn packing(mut self, limits: Limits) -> Option<Packing> {
        self.touched.sort_by_key(|touched| std::cmp::Reverse(touched.span.words.len()));
        let mut packing = Packing::default();
        while self.bindings.len() + packing.bindings() > limits.bindings {
            let smallest = self.touched.pop()?;
            self.bindings.retain(|span| span.operand != smallest.span.operand);
            packing.members.push(smallest);
        }
        (packing.words() <= limits.buffer_words()).then_some(packing)
    }
}

impl Packing {
    pub fn words(&self) -> usize {
        self.members.iter().map(|member| member.span.words.len()).sum()
    }

    /// Atomic updates take a binding of their own.
    fn bindings(&self) -> usize {
        1 + usize::from(self.members.iter().any(|member| member.mode == Mode::Atomic))
    }

    /// What takes a member's word to its place here, wrapping.
    fn shift(&self, operand: usize) -> Option<usize> {
        let at = self.members.iter().position(|member| member.span.operand == operand)?;
        let start: usize = self.members[..at].iter().map(|member| member.span.words.len()).sum();
        Some(start.wrapping_sub(self.members[at].span.words.start))
    }

    /// Each run of a member that lies in one buffer, its place here, and whether it is written.
    pub fn copies(&self, limits: Limits) -> Vec<(Span, Span, bool)> {
        let (mut copies, mut filled) = (Vec::new(), 0);
        for Touched { span: Span { operand, words }, mode } in &self.members {
            let mut start = words.start;
            while start < words.end {
                let len = words.end.min((start + 1).next_multiple_of(limits.buffer_words())) - start;
                let own = Span { operand: *operand, words: start..start + len };
                copies.push((own, Span { operand: self.operand, words: filled..filled + len }, *mode != Mode::Read));
                (start, filled) = (start + len, filled + len);
            }
        }
        copies
    }
}
