//! A quicker way through a hot loop on small values, where handing buffers around costs as much as the kernels.
//!
//! Each slot that the loop fills or empties gets a fixed place in one block of memory. An assignment is then a
//! copy, a release is nothing, and runs of small kernels go on a tape. When the run leaves the loop or pauses, every
//! such slot gets its bytes back, so one that would have been empty holds a value that nothing reads.

use std::ops::Range;

use excubecl_cpu::{Context, Input, Memory, Output, Prepared, TILE_BYTES, Tape};
use excubecl_ir::{Body, Move, Program, Slot, Step};
use rustc_hash::{FxHashMap, FxHashSet};

use super::counts::Counts;
use super::slots::Slots;
use super::{Budget, State};
use crate::executable::{Code, STEP_COST};
use crate::{Error, Executable, Result};

/// Copying a larger value each time round would cost more than moving its buffer.
const MAX_COPIED_BYTES: usize = 8 << 10;

/// These bound the cost of entering a frame, which is paid again after every pause. An instruction takes up to
/// 250 ns to record. The limit on steps also keeps the search for small loops linear.
const MAX_FRAME_BYTES: usize = 128 << 10;
const MAX_STEPS: usize = 512;
const MAX_INSTRUCTIONS: usize = 4096;

/// A run cannot pause inside a tape, so one takes no more kernels once it costs this many nanoseconds.
const MAX_TAPE_COST: u64 = 50_000;

/// A cache line, as for any buffer.
const ALIGNMENT: usize = 64;

/// A loop of a CPU program that has no callback, and fills and empties only small slots.
pub struct SmallLoop {
    pub steps: Range<usize>,
    /// Where in the frame each such slot lies.
    places: FxHashMap<Slot, Range<usize>>,
    /// Slots that it only writes into, and which stay where they are.
    updated: Vec<Slot>,
    size: usize,
}

/// Jumps name steps.
enum Action<'a> {
    Tape { tape: Tape<'a>, cost: u64 },
    Launch(Box<Launch<'a>>),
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
    executable: &'a Executable,
    context: &'a Context,
    slots: &'a Slots,
    /// Of the slots that the loop changes. Those in the frame are followed by room to read past their ends.
    addresses: FxHashMap<Slot, *mut [u8]>,
    actions: Vec<Action<'a>>,
    /// The first action of each step that is jumped to.
    entries: Vec<usize>,
    /// Actions before this one take nothing more.
    open: usize,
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
                    instructions += match &program.kernels[*kernel].body {
                        Body::Fused(fused) => fused.instructions.len(),
                        Body::Product(product) => product.epilogue.instructions.len(),
                        Body::Attention(_) | Body::Routine(_) => 0,
                    };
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

    /// Goes on from the state's next step, which is in the loop. Gives true if the budget ends before the loop.
    #[inline(never)]
    pub(super) fn run(&self, executable: &Executable, state: &mut State, budget: &mut Budget) -> Result<bool> {
        let State { slots, counts, context, next, .. } = state;
        let mut memory = Memory::zeroed(self.size + TILE_BYTES)?;
        for (&slot, place) in &self.places {
            slots.get(slot).map_or(Ok(()), |buffer| buffer.read(&mut memory[place.clone()]))?;
        }
        let start = memory.start();
        let address = |place: &Range<usize>| {
            std::ptr::slice_from_raw_parts_mut(start.wrapping_add(place.start), place.len() + TILE_BYTES)
        };
        let mut addresses: FxHashMap<_, _> = self.places.iter().map(|(&slot, place)| (slot, address(place))).collect();
        for &slot in &self.updated {
            addresses.insert(slot, slots.writable(executable, slot)?);
        }
        let mut frame = Frame { executable, context, slots, addresses, actions: vec![], entries: vec![], open: 0 };
        let steps = &executable.program().steps[self.steps.clone()];
        let targets: FxHashSet<_> = steps.iter().filter_map(Step::target).chain([*next]).collect();
        for step in self.steps.clone() {
            match frame.add(step, targets.contains(&step)) {
                Ok(()) => {}
                // An empty slot may be on a path that is never taken. If it is taken, the ordinary way reports it.
                Err(Error::Invalid(_)) => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        *next = frame.run(&self.steps, *next, counts, budget)?;
        drop(frame);
        for (&slot, place) in &self.places {
            slots.writable(executable, slot)?.copy_from_slice(&memory[place.clone()]);
        }
        Ok(self.steps.contains(next))
    }
}

impl<'a> Frame<'a> {
    /// Gives the step at which it stopped.
    fn run(
        &mut self,
        steps: &Range<usize>,
        mut step: usize,
        counts: &mut Counts,
        budget: &mut Budget,
    ) -> Result<usize> {
        while steps.contains(&step) && budget.spend(STEP_COST) {
            // The last action is a jump.
            for action in &mut self.actions[self.entries[step - steps.start]..] {
                // SAFETY: each address is of a place in the frame, a literal or a held buffer, whose type the verifier
                // has checked. No launch has a slot as both input and output.
                step = unsafe {
                    match *action {
                        Action::Tape { ref mut tape, cost } => {
                            budget.left = budget.left.saturating_sub(cost);
                            tape.run();
                            continue;
                        }
                        Action::Launch(ref launch) if !budget.spend(launch.cost) => return Ok(launch.step),
                        Action::Launch(ref mut launch) => {
                            let inputs = launch.inputs.iter_mut().zip(&launch.sources);
                            inputs.for_each(|(input, &bytes)| input.bytes = &*bytes);
                            launch.kernel.run(self.context, &launch.inputs, &launch.outputs)?;
                            continue;
                        }
                        Action::StartCount(trips) => {
                            counts.start(&*trips, self.executable)?;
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
        Ok(step)
    }

    fn add(&mut self, step: usize, is_target: bool) -> Result<()> {
        self.entries.push(self.actions.len());
        if is_target {
            self.open = self.actions.len();
        }
        let program = self.executable.program();
        let action = match program.steps[step] {
            Step::Launch { kernel, ref inputs, ref outputs } => return self.add_launch(step, kernel, inputs, outputs),
            Step::Literal { literal, to } => {
                let from = self.executable.literals[literal].host_bytes().unwrap_or_default().as_ptr();
                let place = self.addresses[&to].cast();
                self.tape(STEP_COST).copy(program.slots[to], from, place);
                return Ok(());
            }
            Step::Assign(ref moves) => return self.add_moves(moves),
            Step::Release(_) | Step::Callback { .. } => return Ok(()),
            Step::Jump(to) => Action::Jump(to),
            Step::JumpIfZero { predicate, to } => {
                Action::JumpIfZero { predicate: self.input(predicate)?.bytes.as_ptr(), to }
            }
            Step::StartCount(trips) => Action::StartCount(&self.input(trips)?.bytes[..program.slots[trips].size()]),
            Step::CountDown(to) => Action::CountDown(to),
        };
        self.actions.push(action);
        Ok(())
    }

    fn add_launch(&mut self, step: usize, kernel: usize, inputs: &[Slot], outputs: &[Slot]) -> Result<()> {
        let Code::Cpu { prepared, .. } = &self.executable.kernels[kernel].code else {
            unreachable!("only CPU programs have small loops")
        };
        let inputs = inputs.iter().map(|&slot| self.input(slot)).collect::<Result<Vec<_>>>()?;
        // SAFETY: the loop changes the slot, and only one launch at a time writes it.
        let outputs: Vec<_> = outputs.iter().map(|slot| unsafe { Output::from_raw(self.addresses[slot]) }).collect();
        let (context, cost) = (self.context, prepared.cost());
        if prepared.fits_tape() {
            // SAFETY: the verifier has checked the slots' types, and only inputs that the loop leaves alone have
            // derived forms.
            return Ok(unsafe { prepared.record(self.tape(cost), context, &inputs, &outputs) }?);
        }
        let sources = inputs.iter().map(|input| std::ptr::from_ref(input.bytes)).collect();
        self.actions.push(Action::Launch(Box::new(Launch { step, kernel: prepared, cost, sources, inputs, outputs })));
        Ok(())
    }

    /// A destination that a later move reads is written last, from a spare place.
    fn add_moves(&mut self, moves: &[Move]) -> Result<()> {
        let mut postponed = vec![];
        for (at, moved) in moves.iter().enumerate() {
            let (from, mut to) = (self.input(moved.from)?.bytes.as_ptr(), self.addresses[&moved.to].cast::<u8>());
            let ty = self.executable.program().slots[moved.to];
            let tape = self.tape(ty.size() as u64 / 16);
            if moves[at + 1..].iter().any(|later| later.from == moved.to) {
                let spare = tape.reserve(ty.size())?;
                postponed.push((ty, spare, std::mem::replace(&mut to, spare)));
            }
            tape.copy(ty, from, to);
        }
        postponed.into_iter().for_each(|(ty, from, to)| self.tape(0).copy(ty, from, to));
        Ok(())
    }

    /// The tape on which to record work of this cost.
    fn tape(&mut self, added: u64) -> &mut Tape<'a> {
        if !matches!(self.actions[self.open..].last(), Some(Action::Tape { cost: ..MAX_TAPE_COST, .. })) {
            self.actions.push(Action::Tape { tape: Tape::new(self.context.level), cost: 0 });
        }
        let Some(Action::Tape { tape, cost }) = self.actions.last_mut() else { unreachable!("the last is a tape") };
        *cost += added;
        tape
    }

    fn input(&self, slot: Slot) -> Result<Input<'a>> {
        match self.addresses.get(&slot) {
            // SAFETY: the place lives as long as the frame. Tapes take only its address.
            Some(&address) => Ok(Input { bytes: unsafe { &*address }, derived: None }),
            None => self.slots.get(slot)?.as_input().ok_or_else(|| Error::invalid("a buffer is on a GPU")),
        }
    }
}
