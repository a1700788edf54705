//! One run's way through a loop kernel: its memory, and where it has stopped.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use excubecl_ir::Slot;
use fearless_simd::Level;

use crate::LoopKernel;
use crate::code::{BUDGET, FAILED, Home, Request, Stop};

/// A run comes back at least this often, in nanoseconds, so that it can take up native code.
const MAX_GRANT: u64 = 200_000;

/// Roughly how many ops native code does in a nanosecond. The interpreter does one.
const NATIVE_SPEED: u64 = 4;

pub struct Frame {
    /// Cells, because the code writes them through their addresses.
    words: Vec<Cell<u64>>,
    /// Never grown, so their addresses last.
    handles: Vec<Handle>,
    /// The interpreter's values, once it has run.
    values: Vec<u64>,
    stop: usize,
}

/// What the code knows of a buffer. Addresses are 64 bits wide on every target.
#[derive(Default)]
#[repr(C)]
pub struct Handle {
    /// Of its elements, or 0 if there is no buffer.
    pub readable: Cell<u64>,
    /// The same if nothing else is known to hold the buffer, and otherwise 0.
    pub writable: Cell<u64>,
    /// The run's slot that owns the buffer. It has the type of any slot that has this handle.
    pub owner: Slot,
    /// How many bytes a launch may read, and whether they are fixed, as for an `Input`.
    pub extent: Cell<(usize, bool)>,
}

/// Does the requests of the code.
pub trait Server {
    /// Leaves both handles true to their buffers. Gives the nanoseconds that it took, or nothing to end the run.
    fn serve(&mut self, request: Request, handle: &Handle, other: &Handle) -> Option<u64>;
}

/// What the code needs beside its frame.
pub(crate) struct Host<'a> {
    /// Whether the run is to end. The code looks after each request.
    pub has_failed: bool,
    server: &'a mut dyn Server,
    budget: &'a Cell<u64>,
    ops_per_nanosecond: u64,
    panic: Option<Box<dyn std::any::Any + Send>>,
}

impl Frame {
    /// Each handle starts empty, with its own slot.
    pub fn new(kernel: &LoopKernel) -> Frame {
        let words = vec![Cell::new(0); kernel.frame_words];
        let with_handles = || kernel.homes.iter().filter(|(_, home)| matches!(home, Home::Handle(_)));
        let handle = |&(owner, _): &(Slot, Home)| Handle { owner, ..Handle::default() };
        let frame = Frame { words, handles: with_handles().map(handle).collect(), values: vec![], stop: 0 };
        for (handle, (_, home)) in frame.handles.iter().zip(with_handles()) {
            if let Home::Handle(offset) = home {
                frame.words[offset / 8].set(std::ptr::from_ref(handle).expose_provenance() as u64);
            }
        }
        frame
    }

    pub fn stop<'a>(&self, kernel: &'a LoopKernel) -> &'a Stop {
        &kernel.stops[self.stop].0
    }

    pub fn handles(&self) -> &[Handle] {
        &self.handles
    }

    /// The handle of the slot whose home is at this offset.
    #[inline]
    pub fn handle(&self, offset: usize) -> &Handle {
        let address = self.words[offset / 8].get() as usize;
        &self.handles[(address - self.handles.as_ptr().addr()) / size_of::<Handle>()]
    }

    /// The bytes of a slot whose elements are in the frame. They may be written.
    #[inline]
    pub fn elements(&self, start: usize, size: usize) -> *mut [u8] {
        let words = &self.words[start / 8..(start + size).div_ceil(8)];
        std::ptr::slice_from_raw_parts_mut(words.as_ptr().cast_mut().cast(), size)
    }

    /// Goes on to the next stop, and takes the time that it estimates from `nanoseconds`. Gives false if the server
    /// has ended the run.
    ///
    /// # Safety
    /// The frame was made for this kernel, and every handle is true to a buffer of its slot's type.
    #[inline]
    pub unsafe fn run(
        &mut self,
        kernel: &LoopKernel,
        level: Level,
        server: &mut dyn Server,
        nanoseconds: &mut u64,
    ) -> bool {
        #[cfg(feature = "codegen")]
        let native = kernel.compiler.native();
        #[cfg(not(feature = "codegen"))]
        let native = None::<Entry>;
        let ops_per_nanosecond = if native.is_some() { NATIVE_SPEED } else { 1 };
        let (budget, granted) = (&self.words[BUDGET / 8], (*nanoseconds).min(MAX_GRANT) * ops_per_nanosecond);
        budget.set(granted);
        let mut host = Host { has_failed: false, server, budget, ops_per_nanosecond, panic: None };
        let frame = self.words.as_ptr().expose_provenance() as u64;
        // SAFETY: the code comes from verified kernels, so it stays inside the frame and inside buffers of their
        // operands' types. It writes a buffer only through an address that the server has said is writable.
        let stop = unsafe {
            match native {
                Some(entry) => entry(frame, self.stop as u32, &level, &mut host),
                None => kernel.interpreter.run(&mut self.values, frame, self.stop, level, &mut host),
            }
        };
        if let Some(panic) = host.panic {
            resume_unwind(panic)
        }
        let ops = granted.wrapping_sub(budget.get());
        *nanoseconds = nanoseconds.saturating_sub(if native.is_some() { ops / NATIVE_SPEED } else { ops });
        #[cfg(feature = "codegen")]
        if native.is_none() {
            kernel.compiler.count(ops);
        }
        if stop != FAILED {
            self.stop = stop as usize;
        }
        stop != FAILED
    }
}

/// Native code. It takes the frame's address and the index of the stop to go on from.
pub(crate) type Entry = unsafe extern "C" fn(u64, u32, &Level, &mut Host) -> u32;

/// A panic cannot unwind through native code, so it waits in the host.
pub(crate) extern "C" fn serve(host: &mut Host, request: &Request, handle: &Handle, other: &Handle) {
    match catch_unwind(AssertUnwindSafe(|| host.server.serve(*request, handle, other))) {
        Ok(Some(nanoseconds)) => host.budget.set(host.budget.get().wrapping_sub(nanoseconds * host.ops_per_nanosecond)),
        Ok(None) => host.has_failed = true,
        Err(panic) => (host.has_failed, host.panic) = (true, Some(panic)),
    }
}
