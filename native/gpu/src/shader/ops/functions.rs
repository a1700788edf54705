//! Functions of f32, within 1e-5 relative, or 1e-6 absolute near a root.
//!
//! WGSL's own promise far less: 4096 ulp for `atan`, 2^-11 absolute for `sin`, nothing for `pow` of a negative
//! base. Polynomials are Taylor series where noted, and otherwise least-squares fits on Chebyshev nodes, with a
//! relative error of about 2e-7. A function that is not named in `float::unary` with `keep_nan` keeps its own.
//!
//! Where the order of a sum matters, its steps are `opaque`, because Metal and DirectX compile with fast math.

use std::f32::consts::{FRAC_PI_2, LN_2, LOG2_E, PI};

use cubecl::prelude::*;
use excubecl_ir::Unary;

use super::float::{
    INFINITY, LEAST_NORMAL, NAN, ONE, abs, abs_bits, bits, divide, exponent, from_bits, is_nan, is_negative, keep_nan,
    opaque, replace, scale, significand, with_sign,
};
use super::integer::{SIGN, multiply_high, shift_right};

/// ln 2 in two parts, the first so short that its product with an exponent is exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;

/// Taylor series of (e^x - 1) / x, of (atanh(x) - x) / x³, and of sin(x) / x and cos x. The last three are in x².
const EXPM1: &[f32] = &[1.0, 1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0];
const ATANH: &[f32] = &[1.0 / 3.0, 1.0 / 5.0, 1.0 / 7.0, 1.0 / 9.0, 1.0 / 11.0];
const SIN: &[f32] = &[1.0, -1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0];
const COS: &[f32] = &[1.0, -1.0 / 2.0, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40_320.0, -1.0 / 3_628_800.0];
/// atan(x) / x and erf(x) / x, in x² up to 1.
const ATAN: &[f32] =
    &[1.0, -0.33333045, 0.19992018, -0.1419892, 0.10622653, -0.07465779, 0.042241037, -0.015793836, 0.0027817078];
const ERF: &[f32] = &[
    std::f32::consts::FRAC_2_SQRT_PI,
    -0.37612626,
    0.112835824,
    -0.026853692,
    0.005188099,
    -0.0008008189,
    7.847259e-5,
];
/// erfc(x) e^(x²) / t, in t = 2 / (2 + x), for x from 0 to 11.
const ERFC: &[f32] =
    &[0.2820817, 0.282466, 0.24238586, 0.20574972, -0.03436219, 0.28997168, -0.4981499, 0.29010475, -0.06024765];
/// erf_inv(x) / x, with w = -ln(1 - x²): in w - 2.5 below 5, and from there in √w - 3.
const ERF_INV_CENTRE: &[f32] = &[
    1.5014094,
    0.24664074,
    -0.004177679,
    -0.0012537298,
    0.00021857738,
    -4.3896343e-6,
    -3.5222365e-6,
    3.4307342e-7,
    2.7989556e-8,
];
const ERF_INV_TAIL: &[f32] = &[
    2.832977,
    1.0016742,
    0.009436628,
    -0.007624972,
    0.0057549044,
    -0.0036628968,
    0.001314993,
    8.967883e-5,
    -0.0001754947,
];
/// The binary fraction of 1 / 2π, after a word of zeros.
const INVERSE_TURN: [u32; 8] =
    [0, 0x28be_60db, 0x9391_054a, 0x7f09_d5f4, 0x7d4d_3770, 0x36d8_a566, 0x4f10_e410, 0x7f94_58ea];

#[cube]
fn polynomial(x: f32, #[comptime] coefficients: &'static [f32]) -> f32 {
    let constant = f32::new(comptime!(coefficients[0]));
    if comptime!(coefficients.len() == 1) {
        constant
    } else {
        fma(polynomial(x, comptime!(&coefficients[1..])), x, constant)
    }
}

/// The leading 12 bits, so that the product of two is exact.
#[cube]
fn head(x: f32) -> f32 {
    from_bits(bits(x) & 0xffff_f000u32)
}

/// What [`head`] leaves.
#[cube]
fn tail(x: f32, zero: u32) -> f32 {
    opaque(x - head(x), zero)
}

/// e^(high + low), without rounding the sum.
#[cube]
fn exp_of_sum(high: f32, low: f32, zero: u32) -> f32 {
    let sum = high + low;
    let twos = f32::round(clamp(sum, -104.0f32, 89.0f32) * LOG2_E);
    let rest = opaque(high - twos * LN_2_HIGH, zero) + (low - twos * LN_2_LOW);
    let result = scale(fma(rest, polynomial(rest, EXPM1), 1.0f32), i32::cast_from(twos));
    replace(select(sum < -104.0f32, 0.0f32, result), sum > 89.0f32, INFINITY)
}

#[cube]
pub fn exp(x: f32, zero: u32) -> f32 {
    exp_of_sum(x, 0.0f32, zero)
}

#[cube]
pub fn expm1(x: f32, zero: u32) -> f32 {
    select(abs(x) < 0.35f32, x * polynomial(x, EXPM1), exp(x, zero) - 1.0f32)
}

#[cube]
pub fn sigmoid(x: f32, zero: u32) -> f32 {
    let small = exp(-abs(x), zero);
    select(is_negative(x), small, 1.0f32) / (1.0f32 + small)
}

/// A positive normal number as m 2^e, with m between √½ and √2.
#[cube]
fn split(x: f32) -> (f32, f32) {
    let twos = ((bits(x) + 0x004a_fb0du32) >> 23u32) - 127u32;
    (from_bits(bits(x) - (twos << 23u32)), f32::cast_from(i32::reinterpret(twos)))
}

/// ln((1 + s) / (1 - s)) - 2s, for s up to 0.172.
#[cube]
fn log_tail(s: f32) -> f32 {
    2.0f32 * s * (s * s) * polynomial(s * s, ATANH)
}

#[cube]
pub fn log(x: f32) -> f32 {
    let (m, twos) = split(x);
    let s = (m - 1.0f32) / (m + 1.0f32);
    let finite = fma(twos, LN_2, 2.0f32 * s + log_tail(s));
    let result = replace(replace(finite, bits(x) >= INFINITY, NAN), bits(x) == INFINITY, INFINITY);
    replace(result, abs_bits(x) < LEAST_NORMAL, SIGN | INFINITY)
}

#[cube]
pub fn log1p(x: f32, zero: u32) -> f32 {
    let s = x / (x + 2.0f32);
    // For the least normal numbers, `s` would be flushed to 0.
    let small = select(abs_bits(x) < 0x3000_0000u32, x, with_sign(2.0f32 * s + log_tail(s), x));
    select(abs_bits(x) < 0x3e90_0000u32, small, log(opaque(1.0f32 + x, zero)))
}

/// |x|^y for a normal x. The logarithm is carried in two parts, because y magnifies its error up to 88 times.
#[cube]
fn pow_of_magnitude(x: f32, y: f32, zero: u32) -> f32 {
    let (m, twos) = split(abs(x));
    let s = (m - 1.0f32) / (m + 1.0f32);
    let sum = head(m + 1.0f32);
    let sum_low = opaque(m - opaque(sum - 1.0f32, zero), zero);
    let s_low = (opaque(opaque(m - 1.0f32, zero) - head(s) * sum, zero) - head(s) * sum_low) / (m + 1.0f32);
    let small = 2.0f32 * s_low + log_tail(s) + twos * LN_2_LOW;
    let high = head(twos * LN_2_HIGH + 2.0f32 * head(s) + small);
    let low = opaque(opaque(twos * LN_2_HIGH - high, zero) + 2.0f32 * head(s), zero) + small;
    // Beyond this the result is 0, 1 or infinite anyway, and the parts could overflow.
    let power = clamp(y, -1e18f32, 1e18f32);
    exp_of_sum(head(power) * high, tail(power, zero) * high + power * low, zero)
}

#[cube]
pub fn pow(x: f32, y: f32, zero: u32) -> f32 {
    let whole = f32::floor(y) == y;
    let count = u32::cast_from(from_bits(u32::min(abs_bits(y), 0x4b80_0000u32)));
    // Products keep small whole powers exact.
    let mut square = abs(x);
    let mut product = 1.0f32;
    #[unroll]
    for bit in 0u32..4u32 {
        product *= select(((count >> bit) & 1u32) == 1u32, square, 1.0f32);
        square = square * square;
    }
    let vanishes = abs_bits(x) < LEAST_NORMAL;
    let extreme = select(vanishes == is_negative(y), INFINITY, 0u32);
    let general = replace(pow_of_magnitude(x, y, zero), vanishes || abs_bits(x) == INFINITY, extreme);
    let size = select(whole && count < 16u32 && !is_negative(y), product, general);
    let signed = select(whole && (count & 1u32) == 1u32, with_sign(size, x), size);
    let complex = is_negative(x) && !whole && !vanishes && abs_bits(x) < INFINITY;
    let result = replace(signed, complex || is_nan(x) || is_nan(y), NAN);
    replace(result, abs_bits(y) == 0u32 || bits(x) == ONE, ONE)
}

#[cube]
pub fn cbrt(x: f32, zero: u32) -> f32 {
    let guess = exp(log(abs(x)) / 3.0f32, zero);
    let root = guess + (abs(x) / (guess * guess) - guess) / 3.0f32;
    select(abs_bits(x) < LEAST_NORMAL || abs_bits(x) >= INFINITY, x, with_sign(root, x))
}

/// The sine of `quarters` quarter turns and a rest of at most π/4.
#[cube]
fn sine(quarters: u32, rest: f32) -> f32 {
    let square = rest * rest;
    let size = select((quarters & 1u32) == 0u32, rest * polynomial(square, SIN), polynomial(square, COS));
    from_bits(bits(size) ^ ((quarters >> 1u32) << 31u32))
}

/// 32 bits of 1 / 2π, from `32 * word` bits after `start`.
#[cube]
fn inverse_turn(start: u32, #[comptime] word: usize) -> u32 {
    let mut first = 0u32;
    let mut second = 0u32;
    #[unroll]
    for at in 0usize..5usize {
        let here = start >> 5u32 == comptime!(at as u32);
        first = select(here, comptime!(INVERSE_TURN[at + word]), first);
        second = select(here, comptime!(INVERSE_TURN[at + word + 1]), second);
    }
    (first << (start & 31u32)) | shift_right(second, 32u32 - (start & 31u32))
}

/// Sine, cosine or tangent. Whole turns are dropped in integer arithmetic, which is exact for any size.
#[cube]
pub fn circular(x: f32, #[comptime] op: Unary) -> f32 {
    let start = u32::max(exponent(x), 118u32) - 118u32;
    let digits = significand(x);
    let middle = inverse_turn(start, 1usize);
    let low = digits * middle + multiply_high(digits, inverse_turn(start, 2usize));
    let carry = u32::cast_from(low < digits * middle);
    let high = digits * inverse_turn(start, 0usize) + multiply_high(digits, middle) + carry + (low >> 31u32);
    let nearest = (high + 0x2000_0000u32) >> 30u32;
    let steps = f32::cast_from(i32::reinterpret(high - (nearest << 30u32)));
    let fraction = f32::cast_from(i32::reinterpret(low)) * comptime!(0.5f32.powi(32));
    let small = abs(x) < 0.78f32;
    let quarters = select(small, 0u32, nearest);
    let rest = select(small, abs(x), (steps + fraction) * comptime!(PI * 0.5f32.powi(31)));
    let sin = from_bits(bits(sine(quarters, rest)) ^ (bits(x) & SIGN));
    let cos = sine(quarters + 1u32, rest);
    let result = match op {
        Unary::Sin => sin,
        Unary::Cos => cos,
        _ => sin / cos,
    };
    replace(result, abs_bits(x) >= INFINITY, NAN)
}

/// The cosine and sine of `step / steps` of a turn.
#[cube]
pub fn turn(step: u32, steps: u32) -> Vector<f32, Const<2>> {
    let quarters = (4u32 * step + steps / 2u32) / steps;
    let rest = f32::cast_from(i32::reinterpret(4u32 * step - quarters * steps)) / f32::cast_from(steps) * FRAC_PI_2;
    let mut both = Vector::<f32, Const<2>>::new(sine(quarters + 1u32, rest));
    both.insert(1usize, sine(quarters, rest));
    both
}

#[cube]
pub fn atan2(y: f32, x: f32, zero: u32) -> f32 {
    let lesser = u32::min(abs_bits(y), abs_bits(x));
    let greater = u32::max(abs_bits(y), abs_bits(x));
    let quotient = select(lesser == INFINITY, 1.0f32, divide(from_bits(lesser), from_bits(greater), zero));
    let ratio = select(lesser < LEAST_NORMAL, 0.0f32, quotient);
    let octant = ratio * polynomial(ratio * ratio, ATAN);
    let quadrant = select(abs_bits(y) > abs_bits(x), FRAC_PI_2 - octant, octant);
    replace(with_sign(select(is_negative(x), PI - quadrant, quadrant), y), greater > INFINITY, NAN)
}

/// 1 - x², which keeps its digits near 1. The `abs` stops a compiler from multiplying it out.
#[cube]
fn one_less_square(x: f32) -> f32 {
    abs(1.0f32 - x) * abs(1.0f32 + x)
}

#[cube]
pub fn other_leg(x: f32) -> f32 {
    f32::sqrt(one_less_square(x))
}

#[cube]
pub fn sinh(x: f32, zero: u32) -> f32 {
    let half = exp_of_sum(abs(x), -LN_2, zero);
    let grown = abs(x) * polynomial(abs(x), EXPM1);
    with_sign(select(abs(x) < 0.35f32, 0.5f32 * (grown + grown / (grown + 1.0f32)), half - 0.25f32 / half), x)
}

#[cube]
pub fn cosh(x: f32, zero: u32) -> f32 {
    let half = exp_of_sum(abs(x), -LN_2, zero);
    half + 0.25f32 / half
}

#[cube]
pub fn tanh(x: f32, zero: u32) -> f32 {
    let shrunk = expm1(-2.0f32 * abs(x), zero);
    with_sign(shrunk / (shrunk + 2.0f32), x)
}

/// ln(1 + `excess`), or ln(2x) where that is the same and the excess may have overflowed.
#[cube]
fn log_of_area(x: f32, excess: f32, zero: u32) -> f32 {
    let large = abs_bits(x) > 0x4600_0000u32;
    log1p(select(large, x, excess), zero) + select(large, LN_2 - 1.0f32 / x, 0.0f32)
}

#[cube]
pub fn asinh(x: f32, zero: u32) -> f32 {
    with_sign(log_of_area(abs(x), abs(x) + x * x / (1.0f32 + f32::sqrt(1.0f32 + x * x)), zero), x)
}

#[cube]
pub fn acosh(x: f32, zero: u32) -> f32 {
    replace(log_of_area(x, abs(x - 1.0f32) + other_leg(x), zero), bits(x) < ONE || bits(x) > INFINITY, NAN)
}

#[cube]
pub fn atanh(x: f32, zero: u32) -> f32 {
    let size = 0.5f32 * log1p(2.0f32 * abs(x) / (1.0f32 - abs(x)), zero);
    with_sign(replace(size, abs_bits(x) == ONE, INFINITY), x)
}

#[cube]
fn erfc_of_magnitude(x: f32, zero: u32) -> f32 {
    let size = f32::min(abs(x), 11.0f32);
    let t = 2.0f32 / (2.0f32 + size);
    let bell = exp_of_sum(-head(size) * head(size), -tail(size, zero) * (head(size) + size), zero);
    bell * (t * polynomial(t, ERFC))
}

#[cube]
pub fn erf(x: f32, zero: u32) -> f32 {
    with_sign(select(abs(x) < 1.0f32, x * polynomial(x * x, ERF), 1.0f32 - erfc_of_magnitude(x, zero)), x)
}

#[cube]
pub fn erfc(x: f32, zero: u32) -> f32 {
    let tail = erfc_of_magnitude(x, zero);
    select(abs(x) < 0.5f32, 1.0f32 - x * polynomial(x * x, ERF), select(is_negative(x), 2.0f32 - tail, tail))
}

#[cube]
pub fn erf_inv(x: f32) -> f32 {
    let w = -log(one_less_square(x));
    let ratio =
        select(w < 5.0f32, polynomial(w - 2.5f32, ERF_INV_CENTRE), polynomial(f32::sqrt(w) - 3.0f32, ERF_INV_TAIL));
    keep_nan(with_sign(replace(x * ratio, abs_bits(x) == ONE, INFINITY), x), x)
}
