//! The exponential and the hyperbolic functions.

use excubecl_ir::Unary;

use super::{Complex, abs, direction, is_finite, is_infinite};
use crate::Tensor;

/// Beyond this, `tanh` is 1 in f64, and `sinh` squared still fits an f32.
const TANH_SATURATES: f64 = 20.0;

/// Beyond this, an exponential is taken as two factors, since a sine may bring it back from overflow.
const MAX_WHOLE_EXPONENT: f64 = 80.0;

/// `size * wave * growth`, where a zero among the first two wins over an infinity or a NaN. `growth` is positive.
fn product<'b>(size: Tensor<'b>, wave: Tensor<'b>, growth: Tensor<'b>) -> Tensor<'b> {
    (size.equal(0.0) | wave.equal(0.0)).select(direction(size) * direction(wave) * 0.0, size * wave * growth)
}

impl<'b> Complex<'b> {
    /// Whether the real part alone makes an exponential zero or infinite, while the imaginary one gives no angle.
    fn is_limit_without_angle(self) -> Tensor<'b> {
        is_infinite(self.re) & is_finite(self.im).equal(0.0)
    }

    /// The cosine and sine of the imaginary part. The cosine lets an infinity through whatever the angle.
    fn waves(self) -> (Tensor<'b>, Tensor<'b>) {
        let cosine = self.is_limit_without_angle().select(self.im.full_like(1.0), self.im.unary(Unary::Cos));
        (cosine, self.im.unary(Unary::Sin))
    }

    pub(super) fn exp(self) -> Complex<'b> {
        let (Complex { re, im }, (cosine, sine)) = (self, self.waves());
        let is_halved = re.greater(MAX_WHOLE_EXPONENT);
        let size = is_halved.select(re * 0.5, re).unary(Unary::Exp);
        let growth = is_halved.select(size, 1.0);
        let sine = (self.is_limit_without_angle() & re.less(0.0)).select(direction(im), sine);
        Complex { re: size * cosine * growth, im: im.select(size * sine * growth, im) }
    }

    pub(super) fn expm1(self) -> Complex<'b> {
        let (Complex { re, im }, far) = (self, self.exp().plus(-1.0));
        let half_sine = (im * 0.5).unary(Unary::Sin);
        let near = re.unary(Unary::Expm1) * im.unary(Unary::Cos) - 2.0 * half_sine * half_sine;
        Complex { re: abs(re).less(1.0).select(near, far.re), ..far }
    }

    pub(super) fn sinh(self) -> Complex<'b> {
        self.hyperbolic(Unary::Sinh, Unary::Cosh)
    }

    pub(super) fn cosh(self) -> Complex<'b> {
        self.hyperbolic(Unary::Cosh, Unary::Sinh)
    }

    fn hyperbolic(self, with_cosine: Unary, with_sine: Unary) -> Complex<'b> {
        let (is_halved, (cosine, sine)) = (abs(self.re).greater(MAX_WHOLE_EXPONENT), self.waves());
        let re = is_halved.select(self.re * 0.5, self.re);
        let growth = is_halved.select(2.0 * re.unary(Unary::Cosh), 1.0);
        Complex { re: product(re.unary(with_cosine), cosine, growth), im: product(re.unary(with_sine), sine, growth) }
    }

    /// Kahan's form, which does not cancel.
    pub(super) fn tanh(self) -> Complex<'b> {
        let Complex { re, im } = self;
        let tangent = self.is_limit_without_angle().select(direction(im), im.unary(Unary::Tan));
        let (secant_squared, sinh) = (1.0 + tangent * tangent, re.unary(Unary::Sinh));
        let divisor = 1.0 + secant_squared * sinh * sinh;
        let cosh = (1.0 + sinh * sinh).unary(Unary::Sqrt);
        let near = Complex { re: secant_squared / divisor * cosh * sinh, im: tangent / divisor };
        // The zero carries a NaN over from the tangent.
        let far = Complex {
            re: direction(re) + 0.0 * tangent,
            im: 4.0 * tangent / secant_squared * (-2.0 * abs(re)).unary(Unary::Exp),
        };
        let tanh = far.when(abs(re).greater(TANH_SATURATES), near);
        Complex { im: im.select(tanh.im, im), ..tanh }
    }
}
