//! A tensor's elements as a resource, and their ways in and out of the VM.
//!
//! A copy to or from a GPU may wait for it, so it is handed to one of the [`workers`].

use std::ptr::NonNull;

use excubecl_ir::{DType, Type};
use excubecl_runtime::{Buffer, Device, External};
use parking_lot::Mutex;
use rustler::types::atom;
use rustler::{Binary, Encoder, Env, NewBinary, OwnedEnv, Resource, ResourceArc, Term};

use crate::call::{require, require_for_copy};
use crate::error::{Error, Result};
use crate::terms::{decode, decode_device, decode_dtype, encode_device, encode_dtype, resource};
use crate::workers;

export!(
    storage_from_binary / 3,
    storage_to_binary / 3,
    storage_copy / 2,
    storage_deallocate / 1,
    storage_info / 1,
    storage_to_pointer / 1,
    storage_from_pointer / 3,
);

rustler::atoms! { already_deallocated }

/// Below this, copying between a binary and a buffer is quicker than sharing.
pub const MIN_SHARED_BYTES: usize = 8 << 10;

/// Empty once deallocated. A run that has begun holds the buffer itself, and is not disturbed.
pub struct Storage(Mutex<Option<Buffer>>);

#[rustler::resource_impl]
impl Resource for Storage {}

/// Holds the buffer under a binary, which keeps it from being freed or written in place.
struct Lent(Buffer);

#[rustler::resource_impl]
impl Resource for Lent {}

impl Storage {
    pub fn encode(env: Env, buffer: Buffer) -> Term {
        ResourceArc::new(Storage(Mutex::new(Some(buffer)))).encode(env)
    }

    pub fn decode<'a>(term: Term<'a>) -> Result<&'a Storage> {
        resource(term, "a tensor's reference")
    }

    pub fn buffer(&self) -> Result<Buffer> {
        self.0.lock().clone().ok_or(Error::Deallocated)
    }

    pub fn take(&self) -> Option<Buffer> {
        self.0.lock().take()
    }
}

/// Bytes that are not ours, with whatever keeps them alive.
struct Foreign {
    bytes: NonNull<[u8]>,
    /// Holds the binary. Without it, the bytes are behind a caller's pointer.
    env: Option<OwnedEnv>,
}

// SAFETY: we only read the bytes, and the environment is never used until it is freed, which any thread may do.
unsafe impl Send for Foreign {}
// SAFETY: as above.
unsafe impl Sync for Foreign {}

impl External for Foreign {
    fn bytes(&self) -> &[u8] {
        // SAFETY: a binary's bytes neither move nor change while its own environment holds it. Whoever gives a
        // pointer promises that it stays valid.
        unsafe { self.bytes.as_ref() }
    }

    fn is_volatile(&self) -> bool {
        self.env.is_none()
    }
}

/// Whether [`host_buffer`] would copy the binary.
pub fn needs_copy(binary: Binary, ty: Type) -> bool {
    binary.len() < MIN_SHARED_BYTES || !binary.as_ptr().addr().is_multiple_of(ty.dtype.size())
}

/// A buffer that reads a large binary where it is.
pub fn host_buffer(binary: Binary, ty: Type) -> Result<Buffer> {
    if needs_copy(binary, ty) {
        return Ok(Buffer::from_bytes(Device::Cpu, ty, &binary)?);
    }
    let env = OwnedEnv::new();
    let bytes = env.run(|env| decode::<Binary>(binary.to_term(env), "a binary").map(|held| held.as_slice().into()))?;
    Ok(Buffer::external(ty, Foreign { bytes, env: Some(env) })?)
}

/// Copies the part of a small result, and lends a large one. Only the part is read back from a GPU.
pub fn encode_bytes<'a>(env: Env<'a>, buffer: &Buffer, part: std::ops::Range<usize>) -> Result<Term<'a>> {
    match buffer.host_bytes() {
        None => {
            let buffer = buffer.clone();
            workers::GPU.hand_over(env, move |env| {
                let copy =
                    Buffer::from_fn(Type::new(DType::U8, part.len()), |bytes| buffer.read_from(part.start, bytes))?;
                encode_bytes(env, &copy, 0..part.len())
            })
        }
        Some(bytes) if part.len() < MIN_SHARED_BYTES => Ok(NewBinary::from_slice(env, &bytes[part]).into()),
        Some(_) => {
            let lent = ResourceArc::new(Lent(steady(env, buffer)?));
            Ok(lent.make_binary(env, |Lent(buffer)| &buffer.host_bytes().unwrap_or_default()[part]).encode(env))
        }
    }
}

/// A new reference to the elements on `device`.
pub fn encode_on(env: Env, buffer: Buffer, device: Device) -> Result<Term> {
    if buffer.device() == device {
        return Ok(Storage::encode(env, steady(env, &buffer)?));
    }
    workers::GPU.hand_over(env, move |env| Ok(Storage::encode(env, buffer.to_device(device)?)))
}

/// The buffer, or a copy of it if a caller can change it.
fn steady(env: Env, buffer: &Buffer) -> Result<Buffer> {
    if buffer.is_volatile() {
        require_for_copy(env, buffer.ty().size())?;
    }
    Ok(buffer.to_device(buffer.device())?)
}

fn type_of(dtype: DType, size: usize) -> Type {
    Type::new(dtype, size / dtype.size())
}

/// It copies, because kernels are quicker on memory that is aligned to cache lines, and may write it in place.
fn storage_from_binary<'a>(env: Env<'a>, [binary, dtype, device]: [Term<'a>; 3]) -> Result<Term<'a>> {
    let (binary, device) = (decode::<Binary>(binary, "a binary")?, decode_device(device)?);
    let ty = type_of(decode_dtype(dtype)?, binary.len());
    if device != Device::Cpu && !needs_copy(binary, ty) {
        return encode_on(env, host_buffer(binary, ty)?, device);
    }
    require_for_copy(env, binary.len())?;
    encode_on(env, Buffer::from_bytes(Device::Cpu, ty, &binary)?, device)
}

fn storage_to_binary<'a>(env: Env<'a>, [storage, offset, size]: [Term<'a>; 3]) -> Result<Term<'a>> {
    let buffer = Storage::decode(storage)?.buffer()?;
    let start = decode::<usize>(offset, "an offset")?.min(buffer.ty().size());
    let size = decode::<Option<usize>>(size, "a size")?.unwrap_or(usize::MAX).min(buffer.ty().size() - start);
    encode_bytes(env, &buffer, start..start + size)
}

fn storage_copy<'a>(env: Env<'a>, [storage, device]: [Term<'a>; 2]) -> Result<Term<'a>> {
    let buffer = Storage::decode(storage)?.buffer()?;
    let device = if atom::nil() == device { buffer.device() } else { decode_device(device)? };
    encode_on(env, buffer, device)
}

fn storage_deallocate<'a>(env: Env<'a>, [storage]: [Term<'a>; 1]) -> Result<Term<'a>> {
    Ok(Storage::decode(storage)?.take().map_or(already_deallocated(), |_| atom::ok()).encode(env))
}

fn storage_info<'a>(env: Env<'a>, [storage]: [Term<'a>; 1]) -> Result<Term<'a>> {
    let buffer = Storage::decode(storage)?.buffer()?;
    Ok((encode_dtype(env, buffer.ty().dtype), buffer.ty().size(), encode_device(env, buffer.device())).encode(env))
}

fn storage_to_pointer<'a>(env: Env<'a>, [storage]: [Term<'a>; 1]) -> Result<Term<'a>> {
    require(Device::Cpu)?;
    let mut held = Storage::decode(storage)?.0.lock();
    let buffer = held.as_mut().ok_or(Error::Deallocated)?;
    if buffer.device() != Device::Cpu {
        return Err(Error::invalid("pointers to GPU memory are unsupported: copy the tensor to the CPU first"));
    }
    Ok((buffer.expose()?.expose_provenance(), buffer.ty().size()).encode(env))
}

fn storage_from_pointer<'a>(env: Env<'a>, [address, size, dtype]: [Term<'a>; 3]) -> Result<Term<'a>> {
    /// No system maps its first page, so a small integer is surely a mistake.
    const LEAST_ADDRESS: usize = 4096;
    let (address, size) = (decode::<usize>(address, "an address")?, decode::<usize>(size, "a size")?);
    let is_plausible = address >= LEAST_ADDRESS && isize::try_from(size).is_ok() && address.checked_add(size).is_some();
    let start = NonNull::new(std::ptr::with_exposed_provenance_mut(address)).filter(|_| is_plausible);
    let start = start.ok_or_else(|| Error::invalid(format!("{size} bytes at {address:#x} cannot be memory")))?;
    let memory = Foreign { bytes: NonNull::slice_from_raw_parts(start, size), env: None };
    Ok(Storage::encode(env, Buffer::external(type_of(decode_dtype(dtype)?, size), memory)?))
}
