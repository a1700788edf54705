//! The values that pass between the stages: a [`Graph`] goes into the compiler, and a [`Program`] of
//! [`Kernel`]s comes out.
//!
//! Every value is a flat, dense run of elements. Shapes belong to the ops that read it, as [`Layout`]s,
//! so a reshape is no op at all. Complex numbers are pairs of reals by the time they get here.

mod attention;
mod contraction;
mod dtype;
mod elementwise;
mod graph;
mod kernel;
mod layout;
mod loops;
mod order;
mod origins;
mod print;
mod program;
mod quantized;
mod routine;
mod verify;

pub use attention::{Attention, BiasedAttention, KeyTest, Mask};
pub use contraction::{Contraction, Role};
pub use dtype::{DType, Lane, Scalar, TensorType, Type};
pub use elementwise::{Binary, Compare, Reduction, Unary};
pub use graph::{Callback, Cond, Function, Gather, Graph, Node, Op, Place, Value, While};
pub use kernel::{Access, Body, Fused, Instruction, Kernel, Level, Lookup, Product, Register, Store};
pub use layout::{Dims, DynamicAxis, Layout, Splits, Strides, coalesce_together};
pub use loops::Spans;
pub use order::sort_indices;
pub use origins::{Origin, Origins};
pub use print::variant_name;
pub use program::{Literal, Move, Precision, Program, Slot, Step, Target};
pub use quantized::{Quantized, Reading};
pub use routine::{Axis, Decomposition, Matrices, Routine, Scatter, SortOutput};
pub use verify::{Invalid, Verified};
