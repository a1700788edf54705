//! Puts a small product on a tape, with its offset tables and its pack made once.

use excubecl_fused_kernels::{TILE_BYTES, Tape};
use excubecl_host::{Context, Input, OutOfMemory, Output};

use super::run::close_gaps;
use super::summer::{Piece, Summer};
use super::{Factors, Method, ProductPlan};
use crate::operand::Reader;
use crate::packed::Packed;
use crate::vector::{Real, Widths, with_real};
use crate::workspace::Workspace;

/// A dearer product, in nanoseconds, hardly notices a launch, and may be worth sharing between threads.
const MAX_COST: u64 = 8000;

impl ProductPlan {
    pub fn fits_tape(&self) -> bool {
        self.cost <= MAX_COST && self.segments.count == 1 && self.winograd.is_none() && self.finish.epilogue.fits_tape()
    }

    /// # Safety
    /// It fits a tape, and the operands have its types. A fixed input does not change while
    /// the tape lives.
    pub unsafe fn record<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        context: &Context,
        inputs: &[Input<'a>],
        outputs: &[Output<'a>],
    ) -> Result<(), OutOfMemory> {
        // SAFETY: the caller's promise.
        with_real!(self.lane, T => unsafe { self.record_as::<T>(tape, context, inputs, outputs) })
    }

    unsafe fn record_as<'a, T: Real>(
        &'a self,
        tape: &mut Tape<'a>,
        context: &Context,
        inputs: &[Input<'a>],
        outputs: &[Output<'a>],
    ) -> Result<(), OutOfMemory> {
        let (level, widths) = (context.level, Widths::of::<T>(context.level));
        // A matrix that never changes is worth packing, however few lines it meets.
        let mut factors = self.factors.clone();
        if factors.right.lines.len == 1 && factors.inputs(inputs)[0].is_fixed {
            factors = Factors { left: factors.right, right: factors.left, is_swapped: !factors.is_swapped, ..factors };
        }
        let [left_input, right_input] = factors.inputs(inputs);
        let packs = right_input.is_fixed && factors.right.lines.len > 1;
        if packs {
            factors.method = Method::Tiles;
        }
        let terms = factors.terms(level);
        let packed = packs.then(|| Packed::new::<T>(context, &factors.right, right_input, terms)).transpose()?;
        let (batch, rows, columns) = (factors.left.batch.len, factors.left.lines.len, factors.right.lines.len);
        let stride = factors.padded(widths, columns);
        let sums = tape.reserve(batch * rows * stride * size_of::<T>() + TILE_BYTES)?.cast::<T>();
        // SAFETY: the tape keeps what the summer borrows, and there is room for all the padded rows.
        unsafe {
            let (factors, packed) = (&*tape.keep(factors), (*tape.keep(packed)).as_ref());
            let Workspace { readers: [left, right, ..], buffers: [totals, ..], .. } =
                &mut *tape.keep(Workspace::default());
            let left = Reader::new(level, &factors.left, left_input, left);
            let right = Reader::new(level, &factors.right, right_input, right);
            let mut summer = Summer {
                factors,
                terms,
                level,
                widths,
                left,
                right,
                packed,
                is_in_place: false,
                keeps_left: false,
                following: None,
                totals,
            };
            let mut piece = Piece { batch: 0, rows: 0..rows, columns: 0..columns, depth: 0..factors.left.depth.len };
            let mut multiply = move |sums: *mut T| {
                summer.sum_each(0..batch, &mut piece, sums, stride)?;
                if columns < stride {
                    close_gaps(sums, batch * rows, columns, stride);
                }
                Ok(())
            };
            // This takes all the working memory that it will ever need.
            multiply(sums)?;
            let direct = self.finish.plain_target(outputs).filter(|_| columns == stride);
            let target = direct.map_or(sums, <*mut u8>::cast);
            tape.call(move || multiply(target).expect("its working memory is large enough"));
            if direct.is_some() { Ok(()) } else { self.finish.epilogue.record(tape, inputs, outputs, sums.cast()) }
        }
    }
}
