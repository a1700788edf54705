//! Moves values between host memory and the device.

use std::sync::{Arc, LazyLock, mpsc};

use excubecl_ir::Type;
use parking_lot::Mutex;
use wgpu::BufferUsages;

use super::buffer::Place;
use super::ledger::{self, LEDGER_BYTES};
use super::{Gpu, GpuBuffer, batch};
use crate::error::require;
use crate::kernel::Shader;
use crate::{Error, cost};

/// 16 MiB at a time bounds the staging memory of a large tensor.
const STAGED_WORDS: usize = 4 << 20;
/// So few bytes travel as the arguments of a dispatch, which needs no staging buffer and ends no compute pass.
const MAX_INLINE_BYTES: usize = 4 << 10;
/// Beyond this size, making a staging buffer costs little beside filling it.
const MAX_KEPT_STAGING_BYTES: usize = 1 << 20;
const MAX_KEPT_STAGING_BUFFERS: usize = 16;

const WRITE_ARGUMENTS: &str = "
    @group(0) @binding(0) var<storage, read_write> destination: array<u32>;
    // The count of words, and from the second vector on, the words.
    @group(0) @binding(1) var<uniform> arguments: array<vec4u, 1024>;

    @compute @workgroup_size(64) fn main(@builtin(local_invocation_index) thread: u32) {
        for (var at = thread; at < arguments[0].x; at += 64u) {
            destination[at] = arguments[1u + at / 4u][at % 4u];
        }
    }";

pub(super) static WRITE: LazyLock<Arc<Shader>> = LazyLock::new(|| Shader::handwritten(WRITE_ARGUMENTS, &[true]).into());

/// As many of a buffer's bytes, from `offset` on, as fill `bytes`.
pub struct Read<'a> {
    pub buffer: &'a GpuBuffer,
    pub offset: usize,
    pub bytes: &'a mut [u8],
}

/// Whole words of the device, of which `bytes` takes those after the first `skipped`.
pub(super) struct Piece<'a> {
    source: wgpu::BufferBinding<'a>,
    skipped: usize,
    bytes: &'a mut [u8],
}

/// Unmapped buffers that earlier read-backs used.
#[derive(Default)]
pub(super) struct Staging(Mutex<Vec<wgpu::Buffer>>);

impl Piece<'_> {
    fn staged_bytes(&self) -> usize {
        (self.skipped + self.bytes.len()).next_multiple_of(4)
    }
}

impl Staging {
    pub fn clear(&self) {
        let _freed_after_unlocking = std::mem::take(&mut *self.0.lock());
    }

    fn take(&self, size: usize) -> Option<wgpu::Buffer> {
        let mut kept = self.0.lock();
        let at = kept.iter().position(|buffer| buffer.size() >= size as u64)?;
        Some(kept.swap_remove(at))
    }

    fn keep(&self, buffer: wgpu::Buffer) {
        let mut kept = self.0.lock();
        if buffer.size() <= MAX_KEPT_STAGING_BYTES as u64 && kept.len() < MAX_KEPT_STAGING_BUFFERS {
            kept.push(buffer);
        }
    }
}

impl Gpu {
    /// A new buffer of elements that are given as they are stored in host memory.
    pub fn upload(&self, ty: Type, bytes: &[u8]) -> Result<GpuBuffer, Error> {
        let buffer = self.allocate(ty)?;
        self.write(&buffer, bytes)?;
        Ok(buffer)
    }

    /// Replaces a buffer's contents, after the work queued so far.
    pub fn write(&self, buffer: &GpuBuffer, bytes: &[u8]) -> Result<(), Error> {
        require(self.owns(buffer), "the buffer is on another device")?;
        require(bytes.len() == buffer.ty().size(), "the data and the buffer differ in size")?;
        buffer.runs(0..bytes.len(), STAGED_WORDS).try_for_each(|(run, destination)| match run.len() {
            ..=MAX_INLINE_BYTES => self.write_inline(&bytes[run], destination),
            _ => self.write_staged(&bytes[run], destination),
        })
    }

    /// Waits for the work queued so far, and gives the elements as they are stored in host memory.
    pub fn download(&self, buffer: &GpuBuffer, bytes: &mut [u8]) -> Result<(), Error> {
        require(bytes.len() == buffer.ty().size(), "the data and the buffer differ in size")?;
        self.read([Read { buffer, offset: 0, bytes }])
    }

    /// As [`Gpu::download`], for parts of several buffers. It waits once for every 16 MiB.
    pub fn read<'a>(&self, reads: impl IntoIterator<Item = Read<'a>>) -> Result<(), Error> {
        let (mut pieces, mut staged) = (Vec::new(), 0);
        for Read { buffer, offset, mut bytes } in reads {
            require(self.owns(buffer), "the buffer is on another device")?;
            let end = offset.saturating_add(bytes.len());
            require(end <= buffer.ty().size(), "the bytes to read lie outside the buffer")?;
            for (run, source) in buffer.runs(offset..end, STAGED_WORDS) {
                let bytes = bytes.split_off_mut(..run.len()).expect("the runs make up the bytes");
                let piece = Piece { source: source.binding, skipped: run.start % 4, bytes };
                if staged + piece.staged_bytes() > 4 * STAGED_WORDS {
                    self.read_back(&mut std::mem::take(&mut pieces))?;
                    staged = 0;
                }
                staged += piece.staged_bytes();
                pieces.push(piece);
            }
        }
        if pieces.is_empty() { Ok(()) } else { self.read_back(&mut pieces) }
    }

    /// One submission and one wait. The staging buffer holds the ledger, and then each piece.
    pub(super) fn read_back(&self, pieces: &mut [Piece]) -> Result<(), Error> {
        let size = LEDGER_BYTES + pieces.iter().map(Piece::staged_bytes).sum::<usize>();
        let staging = self.staging.take(size).map_or_else(|| self.create_staging(size), Ok)?;
        let mut offset = LEDGER_BYTES as u64;
        let copy = |piece: &Piece| {
            let destination = wgpu::BufferBinding { buffer: &staging, offset, size: None };
            offset += piece.staged_bytes() as u64;
            batch::copy(piece.source.clone(), destination)
        };
        let submission = self.submit_reading(&staging, pieces.iter().map(copy).collect())?;

        let (sender, mapped) = mpsc::channel();
        self.guarded(|| staging.map_async(wgpu::MapMode::Read, ..size as u64, move |result| _ = sender.send(result)))?;
        self.wait(&submission)?;
        // Another thread's wait may be the one that reports it, a moment later.
        mapped.recv().map_err(driver_error)?.map_err(driver_error)?;
        let view = staging.get_mapped_range(..size as u64).map_err(driver_error)?;
        let (ledger, mut rest) = view.split_at(LEDGER_BYTES);
        if !ledger::is_complete(ledger, submission.serial) {
            return Err(self.lose("it dropped some of its work, as a driver does when that fails or takes too long"));
        }
        for piece in pieces {
            piece.bytes.copy_from_slice(&rest[piece.skipped..][..piece.bytes.len()]);
            rest = &rest[piece.staged_bytes()..];
        }
        drop(view);
        self.settle(&submission);
        self.guarded(|| staging.unmap()).map(|()| self.staging.keep(staging))
    }

    fn create_staging(&self, size: usize) -> Result<wgpu::Buffer, Error> {
        let size = if size <= MAX_KEPT_STAGING_BYTES { size.next_power_of_two().max(4 << 10) } else { size };
        self.create_buffer(size, BufferUsages::MAP_READ | BufferUsages::COPY_DST)
    }

    fn write_inline(&self, bytes: &[u8], destination: Place) -> Result<(), Error> {
        let words = bytes.len().div_ceil(4);
        let mut arguments = vec![0; 4 + words];
        arguments[0] = words as u32;
        bytemuck::cast_slice_mut(&mut arguments[4..])[..bytes.len()].copy_from_slice(bytes);
        self.enqueue_dispatch(self.bind(&WRITE, &[destination])?, &arguments, [1, 1], cost::of_moving(bytes.len()))
    }

    fn write_staged(&self, bytes: &[u8], destination: Place) -> Result<(), Error> {
        let (size, usage) = (bytes.len().next_multiple_of(4) as u64, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC);
        let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: true };
        let staging = self.guarded(|| self.device.create_buffer(&descriptor))?;
        self.guarded(|| {
            let mut view = staging.get_mapped_range_mut(..)?;
            view.slice(..bytes.len()).copy_from_slice(bytes);
            drop(view);
            staging.unmap();
            Ok::<_, wgpu::MapRangeError>(())
        })?
        .map_err(|error| self.diagnose(driver_error(error)))?;
        // Counted so that a submission holds at most a full run of staging memory.
        let share = self.limits.submission_cost.div_ceil(4 * STAGED_WORDS as u64).saturating_mul(size);
        self.enqueue(share, batch::copy(staging.as_entire_buffer_binding(), destination.binding))
    }
}

pub(super) fn driver_error(error: impl ToString) -> Error {
    Error::Driver(error.to_string())
}
