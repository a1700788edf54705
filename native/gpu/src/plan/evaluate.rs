//! Evaluates a fused kernel's instructions at one index, or at four neighbours along one axis.
//!
//! A shader's compiler may fuse and reorder float arithmetic, and differently in each shader that computes a value.
//! So every float result is made opaque, and no rewrite reaches from one instruction into the next.

use std::ops::Range;

use excubecl_ir::{Access, Binary, DType, Fused, Instruction, Lane, Layout, Lookup, Reduction, Register, Store};
use smallvec::smallvec;

use super::frame::{Buffer, Frame, Lanes, Mode};
use super::nans;
use crate::shader::{Recorder, Value};

/// A copy serves a nested block, and sees all that was evaluated outside it.
#[derive(Clone)]
pub struct Evaluator<'a, 'k> {
    frame: &'a Frame<'a>,
    fused: &'k Fused,
    /// For each register, whether it is read other than as the term of a sum.
    is_seen: Vec<bool>,
    /// 1, or 4 along `vector_axis`.
    width: usize,
    vector_axis: usize,
    /// No layout that is read moves along an axis that has none yet.
    coordinates: Vec<Option<Value<'a>>>,
    /// A single element stands for all the neighbours.
    values: Vec<Option<Lanes<'a>>>,
    positions: Vec<(&'k Layout, Value<'a>)>,
}

/// The `flat`th index of a shape.
pub fn coordinates<'a>(code: &'a Recorder, shape: &[usize], mut flat: Value<'a>) -> Vec<Value<'a>> {
    let mut coordinates = vec![flat; shape.len()];
    for axis in (1..shape.len()).rev() {
        (flat, coordinates[axis]) = flat.div_rem(code.count(shape[axis]));
        coordinates[0] = flat;
    }
    coordinates
}

/// [`Layout::position`]
pub fn position<'a>(code: &'a Recorder, layout: &Layout, flat: Value<'a>) -> Value<'a> {
    position_at(code, layout, coordinates(code, &layout.shape, flat).into_iter().map(Some))
}

fn position_at<'a>(code: &'a Recorder, layout: &Layout, index: impl Iterator<Item = Option<Value<'a>>>) -> Value<'a> {
    let steps = index.zip(&layout.strides).filter_map(|(at, &stride)| Some(at? * code.word(stride as u32)));
    steps.fold(code.word(layout.offset as u32), |position, step| position + step)
}

/// The elements that an access may touch.
pub fn extent(layout: &Layout, lookups: &[Lookup]) -> Range<usize> {
    layout.with_dynamic(lookups.iter().map(|lookup| lookup.axis)).extent().expect("the kernel was verified")
}

/// Whether four neighbours along `axis` always make up one whole vector of the operand.
pub fn is_vector(layout: &Layout, lookups: &[Lookup], axis: usize) -> bool {
    let is_aligned = |(at, stride): (usize, &isize)| if at == axis { *stride == 1 } else { stride % 4 == 0 };
    layout.offset.is_multiple_of(4)
        && layout.strides.iter().enumerate().all(is_aligned)
        && lookups.iter().all(|lookup| lookup.layout.strides[axis] == 0 && lookup.axis.stride.is_multiple_of(4))
}

/// `at` of several elements, or the only one.
pub fn lane<'a>(lanes: &Lanes<'a>, at: usize) -> Value<'a> {
    lanes[at.min(lanes.len() - 1)]
}

impl<'a, 'k> Evaluator<'a, 'k> {
    pub fn new(frame: &'a Frame<'a>, fused: &'k Fused, width: usize, vector_axis: usize) -> Self {
        let (coordinates, values) = (vec![None; fused.shape.len()], vec![None; fused.instructions.len()]);
        Evaluator { frame, fused, is_seen: seen(fused), width, vector_axis, coordinates, values, positions: Vec::new() }
    }

    /// Goes to the `flat`th index of these axes.
    pub fn locate(&mut self, axes: Range<usize>, flat: Value<'a>) {
        let index = coordinates(self.frame, &self.fused.shape[axes.clone()], flat);
        axes.zip(index).for_each(|(axis, at)| self.coordinates[axis] = Some(at));
    }

    /// Gives the value of a product or a reduction.
    pub fn define(&mut self, register: Register, value: Lanes<'a>) {
        self.values[register] = Some(sealed(value));
    }

    pub fn value(&mut self, register: Register) -> Lanes<'a> {
        self.evaluate([register], |_| true);
        self.known(register).clone()
    }

    /// Evaluates what `roots` depend on and is not yet known, as far as `is_ready` allows.
    pub fn evaluate(&mut self, roots: impl IntoIterator<Item = Register>, is_ready: impl Fn(Register) -> bool) {
        let instructions = &self.fused.instructions;
        let mut needed = vec![false; instructions.len()];
        roots.into_iter().for_each(|root| needed[root] = true);
        for register in (0..instructions.len()).rev() {
            needed[register] &= self.values[register].is_none();
            if needed[register] {
                match self.rounding(register) {
                    Some((_, unrounded)) => needed[unrounded] = true,
                    None => instructions[register].0.operands().for_each(|operand| needed[operand] = true),
                }
            }
        }
        for register in (0..instructions.len()).filter(|&register| needed[register] && is_ready(register)) {
            self.values[register] = Some(self.register(register));
        }
    }

    pub fn store(&mut self, Store { value, access }: &'k Store) {
        let values = self.value(*value);
        let (buffer, positions, width) = self.reach(access.operand, &access.layout, &access.lookups, Mode::Write);
        for (first, &position) in positions.iter().enumerate() {
            buffer.store(position, &(first..first + width).map(|at| lane(&values, at)).collect::<Lanes>());
        }
    }

    fn known(&self, register: Register) -> &Lanes<'a> {
        self.values[register].as_ref().expect("operands come first")
    }

    /// The type and the operand, if this register decodes what was just encoded.
    fn rounding(&self, register: Register) -> Option<(DType, Register)> {
        let Instruction::Decode(dtype, code) = self.fused.instructions[register].0 else { return None };
        match self.fused.instructions[code].0 {
            Instruction::Encode(encoded, unrounded) if encoded == dtype => Some((dtype, unrounded)),
            _ => None,
        }
    }

    fn register(&mut self, register: Register) -> Lanes<'a> {
        if let Some((dtype, unrounded)) = self.rounding(register) {
            return self.known(unrounded).iter().map(|value| value.rounded_to(dtype)).collect();
        }
        let (instruction, lane) = &self.fused.instructions[register];
        let values = self.instruction(instruction, *lane);
        match instruction {
            // A sum of products keeps its multiply-adds.
            Instruction::Binary(Binary::Multiply, ..) if !self.is_seen[register] => values,
            Instruction::Unary(..) | Instruction::Binary(..) => sealed(values),
            _ => values,
        }
    }

    fn instruction(&mut self, instruction: &'k Instruction, result: Lane) -> Lanes<'a> {
        match instruction {
            Instruction::Constant(scalar) => smallvec![self.frame.constant(*scalar, result)],
            Instruction::Load(Access { operand, layout, lookups }) => self.load(*operand, layout, lookups),
            Instruction::Position(layout) => {
                self.frame.require(result == Lane::U32 || u32::try_from(extent(layout, &[]).end).is_ok());
                self.positions(layout, self.width).iter().map(|position| position.convert(result)).collect()
            }
            &Instruction::Binary(op, a, b) if result == Lane::F32 && !self.frame.limits().nans => {
                let (a, b) = (self.known(a), self.known(b));
                let operands = (0..a.len().max(b.len())).map(|at| (lane(a, at), lane(b, at)));
                operands.map(|(a, b)| nans::mended(a.binary(op, b), op, a, b)).collect()
            }
            _ => {
                let width = instruction.operands().map(|operand| self.known(operand).len()).max().unwrap_or(1);
                (0..width).map(|at| apply(instruction, result, |operand| lane(self.known(operand), at))).collect()
            }
        }
    }

    fn load(&mut self, operand: usize, layout: &'k Layout, lookups: &'k [Lookup]) -> Lanes<'a> {
        let (buffer, positions, _) = self.reach(operand, layout, lookups, Mode::Read);
        positions.iter().flat_map(|&position| buffer.load(position)).collect()
    }

    /// The operand, the positions to visit in it, and how many elements lie at each.
    fn reach(
        &mut self,
        operand: usize,
        layout: &'k Layout,
        lookups: &'k [Lookup],
        mode: Mode,
    ) -> (Buffer<'a>, Lanes<'a>, usize) {
        let width = if is_vector(layout, lookups, self.vector_axis) { self.width } else { 1 };
        let mut positions = self.positions(layout, self.width / width);
        for Lookup { input, layout, axis } in lookups {
            let (limit, stride) = (self.frame.count(axis.limit), self.frame.word(axis.stride as u32));
            let steps: Lanes = self.load(*input, layout, &[]).iter().map(|&at| clamp(at, limit) * stride).collect();
            positions =
                (0..positions.len().max(steps.len())).map(|at| lane(&positions, at) + lane(&steps, at)).collect();
        }
        (self.frame.buffer(operand, extent(layout, lookups), width, mode), positions, width)
    }

    /// Those of the first `count` neighbours.
    fn positions(&mut self, layout: &'k Layout, count: usize) -> Lanes<'a> {
        let known = self.positions.iter().find(|(other, _)| *other == layout).map(|&(_, position)| position);
        let first = known.unwrap_or_else(|| position_at(self.frame, layout, self.coordinates.iter().copied()));
        self.positions.extend(known.is_none().then_some((layout, first)));
        match layout.strides[self.vector_axis] {
            stride if stride != 0 && count > 1 => {
                let stride = self.frame.word(stride as u32);
                (0..count).map(|at| first + stride * at).collect()
            }
            _ => smallvec![first],
        }
    }
}

fn seen(fused: &Fused) -> Vec<bool> {
    let mut is_seen = vec![false; fused.instructions.len()];
    let readers =
        fused.instructions.iter().filter(|(reader, _)| !matches!(reader, Instruction::Reduce(Reduction::Sum, _)));
    let read = readers.flat_map(|(reader, _)| reader.operands()).chain(fused.stores.iter().map(|store| store.value));
    read.for_each(|register| is_seen[register] = true);
    is_seen
}

/// Only f32 has arithmetic that a rewrite can change.
fn sealed(values: Lanes) -> Lanes {
    values.into_iter().map(|value| if value.lane == Lane::F32 { value.opaque() } else { value }).collect()
}

fn apply<'a>(instruction: &Instruction, result: Lane, of: impl Fn(Register) -> Value<'a>) -> Value<'a> {
    match *instruction {
        Instruction::Unary(op, a) => of(a).unary(op),
        Instruction::Binary(op, a, b) => of(a).binary(op, of(b)),
        Instruction::Compare(op, a, b) => of(a).compare(op, of(b)).select(1, 0),
        Instruction::Select(predicate, a, b) => of(predicate).equals(0).select(of(b), of(a)),
        Instruction::Convert(a) => of(a).convert(result),
        Instruction::Bitcast(a) => of(a).opaque().bitcast(result),
        Instruction::Encode(dtype, a) => of(a).encode(dtype),
        Instruction::Decode(dtype, a) => of(a).decode(dtype),
        _ => unreachable!("products and reductions are defined by their planners"),
    }
}

/// An integer of any lane, held to `0..=limit`.
fn clamp<'a>(index: Value<'a>, limit: Value<'a>) -> Value<'a> {
    let words = index.words();
    let (low, top) = (words[0].min(limit), words[words.len() - 1]);
    let unsigned = if words.len() == 1 { low } else { top.equals(0).select(low, limit) };
    if index.lane.dtype().is_signed_integer() { top.less(1 << 31).select(unsigned, 0) } else { unsigned }
}
