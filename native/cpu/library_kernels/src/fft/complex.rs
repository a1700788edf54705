//! A complex transform of one length and direction, without the inverse's scaling.

use std::f64::consts::FRAC_PI_2;

use bytemuck::Zeroable;
use excubecl_host::fearless_simd::{Level, Simd};
use excubecl_host::{CACHE_LINE, OutOfMemory, dispatch_narrow};
use num_complex::{Complex, Complex64};

use super::lanes::{Float, factor};
use super::passes::{Pass, multiply, transpose, transposition_order};
use super::recipe::{PAGE, Recipe, Vectors, prime_factors};
use crate::work::{Done, Room, with_capacity};

pub struct ComplexFft<T> {
    pub len: usize,
    pub level: Level,
    method: Method<T>,
}

/// See [`Recipe`].
enum Method<T> {
    Across(Vec<Pass>),
    Matrix {
        shape: [usize; 2],
        passes: [Vec<Pass>; 2],
        twiddles: Vec<Complex<T>>,
    },
    /// `order` has the powers of a generator of the integers modulo the length.
    Rader {
        order: Vec<u32>,
        convolution: Box<Convolution<T>>,
    },
    Bluestein {
        chirp: Vec<Complex<T>>,
        convolution: Box<Convolution<T>>,
    },
}

impl<T: Float> ComplexFft<T> {
    pub fn new(level: Level, len: usize, inverse: bool) -> Result<Self, OutOfMemory> {
        let width = width::<T>(level);
        let method = match (Vectors { width, element_size: size_of::<Complex<T>>() }).recipe(len) {
            Recipe::Across(radices) => Method::Across(passes::<T>(&radices, inverse)?),
            Recipe::Matrix(radices) => {
                let shape = [radices[0].iter().product::<usize>(), radices[1].iter().product()];
                let mut twiddles = with_capacity(shape.iter().map(|side| side.next_multiple_of(width)).product())?;
                for [row, column] in transposition_order(shape, width) {
                    twiddles.push(rounded(root(row * column, len, inverse)));
                }
                let passes = [passes::<T>(&radices[0], inverse)?, passes::<T>(&radices[1], inverse)?];
                Method::Matrix { shape, passes, twiddles }
            }
            Recipe::Rader => {
                let (generator, mut order) = (generator(len), with_capacity(len - 1)?);
                order.extend(
                    std::iter::successors(Some(1), |&last| Some((last as usize * generator % len) as u32))
                        .take(len - 1),
                );
                let kernel = |at: usize| root(order[(len - 1 - at) % (len - 1)] as usize, len, inverse);
                Method::Rader { convolution: Convolution::new(level, len - 1, &kernel)?, order }
            }
            Recipe::Bluestein(inner) => {
                let chirp = |at: usize| root(at * at % (2 * len), 2 * len, inverse);
                let kernel =
                    |at: usize| Some(at.min(inner - at)).filter(|&at| at < len).map_or(Complex64::ZERO, chirp).conj();
                Method::Bluestein { chirp: table(len, &chirp)?, convolution: Convolution::new(level, inner, &kernel)? }
            }
        };
        Ok(ComplexFft { len, level, method })
    }

    /// Transforms any number of signals. Each result depends only on its own.
    pub fn run(&self, from: &[Complex<T>], to: &mut [Complex<T>]) -> Done {
        let (len, level) = (self.len, self.level);
        match &self.method {
            Method::Across(passes) => {
                let (rows, width) = (from.len() / len, width::<T>(level));
                let pitch = rows.max(width);
                let (mut source, mut target) = (Room::new(len * pitch)?, Room::new(len * pitch)?);
                if rows < width {
                    source.fill(Complex::zeroed());
                }
                if rows.min(len) >= width {
                    transpose(level, [rows, len], &[], from, &mut source);
                    let (results, _) = run_passes(level, passes, rows, &mut source, &mut target);
                    transpose(level, [len, rows], &[], results, to);
                    return Ok(());
                }
                for (at, lanes) in source.chunks_exact_mut(pitch).enumerate() {
                    lanes.iter_mut().zip(from.chunks_exact(len)).for_each(|(lane, signal)| *lane = signal[at]);
                }
                for (at, lanes) in
                    run_passes(level, passes, pitch, &mut source, &mut target).0.chunks_exact(pitch).enumerate()
                {
                    lanes.iter().zip(to.chunks_exact_mut(len)).for_each(|(&lane, spectrum)| spectrum[at] = lane);
                }
            }
            Method::Matrix { shape, passes, twiddles } => {
                // A load waits for an earlier store to the same place in another page, so the buffers are out of step.
                let mut spare = Room::<Complex<T>>::new(from.len() + PAGE / size_of::<Complex<T>>())?;
                let skipped = (to.as_ptr().addr() + PAGE / 2).wrapping_sub(spare.as_ptr().addr()) % PAGE / CACHE_LINE
                    * CACHE_LINE;
                let spare = &mut spare[skipped / size_of::<Complex<T>>()..][..from.len()];
                // The steps alternate between the two buffers, and end in the result.
                let (mut source, mut target) = (spare, to);
                let joined = matches!(&passes[0][..], [only] if Pass::can_transpose(only.radix, width::<T>(level)));
                if (passes[0].len() + usize::from(!joined) + passes[1].len()).is_multiple_of(2) {
                    (source, target) = (target, source);
                }
                if joined {
                    passes[0][0].run_and_transpose(level, shape[1], twiddles, from, target);
                } else {
                    passes[0][0].run(level, shape[1], from, target);
                    (source, target) =
                        run_passes(level, &passes[0][1..], shape[1] * passes[0][0].radix, target, source);
                    transpose(level, *shape, twiddles, source, target);
                }
                run_passes(level, &passes[1], shape[0], target, source);
            }
            Method::Rader { order, convolution } => {
                let (mut signal, mut spare) = (Room::new(len - 1)?, Room::new(len - 1)?);
                for (from, to) in from.chunks_exact(len).zip(to.chunks_exact_mut(len)) {
                    signal.iter_mut().zip(order).for_each(|(to, &at)| *to = from[at as usize]);
                    let sum = convolution.run(&mut signal, &mut spare, from[0])?;
                    to[0] = Complex::new(from[0].re + sum.re, from[0].im + sum.im);
                    for (&at, term) in order[..1].iter().chain(order[1..].iter().rev()).zip(spare.iter()) {
                        to[at as usize] = Complex::new(term.re, -term.im);
                    }
                }
            }
            Method::Bluestein { chirp, convolution } => {
                let (mut signal, mut spare) = (Room::new(convolution.fft.len)?, Room::new(convolution.fft.len)?);
                for (from, to) in from.chunks_exact(len).zip(to.chunks_exact_mut(len)) {
                    multiply(level, from, false, chirp, &mut signal);
                    signal[len..].fill(Complex::zeroed());
                    convolution.run(&mut signal, &mut spare, Complex::zeroed())?;
                    multiply(level, &spare, true, chirp, to);
                }
            }
        }
        Ok(())
    }
}

/// A cyclic convolution with a fixed kernel. Conjugates let the forward transform serve as the inverse too.
struct Convolution<T> {
    fft: ComplexFft<T>,
    /// The conjugate of the kernel's spectrum, over the length.
    spectrum: Vec<Complex<T>>,
}

impl<T: Float> Convolution<T> {
    fn new(level: Level, len: usize, kernel: &dyn Fn(usize) -> Complex64) -> Result<Box<Self>, OutOfMemory> {
        let fft = ComplexFft::<T>::new(level, len, false)?;
        let mut spectrum = table(len, &|at| kernel(at) / len as f64)?;
        let mut room = Room::new(len)?;
        fft.run(&spectrum, &mut room)?;
        spectrum.iter_mut().zip(room.iter()).for_each(|(to, term)| *to = Complex::new(term.re, -term.im));
        Ok(Box::new(Convolution { fft, spectrum }))
    }

    /// Leaves in `result` the conjugate of the convolution plus `offset`, and gives the sum of `signal`, which it
    /// overwrites.
    fn run(
        &self,
        signal: &mut [Complex<T>],
        result: &mut [Complex<T>],
        offset: Complex<T>,
    ) -> Result<Complex<T>, OutOfMemory> {
        self.fft.run(signal, result)?;
        let sum = result[0];
        multiply(self.fft.level, result, true, &self.spectrum, signal);
        signal[0] = Complex::new(signal[0].re + offset.re, signal[0].im - offset.im);
        self.fft.run(signal, result).map(|()| sum)
    }
}

/// How many complex numbers a vector holds.
pub fn width<T: Float>(level: Level) -> usize {
    fn of<S: Simd, T: Float>(_: S) -> usize {
        super::lanes::width::<S, T>()
    }
    dispatch_narrow!(level, simd => of::<_, T>(simd))
}

/// Goes back and forth between the buffers. Gives the one with the result, and the other.
fn run_passes<'a, T: Float>(
    level: Level,
    passes: &[Pass],
    mut columns: usize,
    mut source: &'a mut [Complex<T>],
    mut target: &'a mut [Complex<T>],
) -> (&'a mut [Complex<T>], &'a mut [Complex<T>]) {
    for pass in passes {
        pass.run(level, columns, source, target);
        (source, target, columns) = (target, source, columns * pass.radix);
    }
    (source, target)
}

fn passes<T: Float>(radices: &[usize], inverse: bool) -> Result<Vec<Pass>, OutOfMemory> {
    let (mut len, mut passes) = (radices.iter().product::<usize>(), Vec::new());
    for &radix in radices {
        let (count, mut roots) = (len / radix, Vec::new());
        let mut twiddles = with_capacity((count - 1) * (radix - 1))?;
        for group in 1..count {
            twiddles.extend((1..radix).map(|term| factor::<T>(root(group * term, len, inverse))));
        }
        roots.extend((0..radix).map(|power| factor::<T>(root(power, radix, inverse))));
        passes.push(Pass { radix, count, inverse, roots, twiddles });
        len = count;
    }
    Ok(passes)
}

/// The `power`th of the `len` roots of unity, which is exact at every quarter turn.
pub fn root(power: usize, len: usize, inverse: bool) -> Complex64 {
    let quarters = (4 * power + len / 2) / len;
    let (sine, cosine) = (((4 * power) as f64 - (quarters * len) as f64) / len as f64 * FRAC_PI_2).sin_cos();
    let [re, im] = [[cosine, sine], [-sine, cosine], [-cosine, -sine], [sine, -cosine]][quarters % 4];
    Complex64::new(re, if inverse { im } else { -im })
}

fn rounded<T: Float>(value: Complex64) -> Complex<T> {
    Complex::new(T::from_f64(value.re), T::from_f64(value.im))
}

pub fn table<T: Float>(len: usize, entry: &dyn Fn(usize) -> Complex64) -> Result<Vec<Complex<T>>, OutOfMemory> {
    let mut table = with_capacity(len)?;
    table.extend((0..len).map(|at| rounded::<T>(entry(at))));
    Ok(table)
}

/// The least number whose powers are every non-zero one, modulo a prime that fits 32 bits.
fn generator(prime: usize) -> usize {
    let power = |base: usize, exponent: usize| {
        let bits = (0..u32::BITS).rev().map(|bit| exponent >> bit & 1 == 1);
        bits.fold(1, |power, is_set| power * power % prime * if is_set { base } else { 1 } % prime)
    };
    let generates = |base: &usize| prime_factors(prime - 1).all(|factor| power(*base, (prime - 1) / factor) != 1);
    (2..prime).find(generates).expect("every prime has a generator")
}
