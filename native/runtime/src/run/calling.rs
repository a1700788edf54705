//! How a run on a GPU comes to a callback with as few waits as it can.
//!
//! A callback's small inputs are read back together, and it gets them in host memory. If it gives nothing back, and a
//! branch is close behind, it is put off until that branch, whose predicate then joins the read-back. So a loop that
//! streams its tokens waits once a trip.

use std::sync::Arc;

use excubecl_ir::{Callback, Step, Type};

use super::Status;
use super::slots::Slots;
use crate::{Buffer, Device, Executable, Result};

/// Reading this much back takes no longer than reading one number.
const MAX_FETCHED_BYTES: usize = 16 << 10;
/// How many steps a callback may be put off by, so that it comes hardly any later.
const MAX_DELAY: usize = 64;

/// A callback that the run has passed, and has yet to call.
pub(super) struct Postponed {
    callback: Arc<Callback>,
    inputs: Vec<Buffer>,
    is_called: bool,
}

/// Whether a callback gets an input of this type in host memory.
pub(crate) fn is_fetched(ty: Type) -> bool {
    ty.size() <= MAX_FETCHED_BYTES
}

/// Whether the callback at this step is to wait for a branch.
pub(super) fn is_postponed(executable: &Executable, at: usize) -> bool {
    let steps = &executable.program().steps;
    let gives_nothing = matches!(&steps[at], Step::Callback { outputs, .. } if outputs.is_empty());
    if executable.device() == Device::Cpu || !gives_nothing {
        return false;
    }
    let following = |&at: &usize| match steps.get(at)? {
        Step::Jump(to) => Some(*to),
        Step::Launch { .. } | Step::Literal { .. } | Step::Assign(_) | Step::Release(_) => Some(at + 1),
        _ => None,
    };
    let stop = std::iter::successors(Some(at + 1), following).take(MAX_DELAY).last();
    matches!(stop.and_then(|at| steps.get(at)), Some(Step::JumpIfZero { .. }))
}

/// A callback's inputs: the small ones in host memory, and the others on the executable's device.
pub(super) fn deliver(executable: &Executable, slots: &mut Slots, inputs: &mut [Buffer]) -> Result<Vec<Buffer>> {
    let device = executable.device();
    let is_wanted = |input: &Buffer| device != Device::Cpu && input.device() == device && is_fetched(input.ty());
    if inputs.iter().any(is_wanted) {
        slots.fetch_counters(executable, inputs.iter_mut().filter(|input| is_wanted(input)))?;
    }
    let place = |input: &Buffer| input.to_device(if is_fetched(input.ty()) { Device::Cpu } else { device });
    let inputs = inputs.iter().map(place).collect();
    device.start_long_work().and(inputs)
}

impl Postponed {
    pub fn new(callback: Arc<Callback>, inputs: Vec<Buffer>) -> Postponed {
        Postponed { callback, inputs, is_called: false }
    }

    /// The callback, once the run has stopped for it.
    pub fn called(&self) -> Option<&Callback> {
        self.is_called.then_some(&self.callback)
    }

    pub fn call(&mut self, executable: &Executable, slots: &mut Slots) -> Result<Status> {
        let inputs = deliver(executable, slots, &mut self.inputs)?;
        self.is_called = true;
        Ok(Status::Callback { callback: self.callback.clone(), inputs })
    }
}
