//! What a buffer's handle stands for: contents of our own, which are replaced whole, or the caller's memory.

use std::sync::Arc;

use excubecl_ir::TensorType;
#[cfg(feature = "jit")]
use excubecl_runtime::commands::MutableBuffer;
use excubecl_runtime::{Buffer, Device, Result};

use crate::handles::Table;
use crate::lent::Lent;

pub static BUFFERS: Table<Tensor> = Table::new("buffer");

/// With `jit`, queued commands may be using the contents.
#[cfg(feature = "jit")]
pub type Cell = MutableBuffer;
#[cfg(not(feature = "jit"))]
pub type Cell = parking_lot::Mutex<Buffer>;

pub struct Tensor {
    pub ty: TensorType,
    pub device: Device,
    pub home: Home,
}

pub enum Home {
    Own(Cell),
    Lent(Arc<Lent>),
}

impl Tensor {
    /// The contents have the type's elements.
    pub fn new(ty: TensorType, contents: Buffer) -> Result<Tensor> {
        let device = contents.device();
        #[cfg(feature = "jit")]
        let cell = MutableBuffer::new(ty.clone(), contents)?;
        #[cfg(not(feature = "jit"))]
        let cell = Cell::new(contents);
        Ok(Tensor { ty, device, home: Home::Own(cell) })
    }

    pub fn lent(&self) -> Option<&Lent> {
        match &self.home {
            Home::Lent(memory) => Some(memory),
            Home::Own(_) => None,
        }
    }

    /// Its contents, once earlier commands have written them.
    pub fn read(&self) -> Result<Buffer> {
        match &self.home {
            Home::Lent(memory) => memory.load(self.ty.flat()),
            #[cfg(feature = "jit")]
            Home::Own(cell) => Ok(cell.read()),
            #[cfg(not(feature = "jit"))]
            Home::Own(cell) => Ok(cell.lock().clone()),
        }
    }

    /// Gives it contents of its type, once earlier commands have used it.
    pub fn write(&self, contents: &Buffer) -> Result<()> {
        let contents = contents.to_device(self.device)?;
        match &self.home {
            Home::Lent(memory) => memory.store(contents.host_bytes().unwrap_or_default()),
            #[cfg(feature = "jit")]
            Home::Own(cell) => cell.write(contents)?.wait()?,
            #[cfg(not(feature = "jit"))]
            Home::Own(cell) => *cell.lock() = contents,
        }
        Ok(())
    }
}
