//! Rewrites loops and branches, and keeps out of them the values that they leave unchanged.

use std::sync::Arc;

use egg::Id;
use excubecl_ir::{Cond, Graph, Node, Op, Type, While};

use super::Rewriter;
use super::captures::{Argument, Operands};
use crate::order::tidy;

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
        self.transpose_matrices(&mut graphs[1], changing.len(), &mut operands);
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

    pub(super) fn types(&self, classes: &[Id]) -> Vec<Type> {
        classes.iter().map(|&class| self.ty(class)).collect()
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
