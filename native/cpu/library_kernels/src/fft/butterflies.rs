//! Short transforms, of as many signals at once as a vector holds.

use excubecl_host::fearless_simd::prelude::*;
use excubecl_matrix_kernels::Vector;

use super::lanes::{Factor, Float, pairs, spread, swapped, turned};

/// The greatest radix. An odd butterfly's work grows with the square of its length.
pub const MAX_RADIX: usize = 127;

pub struct Butterfly<'a, S: Simd, T: Float> {
    simd: S,
    /// Every root of unity of the radix, in the transform's direction.
    roots: &'a [Factor],
    /// What makes a swapped vector a quarter turn on, and what makes it a quarter turn back.
    quarters: [Vector<S, T>; 2],
}

impl<'a, S: Simd, T: Float> Butterfly<'a, S, T> {
    #[inline(always)]
    pub fn new(simd: S, roots: &'a [Factor], inverse: bool) -> Self {
        let sign = if inverse { -1.0 } else { 1.0 };
        Butterfly { simd, roots, quarters: [pairs::<S, T>(simd, sign, -sign), pairs::<S, T>(simd, -sign, sign)] }
    }

    /// Transforms in place. Inlined with a constant length, it leaves one arm, unrolled.
    #[inline(always)]
    pub fn apply(&self, x: &mut [Vector<S, T>]) {
        match x.len() {
            6 => self.coprime::<3, 2>(x),
            8 => self.composite::<4, 2>(x),
            9 => self.composite::<3, 3>(x),
            10 => self.coprime::<5, 2>(x),
            12 => self.coprime::<3, 4>(x),
            16 => self.composite::<4, 4>(x),
            _ => self.simple(x, 1),
        }
    }

    /// Of length 2, 4 or an odd number, which has every `step`th root.
    #[inline(always)]
    fn simple(&self, x: &mut [Vector<S, T>], step: usize) {
        match x {
            [a, b] => (*a, *b) = (*a + *b, *a - *b),
            [a, b, c, d] => {
                let (even_sum, even_gap, odd_sum, odd_gap) = (*a + *c, *a - *c, *b + *d, swapped(*b - *d));
                (*a, *c) = (even_sum + odd_sum, even_sum - odd_sum);
                (*b, *d) = (odd_gap.mul_add(self.quarters[0], even_gap), odd_gap.mul_add(self.quarters[1], even_gap));
            }
            _ if x.len() <= 7 => self.odd::<3>(x, step),
            _ => self.odd::<{ MAX_RADIX / 2 }>(x, step),
        }
    }

    /// Elements the same distance from each end share their cosines and sines. There are at most `PAIRS` of those.
    #[inline(always)]
    fn odd<const PAIRS: usize>(&self, x: &mut [Vector<S, T>], step: usize) {
        let (len, first) = (x.len(), x[0]);
        let mut pairs = [const { std::mem::MaybeUninit::uninit() }; PAIRS];
        let pairs = &mut pairs[..len / 2];
        for (at, pair) in pairs.iter_mut().enumerate() {
            let (a, b) = (x[at + 1], x[len - 1 - at]);
            pair.write([a + b, swapped(a - b)]);
            x[0] += a + b;
        }
        // SAFETY: each has just been written.
        let pairs = unsafe { pairs.assume_init_ref() };
        for term in 1..len / 2 + 1 {
            let [cosine, sine] = spread::<S, T>(self.simd, &self.roots[term * step]);
            let (mut cosines, mut sines, mut power) = (pairs[0][0].mul_add(cosine, first), pairs[0][1] * sine, term);
            for &[sum, gap] in &pairs[1..] {
                power = if power + term >= len { power + term - len } else { power + term };
                let [cosine, sine] = spread::<S, T>(self.simd, &self.roots[power * step]);
                (cosines, sines) = (sum.mul_add(cosine, cosines), gap.mul_add(sine, sines));
            }
            (x[term], x[len - term]) = (cosines + sines, cosines - sines);
        }
    }

    /// Cooley and Tukey's algorithm, for the length `A * B`.
    #[inline(always)]
    fn composite<const A: usize, const B: usize>(&self, x: &mut [Vector<S, T>]) {
        let mut columns = self.columns::<A, B>(x, |row, column| row * B + column);
        for (column, terms) in columns.iter_mut().enumerate().skip(1) {
            for (row, term) in terms.iter_mut().enumerate().skip(1) {
                *term = match row * column {
                    power if 4 * power == A * B => swapped(*term) * self.quarters[0],
                    power => turned(*term, spread::<S, T>(self.simd, &self.roots[power])),
                };
            }
        }
        self.rows(&columns, x, |row, column| row + column * A);
    }

    /// Good and Thomas's algorithm, which needs no twiddle factors.
    #[inline(always)]
    fn coprime<const A: usize, const B: usize>(&self, x: &mut [Vector<S, T>]) {
        let columns = self.columns::<A, B>(x, |row, column| (row * B + column * A) % (A * B));
        self.rows(&columns, x, |row, column| (row * const { unit(B, A) } + column * const { unit(A, B) }) % (A * B));
    }

    #[inline(always)]
    fn columns<const A: usize, const B: usize>(
        &self,
        x: &[Vector<S, T>],
        index: impl Fn(usize, usize) -> usize,
    ) -> [[Vector<S, T>; A]; B] {
        let mut columns = [[x[0]; A]; B];
        for (column, terms) in columns.iter_mut().enumerate() {
            for (row, term) in terms.iter_mut().enumerate() {
                *term = x[index(row, column)];
            }
            self.simple(terms, B);
        }
        columns
    }

    #[inline(always)]
    fn rows<const A: usize, const B: usize>(
        &self,
        columns: &[[Vector<S, T>; A]; B],
        x: &mut [Vector<S, T>],
        index: impl Fn(usize, usize) -> usize,
    ) {
        for row in 0..A {
            let mut terms = [x[0]; B];
            for (term, column) in terms.iter_mut().zip(columns) {
                *term = column[row];
            }
            self.simple(&mut terms, A);
            for (column, &term) in terms.iter().enumerate() {
                x[index(row, column)] = term;
            }
        }
    }
}

/// The least multiple of `of` that leaves 1 when divided by `modulus`.
const fn unit(of: usize, modulus: usize) -> usize {
    let mut multiple = of;
    while multiple % modulus != 1 {
        multiple += of;
    }
    multiple
}
