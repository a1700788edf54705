//! The SIMD interpreter for fused kernels.
//!
//! [`plan`] cuts a kernel's indices into chunks that fit L1, and its instructions into steps over a chunk.
//! Most of the work is in the steps that are [`chain`]s. [`execute`] runs the others, and shares out chunks.

mod chain;
mod epilogue;
mod execute;
mod function;
mod math;
mod operation;
mod plan;
mod registers;
mod scalar;

use excubecl_host::{Context, Input, OutOfMemory, Output};
use excubecl_ir::{DType, Fused, Type};
use fearless_simd::prelude::*;

pub use epilogue::{Block, Epilogue, EpiloguePlan};
pub use operation::Operation;
pub use scalar::Number;

pub struct FusedPlan {
    plan: plan::Plan,
}

impl FusedPlan {
    pub fn new(fused: &Fused, inputs: &[Type], outputs: &[Type]) -> FusedPlan {
        FusedPlan { plan: plan::Plan::new(fused, inputs, outputs) }
    }

    /// Roughly how many nanoseconds it takes on one thread.
    pub fn cost(&self) -> u64 {
        self.plan.cost
    }

    /// # Safety
    /// The kernel has passed verification, and each operand is aligned and as long as its type says.
    pub unsafe fn run(&self, context: &Context, inputs: &[Input], outputs: &[Output]) -> Result<(), OutOfMemory> {
        // SAFETY: verification keeps every access inside operands of those types.
        unsafe { execute::run(&self.plan, context, inputs, outputs) }
    }
}

/// `e` to the power of each lane, within 2 ULP.
#[inline(always)]
pub fn exp<S: Simd>(x: S::f32s) -> S::f32s {
    math::exp(math::Pack::<S, _, 1>::new([x])).0[0]
}

/// Each lane rounded to f16 or bf16, or as it is for any other type.
#[inline(always)]
pub fn round_to<S: Simd>(dtype: DType, x: S::f32s) -> S::f32s {
    match dtype {
        DType::BF16 => chain::round_to_bf16::<S, u32>(x).bitcast(),
        DType::F16 => chain::round_to_f16::<S, u32>(x),
        _ => x,
    }
}
