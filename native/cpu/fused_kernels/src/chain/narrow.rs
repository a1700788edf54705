//! A chain's loads, stores and roundings of elements that are narrower than its 32-bit lanes.

use excubecl_host::encode_bf16;
use fearless_simd::prelude::*;

use super::convention::Cursor;
use super::ops::{Width, unrolled};
use crate::scalar::Number;

/// Bytes, or the bits of a bf16.
pub trait Narrow: Copy {
    fn widen(self) -> u32;
}

impl Narrow for u8 {
    #[inline(always)]
    fn widen(self) -> u32 {
        self.into()
    }
}

impl Narrow for i8 {
    #[inline(always)]
    fn widen(self) -> u32 {
        self as u32
    }
}

impl Narrow for u16 {
    #[inline(always)]
    fn widen(self) -> u32 {
        u32::from(self) << 16
    }
}

/// # Safety
/// The op's first place holds the tile's elements.
#[inline(always)]
pub unsafe fn load<S: Simd, W: Width<S>, T: Narrow, const N: usize>(simd: S, at: Cursor, tile: &mut [W::Unsigned; N]) {
    if const { size_of::<W>() == 4 } {
        // SAFETY: the caller's promise.
        unsafe {
            let (source, lanes) = (at.row_start(0).cast::<T>().add(at.column / 4), W::Unsigned::LEN);
            unrolled!(k => tile[k] = W::Unsigned::from_fn(
                simd,
                #[inline(always)]
                |lane| Number::from_word(source.add(k * lanes + lane).read().widen().into()),
            ))
        }
    }
}

/// Writes only what is inside the row.
///
/// # Safety
/// The op's first place holds the row.
#[inline(always)]
pub unsafe fn store<S: Simd, W: Width<S>, T: Narrow, const N: usize>(simd: S, at: Cursor, tile: &[W::Unsigned; N]) {
    if const { size_of::<W>() != 4 } {
        return;
    }
    let mut lanes = [S::u32s::splat(simd, 0); N];
    unrolled!(k => lanes[k] = tile[k].bitcast());
    if size_of::<T>() == 2 {
        unrolled!(k => lanes[k] = S::u32s::from_fn(simd, #[inline(always)] |lane| encode_bf16(f32::from_bits(lanes[k][lane])).into()));
    }
    unrolled!(k => if k < N / 2 { lanes[k] = lanes[2 * k].narrow(lanes[2 * k + 1]).bitcast() });
    if size_of::<T>() == 1 {
        unrolled!(k => if k < N.div_ceil(4) { lanes[k] = lanes[2 * k].bitcast::<S::u16s>().narrow(lanes[2 * k + 1].bitcast()).bitcast() });
    }
    // SAFETY: the caller's promise, and the buffer holds a tile.
    unsafe {
        let (row, len) = (at.row_start(0).cast::<T>().add(at.column / 4), N * S::u32s::LEN);
        let target = if at.edge.missing == 0 { row } else { at.buffer.cast() };
        target.copy_from_nonoverlapping(lanes.as_ptr().cast(), len);
        if at.edge.missing > 0 {
            std::hint::cold_path();
            for lane in 0..len - at.edge.missing as usize / 4 {
                // Volatile, so that the loop does not become a call.
                row.add(lane).write(target.add(lane).read_volatile());
            }
        }
    }
}

/// The nearest bf16 to each f32, with ties to even.
#[inline(always)]
pub fn round_to_bf16<S: Simd, W: Width<S>>(x: W::Float) -> W::Unsigned {
    let (simd, bits) = (x.token(), x.bitcast::<W::Unsigned>());
    let carried = bits + word::<S, W>(simd, 0x7fff) + ((bits >> 16) & word::<S, W>(simd, 1));
    x.is_nan().select(bits | word::<S, W>(simd, 0x40_0000), carried) & word::<S, W>(simd, 0xffff_0000)
}

/// The nearest f16 to each f32, with ties to even.
#[inline(always)]
pub fn round_to_f16<S: Simd, W: Width<S>>(x: W::Float) -> W::Float {
    let (simd, size) = (x.token(), x.abs());
    let exponent = size.bitcast::<W::Unsigned>() & word::<S, W>(simd, 0x7f80_0000);
    let exponent = exponent.max(power_of_two::<S, W>(simd, -14)).min(power_of_two::<S, W>(simd, 15));
    // Adding a number 2^13 times as large pushes out the 13 bits that an f16 lacks.
    let large: W::Float = (exponent + word::<S, W>(simd, 13 << 23)).bitcast();
    let rounded = (size + large) - large;
    // Only what is too large for an f16 overflows on the way up.
    let raised = rounded * power_of_two::<S, W>(simd, 112).bitcast::<W::Float>();
    (raised * power_of_two::<S, W>(simd, -112).bitcast::<W::Float>()).copysign(x)
}

#[inline(always)]
fn word<S: Simd, W: Width<S>>(simd: S, bits: u64) -> W::Unsigned {
    W::Unsigned::splat(simd, Number::from_word(bits))
}

/// The bits of an f32.
#[inline(always)]
fn power_of_two<S: Simd, W: Width<S>>(simd: S, exponent: i64) -> W::Unsigned {
    word::<S, W>(simd, ((127 + exponent) as u64) << 23)
}
