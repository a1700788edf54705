//! Sharing an app's GPU, and moving pixels between its textures and buffers.

use std::ffi::{c_int, c_void};

use excubecl_ir::TensorType;
use excubecl_runtime::texture::{self, PixelFormat, Texture};
use excubecl_runtime::{Device, Error, Result};

use crate::call::{items, status};
use crate::tensor::BUFFERS;
use crate::types::{SHARED_GPU, ex_cubecl_buffer_handle_t};

/// One of the `EX_CUBECL_PIXEL_` values. Each channel is 8 bits, and its sRGB form is taken as it is stored.
pub type ex_cubecl_pixel_format_t = i32;
pub const EX_CUBECL_PIXEL_R8: ex_cubecl_pixel_format_t = 0;
pub const EX_CUBECL_PIXEL_RG8: ex_cubecl_pixel_format_t = 1;
pub const EX_CUBECL_PIXEL_RGBA8: ex_cubecl_pixel_format_t = 2;
pub const EX_CUBECL_PIXEL_BGRA8: ex_cubecl_pixel_format_t = 3;

/// A two-dimensional texture of the shared device, with one sample. Its first level and layer are used.
#[repr(C)]
pub struct ex_cubecl_texture_t {
    /// A `VkImage`, or on Apple's systems an `id<MTLTexture>`.
    pub handle: u64,
    pub width: u32,
    pub height: u32,
    pub format: ex_cubecl_pixel_format_t,
}

/// Makes an app's `VkInstance`, `VkPhysicalDevice` and `VkDevice` what `EX_CUBECL_DEVICE_GPU` means. Needs `gpu`, as
/// the functions for textures do, and a system other than Apple's.
///
/// The instance is for Vulkan 1.1 or later, and no extension or feature need be enabled. The device was made with
/// the given compute queue, which the app must not use during a call or command on the GPU.
#[cfg(not(target_vendor = "apple"))]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_gpu_share_vulkan(
    instance: *mut c_void,
    physical_device: *mut c_void,
    device: *mut c_void,
    queue_family: u32,
    queue_index: u32,
) -> c_int {
    let [instance, physical_device, device] = [instance, physical_device, device].map(|handle| handle as u64);
    let shared = texture::VulkanDevice { instance, physical_device, device, queue_family, queue_index };
    // SAFETY: the header has the handles belong together, and live until `ex_cubecl_gpu_unshare`.
    status(|| share(|| unsafe { texture::share_vulkan(shared) }))
}

/// Makes an app's `id<MTLDevice>` what `EX_CUBECL_DEVICE_GPU` means. Needs `gpu`, and one of Apple's systems.
#[cfg(target_vendor = "apple")]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_gpu_share_metal(device: *mut c_void) -> c_int {
    // SAFETY: the header has the pointer be a Metal device or null.
    status(|| share(|| unsafe { texture::share_metal(device as u64) }))
}

/// Waits for queued commands, then destroys all that the library made on the shared device, after which the app may
/// destroy that. It fails while a buffer or pipeline, or a program that has run, is still on the device.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_gpu_unshare() -> c_int {
    status(|| {
        texture::unshare(shared()?)?;
        *SHARED_GPU.write() = None;
        Ok(())
    })
}

/// Fills a buffer from a texture, and waits for that. With a buffer on the GPU, no pixel passes through host memory.
///
/// The buffer is u8, or f32 from 0 to 1. Its shape is `[height, width]` or `[height, width, channels]`, in the order
/// red, green, blue, alpha, and it may leave out the last channels. A `VkImage` has the usage `TRANSFER_SRC`, and
/// work already submitted to the queue has put it in the layout `TRANSFER_SRC_OPTIMAL`, where it stays. Work that
/// writes a Metal texture has completed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_texture_read(
    texture: *const ex_cubecl_texture_t,
    buffer: ex_cubecl_buffer_handle_t,
) -> c_int {
    status(|| {
        let tensor = BUFFERS.get(buffer)?;
        // SAFETY: the header's contract for pointers, and what it asks of the texture.
        tensor.write(&unsafe { texture::read(shared()?, decode(texture, &tensor.ty)?, tensor.ty.flat()) }?)
    })
}

/// Fills a texture from a buffer like that of `ex_cubecl_texture_read`, and waits for that. Floats are clamped and
/// rounded, and channels that the buffer leaves out become 255. A `VkImage` has the usage `TRANSFER_DST`, and is in
/// the layout `TRANSFER_DST_OPTIMAL`, where it stays.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_texture_write(
    texture: *const ex_cubecl_texture_t,
    buffer: ex_cubecl_buffer_handle_t,
) -> c_int {
    status(|| {
        let tensor = BUFFERS.get(buffer)?;
        // SAFETY: the header's contract for pointers, and what it asks of the texture.
        unsafe { texture::write(shared()?, &tensor.read()?, decode(texture, &tensor.ty)?) }
    })
}

fn share(open: impl FnOnce() -> Result<Device>) -> Result<()> {
    match &mut *SHARED_GPU.write() {
        Some(_) => Err(Error::invalid("a GPU is already shared: call ex_cubecl_gpu_unshare first")),
        vacant => open().map(|device| *vacant = Some(device)),
    }
}

fn shared() -> Result<Device> {
    SHARED_GPU.read().ok_or_else(|| Error::invalid("no GPU is shared"))
}

/// # Safety
/// `texture` is null or valid.
unsafe fn decode(texture: *const ex_cubecl_texture_t, ty: &TensorType) -> Result<Texture> {
    // SAFETY: the pointer is null, which is refused, or has one description, which is copied at once.
    let ex_cubecl_texture_t { handle, width, height, format } = unsafe { items(texture, 1, "texture") }?[0];
    let format = match format {
        EX_CUBECL_PIXEL_R8 => PixelFormat::R,
        EX_CUBECL_PIXEL_RG8 => PixelFormat::Rg,
        EX_CUBECL_PIXEL_RGBA8 => PixelFormat::Rgba,
        EX_CUBECL_PIXEL_BGRA8 => PixelFormat::Bgra,
        _ => return Err(Error::invalid(format!("{format} is not a pixel format"))),
    };
    let fits = |channels: u32| {
        let expected = [height, width, channels].into_iter().map(|size| size as usize);
        ty.shape.iter().copied().filter(|&size| size != 1).eq(expected.filter(|&size| size != 1))
    };
    if ty.complex || !(1..=format.channels()).any(fits) {
        let most = format.channels();
        return Err(Error::invalid(format!("expected a buffer of [{height}, {width}, at most {most}], got a {ty}")));
    }
    Ok(Texture { handle, width, height, format })
}
