//! From the steps of a loop nest to code.

mod slots;

use std::ops::Range;

use excubecl_host::Memory;
use excubecl_ir::{Binary, Compare, DType, Lane, Program, Slot, Step};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::builder::Builder;
use crate::code::{BUDGET, Home, Label, Op, Stop};
use crate::interpret::Interpreter;
use crate::survey::Survey;
use crate::unroll::{Small, unroll};
use crate::{LoopKernel, Shared};

/// No more kernels are unrolled after this many ops, which bounds the time to make them native.
const MAX_UNROLLED_WORK: usize = 16 << 10;

/// Gives nothing for steps that the compiler never writes, such as a count without a start. They run one by one.
pub fn lower(program: &Program, survey: &Survey, steps: Range<usize>) -> Option<LoopKernel> {
    let mut lowering = Lowering {
        program,
        survey,
        builder: Builder::new(),
        homes: FxHashMap::default(),
        frame_size: BUDGET + size_of::<u64>(),
        kept: FxHashSet::default(),
        kept_bytes: 0,
        labels: FxHashMap::default(),
        counters: FxHashMap::default(),
        stops: vec![],
        largest_write: 0,
        unrolled: [0; 2],
    };
    let mut targets: Vec<_> =
        program.steps[steps.clone()].iter().filter_map(Step::target).chain([steps.start]).collect();
    targets.sort_unstable();
    targets.dedup();
    for &target in &targets {
        lowering.labels.insert(target, (lowering.builder.new_label(), 0));
    }
    lowering.stops.push((Stop::Pause, lowering.labels[&steps.start].0));
    for at in steps.clone() {
        if let Some((label, work)) = lowering.labels.get_mut(&at) {
            lowering.builder.control(Op::Label(*label));
            *work = lowering.builder.work;
        }
        lowering.step(at, steps.start)?;
    }
    for target in targets.into_iter().filter(|target| !steps.contains(target)) {
        let label = lowering.labels[&target].0;
        lowering.builder.control(Op::Label(label));
        lowering.stop(Stop::Leave(target), label);
    }
    Some(lowering.finish(steps))
}

struct Lowering<'a> {
    program: &'a Program,
    survey: &'a Survey<'a>,
    builder: Builder,
    homes: FxHashMap<Slot, Home>,
    frame_size: usize,
    /// The slots that keep a released buffer, if nothing else holds it.
    kept: FxHashSet<Slot>,
    kept_bytes: usize,
    /// For each step that is jumped to, its label and how much work comes before it.
    labels: FxHashMap<usize, (Label, usize)>,
    /// For each step that starts a count, where the count is in the frame.
    counters: FxHashMap<usize, usize>,
    stops: Vec<(Stop, Label)>,
    largest_write: usize,
    /// The work of the unrolled kernels. Those that reorder count apart, so that every build unrolls the same ones.
    unrolled: [usize; 2],
}

impl Lowering<'_> {
    fn finish(self, steps: Range<usize>) -> LoopKernel {
        let written: FxHashSet<_> = self.program.steps[steps.clone()].iter().flat_map(|step| step.slots().1).collect();
        let shared = self.homes.iter().filter_map(|(&slot, home)| match *home {
            Home::Elements { start, size } if self.survey.spans.is_shared(slot, &steps) => {
                Some(Shared { slot, bytes: start..start + size, is_written: written.contains(&slot) })
            }
            _ => None,
        });
        let code = self.builder.finish(self.stops.iter().map(|&(_, label)| label).collect());
        LoopKernel {
            shared: shared.collect(),
            steps,
            homes: self.homes.into_iter().collect(),
            largest_write: self.largest_write,
            frame_words: self.frame_size / size_of::<u64>(),
            interpreter: Interpreter::new(&code),
            stops: self.stops,
            #[cfg(feature = "codegen")]
            compiler: crate::native::Compiler::new(code),
        }
    }

    fn step(&mut self, at: usize, first: usize) -> Option<()> {
        match self.program.steps[at] {
            Step::Literal { literal, to } => self.literal(literal, to),
            Step::Launch { kernel, ref inputs, ref outputs } => self.launch(at, kernel, inputs, outputs),
            Step::Assign(ref moves) => self.assign(moves)?,
            Step::Release(ref slots) => slots.iter().for_each(|&slot| self.release(slot)),
            Step::Jump(to) if (first..=at).contains(&to) => self.repeat(to),
            Step::Jump(to) => self.builder.control(Op::Jump(self.labels[&to].0)),
            Step::JumpIfZero { predicate, to } if to > at => {
                let predicate = self.contents(predicate)[0];
                self.builder.control(Op::JumpIfZero(predicate, self.labels[&to].0));
            }
            Step::StartCount(slot) => {
                let mut tops = at + 1..self.program.steps.len().min(at + 3);
                tops.find(|&top| self.program.start_of_count(top) == Some(at))?;
                let trips = self.contents(slot)[0];
                let trips = self.builder.convert(trips, self.program.slots[slot].dtype.lane(), Lane::U64);
                let counter = self.reserve(size_of::<u64>());
                self.counters.insert(at, counter);
                self.builder.write(counter, DType::U64, trips);
            }
            Step::CountDown(to) if to > at => {
                let counter = *self.counters.get(&self.program.start_of_count(at)?)?;
                let trips = self.builder.read(counter, DType::U64);
                self.builder.control(Op::JumpIfZero(trips, self.labels[&to].0));
                let trips = self.builder.binary_by(Binary::Subtract, Lane::U64, trips, 1);
                self.builder.write(counter, DType::U64, trips);
            }
            Step::JumpIfZero { .. } | Step::CountDown(_) | Step::Callback { .. } => return None,
        }
        Some(())
    }

    /// Jumps back, after charging for all the ops in between. Every loop has such a jump, which bounds the time.
    fn repeat(&mut self, to: usize) {
        let (top, work_before) = self.labels[&to];
        let left = self.builder.read(BUDGET, DType::S64);
        let left = self.builder.binary_by(Binary::Subtract, Lane::S64, left, (self.builder.work - work_before) as u64);
        self.builder.write(BUDGET, DType::S64, left);
        let is_spent = self.builder.compare_to(Compare::Less, Lane::S64, left, 0);
        self.builder.control(Op::JumpIfZero(is_spent, top));
        self.stop(Stop::Pause, top);
    }

    fn stop(&mut self, stop: Stop, resume: Label) {
        self.builder.control(Op::Stop(self.stops.len() as u32));
        self.stops.push((stop, resume));
    }

    fn launch(&mut self, step: usize, kernel: usize, inputs: &[Slot], outputs: &[Slot]) {
        if let Some(Small { work, reorders }) = self.survey.small(kernel)
            && self.unrolled[usize::from(reorders)] + work <= MAX_UNROLLED_WORK
        {
            self.unrolled[usize::from(reorders)] += work;
            let outputs: Vec<_> = outputs.iter().map(|&slot| self.output(slot)).collect();
            let inputs: Vec<_> = inputs.iter().map(|&slot| self.input(slot)).collect();
            return unroll(&mut self.builder, &self.program.kernels[kernel], &inputs, &outputs);
        }
        let [mut inputs, outputs]: [Vec<_>; 2] =
            [inputs, outputs].map(|slots| slots.iter().map(|&slot| (slot, self.home(slot))).collect());
        for (_, home) in &mut inputs {
            if let Home::Elements { size, .. } = home {
                *size = Memory::room(*size);
            }
        }
        let after = self.builder.new_label();
        self.stop(Stop::Launch { step, kernel, inputs, outputs }, after);
        self.builder.control(Op::Label(after));
    }
}
