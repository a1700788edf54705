//! Decides what to compute.
//!
//! Nodes enter an e-graph operands first, and the rules run on each as it enters, so the work is linear
//! and needs no limit on time or size. Each class keeps every form that it had, and extraction picks
//! among them. No rule loses a NaN, an infinity or the sign of a zero, and only those for constant powers
//! change the bits of an elementwise op.

mod affine;
mod algebra;
mod attention;
mod batching;
mod captures;
mod contraction;
mod control;
mod counting;
mod diagonals;
mod extract;
mod factors;
mod fold;
mod invariants;
mod lookups;
mod repeats;
mod scatters;
mod sparse_sum;
mod term;
mod trips;
mod unread;
mod unrolling;
mod updates;
mod views;
mod widening;

use std::collections::BTreeMap;

use egg::{EGraph, Id};
use excubecl_ir::{Graph, Layout, Op, Origin, Origins, Scalar, Type};
use rustc_hash::FxHashSet;

use term::{Forms, Term};

/// Gives a class that is equal to the term and better, if it applies.
type Rule = fn(&mut Rewriter, &Term) -> Option<Id>;

/// The first rule that applies wins, and its result goes through the rules in turn.
const RULES: [&[(&str, Rule)]; 4] = [views::RULES, algebra::RULES, diagonals::RULES, contraction::RULES];

/// Bounds the stack where one rewrite leads to another.
const MAX_RULE_DEPTH: usize = 24;

/// The rewritten graph, and how often each rule fired.
pub fn rewrite(graph: &Graph, has_native_loops: bool) -> (Graph, Vec<(&'static str, usize)>) {
    let mut rewriter = Rewriter { has_native_loops, ..Rewriter::default() };
    let arguments = rewriter.parameters(&graph.parameters);
    let results = rewriter.insert(graph, &arguments);
    (rewriter.extract(graph.parameters.clone(), &results), rewriter.fired.into_iter().collect())
}

#[derive(Default)]
struct Rewriter {
    egraph: EGraph<Term, Forms>,
    /// Classes that must run even if nothing reads them.
    effects: Vec<Id>,
    fired: BTreeMap<&'static str, usize>,
    depth: usize,
    has_native_loops: bool,
    /// By age.
    sums_without_negative_zero: FxHashSet<usize>,
    /// By age.
    origins: Origins,
}

impl Rewriter {
    /// Adds a graph's nodes, with classes in place of its parameters, and gives the classes of its results.
    fn insert(&mut self, graph: &Graph, arguments: &[Id]) -> Vec<Id> {
        let pruned = unread::drop_unread_results(graph);
        let graph = pruned.as_ref().unwrap_or(graph);
        let reduced = factors::reduce_decompositions(graph);
        let graph = reduced.as_ref().unwrap_or(graph);
        let mut classes: Vec<Id> = Vec::with_capacity(graph.nodes.len());
        let mut tuples: BTreeMap<usize, Vec<Id>> = BTreeMap::new();
        for (value, node) in graph.nodes.iter().enumerate() {
            let operands: smallvec::SmallVec<[Id; 4]> = node.operands.iter().map(|&at| classes[at]).collect();
            let class = match (&node.op, graph.tuple_types(node)) {
                (Op::Parameter(index), _) => arguments[*index],
                (Op::Result(index), _) => tuples[&node.operands[0]][*index],
                (op, None) => self.add(op.clone(), &operands, node.ty),
                (op, Some(types)) => {
                    let results = match op {
                        Op::While(op) => self.insert_while(op, &operands),
                        Op::Cond(op) => self.insert_cond(op, &operands),
                        _ if let Some(result) = self.scatter_in_runs(op, &operands) => vec![result],
                        _ => self.add_tuple(op.clone(), &operands, &types),
                    };
                    tuples.insert(value, results);
                    Id::default()
                }
            };
            classes.push(class);
            self.credit(graph.origins.of(value));
        }
        graph.results.iter().map(|&result| classes[result]).collect()
    }

    fn add(&mut self, op: Op, operands: &[Id], ty: Type) -> Id {
        let mut term = Term { op, operands: operands.into(), ty, serial: 0 };
        if let Some(class) = self.egraph.lookup(&mut term) {
            return class;
        }
        let better = self.improve(&term);
        let class = self.egraph.add(term);
        if let Some(better) = better {
            self.egraph.union(better, class);
        }
        self.egraph.find(class)
    }

    fn improve(&mut self, term: &Term) -> Option<Id> {
        if term.operands.is_empty() || self.depth == MAX_RULE_DEPTH {
            return None;
        }
        self.depth += 1;
        let better = RULES.into_iter().flatten().find_map(|(name, rule)| rule(self, term).inspect(|_| self.note(name)));
        self.depth -= 1;
        better
    }

    fn add_tuple(&mut self, op: Op, operands: &[Id], types: &[Type]) -> Vec<Id> {
        let serial = if op.has_effects() { self.effects.len() + 1 } else { 0 };
        let tuple = self.egraph.add(Term { op, operands: operands.into(), ty: Type::TUPLE, serial });
        if serial > 0 {
            self.effects.push(tuple);
        }
        let result = |(index, &ty)| Term { op: Op::Result(index), operands: [tuple][..].into(), ty, serial: 0 };
        types.iter().enumerate().map(|typed| self.egraph.add(result(typed))).collect()
    }

    /// As [`Graph::credit`].
    fn credit(&mut self, origin: Option<Origin>) {
        self.origins.extend_to(self.egraph.nodes().len(), origin);
    }

    fn note(&mut self, rule: &'static str) {
        *self.fired.entry(rule).or_default() += 1;
    }

    /// The most rewritten form of a class, which is the one that rules look at.
    fn term(&self, class: Id) -> &Term {
        &self.egraph[class].data.best
    }

    fn ty(&self, class: Id) -> Type {
        self.term(class).ty
    }

    fn as_constant(&self, class: Id) -> Option<Scalar> {
        if let Op::Constant(scalar) = self.term(class).op { Some(scalar) } else { None }
    }

    /// A constant's value, if it is a float.
    fn as_float(&self, class: Id) -> Option<f64> {
        let lane = self.ty(class).dtype.lane();
        self.as_constant(class).filter(|_| lane.is_float()).map(|scalar| scalar.to_float(lane))
    }

    fn as_view(&self, class: Id) -> Option<(&Layout, Id)> {
        let term = self.term(class);
        if let Op::View(layout) = &term.op { Some((layout, term.operands[0])) } else { None }
    }

    fn parameters(&mut self, types: &[Type]) -> Vec<Id> {
        types.iter().enumerate().map(|(index, &ty)| self.add(Op::Parameter(index), &[], ty)).collect()
    }

    fn constant(&mut self, scalar: Scalar, ty: Type) -> Id {
        self.add(Op::Constant(scalar), &[], ty)
    }

    fn view(&mut self, layout: &Layout, source: Id) -> Id {
        let ty = self.ty(source);
        if layout.is_identity(ty.len) {
            return source;
        }
        self.add(Op::View(layout.coalesced()), &[source], Type::new(ty.dtype, layout.len()))
    }
}
