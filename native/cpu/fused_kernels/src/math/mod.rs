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

/// NaN if either is.
#[inline(always)]
pub fn min<S: Simd, V: SimdFloat<S>>(x: V, y: V) -> V {
    x.is_nan().select(x, if PASSES_SECOND_NAN { x.min(y) } else { x.simd_lt(y).select(x, y) })
}

/// As [`min`].
#[inline(always)]
pub fn max<S: Simd, V: SimdFloat<S>>(x: V, y: V) -> V {
    x.is_nan().select(x, if PASSES_SECOND_NAN { x.max(y) } else { y.simd_lt(x).select(x, y) })
}

/// Keeps a NaN. The bound must not be one.
#[inline(always)]
pub fn at_most<S: Simd, V: SimdFloat<S>>(x: V, bound: V) -> V {
    if PASSES_SECOND_NAN { bound.min(x) } else { bound.simd_lt(x).select(bound, x) }
}

/// As [`at_most`].
#[inline(always)]
pub fn at_least<S: Simd, V: SimdFloat<S>>(x: V, bound: V) -> V {
    if PASSES_SECOND_NAN { bound.max(x) } else { x.simd_lt(bound).select(bound, x) }
}
