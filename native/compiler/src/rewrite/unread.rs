//! Keeps loops and branches from computing results that nothing reads, such as a history that the caller drops.

use std::sync::Arc;

use excubecl_ir::{Cond, Graph, Op, Scalar, Value, While};

use crate::order::live_nodes;

/// The graph with such results left out, if it has any.
pub fn drop_unread_results(graph: &Graph) -> Option<Graph> {
    let has_bodies = |op: &Op| op.subgraphs().next().is_some();
    graph.nodes.iter().any(|node| has_bodies(&node.op)).then_some(())?;
    let is_live = live_nodes(graph);
    let mut read: Vec<Vec<usize>> = vec![Vec::new(); graph.nodes.len()];
    for (node, _) in graph.nodes.iter().zip(&is_live).filter(|(_, is_live)| **is_live) {
        if let Op::Result(index) = node.op {
            read[node.operands[0]].push(index);
        }
    }

    let (mut pruned, mut has_changed) = (Graph { parameters: graph.parameters.clone(), ..Graph::default() }, false);
    let mut renamed = vec![0; graph.nodes.len()];
    for (value, node) in graph.nodes.iter().enumerate().filter(|&(value, _)| is_live[value]) {
        let mut operands: Vec<_> = node.operands.iter().map(|&operand| renamed[operand]).collect();
        let op = match &node.op {
            Op::While(op) => {
                let unread = unread_state(op, &read[value]);
                for &at in &unread {
                    operands[at] = pruned.push(Op::Constant(Scalar(0)), &[], op.body.parameters[at]);
                }
                (!unread.is_empty()).then(|| Op::While(Arc::new(with_fixed_state(op, &unread))))
            }
            Op::Cond(op) => {
                read[value].sort_unstable();
                read[value].dedup();
                let only_read = |branch: &Graph| Graph {
                    results: read[value].iter().map(|&at| branch.results[at]).collect(),
                    ..branch.clone()
                };
                (read[value].len() < op.then.results.len()).then(|| {
                    Op::Cond(Arc::new(Cond { then: only_read(&op.then), otherwise: only_read(&op.otherwise) }))
                })
            }
            Op::Result(index) if matches!(graph.nodes[node.operands[0]].op, Op::Cond(_)) => {
                read[node.operands[0]].binary_search(index).ok().filter(|at| at != index).map(Op::Result)
            }
            _ => None,
        };
        has_changed |= op.is_some();
        renamed[value] = pruned.push(op.unwrap_or_else(|| node.op.clone()), &operands, node.ty);
        pruned.credit(graph.origins.of(value));
    }
    pruned.results = graph.results.iter().map(|&result| renamed[result]).collect();
    has_changed.then_some(pruned)
}

/// The state that changes, but matters neither to the results that are read, nor to the trips, nor to a callback.
fn unread_state(While { condition, body, .. }: &While, read: &[usize]) -> Vec<usize> {
    let tested = condition.nodes.iter().zip(live_nodes(condition)).filter_map(|(node, is_live)| match node.op {
        Op::Parameter(index) if is_live => Some(index),
        _ => None,
    });
    let mut state: Vec<usize> = tested.chain(read.iter().copied()).collect();
    let mut values: Vec<Value> = (0..body.nodes.len()).filter(|&value| body.nodes[value].op.has_effects()).collect();
    let (mut matters, mut is_seen) = (vec![false; body.parameters.len()], vec![false; body.nodes.len()]);
    while !state.is_empty() || !values.is_empty() {
        for at in state.drain(..) {
            matters[at] = true;
            values.extend(body.results.get(at));
        }
        while let Some(value) = values.pop() {
            match body.nodes[value].op {
                _ if std::mem::replace(&mut is_seen[value], true) => {}
                Op::Parameter(index) => state.push(index),
                _ => values.extend(&body.nodes[value].operands),
            }
        }
    }
    let changes = |at: usize| body.nodes[body.results[at]].op != Op::Parameter(at);
    (0..body.results.len()).filter(|&at| !matters[at] && changes(at) && body.parameters[at].len > 0).collect()
}

/// The loop with a body that hands this state back as it came, after which it is no longer state.
fn with_fixed_state(op: &While, fixed: &[usize]) -> While {
    let mut op = op.clone();
    for &at in fixed {
        op.body.results[at] = op.body.push(Op::Parameter(at), &[], op.body.parameters[at]);
    }
    op
}
