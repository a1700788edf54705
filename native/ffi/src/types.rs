//! The header's plain types, and their checked conversions.

use std::ffi::{c_char, c_void};

use excubecl_ir::{DType, TensorType};
use excubecl_runtime::{Device, Error, Result};
use parking_lot::RwLock;

use crate::call::items;

pub type ex_cubecl_buffer_handle_t = u64;
pub type ex_cubecl_program_handle_t = u64;
pub type ex_cubecl_state_handle_t = u64;

/// One of the `EX_CUBECL_DTYPE_` values. Integers of under 8 bits take a byte each, and a complex number is its
/// real part and then its imaginary one.
pub type ex_cubecl_dtype_t = i32;
pub const EX_CUBECL_DTYPE_F32: ex_cubecl_dtype_t = 0;
pub const EX_CUBECL_DTYPE_F64: ex_cubecl_dtype_t = 1;
pub const EX_CUBECL_DTYPE_S32: ex_cubecl_dtype_t = 2;
pub const EX_CUBECL_DTYPE_S64: ex_cubecl_dtype_t = 3;
pub const EX_CUBECL_DTYPE_U32: ex_cubecl_dtype_t = 4;
pub const EX_CUBECL_DTYPE_U8: ex_cubecl_dtype_t = 5;
pub const EX_CUBECL_DTYPE_S8: ex_cubecl_dtype_t = 6;
pub const EX_CUBECL_DTYPE_S16: ex_cubecl_dtype_t = 7;
pub const EX_CUBECL_DTYPE_U16: ex_cubecl_dtype_t = 8;
pub const EX_CUBECL_DTYPE_U64: ex_cubecl_dtype_t = 9;
pub const EX_CUBECL_DTYPE_F16: ex_cubecl_dtype_t = 10;
pub const EX_CUBECL_DTYPE_BF16: ex_cubecl_dtype_t = 11;
pub const EX_CUBECL_DTYPE_F8E5M2: ex_cubecl_dtype_t = 12;
pub const EX_CUBECL_DTYPE_F8E4M3: ex_cubecl_dtype_t = 13;
pub const EX_CUBECL_DTYPE_S2: ex_cubecl_dtype_t = 14;
pub const EX_CUBECL_DTYPE_S4: ex_cubecl_dtype_t = 15;
pub const EX_CUBECL_DTYPE_U2: ex_cubecl_dtype_t = 16;
pub const EX_CUBECL_DTYPE_U4: ex_cubecl_dtype_t = 17;
pub const EX_CUBECL_DTYPE_C64: ex_cubecl_dtype_t = 18;
pub const EX_CUBECL_DTYPE_C128: ex_cubecl_dtype_t = 19;

/// One of the `EX_CUBECL_DEVICE_` values.
pub type ex_cubecl_device_t = i32;
pub const EX_CUBECL_DEVICE_CPU: ex_cubecl_device_t = 0;
/// The device that the app shares, or else the best adapter.
pub const EX_CUBECL_DEVICE_GPU: ex_cubecl_device_t = 1;

pub const EX_CUBECL_MAX_NDIM: usize = 32;

/// Called once, on any thread, when the library no longer uses memory that it was lent. May be null.
pub type ex_cubecl_release_t = Option<unsafe extern "C" fn(context: *mut c_void)>;

/// A dense, row-major tensor.
#[repr(C)]
pub struct ex_cubecl_tensor_info_t {
    pub dtype: ex_cubecl_dtype_t,
    pub device: ex_cubecl_device_t,
    /// In bytes.
    pub size: usize,
    pub ndim: usize,
    pub shape: [usize; EX_CUBECL_MAX_NDIM],
}

/// A buffer, with the name of the input or output that it is for.
#[repr(C)]
pub struct ex_cubecl_named_buffer_t {
    pub name: *const c_char,
    pub buffer: ex_cubecl_buffer_handle_t,
}

// The constants are spelt out for the header's sake, and must say what the runtime does.
const _: () = {
    use DType::*;
    let codes = [
        (F32, EX_CUBECL_DTYPE_F32),
        (F64, EX_CUBECL_DTYPE_F64),
        (S32, EX_CUBECL_DTYPE_S32),
        (S64, EX_CUBECL_DTYPE_S64),
        (U32, EX_CUBECL_DTYPE_U32),
        (U8, EX_CUBECL_DTYPE_U8),
        (S8, EX_CUBECL_DTYPE_S8),
        (S16, EX_CUBECL_DTYPE_S16),
        (U16, EX_CUBECL_DTYPE_U16),
        (U64, EX_CUBECL_DTYPE_U64),
        (F16, EX_CUBECL_DTYPE_F16),
        (BF16, EX_CUBECL_DTYPE_BF16),
        (F8E5M2, EX_CUBECL_DTYPE_F8E5M2),
        (F8E4M3, EX_CUBECL_DTYPE_F8E4M3),
        (S2, EX_CUBECL_DTYPE_S2),
        (S4, EX_CUBECL_DTYPE_S4),
        (U2, EX_CUBECL_DTYPE_U2),
        (U4, EX_CUBECL_DTYPE_U4),
    ];
    let mut at = 0;
    while at < DType::ALL.len() {
        assert!(codes[at].0 as ex_cubecl_dtype_t == codes[at].1);
        at += 1;
    }
    assert!(EX_CUBECL_MAX_NDIM == excubecl_runtime::file::MAX_RANK);
};

pub static SHARED_GPU: RwLock<Option<Device>> = RwLock::new(None);

pub fn device(code: ex_cubecl_device_t) -> Result<Device> {
    match code {
        EX_CUBECL_DEVICE_CPU => Ok(Device::Cpu),
        EX_CUBECL_DEVICE_GPU => SHARED_GPU.read().map_or_else(Device::best_gpu, Ok),
        _ => Err(Error::invalid(format!("{code} is not a device"))),
    }
}

/// # Safety
/// `shape` is null, or points to `ndim` sizes.
pub unsafe fn tensor_type(shape: *const usize, ndim: usize, code: ex_cubecl_dtype_t) -> Result<TensorType> {
    if ndim > EX_CUBECL_MAX_NDIM {
        return Err(Error::invalid(format!("a buffer has at most {EX_CUBECL_MAX_NDIM} axes, not {ndim}")));
    }
    let (dtype, complex) = match code {
        EX_CUBECL_DTYPE_C64 => (Some(&DType::F32), true),
        EX_CUBECL_DTYPE_C128 => (Some(&DType::F64), true),
        _ => (DType::ALL.get(code as usize), false),
    };
    let dtype = *dtype.ok_or_else(|| Error::invalid(format!("{code} is not an element type")))?;
    // SAFETY: the shape is null, which is refused, or has `ndim` sizes, which are copied at once.
    let ty = TensorType { dtype, complex, shape: unsafe { items(shape, ndim, "shape") }?.into() };
    match isize::try_from(ty.flat().size()) {
        Ok(_) => Ok(ty),
        Err(_) => Err(Error::invalid(format!("a {ty} is larger than any memory"))),
    }
}

pub fn info(ty: &TensorType, device: Device) -> ex_cubecl_tensor_info_t {
    ex_cubecl_tensor_info_t {
        dtype: match ty.dtype {
            DType::F32 if ty.complex => EX_CUBECL_DTYPE_C64,
            DType::F64 if ty.complex => EX_CUBECL_DTYPE_C128,
            dtype => dtype as ex_cubecl_dtype_t,
        },
        device: if device == Device::Cpu { EX_CUBECL_DEVICE_CPU } else { EX_CUBECL_DEVICE_GPU },
        size: ty.flat().size(),
        ndim: ty.shape.len(),
        shape: std::array::from_fn(|axis| ty.shape.get(axis).copied().unwrap_or(0)),
    }
}
