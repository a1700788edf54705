//! Finding adapters. Nothing touches a graphics API until they are asked for.

use std::sync::LazyLock;

use wgpu::{Backends, DeviceType};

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
        let info = found(index)?.get_info();
        Ok(Adapter { name: info.name, api: info.backend.to_str(), software: info.device_type == DeviceType::Cpu })
    }
}

static FOUND: LazyLock<Vec<wgpu::Adapter>> = LazyLock::new(|| on_deep_stack(find).unwrap_or_default());

pub fn adapter_count() -> usize {
    FOUND.len()
}

fn found(index: usize) -> Result<&'static wgpu::Adapter, Error> {
    FOUND.get(index).ok_or(match FOUND.len() {
        0 => Error::NoAdapter,
        count => Error::NoSuchAdapter { index, count },
    })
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
    let adapter = found(index)?;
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
