//! The typing rules of a program. Whether a slot is filled when it is read is checked as it runs.

use super::{Checked, get, is_count, require, within};
use crate::{DType, Invalid, Program, Slot, Step, TensorType, Type};

impl Program {
    pub fn verify(&self) -> Result<(), Invalid> {
        for (index, kernel) in self.kernels.iter().enumerate() {
            within(format_args!("kernel {index}"), kernel.verify())?;
        }
        let are_whole = self.literals.iter().all(|literal| literal.bytes.len() == literal.ty.size());
        require(are_whole, "a literal has the wrong size")?;
        self.slot_types(&self.parameters)?;
        self.slot_types(&self.results)?;
        for (index, step) in self.steps.iter().enumerate() {
            within(format_args!("step {index}"), self.verify_step(step))?;
        }
        Ok(())
    }

    fn verify_step(&self, step: &Step) -> Checked {
        let is_typed = match step {
            Step::Literal { literal, to } => get(&self.literals, *literal)?.ty == *get(&self.slots, *to)?,
            Step::Launch { kernel, inputs, outputs } => {
                let kernel = get(&self.kernels, *kernel)?;
                let is_apart = |(at, slot)| !inputs.contains(slot) && !outputs[..at].contains(slot);
                require(outputs.iter().enumerate().all(is_apart), "an output is also another operand")?;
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
