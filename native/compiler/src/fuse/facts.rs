//! What grouping needs to know of a node's operands before it reaches them.

use excubecl_ir::{Graph, Node, Op};

use crate::Options;

#[derive(Clone, Copy, PartialEq)]
pub enum Reduced {
    /// Along trailing axes, over rows of this length, which a kernel can hold and visit again.
    ShortRows(usize),
    Otherwise,
}

pub struct Facts {
    pub is_result: Vec<bool>,
    /// Set for a reduction, and for elementwise work on its result.
    pub reduced: Vec<Option<Reduced>>,
}

impl Facts {
    pub fn of(graph: &Graph, options: Options) -> Facts {
        let mut is_result = vec![false; graph.nodes.len()];
        graph.results.iter().for_each(|&result| is_result[result] = true);
        Facts { is_result, reduced: reductions(graph, options) }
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
