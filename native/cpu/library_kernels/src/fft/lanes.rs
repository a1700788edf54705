//! Vectors of complex numbers, each a real part and then an imaginary one, as they lie in memory.

use bytemuck::Pod;
use excubecl_host::fearless_simd::prelude::*;
use excubecl_matrix_kernels::{Real, Vector, load};
use num_complex::Complex;

pub trait Float: Real + Pod {}
impl<T: Real + Pod> Float for T {}

/// The most complex numbers in a vector: f32 on AVX2.
pub const MAX_WIDTH: usize = 4;

/// A factor for a whole vector, as 16 bytes of `[re, re]` and 16 of `[-im, im]`.
pub type Factor = [[u8; 16]; 2];

pub fn factor<T: Float>(value: Complex<f64>) -> Factor {
    [[value.re, value.re], [-value.im, value.im]].map(|pair| {
        let parts: [T; 4] = std::array::from_fn(|at| T::from_f64(pair[at % 2]));
        bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&parts)[..16])
    })
}

/// How many complex numbers a vector holds.
pub const fn width<S: Simd, T: Float>() -> usize {
    Vector::<S, T>::LEN / 2
}

#[inline(always)]
pub fn spread<S: Simd, T: Float>(simd: S, factor: &Factor) -> [Vector<S, T>; 2] {
    // SAFETY: a block is 16 bytes, and any bytes are floats.
    unsafe {
        [
            Vector::<S, T>::block_splat(load(simd, factor[0].as_ptr().cast())),
            Vector::<S, T>::block_splat(load(simd, factor[1].as_ptr().cast())),
        ]
    }
}

/// `[re, im]` in every place.
#[inline(always)]
pub fn pairs<S: Simd, T: Float>(simd: S, re: f64, im: f64) -> Vector<S, T> {
    Vector::<S, T>::from_fn(simd, |lane| T::from_f64(if lane % 2 == 0 { re } else { im }))
}

/// The indices are constants, so the compiler makes this one shuffle. It does that well from single lanes only up to
/// 16 bytes, and from a byte shuffle only where the instruction set has one, as AVX2 does.
#[inline(always)]
fn permuted<S: Simd, V: SimdBase<S>>(a: V, index: impl Fn(usize) -> usize) -> V {
    let size = size_of::<V::Element>();
    match V::LEN * size {
        16 => V::from_fn(
            a.token(),
            #[inline(always)]
            |lane| a[index(lane)],
        ),
        _ => a.swizzle_dyn(V::ByteVector::from_fn(
            a.token(),
            #[inline(always)]
            |byte| (index(byte / size) * size + byte % size) as u8,
        )),
    }
}

/// Exchanges real and imaginary parts.
#[inline(always)]
pub fn swapped<S: Simd, V: SimdBase<S>>(a: V) -> V {
    permuted(a, |lane| lane ^ 1)
}

#[inline(always)]
pub fn reversed<S: Simd, V: SimdBase<S>>(a: V) -> V {
    permuted(a, |lane| lane ^ (V::LEN - 2))
}

/// Multiplies by a factor that has been [`spread`].
#[inline(always)]
pub fn turned<S: Simd, V: SimdFloat<S>>(a: V, [re, im]: [V; 2]) -> V {
    swapped(a).mul_add(im, a * re)
}

/// Multiplies place by place.
#[inline(always)]
pub fn product<S: Simd, T: Float>(a: Vector<S, T>, b: Vector<S, T>) -> Vector<S, T> {
    let im = permuted(b, |lane| lane | 1) * pairs::<S, T>(a.token(), -1.0, 1.0);
    turned(a, [permuted(b, |lane| lane & !1), im])
}

/// Transposes as many vectors as each holds complex numbers.
#[inline(always)]
pub fn transpose_square<S: Simd, V: SimdBase<S>>(square: &mut [V]) {
    exchange::<S, V, 1>(square);
    exchange::<S, V, 2>(square);
}

/// Exchanges the off-diagonal squares of `SIDE` complex numbers a side.
#[inline(always)]
fn exchange<S: Simd, V: SimdBase<S>, const SIDE: usize>(square: &mut [V]) {
    if SIDE >= V::LEN / 2 {
        return;
    }
    let simd = square[0].token();
    let is_right = V::from_fn(
        simd,
        #[inline(always)]
        |lane| (lane & (2 * SIDE) != 0).into(),
    )
    .simd_eq(V::Element::from(true));
    for pair in 0..V::LEN / 4 {
        let row = pair / SIDE * 2 * SIDE + pair % SIDE;
        let (a, b) = (square[row], square[row + SIDE]);
        square[row] = is_right.select(permuted(b, |lane| lane ^ (2 * SIDE)), a);
        square[row + SIDE] = is_right.select(b, permuted(a, |lane| lane ^ (2 * SIDE)));
    }
}

/// Where each vector of a run starts. The last overlaps the one before, so `len` is at least `width`.
#[inline(always)]
pub fn starts(len: usize, width: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(width)).map(move |vector| (vector * width).min(len - width))
}
