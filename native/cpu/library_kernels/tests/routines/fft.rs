//! Fourier transforms, against their definition.

use std::f64::consts::TAU;

use excubecl_host::levels;
use excubecl_ir::{DType, Routine};
use num_complex::Complex64;

use crate::{Data, run_on};

/// Every radix, each way to split or convolve, and rows that do and do not fill a vector.
fn cases() -> impl Iterator<Item = (DType, usize, usize)> {
    let short = (1..=140).flat_map(|len| [(3, len), (11, len)]);
    let long = [243, 254, 256, 257, 360, 514, 1009, 1031, 2048, 2310].map(|len| (2, len));
    let shapes = short.chain(long).chain([(1300, 2), (900, 7), (90, 64), (30, 400)]);
    shapes.flat_map(|(rows, len)| [(DType::F32, rows, len), (DType::F64, rows, len)])
}

fn by_definition(signal: &[Complex64]) -> Vec<Complex64> {
    let len = signal.len();
    let roots: Vec<_> = (0..len).map(|at| Complex64::cis(-TAU * at as f64 / len as f64)).collect();
    (0..len).map(|term| signal.iter().enumerate().map(|(at, value)| value * roots[at * term % len]).sum()).collect()
}

/// On every instruction set. Their results differ in rounding, since only some have a fused multiply-add.
fn assert_gives(routine: &Routine, input: &Data, expected: &[f64]) {
    let unit = if input.dtype == DType::F32 { 1e-6 } else { 1e-14 };
    let bound = unit * expected.iter().fold(1.0, |greatest: f64, value| greatest.max(value.abs()));
    for &level in levels() {
        let actual = run_on(level, routine, &[input])[0].to_floats();
        assert_eq!(actual.len(), expected.len());
        assert!(actual.iter().zip(expected).all(|(a, b)| (a - b).abs() <= bound), "{routine:?} on {level:?}");
    }
}

#[test]
fn long_transforms_find_the_one_frequency_of_a_tone() {
    for (dtype, len) in
        [44_100, 65_536, 65_537, 100_003].into_iter().flat_map(|len| [(DType::F32, len), (DType::F64, len)])
    {
        let tone = (0..len).map(|at| Complex64::cis(TAU * (at * 4321 % len) as f64 / len as f64));
        let mut spectrum = vec![0.0; 2 * len];
        spectrum[2 * 4321] = len as f64;
        let data = Data::floats(dtype, tone.flat_map(|value| [value.re, value.im]));
        assert_gives(&Routine::Fft { rows: 1, len, inverse: false }, &data, &spectrum);
    }
}

#[test]
fn complex_transforms_agree_with_the_definition() {
    let mut rng = fastrand::Rng::with_seed(6);
    for (dtype, rows, len) in cases() {
        let data = Data::floats(dtype, (0..rows * len * 2).map(|_| rng.f64() - 0.5));
        let signal = data.to_floats();
        let spectrum: Vec<_> = bytemuck::cast_slice(&signal).chunks(len).flat_map(by_definition).collect();
        let spectrum: &[f64] = bytemuck::cast_slice(&spectrum);
        let [forward, inverse] = [false, true].map(|inverse| Routine::Fft { rows, len, inverse });
        assert_gives(&forward, &data, spectrum);
        assert_gives(&inverse, &Data::floats(dtype, spectrum.to_vec()), &signal);
    }
}

#[test]
fn real_transforms_agree_with_the_definition() {
    let mut rng = fastrand::Rng::with_seed(7);
    for (dtype, rows, len) in cases() {
        let data = Data::floats(dtype, (0..rows * len).map(|_| rng.f64() - 0.5));
        let signal: Vec<_> = data.to_floats().into_iter().map(Complex64::from).collect();
        let half = |row| by_definition(row).into_iter().take(len / 2 + 1);
        let mut spectrum: Vec<_> = signal.chunks(len).flat_map(half).collect();
        let [forward, inverse] = [false, true].map(|inverse| Routine::RealFft { rows, len, inverse });
        assert_gives(&forward, &data, bytemuck::cast_slice(&spectrum));
        spectrum[0].im = 7.0;
        if len % 2 == 0 {
            spectrum[len / 2].im = -7.0;
        }
        let spectrum = Data::floats(dtype, bytemuck::cast_slice(&spectrum).to_vec());
        assert_gives(&inverse, &spectrum, &data.to_floats());
    }
}
