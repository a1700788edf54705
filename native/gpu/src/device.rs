//! An open device. Launches are queued, and take effect in order.
//!
//! It drives wgpu itself instead of through CubeCL's client, whose thread polls for as long as a tensor lives,
//! whose shader cache has no bound, and which takes over the error handlers of a device that an app shares.
//! Nothing here runs between calls.

mod adapter;
mod batch;
mod binding;
mod buffer;
mod check;
mod counters;
mod ledger;
mod matrix;
mod pipeline;
mod pool;
mod queue;
mod texture;
mod transfer;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

pub use adapter::{Adapter, adapter_count, enumerations};
pub use buffer::GpuBuffer;
pub use check::Probe;
use excubecl_ir::{Kernel, Precision, Target};
use parking_lot::Mutex;
pub use pipeline::COMPILATION;
use smallvec::SmallVec;
pub use texture::*;
pub use transfer::Read;

use crate::error::{panic_message, require};
use crate::kernel::{Command, MAX_ARGUMENTS, Span};
use crate::{Error, GpuKernel, Limits, Unsupported, cost, on_deep_stack};
use binding::Groups;
use counters::Counters;
use ledger::Ledger;
use pipeline::Pipelines;
use pool::Pool;
use queue::Queue;
use transfer::Staging;

/// Any thread may use it.
pub struct Gpu {
    device: wgpu::Device,
    limits: Limits,
    queue: Mutex<Queue>,
    counters: Counters,
    /// Holds the arguments of one submission's dispatches.
    arguments: wgpu::Buffer,
    pool: Arc<Pool>,
    staging: Staging,
    pipelines: Pipelines,
    groups: Groups,
    failed_features: Vec<&'static str>,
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
    /// Those of kernels.
    pub dispatches: usize,
    /// How often the host has waited for the device, be it for a result or for room in the queue.
    pub waits: usize,
    pub bind_groups: usize,
}

impl Gpu {
    /// Opens the [`Adapter`] of this index, held to `limits` where its own are wider, and checks its features.
    pub fn open(index: usize, limits: Limits) -> Result<Gpu, Error> {
        Gpu::open_checking(index, limits, Probe::ALL)
    }

    /// As [`Gpu::open`], with these probes.
    pub fn open_checking(index: usize, limits: Limits, probes: &[Probe]) -> Result<Gpu, Error> {
        Gpu::request(index, limits)?.checked(probes, |limits| Gpu::request(index, limits))
    }

    /// Works on a device that an app also uses, and leaves its handlers alone.
    pub fn share(device: wgpu::Device, queue: wgpu::Queue) -> Result<Gpu, Error> {
        let gpu = Gpu::new(device, queue, Limits { matrix_sizes: 0, ..Limits::WIDEST })?;
        gpu.checked(Probe::ALL, |_| Err(Error::Lost("it did not survive the self-check".into())))
    }

    fn request(index: usize, limits: Limits) -> Result<Gpu, Error> {
        let (device, queue, limits) =
            on_deep_stack(|| adapter::request_device(index, limits)).map_err(Error::Driver)??;
        let gpu = Gpu::new(device, queue, limits)?;
        let lost = gpu.lost.clone();
        gpu.device.set_device_lost_callback(move |_, message| {
            _ = lost.set(if message.is_empty() { "the driver gave no reason".into() } else { message })
        });
        Ok(gpu)
    }

    fn new(device: wgpu::Device, queue: wgpu::Queue, limits: Limits) -> Result<Gpu, Error> {
        require(adapter::is_capable(&device.limits()), "the device is below wgpu's portable compute limits")?;
        let arguments = scoped(&device, || batch::argument_buffer(&device))?;
        let ledger =
            on_deep_stack(|| scoped(&device, || Ledger::new(&device, &arguments))).map_err(Error::Driver)??;
        let gpu = Gpu {
            limits: Limits::of(&device.limits(), device.features()).meet(limits),
            queue: Mutex::new(Queue::new(queue, ledger)),
            counters: Counters::default(),
            arguments,
            pool: Arc::default(),
            staging: Staging::default(),
            pipelines: Pipelines::default(),
            groups: Groups::default(),
            failed_features: Vec::new(),
            lost: Arc::default(),
            device,
        };
        // No program names it, so nothing else would compile it ahead of a first run.
        gpu.pipeline(&transfer::WRITE)?;
        Ok(gpu)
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
        let scratch = kernel.scratch.iter().map(|&ty| self.allocate_temporary(ty)).collect::<Result<Vec<_>, _>>()?;
        let operands: SmallVec<[_; 8]> = inputs.iter().chain(outputs).copied().chain(&scratch).collect();
        let locate = |span: &Span, written: bool| {
            let operand = operands.get(span.operand).filter(|_| !written || span.operand >= inputs.len());
            let place = operand.and_then(|operand| operand.place(&span.words));
            place.ok_or_else(|| Error::Invalid("the kernel was not planned for this device's limits".into()))
        };
        // Nearly all of a kernel's work may be in one of its stages, so any part of a long one can fill a submission.
        let cost = match self.limits.submission_cost {
            most if kernel.cost > most => most,
            _ => kernel.cost / kernel.shaders().count().max(1) as u64,
        };
        for command in &kernel.commands {
            match command {
                Command::Copy { from, to } => {
                    let copy = batch::copy(locate(from, false)?.binding, locate(to, true)?.binding);
                    self.enqueue(cost::of_moving(8 * from.words.len()), copy)?;
                }
                Command::Dispatch { shader, bindings, arguments, workgroups } => {
                    let fits = (1..=MAX_ARGUMENTS).contains(&arguments.len())
                        && bindings.len() == shader.writes.len()
                        && workgroups.iter().all(|&count| count as usize <= self.limits.workgroups);
                    require(fits, "a dispatch does not fit its shader or the device")?;
                    let places = bindings.iter().zip(&shader.writes).map(|(span, &written)| locate(span, written));
                    let bound = self.bind(shader, &places.collect::<Result<SmallVec<[_; 8]>, _>>()?)?;
                    self.counters.dispatches.count();
                    self.enqueue_dispatch(bound, arguments, *workgroups, cost)?;
                }
            }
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
