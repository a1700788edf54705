//! Making, reading, writing and freeing buffers.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use excubecl_runtime::{Buffer, Device, Error};

use crate::call::{handle, items, items_mut, put, status};
use crate::lent::Lent;
use crate::tensor::{BUFFERS, Home, Tensor};
use crate::types::{self, *};

/// A buffer on the CPU with a copy of `data`, which is dense and row-major.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_buffer_new(
    data: *const u8,
    shape: *const usize,
    ndim: usize,
    dtype: ex_cubecl_dtype_t,
) -> ex_cubecl_buffer_handle_t {
    handle(|| {
        // SAFETY: the header's contract for pointers.
        let ty = unsafe { tensor_type(shape, ndim, dtype) }?;
        // SAFETY: as above.
        let contents = Buffer::from_bytes(Device::Cpu, ty.flat(), unsafe { items(data, ty.flat().size(), "data") }?)?;
        Ok(BUFFERS.insert(Tensor::new(ty, contents)?))
    })
}

/// A buffer of zeros on a device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_buffer_zeros(
    shape: *const usize,
    ndim: usize,
    dtype: ex_cubecl_dtype_t,
    device: ex_cubecl_device_t,
) -> ex_cubecl_buffer_handle_t {
    handle(|| {
        // SAFETY: the header's contract for pointers.
        let (ty, device) = (unsafe { tensor_type(shape, ndim, dtype) }?, types::device(device)?);
        let zeros = Buffer::from_fn(ty.flat(), |bytes| {
            bytes.fill(0);
            Ok(())
        })?;
        Ok(BUFFERS.insert(Tensor::new(ty, zeros.to_device(device)?)?))
    })
}

/// A buffer that is the caller's memory: calls read and write `data` itself, and have finished with it when they
/// return. `row_stride` is the bytes from one index of the first axis to the next, or 0 if there are no gaps.
///
/// `data` is aligned to its elements, and stays valid until the buffer and any pipeline that has it are freed.
/// `release(context)` is called then, but not if this call fails. While a call writes the memory, nothing else may
/// use it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_buffer_wrap(
    data: *mut c_void,
    shape: *const usize,
    ndim: usize,
    dtype: ex_cubecl_dtype_t,
    row_stride: usize,
    release: ex_cubecl_release_t,
    context: *mut c_void,
) -> ex_cubecl_buffer_handle_t {
    handle(|| {
        // SAFETY: the header's contract for pointers.
        let ty = unsafe { tensor_type(shape, ndim, dtype) }?;
        // SAFETY: the caller keeps the memory valid until it is released.
        let memory = unsafe { Lent::new(data.cast(), &ty, row_stride) }?;
        memory.release_with(release, context);
        Ok(BUFFERS.insert(Tensor { ty, device: Device::Cpu, home: Home::Lent(Arc::new(memory)) }))
    })
}

/// A new buffer on a device, with the present contents of another.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_buffer_copy(
    buffer: ex_cubecl_buffer_handle_t,
    device: ex_cubecl_device_t,
) -> ex_cubecl_buffer_handle_t {
    handle(|| {
        let tensor = BUFFERS.get(buffer)?;
        Ok(BUFFERS.insert(Tensor::new(tensor.ty.clone(), tensor.read()?.to_device(types::device(device)?)?)?))
    })
}

/// Gives a buffer's type, device, size and shape.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_buffer_info(
    buffer: ex_cubecl_buffer_handle_t,
    out: *mut ex_cubecl_tensor_info_t,
) -> c_int {
    // SAFETY: the header's contract for pointers.
    status(|| BUFFERS.get(buffer).and_then(|tensor| unsafe { put(out, info(&tensor.ty, tensor.device), "out") }))
}

/// Copies the contents to `out`, once earlier commands have written them. If they do not fit, it writes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_buffer_read(
    buffer: ex_cubecl_buffer_handle_t,
    out: *mut u8,
    capacity: usize,
) -> c_int {
    status(|| {
        let tensor = BUFFERS.get(buffer)?;
        let size = tensor.ty.flat().size();
        if capacity < size {
            return Err(Error::invalid(format!("a {} is {size} bytes, and `out` holds only {capacity}", tensor.ty)));
        }
        // This copies lent memory, which `out` may overlap.
        let contents = tensor.read()?.to_device(tensor.device)?;
        // SAFETY: the header's contract for pointers.
        contents.read(unsafe { items_mut(out, size, "out") }?)
    })
}

/// Replaces the contents with exactly as many bytes, once earlier commands have used them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_buffer_write(
    buffer: ex_cubecl_buffer_handle_t,
    data: *const u8,
    size: usize,
) -> c_int {
    status(|| {
        let tensor = BUFFERS.get(buffer)?;
        // SAFETY: the header's contract for pointers.
        tensor.write(&Buffer::from_bytes(tensor.device, tensor.ty.flat(), unsafe { items(data, size, "data") }?)?)
    })
}

/// Calls, commands and pipelines that already have the buffer keep it until they end.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_buffer_free(buffer: ex_cubecl_buffer_handle_t) -> c_int {
    status(|| BUFFERS.remove(buffer))
}
