//! What the micro-kernel's elements hold, and the instruction that multiplies each kind.

use fearless_simd::Level;
use fearless_simd::prelude::*;

use excubecl_ir::DType;

#[cfg(target_arch = "x86_64")]
use crate::stored::is_readable;
use crate::vector::{Real, Vector};

/// All but the first travel as the f32 with their bits. A pair is two steps of the depth, the first in the low half.
#[derive(Clone, Copy, PartialEq)]
pub enum Terms {
    Floats,
    /// 32-bit integers, whose sums wrap.
    Words,
    /// Pairs of s16, whose 32-bit sums wrap.
    IntegerPairs,
    /// Pairs of 8-bit integers, widened to s16. One call's sums cannot overflow, and are stored as floats.
    BytePairs,
    /// Pairs of bf16, summed in f32. The instruction takes subnormal factors and sums as zero.
    #[cfg(target_arch = "x86_64")]
    Bf16Pairs,
}

impl Terms {
    /// The quickest for operands of these types, and sums in `lane`.
    #[inline]
    pub fn of(dtypes: [DType; 2], lane: DType, level: Level) -> Terms {
        let fit_s16 = dtypes[0].fits_s16() && dtypes[1].fits_s16();
        match lane {
            DType::S32 | DType::U32 if fit_s16 => Terms::IntegerPairs,
            DType::S32 | DType::U32 => Terms::Words,
            // Only x86 multiplies a pair in one instruction.
            DType::F32 if cfg!(target_arch = "x86_64") && fit_s16 && !dtypes.contains(&DType::S16) => Terms::BytePairs,
            _ if dtypes.into_iter().all(fits_bf16) => Terms::rounded(dtypes, lane, level),
            _ => Terms::Floats,
        }
    }

    /// As [`Terms::of`] for floats, if the operands may be rounded to bf16.
    #[inline]
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    pub fn rounded(dtypes: [DType; 2], lane: DType, level: Level) -> Terms {
        #[cfg(target_arch = "x86_64")]
        if lane == DType::F32
            && dtypes.iter().all(|&dtype| is_readable(dtype, lane))
            && x86::gains_from_bf16_pairs(level)
        {
            return Terms::Bf16Pairs;
        }
        Terms::Floats
    }

    /// Whether its sums are made in integers.
    pub fn are_integers(self) -> bool {
        matches!(self, Terms::Words | Terms::IntegerPairs | Terms::BytePairs)
    }

    pub fn are_pairs(self) -> bool {
        !matches!(self, Terms::Floats | Terms::Words)
    }

    /// How many elements hold this much depth.
    #[inline]
    pub fn elements(self, depth: usize) -> usize {
        if self.are_pairs() { depth.div_ceil(2) } else { depth }
    }
}

/// Whether bf16 has every value of the type.
fn fits_bf16(dtype: DType) -> bool {
    dtype == DType::BF16 || (!dtype.is_float() && dtype.bits() <= 8)
}

/// One instruction's worth of the micro-kernel.
pub trait MultiplyAdd {
    /// Whether it is used enough to be worth code for every shape of tile.
    const IS_COMMON: bool = false;
    const SUMS_INTEGERS: bool = false;
    /// Whether several steps may share a turn of the loop.
    const UNROLLS: bool = true;

    /// # Safety
    /// [`Terms::of`] chose it for this instruction set.
    unsafe fn apply<S: Simd, T: Real>(a: Vector<S, T>, b: Vector<S, T>, sum: Vector<S, T>) -> Vector<S, T>;
}

pub struct Floats;

impl MultiplyAdd for Floats {
    const IS_COMMON: bool = true;

    #[inline(always)]
    unsafe fn apply<S: Simd, T: Real>(a: Vector<S, T>, b: Vector<S, T>, sum: Vector<S, T>) -> Vector<S, T> {
        a.mul_add(b, sum)
    }
}

pub struct Words;

impl MultiplyAdd for Words {
    const SUMS_INTEGERS: bool = true;
    // The compiler would regroup the sums of an unrolled turn, and run out of registers.
    const UNROLLS: bool = false;

    #[inline(always)]
    unsafe fn apply<S: Simd, T: Real>(a: Vector<S, T>, b: Vector<S, T>, sum: Vector<S, T>) -> Vector<S, T> {
        from_words::<S, T>(words::<S, T>(a) * words::<S, T>(b) + words::<S, T>(sum))
    }
}

pub struct IntegerPairs;

impl MultiplyAdd for IntegerPairs {
    const SUMS_INTEGERS: bool = true;

    #[inline(always)]
    unsafe fn apply<S: Simd, T: Real>(a: Vector<S, T>, b: Vector<S, T>, sum: Vector<S, T>) -> Vector<S, T> {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: vectors of these widths come with these instructions.
        unsafe {
            match size_of_val(&sum) {
                64 => recast(x86::s16_512(recast(a), recast(b), recast(sum))),
                32 => recast(x86::s16_256(recast(a), recast(b), recast(sum))),
                _ => recast(x86::s16_128(recast(a), recast(b), recast(sum))),
            }
        }
        #[cfg(not(target_arch = "x86_64"))]
        {
            let (a, b) = (words::<S, T>(a), words::<S, T>(b));
            from_words::<S, T>((a >> 16) * (b >> 16) + ((a << 16 >> 16) * (b << 16 >> 16) + words::<S, T>(sum)))
        }
    }
}

#[cfg(target_arch = "x86_64")]
pub struct Bf16Pairs;

#[cfg(target_arch = "x86_64")]
impl MultiplyAdd for Bf16Pairs {
    #[inline(always)]
    unsafe fn apply<S: Simd, T: Real>(a: Vector<S, T>, b: Vector<S, T>, sum: Vector<S, T>) -> Vector<S, T> {
        // SAFETY: these terms are chosen only for AVX-512 vectors, on a processor that has the instruction.
        unsafe { recast(x86::bf16_512(recast(a), recast(b), recast(sum))) }
    }
}

/// Assembly that is not `pure`, so that it stays in order. The compiler otherwise regroups integer sums and hoists
/// loads, and runs out of registers.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::{__m128i, __m256i, __m512i};

    use fearless_simd::Level;

    /// `vdpbf16ps` has twice the speed of f32 on Zen 5, as is reported for Zen 4 (iree-org/iree#15089), but half of it on
    /// Emerald Rapids (libxsmm/tpp-mlir#1025). Only AMD's processors have SSE4a.
    pub fn gains_from_bf16_pairs(level: Level) -> bool {
        level.as_avx512().is_some() && is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("sse4a")
    }

    macro_rules! instruction {
        ($name:ident, $feature:literal, $vector:ty, $class:ident, $code:literal $(, $spare:ident)?) => {
            #[inline]
            #[target_feature(enable = $feature)]
            pub unsafe fn $name(a: $vector, b: $vector, mut sum: $vector) -> $vector {
                // SAFETY: it touches only these registers, and the caller knows that the processor has it.
                unsafe {
                    asm!(
                        $code, a = in($class) a, b = in($class) b, sum = inout($class) sum,
                        $($spare = out($class) _,)? options(nomem, nostack, preserves_flags),
                    )
                };
                sum
            }
        };
    }

    instruction!(s16_128, "sse2", __m128i, xmm_reg, "movdqa {t}, {a}; pmaddwd {t}, {b}; paddd {sum}, {t}", t);
    instruction!(s16_256, "avx2", __m256i, ymm_reg, "vpmaddwd {t}, {a}, {b}; vpaddd {sum}, {sum}, {t}", t);
    instruction!(s16_512, "avx512vnni", __m512i, zmm_reg, "vpdpwssd {sum}, {a}, {b}");
    // It names only its registers' feature, so that it can be inlined into AVX-512 code.
    instruction!(bf16_512, "avx512f", __m512i, zmm_reg, "vdpbf16ps {sum}, {a}, {b}");
}

/// # Safety
/// Both are vectors of one size.
#[inline(always)]
pub unsafe fn recast<A, B>(vector: A) -> B {
    // SAFETY: the sizes are equal, and any bits are a valid vector.
    unsafe { std::mem::transmute_copy(&vector) }
}

#[inline(always)]
pub fn words<S: Simd, T: Real>(vector: Vector<S, T>) -> S::i32s {
    // SAFETY: native vectors have one size.
    unsafe { recast(vector) }
}

#[inline(always)]
pub fn from_words<S: Simd, T: Real>(words: S::i32s) -> Vector<S, T> {
    // SAFETY: native vectors have one size.
    unsafe { recast(words) }
}
