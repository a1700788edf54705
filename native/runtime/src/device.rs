//! Where buffers live and kernels run. Nothing here touches a GPU driver unless it is asked about a GPU.

use std::fmt::{self, Display, Formatter};

use excubecl_ir::Target;

use crate::{Result, gpu};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Device {
    #[default]
    Cpu,
    Gpu(usize),
}

#[derive(Clone, Debug, PartialEq)]
pub struct DeviceInfo {
    /// A CPU's instruction set, or a GPU's API.
    pub backend: String,
    pub name: String,
    /// Whether it is a GPU that the CPU emulates.
    pub software: bool,
    /// How many threads a CPU uses.
    pub threads: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MemoryStats {
    pub device: Device,
    pub live_bytes: usize,
    /// The part of those that is only a cache, and goes before an allocation fails.
    pub cached_bytes: usize,
    /// Kept for reuse.
    pub pooled_bytes: usize,
}

/// What the GPUs that are open have been asked to do so far.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GpuStats {
    pub shaders_compiled: usize,
    pub dispatches: usize,
    pub submissions: usize,
    pub waits: usize,
    pub bind_groups: usize,
}

impl GpuStats {
    pub fn total() -> GpuStats {
        gpu::stats()
    }
}

impl Device {
    pub fn gpu_count() -> usize {
        gpu::count()
    }

    /// A software adapter is the best only if there is no other.
    pub fn best_gpu() -> Result<Device> {
        gpu::best().map(Device::Gpu)
    }

    pub fn info(self) -> Result<DeviceInfo> {
        match self {
            Device::Cpu => Ok(DeviceInfo {
                backend: excubecl_cpu::level_name(excubecl_cpu::level()).into(),
                name: format!("{} CPU", std::env::consts::ARCH),
                software: false,
                threads: Some(excubecl_cpu::thread_count()),
            }),
            Device::Gpu(index) => gpu::info(index),
        }
    }

    /// What to compile for.
    pub fn target(self) -> Result<Target> {
        match self {
            Device::Cpu => Ok(Target::CPU),
            Device::Gpu(index) => gpu::target(index),
        }
    }

    /// Opens it, and names the features that failed its self-check and are left unused.
    pub fn failed_features(self) -> Result<Vec<&'static str>> {
        match self {
            Device::Cpu => Ok(vec![]),
            Device::Gpu(index) => gpu::failed_features(index),
        }
    }

    /// Starts the work that has been launched, without waiting for it, unless there is too little for a submission.
    pub(crate) fn start_long_work(self) -> Result<()> {
        match self {
            Device::Cpu => Ok(()),
            Device::Gpu(index) => gpu::start_long_work(index),
        }
    }

    /// Waits for the work that has been launched, and reports its failure.
    pub fn sync(self) -> Result<()> {
        match self {
            Device::Cpu => Ok(()),
            Device::Gpu(index) => gpu::sync(index),
        }
    }
}

impl MemoryStats {
    /// Of the CPU, then of each GPU that is in use.
    pub fn all() -> Vec<MemoryStats> {
        let excubecl_cpu::MemoryStats { live_bytes, pooled_bytes, .. } = excubecl_cpu::memory_stats();
        [MemoryStats { device: Device::Cpu, live_bytes, cached_bytes: 0, pooled_bytes }]
            .into_iter()
            .chain(gpu::memory_stats())
            .collect()
    }
}

impl Display for Device {
    fn fmt(&self, formatter: &mut Formatter) -> fmt::Result {
        match self {
            Device::Cpu => write!(formatter, "the CPU"),
            Device::Gpu(index) => write!(formatter, "GPU {index}"),
        }
    }
}
