//! Computes the values that are the same for every index, one scalar at a time.
//!
//! A kernel of one element, such as a loop's counter, has no others.

use excubecl_host::{Input, Output};
use fearless_simd::Level;

use crate::Operation;
use crate::plan::node::{Node, Op};
use crate::scalar::Number;

/// Leaves each node's bits in its word, with zeros above them.
///
/// # Safety
/// The nodes are uniform, and come from a verified kernel that the operands fit. There is a word for each.
pub unsafe fn evaluate(level: Level, nodes: &[Node], inputs: &[Input], outputs: &[Output], words: *mut u64) {
    for (id, node) in nodes.iter().enumerate() {
        let operands = &node.operands[..];
        // SAFETY: operands come before their readers, and verification bounds every access.
        unsafe {
            let operand = |at: usize| operands.get(at).map_or(0, |&id| *words.add(id));
            *words.add(id) = match node.op {
                Op::Constant(word) => word,
                Op::Load(ref view) => {
                    read(inputs[view.operand].as_ptr().add((view.offset + operand(0) as usize) * node.size), node.size)
                }
                Op::Store(ref view) => {
                    let target = outputs[view.operand].as_ptr().add((view.offset + operand(1) as usize) * node.size);
                    write(target, node.size, operand(0));
                    0
                }
                _ => compute(level, node, operand),
            };
        }
    }
}

/// The bits of a node that depends on its operands alone.
#[inline(always)]
fn compute(level: Level, node: &Node, operand: impl Fn(usize) -> u64) -> u64 {
    let operation = match node.op {
        Op::Cast(cast) | Op::Resize(cast) => return cast.of_scalar(level, operand(0)),
        Op::RoundTo(dtype) => return dtype.decode(dtype.encode(f32::from_word(operand(0)))).to_word(),
        Op::Convert(from, to) => Operation::Convert(from, to),
        Op::Select => Operation::Select,
        Op::Unary(op, lane) => Operation::Unary(op, lane),
        Op::Binary(op, lane) => Operation::Binary(op, lane),
        Op::Compare(op, lane) => Operation::Compare(op, lane),
        _ => unreachable!("{node:?} is not computed from scalars"),
    };
    operation.apply(level, [operand(0), operand(1), operand(2)])
}

#[inline(always)]
pub unsafe fn read(source: *const u8, size: usize) -> u64 {
    // SAFETY: it is an element of an operand, and operands are aligned to their elements.
    unsafe {
        match size {
            4 => source.cast::<u32>().read().into(),
            8 => source.cast::<u64>().read(),
            1 => source.read().into(),
            _ => source.cast::<u16>().read().into(),
        }
    }
}

#[inline(always)]
pub unsafe fn write(target: *mut u8, size: usize, word: u64) {
    // SAFETY: as in `read`.
    unsafe {
        match size {
            4 => target.cast::<u32>().write(word as u32),
            8 => target.cast::<u64>().write(word),
            1 => target.write(word as u8),
            _ => target.cast::<u16>().write(word as u16),
        }
    }
}
