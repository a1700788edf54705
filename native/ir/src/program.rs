//! How to compute a graph: a flat list of steps over numbered slots, so that a run can pause anywhere.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{Callback, Kernel, Type};

/// What the compiler needs to know of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Target {
    /// The most inputs and outputs, together, that fusion may give one kernel. At least 7.
    pub max_operands: usize,
    /// The most graph nodes that fusion may give one kernel.
    pub max_nodes: usize,
    /// The longest row that a kernel may reduce and then visit again.
    pub max_row_len: usize,
    /// Whether it has [`crate::Body::QuantizedProduct`]. Otherwise a quantised matrix is decoded for each product.
    pub multiplies_quantized: bool,
}

impl Target {
    /// A row of 65,536 f32, with a few temporaries, still fits a core's L2 cache.
    pub const CPU: Target =
        Target { max_operands: 64, max_nodes: 512, max_row_len: 1 << 16, multiplies_quantized: true };
}

/// How coarsely products, convolutions and attention may take their operands. Each allows what the one before does.
/// A device uses what it allows only where that is quicker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Precision {
    #[default]
    Exact,
    /// Operands may be rounded to bf16. Sums stay in f32.
    Bf16,
    /// A product with quantised weights may quantise its other operand too.
    Int8,
}

/// Holds one buffer, or nothing.
pub type Slot = usize;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Program {
    /// The type of what each slot holds.
    pub slots: Vec<Type>,
    /// Filled before the first step.
    pub parameters: Vec<Slot>,
    /// Read after the last step. A slot may be named twice.
    pub results: Vec<Slot>,
    pub steps: Vec<Step>,
    /// No two are equal.
    pub kernels: Vec<Kernel>,
    pub literals: Vec<Literal>,
    /// A file has it after the rest, and only if it is not exact.
    #[serde(skip)]
    pub precision: Precision,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Literal {
    pub ty: Type,
    pub bytes: Arc<[u8]>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// Shares a literal into a slot.
    Literal { literal: usize, to: Slot },
    /// An empty output slot gets a new buffer. A filled one is written in place, after a copy if anything
    /// else holds its buffer.
    Launch { kernel: usize, inputs: SmallVec<[Slot; 4]>, outputs: SmallVec<[Slot; 2]> },
    /// Reads every source, in order, and only then writes every destination.
    Assign(Vec<Move>),
    /// Empties the slots. One may be empty already.
    Release(Vec<Slot>),
    /// Goes on at the step with this index, which may be one past the last.
    Jump(usize),
    /// Jumps if the slot's one u8 is 0.
    JumpIfZero { predicate: Slot, to: usize },
    /// Pauses, and hands the inputs to the caller, who gives the outputs.
    Callback { callback: Arc<Callback>, inputs: Vec<Slot>, outputs: Vec<Slot> },
    /// Pushes the slot's one u32 or u64 on a stack of counts.
    StartCount(Slot),
    /// Takes 1 from the top count. If that is 0 already, pops it and jumps to this step.
    CountDown(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Move {
    pub from: Slot,
    pub to: Slot,
    /// Shares the buffer instead of emptying `from`.
    pub keep: bool,
}

impl Step {
    /// The step that it may jump to.
    pub fn target(&self) -> Option<usize> {
        match *self {
            Step::Jump(to) | Step::JumpIfZero { to, .. } | Step::CountDown(to) => Some(to),
            _ => None,
        }
    }
}
