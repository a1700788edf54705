//! Copies a plane whose source is contiguous down its rows, and whose target is contiguous along its columns.

use fearless_simd::prelude::*;
use fearless_simd::{u8x16, u16x8, u32x4, u64x2};

use super::plane::Plane;

/// An unsigned integer that stands for any element of its size.
pub trait Element: Copy {
    /// Sixteen bytes of them. Wider vectors shuffle slowly across their halves.
    type Block<S: Simd>: SimdBase<S>;
}

macro_rules! elements {
    ($($type:ty: $block:ident),*) => {$(
        impl Element for $type {
            type Block<S: Simd> = $block<S>;
        }
    )*};
}
elements!(u8: u8x16, u16: u16x8, u32: u32x4, u64: u64x2);

/// Gives false, having done nothing, if the plane is too thin.
#[inline(always)]
pub unsafe fn transpose<S: Simd, T: Element>(_simd: S, plane: Plane) -> bool {
    let Plane { rows, columns, .. } = plane;
    let step = size_of::<T>() as isize;
    let source_is_dense = columns.from == rows.len as isize * step;
    let target_is_dense = rows.to == columns.len as isize * step;
    // SAFETY: each way covers the same plane, and the blocks' vectors need the token's instructions.
    unsafe {
        match (rows.len, columns.len) {
            (2, _) if source_is_dense => deinterleave::<T, 2>(plane),
            (3, _) if source_is_dense => deinterleave::<T, 3>(plane),
            (4, _) if source_is_dense && step < 4 => deinterleave::<T, 4>(plane),
            (_, 2) if target_is_dense => interleave::<T, 2>(plane),
            (_, 3) if target_is_dense => interleave::<T, 3>(plane),
            (_, 4) if target_is_dense && step < 4 => interleave::<T, 4>(plane),
            (_, 6) if target_is_dense && step == 1 => interleave::<T, 6>(plane),
            (rows, columns) if rows.min(columns) < T::Block::<S>::LEN => return false,
            _ => match size_of::<T>() {
                1 => in_squares::<S, T::Block<S>, 16>(plane),
                2 => in_squares::<S, T::Block<S>, 8>(plane),
                4 => in_squares::<S, T::Block<S>, 4>(plane),
                _ => in_squares::<S, T::Block<S>, 2>(plane),
            },
        }
    }
    true
}

/// Squares at the edges overlap their neighbours.
#[inline(always)]
unsafe fn in_squares<S: Simd, V: SimdBase<S>, const N: usize>(plane: Plane) {
    // A band of the source's lines is finished while they are in cache, and fills whole lines of the target.
    let band = 4 * N;
    let (last_row, last_column) = (plane.rows.len - N, plane.columns.len - N);
    for first in (0..plane.columns.len).step_by(band) {
        let end = (first + band).min(plane.columns.len);
        let mut row = 0;
        while row < plane.rows.len {
            let mut column = first;
            while column < end {
                let (from, to) = plane.at(row.min(last_row), column.min(last_column));
                // SAFETY: the square is inside the plane.
                unsafe { square::<S, V, N>(from, plane.columns.from, to, plane.rows.to) };
                column += N;
            }
            row += N;
        }
    }
}

#[inline(always)]
unsafe fn square<S: Simd, V: SimdBase<S>, const N: usize>(
    from: *const u8,
    from_stride: isize,
    to: *mut u8,
    to_stride: isize,
) {
    // SAFETY: the square is inside the plane, so each side has `N` lines of a vector each.
    unsafe {
        let mut vectors = [from.cast::<V>().read_unaligned(); N];
        for (at, vector) in vectors.iter_mut().enumerate() {
            *vector = from.offset(at as isize * from_stride).cast::<V>().read_unaligned();
        }
        for _ in 0..N.ilog2() {
            let before = vectors;
            for at in 0..N / 2 {
                (vectors[2 * at], vectors[2 * at + 1]) = before[at].interleave(before[at + N / 2]);
            }
        }
        for (at, &vector) in vectors.iter().enumerate() {
            to.offset(at as isize * to_stride).cast::<V>().write_unaligned(vector);
        }
    }
}

/// The compiler vectorises this for a constant count of channels.
#[inline(always)]
unsafe fn deinterleave<T: Copy, const CHANNELS: usize>(plane: Plane) {
    for column in 0..plane.columns.len {
        for channel in 0..CHANNELS {
            // SAFETY: the element is in the plane.
            unsafe {
                let value = *plane.from.cast::<T>().add(column * CHANNELS + channel);
                *plane.to.offset(channel as isize * plane.rows.to).cast::<T>().add(column) = value;
            }
        }
    }
}

#[inline(always)]
unsafe fn interleave<T: Copy, const CHANNELS: usize>(plane: Plane) {
    for row in 0..plane.rows.len {
        for channel in 0..CHANNELS {
            // SAFETY: the element is in the plane.
            unsafe {
                let value = *plane.from.offset(channel as isize * plane.columns.from).cast::<T>().add(row);
                *plane.to.cast::<T>().add(row * CHANNELS + channel) = value;
            }
        }
    }
}
