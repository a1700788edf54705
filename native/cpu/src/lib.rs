//! Runs one kernel on host memory.

use excubecl_fused_kernels::FusedPlan;
pub use excubecl_fused_kernels::{TILE_BYTES, Tape};
pub use excubecl_host::*;
use excubecl_ir::{Body, Kernel};
use excubecl_library_kernels::RoutinePlan;
use excubecl_matrix_kernels::{AttentionPlan, ProductPlan};

/// A kernel that is ready to run any number of times, from any number of threads at once.
pub struct Prepared(Plan);

enum Plan {
    Fused(Box<FusedPlan>),
    Product(Box<ProductPlan>),
    Attention(Box<AttentionPlan>),
    Routine(Box<RoutinePlan>),
}

impl Prepared {
    /// The kernel must have passed [`Kernel::verify`].
    pub fn new(kernel: &Kernel) -> Prepared {
        let Kernel { inputs, outputs, body } = kernel;
        Prepared(match body {
            Body::Fused(fused) => Plan::Fused(FusedPlan::new(fused, inputs, outputs).into()),
            Body::Product(product) => Plan::Product(ProductPlan::new(product, inputs, outputs).into()),
            Body::Attention(attention) => Plan::Attention(AttentionPlan::new(attention, inputs, outputs).into()),
            Body::Routine(routine) => Plan::Routine(RoutinePlan::new(routine, inputs, outputs).into()),
        })
    }

    /// Roughly how many nanoseconds it takes on one thread.
    pub fn cost(&self) -> u64 {
        match &self.0 {
            Plan::Fused(plan) => plan.cost(),
            Plan::Product(plan) => plan.cost(),
            Plan::Attention(plan) => plan.cost(),
            Plan::Routine(plan) => plan.cost(),
        }
    }

    /// The operands must have the kernel's types.
    #[inline]
    pub fn run(&self, context: &Context, inputs: &[Input], outputs: &[Output]) -> Result<(), OutOfMemory> {
        match &self.0 {
            Plan::Fused(plan) => plan.run(context, inputs, outputs),
            Plan::Product(plan) => plan.run(context, inputs, outputs),
            Plan::Attention(plan) => plan.run(context, inputs, outputs),
            Plan::Routine(plan) => plan.run(context, inputs, outputs),
        }
    }

    /// Whether it is small enough to record.
    pub fn fits_tape(&self) -> bool {
        match &self.0 {
            Plan::Fused(plan) => plan.fits_tape(),
            Plan::Product(plan) => plan.fits_tape(),
            Plan::Attention(_) | Plan::Routine(_) => false,
        }
    }

    /// # Safety
    /// It fits a tape, and the operands have its types. An input that has `derived` forms does not change while
    /// the tape lives.
    pub unsafe fn record<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        context: &Context,
        inputs: &[Input<'a>],
        outputs: &[Output<'a>],
    ) -> Result<(), OutOfMemory> {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.0 {
                Plan::Fused(plan) => plan.record(tape, inputs, outputs),
                Plan::Product(plan) => plan.record(tape, context, inputs, outputs),
                Plan::Attention(_) | Plan::Routine(_) => unreachable!("it fits no tape"),
            }
        }
    }
}
