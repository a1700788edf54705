//! NumPy's `.npz` format: a ZIP archive of `.npy` files, stored or deflated, of up to 2 GB.

use std::io::Read;

use crate::Result;

const MEMBER: &[u8] = b"PK\x03\x04";
const DIRECTORY_ENTRY: &[u8] = b"PK\x01\x02";
const DIRECTORY_END: &[u8] = b"PK\x05\x06";

const STORED: usize = 0;
const DEFLATED: usize = 8;

pub struct Member<'a> {
    /// Without `.npy`.
    pub name: &'a str,
    method: usize,
    checksum: usize,
    data: &'a [u8],
}

pub fn is_archive(bytes: &[u8]) -> bool {
    bytes.starts_with(MEMBER) || bytes.starts_with(DIRECTORY_END)
}

pub fn members(archive: &[u8]) -> Result<Vec<Member<'_>>> {
    directory(archive).ok_or_else(|| "it is a truncated or damaged .npz file, or one of over 2 GB".into())
}

impl Member<'_> {
    /// The `.npy` file, up to `limit` bytes of it.
    pub fn read(&self, limit: usize) -> Result<Vec<u8>> {
        let contents: Box<dyn Read> = match self.method {
            STORED => Box::new(self.data),
            DEFLATED => Box::new(flate2::bufread::DeflateDecoder::new(self.data)),
            _ => return Err("it is not compressed as numpy.savez_compressed does it".into()),
        };
        let mut bytes = Vec::new();
        let is_read = contents.take(limit as u64).read_to_end(&mut bytes).is_ok();
        let is_whole = is_read && (bytes.len() == limit || crc32fast::hash(&bytes) as usize == self.checksum);
        if is_whole { Ok(bytes) } else { Err("it is damaged".into()) }
    }
}

/// The offsets are those of PKWARE's specification.
fn directory(archive: &[u8]) -> Option<Vec<Member<'_>>> {
    let end = &archive[archive.windows(DIRECTORY_END.len()).rposition(|bytes| bytes == DIRECTORY_END)?..];
    let mut rest = archive.get(number(end, 16, 4)?..)?;
    let next = |_| {
        let entry = Some(rest).filter(|entry| entry.starts_with(DIRECTORY_ENTRY))?;
        let (name, after) = entry.get(46..)?.split_at_checked(number(entry, 28, 2)?)?;
        rest = after.get(number(entry, 30, 2)? + number(entry, 32, 2)?..)?;
        let local = archive.get(number(entry, 42, 4)?..).filter(|local| local.starts_with(MEMBER))?;
        let data = local.get(30 + number(local, 26, 2)? + number(local, 28, 2)?..)?.get(..number(entry, 20, 4)?)?;
        let name = str::from_utf8(name).ok()?;
        Some(Member {
            name: name.strip_suffix(".npy").unwrap_or(name),
            method: number(entry, 10, 2)?,
            checksum: number(entry, 16, 4)?,
            data,
        })
    };
    (0..number(end, 10, 2)?).map(next).collect()
}

fn number(record: &[u8], offset: usize, size: usize) -> Option<usize> {
    Some(record.get(offset..offset + size)?.iter().rfold(0, |value, &byte| value << 8 | usize::from(byte)))
}
