//! Real and complex f64 as one kind of number, and the loops over runs of them.
//!
//! The loops are plain code for the compiler to vectorise, so callers inline them under a `dispatch_narrow!`.

use std::ops::{Add, AddAssign, Mul, MulAssign, Neg, Sub, SubAssign};

use bytemuck::Pod;
use num_complex::Complex64;

use crate::work::keep_loop_as_written;

/// Sums of squares in this range lost nothing to underflow or overflow.
pub const SAFE_SQUARES: std::ops::Range<f64> = 1e-280..1e280;

pub trait Number:
    Pod
    + Send
    + Sync
    + PartialEq
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Neg<Output = Self>
    + AddAssign
    + SubAssign
    + MulAssign
{
    const PARTS: usize;
    fn new(re: f64, im: f64) -> Self;
    fn parts(self) -> [f64; 2];
    fn magnitude(self) -> f64;
    fn over(self, divisor: Self) -> Self;

    #[inline(always)]
    fn of(re: f64) -> Self {
        Self::new(re, 0.0)
    }

    #[inline(always)]
    fn re(self) -> f64 {
        self.parts()[0]
    }

    #[inline(always)]
    fn conjugated(self) -> Self {
        Self::new(self.re(), -self.parts()[1])
    }

    #[inline(always)]
    fn scaled(self, factor: f64) -> Self {
        Self::new(self.re() * factor, self.parts()[1] * factor)
    }

    /// The number of magnitude 1 in the same direction, or 1 for zero.
    fn phase(self) -> Self {
        let ([re, im], magnitude) = (self.parts(), self.magnitude());
        if magnitude == 0.0 { Self::of(1.0) } else { Self::new(re / magnitude, im / magnitude) }
    }
}

impl Number for f64 {
    const PARTS: usize = 1;

    fn new(re: f64, _: f64) -> f64 {
        re
    }

    fn parts(self) -> [f64; 2] {
        [self, 0.0]
    }

    fn magnitude(self) -> f64 {
        self.abs()
    }

    fn over(self, divisor: f64) -> f64 {
        self / divisor
    }
}

impl Number for Complex64 {
    const PARTS: usize = 2;

    fn new(re: f64, im: f64) -> Complex64 {
        Complex64 { re, im }
    }

    fn parts(self) -> [f64; 2] {
        [self.re, self.im]
    }

    fn magnitude(self) -> f64 {
        hypot(self.re, self.im)
    }

    fn over(self, divisor: Complex64) -> Complex64 {
        let scale = divisor.l1_norm();
        self * (divisor.unscale(scale).inv().unscale(scale))
    }
}

#[inline(always)]
pub fn hypot(a: f64, b: f64) -> f64 {
    let square = a * a + b * b;
    if SAFE_SQUARES.contains(&square) { square.sqrt() } else { a.hypot(b) }
}

/// The Euclidean norm.
#[inline(always)]
pub fn norm<T: Number>(x: &[T]) -> f64 {
    let parts: &[f64] = bytemuck::cast_slice(x);
    let square = dot(parts, parts);
    if SAFE_SQUARES.contains(&square) { square.sqrt() } else { extreme_norm(parts) }
}

#[cold]
fn extreme_norm(parts: &[f64]) -> f64 {
    let scale = magnitude_scale(parts);
    parts.iter().map(|part| (part / scale).powi(2)).sum::<f64>().sqrt() * scale
}

/// A normal power of two near the greatest magnitude, or infinity if a part is not finite.
pub fn magnitude_scale(parts: &[f64]) -> f64 {
    const EXPONENT: u16 = 0x7ff0;
    let exponent = parts.iter().fold(0, |greatest, part| greatest.max((part.to_bits() >> 48) as u16 & EXPONENT));
    f64::from_bits(u64::from(exponent) << 48).max(f64::MIN_POSITIVE)
}

/// `aᴴ b`
#[inline(always)]
pub fn dot<T: Number>(a: &[T], b: &[T]) -> T {
    let ((a_chunks, a_rest), (b_chunks, b_rest)) = (a.as_chunks::<8>(), b[..a.len()].as_chunks::<8>());
    let mut total = T::of(0.0);
    for (&a, &b) in a_rest.iter().zip(b_rest) {
        total += a.conjugated() * b;
    }
    if a_chunks.is_empty() {
        return total;
    }
    let mut sums = [T::of(0.0); 8];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        for lane in 0..8 {
            sums[lane] += a[lane].conjugated() * b[lane];
        }
    }
    // Without the barrier, this last step makes the compiler choose narrow vectors for the loop.
    let [a, b, c, d, e, f, g, h] = std::hint::black_box(sums);
    ((a + e) + (c + g)) + ((b + f) + (d + h)) + total
}

/// `to -= factor * from`
#[inline(always)]
pub fn subtract_multiple<T: Number>(to: &mut [T], factor: T, from: &[T]) {
    let (from_chunks, from_rest) = from[..to.len()].as_chunks::<4>();
    let (to_chunks, to_rest) = to.as_chunks_mut::<4>();
    // Left to itself, the compiler unrolls so far that short runs stay scalar.
    for (to, from) in to_chunks.iter_mut().zip(from_chunks) {
        let [a, b, c, d] = *from;
        *to = [to[0] - factor * a, to[1] - factor * b, to[2] - factor * c, to[3] - factor * d];
        keep_loop_as_written();
    }
    for (to, &from) in to_rest.iter_mut().zip(from_rest) {
        *to -= factor * from;
    }
}
