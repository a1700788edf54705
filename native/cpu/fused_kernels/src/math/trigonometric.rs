//! Periodic functions and their inverses.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

use super::coefficients::Coefficients;
use super::{Real, covering, rounder};

/// What is left of π / 2 after its nearest float.
#[inline(always)]
fn quarter_turn_low<R: Real>(x: R) -> R {
    x.either(FRAC_PI_2 - FRAC_PI_2 as f32 as f64, 6.123233995736766e-17)
}

/// An angle as a number of quarter turns, and the sine and cosine of the rest.
struct Reduced<R> {
    /// In the low bits.
    turns: R,
    sine: R,
    cosine: R,
}

impl<R: Real> Reduced<R> {
    /// Three floats of π / 2 are enough for sizes up to a limit. Larger ones give NaN.
    #[inline(always)]
    fn new(size: R) -> Self {
        let x = covering(size, size.either(131072.0, 1e9), size);
        let turns = x.fma(x.of(FRAC_2_PI), rounder(x));
        let n = rounder(x) - turns;
        let lowest = x.either(-1.7151244994428829e-15, -1.4973849048591698e-33);
        let r = n.fma(lowest, n.fma(quarter_turn_low(x), n.fma(x.of(FRAC_PI_2), x)));
        let square = r * r;
        let sine = (square.polynomial(R::Float::SIN) * square).fma(r, r);
        Reduced { turns, sine, cosine: square.polynomial(R::Float::COS).fma(square, x.of(1.0)) }
    }

    /// A bit of the number of turns, as a sign bit.
    #[inline(always)]
    fn turn_bit(&self, bit: u32) -> R {
        self.turns.bits_left(if R::IS_DOUBLE { 63 } else { 31 } - bit).sign_bit()
    }

    #[inline(always)]
    fn is_odd(&self) -> R::Mask {
        (self.turn_bit(0) | self.turns.of(1.0)).less(self.turns.of(0.0))
    }
}

/// Partial.
#[inline(always)]
pub fn sin<R: Real>(x: R) -> R {
    let angle = Reduced::new(x.abs());
    angle.cosine.when(angle.is_odd(), angle.sine) ^ angle.turn_bit(1) ^ x.sign_bit()
}

/// Partial.
#[inline(always)]
pub fn cos<R: Real>(x: R) -> R {
    let angle = Reduced::new(x.abs());
    (-angle.sine).when(angle.is_odd(), angle.cosine) ^ angle.turn_bit(1)
}

/// Partial.
#[inline(always)]
pub fn tan<R: Real>(x: R) -> R {
    let angle = Reduced::new(x.abs());
    let is_odd = angle.is_odd();
    ((-angle.cosine).when(is_odd, angle.sine) / angle.sine.when(is_odd, angle.cosine)) ^ x.sign_bit()
}

/// Partial: it leaves out two zeros and two infinities.
#[inline(always)]
pub fn atan2<R: Real>(y: R, x: R) -> R {
    let (height, width) = (y.abs(), x.abs());
    let is_steep = width.less(height);
    let slope = width.when(is_steep, height) / height.when(is_steep, width);
    let square = slope * slope;
    let angle = (square.polynomial(R::Float::ATAN) * square).fma(slope, slope);
    let is_left = (x.sign_bit() | x.of(1.0)).less(x.of(0.0));
    let turns = x.of(1.0).when(is_steep, x.of(2.0).when(is_left, x.of(0.0)));
    let rest = (-angle).when(is_steep, angle) ^ x.sign_bit();
    turns.fma(x.of(FRAC_PI_2), turns.fma(quarter_turn_low(x), rest)) | y.sign_bit()
}

#[inline(always)]
pub fn atan<R: Real>(x: R) -> R {
    atan2(x, x.of(1.0))
}

#[inline(always)]
pub fn asin<R: Real>(x: R) -> R {
    atan2(x, (-x).fma(x, x.of(1.0)).sqrt().abs())
}

#[inline(always)]
pub fn acos<R: Real>(x: R) -> R {
    atan2((-x).fma(x, x.of(1.0)).sqrt(), x)
}

/// Partial, and exact.
#[inline(always)]
pub fn remainder<R: Real>(x: R, divisor: R) -> R {
    let (size, period) = (x.abs(), divisor.abs());
    let quotient = (size / period).trunc();
    let rest = (-quotient).fma(period, size);
    // The division may have rounded up to a whole number.
    let rest = (rest + period).when(rest.less(x.of(0.0)), rest);
    covering(quotient, x.of((1u64 << R::MANTISSA_BITS) as f64), rest | x.sign_bit())
}
