//! Shaders as the driver has compiled them, in a bounded cache.

use std::sync::Arc;

use quick_cache::sync::Cache;
use rustc_hash::FxHashSet;
use wgpu::BufferBindingType;

use super::Gpu;
use crate::kernel::Shader;
use crate::{Error, GpuKernel, in_parallel, on_deep_stack};

/// The largest models have about a hundred distinct shaders.
const MAX_PIPELINES: usize = 1024;

/// Shaders write shared memory before they read it. For Metal, DirectX and Vulkan 1.1, naga would have one thread clear
/// it all while the others wait.
pub const COMPILATION: wgpu::PipelineCompilationOptions =
    wgpu::PipelineCompilationOptions { constants: &[], zero_initialize_workgroup_memory: false };

pub(super) struct Pipelines {
    cache: Cache<Arc<Shader>, (wgpu::ComputePipeline, wgpu::BindGroupLayout)>,
}

impl Default for Pipelines {
    fn default() -> Pipelines {
        Pipelines { cache: Cache::new(MAX_PIPELINES) }
    }
}

impl Gpu {
    /// Compiles the kernels' shaders now, on every core, instead of one by one as they are first launched.
    ///
    /// One that the driver refuses is left for its launch to report.
    pub fn compile_shaders<'a>(&self, kernels: impl IntoIterator<Item = &'a GpuKernel>) {
        let mut seen = FxHashSet::default();
        let shaders =
            kernels.into_iter().flat_map(GpuKernel::shaders).filter(|&shader| seen.insert(Arc::as_ptr(shader)));
        let missing: Vec<_> = shaders.filter(|&shader| !self.pipelines.cache.contains_key(shader)).collect();
        in_parallel(&missing, |shader| _ = self.pipeline(shader));
    }

    /// Concurrent callers compile once.
    pub(super) fn pipeline(
        &self,
        shader: &Arc<Shader>,
    ) -> Result<(wgpu::ComputePipeline, wgpu::BindGroupLayout), Error> {
        self.pipelines.cache.get_or_insert_with(shader, || {
            self.counters.shaders_compiled.count();
            on_deep_stack(|| self.guarded(|| compile(&self.device, shader))).map_err(Error::Driver)?
        })
    }
}

pub(super) fn compile(device: &wgpu::Device, shader: &Shader) -> (wgpu::ComputePipeline, wgpu::BindGroupLayout) {
    shader.keep();
    let source = wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl((&shader.wgsl).into()) };
    let module = if shader.trusted {
        // SAFETY: it was generated from a verified kernel, so it stays in bounds and its loops end. It guards
        // its own divisions.
        unsafe { device.create_shader_module_trusted(source, wgpu::ShaderRuntimeChecks::unchecked()) }
    } else {
        device.create_shader_module(source)
    };
    let storage = shader.writes.iter().map(|&writes| BufferBindingType::Storage { read_only: !writes });
    let entry = |(ty, binding)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty,
            has_dynamic_offset: ty == BufferBindingType::Uniform,
            min_binding_size: None,
        },
        count: None,
    };
    let entries: Vec<_> = storage.chain([BufferBindingType::Uniform]).zip(0..).map(entry).collect();
    let group = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries });
    let layout = wgpu::PipelineLayoutDescriptor { bind_group_layouts: &[Some(&group)], ..Default::default() };
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: Some(&device.create_pipeline_layout(&layout)),
        module: &module,
        entry_point: None,
        compilation_options: COMPILATION,
        cache: None,
    });
    (pipeline, group)
}
