//! Plans a batch of matrix products: which inner loop computes it, and how it is cut into tasks.

mod bands;
mod run;
mod summer;

use fearless_simd::Level;

use excubecl_host::{Context, Input, OutOfMemory, Output};
use excubecl_ir::{Lane, Precision, Product, Role, Type};

use crate::axes::Parts;
use crate::finish::FinishPlan;
use crate::operand::Operand;
use crate::stored::is_readable;
use crate::tasks::is_balanced;
use crate::terms::Terms;
use crate::tile::{MAX_TERMS, TILE_ROWS};
use crate::vector::{MAX_LANES, Widths, with_real};
use crate::winograd::Winograd;
use crate::{dots, stream};

/// Columns of a block. Its panels, and the next ones being prefetched, take half of a 512 KB cache. On Zen 3,
/// 64 to 256 columns and 96 to 384 rows are all within 2% of the best.
const BLOCK_COLUMNS: usize = 128;
/// Results in a block, which stay in cache until the epilogue has read them. Its rows share a copy of the panels.
const BLOCK_LEN: usize = 288 * BLOCK_COLUMNS;
/// Keeps the offset table of a narrow block small.
const MAX_BLOCK_ROWS: usize = 128 * TILE_ROWS;
/// A right operand of up to this many bytes is near enough for any order of reading.
const SMALL_BYTES: usize = 32 << 10;
/// A result of up to this many elements may be too few tasks, so its depth is shared out as well.
const SMALL_RESULT: usize = 128 * 128;
/// With fewer rows, columns or steps than this, rounding the operands to bf16 takes about the time that it saves.
const MIN_TO_ROUND: usize = 16;
/// The shortest run of columns that is worth streaming.
const MIN_STREAM: usize = 64;
/// Enough tasks for a few threads, each long enough that adding up the segments costs under 1%.
const MAX_SEGMENTS: usize = 16;
const MIN_SEGMENT_DEPTH: usize = 4 * MAX_TERMS;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Method {
    /// The micro-kernel on cache-sized blocks.
    Tiles,
    /// For a few rows, when the right operand is contiguous along its columns.
    Stream,
    /// For a few rows or columns, when the larger operand is contiguous along the depth.
    Dots,
}

/// What is multiplied, and by which inner loop.
#[derive(Clone)]
struct Factors {
    left: Operand,
    right: Operand,
    /// Whether the left operand is input 1. A single column can be computed as a single row.
    is_swapped: bool,
    /// The lane that was asked for, which is not the plan's if it is an integer.
    lane: Lane,
    method: Method,
    /// Whether the operands are rounded to bf16, if the processor gains from that.
    rounds: bool,
}

pub struct ProductPlan {
    factors: Factors,
    lane: Lane,
    /// Parts of the depth whose sums are made apart, and added at the end.
    segments: Parts,
    /// A quicker way, which is tried first.
    winograd: Option<Box<Winograd>>,
    finish: FinishPlan,
    cost: u64,
}

/// The blocks of the result. Unlike the segments, they may depend on the number of threads.
struct Blocks {
    /// A block has several matrices only if it has all of each.
    batches: Parts,
    rows: Parts,
    columns: Parts,
}

impl Blocks {
    fn count(&self) -> usize {
        self.batches.count * self.rows.count * self.columns.count
    }

    /// Among few tasks, it also matters that none has twice the panels of another.
    fn is_balanced(&self, segments: usize, threads: usize) -> bool {
        let (tasks, panels) = (self.count() * segments, self.columns.len.div_ceil(self.columns.unit));
        let is_even = panels.is_multiple_of(self.columns.count) || panels > 2 * self.columns.count;
        let has_whole_rows = (tasks / self.columns.count).is_multiple_of(threads);
        is_balanced(tasks, threads) && (is_even || has_whole_rows || tasks >= 3 * threads)
    }
}

impl ProductPlan {
    pub fn new(product: &Product, inputs: &[Type], outputs: &[Type], precision: Precision) -> ProductPlan {
        let roles = |lines| [Role::Batch, lines, Role::Depth].map(|role| product.axes(role));
        // Integers travel as the f32 with their bits, and only the micro-kernel knows better.
        let wraps = !product.lane.is_float();
        let lane = if wraps { Lane::F32 } else { product.lane };
        let dtypes = [0, 1]
            .map(|at| inputs[at].dtype)
            .map(|dtype| if dtype == product.lane.dtype() { lane.dtype() } else { dtype });
        let mut left = Operand::new(&product.lhs, dtypes[0], roles(Role::Row));
        let mut right = Operand::new(&product.rhs, dtypes[1], roles(Role::Column));
        let is_swapped = right.lines.len == 1 && left.lines.len > 1 && left.lines.stride == 1;
        if is_swapped {
            (left, right) = (right, left);
        }
        let finish = FinishPlan::new(product, inputs, outputs);
        let method = if wraps { Method::Tiles } else { choose_method(&left, &right, lane) };
        let rounds = precision >= Precision::Bf16
            && [left.lines.len, right.lines.len, left.depth.len].iter().all(|&len| len >= MIN_TO_ROUND);
        ProductPlan {
            segments: if wraps {
                Parts { len: left.depth.len, unit: 1, count: 1 }
            } else {
                choose_segments(&left, &right, method)
            },
            cost: estimate(&left, &right, lane).saturating_add(finish.cost()),
            winograd: Winograd::new(product, inputs).map(Box::new),
            lane,
            factors: Factors { left, right, is_swapped, lane: product.lane, method, rounds },
            finish,
        }
    }

    /// Roughly how many nanoseconds it takes on one thread.
    pub fn cost(&self) -> u64 {
        self.cost
    }

    /// # Safety
    /// The kernel has passed verification, and each operand is aligned and as long as its type says.
    pub unsafe fn run(&self, context: &Context, inputs: &[Input], outputs: &[Output]) -> Result<(), OutOfMemory> {
        if let Some(winograd) = &self.winograd
            && !(self.factors.rounds && self.factors.terms(context.level).are_pairs())
            && winograd.run(context, &self.finish, inputs, outputs)?
        {
            return Ok(());
        }
        with_real!(self.lane, T => run::run::<T>(self, context, inputs, outputs))
    }

    fn blocks(&self, widths: Widths, terms: Terms, threads: usize) -> Blocks {
        let (batch, rows, columns) =
            (self.factors.left.batch.len, self.factors.left.lines.len, self.factors.right.lines.len);
        let is_copied = |operand: &Operand| operand.dtype != self.lane.dtype() || operand.depth.stride != 1;
        let is_read_in_place = |Operand { dtype, depth, .. }: &Operand| {
            is_readable(*dtype, self.lane.dtype()) && depth.is_contiguous(&(0..depth.len))
        };
        let (max_rows, max_columns) = match self.factors.method {
            // A copy of the left operand is made for each block, so wider ones spread its cost. Pairs are kept.
            Method::Tiles if is_copied(&self.factors.left) && !terms.are_pairs() => (MAX_BLOCK_ROWS, 2 * BLOCK_COLUMNS),
            // Memory delivers long runs best.
            Method::Dots if is_read_in_place(&self.factors.right) => (MAX_BLOCK_ROWS, 8 * BLOCK_COLUMNS),
            Method::Tiles | Method::Dots => (MAX_BLOCK_ROWS, BLOCK_COLUMNS * 4 / self.lane.size()),
            Method::Stream => (TILE_ROWS, 16 * BLOCK_COLUMNS),
        };
        let block_len = widths.padded(columns.min(max_columns));
        let max_rows = max_rows.min(BLOCK_LEN / block_len / TILE_ROWS * TILE_ROWS);
        let mut blocks = Blocks {
            batches: Parts { len: batch, unit: 1, count: batch },
            rows: Parts::within(rows, TILE_ROWS, max_rows),
            columns: Parts::within(columns, widths.panel, max_columns),
        };
        if batch > 1 && blocks.count() == batch {
            // Small matrices share a block, and so one call of the epilogue.
            let per_block = (BLOCK_LEN / 8 / (rows * block_len)).min(batch / (4 * threads)).max(1);
            blocks.batches = Parts::within(batch, 1, per_block);
        }
        while !blocks.is_balanced(self.segments.count, threads) && blocks.batches.count == batch {
            // Memory delivers long runs best, so a stream is cut no finer than one task for each thread.
            if self.factors.method == Method::Stream && (blocks.count() * self.segments.count).is_multiple_of(threads) {
                break;
            }
            if blocks.columns.can_split(BLOCK_COLUMNS / 2) {
                blocks.columns.count += 1;
            } else if blocks.rows.can_split(2 * TILE_ROWS) {
                blocks.rows.count += 1;
            } else if blocks.columns.can_split(widths.panel) {
                blocks.columns.count += 1;
            } else {
                break;
            }
        }
        blocks
    }
}

impl Factors {
    #[inline]
    fn terms(&self, level: Level) -> Terms {
        let (dtypes, lane) = ([self.left.dtype, self.right.dtype], self.lane.dtype());
        match self.method {
            Method::Tiles => match Terms::of(dtypes, lane, level) {
                // A product of integers may have been put in f32 because it is exact there.
                Terms::Floats if self.rounds && dtypes.iter().any(|dtype| dtype.is_float()) => {
                    Terms::rounded(dtypes, lane, level)
                }
                exact => exact,
            },
            Method::Stream | Method::Dots => Terms::Floats,
        }
    }

    /// The room that the inner loop needs for a row of this many results.
    #[inline]
    fn padded(&self, widths: Widths, columns: usize) -> usize {
        if self.method == Method::Tiles { widths.padded(columns) } else { columns }
    }

    /// The left input and the right one.
    fn inputs<'i, 'a>(&self, inputs: &'i [Input<'a>]) -> [&'i Input<'a>; 2] {
        [self.is_swapped, !self.is_swapped].map(|at| &inputs[usize::from(at)])
    }
}

fn choose_method(left: &Operand, right: &Operand, lane: Lane) -> Method {
    let (rows, columns) = (left.lines.len, right.lines.len);
    let larger = if rows > columns { left } else { right };
    let runs_along_depth = larger.depth.stride == 1 && larger.depth.run >= dots::MIN_DEPTH;
    let is_small = right.dtype == lane.dtype() && columns * right.depth.len <= SMALL_BYTES / lane.size();
    if rows.min(columns) <= dots::MAX_FEW && runs_along_depth {
        Method::Dots
    } else if rows <= stream::MAX_ROWS
        && right.lines.stride == 1
        && right.lines.run >= MIN_STREAM
        && is_readable(right.dtype, lane.dtype())
        && !is_small
    {
        Method::Stream
    } else {
        Method::Tiles
    }
}

fn choose_segments(left: &Operand, right: &Operand, method: Method) -> Parts {
    let (results, depth) = (left.batch.len * left.lines.len * right.lines.len, left.depth.len);
    // Segments give each thread one run of a streamed matrix, where blocks of columns would give it many.
    let least = if method == Method::Stream { MIN_SEGMENT_DEPTH / 4 } else { MIN_SEGMENT_DEPTH };
    let count = if results <= SMALL_RESULT { (depth / least).clamp(1, MAX_SEGMENTS) } else { 1 };
    Parts { len: depth, unit: MAX_LANES, count: 1 << count.ilog2() }
}

/// A core does about 40 f32 multiply-adds, and reads about 20 bytes, in a nanosecond.
fn estimate(left: &Operand, right: &Operand, lane: Lane) -> u64 {
    let terms = left.len() as f64 * right.lines.len.next_multiple_of(8) as f64 * (lane.size() / 4) as f64;
    let bytes: f64 = [left, right].iter().map(|operand| operand.len() as f64 * operand.dtype.size() as f64).sum();
    (50.0 + 20.0 * left.batch.len as f64 + terms / 40.0 + bytes / 20.0) as u64
}
