//! Logarithms, and the inverse trigonometric functions in Kahan's forms, which do not cancel near 0.

use std::f64::consts::{FRAC_PI_2, LN_2};

use excubecl_ir::Unary;

use super::{Complex, abs, atan2, direction, is_nan};
use crate::Tensor;

/// Beyond this, a function equals its asymptote even in f64. Up to it, squares fit an f32.
const FAR: f64 = 1e17;

impl<'b> Complex<'b> {
    pub(super) fn log(self) -> Complex<'b> {
        Complex { re: self.log_abs(), im: atan2(self.im, self.re) }
    }

    fn log_abs(self) -> Tensor<'b> {
        let (larger, ratio) = self.larger_and_ratio();
        larger.unary(Unary::Log) + 0.5 * (ratio * ratio).unary(Unary::Log1p)
    }

    pub(super) fn log1p(self) -> Complex<'b> {
        let Complex { re, im } = self;
        let (far, near) = (self.plus(1.0).log(), 0.5 * (re * (2.0 + re) + im * im).unary(Unary::Log1p));
        Complex { re: self.abs().less(0.5).select(near, far.re), ..far }
    }

    fn is_far(self) -> Tensor<'b> {
        self.larger_and_ratio().0.greater(FAR)
    }

    /// The square roots of `1 - z` and `1 + z`.
    fn roots_about_one(self) -> (Complex<'b>, Complex<'b>) {
        (self.negate().plus(1.0).sqrt(), self.plus(1.0).sqrt())
    }

    pub(super) fn asin(self) -> Complex<'b> {
        let (Complex { re, im }, (below, above)) = (self, self.roots_about_one());
        let angle = atan2(re, self.is_far().select(abs(im), below.re * above.re - below.im * above.im));
        let near = (below.re * above.im - below.im * above.re).unary(Unary::Asinh);
        Complex { re: re.select(angle, re), im: self.is_far().select(direction(im) * (self.log_abs() + LN_2), near) }
    }

    pub(super) fn acos(self) -> Complex<'b> {
        Complex { re: self.re.select(self.acos_angle(), FRAC_PI_2), im: -self.asin().im }
    }

    pub(super) fn acosh(self) -> Complex<'b> {
        Complex { re: abs(self.asin().im), im: direction(self.im) * self.acos_angle() }
    }

    fn acos_angle(self) -> Tensor<'b> {
        let (below, above) = self.roots_about_one();
        self.is_far().select(atan2(abs(self.im), self.re), 2.0 * atan2(below.re, above.re))
    }

    /// Of the right half-plane, and by symmetry of the left.
    pub(super) fn atanh(self) -> Complex<'b> {
        let (x, y) = (abs(self.re), self.im);
        let general = 0.25 * (4.0 * x / ((1.0 - x) * (1.0 - x) + y * y)).unary(Unary::Log1p);
        // Beside the pole, the square of `y` may underflow.
        let beside_pole = 0.5 * (LN_2 - abs(y).unary(Unary::Log));
        let near = Complex {
            re: (x.equal(1.0) & abs(y).less(1.0 / FAR)).select(beside_pole, general),
            im: 0.5 * atan2(2.0 * y, (1.0 - x) * (1.0 + x) - y * y),
        };
        let (larger, ratio) = self.larger_and_ratio();
        let far = Complex {
            re: self.is_infinite().select(x.full_like(0.0), x / larger / (1.0 + ratio * ratio) / larger),
            im: is_nan(y).select(y, direction(y) * FRAC_PI_2),
        };
        let right = far.when(self.is_far(), near);
        Complex { re: x.select(direction(self.re) * right.re, self.re), ..right }
    }
}
