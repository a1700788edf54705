//! Scatter, scan, sort, FFT, decompositions and quantising on the CPU: the ops with an algorithm of their own.
//!
//! No result depends on the thread count, and memory that grows with the input is allocated fallibly.

mod fft;
mod linear_algebra;
mod quantize;
mod scan;
mod scatter;
mod sort;
mod work;

use excubecl_host::{Context, Input, OutOfMemory, Output};
use excubecl_ir::{DType, Routine, Type};

use fft::{FftPlan, Transform};
use linear_algebra::DecompositionPlan;
use quantize::QuantizePlan;
use scan::ScanPlan;
use scatter::ScatterPlan;
use sort::SortPlan;

pub struct RoutinePlan(Plan);

enum Plan {
    Scatter(ScatterPlan),
    Scan(ScanPlan),
    Sort(SortPlan),
    Fft(FftPlan),
    Decompose(DecompositionPlan),
    Quantize(QuantizePlan),
}

impl RoutinePlan {
    pub fn new(routine: &Routine, inputs: &[Type], outputs: &[Type]) -> RoutinePlan {
        let dtype = inputs[0].dtype;
        let double = dtype == DType::F64;
        RoutinePlan(match *routine {
            Routine::Scatter(ref scatter) => Plan::Scatter(ScatterPlan::new(scatter, dtype, outputs[0])),
            Routine::Scan { reduction, axis, reverse } => {
                Plan::Scan(ScanPlan::new(reduction, axis, reverse, dtype.lane()))
            }
            Routine::Sort { axis, descending, keep, output } => {
                Plan::Sort(SortPlan { axis, descending, keep, output, dtype })
            }
            Routine::Fft { rows, len, inverse } | Routine::RealFft { rows, len, inverse } => {
                let real = matches!(routine, Routine::RealFft { .. });
                Plan::Fft(FftPlan { rows, transform: Transform { len, inverse, real, double } })
            }
            Routine::Quantize(matrix) => Plan::Quantize(QuantizePlan(matrix)),
            Routine::Decompose(decomposition, matrices) => {
                Plan::Decompose(DecompositionPlan { decomposition, matrices, double })
            }
        })
    }

    /// Roughly how many nanoseconds it takes on one thread.
    pub fn cost(&self) -> u64 {
        let cost = match &self.0 {
            Plan::Scatter(plan) => plan.cost(),
            Plan::Scan(plan) => plan.cost(),
            Plan::Sort(plan) => plan.cost(),
            Plan::Fft(plan) => plan.cost(),
            Plan::Decompose(plan) => plan.cost(),
            Plan::Quantize(plan) => plan.cost(),
        };
        cost as u64
    }

    /// # Safety
    /// The kernel has passed verification, and each operand is aligned and as long as its type says.
    pub unsafe fn run(&self, context: &Context, inputs: &[Input], outputs: &[Output]) -> Result<(), OutOfMemory> {
        match &self.0 {
            Plan::Scatter(plan) => plan.run(context, &inputs[0], &inputs[1], &outputs[0]),
            Plan::Scan(plan) => plan.run(context, &inputs[0], &outputs[0]),
            Plan::Sort(plan) => plan.run(context, &inputs[0], outputs),
            Plan::Fft(plan) => plan.run(context, &inputs[0], &outputs[0]),
            Plan::Decompose(plan) => plan.run(context, inputs, outputs),
            Plan::Quantize(plan) => plan.run(context, &inputs[0], &outputs[0]),
        }
    }
}
