//! What can go wrong. None of it harms the process or another device.

use std::any::Any;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error(
        "no GPU adapter was found. Install a Vulkan driver for the GPU, or Mesa's software one \
         (mesa-vulkan-drivers on Debian and Ubuntu). macOS and Windows need nothing beyond the system's driver"
    )]
    NoAdapter,
    #[error("there is no GPU {index}: this machine has {count}, numbered from 0")]
    NoSuchAdapter { index: usize, count: usize },
    #[error("the GPU is out of memory")]
    OutOfMemory,
    #[error("the GPU was lost, with every tensor on it: {0}")]
    Lost(String),
    /// The arguments of a call do not fit each other.
    #[error("{0}")]
    Invalid(String),
    #[error("the GPU's driver failed: {0}")]
    Driver(String),
}

/// Why a kernel cannot run on the GPU.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Unsupported(pub String);

pub(crate) fn require(holds: bool, message: &str) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::Invalid(message.into())) }
}

pub(crate) fn panic_message(payload: Box<dyn Any + Send>) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    text.unwrap_or("a panic").into()
}
