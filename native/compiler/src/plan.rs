//! Lays units out as steps, and frees each buffer after its last reader.
//!
//! A graph *owns* a slot, and may empty it or hand its buffer on, or *borrows* it from an enclosing graph.
//! Handing on instead of sharing is what lets updates and loop state be written in place.

mod control;
mod memory;
mod scope;

use excubecl_ir::{Graph, Kernel, Literal, Move, Op, Program, Slot, Step, Type};
use rustc_hash::FxHashMap;

pub use memory::peak_bytes;

use crate::fuse::{Launch, Unit, fuse};
use crate::order::tidy;
use crate::strips::first_in_strips;
use crate::{LaunchReport, Options};
use scope::{Binding, Scope};

pub fn plan(graph: &Graph, options: Options) -> (Program, Vec<LaunchReport>) {
    let mut planner = Planner {
        options,
        slots: Vec::new(),
        steps: Vec::new(),
        literals: Vec::new(),
        kernels: FxHashMap::default(),
        launches: Vec::new(),
    };
    let parameters: Vec<_> = graph.parameters.iter().map(|&ty| planner.owned_slot(ty)).collect();
    let results = planner.plan_graph(graph, &parameters);

    let mut kernels: Vec<_> = planner.kernels.into_iter().collect();
    kernels.sort_by_key(|&(_, index)| index);
    let program = Program {
        slots: planner.slots,
        parameters: slots_of(&parameters),
        results: slots_of(&results),
        steps: planner.steps,
        kernels: kernels.into_iter().map(|(kernel, _)| kernel).collect(),
        literals: planner.literals,
        precision: options.precision,
    };
    (program, planner.launches)
}

/// Fuses the graph, and again for each part of it that is better run in strips.
fn fused(graph: &Graph, options: Options) -> (Graph, Vec<Unit>) {
    let mut graph = tidy(graph);
    loop {
        let units = fuse(&graph, options);
        match options.optimize.then(|| first_in_strips(&graph, &units)).flatten() {
            Some(looped) => graph = tidy(&looped),
            None => return (graph, units),
        }
    }
}

fn slots_of<C: FromIterator<Slot>>(bindings: &[Binding]) -> C {
    bindings.iter().map(|binding| binding.slot).collect()
}

fn last_mentions(bindings: &[Binding]) -> FxHashMap<Slot, usize> {
    bindings.iter().enumerate().map(|(at, binding)| (binding.slot, at)).collect()
}

struct Planner {
    options: Options,
    slots: Vec<Type>,
    steps: Vec<Step>,
    literals: Vec<Literal>,
    kernels: FxHashMap<Kernel, usize>,
    launches: Vec<LaunchReport>,
}

impl Planner {
    fn owned_slot(&mut self, ty: Type) -> Binding {
        self.slots.push(ty);
        Binding { slot: self.slots.len() - 1, is_owned: true }
    }

    /// Gives where the results are. Of the slots that the graph owns, only those stay filled.
    fn plan_graph(&mut self, graph: &Graph, parameters: &[Binding]) -> Vec<Binding> {
        let (graph, units) = fused(graph, self.options);
        let graph = &graph;
        let mut scope = Scope::new(graph, parameters, &units);
        self.release(scope.unread_parameters());
        for (index, unit) in units.into_iter().enumerate() {
            scope.start_unit(index);
            let reads = scope::reads(graph, &unit);
            self.load_literals(&mut scope, &reads);
            let written = match unit {
                Unit::Launch(launch) => self.plan_launch(&mut scope, *launch),
                Unit::Control(value) => {
                    self.plan_control(&mut scope, value);
                    vec![value]
                }
            };
            self.release(scope.finish_unit(reads.into_iter().chain(written)));
        }
        self.load_literals(&mut scope, &graph.results);
        scope.borrow_or_own(&graph.results)
    }

    fn load_literals(&mut self, scope: &mut Scope, values: &[usize]) {
        for &value in values {
            let node = &scope.graph.nodes[value];
            if let (Op::Literal(bytes), false) = (&node.op, scope.is_bound(value)) {
                let to = scope.bind(value, |ty| self.owned_slot(ty))[0];
                self.literals.push(Literal { ty: node.ty, bytes: bytes.clone() });
                self.steps.push(Step::Literal { literal: self.literals.len() - 1, to });
            }
        }
    }

    /// Gives the values written.
    fn plan_launch(&mut self, scope: &mut Scope, launch: Launch) -> Vec<usize> {
        let Launch { kernel, inputs, outputs: written, overwrites, computed, boundary } = launch;
        let target = overwrites.map(|target| scope.take(&[target], &inputs)[0]);
        // An update stays in its target's slot, so a loop's state that is only updated never moves.
        let mut reused = target.filter(|target| target.is_owned);
        let mut new_slot = |ty| reused.take().unwrap_or_else(|| self.owned_slot(ty));
        let outputs: Vec<_> = written.iter().flat_map(|&value| scope.bind(value, &mut new_slot)).collect();
        self.assign(target.as_slice(), &outputs);
        let next = self.kernels.len();
        let kernel = *self.kernels.entry(kernel).or_insert(next);
        let Graph { nodes, origins, .. } = scope.graph;
        self.launches.push(LaunchReport {
            step: self.steps.len(),
            ops: computed.iter().map(|&value| nodes[value].op.name()).collect(),
            origins: computed.iter().filter_map(|&value| origins.of(value)).collect(),
            output_origins: written.iter().map(|&value| origins.of(value)).collect(),
            boundary,
        });
        self.steps.push(Step::Launch {
            kernel,
            inputs: slots_of(&scope.borrow_or_own(&inputs)),
            outputs: outputs.into(),
        });
        written
    }

    /// Moves what is owned, at its last mention, and shares the rest.
    fn assign(&mut self, sources: &[Binding], destinations: &[Slot]) {
        let last = last_mentions(sources);
        let moves = sources.iter().zip(destinations).enumerate().map(|(at, (source, &to))| Move {
            from: source.slot,
            to,
            keep: !source.is_owned || last[&source.slot] != at,
        });
        let moves: Vec<_> = moves.filter(|moved| moved.keep || moved.from != moved.to).collect();
        if !moves.is_empty() {
            self.steps.push(Step::Assign(moves));
        }
    }

    fn release(&mut self, slots: Vec<Slot>) {
        if !slots.is_empty() {
            self.steps.push(Step::Release(slots));
        }
    }
}
