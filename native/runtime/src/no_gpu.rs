//! What stands in for `gpu.rs` in a build without GPU support: no adapter, and types that have no values.

use excubecl_ir::{Target, Type};

use crate::{DeviceInfo, Error, GpuStats, MemoryStats, Result};

pub enum Memory {}
pub enum Kernel {}

pub fn absent<T>() -> Result<T> {
    let remedy = "in Elixir, remove `config :ex_cubecl, gpu: false`; for C, build the library with FEATURES=gpu";
    Err(Error::Device(format!("this build has no GPU support: {remedy}")))
}

pub fn count() -> usize {
    0
}

pub fn best() -> Result<usize> {
    absent()
}

pub fn info(_index: usize) -> Result<DeviceInfo> {
    absent()
}

pub fn target(_index: usize) -> Result<Target> {
    absent()
}

pub fn flush(_index: usize) -> Result<()> {
    absent()
}

pub fn sync(_index: usize) -> Result<()> {
    absent()
}

pub fn stats() -> GpuStats {
    GpuStats::default()
}

pub fn memory_stats() -> Vec<MemoryStats> {
    vec![]
}

impl Memory {
    pub fn allocate(_index: usize, _ty: Type) -> Result<Memory> {
        absent()
    }

    pub fn upload(_index: usize, _ty: Type, _bytes: &[u8]) -> Result<Memory> {
        absent()
    }

    pub fn read(&self, _bytes: &mut [u8]) -> Result<()> {
        match *self {}
    }

    pub fn is_lost(&self) -> bool {
        match *self {}
    }

    pub fn duplicate(&self, _index: usize) -> Result<Memory> {
        match *self {}
    }
}

impl Kernel {
    pub fn prepare(
        _index: usize,
        _kernel: &excubecl_ir::Kernel,
        _: excubecl_ir::Precision,
        _general: bool,
    ) -> Result<Result<Kernel, String>> {
        absent()
    }

    pub fn launch(&self, _inputs: &[&Memory], _outputs: &[&Memory]) -> Result<()> {
        match *self {}
    }

    pub fn wgsl(&self) -> String {
        match *self {}
    }
}
