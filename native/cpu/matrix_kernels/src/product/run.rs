//! Runs a planned product: shares out its blocks, and takes each finished one to the outputs.

use std::ops::Range;

use excubecl_fused_kernels::Block;
use excubecl_host::{Context, Input, OutOfMemory, Output, Scratch};

use super::bands::Bands;
use super::summer::{Piece, Summer};
use super::{Blocks, Factors, Method, ProductPlan, SMALL_BYTES};
use crate::finish::Finisher;
use crate::operand::{Reader, Region};
use crate::packed::Packed;
use crate::tasks::{Shared, share, threads_for, threads_to_wake};
use crate::terms::Terms;
use crate::tile::{MAX_TERMS, TILE_ROWS};
use crate::vector::{CACHE_LINE, MAX_LANES, Real, Widths};
use crate::workspace::Workspace;

/// The most elements of a right operand that are packed for one run. A larger one is packed block by block.
const MAX_TEMPORARY_PACK: usize = 8 << 20;

/// The same for a right operand with long, contiguous rows. Blocks copy those quickly and have fetched them ahead, so
/// a pack gains only if it stays in L2.
const MAX_PLAIN_PACK: usize = 64 << 10;

/// A right operand of up to this many elements is copied sooner than it is shared.
const TINY_LEN: usize = 64;

/// Up to this many rows, reading panels where they lie beats copying them, however their rows are spaced.
const FEW_ROWS: usize = 8 * TILE_ROWS;

/// Rows that are a multiple of this many bytes apart compete for the same sets of L2. With 198 rows on Zen 5, they are
/// then 7% slower in place than copied, and otherwise 3% quicker.
const CONFLICTING_STEP: usize = 4096;

/// Rows shorter than this reach the epilogue as one run.
const SHORT_ROW: usize = 64;

struct Run<'a, T> {
    plan: &'a ProductPlan,
    context: &'a Context,
    inputs: &'a [Input<'a>],
    outputs: &'a [Output<'a>],
    widths: Widths,
    blocks: Blocks,
    terms: Terms,
    /// Whether the right operand is best read where it lies.
    is_in_place: bool,
    packed: Option<Packed>,
    bands: Option<&'a Bands>,
    /// Where the inner loops can write the whole result themselves, with its rows padded.
    /// The result of each segment follows that of the one before.
    direct: Option<Shared<T>>,
}

pub fn run<T: Real>(
    plan: &ProductPlan,
    context: &Context,
    inputs: &[Input],
    outputs: &[Output],
) -> Result<(), OutOfMemory> {
    let (factors, right) = (&plan.factors, plan.factors.inputs(inputs)[1]);
    let (widths, terms) = (Widths::of::<T>(context.level), factors.terms(context.level));
    // Working memory follows from the threads that are worth waking, so that a later run needs no more than the first.
    let woken = threads_to_wake(context, plan.cost);
    let threads = if factors.method == Method::Tiles { woken } else { threads_for(context, plan.cost) };
    let blocks = plan.blocks(widths, terms, threads);
    let is_in_place = !terms.are_pairs() && is_best_in_place::<T>(factors, widths, right);
    let packs =
        factors.method == Method::Tiles && !is_in_place && blocks.rows.count > 1 && is_worth_packing(factors, widths);
    let packed = packs.then(|| Packed::new::<T>(context, &factors.right, right, terms)).transpose()?;
    let bands =
        (terms == Terms::Floats).then(|| Bands::find::<T>(factors, context.level, factors.inputs(inputs))).flatten();
    let bands = bands.as_ref();
    let mut run =
        Run::<T> { plan, context, inputs, outputs, widths, blocks, terms, is_in_place, packed, bands, direct: None };
    let (rows, columns) = (plan.factors.left.batch.len * plan.factors.left.lines.len, plan.factors.right.lines.len);
    let segment_len = rows * plan.factors.padded(widths, columns);
    // A core's prefetcher takes the neighbouring columns from the core that is adding to them. Summing in place then
    // measured 12% slower than summing in a private block and copying it (128 x 1536 x 384, two threads).
    let revisits_sums = plan.factors.method == Method::Stream || plan.factors.left.depth.len > MAX_TERMS;
    let is_contended = woken > 1 && run.blocks.columns.count > 1 && revisits_sums;
    let mut partial_sums = None;
    if plan.segments.count > 1 {
        let room = partial_sums.insert(Scratch::new(plan.segments.count * segment_len * size_of::<T>())?);
        run.direct = Some(Shared(room.start().cast()));
    } else if plan.factors.padded(widths, columns) == columns && !is_contended {
        run.direct = plan.finish.plain_target(outputs).map(|target| Shared(target.cast()));
    }
    share(context, threads, run.blocks.count() * plan.segments.count, &|space, tasks| run.work(space, tasks))?;
    if let Some(room) = partial_sums {
        // SAFETY: the scratch is this long and initialised, and the tasks that wrote to it are over.
        let sums = unsafe { std::slice::from_raw_parts_mut(room.start().cast(), plan.segments.count * segment_len) };
        add_segments::<T>(sums, segment_len);
        // SAFETY: the first segment now holds the whole result.
        unsafe {
            run.finish(
                &mut plan.finish.finisher(context, inputs, outputs)?,
                sums.as_mut_ptr(),
                segment_len / rows,
                0..rows,
                0..columns,
            )
        };
    }
    Ok(())
}

/// Weights are stored once, as they were given, so this is how the micro-kernel mostly meets them.
#[inline]
fn is_best_in_place<T: Real>(Factors { left, right, .. }: &Factors, widths: Widths, input: &Input) -> bool {
    let step = right.depth.stride.unsigned_abs() * size_of::<T>();
    let is_ready = right.dtype == T::DTYPE && right.lines.stride == 1 && right.lines.run == right.lines.len;
    let is_small = right.depth.len * step <= SMALL_BYTES;
    // A caller's own memory may be aligned otherwise in each run.
    let start = input.as_ptr().addr() + right.offset * size_of::<T>();
    let is_aligned = input.is_fixed && (start | step).is_multiple_of(CACHE_LINE);
    // AVX2's panels, whose rows are one cache line each, measured up to 70% slower in place.
    let is_wide = widths.panel * size_of::<T>() > CACHE_LINE;
    let is_spread = is_wide && (left.lines.len <= FEW_ROWS || !step.is_multiple_of(CONFLICTING_STEP));
    is_ready && (is_small || (is_aligned && is_spread && right.depth.run == right.depth.len))
}

/// Whether to copy the whole right operand once, when several blocks would otherwise each copy their part.
fn is_worth_packing(Factors { right, .. }: &Factors, widths: Widths) -> bool {
    let padded_len = right.len() / right.lines.len * right.lines.len.next_multiple_of(widths.panel);
    let is_plain = right.lines.stride == 1 && right.lines.run == right.lines.len && right.lines.len >= widths.panel;
    right.len() > TINY_LEN && padded_len <= if is_plain { MAX_PLAIN_PACK } else { MAX_TEMPORARY_PACK }
}

/// Adds a power of two of segments, pairwise, into the first.
fn add_segments<T: Real>(mut sums: &mut [T], segment_len: usize) {
    while sums.len() > segment_len {
        let (low, high) = sums.split_at_mut(sums.len() / 2);
        low.iter_mut().zip(high).for_each(|(sum, other)| *sum += *other);
        sums = low;
    }
}

impl<T: Real> Run<'_, T> {
    fn work(&self, space: &mut Workspace, tasks: &mut dyn Iterator<Item = usize>) -> Result<(), OutOfMemory> {
        let (plan, level) = (self.plan, self.context.level);
        let Workspace { readers: [left, right, ..], buffers: [block, totals, ..], .. } = space;
        let [left_input, right_input] = plan.factors.inputs(self.inputs);
        // SAFETY: the kernel was verified, and the pieces below divide up the product.
        let (left, right) = unsafe {
            let left = Reader::new(level, &plan.factors.left, left_input, left);
            (left, Reader::new(level, &plan.factors.right, right_input, right))
        };
        let mut summer = Summer {
            factors: &plan.factors,
            terms: self.terms,
            level,
            widths: self.widths,
            left,
            right,
            packed: self.packed.as_ref(),
            is_in_place: self.is_in_place,
            keeps_left: self.blocks.columns.count > 1,
            following: None,
            totals,
        };
        let mut finisher =
            self.direct.is_none().then(|| plan.finish.finisher(self.context, self.inputs, self.outputs)).transpose()?;
        for task in tasks {
            let (segment, batches, mut piece) = self.locate(task);
            summer.following = self.right_region(task + 1);
            let first_row = batches.start * plan.factors.left.lines.len + piece.rows.start;
            let rows = first_row..first_row + batches.len() * piece.rows.len();
            let (start, stride) = match &self.direct {
                Some(result) => {
                    let stride = self.plan.factors.padded(self.widths, plan.factors.right.lines.len);
                    let row = segment * plan.factors.left.batch.len * plan.factors.left.lines.len + first_row;
                    (result.at(row * stride + piece.columns.start), stride)
                }
                None => {
                    let stride = self.block_stride(piece.columns.len());
                    (block.reserve::<T>(rows.len() * stride + MAX_LANES)?, stride)
                }
            };
            // SAFETY: there is room for the block's padded rows, which belong to this task alone. A band's part starts
            // at a whole panel.
            unsafe {
                match self.bands {
                    None => summer.sum_each(batches, &mut piece, start, stride)?,
                    Some(bands) => bands.parts(&piece).try_for_each(|part| {
                        let [row, column] =
                            [part.rows.start - piece.rows.start, part.columns.start - piece.columns.start];
                        summer.sum(&part, start.add(row * stride + column), stride)
                    })?,
                }
            }
            if let Some(finisher) = &mut finisher {
                // SAFETY: the block has just been written.
                unsafe { self.finish(finisher, start, stride, rows, piece.columns) };
            }
        }
        Ok(())
    }

    /// Rows of one tile that are written once, in order, need no room between them: each covers what the last spilt.
    fn block_stride(&self, columns: usize) -> usize {
        let Factors { left, .. } = &self.plan.factors;
        let is_in_order = columns <= self.widths.panel
            && left.depth.len <= MAX_TERMS
            && (left.batch.len == 1 || left.lines.len <= TILE_ROWS);
        if is_in_order { columns } else { self.plan.factors.padded(self.widths, columns) }
    }

    /// A task's segment, its matrices, and its piece of each. Neighbouring tasks share their rows.
    #[inline]
    fn locate(&self, mut task: usize) -> (usize, Range<usize>, Piece) {
        let mut digit = |count: usize| match task < count {
            true => std::mem::take(&mut task),
            false => (task % count, task /= count).0,
        };
        let Blocks { batches, rows, columns } = &self.blocks;
        let [columns, rows, batches] = [columns, rows, batches].map(|parts| parts.get(digit(parts.count)));
        (task, batches, Piece { batch: 0, rows, columns, depth: self.plan.segments.get(task) })
    }

    /// What a task reads of the right operand, if there is such a task and that may be far from the cache.
    #[inline]
    fn right_region(&self, task: usize) -> Option<Region> {
        let Factors { right, method, .. } = &self.plan.factors;
        let is_far = *method == Method::Tiles && self.bands.is_none() && right.len() * right.dtype.size() > SMALL_BYTES;
        (is_far && task < self.blocks.count() * self.plan.segments.count).then(|| {
            let (_, batches, piece) = self.locate(task);
            Region { batch: batches.start, lines: piece.columns, depth: piece.depth }
        })
    }

    /// Takes finished sums to the outputs. Rows are counted through all the matrices.
    ///
    /// # Safety
    /// `start` holds these rows, and no other thread finishes the same elements.
    unsafe fn finish(
        &self,
        finisher: &mut Finisher,
        start: *mut T,
        mut row_stride: usize,
        rows: Range<usize>,
        columns: Range<usize>,
    ) {
        let pitch = self.plan.factors.right.lines.len;
        let first = rows.start * pitch + columns.start;
        let (rows, columns) = (rows.len(), columns.len());
        // SAFETY: the gaps close inside the block, and the outputs were verified to hold every result.
        unsafe {
            if columns == pitch && columns < row_stride && columns < SHORT_ROW {
                close_gaps(start, rows, columns, row_stride);
                row_stride = columns;
            }
            finisher.apply(Block { product: start.cast(), row_stride, first, rows, columns, pitch });
        }
    }
}

/// Moves rows that are `stride` apart next to each other.
unsafe fn close_gaps<T: Real>(start: *mut T, rows: usize, columns: usize, stride: usize) {
    for row in 1..rows {
        // SAFETY: both runs lie in the padded rows. A copy of a fixed size is one instruction, and what it takes
        // along from past the row's end lands before the next row's start.
        unsafe {
            let (from, to) = (start.add(row * stride), start.add(row * columns));
            match (columns, stride) {
                (..=4, 4..) => from.copy_to(to, 4),
                (..=8, 8..) => from.copy_to(to, 8),
                (..=16, 16..) => from.copy_to(to, 16),
                _ => from.copy_to(to, columns),
            }
        }
    }
}
