//! Elementary functions on vectors, each written once for f32 and f64 and for every instruction set.
//!
//! A lane's result never depends on its neighbours, nor on the instruction set. A function marked *partial*
//! gives NaN for rare arguments that it does not cover, and its caller asks the scalar library about those.

mod coefficients;
mod error_function;
mod exponential;
mod pack;
mod trigonometric;

pub use error_function::{erf, erf_inv, erfc};
pub use exponential::{acosh, asinh, atanh, cbrt, cosh, exp, expm1, log, log1p, pow, sigmoid, sinh, tanh};
pub(crate) use pack::each;
pub use pack::{Float, Pack, Real};
pub use trigonometric::{acos, asin, atan, atan2, cos, remainder, sin, tan};

use fearless_simd::prelude::*;

/// Whether the vector minimum and maximum give NaN when their second operand is one.
const PASSES_SECOND_NAN: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));

/// Adding this to a small float rounds it to an integer, and leaves that integer in the low bits.
#[inline(always)]
fn rounder<R: Real>(x: R) -> R {
    x.of(1.5 * (1u64 << R::MANTISSA_BITS) as f64)
}

/// The result where `size` is under `limit`, and elsewhere the NaN of a partial function.
#[inline(always)]
fn covering<R: Real>(size: R, limit: R, result: R) -> R {
    result.when(size.less(limit), size.of(f64::NAN))
}

/// NaN if either is, and -0.0 is less than 0.0.
#[inline(always)]
pub fn min<S: Simd, V: SimdFloat<S, ByteVector = S::u8s>>(x: V, y: V) -> V {
    if cfg!(target_arch = "aarch64") {
        return x.min(y);
    }
    // The two orders disagree only on zeros and NaNs, and an or keeps both a minus sign and a NaN.
    (at_most(x, y).bitcast::<S::u8s>() | at_most(y, x).bitcast::<S::u8s>()).bitcast()
}

/// As [`min`].
#[inline(always)]
pub fn max<S: Simd, V: SimdFloat<S, ByteVector = S::u8s>>(x: V, y: V) -> V {
    if cfg!(target_arch = "aarch64") {
        return x.max(y);
    }
    let (a, b) = (at_least(x, y).bitcast::<S::u8s>(), at_least(y, x).bitcast::<S::u8s>());
    let sign = (-V::splat(x.token(), false.into())).bitcast::<S::u8s>();
    ((a | b) ^ ((a ^ b) & sign)).bitcast()
}

/// The least or greatest of the lanes, given `pick`, which does the same but ignores NaNs and the signs of zeros.
#[inline(always)]
pub fn extreme<S: Simd, V: SimdFloat<S, Element: PartialEq>>(x: V, pick: impl Fn(V) -> V::Element) -> V::Element {
    if x.is_nan().any_true() {
        return x.reduce_sum();
    }
    let (simd, extreme) = (x.token(), pick(x));
    if extreme != false.into() {
        return extreme;
    }
    let sign = pick(V::splat(simd, true.into()).copysign(x));
    V::splat(simd, extreme).copysign(V::splat(simd, sign))[0]
}

/// Keeps a NaN in `x`. On x86, it gives `x` too if the two are equal or the bound is a NaN.
#[inline(always)]
pub fn at_most<S: Simd, V: SimdFloat<S>>(x: V, bound: V) -> V {
    if PASSES_SECOND_NAN { bound.min(x) } else { bound.simd_lt(x).select(bound, x) }
}

/// As [`at_most`].
#[inline(always)]
pub fn at_least<S: Simd, V: SimdFloat<S>>(x: V, bound: V) -> V {
    if PASSES_SECOND_NAN { bound.max(x) } else { x.simd_lt(bound).select(bound, x) }
}
