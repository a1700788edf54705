//! A kernel's inputs and outputs.

use std::marker::PhantomData;

/// An allocation of this many bytes failed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OutOfMemory(pub usize);

/// Memory that a kernel reads. It is an address, not a slice, because a loop's tape keeps it while the bytes change.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    start: *const u8,
    size: usize,
    /// Whether the bytes never change, so that a tape may read them ahead of time.
    pub is_fixed: bool,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: it stands for a shared borrow of bytes.
unsafe impl Send for Input<'_> {}
// SAFETY: as above.
unsafe impl Sync for Input<'_> {}

impl<'a> Input<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8], is_fixed: bool) -> Self {
        Input { start: bytes.as_ptr(), size: bytes.len(), is_fixed, borrow: PhantomData }
    }

    /// # Safety
    /// The bytes are valid for `'a`, and nothing writes them while a kernel that has the input runs.
    #[inline]
    pub unsafe fn from_raw(bytes: *const [u8]) -> Self {
        Input { start: bytes.cast(), size: bytes.len(), is_fixed: false, borrow: PhantomData }
    }

    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.start
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// For use during one run of a kernel.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        // SAFETY: both constructors ensure that the bytes are valid, and stand still while a kernel runs.
        unsafe { std::slice::from_raw_parts(self.start, self.size) }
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
