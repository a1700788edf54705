//! Moves pixels between an app's textures and buffers, without leaving the device.
//!
//! A copy command takes the texels to or from rows of packed bytes, and a shader converts between those and a
//! buffer's elements. So a texture needs no usage but transfer, whatever its format.

#[cfg(target_vendor = "apple")]
mod metal;
#[cfg(not(target_vendor = "apple"))]
mod vulkan;

use std::sync::{Arc, LazyLock};

use excubecl_ir::{DType, Type};
#[cfg(not(target_vendor = "apple"))]
pub use vulkan::VulkanDevice;
use wgpu::{TextureUsages, TextureUses};

use super::{Gpu, GpuBuffer};
use crate::error::require;
use crate::kernel::{Command, Shader, Span, padded_words};
use crate::{Error, GpuKernel, cost};

/// One row of a workgroup, which every device allows.
const THREADS: u32 = 64;

static UNPACK: LazyLock<Arc<Shader>> = LazyLock::new(|| shader("unpack"));
static PACK: LazyLock<Arc<Shader>> = LazyLock::new(|| shader("pack"));

/// Each channel is 8 bits, unsigned and normalised.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PixelFormat {
    R,
    Rg,
    Rgba,
    Bgra,
}

/// An app's two-dimensional texture, with one level, layer and sample.
#[derive(Clone, Copy, Debug)]
pub struct Texture {
    /// A `VkImage`, or on Apple's systems an `id<MTLTexture>`.
    pub handle: u64,
    pub width: u32,
    pub height: u32,
    pub format: PixelFormat,
}

impl PixelFormat {
    pub fn channels(self) -> u32 {
        match self {
            PixelFormat::R => 1,
            PixelFormat::Rg => 2,
            PixelFormat::Rgba | PixelFormat::Bgra => 4,
        }
    }
}

impl Texture {
    /// Words from one row of packed texels to the next.
    fn pitch(self) -> u32 {
        (self.width * self.format.channels()).next_multiple_of(wgpu::COPY_BYTES_PER_ROW_ALIGNMENT) / 4
    }

    /// Enough words of a buffer for one row of its pixels.
    fn row_words(self, ty: Type) -> u32 {
        (ty.size() / self.height as usize).div_ceil(4) as u32
    }

    fn extent(self) -> wgpu::Extent3d {
        wgpu::Extent3d { width: self.width, height: self.height, depth_or_array_layers: 1 }
    }
}

impl Gpu {
    /// Fills a u8 or f32 buffer of `[height, width, channels]`, in the order red, green, blue, alpha, and waits.
    /// The buffer may leave out the last channels. Floats run from 0 to 1.
    ///
    /// # Safety
    /// The texture is as described, is this device's, and is ready to be the source of a transfer.
    pub unsafe fn read_texture(&self, texture: Texture, buffer: &GpuBuffer) -> Result<(), Error> {
        let (rows, arguments) = self.stage(texture, buffer.ty())?;
        // SAFETY: the texture is this device's and a ready source, and is not used after the wait below.
        let source = unsafe { self.import(texture, TextureUsages::COPY_SRC, TextureUses::COPY_SRC) }?;
        let packed = whole(&rows)?;
        self.enqueue(
            cost::of_moving(rows.size()),
            Box::new(move |encoder| {
                encoder.copy_texture_to_buffer(source.as_image_copy(), in_rows(&packed, texture), texture.extent());
            }),
        )?;
        let grid = [texture.row_words(buffer.ty()), texture.height];
        let converted = self.convert(&UNPACK, &rows, buffer, arguments, grid);
        self.sync().and(converted)
    }

    /// The inverse of [`Gpu::read_texture`]. Floats are clamped and rounded, and missing channels are full.
    ///
    /// # Safety
    /// The texture is as described, is this device's, and is ready to be the destination of a transfer.
    pub unsafe fn write_texture(&self, buffer: &GpuBuffer, texture: Texture) -> Result<(), Error> {
        let (rows, arguments) = self.stage(texture, buffer.ty())?;
        // SAFETY: the texture is this device's and a ready destination, and is not used after the wait below.
        let destination = unsafe { self.import(texture, TextureUsages::COPY_DST, TextureUses::COPY_DST) }?;
        self.convert(&PACK, buffer, &rows, arguments, [texture.pitch(), texture.height])?;
        let packed = whole(&rows)?;
        self.enqueue(
            cost::of_moving(rows.size()),
            Box::new(move |encoder| {
                encoder.copy_buffer_to_texture(
                    in_rows(&packed, texture),
                    destination.as_image_copy(),
                    texture.extent(),
                );
            }),
        )?;
        self.sync()
    }

    /// A buffer for the packed rows, and the shaders' arguments.
    fn stage(&self, texture: Texture, ty: Type) -> Result<(GpuBuffer, Vec<u32>), Error> {
        let Texture { handle, width, height, format } = texture;
        let sizes = 1..=self.device.limits().max_texture_dimension_2d;
        require(handle != 0, "the texture is null")?;
        require(
            sizes.contains(&width) && sizes.contains(&height),
            "the texture is empty, or too large for the device",
        )?;
        require(matches!(ty.dtype, DType::U8 | DType::F32), "a texture's pixels go to and from u8 or f32 buffers")?;
        let channels =
            (1..=format.channels()).find(|&count| width as usize * height as usize * count as usize == ty.len);
        let channels =
            channels.ok_or_else(|| Error::Invalid(format!("a {ty} does not fit a texture of {width} x {height}")))?;
        let rows = Type::new(DType::U32, texture.pitch() as usize * height as usize);
        require(
            ty.size().max(rows.size()) <= self.limits.buffer_bytes,
            "the image is larger than the device's buffers",
        )?;
        let (is_bgra, is_float) = (format == PixelFormat::Bgra, ty.dtype == DType::F32);
        let mut arguments = vec![width, channels, format.channels(), texture.pitch(), is_bgra.into(), is_float.into()];
        arguments.extend([ty.len as u32, texture.row_words(ty)]);
        Ok((self.allocate(rows)?, arguments))
    }

    fn convert(
        &self,
        shader: &Arc<Shader>,
        from: &GpuBuffer,
        to: &GpuBuffer,
        arguments: Vec<u32>,
        [columns, rows]: [u32; 2],
    ) -> Result<(), Error> {
        let span = |operand, buffer: &GpuBuffer| Span { operand, words: 0..padded_words(buffer.ty()) };
        let bindings = vec![span(0, from), span(1, to)];
        let workgroups = [columns.div_ceil(THREADS), rows];
        let commands = vec![Command::Dispatch { shader: shader.clone(), bindings, arguments, workgroups }];
        let cost = cost::of_moving(from.size() + to.size());
        let kernel = GpuKernel { inputs: vec![from.ty()], outputs: vec![to.ty()], scratch: Vec::new(), commands, cost };
        self.launch(&kernel, &[from], &[to])
    }

    /// # Safety
    /// The texture is as described, is this device's, is in `state`, and outlives the work that uses it.
    unsafe fn import(
        &self,
        texture: Texture,
        usage: TextureUsages,
        state: TextureUses,
    ) -> Result<wgpu::Texture, Error> {
        let descriptor = wgpu::TextureDescriptor {
            label: None,
            size: texture.extent(),
            mip_level_count: 1,
            sample_count: 1,
            dimension: wgpu::TextureDimension::D2,
            format: match texture.format {
                PixelFormat::R => wgpu::TextureFormat::R8Unorm,
                PixelFormat::Rg => wgpu::TextureFormat::Rg8Unorm,
                PixelFormat::Rgba => wgpu::TextureFormat::Rgba8Unorm,
                PixelFormat::Bgra => wgpu::TextureFormat::Bgra8Unorm,
            },
            usage,
            view_formats: &[],
        };
        #[cfg(target_vendor = "apple")]
        use metal::import;
        #[cfg(not(target_vendor = "apple"))]
        use vulkan::import;
        // SAFETY: the handle is a texture of this device, and the descriptor has its size and format.
        self.guarded(|| unsafe { import(&self.device, texture.handle, &descriptor, state) })?
    }
}

fn shader(function: &str) -> Arc<Shader> {
    let entry = format!("@compute @workgroup_size({THREADS}) fn main(@builtin(global_invocation_id) id: vec3u)");
    let wgsl = format!("{}\n{entry} {{ {function}(id.x, id.y); }}", include_str!("texture/texture.wgsl"));
    Arc::new(Shader::handwritten(&wgsl, &[false, true]))
}

fn whole(buffer: &GpuBuffer) -> Result<wgpu::Buffer, Error> {
    let place = buffer.place(&(0..buffer.ty().len));
    place.map(|place| place.binding.buffer.clone()).ok_or_else(|| Error::Invalid("the image's rows are split".into()))
}

fn in_rows(buffer: &wgpu::Buffer, texture: Texture) -> wgpu::TexelCopyBufferInfo<'_> {
    let layout =
        wgpu::TexelCopyBufferLayout { offset: 0, bytes_per_row: Some(4 * texture.pitch()), rows_per_image: None };
    wgpu::TexelCopyBufferInfo { buffer, layout }
}
