//! What grouping needs to know of a node's operands before it reaches them.

use excubecl_ir::{Binary, Graph, Node, Op};

use crate::Options;

/// The most ops on single elements that each reader repeats rather than loads. Adam's bias correction has 5.
const MAX_REPEATED_SCALAR_OPS: usize = 24;

/// The same, for work that grows with the reader, such as a causal mask.
const MAX_REPEATED_OPS: usize = 6;

/// The same, for centring and scaling.
const MAX_REPEATED_ADJUSTMENTS: usize = 2;

/// A smaller value stays in L2 between two kernels.
const MIN_QUICK_BYTES: usize = 128 << 10;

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
        let mut facts = Facts {
            is_result: vec![false; graph.nodes.len()],
            is_free: Vec::new(),
            is_quick: Vec::new(),
            reduced: Vec::new(),
        };
        graph.results.iter().for_each(|&result| facts.is_result[result] = true);
        // How many ops it takes to make each node again without loading anything as large as it.
        let mut remake: Vec<Option<usize>> = Vec::with_capacity(graph.nodes.len());
        let mut adjustments: Vec<usize> = Vec::with_capacity(graph.nodes.len());
        for Node { op, operands, ty } in &graph.nodes {
            let operand_costs = operands.iter().map(|&operand| remake[operand]);
            let cost = match op {
                Op::Constant(_) | Op::Iota => Some(0),
                Op::View(layout) if layout.is_uniform() => Some(0),
                Op::View(_) => remake[operands[0]],
                _ if op.is_elementwise() && ty.len == 1 => {
                    Some(1 + operand_costs.flatten().sum::<usize>()).filter(|&ops| ops <= MAX_REPEATED_SCALAR_OPS)
                }
                Op::Unary(_) => None,
                _ if op.is_elementwise() => {
                    operand_costs.sum::<Option<usize>>().map(|ops| ops + 1).filter(|&ops| ops <= MAX_REPEATED_OPS)
                }
                _ => None,
            };
            remake.push(cost);

            let widens_stored = *op == Op::Cast && {
                let source = &graph.nodes[operands[0]];
                matches!(source.op, Op::Parameter(_) | Op::Result(_)) && source.ty.dtype.size() <= ty.dtype.size()
            };
            // Statistics over leading axes take a pass of their own, so what they adjust is in memory already.
            let is_statistic = |&operand: &usize| {
                let Node { op, operands, .. } = &graph.nodes[operand];
                matches!(op, Op::View(layout) if layout.distinct_len() < layout.len())
                    && facts.reduced[operands[0]] == Some(Reduced::Otherwise)
            };
            let adjusts =
                matches!(op, Op::Binary(Binary::Subtract | Binary::Multiply)) && operands.iter().any(is_statistic);
            let earlier = operands.iter().map(|&operand| adjustments[operand]).max().unwrap_or(0);
            let adjusts = adjusts && earlier < MAX_REPEATED_ADJUSTMENTS;
            adjustments.push(if adjusts { earlier + 1 } else { 0 });

            let is_free = cost.is_some() || widens_stored || adjusts || matches!(op, Op::View(_) | Op::Gather(_));
            facts.is_free.push(if options.optimize { is_free } else { matches!(op, Op::Constant(_)) });

            let is_at_hand = |&operand: &usize| {
                let node = &graph.nodes[operand];
                let source = if let Op::View(_) = node.op { &graph.nodes[node.operands[0]] } else { node };
                matches!(source.op, Op::Parameter(_) | Op::Result(_) | Op::Constant(_))
            };
            let is_arithmetic = matches!(op, Op::Binary(Binary::Add | Binary::Subtract | Binary::Multiply));
            facts.is_quick.push(is_arithmetic && ty.size() >= MIN_QUICK_BYTES && operands.iter().all(is_at_hand));

            facts.reduced.push(match op {
                Op::Reduce(_, layout) => {
                    let row_len = layout.len() / ty.len;
                    let is_trailing = layout.coalesced().strides.iter().is_sorted_by_key(|&stride| stride == 0);
                    let is_short = (2..=options.target.max_row_len).contains(&row_len);
                    Some(if is_trailing && is_short { Reduced::ShortRows(row_len) } else { Reduced::Otherwise })
                }
                _ if op.is_elementwise() => operands.iter().find_map(|&operand| facts.reduced[operand]),
                _ => None,
            });
        }
        facts
    }
}
