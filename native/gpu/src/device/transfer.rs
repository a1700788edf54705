//! Moves values between host memory and the device, widening narrow elements on the way in.

use std::sync::mpsc;

use excubecl_ir::{DType, Type};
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
        let dtype = self.transferred(buffer, bytes)?;
        for (elements, destination) in buffer.runs(STAGED_WORDS) {
            let stored = &bytes[elements.start * dtype.size()..elements.end * dtype.size()];
            let size = (elements.len() * dtype.lane().size()) as u64;
            let usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
            let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: true };
            let staging = self.guarded(|| self.device.create_buffer(&descriptor))?;
            self.guarded(|| {
                let mut view = staging.get_mapped_range_mut(..)?;
                if dtype.is_narrow() {
                    let words = stored.chunks_exact(dtype.size()).map(|element| widen(dtype, element).to_le_bytes());
                    view.slice(..).into_chunks().0.write_iter(words);
                } else {
                    view.slice(..).copy_from_slice(stored);
                }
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
        let dtype = self.transferred(buffer, bytes)?;
        for (elements, source) in buffer.runs(STAGED_WORDS) {
            let size = elements.len() * dtype.lane().size();
            let staging = self.create_buffer(size, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
            self.enqueue(Work::copy(source, staging.as_entire_buffer_binding()))?;
            self.flush()?;
            let (sender, mapped) = mpsc::channel();
            self.guarded(|| staging.map_async(wgpu::MapMode::Read, .., move |result| _ = sender.send(result)))?;
            self.sync()?;
            // Another thread's wait may be the one that reports it, a moment later.
            mapped.recv().map_err(driver_error)?.map_err(driver_error)?;
            let view = staging.get_mapped_range(..).map_err(driver_error)?;
            let stored = &mut bytes[elements.start * dtype.size()..elements.end * dtype.size()];
            if dtype.is_narrow() {
                for (element, &word) in stored.chunks_exact_mut(dtype.size()).zip(view.as_chunks().0) {
                    let word = u32::from_le_bytes(word);
                    let bits = if dtype.is_float() { dtype.encode(f32::from_bits(word)) } else { word };
                    element.copy_from_slice(&bits.to_le_bytes()[..dtype.size()]);
                }
            } else {
                stored.copy_from_slice(&view);
            }
        }
        Ok(())
    }

    fn transferred(&self, buffer: &GpuBuffer, bytes: &[u8]) -> Result<DType, Error> {
        require(self.owns(buffer), "the buffer is on another device")?;
        require(bytes.len() == buffer.ty().size(), "the data and the buffer differ in size")?;
        Ok(buffer.ty().dtype)
    }
}

#[inline]
fn widen(dtype: DType, element: &[u8]) -> u32 {
    let bits = element.iter().rev().fold(0, |bits, &byte| bits << 8 | u32::from(byte));
    let spare = 32 - dtype.bits();
    match (dtype.is_float(), dtype.is_signed_integer()) {
        (true, _) => dtype.decode(bits).to_bits(),
        (_, true) => ((bits << spare) as i32 >> spare) as u32,
        _ => bits << spare >> spare,
    }
}

pub(super) fn driver_error(error: impl ToString) -> Error {
    Error::Driver(error.to_string())
}
