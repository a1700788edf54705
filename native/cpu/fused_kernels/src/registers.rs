//! Control over how hot loops are compiled.

use fearless_simd::{Level, Simd, SimdBase};

/// Emits nothing, but makes the compiler have these vectors in registers here, in this order.
///
/// That keeps the vectors of a polynomial in step, where the compiler would evaluate them one after another.
#[inline(always)]
pub fn hold<S: Simd, V: SimdBase<S>, const N: usize>(_vectors: &mut [V; N]) {
    #[cfg(target_arch = "x86_64")]
    for vector in _vectors {
        macro_rules! hold_as {
            ($type:ident, $class:ident, $feature:literal) => {
                if size_of::<V>() == size_of::<S::u8s>() && size_of::<V>() == size_of::<std::arch::x86_64::$type>() {
                    use std::arch::x86_64::$type;

                    #[inline]
                    #[target_feature(enable = $feature)]
                    fn pass(mut vector: $type) -> $type {
                        // SAFETY: there is no instruction.
                        unsafe {
                            std::arch::asm!("/* {} */", inout($class) vector, options(nomem, nostack, preserves_flags))
                        };
                        vector
                    }
                    let vector = std::ptr::from_mut(vector).cast::<$type>();
                    // SAFETY: a level whose native vectors have this size has this feature.
                    unsafe { vector.write_unaligned(pass(vector.read_unaligned())) };
                }
            };
        }
        hold_as!(__m256, ymm_reg, "avx");
        hold_as!(__m512, zmm_reg, "avx512f");
    }
}

/// Whether `S` is x86 before AVX2. It has no fused multiply-add, and is too rare to be worth much code.
pub const fn is_sse2<S: Simd>() -> bool {
    cfg!(target_arch = "x86_64") && size_of::<S::u8s>() == 16
}

/// Compiles `work` as a function of its own, so that it has the registers to itself.
#[inline(never)]
pub fn separately<S: Simd, R>(simd: S, work: impl FnOnce() -> R) -> R {
    simd.vectorize(work)
}

/// The bytes in a vector of this level.
#[inline(always)]
pub fn vector_bytes(level: Level) -> usize {
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn of<S: Simd>(_: S) -> usize {
        size_of::<S::u8s>()
    }
    match level {
        #[cfg(target_arch = "x86_64")]
        Level::Avx512(simd) => of(simd),
        #[cfg(target_arch = "x86_64")]
        Level::Avx2(simd) => of(simd),
        _ => 16,
    }
}
