//! A quicker way through a hot loop on small values, where handing buffers around costs as much as the kernels.
//!
//! Each slot that the loop fills or empties gets a fixed place in one block of memory. An assignment is then a
//! copy, a release is nothing, and runs of small kernels go on a tape. When the run leaves the loop or pauses, every
//! such slot gets its bytes back, so one that would have been empty holds a value that nothing reads.

use std::ops::Range;

use excubecl_cpu::{Context, Input, Memory, Output, Prepared, TILE_BYTES, Tape};
use excubecl_ir::{Move, Slot, Step};
use rustc_hash::{FxHashMap, FxHashSet};

use super::counts::Counts;
use super::slots::Slots;
use super::{Budget, SmallLoop, State};
use crate::executable::{Code, STEP_COST};
use crate::{Error, Executable, Result};

/// A run pauses at a jump but not inside a tape, so a jump follows a tape that costs this many nanoseconds.
const MAX_TAPE_COST: u64 = 50_000;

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
    inputs: Vec<Input<'a>>,
    outputs: Vec<Output<'a>>,
}

/// A small loop, with the addresses of one run.
struct Frame<'a> {
    executable: &'a Executable,
    context: &'a Context,
    slots: &'a Slots,
    /// Of the slots that the loop changes. Those in the frame are followed by room of their own to read past their ends.
    addresses: FxHashMap<Slot, *mut [u8]>,
    actions: Vec<Action<'a>>,
    /// The first action of each step that is jumped to.
    entries: Vec<usize>,
    /// Actions before this one take nothing more.
    open: usize,
}

impl SmallLoop {
    /// Goes on from the state's next step, which is in the loop. Gives true if the budget ends before the loop.
    #[inline(never)]
    pub(super) fn run(&self, executable: &Executable, state: &mut State, budget: &mut Budget) -> Result<bool> {
        let State { slots, counts, context, next, .. } = state;
        let mut memory = Memory::zeroed(self.size)?;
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
                        Action::Launch(ref launch) => {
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
        if matches!(self.actions.last(), Some(Action::Tape { cost: MAX_TAPE_COST.., .. })) {
            self.actions.push(Action::Jump(step));
        }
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
            Step::JumpIfZero { predicate, to } => Action::JumpIfZero { predicate: self.input(predicate)?.as_ptr(), to },
            Step::StartCount(trips) => Action::StartCount(std::ptr::slice_from_raw_parts(
                self.input(trips)?.as_ptr(),
                program.slots[trips].size(),
            )),
            Step::CountDown(to) => Action::CountDown(to),
        };
        self.actions.push(action);
        Ok(())
    }

    fn add_launch(&mut self, step: usize, kernel: usize, inputs: &[Slot], outputs: &[Slot]) -> Result<()> {
        let Code::Cpu { prepared, .. } = &self.executable.kernels[kernel].code else {
            unreachable!("only CPU programs have small loops")
        };
        let is_changed: Vec<_> = inputs.iter().map(|slot| self.addresses.contains_key(slot)).collect();
        let mut inputs = inputs.iter().map(|&slot| self.input(slot)).collect::<Result<Vec<_>>>()?;
        // SAFETY: the loop changes the slot, and only one launch at a time writes it.
        let outputs: Vec<_> = outputs.iter().map(|slot| unsafe { Output::from_raw(self.addresses[slot]) }).collect();
        let (context, cost) = (self.context, prepared.cost());
        if prepared.fits_tape() {
            let tape = self.tape(cost);
            // A caller's memory stands still during a run too, and must give the sums that ours would.
            inputs.iter_mut().zip(is_changed).for_each(|(input, is_changed)| input.is_fixed = !is_changed);
            // SAFETY: the verifier has checked the slots' types, and only inputs that the loop leaves alone are fixed.
            return Ok(unsafe { prepared.record(tape, context, &inputs, &outputs) }?);
        }
        self.actions.push(Action::Launch(Box::new(Launch { step, kernel: prepared, cost, inputs, outputs })));
        Ok(())
    }

    /// A destination that a later move reads is written last, from a spare place.
    fn add_moves(&mut self, moves: &[Move]) -> Result<()> {
        let mut postponed = vec![];
        // Of two moves to one slot the first wins, as it does outside a frame.
        let is_first = |&(at, moved): &(usize, &Move)| moves[..at].iter().all(|earlier| earlier.to != moved.to);
        for (at, moved) in moves.iter().enumerate().filter(is_first) {
            let (from, mut to) = (self.input(moved.from)?.as_ptr(), self.addresses[&moved.to].cast::<u8>());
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
        if !matches!(self.actions[self.open..].last(), Some(Action::Tape { .. })) {
            self.actions.push(Action::Tape { tape: Tape::new(self.context.level), cost: 0 });
        }
        let Some(Action::Tape { tape, cost }) = self.actions.last_mut() else { unreachable!("the last is a tape") };
        *cost += added;
        tape
    }

    fn input(&self, slot: Slot) -> Result<Input<'a>> {
        match self.addresses.get(&slot) {
            // SAFETY: the place lives as long as the frame, overlaps no other, and is no output of a launch that reads it.
            Some(&address) => Ok(unsafe { Input::from_raw(address) }),
            None => self.slots.get(slot)?.as_input().ok_or_else(|| Error::invalid("a buffer is on a GPU")),
        }
    }
}
