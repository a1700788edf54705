//! A flat run of elements on a device.
//!
//! Clones share the elements, which do not change while they are shared. Only memory of our own that has a
//! single holder is written in place. Nothing is remembered about memory that a caller can change.

pub(crate) mod uploads;

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use excubecl_cpu::{Input, Memory};
use excubecl_ir::Type;

use crate::{Device, Error, Result, gpu};
use uploads::Uploads;

#[derive(Clone)]
pub struct Buffer(Arc<Storage>);

/// Host memory that someone else owns, such as a mapped file. It is dropped with the last buffer that reads it.
pub trait External: Send + Sync + 'static {
    /// Asked once.
    fn bytes(&self) -> &[u8];

    /// Whether its owner may change the bytes between runs.
    fn is_volatile(&self) -> bool {
        false
    }
}

impl External for Arc<[u8]> {
    fn bytes(&self) -> &[u8] {
        self
    }
}

struct Storage {
    ty: Type,
    /// The owner's bytes. Empty on a GPU.
    host: NonNull<[u8]>,
    access: Access,
    uploads: Uploads,
    owner: Owner,
}

// SAFETY: `host` points into memory that `owner` keeps alive, and is written only through a unique buffer.
unsafe impl Send for Storage {}
// SAFETY: as above.
unsafe impl Sync for Storage {}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Writable,
    ReadOnly,
    /// Read-only to us, but a caller can write it.
    Volatile,
    Gpu,
}

/// Whether a new buffer may outlive its run. A GPU pools the two kinds apart, so that the temporaries of a repeated
/// run are the same buffers each time, whichever results are still held.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lifetime {
    Temporary,
    Lasting,
}

enum Owner {
    Pool(Memory),
    External { _memory: Arc<dyn External> },
    Borrower,
    Gpu(usize, gpu::Memory),
}

impl Buffer {
    /// Copies elements as they are stored in host memory.
    pub fn from_bytes(device: Device, ty: Type, bytes: &[u8]) -> Result<Buffer> {
        check_size(ty, bytes.len())?;
        Buffer::copy_of(device, ty, bytes, Lifetime::Lasting)
    }

    /// A host buffer, all of whose bytes `fill` must write.
    pub fn from_fn(ty: Type, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Buffer> {
        let mut memory = Memory::new(ty.size())?;
        fill(&mut memory)?;
        Ok(Buffer::pooled(ty, memory))
    }

    /// Reads the memory where it is. If it is not aligned to its elements, it is copied, or refused if volatile.
    pub fn external(ty: Type, memory: impl External) -> Result<Buffer> {
        let memory = Arc::new(memory);
        let bytes = memory.bytes();
        check_size(ty, bytes.len())?;
        let access = match (is_aligned(ty, bytes), memory.is_volatile()) {
            (true, true) => Access::Volatile,
            (true, false) => Access::ReadOnly,
            (false, true) => {
                return Err(Error::invalid(format!("the address of a {ty} is not aligned to its elements")));
            }
            (false, false) => return Buffer::from_bytes(Device::Cpu, ty, bytes),
        };
        Ok(Buffer::new(ty, bytes.into(), access, Owner::External { _memory: memory }))
    }

    #[inline]
    pub fn ty(&self) -> Type {
        self.0.ty
    }

    #[inline]
    pub fn device(&self) -> Device {
        match self.0.owner {
            Owner::Gpu(index, _) => Device::Gpu(index),
            _ => Device::Cpu,
        }
    }

    /// Whether a caller can change its elements.
    #[inline]
    pub fn is_volatile(&self) -> bool {
        self.0.access == Access::Volatile
    }

    /// Its elements, unless they are on a GPU.
    #[inline]
    pub fn host_bytes(&self) -> Option<&[u8]> {
        // SAFETY: the owner keeps the bytes alive, and writing them takes `&mut` of their only holder.
        (self.0.access != Access::Gpu).then(|| unsafe { self.0.host.as_ref() })
    }

    /// Copies all its elements out.
    pub fn read(&self, bytes: &mut [u8]) -> Result<()> {
        check_size(self.ty(), bytes.len())?;
        self.read_from(0, bytes)
    }

    /// Copies out as many bytes, from `offset` on, as fill `bytes`.
    pub fn read_from(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        if let Some(memory) = self.gpu_memory() {
            return memory.read(offset, bytes);
        }
        let part = self.host_bytes().and_then(|all| all.get(offset..)?.get(..bytes.len()));
        bytes.copy_from_slice(part.ok_or_else(|| Error::invalid("the bytes to read lie outside the buffer"))?);
        Ok(())
    }

    /// Replaces each of several buffers of one GPU with a copy in host memory, and waits for the device once.
    pub(crate) fn download_together(buffers: &mut [&mut Buffer]) -> Result<()> {
        let copies = buffers.iter().map(|buffer| Memory::new(buffer.ty().size()));
        let mut copies = copies.collect::<Result<Vec<_>, _>>()?;
        let sources = buffers.iter().map(|buffer| buffer.gpu_memory().expect("they are on a GPU"));
        gpu::Memory::read_together(sources.zip(copies.iter_mut().map(|copy| &mut **copy)).collect())?;
        buffers.iter_mut().zip(copies).for_each(|(buffer, copy)| **buffer = Buffer::pooled(buffer.ty(), copy));
        Ok(())
    }

    /// The present elements, on `device`, in memory that no caller can change. Shares where it can.
    pub fn to_device(&self, device: Device) -> Result<Buffer> {
        if self.device() == device && !self.is_volatile() {
            Ok(self.clone())
        } else {
            self.copy_to(device, Lifetime::Lasting)
        }
    }

    /// Makes it host memory that the caller may write for as long as the buffer lives. Clones do not change.
    pub fn expose(&mut self) -> Result<*mut u8> {
        if !self.is_volatile() {
            self.make_writable(Device::Cpu, Lifetime::Lasting)?;
            Arc::get_mut(&mut self.0).expect("a writable buffer has one holder").access = Access::Volatile;
        }
        Ok(self.0.host.as_ptr().cast())
    }

    /// Marks a new buffer as a weight that every run reads, so that a GPU keeps its first copy.
    pub(crate) fn into_constant(self) -> Buffer {
        self.0.uploads.expect_reuse();
        self
    }

    /// Its contents are unspecified.
    pub(crate) fn allocate(device: Device, ty: Type, lifetime: Lifetime) -> Result<Buffer> {
        match device {
            Device::Cpu => Ok(Buffer::pooled(ty, Memory::new(ty.size())?)),
            Device::Gpu(index) => Ok(Buffer::on_gpu(ty, index, gpu::Memory::allocate(index, ty, lifetime)?)),
        }
    }

    /// A buffer that writes to `bytes`, unless they are not aligned.
    ///
    /// # Safety
    /// It and its clones must be dropped before `bytes` is used again.
    pub(crate) unsafe fn borrowing(ty: Type, bytes: &mut [u8]) -> Option<Buffer> {
        let fits = bytes.len() == ty.size() && is_aligned(ty, bytes);
        fits.then(|| Buffer::new(ty, bytes.into(), Access::Writable, Owner::Borrower))
    }

    /// As [`Buffer::to_device`], but host memory that goes to one GPU again and again keeps its copy there.
    pub(crate) fn cached_on(&self, device: Device, lifetime: Lifetime) -> Result<Buffer> {
        match (device, self.0.access) {
            (Device::Gpu(index), Access::Writable | Access::ReadOnly) => self
                .0
                .uploads
                .get(index, |is_kept| self.copy_to(device, if is_kept { Lifetime::Lasting } else { lifetime })),
            _ => self.copy_to(device, lifetime),
        }
    }

    /// Replaces it with a copy, unless it is already on `device` and may be written.
    pub(crate) fn make_writable(&mut self, device: Device, lifetime: Lifetime) -> Result<()> {
        let is_writable = match device {
            Device::Cpu => self.bytes_mut().is_some(),
            Device::Gpu(_) => self.device() == device && self.is_unique(),
        };
        if !is_writable {
            *self = self.copy_to(device, lifetime)?;
        }
        Ok(())
    }

    /// Whether it is host memory of our own that nothing else holds.
    #[inline]
    pub(crate) fn is_reusable(&self) -> bool {
        self.0.access == Access::Writable && self.is_unique()
    }

    #[inline]
    pub(crate) fn as_input(&self) -> Option<Input<'_>> {
        let bytes = match &self.0.owner {
            // SAFETY: the block has this much room, and the bytes stand still as they do for `host_bytes`.
            Owner::Pool(memory) => unsafe {
                std::slice::from_raw_parts(memory.start(), Memory::room(self.0.host.len()))
            },
            _ => self.host_bytes()?,
        };
        Some(Input::new(bytes, !self.is_volatile()))
    }

    /// Forgets any copies of the elements, and gives them for writing, if it is reusable.
    #[inline]
    pub(crate) fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        self.is_reusable().then(|| {
            // SAFETY: this is the only holder, and it is borrowed mutably. `Arc::get_mut` would prove the same
            // with an atomic exchange, which takes as long as a tiny kernel.
            let storage = unsafe { &mut *Arc::as_ptr(&self.0).cast_mut() };
            storage.uploads.clear();
            // SAFETY: as above, and writable memory has no other reader.
            unsafe { storage.host.as_mut() }
        })
    }

    pub(crate) fn gpu_memory(&self) -> Option<&gpu::Memory> {
        match &self.0.owner {
            Owner::Gpu(_, memory) => Some(memory),
            _ => None,
        }
    }

    /// There are no weak references, so a count of one cannot rise behind the holder's back.
    #[inline]
    fn is_unique(&self) -> bool {
        let is_unique = Arc::strong_count(&self.0) == 1;
        // Orders the reads of former holders before our writes.
        fence(Ordering::Acquire);
        is_unique
    }

    fn copy_to(&self, device: Device, lifetime: Lifetime) -> Result<Buffer> {
        match (&self.0.owner, device) {
            (Owner::Gpu(from, memory), Device::Gpu(to)) if *from == to => {
                Ok(Buffer::on_gpu(self.ty(), to, memory.duplicate(to, lifetime)?))
            }
            (Owner::Gpu(..), _) => Buffer::from_fn(self.ty(), |bytes| self.read(bytes))?.to_device(device),
            _ => Buffer::copy_of(device, self.ty(), self.host_bytes().unwrap_or_default(), lifetime),
        }
    }

    fn copy_of(device: Device, ty: Type, bytes: &[u8], lifetime: Lifetime) -> Result<Buffer> {
        match device {
            Device::Cpu => Ok(Buffer::pooled(ty, Memory::copy_of(bytes)?)),
            Device::Gpu(index) => Ok(Buffer::on_gpu(ty, index, gpu::Memory::upload(index, ty, bytes, lifetime)?)),
        }
    }

    fn new(ty: Type, host: NonNull<[u8]>, access: Access, owner: Owner) -> Buffer {
        Buffer(Arc::new(Storage { ty, host, access, uploads: Uploads::default(), owner }))
    }

    fn pooled(ty: Type, mut memory: Memory) -> Buffer {
        Buffer::new(ty, NonNull::from(&mut *memory), Access::Writable, Owner::Pool(memory))
    }

    fn on_gpu(ty: Type, index: usize, memory: gpu::Memory) -> Buffer {
        Buffer::new(ty, NonNull::from(&[][..]), Access::Gpu, Owner::Gpu(index, memory))
    }
}

impl std::fmt::Debug for Buffer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} on {}", self.ty(), self.device())
    }
}

fn is_aligned(ty: Type, bytes: &[u8]) -> bool {
    bytes.as_ptr().addr().is_multiple_of(ty.dtype.size())
}

pub(crate) fn check_size(ty: Type, size: usize) -> Result<()> {
    if size == ty.size() { Ok(()) } else { Err(Error::invalid(format!("a {ty} is {} bytes, not {size}", ty.size()))) }
}
