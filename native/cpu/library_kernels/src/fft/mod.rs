//! Fourier transforms of any length, row by row. Plans are made on first use, and the latest are kept.
//!
//! The algorithms are our own, because rustfft adds 1.1 MB to the C library on x86-64.

mod butterflies;
mod complex;
mod lanes;
mod passes;
mod recipe;

use std::any::Any;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use excubecl_host::fearless_simd::Level;
use excubecl_host::{Context, Input, OutOfMemory, Output, dispatch_narrow};
use num_complex::{Complex, Complex64};
use parking_lot::Mutex;

use crate::work::{Done, Room, Shared, elements, for_ranges};
use complex::{ComplexFft, root, table, width};
use lanes::Float;
use passes::untangle;

const MAX_PLANS: usize = 32;
/// The lengths of the kept plans add up to no more than this: some tens of megabytes of twiddle factors.
const MAX_PLANNED_LEN: usize = 1 << 22;
/// Rows go through each pass in groups of up to this many bytes, which stay in L1.
const GROUP_BYTES: usize = 8 << 10;

/// The least recently used comes first.
static PLANS: Mutex<Vec<KeptPlan>> = Mutex::new(Vec::new());

struct KeptPlan {
    /// With the width of the vectors that it is for.
    key: (Transform, usize),
    plan: Arc<dyn Any + Send + Sync>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Transform {
    pub len: usize,
    pub inverse: bool,
    pub real: bool,
    pub double: bool,
}

pub struct FftPlan {
    pub rows: usize,
    pub transform: Transform,
}

impl FftPlan {
    pub fn cost(&self) -> usize {
        let len = self.transform.len;
        (self.rows * len).saturating_mul(len.ilog2() as usize + 1) / 2
    }

    pub fn run(&self, context: &Context, input: &Input, output: &Output) -> Done {
        let run = if self.transform.double { Self::run_in::<f64> } else { Self::run_in::<f32> };
        run(self, context, input, output)
    }

    fn run_in<T: Float>(&self, context: &Context, input: &Input, output: &Output) -> Done {
        let Transform { len, inverse, real, .. } = self.transform;
        let plan = Plan::<T>::kept(context.level, self.transform)?;
        let [signal, spectrum] = if real { [len, 2 * (len / 2 + 1)] } else { [2 * len; 2] };
        let [from_len, to_len] = if inverse { [spectrum, signal] } else { [signal, spectrum] };
        let (input, output) = (elements::<T>(input), Shared::<T>::new(output));
        let group = 1 << (GROUP_BYTES / size_of::<Complex<T>>() / plan.fft.len).max(1).ilog2();
        for_ranges(context, self.rows, self.cost(), &|rows| {
            // SAFETY: each row belongs to one task.
            let results = unsafe { output.part(rows.start * to_len, rows.len() * to_len) };
            let groups = input[rows.start * from_len..rows.end * from_len].chunks(group * from_len);
            for (from, to) in groups.zip(results.chunks_mut(group * to_len)) {
                match (real, inverse) {
                    (false, _) => plan.fft.run(cast_slice(from), cast_slice_mut(to))?,
                    (true, false) => plan.real_to_complex(len, from, cast_slice_mut(to))?,
                    (true, true) => plan.complex_to_real(len, cast_slice(from), to)?,
                }
                if inverse {
                    let divisor = T::from_f64(len as f64);
                    dispatch_narrow!(context.level, _simd => to.iter_mut().for_each(|value| *value /= divisor));
                }
            }
            Ok(())
        })
    }
}

struct Plan<T> {
    fft: ComplexFft<T>,
    /// Empty, unless a real signal's pairs are transformed as complex numbers, which halves the work.
    untangling: Vec<Complex<T>>,
}

impl<T: Float> Plan<T> {
    fn new(level: Level, Transform { len, inverse, real, .. }: Transform) -> Result<Self, OutOfMemory> {
        let is_paired = real && len.is_multiple_of(2) && len / 4 >= width::<T>(level);
        let factor = |at: usize| root(at + 1, len, inverse) * Complex64::new(0.0, if inverse { 1.0 } else { -0.5 });
        let untangling = table(if is_paired { len / 4 } else { 0 }, &factor)?;
        Ok(Plan { fft: ComplexFft::new(level, if is_paired { len / 2 } else { len }, inverse)?, untangling })
    }

    fn kept(level: Level, transform: Transform) -> Result<Arc<Self>, OutOfMemory> {
        let (key, mut plans) = ((transform, width::<T>(level)), PLANS.lock());
        if let Some(index) = plans.iter().rposition(|kept| kept.key == key) {
            plans[index..].rotate_left(1);
            return Ok(plans[plans.len() - 1].plan.clone().downcast().expect("a transform has one type of plan"));
        }
        drop(plans);
        let plan = Arc::new(Plan::new(level, transform)?);
        if transform.len <= MAX_PLANNED_LEN {
            let mut plans = PLANS.lock();
            plans.push(KeptPlan { key, plan: plan.clone() });
            while plans.len() > MAX_PLANS || plans.iter().map(|kept| kept.key.0.len).sum::<usize>() > MAX_PLANNED_LEN {
                plans.remove(0);
            }
        }
        Ok(plan)
    }

    fn real_to_complex(&self, len: usize, from: &[T], to: &mut [Complex<T>]) -> Done {
        let (inner, zero) = (self.fft.len, T::zeroed());
        let mut spectra = Room::new(from.len() / len * inner)?;
        if self.untangling.is_empty() {
            let mut signals = Room::new(from.len())?;
            signals.iter_mut().zip(from).for_each(|(to, &re)| *to = Complex::new(re, zero));
            self.fft.run(&signals, &mut spectra)?;
        } else {
            self.fft.run(cast_slice(from), &mut spectra)?;
        }
        for (spectrum, to) in spectra.chunks_exact(inner).zip(to.chunks_exact_mut(len / 2 + 1)) {
            if self.untangling.is_empty() {
                to.copy_from_slice(&spectrum[..len / 2 + 1]);
                self_conjugate_terms(len).for_each(|term| to[term].im = zero);
            } else {
                let Complex { re, im } = spectrum[0];
                (to[0], to[inner]) = (Complex::new(re + im, zero), Complex::new(re - im, zero));
                untangle(self.fft.level, inner, 0.5, &self.untangling, spectrum, to);
            }
        }
        Ok(())
    }

    /// Ignores the imaginary parts that a real signal's spectrum does not have.
    fn complex_to_real(&self, len: usize, from: &[Complex<T>], to: &mut [T]) -> Done {
        let inner = self.fft.len;
        let mut spectra = Room::new(to.len() / len * inner)?;
        for (from, spectrum) in from.chunks_exact(len / 2 + 1).zip(spectra.chunks_exact_mut(inner)) {
            if self.untangling.is_empty() {
                let (front, back) = spectrum.split_at_mut(from.len());
                front.copy_from_slice(from);
                back.iter_mut().rev().zip(&from[1..]).for_each(|(to, term)| *to = Complex::new(term.re, -term.im));
                self_conjugate_terms(len).for_each(|term| front[term].im = T::zeroed());
            } else {
                spectrum[0] = Complex::new(from[0].re + from[inner].re, from[0].re - from[inner].re);
                untangle(self.fft.level, inner, 1.0, &self.untangling, from, spectrum);
            }
        }
        if !self.untangling.is_empty() {
            return self.fft.run(&spectra, cast_slice_mut(to));
        }
        let mut signals = Room::<Complex<T>>::new(to.len())?;
        self.fft.run(&spectra, &mut signals)?;
        to.iter_mut().zip(signals.iter()).for_each(|(to, value)| *to = value.re);
        Ok(())
    }
}

fn self_conjugate_terms(len: usize) -> impl Iterator<Item = usize> {
    [0, if len.is_multiple_of(2) { len / 2 } else { 0 }].into_iter()
}
