//! A run's way through a nest of loops that a GPU runs as one kernel.

use excubecl_gpu::{GpuKernel, Nest};

use super::Budget;
use super::slots::Slots;
use crate::buffer::Lifetime;
use crate::{Buffer, Executable, Result, gpu};

/// What a dispatch counts for, in nanoseconds. It is waited for, so this only has to make a run look at the clock.
pub(super) const DISPATCH_COST: u64 = 200_000;

pub(super) struct Nesting {
    /// Of its nest among the executable's.
    index: usize,
    /// The arena and the status, once it has started.
    state: Vec<Buffer>,
}

impl Nesting {
    /// If a nest starts at this step, and has all its inputs.
    pub fn enter(executable: &Executable, step: usize, slots: &Slots) -> Option<Nesting> {
        let index = executable.nests.binary_search_by_key(&step, |nest| nest.steps.start).ok()?;
        let is_ready = executable.nests[index].inputs.iter().all(|&slot| slots.get(slot).is_ok());
        is_ready.then_some(Nesting { index, state: Vec::new() })
    }

    /// Gives the step after the nest, or nothing if the budget ends first.
    pub fn advance(
        &mut self,
        executable: &Executable,
        slots: &mut Slots,
        budget: &mut Budget,
    ) -> Result<Option<usize>> {
        let nest = &executable.nests[self.index];
        while budget.spend(DISPATCH_COST) {
            if self.state.is_empty() {
                self.state = start(executable, nest, slots)?;
            } else {
                launch(&nest.resume, &[], &self.state)?;
            }
            let mut is_over = [0; 4];
            self.state[1].read(&mut is_over)?;
            if is_over != [0; 4] {
                return self.leave(executable, nest, slots).map(|()| Some(nest.steps.end));
            }
        }
        Ok(None)
    }

    fn leave(&self, executable: &Executable, nest: &Nest, slots: &mut Slots) -> Result<()> {
        nest.released.iter().chain(&nest.outputs).for_each(|&slot| slots.release(executable, slot));
        let allocate = |&slot: &usize| {
            Buffer::allocate(executable.device(), executable.program().slots[slot], executable.lifetime(slot))
        };
        let outputs = nest.outputs.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        launch(&nest.finish, &self.state[..1], &outputs)?;
        nest.outputs.iter().zip(outputs).for_each(|(&slot, buffer)| slots.put(executable, slot, buffer));
        Ok(())
    }
}

fn start(executable: &Executable, nest: &Nest, slots: &Slots) -> Result<Vec<Buffer>> {
    let device = executable.device();
    let literals = nest.literals.iter().map(|&literal| executable.literals[literal].clone());
    let place =
        |input: Buffer| if input.device() == device { Ok(input) } else { input.cached_on(device, Lifetime::Temporary) };
    let inputs = slots.share(&nest.inputs)?.into_iter().chain(literals).map(place).collect::<Result<Vec<_>>>()?;
    let state = nest.start.operands().1.iter().map(|&ty| Buffer::allocate(device, ty, Lifetime::Temporary));
    let state = state.collect::<Result<Vec<_>>>()?;
    launch(&nest.start, &inputs, &state).map(|()| state)
}

fn launch(kernel: &GpuKernel, inputs: &[Buffer], outputs: &[Buffer]) -> Result<()> {
    let [inputs, outputs] =
        [inputs, outputs].map(|buffers| Vec::from_iter(buffers.iter().filter_map(Buffer::gpu_memory)));
    gpu::launch(kernel, &inputs, &outputs)
}
