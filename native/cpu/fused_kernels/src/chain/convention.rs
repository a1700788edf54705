//! How a chain's ops hand the accumulator to one another.
//!
//! Each op is a function that ends by calling the next, with the tile in the eight vector registers that C's calling
//! conventions give to arguments. An optimised build makes those calls jumps. In one loop around a `match`, the
//! compiler moves the accumulator to memory whenever any op is short of registers.

use fearless_simd::prelude::*;

use super::ops::{Operation, Then};
use super::tile::Width;
use super::{Linked, Place, SHORT_TILE, TILE};

/// Which tile is being worked on, and by which op. Its fields travel in registers.
#[derive(Clone, Copy)]
pub struct Cursor {
    pub op: *const Linked,
    pub places: *const Place,
    pub row: isize,
    /// In bytes.
    pub column: usize,
    pub edge: Edge,
    /// Has [`super::BUFFER_BYTES`].
    pub buffer: *mut u8,
}

/// The bytes at the start of a tile that the one before has covered, and those at its end that are past the row's.
/// A tile has at most one kind.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C)]
pub struct Edge {
    pub repeated: u32,
    pub missing: u32,
}

pub trait Convention: Simd {
    /// The function that does `O` on tiles of `N` vectors.
    fn handler<W: Width<Self>, O: Operation, const N: usize>() -> *const ();

    /// Runs ops from the cursor's on. Gives null at the end of the chain, or else the op to go on from.
    ///
    /// # Safety
    /// The ops were linked for this instruction set and `N`, and their places hold the tile.
    unsafe fn enter<const N: usize>(self, at: Cursor, tile: [Self::u8s; N]) -> *const Linked;
}

macro_rules! convention {
    ($(#[$features:meta])? impl$(<$Any:ident>)? for $Token:ty, $abi:literal, $Raw:ty $(, $proof:expr)?) => {
        const _: () = {
            convention!(@tile $(#[$features])? long, enter_long, $abi, $Raw, [$($proof)?], v0 0 v1 1 v2 2 v3 3 v4 4 v5 5 v6 6 v7 7);
            convention!(@tile $(#[$features])? short, enter_short, $abi, $Raw, [$($proof)?], v0 0 v1 1);

            impl$(<$Any: Simd>)? Convention for $Token {
                fn handler<W: Width<Self>, O: Operation, const N: usize>() -> *const () {
                    const { assert!(TILE == 8 && SHORT_TILE == 2) };
                    if const { N == TILE } { long::<Self, W, O> as *const () } else { short::<Self, W, O> as *const () }
                }

                #[inline(always)]
                unsafe fn enter<const N: usize>(self, at: Cursor, tile: [Self::u8s; N]) -> *const Linked {
                    // SAFETY: `self` proves the instruction set, and the arm passes the `N` vectors that the ops were linked for.
                    unsafe {
                        if const { N == TILE } {
                            enter_long::<Self>(at, std::mem::transmute_copy(&tile))
                        } else {
                            enter_short::<Self>(at, std::mem::transmute_copy(&tile))
                        }
                    }
                }
            }
        };
    };
    (@tile $(#[$features:meta])? $handler:ident, $enter:ident, $abi:literal, $Raw:ty, [$($proof:expr)?], $($v:ident $k:tt)*) => {
        $(#[$features])?
        #[allow(improper_ctypes_definitions, reason = "only Rust calls it")]
        unsafe extern $abi fn $handler<S: Simd, W: Width<S>, O: Operation>(
            op: *const Linked,
            places: *const Place,
            row: isize,
            column: usize,
            edge: Edge,
            buffer: *mut u8,
            $($v: $Raw,)*
        ) -> *const Linked {
            // Safe to call only if the features above are all those of the token.
            $(let _ = $proof;)?
            let at = Cursor { op, places, row, column, edge, buffer };
            // SAFETY: this op was linked for the set and the tile, which its places hold. Vectors of one instruction set
            // have one size, and any bits are valid.
            unsafe {
                let mut tile: [W::Unsigned; [$($k),*].len()] = std::mem::transmute_copy(&[$($v),*]);
                O::apply::<S, W, _>(tile[0].token(), at, &mut tile);
                match O::THEN {
                    Then::Next => $enter::<S>(Cursor { op: op.add(1), ..at }, std::mem::transmute_copy(&tile)),
                    Then::Pause => op.add(1),
                    Then::End => std::ptr::null(),
                }
            }
        }

        $(#[$features])?
        #[inline]
        #[allow(improper_ctypes_definitions, clippy::extra_unused_type_parameters, reason = "some vectors depend on it")]
        unsafe fn $enter<S: Simd>(at: Cursor, tile: [$Raw; [$($k),*].len()]) -> *const Linked {
            let Cursor { op, places, row, column, edge, buffer } = at;
            // SAFETY: the op was linked with a handler of this signature.
            unsafe {
                let code: unsafe extern $abi fn(*const Linked, *const Place, isize, usize, Edge, *mut u8, $($v: $Raw),*) -> *const Linked =
                    std::mem::transmute((*op).code);
                code(op, places, row, column, edge, buffer, $(tile[$k]),*)
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m128i, __m256i, __m512i};

    use fearless_simd::{Avx2, Avx512, Sse2};

    use super::*;

    convention! { impl for Sse2, "sysv64-unwind", __m128i }
    convention! {
        #[target_feature(enable = "avx2,bmi1,bmi2,cmpxchg16b,f16c,fma,fxsr,lzcnt,movbe,popcnt,xsave")]
        impl for Avx2, "sysv64-unwind", __m256i, Avx2::assume_supported()
    }
    convention! {
        #[target_feature(enable = "adx,aes,avx512bitalg,avx512bw,avx512cd,avx512dq,avx512f,avx512ifma,avx512vbmi,avx512vbmi2,avx512vl,avx512vnni,avx512vpopcntdq,bmi1,bmi2,cmpxchg16b,fma,fxsr,gfni,lzcnt,movbe,pclmulqdq,popcnt,rdrand,rdseed,sha,vaes,vpclmulqdq,xsave,xsavec,xsaveopt,xsaves")]
        impl for Avx512, "sysv64-unwind", __m512i, Avx512::assume_supported()
    }
}

#[cfg(target_arch = "aarch64")]
convention! { impl<Any> for Any, "C-unwind", std::arch::aarch64::uint8x16_t }

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
convention! { impl<Any> for Any, "Rust", S::u8s }
