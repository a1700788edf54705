//! Does before a loop what is the same on every trip.

use egg::Id;
use excubecl_ir::{Graph, Layout, Node, Op, Role, Type};
use rustc_hash::FxHashSet;

use super::Rewriter;
use super::captures::Operands;
use super::widening::widened_values;
use crate::order::replace_with_parameters;

/// The most that a loop holds of its invariants in wider types. A small layer's weights are worth that, and stay in
/// cache. A model's would take several times its size.
const MAX_WIDENED_BYTES: usize = 4 << 20;

/// A longer depth is worth its sum across a vector. Fewer rows do not fill a vector, and a few vectors of them leave
/// the multiply-adds of a long depth waiting for one another.
const MAX_SHORT_DEPTH: usize = 128;
const MIN_TRANSPOSED_ROWS: usize = 16;
const MAX_FEW_ROWS: usize = 48;
const MAX_TRANSPOSED_BYTES: usize = 64 << 10;

impl Rewriter {
    /// Computes before the loop what depends on no state, and hands it in as a parameter.
    pub(super) fn hoist(&mut self, graph: &mut Graph, state_len: usize, operands: &mut Operands) {
        // For each invariant node: its class out here, and the length of the longest value that it comes from.
        let mut outside: Vec<Option<(Id, usize)>> = Vec::with_capacity(graph.nodes.len());
        let gathers = graph.nodes.iter().filter(|node| matches!(node.op, Op::Gather(_)));
        let tables: FxHashSet<_> = gathers.map(|node| node.operands[0]).collect();
        for (value, Node { op, operands: inputs, ty }) in graph.nodes.iter().enumerate() {
            let inputs: Option<(Vec<_>, Vec<_>)> = inputs.iter().map(|&input| outside[input]).collect();
            outside.push(match (op, inputs) {
                (Op::Parameter(index), _) => (*index >= state_len).then(|| (operands.classes[*index], ty.len)),
                (_, Some((classes, lens))) if *ty != Type::TUPLE => {
                    let is_stored = matches!(op, Op::Literal(_) | Op::Contract(_) | Op::Reduce(..) | Op::Assemble(_));
                    let len =
                        if is_stored || tables.contains(&value) { ty.len } else { lens.into_iter().max().unwrap_or(1) };
                    Some((self.add(op.clone(), &classes, *ty), len))
                }
                _ => None,
            });
            self.credit(graph.origins.of(value));
        }
        let (is_widened, mut room) = (widened_values(graph), MAX_WIDENED_BYTES);
        replace_with_parameters(graph, |value, node| {
            let (class, source_len) = outside[value]?;
            let is_work =
                !node.operands.is_empty() && !matches!(node.op, Op::View(_)) && self.decoding(class).is_none();
            // What is larger than its sources is better fused into its reader than stored.
            let widened_bytes = if is_widened[value] { node.ty.size() } else { 0 };
            (is_work && node.ty.len <= source_len && widened_bytes <= room).then(|| {
                room -= widened_bytes;
                self.note("hoist-invariant");
                operands.capture(class)
            })
        });
    }

    /// Hands in the transpose of a small matrix that every trip multiplies by a vector, if vectors then run along a
    /// better axis: the rows if the depth is short, and the depth if it is long and the rows are few.
    pub(super) fn transpose_matrices(&mut self, body: &mut Graph, state_len: usize, operands: &mut Operands) {
        for value in 0..body.nodes.len() {
            let Node { op: Op::Contract(old), operands: factors, .. } = &body.nodes[value] else { continue };
            let old = Box::new(old.normalized());
            let side = usize::from(old.size(Role::Row) == 1);
            let (layout, Op::Parameter(index)) = ([&old.lhs, &old.rhs][side], &body.nodes[factors[side]].op) else {
                continue;
            };
            let order = match (&layout.shape[..], &layout.strides[..]) {
                (&[rows, ..=MAX_SHORT_DEPTH], &[_, 1]) if rows >= MIN_TRANSPOSED_ROWS => [1, 0],
                (&[..=MAX_FEW_ROWS, depth], &[1, _]) if depth > MAX_SHORT_DEPTH => [0, 1],
                _ => continue,
            };
            let is_vector = matches!((old.role(0), old.role(1)), (Role::Row | Role::Column, Role::Depth));
            let is_small = layout.len() * body.nodes[factors[side]].ty.dtype.size() <= MAX_TRANSPOSED_BYTES;
            if *index < state_len || !is_vector || !is_small {
                continue;
            }
            self.note("transpose-invariant");
            let (copied, mut new) = (layout.select(order), old.clone());
            let transposed = self.view(&copied, operands.classes[*index]);
            *(if side == 0 { &mut new.lhs } else { &mut new.rhs }) = Layout::contiguous(&copied.shape).select(order);
            let parameter = body.push(Op::Parameter(operands.capture(transposed)), &[], self.ty(transposed));
            (body.nodes[value].op, body.nodes[value].operands[side]) = (Op::Contract(new), parameter);
        }
    }
}
