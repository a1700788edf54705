//! Finds the loops that can run in a frame, and lays their values out.

use std::ops::Range;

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
    /// Where in the frame each such slot lies.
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
                size += len.next_multiple_of(ALIGNMENT);
                start..start + len
            });
            (size <= MAX_FRAME_BYTES).then_some(())?;
        }
        updated.retain(|slot| !places.contains_key(slot));
        Some(SmallLoop { steps, places, updated, size })
    }
}
