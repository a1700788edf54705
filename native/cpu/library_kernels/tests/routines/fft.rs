use std::f64::consts::TAU;

use excubecl_ir::{DType, Routine};
use num_complex::Complex64;

use crate::{Data, run};

/// More lengths than the cache keeps plans for: powers, primes and mixed factors.
fn cases() -> impl Iterator<Item = (DType, usize, usize)> {
    let shapes = (1..=20).map(|len| (3, len)).chain([(90, 64), (2, 97), (30, 400), (1, 1031), (1, 2048)]);
    shapes.flat_map(|(rows, len)| [(DType::F32, rows, len), (DType::F64, rows, len)])
}

fn by_definition(signal: &[Complex64]) -> Vec<Complex64> {
    let len = signal.len();
    let roots: Vec<_> = (0..len).map(|at| Complex64::cis(-TAU * at as f64 / len as f64)).collect();
    (0..len).map(|term| signal.iter().enumerate().map(|(at, value)| value * roots[at * term % len]).sum()).collect()
}

fn assert_close(actual: &Data, expected: &[f64], routine: &Routine) {
    let unit = if actual.dtype == DType::F32 { 1e-6 } else { 1e-14 };
    let bound = unit * expected.iter().fold(1.0, |greatest: f64, value| greatest.max(value.abs()));
    assert_eq!(actual.bits.len(), expected.len());
    assert!(actual.to_floats().iter().zip(expected).all(|(a, b)| (a - b).abs() <= bound), "{routine:?}");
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
        assert_close(&run(&forward, &[&data])[0], spectrum, &forward);
        assert_close(&run(&inverse, &[&Data::floats(dtype, spectrum.to_vec())])[0], &signal, &inverse);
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
        assert_close(&run(&forward, &[&data])[0], bytemuck::cast_slice(&spectrum), &forward);
        spectrum[0].im = 7.0;
        let spectrum = Data::floats(dtype, bytemuck::cast_slice(&spectrum).to_vec());
        assert_close(&run(&inverse, &[&spectrum])[0], &data.to_floats(), &inverse);
    }
}
