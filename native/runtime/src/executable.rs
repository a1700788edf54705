//! A verified program, with each kernel prepared for the device that will run it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use excubecl_cpu::LoopKernel;
use excubecl_ir::{Kernel, Precision, Program, Slot, Step, Type};
use rustc_hash::FxHashMap;

use crate::buffer::{Lifetime, check_size};
use crate::run::{Steering, is_fetched};
use crate::{Buffer, Device, Error, Result, Run, gpu};

/// Filling fresh pages, or copying a shared output, goes at about this many bytes a nanosecond.
pub(crate) const BYTES_PER_NANOSECOND: u64 = 4;

/// What a step costs apart from its kernel, in nanoseconds, allowing for an allocation.
pub(crate) const STEP_COST: u64 = 30;

/// What queueing a GPU kernel costs, in nanoseconds.
const GPU_LAUNCH_COST: u64 = 50_000;

/// Any number of threads may run it at once.
pub struct Executable {
    program: Program,
    device: Device,
    pub(crate) kernels: Vec<Placed>,
    pub(crate) literals: Vec<Buffer>,
    /// For each slot, the index of its type among the distinct ones. Empty unless the program loops.
    pub(crate) slot_classes: Vec<usize>,
    pub(crate) loops: Vec<LoopKernel>,
    #[cfg(feature = "gpu")]
    pub(crate) nests: Vec<excubecl_gpu::Nest>,
    /// For each slot. Empty on the CPU, where it does not matter.
    lifetimes: Vec<Lifetime>,
    pub(crate) steering: Steering,
    cost: u64,
    /// For a caller that chooses a thread by how long the last run took.
    pub was_quick: AtomicBool,
}

pub(crate) struct Placed {
    pub code: Code,
    /// Roughly how many nanoseconds a launch keeps one thread busy.
    pub cost: u64,
}

pub(crate) enum Code {
    Cpu { prepared: excubecl_cpu::Prepared, fallback: Option<Box<str>> },
    Gpu(gpu::Kernel),
}

/// Where a kernel runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Placement<'a> {
    pub device: Device,
    /// Why a program for a GPU runs it on the CPU.
    pub fallback: Option<&'a str>,
}

impl Placed {
    fn for_gpu(&self) -> Option<&gpu::Kernel> {
        if let Code::Gpu(kernel) = &self.code { Some(kernel) } else { None }
    }
}

impl Executable {
    pub fn new(program: Program, device: Device) -> Result<Arc<Executable>> {
        Executable::prepare(program, device, false)
    }

    /// With `general`, a GPU takes the shaders that serve every shape.
    pub(crate) fn prepare(program: Program, device: Device, general: bool) -> Result<Arc<Executable>> {
        program.verify()?;
        // A GPU keeps its copy of a literal with the host buffer, as it does for any argument that it sees again.
        let literals = program.literals.iter().map(|literal| Buffer::external(literal.ty, literal.bytes.clone()));
        let literals = literals.map(|literal| literal.map(Buffer::into_constant)).collect::<Result<_>>()?;
        let mut for_gpu = match device {
            Device::Cpu => vec![].into_iter(),
            Device::Gpu(index) => gpu::Kernel::prepare_all(index, &program, general)?.into_iter(),
        };
        Executable::assemble(program, literals, device, |_| Ok(for_gpu.next()))
    }

    /// The program has been verified against these literals. For each kernel in turn, `for_gpu` gives its GPU
    /// form or why it has none, unless the device is the CPU.
    pub(crate) fn assemble(
        program: Program,
        literals: Vec<Buffer>,
        device: Device,
        mut for_gpu: impl FnMut(&Kernel) -> Result<Option<Result<gpu::Kernel, String>>>,
    ) -> Result<Arc<Executable>> {
        let kernels = program.kernels.iter().map(|kernel| place(kernel, program.precision, for_gpu(kernel)?));
        let kernels = kernels.collect::<Result<Vec<_>>>()?;
        let costs = program.steps.iter().map(|step| match step {
            Step::Launch { kernel, .. } => kernels[*kernel].cost,
            _ => STEP_COST,
        });
        let ends = (program.parameters.len() + program.results.len()) as u64;
        let cost = costs.fold(4 * STEP_COST * ends, u64::saturating_add);
        let slot_classes = if has_loops(&program) { classes(&program.slots) } else { vec![] };
        let mut loops = vec![];
        if device == Device::Cpu && !slot_classes.is_empty() {
            let literals: Option<Vec<_>> = literals.iter().map(Buffer::host_bytes).collect();
            loops = LoopKernel::find_all(&program, &literals.expect("literals are in host memory"));
        }
        let (mut lifetimes, mut steering) = (vec![], Steering::default());
        if let Device::Gpu(index) = device {
            gpu::Kernel::compile_shaders(index, kernels.iter().filter_map(Placed::for_gpu))?;
            (lifetimes, steering) = (slot_lifetimes(&program), Steering::of(&program)?);
        }
        Ok(Arc::new(Executable {
            #[cfg(feature = "gpu")]
            nests: if let Device::Gpu(index) = device { gpu::nests(index, &program)? } else { vec![] },
            lifetimes,
            steering,
            program,
            device,
            kernels,
            literals,
            slot_classes,
            loops,
            cost,
            was_quick: false.into(),
        }))
    }

    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Where its results land.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Roughly how many nanoseconds it takes on one thread, if each step runs once.
    pub fn cost(&self) -> u64 {
        self.cost
    }

    pub fn has_loops(&self) -> bool {
        !self.slot_classes.is_empty()
    }

    pub fn parameter_types(&self) -> impl ExactSizeIterator<Item = Type> {
        self.slot_types(&self.program.parameters)
    }

    pub fn result_types(&self) -> impl ExactSizeIterator<Item = Type> {
        self.slot_types(&self.program.results)
    }

    /// Of the program's kernel with this index.
    pub fn placement(&self, kernel: usize) -> Placement<'_> {
        match &self.kernels[kernel].code {
            Code::Cpu { fallback, .. } => Placement { device: Device::Cpu, fallback: fallback.as_deref() },
            Code::Gpu(_) => Placement { device: self.device, fallback: None },
        }
    }

    /// The shader of the program's kernel with this index, if it runs on a GPU.
    pub fn wgsl(&self, kernel: usize) -> Option<String> {
        match &self.kernels[kernel].code {
            Code::Cpu { .. } => None,
            Code::Gpu(kernel) => Some(kernel.wgsl()),
        }
    }

    /// Runs to the end. An argument that nothing else holds may be overwritten. Callbacks need a [`Run`].
    pub fn run(self: &Arc<Self>, arguments: Vec<Buffer>) -> Result<Vec<Buffer>> {
        Run::new(self.clone(), arguments)?.finish()
    }

    /// As [`Executable::run`], but a result that has a destination is written there, and not returned.
    ///
    /// Where it can, the kernel writes the destination directly, so a failed run may leave it half written.
    pub fn run_into(
        self: &Arc<Self>,
        arguments: Vec<Buffer>,
        destinations: &mut [Option<&mut [u8]>],
    ) -> Result<Vec<Option<Buffer>>> {
        let results = &self.program.results;
        if destinations.len() != results.len() {
            return Err(Error::invalid(format!("expected {} outputs, got {}", results.len(), destinations.len())));
        }
        let mut run = Run::new(self.clone(), arguments)?;
        let mut is_direct = vec![false; results.len()];
        for (index, (&slot, destination)) in results.iter().zip(destinations.iter_mut()).enumerate() {
            let (ty, Some(bytes)) = (self.program.slots[slot], destination) else { continue };
            check_size(ty, bytes.len())?;
            if self.device == Device::Cpu && self.is_only_launched_into(slot) {
                // SAFETY: the slot is never shared or recycled and is only this result, so the buffer is dropped
                // with the run or below, without `bytes` being used.
                let buffer = unsafe { Buffer::borrowing(ty, bytes) };
                is_direct[index] = buffer.map(|buffer| run.fill(slot, buffer)).is_some();
            }
        }
        let results = run.finish();
        // The next run may come from another thread.
        excubecl_cpu::release_scratch();
        let deliveries = results?.into_iter().zip(destinations).zip(is_direct);
        let deliver = |((result, destination), is_direct): ((Buffer, &mut Option<&mut [u8]>), bool)| match destination {
            _ if is_direct => Ok(None),
            Some(bytes) => result.read(bytes).map(|()| None),
            None => Ok(Some(result)),
        };
        deliveries.map(deliver).collect()
    }

    /// The last step of the loop that runs as one kernel and has this step.
    #[cfg(any(feature = "jit", feature = "gpu"))]
    pub(crate) fn loop_end(&self, step: usize) -> Option<usize> {
        let loops = self.loops.iter().map(|kernel| &kernel.steps);
        #[cfg(feature = "gpu")]
        let loops = loops.chain(self.nests.iter().map(|nest| &nest.steps));
        { loops }.find(|steps| steps.contains(&step)).map(|steps| steps.end - 1)
    }

    /// Makes native code of its loops now, instead of when they are hot. Gives whether all have some.
    pub fn compile_loops(&self) -> bool {
        self.loops.iter().all(LoopKernel::compile)
    }

    pub(crate) fn lifetime(&self, slot: Slot) -> Lifetime {
        self.lifetimes.get(slot).copied().unwrap_or(Lifetime::Lasting)
    }

    pub(crate) fn slot_types(&self, slots: &[Slot]) -> impl ExactSizeIterator<Item = Type> {
        slots.iter().map(|&slot| self.program.slots[slot])
    }

    /// Whether the slot is one result, and only launches touch it.
    fn is_only_launched_into(&self, slot: Slot) -> bool {
        let touches = |step: &Step| match step {
            Step::Literal { to, .. } => *to == slot,
            Step::Assign(moves) => moves.iter().any(|moved| moved.from == slot || moved.to == slot),
            Step::Release(slots) => slots.contains(&slot),
            Step::Callback { inputs, outputs, .. } => inputs.contains(&slot) || outputs.contains(&slot),
            Step::Launch { .. } | Step::Jump(_) | Step::JumpIfZero { .. } => false,
            Step::StartCount(_) | Step::CountDown(_) => false,
        };
        let Program { parameters, results, steps, .. } = &self.program;
        let is_one_result = results.iter().filter(|&&result| result == slot).count() == 1;
        is_one_result && !parameters.contains(&slot) && !steps.iter().any(touches)
    }
}

fn place(kernel: &Kernel, precision: Precision, for_gpu: Option<Result<gpu::Kernel, String>>) -> Result<Placed> {
    let fallback = match for_gpu {
        None => None,
        Some(Ok(kernel)) => return Ok(Placed { code: Code::Gpu(kernel), cost: GPU_LAUNCH_COST }),
        Some(Err(reason)) => Some(reason.into()),
    };
    let prepared = excubecl_cpu::Prepared::new(kernel.verified()?, precision);
    let writes = kernel.outputs.iter().map(|output| output.size() as u64 / BYTES_PER_NANOSECOND);
    let cost = writes.fold(prepared.cost().saturating_add(STEP_COST), u64::saturating_add);
    Ok(Placed { code: Code::Cpu { prepared, fallback }, cost })
}

/// A slot's buffer lasts if it may be moved into a result, or be given to a callback as it is.
fn slot_lifetimes(program: &Program) -> Vec<Lifetime> {
    let mut sources = vec![vec![]; program.slots.len()];
    let mut lasting = program.results.clone();
    for step in &program.steps {
        match step {
            Step::Assign(moves) => moves.iter().for_each(|moved| sources[moved.to].push(moved.from)),
            Step::Callback { inputs, .. } => {
                lasting.extend(inputs.iter().filter(|&&slot| !is_fetched(program.slots[slot])));
            }
            _ => {}
        }
    }
    let mut lifetimes = vec![Lifetime::Temporary; program.slots.len()];
    while let Some(slot) = lasting.pop() {
        lifetimes[slot] = Lifetime::Lasting;
        lasting.append(&mut sources[slot]);
    }
    lifetimes
}

fn has_loops(program: &Program) -> bool {
    program.steps.iter().enumerate().any(|(at, step)| step.target().is_some_and(|to| to <= at))
}

fn classes(types: &[Type]) -> Vec<usize> {
    let mut classes = FxHashMap::default();
    let class = |&ty| {
        let next = classes.len();
        *classes.entry(ty).or_insert(next)
    };
    types.iter().map(class).collect()
}
