//! Aligned, fallible, pooled host memory.
//!
//! Page faults on fresh memory can cost more than the kernel that fills it, so freed blocks wait in a
//! capped pool, by size class. Large blocks are mappings of their own, so that dropping one really returns it.
//! That is slow, so a janitor thread does it, and lives only while the pool holds something.
//!
//! The pool grows only for sizes that come back. A new block displaces as many bytes of the oldest ones, unless it
//! replaces one that was displaced lately. So work that repeats has all its blocks by its second pass, and work whose
//! sizes drift, or repeat in a cycle too long to hold, has about what it has had live at once.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use memmap2::MmapMut;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::OutOfMemory;
use crate::limit::Claim;

const ALIGNMENT: usize = 64;
/// Up to here the system allocator's per-thread cache is quicker than the pool's lock, so only a [`KeepPooled`]
/// has them pooled.
const MAX_UNPOOLED: usize = 512;
const MIN_MAPPED: usize = 64 << 10;
const HUGE_PAGE: usize = 2 << 20;
/// Eight classes to each doubling waste at most an eighth of a block.
const CLASS_BITS: u32 = 3;
/// Working memory has the classes from here on, so that tensors do not take what is set aside for a thread.
const WORKING_CLASSES: usize = (usize::BITS as usize) << CLASS_BITS;
/// The most bytes that the pool holds. The blocks that have waited longest go first.
const POOL_CAP: usize = 1 << 30;
/// A pool this small displaces nothing.
const FREE_BYTES: usize = 32 << 20;
/// Even sizes that come back displace others once the pool is this many times the most that has been live.
const MAX_TIMES_LIVE: usize = 2;
/// A block that nobody wants is returned after one to two of these.
const IDLE_PERIOD: Duration = Duration::from_secs(2);

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
/// How many [`KeepPooled`] there are. It changes under the pool's lock.
static KEEPERS: AtomicUsize = AtomicUsize::new(0);
static POOL: Mutex<Pool> = Mutex::new(Pool {
    classes: Vec::new(),
    bytes: 0,
    owed: 0,
    displaced_bytes: 0,
    most_live: 0,
    clock: 0,
    has_janitor: false,
});
static WAKE_JANITOR: Condvar = Condvar::new();

/// Bytes that start on a 64-byte boundary. They go back to the pool when dropped.
pub struct Memory {
    block: ManuallyDrop<Block>,
    len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MemoryStats {
    /// The total length of every [`Memory`].
    pub live_bytes: usize,
    pub pooled_bytes: usize,
    /// How many blocks, for tensors or as working memory, have ever come from the system.
    pub allocations: usize,
}

pub fn memory_stats() -> MemoryStats {
    let pooled_bytes = POOL.lock().bytes;
    MemoryStats { live_bytes: LIVE_BYTES.load(Relaxed), pooled_bytes, allocations: ALLOCATIONS.load(Relaxed) }
}

/// Gives every pooled block back to the system.
pub fn trim() {
    evict(&mut POOL.lock(), u64::MAX);
}

/// While one lives, blocks stay in the pool however long they are idle, so a run after a pause allocates none.
pub struct KeepPooled(());

impl Default for KeepPooled {
    fn default() -> KeepPooled {
        let _pool = POOL.lock();
        KEEPERS.fetch_add(1, Relaxed);
        KeepPooled(())
    }
}

impl Drop for KeepPooled {
    fn drop(&mut self) {
        let mut pool = POOL.lock();
        if KEEPERS.fetch_sub(1, Relaxed) == 1 {
            pool.classes.iter_mut().for_each(|class| class.provided = 0);
            WAKE_JANITOR.notify_one();
        }
    }
}

#[inline]
fn is_kept() -> bool {
    KEEPERS.load(Relaxed) > 0
}

impl Memory {
    /// Its contents are whatever an earlier user left.
    #[inline]
    pub fn new(len: usize) -> Result<Memory, OutOfMemory> {
        let block = ManuallyDrop::new(Block::take(Memory::room(len))?);
        LIVE_BYTES.fetch_add(len, Relaxed);
        Ok(Memory { block, len })
    }

    /// How many bytes may be read from the start of this many. A small kernel reads whole tiles of vectors, and
    /// would otherwise copy its operands first.
    #[inline]
    pub fn room(len: usize) -> usize {
        match len {
            9..=128 => 128,
            129..=8192 => len.next_multiple_of(512),
            _ => len,
        }
    }

    pub fn zeroed(len: usize) -> Result<Memory, OutOfMemory> {
        Memory::new(len).map(|mut memory| {
            memory.fill(0);
            memory
        })
    }

    pub fn copy_of(bytes: &[u8]) -> Result<Memory, OutOfMemory> {
        Memory::new(bytes.len()).map(|mut memory| {
            memory.copy_from_slice(bytes);
            memory
        })
    }

    /// The address, without borrowing the bytes.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.block.start.as_ptr()
    }
}

impl Deref for Memory {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the block has at least `len` bytes, all initialised when it was allocated.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for Memory {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and nothing else owns the block.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl Drop for Memory {
    #[inline]
    fn drop(&mut self) {
        LIVE_BYTES.fetch_sub(self.len, Relaxed);
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::take(&mut self.block) }.recycle();
    }
}

impl std::fmt::Debug for Memory {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "Memory({} bytes)", self.len)
    }
}

/// `capacity` initialised bytes from `start`, which go back to the system when dropped.
pub(crate) struct Block {
    pub start: NonNull<u8>,
    pub capacity: usize,
    class: usize,
    source: Source,
}

enum Source {
    Heap(NonNull<u8>),
    Mapping { _unmapped_on_drop: MmapMut, _claim: Claim },
}

// SAFETY: a block owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    fn take(len: usize) -> Result<Block, OutOfMemory> {
        Block::take_among(0, len, is_pooled(len))
    }

    pub fn take_working(len: usize) -> Result<Block, OutOfMemory> {
        Block::take_among(WORKING_CLASSES, len, true)
    }

    fn take_among(first_class: usize, len: usize, may_reuse: bool) -> Result<Block, OutOfMemory> {
        let (class, capacity) = size_class(len).ok_or(OutOfMemory(len))?;
        let allocate = || Block::allocate(first_class + class, capacity);
        let pooled = if may_reuse { POOL.lock().take(first_class + class, capacity) } else { None };
        let block = pooled.or_else(allocate).or_else(|| {
            trim();
            allocate()
        });
        block.ok_or(OutOfMemory(len))
    }

    /// While blocks are kept, sees to it that there are `count` for working memory of this length, as far as they fit.
    pub fn provide_working(len: usize, count: usize) {
        let Some((class, capacity)) = size_class(len).filter(|_| is_kept()) else { return };
        let mut pool = POOL.lock();
        let room = POOL_CAP.saturating_sub(pool.bytes) / capacity;
        let provided = &mut pool.class(WORKING_CLASSES + class).provided;
        let missing = count.saturating_sub(*provided).min(room);
        *provided = count.max(*provided);
        drop(pool);
        (0..missing).map_while(|_| Block::allocate(WORKING_CLASSES + class, capacity)).for_each(Block::recycle);
    }

    pub fn recycle(self) {
        if !is_pooled(self.capacity) {
            return;
        }
        let mut pool = POOL.lock();
        pool.put(self);
        if !pool.has_janitor {
            pool.has_janitor = std::thread::Builder::new().name("excubecl-memory".into()).spawn(janitor).is_ok();
        }
        if pool.bytes > POOL_CAP {
            WAKE_JANITOR.notify_one();
        }
    }

    fn allocate(class: usize, capacity: usize) -> Option<Block> {
        let (start, source) = if capacity < MIN_MAPPED { Block::on_heap(capacity) } else { Block::mapped(capacity) }?;
        ALLOCATIONS.fetch_add(1, Relaxed);
        Some(Block { start, capacity, class, source })
    }

    /// Aligning by hand keeps to the allocator's quick path.
    fn heap_layout(capacity: usize) -> Layout {
        Layout::array::<u8>(capacity + ALIGNMENT).expect("heap blocks are small")
    }

    fn on_heap(capacity: usize) -> Option<(NonNull<u8>, Source)> {
        // SAFETY: the layout is not empty.
        let base = NonNull::new(unsafe { alloc_zeroed(Block::heap_layout(capacity)) })?;
        // SAFETY: the allocation has `ALIGNMENT` spare bytes.
        let start = unsafe { base.add(base.addr().get().wrapping_neg() % ALIGNMENT) };
        Some((start, Source::Heap(base)))
    }

    fn mapped(capacity: usize) -> Option<(NonNull<u8>, Source)> {
        // Blocks that all began on a page boundary would compete for the same cache sets in every kernel.
        static STAGGER: AtomicUsize = AtomicUsize::new(0);
        let stagger = STAGGER.fetch_add(9 * ALIGNMENT, Relaxed) % 4096;
        let boundary = if capacity >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let claim = Claim::new(capacity)?;
        let mut mapping = MmapMut::map_anon(capacity.checked_add(stagger + boundary)?).ok()?;
        let skipped = mapping.as_ptr().addr().wrapping_neg() % boundary;
        #[cfg(target_os = "linux")]
        if capacity >= HUGE_PAGE {
            // Only advice: a kernel without huge pages refuses it, and nothing is lost.
            let _ = mapping.advise_range(memmap2::Advice::HugePage, skipped, capacity / HUGE_PAGE * HUGE_PAGE);
        }
        let start = NonNull::new(mapping.as_mut_ptr().wrapping_add(skipped + stagger))?;
        Some((start, Source::Mapping { _unmapped_on_drop: mapping, _claim: claim }))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Source::Heap(base) = self.source {
            // SAFETY: `on_heap` allocated it with this layout.
            unsafe { dealloc(base.as_ptr(), Block::heap_layout(self.capacity)) }
        }
    }
}

fn is_pooled(len: usize) -> bool {
    len > MAX_UNPOOLED || is_kept()
}

/// The index and capacity of the smallest class that holds `len` bytes.
pub(crate) fn size_class(len: usize) -> Option<(usize, usize)> {
    let shift = (len.max(MAX_UNPOOLED) - 1).ilog2() - CLASS_BITS;
    let steps = len.div_ceil(1 << shift);
    let capacity = steps.checked_mul(1 << shift).filter(|&capacity| capacity <= isize::MAX as usize / 2)?;
    Some((((shift as usize) << CLASS_BITS) + steps, capacity))
}

struct Pool {
    classes: Vec<Class>,
    bytes: usize,
    /// How many of them new blocks have displaced, and the janitor has yet to return.
    owed: usize,
    /// How many bytes have ever been displaced.
    displaced_bytes: u64,
    /// The most live bytes that it has seen since it was last empty and idle.
    most_live: usize,
    /// Counts the blocks that have arrived.
    clock: u64,
    has_janitor: bool,
}

#[derive(Default)]
struct Class {
    /// With the time that each arrived, oldest first.
    blocks: VecDeque<(u64, Block)>,
    /// The most that [`Block::provide_working`] has been asked for.
    provided: usize,
    /// The pool's `displaced_bytes` once each of its displaced blocks had gone, oldest first. Idleness drops them too.
    displaced: VecDeque<u64>,
}

impl Pool {
    /// The newest block, which is the likeliest to be in cache, of this class or one a little larger.
    fn take(&mut self, class: usize, capacity: usize) -> Option<Block> {
        // With no borrowing between classes, a run that repeats an earlier one finds every block that it needs.
        let reach = if is_kept() { 1 } else { 3 };
        let found = self.classes.iter_mut().skip(class).take(reach).find_map(|class| class.blocks.pop_back());
        let Some((_, block)) = found else {
            self.make_way(class, capacity);
            return None;
        };
        self.bytes -= block.capacity;
        Some(block)
    }

    /// For a block that is about to come from the system.
    #[cold]
    fn make_way(&mut self, class: usize, capacity: usize) {
        self.most_live = self.most_live.max(LIVE_BYTES.load(Relaxed).saturating_add(capacity));
        let spare = self.bytes.saturating_sub(FREE_BYTES);
        let most = self.most_live.saturating_mul(MAX_TIMES_LIVE);
        // If more than that has been displaced since, even the largest pool would have lost the block.
        let displaced = self.class(class).displaced.pop_back();
        let comes_back = displaced.is_some_and(|then| self.displaced_bytes - then < most as u64);
        let may_grow = is_kept() || (comes_back && spare < most);
        if spare > 0 && !may_grow {
            self.owed = spare.min(self.owed + capacity);
            WAKE_JANITOR.notify_one();
        }
    }

    fn put(&mut self, block: Block) {
        self.clock += 1;
        self.bytes += block.capacity;
        let arrival = self.clock;
        self.class(block.class).blocks.push_back((arrival, block));
    }

    fn class(&mut self, class: usize) -> &mut Class {
        if self.classes.len() <= class {
            self.classes.resize_with(class + 1, Class::default);
        }
        &mut self.classes[class]
    }

    /// The oldest block, if it had arrived by the time `stale`, is displaced, or the pool is over its cap.
    fn take_unwanted(&mut self, stale: u64) -> Option<Block> {
        let filled = self.classes.iter_mut().filter(|class| !class.blocks.is_empty());
        let oldest = filled.min_by_key(|class| class.blocks[0].0)?;
        let (arrival, block) = oldest.blocks.pop_front_if(|(arrival, block)| {
            *arrival <= stale || block.capacity <= self.owed || self.bytes > POOL_CAP
        })?;
        if arrival > stale {
            self.displaced_bytes += block.capacity as u64;
            oldest.displaced.push_back(self.displaced_bytes);
        }
        self.bytes -= block.capacity;
        self.owed = self.owed.saturating_sub(block.capacity);
        Some(block)
    }
}

fn evict(pool: &mut MutexGuard<Pool>, stale: u64) {
    while let Some(block) = pool.take_unwanted(stale) {
        MutexGuard::unlocked(pool, || drop(block));
    }
}

fn janitor() {
    let mut pool = POOL.lock();
    loop {
        let (stale, forgotten, deadline) = (pool.clock, pool.displaced_bytes, Instant::now() + IDLE_PERIOD);
        loop {
            evict(&mut pool, 0);
            if is_kept() {
                WAKE_JANITOR.wait(&mut pool);
            } else if WAKE_JANITOR.wait_until(&mut pool, deadline).timed_out() && !is_kept() {
                break;
            }
        }
        evict(&mut pool, stale);
        pool.classes.iter_mut().for_each(|class| class.displaced.retain(|&then| then > forgotten));
        if pool.bytes == 0 {
            (pool.has_janitor, pool.owed, pool.most_live) = (false, 0, 0);
            return;
        }
    }
}
