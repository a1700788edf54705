//! What every function does on its way in and out: checking pointers, catching panics and keeping the error.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use excubecl_runtime::{Error, Result};

pub const EX_CUBECL_OK: c_int = 0;
/// A bad argument, handle or file.
pub const EX_CUBECL_ERROR_INVALID: c_int = 1;
pub const EX_CUBECL_ERROR_OUT_OF_MEMORY: c_int = 2;
/// A GPU is missing, failed or was lost.
pub const EX_CUBECL_ERROR_DEVICE: c_int = 3;
/// A fault in the library.
pub const EX_CUBECL_ERROR_INTERNAL: c_int = 4;

thread_local!(static LAST_ERROR: RefCell<String> = const { RefCell::new(String::new()) });

/// Copies the message of this thread's last failure to `out`, cut to fit and ended by a NUL. Gives its whole
/// length, without the NUL. `out` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_last_error(out: *mut c_char, capacity: usize) -> usize {
    let copy = |message: &RefCell<String>| {
        let message = message.borrow();
        if !out.is_null() && capacity > 0 {
            let len = message.floor_char_boundary(capacity - 1);
            // SAFETY: `out` has `capacity` bytes, which is more than `len`.
            unsafe {
                out.copy_from_nonoverlapping(message.as_ptr().cast(), len);
                out.add(len).write(0);
            }
        }
        message.len()
    };
    LAST_ERROR.try_with(copy).unwrap_or_else(|_| copy(&RefCell::default()))
}

/// The body of a function that gives a status.
pub fn status(work: impl FnOnce() -> Result<()>) -> c_int {
    match attempt(work) {
        Ok(()) => EX_CUBECL_OK,
        Err(Error::Invalid(_)) => EX_CUBECL_ERROR_INVALID,
        Err(Error::OutOfMemory { .. }) => EX_CUBECL_ERROR_OUT_OF_MEMORY,
        Err(Error::Device(_)) => EX_CUBECL_ERROR_DEVICE,
        Err(Error::Internal(_)) => EX_CUBECL_ERROR_INTERNAL,
    }
}

/// The body of a function that gives a handle.
pub fn handle(work: impl FnOnce() -> Result<u64>) -> u64 {
    attempt(work).unwrap_or(0)
}

/// The body of a function that gives a name.
pub fn name(work: impl FnOnce() -> Result<*const c_char>) -> *const c_char {
    attempt(work).unwrap_or(std::ptr::null())
}

fn attempt<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(Error::from_panic(panic)));
    // A thread that is ending has nowhere to keep the message.
    outcome.inspect_err(|error| _ = LAST_ERROR.try_with(|last| last.replace(error.to_string())))
}

/// Checks that `len` items could be there. Errors call the argument `name`.
pub fn check_pointer<T>(start: *const T, len: usize, name: &str) -> Result<()> {
    let size = len.checked_mul(size_of::<T>()).filter(|&size| isize::try_from(size).is_ok());
    let fault = match size.and_then(|size| start.addr().checked_add(size)) {
        _ if len == 0 => return Ok(()),
        _ if start.is_null() => "null",
        _ if !start.is_aligned() => "not aligned",
        None => "too long to be in memory",
        Some(_) => return Ok(()),
    };
    Err(Error::invalid(format!("`{name}` is {fault}")))
}

/// # Safety
/// `start` is null, or points to `len` items that nothing writes during `'a`.
pub unsafe fn items<'a, T>(start: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    check_pointer(start, len, name)?;
    // SAFETY: with any items, the pointer is aligned and not null, and nothing writes them during `'a`.
    Ok(if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } })
}

/// # Safety
/// `start` is null, or points to `len` items that nothing else uses during `'a`.
pub unsafe fn items_mut<'a, T>(start: *mut T, len: usize, name: &str) -> Result<&'a mut [T]> {
    check_pointer(start, len, name)?;
    // SAFETY: with any items, the pointer is aligned and not null, and nothing else uses them during `'a`.
    Ok(if len == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(start, len) } })
}

/// # Safety
/// `out` is null, or may be written.
pub unsafe fn put<T>(out: *mut T, value: T, name: &str) -> Result<()> {
    // SAFETY: it is written only if it is aligned and not null, and then it has room for a `T`.
    check_pointer(out, 1, name).map(|()| unsafe { out.write(value) })
}

/// # Safety
/// `start` is null, or a C string that does not change during `'a`.
pub unsafe fn text<'a>(start: *const c_char, name: &str) -> Result<&'a str> {
    check_pointer(start, 1, name)?;
    // SAFETY: it is not null, so it ends with a zero and does not change during `'a`.
    unsafe { CStr::from_ptr(start) }.to_str().map_err(|_| Error::invalid(format!("`{name}` is not UTF-8")))
}
