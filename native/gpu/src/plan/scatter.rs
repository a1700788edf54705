//! Scatter, a thread to each element of the updates. Updates of one element take effect in any order.

use excubecl_ir::{Lane, Scatter};

use super::evaluate::position;
use super::frame::{Buffer, Frame, Mode};
use super::fused::with_rank;
use super::{Plan, Planned};
use crate::shader::{Atomic, Condition, THREADS, Value};

const INDICES: usize = 0;
const UPDATES: usize = 1;
const TARGET: usize = 2;
/// As a fraction of 2^32. Its multiples spread the places of a run or a stride evenly.
const GOLDEN_RATIO: usize = 0x9e37_79b9;

pub fn plan(plan: &mut Plan, Scatter { count, axes, slice, add }: &Scatter) -> Planned {
    let slice = with_rank(&slice.coalesced(), 2);
    let len = count * slice.len();
    plan.dispatch(len.div_ceil(THREADS), |frame, workgroup| {
        // A thread past the last update repeats it and then skips it, because all must reach the barriers.
        let index = workgroup * THREADS + frame.thread();
        let flat = index.min(frame.count(len) - 1);
        let (update, element) = flat.div_rem(frame.count(slice.len()));
        let indices = frame.whole(INDICES, Mode::Read);
        let (mut place, mut outside) = (position(frame, &slice, element), index - flat);
        for (at, axis) in axes.iter().enumerate() {
            // A negative index has a high word, or a low one above every limit.
            let words = indices.get(update * axes.len() + at).words();
            outside = words[1..].iter().fold(outside, |outside, &high| outside | high);
            outside = frame.count(axis.limit).less(words[0]).select(1, outside);
            place = place + words[0] * frame.word(axis.stride as u32);
        }
        let (is_inside, value) = (outside.equals(0), frame.whole(UPDATES, Mode::Read).get(flat));
        let target = frame.whole(TARGET, if *add { Mode::Atomic } else { Mode::Write });
        match (add, value.lane) {
            (true, Lane::F32) => {
                sum_by_place(frame, is_inside, place, value, |sum| add_float(frame, &target, place, sum))
            }
            (true, _) => frame.when(is_inside, || add_integer(&target, place, value)),
            (false, _) => frame.when(is_inside, || target.store_contested(place, &[value])),
        }
    })
}

/// Sums the workgroup's values for each place, and calls `emit` on one of the threads that have that place.
///
/// Float additions to one element take effect one a round, so a histogram would leave most of a subgroup waiting.
/// Here each thread joins a list that the hash of its place picks, and then reads that list.
fn sum_by_place<'a>(
    frame: &'a Frame<'a>,
    takes_part: Condition<'a>,
    place: Value<'a>,
    value: Value<'a>,
    emit: impl FnOnce(Value<'a>),
) {
    let (thread, nobody) = (frame.thread(), frame.literal(THREADS));
    let heads = frame.shared_atomics(THREADS);
    let [links, places, values] = [Lane::U32, Lane::U32, Lane::F32].map(|lane| frame.shared(lane, 1, THREADS));
    let head = || heads.at((place * GOLDEN_RATIO) >> (32 - THREADS.ilog2() as usize));
    heads.at(thread).atomic(Atomic::Exchange, nobody);
    places.at(thread).set(place);
    values.at(thread).set(value);
    frame.barrier();
    frame.when(takes_part, || links.at(thread).set(head().atomic(Atomic::Exchange, thread)));
    frame.barrier();
    frame.when(takes_part, || {
        let other = head().atomic(Atomic::Or, frame.literal(0)).variable();
        let (sum, last) = (frame.float(-0.0).variable(), nobody.variable());
        frame.repeat_while(
            || other.get().less(nobody),
            || {
                frame.when(places.at(other.get()).get().equals(place), || {
                    sum.set(sum.get() + values.at(other.get()).get());
                    last.set(other.get());
                });
                other.set(links.at(other.get()).get());
            },
        );
        frame.when(last.get().equals(thread), || emit(sum.get()));
    });
}

fn add_integer<'a>(target: &Buffer<'a>, place: Value<'a>, value: Value<'a>) {
    let words = value.words();
    let before = target.atomic(place, 0, Atomic::Add, words[0]);
    if let Some(&high) = words.get(1) {
        target.atomic(place, 1, Atomic::Add, high + (before + words[0]).less(before).select(1, 0));
    }
}

fn add_float<'a>(frame: &'a Frame<'a>, target: &Buffer<'a>, place: Value<'a>, value: Value<'a>) {
    // Takes the sum out, leaving -0, and puts it back with the value added; whatever that displaces is added next.
    // Threads that collide thus add up each other's values, where a compare-and-swap would have them start again.
    let nothing = frame.literal((-0.0f32).to_bits() as usize);
    let pending = value.opaque().bitcast(Lane::U32).variable();
    frame.repeat_while(
        || !pending.get().equals(nothing),
        || {
            let taken = target.atomic(place, 0, Atomic::Exchange, nothing).bitcast(Lane::F32);
            let sum = taken + pending.get().bitcast(Lane::F32);
            pending.set(target.atomic(place, 0, Atomic::Exchange, sum.bitcast(Lane::U32)));
        },
    );
}
