//! The typing rules of a program. Whether a slot is filled when it is read is checked as it runs.

use super::{Checked, MAX_INDICES, get, is_count, require, within};
use crate::{DType, Invalid, Program, Slot, Step, TensorType, Type};

impl Program {
    pub fn verify(&self) -> Result<(), Invalid> {
        let are_whole = self.literals.iter().all(|literal| literal.bytes.len() == literal.ty.size());
        require(are_whole, "a literal has the wrong size")?;
        self.verify_with_literals(&self.literals.iter().map(|literal| literal.ty).collect::<Vec<_>>())
    }

    /// As [`Program::verify`], for literals that are kept elsewhere. It takes time in proportion to the program.
    pub fn verify_with_literals(&self, literals: &[Type]) -> Result<(), Invalid> {
        require(self.slots.iter().all(|slot| slot.len <= MAX_INDICES), "a slot has too many elements")?;
        for (index, kernel) in self.kernels.iter().enumerate() {
            within(format_args!("kernel {index}"), kernel.verify())?;
        }
        self.slot_types(&self.parameters)?;
        self.slot_types(&self.results)?;
        for (index, step) in self.steps.iter().enumerate() {
            within(format_args!("step {index}"), self.verify_step(step, literals))?;
        }
        Ok(())
    }

    fn verify_step(&self, step: &Step, literals: &[Type]) -> Checked {
        let is_typed = match step {
            Step::Literal { literal, to } => get(literals, *literal)? == get(&self.slots, *to)?,
            Step::Launch { kernel, inputs, outputs } => {
                let kernel = get(&self.kernels, *kernel)?;
                let mut written = outputs.clone();
                written.sort_unstable();
                let are_apart = written.is_sorted_by(|a, b| a < b)
                    && inputs.iter().all(|input| written.binary_search(input).is_err());
                require(are_apart, "an output is also another operand")?;
                self.slot_types(inputs)? == kernel.inputs && self.slot_types(outputs)? == kernel.outputs
            }
            Step::Assign(moves) => {
                let (from, to): (Vec<_>, Vec<_>) = moves.iter().map(|moved| (moved.from, moved.to)).unzip();
                self.slot_types(&from)? == self.slot_types(&to)?
            }
            Step::Release(slots) => self.slot_types(slots).map(|_| true)?,
            Step::StartCount(trips) => is_count(*get(&self.slots, *trips)?),
            Step::Jump(to) | Step::CountDown(to) => *to <= self.steps.len(),
            Step::JumpIfZero { predicate, to } => {
                *to <= self.steps.len() && *get(&self.slots, *predicate)? == Type::new(DType::U8, 1)
            }
            Step::Callback { callback, inputs, outputs } => {
                self.slot_types(inputs)?;
                self.slot_types(outputs)?.into_iter().eq(callback.results.iter().map(TensorType::flat))
            }
        };
        require(is_typed, "the slots do not fit the step")
    }

    fn slot_types(&self, slots: &[Slot]) -> Checked<Vec<Type>> {
        slots.iter().map(|&slot| get(&self.slots, slot).copied()).collect()
    }
}
