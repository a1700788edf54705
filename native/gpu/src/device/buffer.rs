//! Device memory, and the pool that it returns to.
//!
//! A freed buffer may be handed out while queued work still names it. That is safe because all work, uploads
//! included, takes effect in order.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use excubecl_ir::Type;
use parking_lot::Mutex;
use smallvec::SmallVec;
use wgpu::BufferUsages;

use super::Gpu;
use super::queue::Work;
use crate::Error;
use crate::error::require;
use crate::kernel::padded_words;

/// Enough for the intermediates of a model's run, and small beside a phone's memory.
const MAX_POOLED_BYTES: usize = 256 << 20;
/// Keeps the search for a size short, and the count of a driver's objects low.
const MAX_POOLED_BUFFERS: usize = 512;

/// One value on a device. Dropping it frees it.
pub struct GpuBuffer {
    ty: Type,
    /// All but the last hold `part_words`.
    parts: SmallVec<[wgpu::Buffer; 1]>,
    part_words: usize,
    pool: Arc<Pool>,
}

#[derive(Default)]
pub(super) struct Pool(Mutex<Shelf>);

#[derive(Default)]
struct Shelf {
    /// The longest unused first.
    free: VecDeque<wgpu::Buffer>,
    free_bytes: usize,
    live_bytes: usize,
}

impl GpuBuffer {
    pub fn ty(&self) -> Type {
        self.ty
    }

    /// Bytes on the device.
    pub fn size(&self) -> usize {
        self.parts.iter().map(|part| part.size() as usize).sum()
    }

    /// `None` unless the words lie in one part.
    pub(super) fn binding(&self, words: &Range<usize>) -> Option<wgpu::BufferBinding<'_>> {
        let buffer = self.parts.get(words.start / self.part_words)?;
        let offset = (words.start % self.part_words * 4) as u64;
        let size = wgpu::BufferSize::new((words.len() as u64).checked_mul(4)?)?;
        (size.get() <= buffer.size().checked_sub(offset)?).then_some(wgpu::BufferBinding {
            buffer,
            offset,
            size: Some(size),
        })
    }

    /// Its bytes in runs of at most `most` words, a power of two, each with the whole words that hold it.
    pub(super) fn runs(&self, most: usize) -> impl Iterator<Item = (Range<usize>, wgpu::BufferBinding<'_>)> {
        let (size, step) = (self.ty.size(), 4 * most.min(self.part_words));
        (0..size).step_by(step).filter_map(move |start| {
            let end = size.min(start + step);
            Some((start..end, self.binding(&(start / 4..end.div_ceil(4)))?))
        })
    }
}

impl Drop for GpuBuffer {
    fn drop(&mut self) {
        let mut shelf = self.pool.0.lock();
        let size = self.size();
        shelf.live_bytes -= size;
        shelf.free_bytes += size;
        shelf.free.extend(self.parts.drain(..));
    }
}

impl Pool {
    /// Live and pooled.
    pub fn bytes(&self) -> (usize, usize) {
        let shelf = self.0.lock();
        (shelf.live_bytes, shelf.free_bytes)
    }

    fn take(&self, size: usize) -> Option<wgpu::Buffer> {
        let mut shelf = self.0.lock();
        let at = shelf.free.iter().rposition(|buffer| buffer.size() == size as u64)?;
        shelf.free_bytes -= size;
        shelf.free.remove(at)
    }

    /// Freeing can wait for the driver, so it is done outside the lock, and never by the drop of a `GpuBuffer`.
    fn shrink_to(&self, bytes: usize) {
        let oldest = || {
            let shelf = &mut *self.0.lock();
            let is_over = shelf.free_bytes > bytes || shelf.free.len() > MAX_POOLED_BUFFERS;
            shelf.free.pop_front_if(|_| is_over).inspect(|buffer| shelf.free_bytes -= buffer.size() as usize)
        };
        std::iter::from_fn(oldest).for_each(drop);
    }
}

impl Gpu {
    /// Its contents are unspecified.
    pub fn allocate(&self, ty: Type) -> Result<GpuBuffer, Error> {
        self.check()?;
        let (words, part_words) = (padded_words(ty), self.limits.buffer_words());
        // Shaders count words in 32 bits.
        u32::try_from(words).map_err(|_| Error::OutOfMemory)?;
        let mut buffer = GpuBuffer { ty, parts: SmallVec::new(), part_words, pool: self.pool.clone() };
        for start in (0..words).step_by(part_words) {
            // Sixteen sizes to an octave let near sizes share buffers, and waste little.
            let needed = part_words.min(words - start) * 4;
            let size = needed.next_multiple_of((needed.next_power_of_two() / 32).max(256));
            buffer.parts.push(self.pool.take(size).map_or_else(|| self.create(size), Ok)?);
            self.pool.0.lock().live_bytes += size;
        }
        Ok(buffer)
    }

    /// A new buffer with the same contents.
    pub fn copy(&self, source: &GpuBuffer) -> Result<GpuBuffer, Error> {
        require(self.owns(source), "the buffer is on another device")?;
        let copy = self.allocate(source.ty)?;
        for ((_, from), (_, to)) in source.runs(usize::MAX).zip(copy.runs(usize::MAX)) {
            self.enqueue(Work::copy(from, to))?;
        }
        Ok(copy)
    }

    /// Gives the pooled memory back to the system.
    pub fn trim(&self) -> Result<(), Error> {
        self.pool.shrink_to(0);
        self.sync()
    }

    /// As [`Gpu::trim`], but it neither touches the queue nor waits. What unfinished work names is given back later.
    pub fn trim_finished(&self) -> Result<(), Error> {
        self.pool.shrink_to(0);
        self.guarded(|| self.device.poll(wgpu::PollType::Poll)).map(drop)
    }

    pub fn owns(&self, buffer: &GpuBuffer) -> bool {
        Arc::ptr_eq(&self.pool, &buffer.pool)
    }

    fn create(&self, size: usize) -> Result<wgpu::Buffer, Error> {
        self.pool.shrink_to(MAX_POOLED_BYTES);
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        match self.create_buffer(size, usage) {
            Err(Error::OutOfMemory) => {
                self.trim()?;
                self.create_buffer(size, usage)
            }
            result => result,
        }
    }

    pub(super) fn create_buffer(&self, size: usize, usage: BufferUsages) -> Result<wgpu::Buffer, Error> {
        let descriptor = wgpu::BufferDescriptor { label: None, size: size as u64, usage, mapped_at_creation: false };
        self.guarded(|| self.device.create_buffer(&descriptor))
    }
}
