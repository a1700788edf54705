//! Buffers, and running a [`Program`](excubecl_ir::Program) on them.
//!
//! An [`Executable`] is a program whose kernels are prepared and placed on a [`Device`]. A [`Run`] takes it
//! through its steps, and can stop between any two. The feature `jit` adds the compiler and its cache, and
//! `gpu` adds CubeCL.

mod buffer;
#[cfg(feature = "jit")]
pub mod commands;
mod device;
mod error;
mod executable;
pub mod file;
#[cfg_attr(not(feature = "gpu"), path = "no_gpu.rs")]
mod gpu;
#[cfg(feature = "jit")]
pub mod jit;
#[cfg(feature = "jit")]
pub mod recording;
mod run;

pub use buffer::{Buffer, External};
pub use device::{Device, DeviceInfo, GpuStats, MemoryStats};
pub use error::{Error, Result};
pub use excubecl_cpu::{Context, KeepPooled, dismiss_helpers, set_memory_limit, set_thread_count};
pub use executable::{Executable, Placement};
#[cfg(feature = "gpu")]
pub use gpu::texture;
pub use run::{Event, Profile, Run, SLICE, Status, Total};
