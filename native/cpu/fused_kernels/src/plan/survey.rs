//! What kind of work a kernel's instructions are, which guides both its space and its chunks' size.

use excubecl_ir::{Fused, Instruction, Lane};

use crate::function::Function;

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
