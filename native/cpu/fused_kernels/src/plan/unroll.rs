//! Writes out a kernel's short axes, where it reduces a few terms and reads its operands again for each result: a
//! colour matrix, or the distances between points of a few coordinates.
//!
//! What is left is elementwise work on long rows, which sums in registers and parts each pixel only once.

use excubecl_ir::{Access, Dims, Fused, Instruction, Lane, Layout, Reduction, Register, Store};

use super::survey::MAX_CHANNELS;

const MAX_TERMS: usize = 8;
/// A smaller kernel would not repay its longer plan.
const MIN_ELEMENTS: usize = 32 << 10;
const MIN_COLUMNS: usize = 256;
const MAX_INSTRUCTIONS: usize = 256;

/// A bit for each of the short axes.
type Varies = u32;

pub fn unroll(fused: &Fused) -> Option<Fused> {
    ((2..=MAX_TERMS).contains(&fused.row_len()) && fused.element_count() >= MIN_ELEMENTS).then_some(())?;
    let is_short = |&axis: &usize| fused.reduced[axis] || fused.shape[axis] <= MAX_CHANNELS;
    let (short, long): (Dims, Dims) = (0..fused.shape.len()).partition(is_short);
    let count: usize = short.iter().map(|&axis| fused.shape[axis]).product();
    let is_read_again = |Access { layout, .. }: &Access| {
        let is_repeated = (0..layout.rank()).any(|axis| layout.strides[axis] == 0 && !fused.reduced[axis]);
        let has_terms_inside = short.iter().any(|&axis| fused.reduced[axis] && layout.strides[axis] == 1);
        is_repeated && has_terms_inside && long.last().is_some_and(|&axis| layout.strides[axis] != 0)
    };
    let mut accesses = fused.loads().chain(fused.stores.iter().map(|store| &store.access));
    let fits = fused.shape[*long.last()?] >= MIN_COLUMNS
        && count.saturating_mul(fused.instructions.len()) <= MAX_INSTRUCTIONS
        && fused.loads().any(is_read_again)
        && accesses.all(|access| access.lookups.is_empty());
    fits.then(|| {
        let shape: Dims = long.iter().map(|&axis| fused.shape[axis]).collect();
        let result = Fused { reduced: vec![false; shape.len()], shape, instructions: Vec::new(), stores: Vec::new() };
        Unrolling { fused, short, long, count, result, copies: Vec::new() }.finish()
    })
}

/// A *copy* is one index on each short axis, counted with the last fastest.
struct Unrolling<'a> {
    fused: &'a Fused,
    short: Dims,
    long: Dims,
    count: usize,
    result: Fused,
    /// For each register, the axes that it varies with, and its new register in each copy.
    copies: Vec<(Varies, Vec<Register>)>,
}

impl Unrolling<'_> {
    fn finish(mut self) -> Fused {
        let reduced = self.axes_where(|axis| self.fused.reduced[axis]);
        for (instruction, lane) in &self.fused.instructions {
            let of_operands = instruction.operands().fold(0, |varies, operand| varies | self.copies[operand].0);
            let varies = match instruction {
                Instruction::Load(Access { layout, .. }) | Instruction::Position(layout) => self.moving(layout),
                Instruction::Reduce(..) => of_operands & !reduced,
                _ => of_operands,
            };
            let mut registers = Vec::with_capacity(self.count);
            for copy in 0..self.count {
                let register = match (registers.get(self.first_like(copy, varies)), instruction) {
                    (Some(&known), _) => known,
                    (None, &Instruction::Reduce(op, terms)) => self.reduce(op, terms, *lane, copy, !reduced),
                    (None, _) => self.push(self.in_copy(instruction, copy), *lane),
                };
                registers.push(register);
            }
            self.copies.push((varies, registers));
        }
        for Store { value, access } in &self.fused.stores {
            for copy in 0..self.count {
                if self.first_like(copy, self.moving(&access.layout)) == copy {
                    let access = Access { layout: self.layout(&access.layout, copy), ..access.clone() };
                    self.result.stores.push(Store { value: self.copies[*value].1[copy], access });
                }
            }
        }
        self.result
    }

    fn push(&mut self, instruction: Instruction, lane: Lane) -> Register {
        self.result.instructions.push((instruction, lane));
        self.result.instructions.len() - 1
    }

    /// Combines the terms of the copies that agree with this one on the kept axes.
    fn reduce(&mut self, op: Reduction, terms: Register, lane: Lane, copy: usize, kept: Varies) -> Register {
        let mut total = self.push(Instruction::Constant(op.identity(lane.dtype())), lane);
        for other in 0..self.count {
            if self.first_like(other, kept) == self.first_like(copy, kept) {
                total = self.push(Instruction::Binary(op.binary(), total, self.copies[terms].1[other]), lane);
            }
        }
        total
    }

    fn in_copy(&self, instruction: &Instruction, copy: usize) -> Instruction {
        match instruction {
            Instruction::Load(access) => {
                Instruction::Load(Access { layout: self.layout(&access.layout, copy), ..access.clone() })
            }
            Instruction::Position(layout) => Instruction::Position(self.layout(layout, copy)),
            _ => with_operands(instruction, &|operand| self.copies[operand].1[copy]),
        }
    }

    fn layout(&self, layout: &Layout, copy: usize) -> Layout {
        let moved: isize =
            self.indices(copy).map(|(at, index, _)| index as isize * layout.strides[self.short[at]]).sum();
        Layout { offset: layout.offset.wrapping_add_signed(moved), ..layout.select(self.long.iter().copied()) }
    }

    /// For each short axis: its place among them, the copy's index on it, and the copies from one index to the next.
    fn indices(&self, copy: usize) -> impl Iterator<Item = (usize, usize, usize)> {
        let mut step = self.count;
        self.short.iter().enumerate().map(move |(at, &axis)| {
            step /= self.fused.shape[axis];
            (at, copy / step % self.fused.shape[axis], step)
        })
    }

    /// The first copy that agrees with this one on these axes.
    fn first_like(&self, copy: usize, axes: Varies) -> usize {
        self.indices(copy).filter(|(at, ..)| axes >> at & 1 == 1).map(|(_, index, step)| index * step).sum()
    }

    fn moving(&self, layout: &Layout) -> Varies {
        self.axes_where(|axis| layout.strides[axis] != 0)
    }

    fn axes_where(&self, holds: impl Fn(usize) -> bool) -> Varies {
        self.short.iter().enumerate().map(|(at, &axis)| Varies::from(holds(axis)) << at).sum()
    }
}

/// The same op on other registers.
pub fn with_operands(instruction: &Instruction, new: &dyn Fn(Register) -> Register) -> Instruction {
    use Instruction::*;
    match *instruction {
        Constant(_) | Load(_) | Position(_) | Product => instruction.clone(),
        Unary(op, a) => Unary(op, new(a)),
        Binary(op, a, b) => Binary(op, new(a), new(b)),
        Compare(op, a, b) => Compare(op, new(a), new(b)),
        Select(a, b, c) => Select(new(a), new(b), new(c)),
        Convert(a) => Convert(new(a)),
        Bitcast(a) => Bitcast(new(a)),
        Encode(dtype, a) => Encode(dtype, new(a)),
        Decode(dtype, a) => Decode(dtype, new(a)),
        Reduce(op, a) => Reduce(op, new(a)),
    }
}
