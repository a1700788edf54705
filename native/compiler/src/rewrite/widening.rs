//! Keeps narrow weights that a program casts and scales from being stored at full width.

use egg::Id;
use excubecl_ir::{Contraction, Graph, Node, Op, Role, Type};

use super::lookups::gather_from_operands;
use super::{Rewriter, Term};

/// A cast, an offset and a scale.
const MAX_STEPS: usize = 3;

/// A smaller matrix stays in L2 as f32, where a product is quicker than a fused sum.
const MIN_FUSED_LEN: usize = 1 << 16;

/// Whether at most so many elementwise steps make the class from a stored value of a narrower type.
fn is_widened(rw: &Rewriter, class: Id, steps: usize) -> bool {
    let Term { op, operands, ty, .. } = rw.term(class);
    let is_widening = *op == Op::Cast && ty.dtype.is_float() && rw.ty(operands[0]).dtype.size() < ty.dtype.size();
    (is_widening && matches!(rw.term(operands[0]).op, Op::Parameter(_) | Op::Literal(_)))
        || (steps > 1 && op.is_elementwise() && operands.iter().any(|&operand| is_widened(rw, operand, steps - 1)))
}

/// Takes rows of a narrow table, such as an embedding's, and only then casts and scales them.
pub fn gather_before_widening(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let (Op::Gather(_), table) = (&term.op, *term.operands.first()?) else { return None };
    if term.ty.len >= rw.ty(table).len || !is_widened(rw, table, MAX_STEPS) {
        return None;
    }
    Some(gather_from_operands(rw, term))
}

/// Whether a product reads each element of a large widened matrix just once. A fused sum then need not store it.
pub fn reads_widened_once(rw: &Rewriter, contraction: &Contraction, operands: &[Id]) -> bool {
    let is_once = |(&matrix, other): (&Id, Role)| {
        let is_large = rw.ty(matrix).len >= MIN_FUSED_LEN && rw.ty(matrix).len == contraction.out.len();
        is_large && contraction.size(other) == 1 && is_widened(rw, matrix, MAX_STEPS)
    };
    operands.iter().zip([Role::Column, Role::Row]).any(is_once)
}

/// For each node, whether it stands for every element of a parameter in a wider type, as a dequantised weight does.
pub fn widened_values(graph: &Graph) -> Vec<bool> {
    let mut sources: Vec<Option<Type>> = Vec::with_capacity(graph.nodes.len());
    for Node { op, operands, ty } in &graph.nodes {
        let largest = || operands.iter().filter_map(|&operand| sources[operand]).max_by_key(|ty| (ty.len, ty.size()));
        sources.push(match op {
            Op::Parameter(_) => Some(*ty),
            _ if op.is_elementwise() || matches!(op, Op::View(_)) => largest(),
            _ => None,
        });
    }
    let is_wider = |(node, source): (&Node, Option<Type>)| {
        source.is_some_and(|source| node.ty.len <= source.len && node.ty.size() > source.size())
    };
    graph.nodes.iter().zip(sources).map(is_wider).collect()
}
