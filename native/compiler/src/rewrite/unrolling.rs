//! Replaces a short loop with copies of its body.

use egg::Id;
use excubecl_ir::{Graph, Op, Scalar, While};

use super::Rewriter;
use super::fold::fold;

/// Threefry is 5 trips of a loop of 4. Longer loops gain little, and cost compile time.
const MAX_UNROLLED_TRIPS: usize = 8;
const MAX_UNROLLED_NODES: usize = 1000;

impl Rewriter {
    /// How often a short, small loop runs, if its constants say.
    pub(super) fn unrolled_trips(&self, op: &While, initial: &[Id]) -> Option<usize> {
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
