//! A chain's loads, stores and roundings of elements that are narrower than its lanes.

use excubecl_host::encode_bf16;
use fearless_simd::prelude::*;

use super::convention::Cursor;
use super::tile::{Width, unrolled};
use crate::scalar::Number;

/// An element that a 32-bit lane holds.
pub trait Narrow: Copy {
    fn widen(self) -> u32;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Narrow for $type {
            #[inline(always)]
            fn widen(self) -> u32 {
                self as u32
            }
        }
    )*};
}
integers!(u8, i8, u16, i16);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Bf16(u16);

impl Narrow for Bf16 {
    #[inline(always)]
    fn widen(self) -> u32 {
        u32::from(self.0) << 16
    }
}

/// For 32-bit lanes.
///
/// # Safety
/// The op's first place holds the tile's elements.
#[inline(always)]
pub unsafe fn load<S: Simd, W: Width<S>, T: Narrow, const N: usize>(simd: S, at: Cursor, tile: &mut [W::Unsigned; N]) {
    // SAFETY: the place holds an element for each lane of the tile, from the column's on.
    unsafe {
        let (source, lanes) = (at.row_start(0).cast::<T>().add(at.column / 4), W::Unsigned::LEN);
        unrolled!(k => tile[k] = W::Unsigned::from_fn(
            simd,
            #[inline(always)]
            |lane| Number::from_word(source.add(k * lanes + lane).read().widen().into()),
        ))
    }
}

/// Bytes or bf16, from 32-bit lanes.
///
/// # Safety
/// The op's first place holds the row.
#[inline(always)]
pub unsafe fn store<S: Simd, W: Width<S>, T: Narrow, const N: usize>(simd: S, at: Cursor, tile: &[W::Unsigned; N]) {
    let mut lanes = [S::u32s::splat(simd, 0); N];
    unrolled!(k => lanes[k] = tile[k].bitcast());
    if size_of::<T>() == 2 {
        unrolled!(k => lanes[k] = S::u32s::from_fn(simd, #[inline(always)] |lane| encode_bf16(f32::from_bits(lanes[k][lane])).into()));
    }
    unrolled!(k => if k < N / 2 { lanes[k] = low_halves::<S, S::u32s>(lanes[2 * k], lanes[2 * k + 1]) });
    if size_of::<T>() == 1 {
        unrolled!(k => if k < N.div_ceil(4) { lanes[k] = low_halves::<S, S::u16s>(lanes[2 * k].bitcast(), lanes[2 * k + 1].bitcast()).bitcast() });
    }
    // SAFETY: the first vectors now hold an element for each lane.
    unsafe { write::<T, _, N>(at, 4, &lanes) }
}

/// Bytes or halves, from 16-bit lanes.
///
/// # Safety
/// The op's first place holds the row.
#[inline(always)]
pub unsafe fn store_halves<S: Simd, W: Width<S>, T: Narrow, const N: usize>(at: Cursor, tile: &[W::Unsigned; N]) {
    let mut lanes = [tile[0].bitcast::<S::u16s>(); N];
    unrolled!(k => lanes[k] = tile[k].bitcast());
    if size_of::<T>() == 1 {
        unrolled!(k => if k < N / 2 { lanes[k] = low_halves::<S, S::u16s>(lanes[2 * k], lanes[2 * k + 1]) });
    }
    // SAFETY: the first vectors now hold an element for each lane.
    unsafe { write::<T, _, N>(at, 2, &lanes) }
}

/// The low half of each lane of two vectors, in one.
#[inline(always)]
fn low_halves<S: Simd, V>(a: V, b: V) -> V
where
    V: SimdNarrow<S, ByteVector = S::u8s, Narrowed: SimdBase<S, ByteVector = S::u8s>>,
{
    // AVX-512 has one permute for it, but narrows in three instructions.
    if const { size_of::<V>() == 64 } {
        a.bitcast::<V::Narrowed>().unzip_low(b.bitcast::<V::Narrowed>())
    } else {
        a.narrow(b)
    }
    .bitcast()
}

/// Writes what is inside the row, of the elements that begin `packed`: one for each lane of `width` bytes in a tile.
#[inline(always)]
unsafe fn write<T: Copy, V, const N: usize>(at: Cursor, width: usize, packed: &[V; N]) {
    // SAFETY: a tile that passes the row's end goes to the buffer, and only what is inside goes on to the row.
    unsafe {
        let (row, len) = (at.row_start(0).cast::<T>().add(at.column / width), size_of_val(packed) / width);
        let target = if at.edge.missing == 0 { row } else { at.buffer.cast() };
        target.copy_from_nonoverlapping(packed.as_ptr().cast(), len);
        if at.edge.missing > 0 {
            std::hint::cold_path();
            for lane in 0..len - at.edge.missing as usize / width {
                // Volatile, so that the loop does not become a call.
                row.add(lane).write(target.add(lane).read_volatile());
            }
        }
    }
}

/// An operand of unsigned bytes, for a tile of 16-bit lanes.
#[derive(Clone, Copy)]
pub struct ByteOperand(*const u8);

impl ByteOperand {
    /// # Safety
    /// The op names a place there.
    #[inline(always)]
    pub unsafe fn of(at: Cursor, operand: usize) -> ByteOperand {
        // SAFETY: the operand is the offset of a place that an earlier step has set.
        ByteOperand(unsafe { at.row_start(operand) }.wrapping_add(at.column / 2))
    }

    /// # Safety
    /// The place holds the tile's elements.
    #[inline(always)]
    pub unsafe fn get<S: Simd>(self, simd: S, index: usize) -> S::u16s {
        S::u16s::from_fn(
            simd,
            #[inline(always)]
            // SAFETY: the place holds a byte for each lane of the tile.
            |lane| unsafe { self.0.add(index * S::u16s::LEN + lane).read() }.into(),
        )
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
