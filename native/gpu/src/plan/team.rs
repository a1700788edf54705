//! Threads of one workgroup that work on the same row or line, and combine what they find.

use std::ops::Range;

use excubecl_ir::{Binary, Lane};

use super::BUSY_WORKGROUPS;
use super::frame::{Frame, Lanes};
use crate::shader::{Array, Condition, THREADS, Value, Variable};

/// The most words that a thread shares at once, which is 4 KiB for a workgroup.
const SHARED_WORDS: usize = 4;
/// The most steps that one thread takes along a row. It bounds the rounding error of a running sum, and keeps
/// within the 65,535 loop iterations that Mesa's software driver allows a shader.
const MAX_STEPS: usize = 512;
/// Fewer steps than this do not repay another dispatch.
const MIN_STEPS: usize = 16;

/// How workgroups cover rows of one length.
#[derive(Clone, Copy)]
pub struct Teams {
    pub rows: usize,
    pub len: usize,
    /// Threads to a row, a power of two.
    pub size: usize,
    /// How far apart in the workgroup they are: 1, or as far as can be.
    pub spacing: usize,
    /// Each row is cut into this many parts, which different workgroups take.
    pub parts: usize,
}

/// One thread's view of its team.
pub struct Team<'a> {
    frame: &'a Frame<'a>,
    pub thread: Value<'a>,
    pub member: Value<'a>,
    /// Which of the workgroup's teams it is.
    pub number: Value<'a>,
    size: Value<'a>,
    spacing: Value<'a>,
    subgroup_size: Option<Value<'a>>,
    shared: Array<'a>,
}

/// What a team works on.
pub struct Share<'a> {
    /// A team past the last row repeats it, because all must reach the barriers.
    pub row: Value<'a>,
    pub is_real: Condition<'a>,
    pub part: Value<'a>,
    pub range: Range<Value<'a>>,
}

impl Teams {
    /// Neighbouring threads take neighbours in memory: in the same row, or `across` rows.
    pub fn new(rows: usize, len: usize, across: bool) -> Teams {
        let most = match across {
            true if rows >= BUSY_WORKGROUPS * THREADS && len <= MAX_STEPS => 1,
            // 32 neighbours fill a cache line.
            true => THREADS / rows.next_power_of_two().min(32),
            false => THREADS,
        };
        let size = len.div_ceil(if across { 8 } else { 4 }).next_power_of_two().min(most);
        Teams { rows, len, size, spacing: if across { THREADS / size } else { 1 }, parts: 1 }
    }

    /// For rows that cannot be cut: long ones get larger teams, at some cost in coalescing.
    pub fn uncut(self) -> Teams {
        let size = self.len.div_ceil(MAX_STEPS / 4).next_power_of_two().clamp(self.size, THREADS);
        Teams { size, spacing: (self.spacing * self.size / size).max(1), ..self }
    }

    /// Cuts long rows, so that few of them still fill the device.
    pub fn cut(self) -> Teams {
        let steps = self.len / self.size;
        let parts = (steps / MIN_STEPS).min(BUSY_WORKGROUPS / self.workgroups()).max(steps.div_ceil(MAX_STEPS));
        Teams { parts: self.len.div_ceil(Teams { parts: parts.max(1), ..self }.part_len()), ..self }
    }

    pub fn workgroups(self) -> usize {
        self.rows.div_ceil(THREADS / self.size) * self.parts
    }

    fn part_len(self) -> usize {
        self.len.div_ceil(self.parts).next_multiple_of(self.size)
    }

    pub fn join<'a>(self, frame: &'a Frame<'a>, workgroup: Value<'a>) -> (Team<'a>, Share<'a>) {
        let team = Team::new(frame, self.size, self.spacing);
        let (part, block) = workgroup.div_rem(frame.count(self.workgroups() / self.parts));
        let row = block * frame.count(THREADS / self.size) + team.number;
        let (rows, part_len) = (frame.count(self.rows), frame.count(self.part_len()));
        let range = part * part_len..((part + 1) * part_len).min(frame.count(self.len));
        (team, Share { row: row.min(rows - 1), is_real: row.less(rows), part, range })
    }
}

impl<'a> Team<'a> {
    pub fn new(frame: &'a Frame<'a>, size: usize, spacing: usize) -> Team<'a> {
        let by_subgroup = frame.limits().subgroups.then(|| frame.thread_by_subgroup());
        let thread = by_subgroup.map_or_else(|| frame.thread(), |(thread, _)| thread);
        let (size, spacing) = (frame.count(size), frame.count(spacing));
        let (rest, beside) = thread.div_rem(spacing);
        let (after, member) = rest.div_rem(size);
        let shared = frame.shared(Lane::U32, 1, SHARED_WORDS * THREADS);
        let subgroup_size = by_subgroup.map(|(_, size)| size);
        Team { frame, thread, member, number: after * spacing + beside, size, spacing, subgroup_size, shared }
    }

    /// The team of the whole workgroup, on the same shared memory.
    pub fn widened(&self) -> Team<'a> {
        let [number, size, spacing] = [0, THREADS, 1].map(|value| self.frame.literal(value));
        Team { member: self.thread, number, size, spacing, ..*self }
    }

    pub fn size(&self) -> Value<'a> {
        self.size
    }

    /// Leaves in each variable its combination over the team. Every thread of the workgroup must call it.
    pub fn combine(&self, totals: &[(Binary, Variable<'a>)]) {
        let frame = self.frame;
        let words = totals.iter().map(|(_, total)| total.lane().size() / 4).max().unwrap_or(1);
        for totals in totals.chunks(SHARED_WORDS / words) {
            let (distance, span) = (self.spacing.variable(), self.spacing * self.size);
            let stage = |end: Value<'a>, partners: &dyn Fn(Lanes<'a>) -> Lanes<'a>| {
                frame.repeat_while(
                    || distance.get().less(end),
                    || {
                        let others = partners(totals.iter().map(|(_, total)| total.get()).collect());
                        totals
                            .iter()
                            .zip(others)
                            .for_each(|(&(op, total), other)| total.set(total.get().binary(op, other)));
                        distance.set(distance.get() * 2);
                    },
                )
            };
            if let Some(size) = self.subgroup_size {
                stage(span.min(size), &|own| own.iter().map(|value| value.shuffle_xor(distance.get())).collect());
            }
            stage(span, &|own| self.exchange(&own, self.thread ^ distance.get()));
        }
    }

    /// The combination of the values of the members before this one, and that of all. Called as `combine` is.
    pub fn scan(&self, op: Binary, value: Value<'a>, identity: Value<'a>) -> (Value<'a>, Value<'a>) {
        let earlier = |value: Value<'a>, distance: Value<'a>| {
            let other = self.exchange(&[value], (self.thread - distance * self.spacing) & (THREADS - 1))[0];
            self.member.less(distance).select(identity, other)
        };
        let (running, distance) = (value.variable(), self.frame.literal(1).variable());
        self.frame.repeat_while(
            || distance.get().less(self.size),
            || {
                running.set(earlier(running.get(), distance.get()).binary(op, running.get()));
                distance.set(distance.get() * 2);
            },
        );
        let last = self.thread + (self.size - 1 - self.member) * self.spacing;
        (earlier(running.get(), self.frame.literal(1)), self.exchange(&[running.get()], last)[0])
    }

    /// What another thread gives for `values`.
    fn exchange(&self, values: &[Value<'a>], other: Value<'a>) -> Lanes<'a> {
        for (at, word) in values.iter().flat_map(|value| value.words()).enumerate() {
            self.shared.at(self.thread + at * THREADS).set(word);
        }
        self.frame.barrier();
        let mut words = (0..).map(|at| self.shared.at(other + at * THREADS).get());
        let read = |value: &Value| {
            Value::from_words(&words.by_ref().take(value.lane.size() / 4).collect::<Lanes>(), value.lane)
        };
        let values = values.iter().map(read).collect();
        self.frame.barrier();
        values
    }
}
