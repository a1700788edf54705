//! Scatter, a thread to each element of the updates. Updates of one element take effect in any order.

use excubecl_ir::{Lane, Scatter};

use super::evaluate::position;
use super::frame::{Buffer, Frame, Mode};
use super::fused::with_rank;
use super::{Plan, Planned};
use crate::shader::{Atomic, Value};

const INDICES: usize = 0;
const UPDATES: usize = 1;
const TARGET: usize = 2;

pub fn plan(plan: &mut Plan, Scatter { count, axes, slice, add }: &Scatter) -> Planned {
    let slice = with_rank(&slice.coalesced(), 2);
    plan.for_each(count * slice.len(), |frame, flat| {
        let (update, element) = flat.div_rem(frame.count(slice.len()));
        let indices = frame.whole(INDICES, Mode::Read);
        let (mut place, mut outside) = (position(frame, &slice, element), frame.literal(0));
        for (at, axis) in axes.iter().enumerate() {
            // A negative index has a high word, or a low one above every limit.
            let words = indices.get(update * axes.len() + at).words();
            outside = words[1..].iter().fold(outside, |outside, &high| outside | high);
            outside = frame.count(axis.limit).less(words[0]).select(1, outside);
            place = place + words[0] * frame.word(axis.stride as u32);
        }
        frame.when(outside.equals(0), || {
            let value = frame.whole(UPDATES, Mode::Read).get(flat);
            if *add {
                add_atomically(frame, &frame.whole(TARGET, Mode::Atomic), place, value);
            } else {
                frame.whole(TARGET, Mode::Write).store_contested(place, &[value]);
            }
        });
    })
}

fn add_atomically<'a>(frame: &'a Frame<'a>, target: &Buffer<'a>, place: Value<'a>, value: Value<'a>) {
    let words = value.words();
    if value.lane != Lane::F32 {
        let before = target.atomic(place, 0, Atomic::Add, words[0]);
        if let Some(&high) = words.get(1) {
            target.atomic(place, 1, Atomic::Add, high + (before + words[0]).less(before).select(1, 0));
        }
        return;
    }
    // Takes the sum out, leaving -0, and puts it back with the value added; whatever that displaces is added next.
    // WGSL's compare-and-swap may fail for no reason, and CubeCL drops the flag that would say so.
    let nothing = frame.literal((-0.0f32).to_bits() as usize);
    let pending = words[0].variable();
    frame.repeat_while(
        || !pending.get().equals(nothing),
        || {
            let taken = target.atomic(place, 0, Atomic::Exchange, nothing).bitcast(Lane::F32);
            let sum = taken + pending.get().bitcast(Lane::F32);
            pending.set(target.atomic(place, 0, Atomic::Exchange, sum.bitcast(Lane::U32)));
        },
    );
}
