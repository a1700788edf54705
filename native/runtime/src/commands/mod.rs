//! Buffers whose contents change, and the commands that change them: named kernels, and pipelines of those and of
//! loaded programs.
//!
//! Contents are never written in place. A command computes new ones and swaps them in, so a reader sees a
//! whole result, whoever holds earlier contents keeps them, and a failure changes nothing.

mod kernels;
mod pipeline;
mod queue;

use std::sync::Arc;

use excubecl_ir::TensorType;
use parking_lot::Mutex;

use crate::{Buffer, Device, Error, Result};
pub use excubecl_frontend::named::{Parameter, Parameters, names as kernel_names};
pub use kernels::forget_plans;
pub use pipeline::Pipeline;
pub use queue::{Command, Progress, backlog};
use queue::{History, Work};

/// A tensor of a fixed type, shape and device. Clones are the same buffer.
#[derive(Clone)]
pub struct MutableBuffer(Arc<Cell>);

struct Cell {
    ty: TensorType,
    device: Device,
    contents: Mutex<Buffer>,
    history: History,
}

impl MutableBuffer {
    /// It lives on the device of its first contents.
    pub fn new(ty: TensorType, contents: Buffer) -> Result<MutableBuffer> {
        check_contents(&ty, &contents)?;
        let (device, history) = (contents.device(), History::default());
        Ok(MutableBuffer(Arc::new(Cell { ty, device, contents: Mutex::new(contents), history })))
    }

    pub fn ty(&self) -> &TensorType {
        &self.0.ty
    }

    pub fn device(&self) -> Device {
        self.0.device
    }

    /// What it holds now, whatever is queued.
    pub fn contents(&self) -> Buffer {
        self.0.contents.lock().clone()
    }

    /// The latest command that will write it, unless that has finished.
    pub fn writer(&self) -> Option<Command> {
        queue::writer(&self.0.history)
    }

    /// What it holds once the commands submitted so far have written it. Blocks until then.
    pub fn read(&self) -> Buffer {
        // A writer that fails leaves the earlier contents, and reports through its own command.
        let _ = self.writer().map(|writer| writer.wait());
        self.contents()
    }

    /// Replaces the contents, after the commands submitted so far have used them.
    pub fn write(&self, contents: Buffer) -> Result<Command> {
        check_contents(self.ty(), &contents)?;
        let contents = if contents.device() == self.device() { contents } else { contents.to_device(self.device())? };
        queue::start(Box::new(Write(self.clone(), contents)), true)
    }

    fn replace(&self, contents: Buffer) {
        let old = std::mem::replace(&mut *self.0.contents.lock(), contents);
        drop(old);
    }
}

fn check_contents(ty: &TensorType, contents: &Buffer) -> Result<()> {
    let fits = contents.ty() == ty.flat();
    if fits {
        Ok(())
    } else {
        Err(Error::invalid(format!("expected {} for a buffer of {ty}, got {}", ty.flat(), contents.ty())))
    }
}

struct Write(MutableBuffer, Buffer);

impl Work for Write {
    fn visit_buffers(&self, visit: &mut dyn FnMut(&History, bool)) {
        visit(&self.0.0.history, true);
    }

    fn perform(self: Box<Self>) -> Result<()> {
        self.0.replace(self.1);
        Ok(())
    }
}
