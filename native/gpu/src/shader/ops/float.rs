//! The ops of f32, and the handling of its bits.

use cubecl::prelude::*;
use excubecl_ir::{Binary, Compare, Unary};

use super::functions;
use super::integer::SIGN;

pub const MAGNITUDE: u32 = !SIGN;
pub const ONE: u32 = 0x3f80_0000;
pub const INFINITY: u32 = 0x7f80_0000;
pub const NAN: u32 = 0x7fc0_0000;
pub const LEAST_NORMAL: u32 = 0x0080_0000;
pub const FRACTION: u32 = LEAST_NORMAL - 1;

#[cube]
pub fn unary(x: f32, zero: u32, #[comptime] op: Unary) -> f32 {
    match op {
        Unary::Abs => abs(x),
        Unary::Negate => from_bits(bits(x) ^ SIGN ^ zero),
        Unary::Sign => select(is_nan(x) || abs_bits(x) == 0u32, x, with_sign(1.0f32, x)),
        Unary::Ceil => with_sign(f32::ceil(x), x),
        Unary::Floor => with_sign(f32::floor(x), x),
        Unary::Round => {
            let whole = f32::floor(abs(x));
            with_sign(select(opaque(abs(x) - whole, zero) >= 0.5f32, whole + 1.0f32, whole), x)
        }
        Unary::Exp => keep_nan(functions::exp(x, zero), x),
        Unary::Expm1 => keep_nan(functions::expm1(x, zero), x),
        Unary::Log => functions::log(x),
        Unary::Log1p => functions::log1p(x, zero),
        Unary::Sigmoid => keep_nan(functions::sigmoid(x, zero), x),
        Unary::Sqrt => replace(f32::sqrt(x), bits(x) > SIGN, NAN),
        Unary::Rsqrt => {
            let root = replace(f32::inverse_sqrt(x), bits(x) > SIGN, NAN);
            replace(replace(root, abs_bits(x) == 0u32, bits(x) | INFINITY), bits(x) == INFINITY, 0u32)
        }
        Unary::Cbrt => functions::cbrt(x, zero),
        Unary::Sin => functions::circular(x, op),
        Unary::Cos => functions::circular(x, op),
        Unary::Tan => functions::circular(x, op),
        Unary::Asin => within_one(functions::atan2(x, functions::other_leg(x), zero), x),
        Unary::Acos => within_one(functions::atan2(functions::other_leg(x), x, zero), x),
        Unary::Atan => functions::atan2(x, 1.0f32, zero),
        Unary::Sinh => keep_nan(functions::sinh(x, zero), x),
        Unary::Cosh => keep_nan(functions::cosh(x, zero), x),
        Unary::Tanh => keep_nan(functions::tanh(x, zero), x),
        Unary::Asinh => functions::asinh(x, zero),
        Unary::Acosh => functions::acosh(x, zero),
        Unary::Atanh => within_one(functions::atanh(x, zero), x),
        Unary::Erf => keep_nan(functions::erf(x, zero), x),
        Unary::Erfc => keep_nan(functions::erfc(x, zero), x),
        Unary::ErfInv => within_one(functions::erf_inv(x), x),
        // These take only integers.
        Unary::BitwiseNot | Unary::CountLeadingZeros | Unary::PopulationCount => x,
    }
}

#[cube]
pub fn binary(a: f32, b: f32, zero: u32, #[comptime] op: Binary) -> f32 {
    match op {
        Binary::Add => a + b,
        // Hidden, or `x - x` would be 0 for an infinity too.
        Binary::Subtract => a - from_bits(bits(b) ^ zero),
        Binary::Multiply => a * b,
        Binary::Divide => rounded_quotient(a, from_bits(bits(b) ^ zero), zero),
        Binary::Remainder => remainder(a, b),
        Binary::Pow => functions::pow(a, b, zero),
        Binary::Atan2 => functions::atan2(a, b, zero),
        Binary::Min => extreme(f32::min(a, b), a, b, bits(a) | bits(b)),
        Binary::Max => extreme(f32::max(a, b), a, b, bits(a) & bits(b)),
        // These take only integers.
        Binary::BitwiseAnd | Binary::BitwiseOr | Binary::BitwiseXor | Binary::LeftShift | Binary::RightShift => a,
    }
}

/// Mends the device's minimum or maximum, which may drop a NaN and gives either of two zeros.
#[cube]
fn extreme(found: f32, a: f32, b: f32, of_zeros: u32) -> f32 {
    keep_nan(keep_nan(replace(found, (abs_bits(a) | abs_bits(b)) == 0u32, of_zeros), b), a)
}

/// `x`, but fast math can neither move the arithmetic that made it nor assume that it is finite.
#[cube]
pub fn opaque(x: f32, zero: u32) -> f32 {
    from_bits(bits(x) + zero)
}

/// `x`, in a form that no compiler can match with that of another key.
#[cube]
pub fn private_copy(x: f32, zero: u32, #[comptime] key: u32) -> f32 {
    from_bits(bits(x) + zero * key)
}

#[cube]
pub fn compare(a: f32, b: f32, #[comptime] op: Compare) -> bool {
    let ordered = u32::max(abs_bits(a), abs_bits(b)) <= INFINITY;
    match op {
        Compare::Equal => ordered && a == b,
        Compare::NotEqual => !(ordered && a == b),
        Compare::Less => ordered && a < b,
        Compare::LessEqual => ordered && a <= b,
    }
}

#[cube]
pub fn bits(x: f32) -> u32 {
    u32::reinterpret(x)
}

#[cube]
pub fn from_bits(bits: u32) -> f32 {
    f32::reinterpret(bits)
}

/// These order as magnitudes do, with NaN above infinity.
#[cube]
pub fn abs_bits(x: f32) -> u32 {
    bits(x) & MAGNITUDE
}

#[cube]
pub fn abs(x: f32) -> f32 {
    from_bits(abs_bits(x))
}

#[cube]
pub fn is_nan(x: f32) -> bool {
    abs_bits(x) > INFINITY
}

#[cube]
pub fn is_negative(x: f32) -> bool {
    bits(x) >= SIGN
}

#[cube]
pub fn with_sign(size: f32, sign: f32) -> f32 {
    from_bits(abs_bits(size) | (bits(sign) & SIGN))
}

/// The only way to give a NaN or an infinity, for which WGSL has no literal.
#[cube]
pub fn replace(value: f32, condition: bool, special: u32) -> f32 {
    from_bits(select(condition, special, bits(value)))
}

#[cube]
pub fn keep_nan(result: f32, x: f32) -> f32 {
    replace(result, is_nan(x), bits(x))
}

#[cube]
fn within_one(result: f32, x: f32) -> f32 {
    replace(result, abs_bits(x) > ONE, NAN)
}

/// For exponents from -126 to 127.
#[cube]
pub fn power_of_two(exponent: i32) -> f32 {
    from_bits(u32::reinterpret(exponent + 127i32) << 23u32)
}

/// `x * 2^exponent`, in two steps that each stay in range. The first is opaque, so that they are not merged.
#[cube]
pub fn scale(x: f32, exponent: i32) -> f32 {
    let half = exponent / 2i32;
    with_sign(x * power_of_two(half), x) * power_of_two(exponent - half)
}

/// Within 2.5 ULP. A GPU multiplies by the reciprocal, which it flushes to 0 for a divisor above 2^126.
#[cube]
pub fn divide(a: f32, b: f32, zero: u32) -> f32 {
    let factor = select(abs_bits(b) > 0x7e00_0000u32, 0.125f32, 1.0f32);
    (a * factor) / opaque(b * factor, zero)
}

/// `a / b` rounded to nearest, unless it or an operand is subnormal.
///
/// The device only estimates the quotient of the significands. Their remainder then corrects it, and is found
/// in integers because `fma` need not be fused. Its low 32 bits are all of it for an estimate within 127 ULP.
#[cube]
fn rounded_quotient(a: f32, b: f32, zero: u32) -> f32 {
    let divisor = (bits(b) & FRACTION) | LEAST_NORMAL;
    let doublings = u32::cast_from((bits(a) & FRACTION) < (bits(b) & FRACTION));
    let dividend = ((bits(a) & FRACTION) | LEAST_NORMAL) << doublings;
    let reciprocal = 1.0f32 / f32::cast_from(divisor);
    let estimate = u32::cast_from(f32::cast_from(dividend) * reciprocal * comptime!(LEAST_NORMAL as f32));
    let rest = i32::reinterpret((dividend << 23u32) - estimate * divisor);
    let step = i32::cast_from(f32::cast_from(rest) * reciprocal);
    // What is left is at most about one divisor, and never exactly half of one.
    let unit = i32::reinterpret(divisor);
    let twice_left = 2i32 * (rest - step * unit);
    let digits = estimate + u32::reinterpret(step) + u32::cast_from(twice_left > unit)
        - u32::cast_from(twice_left + unit < 0i32);
    // The leading digit adds one to this.
    let twos = (abs_bits(a) >> 23u32) + 126u32 - (abs_bits(b) >> 23u32) - doublings;
    let size = u32::min((twos << 23u32) + digits, INFINITY);
    let applies = is_normal(a) && is_normal(b) && twos < SIGN;
    replace(divide(a, b, zero), applies, size | ((bits(a) ^ bits(b)) & SIGN))
}

#[cube]
fn is_normal(x: f32) -> bool {
    abs_bits(x) - LEAST_NORMAL < INFINITY - LEAST_NORMAL
}

/// Exact, by long division of the significands, eight bits at a time.
#[cube]
fn remainder(a: f32, b: f32) -> f32 {
    let invalid = abs_bits(a) >= INFINITY || abs_bits(b) == 0u32 || is_nan(b);
    let smaller = abs_bits(a) < abs_bits(b);
    let divisor = u32::max(significand(b), 1u32);
    let mut rest = significand(a) % divisor;
    let mut shift = select(invalid || smaller, 0u32, exponent(a) - exponent(b));
    while shift != 0u32 {
        let step = u32::min(shift, 8u32);
        rest = (rest << step) % divisor;
        shift -= step;
    }
    let size = scale(f32::cast_from(rest), i32::reinterpret(exponent(b)) - 150i32);
    replace(select(smaller, a, with_sign(size, a)), invalid, NAN)
}

/// A finite magnitude is its significand times 2^(exponent - 150).
#[cube]
pub fn significand(x: f32) -> u32 {
    abs_bits(x) - ((exponent(x) - 1u32) << 23u32)
}

#[cube]
pub fn exponent(x: f32) -> u32 {
    u32::max(abs_bits(x) >> 23u32, 1u32)
}
