//! NumPy's `.npy` format, for little-endian arrays.
//!
//! A type that NumPy lacks is stored as unsigned integers of its size that hold its bits.

use excubecl_ir::{DType, Layout, TensorType};

use crate::Result;

const MAGIC: &[u8] = b"\x93NUMPY";

/// The kind and size in NumPy's description of an element, such as `f4`.
fn code(ty: &TensorType) -> String {
    let kind = match ty.dtype {
        _ if ty.complex => 'c',
        DType::F16 | DType::F32 | DType::F64 => 'f',
        dtype if dtype.is_signed_integer() => 'i',
        _ => 'u',
    };
    format!("{kind}{}", element_size(ty))
}

fn element_size(ty: &TensorType) -> usize {
    ty.dtype.size() * if ty.complex { 2 } else { 1 }
}

pub fn encode(ty: &TensorType, elements: &[u8]) -> Vec<u8> {
    let shape: String = ty.shape.iter().map(|size| format!("{size},")).collect();
    let header = format!("{{'descr': '<{}', 'fortran_order': False, 'shape': ({shape})}}", code(ty));
    // Version 2 has room for any shape. The elements start at a multiple of 64.
    let header = format!("{header:width$}\n", width = (header.len() + 13).next_multiple_of(64) - 13);
    [MAGIC, &[2, 0], &(header.len() as u32).to_le_bytes(), header.as_bytes(), elements].concat()
}

/// The elements in row-major order, if the array has the expected type.
pub fn decode(bytes: &[u8], expected: &TensorType) -> Result<Vec<u8>> {
    let (header, elements) = split(bytes).ok_or("it is not a .npy file")?;
    let header: String = header.chars().filter(|letter| !letter.is_whitespace()).collect();
    let header = header.replace('"', "'");
    let field = |start: &str, end: char| Some(header.split_once(start)?.1.split_once(end)?.0);
    let (found, shape) = field("'descr':'", '\'').zip(field("'shape':(", ')')).ok_or("it is not a plain array")?;
    let sizes = shape.split(',').filter(|size| !size.is_empty()).map(str::parse);
    let has_shape =
        sizes.collect::<std::result::Result<Vec<usize>, _>>().is_ok_and(|sizes| sizes[..] == expected.shape[..]);
    // Booleans are bytes, and NumPy saves bfloat16 and its like as raw ones.
    let plain = found.trim_start_matches(['<', '|', '=']).replace(['b', 'V'], "u");
    if plain != code(expected) || !has_shape {
        return Err(
            format!("expected {expected}, which is NumPy's <{}, got {found} of ({shape})", code(expected)).into()
        );
    }
    if elements.len() != expected.flat().size() {
        return Err(format!("it has {} bytes of elements, not {}", elements.len(), expected.flat().size()).into());
    }
    if !header.contains("'fortran_order':True") {
        return Ok(elements.into());
    }
    let reversed: Vec<_> = expected.shape.iter().rev().copied().collect();
    let (stored, size) = (Layout::contiguous(&reversed).select((0..reversed.len()).rev()), element_size(expected));
    Ok((0..stored.len()).flat_map(|at| &elements[stored.position(at) * size..][..size]).copied().collect())
}

fn split(bytes: &[u8]) -> Option<(&str, &[u8])> {
    let (len, rest) = match *bytes.strip_prefix(MAGIC)? {
        [1, _, a, b, ref rest @ ..] => (u16::from_le_bytes([a, b]).into(), rest),
        [2 | 3, _, a, b, c, d, ref rest @ ..] => (u32::from_le_bytes([a, b, c, d]), rest),
        _ => return None,
    };
    let (header, elements) = rest.split_at_checked(len as usize)?;
    Some((str::from_utf8(header).ok()?, elements))
}
