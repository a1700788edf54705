//! The loops among a program's steps, and the slots that they share with the rest.

use std::ops::Range;

use crate::{Program, Slot, Step};

/// For each slot, the steps from the first to the last that reads or fills it.
pub struct Spans(Vec<Option<Range<usize>>>);

impl Spans {
    pub fn new(program: &Program) -> Spans {
        let mut spans = vec![None::<Range<usize>>; program.slots.len()];
        for (at, step) in program.steps.iter().enumerate() {
            let (read, written) = step.slots();
            read.into_iter().chain(written).for_each(|slot| spans[slot].get_or_insert(at..at).end = at + 1);
        }
        program.parameters.iter().chain(&program.results).for_each(|&slot| spans[slot] = Some(0..usize::MAX));
        Spans(spans)
    }

    /// Whether anything outside these steps reads or fills the slot.
    pub fn is_shared(&self, slot: Slot, steps: &Range<usize>) -> bool {
        self.0[slot].as_ref().is_some_and(|span| span.start < steps.start || span.end > steps.end)
    }
}

impl Step {
    /// Those whose contents it reads, and those that it fills.
    pub fn slots(&self) -> (Vec<Slot>, Vec<Slot>) {
        match self {
            Step::Literal { to, .. } => (vec![], vec![*to]),
            Step::Launch { inputs, outputs, .. } => (inputs.to_vec(), outputs.to_vec()),
            Step::Callback { inputs, outputs, .. } => (inputs.clone(), outputs.clone()),
            Step::Assign(moves) => moves.iter().map(|moved| (moved.from, moved.to)).unzip(),
            Step::JumpIfZero { predicate: slot, .. } | Step::StartCount(slot) => (vec![*slot], vec![]),
            Step::Release(_) | Step::Jump(_) | Step::CountDown(_) => (vec![], vec![]),
        }
    }
}

impl Program {
    /// The step that starts the count, if `top` counts down. At most a release lies between the two.
    pub fn start_of_count(&self, top: usize) -> Option<usize> {
        match self.steps[..=top] {
            [.., Step::StartCount(_), Step::CountDown(_)] => Some(top - 1),
            [.., Step::StartCount(_), Step::Release(_), Step::CountDown(_)] => Some(top - 2),
            _ => None,
        }
    }

    /// The steps of every loop, in the order in which they end.
    pub fn loops(&self) -> Vec<Range<usize>> {
        let ending_at = |(at, step): (usize, &Step)| match *step {
            Step::Jump(top) if top <= at => Some(self.start_of_count(top).unwrap_or(top)..at + 1),
            _ => None,
        };
        self.steps.iter().enumerate().filter_map(ending_at).collect()
    }

    /// Whether the steps are left only at their end, and start and end all their counts, as the compiler's loops do.
    pub fn is_closed(&self, steps: &Range<usize>) -> bool {
        let own = &self.steps[steps.clone()];
        let starts = steps.clone().filter(|&at| matches!(self.steps[at], Step::StartCount(_))).map(Some);
        let tops = steps.clone().filter(|&at| matches!(self.steps[at], Step::CountDown(_)));
        own.iter().filter_map(Step::target).all(|to| (steps.start..=steps.end).contains(&to))
            && starts.eq(tops.map(|top| self.start_of_count(top)))
    }
}
