//! Writes the decoding of a quantised matrix, or of some of its lines, as primitive ops.
//!
//! An index along either axis is split into *digits*. Where an element's code and scale lie is then linear in those.

use excubecl_ir::{Binary, Compare, DType, DynamicAxis, Gather, Graph, Layout, Op, Quantized, Scalar, Type, Value};

/// Each of an element's two bit fields lies in some word, from some bit.
const CODE_WORD: usize = 0;
const CODE_BIT: usize = 1;
const SCALE_WORD: usize = 2;
const SCALE_BIT: usize = 3;

/// An axis of the padded result.
#[derive(Clone, Copy)]
struct Digit {
    size: usize,
    /// How far a step along it moves each of those four.
    steps: [usize; 4],
    /// And how far through a gather's indices.
    index_stride: isize,
}

/// The indices of a gather.
struct Lookup {
    offset: usize,
    /// For each index, how far it moves each of the four.
    moves: [Value; 4],
    /// The most that it can move each.
    limits: [usize; 4],
}

pub struct Decoder<'a> {
    graph: &'a mut Graph,
    matrix: Quantized,
    words: Value,
}

impl<'a> Decoder<'a> {
    pub fn new(graph: &'a mut Graph, matrix: Quantized, words: Value) -> Self {
        Decoder { graph, matrix, words }
    }

    pub fn whole(&mut self) -> Value {
        let order = if self.matrix.is_depth_last { [0, 1] } else { [1, 0] };
        self.decode(&order.map(|axis| (self.sizes()[axis], self.digits(axis))), None)
    }

    /// The gather's result, if its one index picks whole rows or columns.
    pub fn gather(&mut self, gather: &Gather, index: Value) -> Option<Value> {
        let [(dynamic, indices)] = &gather.axes[..] else { return None };
        let (sizes, strides) = (self.sizes(), self.matrix.strides());
        let picked = (0..2).find(|&axis| *dynamic == DynamicAxis { stride: strides[axis], limit: sizes[axis] - 1 })?;
        let whole = (sizes[1 - picked], strides[1 - picked] as isize);
        let run = gather.layout.axes().position(|axis| axis == whole)?;
        let is_plain =
            gather.layout.offset == 0 && gather.layout.distinct_len() == whole.0 && indices.strides[run] == 0;
        (is_plain && u32::try_from(self.matrix.stored().len).is_ok()).then_some(())?;

        let axis = |(at, (size, index_stride))| match at == run {
            true => (size, self.digits(1 - picked)),
            false => (size, vec![Digit { size, steps: [0; 4], index_stride }]),
        };
        let axes: Vec<_> = indices.axes().enumerate().map(axis).collect();
        let lookup = self.look_up(index, indices.offset, picked);
        Some(self.decode(&axes, Some(&lookup)))
    }

    /// Of the lines and of the depth, which are axes 0 and 1 here.
    fn sizes(&self) -> [usize; 2] {
        [self.matrix.lines, self.matrix.depth]
    }

    /// Outermost first.
    fn digits(&self, axis: usize) -> Vec<Digit> {
        let digit = |size, steps| Digit { size, steps, index_stride: 0 };
        let (panel, group) = (self.matrix.panel_words(), Quantized::group_words(self.matrix.bits));
        if axis == 0 {
            return vec![
                digit(self.matrix.panels(), [panel, 0, panel, 0]),
                digit(Quantized::PANEL_LINES, [1, 0, 1, 0]),
            ];
        }
        let [(first_word, _), (word, bit)] = [0, 1].map(|block| Quantized::block_start(self.matrix.bits, block));
        vec![
            digit(self.matrix.groups(), [group, 0, group, 0]),
            digit(2, [word - first_word, bit, 0, 16]),
            digit(Quantized::BLOCK_WORDS, [Quantized::PANEL_LINES, 0, 0, 0]),
            digit(Quantized::WORD_CODES, [0, 8, 0, 0]),
        ]
    }

    fn look_up(&mut self, index: Value, offset: usize, axis: usize) -> Lookup {
        let wide = self.graph.nodes[index].ty.dtype.lane().dtype();
        let mut rest = self.cast(index, wide);
        rest = self.with(Binary::Max, rest, 0);
        rest = self.with(Binary::Min, rest, self.sizes()[axis] as i128 - 1);
        rest = self.cast(rest, DType::U32);
        let zero = self.graph.push(Op::Constant(Scalar(0)), &[], self.graph.nodes[rest].ty);
        let mut lookup = Lookup { offset, moves: [zero; 4], limits: [0; 4] };
        for (place, Digit { size, steps, .. }) in self.digits(axis).into_iter().enumerate().rev() {
            // All but the outermost are powers of two.
            let digit = if place == 0 { rest } else { self.with(Binary::BitwiseAnd, rest, size as i128 - 1) };
            rest = self.with(Binary::RightShift, rest, size.ilog2().into());
            for field in (0..4).filter(|&field| steps[field] != 0) {
                let moved = self.with(Binary::Multiply, digit, steps[field] as i128);
                lookup.moves[field] = self.binary(Binary::Add, lookup.moves[field], moved);
                lookup.limits[field] += (size - 1) * steps[field];
            }
        }
        lookup
    }

    /// Each axis of the result comes with its size and its digits.
    fn decode(&mut self, axes: &[(usize, Vec<Digit>)], lookup: Option<&Lookup>) -> Value {
        let digits: Vec<_> = axes.iter().flat_map(|(_, digits)| digits).copied().collect();
        let Quantized { bits, dtype, .. } = self.matrix;
        let code = self.field(&digits, [CODE_WORD, CODE_BIT], Quantized::block_start(bits, 0).0, lookup);
        let code = self.with(Binary::BitwiseAnd, code, (1 << bits) - 1);
        let code = if bits == 4 { self.level(code) } else { code };
        let code = self.cast(code, DType::S32);
        let code = self.with(Binary::Subtract, code, Quantized::bias(bits).into());
        let code = self.cast(code, DType::F32);
        let scale = self.field(&digits, [SCALE_WORD, SCALE_BIT], 0, lookup);
        let scale = self.with(Binary::LeftShift, scale, 16);
        let scale = self.graph.push(Op::Bitcast, &[scale], self.graph.nodes[code].ty);
        let padded = self.binary(Binary::Multiply, code, scale);
        let padded = self.cast(padded, dtype);

        let padded_size = |(_, digits): &(usize, Vec<Digit>)| digits.iter().map(|digit| digit.size).product();
        let mut inside = Layout::contiguous(&axes.iter().map(padded_size).collect::<Vec<_>>());
        inside.shape = axes.iter().map(|(size, _)| *size).collect();
        self.view(inside, padded)
    }

    /// Picks the word of the table that has the code's level, and then its byte.
    fn level(&mut self, code: Value) -> Value {
        let ty = self.graph.nodes[code].ty;
        let constant = |&word| self.graph.push(Op::Constant(Scalar(u32::from_le_bytes(word).into())), &[], ty);
        let words: Vec<_> = Quantized::LEVELS.as_chunks().0.iter().map(constant).collect();
        let mut word = words[0];
        for (at, &later) in words.iter().enumerate().skip(1) {
            let first = self.graph.push(Op::Constant(Scalar(4 * at as u64)), &[], ty);
            let is_before = self.graph.push(Op::Compare(Compare::Less), &[code, first], Type::new(DType::U8, ty.len));
            word = self.graph.push(Op::Select, &[is_before, word, later], ty);
        }
        let byte = self.with(Binary::BitwiseAnd, code, 3);
        let shift = self.with(Binary::LeftShift, byte, 3);
        let level = self.binary(Binary::RightShift, word, shift);
        self.with(Binary::BitwiseAnd, level, 0xff)
    }

    /// For each element, the word that holds one of its fields, shifted so that the field comes first.
    fn field(&mut self, digits: &[Digit], [word, bit]: [usize; 2], start: usize, lookup: Option<&Lookup>) -> Value {
        let layout = |stride: &dyn Fn(&Digit) -> isize, offset| {
            Layout::from_axes(digits.iter().map(|digit| (digit.size, stride(digit))), offset)
        };
        let places = layout(&|digit| digit.steps[word] as isize, start);
        let bits = self.graph.push(Op::Iota, &[], Type::new(DType::U32, 32));
        let mut shifts = self.view(layout(&|digit| digit.steps[bit] as isize, 0), bits);
        let words = match lookup {
            None => self.view(places, self.words),
            Some(Lookup { offset, moves, limits }) => {
                let indices = layout(&|digit| digit.index_stride, *offset);
                let more = self.view(indices.clone(), moves[bit]);
                shifts = self.binary(Binary::Add, shifts, more);
                let ty = Type::new(DType::U32, places.len());
                let gather =
                    Gather { layout: places, axes: vec![(DynamicAxis { stride: 1, limit: limits[word] }, indices)] };
                self.graph.push(Op::Gather(Box::new(gather)), &[self.words, moves[word]], ty)
            }
        };
        self.binary(Binary::RightShift, words, shifts)
    }

    fn view(&mut self, layout: Layout, source: Value) -> Value {
        let ty = self.graph.nodes[source].ty;
        if layout.is_identity(ty.len) {
            return source;
        }
        self.graph.push(Op::View(layout.coalesced()), &[source], Type::new(ty.dtype, layout.len()))
    }

    fn cast(&mut self, value: Value, dtype: DType) -> Value {
        let ty = self.graph.nodes[value].ty;
        if ty.dtype == dtype { value } else { self.graph.push(Op::Cast, &[value], Type::new(dtype, ty.len)) }
    }

    fn binary(&mut self, op: Binary, a: Value, b: Value) -> Value {
        self.graph.push(Op::Binary(op), &[a, b], self.graph.nodes[a].ty)
    }

    fn with(&mut self, op: Binary, value: Value, constant: i128) -> Value {
        let ty = self.graph.nodes[value].ty;
        let constant = self.graph.push(Op::Constant(Scalar::from_integer(constant, ty.dtype)), &[], ty);
        self.binary(op, value, constant)
    }
}
