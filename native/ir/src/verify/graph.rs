//! The typing rules of a graph.

use super::{Checked, MAX_INDICES, can_contract, get, in_bounds, is_count, require, verify_attention, within};
use crate::{Contraction, DType, Graph, Invalid, Layout, Node, Op, Type};

const PREDICATE: Type = Type { dtype: DType::U8, len: 1 };

impl Graph {
    pub fn verify(&self) -> Result<(), Invalid> {
        for (value, node) in self.nodes.iter().enumerate() {
            require(node.operands.iter().all(|&operand| operand < value), "an operand follows its reader")?;
            within(format_args!("%{value} ({})", node.op.name()), self.verify_node(node))?;
        }
        self.results.iter().try_for_each(|&result| require(!is_tuple(&get(&self.nodes, result)?.op), "a tuple result"))
    }

    fn verify_node(&self, node: &Node) -> Checked {
        let (ty, operands) = (node.ty, self.types(&node.operands));
        let with_dtype = |dtype| Type::new(dtype, ty.len);
        let reads_tuple = node.operands.iter().any(|&operand| is_tuple(&self.nodes[operand].op));
        require(reads_tuple == matches!(node.op, Op::Result(_)), "only a result reads a tuple")?;
        require(!is_tuple(&node.op) || ty == Type::TUPLE, "a tuple has no elements")?;
        let computes = !is_tuple(&node.op) && !matches!(node.op, Op::Parameter(_) | Op::Literal(_) | Op::Result(_));
        require(!computes || (ty.len > 0 && operands.iter().all(|operand| operand.len > 0)), "an empty value")?;
        require(ty.len <= MAX_INDICES, "too many elements")?;
        node.op.subgraphs().try_for_each(Graph::verify)?;

        let is_typed = match (&node.op, &operands[..]) {
            (Op::Parameter(index), []) => *get(&self.parameters, *index)? == ty,
            (Op::Constant(_) | Op::Iota, []) => true,
            (Op::Literal(bytes), []) => bytes.len() == ty.size(),
            (Op::Unary(op), &[a]) => a == ty && op.accepts(ty.dtype.lane()),
            (Op::Binary(op), &[a, b]) => a == ty && b == ty && op.accepts(ty.dtype.lane()),
            (Op::Compare(_), &[a, b]) => a == b && ty == Type::new(DType::U8, a.len),
            (Op::Select, &[predicate, a, b]) => predicate == with_dtype(DType::U8) && a == ty && b == ty,
            (Op::Cast, &[a]) => a.len == ty.len,
            (Op::Bitcast, &[a]) => a.len == ty.len && a.dtype.bits() == ty.dtype.bits(),
            (Op::View(layout), &[a]) => {
                in_bounds(layout, [], a.len)?;
                ty == Type::new(a.dtype, layout.len())
            }
            (Op::Gather(gather), [source, indices @ ..]) => {
                in_bounds(&gather.layout, gather.axes.iter().map(|(axis, _)| *axis), source.len)?;
                for ((_, layout), index) in gather.axes.iter().zip(indices) {
                    in_bounds(layout, [], index.len)?;
                    require(layout.shape == gather.layout.shape && !index.dtype.is_float(), "bad indices")?;
                }
                indices.len() == gather.axes.len() && ty == Type::new(source.dtype, gather.layout.len())
            }
            (Op::Place(place), [target, update, starts @ ..]) => {
                in_bounds(&place.layout, place.axes.iter().copied(), ty.len)?;
                *target == ty
                    && fills(&place.layout, *update, ty)
                    && starts.len() == place.axes.len()
                    && starts.iter().all(|start| start.len == 1 && !start.dtype.is_float())
            }
            (Op::Assemble(layouts), parts) => {
                layouts.iter().try_for_each(|layout| in_bounds(layout, [], ty.len))?;
                layouts.len() == parts.len()
                    && layouts.iter().zip(parts).all(|(layout, &part)| fills(layout, part, ty))
                    && parts.iter().map(|part| part.len as u128).sum::<u128>() == ty.len as u128
            }
            (Op::Reduce(_, layout), &[a]) => {
                in_bounds(layout, [], ty.len)?;
                a == Type::new(ty.dtype, layout.len()) && moving_axes(layout).is_identity(ty.len)
            }
            (Op::Contract(contraction), &[a, b]) => {
                let Contraction { lhs, rhs, out } = &**contraction;
                [(lhs, a), (rhs, b), (out, ty)].iter().try_for_each(|(layout, of)| in_bounds(layout, [], of.len))?;
                let reorders = out.distinct_len() == ty.len && moving_axes(out).inverse().is_some();
                can_contract(ty.dtype, [a, b]) && lhs.shape == out.shape && rhs.shape == out.shape && reorders
            }
            (Op::Attention(attention), _) => verify_attention(attention, &operands, ty).map(|()| true)?,
            (Op::Dequantize(matrix), &[a]) => matrix.is_valid() && a == matrix.stored() && ty == matrix.decoded(),
            (Op::Routine(routine), _) => routine.results(&operands).is_some(),
            (Op::While(op), _) => {
                node.op.subgraphs().all(|graph| graph.parameters == operands)
                    && match op.condition.types(&op.condition.results)[..] {
                        [test] if op.is_counted => is_count(test),
                        [test] => test == PREDICATE,
                        _ => false,
                    }
                    && operands.starts_with(&op.body.types(&op.body.results))
            }
            (Op::Cond(op), [PREDICATE, captures @ ..]) => {
                node.op.subgraphs().all(|graph| graph.parameters == captures)
                    && op.then.types(&op.then.results) == op.otherwise.types(&op.otherwise.results)
            }
            (Op::Callback(_), _) => true,
            (Op::Result(index), [_]) => self.result_type(&self.nodes[node.operands[0]], *index) == Some(ty),
            _ => false,
        };
        require(is_typed, "the operands and the result do not fit the op")
    }

    /// Looks into a loop or branch directly, which may have thousands of results.
    fn result_type(&self, tuple: &Node, index: usize) -> Option<Type> {
        match tuple.op.subgraphs().last() {
            Some(graph) => Some(graph.nodes[*graph.results.get(index)?].ty),
            None => self.tuple_types(tuple)?.get(index).copied(),
        }
    }
}

fn is_tuple(op: &Op) -> bool {
    matches!(op, Op::Routine(_) | Op::While(_) | Op::Cond(_) | Op::Callback(_))
}

fn moving_axes(layout: &Layout) -> Layout {
    Layout::from_axes(layout.axes().filter(|&(_, stride)| stride != 0), layout.offset)
}

/// Whether `part` can be written through `layout` into `whole`.
fn fills(layout: &Layout, part: Type, whole: Type) -> bool {
    part == Type::new(whole.dtype, layout.len()) && layout.is_injective()
}
