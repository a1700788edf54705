//! An open device. Launches are queued, and take effect in order.
//!
//! It drives wgpu itself instead of through CubeCL's client, whose thread polls for as long as a tensor lives,
//! whose shader cache has no bound, and which takes over the error handlers of a device that an app shares.
//! Nothing here runs between calls.

mod adapter;
mod buffer;
mod counters;
mod matrix;
mod pipeline;
mod queue;
mod texture;
mod transfer;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

pub use adapter::{Adapter, adapter_count};
pub use buffer::GpuBuffer;
use excubecl_ir::{Kernel, Precision, Target};
use parking_lot::Mutex;
use smallvec::SmallVec;
pub use texture::*;

use crate::error::{panic_message, require};
use crate::kernel::{Command, MAX_ARGUMENTS, Span};
use crate::{Error, GpuKernel, Limits, Unsupported, on_deep_stack};
use buffer::Pool;
use counters::Counters;
use pipeline::Pipelines;
use queue::{Queue, Work};

/// Any thread may use it.
pub struct Gpu {
    device: wgpu::Device,
    limits: Limits,
    queue: Mutex<Queue>,
    counters: Counters,
    /// Holds the arguments of one submission's dispatches.
    arguments: wgpu::Buffer,
    pool: Arc<Pool>,
    pipelines: Pipelines,
    /// Why it can no longer be used.
    lost: Arc<OnceLock<String>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub live_bytes: usize,
    pub pooled_bytes: usize,
    /// How many shaders the driver has been given so far.
    pub shaders_compiled: usize,
    /// How often the device's queue has been given work so far.
    pub submissions: usize,
    pub dispatches: usize,
    /// How often the host has waited for the device, be it for a result or for room in the queue.
    pub waits: usize,
    pub bind_groups: usize,
}

impl Gpu {
    /// Opens the [`Adapter`] of this index, held to `limits` where its own are wider.
    pub fn open(index: usize, limits: Limits) -> Result<Gpu, Error> {
        let (device, queue, limits) = on_deep_stack(|| adapter::request_device(index, limits)).map_err(Error::Driver)??;
        let gpu = Gpu::new(device, queue, limits)?;
        let lost = gpu.lost.clone();
        gpu.device.set_device_lost_callback(move |reason, message| _ = lost.set(format!("{reason:?} {message}")));
        Ok(gpu)
    }

    /// Works on a device that an app also uses, and leaves its handlers alone.
    pub fn share(device: wgpu::Device, queue: wgpu::Queue) -> Result<Gpu, Error> {
        Gpu::new(device, queue, Limits { matrix_sizes: 0, ..Limits::WIDEST })
    }

    fn new(device: wgpu::Device, queue: wgpu::Queue, limits: Limits) -> Result<Gpu, Error> {
        require(adapter::is_capable(&device.limits()), "the device is below wgpu's portable compute limits")?;
        Ok(Gpu {
            limits: Limits::of(&device.limits(), device.features()).meet(limits),
            queue: Mutex::new(Queue::new(queue)),
            counters: Counters::default(),
            arguments: scoped(&device, || queue::argument_buffer(&device))?,
            pool: Arc::default(),
            pipelines: Pipelines::default(),
            lost: Arc::default(),
            device,
        })
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub fn target(&self) -> Target {
        self.limits.target()
    }

    pub fn usage(&self) -> Usage {
        let (live_bytes, pooled_bytes) = self.pool.bytes();
        let Counters { shaders_compiled, submissions, dispatches, waits, bind_groups } = &self.counters;
        Usage {
            live_bytes,
            pooled_bytes,
            shaders_compiled: shaders_compiled.get(),
            submissions: submissions.get(),
            dispatches: dispatches.get(),
            waits: waits.get(),
            bind_groups: bind_groups.get(),
        }
    }

    /// The wgpu device underneath.
    pub fn device(&self) -> &wgpu::Device {
        &self.device
    }

    /// Whether every call now fails. Opening the adapter again gives a new device.
    pub fn is_lost(&self) -> bool {
        self.lost.get().is_some()
    }

    pub fn prepare(&self, kernel: &Kernel, precision: Precision) -> Result<GpuKernel, Unsupported> {
        GpuKernel::new(kernel, self.limits, precision)
    }

    /// For an op that meets ever new shapes: it passes over the faster shaders that only some shapes can use.
    pub fn prepare_general(&self, kernel: &Kernel, precision: Precision) -> Result<GpuKernel, Unsupported> {
        crate::plan::plan(kernel, self.limits, precision, true)
    }

    /// Queues a kernel. It blocks to compile a shader on first use, and while the device is far behind.
    pub fn launch(&self, kernel: &GpuKernel, inputs: &[&GpuBuffer], outputs: &[&GpuBuffer]) -> Result<(), Error> {
        let fit = |buffers: &[&GpuBuffer], types: &[_]| {
            buffers.iter().map(|buffer| buffer.ty()).eq(types.iter().copied())
                && buffers.iter().all(|buffer| self.owns(buffer))
        };
        require(fit(inputs, &kernel.inputs) && fit(outputs, &kernel.outputs), "the buffers do not fit the kernel")?;
        let scratch = kernel.scratch.iter().map(|&ty| self.allocate(ty)).collect::<Result<Vec<_>, _>>()?;
        let operands: SmallVec<[_; 8]> = inputs.iter().chain(outputs).copied().chain(&scratch).collect();
        let locate = |span: &Span, written: bool| {
            let operand = operands.get(span.operand).filter(|_| !written || span.operand >= inputs.len());
            let binding = operand.and_then(|operand| operand.binding(&span.words));
            binding.ok_or_else(|| Error::Invalid("the kernel was not planned for this device's limits".into()))
        };
        for command in &kernel.commands {
            let work = match command {
                Command::Copy { from, to } => Work::copy(locate(from, false)?, locate(to, true)?),
                Command::Dispatch { shader, bindings, arguments, workgroups } => {
                    let most = self.device.limits().max_compute_workgroups_per_dimension;
                    let fits = (1..=MAX_ARGUMENTS).contains(&arguments.len())
                        && bindings.len() == shader.writes.len()
                        && workgroups.iter().all(|&count| count <= most);
                    require(fits, "a dispatch does not fit its shader or the device")?;
                    let buffers = bindings.iter().zip(&shader.writes).map(|(span, &written)| locate(span, written));
                    let (pipeline, group) = self.bind(shader, buffers.collect::<Result<_, _>>()?)?;
                    self.counters.dispatches.count();
                    Work::Dispatch { pipeline, group, arguments: arguments.clone(), workgroups: *workgroups }
                }
            };
            self.enqueue(work)?;
        }
        Ok(())
    }

    /// Makes wgpu calls, and gives whatever they report, or panic with, as a value.
    fn guarded<T>(&self, calls: impl FnOnce() -> T) -> Result<T, Error> {
        self.check()?;
        let result = scoped(&self.device, calls).map_err(|error| self.diagnose(error))?;
        self.check().map(|()| result)
    }

    /// The loss of the device, if that is behind an error. wgpu reports one only when it is next polled.
    fn diagnose(&self, error: Error) -> Error {
        _ = scoped(&self.device, || self.device.poll(wgpu::PollType::wait_indefinitely()));
        self.check().err().unwrap_or(error)
    }

    fn check(&self) -> Result<(), Error> {
        self.lost.get().map_or(Ok(()), |reason| Err(Error::Lost(reason.trim().into())))
    }
}

fn scoped<T>(device: &wgpu::Device, calls: impl FnOnce() -> T) -> Result<T, Error> {
    use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
    let scopes = [Internal, Validation, OutOfMemory].map(|filter| device.push_error_scope(filter));
    let mut result = catch_unwind(AssertUnwindSafe(calls)).map_err(|panic| Error::Driver(panic_message(panic)));
    for scope in scopes.into_iter().rev() {
        match pollster::block_on(scope.pop()) {
            Some(wgpu::Error::OutOfMemory { .. }) => result = Err(Error::OutOfMemory),
            Some(error) if result.is_ok() => result = Err(Error::Driver(error.to_string())),
            _ => {}
        }
    }
    result
}
