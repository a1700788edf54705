//! What every CPU kernel shares: its view of host memory, its threads and its instruction set.

mod context;
mod operand;

pub use context::Context;
pub use operand::{Derived, Input, OutOfMemory, Output};
