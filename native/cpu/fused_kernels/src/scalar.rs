//! The meaning of each op on one element.

use std::hint::select_unpredictable;

use excubecl_ir::{Binary, Compare, Lane, Unary};

/// The Rust type of a lane.
pub trait Number: Copy + PartialOrd + Default {
    /// From the low bits.
    fn from_word(word: u64) -> Self;
    fn to_word(self) -> u64;
    fn unary(self, op: Unary) -> Self;
    fn binary(self, op: Binary, other: Self) -> Self;

    #[inline(always)]
    fn compare(self, op: Compare, other: Self) -> bool {
        match op {
            Compare::Equal => self == other,
            Compare::NotEqual => self != other,
            Compare::Less => self < other,
            Compare::LessEqual => self <= other,
        }
    }
}

/// Evaluates `$body` with `$T` as the lane's type.
macro_rules! with_lane {
    ($lane:expr, $T:ident => $body:expr) => {
        $crate::scalar::with_lane!(@arms $lane, $T, $body, F32 f32, F64 f64, S32 i32, S64 i64, U32 u32, U64 u64)
    };
    (@arms $lane:expr, $T:ident, $body:expr, $($name:ident $type:ty),*) => {
        match $lane {
            $(excubecl_ir::Lane::$name => {
                type $T = $type;
                $body
            })*
        }
    };
}
pub(crate) use with_lane;

#[inline(always)]
pub fn convert(from: Lane, to: Lane, word: u64) -> u64 {
    with_lane!(from, A => with_lane!(to, B => (A::from_word(word) as B).to_word()))
}

macro_rules! floats {
    ($($type:ty: $bits:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn from_word(word: u64) -> Self {
                Self::from_bits(word as $bits)
            }

            #[inline(always)]
            fn to_word(self) -> u64 {
                self.to_bits().into()
            }

            #[inline(always)]
            fn unary(self, op: Unary) -> Self {
                match op {
                    Unary::Abs => self.abs(),
                    Unary::Negate => -self,
                    Unary::Sign => if self.abs() > 0.0 { Self::copysign(1.0, self) } else { self },
                    Unary::Ceil => self.ceil(),
                    Unary::Floor => self.floor(),
                    Unary::Round => self.round(),
                    Unary::Sqrt => self.sqrt(),
                    Unary::Rsqrt => 1.0 / self.sqrt(),
                    _ => library_unary(op, self.into()) as Self,
                }
            }

            #[inline(always)]
            fn binary(self, op: Binary, other: Self) -> Self {
                match op {
                    Binary::Add => self + other,
                    Binary::Subtract => self - other,
                    Binary::Multiply => self * other,
                    Binary::Divide => self / other,
                    Binary::Min | Binary::Max => {
                        // A choice between floats, unlike one between their bits, would be a branch.
                        let (own, others) = (self.to_bits(), other.to_bits());
                        // Equal values differ only in the sign of a zero, and -0.0 is the lesser.
                        let (wins, tie) = match op {
                            Binary::Min => (self < other, own | others),
                            _ => (self > other, own & others),
                        };
                        let winner = select_unpredictable(wins | self.is_nan(), own, others);
                        Self::from_bits(select_unpredictable(self == other, tie, winner))
                    }
                    _ => library_binary(op, self.into(), other.into()) as Self,
                }
            }
        }
    )*};
}
floats!(f32: u32, f64: u64);

/// The functions whose vector forms are partial or missing.
fn library_unary(op: Unary, x: f64) -> f64 {
    match op {
        Unary::Cbrt => x.cbrt(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Tan => x.tan(),
        Unary::Sinh => x.sinh(),
        Unary::Cosh => x.cosh(),
        Unary::Asinh => libm::asinh(x),
        Unary::Acosh => {
            if x < 1.0 {
                f64::NAN
            } else {
                libm::acosh(x)
            }
        }
        _ => unreachable!("{op:?} has no scalar form for floats"),
    }
}

fn library_binary(op: Binary, x: f64, y: f64) -> f64 {
    match op {
        Binary::Remainder => x % y,
        Binary::Pow if y == 2.0 => x * x,
        Binary::Pow => x.powf(y),
        Binary::Atan2 => x.atan2(y),
        _ => unreachable!("{op:?} of floats"),
    }
}

macro_rules! integers {
    ($($type:ty: $bits:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn from_word(word: u64) -> Self {
                word as Self
            }

            #[inline(always)]
            fn to_word(self) -> u64 {
                (self as $bits).into()
            }

            #[inline(always)]
            fn unary(self, op: Unary) -> Self {
                match op {
                    Unary::Abs => if self > 0 { self } else if Self::MIN == 0 { self } else { self.wrapping_neg() },
                    Unary::Negate => self.wrapping_neg(),
                    Unary::Sign => self.cmp(&0) as Self,
                    Unary::BitwiseNot => !self,
                    Unary::CountLeadingZeros => self.leading_zeros() as Self,
                    Unary::PopulationCount => self.count_ones() as Self,
                    _ => unreachable!("{op:?} of an integer"),
                }
            }

            #[inline(always)]
            fn binary(self, op: Binary, other: Self) -> Self {
                let shift = (other as $bits).min(Self::BITS.into()) as u32;
                match op {
                    Binary::Add => self.wrapping_add(other),
                    Binary::Subtract => self.wrapping_sub(other),
                    Binary::Multiply => self.wrapping_mul(other),
                    Binary::Divide => if other == 0 { !0 } else { self.wrapping_div(other) },
                    Binary::Remainder => if other == 0 { self } else { self.wrapping_rem(other) },
                    Binary::Pow if other.cmp(&0).is_lt() && self.unary(Unary::Abs) != 1 => 0,
                    Binary::Pow => wrapping_power(self as u64, other as u64) as Self,
                    Binary::Min => self.min(other),
                    Binary::Max => self.max(other),
                    Binary::BitwiseAnd => self & other,
                    Binary::BitwiseOr => self | other,
                    Binary::BitwiseXor => self ^ other,
                    Binary::LeftShift => self.unbounded_shl(shift),
                    Binary::RightShift => self.unbounded_shr(shift),
                    Binary::Atan2 => unreachable!("atan2 of integers"),
                }
            }
        }
    )*};
}
integers!(i32: u32, i64: u64, u32: u32, u64: u64);

fn wrapping_power(mut base: u64, mut exponent: u64) -> u64 {
    let mut power = 1u64;
    while exponent != 0 {
        power = power.wrapping_mul(if exponent & 1 == 1 { base } else { 1 });
        (base, exponent) = (base.wrapping_mul(base), exponent >> 1);
    }
    power
}
