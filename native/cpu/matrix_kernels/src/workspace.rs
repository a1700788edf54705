//! A thread's offset tables and buffers, which it reuses so that a kernel allocates nothing.

use std::cell::Cell;

use excubecl_host::{OutOfMemory, Scratch};

use crate::axes::Steps;
use crate::operand::ReaderSpace;

/// Aligned room for numbers. It holds whatever an earlier user left.
#[derive(Default)]
pub struct Buffer(Option<Scratch>);

impl Buffer {
    /// Room for `len` elements, valid until the next call.
    #[inline]
    pub fn reserve<T>(&mut self, len: usize) -> Result<*mut T, OutOfMemory> {
        let bytes = len.saturating_mul(size_of::<T>());
        match &self.0 {
            Some(scratch) if bytes <= scratch.capacity() => Ok(scratch.start().cast()),
            _ => self.grow(bytes).map(<*mut u8>::cast),
        }
    }

    fn grow(&mut self, bytes: usize) -> Result<*mut u8, OutOfMemory> {
        self.0 = None;
        Ok(self.0.insert(Scratch::new(bytes)?).start())
    }
}

/// Everything in it is the size of a block, not of an operand.
#[derive(Default)]
pub struct Workspace {
    pub readers: [ReaderSpace; 4],
    pub buffers: [Buffer; 3],
    pub steps: [Steps; 2],
}

impl Workspace {
    /// Lends this thread's workspace to `work`. A nested call gets a fresh one.
    #[inline]
    pub fn with<R>(work: impl FnOnce(&mut Workspace) -> R) -> R {
        thread_local!(static KEPT: Cell<Option<Box<Workspace>>> = const { Cell::new(None) });
        let mut space = KEPT.take().unwrap_or_default();
        let result = work(&mut space);
        let copies = space.readers.iter_mut().flat_map(|reader| [&mut reader.copy, &mut reader.halves]);
        copies.chain(&mut space.buffers).for_each(|buffer| buffer.0 = None);
        KEPT.set(Some(space));
        result
    }
}
