//! Runs the elementwise work that follows a matrix product on each block of results, while it is in cache.

use std::ops::Range;

use excubecl_host::{Context, Input, OutOfMemory, Output, Scratch};
use excubecl_ir::{Access, Fused, Instruction, Type};

use crate::execute::machine::Machine;
use crate::plan::Plan;

pub struct EpiloguePlan {
    plan: Plan,
    plain_store: Option<Access>,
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
    /// Flat indices between its rows: the product's columns, unless it has only one.
    pub pitch: usize,
}

/// An epilogue with its operands, and one thread's scratch memory.
pub struct Epilogue<'a> {
    machine: Machine<'a>,
    _scratch: Scratch,
    /// Bytes in an element of the product.
    size: usize,
}

impl EpiloguePlan {
    /// `fused` is the epilogue of a verified product, which has this many `columns`.
    pub fn new(fused: &Fused, inputs: &[Type], outputs: &[Type], columns: usize) -> EpiloguePlan {
        let plain_store = match &fused.stores[..] {
            [store] if fused.instructions[store.value].0 == Instruction::Product => Some(store.access.clone()),
            _ => None,
        };
        let plan = Plan::for_epilogue(fused, inputs, outputs, columns);
        EpiloguePlan { plan, plain_store }
    }

    /// Roughly how many nanoseconds all the blocks take on one thread.
    pub fn cost(&self) -> u64 {
        self.plan.cost
    }

    /// Where the product goes, if storing it is all there is to do.
    pub fn plain_store(&self) -> Option<&Access> {
        self.plain_store.as_ref()
    }

    /// # Safety
    /// The kernel has passed verification, and each operand is aligned and as long as its type says.
    pub unsafe fn bind<'a>(
        &'a self,
        context: &Context,
        inputs: &'a [Input],
        outputs: &'a [Output],
    ) -> Result<Epilogue<'a>, OutOfMemory> {
        let scratch = Scratch::new(self.plan.scratch.size)?;
        // SAFETY: the operands fit the plan, and the scratch memory stays with the machine.
        let machine = unsafe { Machine::new(&self.plan, context.level, inputs, outputs, scratch.start()) };
        Ok(Epilogue { machine, _scratch: scratch, size: self.plan.product_size() })
    }
}

impl Epilogue<'_> {
    /// # Safety
    /// The block is inside the kernel's shape, and readable from its first element to its last. No other
    /// thread applies the same indices.
    pub unsafe fn apply(&mut self, block: Block) {
        let Block { product, row_stride, first, rows, columns, pitch } = block;
        let space = &self.machine.plan.space;
        self.machine.product.0.row_stride = (row_stride * self.size) as isize;
        self.machine.product.1 = product.wrapping_add(((rows - 1) * row_stride + columns) * self.size);
        // SAFETY: each way covers the block.
        unsafe {
            if space.split > 0 {
                let (row, column) = (first / pitch, first % pitch);
                self.cover(product, row..row + rows, column..column + columns);
            } else if columns == pitch && columns == row_stride {
                self.cover(product, 0..1, first..first + rows * columns);
            } else {
                for row in 0..rows {
                    let first = first + row * pitch;
                    self.cover(product.add(row * row_stride * self.size), 0..1, first..first + columns);
                }
            }
        }
    }

    /// Runs the steps on boxes that make up these flat indices of the row axes and of the column axes.
    unsafe fn cover(&mut self, product: *const u8, rows: Range<usize>, columns: Range<usize>) {
        let plan = self.machine.plan;
        let (split, rank) = (plan.space.split, plan.space.shape.len());
        let mut column = columns.start;
        while column < columns.end {
            let width = self.fit_box(split..rank, column, plan.capacity.min(columns.end - column));
            let mut row = rows.start;
            while row < rows.end {
                let most = (plan.capacity / width).min(plan.kept_capacity).min(rows.end - row);
                let height = self.fit_box(0..split, row, most);
                let offset = (row - rows.start) * self.machine.product.0.row_stride as usize
                    + (column - columns.start) * self.size;
                self.machine.product.0.start = product.wrapping_add(offset).cast_mut();
                // SAFETY: the box is inside the block, and within the plan's capacity.
                unsafe { self.machine.run(&plan.steps) };
                row += height;
            }
            column += width;
        }
    }

    /// Sets these axes to the largest box that is a run of at most `most` flat indices from `first`.
    fn fit_box(&mut self, axes: Range<usize>, mut first: usize, mut most: usize) -> usize {
        let Machine { plan, origin, extent, .. } = &mut self.machine;
        let mut len = 1;
        for axis in axes.rev() {
            let size = plan.space.shape[axis];
            (origin[axis], first) = (first % size, first / size);
            extent[axis] = most.min(size - origin[axis]);
            most = if extent[axis] == size { most / size } else { 1 };
            len *= extent[axis];
        }
        len
    }
}
