//! Finding adapters. Nothing touches a graphics API until they are asked for.

use std::sync::LazyLock;

use wgpu::{Backends, DeviceType};

use crate::{Error, Limits, on_deep_stack};

#[derive(Clone, Debug, PartialEq)]
pub struct Adapter {
    pub name: String,
    /// "vulkan", "metal" or "dx12".
    pub api: &'static str,
    /// The driver's name and version.
    pub driver: String,
    /// Whether it is a program that runs on the CPU.
    pub software: bool,
}

impl Adapter {
    pub(super) fn of(info: &wgpu::AdapterInfo) -> Adapter {
        Adapter {
            name: info.name.clone(),
            api: info.backend.to_str(),
            driver: format!("{} {}", info.driver, info.driver_info).trim().into(),
            software: info.device_type == DeviceType::Cpu,
        }
    }
}

static FOUND: LazyLock<Vec<wgpu::Adapter>> = LazyLock::new(|| on_deep_stack(find).unwrap_or_default());

/// The machine's GPUs, best first, each once. Software adapters are listed only if there is no other.
pub fn adapters() -> Vec<Adapter> {
    FOUND.iter().map(|adapter| Adapter::of(&adapter.get_info())).collect()
}

/// Those of the first API that has a real GPU. OpenGL's compute support is too uneven to use.
fn find() -> Vec<wgpu::Adapter> {
    let mut software = Vec::new();
    for backends in [Backends::METAL, Backends::VULKAN, Backends::DX12] {
        let descriptor =
            wgpu::InstanceDescriptor { backends, ..wgpu::InstanceDescriptor::new_without_display_handle() };
        let found = pollster::block_on(wgpu::Instance::new(descriptor).enumerate_adapters(backends));
        let (emulated, mut real): (Vec<_>, Vec<_>) = found
            .into_iter()
            .filter(|adapter| is_capable(&adapter.limits()))
            .partition(|adapter| adapter.get_info().device_type == DeviceType::Cpu);
        if !real.is_empty() {
            real.sort_by_key(|adapter| adapter.get_info().device_type != DeviceType::DiscreteGpu);
            return real;
        }
        if software.is_empty() {
            software = emulated;
        }
    }
    software
}

pub(super) fn is_capable(limits: &wgpu::Limits) -> bool {
    limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x) >= 256
        && limits.max_compute_workgroup_storage_size >= 16_352
        && limits.max_storage_buffers_per_shader_stage >= 4
}

/// wgpu then refuses whatever goes beyond `limits`, or uses a type of other than 32 bits.
pub(super) fn request_device(index: usize, limits: Limits) -> Result<(wgpu::Device, wgpu::Queue), Error> {
    let count = FOUND.len();
    let adapter =
        FOUND.get(index).ok_or(if count == 0 { Error::NoAdapter } else { Error::NoSuchAdapter { index, count } })?;
    let own = adapter.limits();
    let limits = Limits::of(&own, adapter.features()).meet(limits);
    let descriptor = wgpu::DeviceDescriptor {
        label: Some("excubecl"),
        required_features: if limits.subgroups { wgpu::Features::SUBGROUP } else { wgpu::Features::empty() },
        required_limits: wgpu::Limits {
            max_storage_buffer_binding_size: limits.buffer_bytes as u64,
            max_storage_buffers_per_shader_stage: limits.bindings as u32,
            max_compute_workgroups_per_dimension: limits.workgroups as u32,
            max_compute_workgroup_storage_size: 16_352,
            ..own
        },
        memory_hints: wgpu::MemoryHints::MemoryUsage,
        ..Default::default()
    };
    pollster::block_on(adapter.request_device(&descriptor)).map_err(|error| Error::Driver(error.to_string()))
}
