//! Gives an array the element type of an input, if its values fit.
//!
//! A float may be rounded to a narrower one, but not past its range. Every other value must stay exactly what it is.

use excubecl_ir::{DType, Scalar, TensorType};

use crate::Result;

#[derive(Clone, Copy, PartialEq)]
enum Number {
    Integer(i128),
    Float(f64),
}

/// Elements are dense and little-endian, and the two types have one shape.
pub fn convert(elements: Vec<u8>, from: &TensorType, to: &TensorType) -> Result<Vec<u8>> {
    // Integers of under 8 bits may have anything in the rest of their byte.
    if from == to && to.dtype.bits() >= 8 {
        return Ok(elements);
    }
    let (size, mut converted) = (from.dtype.size(), Vec::with_capacity(to.flat().size()));
    for (at, element) in elements.chunks_exact(if from.complex { 2 * size } else { size }).enumerate() {
        let misfit = |why: String| format!("the element at {:?} {why}", position(at, &to.shape));
        let real = read(element, from.dtype);
        let imaginary = if from.complex { read(&element[size..], from.dtype) } else { Number::Float(0.0) };
        if !to.complex && imaginary != Number::Float(0.0) {
            return Err(misfit(format!("has an imaginary part, which {} cannot hold", to.dtype)).into());
        }
        for part in [real].into_iter().chain(to.complex.then_some(imaginary)) {
            let bits = fit(part, to.dtype).map_err(|why| misfit(format!("is {part}, {why}")))?;
            converted.extend(&bits.to_le_bytes()[..to.dtype.size()]);
        }
    }
    Ok(converted)
}

fn read(bytes: &[u8], dtype: DType) -> Number {
    let (scalar, lane) = (Scalar::read(bytes, dtype), dtype.lane());
    if dtype.is_float() { Number::Float(scalar.to_float(lane)) } else { Number::Integer(scalar.to_integer(lane)) }
}

/// The stored bits of the number, or why it has none.
fn fit(number: Number, dtype: DType) -> std::result::Result<u64, String> {
    let rounded = |value: f64| Scalar::from_float(value, dtype).to_float(dtype.lane());
    let float_bits = |value: f64| if dtype == DType::F64 { value.to_bits() } else { dtype.encode(value as f32).into() };
    match number {
        Number::Integer(value) if dtype.is_float() => match rounded(value as f64) as i128 == value {
            true => Ok(float_bits(value as f64)),
            false => Err(format!("which {dtype} cannot hold exactly")),
        },
        Number::Float(value) if dtype.is_float() => {
            // A type with no infinity rounds one to its greatest value.
            let overflows = value.abs() > rounded(f64::INFINITY) || value.is_finite() && rounded(value).is_infinite();
            if overflows { Err(format!("which is beyond the range of {dtype}")) } else { Ok(float_bits(value)) }
        }
        Number::Float(value) if value.fract() == 0.0 => fit(Number::Integer(value as i128), dtype),
        Number::Float(_) => Err(format!("and {dtype} holds only whole numbers")),
        Number::Integer(value) => match dtype.integer_range() {
            (least, greatest) if (least..=greatest).contains(&value) => Ok(value as u64),
            (least, greatest) => Err(format!("and {dtype} holds only {least} to {greatest}")),
        },
    }
}

fn position(mut at: usize, shape: &[usize]) -> Vec<usize> {
    let mut position = vec![0; shape.len()];
    for (index, &size) in position.iter_mut().zip(shape).rev() {
        (*index, at) = (at % size, at / size);
    }
    position
}

impl std::fmt::Display for Number {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Number::Integer(value) => write!(formatter, "{value}"),
            Number::Float(value) => write!(formatter, "{value:?}"),
        }
    }
}
