//! The scalar code of a loop nest.
//!
//! Each value is made once, and is not read after the next label. What lasts longer is in the frame, a block of memory
//! that belongs to one run, so the code can stop and start again at any label.

use excubecl_fused_kernels::Operation;
use excubecl_ir::{DType, Lane, Slot};

pub type Value = u32;
pub type Label = u32;

/// The frame's address.
pub const FRAME: Value = 0;

/// Where in the frame an i64 says how many more ops may run before the code pauses.
pub const BUDGET: usize = 0;

#[derive(Default)]
pub struct Code {
    pub ops: Vec<Op>,
    /// For each value, its lane and, if it is a constant, its bits.
    pub values: Vec<(Lane, Option<u64>)>,
    pub label_count: usize,
    /// The labels at which it may start.
    pub entries: Vec<Label>,
}

pub enum Op {
    Compute {
        to: Value,
        operation: Operation,
        operands: [Value; 3],
    },
    /// A narrow integer is widened to its lane. A narrow float gives its bits, as a u32.
    Load {
        to: Value,
        at: Element,
    },
    Store {
        from: Value,
        at: Element,
    },
    /// Has the request served if the condition is not 0. A failure ends the run.
    Request {
        condition: Value,
        request: Request,
        handles: [Value; 2],
    },
    Label(Label),
    Jump(Label),
    JumpIfZero(Value, Label),
    /// Returns this index of a [`Stop`].
    Stop(u32),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Element {
    pub address: Value,
    /// In bytes.
    pub offset: i32,
    pub dtype: DType,
}

/// Where a slot is in the frame, in bytes.
#[derive(Clone, Copy, Debug)]
pub enum Home {
    Elements {
        start: usize,
        size: usize,
    },
    /// Of the address of a [`crate::Handle`]. Moving a buffer exchanges two of these.
    Handle(usize),
}

/// Work on the buffer behind a handle, which only the runtime can do.
#[derive(Clone, Copy, Debug)]
pub enum Request {
    /// Give it a buffer that nothing else holds, with the contents that it has.
    Write,
    Release,
    /// Give it the buffer of the second handle too.
    Share,
    Literal(usize),
    /// Report that this slot is read while it is empty.
    Missing(Slot),
}

/// Why the code has returned.
pub enum Stop {
    /// The budget is spent, or the code has not begun.
    Pause,
    /// For this step, whose kernel is too large to unroll.
    Launch { step: usize, kernel: usize, inputs: Vec<(Slot, Home)>, outputs: Vec<(Slot, Home)> },
    /// The program goes on at this step.
    Leave(usize),
}

/// What the code returns when a request fails.
pub const FAILED: u32 = u32::MAX;

/// The lane in which a load gives an element.
pub fn stored_lane(dtype: DType) -> Lane {
    if dtype.is_narrow_float() { Lane::U32 } else { dtype.lane() }
}

impl Op {
    pub fn reads(&self) -> impl Iterator<Item = Value> + use<> {
        let values = match *self {
            Op::Compute { operands, .. } => operands,
            Op::Load { at, .. } => [at.address; 3],
            Op::Store { from, at } => [from, at.address, FRAME],
            Op::Request { condition, handles: [a, b], .. } => [condition, a, b],
            Op::JumpIfZero(value, _) => [value; 3],
            Op::Label(_) | Op::Jump(_) | Op::Stop(_) => [FRAME; 3],
        };
        values.into_iter()
    }
}
