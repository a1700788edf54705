//! A GPU plan's second section: for each kernel, its dispatches with their WGSL, or why the CPU runs it.
//!
//! Shaders that come from a file run with the driver's bounds checks, and their bindings are checked at launch.

pub(super) use available::*;

use crate::{Result, gpu};

/// Version 1's shaders take every element to be four bytes or eight, so its kernels are planned again instead.
pub(super) fn plan_again(index: usize, program: &excubecl_ir::Program) -> Result<Vec<Result<gpu::Kernel, String>>> {
    gpu::Kernel::prepare_all(index, program, false)
}

#[cfg(feature = "gpu")]
mod available {
    use excubecl_gpu::GpuKernel;
    use excubecl_ir::Kernel;

    use crate::file::{container, malformed};
    use crate::{Result, gpu};

    type Stored = Vec<Result<GpuKernel, String>>;

    pub fn decode(section: &[u8], kernels: &[Kernel]) -> Result<Vec<Result<gpu::Kernel, String>>> {
        let stored: Stored = container::decode(section, "the shaders")?;
        let fits = |(stored, kernel): (&Result<GpuKernel, _>, &Kernel)| {
            stored.iter().all(|stored| stored.operands() == (&kernel.inputs[..], &kernel.outputs[..]))
        };
        if stored.len() != kernels.len() || !stored.iter().zip(kernels).all(fits) {
            return Err(malformed("the shaders do not fit the kernels"));
        }
        let stored = stored.into_iter().zip(kernels);
        Ok(stored.map(|(stored, kernel)| stored.map(|stored| gpu::Kernel(stored.with_cost_of(kernel)))).collect())
    }

    /// What every GPU allows, so that the plan needs no device.
    #[cfg(feature = "jit")]
    pub fn target() -> Result<excubecl_ir::Target> {
        Ok(excubecl_gpu::Limits::PORTABLE.target())
    }

    #[cfg(feature = "jit")]
    pub fn encode(program: &excubecl_ir::Program) -> Result<Vec<u8>> {
        let limits = excubecl_gpu::Limits::PORTABLE;
        let plan = |kernel| GpuKernel::new(kernel, limits, program.precision).map_err(|reason| reason.0);
        container::writer::encode(&program.kernels.iter().map(plan).collect::<Stored>(), "the shaders")
    }
}

#[cfg(not(feature = "gpu"))]
mod available {
    use excubecl_ir::Kernel;

    use crate::{Result, gpu};

    pub fn decode(_section: &[u8], _kernels: &[Kernel]) -> Result<Vec<Result<gpu::Kernel, String>>> {
        gpu::absent()
    }

    #[cfg(feature = "jit")]
    pub fn target() -> Result<excubecl_ir::Target> {
        gpu::absent()
    }

    #[cfg(feature = "jit")]
    pub fn encode(_program: &excubecl_ir::Program) -> Result<Vec<u8>> {
        gpu::absent()
    }
}
