//! Memory that the caller lends: equal rows, a stride apart, and a callback that ends the loan.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use excubecl_ir::{TensorType, Type};
use excubecl_runtime::{Buffer, Error, External, Result};

use crate::call::check_pointer;
use crate::types::ex_cubecl_release_t;

pub struct Lent {
    start: *mut u8,
    rows: usize,
    row_size: usize,
    stride: usize,
    release: OnceLock<(unsafe extern "C" fn(*mut c_void), *mut c_void)>,
}

// SAFETY: the header lets any thread use the memory and call the callback.
unsafe impl Send for Lent {}
// SAFETY: as above. The header makes the caller order the calls that use the same memory.
unsafe impl Sync for Lent {}

/// Dense lent memory, as the runtime reads it.
pub struct View {
    pub memory: Arc<Lent>,
    pub is_volatile: bool,
}

impl Lent {
    /// A row is one index of the first axis. A `stride` of 0 means that there are no gaps.
    ///
    /// # Safety
    /// `start` is null, or the rows stay valid until the result is dropped.
    pub unsafe fn new(start: *mut u8, ty: &TensorType, stride: usize) -> Result<Lent> {
        let (size, rows) = (ty.flat().size(), ty.shape.first().map_or(1, |&rows| rows.max(1)));
        let row_size = size / rows;
        if (1..row_size).contains(&stride) {
            return Err(Error::invalid(format!("a row of a {ty} is {row_size} bytes, more than the stride {stride}")));
        }
        let is_dense = stride == 0 || stride == row_size || rows == 1 || size == 0;
        let (rows, row_size, stride) = if is_dense { (1, size, size) } else { (rows, row_size, stride) };
        let reach = (rows - 1).saturating_mul(stride).saturating_add(row_size);
        check_pointer(start, reach.max(1), "data")?;
        if !start.addr().is_multiple_of(ty.dtype.size()) {
            return Err(Error::invalid(format!("`data` is not aligned to the elements of a {ty}")));
        }
        Ok(Lent { start, rows, row_size, stride, release: OnceLock::new() })
    }

    /// Called once the loan has been accepted, so that a failed call never releases the memory.
    pub fn release_with(&self, release: ex_cubecl_release_t, context: *mut c_void) {
        if let Some(release) = release {
            self.release.get_or_init(|| (release, context));
        }
    }

    pub fn is_dense(&self) -> bool {
        self.rows == 1
    }

    pub fn overlaps(&self, other: &Lent) -> bool {
        let (own, other) = (self.addresses(), other.addresses());
        own.start < other.end && other.start < own.end
    }

    /// The memory itself if it is dense, and otherwise a copy of the rows.
    pub fn load(self: &Arc<Lent>, ty: Type) -> Result<Buffer> {
        if self.is_dense() {
            return Buffer::external(ty, View { memory: self.clone(), is_volatile: true });
        }
        Buffer::from_fn(ty, |bytes| {
            // SAFETY: nothing writes the memory while a call reads it.
            let copy = |(row, to): (usize, &mut [u8])| to.copy_from_slice(unsafe { &*self.row(row) });
            bytes.chunks_exact_mut(self.row_size).enumerate().for_each(copy);
            Ok(())
        })
    }

    /// Fills the rows from dense bytes of the same size, and leaves the gaps alone.
    pub fn store(&self, bytes: &[u8]) {
        for (row, from) in bytes.chunks_exact(self.row_size.max(1)).take(self.rows).enumerate() {
            // SAFETY: the row is valid, and nothing else uses it while a call writes it. The bytes may overlap it.
            unsafe { self.row(row).cast::<u8>().copy_from(from.as_ptr(), self.row_size) };
        }
    }

    /// All of it, if it is dense.
    pub fn row(&self, index: usize) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.start.wrapping_add(index * self.stride), self.row_size)
    }

    fn addresses(&self) -> Range<usize> {
        self.start.addr()..self.row(self.rows - 1).addr() + self.row_size
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if let Some(&(release, context)) = self.release.get() {
            // SAFETY: the caller gave the two together, for this moment.
            unsafe { release(context) }
        }
    }
}

impl External for View {
    fn bytes(&self) -> &[u8] {
        // SAFETY: the memory is valid while it is held, and nothing writes it while a call reads it.
        unsafe { &*self.memory.row(0) }
    }

    fn is_volatile(&self) -> bool {
        self.is_volatile
    }
}
