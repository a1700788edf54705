//! The shader of a nest: a loop around its blocks of steps, each of which runs if it is the next.
//!
//! Every thread takes the same way through them. A jump forward is followed in the same pass, and a jump back in the
//! next, unless a thread has done its share of work by then.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use excubecl_ir::{DType, Program, Slot, Step, Type};

use super::homes::Homes;
use crate::kernel::{Command, MAX_ARGUMENTS, Span, padded_words};
use crate::plan::Inlined;
use crate::shader::link::{self, ITERATION, Linker};
use crate::shader::{self, Array, Atomic, Binding, Recorder, THREADS, Value, Variable};

/// A thread's share of work in one dispatch: a few milliseconds at 4 ns an operation. It allows at most 16,384
/// iterations of all loops together, where Mesa's software driver silently ends every loop after 65,535.
const WORK: usize = 1 << 20;
/// What wgpu's portable limits allow, less a word for the request to pause.
const SHARED_BYTES: usize = 16_352 - 16;
/// The argument that is 1 in the first dispatch.
const IS_FIRST: usize = 1;

struct Machine<'a> {
    code: &'a Recorder,
    program: &'a Program,
    first_step: usize,
    homes: &'a Homes,
    linker: Linker<'a>,
    arena: Array<'a>,
    /// Whether `arena` is a copy in shared memory, whose barriers and loads are far quicker.
    is_shared: bool,
    /// Counts from the nest's first step.
    next: Variable<'a>,
    /// The trips left of each count, by the step that starts it. The low word comes first.
    counters: BTreeMap<usize, [Variable<'a>; 2]>,
}

/// The first dispatch and any later one. They bind the arena and the status as operands 0 and 1.
pub fn dispatches(program: &Program, steps: Range<usize>, homes: &Homes, launches: &[Inlined]) -> Option<[Command; 2]> {
    let codes = launches.iter().flat_map(|launch| &launch.dispatches).map(|(dispatch, _)| &dispatch.code);
    let shared = link::shared_arrays(codes);
    let room = SHARED_BYTES.checked_sub(shared.iter().map(|&array| link::shared_bytes(array)).sum())?;
    let is_shared = 4 * homes.words.next_power_of_two() <= room;

    let code = Recorder::new();
    let (is_first, stored) = (code.word(1).equals(1), code.binding(0));
    let arena = if is_shared { code.shared_atomics(homes.words.next_power_of_two()) } else { stored };
    let saved = |word: usize| stored.at(code.count(word)).atomic_get();
    let machine = Machine {
        code: &code,
        program,
        first_step: steps.start,
        homes,
        linker: Linker::new(&code, arena, &shared),
        arena,
        is_shared,
        next: is_first.select(0, saved(0)).variable(),
        counters: homes
            .counters
            .iter()
            .map(|(&at, &home)| (at, [0, 1].map(|word| saved(home + word).variable())))
            .collect(),
    };
    machine.mirror(stored, arena);
    machine.run(steps.clone(), launches);
    machine.save(steps.len());
    machine.mirror(arena, stored);

    let bindings = [true, false].map(|atomic| Binding { width: 1, writes: true, atomic });
    let (code, arguments) = code.finish(bindings.into()).filter(|(_, arguments)| arguments.len() <= MAX_ARGUMENTS)?;
    let shader = shader::compile(code).ok()?;
    Some([1, 0].map(|is_first| {
        let mut arguments = arguments.clone();
        arguments[IS_FIRST] = is_first;
        let spans = [homes.words, 1].map(|len| 0..padded_words(Type::new(DType::U32, len)));
        let bindings = (0..).zip(spans).map(|(operand, words)| Span { operand, words }).collect();
        Command::Dispatch { shader: shader.clone(), bindings, arguments, workgroups: [1, 1] }
    }))
}

impl<'a> Machine<'a> {
    fn run(&self, steps: Range<usize>, launches: &[Inlined]) {
        let (code, all) = (self.code, &self.program.steps);
        let jumps = steps.clone().filter_map(|at| all[at].target().map(|to| [at + 1, to]));
        let starts = Vec::from_iter(jumps.flatten().chain([steps.start]).collect::<BTreeSet<_>>());
        let mut launches = launches.iter().zip(&self.homes.scratch);

        let pause = code.shared_atomics(1).at(0);
        pause.atomic(Atomic::Exchange, code.literal(0));
        let goes_on = || {
            code.barrier();
            let is_paused = pause.atomic_get();
            code.barrier();
            is_paused.equals(0) & self.next.get().less(steps.len())
        };
        code.repeat_while(goes_on, || {
            for block in starts.windows(2) {
                code.when(self.next.get().equals(block[0] - steps.start), || {
                    self.go_to(block[1]);
                    (block[0]..block[1]).for_each(|at| self.step(at, &mut launches));
                });
            }
            // The software driver counts an iteration even for a loop that a branch leaves out.
            self.linker.spend(ITERATION * (self.linker.loops() + steps.len()));
            code.when(!self.linker.spent().less(WORK), || _ = pause.atomic(Atomic::Or, code.literal(1)));
        });
    }

    fn step<'k>(&self, at: usize, launches: &mut impl Iterator<Item = (&'k Inlined, &'k Vec<usize>)>) {
        let (code, homes) = (self.code, self.homes);
        let words = |slot: Slot| self.program.slots[slot].size().div_ceil(4);
        match self.program.steps[at] {
            Step::Launch { ref inputs, ref outputs, .. } => {
                let (launch, scratch) = launches.next().expect("each launch has been planned");
                let slots = inputs.iter().chain(outputs).map(|&slot| homes.of_slot(slot));
                self.launch(launch, &slots.chain(scratch.iter().copied()).collect::<Vec<_>>());
            }
            Step::Literal { literal, to } => {
                self.copy(&[[homes.of_literal(literal), homes.of_slot(to), words(to)]]);
            }
            Step::Assign(ref moves) => {
                let copies =
                    moves.iter().map(|moved| [homes.of_slot(moved.from), homes.of_slot(moved.to), words(moved.to)]);
                self.copy(&copies.filter(|[from, to, _]| from != to).collect::<Vec<_>>());
            }
            Step::Jump(to) => self.go_to(to),
            Step::JumpIfZero { predicate, to } => {
                code.when((self.read(predicate)[0] & 0xff).equals(0), || self.go_to(to));
            }
            Step::StartCount(trips) => {
                let trips = self.read(trips).into_iter().chain([code.literal(0)]);
                self.counters[&at].iter().zip(trips).for_each(|(counter, word)| counter.set(word));
            }
            Step::CountDown(to) => {
                let [low, high] = self.counters[&self.program.start_of_count(at).expect("the nest is closed")];
                code.when((low.get() | high.get()).equals(0), || self.go_to(to));
                high.set(high.get() - low.get().equals(0).select(1, 0));
                low.set(low.get() - 1);
            }
            Step::Release(_) | Step::Callback { .. } => {}
        }
    }

    fn launch(&self, launch: &Inlined, operands: &[usize]) {
        for (dispatch, count) in &launch.dispatches {
            let starts: Vec<_> =
                dispatch.bindings.iter().map(|span| operands[span.operand] + span.words.start).collect();
            let run = |workgroup| {
                self.linker.inline(&dispatch.code, &dispatch.arguments, &starts, workgroup);
                self.barrier();
            };
            match count {
                1 => run(self.code.literal(0)),
                _ => self.code.count_up(0, self.code.count(*count), 1, |workgroup| {
                    self.linker.spend(ITERATION);
                    run(workgroup);
                }),
            }
        }
    }

    /// Each is from a home, to a home, of so many words. Every source is read before any destination is written.
    fn copy(&self, copies: &[[usize; 3]]) {
        let is_overwritten = |&[from, ..]: &[usize; 3]| copies.iter().any(|&[_, to, _]| to == from);
        let (mut early, mut late, mut staging) = (Vec::new(), copies.to_vec(), self.homes.staging);
        for copy in late.iter_mut().filter(|copy| is_overwritten(copy)) {
            early.push([copy[0], staging, copy[2]]);
            (copy[0], staging) = (staging, staging + copy[2]);
        }
        for round in [early, late].iter().filter(|round| !round.is_empty()) {
            for &[from, to, words] in round {
                let [from, to] = [from, to].map(|home| self.code.count(home));
                self.for_each_word(words, |word| {
                    self.arena.at(to + word).atomic(Atomic::Exchange, self.arena.at(from + word).atomic_get());
                });
            }
            self.barrier();
        }
    }

    /// Copies the arena to or from shared memory, if that is where it is used.
    fn mirror(&self, from: Array<'a>, to: Array<'a>) {
        self.code.storage_barrier();
        if self.is_shared {
            self.for_each_word(self.homes.words, |word| {
                _ = to.at(word).atomic(Atomic::Exchange, from.at(word).atomic_get())
            });
        }
    }

    /// Writes down where the nest has got to, and whether that is its end.
    fn save(&self, end: usize) {
        let code = self.code;
        code.when(code.thread().equals(0), || {
            let write =
                |home: usize, word: Variable<'a>| self.arena.at(code.count(home)).atomic(Atomic::Exchange, word.get());
            write(0, self.next);
            for (at, &home) in &self.homes.counters {
                (home..).zip(self.counters[at]).for_each(|(home, word)| _ = write(home, word));
            }
            code.binding(1).at(0).set(self.next.get().equals(end).select(1, 0));
        });
    }

    fn for_each_word(&self, words: usize, visit: impl FnOnce(Value<'a>)) {
        let (code, thread) = (self.code, self.code.thread());
        if words <= THREADS {
            return code.when(thread.less(code.count(words)), || visit(thread));
        }
        code.count_up(thread, code.count(words), THREADS, |word| {
            self.linker.spend(ITERATION);
            visit(word);
        });
    }

    /// The words of a slot of one element, which any thread may overwrite afterwards.
    fn read(&self, slot: Slot) -> Vec<Value<'a>> {
        let home = self.code.count(self.homes.of_slot(slot));
        let words = (0..self.program.slots[slot].size().div_ceil(4)).map(|at| self.arena.at(home + at).atomic_get());
        let words = words.collect();
        self.barrier();
        words
    }

    fn go_to(&self, step: usize) {
        self.next.set(self.code.literal(step - self.first_step));
    }

    fn barrier(&self) {
        if self.is_shared { self.code.barrier() } else { self.code.storage_barrier() }
    }
}
