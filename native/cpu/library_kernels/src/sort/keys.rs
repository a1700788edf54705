//! Unsigned keys that order as elements do, so that every type of one width shares its code.

use std::ops::{BitAnd, BitOr, BitXor, Not};

use bytemuck::Pod;
use excubecl_ir::DType;

/// The bits of an element, which is also the type of its key.
pub trait Bits:
    Pod
    + Ord
    + Send
    + Sync
    + Into<u64>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
    + Not<Output = Self>
{
    const ZERO: Self;
    const SIGN: Self;
    fn truncated(bits: u64) -> Self;
    fn wrapping_sub(self, other: Self) -> Self;
}

macro_rules! bits {
    ($($bits:ty),*) => {$(
        impl Bits for $bits {
            const ZERO: Self = 0;
            const SIGN: Self = 1 << (Self::BITS - 1);

            #[inline(always)]
            fn truncated(bits: u64) -> Self {
                bits as Self
            }

            #[inline(always)]
            fn wrapping_sub(self, other: Self) -> Self {
                self.wrapping_sub(other)
            }
        }
    )*};
}

bits!(u8, u16, u32, u64);

/// Maps elements to keys that rise in the wanted order. Both zeros share a key, and so do all NaNs.
#[derive(Clone, Copy)]
pub struct Keys<B> {
    /// For a float, the greatest magnitude that is not a NaN.
    greatest_magnitude: Option<B>,
    flip: B,
}

impl<B: Bits> Keys<B> {
    pub fn new(dtype: DType, descending: bool) -> Self {
        let greatest_magnitude = dtype.is_float().then(|| match dtype {
            DType::F64 => B::truncated(f64::INFINITY.to_bits()),
            _ => B::truncated(dtype.encode(f32::INFINITY).into()),
        });
        let sign = if dtype.is_signed_integer() { B::SIGN } else { B::ZERO };
        Keys { greatest_magnitude, flip: if descending { !sign } else { sign } }
    }

    #[inline(always)]
    pub fn key(self, element: B) -> B {
        let Some(greatest) = self.greatest_magnitude else { return element ^ self.flip };
        let magnitude = element & !B::SIGN;
        let key = if element >= B::SIGN { B::SIGN.wrapping_sub(magnitude) } else { B::SIGN | magnitude };
        (if magnitude > greatest { !B::ZERO } else { key }) ^ self.flip
    }

    /// An element that has this key.
    #[inline(always)]
    pub fn element(self, key: B) -> B {
        let key = key ^ self.flip;
        match self.greatest_magnitude {
            None => key,
            Some(_) if key >= B::SIGN => key ^ B::SIGN,
            Some(_) => B::SIGN.wrapping_sub(key) | B::SIGN,
        }
    }

    /// The keys that stand for more than one element.
    pub fn shared(self) -> impl Iterator<Item = B> {
        self.greatest_magnitude.into_iter().flat_map(move |_| [B::SIGN ^ self.flip, !self.flip])
    }
}
