//! Moves values between host memory and the device.

use std::sync::mpsc;

use excubecl_ir::Type;
use wgpu::BufferUsages;

use super::queue::Work;
use super::{Gpu, GpuBuffer};
use crate::Error;
use crate::error::require;

/// 16 MiB at a time bounds the staging memory of a large tensor.
const STAGED_WORDS: usize = 4 << 20;

impl Gpu {
    /// A new buffer of elements that are given as they are stored in host memory.
    pub fn upload(&self, ty: Type, bytes: &[u8]) -> Result<GpuBuffer, Error> {
        let buffer = self.allocate(ty)?;
        self.write(&buffer, bytes)?;
        Ok(buffer)
    }

    /// Replaces a buffer's contents, after the work queued so far.
    pub fn write(&self, buffer: &GpuBuffer, bytes: &[u8]) -> Result<(), Error> {
        self.check_transfer(buffer, bytes)?;
        for (run, destination) in buffer.runs(STAGED_WORDS) {
            let (stored, size) = (&bytes[run.clone()], run.len().next_multiple_of(4) as u64);
            let usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
            let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: true };
            let staging = self.guarded(|| self.device.create_buffer(&descriptor))?;
            self.guarded(|| {
                let mut view = staging.get_mapped_range_mut(..)?;
                view.slice(..stored.len()).copy_from_slice(stored);
                drop(view);
                staging.unmap();
                Ok::<_, wgpu::MapRangeError>(())
            })?
            .map_err(|error| self.diagnose(driver_error(error)))?;
            self.enqueue(Work::copy(staging.as_entire_buffer_binding(), destination))?;
            if size as usize > STAGED_WORDS {
                self.flush()?;
            }
        }
        Ok(())
    }

    /// Waits for the work queued so far, and gives the elements as they are stored in host memory.
    pub fn download(&self, buffer: &GpuBuffer, bytes: &mut [u8]) -> Result<(), Error> {
        self.check_transfer(buffer, bytes)?;
        for (run, source) in buffer.runs(STAGED_WORDS) {
            let size = run.len().next_multiple_of(4);
            let staging = self.create_buffer(size, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
            self.enqueue(Work::copy(source, staging.as_entire_buffer_binding()))?;
            self.flush()?;
            let (sender, mapped) = mpsc::channel();
            self.guarded(|| staging.map_async(wgpu::MapMode::Read, .., move |result| _ = sender.send(result)))?;
            self.sync()?;
            // Another thread's wait may be the one that reports it, a moment later.
            mapped.recv().map_err(driver_error)?.map_err(driver_error)?;
            let view = staging.get_mapped_range(..).map_err(driver_error)?;
            bytes[run.clone()].copy_from_slice(&view[..run.len()]);
        }
        Ok(())
    }

    fn check_transfer(&self, buffer: &GpuBuffer, bytes: &[u8]) -> Result<(), Error> {
        require(self.owns(buffer), "the buffer is on another device")?;
        require(bytes.len() == buffer.ty().size(), "the data and the buffer differ in size")
    }
}

pub(super) fn driver_error(error: impl ToString) -> Error {
    Error::Driver(error.to_string())
}
