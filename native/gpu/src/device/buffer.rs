//! Values in device memory.
//!
//! A freed buffer may be handed out while queued work still names it. That is safe because all work, uploads
//! included, takes effect in order.

use std::ops::Range;
use std::sync::Arc;

use excubecl_ir::Type;
use smallvec::SmallVec;
use wgpu::BufferUsages;

use super::Gpu;
use super::batch;
use super::pool::{Part, Pool};
use crate::error::require;
use crate::kernel::padded_words;
use crate::{Error, cost};

/// Enough for the intermediates of a model's run, and small beside a phone's memory.
const MAX_POOLED_BYTES: usize = 256 << 20;

/// One value on a device. Dropping it frees it.
pub struct GpuBuffer {
    ty: Type,
    /// All but the last hold `part_words`.
    parts: SmallVec<[Part; 1]>,
    part_words: usize,
    pool: Arc<Pool>,
}

/// Words of a value, all in the part with this id.
pub(super) struct Place<'a> {
    pub part: u64,
    pub binding: wgpu::BufferBinding<'a>,
}

impl GpuBuffer {
    pub fn ty(&self) -> Type {
        self.ty
    }

    /// Bytes on the device.
    pub fn size(&self) -> usize {
        self.parts.iter().map(Part::size).sum()
    }

    /// `None` unless the words lie in one part.
    pub(super) fn place(&self, words: &Range<usize>) -> Option<Place<'_>> {
        let Part { id, buffer, .. } = self.parts.get(words.start / self.part_words)?;
        let offset = (words.start % self.part_words * 4) as u64;
        let size = wgpu::BufferSize::new((words.len() as u64).checked_mul(4)?)?;
        let binding = wgpu::BufferBinding { buffer, offset, size: Some(size) };
        (size.get() <= buffer.size().checked_sub(offset)?).then_some(Place { part: *id, binding })
    }

    /// Some of its bytes in runs of at most `most` words, a power of two, each with the whole words that hold it.
    pub(super) fn runs(&self, bytes: Range<usize>, most: usize) -> impl Iterator<Item = (Range<usize>, Place<'_>)> {
        let step = 4 * most.min(self.part_words);
        (bytes.start / step * step..bytes.end).step_by(step).filter_map(move |boundary| {
            let run = boundary.max(bytes.start)..bytes.end.min(boundary + step);
            let place = self.place(&(run.start / 4..run.end.div_ceil(4)))?;
            (!run.is_empty()).then_some((run, place))
        })
    }
}

impl Drop for GpuBuffer {
    fn drop(&mut self) {
        self.parts.drain(..).for_each(|part| self.pool.give_back(part));
    }
}

impl Gpu {
    /// Its contents are unspecified.
    pub fn allocate(&self, ty: Type) -> Result<GpuBuffer, Error> {
        self.allocate_from(ty, false)
    }

    /// As [`Gpu::allocate`], for a value that goes before its run ends.
    pub fn allocate_temporary(&self, ty: Type) -> Result<GpuBuffer, Error> {
        self.allocate_from(ty, true)
    }

    fn allocate_from(&self, ty: Type, is_temporary: bool) -> Result<GpuBuffer, Error> {
        self.check()?;
        let (words, part_words) = (padded_words(ty), self.limits.buffer_words());
        // Shaders count words and elements in 32 bits.
        u32::try_from(words.max(ty.len)).map_err(|_| Error::OutOfMemory)?;
        let mut buffer = GpuBuffer { ty, parts: SmallVec::new(), part_words, pool: self.pool.clone() };
        for start in (0..words).step_by(part_words) {
            // Sixteen sizes to an octave let near sizes share buffers, and waste little.
            let needed = part_words.min(words - start) * 4;
            let size = needed.next_multiple_of((needed.next_power_of_two() / 32).max(256));
            buffer.parts.push(match self.pool.take(size, is_temporary) {
                Some(part) => part,
                None => self.pool.adopt(self.create(size)?, is_temporary),
            });
        }
        Ok(buffer)
    }

    /// A new buffer with the same contents.
    pub fn copy(&self, source: &GpuBuffer) -> Result<GpuBuffer, Error> {
        let copy = self.allocate(source.ty)?;
        self.copy_into(source, &copy).map(|()| copy)
    }

    pub fn copy_into(&self, source: &GpuBuffer, destination: &GpuBuffer) -> Result<(), Error> {
        require(self.owns(source) && self.owns(destination), "the buffer is on another device")?;
        require(source.ty == destination.ty, "the buffers differ in type")?;
        let [from, to] = [source, destination].map(|buffer| buffer.runs(0..source.ty.size(), usize::MAX));
        from.zip(to).try_for_each(|((run, from), (_, to))| {
            self.enqueue(cost::of_moving(2 * run.len()), batch::copy(from.binding, to.binding))
        })
    }

    /// Gives the pooled memory back to the system.
    pub fn trim(&self) -> Result<(), Error> {
        self.sync().and(self.trim_finished())
    }

    /// As [`Gpu::trim`], but it neither touches the queue nor waits. What unfinished work names is given back later.
    pub fn trim_finished(&self) -> Result<(), Error> {
        self.shrink_pool(0);
        self.staging.clear();
        self.guarded(|| self.device.poll(wgpu::PollType::Poll)).map(drop)
    }

    pub fn owns(&self, buffer: &GpuBuffer) -> bool {
        Arc::ptr_eq(&self.pool, &buffer.pool)
    }

    fn shrink_pool(&self, bytes: usize) {
        let surplus = self.pool.shrink_to(bytes);
        if !surplus.is_empty() {
            self.groups.forget(&surplus.iter().map(|part| part.id).collect());
        }
    }

    fn create(&self, size: usize) -> Result<wgpu::Buffer, Error> {
        self.shrink_pool(MAX_POOLED_BYTES);
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        match self.create_buffer(size, usage) {
            Err(Error::OutOfMemory) => {
                // Waiting takes a little memory too.
                self.trim_finished()?;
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
