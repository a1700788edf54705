//! Complex functions in real arithmetic, with the principal branches. The inverse trigonometric functions
//! and `tanh` use Kahan's forms, which do not cancel near 0 or overflow early.

use excubecl_ir::{Binary, Unary};

use crate::Tensor;

/// Beyond this, `tanh` of the real part is 1 in f64, and `sinh` squared still fits an f32.
const TANH_SATURATES: f64 = 20.0;

/// Constant whole powers up to this are taken by multiplying, which is exact where the result is.
const MAX_MULTIPLIED_POWER: f64 = 64.0;

#[derive(Clone, Copy, Debug)]
pub struct Complex<'b> {
    pub re: Tensor<'b>,
    pub im: Tensor<'b>,
}

fn atan2<'b>(y: Tensor<'b>, x: Tensor<'b>) -> Tensor<'b> {
    y.binary(Binary::Atan2, x)
}

impl<'b> Complex<'b> {
    /// `None` for a function that complex numbers do not have. `Abs` is [`Complex::abs`].
    pub fn unary(self, op: Unary) -> Option<Complex<'b>> {
        let Complex { re, im } = self;
        let rotated = |op| Some(self.times_i().unary(op)?.times_i().negate());
        Some(match op {
            Unary::Negate => self.negate(),
            Unary::Sign => {
                let magnitude = self.abs();
                let divisor = magnitude.select(magnitude, 1.0);
                Complex { re: re / divisor, im: im / divisor }
            }
            Unary::Exp => self.exp(),
            Unary::Expm1 => {
                let half_sine = (im * 0.5).unary(Unary::Sin);
                Complex {
                    re: re.unary(Unary::Expm1) * im.unary(Unary::Cos) - 2.0 * half_sine * half_sine,
                    ..self.exp()
                }
            }
            Unary::Log => self.log(),
            Unary::Log1p => self.log1p(),
            Unary::Sigmoid => self.one().divide(self.negate().exp().plus(1.0)),
            Unary::Sqrt => self.sqrt(),
            Unary::Rsqrt => self.one().divide(self.sqrt()),
            Unary::Cbrt => Complex::polar(self.abs().unary(Unary::Cbrt), atan2(im, re) / 3.0),
            Unary::Sinh => self.hyperbolic(Unary::Sinh, Unary::Cosh),
            Unary::Cosh => self.hyperbolic(Unary::Cosh, Unary::Sinh),
            Unary::Tanh => {
                let (tangent, sinh) =
                    (im.unary(Unary::Tan), re.max(-TANH_SATURATES).min(TANH_SATURATES).unary(Unary::Sinh));
                let secant_squared = 1.0 + tangent * tangent;
                let divisor = 1.0 + secant_squared * sinh * sinh;
                let cosh = (1.0 + sinh * sinh).unary(Unary::Sqrt);
                Complex { re: secant_squared / divisor * cosh * sinh, im: tangent / divisor }
            }
            Unary::Sin => rotated(Unary::Sinh)?,
            Unary::Cos => self.times_i().unary(Unary::Cosh)?,
            Unary::Tan => rotated(Unary::Tanh)?,
            Unary::Asin | Unary::Acos => {
                let (below, above) = (self.negate().plus(1.0).sqrt(), self.plus(1.0).sqrt());
                let im = (below.re * above.im - below.im * above.re).unary(Unary::Asinh);
                match op {
                    Unary::Asin => Complex { re: atan2(re, below.re * above.re - below.im * above.im), im },
                    _ => Complex { re: 2.0 * atan2(below.re, above.re), im: -im },
                }
            }
            Unary::Acosh => {
                let (below, above) = (self.plus(-1.0).sqrt(), self.plus(1.0).sqrt());
                let re = (below.re * above.re + below.im * above.im).unary(Unary::Asinh);
                Complex { re, im: 2.0 * atan2(below.im, above.re) }
            }
            Unary::Atanh => {
                let (above, below) = (self.log1p(), self.negate().log1p());
                Complex { re: (above.re - below.re) * 0.5, im: (above.im - below.im) * 0.5 }
            }
            Unary::Asinh => rotated(Unary::Asin)?,
            Unary::Atan => rotated(Unary::Atanh)?,
            _ => return None,
        })
    }

    /// Scaled, so that it overflows only when the result does.
    pub fn abs(self) -> Tensor<'b> {
        let (a, b) = (self.re.unary(Unary::Abs), self.im.unary(Unary::Abs));
        let (larger, smaller) = (a.max(b), a.min(b));
        // Equal parts may be two zeros or two infinities.
        let ratio = larger.equal(smaller).select(a.full_like(1.0), smaller / larger);
        larger * (1.0 + ratio * ratio).unary(Unary::Sqrt)
    }

    /// Smith's method, which does not square the divisor.
    pub fn divide(self, other: Complex<'b>) -> Complex<'b> {
        let is_steep = other.re.unary(Unary::Abs).less(other.im.unary(Unary::Abs));
        // Dividing both by i leaves a divisor whose real part is the larger.
        let [a, b] = [self, other].map(|z| z.times_i().negate().when(is_steep, z));
        let ratio = b.re.select(b.im / b.re, 0.0);
        let divisor = b.re + b.im * ratio;
        Complex { re: (a.re + a.im * ratio) / divisor, im: (a.im - a.re * ratio) / divisor }
    }

    pub fn pow(self, exponent: Complex<'b>) -> Complex<'b> {
        let constant = |part: Tensor| Some(part.as_constant()?.to_float(part.dtype().lane()));
        if let (Some(power), Some(0.0)) = (constant(exponent.re), constant(exponent.im))
            && power.fract() == 0.0
            && (1.0..=MAX_MULTIPLIED_POWER).contains(&power)
        {
            let power = power as u32;
            return (0..power.ilog2()).rev().fold(self, |result, bit| match power >> bit & 1 {
                0 => result.multiply(result),
                _ => result.multiply(result).multiply(self),
            });
        }
        let is_zero = |z: Complex<'b>| z.re.equal(0.0) & z.im.equal(0.0);
        let of_zero = Complex { re: self.re.binary(Binary::Pow, exponent.re), im: self.im.full_like(0.0) };
        let power = of_zero.when(is_zero(self), exponent.multiply(self.log()).exp());
        self.one().when(is_zero(exponent), power)
    }

    /// `-i log((x + iy) / sqrt(x² + y²))`, with this as `y`.
    pub fn atan2(self, x: Complex<'b>) -> Complex<'b> {
        let add = |a: Complex<'b>, b: Complex<'b>| Complex { re: a.re + b.re, im: a.im + b.im };
        let radius = add(x.multiply(x), self.multiply(self)).sqrt();
        let of_reals = Complex { re: atan2(self.re, x.re), im: self.im.full_like(0.0) };
        of_reals
            .when(self.im.equal(0.0) & x.im.equal(0.0), add(x, self.times_i()).divide(radius).log().times_i().negate())
    }

    fn multiply(self, other: Complex<'b>) -> Complex<'b> {
        super::Value::from(self).bilinear(other.into(), |a, b| a * b).complex()
    }

    fn exp(self) -> Complex<'b> {
        Complex::polar(self.re.unary(Unary::Exp), self.im)
    }

    /// An angle of 0 gives a real result even from an infinite radius.
    fn polar(radius: Tensor<'b>, angle: Tensor<'b>) -> Complex<'b> {
        Complex { re: radius * angle.unary(Unary::Cos), im: angle.select(radius * angle.unary(Unary::Sin), angle) }
    }

    fn hyperbolic(self, with_cosine: Unary, with_sine: Unary) -> Complex<'b> {
        let im = self.im.select(self.re.unary(with_sine) * self.im.unary(Unary::Sin), self.im);
        Complex { re: self.re.unary(with_cosine) * self.im.unary(Unary::Cos), im }
    }

    fn log(self) -> Complex<'b> {
        Complex { re: self.abs().unary(Unary::Log), im: atan2(self.im, self.re) }
    }

    fn log1p(self) -> Complex<'b> {
        let Complex { re, im } = self;
        let (far, near) = (self.plus(1.0).log(), 0.5 * (re * (2.0 + re) + im * im).unary(Unary::Log1p));
        Complex { re: self.abs().less(0.5).select(near, far.re), im: far.im }
    }

    fn sqrt(self) -> Complex<'b> {
        let Complex { re, im } = self;
        let larger = (0.5 * self.abs() + 0.5 * re.unary(Unary::Abs)).unary(Unary::Sqrt);
        let smaller = larger.select(im / (2.0 * larger), im);
        // The reciprocal tells -0.0, the lower side of the cut, from 0.0.
        let is_below = im.less(0.0) | (1.0 / im).less(0.0);
        let left = Complex { re: smaller.unary(Unary::Abs), im: is_below.select(-larger, larger) };
        left.when(re.less(0.0), Complex { re: larger, im: smaller })
    }

    fn one(self) -> Complex<'b> {
        Complex { re: self.re.full_like(1.0), im: self.im.full_like(0.0) }
    }

    fn plus(self, real: f64) -> Complex<'b> {
        Complex { re: self.re + real, ..self }
    }

    fn negate(self) -> Complex<'b> {
        Complex { re: -self.re, im: -self.im }
    }

    fn times_i(self) -> Complex<'b> {
        Complex { re: -self.im, im: self.re }
    }

    fn when(self, predicate: Tensor<'b>, otherwise: Complex<'b>) -> Complex<'b> {
        Complex { re: predicate.select(self.re, otherwise.re), im: predicate.select(self.im, otherwise.im) }
    }
}
