//! A GPU plan's second section: for each kernel, its dispatches with their WGSL, or why the CPU runs it.
//!
//! Shaders that come from a file run with the driver's bounds checks, and their bindings are checked at launch.

pub(super) use available::*;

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
        Ok(stored.into_iter().map(|kernel| kernel.map(gpu::Kernel)).collect())
    }

    /// What every GPU allows, so that the plan needs no device.
    #[cfg(feature = "jit")]
    pub fn target() -> Result<excubecl_ir::Target> {
        Ok(excubecl_gpu::Limits::PORTABLE.target())
    }

    #[cfg(feature = "jit")]
    pub fn encode(kernels: &[Kernel]) -> Result<Vec<u8>> {
        let plan = |kernel| GpuKernel::new(kernel, excubecl_gpu::Limits::PORTABLE).map_err(|reason| reason.0);
        container::writer::encode(&kernels.iter().map(plan).collect::<Stored>(), "the shaders")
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
    pub fn encode(_kernels: &[Kernel]) -> Result<Vec<u8>> {
        gpu::absent()
    }
}
