//! The loops among a program's steps, and the slots that they share with the rest.

use std::ops::Range;

use excubecl_ir::{Program, Slot, Step};

/// For each slot, the steps from the first to the last that reads or fills it.
pub struct Survey(Vec<Option<Range<usize>>>);

impl Survey {
    pub fn new(program: &Program) -> Survey {
        let mut spans = vec![None::<Range<usize>>; program.slots.len()];
        for (at, step) in program.steps.iter().enumerate() {
            let (read, written) = slots_of(step);
            read.into_iter().chain(written).for_each(|slot| spans[slot].get_or_insert(at..at).end = at + 1);
        }
        program.parameters.iter().chain(&program.results).for_each(|&slot| spans[slot] = Some(0..usize::MAX));
        Survey(spans)
    }

    /// Whether anything outside these steps reads or fills the slot.
    pub fn is_shared(&self, slot: Slot, steps: &Range<usize>) -> bool {
        self.0[slot].as_ref().is_some_and(|span| span.start < steps.start || span.end > steps.end)
    }
}

/// Those whose contents the step reads, and those that it fills.
pub fn slots_of(step: &Step) -> (Vec<Slot>, Vec<Slot>) {
    match step {
        Step::Literal { to, .. } => (vec![], vec![*to]),
        Step::Launch { inputs, outputs, .. } => (inputs.to_vec(), outputs.to_vec()),
        Step::Callback { inputs, outputs, .. } => (inputs.clone(), outputs.clone()),
        Step::Assign(moves) => moves.iter().map(|moved| (moved.from, moved.to)).unzip(),
        Step::JumpIfZero { predicate: slot, .. } | Step::StartCount(slot) => (vec![*slot], vec![]),
        Step::Release(_) | Step::Jump(_) | Step::CountDown(_) => (vec![], vec![]),
    }
}

/// The step that starts the count, if `top` counts down. At most a release lies between the two.
pub fn start_of_count(program: &Program, top: usize) -> Option<usize> {
    match program.steps[..=top] {
        [.., Step::StartCount(_), Step::CountDown(_)] => Some(top - 1),
        [.., Step::StartCount(_), Step::Release(_), Step::CountDown(_)] => Some(top - 2),
        _ => None,
    }
}

/// The steps of every loop, in the order in which they end.
pub fn loops(program: &Program) -> Vec<Range<usize>> {
    let ending_at = |(at, step): (usize, &Step)| match *step {
        Step::Jump(top) if top <= at => Some(start_of_count(program, top).unwrap_or(top)..at + 1),
        _ => None,
    };
    program.steps.iter().enumerate().filter_map(ending_at).collect()
}

/// Whether the steps are left only at their end, and start and end all their counts, as the compiler's loops do.
pub fn is_closed(program: &Program, steps: &Range<usize>) -> bool {
    let own = &program.steps[steps.clone()];
    let starts = steps.clone().filter(|&at| matches!(program.steps[at], Step::StartCount(_))).map(Some);
    let tops = steps.clone().filter(|&at| matches!(program.steps[at], Step::CountDown(_)));
    own.iter().filter_map(Step::target).all(|to| (steps.start..=steps.end).contains(&to))
        && starts.eq(tops.map(|top| start_of_count(program, top)))
}
