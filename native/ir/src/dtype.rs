//! Element types, as stored and as computed.

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::Dims;

/// How an element is stored. Sub-byte integers take a byte each, sign-extended if signed.
///
/// The order is that of the C enum, and of exported files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DType {
    F32,
    F64,
    S32,
    S64,
    U32,
    U8,
    S8,
    S16,
    U16,
    U64,
    F16,
    BF16,
    F8E5M2,
    F8E4M3,
    S2,
    S4,
    U2,
    U4,
}

/// The types that kernels compute in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Lane {
    F32,
    F64,
    S32,
    S64,
    U32,
    U64,
}

impl DType {
    pub const ALL: [DType; 18] = {
        use DType::*;
        [F32, F64, S32, S64, U32, U8, S8, S16, U16, U64, F16, BF16, F8E5M2, F8E4M3, S2, S4, U2, U4]
    };

    pub fn bits(self) -> u32 {
        use DType::*;
        match self {
            S2 | U2 => 2,
            S4 | U4 => 4,
            S8 | U8 | F8E5M2 | F8E4M3 => 8,
            S16 | U16 | F16 | BF16 => 16,
            F32 | S32 | U32 => 32,
            F64 | S64 | U64 => 64,
        }
    }

    /// Bytes per element in host memory.
    pub fn size(self) -> usize {
        self.bits().div_ceil(8) as usize
    }

    pub fn lane(self) -> Lane {
        use DType::*;
        match self {
            F32 | F16 | BF16 | F8E5M2 | F8E4M3 => Lane::F32,
            S2 | S4 | S8 | S16 | S32 => Lane::S32,
            U2 | U4 | U8 | U16 | U32 => Lane::U32,
            F64 => Lane::F64,
            S64 => Lane::S64,
            U64 => Lane::U64,
        }
    }

    pub fn is_float(self) -> bool {
        self.lane().is_float()
    }

    pub fn is_signed_integer(self) -> bool {
        matches!(self.lane(), Lane::S32 | Lane::S64)
    }

    /// Whether it holds fewer values than the lane it is computed in.
    pub fn is_narrow(self) -> bool {
        self.bits() < 32
    }

    pub fn is_narrow_float(self) -> bool {
        self.is_float() && self.is_narrow()
    }

    /// Whether it is an integer type whose every value is an s16.
    #[inline]
    pub fn fits_s16(self) -> bool {
        self == DType::S16 || (!self.is_float() && self.bits() < 16)
    }

    /// The least and greatest values of an integer type.
    pub fn integer_range(self) -> (i128, i128) {
        let count = 1i128 << self.bits();
        if self.is_signed_integer() { (-count / 2, count / 2 - 1) } else { (0, count - 1) }
    }

    /// The bit pattern of `value` in a float type of at most 32 bits, rounded to nearest even.
    /// E4M3 has no infinity, and saturates.
    #[inline]
    pub fn encode(self, value: f32) -> u32 {
        match self {
            DType::F16 => f16::from_f32(value).to_bits().into(),
            DType::BF16 => bf16::from_f32(value).to_bits().into(),
            DType::F8E5M2 => encode_f8(value, 2, 15, 0x7c, 0x7e),
            DType::F8E4M3 => encode_f8(value, 3, 7, 0x7e, 0x7f),
            _ => value.to_bits(),
        }
    }

    /// The inverse of [`DType::encode`].
    #[inline]
    pub fn decode(self, bits: u32) -> f32 {
        match self {
            DType::F16 => f16::from_bits(bits as u16).to_f32(),
            DType::BF16 => f32::from_bits(bits << 16),
            DType::F8E5M2 => f16::from_bits((bits << 8) as u16).to_f32(),
            DType::F8E4M3 if bits & 0x7f == 0x7f => f32::NAN,
            // Shifted into an f16, whose exponent bias is greater by 8.
            DType::F8E4M3 => f16::from_bits(((bits & 0x80) << 8 | (bits & 0x7f) << 7) as u16).to_f32() * 256.0,
            _ => f32::from_bits(bits),
        }
    }
}

fn encode_f8(value: f32, mantissa_bits: i32, bias: i32, overflow: u32, nan: u32) -> u32 {
    if value.is_nan() {
        return nan;
    }
    let magnitude = value.abs().min(1e9);
    let exponent = ((magnitude.to_bits() >> 23) as i32 - 127).max(1 - bias);
    let step = f32::from_bits(((exponent - mantissa_bits + 127) as u32) << 23);
    let code = (((exponent + bias - 1) as u32) << mantissa_bits) + (magnitude / step).round_ties_even() as u32;
    (value.to_bits() >> 24 & 0x80) | code.min(overflow)
}

impl Lane {
    pub fn dtype(self) -> DType {
        match self {
            Lane::F32 => DType::F32,
            Lane::F64 => DType::F64,
            Lane::S32 => DType::S32,
            Lane::S64 => DType::S64,
            Lane::U32 => DType::U32,
            Lane::U64 => DType::U64,
        }
    }

    pub fn size(self) -> usize {
        self.dtype().size()
    }

    pub fn is_float(self) -> bool {
        matches!(self, Lane::F32 | Lane::F64)
    }
}

/// One element, as the bits of its lane. A 32-bit lane leaves the upper half zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Scalar(pub u64);

impl Scalar {
    /// Rounds to a float type, and truncates and saturates to an integer type.
    pub fn from_float(value: f64, dtype: DType) -> Scalar {
        match dtype.lane() {
            Lane::F64 => Scalar(value.to_bits()),
            Lane::F32 => Scalar(dtype.decode(dtype.encode(value as f32)).to_bits().into()),
            _ => {
                let (least, greatest) = dtype.integer_range();
                Scalar::from_integer((value as i128).clamp(least, greatest), dtype)
            }
        }
    }

    /// Rounds to a float type, and wraps to an integer type.
    pub fn from_integer(value: i128, dtype: DType) -> Scalar {
        match dtype.lane() {
            Lane::F64 => Scalar::from_float(value as f64, dtype),
            Lane::F32 => Scalar::from_float((value as f32).into(), dtype),
            lane => {
                let (least, _) = dtype.integer_range();
                let wrapped = (value.wrapping_sub(least) & ((1 << dtype.bits()) - 1)) + least;
                Scalar(if lane.size() == 4 { (wrapped as u32).into() } else { wrapped as u64 })
            }
        }
    }

    /// Reads one element as it is stored in host memory.
    pub fn read(bytes: &[u8], dtype: DType) -> Scalar {
        let mut padded = [0; 8];
        padded[..dtype.size()].copy_from_slice(&bytes[..dtype.size()]);
        let bits = u64::from_le_bytes(padded);
        match dtype.lane() {
            Lane::F64 => Scalar(bits),
            Lane::F32 => Scalar(dtype.decode(bits as u32).to_bits().into()),
            _ => Scalar::from_integer(bits.into(), dtype),
        }
    }

    pub fn to_float(self, lane: Lane) -> f64 {
        match lane {
            Lane::F32 => f32::from_bits(self.0 as u32).into(),
            Lane::F64 => f64::from_bits(self.0),
            _ => self.to_integer(lane) as f64,
        }
    }

    pub fn to_integer(self, lane: Lane) -> i128 {
        match lane {
            Lane::S32 => (self.0 as i32).into(),
            Lane::S64 => (self.0 as i64).into(),
            Lane::U32 | Lane::U64 => self.0.into(),
            Lane::F32 | Lane::F64 => self.to_float(lane) as i128,
        }
    }
}

/// The type of a value: so many elements of one type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Type {
    pub dtype: DType,
    pub len: usize,
}

impl Type {
    /// The type of a node whose results are picked with [`crate::Op::Result`].
    pub const TUPLE: Type = Type { dtype: DType::U8, len: 0 };

    pub fn new(dtype: DType, len: usize) -> Type {
        Type { dtype, len }
    }

    /// Bytes in host memory.
    pub fn size(self) -> usize {
        self.len.saturating_mul(self.dtype.size())
    }
}

/// A tensor as callers see it. A complex one is stored as interleaved real and imaginary parts.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TensorType {
    pub dtype: DType,
    pub complex: bool,
    pub shape: Dims,
}

impl TensorType {
    pub fn real(dtype: DType, shape: &[usize]) -> TensorType {
        TensorType { dtype, complex: false, shape: shape.into() }
    }

    /// Its storage. The length saturates, so that an overflowing shape fails the size limit.
    pub fn flat(&self) -> Type {
        let parts = if self.complex { 2 } else { 1 };
        Type::new(self.dtype, self.shape.iter().fold(parts, |len: usize, &size| len.saturating_mul(size)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f8_value_survives_a_round_trip() {
        for dtype in [DType::F8E5M2, DType::F8E4M3] {
            for bits in (0..256).filter(|&bits| !dtype.decode(bits).is_nan()) {
                assert_eq!(dtype.encode(dtype.decode(bits)), bits, "{dtype:?}");
            }
        }
    }

    #[test]
    fn f8_rounds_to_even_and_overflows_by_format() {
        let round = |dtype: DType, value| dtype.decode(dtype.encode(value));
        assert_eq!(round(DType::F8E5M2, 1.125), 1.0);
        assert_eq!(round(DType::F8E5M2, 1.375), 1.5);
        assert_eq!(round(DType::F8E5M2, 61440.0), f32::INFINITY);
        assert_eq!(round(DType::F8E4M3, -1e6), -448.0);
        assert!(round(DType::F8E4M3, f32::NAN).is_nan());
    }

    #[test]
    fn integers_wrap_and_floats_saturate() {
        assert_eq!(Scalar::from_integer(200, DType::S8).to_integer(Lane::S32), -56);
        assert_eq!(Scalar::from_integer(-1, DType::U4).to_integer(Lane::U32), 15);
        assert_eq!(Scalar::from_float(300.7, DType::U8).to_integer(Lane::U32), 255);
        assert_eq!(Scalar::from_float(f64::NAN, DType::S64).to_integer(Lane::S64), 0);
    }
}
