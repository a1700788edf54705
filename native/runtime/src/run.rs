//! One execution of a program, which can stop between any two steps and go on later, on any thread.
//!
//! It holds no lock and no thread while it is stopped, and dropping it frees everything that it holds.

mod budget;
mod calling;
mod counts;
mod looping;
#[cfg(feature = "gpu")]
mod nesting;
mod profile;
mod slots;
mod steering;

use std::sync::Arc;
use std::time::{Duration, Instant};

use excubecl_cpu::Context;
use excubecl_ir::{Callback, Kernel, Slot, Step};

use crate::executable::{Code, Placed, STEP_COST};
use crate::{Buffer, Device, Error, Executable, Result};
use budget::Budget;
pub use budget::SLICE;
use calling::Postponed;
pub(crate) use calling::is_fetched;
use counts::Counts;
use looping::Looping;
pub use profile::{Event, Profile, Total};
use slots::Slots;
pub(crate) use steering::Steering;

pub struct Run {
    executable: Arc<Executable>,
    state: State,
}

struct State {
    slots: Slots,
    next: usize,
    /// While it is inside a loop kernel.
    looping: Option<Box<Looping>>,
    /// The same on a GPU.
    #[cfg(feature = "gpu")]
    nesting: Option<Box<nesting::Nesting>>,
    enters_loop_kernels: bool,
    counts: Counts,
    postponed: Option<Box<Postponed>>,
    context: Context,
    profile: Option<Box<Profile>>,
}

#[derive(Debug)]
pub enum Status {
    /// The results, on the executable's device. The run is over.
    Done(Vec<Buffer>),
    Paused,
    /// The run goes on after [`Run::answer`]. Small inputs are in host memory, whatever the device.
    Callback {
        callback: Arc<Callback>,
        inputs: Vec<Buffer>,
    },
}

impl Run {
    /// Arguments may be on any device. One that nothing else holds may be overwritten.
    pub fn new(executable: Arc<Executable>, arguments: impl IntoIterator<Item = Buffer>) -> Result<Run> {
        let mut slots = Slots::new(&executable);
        slots.receive(&executable, &executable.program().parameters, arguments, "argument")?;
        Ok(Run {
            executable,
            state: State {
                slots,
                next: 0,
                looping: None,
                #[cfg(feature = "gpu")]
                nesting: None,
                enters_loop_kernels: true,
                counts: Counts::default(),
                postponed: None,
                context: Context::parallel(),
                profile: None,
            },
        })
    }

    /// Chooses the threads and instruction set of its CPU kernels.
    pub fn set_context(&mut self, context: Context) {
        self.state.context = context;
    }

    /// Takes the steps of loops one by one, which is slow, and serves as a check on loop kernels.
    pub fn avoid_loop_kernels(&mut self) {
        self.state.enters_loop_kernels = false;
    }

    /// Times each launch from now on. It runs the same code as it would otherwise.
    pub fn start_profile(&mut self) {
        self.state.profile = Some(Box::new(Profile::new(self.executable.program().steps.len())));
    }

    pub fn take_profile(&mut self) -> Option<Profile> {
        self.state.profile.take().map(|profile| *profile)
    }

    pub fn executable(&self) -> &Executable {
        &self.executable
    }

    /// Whether going on may wait for a GPU.
    pub fn may_wait(&self) -> bool {
        self.executable.device() != Device::Cpu || self.state.slots.has_strays()
    }

    /// Runs to the end, to a callback, or to the first step after about 10 ms.
    pub fn resume(&mut self) -> Result<Status> {
        self.resume_for(SLICE, u64::MAX)
    }

    /// As [`Run::resume`], but for this long, and it also pauses before a step that costs over so many nanoseconds.
    pub fn resume_for(&mut self, time: Duration, max_cost: u64) -> Result<Status> {
        let mut budget = Budget::slice(time, self.next_cost(), max_cost);
        self.state.advance(&self.executable, &mut budget)
    }

    /// As [`Run::resume`], but spends from a budget of estimated time, and pauses before a step that it cannot afford.
    pub fn resume_within(&mut self, nanoseconds: &mut u64) -> Result<Status> {
        let mut budget = Budget::fixed(*nanoseconds);
        let status = self.state.advance(&self.executable, &mut budget);
        *nanoseconds = budget.left;
        status
    }

    /// Gives the results of the callback at which it stopped.
    pub fn answer(&mut self, results: impl IntoIterator<Item = Buffer>) -> Result<()> {
        if self.state.postponed.as_ref().is_some_and(|postponed| postponed.called().is_some()) {
            self.state.slots.receive(&self.executable, &[], results, "callback result")?;
            self.state.postponed = None;
            return Ok(());
        }
        let Some(Step::Callback { outputs, .. }) = self.executable.program().steps.get(self.state.next) else {
            return Err(Error::invalid("the run is not waiting for a callback"));
        };
        self.state.slots.receive(&self.executable, outputs, results, "callback result")?;
        self.state.next += 1;
        Ok(())
    }

    /// The callback at which it stopped.
    pub fn pending_callback(&self) -> Option<&Callback> {
        if let Some(postponed) = &self.state.postponed {
            return postponed.called();
        }
        match self.executable.program().steps.get(self.state.next)? {
            Step::Callback { callback, .. } => Some(callback),
            _ => None,
        }
    }

    /// The kernel at which it stopped or failed.
    pub fn pending_kernel(&self) -> Option<&Kernel> {
        let program = self.executable.program();
        match program.steps.get(self.state.next)? {
            Step::Launch { kernel, .. } => Some(&program.kernels[*kernel]),
            _ => None,
        }
    }

    /// Runs to the end without pausing. A callback is an error.
    pub fn finish(&mut self) -> Result<Vec<Buffer>> {
        loop {
            match self.resume_within(&mut { u64::MAX })? {
                Status::Done(results) => return Ok(results),
                Status::Paused => {}
                Status::Callback { callback, .. } => {
                    return Err(Error::invalid(format!("nothing answers the program's callback {:?}", callback.name)));
                }
            }
        }
    }

    pub(crate) fn fill(&mut self, slot: Slot, buffer: Buffer) {
        self.state.slots.put(&self.executable, slot, buffer);
    }

    /// Roughly how many nanoseconds the next step takes on one thread.
    pub fn next_cost(&self) -> u64 {
        match self.executable.program().steps.get(self.state.next) {
            _ if let Some(looping) = &self.state.looping => looping.next_cost(&self.executable),
            #[cfg(feature = "gpu")]
            _ if self.state.nesting.is_some() => nesting::DISPATCH_COST,
            Some(Step::Launch { kernel, .. }) => self.executable.kernels[*kernel].cost,
            _ => STEP_COST,
        }
    }
}

impl State {
    /// Every loop has a jump, so charging for launches and jumps bounds the time.
    fn advance(&mut self, executable: &Executable, budget: &mut Budget) -> Result<Status> {
        let program = executable.program();
        self.slots.download_strays()?;
        while let Some(step) = program.steps.get(self.next) {
            if !executable.loops.is_empty()
                && self.looping.is_none()
                && self.enters_loop_kernels
                && let Ok(index) = executable.loops.binary_search_by_key(&self.next, |kernel| kernel.steps.start)
            {
                self.looping = Some(Box::new(Looping::enter(executable, index, &self.slots)?));
            }
            if let Some(looping) = &mut self.looping {
                let profile = self.profile.as_deref_mut();
                if !looping.advance(executable, &mut self.slots, &self.context, budget, &mut self.next, profile)? {
                    return Ok(Status::Paused);
                }
                self.looping = None;
                continue;
            }
            #[cfg(feature = "gpu")]
            if !executable.nests.is_empty() && self.enters_loop_kernels && self.postponed.is_none() {
                if self.nesting.is_none() {
                    self.nesting = nesting::Nesting::enter(executable, self.next, &self.slots).map(Box::new);
                }
                if let Some(nesting) = &mut self.nesting {
                    let mark = self.profile.as_deref().map(Profile::mark);
                    let after = nesting.advance(executable, &mut self.slots, budget)?;
                    if let (Some(profile), Some(mark), Some(last)) =
                        (&mut self.profile, mark, executable.loop_end(self.next))
                    {
                        profile.record_loop(last, mark, after.is_some());
                    }
                    let Some(after) = after else { return Ok(Status::Paused) };
                    (self.next, self.nesting) = (after, None);
                    continue;
                }
            }
            let mut following = self.next + 1;
            match step {
                Step::Launch { kernel, inputs, outputs } => {
                    let kernel = &executable.kernels[*kernel];
                    if !budget.spend(kernel.cost) {
                        return Ok(Status::Paused);
                    }
                    match (&kernel.code, &self.profile) {
                        (Code::Cpu { prepared, fallback: None }, None) => {
                            self.slots.launch_on_cpu(executable, prepared, &self.context, inputs, outputs)?
                        }
                        _ => self.launch_observed(executable, kernel, inputs, outputs)?,
                    }
                }
                Step::Release(slots) => slots.iter().for_each(|&slot| self.slots.release(executable, slot)),
                Step::Assign(moves) => self.slots.assign(executable, moves)?,
                Step::Literal { literal, to } => self.slots.put(executable, *to, executable.literals[*literal].clone()),
                Step::Jump(_) | Step::JumpIfZero { .. } | Step::CountDown(_) if !budget.spend(STEP_COST) => {
                    return Ok(Status::Paused);
                }
                Step::Jump(to) => following = *to,
                Step::JumpIfZero { .. } | Step::Callback { .. } if let Some(postponed) = &mut self.postponed => {
                    return postponed.call(executable, &mut self.slots);
                }
                Step::JumpIfZero { predicate, to } => {
                    if self.slots.inspect(executable, *predicate, |bytes| bytes == [0])? {
                        following = *to;
                    }
                }
                Step::StartCount(trips) => {
                    self.slots.inspect(executable, *trips, |bytes| self.counts.start(bytes, executable))??
                }
                Step::CountDown(_) if self.counts.count_down() => {}
                Step::CountDown(to) => following = *to,
                Step::Callback { callback, inputs, .. } => {
                    let (callback, mut inputs) = (callback.clone(), self.slots.share(inputs)?);
                    if !calling::is_postponed(executable, self.next) {
                        return Ok(Status::Callback {
                            callback,
                            inputs: calling::deliver(executable, &mut self.slots, &mut inputs)?,
                        });
                    }
                    self.postponed = Some(Box::new(Postponed::new(callback, inputs)));
                }
            }
            self.next = following;
        }
        if let Some(postponed) = &mut self.postponed {
            return postponed.call(executable, &mut self.slots);
        }
        let results = self.slots.hand_out(executable, &program.results)?;
        self.slots.clear();
        Ok(Status::Done(results))
    }

    /// Any launch, with its timing if that is wanted.
    #[inline(never)]
    fn launch_observed(
        &mut self,
        executable: &Executable,
        kernel: &Placed,
        inputs: &[Slot],
        outputs: &[Slot],
    ) -> Result<()> {
        let started = Instant::now();
        let device = match &kernel.code {
            Code::Cpu { prepared, .. } => {
                self.slots.launch_on_cpu(executable, prepared, &self.context, inputs, outputs).map(|()| Device::Cpu)?
            }
            Code::Gpu(_)
                if let Some(prepared) = executable.steering.launch_at(self.next)
                    && inputs.iter().all(|&slot| self.slots.input(slot).is_some()) =>
            {
                // It writes all of each output, so one that is on the device need not be read back first.
                outputs.iter().for_each(|&slot| self.slots.release(executable, slot));
                self.slots.launch_on_cpu(executable, prepared, &self.context, inputs, outputs).map(|()| Device::Cpu)?
            }
            Code::Gpu(kernel) => {
                self.slots.launch_on_gpu(executable, kernel, inputs, outputs).map(|()| executable.device())?
            }
        };
        if let Some(profile) = &mut self.profile {
            device.sync()?;
            profile.record(self.next, started);
        }
        Ok(())
    }
}
