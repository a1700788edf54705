//! Attention, one block of queries against one block of keys at a time.
//!
//! The scores of a group of queries go from the first product through the softmax to the second while they are in
//! cache. Each query keeps its greatest score so far, and rescales its sums when a later block raises it. A group
//! visits only the span of keys that its masks leave it.

mod few;
mod masks;
mod softmax;
mod worker;

use std::ops::Range;

use fearless_simd::Level;
use smallvec::SmallVec;

use excubecl_host::{Context, Input, Memory, OutOfMemory, Output, Scratch};
use excubecl_ir::{Attention, DType, Lane, Layout, Precision, Type};

use crate::axes::Parts;
use crate::operand::Operand;
use crate::tasks::{Shared, is_balanced, share, threads_for};
use crate::terms::Terms;
use crate::tile::{MAX_TERMS, TILE_ROWS};
use crate::vector::{MAX_LANES, MAX_PANEL, Widths};
use masks::{MaskPlan, Masks, Span};
use softmax::{Partial, Running};
use worker::Worker;

/// Queries that share one copy of the keys and values.
const BLOCK_QUERIES: usize = 64 * TILE_ROWS;
/// Queries whose scores are held at once. A group starts at a multiple of this, whatever the number of threads.
const GROUP_QUERIES: usize = 2 * TILE_ROWS;

/// With fewer, copying the keys and values as pairs takes longer than it saves.
const MIN_PAIRED_QUERIES: usize = 2 * GROUP_QUERIES;

/// A few queries have their keys cut into pieces of at least half this many, to make up to so many tasks.
const PIECE_KEYS: usize = 128;
const MAX_PIECES: usize = 64;

/// Far more working memory than any real model's attention needs.
const MAX_UNCHECKED_BYTES: usize = 64 << 20;

/// Some queries of one matrix.
#[derive(Clone)]
struct Rows {
    batch: usize,
    queries: Range<usize>,
}

pub struct AttentionPlan {
    query: Operand,
    key: Operand,
    /// Its lines are its columns, and its depth is the keys.
    value: Operand,
    masks: Vec<MaskPlan>,
    scale: f32,
    result: DType,
    /// Whether there are so few queries that the keys and values are better read where they lie.
    is_few: bool,
    /// Whether the product with the keys, and that with the values, may take their operands as bf16.
    allows_bf16: [bool; 2],
    /// In nanoseconds, for all the queries of one matrix.
    cost_per_key: f64,
}

impl AttentionPlan {
    /// The kernel has passed verification.
    pub fn new(attention: &Attention, inputs: &[Type], outputs: &[Type], precision: Precision) -> AttentionPlan {
        let rank = attention.batch().len();
        let operand = |layout: &Layout, input: usize, lines: usize, depth: usize| {
            Operand::new(layout, inputs[input].dtype, [0..rank, lines..lines + 1, depth..depth + 1])
        };
        let (query, key) = (operand(&attention.query, 0, rank, rank + 1), operand(&attention.key, 1, rank, rank + 1));
        let value = operand(&attention.value, 2, rank + 1, rank);
        let [queries, _, depth, width] = attention.sizes().map(|size| size as f64);
        // A result in bf16 comes of weights in bf16.
        let are_bf16 = [[query.dtype, key.dtype], [outputs[0].dtype, value.dtype]].map(|pair| pair == [DType::BF16; 2]);
        AttentionPlan {
            allows_bf16: are_bf16
                .map(|exact| query.lines.len >= MIN_PAIRED_QUERIES && (exact || precision >= Precision::Bf16)),
            masks: attention.numbered_masks().map(|(mask, first)| MaskPlan::new(mask, first, inputs)).collect(),
            scale: attention.scale.to_float(Lane::F32) as f32,
            result: outputs[0].dtype,
            is_few: query.lines.len <= few::MAX_QUERIES
                && few::can_read(key.dtype, &key.depth)
                && few::can_read(value.dtype, &value.lines),
            // A core does about 40 multiply-adds or 2 exponentials, or reads 5 elements, in a nanosecond.
            cost_per_key: queries * ((depth + width) / 40.0 + 0.5) + (depth + width) / 5.0,
            query,
            key,
            value,
        }
    }

    /// Roughly how many nanoseconds it takes on one thread, if no key is skipped.
    pub fn cost(&self) -> u64 {
        self.cost_of(self.key.lines.len)
    }

    /// What the micro-kernel multiplies the keys as, and the values.
    fn terms(&self, level: Level) -> [Terms; 2] {
        let dtypes = [[self.query.dtype, self.key.dtype], [DType::F32, self.value.dtype]];
        [0, 1]
            .map(|at| if self.allows_bf16[at] { Terms::rounded(dtypes[at], DType::F32, level) } else { Terms::Floats })
    }

    fn cost_of(&self, keys: usize) -> u64 {
        (self.query.batch.len as f64 * (100.0 + keys as f64 * self.cost_per_key)) as u64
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
        let (mut threads, batch) = (threads_for(context, self.cost()), self.query.batch.len);
        self.check_room(threads)?;
        // SAFETY: verification keeps each mask inside its input.
        let mut masks = unsafe { Masks::new(context.level, &self.masks, inputs, self.key.lines.len) };
        let result = Shared(outputs[0].as_ptr());
        if self.is_few && 2 * batch <= MAX_PIECES {
            let mut spans = SmallVec::<[Span; MAX_PIECES / 2]>::new();
            spans.extend((0..batch).map(|batch| masks.span(&self.all_rows(batch))));
            let longest = spans.iter().map(|span| span.keys.len()).max().unwrap_or(0);
            threads = threads_for(context, self.cost_of(longest));
            if longest > PIECE_KEYS {
                // SAFETY: the result and the inputs have the types that the plan was verified for.
                return unsafe { self.run_in_pieces(&Context { threads, ..*context }, inputs, &masks, &spans, result) };
            }
        }
        let mut blocks = Parts::within(self.query.lines.len, GROUP_QUERIES, BLOCK_QUERIES);
        while !is_balanced(batch * blocks.count, threads) && blocks.can_split(2 * GROUP_QUERIES) {
            blocks.count += 1;
        }
        share(context, threads, batch * blocks.count, &|space, tasks| {
            let mut worker = Worker::new(self, context.level, inputs, masks.clone(), space);
            for task in tasks {
                let rows = Rows { batch: task / blocks.count, queries: blocks.get(task % blocks.count) };
                // SAFETY: these rows of the result belong to this task alone.
                unsafe { worker.attend(&rows, result.at(self.result_offset(&rows)))? };
            }
            Ok(())
        })
    }

    fn all_rows(&self, batch: usize) -> Rows {
        Rows { batch, queries: 0..self.query.lines.len }
    }

    /// In bytes.
    fn result_offset(&self, rows: &Rows) -> usize {
        (rows.batch * self.query.lines.len + rows.queries.start) * self.value.lines.len * self.result.size()
    }

    /// Shares out the keys instead of the queries. A cache keeps all heads of a key together, so a thread takes a
    /// piece of every matrix before the next piece.
    ///
    /// # Safety
    /// As for [`AttentionPlan::run`].
    unsafe fn run_in_pieces(
        &self,
        context: &Context,
        inputs: &[Input],
        masks: &Masks,
        spans: &[Span],
        result: Shared<u8>,
    ) -> Result<(), OutOfMemory> {
        let (batch, queries) = (self.query.batch.len, self.query.lines.len);
        let pieces_of =
            |len: usize| Parts { len, unit: MAX_LANES, count: len.div_ceil(PIECE_KEYS).clamp(1, MAX_PIECES / batch) };
        let pieces = spans.iter().map(|span| pieces_of(span.keys.len()).count).max().unwrap_or(0);

        let stride = Widths::of::<f32>(context.level).padded(self.value.lines.len);
        let scratch = Scratch::new(MAX_PIECES * queries * (stride * size_of::<f32>() + size_of::<Running>()))?;
        let sums = Shared(scratch.start().cast::<f32>());
        let running = Shared(sums.at(MAX_PIECES * queries * stride).cast::<Running>());
        let partial = |task: usize| Partial {
            running: running.at(task * queries),
            sums: sums.at(task * queries * stride),
            stride,
            width: self.value.lines.len,
        };
        share(context, context.threads, batch * pieces, &|space, tasks| {
            let mut worker = Worker::new(self, context.level, inputs, masks.clone(), space);
            for task in tasks {
                let (piece, span) = (task / batch, &spans[task % batch].keys);
                if let Some(keys) = pieces_of(span.len()).from(span.start).nth(piece) {
                    // SAFETY: each task has a partial result of its own.
                    unsafe { worker.visit(&self.all_rows(task % batch), &[Some(keys)], partial(task))? };
                }
            }
            Ok(())
        })?;
        share(context, 1, batch, &|space, tasks| {
            let mut worker = Worker::new(self, context.level, inputs, masks.clone(), space);
            for first in tasks {
                let (rows, span) = (self.all_rows(first), &spans[first..=first]);
                let others = (1..pieces_of(span[0].keys.len()).count).map(|piece| partial(first + piece * batch));
                // SAFETY: the first piece and the others have been visited, and the result has room for the rows.
                unsafe {
                    others.for_each(|other| softmax::merge(context.level, partial(first), other, queries));
                    worker.finish(&rows, span, partial(first), result.at(self.result_offset(&rows)))?;
                }
            }
            Ok(())
        })
    }
}
