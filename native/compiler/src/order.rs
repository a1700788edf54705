//! Follows what a graph reads: drops dead nodes, and orders the rest so that more updates can be made in place.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use excubecl_ir::{Graph, Node, Op, Routine, Type, Value};

/// The operand whose memory the node would take over.
pub fn overwritten(node: &Node) -> Option<Value> {
    let in_place = match &node.op {
        Op::Routine(routine) => matches!(**routine, Routine::Scatter(_)),
        op => matches!(op, Op::Place(_)),
    };
    in_place.then(|| node.operands[0])
}

/// The operands that the node updates in place, itself or in a loop's body or a branch.
pub fn updated_operands(node: &Node) -> Vec<Value> {
    let operands = match &node.op {
        Op::While(op) => &node.operands[..op.body.results.len()],
        Op::Cond(_) => &node.operands[1..],
        _ => return overwritten(node).into_iter().collect(),
    };
    let updated_parameters = node.op.subgraphs().flat_map(|graph| {
        graph.nodes.iter().flat_map(updated_operands).filter_map(|target| match graph.nodes[target].op {
            Op::Parameter(index) => Some(index),
            _ => None,
        })
    });
    let distinct: BTreeSet<_> = updated_parameters.filter_map(|index| operands.get(index).copied()).collect();
    distinct.into_iter().collect()
}

/// How often each node is an operand or a result.
pub fn read_counts(graph: &Graph) -> Vec<usize> {
    let mut reads = vec![0; graph.nodes.len()];
    graph.nodes.iter().flat_map(|node| &node.operands).chain(&graph.results).for_each(|&value| reads[value] += 1);
    reads
}

/// Going back from the results, replaces each node that is still read with the parameter that `index` gives it, if any.
pub fn replace_with_parameters(graph: &mut Graph, mut index: impl FnMut(Value, &Node) -> Option<usize>) {
    let mut is_read = vec![false; graph.nodes.len()];
    graph.results.iter().for_each(|&result| is_read[result] = true);
    for (value, node) in graph.nodes.iter_mut().enumerate().rev() {
        if is_read[value]
            && let Some(index) = index(value, node)
        {
            *node = Node { op: Op::Parameter(index), operands: [][..].into(), ty: node.ty };
        } else if is_read[value] || node.ty == Type::TUPLE {
            node.operands.iter().for_each(|&operand| is_read[operand] = true);
        }
    }
}

/// Keeps the graph's order, except that an update waits for the other readers of its target.
pub fn tidy(graph: &Graph) -> Graph {
    let nodes = &graph.nodes;
    let live = live_nodes(graph);
    let mut followers: Vec<Vec<Value>> = vec![Vec::new(); nodes.len()];
    let mut waits_for = vec![0; nodes.len()];
    let mut reads_left = vec![0; nodes.len()];
    let mut last_effect = None;
    for value in (0..nodes.len()).filter(|&value| live[value]) {
        let earlier_effect = if nodes[value].op.has_effects() { last_effect.replace(value) } else { None };
        nodes[value].operands.iter().for_each(|&operand| reads_left[operand] += 1);
        for &earlier in nodes[value].operands.iter().chain(&earlier_effect) {
            followers[earlier].push(value);
            waits_for[value] += 1;
        }
    }

    let mut ready: BinaryHeap<_> = (0..nodes.len()).filter(|&at| live[at] && waits_for[at] == 0).map(Reverse).collect();
    let targets: Vec<_> = nodes.iter().map(updated_operands).collect();
    let mut postponed = BTreeSet::new();
    let mut tidied = Graph { parameters: graph.parameters.clone(), ..Graph::default() };
    let mut renamed = vec![0; nodes.len()];
    loop {
        let value = match ready.pop() {
            Some(Reverse(value)) if targets[value].iter().any(|&target| reads_left[target] > 1) => {
                postponed.insert(value);
                continue;
            }
            Some(Reverse(value)) => value,
            None => match postponed.pop_first() {
                Some(value) => value,
                None => break,
            },
        };
        let Node { op, operands, ty } = &nodes[value];
        renamed[value] = tidied.nodes.len();
        tidied.nodes.push(Node { op: op.clone(), operands: operands.iter().map(|&at| renamed[at]).collect(), ty: *ty });
        tidied.credit(graph.origins.of(value));
        for &operand in operands {
            reads_left[operand] -= 1;
            if reads_left[operand] == 1 && !postponed.is_empty() {
                ready.extend(followers[operand].iter().filter(|reader| postponed.remove(reader)).copied().map(Reverse));
            }
        }
        for &follower in &followers[value] {
            waits_for[follower] -= 1;
            if waits_for[follower] == 0 {
                ready.push(Reverse(follower));
            }
        }
    }
    tidied.results = graph.results.iter().map(|&result| renamed[result]).collect();
    tidied
}

/// Whether a result or a callback depends on each node.
pub fn live_nodes(graph: &Graph) -> Vec<bool> {
    let mut live = vec![false; graph.nodes.len()];
    graph.results.iter().for_each(|&result| live[result] = true);
    for (value, node) in graph.nodes.iter().enumerate().rev() {
        if live[value] || node.op.has_effects() {
            live[value] = true;
            node.operands.iter().for_each(|&operand| live[operand] = true);
        }
    }
    live
}
