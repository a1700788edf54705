//! Lowers the instructions that have 16-bit lanes.
//!
//! Each also gets a node that widens it, which is dropped unless something reads it.

use excubecl_ir::{Binary, DType, Instruction, Lane, Register};

use super::Lowering;
use crate::plan::node::{Cast, Domain, Half, Id, Op};

impl Lowering<'_> {
    /// The register's node on 16 bits, if it has one. `id` is its node on 32.
    pub(super) fn half(&mut self, register: Register, id: Id) -> Option<Id> {
        self.bounds.get(register).copied()??;
        if self.nodes[id].domain == Domain::Uniform {
            let [low, both] = [0xffff, 0x1_0001].map(|word| self.constant(word, Lane::U32));
            let low = self.binary(Binary::BitwiseAnd, Lane::U32, id, low);
            return Some(self.binary(Binary::Multiply, Lane::U32, low, both));
        }
        let (half, operands) = match self.fused.instructions[register].0 {
            Instruction::Load(_) => match self.nodes[id].operands[0] {
                stored if self.nodes[stored].size == 2 => return Some(stored),
                stored => (Half::FromBytes, vec![stored]),
            },
            Instruction::Convert(a) | Instruction::Bitcast(a) => return self.halves[a],
            Instruction::Unary(_, a) => (Half::Abs, vec![self.halves[a]?]),
            Instruction::Binary(op, a, b) => self.half_binary(op, a, b)?,
            Instruction::Compare(op, a, b) => (Half::Compare(op), vec![self.halves[a]?, self.halves[b]?]),
            Instruction::Select(a, b, c) => (Half::Select, vec![self.halves[a]?, self.halves[b]?, self.halves[c]?]),
            _ => return None,
        };
        Some(self.push(Op::Half(half), &operands, 2, Domain::Element))
    }

    fn half_binary(&mut self, op: Binary, first: Register, second: Register) -> Option<(Half, Vec<Id>)> {
        let (a, b) = (self.halves[first]?, self.halves[second]?);
        let with_bytes = |half: Half, x: Id, other: Id| {
            let fits = matches!(self.nodes[other].op, Op::Half(Half::FromBytes));
            (fits && self.nodes[x].domain == Domain::Element).then(|| (half, vec![x, self.nodes[other].operands[0]]))
        };
        let special = match op {
            Binary::Add => [(a, b, second), (b, a, first)].into_iter().find_map(|(x, other, register)| {
                with_bytes(Half::AddBytes, x, other)
                    .or_else(|| self.scaled_sum(x, other).filter(|_| self.reads[register] == 1))
            }),
            Binary::Subtract => with_bytes(Half::SubtractBytes, a, b),
            Binary::LeftShift | Binary::RightShift => {
                let (count, is_signed) = (self.bounds[second]?.as_shift()?, self.bounds[first]?.has_sign());
                // The count is known, though it may not be a constant.
                let (half, word) = match op {
                    Binary::LeftShift => (Half::Binary(Binary::Multiply), 0x1_0001 << count),
                    _ => (Half::ShiftRight { is_signed }, count.into()),
                };
                Some((half, vec![a, self.constant(word, Lane::U32)]))
            }
            _ => None,
        };
        special.or(Some((Half::Binary(op), vec![a, b])))
    }

    /// Adds the term to `x` in one op, if it is the sum of two values times a uniform one.
    fn scaled_sum(&self, x: Id, term: Id) -> Option<(Half, Vec<Id>)> {
        let parts = |id: Id| match (&self.nodes[id].op, &self.nodes[id].operands[..]) {
            (&Op::Half(op), &[a, b]) => Some((op, a, b)),
            _ => None,
        };
        let is_uniform = |id: Id| self.nodes[id].domain == Domain::Uniform;
        let (Half::Binary(Binary::Multiply), a, b) = parts(term)? else { return None };
        let (sum, scale) = if is_uniform(a) { (b, a) } else { (a, b) };
        let (of_bytes, a, b) = match parts(sum).filter(|_| is_uniform(scale))? {
            (Half::Binary(Binary::Add), a, b) if !is_uniform(a) && !is_uniform(b) => (false, a, b),
            (Half::AddBytes, a, b) if matches!(self.nodes[a].op, Op::Half(Half::FromBytes)) => {
                (true, self.nodes[a].operands[0], b)
            }
            _ => return None,
        };
        Some((Half::AddScaledSum { of_bytes }, vec![x, a, b, scale]))
    }

    /// Whether the node on 16 bits is the result of work there, so that 32-bit lanes do best to read it.
    pub(super) fn is_computed(&self, half: Id) -> bool {
        matches!(self.nodes[half].op, Op::Half(op) if op != Half::FromBytes)
            || matches!(self.nodes[half].op, Op::Shifted(_))
    }

    pub(super) fn widen_half(&mut self, register: Register, half: Id) -> Id {
        let has_sign = self.bounds[register].is_some_and(|bounds| bounds.has_sign());
        self.resize(half, Cast::Widen(if has_sign { DType::S16 } else { DType::U16 }), 4, true)
    }

    /// The register as an element of `dtype`, if that comes straight from 16 bits.
    pub(super) fn narrow_half(&mut self, register: Register, dtype: DType) -> Option<Id> {
        let half = self.halves[register].filter(|&half| self.is_computed(half))?;
        match (dtype, &self.fused.instructions[register].0) {
            (DType::U16 | DType::S16, _) => Some(half),
            (DType::U8 | DType::S8, instruction) => {
                // Narrowing wraps anyway.
                let unwrapped = match *instruction {
                    Instruction::Binary(Binary::BitwiseAnd, a, mask)
                        if matches!(self.nodes[self.ids[mask]].op, Op::Constant(0xff))
                            && !self.is_shifted(register) =>
                    {
                        self.halves[a]?
                    }
                    _ => half,
                };
                Some(self.push(Op::Half(Half::ToBytes), &[unwrapped], 1, Domain::Element))
            }
            _ => None,
        }
    }
}
