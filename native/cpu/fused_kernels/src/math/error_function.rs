//! The error function, its complement and its inverse.

use super::coefficients::Coefficients;
use super::{Real, exp, log};

#[inline(always)]
pub fn erf<R: Real>(x: R) -> R {
    let (size, one) = (x.abs().at_most(x.either(4.0, 6.0)), x.of(1.0));
    let fourth_root = (size - one).polynomial(R::Float::ERF_TAIL);
    let root = fourth_root * fourth_root;
    let near = (size * size).polynomial(R::Float::ERF).fma(size, size);
    near.when(size.less(one), (-root).fma(root, one)) | x.sign_bit()
}

#[inline(always)]
pub fn erfc<R: Real>(x: R) -> R {
    let (size, one, two) = (x.abs().at_most(x.either(10.5, 27.5)), x.of(1.0), x.of(2.0));
    let u = size / (size + x.either(2.0, 4.0));
    let excess = u.fma(two, -one).polynomial(R::Float::ERFC) * u;
    // The exponential would magnify what the square loses in rounding.
    let square = size * size;
    let lost = (-size).fma(size, square);
    let decay = exp(-square);
    let tail = (excess.fma(lost, lost) + excess).fma(decay, decay) / size.fma(two, one);
    (two - tail).when(x.less(x.of(0.0)), tail)
}

#[inline(always)]
pub fn erf_inv<R: Real>(x: R) -> R {
    let w = -log((-x).fma(x, x.of(1.0)));
    let is_central = w.less(x.of(5.0));
    let mut ratio = (w - x.of(1.0)).polynomial(R::Float::ERF_INV);
    if !R::all(is_central) {
        let tail = (w.sqrt() - x.of(3.5)).polynomial(R::Float::ERF_INV_TAIL);
        ratio = ratio.when(is_central, tail.when(w.less(x.of(f64::INFINITY)), w));
    }
    x * ratio
}
