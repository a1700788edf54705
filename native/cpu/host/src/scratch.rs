//! Working memory that each thread keeps between kernels, so that it is still in that thread's cache.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use crate::OutOfMemory;
use crate::memory::{Block, lasting};

/// A thread keeps at most this many blocks of at most this size. Others go back to the pool.
const MAX_KEPT: usize = 4;
const MAX_KEPT_BYTES: usize = 1 << 20;
/// Small requests share one size, so that they do not crowd each other out.
const MIN_BYTES: usize = 32 << 10;

thread_local! {
    #[allow(clippy::vec_box, reason = "a tiny kernel notices the moves of a whole block")]
    static KEPT: RefCell<Vec<Box<Block>>> = const { RefCell::new(Vec::new()) };
}

/// Bytes on a 64-byte boundary, holding whatever an earlier user left. A thread may have several at once.
pub struct Scratch {
    block: ManuallyDrop<Box<Block>>,
    len: usize,
}

impl Scratch {
    #[inline]
    pub fn new(len: usize) -> Result<Scratch, OutOfMemory> {
        let kept = KEPT.with_borrow_mut(|kept| {
            let newest = kept.pop_if(|block| block.capacity >= len);
            newest.or_else(|| Some(kept.remove(kept.iter().rposition(|block| block.capacity >= len)?)))
        });
        let block = match kept {
            Some(block) => block,
            None if len <= MAX_KEPT_BYTES => lasting(|| Block::take(len.max(MIN_BYTES)).map(Box::new))?,
            None => Box::new(Block::take(len)?),
        };
        Ok(Scratch { block: ManuallyDrop::new(block), len })
    }

    /// The address, without borrowing the bytes.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.block.start.as_ptr()
    }
}

impl Deref for Scratch {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the block has at least `len` initialised bytes.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for Scratch {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and nothing else owns the block.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl Drop for Scratch {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let block = unsafe { ManuallyDrop::take(&mut self.block) };
        if block.capacity > MAX_KEPT_BYTES {
            return block.recycle();
        }
        KEPT.with_borrow_mut(|kept| {
            if kept.len() == MAX_KEPT {
                kept.remove(0).recycle();
            }
            kept.push(block);
        });
    }
}
