//! Between floats and integers, narrow floats and sort keys.

use cubecl::prelude::*;
use excubecl_ir::DType;

use super::float::{FRACTION, INFINITY, NAN, abs, abs_bits, bits, from_bits, is_nan, is_negative, power_of_two};
use super::integer::{self, ONES, SIGN};
use super::wide::{self, Wide, high, low, pair};

#[cube]
pub fn float_to_word(x: f32, #[comptime] signed: bool) -> u32 {
    let limit = comptime!(if signed { 0x4f00_0000u32 } else { 0x4f80_0000u32 });
    let fill = integer::sign_fill(bits(x), true);
    let truncated = u32::cast_from(from_bits(select(abs_bits(x) < limit, abs_bits(x), 0u32)));
    let saturated = integer::key(ONES ^ fill, signed);
    let result = select(abs_bits(x) < limit, integer::negate_if(truncated, fill), saturated);
    select(is_nan(x) || (is_negative(x) && comptime!(!signed)), 0u32, result)
}

#[cube]
pub fn float_to_wide(x: f32, #[comptime] signed: bool) -> Wide {
    let limit = comptime!(if signed { 0x5f00_0000u32 } else { 0x5f80_0000u32 });
    let fill = Wide::new(integer::sign_fill(bits(x), true));
    // With the leading bit at the top, the number is this times 2^(exponent - 190).
    let leading = pair(0u32, (bits(x) << 8u32) | SIGN);
    let truncated = wide::shift_right(leading, 190u32 - (abs_bits(x) >> 23u32));
    let saturated = wide::key(pair(ONES, ONES) ^ fill, signed);
    let result = select(abs_bits(x) < limit, wide::negate_if(truncated, fill), saturated);
    select(is_nan(x) || (is_negative(x) && comptime!(!signed)), pair(0u32, 0u32), result)
}

/// Integer arithmetic may have been folded to a constant, which must not spread into floats.
#[cube]
pub fn word_to_float(a: u32, zero: u32, #[comptime] signed: bool) -> f32 {
    if signed { f32::cast_from(i32::reinterpret(a ^ zero)) } else { f32::cast_from(a ^ zero) }
}

#[cube]
pub fn wide_to_float(a: Wide, zero: u32, #[comptime] signed: bool) -> f32 {
    let size = wide::magnitude(a, signed);
    let spare = wide::leading_zeros(size);
    let top = wide::shift_left(size, spare);
    // 31 bits, of which the last says whether any was dropped, so that it rounds once.
    let kept = (high(top) >> 1u32) | u32::cast_from(((high(top) & 1u32) | low(top)) != 0u32);
    let value = word_to_float(kept, zero, true) * power_of_two(33i32 - i32::reinterpret(spare));
    from_bits(bits(value) | (high(wide::sign_fill(a, signed)) & SIGN))
}

/// A float type of under 32 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    bits: u32,
    mantissa: u32,
    bias: u32,
    /// The code of a magnitude that is too large: infinity's, or else the greatest.
    overflow: u32,
    has_infinity: bool,
    nan: u32,
}

impl Format {
    pub fn of(dtype: DType) -> Format {
        let mantissa = (dtype.encode(2.0) - dtype.encode(1.0)).ilog2();
        let overflow = dtype.encode(f32::INFINITY);
        Format {
            bits: dtype.bits(),
            mantissa,
            bias: dtype.encode(1.0) >> mantissa,
            overflow,
            has_infinity: dtype.decode(overflow).is_infinite(),
            nan: dtype.encode(f32::NAN),
        }
    }

    /// The bits of its greatest finite value as an f32.
    fn greatest(self) -> u32 {
        ((self.overflow - u32::from(self.has_infinity)) << (23 - self.mantissa)) + ((127 - self.bias) << 23)
    }
}

/// As [`DType::encode`].
#[cube]
pub fn encode(x: f32, #[comptime] format: Format) -> u32 {
    let sign = (bits(x) >> 31u32) << comptime!(format.bits - 1);
    let mut nan = comptime!(format.nan).runtime();
    if comptime!(format.bits == 16) {
        nan |= sign | ((bits(x) & FRACTION) >> comptime!(23 - format.mantissa));
    }
    let code = if comptime!(format.bias == 127) { round_fraction(x, format) >> 16u32 } else { encode_size(x, format) };
    select(is_nan(x), nan, code | sign)
}

/// The code of a number's magnitude, in a format whose exponent is narrower than f32's.
#[cube]
fn encode_size(x: f32, #[comptime] format: Format) -> u32 {
    let least_normal = comptime!(128 - format.bias);
    let exponent = abs_bits(x) >> 23u32;
    let normal = exponent >= least_normal;
    let significand = (abs_bits(x) & 0x7f_ffffu32) | select(exponent == 0u32, 0u32, 0x80_0000u32);
    let rebiased = select(normal, abs_bits(x) - comptime!((127 - format.bias) << 23), significand);
    let below = select(normal, 0u32, least_normal - u32::max(exponent, 1u32));
    let dropped = u32::min(below + comptime!(23 - format.mantissa), 25u32);
    let to_even = (1u32 << (dropped - 1u32)) - 1u32 + ((rebiased >> dropped) & 1u32);
    u32::min((rebiased + to_even) >> dropped, comptime!(format.overflow))
}

/// Of the low bits of `a`.
#[cube]
pub fn decode(a: u32, zero: u32, #[comptime] format: Format) -> f32 {
    if comptime!(format.bias == 127) {
        from_bits((a ^ zero) << 16u32)
    } else {
        let code = (a ^ zero) & comptime!((1u32 << (format.bits - 1)) - 1);
        let shifted = code << comptime!(23 - format.mantissa);
        let step = power_of_two(comptime!(1 - (format.bias + format.mantissa) as i32));
        let normal = shifted + comptime!((127 - format.bias) << 23);
        let mut size = select(code < comptime!(1u32 << format.mantissa), bits(f32::cast_from(code) * step), normal);
        size = select(code == comptime!(format.overflow) && comptime!(format.has_infinity), INFINITY, size);
        size = select(code > comptime!(format.overflow), NAN | shifted, size);
        from_bits(size | ((a >> comptime!(format.bits - 1)) << 31u32))
    }
}

/// The bits of a number's magnitude, with its fraction rounded to the format's.
#[cube]
fn round_fraction(x: f32, #[comptime] format: Format) -> u32 {
    let dropped = comptime!(23 - format.mantissa);
    let to_even = comptime!((1u32 << (dropped - 1)) - 1) + ((bits(x) >> dropped) & 1u32);
    (abs_bits(x) + to_even) & comptime!(ONES << dropped)
}

/// `decode(encode(x))`, without leaving the form of an f32.
#[cube]
pub fn round(x: f32, #[comptime] format: Format) -> f32 {
    let mut size = round_fraction(x, format);
    if comptime!(format.bias != 127) {
        let steps_in_one = comptime!(2f32.powi((format.bias + format.mantissa - 1) as i32));
        let subnormal = f32::round(abs(x) * steps_in_one) * comptime!(1.0 / steps_in_one);
        size = select(abs_bits(x) < comptime!((128 - format.bias) << 23), bits(subnormal), size);
        let overflow = comptime!(if format.has_infinity { INFINITY } else { format.greatest() });
        size = select(size > comptime!(format.greatest()), overflow, size);
    }
    from_bits(select(is_nan(x), NAN, size) | (bits(x) & SIGN))
}

#[cube]
pub fn float_key(x: f32) -> u32 {
    select(is_nan(x), ONES, integer::negate_if(abs_bits(x), integer::sign_fill(bits(x), true)) ^ SIGN)
}
