//! Runs of elements, from how they are stored to the lane that they are computed in, and back.

use excubecl_ir::DType;
use fearless_simd::Level;
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::dispatch;

/// Reads `len` elements that lie `stride` elements apart, and writes them side by side in `dtype`'s lane.
///
/// # Safety
/// Both runs are in bounds and aligned to their elements, and they do not overlap.
pub unsafe fn widen(level: Level, dtype: DType, source: *const u8, stride: isize, lanes: *mut u8, len: usize) {
    let run = Run { from: source, from_stride: stride, to: lanes, to_stride: 1, len };
    // SAFETY: each arm reads the type's size and writes its lane's.
    unsafe {
        match dtype {
            DType::F32 | DType::S32 | DType::U32 => run.map(level, |bits: u32| bits),
            DType::F64 | DType::S64 | DType::U64 => run.map(level, |bits: u64| bits),
            DType::U8 | DType::U4 | DType::U2 => run.map(level, |value: u8| u32::from(value)),
            DType::S8 | DType::S4 | DType::S2 => run.map(level, |value: i8| i32::from(value)),
            DType::U16 => run.map(level, |value: u16| u32::from(value)),
            DType::S16 => run.map(level, |value: i16| i32::from(value)),
            DType::BF16 => run.map(level, |bits: u16| u32::from(bits) << 16),
            DType::F16 if stride == 1 => widen_halves(level, source.cast(), lanes.cast(), len),
            DType::F16 => run.map(level, |bits: u16| decode_half(bits.into())),
            DType::F8E5M2 => run.map(level, |bits: u8| decode_half(u32::from(bits) << 8)),
            DType::F8E4M3 => run.map_one_by_one(|bits: u8| dtype.decode(bits.into())),
        }
    }
}

/// The inverse of [`widen`]. A float rounds to nearest even, and an integer keeps its low bits.
///
/// # Safety
/// As for [`widen`].
pub unsafe fn narrow(level: Level, dtype: DType, lanes: *const u8, target: *mut u8, stride: isize, len: usize) {
    let run = Run { from: lanes, from_stride: 1, to: target, to_stride: stride, len };
    // SAFETY: each arm reads the lane's size and writes the type's.
    unsafe {
        match dtype {
            DType::F32 | DType::S32 | DType::U32 => run.map(level, |bits: u32| bits),
            DType::F64 | DType::S64 | DType::U64 => run.map(level, |bits: u64| bits),
            DType::U8 | DType::U4 | DType::U2 | DType::S8 | DType::S4 | DType::S2 => {
                run.map(level, |value: u32| value as u8)
            }
            DType::U16 | DType::S16 => run.map(level, |value: u32| value as u16),
            DType::BF16 => run.map(level, encode_bf16),
            DType::F16 if stride == 1 => narrow_halves(level, lanes.cast(), target.cast(), len),
            DType::F16 => run.map_one_by_one(f16::from_f32),
            DType::F8E5M2 | DType::F8E4M3 => run.map_one_by_one(|value: f32| dtype.encode(value) as u8),
        }
    }
}

#[derive(Clone, Copy)]
struct Run {
    from: *const u8,
    from_stride: isize,
    to: *mut u8,
    to_stride: isize,
    len: usize,
}

impl Run {
    /// Gives the strides that can be vectorised loops of their own.
    #[inline(always)]
    unsafe fn map<A: Copy, B: Copy>(self, level: Level, convert: impl Fn(A) -> B + Copy) {
        // SAFETY: every arm walks the two runs, which are valid for their length and strides.
        unsafe {
            dispatch!(level, _simd => match (self.from_stride, self.to_stride) {
                (1, 1) => Run { from_stride: 1, to_stride: 1, ..self }.map_one_by_one(convert),
                (0, 1) => Run { from_stride: 0, to_stride: 1, ..self }.map_one_by_one(convert),
                (-1, 1) => Run { from_stride: -1, to_stride: 1, ..self }.map_one_by_one(convert),
                (2, 1) => Run { from_stride: 2, to_stride: 1, ..self }.map_one_by_one(convert),
                _ => self.map_one_by_one(convert),
            })
        }
    }

    #[inline(always)]
    unsafe fn map_one_by_one<A: Copy, B: Copy>(self, convert: impl Fn(A) -> B) {
        let (from, to) = (self.from.cast::<A>(), self.to.cast::<B>());
        for at in 0..self.len as isize {
            // SAFETY: `at` is below the length of both runs.
            unsafe { *to.offset(at * self.to_stride) = convert(*from.offset(at * self.from_stride)) }
        }
    }
}

/// Without branches, so that it vectorises.
#[inline(always)]
fn decode_half(bits: u32) -> f32 {
    let magnitude = bits & 0x7fff;
    let normal = (magnitude << 13) + if magnitude >= 0x7c00 { 224 << 23 } else { 112 << 23 };
    let subnormal = (magnitude as i32 as f32 / (1 << 24) as f32).to_bits();
    f32::from_bits((bits & 0x8000) << 16 | if magnitude < 0x400 { subnormal } else { normal })
}

#[inline(always)]
pub fn encode_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    ((if value.is_nan() { bits | 0x40_0000 } else { rounded }) >> 16) as u16
}

unsafe fn widen_halves(level: Level, halves: *const f16, lanes: *mut f32, len: usize) {
    // SAFETY: the loop stays inside both runs, and AVX2 here includes F16C.
    unsafe {
        let done = in_vectors(
            level,
            len,
            #[inline(always)]
            |_at| {
                #[cfg(target_arch = "x86_64")]
                {
                    use std::arch::x86_64::*;
                    _mm256_storeu_ps(lanes.add(_at), _mm256_cvtph_ps(_mm_loadu_si128(halves.add(_at).cast())));
                }
            },
        );
        let rest = std::slice::from_raw_parts(halves.add(done), len - done);
        rest.convert_to_f32_slice(std::slice::from_raw_parts_mut(lanes.add(done), len - done));
    }
}

unsafe fn narrow_halves(level: Level, lanes: *const f32, halves: *mut f16, len: usize) {
    // SAFETY: as in `widen_halves`.
    unsafe {
        let done = in_vectors(
            level,
            len,
            #[inline(always)]
            |_at| {
                #[cfg(target_arch = "x86_64")]
                {
                    use std::arch::x86_64::*;
                    let rounded = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_loadu_ps(lanes.add(_at)));
                    _mm_storeu_si128(halves.add(_at).cast(), rounded);
                }
            },
        );
        let rest = std::slice::from_raw_parts_mut(halves.add(done), len - done);
        rest.convert_from_f32_slice(std::slice::from_raw_parts(lanes.add(done), len - done));
    }
}

/// With AVX2, calls `convert` at the start of each whole group of eight, and says how many elements that
/// covered. The `half` crate uses the same instructions, but through a call for each group.
#[inline(always)]
fn in_vectors(_level: Level, _len: usize, _convert: impl Fn(usize)) -> usize {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = _level.as_avx2() {
        fearless_simd::Simd::vectorize(
            avx2,
            #[inline(always)]
            || {
                for group in 0.._len / 8 {
                    _convert(group * 8)
                }
            },
        );
        return _len / 8 * 8;
    }
    0
}
