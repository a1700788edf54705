//! The ops of s32 and u32, both held as u32.

use cubecl::prelude::*;
use excubecl_ir::{Binary, Compare, Unary};

pub const SIGN: u32 = 1 << 31;
pub const ONES: u32 = u32::MAX;

#[cube]
pub fn unary(a: u32, #[comptime] op: Unary, #[comptime] signed: bool) -> u32 {
    match op {
        Unary::Abs => magnitude(a, signed),
        Unary::Negate => 0u32 - a,
        Unary::Sign => sign_fill(a, signed) | u32::cast_from(a != 0u32),
        Unary::BitwiseNot => a ^ ONES,
        Unary::CountLeadingZeros => u32::leading_zeros(a),
        Unary::PopulationCount => u32::count_ones(a),
        // The others take only floats.
        _ => a,
    }
}

#[cube]
pub fn binary(a: u32, b: u32, #[comptime] op: Binary, #[comptime] signed: bool) -> u32 {
    match op {
        Binary::Add => a + b,
        Binary::Subtract => a - b,
        Binary::Multiply => a * b,
        Binary::Divide => {
            let quotient = magnitude(a, signed) / divisor(b, signed);
            select(b == 0u32, ONES, negate_if(quotient, sign_fill(a ^ b, signed)))
        }
        Binary::Remainder => {
            let remainder = magnitude(a, signed) % divisor(b, signed);
            select(b == 0u32, a, negate_if(remainder, sign_fill(a, signed)))
        }
        Binary::Pow => pow(a, b, signed),
        Binary::Min => select(less(b, a, signed), b, a),
        Binary::Max => select(less(a, b, signed), b, a),
        Binary::BitwiseAnd => a & b,
        Binary::BitwiseOr => a | b,
        Binary::BitwiseXor => a ^ b,
        Binary::LeftShift => shift_left(a, b),
        Binary::RightShift => {
            let fill = sign_fill(a, signed);
            shift_right(a ^ fill, b) ^ fill
        }
        // The others take only floats.
        _ => a,
    }
}

#[cube]
pub fn compare(a: u32, b: u32, #[comptime] op: Compare, #[comptime] signed: bool) -> bool {
    match op {
        Compare::Equal => a == b,
        Compare::NotEqual => a != b,
        Compare::Less => less(a, b, signed),
        Compare::LessEqual => !less(b, a, signed),
    }
}

/// An unsigned integer that sorts as `a` does.
#[cube]
pub fn key(a: u32, #[comptime] signed: bool) -> u32 {
    a ^ comptime!(if signed { SIGN } else { 0 })
}

#[cube]
fn less(a: u32, b: u32, #[comptime] signed: bool) -> bool {
    key(a, signed) < key(b, signed)
}

/// All ones if `a` is negative, and otherwise 0.
#[cube]
pub fn sign_fill(a: u32, #[comptime] signed: bool) -> u32 {
    0u32 - ((a >> 31u32) & comptime!(signed as u32))
}

#[cube]
pub fn negate_if(a: u32, fill: u32) -> u32 {
    (a ^ fill) - fill
}

#[cube]
fn magnitude(a: u32, #[comptime] signed: bool) -> u32 {
    negate_if(a, sign_fill(a, signed))
}

#[cube]
fn divisor(b: u32, #[comptime] signed: bool) -> u32 {
    select(b == 0u32, 1u32, magnitude(b, signed))
}

/// By any count, where the device's own shift takes only the count's low bits.
#[cube]
pub fn shift_left(a: u32, count: u32) -> u32 {
    select(count < 32u32, a << (count & 31u32), 0u32)
}

#[cube]
pub fn shift_right(a: u32, count: u32) -> u32 {
    select(count < 32u32, a >> (count & 31u32), 0u32)
}

/// The high word of `a * b`.
#[cube]
pub fn multiply_high(a: u32, b: u32) -> u32 {
    let cross = (a >> 16u32) * (b & 0xffffu32) + (((a & 0xffffu32) * (b & 0xffffu32)) >> 16u32);
    let other = (a & 0xffffu32) * (b >> 16u32) + (cross & 0xffffu32);
    (a >> 16u32) * (b >> 16u32) + (cross >> 16u32) + (other >> 16u32)
}

#[cube]
fn pow(a: u32, b: u32, #[comptime] signed: bool) -> u32 {
    let negative = sign_fill(b, signed) != 0u32;
    let mut result = 1u32;
    let mut square = a;
    // To a negative power, 1 and -1 depend only on whether it is odd.
    let mut rest = select(negative, b & 1u32, b);
    while rest != 0u32 {
        result *= select((rest & 1u32) == 1u32, square, 1u32);
        square = square * square;
        rest >>= 1u32;
    }
    select(negative && magnitude(a, signed) != 1u32, 0u32, result)
}
