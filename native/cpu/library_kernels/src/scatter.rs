//! Scatter. Updates that reach the same element are applied by one thread, in order, unless they
//! are sums of integers, which come out the same in any order.

use std::ops::Range;

use bytemuck::Pod;
use excubecl_fused_kernels::Number;
use excubecl_host::{Context, Input, Output, dispatch, dispatch_narrow};
use excubecl_ir::{Binary, DType, DynamicAxis, Layout, Scatter, Type};
use parking_lot::Mutex;

use crate::work::{Done, GROUP, Room, Shared, TASK_COST, elements, for_ranges, keep_loop_as_written};

/// How many slices are located at a time. Their offsets stay in L1.
const BLOCK: usize = 256;
/// Slices with spaced elements interleave, so all write this many before any goes on. Their lines stay in L1.
const SPACED_TOGETHER: usize = 64;
/// The offset of a slice that is not to be written.
const SKIPPED: usize = usize::MAX;
/// Runs up to this long go in pieces of a fixed length. A loop over each would take longer to set up than to run.
const MAX_SHORT_RUN: usize = 16;
/// Threads that shared out shorter runs would fetch each other's lines: two were 1.5 to 4 times slower than one on 64.
const MIN_SHARED_RUN: usize = 256;
/// With this many updates to each element, it pays for each task to sum into a table of its own.
const MIN_UPDATES_PER_ELEMENT: usize = 32;
/// Clearing and merging this many tables still takes less time than the updates do.
const MAX_TABLES: usize = 8;

pub struct ScatterPlan {
    count: usize,
    axes: Vec<DynamicAxis>,
    /// Where each of a slice's runs along its last axis starts.
    runs: Layout,
    run_len: usize,
    run_step: usize,
    /// Whether two slices either coincide or share no element.
    slices_are_disjoint: bool,
    /// Adds one task's table to the target, if sums of integers are crowded enough for such tables.
    merge: Option<fn(&Output, &[u8])>,
    locate: fn(&ScatterPlan, &Context, &Input, usize, &mut [usize]),
    write: fn(&ScatterPlan, &Context, &Input, usize, &[usize], &Output),
}

impl ScatterPlan {
    pub fn new(scatter: &Scatter, indices: DType, Type { dtype: target, len }: Type) -> ScatterPlan {
        let mut runs = scatter.slice.coalesced();
        let (mut run_len, mut run_step) = (1, 1);
        if let Some((len, step @ 1..)) = runs.axes().last() {
            (run_len, run_step) = (len, step as usize);
            runs = runs.select(0..runs.rank() - 1);
        }
        let locate = match (indices.size(), indices.is_signed_integer()) {
            (1, true) => locate::<i8>,
            (1, false) => locate::<u8>,
            (2, true) => locate::<i16>,
            (2, false) => locate::<u16>,
            (4, true) => locate::<i32>,
            (4, false) => locate::<u32>,
            // Read as signed, a huge index is as far out of range as it was.
            _ => locate::<i64>,
        };
        let write = match (scatter.add, target.is_float(), target.size()) {
            (true, true, 4) => add::<f32>,
            (true, true, _) => add::<f64>,
            (true, false, 4) => add::<u32>,
            (true, false, _) => add::<u64>,
            (false, _, 1) => put::<u8>,
            (false, _, 2) => put::<u16>,
            (false, _, 4) => put::<u32>,
            (false, _, _) => put::<u64>,
        };
        let slices_are_disjoint = scatter.slice.with_dynamic(scatter.axes.iter().copied()).is_injective();
        let is_crowded = scatter.count * scatter.slice.len() / len >= MIN_UPDATES_PER_ELEMENT;
        let merge = if target.size() == 4 { merge::<u32> } else { merge::<u64> };
        let merge = (scatter.add && !target.is_float() && is_crowded).then_some(merge);
        let (count, axes) = (scatter.count, scatter.axes.clone());
        ScatterPlan { count, axes, runs, run_len, run_step, slices_are_disjoint, merge, locate, write }
    }

    pub fn cost(&self) -> usize {
        self.count.saturating_mul(self.axes.len() + self.runs.len() * (1 + self.run_len * self.run_step.min(4) / 4))
    }

    pub fn run(&self, context: &Context, indices: &Input, updates: &Input, target: &Output) -> Done {
        // Applies those of the slices that belong to one of so many tasks.
        let apply = |slices: Range<usize>, task: usize, tasks: usize, target: &Output| {
            let mut offsets = [0; BLOCK];
            for first in slices.clone().step_by(BLOCK) {
                let offsets = &mut offsets[..BLOCK.min(slices.end - first)];
                (self.locate)(self, context, indices, first, offsets);
                if tasks > 1 {
                    offsets.iter_mut().filter(|offset| owner(**offset, tasks) != task).for_each(|at| *at = SKIPPED);
                }
                (self.write)(self, context, updates, first, offsets, target);
            }
        };
        let tasks = (self.cost() / TASK_COST).clamp(1, context.threads);
        if let Some(merge) = self.merge.filter(|_| tasks > 1) {
            let (size, target) = (target.size(), Mutex::new(target));
            return for_ranges(context, self.count, self.cost().min(TASK_COST * MAX_TABLES), &|slices| {
                let mut table = Room::<u8>::zeros(size)?;
                apply(slices, 0, 1, &Output::new(&mut table));
                merge(&target.lock(), &table);
                Ok(())
            });
        }
        let has_long_runs = self.run_step == 1 && self.run_len >= MIN_SHARED_RUN;
        let tasks = if self.slices_are_disjoint && has_long_runs { tasks } else { 1 };
        context.for_each(tasks, &|task| apply(0..self.count, task, tasks, target));
        Ok(())
    }
}

fn merge<T: Number + Pod>(target: &Output, table: &[u8]) {
    // SAFETY: tasks merge one at a time, under a lock, and write the target in no other way.
    let target = unsafe { Shared::<T>::new(target).whole() };
    target
        .iter_mut()
        .zip(bytemuck::cast_slice(table))
        .for_each(|(total, &sum)| *total = total.binary(Binary::Add, sum));
}

/// The task that writes the slice at this offset. A hash, because indices often crowd into a small range.
fn owner(offset: usize, tasks: usize) -> usize {
    ((((offset as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) * tasks as u64) >> 32) as usize
}

/// Finds the offsets of the slices from `first` on.
fn locate<I: Pod + Into<i64>>(
    plan: &ScatterPlan,
    context: &Context,
    indices: &Input,
    first: usize,
    offsets: &mut [usize],
) {
    let indices = &elements::<I>(indices)[first * plan.axes.len()..];
    let step = |index: I, axis: &DynamicAxis| match index.into() as u64 {
        index if index <= axis.limit as u64 => index as usize * axis.stride,
        _ => SKIPPED,
    };
    if let [axis] = plan.axes[..] {
        let slots = offsets.iter_mut().zip(indices);
        return match axis.stride {
            // With no product of 64 bits, it vectorises.
            1 => dispatch_narrow!(context.level, _simd => {
                let axis = DynamicAxis { stride: 1, ..axis };
                slots.for_each(|(offset, &index)| *offset = step(index, &axis))
            }),
            _ => slots.for_each(|(offset, &index)| *offset = step(index, &axis)),
        };
    }
    if let [first, second] = plan.axes[..] {
        let slots = offsets.iter_mut().zip(indices.as_chunks().0);
        return dispatch!(context.level, _simd => {
            slots.for_each(|(offset, &[a, b])| *offset = step(a, &first).saturating_add(step(b, &second)))
        });
    }
    offsets.fill(0);
    for (at, axis) in plan.axes.iter().copied().enumerate() {
        for (offset, indices) in offsets.iter_mut().zip(indices.chunks_exact(plan.axes.len())) {
            *offset = offset.saturating_add(step(indices[at], &axis));
        }
    }
}

fn put<T: Pod>(plan: &ScatterPlan, _: &Context, updates: &Input, first: usize, offsets: &[usize], target: &Output) {
    write(plan, updates, first, offsets, target, |_, new: T| new);
}

fn add<T: Number + Pod>(
    plan: &ScatterPlan,
    context: &Context,
    updates: &Input,
    first: usize,
    offsets: &[usize],
    target: &Output,
) {
    let sum = |old: T, new| old.binary(Binary::Add, new);
    dispatch_narrow!(context.level, _simd => write(plan, updates, first, offsets, target, sum));
}

#[inline(always)]
fn write<T: Pod>(
    plan: &ScatterPlan,
    updates: &Input,
    first: usize,
    offsets: &[usize],
    target: &Output,
    combine: impl Fn(T, T) -> T,
) {
    let slice_len = plan.runs.len() * plan.run_len;
    let (updates, target) = (&elements::<T>(updates)[first * slice_len..], Shared::<T>::new(target));
    if slice_len == 1 {
        // SAFETY: slices this short are written by a single task.
        let target = &mut unsafe { target.whole() }[plan.runs.offset..];
        // A skipped offset is out of bounds.
        let mut apply =
            |offset: usize, update: T| target.get_mut(offset).into_iter().for_each(|old| *old = combine(*old, update));
        let ((groups, rest), (update_groups, update_rest)) =
            (offsets.as_chunks::<GROUP>(), updates[..offsets.len()].as_chunks::<GROUP>());
        for (&offsets, &updates) in groups.iter().zip(update_groups) {
            offsets.into_iter().zip(updates).for_each(|(offset, update)| apply(offset, update));
        }
        rest.iter().zip(update_rest).for_each(|(&offset, &update)| apply(offset, update));
        return;
    }
    // Slices that overlap keep their order only if each is written in one piece.
    let is_one_piece = slice_len == plan.run_len && slice_len <= 4;
    if plan.run_step == 1 && plan.run_len <= MAX_SHORT_RUN && (plan.slices_are_disjoint || is_one_piece) {
        // SAFETY: runs this short are written by a single task.
        let target = unsafe { target.whole() };
        for index in 0..plan.runs.len() {
            let (start, mut done) = (plan.runs.position(index), 0);
            while done < plan.run_len {
                let slices = offsets.iter().zip(updates[index * plan.run_len + done..].chunks(slice_len));
                let target = &mut target[start + done..];
                done += match plan.run_len - done {
                    1 => write_pieces::<T, 1>(slices, target, &combine),
                    2 => write_pieces::<T, 2>(slices, target, &combine),
                    3 => write_pieces::<T, 3>(slices, target, &combine),
                    4..8 => write_pieces::<T, 4>(slices, target, &combine),
                    _ => write_pieces::<T, 8>(slices, target, &combine),
                };
            }
        }
        return;
    }
    // Disjoint slices can go run by run, which finds each run once. Others must go slice by slice.
    let (together, run_len) = (if plan.slices_are_disjoint { offsets.len() } else { 1 }, plan.run_len);
    for (first, index) in
        (0..offsets.len()).step_by(together).flat_map(|first| (0..plan.runs.len()).map(move |index| (first, index)))
    {
        let start = plan.runs.position(index);
        let slices = (first..).zip(&offsets[first..first + together]).filter(|(_, offset)| **offset != SKIPPED);
        if plan.run_step > 1 {
            // SAFETY: spaced runs are written by a single task.
            let target = unsafe { target.whole() };
            for done in (0..run_len).step_by(SPACED_TOGETHER) {
                for (at, &offset) in slices.clone() {
                    let new = &updates[at * slice_len + index * run_len..][done..run_len.min(done + SPACED_TOGETHER)];
                    let old = target[offset + start + done * plan.run_step..].iter_mut().step_by(plan.run_step);
                    old.zip(new).for_each(|(old, &new)| *old = combine(*old, new));
                }
            }
            continue;
        }
        for (at, &offset) in slices {
            // SAFETY: when there are several tasks, slices are disjoint and each offset has one owner.
            let old = unsafe { target.part(offset + start, run_len) };
            let (old, old_rest) = old.as_chunks_mut::<8>();
            let (new, new_rest) = updates[at * slice_len + index * run_len..][..run_len].as_chunks::<8>();
            for (old, &new) in old.iter_mut().zip(new) {
                *old = std::array::from_fn(|lane| combine(old[lane], new[lane]));
                keep_loop_as_written();
            }
            old_rest.iter_mut().zip(new_rest).for_each(|(old, &new)| *old = combine(*old, new));
        }
    }
}

/// Writes the first `N` updates of each slice, and gives `N`.
#[inline(always)]
fn write_pieces<'a, T: Pod, const N: usize>(
    slices: impl Iterator<Item = (&'a usize, &'a [T])>,
    target: &mut [T],
    combine: impl Fn(T, T) -> T,
) -> usize {
    for (&offset, updates) in slices {
        // A skipped offset is out of bounds.
        let old = target.get_mut(offset..).and_then(<[T]>::first_chunk_mut::<N>);
        if let (Some(old), Some(&new)) = (old, updates.first_chunk::<N>()) {
            *old = std::array::from_fn(|at| combine(old[at], new[at]));
        }
    }
    N
}
