//! Fourier transforms of any length: a Stockham pass for each factor, and for a length with a large prime factor,
//! Bluestein's convolution with a chirp. Twiddles come from exact integer phases.

use std::ops::{Add, Mul, Sub};

use excubecl_ir::{Binary, Lane};

use super::frame::{Frame, Mode};
use super::{Plan, Planned, refuse};
use crate::shader::Value;

/// A pass costs its radix in terms for each element. Beyond this, three longer transforms cost less.
const MAX_RADIX: usize = 128;
/// Small factors are joined up to this, to save passes over memory.
const JOINED_RADIX: usize = 8;
/// Phases are counted in 32 bits, as quarters of steps of up to twice the length.
const MAX_LEN: usize = 1 << 27;

#[derive(Clone, Copy)]
struct Complex<'a>(Value<'a>, Value<'a>);

#[derive(Clone, Copy)]
struct Transform {
    rows: usize,
    len: usize,
    /// That of the exponent.
    sign: f32,
    scale: f32,
}

pub fn plan(plan: &mut Plan, rows: usize, len: usize, inverse: bool, [input, output]: [usize; 2]) -> Planned {
    if len > MAX_LEN {
        return Err(refuse("its length is past 2^27, and GPUs count phases in 32 bits"));
    }
    let (sign, scale) = if inverse { (1.0, 1.0 / len as f32) } else { (-1.0, 1.0) };
    let transform = Transform { rows, len, sign, scale };
    if radices(len).iter().all(|&radix| radix <= MAX_RADIX) {
        transform.passes(plan, input, output)
    } else {
        transform.convolve(plan, input, output)
    }
}

/// Between reals and half a spectrum, by way of the complex transform.
pub fn plan_real(plan: &mut Plan, rows: usize, len: usize, inverse: bool) -> Planned {
    let [before, after] = [(); 2].map(|()| plan.scratch(Lane::F32, 2 * rows * len));
    let terms = len / 2 + 1;
    plan.for_each(rows * len, |frame, thread| {
        let element = if inverse {
            let [len, terms] = [len, terms].map(|size| frame.count(size));
            let (row, index) = thread.div_rem(len);
            let Complex(real, imaginary) = load(frame, 0, row * terms + index.min(len - index));
            let mirrored = index.less(terms).select(imaginary, imaginary * frame.float(-1.0));
            Complex(real, (index.equals(0) | (index * 2).equals(len)).select(frame.float(0.0), mirrored))
        } else {
            Complex(frame.whole(0, Mode::Read).get(thread), frame.float(0.0))
        };
        store(frame, before, thread, element);
    })?;
    self::plan(plan, rows, len, inverse, [before, after])?;
    plan.for_each(rows * if inverse { len } else { terms }, |frame, thread| {
        if inverse {
            frame.whole(1, Mode::Write).store(thread, &[load(frame, after, thread).0]);
        } else {
            let (row, index) = thread.div_rem(frame.count(terms));
            store(frame, 1, thread, load(frame, after, row * frame.count(len) + index));
        }
    })
}

/// Fours first. The last is left whole if it has no small factor.
fn radices(mut len: usize) -> Vec<usize> {
    let mut radices: Vec<usize> = Vec::new();
    while let Some(factor) = [4].into_iter().chain(2..=MAX_RADIX).find(|&factor| len.is_multiple_of(factor)) {
        len /= factor;
        match radices.last_mut() {
            Some(last) if *last != 4 && *last * factor <= JOINED_RADIX => *last *= factor,
            _ => radices.push(factor),
        }
    }
    radices.extend((len > 1 || radices.is_empty()).then_some(len));
    radices
}

impl Transform {
    fn passes(self, plan: &mut Plan, input: usize, output: usize) -> Planned {
        let (radices, count) = (radices(self.len), self.rows * self.len);
        // Passes alternate between this and the output, and end in the output.
        let spare = if radices.len() > 1 { plan.scratch(Lane::F32, 2 * count) } else { output };
        let (mut from, mut done) = (input, 1);
        for (at, &radix) in radices.iter().enumerate() {
            let left = radices.len() - 1 - at;
            let to = if left.is_multiple_of(2) { output } else { spare };
            let pass = Transform { scale: if left == 0 { self.scale } else { 1.0 }, ..self };
            if radix == 4 && !plan.is_general(count) {
                plan.for_each(count / 4, |frame, thread| pass.butterfly(frame, thread, done, [from, to]))?;
            } else {
                plan.for_each(count, |frame, thread| pass.sum(frame, thread, done, radix, [from, to]))?;
            }
            (from, done) = (to, done * radix);
        }
        Ok(())
    }

    /// One result of the pass that joins `radix` transforms of length `done`.
    fn sum<'a>(self, frame: &'a Frame<'a>, thread: Value<'a>, done: usize, radix: usize, [from, to]: [usize; 2]) {
        let [len, gap, done, joined] = [self.len, self.len / radix, done, done * radix].map(|size| frame.count(size));
        let (row, index) = thread.div_rem(len);
        let (block, frequency) = index.div_rem(joined);
        let first = row * len + block * done + frequency.div_rem(done).1;
        let leading = load(frame, from, first);
        let (real, imaginary, phase) = (leading.0.variable(), leading.1.variable(), frequency.variable());
        frame.count_up(gap, len, gap, |step| {
            let term = load(frame, from, first + step) * self.twiddle(frame, phase.get(), joined);
            real.set(real.get() + term.0);
            imaginary.set(imaginary.get() + term.1);
            let next = phase.get() + frequency;
            phase.set(next.min(next - joined));
        });
        store(frame, to, thread, Complex(real.get(), imaginary.get()).scaled(frame.float(self.scale)));
    }

    /// Four results of a pass of radix 4.
    fn butterfly<'a>(self, frame: &'a Frame<'a>, thread: Value<'a>, done: usize, [from, to]: [usize; 2]) {
        let (gap, done) = (frame.count(self.len / 4), frame.count(done));
        let (row, index) = thread.div_rem(gap);
        let (block, frequency) = index.div_rem(done);
        let [a, b, c, d] = [0, 1, 2, 3].map(|at| {
            let input = load(frame, from, row * gap * 4 + gap * at + index);
            if at == 0 { input } else { input * self.twiddle(frame, frequency * at, done * 4) }
        });
        let (Complex(real, imaginary), sign) = (b - d, frame.float(self.sign));
        let turned = Complex(imaginary * frame.float(-self.sign), real * sign);
        let results = [(a + c) + (b + d), (a - c) + turned, (a + c) - (b + d), (a - c) - turned];
        for (at, result) in results.into_iter().enumerate() {
            let place = (row * gap + block * done) * 4 + done * at + frequency;
            store(frame, to, place, result.scaled(frame.float(self.scale)));
        }
    }

    fn twiddle<'a>(self, frame: &'a Frame<'a>, step: Value<'a>, steps: Value<'a>) -> Complex<'a> {
        let [cosine, sine] = step.turn(steps);
        Complex(cosine, sine * frame.float(self.sign))
    }

    /// e^(±πi index² / len)
    fn chirp<'a>(self, frame: &'a Frame<'a>, index: Value<'a>) -> Complex<'a> {
        let (wide, steps) = (index.convert(Lane::U64), frame.count(2 * self.len));
        let phase = wide.binary(Binary::Multiply, wide).binary(Binary::Remainder, steps.convert(Lane::U64));
        self.twiddle(frame, phase.convert(Lane::U32), steps)
    }

    /// The rows times the chirp are convolved with its conjugate, which travels as one more row.
    fn convolve(self, plan: &mut Plan, input: usize, output: usize) -> Planned {
        let Transform { rows, len, .. } = self;
        let padded = (2 * len - 1).next_power_of_two();
        let [signal, spectrum] = [(); 2].map(|()| plan.scratch(Lane::F32, 2 * (rows + 1) * padded));
        plan.for_each((rows + 1) * padded, |frame, thread| {
            let [rows, len, padded] = [rows, len, padded].map(|size| frame.count(size));
            let (row, index) = thread.div_rem(padded);
            let distance = row.less(rows).select(index, index.min(padded - index));
            let chirp = self.chirp(frame, distance);
            let data = load(frame, input, row.min(rows - 1) * len + index.min(len - 1)) * chirp;
            let pick = |data, filter| distance.less(len).select(row.less(rows).select(data, filter), frame.float(0.0));
            store(frame, signal, thread, Complex(pick(data.0, chirp.0), pick(data.1, chirp.1 * frame.float(-1.0))));
        })?;
        Transform { rows: rows + 1, len: padded, sign: -1.0, scale: 1.0 }.passes(plan, signal, spectrum)?;
        plan.for_each(rows * padded, |frame, thread| {
            let filter = load(frame, spectrum, frame.count(rows * padded) + thread.div_rem(frame.count(padded)).1);
            store(frame, signal, thread, load(frame, spectrum, thread) * filter);
        })?;
        Transform { rows, len: padded, sign: 1.0, scale: self.scale / padded as f32 }.passes(plan, signal, spectrum)?;
        plan.for_each(rows * len, |frame, thread| {
            let (row, index) = thread.div_rem(frame.count(len));
            store(
                frame,
                output,
                thread,
                load(frame, spectrum, row * frame.count(padded) + index) * self.chirp(frame, index),
            );
        })
    }
}

fn load<'a>(frame: &'a Frame<'a>, operand: usize, index: Value<'a>) -> Complex<'a> {
    let parts = frame.buffer(operand, 0..frame.operand(operand).len, 2, Mode::Read).load(index * 2);
    Complex(parts[0], parts[1])
}

fn store<'a>(frame: &'a Frame<'a>, operand: usize, index: Value<'a>, Complex(real, imaginary): Complex<'a>) {
    frame.buffer(operand, 0..frame.operand(operand).len, 2, Mode::Write).store(index * 2, &[real, imaginary]);
}

impl<'a> Complex<'a> {
    fn scaled(self, factor: Value<'a>) -> Complex<'a> {
        Complex(self.0 * factor, self.1 * factor)
    }
}

impl Add for Complex<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Complex(self.0 + other.0, self.1 + other.1)
    }
}

impl Sub for Complex<'_> {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Complex(self.0 - other.0, self.1 - other.1)
    }
}

impl Mul for Complex<'_> {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        Complex(self.0 * other.0 - self.1 * other.1, self.0 * other.1 + self.1 * other.0)
    }
}
