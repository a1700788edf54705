//! Rewrites loops and branches. Each subgraph gets an e-graph of its own.

use std::sync::Arc;

use egg::Id;
use excubecl_ir::{Cond, Graph, Layout, Node, Op, Role, Scalar, Type, While};
use rustc_hash::{FxHashMap, FxHashSet};

use super::fold::fold;
use super::widening::widened_values;
use super::{Rewriter, Term};
use crate::order::{replace_with_parameters, tidy};

/// Threefry is 5 trips of a loop of 4. Longer loops gain little, and cost compile time.
const MAX_UNROLLED_TRIPS: usize = 8;
const MAX_UNROLLED_NODES: usize = 1000;

/// The most that a loop holds of its invariants in wider types. A small layer's weights are worth that, and stay in
/// cache. A model's would take several times its size.
const MAX_WIDENED_BYTES: usize = 4 << 20;

/// A longer depth is worth its sum across a vector. Fewer rows do not fill a vector, and a few vectors of them leave
/// the multiply-adds of a long depth waiting for one another.
const MAX_SHORT_DEPTH: usize = 128;
const MIN_TURNED_ROWS: usize = 16;
const MAX_FEW_ROWS: usize = 48;
const MAX_TURNED_BYTES: usize = 64 << 10;

/// What a subgraph's parameter becomes.
#[derive(Clone, Copy)]
enum Argument {
    Parameter(usize),
    /// A constant or an iota, which costs nothing to make again inside.
    Inlined(Id),
    /// A quantised matrix, or views and casts of one, made again inside from the parameter that holds its words.
    Decoded(Id, usize),
}

/// The operands of a rewritten loop or branch.
#[derive(Default)]
struct Operands {
    classes: Vec<Id>,
    captured: FxHashMap<Id, usize>,
}

impl Operands {
    fn push(&mut self, class: Id) -> usize {
        self.classes.push(class);
        self.classes.len() - 1
    }

    fn capture(&mut self, class: Id) -> usize {
        let index = self.captured.get(&class).copied().unwrap_or_else(|| self.push(class));
        self.captured.insert(class, index);
        index
    }
}

impl Rewriter {
    pub(super) fn insert_cond(&mut self, cond: &Cond, operands: &[Id]) -> Vec<Id> {
        if let Some(predicate) = self.as_constant(operands[0]) {
            self.note("constant-branch");
            return self.insert(if predicate.0 != 0 { &cond.then } else { &cond.otherwise }, &operands[1..]);
        }
        let mut captures = Operands::default();
        let arguments: Vec<_> = operands[1..].iter().map(|&class| self.argument(class, &mut captures)).collect();
        let mut graphs = [&cond.then, &cond.otherwise].map(|graph| self.nested(graph, &arguments, &captures));
        // What both branches hand back unchanged need not go through them.
        let [then, otherwise] = graphs.each_ref().map(unchanged_results);
        let unchanged: Vec<_> = then.into_iter().zip(otherwise).map(|(a, b)| a.filter(|_| a == b)).collect();
        for graph in graphs.iter_mut().filter(|_| unchanged.iter().any(Option::is_some)) {
            self.note("bypass-branch");
            let changed = graph.results.iter().zip(&unchanged).filter(|(_, parameter)| parameter.is_none());
            *graph = tidy(&Graph { results: changed.map(|(&result, _)| result).collect(), ..graph.clone() });
        }
        let [then, otherwise] = graphs;
        let types = then.types(&then.results);
        let op = Op::Cond(Arc::new(Cond { then, otherwise }));
        let mut changed = self.add_tuple(op, &[&operands[..1], &captures.classes].concat(), &types).into_iter();
        unchanged
            .into_iter()
            .filter_map(|index| index.map(|index| captures.classes[index]).or_else(|| changed.next()))
            .collect()
    }

    pub(super) fn insert_while(&mut self, old: &While, initial: &[Id]) -> Vec<Id> {
        let state_len = old.body.results.len();
        if let Some(trips) = self.unrolled_trips(old, initial) {
            self.note("unroll-loop");
            return self.unroll(&old.body, initial, trips);
        }
        if let Some(results) = self.insert_while_without_repeats(old, initial) {
            return results;
        }

        // State that the body hands back unchanged stops being state, and so keeps its identity.
        let unchanged = unchanged_results(&old.body);
        let changing: Vec<_> = (0..state_len).filter(|&at| unchanged[at] != Some(at)).collect();
        let mut operands = Operands::default();
        let mut arguments = vec![None; initial.len()];
        changing.iter().for_each(|&at| arguments[at] = Some(Argument::Parameter(operands.push(initial[at]))));
        let or_captured =
            |(argument, &class): (Option<_>, &Id)| argument.unwrap_or_else(|| self.argument(class, &mut operands));
        let arguments: Vec<_> = arguments.into_iter().zip(initial).map(or_captured).collect();

        let mut graphs = [&old.condition, &old.body].map(|graph| self.nested(graph, &arguments, &operands));
        graphs[1].results = changing.iter().map(|&at| graphs[1].results[at]).collect();
        graphs.iter_mut().for_each(|graph| self.hoist(graph, changing.len(), &mut operands));
        self.turn_matrices(&mut graphs[1], changing.len(), &mut operands);
        let parameters = self.types(&operands.classes);
        let [condition, body] = graphs.map(|graph| tidy(&Graph { parameters: parameters.clone(), ..graph }));

        let op = While { condition, body, is_counted: old.is_counted };
        let state = self.add_counted(&op, &operands.classes).unwrap_or_else(|| {
            self.add_tuple(Op::While(Arc::new(op)), &operands.classes, &parameters[..changing.len()])
        });
        let mut results = initial[..state_len].to_vec();
        changing.into_iter().zip(state).for_each(|(at, class)| results[at] = class);
        results
    }

    /// The state after so many trips.
    pub(super) fn unroll(&mut self, body: &Graph, initial: &[Id], trips: usize) -> Vec<Id> {
        let mut values = initial.to_vec();
        for _ in 0..trips {
            let state = self.insert(body, &values);
            values[..state.len()].copy_from_slice(&state);
        }
        values.truncate(body.results.len());
        values
    }

    pub(super) fn types(&self, classes: &[Id]) -> Vec<Type> {
        classes.iter().map(|&class| self.ty(class)).collect()
    }

    fn argument(&self, class: Id, operands: &mut Operands) -> Argument {
        match self.term(class).op {
            Op::Constant(_) | Op::Iota => Argument::Inlined(class),
            _ if let Some(steps) = self.decoding(class) => {
                Argument::Decoded(class, operands.capture(steps[0].operands[0]))
            }
            _ => Argument::Parameter(operands.capture(class)),
        }
    }

    /// The terms that lead from a quantised matrix's words to the class, if they only decode, view and cast.
    fn decoding(&self, class: Id) -> Option<Vec<&Term>> {
        let mut steps = vec![self.term(class)];
        while let Term { op: Op::View(_) | Op::Cast, operands, .. } = steps[steps.len() - 1] {
            steps.push(self.term(operands[0]));
        }
        steps.reverse();
        matches!(steps[0].op, Op::Dequantize(_)).then_some(steps)
    }

    fn nested(&mut self, graph: &Graph, arguments: &[Argument], operands: &Operands) -> Graph {
        let parameters = self.types(&operands.classes);
        let mut inner = Box::new(Rewriter { fired: std::mem::take(&mut self.fired), ..Rewriter::default() });
        let inner_class = |&argument: &Argument| match argument {
            Argument::Parameter(index) => inner.add(Op::Parameter(index), &[], parameters[index]),
            Argument::Decoded(class, index) => {
                let words = inner.add(Op::Parameter(index), &[], parameters[index]);
                self.decoding(class)
                    .into_iter()
                    .flatten()
                    .fold(words, |from, step| inner.add(step.op.clone(), &[from], step.ty))
            }
            Argument::Inlined(class) => inner.add(self.term(class).op.clone(), &[], self.ty(class)),
        };
        let arguments: Vec<_> = arguments.iter().map(inner_class).collect();
        let results = inner.insert(graph, &arguments);
        self.fired = std::mem::take(&mut inner.fired);
        inner.extract(parameters, &results)
    }

    /// Computes before the loop what depends on no state, and hands it in as a parameter.
    fn hoist(&mut self, graph: &mut Graph, state_len: usize, operands: &mut Operands) {
        // For each invariant node: its class out here, and the length of the longest value that it comes from.
        let mut outside: Vec<Option<(Id, usize)>> = Vec::with_capacity(graph.nodes.len());
        let gathers = graph.nodes.iter().filter(|node| matches!(node.op, Op::Gather(_)));
        let tables: FxHashSet<_> = gathers.map(|node| node.operands[0]).collect();
        for (value, Node { op, operands: inputs, ty }) in graph.nodes.iter().enumerate() {
            let inputs: Option<(Vec<_>, Vec<_>)> = inputs.iter().map(|&input| outside[input]).collect();
            outside.push(match (op, inputs) {
                (Op::Parameter(index), _) => (*index >= state_len).then(|| (operands.classes[*index], ty.len)),
                (_, Some((classes, lens))) if *ty != Type::TUPLE => {
                    let is_stored = matches!(op, Op::Literal(_) | Op::Contract(_) | Op::Reduce(..) | Op::Assemble(_));
                    let len =
                        if is_stored || tables.contains(&value) { ty.len } else { lens.into_iter().max().unwrap_or(1) };
                    Some((self.add(op.clone(), &classes, *ty), len))
                }
                _ => None,
            });
        }
        let (is_widened, mut room) = (widened_values(graph), MAX_WIDENED_BYTES);
        replace_with_parameters(graph, |value, node| {
            let (class, source_len) = outside[value]?;
            let is_work =
                !node.operands.is_empty() && !matches!(node.op, Op::View(_)) && self.decoding(class).is_none();
            // What is larger than its sources is better fused into its reader than stored.
            let widened_bytes = if is_widened[value] { node.ty.size() } else { 0 };
            (is_work && node.ty.len <= source_len && widened_bytes <= room).then(|| {
                room -= widened_bytes;
                self.note("hoist-invariant");
                operands.capture(class)
            })
        });
    }

    /// Hands in the transpose of a small matrix that every trip multiplies by a vector, if vectors then run along a
    /// better axis: the rows if the depth is short, and the depth if it is long and the rows are few.
    fn turn_matrices(&mut self, body: &mut Graph, state_len: usize, operands: &mut Operands) {
        for value in 0..body.nodes.len() {
            let Node { op: Op::Contract(old), operands: factors, .. } = &body.nodes[value] else { continue };
            let old = Box::new(old.normalized());
            let side = usize::from(old.size(Role::Row) == 1);
            let (layout, Op::Parameter(index)) = ([&old.lhs, &old.rhs][side], &body.nodes[factors[side]].op) else {
                continue;
            };
            let order = match (&layout.shape[..], &layout.strides[..]) {
                (&[rows, ..=MAX_SHORT_DEPTH], &[_, 1]) if rows >= MIN_TURNED_ROWS => [1, 0],
                (&[..=MAX_FEW_ROWS, depth], &[1, _]) if depth > MAX_SHORT_DEPTH => [0, 1],
                _ => continue,
            };
            let is_vector = matches!((old.role(0), old.role(1)), (Role::Row | Role::Column, Role::Depth));
            let is_small = layout.len() * body.nodes[factors[side]].ty.dtype.size() <= MAX_TURNED_BYTES;
            if *index < state_len || !is_vector || !is_small {
                continue;
            }
            self.note("transpose-invariant");
            let (copied, mut new) = (layout.select(order), old.clone());
            let turned = self.view(&copied, operands.classes[*index]);
            *(if side == 0 { &mut new.lhs } else { &mut new.rhs }) = Layout::contiguous(&copied.shape).select(order);
            let parameter = body.push(Op::Parameter(operands.capture(turned)), &[], self.ty(turned));
            (body.nodes[value].op, body.nodes[value].operands[side]) = (Op::Contract(new), parameter);
        }
    }

    /// How often a short, small loop runs, if its constants say.
    fn unrolled_trips(&self, op: &While, initial: &[Id]) -> Option<usize> {
        let mut inner_graphs = op.body.nodes.iter().flat_map(|node| node.op.subgraphs());
        let nests_deeply =
            inner_graphs.any(|graph| graph.nodes.iter().any(|node| node.op.subgraphs().next().is_some()));
        if nests_deeply || op.is_counted || op.condition.has_effects() || op.body.has_effects() {
            return None;
        }
        let mut known: Vec<_> = initial.iter().map(|&class| self.as_constant(class)).collect();
        for trips in 0..=MAX_UNROLLED_TRIPS.min(MAX_UNROLLED_NODES / op.body.node_count().max(1)) {
            if known_results(&op.condition, &known)[0]?.0 == 0 {
                return Some(trips);
            }
            let state = known_results(&op.body, &known);
            known[..state.len()].copy_from_slice(&state);
        }
        None
    }
}

/// For each result, the parameter that it always is, even if it goes through loops and branches.
fn unchanged_results(graph: &Graph) -> Vec<Option<usize>> {
    // For each node, what each of its results always is.
    let mut sources: Vec<Vec<Option<usize>>> = Vec::with_capacity(graph.nodes.len());
    for Node { op, operands, .. } in &graph.nodes {
        let source = |operand: usize| sources[operands[operand]].first().copied().flatten();
        sources.push(match op {
            Op::Parameter(index) => vec![Some(*index)],
            Op::Result(index) => vec![sources[operands[0]].get(*index).copied().flatten()],
            Op::While(op) => {
                let state = unchanged_results(&op.body).into_iter().enumerate();
                state.map(|(at, parameter)| source(at).filter(|_| parameter == Some(at))).collect()
            }
            Op::Cond(op) => {
                let pairs = unchanged_results(&op.then).into_iter().zip(unchanged_results(&op.otherwise));
                pairs
                    .map(|(a, b)| source(1 + a?).filter(|&same| b.is_some_and(|b| source(1 + b) == Some(same))))
                    .collect()
            }
            _ => vec![],
        });
    }
    graph.results.iter().map(|&result| sources[result].first().copied().flatten()).collect()
}

fn known_results(graph: &Graph, arguments: &[Option<Scalar>]) -> Vec<Option<Scalar>> {
    let mut known: Vec<Option<Scalar>> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let operand = |&operand: &usize| Some((known[operand]?, graph.nodes[operand].ty.dtype));
        known.push(match node.op {
            Op::Parameter(index) => arguments[index],
            _ => node
                .operands
                .iter()
                .map(operand)
                .collect::<Option<Vec<_>>>()
                .and_then(|operands| fold(&node.op, &operands, node.ty.dtype)),
        });
    }
    graph.results.iter().map(|&result| known[result]).collect()
}
