//! Fourier transforms of any length, row by row. Plans are made on first use, and the latest are kept.

use std::any::Any;
use std::sync::Arc;

use bytemuck::Pod;
use excubecl_host::{Context, Input, OutOfMemory, Output};
use num_complex::Complex;
use parking_lot::Mutex;
use realfft::RealFftPlanner;
use rustfft::{FftDirection, FftNum, FftPlanner};

use crate::work::{Done, Room, Shared, elements, for_ranges, with_capacity};

const MAX_PLANS: usize = 32;
/// The lengths of the kept plans add up to no more than this: some tens of megabytes of twiddle factors.
const MAX_PLANNED_LEN: usize = 1 << 22;
/// A bound on the complex numbers that planning allocates, per element. Bluestein's algorithm needs the most.
const PLAN_SIZE_PER_ELEMENT: usize = 16;
/// Rows are transformed in groups of about this many elements, which stay in cache for the scaling.
const GROUP_LEN: usize = 4096;

/// The least recently used comes first.
static PLANS: Mutex<Vec<(Transform, Box<dyn Any + Send>)>> = Mutex::new(Vec::new());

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
        let run = match self.transform {
            Transform { real: false, double: false, .. } => Self::complex::<f32>,
            Transform { real: false, double: true, .. } => Self::complex::<f64>,
            Transform { inverse: false, double: false, .. } => Self::real_to_complex::<f32>,
            Transform { inverse: false, double: true, .. } => Self::real_to_complex::<f64>,
            Transform { double: false, .. } => Self::complex_to_real::<f32>,
            Transform { double: true, .. } => Self::complex_to_real::<f64>,
        };
        run(self, context, input, output)
    }

    fn complex<T: FftNum + Pod>(&self, context: &Context, input: &Input, output: &Output) -> Done {
        let Transform { len, inverse, .. } = self.transform;
        let direction = if inverse { FftDirection::Inverse } else { FftDirection::Forward };
        let plan = self.transform.plan(|| FftPlanner::<T>::new().plan_fft(len, direction))?;
        let (input, output) = (elements::<Complex<T>>(input), Shared::<Complex<T>>::new(output));
        for_ranges(context, self.rows, self.cost(), &|rows| {
            let mut scratch = Room::new(plan.get_inplace_scratch_len())?;
            // SAFETY: each row belongs to one task.
            let results = unsafe { output.part(rows.start * len, rows.len() * len) };
            let group = GROUP_LEN.next_multiple_of(len);
            for (to, from) in results.chunks_mut(group).zip(input[rows.start * len..rows.end * len].chunks(group)) {
                to.copy_from_slice(from);
                plan.process_with_scratch(to, &mut scratch);
                if inverse {
                    divide::<T>(bytemuck::cast_slice_mut(to), len);
                }
            }
            Ok(())
        })
    }

    fn real_to_complex<T: FftNum + Pod>(&self, context: &Context, input: &Input, output: &Output) -> Done {
        let (len, terms) = (self.transform.len, self.transform.len / 2 + 1);
        let plan = self.transform.plan(|| RealFftPlanner::<T>::new().plan_fft_forward(len))?;
        let (input, output) = (elements::<T>(input), Shared::<Complex<T>>::new(output));
        for_ranges(context, self.rows, self.cost(), &|rows| {
            let (mut signal, mut scratch) = (Room::new(len)?, Room::new(plan.get_scratch_len())?);
            for row in rows {
                signal.copy_from_slice(&input[row * len..][..len]);
                // SAFETY: each row belongs to one task.
                let spectrum = unsafe { output.part(row * terms, terms) };
                plan.process_with_scratch(&mut signal, spectrum, &mut scratch).expect("the lengths are the plan's");
            }
            Ok(())
        })
    }

    fn complex_to_real<T: FftNum + Pod>(&self, context: &Context, input: &Input, output: &Output) -> Done {
        let (len, terms) = (self.transform.len, self.transform.len / 2 + 1);
        let plan = self.transform.plan(|| RealFftPlanner::<T>::new().plan_fft_inverse(len))?;
        let (input, output) = (elements::<Complex<T>>(input), Shared::<T>::new(output));
        for_ranges(context, self.rows, self.cost(), &|rows| {
            let (mut spectrum, mut scratch) = (Room::<Complex<T>>::new(terms)?, Room::new(plan.get_scratch_len())?);
            for row in rows {
                spectrum.copy_from_slice(&input[row * terms..][..terms]);
                spectrum[0].im = T::zero();
                if len.is_multiple_of(2) {
                    spectrum[terms - 1].im = T::zero();
                }
                // SAFETY: each row belongs to one task.
                let signal = unsafe { output.part(row * len, len) };
                plan.process_with_scratch(&mut spectrum, signal, &mut scratch)
                    .expect("the spectrum is a real signal's");
                divide(signal, len);
            }
            Ok(())
        })
    }
}

fn divide<T: FftNum>(values: &mut [T], len: usize) {
    let divisor = T::from_usize(len).expect("a float holds any length");
    values.iter_mut().for_each(|value| *value = *value / divisor);
}

impl Transform {
    fn plan<P: ?Sized + Send + Sync + 'static>(self, make: impl FnOnce() -> Arc<P>) -> Result<Arc<P>, OutOfMemory> {
        let mut plans = PLANS.lock();
        if let Some(index) = plans.iter().rposition(|(transform, _)| *transform == self) {
            plans[index..].rotate_left(1);
            let (_, plan) = &plans[plans.len() - 1];
            return Ok(plan.downcast_ref::<Arc<P>>().expect("a transform has one type of plan").clone());
        }
        drop(plans);
        // The planner aborts when memory runs out, so find out first whether there is enough.
        std::hint::black_box(with_capacity::<Complex<f64>>(self.len.saturating_mul(PLAN_SIZE_PER_ELEMENT))?);
        let plan = make();
        if self.len <= MAX_PLANNED_LEN {
            let mut plans = PLANS.lock();
            plans.push((self, Box::new(plan.clone())));
            while plans.len() > MAX_PLANS || plans.iter().map(|(kept, _)| kept.len).sum::<usize>() > MAX_PLANNED_LEN {
                plans.remove(0);
            }
        }
        Ok(plan)
    }
}
