//! The GPUs that are open, by index. Each opens on first use, and again after it has been lost.

mod janitor;
#[cfg(test)]
mod tests;
pub mod texture;

use std::collections::BTreeMap;
use std::sync::Arc;

use excubecl_gpu::{Adapter, Gpu, GpuBuffer, GpuKernel, Limits, Usage};
use excubecl_ir::{Precision, Target, Type};
use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;

use crate::buffer::uploads;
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
    let is_portable = std::env::var("EXCUBECL_GPU_LIMITS").is_ok_and(|limits| limits == "portable");
    let gpu = Arc::new(Gpu::open(index, if is_portable { Limits::PORTABLE } else { Limits::WIDEST })?);
    let _lost = OPEN.write().insert(index, gpu.clone());
    Ok(gpu)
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

pub fn flush(index: usize) -> Result<()> {
    Ok(open(index)?.flush()?)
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
    pub fn allocate(index: usize, ty: Type) -> Result<Memory> {
        Memory::new(open(index)?, index, ty, |gpu| gpu.allocate(ty))
    }

    pub fn upload(index: usize, ty: Type, bytes: &[u8]) -> Result<Memory> {
        Memory::new(open(index)?, index, ty, |gpu| gpu.upload(ty, bytes))
    }

    pub fn duplicate(&self, index: usize) -> Result<Memory> {
        Memory::new(self.gpu.clone(), index, self.buffer.ty(), |gpu| gpu.copy(&self.buffer))
    }

    pub fn read(&self, bytes: &mut [u8]) -> Result<()> {
        Ok(self.gpu.download(&self.buffer, bytes)?)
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
        make: impl Fn(&Gpu) -> Result<GpuBuffer, excubecl_gpu::Error>,
    ) -> Result<Memory> {
        match make(&gpu) {
            Ok(buffer) => Ok(Memory { buffer, gpu }),
            Err(excubecl_gpu::Error::OutOfMemory) if uploads::release_kept(index) => Memory::new(gpu, index, ty, make),
            Err(excubecl_gpu::Error::OutOfMemory) => {
                Err(Error::OutOfMemory { device: Device::Gpu(index), bytes: ty.size() })
            }
            Err(error) => Err(error.into()),
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        janitor::notify();
    }
}

impl Kernel {
    /// The inner error says why the GPU cannot run it.
    pub fn prepare(
        index: usize,
        kernel: &excubecl_ir::Kernel,
        precision: Precision,
        general: bool,
    ) -> Result<Result<Kernel, String>> {
        let gpu = open(index)?;
        let prepared = if general { gpu.prepare_general(kernel, precision) } else { gpu.prepare(kernel, precision) };
        Ok(prepared.map(Kernel).map_err(|reason| reason.0))
    }

    pub fn launch(&self, inputs: &[&Memory], outputs: &[&Memory]) -> Result<()> {
        // The device of a lost operand gives the error that says so.
        let gpu = &inputs.iter().chain(outputs).find(|memory| memory.is_lost()).unwrap_or(&outputs[0]).gpu;
        let [inputs, outputs] = [inputs, outputs]
            .map(|memories| memories.iter().map(|memory| &memory.buffer).collect::<SmallVec<[_; 8]>>());
        Ok(gpu.launch(&self.0, &inputs, &outputs)?)
    }

    pub fn wgsl(&self) -> String {
        self.0.listing()
    }
}
