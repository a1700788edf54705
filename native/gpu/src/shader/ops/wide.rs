//! The ops of s64 and u64, on pairs of words, because WGSL promises no wider integer.

use cubecl::prelude::*;
use excubecl_ir::{Binary, Compare, Unary};

use super::integer::{self, ONES};

/// The low word, then the high one.
pub type Wide = Vector<u32, Const<2>>;

#[cube]
pub fn unary(a: Wide, #[comptime] op: Unary, #[comptime] signed: bool) -> Wide {
    match op {
        Unary::Abs => magnitude(a, signed),
        Unary::Negate => subtract(pair(0u32, 0u32), a),
        Unary::Sign => sign_fill(a, signed) | pair(u32::cast_from(!is_zero(a)), 0u32),
        Unary::BitwiseNot => a ^ pair(ONES, ONES),
        Unary::CountLeadingZeros => pair(leading_zeros(a), 0u32),
        Unary::PopulationCount => pair(u32::count_ones(low(a)) + u32::count_ones(high(a)), 0u32),
        // The others take only floats.
        _ => a,
    }
}

#[cube]
pub fn binary(a: Wide, b: Wide, #[comptime] op: Binary, #[comptime] signed: bool) -> Wide {
    match op {
        Binary::Add => add(a, b),
        Binary::Subtract => subtract(a, b),
        Binary::Multiply => multiply(a, b),
        Binary::Divide => {
            let quotient = divide(magnitude(a, signed), magnitude(b, signed));
            select(is_zero(b), pair(ONES, ONES), negate_if(quotient, sign_fill(a ^ b, signed)))
        }
        Binary::Remainder => {
            let whole = multiply(divide(magnitude(a, signed), magnitude(b, signed)), magnitude(b, signed));
            subtract(a, negate_if(whole, sign_fill(a, signed)))
        }
        Binary::Pow => pow(a, b, signed),
        Binary::Min => select(less(b, a, signed), b, a),
        Binary::Max => select(less(a, b, signed), b, a),
        Binary::BitwiseAnd => a & b,
        Binary::BitwiseOr => a | b,
        Binary::BitwiseXor => a ^ b,
        Binary::LeftShift => shift_left(a, count(b)),
        Binary::RightShift => {
            let fill = sign_fill(a, signed);
            shift_right(a ^ fill, count(b)) ^ fill
        }
        // The others take only floats.
        _ => a,
    }
}

#[cube]
pub fn compare(a: Wide, b: Wide, #[comptime] op: Compare, #[comptime] signed: bool) -> bool {
    match op {
        Compare::Equal => is_zero(a ^ b),
        Compare::NotEqual => !is_zero(a ^ b),
        Compare::Less => less(a, b, signed),
        Compare::LessEqual => !less(b, a, signed),
    }
}

#[cube]
pub fn pair(low: u32, high: u32) -> Wide {
    let mut both = Wide::new(low);
    both.insert(1usize, high);
    both
}

#[cube]
pub fn low(a: Wide) -> u32 {
    a.extract(0usize)
}

#[cube]
pub fn high(a: Wide) -> u32 {
    a.extract(1usize)
}

#[cube]
pub fn extend(a: u32, #[comptime] signed: bool) -> Wide {
    pair(a, integer::sign_fill(a, signed))
}

#[cube]
pub fn key(a: Wide, #[comptime] signed: bool) -> Wide {
    pair(low(a), integer::key(high(a), signed))
}

#[cube]
pub fn is_zero(a: Wide) -> bool {
    (low(a) | high(a)) == 0u32
}

#[cube]
pub fn less(a: Wide, b: Wide, #[comptime] signed: bool) -> bool {
    select(high(a) == high(b), low(a) < low(b), integer::key(high(a), signed) < integer::key(high(b), signed))
}

#[cube]
pub fn sign_fill(a: Wide, #[comptime] signed: bool) -> Wide {
    Wide::new(integer::sign_fill(high(a), signed))
}

#[cube]
pub fn negate_if(a: Wide, fill: Wide) -> Wide {
    subtract(a ^ fill, fill)
}

#[cube]
pub fn magnitude(a: Wide, #[comptime] signed: bool) -> Wide {
    negate_if(a, sign_fill(a, signed))
}

#[cube]
pub fn leading_zeros(a: Wide) -> u32 {
    select(high(a) == 0u32, 32u32 + u32::leading_zeros(low(a)), u32::leading_zeros(high(a)))
}

#[cube]
pub fn add(a: Wide, b: Wide) -> Wide {
    let sum = low(a) + low(b);
    pair(sum, high(a) + high(b) + u32::cast_from(sum < low(a)))
}

#[cube]
fn subtract(a: Wide, b: Wide) -> Wide {
    pair(low(a) - low(b), high(a) - high(b) - u32::cast_from(low(a) < low(b)))
}

#[cube]
fn multiply(a: Wide, b: Wide) -> Wide {
    pair(low(a) * low(b), integer::multiply_high(low(a), low(b)) + low(a) * high(b) + high(a) * low(b))
}

/// A shift's count, where 64 stands for all that are too large or negative.
#[cube]
fn count(b: Wide) -> u32 {
    select(high(b) == 0u32 && low(b) < 64u32, low(b), 64u32)
}

/// A count that wraps below zero shifts everything out, so the terms that do not apply vanish.
#[cube]
pub fn shift_left(a: Wide, count: u32) -> Wide {
    let carried = integer::shift_right(low(a), 32u32 - count) | integer::shift_left(low(a), count - 32u32);
    pair(integer::shift_left(low(a), count), integer::shift_left(high(a), count) | carried)
}

#[cube]
pub fn shift_right(a: Wide, count: u32) -> Wide {
    let carried = integer::shift_left(high(a), 32u32 - count) | integer::shift_right(high(a), count - 32u32);
    pair(integer::shift_right(low(a), count) | carried, integer::shift_right(high(a), count))
}

/// Unsigned, a bit at a time unless both are small. A divisor of 0 gives anything.
#[cube]
fn divide(a: Wide, b: Wide) -> Wide {
    let small = (high(a) | high(b)) == 0u32;
    let mut quotient = pair(select(small, low(a) / select(low(b) == 0u32, 1u32, low(b)), 0u32), 0u32);
    let mut rest = a;
    let mut steps = select(small || less(a, b, false), 0u32, leading_zeros(b) - leading_zeros(a) + 1u32);
    while steps != 0u32 {
        steps -= 1u32;
        let part = shift_left(b, steps);
        let fits = !less(rest, part, false);
        rest = select(fits, subtract(rest, part), rest);
        quotient = shift_left(quotient, 1u32) | pair(u32::cast_from(fits), 0u32);
    }
    quotient
}

#[cube]
fn pow(a: Wide, b: Wide, #[comptime] signed: bool) -> Wide {
    let one = pair(1u32, 0u32);
    let negative = !is_zero(sign_fill(b, signed));
    let mut result = one;
    let mut square = a;
    let mut rest = select(negative, b & one, b);
    while !is_zero(rest) {
        result = multiply(result, select((low(rest) & 1u32) == 1u32, square, one));
        square = multiply(square, square);
        rest = shift_right(rest, 1u32);
    }
    select(negative && !is_zero(magnitude(a, signed) ^ one), pair(0u32, 0u32), result)
}
