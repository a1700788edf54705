//! Gathers work into submissions, and waits for them.
//!
//! A submission that fails loses the work of every caller in it, so the device then counts as lost.

use std::collections::VecDeque;

use parking_lot::MutexGuard;

use super::Gpu;
use crate::Error;
use crate::kernel::MAX_ARGUMENTS;

/// A submission costs far more than a dispatch in it, yet the device should start early. CubeCL uses the same.
const BATCH: usize = 32;
/// How many submissions the host may be ahead, which bounds both memory and the wait of the next reader.
const MAX_IN_FLIGHT: usize = 4;
/// No device asks for a coarser alignment of uniform buffers than 256 bytes.
const ARGUMENT_ALIGNMENT: usize = 64;

pub(super) enum Work {
    Dispatch { pipeline: wgpu::ComputePipeline, group: wgpu::BindGroup, arguments: Vec<u32>, workgroups: [u32; 2] },
    Encode(Box<dyn FnOnce(&mut wgpu::CommandEncoder) + Send>),
}

impl Work {
    pub fn copy(from: wgpu::BufferBinding, to: wgpu::BufferBinding) -> Work {
        let (source, destination) = (from.buffer.clone(), to.buffer.clone());
        let (from, to, size) = (from.offset, to.offset, from.size.map(u64::from));
        Work::Encode(Box::new(move |encoder| encoder.copy_buffer_to_buffer(&source, from, &destination, to, size)))
    }
}

pub(super) struct Queue {
    queue: wgpu::Queue,
    pending: Vec<Work>,
    in_flight: VecDeque<wgpu::SubmissionIndex>,
}

impl Queue {
    pub fn new(queue: wgpu::Queue) -> Queue {
        Queue { queue, pending: Vec::new(), in_flight: VecDeque::new() }
    }

    fn submit(&mut self, device: &wgpu::Device, argument_buffer: &wgpu::Buffer) -> wgpu::SubmissionIndex {
        let mut encoder = device.create_command_encoder(&Default::default());
        let mut words = Vec::new();
        let mut open_pass = None;
        for work in self.pending.drain(..) {
            match work {
                Work::Dispatch { pipeline, group, arguments, workgroups: [x, y] } => {
                    let pass = open_pass
                        .get_or_insert_with(|| encoder.begin_compute_pass(&Default::default()).forget_lifetime());
                    words.resize(words.len().next_multiple_of(ARGUMENT_ALIGNMENT), 0);
                    pass.set_pipeline(&pipeline);
                    pass.set_bind_group(0, &group, &[words.len() as u32 * 4]);
                    pass.dispatch_workgroups(x, y, 1);
                    words.extend(arguments);
                }
                Work::Encode(encode) => {
                    open_pass = None;
                    encode(&mut encoder);
                }
            }
        }
        drop(open_pass);
        if !words.is_empty() {
            self.queue.write_buffer(argument_buffer, 0, bytemuck::cast_slice(&words));
        }
        self.queue.submit([encoder.finish()])
    }
}

pub(super) fn argument_buffer(device: &wgpu::Device) -> wgpu::Buffer {
    device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: (BATCH * MAX_ARGUMENTS * 4) as u64,
        usage: wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST,
        mapped_at_creation: false,
    })
}

impl Gpu {
    /// Waits for all queued work.
    pub fn sync(&self) -> Result<(), Error> {
        self.wait(self.submit(self.queue.lock())?)
    }

    /// Hands all queued work to the device, ahead of whatever an app submits next.
    pub fn flush(&self) -> Result<(), Error> {
        self.submit(self.queue.lock()).map(drop)
    }

    pub(super) fn enqueue(&self, work: Work) -> Result<(), Error> {
        self.check()?;
        let mut queue = self.queue.lock();
        queue.pending.push(work);
        if queue.pending.len() < BATCH { Ok(()) } else { self.submit(queue).map(drop) }
    }

    fn submit(&self, mut queue: MutexGuard<Queue>) -> Result<wgpu::SubmissionIndex, Error> {
        if let (Some(latest), true) = (queue.in_flight.back(), queue.pending.is_empty()) {
            return self.check().map(|()| latest.clone());
        }
        self.counters.submissions.count();
        let submitted = self.guarded(|| queue.submit(&self.device, &self.arguments));
        let index = submitted.map_err(|error| self.lose(error))?;
        queue.in_flight.push_back(index.clone());
        let oldest = if queue.in_flight.len() > MAX_IN_FLIGHT { queue.in_flight.pop_front() } else { None };
        drop(queue);
        oldest.map_or(Ok(()), |oldest| self.wait(oldest))?;
        Ok(index)
    }

    fn wait(&self, index: wgpu::SubmissionIndex) -> Result<(), Error> {
        self.counters.waits.count();
        let wait = wgpu::PollType::Wait { submission_index: Some(index), timeout: None };
        let polled = self.guarded(|| self.device.poll(wait));
        polled
            .and_then(|status| status.map(drop).map_err(|error| Error::Driver(error.to_string())))
            .map_err(|error| self.lose(error))
    }

    fn lose(&self, error: Error) -> Error {
        Error::Lost(self.lost.get_or_init(|| error.to_string()).trim().into())
    }
}
