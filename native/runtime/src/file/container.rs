//! The bytes of a file: a header, the manifest, then each section at the next multiple of 64.
//!
//! Offsets follow from sizes and are not stored, so no two sections can overlap.

use std::ops::Range;

use crc32fast::Hasher;
use excubecl_cpu::Context;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::{Manifest, ManifestVersion1, malformed};
use crate::{Error, Result};

pub const MAGIC: &[u8; 8] = b"EXCUBECL";
/// The one that is written. Every earlier one is read too.
pub const VERSION: u32 = 2;

const VERSION_FIELD: Range<usize> = 8..12;
const CHECKSUM_FIELD: Range<usize> = 12..16;
const LENGTH_FIELD: Range<usize> = 16..24;
const HEADER_SIZE: usize = 24;

/// A cache line, and the widest vector.
const ALIGNMENT: usize = 64;

/// Decoding can take 70 bytes of memory for one of the file. A large model's program is under a megabyte.
const MAX_DECODED_BYTES: usize = 16 << 20;

/// What one thread sums at a time: about half a millisecond of page faults and arithmetic.
const CHECKSUM_CHUNK: usize = 2 << 20;

/// The version, the manifest, and where the sections that it lists lie.
pub(super) fn read(bytes: &[u8]) -> Result<(u32, Manifest, Vec<Range<usize>>)> {
    let version = check_header(bytes)?;
    let start = &bytes[HEADER_SIZE..bytes.len().min(HEADER_SIZE + MAX_DECODED_BYTES)];
    let (manifest, rest): (Manifest, _) = match version {
        1 => decode_start::<ManifestVersion1>(start, "the manifest").map(|(old, rest)| (old.into(), rest))?,
        _ => decode_start(start, "the manifest")?,
    };
    let plan_sizes = manifest.plans().flat_map(|plan| [plan.program_size, plan.shaders_size]);
    let mut end = HEADER_SIZE + start.len() - rest.len();
    let sections = plan_sizes.chain(manifest.weights.iter().map(|weight| weight.size())).map(|size| {
        let start = end.next_multiple_of(ALIGNMENT);
        end = start.checked_add(size).filter(|&end| end <= bytes.len())?;
        Some(start..end)
    });
    match sections.collect() {
        Some(sections) if end == bytes.len() => Ok((version, manifest, sections)),
        _ => Err(malformed("its sections do not add up to its length")),
    }
}

/// A whole section as a value. `name` is for errors.
pub(super) fn decode<T: DeserializeOwned>(section: &[u8], name: &str) -> Result<T> {
    match decode_start(section, name)? {
        (value, []) => Ok(value),
        _ => Err(malformed(format_args!("{name} is shorter than its section"))),
    }
}

/// The value that a section starts with, and what follows it.
pub(super) fn decode_start<'a, T: DeserializeOwned>(section: &'a [u8], name: &str) -> Result<(T, &'a [u8])> {
    check_decoded_size(section.len(), name)?;
    postcard::take_from_bytes(section).map_err(|error| malformed(format_args!("{name}: {error}")))
}

/// Sets the length and the checksum of a file that has been edited. Anything too short to be a file stays as it is.
pub fn seal(bytes: &mut [u8]) {
    if bytes.len() >= HEADER_SIZE {
        let length = bytes.len() as u64;
        bytes[LENGTH_FIELD].copy_from_slice(&length.to_le_bytes());
        let sum = checksum(&summed(bytes));
        bytes[CHECKSUM_FIELD].copy_from_slice(&sum.to_le_bytes());
    }
}

/// Of bytes that have a whole header.
pub(super) fn stored_checksum(bytes: &[u8]) -> u32 {
    u32::from_le_bytes(bytes[CHECKSUM_FIELD].try_into().expect("the field has four bytes"))
}

/// What the checksum covers. Since version 2 that includes the version, so that damage cannot make one of another.
fn summed(bytes: &[u8]) -> [&[u8]; 2] {
    let version = &bytes[VERSION_FIELD];
    [if version == 1u32.to_le_bytes() { &[] } else { version }, &bytes[CHECKSUM_FIELD.end..]]
}

/// Gives the version.
fn check_header(bytes: &[u8]) -> Result<u32> {
    let field = |range: Range<usize>| bytes[range].iter().rfold(0, |value, &byte| value << 8 | u64::from(byte));
    let size = bytes.len() as u64;
    let fault = if bytes.is_empty() {
        "the file is empty".into()
    } else if !bytes.starts_with(MAGIC) && !MAGIC.starts_with(bytes) {
        "not a file exported by ExCubecl".into()
    } else if bytes.len() < HEADER_SIZE {
        "the file is truncated: it ends within its header".into()
    } else if !(1..=VERSION.into()).contains(&field(VERSION_FIELD)) {
        let version = field(VERSION_FIELD);
        let advice = if version > VERSION.into() { "update this library, or export again" } else { "export it again" };
        format!("the file has format version {version}, but this library reads versions 1 to {VERSION}: {advice}")
    } else if size != field(LENGTH_FIELD) {
        let state = if size < field(LENGTH_FIELD) { "truncated" } else { "damaged" };
        format!("the file is {state}: it has {size} bytes, and should have {}", field(LENGTH_FIELD))
    } else if checksum(&summed(bytes)) != stored_checksum(bytes) {
        "the file is damaged: its checksum is wrong".into()
    } else {
        return Ok(field(VERSION_FIELD) as u32);
    };
    Err(Error::Invalid(fault))
}

fn check_decoded_size(size: usize, name: &str) -> Result<()> {
    match size {
        ..=MAX_DECODED_BYTES => Ok(()),
        _ => Err(Error::invalid(format!("{name} takes {size} bytes, and the limit is {MAX_DECODED_BYTES}"))),
    }
}

/// The CRC-32 of the parts, end to end.
fn checksum(parts: &[&[u8]]) -> u32 {
    let chunks = parts.iter().flat_map(|part| part.chunks(CHECKSUM_CHUNK));
    let chunks: Vec<_> = chunks.map(|chunk| (chunk, Mutex::new(Hasher::new()))).collect();
    Context::parallel().for_each(chunks.len(), &|index| chunks[index].1.lock().update(chunks[index].0));
    let mut whole = Hasher::new();
    chunks.into_iter().for_each(|(_, hasher)| whole.combine(&hasher.into_inner()));
    whole.finalize()
}

#[cfg(feature = "jit")]
pub(super) mod writer {
    use std::fs::{self, File};
    use std::io::{self, BufWriter, Write};
    use std::path::Path;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    /// The inverse of [`decode`].
    pub fn encode(value: &impl serde::Serialize, name: &str) -> Result<Vec<u8>> {
        let bytes = postcard::to_stdvec(value).map_err(|error| Error::Internal(format!("encoding {name}: {error}")))?;
        check_decoded_size(bytes.len(), name).map(|()| bytes)
    }

    /// Readers of `path` find the old file or the whole new one, even after a crash.
    pub fn write(path: &Path, manifest: &Manifest, sections: &[&[u8]]) -> Result<()> {
        let manifest = encode(manifest, "the manifest")?;
        let (mut body, mut end) = (vec![&manifest[..]], HEADER_SIZE + manifest.len());
        for section in sections {
            let padding = &[0; ALIGNMENT][..end.next_multiple_of(ALIGNMENT) - end];
            body.extend([padding, section]);
            end += padding.len() + section.len();
        }
        let length = (end as u64).to_le_bytes();
        body.insert(0, &length);
        let version = VERSION.to_le_bytes();
        let sum = checksum(&[&[&version[..]], &body[..]].concat());
        let header = [&MAGIC[..], &version, &sum.to_le_bytes()].concat();
        body.insert(0, &header);
        replace(path, &body).map_err(|error| Error::invalid(format!("cannot write {}: {error}", path.display())))
    }

    fn replace(path: &Path, parts: &[&[u8]]) -> io::Result<()> {
        static WRITES: AtomicUsize = AtomicUsize::new(0);
        let number = WRITES.fetch_add(1, Ordering::Relaxed);
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let partial = path.with_file_name(format!(".excubecl-{}-{number}-{now}.partial", std::process::id()));
        let mut file = BufWriter::new(File::create_new(&partial)?);
        let written = parts.iter().try_for_each(|part| file.write_all(part));
        let synced = written.and_then(|()| file.into_inner()?.sync_all());
        synced.and_then(|()| fs::rename(&partial, path)).inspect_err(|_| _ = fs::remove_file(&partial))
    }
}
