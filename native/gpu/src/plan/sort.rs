//! Sort and top-k. Runs are sorted in shared memory and then merged in pairs, keeping no more of each than is
//! wanted. Entries are a key and an index, and the index breaks ties, which makes the sort stable.

use excubecl_ir::{Axis, Compare, DynamicAxis, Fused, Instruction, Lane, Layout, Lookup, Scalar, SortOutput, Store};

use super::frame::{Frame, Mode};
use super::fused::{self, access};
use super::{Plan, Planned};
use crate::shader::{Condition, THREADS, Value};

const INPUT: usize = 0;
/// The entries that a workgroup sorts: 12 KiB with 64-bit keys.
const TILE: usize = 1024;
/// The entries that a thread merges after one binary search.
const MERGED: usize = 8;

/// A key and an index.
type Entry<'a> = [Value<'a>; 2];

/// Operands of keys and indices, both `[lines, count, len]`. What lies past a line's end sorts last.
#[derive(Clone, Copy)]
struct Runs {
    operands: [usize; 2],
    count: usize,
    len: usize,
}

pub fn plan(plan: &mut Plan, axis: Axis, descending: bool, keep: usize, output: SortOutput) -> Planned {
    let key_lane = if plan.lane(INPUT).size() == 4 { Lane::U32 } else { Lane::U64 };
    let lines = axis.outer * axis.inner;
    let allocate = |plan: &mut Plan, len| [key_lane, Lane::S32].map(|lane| plan.scratch(lane, lines * len));
    let run = axis.len.next_power_of_two().min(TILE);
    let mut levels = vec![(axis.len.div_ceil(run), run.min(keep))];
    while let Some(&(count @ 2.., len)) = levels.last() {
        levels.push((count.div_ceil(2), keep.min(2 * len)));
    }
    let largest = levels.iter().map(|(count, len)| count * len).max().unwrap_or(0);
    let buffers: Vec<_> = (0..levels.len().min(2)).map(|_| allocate(plan, largest)).collect();
    let levels = levels.iter().enumerate().map(|(at, &(count, len))| Runs { operands: buffers[at % 2], count, len });
    let levels: Vec<_> = levels.collect();

    plan.dispatch((lines * levels[0].count * run).div_ceil(TILE), |frame, workgroup| {
        sort_tile(frame, workgroup, axis, descending, run, levels[0]);
    })?;
    for pair in levels.windows(2) {
        let threads = lines * pair[1].count * pair[1].len.div_ceil(MERGED);
        plan.for_each(threads, |frame, thread| merge(frame, thread, pair[0], pair[1]))?;
    }
    let gather = gather(axis, keep, output, plan.lane(INPUT), levels[levels.len() - 1]);
    fused::plan(plan, &gather)
}

fn precedes<'a>([key, index]: Entry<'a>, [other_key, other_index]: Entry<'a>) -> Condition<'a> {
    key.compare(Compare::Less, other_key) | (key.compare(Compare::Equal, other_key) & index.less(other_index))
}

fn choose<'a>(condition: Condition<'a>, then: Entry<'a>, otherwise: Entry<'a>) -> Entry<'a> {
    [0, 1].map(|at| condition.select(then[at], otherwise[at]))
}

/// A bitonic sort of each of the tile's runs.
fn sort_tile<'a>(frame: &'a Frame<'a>, workgroup: Value<'a>, axis: Axis, descending: bool, run: usize, to: Runs) {
    let lanes = to.operands.map(|operand| frame.operand(operand).dtype.lane());
    let tile = lanes.map(|lane| frame.shared(lane, 1, TILE));
    let [len, inner, run] = [axis.len, axis.inner, run].map(|size| frame.count(size));
    let runs = frame.count(axis.outer * axis.inner * to.count);
    let locate = |slot: Value<'a>| (workgroup * TILE + slot).div_rem(run);
    frame
        .require((axis.outer * axis.inner * to.count).saturating_mul(axis.len.next_power_of_two().min(TILE)) < 1 << 31);

    frame.count_up(frame.thread(), TILE, THREADS, |slot| {
        let (number, within) = locate(slot);
        let (line, in_line) = number.min(runs - 1).div_rem(frame.count(to.count));
        let ((outer, beside), index) = (line.div_rem(inner), in_line * run + within);
        let value = frame.whole(INPUT, Mode::Read).get((outer * len + index.min(len - 1)) * inner + beside);
        let key = value.sort_key() ^ frame.constant(Scalar(if descending { u64::MAX } else { 0 }), lanes[0]);
        tile[0].at(slot).set(index.less(len).select(key, frame.constant(Scalar(u64::MAX), lanes[0])));
        tile[1].at(slot).set(index);
    });
    frame.barrier();
    // Sorted blocks of `half` are joined: the first step compares mirror images, and the others halve the distance.
    let (half, distance) = (frame.literal(1).variable(), frame.literal(1).variable());
    frame.repeat_while(
        || half.get().less(run),
        || {
            let step = distance.get();
            let mask = step.equals(half.get()).select(step * 2 - 1, step);
            for pair in (0..TILE / 2).step_by(THREADS).map(|first| frame.thread() + first) {
                let low = pair * 2 - (pair & (step - 1));
                let [first, second] = [low, low ^ mask].map(|slot| tile.map(|array| array.at(slot)));
                let [a, b] = [first, second].map(|entry| entry.map(|place| place.get()));
                frame.when(precedes(b, a), || {
                    (0..2).for_each(|at| first[at].set(b[at]));
                    (0..2).for_each(|at| second[at].set(a[at]));
                });
            }
            frame.barrier();
            half.set(step.equals(1).select(half.get() * 2, half.get()));
            distance.set(step.equals(1).select(half.get(), step >> 1));
        },
    );
    frame.count_up(frame.thread(), TILE, THREADS, |slot| {
        let ((number, within), kept) = (locate(slot), frame.count(to.len));
        frame.when(number.less(runs) & within.less(kept), || {
            to.store(frame, number * kept + within, tile.map(|array| array.at(slot).get()));
        });
    });
}

/// Finds how many of the entries before this thread's come from each of the two runs, and merges on from there.
fn merge<'a>(frame: &'a Frame<'a>, thread: Value<'a>, from: Runs, to: Runs) {
    let (number, piece) = thread.div_rem(frame.count(to.len.div_ceil(MERGED)));
    let (line, pair) = number.div_rem(frame.count(to.count));
    let [count, len, merged_len] = [from.count, from.len, to.len].map(|size| frame.count(size));
    let buffers = from.operands.map(|operand| frame.whole(operand, Mode::Read));
    let last = from.operands.map(|operand| frame.constant(Scalar(u64::MAX), frame.operand(operand).dtype.lane()));
    let entry = |side: usize, at: Value<'a>| {
        let run = pair * 2 + side;
        let place = (line * count + run.min(count - 1)) * len + at.min(len - 1);
        choose(run.less(count) & at.less(len), buffers.each_ref().map(|buffer| buffer.get(place)), last)
    };
    let start = piece * MERGED;
    let (taken, most) = ((start - start.min(len)).variable(), start.min(len).variable());
    frame.repeat_while(
        || taken.get().less(most.get()),
        || {
            let middle = (taken.get() + most.get()) >> 1;
            let is_too_many = precedes(entry(1, start - 1 - middle), entry(0, middle));
            most.set(is_too_many.select(middle, most.get()));
            taken.set(is_too_many.select(taken.get(), middle + 1));
        },
    );
    frame.count_up(start, (start + MERGED).min(merged_len), 1, |at| {
        let (first, second) = (entry(0, taken.get()), entry(1, at - taken.get()));
        let takes_second = precedes(second, first);
        to.store(frame, number * merged_len + at, choose(takes_second, second, first));
        taken.set(takes_second.select(taken.get(), taken.get() + 1));
    });
}

impl Runs {
    fn store<'a>(self, frame: &'a Frame<'a>, place: Value<'a>, entry: Entry<'a>) {
        (0..2).for_each(|at| frame.whole(self.operands[at], Mode::Write).store(place, &[entry[at]]));
    }
}

/// Writes the outputs from the sorted indices.
fn gather(Axis { outer, len, inner }: Axis, keep: usize, output: SortOutput, lane: Lane, sorted: Runs) -> Fused {
    let shape = [outer, keep, inner];
    let indices = Layout::contiguous(&[outer, inner, keep]).select([0, 2, 1]);
    let mut values = access(INPUT, Layout::from_axes(shape.into_iter().zip([(len * inner) as isize, 0, 1]), 0));
    let axis = DynamicAxis { stride: inner, limit: len - 1 };
    values.lookups.push(Lookup { input: sorted.operands[1], layout: indices.clone(), axis });
    let registers: &[usize] = match output {
        SortOutput::Values => &[0],
        SortOutput::Indices => &[1],
        SortOutput::Both => &[0, 1],
    };
    let store = |(&value, operand)| Store { value, access: access(operand, Layout::contiguous(&shape)) };
    Fused {
        shape: shape[..].into(),
        reduced: vec![false; 3],
        instructions: vec![
            (Instruction::Load(values), lane),
            (Instruction::Load(access(sorted.operands[1], indices)), Lane::S32),
        ],
        stores: registers.iter().zip(INPUT + 1..).map(store).collect(),
    }
}
