//! A GPU that an app shares, and moving pixels between its textures and buffers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use excubecl_gpu::Gpu;
#[cfg(not(target_vendor = "apple"))]
pub use excubecl_gpu::VulkanDevice;
pub use excubecl_gpu::{PixelFormat, Texture};
use excubecl_ir::Type;

use super::{FIRST_SHARED, Memory, OPEN};
use crate::buffer::Lifetime;
use crate::{Buffer, Device, Error, Result};

/// # Safety
/// As for [`Gpu::share_vulkan`], until [`unshare`] succeeds.
#[cfg(not(target_vendor = "apple"))]
pub unsafe fn share_vulkan(shared: VulkanDevice) -> Result<Device> {
    // SAFETY: the app keeps the handles until `unshare`, which succeeds only once no buffer is on the device.
    Ok(adopt(unsafe { Gpu::share_vulkan(shared) }?))
}

/// # Safety
/// `device` is an `id<MTLDevice>`, or 0.
#[cfg(target_vendor = "apple")]
pub unsafe fn share_metal(device: u64) -> Result<Device> {
    // SAFETY: the number is a Metal device's address, or 0, which is refused.
    Ok(adopt(unsafe { Gpu::share_metal(device) }?))
}

pub(super) fn adopt(gpu: Gpu) -> Device {
    static NEXT: AtomicUsize = AtomicUsize::new(FIRST_SHARED);
    let index = NEXT.fetch_add(1, Ordering::Relaxed);
    OPEN.write().insert(index, Arc::new(gpu));
    Device::Gpu(index)
}

/// Waits for the queued commands, then destroys all that was made on a shared device, unless some is still in use.
pub fn unshare(device: Device) -> Result<()> {
    let Device::Gpu(index @ FIRST_SHARED..) = device else { return Err(Error::invalid("the device is not shared")) };
    #[cfg(feature = "jit")]
    {
        // A command holds its buffers until it ends, even if the app has freed them.
        crate::commands::Command::fence().wait()?;
        // Cached programs keep copies of their literals on the device.
        crate::commands::forget_plans();
        crate::jit::clear_cache();
    }
    // A device that is lost has nothing left to wait for.
    let _ = device.sync();
    let mut open = OPEN.write();
    if open.get(&index).is_some_and(|gpu| Arc::strong_count(gpu) > 1) {
        return Err(Error::invalid("the shared GPU is in use: free its buffers, programs and pipelines first"));
    }
    open.remove(&index);
    Ok(())
}

/// A texture's pixels as a new buffer on its device.
///
/// # Safety
/// As for [`Gpu::read_texture`].
pub unsafe fn read(device: Device, texture: Texture, ty: Type) -> Result<Buffer> {
    let buffer = Buffer::allocate(device, ty, Lifetime::Lasting)?;
    let Memory { buffer: pixels, gpu } = memory(&buffer)?;
    // SAFETY: the texture is this device's and ready to be read, and the new buffer is on the same device.
    unsafe { gpu.read_texture(texture, pixels) }?;
    Ok(buffer)
}

/// Fills a texture of `device`. A buffer that is elsewhere is copied there first.
///
/// # Safety
/// As for [`Gpu::write_texture`].
pub unsafe fn write(device: Device, buffer: &Buffer, texture: Texture) -> Result<()> {
    let buffer = buffer.to_device(device)?;
    let Memory { buffer: pixels, gpu } = memory(&buffer)?;
    // SAFETY: the texture is this device's and ready to be written, and the buffer has been moved there.
    Ok(unsafe { gpu.write_texture(pixels, texture) }?)
}

fn memory(buffer: &Buffer) -> Result<&Memory> {
    buffer.gpu_memory().ok_or_else(|| Error::invalid("textures are on a GPU"))
}
