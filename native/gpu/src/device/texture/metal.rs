//! An app's Metal device and textures, as wgpu's.
//!
//! Every queue of a device may use its textures, so only the device is shared, and the queue is our own.

use objc2::rc::Retained;
use objc2::runtime::ProtocolObject;
use objc2_metal::{MTLDevice, MTLPixelFormat, MTLResource, MTLTexture, MTLTextureType};
use wgpu::TextureFormat;
use wgpu::hal::{self, api::Metal};

use crate::error::require;
use crate::{Error, Gpu, Limits, adapter_count};

impl Gpu {
    /// Opens the GPU that an app's device stands for.
    ///
    /// # Safety
    /// `device` is an `id<MTLDevice>`, or 0.
    pub unsafe fn share_metal(device: u64) -> Result<Gpu, Error> {
        // SAFETY: the number is 0 or a live Metal device's address, and is borrowed only to read its id.
        let device = unsafe { (device as *const ProtocolObject<dyn MTLDevice>).as_ref() };
        let wanted = device.ok_or_else(|| Error::Invalid("the Metal device is null".into()))?.registryID();
        let mut opened = (0..adapter_count()).filter_map(|index| Gpu::open(index, Limits::WIDEST).ok());
        opened.find(|gpu| registry_id(&gpu.device) == Some(wanted)).ok_or(Error::NoAdapter)
    }
}

fn registry_id(device: &wgpu::Device) -> Option<u64> {
    // SAFETY: the device is only looked at.
    unsafe { device.as_hal::<Metal>() }.map(|device| device.raw_device().registryID())
}

/// # Safety
/// `texture` is an `id<MTLTexture>` that no other work is using.
pub(super) unsafe fn import(
    device: &wgpu::Device,
    texture: u64,
    descriptor: &wgpu::TextureDescriptor,
    state: wgpu::TextureUses,
) -> Result<wgpu::Texture, Error> {
    // SAFETY: the number is 0 or a live Metal texture's address, and retaining it keeps it alive.
    let raw = unsafe { Retained::retain(texture as *mut ProtocolObject<dyn MTLTexture>) };
    let raw = raw.ok_or_else(|| Error::Invalid("the texture is null".into()))?;
    let wgpu::Extent3d { width, height, .. } = descriptor.size;
    let format = match raw.pixelFormat() {
        MTLPixelFormat::R8Unorm => Some(TextureFormat::R8Unorm),
        MTLPixelFormat::RG8Unorm => Some(TextureFormat::Rg8Unorm),
        MTLPixelFormat::RGBA8Unorm | MTLPixelFormat::RGBA8Unorm_sRGB => Some(TextureFormat::Rgba8Unorm),
        MTLPixelFormat::BGRA8Unorm | MTLPixelFormat::BGRA8Unorm_sRGB => Some(TextureFormat::Bgra8Unorm),
        _ => None,
    };
    let is_as_described = format == Some(descriptor.format)
        && (raw.width(), raw.height()) == (width as usize, height as usize)
        && raw.textureType() == MTLTextureType::Type2D;
    require(is_as_described, "the texture's size or format is not as described")?;
    require(registry_id(device) == Some(raw.device().registryID()), "the texture is on another device")?;
    require(!raw.isFramebufferOnly(), "the texture is for rendering only: set framebufferOnly to false")?;
    let size = hal::CopyExtent { width, height, depth: 1 };
    // SAFETY: it is this device's, and fits the descriptor.
    unsafe {
        let texture =
            hal::metal::Device::texture_from_raw(raw, descriptor.format, MTLTextureType::Type2D, 1, 1, size, None);
        Ok(device.create_texture_from_hal::<Metal>(texture, descriptor, state))
    }
}
