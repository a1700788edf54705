//! Gathers elements that lie close together, as in resampling, by permuting a window of the source with AVX-512.

use std::arch::x86_64::*;

const VECTOR: usize = 64;
/// The offsets in a vector.
const LANES: usize = 16;
/// A window starts this far before the offsets at a vector's ends, which may be a pixel's last channels.
const MARGIN: usize = 3;

/// A row of a gather with 32-bit offsets.
#[derive(Clone, Copy)]
pub struct Row {
    pub source: *const u8,
    /// The elements that may be read from `source` on.
    pub available: usize,
    pub offsets: *const u32,
    pub target: *mut u8,
    pub len: usize,
}

impl Row {
    /// Gathers elements of `size` bytes until their offsets are too far apart, and says how many.
    ///
    /// # Safety
    /// The level is AVX-512. The offsets and the target are `len` long, and each offset is below `available`.
    pub unsafe fn gather_near(self, size: usize) -> usize {
        // SAFETY: AVX-512 as a level includes its byte permutes, and each pass goes on from within the row.
        unsafe {
            match size {
                _ if self.len < LANES => 0,
                1 => {
                    let done = self.whole_vectors::<4>(self.whole_vectors::<2>(0));
                    self.through::<1, 4>(self.through::<1, 2>(self.through::<1, 1>(done)))
                }
                4 => self.through::<4, 4>(self.through::<4, 2>(0)),
                _ => 0,
            }
        }
    }

    /// Goes on from element `done` with windows of `N` vectors, each for a vector of offsets.
    #[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
    unsafe fn through<const SIZE: usize, const N: usize>(self, mut done: usize) -> usize {
        while done < self.len {
            // The last vector overlaps the one before.
            let at = done.min(self.len - LANES);
            // SAFETY: `at + LANES` is within `len`.
            unsafe {
                let Some((window, [indices])) = self.window::<SIZE, N, 1>(at) else { break };
                if SIZE == 1 {
                    _mm_storeu_si128(self.target.add(at).cast(), _mm512_cvtepi32_epi8(select_bytes(window, indices)));
                } else {
                    _mm512_storeu_epi8(self.target.add(at * SIZE).cast(), select_words(window, indices));
                }
            }
            done = at + LANES;
        }
        done
    }

    /// The same for bytes, with a window for each whole vector of the target.
    #[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
    unsafe fn whole_vectors<const N: usize>(self, mut done: usize) -> usize {
        // Packing works within each quarter of a vector.
        let in_order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
        while done + VECTOR <= self.len {
            // SAFETY: `done + VECTOR` is within `len`.
            unsafe {
                let Some((window, [a, b, c, d])) = self.window::<1, N, 4>(done) else { break };
                let indices = _mm512_packus_epi16(_mm512_packus_epi32(a, b), _mm512_packus_epi32(c, d));
                let bytes = _mm512_permutexvar_epi32(in_order, select_bytes(window, indices));
                _mm512_storeu_epi8(self.target.add(done).cast(), bytes);
            }
            done += VECTOR;
        }
        done
    }

    /// `N` vectors of the source that hold what `K` vectors of offsets name, if any do, and the indices there.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
    unsafe fn window<const SIZE: usize, const N: usize, const K: usize>(
        self,
        at: usize,
    ) -> Option<([__m512i; N], [__m512i; K])> {
        let (span, zero) = (N * VECTOR / SIZE, _mm512_setzero_si512());
        let (mut window, mut indices, mut bits) = ([zero; N], [zero; K], zero);
        // SAFETY: the row has `K` vectors of offsets from `at` on, and the window ends within `available`.
        unsafe {
            let offsets = self.offsets.add(at);
            let least = (*offsets).min(*offsets.add(K * LANES - 1));
            let start = (least as usize).saturating_sub(MARGIN).min(self.available.checked_sub(span)?);
            for (k, indices) in indices.iter_mut().enumerate() {
                *indices = _mm512_sub_epi32(
                    _mm512_loadu_epi32(offsets.add(k * LANES).cast()),
                    _mm512_set1_epi32(start as i32),
                );
                bits = _mm512_or_si512(bits, *indices);
            }
            // The span is a power of two.
            if _mm512_cmpge_epu32_mask(bits, _mm512_set1_epi32(span as i32)) != 0 {
                return None;
            }
            for (k, vector) in window.iter_mut().enumerate() {
                *vector = _mm512_loadu_epi8(self.source.add(start * SIZE + k * VECTOR).cast());
            }
        }
        Some((window, indices))
    }
}

/// The bytes of one, two or four vectors at these indices.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
fn select_bytes<const N: usize>(vectors: [__m512i; N], indices: __m512i) -> __m512i {
    if N == 1 {
        return _mm512_permutexvar_epi8(indices, vectors[0]);
    }
    let low = _mm512_permutex2var_epi8(vectors[0], indices, vectors[1 % N]);
    if N == 2 {
        return low;
    }
    let high = _mm512_permutex2var_epi8(vectors[2 % N], indices, vectors[N - 1]);
    _mm512_mask_blend_epi8(_mm512_movepi8_mask(indices), low, high)
}

/// The 32-bit words of two or four vectors at these indices.
#[inline]
#[target_feature(enable = "avx512f")]
fn select_words<const N: usize>(vectors: [__m512i; N], indices: __m512i) -> __m512i {
    let low = _mm512_permutex2var_epi32(vectors[0], indices, vectors[1 % N]);
    if N <= 2 {
        return low;
    }
    let high = _mm512_permutex2var_epi32(vectors[2 % N], indices, vectors[N - 1]);
    _mm512_mask_blend_epi32(_mm512_test_epi32_mask(indices, _mm512_set1_epi32(2 * LANES as i32)), low, high)
}
