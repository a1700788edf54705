//! Turns one kernel into CubeCL and launches it.
//!
//! [`GpuKernel::new`] plans a kernel as dispatches (`plan`), whose shaders CubeCL compiles to WGSL (`shader`).
//! That needs no device. A [`Gpu`] then runs the dispatches through wgpu (`device`).
//!
//! The device holds the same bytes as host memory. Shaders reach them as 32-bit words, so that they need only the
//! types that every adapter has.

mod cost;
mod device;
mod error;
mod kernel;
mod limits;
mod nest;
mod parallel;
mod plan;
mod shader;

#[cfg(not(target_vendor = "apple"))]
pub use device::VulkanDevice;
pub use device::{
    Adapter, COMPILATION, Gpu, GpuBuffer, PixelFormat, Probe, Read, Texture, Usage, adapter_count, enumerations,
};
pub use error::{Error, Unsupported};
pub use kernel::{Command, GpuKernel};
pub use limits::Limits;
pub use nest::Nest;
pub use parallel::in_parallel;

/// Runs `work` on a thread of its own, because shader compilers and drivers recurse far deeper than a BEAM
/// scheduler's stack allows. A panic becomes its message.
fn on_deep_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T, String> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("excubecl-gpu".into()).stack_size(64 << 20);
        thread.spawn_scoped(scope, work).map_err(|error| error.to_string())?.join().map_err(error::panic_message)
    })
}
