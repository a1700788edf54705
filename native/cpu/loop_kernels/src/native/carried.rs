//! Finds the floats that an innermost loop hands from trip to trip, so that they can stay in registers.
//!
//! A float that goes through the frame reaches the next trip about ten cycles later, which is more than a short
//! recurrence takes. The frame still gets every store, so the loop may end or pause as before.

use std::collections::{BTreeMap, BTreeSet};

use excubecl_ir::DType;

use crate::code::{Code, Element, FRAME, Op};

/// More would only be spilled.
const MAX_CELLS: usize = 16;

pub struct Carried {
    /// The index of the op that jumps back.
    pub last: usize,
    pub cells: Vec<Element>,
}

/// By the index of each such loop's label. Nothing jumps into one from outside, except to that label.
pub fn find(code: &Code) -> BTreeMap<usize, Carried> {
    let (mut loops, mut labels) = (BTreeMap::new(), vec![None; code.label_count]);
    // Every earlier loop, and every launch, ends before this.
    let mut after_stop = 0;
    for (at, op) in code.ops.iter().enumerate() {
        match *op {
            Op::Label(label) => labels[label as usize] = Some(at),
            Op::Stop(_) => after_stop = at,
            Op::JumpIfZero(_, label) if let Some(top) = labels[label as usize].filter(|&top| top >= after_stop) => {
                loops.insert(top, Carried { last: at, cells: cells_of(&code.ops[top..at]) });
            }
            _ => {}
        }
    }
    // The compiler writes no such jump, but a file may.
    for (at, op) in code.ops.iter().enumerate() {
        if let Op::Jump(label) | Op::JumpIfZero(_, label) = *op
            && let Some(target) = labels[label as usize]
            && let Some((&top, carried)) = loops.range_mut(..target).next_back()
            && target <= carried.last
            && !(top..=carried.last).contains(&at)
        {
            carried.cells.clear();
        }
    }
    loops
}

fn cells_of(ops: &[Op]) -> Vec<Element> {
    let is_cell = |at: &Element| at.address == FRAME && matches!(at.dtype, DType::F32 | DType::F64);
    let (mut stored, mut loaded) = (BTreeSet::new(), BTreeMap::new());
    for op in ops {
        match op {
            // An address in the frame that is computed could be any cell's.
            Op::Compute { operands, .. } if operands.contains(&FRAME) => return vec![],
            Op::Load { at, .. } if is_cell(at) => _ = loaded.insert(at.offset, *at),
            Op::Store { at, .. } if is_cell(at) => _ = stored.insert(at.offset),
            _ => {}
        }
    }
    loaded.into_values().filter(|cell| stored.contains(&cell.offset)).take(MAX_CELLS).collect()
}
