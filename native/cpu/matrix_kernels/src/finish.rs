//! Takes finished blocks of a product to the outputs.

use excubecl_fused_kernels::{Block, Epilogue, EpiloguePlan};
use excubecl_host::{Context, Input, OutOfMemory, Output};
use excubecl_ir::{Product, Role, Type};

pub struct FinishPlan {
    pub epilogue: EpiloguePlan,
    /// The output and byte offset at which results are stored densely and unchanged, if that is the whole epilogue.
    plain_store: Option<(usize, usize)>,
    element_size: usize,
}

impl FinishPlan {
    pub fn new(product: &Product, inputs: &[Type], outputs: &[Type]) -> FinishPlan {
        let (epilogue, element_size) =
            (EpiloguePlan::new(&product.epilogue, inputs, outputs, product.size(Role::Column)), product.lane.size());
        let plain_store = epilogue.plain_store().and_then(|access| {
            let is_dense = access.lookups.is_empty() && access.layout.is_contiguous();
            let keeps_type = outputs[access.operand].dtype == product.lane.dtype();
            (is_dense && keeps_type).then_some((access.operand, access.layout.offset * element_size))
        });
        FinishPlan { epilogue, plain_store, element_size }
    }

    pub fn cost(&self) -> u64 {
        if self.plain_store.is_some() { 0 } else { self.epilogue.cost() }
    }

    /// Where the whole result goes, if it can simply be written there.
    #[inline]
    pub fn plain_target(&self, outputs: &[Output]) -> Option<*mut u8> {
        self.plain_store.map(|(output, offset)| outputs[output].as_ptr().wrapping_add(offset))
    }

    /// For one thread.
    #[inline]
    pub fn finisher<'a>(
        &'a self,
        context: &'a Context,
        inputs: &'a [Input],
        outputs: &'a [Output],
    ) -> Result<Finisher<'a>, OutOfMemory> {
        Ok(match self.plain_target(outputs) {
            Some(target) => Finisher { epilogue: None, target, element_size: self.element_size },
            None => {
                // SAFETY: only `ProductPlan::run` comes here, with the operands that it was given.
                let epilogue = Some(unsafe { self.epilogue.bind(context, inputs, outputs)? });
                Finisher { epilogue, target: std::ptr::null_mut(), element_size: self.element_size }
            }
        })
    }
}

pub struct Finisher<'a> {
    epilogue: Option<Epilogue<'a>>,
    /// Where blocks are copied to if there is no epilogue.
    target: *mut u8,
    element_size: usize,
}

impl Finisher<'_> {
    /// # Safety
    /// The block is readable and inside the result, and no other thread finishes the same elements.
    #[inline]
    pub unsafe fn apply(&mut self, block: Block) {
        let Block { product, row_stride, first, rows, columns, pitch } = block;
        if let Some(epilogue) = &mut self.epilogue {
            // SAFETY: the epilogue stores only this block's elements, which no other thread has.
            return unsafe { epilogue.apply(block) };
        }
        let (runs, len) = if row_stride == columns && pitch == columns { (1, rows * columns) } else { (rows, columns) };
        for run in 0..runs {
            let size = self.element_size;
            // SAFETY: each run lies in the block, and the output was verified to hold every result.
            unsafe {
                product.add(run * row_stride * size).copy_to(self.target.add((first + run * pitch) * size), len * size)
            };
        }
    }
}
