//! What kind of work a kernel's instructions are, which guides both its space and its chunks' size.

use excubecl_ir::{Access, Fused, Instruction, Lane};

use crate::function::Function;

/// As in a pixel, or a point in space.
pub const MAX_CHANNELS: usize = 4;

/// Whether it is elementwise work that picks, spreads or reorders the channels of an input.
pub fn rearranges_channels(fused: &Fused) -> bool {
    let is_few = |count: usize| (2..=MAX_CHANNELS).contains(&count);
    let rearranges = |Access { layout, .. }: &Access| {
        let has_channels = layout.axes().last().is_some_and(|(len, step)| is_few(len) || is_few(step.unsigned_abs()));
        has_channels && layout.distinct_len() > MAX_CHANNELS && !layout.is_contiguous()
    };
    !fused.reduced.contains(&true) && fused.loads().any(rearranges)
}

/// Whether it only moves elements, and so needs no slot.
pub fn is_copy(fused: &Fused) -> bool {
    matches!(fused.instructions[..], [(Instruction::Load(_), _)])
}

/// The ops besides loads and constants, if each is a few instructions of the processor's.
pub fn quick_op_count(fused: &Fused) -> Option<usize> {
    let count = |(instruction, lane): &(Instruction, Lane)| match *instruction {
        Instruction::Load(_) | Instruction::Constant(_) => Some(0),
        Instruction::Binary(op, ..) => (!Function::Binary(op, *lane).is_approximated()).then_some(1),
        Instruction::Unary(op, _) => (!Function::Unary(op, *lane).is_approximated()).then_some(1),
        Instruction::Compare(..) | Instruction::Select(..) | Instruction::Convert(_) => Some(1),
        _ => None,
    };
    fused.instructions.iter().map(count).sum()
}
