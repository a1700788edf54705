//! How a run on a GPU comes to a callback with as few waits as it can.
//!
//! A callback's small inputs are read back together, and it gets them in host memory. If it gives nothing back, and a
//! branch is close behind, it is put off until that branch, whose predicate joins the read-back. So a loop that
//! streams its tokens waits once a trip.

use std::sync::Arc;

use excubecl_ir::{Callback, Slot, Step, Type};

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
pub(super) fn deliver(executable: &Executable, mut inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
    let device = executable.device();
    fetch(device, &mut inputs)?;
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

    pub fn call(&mut self, executable: &Executable, slots: &mut Slots, predicate: Option<Slot>) -> Result<Status> {
        let predicate = predicate.and_then(|slot| slots.get_mut(slot));
        fetch(executable.device(), self.inputs.iter_mut().chain(predicate))?;
        self.is_called = true;
        Ok(Status::Callback { callback: self.callback.clone(), inputs: deliver(executable, self.inputs.clone())? })
    }
}

fn fetch<'a>(device: Device, buffers: impl IntoIterator<Item = &'a mut Buffer>) -> Result<()> {
    if device == Device::Cpu {
        return Ok(());
    }
    let is_wanted = |buffer: &&mut Buffer| buffer.device() == device && is_fetched(buffer.ty());
    Buffer::download_together(&mut Vec::from_iter(buffers.into_iter().filter(is_wanted)))
}
