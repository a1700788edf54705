//! Products whose right operand is a quantised matrix, which is read where it lies.
//!
//! `floats` decodes a little of it at a time for the ordinary micro-kernel. Where the precision allows, `bytes` instead
//! quantises the left operand too, and multiplies the codes themselves.

mod bytes;
mod floats;
mod instructions;
#[cfg(test)]
mod tests;

use std::ops::Range;

use excubecl_fused_kernels::Block;
use excubecl_host::{Context, Input, OutOfMemory, Output};
use excubecl_ir::{Precision, Product, Quantized, Reading, Role, Type};

use crate::axes::Parts;
use crate::finish::FinishPlan;
use crate::operand::{Operand, Reader};
use crate::tasks::{share, threads_for};
use crate::workspace::Workspace;
use instructions::InstructionSet;

/// Every tile's height divides this.
const ROW_UNIT: usize = 12;
/// The rows of a block. Their codes stay in L2 while the matrix passes, and floats need more to pay for decoding.
const BYTE_ROWS: usize = 4 * ROW_UNIT;
const FLOAT_ROWS: usize = 8 * ROW_UNIT;
/// Results in a block, which stay in cache until the epilogue has read them.
const BLOCK_LEN: usize = 12 << 10;
/// Blocks start at a multiple of this many columns, which is whole panels and whole groups.
const COLUMN_UNIT: usize = 64;
/// With this many tasks each, threads that start late or run slowly finish together.
const TASKS_PER_THREAD: usize = 4;

pub struct QuantizedPlan {
    left: Operand,
    matrix: Quantized,
    /// The lines that are the product's columns or, if `sums_lines`, the depth that is.
    columns: Range<usize>,
    sums_lines: bool,
    may_quantize_left: bool,
    finish: FinishPlan,
    cost: u64,
}

/// A block of the result, with room for whole units of rows and of columns.
struct Piece {
    rows: Range<usize>,
    /// In the matrix, from the start of a unit.
    columns: Range<usize>,
    sums: *mut f32,
    stride: usize,
}

impl QuantizedPlan {
    pub fn new(product: &Product, matrix: Quantized, inputs: &[Type], outputs: &[Type], precision: Precision) -> Self {
        let roles = [Role::Batch, Role::Row, Role::Depth].map(|role| product.axes(role));
        let left = Operand::new(&product.lhs, inputs[0].dtype, roles);
        let (columns, sums_lines) = match matrix.reading_in(product).expect("the kernel is verified") {
            Reading::Lines(lines) => (lines, false),
            Reading::Depth => (0..matrix.depth, true),
        };
        let may_quantize_left = precision == Precision::Int8 && !sums_lines;
        // A core does about 40 f32 or 130 byte multiply-adds, and reads about 12 bytes of a short stream, in a nanosecond.
        let weights = (columns.len() * left.depth.len) as f64;
        let terms = weights * left.lines.len as f64;
        let arithmetic = if may_quantize_left { terms / 130.0 } else { terms / 40.0 + weights / 30.0 };
        let finish = FinishPlan::new(product, inputs, outputs);
        let cost = ((600.0 + arithmetic + weights * matrix.bits as f64 / 96.0) as u64).saturating_add(finish.cost());
        QuantizedPlan { left, matrix, columns, sums_lines, may_quantize_left, finish, cost }
    }

    /// Roughly how many nanoseconds it takes on one thread.
    pub fn cost(&self) -> u64 {
        self.cost
    }

    /// # Safety
    /// The kernel has passed verification, and each operand is aligned and as long as its type says.
    pub unsafe fn run(&self, context: &Context, inputs: &[Input], outputs: &[Output]) -> Result<(), OutOfMemory> {
        let set = InstructionSet::best(context.level).filter(|_| self.may_quantize_left);
        // SAFETY: the operands are those of the verified kernel, and `best` gives only a set that the level has.
        unsafe { self.run_with(set, context, inputs, outputs) }
    }

    /// As [`QuantizedPlan::run`], in bytes if there is a `set`, and otherwise in floats.
    unsafe fn run_with(
        &self,
        set: Option<InstructionSet>,
        context: &Context,
        inputs: &[Input],
        outputs: &[Output],
    ) -> Result<(), OutOfMemory> {
        let threads = threads_for(context, self.cost);
        let (rows, columns) = self.blocks(if set.is_some() { BYTE_ROWS } else { FLOAT_ROWS }, threads);
        let first_column = self.columns.end - columns.len;
        share(context, threads, rows.count * columns.count, &|space, tasks| {
            let Workspace { readers: [reader, ..], buffers: [sums, prepared, spare, ..], steps, .. } = space;
            // SAFETY: the kernel is verified, and the pieces divide up the product.
            let mut left = unsafe { Reader::<f32>::new(context.level, &self.left, &inputs[0], reader) };
            let mut finisher = self.finish.finisher(context, inputs, outputs)?;
            let words = inputs[1].as_ptr().cast::<u32>();
            let mut quantized_rows: Option<bytes::Rows> = None;
            for task in tasks {
                let (rows, part) = (rows.get(task / columns.count), columns.get(task % columns.count));
                let stride = part.len().next_multiple_of(COLUMN_UNIT);
                let sums = sums.reserve(rows.len().next_multiple_of(ROW_UNIT) * stride)?;
                let piece = Piece { rows, columns: first_column + part.start..first_column + part.end, sums, stride };
                match set {
                    Some(set) => {
                        let rows = match quantized_rows.take().filter(|kept| kept.range == piece.rows) {
                            Some(kept) => kept,
                            None => {
                                let first_panel = piece.columns.start / Quantized::PANEL_LINES;
                                bytes::start_fetching(words.wrapping_add(first_panel * self.matrix.panel_words()));
                                bytes::Rows::new(set, self.matrix, &mut left, piece.rows.clone(), prepared)?
                            }
                        };
                        // SAFETY: the piece is inside the product, and the input holds the matrix's words.
                        unsafe { quantized_rows.insert(rows).multiply(words, &piece) }
                    }
                    None => {
                        let room = floats::Room { decoded: prepared, transposed: spare, steps };
                        // SAFETY: as above.
                        unsafe { floats::multiply(self, context.level, &mut left, words, &piece, room)? }
                    }
                }
                // SAFETY: the piece has just been summed, and belongs to this task alone.
                unsafe { finisher.apply(self.block(&piece)) };
            }
            Ok(())
        })
    }

    /// How the rows are cut, and the columns from the start of the first one's unit.
    fn blocks(&self, max_rows: usize, threads: usize) -> (Parts, Parts) {
        let rows = Parts::within(self.left.lines.len, ROW_UNIT, max_rows);
        let len = self.columns.len() + self.columns.start % COLUMN_UNIT;
        let widest = (BLOCK_LEN / rows.len.clamp(ROW_UNIT, max_rows)).next_multiple_of(COLUMN_UNIT);
        let mut columns = Parts::within(len, COLUMN_UNIT, widest);
        if threads > 1 {
            let wanted = (threads * TASKS_PER_THREAD).div_ceil(rows.count);
            columns.count = columns.count.max(wanted.min(len.div_ceil(COLUMN_UNIT)));
        }
        (rows, columns)
    }

    /// The part of a piece that is in the product.
    fn block(&self, piece: &Piece) -> Block {
        let (start, pitch) = (piece.columns.start.max(self.columns.start), self.columns.len());
        Block {
            product: piece.sums.wrapping_add(start - piece.columns.start).cast(),
            row_stride: piece.stride,
            first: piece.rows.start * pitch + start - self.columns.start,
            rows: piece.rows.len(),
            columns: piece.columns.end - start,
            pitch,
        }
    }
}
