//! A run's way through a loop kernel: entering it, serving its requests and launches, and leaving it.

use std::time::Instant;

use excubecl_cpu::{Context, Frame, Handle, Home, Input, LoopKernel, Output, Request, Server, Stop};
use excubecl_ir::Slot;
use smallvec::SmallVec;

use super::slots::{Slots, empty};
use super::{Budget, Profile};
use crate::executable::{BYTES_PER_NANOSECOND, Code, STEP_COST};
use crate::{Error, Executable, Result};

pub(super) struct Looping {
    /// Of its kernel among the executable's.
    index: usize,
    frame: Frame,
}

/// The buffers behind the handles.
struct Buffers<'a> {
    executable: &'a Executable,
    slots: &'a mut Slots,
    error: Option<Error>,
}

impl Looping {
    pub fn enter(executable: &Executable, index: usize, slots: &Slots) -> Result<Looping> {
        let kernel = &executable.loops[index];
        let frame = Frame::new(kernel);
        frame.handles().iter().for_each(|handle| refresh(handle, slots));
        for shared in &kernel.shared {
            if let Ok(buffer) = slots.get(shared.slot) {
                // SAFETY: the bytes are the frame's, which nothing else has seen yet.
                buffer.read(unsafe { &mut *frame.elements(shared.bytes.start, shared.bytes.len()) })?;
            }
        }
        Ok(Looping { index, frame })
    }

    /// Roughly how many nanoseconds it may take before it can next pause.
    #[inline]
    pub fn next_cost(&self, executable: &Executable) -> u64 {
        let kernel = &executable.loops[self.index];
        let copy = kernel.largest_write as u64 / BYTES_PER_NANOSECOND;
        match self.frame.stop(kernel) {
            Stop::Launch { kernel, .. } => executable.kernels[*kernel].cost.max(copy),
            Stop::Pause | Stop::Leave(_) => STEP_COST + copy,
        }
    }

    /// Gives true when the loop is over, and false if the budget ends first. `next` follows it from launch to launch.
    pub fn advance(
        &mut self,
        executable: &Executable,
        slots: &mut Slots,
        context: &Context,
        budget: &mut Budget,
        next: &mut usize,
        mut profile: Option<&mut Profile>,
    ) -> Result<bool> {
        let mark = profile.as_deref().map(Profile::mark);
        let is_over = self.take_trips(executable, slots, context, budget, next, profile.as_deref_mut())?;
        if let Some((profile, mark)) = profile.zip(mark) {
            profile.record_loop(executable.loops[self.index].steps.end - 1, mark, is_over);
        }
        Ok(is_over)
    }

    fn take_trips(
        &mut self,
        executable: &Executable,
        slots: &mut Slots,
        context: &Context,
        budget: &mut Budget,
        next: &mut usize,
        mut profile: Option<&mut Profile>,
    ) -> Result<bool> {
        let kernel = &executable.loops[self.index];
        let mut buffers = Buffers { executable, slots, error: None };
        loop {
            let stop = self.frame.stop(kernel);
            match *stop {
                Stop::Leave(step) => {
                    *next = step;
                    return self.leave(kernel, &mut buffers).map(|()| true);
                }
                Stop::Launch { step, .. } => *next = step,
                Stop::Pause => {}
            }
            if !budget.spend(self.next_cost(executable)) {
                return Ok(false);
            }
            if let Stop::Launch { kernel, inputs, outputs, .. } = stop {
                let timed = profile.as_deref_mut().map(|profile| (profile, Instant::now()));
                self.launch(&mut buffers, context, *kernel, inputs, outputs)?;
                if let Some((profile, started)) = timed {
                    profile.record(*next, started);
                }
            }
            // SAFETY: the frame is this kernel's, and only `Buffers` has touched the slots since it was made.
            if !unsafe { self.frame.run(kernel, context.level, &mut buffers, &mut budget.left) } {
                return Err(buffers.error.expect("a request fails with an error"));
            }
        }
    }

    #[inline]
    fn launch(
        &self,
        buffers: &mut Buffers,
        context: &Context,
        kernel: usize,
        inputs: &[(Slot, Home)],
        outputs: &[(Slot, Home)],
    ) -> Result<()> {
        let Code::Cpu { prepared, .. } = &buffers.executable.kernels[kernel].code else {
            unreachable!("only programs for the CPU have loop kernels")
        };
        let mut writing = SmallVec::<[Output; 8]>::new();
        for &(slot, home) in outputs {
            let bytes = match home {
                Home::Elements { start, size } => self.frame.elements(start, size),
                Home::Handle(offset) => {
                    let handle = self.frame.handle(offset);
                    if handle.writable.get() == 0 {
                        buffers.write(handle)?;
                    }
                    bytes_at(handle.writable.get(), buffers.executable.program().slots[slot].size())
                }
            };
            // SAFETY: nothing else holds the bytes, and the verifier has checked that the slot is no other operand.
            writing.push(unsafe { Output::from_raw(bytes) });
        }
        let mut reading = SmallVec::<[Input; 16]>::new();
        for &(slot, home) in inputs {
            let (bytes, is_fixed) = match home {
                Home::Elements { start, size } => (self.frame.elements(start, size), true),
                Home::Handle(offset) => match self.frame.handle(offset) {
                    handle if handle.readable.get() == 0 => return Err(empty(slot)),
                    Handle { readable, extent, .. } => (bytes_at(readable.get(), extent.get().0), extent.get().1),
                },
            };
            // SAFETY: the bytes are the frame's or a held buffer's, and no output of this launch.
            reading.push(Input::new(unsafe { &*bytes }, is_fixed));
        }
        Ok(prepared.run(context, &reading, &writing)?)
    }

    /// Gives each slot its own contents again.
    fn leave(&self, kernel: &LoopKernel, Buffers { executable, slots, .. }: &mut Buffers) -> Result<()> {
        let mut moved = vec![];
        for &(slot, home) in &kernel.homes {
            if let Home::Handle(offset) = home {
                moved.extend(slots.take(self.frame.handle(offset).owner).map(|buffer| (slot, buffer)));
            }
        }
        moved.into_iter().for_each(|(slot, buffer)| slots.put(executable, slot, buffer));
        for shared in kernel.shared.iter().filter(|shared| shared.is_written) {
            // SAFETY: the bytes are the frame's, and its code has stopped.
            let bytes = unsafe { &*self.frame.elements(shared.bytes.start, shared.bytes.len()) };
            slots.writable(executable, shared.slot)?.copy_from_slice(bytes);
        }
        Ok(())
    }
}

/// Makes a handle true to its buffer, which it takes for shared.
fn refresh(handle: &Handle, slots: &Slots) {
    let input = slots.input(handle.owner);
    handle.readable.set(input.map_or(0, |input| input.as_ptr().expose_provenance() as u64));
    handle.writable.set(0);
    handle.extent.set(input.map_or((0, false), |input| (input.size(), input.is_fixed)));
}

fn bytes_at(address: u64, size: usize) -> *mut [u8] {
    std::ptr::slice_from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(address as usize), size)
}

impl Buffers<'_> {
    fn write(&mut self, handle: &Handle) -> Result<()> {
        let address = self.slots.writable(self.executable, handle.owner)?.as_mut_ptr().expose_provenance();
        refresh(handle, self.slots);
        handle.writable.set(address as u64);
        Ok(())
    }

    /// Gives how many bytes it has copied or allocated.
    fn answer(&mut self, request: Request, handle: &Handle, other: &Handle) -> Result<usize> {
        let buffer = match request {
            Request::Write => {
                let before = handle.readable.get();
                self.write(handle)?;
                return Ok(if handle.readable.get() == before { 0 } else { handle.extent.get().0 });
            }
            Request::Missing(slot) => return Err(empty(slot)),
            Request::Release => None,
            Request::Share => Some(self.slots.get(other.owner)?.clone()),
            Request::Literal(literal) => Some(self.executable.literals[literal].clone()),
        };
        match buffer {
            Some(buffer) => self.slots.put(self.executable, handle.owner, buffer),
            None => self.slots.release(self.executable, handle.owner),
        }
        refresh(handle, self.slots);
        other.writable.set(0);
        Ok(0)
    }
}

impl Server for Buffers<'_> {
    fn serve(&mut self, request: Request, handle: &Handle, other: &Handle) -> Option<u64> {
        let bytes = self.answer(request, handle, other).map_err(|error| self.error = Some(error)).ok()?;
        Some(STEP_COST + bytes as u64 / BYTES_PER_NANOSECOND)
    }
}
