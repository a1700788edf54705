//! What grouping needs to know of a node's operands before it reaches them.

use excubecl_ir::{Binary, Graph, Node, Op, Value};

use crate::Options;

/// The most ops on single elements that each reader repeats rather than loads. Adam's bias correction has 5.
const MAX_REPEATED_SCALAR_OPS: usize = 24;

/// The same, for work that grows with the reader, such as a causal mask.
const MAX_REPEATED_OPS: usize = 6;

/// The same, for centring and scaling.
const MAX_REPEATED_ADJUSTMENTS: usize = 2;

/// A smaller value stays in L2 between two kernels.
const MIN_LARGE_BYTES: usize = 128 << 10;

/// Loading two operands this much smaller than their result costs next to nothing.
const MIN_OUTER_REPEATS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Reduced {
    /// Along trailing axes, over rows of this length, which a kernel can hold and visit again.
    ShortRows(usize),
    Otherwise,
}

pub struct Facts {
    pub is_result: Vec<bool>,
    /// Whether every reader may compute it for itself.
    pub is_free: Vec<bool>,
    /// Whether it is one quick op on a large tensor in memory, so that doing it a few times beats storing it.
    pub is_quick: Vec<bool>,
    /// Set for a reduction, and for elementwise work on its result.
    pub reduced: Vec<Option<Reduced>>,
}

impl Facts {
    pub fn of(graph: &Graph, options: Options) -> Facts {
        let mut is_result = vec![false; graph.nodes.len()];
        graph.results.iter().for_each(|&result| is_result[result] = true);
        let reduced = reductions(graph, options);
        let is_free = match options.optimize {
            true => free_nodes(graph, &reduced),
            false => graph.nodes.iter().map(|node| matches!(node.op, Op::Constant(_))).collect(),
        };
        Facts { is_result, is_free, is_quick: graph.nodes.iter().map(|node| is_quick(graph, node)).collect(), reduced }
    }
}

fn reductions(graph: &Graph, options: Options) -> Vec<Option<Reduced>> {
    let mut reduced: Vec<Option<Reduced>> = Vec::with_capacity(graph.nodes.len());
    for Node { op, operands, ty } in &graph.nodes {
        reduced.push(match op {
            Op::Reduce(_, layout) => {
                let row_len = layout.len() / ty.len;
                let is_trailing = layout.coalesced().strides.iter().is_sorted_by_key(|&stride| stride == 0);
                let is_short = (2..=options.target.max_row_len).contains(&row_len);
                Some(if is_trailing && is_short { Reduced::ShortRows(row_len) } else { Reduced::Otherwise })
            }
            _ if op.is_elementwise() => operands.iter().find_map(|&operand| reduced[operand]),
            _ => None,
        });
    }
    reduced
}

fn free_nodes(graph: &Graph, reduced: &[Option<Reduced>]) -> Vec<bool> {
    // How many ops it takes to make each node again without loading anything as large as it.
    let mut remake: Vec<Option<usize>> = Vec::with_capacity(graph.nodes.len());
    let mut adjustments: Vec<usize> = Vec::with_capacity(graph.nodes.len());
    let mut free: Vec<bool> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let Node { op, operands, ty } = node;
        let cost = remaking_cost(node, &remake);
        remake.push(cost);

        // Statistics over leading axes take a pass of their own, so what they adjust is in memory already.
        let is_statistic = |&operand: &Value| {
            repeated(graph, operand, 2).is_some_and(|source| reduced[source] == Some(Reduced::Otherwise))
        };
        let earlier = operands.iter().map(|&operand| adjustments[operand]).max().unwrap_or(0);
        let adjusts = is_arithmetic(op) && operands.iter().any(is_statistic) && earlier < MAX_REPEATED_ADJUSTMENTS;
        adjustments.push(if adjusts { earlier + 1 } else { 0 });

        // As the offsets between all pairs of some points are.
        let is_outer = is_arithmetic(op)
            && ty.size() >= MIN_LARGE_BYTES
            && operands.iter().all(|&operand| repeated(graph, operand, MIN_OUTER_REPEATS).is_some());
        let widens_stored = *op == Op::Cast && {
            let source = &graph.nodes[operands[0]];
            is_stored(source) && source.ty.dtype.size() <= ty.dtype.size()
        };
        let is_cheap = cost.is_some() || adjusts || is_outer || widens_stored;
        free.push(is_cheap || matches!(op, Op::View(_) | Op::Gather(_)));
    }
    free
}

fn remaking_cost(Node { op, operands, ty }: &Node, known: &[Option<usize>]) -> Option<usize> {
    let operand_costs = operands.iter().map(|&operand| known[operand]);
    match op {
        Op::Constant(_) | Op::Iota => Some(0),
        Op::View(layout) if layout.is_uniform() => Some(0),
        Op::View(_) => known[operands[0]],
        _ if op.is_elementwise() && ty.len == 1 => {
            Some(1 + operand_costs.flatten().sum::<usize>()).filter(|&ops| ops <= MAX_REPEATED_SCALAR_OPS)
        }
        Op::Unary(_) => None,
        _ if op.is_elementwise() => {
            operand_costs.sum::<Option<usize>>().map(|ops| ops + 1).filter(|&ops| ops <= MAX_REPEATED_OPS)
        }
        _ => None,
    }
}

fn is_quick(graph: &Graph, Node { op, operands, ty }: &Node) -> bool {
    let is_at_hand = |&operand: &Value| {
        let node = &graph.nodes[operand];
        let source = if let Op::View(_) = node.op { &graph.nodes[node.operands[0]] } else { node };
        is_stored(source) || matches!(source.op, Op::Constant(_))
    };
    is_arithmetic(op) && ty.size() >= MIN_LARGE_BYTES && operands.iter().all(is_at_hand)
}

fn is_arithmetic(op: &Op) -> bool {
    matches!(op, Op::Binary(Binary::Add | Binary::Subtract | Binary::Multiply))
}

fn is_stored(node: &Node) -> bool {
    matches!(node.op, Op::Parameter(_) | Op::Result(_))
}

/// What the value is a broadcast of, if it repeats each element at least so many times.
fn repeated(graph: &Graph, value: Value, times: usize) -> Option<Value> {
    let Node { op: Op::View(layout), operands, .. } = &graph.nodes[value] else { return None };
    (layout.distinct_len() <= layout.len() / times).then(|| operands[0])
}
