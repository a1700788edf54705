//! A kernel's working memory. A thread keeps it between kernels, so that it is still in that thread's cache.
//!
//! Which thread does which task is chance. So that no later run needs memory that the first happened not to,
//! whatever one thread takes is also set aside for the others, while a [`crate::KeepPooled`] lives.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use crate::memory::{Block, size_class};
use crate::{OutOfMemory, thread_count, threads};

/// The sizes that a thread keeps. With few, most kernels reuse the same blocks, and untouched pages cost nothing.
const KEPT_SIZES: [usize; 3] = [4 << 10, 64 << 10, 1 << 20];
/// A matrix kernel holds up to this many blocks from task to task, and grows them. Which sizes they pass through
/// depends on the order of a thread's tasks, so this many of each are set aside.
const GROWING_BUFFERS: usize = 9;

thread_local! {
    static STOCK: RefCell<Stock> = const { RefCell::new(Stock { idle: [const { Vec::new() }; 3], taken: Vec::new() }) };
}

struct Stock {
    /// For each kept size, as many blocks as the thread has used at once.
    #[allow(clippy::vec_box, reason = "a tiny kernel notices the moves of a whole block")]
    idle: [Vec<Box<Block>>; KEPT_SIZES.len()],
    /// The capacity of every block that the thread has from the pool, idle or not.
    taken: Vec<usize>,
}

impl Stock {
    #[cold]
    fn take_from_pool(&mut self, len: usize) -> Result<Box<Block>, OutOfMemory> {
        let (_, capacity) = size_class(shelf(len).map_or(len, |shelf| KEPT_SIZES[shelf])).ok_or(OutOfMemory(len))?;
        let held = 1 + self.taken.iter().filter(|&&taken| taken == capacity).count();
        let threads = if shelf(len).is_some() { thread_count() } else { threads::sharing_now() };
        Block::provide_working(capacity, threads * held);
        for &size in KEPT_SIZES.iter().filter(|&&size| size <= capacity) {
            Block::provide_working(size, thread_count() * GROWING_BUFFERS);
        }
        let block = Block::take_working(capacity)?;
        self.taken.push(capacity);
        Ok(Box::new(block))
    }

    #[cold]
    fn give_to_pool(&mut self, block: Block) {
        if let Some(index) = self.taken.iter().position(|&capacity| capacity == block.capacity) {
            self.taken.swap_remove(index);
        }
        block.recycle();
    }
}

#[inline]
fn shelf(len: usize) -> Option<usize> {
    KEPT_SIZES.iter().position(|&size| len <= size)
}

/// Gives what this thread keeps back to the pool, for whichever thread works next.
pub fn release_scratch() {
    STOCK.with_borrow_mut(|stock| {
        while let Some(block) = stock.idle.iter_mut().find_map(Vec::pop) {
            stock.give_to_pool(*block);
        }
    });
}

/// Bytes on a 64-byte boundary, holding whatever an earlier user left. A thread may have several at once.
pub struct Scratch {
    block: ManuallyDrop<Box<Block>>,
    len: usize,
}

impl Scratch {
    #[inline]
    pub fn new(len: usize) -> Result<Scratch, OutOfMemory> {
        let block = STOCK.with_borrow_mut(|stock| {
            shelf(len).and_then(|shelf| stock.idle[shelf].pop()).map_or_else(|| stock.take_from_pool(len), Ok)
        })?;
        Ok(Scratch { block: ManuallyDrop::new(block), len })
    }

    /// The address, without borrowing the bytes.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.block.start.as_ptr()
    }

    /// How many bytes from [`Scratch::start`] on may be used, which is at least as many as were asked for.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.block.capacity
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
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let block = unsafe { ManuallyDrop::take(&mut self.block) };
        STOCK.with_borrow_mut(|stock| match shelf(self.len) {
            Some(shelf) => stock.idle[shelf].push(block),
            None => stock.give_to_pool(*block),
        });
    }
}
