//! A tile's vectors, and how they move between a chain's places and registers.

use fearless_simd::prelude::*;

use super::TILE_BYTES;
use super::convention::{Cursor, Edge};
use crate::math::Float;
use crate::scalar::Number;

/// The vector types of one width. A chain of 16-bit lanes runs as one of 32 bits, whose words it sees as halves.
pub trait Width<S: Simd> {
    type Mask: SimdMask<S> + Select<Self::Float> + Select<Self::Unsigned>;
    type Float: SimdFloat<S, Element: Float, Mask = Self::Mask, ByteVector = S::u8s>
        + SimdCvtFloat<Self::Signed>
        + SimdCvtFloat<Self::Unsigned>;
    type Signed: SimdInt<S, Mask = Self::Mask, ByteVector = S::u8s> + SimdCvtTruncate<Self::Float>;
    type Unsigned: SimdInt<S, Element: Number, Mask = Self::Mask, ByteVector = S::u8s> + SimdCvtTruncate<Self::Float>;
    type Half: SimdInt<S, ByteVector = S::u8s>;
}

impl<S: Simd> Width<S> for u32 {
    type Mask = S::mask32s;
    type Float = S::f32s;
    type Signed = S::i32s;
    type Unsigned = S::u32s;
    type Half = S::i16s;
}

impl<S: Simd> Width<S> for u64 {
    type Mask = S::mask64s;
    type Float = S::f64s;
    type Signed = S::i64s;
    type Unsigned = S::u64s;
    type Half = S::i16s;
}

/// A tile of clear bits, one of set bits and one of clear bits. A window on it masks either end of a tile.
static EDGES: [u8; 3 * TILE_BYTES] = {
    let (mut edges, mut at) = ([0; 3 * TILE_BYTES], TILE_BYTES);
    while at < 2 * TILE_BYTES {
        edges[at] = !0;
        at += 1;
    }
    edges
};

pub type Word<S, W> = <<W as Width<S>>::Unsigned as SimdBase<S>>::Element;

/// A loop that the compiler chose not to unroll would put the accumulator in memory.
macro_rules! unrolled {
    ($k:ident => $body:expr) => {
        unrolled!($k => $body, 0 1 2 3 4 5 6 7)
    };
    ($k:ident => $body:expr, $($at:literal)*) => {{
        $(if const { $at < N } {
            let $k = $at;
            $body;
        })*
    }};
}

pub(super) use unrolled;

/// A tile in memory, or one scalar for all of it.
pub struct Operand<V> {
    vectors: *const V,
    scalar: Option<V>,
}

impl<V: Copy> Operand<V> {
    #[inline(always)]
    pub unsafe fn get(&self, index: usize) -> V {
        match self.scalar {
            Some(scalar) => scalar,
            // SAFETY: `index` is within the tile, which the place holds.
            None => unsafe { self.vectors.add(index).read_unaligned() },
        }
    }
}

/// Each of these needs the op's operands to be offsets into the machine's places, which earlier steps have set.
impl Cursor {
    #[inline(always)]
    pub unsafe fn row_start(self, operand: usize) -> *mut u8 {
        // SAFETY: the operand is the offset of a place that has been set.
        let place = unsafe { &*self.places.byte_add((*self.op).operands[operand] as usize) };
        place.start.wrapping_offset(self.row * place.row_stride)
    }

    #[inline(always)]
    pub unsafe fn tile_at<V>(self, place: u32) -> *mut V {
        // SAFETY: `place` is the offset of one that has been set.
        let place = unsafe { &*self.places.byte_add(place as usize) };
        place.start.wrapping_offset(self.row * place.row_stride).wrapping_add(self.column & place.column_mask).cast()
    }

    #[inline(always)]
    pub unsafe fn tile<V>(self, operand: usize) -> *mut V {
        // SAFETY: the cursor's op is alive, and its operand is the offset of a place.
        unsafe { self.tile_at((*self.op).operands[operand]) }
    }

    #[inline(always)]
    pub unsafe fn word<S: Simd, W: Width<S>>(self, operand: usize) -> Word<S, W> {
        // SAFETY: a scalar's place holds an aligned word for each row.
        unsafe { self.row_start(operand).cast::<Word<S, W>>().read() }
    }

    /// `scalars` has a bit for each operand that is one.
    #[inline(always)]
    pub unsafe fn operand<S: Simd, W: Width<S>>(self, simd: S, index: usize, scalars: u8) -> Operand<W::Unsigned> {
        // SAFETY: the operand has a place, which is read as a word only if it is a scalar.
        unsafe {
            let scalar =
                if scalars >> index & 1 == 1 { Some(W::Unsigned::splat(simd, self.word::<S, W>(index))) } else { None };
            Operand { vectors: self.tile(index), scalar }
        }
    }

    /// The count and the mask that make a shift by the width or more give 0.
    #[inline(always)]
    pub unsafe fn shift<S: Simd, W: Width<S>>(self, simd: S, operand: usize) -> (u32, W::Unsigned) {
        // SAFETY: the count is a scalar, so its place holds a word.
        let (count, width) = (unsafe { self.word::<S, W>(operand) }.to_word(), 8 * size_of::<W>() as u64);
        (count.min(width - 1) as u32, W::Unsigned::splat(simd, Number::from_word(if count < width { !0 } else { 0 })))
    }
}

impl Edge {
    /// A tile with set bits in the elements that count.
    #[inline(always)]
    pub fn mask<V, const N: usize>(self) -> *const V {
        let past = size_of::<[V; N]>() - self.missing as usize;
        let start = if self.repeated > 0 { TILE_BYTES - self.repeated as usize } else { 2 * TILE_BYTES - past };
        EDGES.as_ptr().wrapping_add(start).cast()
    }
}

#[inline(always)]
pub unsafe fn load<V, const N: usize>(source: *const V, tile: &mut [V; N]) {
    // SAFETY: the source holds `N` vectors, and need not be aligned.
    unrolled!(k => tile[k] = unsafe { source.add(k).read_unaligned() })
}

#[inline(always)]
pub unsafe fn store<V: Copy, const N: usize>(tile: &[V; N], target: *mut V) {
    // SAFETY: the target holds `N` vectors, and need not be aligned.
    unrolled!(k => unsafe { target.add(k).write_unaligned(tile[k]) })
}

/// Writes only what is inside the row.
#[inline(always)]
pub unsafe fn store_inside<S: Simd, W: Width<S>, const N: usize>(at: Cursor, tile: &[W::Unsigned; N]) {
    // SAFETY: only the bytes before the edge go to the row. The rest go to the buffer, which holds a tile.
    unsafe {
        let target = at.tile::<W::Unsigned>(0);
        if at.edge.missing == 0 {
            return store(tile, target);
        }
        std::hint::cold_path();
        let len = (size_of_val(tile) - at.edge.missing as usize) / size_of::<W>();
        let whole = len / W::Unsigned::LEN;
        unrolled!(k => if k < whole { target } else { at.buffer.cast() }.add(k).write_unaligned(tile[k]));
        for word in whole * W::Unsigned::LEN..len {
            // Volatile, so that the loop does not become a call.
            target.cast::<Word<S, W>>().add(word).write(at.buffer.cast::<Word<S, W>>().add(word).read_volatile());
        }
    }
}
