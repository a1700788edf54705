//! Runs a plan: divides its chunks among threads, and joins the segments of long reductions.

pub mod access;
mod cast;
#[cfg(target_arch = "x86_64")]
mod channels;
pub mod copy;
mod gather;
pub mod machine;
#[cfg(target_arch = "x86_64")]
mod permute;
mod plane;
mod reduce;
mod shuffle;
mod steps;
mod transpose;
pub mod uniform;
#[cfg(target_arch = "x86_64")]
mod window;

use std::ops::Range;
use std::sync::OnceLock;

use excubecl_host::{Context, Input, OutOfMemory, Output, Scratch};

use crate::plan::Plan;
use crate::plan::node::{Id, Op};
use crate::plan::space::Orientation;
use machine::Machine;
use reduce::{Terms, reduce_segments};

/// The least work, in nanoseconds, that is worth a task: sharing a job costs about a microsecond.
const MIN_TASK_COST: u64 = 4000;
/// More tasks than threads even out a helper's late start.
const TASKS_PER_THREAD: usize = 8;
/// A reduction is cut so that it has this many pieces, if it is large enough, whatever the threads.
const WANTED_PIECES: usize = 64;
/// No running total takes in more partial ones than this, which bounds its rounding error.
const MAX_RUNNING_TERMS: usize = 128;
/// Unless a row would have more segments than this, which bounds the memory for their totals.
const MAX_SEGMENTS: usize = 1 << 16;
/// A kernel of one element with no more nodes than this needs no scratch memory.
const STACK_WORDS: usize = 64;

/// # Safety
/// The plan's kernel is verified, and the operands have its types.
#[inline]
pub unsafe fn run(plan: &Plan, context: &Context, inputs: &[Input], outputs: &[Output]) -> Result<(), OutOfMemory> {
    // SAFETY: there is a word for each node, or scratch of the plan's size. A single chunk is the whole shape.
    unsafe {
        if plan.steps.is_empty() {
            let mut stack = [std::mem::MaybeUninit::<u64>::uninit(); STACK_WORDS];
            let heap = (plan.nodes.len() > STACK_WORDS).then(|| Scratch::new(8 * plan.nodes.len())).transpose()?;
            let words = heap.as_ref().map_or(stack.as_mut_ptr().cast(), |heap| heap.start().cast());
            uniform::evaluate(context.level, &plan.nodes, inputs, outputs, words);
        } else if plan.is_one_chunk {
            let scratch = Scratch::new(plan.scratch.size)?;
            Machine::new(plan, context.level, inputs, outputs, scratch.start()).run(&plan.steps);
        } else {
            return Launch { plan, context, inputs, outputs }.run();
        }
    }
    Ok(())
}

struct Launch<'a> {
    plan: &'a Plan,
    context: &'a Context,
    inputs: &'a [Input<'a>],
    outputs: &'a [Output<'a>],
}

impl Launch<'_> {
    #[inline(never)]
    unsafe fn run(&self) -> Result<(), OutOfMemory> {
        let (plan, space) = (self.plan, &self.plan.space);
        let (outer, reduced) = space.outer_and_reduced();
        let (groups, chunks) = (space.chunk_count(outer.clone()), space.chunk_count(reduced));
        let segment_len = self.segment_len(groups, chunks);
        // SAFETY: the tasks divide up the chunks.
        unsafe {
            if segment_len < chunks {
                return self.run_segments(groups, chunks, segment_len);
            }
            self.for_each(groups, plan.cost, &|machine, group| {
                machine.seek(outer.clone(), group);
                if chunks == 1 {
                    return machine.run(&plan.steps);
                }
                self.stream(machine, 0..chunks);
                machine.run(&plan.steps[plan.body.end..]);
            })
        }
    }

    /// How many of a row's chunks are reduced into one running total.
    fn segment_len(&self, groups: usize, chunks: usize) -> usize {
        let space = &self.plan.space;
        let is_vertical = space.orientation == Orientation::Vertical;
        let terms_per_chunk = if is_vertical { space.chunk_len(0..space.split).div_ceil(8) } else { 1 };
        let pieces = (self.plan.cost / MIN_TASK_COST).clamp(1, WANTED_PIECES as u64) as usize;
        let even_share = chunks.div_ceil(pieces.div_ceil(groups));
        let accurate = even_share.max(8usize.div_ceil(terms_per_chunk)).min(MAX_RUNNING_TERMS / terms_per_chunk);
        accurate.max(chunks.div_ceil(MAX_SEGMENTS))
    }

    /// Reduces these chunks of the machine's rows.
    unsafe fn stream(&self, machine: &mut Machine, chunks: Range<usize>) {
        let (plan, reduced) = (self.plan, self.plan.space.outer_and_reduced().1);
        for chunk in chunks.clone() {
            machine.seek(reduced.clone(), chunk);
            machine.continues = chunk > chunks.start;
            let first = if machine.continues { plan.body.start } else { 0 };
            // SAFETY: `seek` keeps the chunk inside the shape, and only this task has these chunks of these rows.
            unsafe { machine.run(&plan.steps[first..plan.body.end]) };
        }
    }

    /// Reduces each segment of each group of rows on its own, and then each group's segments.
    unsafe fn run_segments(&self, groups: usize, chunks: usize, segment_len: usize) -> Result<(), OutOfMemory> {
        let (plan, outer) = (self.plan, self.plan.space.outer_and_reduced().0);
        let is_reduction = |&id: &Id| matches!(plan.nodes[id].op, Op::Reduce(..));
        let reductions: Vec<Id> = (0..plan.nodes.len()).filter(is_reduction).collect();
        let segments = chunks.div_ceil(segment_len);
        let widest = reductions.iter().map(|&id| plan.nodes[id].size).max().unwrap_or(0);
        let record = (plan.kept_capacity * widest).next_multiple_of(64);
        let partials = Scratch::new((groups * segments).saturating_mul(record * reductions.len()))?;
        let partial = |group: usize, reduction: usize, segment: usize| {
            partials.start().wrapping_add(((group * reductions.len() + reduction) * segments + segment) * record)
        };
        // SAFETY: each task has records of its own, and a record holds the kept values in whole vectors.
        unsafe {
            self.for_each(groups * segments, plan.cost, &|machine, piece| {
                // Neighbouring pieces are neighbours in memory.
                let (group, segment) = match plan.space.orientation {
                    Orientation::Vertical => (piece % groups, piece / groups),
                    _ => (piece / segments, piece % segments),
                };
                machine.seek(outer.clone(), group);
                self.stream(machine, segment * segment_len..chunks.min((segment + 1) * segment_len));
                for (at, &id) in reductions.iter().enumerate() {
                    partial(group, at, segment)
                        .copy_from_nonoverlapping(machine.slot(id), plan.kept_capacity * plan.nodes[id].size);
                }
            })?;
            self.for_each(groups, partials.len() as u64 / 16, &|machine, group| {
                machine.seek(outer.clone(), group);
                machine.run(&plan.steps[..plan.body.start]);
                for (at, &id) in reductions.iter().enumerate() {
                    let Op::Reduce(op, lane) = plan.nodes[id].op else { continue };
                    let (start, columns) = (partial(group, at, 0), machine.size(plan.nodes[id].domain).1);
                    let terms =
                        Terms { start, row_stride: record as isize, rows: segments, columns, is_vertical: true };
                    reduce_segments(machine.level, op, lane, terms, machine.in_slot(id).start);
                }
                machine.run(&plan.steps[plan.body.end..]);
            })
        }
    }

    /// Calls `work` with each of `0..count`, on as many threads as `cost` nanoseconds in all are worth.
    unsafe fn for_each(
        &self,
        count: usize,
        cost: u64,
        work: &(dyn Fn(&mut Machine, usize) + Sync),
    ) -> Result<(), OutOfMemory> {
        let Launch { plan, context, inputs, outputs } = *self;
        let worthwhile = if context.threads == 1 { 1 } else { (cost / MIN_TASK_COST) as usize };
        let tasks = worthwhile.min(context.threads * TASKS_PER_THREAD).clamp(1, count);
        let failure = OnceLock::new();

        context.for_each(tasks, &|task| match Scratch::new(plan.scratch.size) {
            Ok(scratch) => {
                // SAFETY: the operands are those that `run` requires, and this task alone has the scratch memory.
                let mut machine = unsafe { Machine::new(plan, context.level, inputs, outputs, scratch.start()) };
                let bound = |task: usize| task * (count / tasks) + task.min(count % tasks);
                (bound(task)..bound(task + 1)).for_each(|index| work(&mut machine, index));
            }
            Err(error) => _ = failure.set(error),
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}
