//! The work of one submission, as it is gathered.

use super::binding::Bound;
use crate::kernel::MAX_ARGUMENTS;

/// No device asks for a coarser alignment of uniform buffers than 256 bytes.
const ARGUMENT_ALIGNMENT: usize = 64;
/// A batch is full at this many words of arguments, which is 512 KiB.
const FULL_ARGUMENTS: usize = 128 << 10;

pub(super) type Encode = Box<dyn FnOnce(&mut wgpu::CommandEncoder) + Send>;

enum Work {
    Dispatch { bound: Bound, argument_offset: u32, workgroups: [u32; 2] },
    Encode(Encode),
}

#[derive(Default)]
pub(super) struct Batch {
    work: Vec<Work>,
    arguments: Vec<u32>,
    /// In the units of [`crate::GpuKernel::cost`].
    pub cost: u64,
}

impl Batch {
    pub fn len(&self) -> usize {
        self.work.len()
    }

    pub fn is_empty(&self) -> bool {
        self.work.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.arguments.len() >= FULL_ARGUMENTS
    }

    pub fn ends_with_dispatch(&self) -> bool {
        matches!(self.work.last(), Some(Work::Dispatch { .. }))
    }

    pub fn dispatch(&mut self, bound: Bound, arguments: &[u32], workgroups: [u32; 2]) {
        let start = self.arguments.len().next_multiple_of(ARGUMENT_ALIGNMENT);
        self.arguments.resize(start, 0);
        self.arguments.extend(arguments);
        self.work.push(Work::Dispatch { bound, argument_offset: start as u32 * 4, workgroups });
    }

    pub fn encode(&mut self, encode: Encode) {
        self.work.push(Work::Encode(encode));
    }

    /// Neighbouring dispatches share a compute pass. The batch is left empty.
    pub fn submit(
        &mut self,
        device: &wgpu::Device,
        queue: &wgpu::Queue,
        arguments: &wgpu::Buffer,
    ) -> wgpu::SubmissionIndex {
        let mut encoder = device.create_command_encoder(&Default::default());
        let mut open_pass = None;
        for work in self.work.drain(..) {
            match work {
                Work::Dispatch { bound, argument_offset, workgroups: [x, y] } => {
                    let pass = open_pass
                        .get_or_insert_with(|| encoder.begin_compute_pass(&Default::default()).forget_lifetime());
                    pass.set_pipeline(&bound.pipeline);
                    pass.set_bind_group(0, &bound.group, &[argument_offset]);
                    pass.dispatch_workgroups(x, y, 1);
                }
                Work::Encode(encode) => {
                    open_pass = None;
                    encode(&mut encoder);
                }
            }
        }
        drop(open_pass);
        queue.write_buffer(arguments, 0, bytemuck::cast_slice(&self.arguments));
        self.arguments.clear();
        self.cost = 0;
        queue.submit([encoder.finish()])
    }
}

pub(super) fn copy(from: wgpu::BufferBinding, to: wgpu::BufferBinding) -> Encode {
    let (source, destination) = (from.buffer.clone(), to.buffer.clone());
    let (from, to, size) = (from.offset, to.offset, from.size.map(u64::from));
    Box::new(move |encoder| encoder.copy_buffer_to_buffer(&source, from, &destination, to, size))
}

/// It has room for the dispatch that fills a batch, and for the seal after that, which binds as much as any.
pub(super) fn argument_buffer(device: &wgpu::Device) -> wgpu::Buffer {
    device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: ((FULL_ARGUMENTS + 2 * MAX_ARGUMENTS) * 4) as u64,
        usage: wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST,
        mapped_at_creation: false,
    })
}
