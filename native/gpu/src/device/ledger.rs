//! Proof that the device has done all that it was given.
//!
//! wgpu counts a Metal command buffer that failed or was killed as completed, and its readers would get stale numbers.
//! A compute pass is one command buffer there. So each ends with a *seal*: a dispatch that writes the next serial
//! number to the ledger, but only over the one before it. Every read-back brings the ledger with it.

use wgpu::BufferUsages;

use super::batch::{self, Batch};
use super::binding::{self, Bound};
use super::pipeline;
use crate::kernel::Shader;

pub(super) const LEDGER_BYTES: usize = 4;

const SEAL: &str = "
    @group(0) @binding(0) var<storage, read_write> ledger: u32;
    @group(0) @binding(1) var<uniform> serial: u32;

    @compute @workgroup_size(1) fn main() {
        if ledger + 1u == serial {
            ledger = serial;
        }
    }";

pub(super) struct Ledger {
    buffer: wgpu::Buffer,
    seal: Bound,
    /// How many seals there have been.
    pub serial: u64,
}

impl Ledger {
    pub fn new(device: &wgpu::Device, arguments: &wgpu::Buffer) -> Ledger {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC;
        let size = LEDGER_BYTES as u64;
        let buffer =
            device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false });
        let (pipeline, layout) = pipeline::compile(device, &Shader::handwritten(SEAL, &[true]));
        let group = binding::group(device, &layout, [buffer.as_entire_buffer_binding()], arguments);
        Ledger { buffer, seal: Bound { pipeline, group }, serial: 0 }
    }

    pub fn seal(&mut self, batch: &mut Batch) {
        self.serial += 1;
        batch.dispatch(self.seal.clone(), &[self.serial as u32], [1, 1]);
    }

    pub fn copy_to(&self, staging: &wgpu::Buffer, batch: &mut Batch) {
        batch.encode(batch::copy(self.buffer.as_entire_buffer_binding(), staging.as_entire_buffer_binding()));
    }
}

/// Whether a copy of the ledger shows every seal up to this one.
pub(super) fn is_complete(copy: &[u8], serial: u64) -> bool {
    copy == (serial as u32).to_le_bytes()
}
