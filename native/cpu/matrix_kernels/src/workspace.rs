//! Working memory that each thread keeps, so that a small kernel allocates nothing.

use std::cell::Cell;

use excubecl_host::OutOfMemory;

use crate::axes::Steps;
use crate::operand::ReaderSpace;
use crate::vector::CACHE_LINE;

#[repr(C, align(64))]
#[derive(Clone, Copy)]
struct Line([u8; CACHE_LINE]);

/// Aligned room for numbers. It holds whatever was last written to it, or zeros.
#[derive(Default)]
pub struct Buffer(Vec<Line>);

impl Buffer {
    /// Room for `len` elements, valid until the next call.
    #[inline]
    pub fn reserve<T>(&mut self, len: usize) -> Result<*mut T, OutOfMemory> {
        let bytes = len.saturating_mul(size_of::<T>());
        if bytes > self.0.len() * CACHE_LINE {
            self.grow(bytes)?;
        }
        Ok(self.0.as_mut_ptr().cast())
    }

    #[cold]
    fn grow(&mut self, bytes: usize) -> Result<(), OutOfMemory> {
        self.0 = Vec::new();
        self.0.try_reserve_exact(bytes.div_ceil(CACHE_LINE)).map_err(|_| OutOfMemory(bytes))?;
        self.0.resize(bytes.div_ceil(CACHE_LINE), Line([0; CACHE_LINE]));
        Ok(())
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
        KEPT.set(Some(space));
        result
    }
}
