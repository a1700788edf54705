//! From the steps of a loop nest to code.
//!
//! A slot of a few elements lives in the frame, where a move is a copy and a release is nothing. A larger one keeps its
//! buffer, behind a handle.

use std::mem::offset_of;
use std::ops::Range;

use excubecl_host::Memory;
use excubecl_ir::{Binary, Compare, DType, Lane, Move, Program, Scalar, Slot, Step, Type};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::builder::Builder;
use crate::code::{BUDGET, Home, Label, Op, Request, Stop, Value};
use crate::unroll::{Operand, Small, as_small, unroll};
use crate::{Handle, LoopKernel, Shared, start_of_count};

/// Copying more elements would cost more than exchanging handles.
const MAX_FRAME_LEN: usize = 16;

/// Released buffers of up to this size stay for the next trip, until there are this many bytes of them.
const MAX_KEPT_SIZE: usize = 16 << 10;
const MAX_KEPT_BYTES: usize = 256 << 10;

/// No more kernels are unrolled after this many ops, which bounds the time to make them native.
const MAX_UNROLLED_WORK: usize = 16 << 10;

/// What is found out once for all the loops of a program.
pub struct Survey<'a> {
    literals: &'a [&'a [u8]],
    /// For each slot, the steps from the first to the last that names it.
    spans: Vec<Option<Range<usize>>>,
    /// For each kernel.
    small: Vec<Option<Small>>,
}

impl<'a> Survey<'a> {
    pub fn new(program: &Program, literals: &'a [&'a [u8]]) -> Survey<'a> {
        let mut spans = vec![None::<Range<usize>>; program.slots.len()];
        for (at, step) in program.steps.iter().enumerate() {
            let (read, written) = slots_of(step);
            read.into_iter().chain(written).for_each(|slot| spans[slot].get_or_insert(at..at).end = at + 1);
        }
        program.parameters.iter().chain(&program.results).for_each(|&slot| spans[slot] = Some(0..usize::MAX));
        Survey { literals, spans, small: program.kernels.iter().map(as_small).collect() }
    }
}

/// Those whose contents the step reads, and those that it fills.
fn slots_of(step: &Step) -> (Vec<Slot>, Vec<Slot>) {
    match step {
        Step::Literal { to, .. } => (vec![], vec![*to]),
        Step::Launch { inputs, outputs, .. } => (inputs.to_vec(), outputs.to_vec()),
        Step::Callback { inputs, outputs, .. } => (inputs.clone(), outputs.clone()),
        Step::Assign(moves) => moves.iter().map(|moved| (moved.from, moved.to)).unzip(),
        Step::JumpIfZero { predicate: slot, .. } | Step::StartCount(slot) => (vec![*slot], vec![]),
        Step::Release(_) | Step::Jump(_) | Step::CountDown(_) => (vec![], vec![]),
    }
}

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
        let written: FxHashSet<_> =
            self.program.steps[steps.clone()].iter().flat_map(|step| slots_of(step).1).collect();
        let is_shared = |slot: Slot| {
            self.survey.spans[slot].as_ref().is_some_and(|span| span.start < steps.start || span.end > steps.end)
        };
        let shared = self.homes.iter().filter_map(|(&slot, home)| match *home {
            Home::Elements { start, size } if is_shared(slot) => {
                Some(Shared { slot, bytes: start..start + size, is_written: written.contains(&slot) })
            }
            _ => None,
        });
        LoopKernel {
            shared: shared.collect(),
            steps,
            homes: self.homes.into_iter().collect(),
            largest_write: self.largest_write,
            frame_words: self.frame_size / size_of::<u64>(),
            code: self.builder.finish(self.stops.iter().map(|&(_, label)| label).collect()).into(),
            stops: self.stops,
            #[cfg(feature = "codegen")]
            compiler: Default::default(),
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
                tops.find(|&top| start_of_count(self.program, top) == Some(at))?;
                let trips = self.contents(slot)[0];
                let trips = self.builder.convert(trips, self.program.slots[slot].dtype.lane(), Lane::U64);
                let counter = self.reserve(size_of::<u64>());
                self.counters.insert(at, counter);
                self.builder.write(counter, DType::U64, trips);
            }
            Step::CountDown(to) if to > at => {
                let counter = *self.counters.get(&start_of_count(self.program, at)?)?;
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
        if let Some(Small { work, reorders }) = self.survey.small[kernel]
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

    fn input(&mut self, slot: Slot) -> Operand {
        let handle = match self.home(slot) {
            Home::Elements { start, .. } => return Operand::Frame(start),
            Home::Handle(offset) => self.builder.read(offset, DType::U64),
        };
        let address = self.field(handle, offset_of!(Handle, readable));
        self.request_if(Compare::Equal, address, Request::Missing(slot), handle);
        Operand::Address(address)
    }

    fn output(&mut self, slot: Slot) -> Operand {
        let handle = match self.home(slot) {
            Home::Elements { start, .. } => return Operand::Frame(start),
            Home::Handle(offset) => self.builder.read(offset, DType::U64),
        };
        self.largest_write = self.largest_write.max(self.program.slots[slot].size());
        let address = self.field(handle, offset_of!(Handle, writable));
        self.request_if(Compare::Equal, address, Request::Write, handle);
        Operand::Address(self.field(handle, offset_of!(Handle, writable)))
    }

    fn literal(&mut self, literal: usize, to: Slot) {
        let (start, dtype, _) = self.cells(to);
        if let Home::Handle(_) = self.home(to) {
            let (always, handle) = (self.builder.constant(Lane::U32, 1), self.builder.read(start, dtype));
            return self.builder.request(always, Request::Literal(literal), [handle; 2]);
        }
        let bits_type = if dtype.is_narrow_float() { [DType::U8, DType::U16][dtype.size() - 1] } else { dtype };
        for (at, bytes) in self.survey.literals[literal].chunks(dtype.size()).enumerate() {
            let value = self.builder.constant(bits_type.lane(), Scalar::read(bytes, bits_type).0);
            self.builder.write(start + at * dtype.size(), dtype, value);
        }
    }

    fn release(&mut self, slot: Slot) {
        let handle = match self.home(slot) {
            Home::Elements { start, size } => return self.builder.discard(start..start + size),
            Home::Handle(offset) => self.builder.read(offset, DType::U64),
        };
        let mut address = self.field(handle, offset_of!(Handle, readable));
        if self.kept.contains(&slot) {
            let writable = self.field(handle, offset_of!(Handle, writable));
            address = self.builder.binary(Binary::BitwiseXor, Lane::U64, address, writable);
        }
        self.request_if(Compare::NotEqual, address, Request::Release, handle);
    }

    /// Reads every source before it writes any destination.
    fn assign(&mut self, moves: &[Move]) -> Option<()> {
        let destinations: FxHashSet<_> = moves.iter().map(|moved| moved.to).collect();
        let mut emptied = FxHashSet::default();
        let are_filled =
            moves.iter().all(|moved| !emptied.contains(&moved.from) && (moved.keep || emptied.insert(moved.from)));
        let is_lost = |moved: &Move| destinations.contains(&moved.from) && !emptied.contains(&moved.from);
        (are_filled && destinations.len() == moves.len() && !moves.iter().any(is_lost)).then_some(())?;

        let mut contents: Vec<_> = moves.iter().map(|moved| self.contents(moved.from)).collect();
        // The handles that lose their slots go to the moves that share a buffer, and to the slots that are emptied.
        // The compiler releases a slot before it moves anything there, so they hold nothing that must go.
        let mut spare: FxHashMap<Type, Vec<Value>> = FxHashMap::default();
        for moved in moves.iter().rev().filter(|moved| !emptied.contains(&moved.to)) {
            if let Home::Handle(offset) = self.home(moved.to) {
                spare.entry(self.program.slots[moved.to]).or_default().push(self.builder.read(offset, DType::U64));
            }
        }
        let mut vacated = vec![];
        for (moved, contents) in moves.iter().zip(&mut contents) {
            let is_vacated = !moved.keep && !destinations.contains(&moved.from);
            let Home::Handle(offset) = self.home(moved.from) else {
                vacated.extend(is_vacated.then_some(moved.from));
                continue;
            };
            if moved.keep || is_vacated {
                let handle = spare.get_mut(&self.program.slots[moved.from])?.pop()?;
                if is_vacated {
                    self.builder.write(offset, DType::U64, handle);
                } else {
                    let always = self.builder.constant(Lane::U32, 1);
                    self.builder.request(always, Request::Share, [handle, contents[0]]);
                    contents[0] = handle;
                }
            }
        }
        for (moved, contents) in moves.iter().zip(contents) {
            let (start, dtype, _) = self.cells(moved.to);
            contents
                .into_iter()
                .enumerate()
                .for_each(|(at, value)| self.builder.write(start + at * dtype.size(), dtype, value));
        }
        vacated.into_iter().for_each(|slot| self.release(slot));
        Some(())
    }

    /// What the frame holds for the slot: its elements, or its handle.
    fn contents(&mut self, slot: Slot) -> Vec<Value> {
        let (start, dtype, len) = self.cells(slot);
        (0..len).map(|at| self.builder.read(start + at * dtype.size(), dtype)).collect()
    }

    /// The start, type and number of its contents.
    fn cells(&mut self, slot: Slot) -> (usize, DType, usize) {
        let Type { dtype, len } = self.program.slots[slot];
        match self.home(slot) {
            Home::Elements { start, .. } => (start, dtype, len),
            Home::Handle(offset) => (offset, DType::U64, 1),
        }
    }

    fn field(&mut self, handle: Value, offset: usize) -> Value {
        let at = self.builder.element(handle, offset, DType::U64);
        self.builder.load(at)
    }

    /// If the address compares so with 0.
    fn request_if(&mut self, op: Compare, address: Value, request: Request, handle: Value) {
        let condition = self.builder.compare_to(op, Lane::U64, address, 0);
        self.builder.request(condition, request, [handle; 2]);
    }

    fn home(&mut self, slot: Slot) -> Home {
        if let Some(&home) = self.homes.get(&slot) {
            return home;
        }
        let ty = self.program.slots[slot];
        let home = match ty.len <= MAX_FRAME_LEN {
            true => Home::Elements { start: self.reserve(Memory::room(ty.size())), size: ty.size() },
            false => Home::Handle(self.reserve(size_of::<u64>())),
        };
        if matches!(home, Home::Handle(_)) && ty.size() <= MAX_KEPT_SIZE && self.kept_bytes < MAX_KEPT_BYTES {
            self.kept.insert(slot);
            self.kept_bytes += ty.size();
        }
        self.homes.insert(slot, home);
        home
    }

    fn reserve(&mut self, size: usize) -> usize {
        let start = self.frame_size;
        self.frame_size += size.next_multiple_of(size_of::<u64>());
        start
    }
}
