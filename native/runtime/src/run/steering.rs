//! The *counters* of a GPU program: the scalar integers that steer its loops and branches.
//!
//! Each wait for the device brings them all to host memory, and the CPU then does the arithmetic among them, which
//! gives the same bits. So a branch on a loop's counter does not wait again.

use excubecl_cpu::Prepared;
use excubecl_ir::{Body, Kernel, Program, Slot, Step};
use rustc_hash::FxHashMap;

use crate::Result;

#[derive(Default)]
pub(crate) struct Steering {
    /// For each slot. Empty on the CPU.
    is_counter: Vec<bool>,
    /// By step, the CPU's form of each launch that computes a counter from counters.
    launches: FxHashMap<usize, Prepared>,
}

impl Steering {
    /// Works back from the predicates and trip counts of a verified program.
    pub fn of(program: &Program) -> Result<Steering> {
        let (mut launches, mut pending) = (FxHashMap::default(), Vec::new());
        let (mut sources, mut writers) = (vec![vec![]; program.slots.len()], vec![vec![]; program.slots.len()]);
        for (at, step) in program.steps.iter().enumerate() {
            match step {
                Step::JumpIfZero { predicate: slot, .. } | Step::StartCount(slot) => pending.push(*slot),
                Step::Assign(moves) => moves.iter().for_each(|moved| sources[moved.to].push(moved.from)),
                Step::Launch { kernel, inputs, outputs } if is_counting(&program.kernels[*kernel]) => {
                    for &output in outputs {
                        sources[output].extend(inputs);
                        writers[output].push((at, &program.kernels[*kernel]));
                    }
                }
                _ => {}
            }
        }
        let mut is_counter = vec![false; program.slots.len()];
        while let Some(slot) = pending.pop() {
            is_counter[slot] = true;
            pending.append(&mut sources[slot]);
            for (at, kernel) in std::mem::take(&mut writers[slot]) {
                launches.insert(at, Prepared::new(kernel.verified()?, program.precision));
            }
        }
        Ok(Steering { is_counter, launches })
    }

    pub fn is_counter(&self, slot: Slot) -> bool {
        self.is_counter.get(slot) == Some(&true)
    }

    pub fn launch_at(&self, step: usize) -> Option<&Prepared> {
        self.launches.get(&step)
    }
}

/// Whether it works on single integers alone.
fn is_counting(kernel: &Kernel) -> bool {
    let Body::Fused(fused) = &kernel.body else { return false };
    fused.element_count() == 1
        && kernel.inputs.iter().chain(&kernel.outputs).all(|ty| ty.len == 1 && !ty.dtype.is_float())
        && fused.instructions.iter().all(|(_, lane)| !lane.dtype().is_float())
}
