//! The one error type of the runtime and its front ends.

use crate::Device;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// A malformed graph, program, argument or file, or one beyond a limit.
    #[error("{0}")]
    Invalid(String),
    #[error("out of memory: cannot allocate {bytes} bytes on {device}")]
    OutOfMemory { device: Device, bytes: usize },
    /// A GPU is missing, failed or was lost.
    #[error("{0}")]
    Device(String),
    #[error("a fault in ExCubecl, which is worth reporting: {0}")]
    Internal(String),
}

impl Error {
    pub fn invalid(message: impl ToString) -> Error {
        Error::Invalid(message.to_string())
    }

    /// From the payload of a caught panic.
    pub fn from_panic(panic: Box<dyn std::any::Any + Send>) -> Error {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Error::Internal(text.unwrap_or("a panic").into())
    }
}

impl From<excubecl_cpu::OutOfMemory> for Error {
    fn from(excubecl_cpu::OutOfMemory(bytes): excubecl_cpu::OutOfMemory) -> Error {
        Error::OutOfMemory { device: Device::Cpu, bytes }
    }
}

impl From<excubecl_ir::Invalid> for Error {
    fn from(invalid: excubecl_ir::Invalid) -> Error {
        Error::invalid(invalid)
    }
}

#[cfg(feature = "jit")]
impl From<excubecl_frontend::Error> for Error {
    fn from(error: excubecl_frontend::Error) -> Error {
        Error::invalid(error)
    }
}
