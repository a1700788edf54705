//! NumPy's `.npy` format.
//!
//! A type that NumPy lacks is stored as unsigned integers of its size that hold its bits.

use excubecl_ir::{DType, Layout, TensorType};

use crate::Result;
use crate::convert::convert;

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

/// No file that [`decode`] accepts is longer: NumPy itself reads no header of over 10,000 bytes.
pub fn max_size(expected: &TensorType) -> usize {
    expected.flat().len.saturating_mul(size_of::<[f64; 2]>()).saturating_add(1 << 16)
}

/// The elements in row-major order, if the array has the expected shape and its values fit the expected type.
pub fn decode(bytes: &[u8], expected: &TensorType) -> Result<Vec<u8>> {
    let (header, elements) = split(bytes).ok_or("it is not a .npy file")?;
    let header: String = header.chars().filter(|letter| !letter.is_whitespace()).collect();
    let header = header.replace('"', "'");
    let field = |start: &str, end: char| Some(header.split_once(start)?.1.split_once(end)?.0);
    let (description, shape) =
        field("'descr':'", '\'').zip(field("'shape':(", ')')).ok_or("it is not a plain array of numbers")?;
    let shape = shape.split(',').filter(|size| !size.is_empty()).map(str::parse);
    let shape = shape.collect::<std::result::Result<Vec<usize>, _>>().map_err(|_| "its shape is not one of sizes")?;
    if shape[..] != expected.shape[..] {
        return Err(format!("expected {expected}, got an array of the shape {shape:?}").into());
    }
    let found = stored_type(description.trim_start_matches(['<', '>', '|', '=']), expected)
        .ok_or_else(|| format!("its elements are NumPy's {description}, which cannot be read as {}", expected.dtype))?;
    if elements.len() != found.flat().size() {
        return Err(format!("it has {} bytes of elements, not {}", elements.len(), found.flat().size()).into());
    }
    let mut elements =
        if header.contains("'fortran_order':True") { by_rows(elements, &found) } else { elements.into() };
    if description.starts_with('>') {
        elements.chunks_exact_mut(found.dtype.size()).for_each(<[u8]>::reverse);
    }
    convert(elements, &found, expected)
}

/// What an array of the expected shape holds, if its elements have this kind and size.
fn stored_type(kind: &str, expected: &TensorType) -> Option<TensorType> {
    use DType::*;
    let (dtype, complex) = match (kind, expected.dtype) {
        // Bits, as `encode` writes them or as NumPy saves the types of `ml_dtypes`.
        ("u2" | "V2", BF16) | ("u1" | "V1" | "f1", F8E5M2 | F8E4M3) | ("V1", U2 | U4 | S2 | S4) => {
            (expected.dtype, false)
        }
        ("b1", _) => (U8, false),
        ("c8", _) => (F32, true),
        ("c16", _) => (F64, true),
        _ => {
            let mut own = [F16, F32, F64, S8, S16, S32, S64, U8, U16, U32, U64].into_iter();
            (own.find(|&dtype| code(&TensorType::real(dtype, &[])) == kind)?, false)
        }
    };
    Some(TensorType { dtype, complex, shape: expected.shape.clone() })
}

fn by_rows(by_columns: &[u8], ty: &TensorType) -> Vec<u8> {
    let reversed: Vec<_> = ty.shape.iter().rev().copied().collect();
    let (stored, size) = (Layout::contiguous(&reversed).select((0..reversed.len()).rev()), element_size(ty));
    (0..stored.len()).flat_map(|at| &by_columns[stored.position(at) * size..][..size]).copied().collect()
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
