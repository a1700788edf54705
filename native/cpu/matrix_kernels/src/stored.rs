//! The storage types that inner loops read directly, widening them in registers.

use fearless_simd::Level;
use fearless_simd::prelude::*;
use half::{bf16, f16};

use excubecl_host::dispatch;
use excubecl_ir::DType;

use crate::vector::{Real, Vector, load};

/// An inner loop that computes in `T`, over an operand stored as some type `E`.
pub trait Loop<T: Real> {
    /// # Safety
    /// Its pointers are valid for what it describes, and the operand is stored as `E`.
    unsafe fn run<S: Simd, E: Stored<T>>(&self, simd: S);
}

/// Whether a [`Loop`] that computes in `lane` can read `dtype`.
#[inline]
pub fn is_readable(dtype: DType, lane: DType) -> bool {
    use DType::*;
    dtype == lane || (lane == F32 && matches!(dtype, BF16 | F16 | S8 | S4 | S2 | U8 | U4 | U2))
}

/// Picks the version of a loop for an instruction set and a storage type.
pub trait RunLoop {
    /// # Safety
    /// As for [`Loop::run`], with an operand stored as `dtype`, which [`is_readable`].
    unsafe fn run_loop(level: Level, dtype: DType, inner: &impl Loop<Self>)
    where
        Self: Real;
}

impl RunLoop for f32 {
    #[inline]
    unsafe fn run_loop(level: Level, dtype: DType, inner: &impl Loop<f32>) {
        // SAFETY: each arm names the type that stores `dtype`.
        unsafe {
            match dtype {
                DType::F32 => dispatch!(level, simd => inner.run::<_, f32>(simd)),
                DType::BF16 => dispatch!(level, simd => inner.run::<_, bf16>(simd)),
                DType::F16 => dispatch!(level, simd => inner.run::<_, f16>(simd)),
                _ if dtype.is_signed_integer() => dispatch!(level, simd => inner.run::<_, i8>(simd)),
                _ => dispatch!(level, simd => inner.run::<_, u8>(simd)),
            }
        }
    }
}

impl RunLoop for f64 {
    #[inline]
    unsafe fn run_loop(level: Level, _: DType, inner: &impl Loop<f64>) {
        // SAFETY: f64 is the only type that is readable as f64.
        dispatch!(level, simd => unsafe { inner.run::<_, f64>(simd) })
    }
}

/// A type that can be widened to `T` a vector at a time.
pub trait Stored<T: Real>: Copy {
    fn widen(self) -> T;

    /// # Safety
    /// A vector's worth of elements can be read at `from`.
    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const Self) -> Vector<S, T> {
        Vector::<S, T>::from_fn(
            simd,
            // SAFETY: the caller has a whole vector at `from`.
            #[inline(always)]
            |lane| unsafe { (*from.add(lane)).widen() },
        )
    }
}

impl<T: Real> Stored<T> for T {
    #[inline(always)]
    fn widen(self) -> T {
        self
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const T) -> Vector<S, T> {
        // SAFETY: the caller has a whole vector at `from`.
        unsafe { load(simd, from) }
    }
}

impl Stored<f32> for i8 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self.into()
    }
}

impl Stored<f32> for u8 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self.into()
    }
}

impl Stored<f32> for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

impl Stored<f32> for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self.to_f32()
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const f16) -> S::f32s {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the caller has a whole vector at `from`, and vectors of these widths come with these instructions.
        unsafe {
            use std::arch::x86_64::{_mm_loadu_si128, _mm256_cvtph_ps, _mm256_loadu_si256, _mm512_cvtph_ps};
            match S::f32s::LEN {
                16 => return load(simd, [_mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))].as_ptr().cast()),
                8 => return load(simd, [_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))].as_ptr().cast()),
                _ => {}
            }
        }
        // SAFETY: the caller has a whole vector at `from`.
        let bits = S::u32s::from_fn(simd, |lane| unsafe { (*from.add(lane)).to_bits().into() });
        let magnitude = bits & 0x7fff;
        let rebiased = (magnitude << 13) + (112 << 23);
        let normal = magnitude.simd_ge(0x7c00).select(rebiased + (112 << 23), rebiased);
        // With the least normal exponent, a subnormal is too large by exactly the least normal number.
        let subnormal = (rebiased + (1 << 23)).bitcast::<S::f32s>() - f16::MIN_POSITIVE.to_f32_const();
        (magnitude.simd_lt(0x400).select(subnormal.bitcast(), normal) | (bits ^ magnitude) << 16).bitcast()
    }
}
