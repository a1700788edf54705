//! A whole right operand as panels, made once for all the blocks that read it.

use excubecl_host::{Context, Input, Memory, OutOfMemory};

use crate::axes::Parts;
use crate::operand::{Operand, Reader, Region};
use crate::tasks::{share, threads_to_wake};
use crate::terms::Terms;
use crate::tile::{MAX_TERMS, Panels};
use crate::vector::{Real, Widths};

/// Columns that one task copies: enough for long reads of a row-major operand.
const TASK_COLUMNS: usize = 256;

/// For each matrix and each panel of it, every row of that panel.
pub struct Packed {
    memory: Memory,
    /// How many rows a panel has.
    depth: usize,
    is_paired: bool,
    panels_per_matrix: usize,
    widths: Widths,
}

impl Packed {
    /// Room for a batch of matrices, to be filled through [`Packed::panels`].
    pub fn empty<T>(widths: Widths, batch: usize, columns: usize, depth: usize) -> Result<Packed, OutOfMemory> {
        let panels_per_matrix = widths.panels(columns);
        let size = (batch * panels_per_matrix * depth).saturating_mul(widths.panel * size_of::<T>());
        Ok(Packed { memory: Memory::new(size)?, depth, is_paired: false, panels_per_matrix, widths })
    }

    /// `operand` stays inside `input`.
    pub fn new<T: Real>(
        context: &Context,
        operand: &Operand,
        input: &Input,
        terms: Terms,
    ) -> Result<Packed, OutOfMemory> {
        let widths = Widths::of::<T>(context.level);
        let (is_paired, rows) = (terms.are_pairs(), terms.elements(operand.depth.len));
        let packed = Packed { is_paired, ..Packed::empty::<T>(widths, operand.batch.len, operand.lines.len, rows)? };
        let columns = Parts::within(operand.lines.len, widths.panel, TASK_COLUMNS);
        let depths = Parts::within(operand.depth.len, widths.vector, MAX_TERMS);
        let per_matrix = columns.count * depths.count;
        share(
            context,
            threads_to_wake(context, operand.len() as u64 / 2),
            operand.batch.len * per_matrix,
            &|space, tasks| {
                // SAFETY: the kernel was verified, and the regions below divide up the operand.
                let mut reader = unsafe { Reader::new(context.level, operand, input, &mut space.readers[0]) };
                for task in tasks {
                    let (lines, depth) =
                        (columns.get(task % per_matrix / depths.count), depths.get(task % depths.count));
                    let region = Region { batch: task / per_matrix, lines, depth };
                    // SAFETY: each region has a place of its own in the memory.
                    unsafe {
                        match is_paired {
                            true => reader.pack_pairs(terms, &region, packed.panels::<T>(&region))?,
                            false => reader.pack(&region, packed.panels::<T>(&region)),
                        }
                    }
                }
                Ok(())
            },
        )?;
        Ok(packed)
    }

    /// The region starts at the start of a panel, and of a pair.
    #[inline]
    pub fn panels<T>(&self, region: &Region) -> Panels<T> {
        let panel = region.batch * self.panels_per_matrix + self.widths.panels(region.lines.start);
        let row = region.depth.start >> usize::from(self.is_paired);
        Panels::packed(self.memory.start().cast(), self.depth, self.widths).skip(row, panel)
    }
}
