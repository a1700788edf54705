//! The buffers of a run, and launching kernels on them.
//!
//! A filled slot always holds a buffer of the slot's type, which with the verifier makes launches safe. The
//! buffer may be on any device, and moves when a kernel elsewhere needs it.

use excubecl_cpu::{Context, Input, Output, Prepared};
use excubecl_ir::{Move, Slot};
use smallvec::SmallVec;

use crate::{Buffer, Device, Error, Executable, Result, gpu};

/// Above this size the pool's lock is nothing beside the kernel, and the pool serves other types too.
const MAX_SPARE_BYTES: usize = 64 << 10;

/// Callbacks can bring a new buffer each time round a loop, so the spares need a bound.
const MAX_SPARES_OF_A_TYPE: usize = 256;

pub(super) struct Slots {
    held: Vec<Option<Buffer>>,
    /// Released host buffers by slot class, so that a loop's body allocates nothing.
    spares: Vec<Vec<Buffer>>,
    /// The sources of an assignment, between reading and writing.
    moving: Vec<Buffer>,
    /// Whether a run on the CPU has been given buffers that are still on a GPU.
    has_strays: bool,
}

#[cold]
pub(super) fn empty(slot: Slot) -> Error {
    Error::invalid(format!("the program reads ${slot}, which is empty"))
}

impl Slots {
    pub fn new(executable: &Executable) -> Slots {
        let classes = executable.slot_classes.iter().max().map_or(0, |last| last + 1);
        Slots {
            held: vec![None; executable.program().slots.len()],
            spares: vec![vec![]; classes],
            moving: vec![],
            has_strays: false,
        }
    }

    /// Fills slots with buffers from outside, each of which errors call a `noun`.
    pub fn receive(
        &mut self,
        executable: &Executable,
        slots: &[Slot],
        buffers: impl IntoIterator<Item = Buffer>,
        noun: &str,
    ) -> Result<()> {
        let mut count = 0;
        for buffer in buffers {
            if let Some(&slot) = slots.get(count) {
                let (expected, found) = (executable.program().slots[slot], buffer.ty());
                if found != expected {
                    return Err(Error::invalid(format!("expected {noun} {count} to be a {expected}, got a {found}")));
                }
                self.has_strays |= executable.device() == Device::Cpu && buffer.device() != Device::Cpu;
                self.put(executable, slot, buffer);
            }
            count += 1;
        }
        if count == slots.len() {
            Ok(())
        } else {
            Err(Error::invalid(format!("expected {} {noun}s, got {count}", slots.len())))
        }
    }

    pub fn has_strays(&self) -> bool {
        self.has_strays
    }

    /// Doing this first keeps the wait for a GPU out of steps whose cost says nothing of it.
    #[inline]
    pub fn download_strays(&mut self) -> Result<()> {
        if self.has_strays {
            for buffer in self.held.iter_mut().flatten().filter(|buffer| buffer.device() != Device::Cpu) {
                *buffer = buffer.to_device(Device::Cpu)?;
            }
            self.has_strays = false;
        }
        Ok(())
    }

    /// The slots' buffers, wherever they are.
    pub fn share(&self, slots: &[Slot]) -> Result<Vec<Buffer>> {
        slots.iter().map(|&slot| self.get(slot).cloned()).collect()
    }

    /// The slots' buffers, on the executable's device.
    pub fn hand_out(&self, executable: &Executable, slots: &[Slot]) -> Result<Vec<Buffer>> {
        let mut buffers = Vec::with_capacity(slots.len());
        for &slot in slots {
            buffers.push(self.get(slot)?.to_device(executable.device())?);
        }
        executable.device().start_long_work()?;
        Ok(buffers)
    }

    pub fn clear(&mut self) {
        self.held.fill(None);
        self.spares.iter_mut().for_each(Vec::clear);
    }

    #[inline]
    pub fn put(&mut self, executable: &Executable, slot: Slot, buffer: Buffer) {
        self.release(executable, slot);
        self.held[slot] = Some(buffer);
    }

    #[inline]
    pub fn release(&mut self, executable: &Executable, slot: Slot) {
        if let Some(buffer) = self.held[slot].take()
            && let Some(&class) = executable.slot_classes.get(slot)
            && buffer.is_reusable()
            && buffer.host_bytes().is_some_and(|bytes| bytes.len() <= MAX_SPARE_BYTES)
            && self.spares[class].len() < MAX_SPARES_OF_A_TYPE
        {
            self.spares[class].push(buffer);
        }
    }

    #[inline]
    pub fn assign(&mut self, executable: &Executable, moves: &[Move]) -> Result<()> {
        self.moving.clear();
        for &Move { from, keep, .. } in moves {
            let source = &mut self.held[from];
            self.moving.push(if keep { source.clone() } else { source.take() }.ok_or_else(|| empty(from))?);
        }
        for &Move { to, .. } in moves.iter().rev() {
            let buffer = self.moving.pop().expect("each move has read its source");
            self.put(executable, to, buffer);
        }
        Ok(())
    }

    /// Looks at a counter's bytes, wherever they are.
    #[inline]
    pub fn inspect<T>(&mut self, executable: &Executable, slot: Slot, look: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let buffer = self.get(slot)?;
        if let Some(bytes) = buffer.host_bytes() {
            return Ok(look(bytes));
        }
        if buffer.device() == executable.device() {
            self.fetch_counters(executable, [])?;
        }
        Ok(look(self.get(slot)?.to_device(Device::Cpu)?.host_bytes().unwrap_or_default()))
    }

    /// Brings the counters that are on the executable's GPU to host memory, and these other buffers of it, in one wait.
    #[cold]
    pub fn fetch_counters<'a>(
        &'a mut self,
        executable: &Executable,
        others: impl IntoIterator<Item = &'a mut Buffer>,
    ) -> Result<()> {
        let counters = self.held.iter_mut().enumerate().filter(|&(slot, _)| executable.steering.is_counter(slot));
        let counters =
            counters.filter_map(|(_, held)| held.as_mut().filter(|held| held.device() == executable.device()));
        Buffer::download_together(&mut Vec::from_iter(counters.chain(others)))
    }

    pub fn take(&mut self, slot: Slot) -> Option<Buffer> {
        self.held[slot].take()
    }

    /// Nothing if it is empty or on a GPU.
    #[inline]
    pub fn input(&self, slot: Slot) -> Option<Input<'_>> {
        self.held[slot].as_ref()?.as_input()
    }

    /// The slot's bytes in host memory, in the buffer that it has if that may be written.
    #[inline]
    pub fn writable(&mut self, executable: &Executable, slot: Slot) -> Result<&mut [u8]> {
        if self.held[slot].is_none() {
            self.held[slot] = executable.slot_classes.get(slot).and_then(|&class| self.spares[class].pop());
        }
        if !self.held[slot].as_ref().is_some_and(Buffer::is_reusable) {
            self.make_writable(executable, slot, Device::Cpu)?;
        }
        Ok(self.held[slot].as_mut().and_then(Buffer::bytes_mut).expect("the slot was made writable"))
    }

    #[inline]
    pub fn launch_on_cpu(
        &mut self,
        executable: &Executable,
        kernel: &Prepared,
        context: &Context,
        inputs: &[Slot],
        outputs: &[Slot],
    ) -> Result<()> {
        let mut writing = SmallVec::<[Output; 8]>::new();
        for &slot in outputs {
            let output = self.writable(executable, slot)?;
            // SAFETY: the buffer stays in its slot through the launch, nothing else
            // holds it, and the verifier has checked that the slot is no other operand.
            writing.push(unsafe { Output::from_raw(output) });
        }
        let mut reading = SmallVec::<[Input; 16]>::new();
        for &slot in inputs {
            match self.input(slot) {
                Some(input) => reading.push(input),
                None => return self.launch_on_downloads(kernel, context, inputs, &writing),
            }
        }
        Ok(kernel.run(context, &reading, &writing)?)
    }

    pub fn launch_on_gpu(
        &mut self,
        executable: &Executable,
        kernel: &gpu::Kernel,
        inputs: &[Slot],
        outputs: &[Slot],
    ) -> Result<()> {
        let device = executable.device();
        outputs.iter().try_for_each(|&slot| self.make_writable(executable, slot, device))?;
        let mut counters = SmallVec::<[_; 2]>::new();
        for &slot in inputs {
            if self.get(slot)?.device() != device {
                let copy = self.get(slot)?.cached_on(device, executable.lifetime(slot))?;
                let original = self.held[slot].replace(copy);
                counters.extend(executable.steering.is_counter(slot).then_some((slot, original)));
            }
        }
        let memories = |slots: &[Slot]| -> SmallVec<[_; 8]> {
            slots.iter().filter_map(|&slot| self.held[slot].as_ref()?.gpu_memory()).collect()
        };
        kernel.launch(&memories(inputs), &memories(outputs))?;
        // Counters stay in host memory.
        counters.into_iter().for_each(|(slot, original)| self.held[slot] = original);
        Ok(())
    }

    /// A program for a GPU keeps the originals, which its other kernels will want.
    #[cold]
    fn launch_on_downloads(
        &self,
        kernel: &Prepared,
        context: &Context,
        inputs: &[Slot],
        outputs: &[Output],
    ) -> Result<()> {
        let downloads =
            inputs.iter().map(|&slot| self.get(slot)?.to_device(Device::Cpu)).collect::<Result<Vec<_>>>()?;
        let inputs: Vec<_> = downloads.iter().filter_map(Buffer::as_input).collect();
        Ok(kernel.run(context, &inputs, outputs)?)
    }

    #[inline(never)]
    fn make_writable(&mut self, executable: &Executable, slot: Slot, device: Device) -> Result<()> {
        let lifetime = executable.lifetime(slot);
        match &mut self.held[slot] {
            Some(buffer) => buffer.make_writable(device, lifetime)?,
            vacant => *vacant = Some(Buffer::allocate(device, executable.program().slots[slot], lifetime)?),
        }
        Ok(())
    }

    #[inline]
    pub fn get(&self, slot: Slot) -> Result<&Buffer> {
        self.held[slot].as_ref().ok_or_else(|| empty(slot))
    }
}
