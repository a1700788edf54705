//! Turns a loop that counts up to a bound into one whose trips are known when it starts. It then needs no
//! kernel for its condition, and on a GPU no read back, for each trip.

use std::sync::Arc;

use egg::Id;
use excubecl_ir::{Binary, Compare, DType, Graph, Node, Op, Scalar, Type, While};

use super::Rewriter;
use crate::order::tidy;

/// By then a launch, of some tens of nanoseconds, is a small part of a batch.
const MAX_BATCHED_TRIPS: usize = 64;
/// Half of what one kernel takes.
const MAX_BATCHED_OPS: usize = 256;

impl Rewriter {
    /// Adds the loop as a counted one if it can be, and gives its last state.
    pub(super) fn add_counted(&mut self, op: &While, operands: &[Id]) -> Option<Vec<Id>> {
        let (counter, bound) = counter_and_bound(op)?;
        self.note("count-trips");
        let ty = op.body.parameters[counter];
        let unsigned = Type::new(if ty.dtype.bits() == 64 { DType::U64 } else { DType::U32 }, 1);
        let end = if let Op::Parameter(index) = bound { operands[index] } else { self.add(bound, &[], ty) };
        let last = self.add(Op::Binary(Binary::Max), &[operands[counter], end], ty);
        let span = self.add(Op::Binary(Binary::Subtract), &[last, operands[counter]], ty);
        let mut trips = self.add(Op::Cast, &[span], unsigned);

        let mut body = without_idle_counter(&op.body, counter);
        let mut operands = operands.to_vec();
        let mut batch = batch_size(&body);
        let known = self.as_constant(trips).map(|trips| trips.0);
        if let Some(known) = known.filter(|&known| known > 0) {
            batch = known.div_ceil(known.div_ceil(batch as u64)) as usize;
        }
        if batch > 1 {
            self.note("batch-trips");
            let size = self.constant(Scalar(batch as u64), unsigned);
            let batches = self.add(Op::Binary(Binary::Divide), &[trips, size], unsigned);
            self.repeat(repeated(&body, batch), batches, &mut operands);
            trips = self.add(Op::Binary(Binary::Remainder), &[trips, size], unsigned);
            if let Some(rest @ 2..) = known.map(|known| known % batch as u64) {
                (body, trips) = (repeated(&body, rest as usize), self.constant(Scalar(1), unsigned));
            }
        }
        self.repeat(body, trips, &mut operands);
        operands[counter] = last;
        operands.truncate(op.body.results.len());
        Some(operands)
    }

    /// Replaces the state among `operands` with what it is after so many trips.
    fn repeat(&mut self, mut body: Graph, trips: Id, operands: &mut [Id]) {
        if self.as_constant(trips) == Some(Scalar(0)) {
            return;
        }
        let mut condition = Graph { parameters: body.parameters.clone(), ..Graph::default() };
        condition.results = vec![condition.parameter(self.ty(trips))];
        body.parameters.push(self.ty(trips));
        let types = body.types(&body.results);
        let op = Op::While(Arc::new(While { condition, body, is_counted: true }));
        let state = self.add_tuple(op, &[operands, &[trips][..]].concat(), &types);
        operands[..state.len()].copy_from_slice(&state);
    }
}

/// A counter that only counts need not be kept up.
fn without_idle_counter(body: &Graph, counter: usize) -> Graph {
    let next = body.results[counter];
    let is_counter = |value: usize| body.nodes[value].op == Op::Parameter(counter);
    let reads = body.nodes.iter().flat_map(|node| &node.operands).chain(&body.results);
    let mut body = body.clone();
    if let &[current, _] = &reads.filter(|&&value| is_counter(value) || value == next).collect::<Vec<_>>()[..] {
        body.results[counter] = *current;
    }
    tidy(&body)
}

/// How many trips would fuse into one kernel, which then keeps the state in registers between them.
fn batch_size(body: &Graph) -> usize {
    let fuses = |node: &Node| match node.op {
        Op::View(_) => match &body.nodes[node.operands[0]] {
            Node { op: Op::Parameter(index), .. } if *index >= body.results.len() => true,
            source => source.ty.len == 1 || source.op == Op::Iota,
        },
        ref op => op.is_elementwise() || matches!(op, Op::Parameter(_) | Op::Constant(_) | Op::Iota),
    };
    let ops = body.nodes.iter().filter(|node| node.op.is_elementwise()).count();
    if body.nodes.iter().all(fuses) { (MAX_BATCHED_OPS / ops.max(1)).clamp(1, MAX_BATCHED_TRIPS) } else { 1 }
}

fn repeated(body: &Graph, times: usize) -> Graph {
    let mut rewriter = Box::<Rewriter>::default();
    let parameters = rewriter.parameters(&body.parameters);
    let state = rewriter.unroll(body, &parameters, times);
    rewriter.extract(body.parameters.clone(), &state)
}

/// The state that goes up by 1, and the constant or invariant parameter that it stays below.
fn counter_and_bound(While { condition, body, .. }: &While) -> Option<(usize, Op)> {
    let test = &condition.nodes[condition.results[0]];
    let (Op::Compare(compare), &[counter, bound]) = (&test.op, &test.operands[..]) else { return None };
    let Node { op: Op::Parameter(counter), ty, .. } = condition.nodes[counter] else { return None };
    let next = &body.nodes[*body.results.get(counter)?];
    let has = |op| next.operands.iter().any(|&operand| body.nodes[operand].op == op);
    let counts = next.op == Op::Binary(Binary::Add) && has(Op::Parameter(counter)) && has(Op::Constant(Scalar(1)));
    if !counts || ty.dtype.is_float() || ty.dtype.is_narrow() || condition.has_effects() {
        return None;
    }
    let bound = match (compare, &condition.nodes[bound].op) {
        (Compare::Less, &Op::Parameter(index)) if index >= body.results.len() => Op::Parameter(index),
        (Compare::Less, &Op::Constant(end)) => Op::Constant(end),
        (Compare::LessEqual, Op::Constant(last)) => {
            let end = Some(last.to_integer(ty.dtype.lane()) + 1).filter(|&end| end <= ty.dtype.integer_range().1)?;
            Op::Constant(Scalar::from_integer(end, ty.dtype))
        }
        _ => return None,
    };
    Some((counter, bound))
}
