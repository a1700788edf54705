//! Finds values that are one another a few columns apart, as the column sums of a separable stencil are.
//!
//! The leftmost is computed first, on a chunk that is wider by a *halo*, and the others read it where it lies.

use std::cmp::Reverse;
use std::collections::HashMap;

use excubecl_ir::{Access, Binary, Fused, Instruction, Lane, Layout, Register, Unary};

use super::space::{Orientation, Space};
use super::unroll::with_operands;

/// Shorter rows would spend more on a second pass than it saves.
const MIN_COLUMNS: usize = 128;
/// A division or a function counts as this many quick ops.
const SLOW_WORK: usize = 6;

#[derive(Default)]
pub struct Shifts {
    /// The greatest shift. Every value that is shared is also needed this far on, so its halo is in bounds.
    pub halo: usize,
    /// For each register, the one that it is a shift of, and by how many columns. Empty if there is no halo.
    pub sources: Vec<Option<(Register, usize)>>,
}

/// Registers of one class differ only in their position along a row.
#[derive(Clone, Copy)]
struct Pattern {
    /// The first register of its class, which comes after those of its operands' classes.
    class: Register,
    /// That of its first load. `None` if it stands still along a row.
    position: Option<isize>,
    /// The loads and ops that it takes.
    work: usize,
}

pub fn find(fused: &Fused, space: &Space) -> Shifts {
    let columns = space.chunk.last().copied().unwrap_or(0);
    let has_plain_rows = space.split + 1 == space.shape.len() && (space.split == 0 || !space.is_flat);
    let operands = || fused.loads().map(|access| access.operand);
    let reads_twice = operands().max().is_some_and(|last| operands().count() > last + 1);
    if space.orientation != Orientation::Map || !has_plain_rows || columns < MIN_COLUMNS || !reads_twice {
        return Shifts::default();
    }
    let patterns = patterns(fused, space);
    let mut order: Vec<Register> = (0..patterns.len()).collect();
    excubecl_ir::sort_indices(&mut order, |at| (Reverse(patterns[at].class), patterns[at].position));
    let mut is_needed = vec![false; patterns.len()];
    fused.stores.iter().for_each(|store| is_needed[store.value] = true);

    let mut shifts = Shifts { halo: 0, sources: vec![None; patterns.len()] };
    let distance =
        |a: Register, b: Register| patterns[a].position.unwrap_or(0).abs_diff(patterns[b].position.unwrap_or(0));
    for class in order.chunk_by(|&a, &b| patterns[a].class == patterns[b].class) {
        let needed: Vec<Register> = class.iter().copied().filter(|&register| is_needed[register]).collect();
        let mut rest = &needed[..];
        while let Some(&first) = rest.first() {
            let near;
            (near, rest) = rest.split_at(rest.partition_point(|&other| distance(first, other) <= columns / 4));
            let span = distance(first, near[near.len() - 1]);
            // Sharing costs a store, a load for each use, and a pass.
            let pays = (near.len() - 1).saturating_mul(patterns[first].work) > near.len() + 4;
            let is_shared = pays && span > 0 && (shifts.halo == 0 || shifts.halo == span);
            for &register in near {
                if is_shared {
                    (shifts.halo, shifts.sources[register]) = (span, Some((first, distance(first, register))));
                } else {
                    fused.instructions[register].0.operands().for_each(|operand| is_needed[operand] = true);
                }
            }
        }
    }
    if shifts.halo > 0 { shifts } else { Shifts::default() }
}

fn patterns(fused: &Fused, space: &Space) -> Vec<Pattern> {
    let step = |layout: &Layout| space.strides(layout)[space.split];
    let mut classes = HashMap::new();
    let mut patterns: Vec<Pattern> = Vec::with_capacity(fused.instructions.len());
    for (register, (instruction, lane)) in fused.instructions.iter().enumerate() {
        let mut position = instruction.operands().find_map(|operand| patterns[operand].position);
        let form = match *instruction {
            Instruction::Constant(_) => None,
            Instruction::Load(ref access) if access.layouts().all(|layout| step(layout) == 0) => None,
            Instruction::Load(ref access)
                if step(&access.layout) == 1 && access.lookups.iter().all(|lookup| step(&lookup.layout) == 0) =>
            {
                position = Some(access.layout.offset as isize);
                let layout = Layout { offset: 0, ..access.layout.clone() };
                Some(Instruction::Load(Access { layout, ..access.clone() }))
            }
            // It has a class to itself, so nothing that reads it is a shift of anything else.
            Instruction::Load(_) | Instruction::Position(_) => {
                position = Some(0);
                None
            }
            _ => Some(with_operands(instruction, &|operand| patterns[operand].class)),
        };
        let own_work = if is_quick(instruction, *lane) { 1 } else { SLOW_WORK };
        let (mut distances, mut work) = ([0; 3], position.map_or(0, |_| own_work));
        for (distance, operand) in distances.iter_mut().zip(instruction.operands()) {
            *distance = patterns[operand].position.zip(position).map_or(0, |(theirs, own)| theirs - own);
            work = work.saturating_add(patterns[operand].work);
        }
        let class = form.map_or(register, |form| *classes.entry((form, *lane, distances)).or_insert(register));
        patterns.push(Pattern { class, position, work });
    }
    patterns
}

fn is_quick(instruction: &Instruction, lane: Lane) -> bool {
    match *instruction {
        Instruction::Unary(op, _) => !lane.is_float() || matches!(op, Unary::Abs | Unary::Negate),
        Instruction::Binary(op, ..) => !matches!(op, Binary::Divide | Binary::Remainder | Binary::Pow | Binary::Atan2),
        _ => true,
    }
}
