//! Finding adapters. Nothing touches a graphics API until they are asked for.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use wgpu::{Backends, DeviceType};

use super::matrix;
use crate::{Error, Limits, on_deep_stack};

#[derive(Clone, Debug, PartialEq)]
pub struct Adapter {
    pub name: String,
    /// "vulkan", "metal" or "dx12".
    pub api: &'static str,
    /// Whether it is a program that runs on the CPU.
    pub software: bool,
}

impl Adapter {
    /// The machine's GPUs are numbered best first, each once. Software adapters count only if there is no other.
    pub fn at(index: usize) -> Result<Adapter, Error> {
        let info = &found(index)?.info;
        Ok(Adapter {
            name: info.name.clone(),
            api: info.backend.to_str(),
            software: info.device_type == DeviceType::Cpu,
        })
    }
}

/// How to find an adapter again. None is kept, because on DirectX 12 it owns its device, and is lost with it.
struct Found {
    instance: wgpu::Instance,
    info: wgpu::AdapterInfo,
    /// How many cards of the same model its API lists before it.
    twins_before: usize,
}

static FOUND: LazyLock<Vec<Found>> = LazyLock::new(|| on_deep_stack(find).unwrap_or_default());
static ENUMERATIONS: AtomicUsize = AtomicUsize::new(0);

/// For tests: how often an API has been asked for its adapters.
#[doc(hidden)]
pub fn enumerations() -> usize {
    ENUMERATIONS.load(Relaxed)
}

pub fn adapter_count() -> usize {
    FOUND.len()
}

fn found(index: usize) -> Result<&'static Found, Error> {
    FOUND.get(index).ok_or(match FOUND.len() {
        0 => Error::NoAdapter,
        count => Error::NoSuchAdapter { index, count },
    })
}

/// Those of the first API that has a real GPU. OpenGL's compute support is too uneven to use.
fn find() -> Vec<Found> {
    let mut software = Vec::new();
    for backends in [Backends::METAL, Backends::VULKAN, Backends::DX12] {
        let descriptor =
            wgpu::InstanceDescriptor { backends, ..wgpu::InstanceDescriptor::new_without_display_handle() };
        let instance = wgpu::Instance::new(descriptor);
        let infos: Vec<_> = enumerate(&instance).map(|adapter| adapter.get_info()).collect();
        let found = infos.iter().enumerate().map(|(at, info)| Found {
            instance: instance.clone(),
            info: info.clone(),
            twins_before: infos[..at].iter().filter(|other| are_twins(other, info)).count(),
        });
        let (emulated, mut real): (Vec<_>, Vec<_>) = found.partition(|found| found.info.device_type == DeviceType::Cpu);
        if !real.is_empty() {
            real.sort_by_key(|found| found.info.device_type != DeviceType::DiscreteGpu);
            return real;
        }
        if software.is_empty() {
            software = emulated;
        }
    }
    software
}

fn enumerate(instance: &wgpu::Instance) -> impl Iterator<Item = wgpu::Adapter> {
    ENUMERATIONS.fetch_add(1, Relaxed);
    let adapters = pollster::block_on(instance.enumerate_adapters(Backends::all()));
    adapters.into_iter().filter(|adapter| is_capable(&adapter.limits()))
}

fn are_twins(a: &wgpu::AdapterInfo, b: &wgpu::AdapterInfo) -> bool {
    (&a.name, a.vendor, a.device) == (&b.name, b.vendor, b.device)
}

fn find_again(index: usize) -> Result<wgpu::Adapter, Error> {
    let Found { instance, info, twins_before } = found(index)?;
    let adapter = enumerate(instance).filter(|adapter| are_twins(&adapter.get_info(), info)).nth(*twins_before);
    adapter.ok_or_else(|| {
        Error::Driver(format!(
            "it no longer lists {}. If that GPU was lost, free the tensors that were on it",
            info.name
        ))
    })
}

pub(super) fn is_capable(limits: &wgpu::Limits) -> bool {
    limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x) >= 256
        && limits.max_compute_workgroup_storage_size >= 16_352
        && limits.max_storage_buffers_per_shader_stage >= 4
}

/// wgpu then refuses whatever goes beyond `limits`, or uses a type that they do not need. Also gives the
/// limits that the device has.
pub(super) fn request_device(index: usize, limits: Limits) -> Result<(wgpu::Device, wgpu::Queue, Limits), Error> {
    let adapter = &find_again(index)?;
    let own = adapter.limits();
    let limits = Limits { matrix_sizes: matrix::sizes(adapter), ..Limits::of(&own, adapter.features()) }.meet(limits);
    let has_units = limits.matrix_size().is_some();
    let mut required_features = wgpu::Features::empty();
    required_features.set(wgpu::Features::SUBGROUP, limits.subgroups);
    required_features.set(matrix::FEATURES, has_units);
    let descriptor = wgpu::DeviceDescriptor {
        label: Some("excubecl"),
        required_features,
        // SAFETY: the only experimental feature is cooperative matrices, which our own shaders use in bounds and on
        // whole subgroups.
        experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
        required_limits: wgpu::Limits {
            max_storage_buffer_binding_size: limits.buffer_bytes as u64,
            max_storage_buffers_per_shader_stage: limits.bindings as u32,
            max_buffers_and_acceleration_structures_per_shader_stage: limits.bindings as u32 + 1,
            max_compute_workgroups_per_dimension: limits.workgroups as u32,
            max_compute_workgroup_storage_size: if has_units { matrix::SHARED_BYTES } else { 16_352 },
            ..own
        },
        memory_hints: wgpu::MemoryHints::MemoryUsage,
        ..Default::default()
    };
    let requested = pollster::block_on(adapter.request_device(&descriptor));
    requested.map(|(device, queue)| (device, queue, limits)).map_err(|error| Error::Driver(error.to_string()))
}
