//! Copies a block of an operand as bf16, rounded to nearest even, on a processor that multiplies pairs of those.
//!
//! Every element goes through the same instruction, which takes a subnormal as zero.

use std::arch::asm;
use std::arch::x86_64::{__m512, __m512i, _mm512_permutexvar_epi16};

use fearless_simd::prelude::*;

use crate::gather::{Source, is_run};
use crate::pairs::Halves;
use crate::stored::{Loop, Stored};
use crate::terms::recast;
use crate::tile::Panels;
use crate::vector::{MAX_LANES as LANES, panel_vectors};

/// The elements at `rows[i] + j * stride`, as halves.
pub struct ToHalves<'a> {
    pub from: *const u8,
    pub rows: &'a [isize],
    pub stride: isize,
    pub to: Halves,
}

impl Loop<f32> for ToHalves<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd, E: Stored<f32>>(&self, simd: S) {
        assert!(S::f32s::LEN == LANES, "only AVX-512 rounds");
        let ToHalves { from, rows, stride, to: Halves { start, columns, step, .. } } = *self;
        for (row, &offset) in rows.iter().enumerate() {
            // SAFETY: each column is an element of the source, and has its place in the row.
            unsafe {
                let (from, to) = (from.cast::<E>().wrapping_offset(offset), start.add(row * step));
                if stride == 1 && columns >= LANES {
                    let (last, mut at) = (columns - LANES, 0);
                    while at + LANES <= last {
                        let halves = round::<S>(E::load(simd, from.add(at)), E::load(simd, from.add(at + LANES)));
                        to.add(at).cast::<[u16; 2 * LANES]>().write(halves);
                        at += 2 * LANES;
                    }
                    if at < columns {
                        let at = at.min(last);
                        let halves = round::<S>(E::load(simd, from.add(at)), E::load(simd, from.add(last)));
                        to.add(at).copy_from_nonoverlapping(halves.as_ptr(), LANES);
                        to.add(last).copy_from_nonoverlapping(halves[LANES..].as_ptr(), LANES);
                    }
                    continue;
                }
                for at in (0..columns).step_by(LANES) {
                    let len = LANES.min(columns - at);
                    let vector = by_lanes::<S, E>(simd, from, (at..at + len).map(|at| at as isize * stride));
                    to.add(at).copy_from_nonoverlapping(round::<S>(vector, vector).as_ptr(), len);
                }
            }
        }
    }
}

/// A row of pairs from every two rows, with zeros after an odd last one, and in the lanes past the last column.
pub struct ToPairs<'a> {
    pub from: Source<'a>,
    pub to: Panels<f32>,
}

impl Loop<f32> for ToPairs<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd, E: Stored<f32>>(&self, simd: S) {
        assert!(S::f32s::LEN == LANES, "only AVX-512 rounds");
        let Source { start, rows, columns, .. } = self.from;
        let panel_len = panel_vectors::<S>() * LANES;
        // The panels that are one run each get a loop with nothing else in it.
        let dense = if is_run(columns, columns.len()) { columns.len() / panel_len } else { 0 };
        for (pair, rows) in rows.chunks(2).enumerate() {
            let from = [rows[0], rows[rows.len() - 1]].map(|offset| start.cast::<E>().wrapping_offset(offset));
            let (to, dense) = (self.to.skip(pair, 0), if rows.len() == 2 { dense } else { 0 });
            // SAFETY: these are elements of the source, and their places in the panels.
            unsafe {
                for panel in 0..dense {
                    let from = from.map(|row| row.offset(columns[0]).add(panel * panel_len));
                    for at in (0..panel_vectors::<S>()).map(|vector| vector * LANES) {
                        let [low, high] = [E::load(simd, from[0].add(at)), E::load(simd, from[1].add(at))];
                        store_pairs::<S>(low, high, to.skip(0, panel).start.add(at));
                    }
                }
                for at in (dense * panel_len..columns.len()).step_by(LANES) {
                    let columns = &columns[at..columns.len().min(at + LANES)];
                    let [low, high] = if is_run(columns, LANES) {
                        [E::load(simd, from[0].offset(columns[0])), E::load(simd, from[1].offset(columns[0]))]
                    } else {
                        let offsets = columns.iter().copied();
                        [by_lanes::<S, E>(simd, from[0], offsets.clone()), by_lanes::<S, E>(simd, from[1], offsets)]
                    };
                    let high = if rows.len() == 2 { high } else { S::f32s::splat(simd, 0.0) };
                    store_pairs::<S>(low, high, to.skip(0, at / panel_len).start.add(at % panel_len));
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn store_pairs<S: Simd>(low: S::f32s, high: S::f32s, to: *mut f32) {
    let interleaving: [u16; 2 * LANES] = std::array::from_fn(|at| (at / 2 + at % 2 * LANES) as u16);
    // SAFETY: the caller has room for a vector, and these loops run only on AVX-512.
    unsafe {
        let pairs = _mm512_permutexvar_epi16(recast(interleaving), recast(round::<S>(low, high)));
        to.cast::<__m512i>().write_unaligned(pairs);
    }
}

/// The elements at these offsets, and then zeros.
#[inline(always)]
unsafe fn by_lanes<S: Simd, E: Stored<f32>>(simd: S, from: *const E, offsets: impl Iterator<Item = isize>) -> S::f32s {
    let mut lanes = [0.0; LANES];
    for (lane, offset) in lanes.iter_mut().zip(offsets) {
        // SAFETY: the caller gives offsets of elements.
        *lane = unsafe { *from.wrapping_offset(offset) }.widen();
    }
    S::f32s::from_slice(simd, &lanes[..S::f32s::LEN])
}

/// The lanes of `first`, and then those of `second`.
#[inline(always)]
unsafe fn round<S: Simd>(first: S::f32s, second: S::f32s) -> [u16; 2 * LANES] {
    /// It names only its registers' feature, so that it can be inlined into AVX-512 code.
    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn convert(first: __m512, second: __m512) -> __m512i {
        let halves;
        // SAFETY: it touches only these registers, and the caller knows that the processor has it.
        unsafe {
            asm!(
                "vcvtne2ps2bf16 {}, {}, {}", lateout(zmm_reg) halves, in(zmm_reg) second, in(zmm_reg) first,
                options(pure, nomem, nostack, preserves_flags),
            )
        };
        halves
    }
    // SAFETY: these loops run only where bf16 pairs were chosen, which is on AVX-512 with this instruction.
    unsafe { recast(convert(recast(first), recast(second))) }
}
