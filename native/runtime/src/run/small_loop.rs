//! Finds the loops that can run in a frame, and lays their values out.

use std::ops::Range;

use excubecl_cpu::TILE_BYTES;
use excubecl_ir::{Program, Slot, Step};
use rustc_hash::FxHashMap;

/// Copying a larger value each time round would cost more than moving its buffer.
const MAX_COPIED_BYTES: usize = 8 << 10;

/// These bound the cost of entering a frame, which is paid again after every pause. An instruction takes up to
/// 250 ns to record. The limit on steps also keeps the search for small loops linear.
const MAX_FRAME_BYTES: usize = 128 << 10;
const MAX_STEPS: usize = 512;
const MAX_INSTRUCTIONS: usize = 4096;

/// A cache line, as for any buffer.
const ALIGNMENT: usize = 64;

/// A loop of a CPU program that has no callback, and fills and empties only small slots.
pub struct SmallLoop {
    pub steps: Range<usize>,
    /// Where in the frame each such slot lies. The [`TILE_BYTES`] after it are its own too, for kernels to read.
    pub(super) places: FxHashMap<Slot, Range<usize>>,
    /// Slots that it only writes into, and which stay where they are.
    pub(super) updated: Vec<Slot>,
    pub(super) size: usize,
}

impl SmallLoop {
    /// The outermost ones, in order.
    pub fn find_all(program: &Program) -> Vec<SmallLoop> {
        let mut found: Vec<SmallLoop> = vec![];
        for (at, step) in program.steps.iter().enumerate().rev() {
            if let Step::Jump(to) = *step
                && (to..to + MAX_STEPS).contains(&at)
                && found.last().is_none_or(|later| at < later.steps.start)
            {
                found.extend(SmallLoop::new(program, to..at + 1));
            }
        }
        found.reverse();
        found
    }

    fn new(program: &Program, steps: Range<usize>) -> Option<SmallLoop> {
        let (mut copied, mut released, mut updated) = (Vec::new(), Vec::new(), Vec::new());
        let mut instructions = 0;
        for step in &program.steps[steps.clone()] {
            match step {
                Step::Launch { kernel, outputs, .. } => {
                    updated.extend(outputs);
                    instructions += program.kernels[*kernel].fused().map_or(0, |fused| fused.instructions.len());
                }
                Step::Literal { to, .. } => copied.push(*to),
                Step::Release(slots) => released.extend(slots),
                Step::Assign(moves) if moves.len() > MAX_STEPS => return None,
                Step::Assign(moves) => copied.extend(moves.iter().map(|moved| moved.to)),
                Step::Callback { .. } => return None,
                Step::Jump(_) | Step::JumpIfZero { .. } | Step::StartCount(_) | Step::CountDown(_) => {}
            }
        }
        let is_small = |slot: &Slot| program.slots[*slot].size() <= MAX_COPIED_BYTES;
        (instructions <= MAX_INSTRUCTIONS && copied.iter().all(is_small)).then_some(())?;
        let (mut places, mut size) = (FxHashMap::default(), 0);
        for slot in copied.into_iter().chain(released).chain(updated.iter().copied().filter(is_small)) {
            let len = program.slots[slot].size();
            places.entry(slot).or_insert_with(|| {
                let start = size;
                size += len.next_multiple_of(ALIGNMENT) + TILE_BYTES;
                start..start + len
            });
            (size - places.len() * TILE_BYTES <= MAX_FRAME_BYTES).then_some(())?;
        }
        updated.retain(|slot| !places.contains_key(slot));
        Some(SmallLoop { steps, places, updated, size })
    }
}

#[cfg(test)]
mod tests {
    use excubecl_ir::{DType, Move, Type};

    use super::*;

    #[test]
    fn no_slot_is_read_into_its_neighbour() {
        let slots = [1, 1, 100, 100].map(|len| Type::new(DType::F32, len)).to_vec();
        let swaps = (0..4).map(|from| Move { from, to: from ^ 1, keep: false }).collect();
        let steps = vec![Step::Assign(swaps), Step::Jump(0)];
        let program = Program { slots, parameters: vec![], results: vec![], steps, ..Program::default() };
        let found = SmallLoop::find_all(&program).remove(0);
        let mut places: Vec<_> = found.places.into_values().chain(std::iter::once(found.size..found.size)).collect();
        places.sort_by_key(|place| place.start);
        assert_eq!(places.len(), 5);
        assert!(places.is_sorted_by(|a, b| a.end + TILE_BYTES <= b.start), "{places:?}");
    }
}
