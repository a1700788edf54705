//! The SIMD interpreter for fused kernels.

mod reference;

use excubecl_host::{Context, Input, OutOfMemory, Output};
use excubecl_ir::{Fused, Instruction, Store, Type};

pub struct FusedPlan {
    fused: Fused,
    inputs: Vec<Type>,
    outputs: Vec<Type>,
}

/// A block of a product's results.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub product: *const u8,
    /// Elements between the rows of `product`.
    pub row_stride: usize,
    /// The flat index of the block's first element.
    pub first: usize,
    pub rows: usize,
    pub columns: usize,
    /// Flat indices between its rows.
    pub pitch: usize,
}

pub struct Epilogue<'a>(reference::Evaluator<'a>);

impl FusedPlan {
    pub fn new(fused: &Fused, inputs: &[Type], outputs: &[Type]) -> FusedPlan {
        FusedPlan { fused: fused.clone(), inputs: inputs.into(), outputs: outputs.into() }
    }

    pub fn cost(&self) -> u64 {
        (self.fused.element_count() as u64).saturating_mul(self.fused.instructions.len() as u64 * 10)
    }

    pub fn run(&self, _: &Context, inputs: &[Input], outputs: &[Output]) -> Result<(), OutOfMemory> {
        reference::Evaluator::new(&self.fused, (&self.inputs, inputs), (&self.outputs, outputs)).run();
        Ok(())
    }

    pub fn epilogue<'a>(&'a self, _: &Context, inputs: &'a [Input<'a>], outputs: &'a [Output<'a>]) -> Epilogue<'a> {
        Epilogue(reference::Evaluator::new(&self.fused, (&self.inputs, inputs), (&self.outputs, outputs)))
    }

    pub fn is_plain_store(&self) -> Option<&Store> {
        let [store] = &self.fused.stores[..] else { return None };
        (self.fused.instructions[store.value].0 == Instruction::Product).then_some(store)
    }
}

impl Epilogue<'_> {
    /// # Safety
    /// The block is readable and inside the kernel's shape, and no other thread applies the same indices.
    pub unsafe fn apply(&mut self, block: Block) {
        for (row, column) in (0..block.rows).flat_map(|row| (0..block.columns).map(move |column| (row, column))) {
            self.0.product = (block.product, row * block.row_stride + column);
            self.0.run_row(&[block.first + row * block.pitch + column]);
        }
    }
}

#[inline(always)]
pub fn exp<S: fearless_simd::Simd>(mut x: S::f32s) -> S::f32s {
    fearless_simd::SimdBase::as_mut_slice(&mut x).iter_mut().for_each(|x| *x = x.exp());
    x
}
