//! Conversions and the order of f64, on its bits. A subnormal f32 counts as zero.

use cubecl::prelude::*;
use excubecl_ir::Compare;

use super::float::{INFINITY, LEAST_NORMAL, MAGNITUDE, NAN, abs_bits, bits, from_bits};
use super::integer::{self, ONES, SIGN};
use super::wide::{self, Wide, high, low, pair};

/// The high word of infinity.
const TOP: u32 = 0x7ff0_0000;
/// f64's exponent bias less f32's.
const REBIAS: u32 = 1023 - 127;

#[cube]
fn magnitude(x: Wide) -> Wide {
    pair(low(x), high(x) & MAGNITUDE)
}

#[cube]
fn exponent(x: Wide) -> u32 {
    (high(x) & MAGNITUDE) >> 20u32
}

#[cube]
fn is_nan(x: Wide) -> bool {
    wide::less(pair(0u32, TOP), magnitude(x), false)
}

/// Drops so many low bits, rounding to nearest even.
#[cube]
fn round_off(a: Wide, #[comptime] count: u32) -> Wide {
    let half = comptime!(1u32 << (count - 1));
    let rounds_up = (low(a) & comptime!(2 * half - 1)) + ((low(a) >> count) & 1u32) > half;
    wide::add(wide::shift_right(a, count), pair(u32::cast_from(rounds_up), 0u32))
}

#[cube]
pub fn key(x: Wide) -> Wide {
    select(is_nan(x), pair(ONES, ONES), wide::key(wide::negate_if(magnitude(x), wide::sign_fill(x, true)), true))
}

#[cube]
pub fn to_float(x: Wide, zero: u32) -> f32 {
    let rounded = low(round_off(pair(low(x), (high(x) & MAGNITUDE) - (REBIAS << 20u32)), 29u32));
    let finite = select(exponent(x) <= REBIAS, 0u32, select(exponent(x) >= REBIAS + 255u32, INFINITY, rounded));
    from_bits(select(is_nan(x), NAN, finite) | ((high(x) ^ zero) & SIGN))
}

#[cube]
pub fn from_float(x: f32) -> Wide {
    let rebias = select(abs_bits(x) >= INFINITY, 2u32 * REBIAS, REBIAS) << 20u32;
    let size =
        select(abs_bits(x) < LEAST_NORMAL, pair(0u32, 0u32), pair(bits(x) << 29u32, (abs_bits(x) >> 3u32) + rebias));
    size | pair(0u32, bits(x) & SIGN)
}

#[cube]
pub fn to_wide(x: Wide, #[comptime] signed: bool) -> Wide {
    // With the leading bit at the top, the number is this times 2^(exponent - 1086).
    let leading = wide::shift_left(x, 11u32) | pair(0u32, SIGN);
    let fill = wide::sign_fill(x, true);
    let truncated = wide::negate_if(wide::shift_right(leading, 1086u32 - exponent(x)), fill);
    let fits = exponent(x) < comptime!(if signed { 1086u32 } else { 1087u32 });
    let result = select(fits, truncated, wide::key(pair(ONES, ONES) ^ fill, signed));
    select(is_nan(x) || (high(x) >= SIGN && comptime!(!signed)), pair(0u32, 0u32), result)
}

#[cube]
pub fn to_word(x: Wide, #[comptime] signed: bool) -> u32 {
    let whole = to_wide(x, signed);
    let saturated = integer::key(ONES ^ integer::sign_fill(high(whole), signed), signed);
    select(high(whole) == integer::sign_fill(low(whole), signed), low(whole), saturated)
}

#[cube]
pub fn from_wide(a: Wide, #[comptime] signed: bool) -> Wide {
    let size = wide::magnitude(a, signed);
    let spare = wide::leading_zeros(size);
    // The leading bit adds one to the exponent.
    let sign_and_exponent = (high(wide::sign_fill(a, signed)) & SIGN) | ((1085u32 - spare) << 20u32);
    select(
        wide::is_zero(a),
        a,
        wide::add(round_off(wide::shift_left(size, spare), 11u32), pair(0u32, sign_and_exponent)),
    )
}

#[cube]
pub fn compare(a: Wide, b: Wide, #[comptime] op: Compare) -> bool {
    select(is_nan(a) || is_nan(b), comptime!(op == Compare::NotEqual), wide::compare(key(a), key(b), op, false))
}

/// Of numbers, with -0.0 below 0.0.
#[cube]
fn is_below(a: Wide, b: Wide) -> bool {
    wide::less(key(a), key(b), false) || (high(a) >= SIGN && high(b) < SIGN)
}

#[cube]
pub fn extreme(a: Wide, b: Wide, #[comptime] greatest: bool) -> Wide {
    let takes_b = if greatest { is_below(a, b) } else { is_below(b, a) };
    select(!is_nan(a) && (takes_b || is_nan(b)), b, a)
}
