//! How each processor multiplies four bytes by four and adds them up.
//!
//! All give the same integers, so a product's result does not depend on which one ran. The assembly is not `pure`, so
//! that it stays in order: the compiler otherwise hoists every load of a block, and runs out of registers.

use excubecl_ir::Quantized;
use fearless_simd::Level;
use fearless_simd::prelude::*;

pub type Integers<I> = <<I as Instructions>::Simd as Simd>::i32s;

/// Having a value of the type proves that the processor has the instructions.
pub trait Instructions: Copy {
    type Simd: Simd;
    /// Whether [`Instructions::add`] takes the bias off levels of 8 bits itself.
    const UNBIASES_8_BITS: bool;

    fn simd(self) -> Self::Simd;

    /// The level of the low nibble of each byte.
    #[inline(always)]
    fn levels(self, words: Integers<Self>) -> Integers<Self> {
        levels(self.simd(), words)
    }

    /// Adds to each lane the products of its four levels with four signed bytes, none of which is -128.
    fn add<const BITS: usize>(
        self,
        sum: Integers<Self>,
        levels: Integers<Self>,
        bytes: Integers<Self>,
    ) -> Integers<Self>;
}

/// As [`Instructions::levels`], on any processor.
#[inline(always)]
pub fn levels<S: Simd>(simd: S, words: S::i32s) -> S::i32s {
    level_table(simd).swizzle_dyn_within_blocks(words.bitcast::<S::u8s>() & S::u8s::splat(simd, 0x0f)).bitcast()
}

#[inline(always)]
fn level_table<S: Simd>(simd: S) -> S::u8s {
    S::u8s::block_splat(Quantized::LEVELS.simd_into(simd))
}

#[derive(Clone, Copy, Debug)]
pub enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Vnni512(x86::Vnni512),
    #[cfg(target_arch = "x86_64")]
    Vnni256(x86::Vnni256),
    #[cfg(target_arch = "x86_64")]
    Pairs256(x86::Pairs256),
    #[cfg(target_arch = "aarch64")]
    DotProduct(arm::DotProduct),
}

impl InstructionSet {
    /// `None` where floats are as quick as bytes.
    pub fn best(level: Level) -> Option<InstructionSet> {
        // A processor that is held to AVX2 stands in for one that has nothing more.
        let is_capped = excubecl_host::level_name(level) != excubecl_host::level_name(excubecl_host::levels()[0]);
        if is_capped { InstructionSet::all(level).last() } else { InstructionSet::all(level).next() }
    }

    /// Those that the level allows, quickest first.
    pub fn all(_level: Level) -> impl Iterator<Item = InstructionSet> {
        #[cfg(target_arch = "x86_64")]
        let sets = [
            _level.as_avx512().map(x86::Vnni512).map(InstructionSet::Vnni512),
            _level.as_avx2().and_then(x86::Vnni256::new).map(InstructionSet::Vnni256),
            _level.as_avx2().map(x86::Pairs256).map(InstructionSet::Pairs256),
        ];
        #[cfg(target_arch = "aarch64")]
        let sets = [_level.as_neon().and_then(arm::DotProduct::new).map(InstructionSet::DotProduct)];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let sets: [Option<InstructionSet>; 0] = [];
        sets.into_iter().flatten()
    }
}

/// Evaluates `$body` with `$instructions` as the set's own type.
macro_rules! with_instructions {
    ($set:expr, $instructions:ident => $body:expr) => {
        match $set {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Vnni512($instructions) => $body,
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Vnni256($instructions) => $body,
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Pairs256($instructions) => $body,
            #[cfg(target_arch = "aarch64")]
            InstructionSet::DotProduct($instructions) => $body,
        }
    };
}
pub(super) use with_instructions;

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::*;

    use fearless_simd::prelude::*;
    use fearless_simd::{Avx2, Avx512, i32x8, i32x16};

    use super::Instructions;

    macro_rules! instruction {
        ($name:ident, $feature:literal, $vector:ty, $class:ident, $code:literal $(, $spare:ident)?) => {
            #[inline]
            #[target_feature(enable = $feature)]
            unsafe fn $name(mut sum: $vector, a: $vector, b: $vector) -> $vector {
                // SAFETY: it touches only these registers, and the caller knows that the processor has it.
                unsafe {
                    asm!(
                        $code, a = in($class) a, b = in($class) b, sum = inout($class) sum,
                        $($spare = out($class) _,)? options(nostack, preserves_flags),
                    )
                };
                sum
            }
        };
    }

    instruction!(quads_512, "avx512vnni", __m512i, zmm_reg, "vpdpbusd {sum}, {a}, {b}");
    // It names only its registers' feature, so that it can be inlined into AVX2 code.
    instruction!(quads_256, "avx2", __m256i, ymm_reg, "{{vex}} vpdpbusd {sum}, {a}, {b}");
    instruction!(short_pairs, "avx2", __m256i, ymm_reg, "vpmaddwd {t}, {a}, {b}; vpaddd {sum}, {sum}, {t}", t);

    #[derive(Clone, Copy, Debug)]
    pub struct Vnni512(pub Avx512);

    impl Instructions for Vnni512 {
        type Simd = Avx512;
        const UNBIASES_8_BITS: bool = false;

        #[inline(always)]
        fn simd(self) -> Avx512 {
            self.0
        }

        /// This shuffle ignores the top bits of an index, and the table repeats for the other two.
        #[inline(always)]
        fn levels(self, words: i32x16<Avx512>) -> i32x16<Avx512> {
            // SAFETY: this level of AVX-512 includes VBMI.
            unsafe { _mm512_permutexvar_epi8(words.into(), super::level_table(self.0).into()) }.simd_into(self.0)
        }

        #[inline(always)]
        fn add<const BITS: usize>(
            self,
            sum: i32x16<Avx512>,
            levels: i32x16<Avx512>,
            bytes: i32x16<Avx512>,
        ) -> i32x16<Avx512> {
            // SAFETY: this level of AVX-512 includes VNNI.
            unsafe { quads_512(sum.into(), levels.into(), bytes.into()) }.simd_into(self.0)
        }
    }

    #[derive(Clone, Copy, Debug)]
    pub struct Vnni256(Avx2);

    impl Vnni256 {
        pub fn new(simd: Avx2) -> Option<Vnni256> {
            is_x86_feature_detected!("avxvnni").then_some(Vnni256(simd))
        }
    }

    impl Instructions for Vnni256 {
        type Simd = Avx2;
        const UNBIASES_8_BITS: bool = false;

        #[inline(always)]
        fn simd(self) -> Avx2 {
            self.0
        }

        #[inline(always)]
        fn add<const BITS: usize>(self, sum: i32x8<Avx2>, levels: i32x8<Avx2>, bytes: i32x8<Avx2>) -> i32x8<Avx2> {
            // SAFETY: `new` has found AVX-VNNI.
            unsafe { quads_256(sum.into(), levels.into(), bytes.into()) }.simd_into(self.0)
        }
    }

    /// Plain AVX2, which multiplies pairs of bytes into 16 bits, and saturates.
    #[derive(Clone, Copy, Debug)]
    pub struct Pairs256(pub Avx2);

    impl Instructions for Pairs256 {
        type Simd = Avx2;
        const UNBIASES_8_BITS: bool = true;

        #[inline(always)]
        fn simd(self) -> Avx2 {
            self.0
        }

        #[inline(always)]
        fn add<const BITS: usize>(self, sum: i32x8<Avx2>, levels: i32x8<Avx2>, bytes: i32x8<Avx2>) -> i32x8<Avx2> {
            // SAFETY: the token proves AVX2.
            let sum = unsafe {
                let pairs = if BITS == 4 {
                    _mm256_maddubs_epi16(levels.into(), bytes.into())
                } else {
                    // Two products of 255 by 127 would saturate, so the bias comes off, and the sign changes sides.
                    let signed = _mm256_xor_si256(levels.into(), _mm256_set1_epi8(i8::MIN));
                    _mm256_maddubs_epi16(_mm256_abs_epi8(signed), _mm256_sign_epi8(bytes.into(), signed))
                };
                short_pairs(sum.into(), pairs, _mm256_set1_epi16(1))
            };
            sum.simd_into(self.0)
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::int32x4_t;
    use std::arch::{asm, is_aarch64_feature_detected};

    use fearless_simd::prelude::*;
    use fearless_simd::{Neon, i32x4};

    use super::Instructions;

    /// `sdot` takes both sides as signed. Levels of 4 bits can be read so, and those of 8 lose their bias first.
    #[derive(Clone, Copy, Debug)]
    pub struct DotProduct(Neon);

    impl DotProduct {
        pub fn new(simd: Neon) -> Option<DotProduct> {
            is_aarch64_feature_detected!("dotprod").then_some(DotProduct(simd))
        }
    }

    impl Instructions for DotProduct {
        type Simd = Neon;
        const UNBIASES_8_BITS: bool = true;

        #[inline(always)]
        fn simd(self) -> Neon {
            self.0
        }

        #[inline(always)]
        fn add<const BITS: usize>(self, sum: i32x4<Neon>, levels: i32x4<Neon>, bytes: i32x4<Neon>) -> i32x4<Neon> {
            let levels = if BITS == 8 { levels ^ i32x4::splat(self.0, 0x8080_8080_u32 as i32) } else { levels };
            let [mut sum, levels, bytes] = [sum, levels, bytes].map(int32x4_t::from);
            // SAFETY: `new` has found the instruction, and it touches only these registers.
            unsafe {
                asm!(
                    ".arch_extension dotprod", "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
                    inout(vreg) sum, in(vreg) levels, in(vreg) bytes, options(nostack, preserves_flags),
                )
            };
            sum.simd_into(self.0)
        }
    }
}
