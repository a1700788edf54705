//! What is found out once for all the loops of a program.

use std::cell::OnceCell;
use std::ops::Range;

use excubecl_ir::{Kernel, Program, Slot, Step};

use crate::unroll::{Small, as_small};

pub struct Survey<'a> {
    pub literals: &'a [&'a [u8]],
    /// For each slot, the steps from the first to the last that names it.
    spans: Vec<Option<Range<usize>>>,
    kernels: &'a [Kernel],
    /// For each kernel, once a loop launches it.
    small: Vec<OnceCell<Option<Small>>>,
}

impl<'a> Survey<'a> {
    pub fn new(program: &'a Program, literals: &'a [&'a [u8]]) -> Survey<'a> {
        let mut spans = vec![None::<Range<usize>>; program.slots.len()];
        for (at, step) in program.steps.iter().enumerate() {
            let (read, written) = slots_of(step);
            read.into_iter().chain(written).for_each(|slot| spans[slot].get_or_insert(at..at).end = at + 1);
        }
        program.parameters.iter().chain(&program.results).for_each(|&slot| spans[slot] = Some(0..usize::MAX));
        Survey { literals, spans, kernels: &program.kernels, small: vec![OnceCell::new(); program.kernels.len()] }
    }

    pub fn small(&self, kernel: usize) -> Option<Small> {
        *self.small[kernel].get_or_init(|| as_small(&self.kernels[kernel]))
    }

    /// Whether the program names the slot outside these steps.
    pub fn is_shared(&self, slot: Slot, steps: &Range<usize>) -> bool {
        self.spans[slot].as_ref().is_some_and(|span| span.start < steps.start || span.end > steps.end)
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
