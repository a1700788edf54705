//! Attention, one block of queries against one block of keys at a time.
//!
//! The scores of a few queries go from the first product through the softmax to the second while they are in
//! cache. Each query keeps its greatest score so far, and rescales its sums when a later block raises it.

mod softmax;

use std::ops::Range;

use fearless_simd::Level;

use excubecl_host::{Context, Input, Memory, OutOfMemory, Output, narrow};
use excubecl_ir::{Attention, DType, Lane, Layout, Precision, Type};

use crate::axes::{Parts, Steps};
use crate::dots::{self, Dots};
use crate::gather::Source;
use crate::operand::{Operand, Reader, Region};
use crate::stored::RunLoop;
use crate::tasks::{Shared, is_balanced, share, threads_for};
use crate::tile::{self, Lines, MAX_TERMS, Panels, Sums, TILE_ROWS};
use crate::vector::{MAX_LANES, MAX_PANEL, Widths};
use crate::workspace::{Buffer, Workspace};
use softmax::{Running, Scores};

/// Queries that share one copy of the keys and values.
const BLOCK_QUERIES: usize = 64 * TILE_ROWS;
/// Queries whose scores are held at once.
const GROUP_QUERIES: usize = 2 * TILE_ROWS;

/// Far more working memory than any real model's attention needs.
const MAX_UNCHECKED_BYTES: usize = 64 << 20;

pub struct AttentionPlan {
    query: Operand,
    key: Operand,
    /// Its lines are its columns, and its depth is the keys.
    value: Operand,
    bias: Option<Operand>,
    scale: f32,
    result: DType,
    /// Whether there are so few queries that the keys are better read where they lie.
    uses_dots: bool,
    cost: u64,
}

impl AttentionPlan {
    /// The kernel has passed verification.
    pub fn new(attention: &Attention, inputs: &[Type], outputs: &[Type], _precision: Precision) -> AttentionPlan {
        let rank = attention.batch().len();
        let operand = |layout: &Layout, input: usize, lines: usize, depth: usize| {
            Operand::new(layout, inputs[input].dtype, [0..rank, lines..lines + 1, depth..depth + 1])
        };
        let (query, key) = (operand(&attention.query, 0, rank, rank + 1), operand(&attention.key, 1, rank, rank + 1));
        let [queries, keys, depth, width] = attention.sizes().map(|size| size as f64);
        // A core does about 40 multiply-adds or 2 exponentials, or reads 5 elements, in a nanosecond.
        let per_key = queries * ((depth + width) / 40.0 + 0.5) + (depth + width) / 5.0;
        AttentionPlan {
            value: operand(&attention.value, 2, rank + 1, rank),
            bias: attention.bias.as_ref().map(|bias| operand(bias, 3, rank, rank + 1)),
            scale: attention.scale.to_float(Lane::F32) as f32,
            result: outputs[0].dtype,
            uses_dots: query.lines.len <= dots::MAX_FEW && key.depth.stride == 1 && key.depth.len >= dots::MIN_DEPTH,
            cost: (query.batch.len as f64 * (100.0 + keys * per_key)) as u64,
            query,
            key,
        }
    }

    /// Roughly how many nanoseconds it takes on one thread.
    pub fn cost(&self) -> u64 {
        self.cost
    }

    /// Copies and offset tables grow with the depth and the width, which broadcasting can make far larger than any
    /// operand. A table aborts when memory runs out, so find out first whether there is enough.
    fn check_room(&self, threads: usize) -> Result<(), OutOfMemory> {
        let lines = self.query.lines.len.min(BLOCK_QUERIES) + self.key.lines.len.min(MAX_TERMS) + MAX_PANEL;
        let bytes = (self.key.depth.len + self.value.lines.len).saturating_mul(threads * lines * size_of::<f32>());
        if bytes <= MAX_UNCHECKED_BYTES { Ok(()) } else { Memory::new(bytes).map(drop) }
    }

    /// # Safety
    /// The kernel has passed verification, and each operand is aligned and as long as its type says.
    pub unsafe fn run(&self, context: &Context, inputs: &[Input], outputs: &[Output]) -> Result<(), OutOfMemory> {
        let (threads, batch) = (threads_for(context, self.cost), self.query.batch.len);
        self.check_room(threads)?;
        let mut blocks = Parts::within(self.query.lines.len, GROUP_QUERIES, BLOCK_QUERIES);
        while !is_balanced(batch * blocks.count, threads) && blocks.can_split(2 * GROUP_QUERIES) {
            blocks.count += 1;
        }
        let result = Shared(outputs[0].as_ptr());
        share(context, threads, batch * blocks.count, &|space, tasks| {
            let mut worker = Worker::new(self, context.level, inputs, space);
            for task in tasks {
                let (batch, queries) = (task / blocks.count, blocks.get(task % blocks.count));
                let first = (batch * self.query.lines.len + queries.start) * self.value.lines.len;
                // SAFETY: these rows of the result belong to this task alone.
                unsafe { worker.attend(batch, queries, result.at(first * self.result.size()))? };
            }
            Ok(())
        })
    }
}

/// One block of keys, in the form that the first product reads.
#[derive(Clone, Copy)]
enum Keys<'a> {
    Lines(Source<'a>),
    Panels(Panels<f32>),
}

struct Worker<'a> {
    plan: &'a AttentionPlan,
    level: Level,
    inputs: &'a [Input<'a>],
    query: Reader<'a, f32>,
    key: Reader<'a, f32>,
    value: Reader<'a, f32>,
    bias: Option<Reader<'a, f32>>,
    buffers: &'a mut [Buffer; 3],
    steps: &'a mut [Steps; 2],
}

impl<'a> Worker<'a> {
    fn new(plan: &'a AttentionPlan, level: Level, inputs: &'a [Input<'a>], space: &'a mut Workspace) -> Self {
        let Workspace { readers: [query, key, value, bias], buffers, steps } = space;
        // SAFETY: the kernel was verified, and `attend` asks only for regions of its operands.
        let reader = |operand, input: usize, space| unsafe { Reader::new(level, operand, &inputs[input], space) };
        Worker {
            plan,
            level,
            inputs,
            query: reader(&plan.query, 0, query),
            key: reader(&plan.key, 1, key),
            value: reader(&plan.value, 2, value),
            bias: plan.bias.as_ref().map(|operand| reader(operand, 3, bias)),
            buffers,
            steps,
        }
    }

    /// # Safety
    /// The queries exist, and `result` has room for their rows.
    unsafe fn attend(&mut self, batch: usize, queries: Range<usize>, result: *mut u8) -> Result<(), OutOfMemory> {
        let Worker { plan, level, buffers: [scores, sums, running], steps: [score_rows, score_columns], .. } = self;
        let (level, widths) = (*level, Widths::of::<f32>(*level));
        let (depth, width, count) = (plan.key.depth.len, plan.value.lines.len, queries.len());
        let sum_stride = widths.padded(width);
        let is_direct = sum_stride == width && plan.result == DType::F32;
        let sums = if is_direct { result.cast::<f32>() } else { sums.reserve(count * sum_stride)? };
        let scores = scores.reserve::<f32>(GROUP_QUERIES * MAX_TERMS)?;
        // SAFETY: the buffer is initialised, and any bits are a pair of floats.
        let running = unsafe { std::slice::from_raw_parts_mut(running.reserve::<Running>(count)?, count) };
        running.fill(Running::START);
        let query_lines =
            self.query.lines(&Region { batch, lines: queries.clone(), depth: 0..depth }, plan.uses_dots)?;
        let is_few = count <= TILE_ROWS;
        let all_keys = plan.key.lines.len;
        for keys in Parts::within(all_keys, 4 * MAX_LANES, MAX_TERMS).from(0) {
            let region = Region { batch, lines: keys.clone(), depth: 0..depth };
            let key_block = match plan.uses_dots {
                true => Keys::Lines(self.key.stored_lines(&region)?),
                false => Keys::Panels(self.key.panels(&region, is_few)?),
            };
            let values = self.value.panels(&Region { batch, lines: 0..width, depth: keys.clone() }, is_few)?;
            let region = Region { batch, lines: queries.clone(), depth: keys.clone() };
            let bias = self.bias.as_mut().map(|bias| bias.lines(&region, true)).transpose()?;
            let stride = widths.padded(keys.len());
            let groups = Parts::within(count, TILE_ROWS, GROUP_QUERIES);
            // The groups share out the fetching of the next keys and values, which may be the next batch's first.
            let (next_batch, first) = if keys.end < all_keys { (batch, keys.end) } else { (batch + 1, 0) };
            let next = Parts { len: keys.len().min(all_keys - first), unit: 1, count: groups.count };
            for (group, next) in groups.from(0).zip(next.from(first)) {
                if groups.count > 1 {
                    plan.key.prefetch(
                        self.inputs[1].bytes(),
                        &Region { batch: next_batch, lines: next.clone(), depth: 0..depth },
                    );
                    plan.value
                        .prefetch(self.inputs[2].bytes(), &Region { batch: next_batch, lines: 0..width, depth: next });
                }
                let scores = Sums { start: scores, stride, columns: keys.len(), add: false };
                let start = sums.wrapping_add(group.start * sum_stride);
                let sums = Sums { start, stride: sum_stride, columns: width, add: keys.start > 0 };
                let lines = score_rows.of(stride, group.len());
                let weights = Lines { start: scores.start, lines, depth: score_columns.of(1, keys.len()) };
                // SAFETY: the readers give these blocks, and the scores and sums have room for the group.
                unsafe {
                    score(level, query_lines.select(group.clone()), key_block, scores);
                    let bias = bias.map(|bias| bias.select(group.clone()));
                    softmax::weigh(level, Scores { scores, scale: plan.scale, bias }, &mut running[group], sums);
                    tile::multiply(level, weights, values, 0, sums);
                }
            }
        }
        // SAFETY: every row of the sums has been written, and has its place in the result.
        unsafe {
            softmax::normalize(level, running, Sums { start: sums, stride: sum_stride, columns: width, add: false });
            for row in (0..count).filter(|_| !is_direct) {
                let to = result.add(row * width * plan.result.size());
                narrow(level, plan.result, sums.add(row * sum_stride).cast(), to, 1, width);
            }
        }
        Ok(())
    }
}

/// # Safety
/// As for the inner loop that the form of the keys calls for.
unsafe fn score(level: Level, queries: Lines<f32>, keys: Keys, mut scores: Sums<f32>) {
    for part in Parts::within(queries.depth.len(), MAX_LANES, MAX_TERMS).from(0) {
        let queries = Lines { depth: &queries.depth[part.clone()], ..queries };
        // SAFETY: the caller's promise. A part is at least a vector long if the whole depth is.
        unsafe {
            match keys {
                Keys::Lines(keys) => {
                    let (many, Sums { start, stride, add, .. }) =
                        (Source { columns: &keys.columns[part], ..keys }, scores);
                    f32::run_loop(
                        level,
                        keys.dtype,
                        &Dots { few: queries, many, results: start, steps: [stride, 1], add },
                    )
                }
                Keys::Panels(keys) => tile::multiply(level, queries, keys.skip(part.start, 0), 0, scores),
            }
        }
        scores.add = true;
    }
}
