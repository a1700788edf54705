//! Exponentials, logarithms and the functions made from them.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use super::coefficients::Coefficients;
use super::{Real, covering, rounder};

/// What is left of ln 2 after its nearest float.
#[inline(always)]
fn ln2_low<R: Real>(x: R) -> R {
    x.either(LN_2 - LN_2 as f32 as f64, 2.3190468138462996e-17)
}

/// Splits `x` into `n ln 2 + r`. Gives a float with `n + offset` in its low bits, and `r`.
#[inline(always)]
fn reduce<R: Real>(x: R, offset: R) -> (R, R) {
    let rounder = rounder(x) + offset;
    let shifted = x.fma(x.of(LOG2_E), rounder);
    let n = shifted - rounder;
    (shifted, n.fma(-ln2_low(x), n.fma(x.of(-LN_2), x)))
}

#[inline(always)]
pub fn exp<R: Real>(x: R) -> R {
    // A normal result is scaled by adding to its exponent.
    if R::all(x.abs().less(x.either(87.0, 708.0))) {
        let (exponent, r) = reduce(x, x.of(0.0));
        return exp_near_zero(r).add_bits(exponent.bits_left(R::MANTISSA_BITS));
    }
    let x = x.at_least(x.either(-120.0, -800.0)).at_most(x.either(89.0, 710.0));
    let (exponent, r) = reduce(x, x.either(254.0, 2046.0));
    // Scaling in two halves reaches subnormal results and overflows where it should.
    let half = exponent.bits_right(1).bits_left(R::MANTISSA_BITS);
    exp_near_zero(r) * half * exponent.bits_left(R::MANTISSA_BITS).sub_bits(half)
}

#[inline(always)]
fn exp_near_zero<R: Real>(r: R) -> R {
    r.polynomial(R::Float::EXP).fma(r, r.of(1.0)).fma(r, r.of(1.0))
}

#[inline(always)]
pub fn expm1<R: Real>(x: R) -> R {
    let (exponent, r) = reduce(x.at_least(x.of(-50.0)).at_most(x.either(89.0, 710.0)), x.either(126.0, 1022.0));
    let small = r.polynomial(R::Float::EXP).fma(r * r, r);
    let half_scale = exponent.bits_left(R::MANTISSA_BITS);
    let half = half_scale.fma(small, half_scale - x.of(0.5));
    x.when(x.abs().less(x.of(1e-20)), half + half)
}

#[inline(always)]
pub fn sigmoid<R: Real>(x: R) -> R {
    let decay = exp(x | x.of(-0.0));
    decay.when(x.less(x.of(0.0)), x.of(1.0)) / (decay + x.of(1.0))
}

#[inline(always)]
pub fn tanh<R: Real>(x: R) -> R {
    let (size, one) = (x.abs().at_most(x.of(20.0)), x.of(1.0));
    // The quotient damps the error of the exponential, so a rough one is enough.
    let rounder = rounder(x) + x.either(127.0, 1023.0);
    let exponent = size.fma(x.of(2.0 * LOG2_E), rounder);
    let r = size.fma(x.of(2.0 * LOG2_E), rounder - exponent);
    let power = r.polynomial(R::Float::EXP2).fma(r, one);
    let far = one - x.of(2.0) / power.fma(exponent.bits_left(R::MANTISSA_BITS), one);
    let square = size * size;
    let near = (square.polynomial(R::Float::TANH) * square).fma(size, size);
    near.when(size.less(one), far) | x.sign_bit()
}

/// Partial.
#[inline(always)]
pub fn sinh<R: Real>(x: R) -> R {
    let grown = expm1(x.abs());
    let size = (grown + grown / (grown + x.of(1.0))) * x.of(0.5);
    covering(x.abs(), x.either(88.0, 709.0), size | x.sign_bit())
}

/// Partial.
#[inline(always)]
pub fn cosh<R: Real>(x: R) -> R {
    let grown = exp(x.abs());
    covering(x.abs(), x.either(88.0, 709.0), grown.fma(x.of(0.5), x.of(0.5) / grown))
}

#[inline(always)]
pub fn log<R: Real>(x: R) -> R {
    log_plus(x, x.of(-0.0))
}

/// `log(x) + correction`, for a correction about as small as a rounding error.
#[inline(always)]
fn log_plus<R: Real>(x: R, correction: R) -> R {
    let (zero, one) = (x.of(0.0), x.of(1.0));
    let least_normal = x.of_bits(1 << R::MANTISSA_BITS);
    let ordinary = x.equals(x.at_least(least_normal).at_most(x.either(f32::MAX.into(), f64::MAX)));
    let is_ordinary = R::all(ordinary);
    let (mut normal, mut bias) = (x, rounder(x) + x.either(127.0, 1023.0));
    if !is_ordinary {
        normal = x.when(ordinary, x * x.of((1u64 << 60) as f64));
        bias = bias.when(ordinary, bias + x.of(60.0));
    }
    // Splits it into a power of two and a factor between √½ and √2.
    let exponent = normal.add_bits(one.sub_bits(x.of(FRAC_1_SQRT_2))).bits_right(R::MANTISSA_BITS);
    let f = normal.sub_bits(exponent.bits_left(R::MANTISSA_BITS)).add_bits(one) - one;
    let n = (exponent | rounder(x)) - bias;
    let s = f / (f + x.of(2.0));
    let square = s * s;
    let tail = s.fma(square.polynomial(R::Float::LOG).fma(square, -f), n.fma(ln2_low(x), correction));
    let result = n.fma(x.of(LN_2), f + tail);
    if is_ordinary {
        return result;
    }
    let infinity = x.of(f64::INFINITY);
    let not_positive = (-infinity).when(x.equals(zero), x.of(f64::NAN));
    result.when(x.less(infinity), infinity).when(zero.less(x), not_positive)
}

#[inline(always)]
pub fn log1p<R: Real>(x: R) -> R {
    let sum = x + x.of(1.0);
    let lost = x - (sum - x.of(1.0));
    x.when(sum.equals(x.of(1.0)), log_plus(sum, lost / sum))
}

/// Partial.
#[inline(always)]
pub fn asinh<R: Real>(x: R) -> R {
    let (size, one) = (x.abs(), x.of(1.0));
    let result = log1p(size.fma(size / (one + size.fma(size, one).sqrt()), size));
    covering(size, x.of(1e18), result | x.sign_bit())
}

/// Partial.
#[inline(always)]
pub fn acosh<R: Real>(x: R) -> R {
    let excess = (x - x.of(1.0)).at_least(x.of(-1.0));
    covering(x, x.of(1e18), log1p(excess + excess.fma(excess, excess + excess).sqrt()))
}

#[inline(always)]
pub fn atanh<R: Real>(x: R) -> R {
    let size = x.abs();
    (log1p((size + size) / (x.of(1.0) - size)) * x.of(0.5)) | x.sign_bit()
}

/// Partial.
#[inline(always)]
pub fn cbrt<R: Real>(x: R) -> R {
    #[inline(always)]
    fn third_of_bits<R: Real>(x: R) -> R {
        let mut third = x.bits_right(2);
        for shift in [2, 4, 8] {
            third = third.add_bits(third.bits_right(shift));
        }
        third
    }
    let (size, one, third) = (x.abs(), x.of(1.0), x.of(1.0 / 3.0));
    // A float's bits are roughly its logarithm. Newton's steps double the digits, and the last takes an exact residue.
    let mut root = third_of_bits(size).add_bits(one.sub_bits(third_of_bits(one)));
    for _ in 0..if R::IS_DOUBLE { 3 } else { 2 } {
        root = (size / (root * root) - root).fma(third, root);
    }
    let square = root * root;
    let residue = (-root).fma(root, square).fma(root, (-square).fma(root, size));
    let root = (residue / square).fma(third, root) | x.sign_bit();
    x.when(size.equals(x.of(0.0)), covering(x.either(1e-30, 1e-290), size, root))
}

/// Loses about ten bits, so it serves f32 operands that have been widened to f64.
#[inline(always)]
pub fn pow<R: Real>(base: R, power: R) -> R {
    let (zero, one) = (base.of(0.0), base.of(1.0));
    let logarithm = log(base.abs());
    let size = exp(zero.when(logarithm.equals(zero), logarithm * power));
    let half = power * base.of(0.5);
    let whole = size.when(half.trunc().equals(half), size | base.sign_bit());
    let has_no_root = (base + base.abs() * zero).less(zero);
    let result = whole.when(power.trunc().equals(power), base.of(f64::NAN).when(has_no_root, size));
    one.when(power.equals(zero), (base * base).when(power.equals(base.of(2.0)), result))
}
