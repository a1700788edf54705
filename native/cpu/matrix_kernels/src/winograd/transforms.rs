//! The three transforms of F(2x2, 3x3), on vectors of channels or of filters. Squares are in row-major order.

use fearless_simd::prelude::*;

use super::POINTS;
use crate::vector::{load, store};

/// Keeps every transformed element, and every sum of their products, finite.
pub const MAX_MAGNITUDE: f32 = 1e16;

/// A window's magnitudes must add up to this many times its greatest, so that no result rests on a few terms.
const MIN_FILL: f32 = 4.0;

#[inline(always)]
pub fn transform_filter<S: Simd, V: SimdBase<S, Element = f32>>(taps: [V; 9]) -> [V; POINTS] {
    #[inline(always)]
    fn line<S: Simd, V: SimdBase<S, Element = f32>>(a: V, b: V, c: V) -> [V; 4] {
        [a, (a + c + b) * 0.5, (a + c - b) * 0.5, c]
    }
    let across = [line(taps[0], taps[1], taps[2]), line(taps[3], taps[4], taps[5]), line(taps[6], taps[7], taps[8])];
    let mut points = [taps[0]; POINTS];
    for x in 0..4 {
        [points[x], points[4 + x], points[8 + x], points[12 + x]] = line(across[0][x], across[1][x], across[2][x]);
    }
    points
}

/// The sum and the greatest of the magnitudes of some elements.
#[derive(Clone, Copy)]
pub struct Fill {
    sum: f32,
    greatest: f32,
}

impl Fill {
    /// # Safety
    /// `pixel` has this many vectors.
    #[inline(always)]
    pub unsafe fn of<S: Simd>(simd: S, pixel: *const f32, vectors: usize) -> Fill {
        let (mut sum, mut greatest) = (S::f32s::splat(simd, 0.0), S::f32s::splat(simd, 0.0));
        for vector in 0..vectors {
            // SAFETY: `vector` is below the pixel's count.
            let magnitudes = unsafe { load::<S, S::f32s>(simd, pixel.add(vector * S::f32s::LEN)) }.abs();
            (sum, greatest) = (sum + magnitudes, greatest.max(magnitudes));
        }
        Fill { sum: sum.reduce_sum(), greatest: greatest.reduce_max() }
    }

    #[inline(always)]
    pub fn join([a, b, c]: [Fill; 3]) -> Fill {
        let greater = |a: f32, b: f32| if a > b { a } else { b };
        Fill { sum: a.sum + b.sum + c.sum, greatest: greater(greater(a.greatest, b.greatest), c.greatest) }
    }

    /// A window of zeros passes, and one with a NaN does not.
    #[inline(always)]
    pub fn is_enough(self) -> bool {
        (MIN_FILL * self.greatest..MAX_MAGNITUDE).contains(&self.sum)
    }
}

/// Takes the 4x4 pixels that a square of results reads to its points, which go `step` apart.
///
/// # Safety
/// Each pixel and each point has this many vectors.
#[inline(always)]
pub unsafe fn transform_pixels<S: Simd>(
    simd: S,
    pixels: &[*const f32; POINTS],
    to: *mut f32,
    step: usize,
    vectors: usize,
) {
    #[inline(always)]
    fn line<S: Simd>([a, b, c, d]: [S::f32s; 4]) -> [S::f32s; 4] {
        [a - c, b + c, c - b, b - d]
    }
    for at in (0..vectors).map(|vector| vector * S::f32s::LEN) {
        let mut square = [[S::f32s::splat(simd, 0.0); 4]; 4];
        for (y, row) in square.iter_mut().enumerate() {
            for (x, vector) in row.iter_mut().enumerate() {
                // SAFETY: each of the 16 pixels has `vectors` vectors.
                *vector = unsafe { load(simd, pixels[4 * y + x].add(at)) };
            }
            *row = line::<S>(*row);
        }
        let [a, b, c, d] = square;
        for x in 0..4 {
            for (y, &point) in line::<S>([a[x], b[x], c[x], d[x]]).iter().enumerate() {
                // SAFETY: `to` has 16 points of `vectors` vectors, `step` apart.
                unsafe { store(point, to.add((4 * y + x) * step + at)) };
            }
        }
    }
}

/// Takes a square's sums, which lie `step` apart, to its four results.
///
/// # Safety
/// Each sum and each result has this many vectors.
#[inline(always)]
pub unsafe fn transform_sums<S: Simd>(simd: S, sums: *const f32, step: usize, results: [*mut f32; 4], vectors: usize) {
    #[inline(always)]
    fn line<S: Simd>([a, b, c, d]: [S::f32s; 4]) -> [S::f32s; 2] {
        [a + b + c, b - c - d]
    }
    let zero = S::f32s::splat(simd, 0.0);
    for at in (0..vectors).map(|vector| vector * S::f32s::LEN) {
        let mut halves = [[zero; 2]; 4];
        for (y, half) in halves.iter_mut().enumerate() {
            let mut row = [zero; 4];
            for (x, vector) in row.iter_mut().enumerate() {
                // SAFETY: `sums` has 16 points of `vectors` vectors, `step` apart.
                *vector = unsafe { load(simd, sums.add((4 * y + x) * step + at)) };
            }
            *half = line::<S>(row);
        }
        let [a, b, c, d] = halves;
        for x in 0..2 {
            for (y, &result) in line::<S>([a[x], b[x], c[x], d[x]]).iter().enumerate() {
                // SAFETY: each of the four results has room for `vectors` vectors.
                unsafe { store(result, results[2 * y + x].add(at)) };
            }
        }
    }
}
