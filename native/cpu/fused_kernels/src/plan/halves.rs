//! Finds the integer values that fit 16 bits whatever the data, as most work on bytes does. A vector holds twice as
//! many of those.

use excubecl_ir::{Binary, DType, Fused, Instruction, Lane, Register, Type, Unary};

use super::node::Domain;
use super::space::Space;
use crate::chain::TILE_BYTES;

/// Handing a value on to 32-bit lanes, through memory, costs what this many ops gain.
const OPS_PER_HANDOVER: usize = 3;

/// The least and greatest that a 32-bit lane can hold, read as signed. One of the 16-bit types holds both.
#[derive(Clone, Copy, Debug)]
pub struct Bounds(i64, i64);

impl Bounds {
    fn new(least: i64, greatest: i64) -> Option<Bounds> {
        let bounds = Bounds(least, greatest);
        (bounds.fits_signed() || (least >= 0 && greatest <= u16::MAX.into())).then_some(bounds)
    }

    fn fits_signed(self) -> bool {
        self.0 >= i16::MIN.into() && self.1 <= i16::MAX.into()
    }

    pub fn has_sign(self) -> bool {
        self.0 < 0
    }

    /// Whether 16 signed bits order its values as the lane does.
    fn is_ordered(self, lane: Lane) -> bool {
        self.fits_signed() && (lane == Lane::S32 || !self.has_sign())
    }

    pub fn as_shift(self) -> Option<u32> {
        (self.0 == self.1 && (0..16).contains(&self.0)).then_some(self.0 as u32)
    }
}

/// The bounds of each register that is to have 16-bit lanes, or is a scalar that those can use. Empty unless they pay.
pub fn find(fused: &Fused, space: &Space, inputs: &[Type], outputs: &[Type]) -> Vec<Option<Bounds>> {
    let run = space.chunk_len(if space.is_flat { 0 } else { space.split }..space.shape.len());
    if run < TILE_BYTES / 2 || !inputs.iter().any(|input| stored_bounds(input.dtype).is_some()) {
        return Vec::new();
    }
    let count = fused.instructions.len();
    let (mut bounds, mut is_computed) = (Vec::with_capacity(count), Vec::with_capacity(count));
    let (mut is_handed_over, mut ops) = (vec![false; count], 0);
    for ((instruction, lane), level) in fused.instructions.iter().zip(fused.levels()) {
        let own = match instruction {
            _ if !matches!(lane, Lane::S32 | Lane::U32) => None,
            Instruction::Load(access) => {
                let moving = access.lookups.iter().filter(|lookup| lookup.axis.stride != 0);
                let layouts = moving.map(|lookup| &lookup.layout).chain([&access.layout]);
                let domain = layouts.map(|layout| space.domain(&space.strides(layout))).max();
                stored_bounds(inputs[access.operand].dtype).filter(|_| domain != Some(Domain::Kept))
            }
            _ => computed_bounds(fused, instruction, *lane, &bounds),
        };
        is_computed.push(match *instruction {
            _ if own.is_none() || level == excubecl_ir::Level::Uniform => false,
            Instruction::Load(_) => false,
            Instruction::Convert(a) | Instruction::Bitcast(a) => is_computed[a],
            _ => {
                ops += 1;
                true
            }
        });
        if own.is_none() {
            instruction.operands().for_each(|operand| is_handed_over[operand] = is_computed[operand]);
        }
        bounds.push(own);
    }
    for store in fused.stores.iter().filter(|store| !outputs[store.access.operand].dtype.is_narrow()) {
        is_handed_over[store.value] = is_computed[store.value];
    }
    let handovers = is_handed_over.iter().filter(|&&is| is).count();
    if ops > OPS_PER_HANDOVER * handovers { bounds } else { Vec::new() }
}

fn stored_bounds(dtype: DType) -> Option<Bounds> {
    matches!(dtype, DType::U8 | DType::U16 | DType::S16).then(|| {
        let (least, greatest) = dtype.integer_range();
        Bounds(least as i64, greatest as i64)
    })
}

/// Only for the instructions that have a form on 16 bits.
fn computed_bounds(fused: &Fused, instruction: &Instruction, lane: Lane, known: &[Option<Bounds>]) -> Option<Bounds> {
    let ordered = |register: Register| known[register].filter(|own| own.is_ordered(fused.instructions[register].1));
    match *instruction {
        Instruction::Constant(scalar) => Bounds::new((scalar.0 as i32).into(), (scalar.0 as i32).into()),
        Instruction::Convert(a) | Instruction::Bitcast(a) => known[a],
        Instruction::Unary(Unary::Abs, a) => ordered(a).and_then(|a| Bounds::new(0, a.1.max(-a.0))),
        Instruction::Compare(_, a, b) => ordered(a).and(ordered(b)).and(Bounds::new(0, 1)),
        Instruction::Select(predicate, a, b) => {
            let (a, b) = known[predicate].and(known[a].zip(known[b]))?;
            Bounds::new(a.0.min(b.0), a.1.max(b.1))
        }
        Instruction::Binary(op, a, b) => binary_bounds(op, lane, known[a]?, known[b]?),
        _ => None,
    }
}

fn binary_bounds(op: Binary, lane: Lane, a: Bounds, b: Bounds) -> Option<Bounds> {
    let are_ordered = a.is_ordered(lane) && b.is_ordered(lane);
    match op {
        Binary::Add => Bounds::new(a.0 + b.0, a.1 + b.1),
        Binary::Subtract => Bounds::new(a.0 - b.1, a.1 - b.0),
        Binary::Multiply => {
            let corners = [a.0 * b.0, a.0 * b.1, a.1 * b.0, a.1 * b.1];
            Bounds::new(corners.into_iter().min()?, corners.into_iter().max()?)
        }
        Binary::Min if are_ordered => Bounds::new(a.0.min(b.0), a.1.min(b.1)),
        Binary::Max if are_ordered => Bounds::new(a.0.max(b.0), a.1.max(b.1)),
        Binary::BitwiseAnd => Bounds::new(0, [a, b].iter().filter(|own| !own.has_sign()).map(|own| own.1).min()?),
        Binary::BitwiseOr | Binary::BitwiseXor if !a.has_sign() && !b.has_sign() => {
            Bounds::new(0, (a.1.max(b.1) as u64 + 1).next_power_of_two() as i64 - 1)
        }
        Binary::LeftShift => Bounds::new(a.0 << b.as_shift()?, a.1 << b.as_shift()?),
        Binary::RightShift if lane == Lane::S32 || !a.has_sign() => {
            Bounds::new(a.0 >> b.as_shift()?, a.1 >> b.as_shift()?)
        }
        _ => None,
    }
}
