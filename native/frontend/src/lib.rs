//! Builds graphs: by hand with a [`Builder`], or from a trace of an Nx function.

mod builder;
mod lower;
pub mod named;
pub mod trace;

pub use builder::{Builder, Conv, DotAxes, MAX_NESTING, Operand, Padding, Tensor, Window};
pub use lower::{MAX_TENSOR_BYTES, lower};
pub use trace::Trace;

/// Why a graph cannot be built.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

impl Error {
    pub fn new(message: impl Into<String>) -> Error {
        Error(message.into())
    }
}
