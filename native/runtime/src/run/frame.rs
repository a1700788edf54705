//! A quicker way through a hot loop on small values, where handing buffers around costs as much as the kernels.
//!
//! Each slot that the loop changes gets a fixed place in one block of memory. A launch's operands are then looked
//! up once, an assignment is a copy, and a release is nothing. When the run leaves the loop or pauses, every such
//! slot gets its bytes back, so one that would have been empty holds a value that nothing reads.

use std::ops::Range;

use excubecl_cpu::{Input, Memory, Output, Prepared};
use excubecl_ir::{Move, Program, Slot, Step};
use rustc_hash::FxHashMap;

use super::slots::Slots;
use super::{State, spend};
use crate::executable::{Code, Placed, STEP_COST};
use crate::{Executable, Result};

/// Copying a larger value each time round would cost more than moving its buffer.
const MAX_VALUE_BYTES: usize = 1024;

/// Bounds the cost of entering a frame, and keeps the search for small loops linear.
const MAX_STEPS: usize = 512;

/// A cache line, as for any buffer.
const ALIGNMENT: usize = 64;

/// A loop of a CPU program that has no callback, and changes only small values.
pub struct SmallLoop {
    pub steps: Range<usize>,
    /// Where in the frame each slot that it changes lies.
    places: FxHashMap<Slot, Range<usize>>,
    /// The bytes that the places take. As many again follow, for values that are being exchanged.
    size: usize,
}

/// Jumps name steps.
enum Action<'a> {
    Launch(Box<Launch<'a>>),
    Copy { from: *const [u8], to: *mut u8 },
    Jump(usize),
    JumpIfZero { predicate: *const u8, to: usize },
    StartCount(*const [u8]),
    CountDown(usize),
}

struct Launch<'a> {
    step: usize,
    kernel: &'a Prepared,
    cost: u64,
    /// The inputs' bytes, which are borrowed afresh each time because they change in between.
    sources: Vec<*const [u8]>,
    inputs: Vec<Input<'a>>,
    outputs: Vec<Output<'a>>,
}

/// A small loop, with the addresses of one run.
struct Frame<'a> {
    small_loop: &'a SmallLoop,
    slots: &'a Slots,
    start: *mut u8,
    actions: Vec<Action<'a>>,
    /// The first action of each of the loop's steps.
    entries: Vec<usize>,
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
        let mut changed = Vec::new();
        for step in &program.steps[steps.clone()] {
            match step {
                Step::Launch { outputs, .. } => changed.extend(outputs),
                Step::Literal { to, .. } => changed.push(*to),
                Step::Release(slots) => changed.extend(slots),
                Step::Assign(moves) if moves.len() > MAX_STEPS => return None,
                Step::Assign(moves) => changed.extend(moves.iter().map(|moved| moved.to)),
                Step::Callback { .. } => return None,
                Step::Jump(_) | Step::JumpIfZero { .. } | Step::StartCount(_) | Step::CountDown(_) => {}
            }
        }
        let (mut places, mut size) = (FxHashMap::default(), 0);
        for slot in changed {
            let len = Some(program.slots[slot].size()).filter(|&len| len <= MAX_VALUE_BYTES)?;
            places.entry(slot).or_insert_with(|| {
                let start = size;
                size += len.next_multiple_of(ALIGNMENT);
                start..start + len
            });
        }
        Some(SmallLoop { steps, places, size })
    }

    /// Goes on from the state's next step, which is in the loop, until the loop or the budget ends.
    #[inline(never)]
    pub(super) fn run(&self, executable: &Executable, state: &mut State, budget: &mut u64) -> Result<()> {
        let State { slots, counts, context, next, .. } = state;
        let mut memory = Memory::zeroed(2 * self.size)?;
        for (&slot, place) in &self.places {
            slots.get(slot).map_or(Ok(()), |buffer| buffer.read(&mut memory[place.clone()]))?;
        }
        let mut frame = Frame { small_loop: self, slots, start: memory.start(), actions: vec![], entries: vec![] };
        // An empty slot may be on a path that is never taken. If it is taken, the ordinary way reports it.
        if self.steps.clone().try_for_each(|step| frame.add(executable, step)).is_none() {
            return Ok(());
        }
        let (mut step, mut left) = (*next, *budget);
        'steps: while self.steps.contains(&step) && spend(&mut left, STEP_COST) {
            // The last action is a jump.
            for action in &mut frame.actions[frame.entries[step - self.steps.start]..] {
                // SAFETY: each address is of a place in `memory`, a literal or a held buffer, whose type the verifier
                // has checked. No launch has a slot as both input and output.
                step = unsafe {
                    match *action {
                        Action::Launch(ref launch) if !spend(&mut left, launch.cost) => {
                            step = launch.step;
                            break 'steps;
                        }
                        Action::Launch(ref mut launch) => {
                            launch
                                .inputs
                                .iter_mut()
                                .zip(&launch.sources)
                                .for_each(|(input, &bytes)| input.bytes = &*bytes);
                            launch.kernel.run(context, &launch.inputs, &launch.outputs)?;
                            continue;
                        }
                        Action::Copy { from, to } => {
                            to.copy_from(from.cast(), from.len());
                            continue;
                        }
                        Action::StartCount(trips) => {
                            counts.start(&*trips, executable)?;
                            continue;
                        }
                        Action::JumpIfZero { predicate, .. } if *predicate != 0 => continue,
                        Action::CountDown(_) if counts.count_down() => continue,
                        Action::Jump(to) | Action::JumpIfZero { to, .. } | Action::CountDown(to) => to,
                    }
                };
                break;
            }
        }
        (*next, *budget) = (step, left);
        self.places.iter().try_for_each(|(&slot, place)| slots.write(executable, slot, &memory[place.clone()]))
    }
}

impl<'a> Frame<'a> {
    /// `None` if the step reads an empty slot.
    fn add(&mut self, executable: &'a Executable, step: usize) -> Option<()> {
        self.entries.push(self.actions.len());
        let action = match executable.program().steps[step] {
            Step::Launch { kernel, ref inputs, ref outputs } => {
                let Placed { code: Code::Cpu { prepared, .. }, cost } = &executable.kernels[kernel] else {
                    return None;
                };
                let unread = |slot| Input { bytes: &[], derived: self.held(slot).and_then(|input| input.derived) };
                // SAFETY: the place is in the frame, and only one launch at a time writes it.
                let output = |&slot| unsafe { Output::from_raw(self.place(slot)) };
                Action::Launch(Box::new(Launch {
                    step,
                    kernel: prepared,
                    cost: *cost,
                    sources: inputs.iter().map(|&slot| self.source(slot)).collect::<Option<_>>()?,
                    inputs: inputs.iter().copied().map(unread).collect(),
                    outputs: outputs.iter().map(output).collect(),
                }))
            }
            Step::Literal { literal, to } => {
                let from = executable.literals[literal].host_bytes().unwrap_or_default();
                Action::Copy { from, to: self.place(to).cast() }
            }
            Step::Assign(ref moves) => return self.add_moves(moves),
            Step::Release(_) | Step::Callback { .. } => return Some(()),
            Step::Jump(to) => Action::Jump(to),
            Step::JumpIfZero { predicate, to } => Action::JumpIfZero { predicate: self.source(predicate)?.cast(), to },
            Step::StartCount(trips) => Action::StartCount(self.source(trips)?),
            Step::CountDown(to) => Action::CountDown(to),
        };
        self.actions.push(action);
        Some(())
    }

    /// A destination that a later move reads is written last, from the spare half of the frame.
    fn add_moves(&mut self, moves: &[Move]) -> Option<()> {
        let mut postponed = vec![];
        for (at, moved) in moves.iter().enumerate() {
            let (from, mut to) = (self.source(moved.from)?, self.place(moved.to).cast::<u8>());
            if moves[at + 1..].iter().any(|later| later.from == moved.to) {
                let spare = to.wrapping_add(self.small_loop.size);
                postponed.push(Action::Copy { from: std::ptr::slice_from_raw_parts(spare, from.len()), to });
                to = spare;
            }
            self.actions.push(Action::Copy { from, to });
        }
        self.actions.extend(postponed);
        Some(())
    }

    /// Of a slot that the loop changes.
    fn place(&self, slot: Slot) -> *mut [u8] {
        let place = &self.small_loop.places[&slot];
        std::ptr::slice_from_raw_parts_mut(self.start.wrapping_add(place.start), place.len())
    }

    /// The buffer of a slot that the loop leaves alone.
    fn held(&self, slot: Slot) -> Option<Input<'a>> {
        self.slots.get(slot).ok()?.as_input().filter(|_| !self.small_loop.places.contains_key(&slot))
    }

    fn source(&self, slot: Slot) -> Option<*const [u8]> {
        Some(if self.small_loop.places.contains_key(&slot) { self.place(slot) } else { self.held(slot)?.bytes })
    }
}
