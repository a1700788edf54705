//! The GPUs that are open, by index. Each opens on first use, and again after it has been lost.

mod janitor;
#[cfg(test)]
mod tests;
pub mod texture;

use std::collections::BTreeMap;
use std::sync::Arc;

use excubecl_gpu::{Adapter, Gpu, GpuBuffer, GpuKernel, Limits, Nest, Probe, Read, Usage};
use excubecl_ir::{Program, Target, Type};
use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;

use crate::buffer::{Lifetime, uploads};
use crate::{Device, DeviceInfo, Error, GpuStats, MemoryStats, Result};

/// Devices that an app shares are numbered from here. They cannot be opened again.
const FIRST_SHARED: usize = 1000;

static OPEN: RwLock<BTreeMap<usize, Arc<Gpu>>> = RwLock::new(BTreeMap::new());

pub struct Memory {
    buffer: GpuBuffer,
    gpu: Arc<Gpu>,
}

pub struct Kernel(pub GpuKernel);

impl From<excubecl_gpu::Error> for Error {
    fn from(error: excubecl_gpu::Error) -> Error {
        Error::Device(error.to_string())
    }
}

fn open(index: usize) -> Result<Arc<Gpu>> {
    // Opening is slow, so it has a lock of its own, and readers never wait for it.
    static OPENING: Mutex<()> = Mutex::new(());
    let working = || OPEN.read().get(&index).filter(|gpu| !gpu.is_lost() || index >= FIRST_SHARED).cloned();
    if let Some(gpu) = working() {
        return Ok(gpu);
    }
    let _opening = OPENING.lock();
    if let Some(gpu) = working() {
        return Ok(gpu);
    }
    // DirectX 12 cannot open an adapter again while anything holds its lost device.
    let lost = OPEN.write().remove(&index);
    drop(lost);
    uploads::release_kept(index);
    let is_portable = std::env::var("EXCUBECL_GPU_LIMITS").is_ok_and(|limits| limits == "portable");
    let limits = if is_portable { Limits::PORTABLE } else { Limits::WIDEST };
    let gpu = Arc::new(Gpu::open_checking(index, limits, &probes()?)?);
    OPEN.write().insert(index, gpu.clone());
    Ok(gpu)
}

/// Those of the features that `EXCUBECL_GPU_DISTRUST` lists always fail.
fn probes() -> Result<Vec<Probe>> {
    let mut probes = Probe::ALL.to_vec();
    let distrusted = std::env::var("EXCUBECL_GPU_DISTRUST").unwrap_or_default();
    for feature in distrusted.split(',').map(str::trim).filter(|feature| !feature.is_empty()) {
        let Some(probe) = probes.iter_mut().find(|probe| probe.feature == feature) else {
            let known = Vec::from_iter(Probe::ALL.iter().map(|probe| probe.feature)).join(", ");
            return Err(Error::invalid(format!("EXCUBECL_GPU_DISTRUST names {feature:?}, which is none of: {known}")));
        };
        probe.passes = |_| Ok(false);
    }
    Ok(probes)
}

pub fn failed_features(index: usize) -> Result<Vec<&'static str>> {
    Ok(open(index)?.failed_features().to_vec())
}

pub fn count() -> usize {
    excubecl_gpu::adapter_count()
}

pub fn best() -> Result<usize> {
    open(0).map(|_| 0)
}

pub fn info(index: usize) -> Result<DeviceInfo> {
    let Adapter { name, api, software } = Adapter::at(index)?;
    Ok(DeviceInfo { backend: api.into(), name, software, threads: None })
}

pub fn target(index: usize) -> Result<Target> {
    Ok(open(index)?.target())
}

pub fn start_long_work(index: usize) -> Result<()> {
    Ok(open(index)?.start_long_work()?)
}

pub fn sync(index: usize) -> Result<()> {
    Ok(open(index)?.sync()?)
}

pub fn stats() -> GpuStats {
    let usages: Vec<_> = OPEN.read().values().map(|gpu| gpu.usage()).collect();
    let total = |count: fn(&Usage) -> usize| usages.iter().map(count).sum();
    GpuStats {
        shaders_compiled: total(|usage| usage.shaders_compiled),
        dispatches: total(|usage| usage.dispatches),
        submissions: total(|usage| usage.submissions),
        waits: total(|usage| usage.waits),
        bind_groups: total(|usage| usage.bind_groups),
    }
}

pub fn memory_stats() -> Vec<MemoryStats> {
    let stats = |(&index, gpu): (&usize, &Arc<Gpu>)| {
        let usage = gpu.usage();
        MemoryStats {
            device: Device::Gpu(index),
            live_bytes: usage.live_bytes,
            cached_bytes: uploads::kept_bytes(index),
            pooled_bytes: usage.pooled_bytes,
        }
    };
    OPEN.read().iter().map(stats).collect()
}

impl Memory {
    pub fn allocate(index: usize, ty: Type, lifetime: Lifetime) -> Result<Memory> {
        Memory::new(open(index)?, index, ty, lifetime, |_, _| Ok(()))
    }

    pub fn upload(index: usize, ty: Type, bytes: &[u8], lifetime: Lifetime) -> Result<Memory> {
        Memory::new(open(index)?, index, ty, lifetime, |gpu, buffer| gpu.write(buffer, bytes))
    }

    pub fn duplicate(&self, index: usize, lifetime: Lifetime) -> Result<Memory> {
        Memory::new(self.gpu.clone(), index, self.buffer.ty(), lifetime, |gpu, copy| gpu.copy_into(&self.buffer, copy))
    }

    /// As many bytes, from `offset` on, as fill `bytes`.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        Ok(self.gpu.read([Read { buffer: &self.buffer, offset, bytes }])?)
    }

    /// Reads all of several that are on one GPU, with one wait.
    pub fn read_together(reads: Vec<(&Memory, &mut [u8])>) -> Result<()> {
        let Some(gpu) = device_of(reads.iter().map(|&(memory, _)| memory)) else { return Ok(()) };
        Ok(gpu.read(reads.into_iter().map(|(memory, bytes)| Read { buffer: &memory.buffer, offset: 0, bytes }))?)
    }

    /// Bytes on the device.
    pub fn size(&self) -> usize {
        self.buffer.size()
    }

    pub fn is_lost(&self) -> bool {
        self.gpu.is_lost()
    }

    fn new(
        gpu: Arc<Gpu>,
        index: usize,
        ty: Type,
        lifetime: Lifetime,
        fill: impl Fn(&Gpu, &GpuBuffer) -> Result<(), excubecl_gpu::Error>,
    ) -> Result<Memory> {
        let allocated = match lifetime {
            Lifetime::Temporary => gpu.allocate_temporary(ty),
            Lifetime::Lasting => gpu.allocate(ty),
        };
        match allocated.and_then(|buffer| fill(&gpu, &buffer).map(|()| buffer)) {
            Ok(buffer) => Ok(Memory { buffer, gpu }),
            Err(excubecl_gpu::Error::OutOfMemory) if uploads::release_kept(index) => {
                Memory::new(gpu, index, ty, lifetime, fill)
            }
            Err(excubecl_gpu::Error::OutOfMemory) => {
                Err(Error::OutOfMemory { device: Device::Gpu(index), bytes: ty.size() })
            }
            Err(error) => Err(error.into()),
        }
    }
}

/// The GPU that they are all on. If one of them is lost, it is that one's, which gives the error that says so.
fn device_of<'a>(mut memories: impl Iterator<Item = &'a Memory> + Clone) -> Option<&'a Gpu> {
    let memory = memories.clone().find(|memory| memory.is_lost()).or_else(|| memories.next());
    memory.map(|memory| &*memory.gpu)
}

impl Drop for Memory {
    fn drop(&mut self) {
        janitor::notify();
    }
}

impl Kernel {
    /// Plans them on every core. An inner error says why the GPU cannot run that kernel.
    pub fn prepare_all(index: usize, program: &Program, general: bool) -> Result<Vec<Result<Kernel, String>>> {
        let (gpu, precision) = (open(index)?, program.precision);
        Ok(excubecl_gpu::in_parallel(&program.kernels, |kernel| {
            let prepared =
                if general { gpu.prepare_general(kernel, precision) } else { gpu.prepare(kernel, precision) };
            prepared.map(Kernel).map_err(|reason| reason.0)
        }))
    }

    pub fn compile_shaders<'a>(index: usize, kernels: impl Iterator<Item = &'a Kernel>) -> Result<()> {
        open(index).map(|gpu| gpu.compile_shaders(kernels.map(|kernel| &kernel.0)))
    }

    pub fn launch(&self, inputs: &[&Memory], outputs: &[&Memory]) -> Result<()> {
        launch(&self.0, inputs, outputs)
    }

    pub fn wgsl(&self) -> String {
        self.0.listing()
    }
}

pub fn launch(kernel: &GpuKernel, inputs: &[&Memory], outputs: &[&Memory]) -> Result<()> {
    let gpu = device_of(outputs.iter().chain(inputs).copied()).expect("a kernel has an operand");
    let [inputs, outputs] =
        [inputs, outputs].map(|memories| memories.iter().map(|memory| &memory.buffer).collect::<SmallVec<[_; 8]>>());
    Ok(gpu.launch(kernel, &inputs, &outputs)?)
}

/// The program's loops that run as one kernel each, with their shaders compiled.
pub fn nests(index: usize, program: &Program) -> Result<Vec<Nest>> {
    let gpu = open(index)?;
    let nests = Nest::find_all(program, gpu.limits());
    gpu.compile_shaders(nests.iter().map(|nest| &nest.start));
    Ok(nests)
}
