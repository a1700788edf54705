//! Runs one kernel on host memory.

use excubecl_fused_kernels::FusedPlan;
pub use excubecl_host::*;
use excubecl_ir::{Body, Kernel, Precision, Type, Verified};
use excubecl_library_kernels::RoutinePlan;
pub use excubecl_loop_kernels::*;
use excubecl_matrix_kernels::{AttentionPlan, ProductPlan, QuantizedPlan};

/// A kernel that is ready to run any number of times, from any number of threads at once.
pub struct Prepared {
    plan: Plan,
    inputs: Box<[Extent]>,
    outputs: Box<[Extent]>,
}

/// What an operand's memory must be like.
struct Extent {
    size: usize,
    alignment: usize,
}

impl Extent {
    fn of(ty: &Type) -> Extent {
        Extent { size: ty.size(), alignment: ty.dtype.size() }
    }

    #[inline]
    fn admits(&self, start: *const u8, size: usize) -> bool {
        size >= self.size && start.addr() & (self.alignment - 1) == 0
    }
}

enum Plan {
    Fused(Box<FusedPlan>),
    Product(Box<ProductPlan>),
    Quantized(Box<QuantizedPlan>),
    Attention(Box<AttentionPlan>),
    Routine(Box<RoutinePlan>),
}

impl Prepared {
    pub fn new(kernel: Verified, precision: Precision) -> Prepared {
        let Kernel { inputs, outputs, body } = kernel.kernel();
        let plan = match body {
            Body::Fused(fused) => Plan::Fused(FusedPlan::new(fused, inputs, outputs).into()),
            Body::Product(product) => Plan::Product(ProductPlan::new(product, inputs, outputs, precision).into()),
            Body::Attention(attention) => {
                Plan::Attention(AttentionPlan::new(attention, inputs, outputs, precision).into())
            }
            Body::BiasedAttention(attention) => {
                Plan::Attention(AttentionPlan::new(&attention.upgraded(), inputs, outputs, precision).into())
            }
            Body::QuantizedProduct(product, matrix) => {
                Plan::Quantized(QuantizedPlan::new(product, *matrix, inputs, outputs, precision).into())
            }
            Body::Routine(routine) => Plan::Routine(RoutinePlan::new(routine, inputs, outputs).into()),
        };
        Prepared {
            plan,
            inputs: inputs.iter().map(Extent::of).collect(),
            outputs: outputs.iter().map(Extent::of).collect(),
        }
    }

    /// Roughly how many nanoseconds it takes on one thread.
    pub fn cost(&self) -> u64 {
        match &self.plan {
            Plan::Fused(plan) => plan.cost(),
            Plan::Product(plan) => plan.cost(),
            Plan::Attention(plan) => plan.cost(),
            Plan::Quantized(plan) => plan.cost(),
            Plan::Routine(plan) => plan.cost(),
        }
    }

    /// # Panics
    /// If an operand is missing, too short for its type or not aligned to its elements.
    #[inline]
    pub fn run(&self, context: &Context, inputs: &[Input], outputs: &[Output]) -> Result<(), OutOfMemory> {
        self.check(inputs, outputs);
        // SAFETY: `new` takes only verified kernels, and the operands have just been checked.
        unsafe {
            match &self.plan {
                Plan::Fused(plan) => plan.run(context, inputs, outputs),
                Plan::Product(plan) => plan.run(context, inputs, outputs),
                Plan::Attention(plan) => plan.run(context, inputs, outputs),
                Plan::Quantized(plan) => plan.run(context, inputs, outputs),
                Plan::Routine(plan) => plan.run(context, inputs, outputs),
            }
        }
    }

    #[inline]
    fn check(&self, inputs: &[Input], outputs: &[Output]) {
        let fits = (inputs.len(), outputs.len()) == (self.inputs.len(), self.outputs.len())
            && self.inputs.iter().zip(inputs).all(|(extent, input)| extent.admits(input.as_ptr(), input.size()))
            && self.outputs.iter().zip(outputs).all(|(extent, output)| extent.admits(output.as_ptr(), output.size()));
        assert!(fits, "the operands do not fit the kernel");
    }
}
