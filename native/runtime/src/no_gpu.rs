//! What stands in for `gpu.rs` in a build without GPU support: no adapter, and types that have no values.

use excubecl_ir::{Program, Target, Type};

use crate::buffer::Lifetime;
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

pub fn failed_features(_index: usize) -> Result<Vec<&'static str>> {
    absent()
}

pub fn start_long_work(_index: usize) -> Result<()> {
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
    pub fn allocate(_index: usize, _ty: Type, _lifetime: Lifetime) -> Result<Memory> {
        absent()
    }

    pub fn upload(_index: usize, _ty: Type, _bytes: &[u8], _lifetime: Lifetime) -> Result<Memory> {
        absent()
    }

    pub fn read_together(_reads: Vec<(&Memory, &mut [u8])>) -> Result<()> {
        absent()
    }

    pub fn read(&self, _offset: usize, _bytes: &mut [u8]) -> Result<()> {
        match *self {}
    }

    pub fn is_lost(&self) -> bool {
        match *self {}
    }

    pub fn duplicate(&self, _index: usize, _lifetime: Lifetime) -> Result<Memory> {
        match *self {}
    }
}

impl Kernel {
    pub fn prepare_all(_index: usize, _program: &Program, _general: bool) -> Result<Vec<Result<Kernel, String>>> {
        absent()
    }

    pub fn compile_shaders<'a>(_index: usize, _kernels: impl Iterator<Item = &'a Kernel>) -> Result<()> {
        absent()
    }

    pub fn launch(&self, _inputs: &[&Memory], _outputs: &[&Memory]) -> Result<()> {
        match *self {}
    }

    pub fn wgsl(&self) -> String {
        match *self {}
    }
}
