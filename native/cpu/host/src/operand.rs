//! A kernel's inputs and outputs.

use std::marker::PhantomData;

/// An allocation of this many bytes failed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OutOfMemory(pub usize);

/// Memory that a kernel reads.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    bytes: &'a [u8],
    /// Whether the memory is not a caller's, who could change it between runs.
    pub is_fixed: bool,
}

impl<'a> Input<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8], is_fixed: bool) -> Self {
        Input { bytes, is_fixed }
    }

    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.bytes.as_ptr()
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }
}

/// Memory that a kernel's threads write, each to elements of its own.
#[derive(Clone, Copy)]
pub struct Output<'a> {
    start: *mut u8,
    size: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: it stands for an exclusive borrow, and gives out only a raw pointer.
unsafe impl Send for Output<'_> {}
// SAFETY: as above.
unsafe impl Sync for Output<'_> {}

impl<'a> Output<'a> {
    #[inline]
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Output { start: bytes.as_mut_ptr(), size: bytes.len(), borrow: PhantomData }
    }

    /// # Safety
    /// The bytes are valid for `'a`, and nothing else uses them while a kernel has the output.
    #[inline]
    pub unsafe fn from_raw(bytes: *mut [u8]) -> Self {
        Output { start: bytes.cast(), size: bytes.len(), borrow: PhantomData }
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }
}
