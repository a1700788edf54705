//! Complex functions in real arithmetic, with the principal branches.
//!
//! Infinities, NaNs and signed zeros give the values of C99's Annex G, in which a number with an infinite part is
//! an infinity even if its other part is NaN. The exception is a product, which is the plain formula, as in NumPy:
//! recovering an infinity from two NaNs would triple its ops.

mod exponential;
mod inverse;

use excubecl_ir::{Binary, DType, Unary};

use super::elementwise::is_nan;
use crate::Tensor;

/// Constant whole powers up to this are taken by multiplying, which is exact where the result is.
const MAX_MULTIPLIED_POWER: f64 = 64.0;

/// Sums of two parts up to this, and their reciprocals, are normal in f32.
const MAX_UNSCALED: f64 = 1e37;

#[derive(Clone, Copy, Debug)]
pub struct Complex<'b> {
    pub re: Tensor<'b>,
    pub im: Tensor<'b>,
}

fn atan2<'b>(y: Tensor<'b>, x: Tensor<'b>) -> Tensor<'b> {
    y.binary(Binary::Atan2, x)
}

fn abs(x: Tensor) -> Tensor {
    x.unary(Unary::Abs)
}

fn is_infinite(x: Tensor) -> Tensor {
    abs(x).equal(f64::INFINITY)
}

fn is_finite(x: Tensor) -> Tensor {
    abs(x).less(f64::INFINITY)
}

/// -1 for a negative number or -0.0, and otherwise 1. A NaN's sign bit is arbitrary, so it is not read.
fn direction(x: Tensor) -> Tensor {
    let bits = x.bitcast(if x.dtype() == DType::F64 { DType::S64 } else { DType::S32 });
    (bits.less(0.0) & x.equal(x)).select(x.full_like(-1.0), 1.0)
}

impl<'b> Complex<'b> {
    /// `None` for a function that complex numbers do not have. `Abs` is [`Complex::abs`].
    pub fn unary(self, op: Unary) -> Option<Complex<'b>> {
        let rotated = |function: fn(Complex<'b>) -> Complex<'b>| function(self.times_i()).times_i().negate();
        Some(match op {
            Unary::Negate => self.negate(),
            Unary::Sign => self.sign(),
            Unary::Exp => self.exp(),
            Unary::Expm1 => self.expm1(),
            Unary::Log => self.log(),
            Unary::Log1p => self.log1p(),
            Unary::Sigmoid => self.one().divide(self.negate().exp().plus(1.0)),
            Unary::Sqrt => self.sqrt(),
            Unary::Rsqrt => self.one().divide(self.sqrt()),
            Unary::Cbrt => self.cbrt(),
            Unary::Sinh => self.sinh(),
            Unary::Cosh => self.cosh(),
            Unary::Tanh => self.tanh(),
            Unary::Sin => rotated(Complex::sinh),
            Unary::Cos => self.times_i().cosh(),
            Unary::Tan => rotated(Complex::tanh),
            Unary::Asin => self.asin(),
            Unary::Acos => self.acos(),
            Unary::Atan => rotated(Complex::atanh),
            Unary::Asinh => rotated(Complex::asin),
            Unary::Acosh => self.acosh(),
            Unary::Atanh => self.atanh(),
            _ => return None,
        })
    }

    pub fn abs(self) -> Tensor<'b> {
        let (larger, ratio) = self.larger_and_ratio();
        larger * (1.0 + ratio * ratio).unary(Unary::Sqrt)
    }

    /// The size of the larger part, and the smaller one's share of it. Neither overflows, as their squares may.
    fn larger_and_ratio(self) -> (Tensor<'b>, Tensor<'b>) {
        let (a, b) = (abs(self.re), abs(self.im));
        let (larger, smaller) = (a.max(b), a.min(b));
        // Equal parts may be two zeros or two infinities.
        let ratio = smaller.less(larger).select(smaller / larger, 1.0);
        (self.is_infinite().select(larger.full_like(f64::INFINITY), larger), ratio)
    }

    fn is_infinite(self) -> Tensor<'b> {
        is_infinite(self.re) | is_infinite(self.im)
    }

    /// A finite number in the direction of an infinity, and any other number as it is.
    fn bounded(self) -> Complex<'b> {
        self.map(|part| direction(part) * is_infinite(part).cast(part.dtype())).when(self.is_infinite(), self)
    }

    fn sign(self) -> Complex<'b> {
        let z = self.bounded();
        let (larger, ratio) = z.larger_and_ratio();
        z.map(|part| part / larger.select(larger, 1.0) / (1.0 + ratio * ratio).unary(Unary::Sqrt))
    }

    /// Smith's method, which does not square the divisor.
    pub fn divide(self, other: Complex<'b>) -> Complex<'b> {
        let [a, b] = [self, other].map(Complex::bounded);
        let largest = abs(a.re).max(abs(a.im)).max(abs(b.re).max(abs(b.im)));
        let scale = largest.greater(MAX_UNSCALED).select(largest.full_like(0.125), 1.0);
        let [a, b] = [a, b].map(|z| z.map(|part| part * scale));
        let is_steep = abs(b.re).less(abs(b.im));
        // Dividing both by i leaves a divisor whose real part is the larger.
        let [a, b] = [a, b].map(|z| z.times_i().negate().when(is_steep, z));
        let ratio = b.re.select(b.im / b.re, 0.0);
        // Puts back the infinities that `bounded` took out.
        let [above, below] = [self, other].map(|z| z.is_infinite().select(ratio.full_like(f64::INFINITY), 1.0));
        let divisor = (b.re + b.im * ratio) * below;
        Complex { re: a.re + a.im * ratio, im: a.im - a.re * ratio }.map(|part| part * above / divisor)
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

    /// A power of 2 whose sixth power scales the number away from both overflow and the subnormals.
    fn root_scale(self) -> Tensor<'b> {
        abs(self.re).max(abs(self.im)).less(1.0).select(self.re.full_like(1024.0), 0.5)
    }

    fn sqrt(self) -> Complex<'b> {
        let (Complex { re, im }, scale) = (self, self.root_scale());
        let cube = scale * scale * scale;
        let scaled = self.map(|part| part * (cube * cube));
        let larger = (0.5 * (scaled.abs() + abs(scaled.re))).unary(Unary::Sqrt) / cube;
        let smaller = larger.select(im / (2.0 * larger), im);
        let left = Complex { re: abs(smaller), im: direction(im) * larger };
        let root = left.when(re.less(0.0), Complex { re: larger, im: smaller });
        Complex { re: abs(im), im }.when(is_infinite(im), root)
    }

    fn cbrt(self) -> Complex<'b> {
        let scale = self.root_scale();
        let cube = scale * scale * scale;
        let radius = self.map(|part| part * (cube * cube)).abs().unary(Unary::Cbrt) / (scale * scale);
        let angle = atan2(self.im, self.re) / 3.0;
        // An infinity stays one whatever its angle, and an angle of 0 gives a real result.
        Complex {
            re: is_nan(angle).select(radius, radius * angle.unary(Unary::Cos)),
            im: angle.select(radius * angle.unary(Unary::Sin), angle),
        }
    }

    fn map(self, op: impl Fn(Tensor<'b>) -> Tensor<'b>) -> Complex<'b> {
        Complex { re: op(self.re), im: op(self.im) }
    }

    fn one(self) -> Complex<'b> {
        Complex { re: self.re.full_like(1.0), im: self.im.full_like(0.0) }
    }

    fn plus(self, real: f64) -> Complex<'b> {
        Complex { re: self.re + real, ..self }
    }

    fn negate(self) -> Complex<'b> {
        self.map(|part| -part)
    }

    fn times_i(self) -> Complex<'b> {
        Complex { re: -self.im, im: self.re }
    }

    fn when(self, predicate: Tensor<'b>, otherwise: Complex<'b>) -> Complex<'b> {
        Complex { re: predicate.select(self.re, otherwise.re), im: predicate.select(self.im, otherwise.im) }
    }
}
