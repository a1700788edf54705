//! Several vectors of floats that move through a formula together.
//!
//! A polynomial is one long chain of dependent operations. Working on a few vectors in step keeps the
//! processor's pipelines full, and loads each coefficient once.

use std::marker::PhantomData;
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Sub};

use fearless_simd::prelude::*;

use super::coefficients::Coefficients;

pub trait Float: SimdFloatElement + Coefficients {
    /// The unsigned integer of its width.
    type Word: crate::scalar::Number;
    const MANTISSA_BITS: u32;
    fn rounded(value: f64) -> Self;
    fn with_bits(bits: u64) -> Self;
}

impl Float for f32 {
    type Word = u32;
    const MANTISSA_BITS: u32 = 23;

    #[inline(always)]
    fn rounded(value: f64) -> f32 {
        value as f32
    }

    #[inline(always)]
    fn with_bits(bits: u64) -> f32 {
        f32::from_bits(bits as u32)
    }
}

impl Float for f64 {
    type Word = u64;
    const MANTISSA_BITS: u32 = 52;

    #[inline(always)]
    fn rounded(value: f64) -> f64 {
        value
    }

    #[inline(always)]
    fn with_bits(bits: u64) -> f64 {
        f64::from_bits(bits)
    }
}

/// What formulas are written against. `&`, `|` and `^` act on the bits.
pub trait Real:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
{
    type Float: Float;
    type Mask: Copy;
    const MANTISSA_BITS: u32 = <Self::Float as Float>::MANTISSA_BITS;
    const IS_DOUBLE: bool = Self::MANTISSA_BITS == 52;

    fn splat(self, value: Self::Float) -> Self;
    /// `self * factor + term`, rounded once on every instruction set.
    fn fma(self, factor: Self, term: Self) -> Self;
    fn abs(self) -> Self;
    fn sqrt(self) -> Self;
    fn trunc(self) -> Self;
    /// Keeps a NaN. The bound must not be one.
    fn at_most(self, bound: Self) -> Self;
    /// Keeps a NaN. The bound must not be one.
    fn at_least(self, bound: Self) -> Self;
    fn less(self, other: Self) -> Self::Mask;
    fn equals(self, other: Self) -> Self::Mask;
    /// `self` where the mask holds.
    fn when(self, mask: Self::Mask, otherwise: Self) -> Self;
    fn all(mask: Self::Mask) -> bool;
    fn add_bits(self, other: Self) -> Self;
    fn sub_bits(self, other: Self) -> Self;
    fn bits_left(self, count: u32) -> Self;
    fn bits_right(self, count: u32) -> Self;

    /// A constant. `self` only proves that the instruction set is there.
    #[inline(always)]
    fn of(self, value: f64) -> Self {
        self.splat(Float::rounded(value))
    }

    #[inline(always)]
    fn of_bits(self, bits: u64) -> Self {
        self.splat(Float::with_bits(bits))
    }

    /// A constant that depends on the precision.
    #[inline(always)]
    fn either(self, single: f64, double: f64) -> Self {
        self.of(if Self::IS_DOUBLE { double } else { single })
    }

    #[inline(always)]
    fn sign_bit(self) -> Self {
        self & self.of(-0.0)
    }

    #[inline(always)]
    fn polynomial(self, coefficients: &[Self::Float]) -> Self {
        let mut sum = self.splat(coefficients[coefficients.len() - 1]);
        for power in (0..coefficients.len() - 1).rev() {
            sum = sum.fma(self, self.splat(coefficients[power]));
        }
        sum
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Pack<S, V, const K: usize>(pub [V; K], PhantomData<S>);

impl<S, V, const K: usize> Pack<S, V, K> {
    #[inline(always)]
    pub fn new(vectors: [V; K]) -> Self {
        Pack(vectors, PhantomData)
    }
}

/// An array of `K` values. A closure would not be compiled for the caller's instruction set.
macro_rules! each {
    ($k:ident => $value:expr) => {{
        let $k = 0;
        let mut values = [$value; K];
        let mut $k = 1;
        while $k < K {
            values[$k] = $value;
            $k += 1;
        }
        values
    }};
}
pub(crate) use each;

/// Methods that do the same to each vector.
macro_rules! lifted {
    ($($name:ident($x:ident $(, $other:ident)* $(; $count:ident)?) => $value:expr;)*) => {$(
        #[inline(always)]
        fn $name(self $(, $other: Self)* $(, $count: u32)?) -> Self {
            Pack::new(each!(k => {
                let $x = self.0[k];
                $(let $other = $other.0[k];)*
                $value
            }))
        }
    )*};
}

macro_rules! operators {
    ($($operator:ident { $($method:tt)* })*) => {$(
        impl<S: Simd, V: SimdFloat<S>, const K: usize> $operator for Pack<S, V, K> {
            type Output = Self;
            lifted!($($method)*;);
        }
    )*};
}

operators! {
    Add { add(x, y) => x + y }
    Sub { sub(x, y) => x - y }
    Mul { mul(x, y) => x * y }
    Div { div(x, y) => x / y }
    Neg { neg(x) => -x }
    BitAnd { bitand(x, y) => V::from_bits(x.to_bits() & y.to_bits()) }
    BitOr { bitor(x, y) => V::from_bits(x.to_bits() | y.to_bits()) }
    BitXor { bitxor(x, y) => V::from_bits(x.to_bits() ^ y.to_bits()) }
}

impl<S: Simd, V: SimdFloat<S, Element: Float>, const K: usize> Real for Pack<S, V, K> {
    type Float = V::Element;
    type Mask = [V::Mask; K];

    lifted! {
        abs(x) => x.abs();
        sqrt(x) => x.sqrt();
        trunc(x) => x.trunc();
        at_most(x, bound) => super::at_most(x, bound);
        at_least(x, bound) => super::at_least(x, bound);
        add_bits(x, y) => V::from_bits(x.to_bits() + y.to_bits());
        sub_bits(x, y) => V::from_bits(x.to_bits() - y.to_bits());
        bits_left(x; count) => V::from_bits(x.to_bits() << count);
        bits_right(x; count) => V::from_bits(x.to_bits() >> count);
    }

    #[inline(always)]
    fn fma(self, factor: Self, term: Self) -> Self {
        /// Emulating it takes dozens of instructions, and a copy at each use would add over 100 KB.
        #[inline(never)]
        fn emulated<S: Simd, V: SimdFloat<S>>(x: V, factor: V, term: V) -> V {
            x.mul_add_precise(factor, term)
        }
        if const { crate::registers::is_sse2::<S>() } {
            return Pack::new(each!(k => emulated(self.0[k], factor.0[k], term.0[k])));
        }
        let mut sums = each!(k => self.0[k].mul_add_precise(factor.0[k], term.0[k]));
        if K > 1 {
            crate::registers::hold(&mut sums);
        }
        Pack::new(sums)
    }

    #[inline(always)]
    fn splat(self, value: V::Element) -> Self {
        Pack::new([V::splat(self.0[0].token(), value); K])
    }

    #[inline(always)]
    fn less(self, other: Self) -> Self::Mask {
        each!(k => self.0[k].simd_lt(other.0[k]))
    }

    #[inline(always)]
    fn equals(self, other: Self) -> Self::Mask {
        each!(k => self.0[k].simd_eq(other.0[k]))
    }

    #[inline(always)]
    fn when(self, mask: Self::Mask, otherwise: Self) -> Self {
        Pack::new(each!(k => mask[k].select(self.0[k], otherwise.0[k])))
    }

    #[inline(always)]
    fn all(mask: Self::Mask) -> bool {
        let mut common = mask[0];
        for part in mask {
            common &= part;
        }
        common.all_true()
    }
}
