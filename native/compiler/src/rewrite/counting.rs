//! Turns a loop that counts to a bound into one whose trips are known when it starts. It then needs no
//! kernel for its condition, and on a GPU no read back, for each trip.

use std::sync::Arc;

use egg::Id;
use excubecl_ir::{Binary, Compare, DType, DynamicAxis, Gather, Graph, Layout, Node, Op, Scalar, Type, While};

use super::Rewriter;
use super::batching::Batcher;
use super::trips::{Dependence, Trips, counter_step};
use crate::order::tidy;

/// The most that a value may take for all trips at once. Products with many rows in each trip gain little.
const MAX_STACKED_BYTES: usize = 1 << 20;

impl Rewriter {
    /// Adds the loop as a counted one if it can be, and gives its last state.
    pub(super) fn add_counted(&mut self, op: &While, operands: &[Id]) -> Option<Vec<Id>> {
        let (counter, bound, is_rising) = counter_and_bound(op)?;
        self.note("count-trips");
        let ty = op.body.parameters[counter];
        let unsigned = Type::new(if ty.dtype.bits() == 64 { DType::U64 } else { DType::U32 }, 1);
        let end = if let Op::Parameter(index) = bound { operands[index] } else { self.add(bound, &[], ty) };
        let last =
            self.add(Op::Binary(if is_rising { Binary::Max } else { Binary::Min }), &[operands[counter], end], ty);
        let ends = if is_rising { [last, operands[counter]] } else { [operands[counter], last] };
        let span = self.add(Op::Binary(Binary::Subtract), &ends, ty);
        let mut trips = self.add(Op::Cast, &[span], unsigned);

        let mut body = without_idle_counter(&op.body, counter);
        let mut operands = operands.to_vec();
        let known = self.as_constant(trips).map(|trips| trips.0);
        let reach = |state| self.reach(&body, state, operands[state], known?);
        let reaches: Vec<_> = (0..body.results.len()).map(reach).collect();
        let batcher = Batcher::new(&body, reaches.clone());
        let mut batch = if self.has_native_loops && batcher.is_quicker_as_scalars() { 1 } else { batcher.size() };
        if let Some(known) = known.filter(|&known| known > 0) {
            batch = known.div_ceil(known.div_ceil(batch as u64)) as usize;
        }
        if batch > 1 && known != Some(0) {
            self.note("batch-trips");
            let size = self.constant(Scalar(batch as u64), unsigned);
            let batches = self.add(Op::Binary(Binary::Divide), &[trips, size], unsigned);
            self.repeat(batcher.batch(batch), batches, &mut operands);
            trips = self.add(Op::Binary(Binary::Remainder), &[trips, size], unsigned);
            if let Some(rest @ 2..) = known.map(|known| known % batch as u64) {
                (body, trips) = (batcher.batch(rest as usize), self.constant(Scalar(1), unsigned));
            }
        } else if let Some(rest) = known.and_then(|known| self.hoist_products(&body, reaches, known, &mut operands)) {
            self.note("multiply-for-all-trips");
            body = rest;
        }
        self.repeat(body, trips, &mut operands);
        operands[counter] = last;
        operands.truncate(op.body.results.len());
        Some(operands)
    }

    /// The least and greatest values that a counter has in these trips, if its start is known and it does not wrap.
    fn reach(&self, body: &Graph, counter: usize, start: Id, trips: u64) -> Option<[i128; 2]> {
        let dtype = self.ty(start).dtype;
        let first = self.as_constant(start)?.to_integer(dtype.lane());
        let last = counter_step(body, counter)?.checked_mul(i128::from(trips) - 1)?.checked_add(first)?;
        let (least, greatest) = dtype.integer_range();
        (least..=greatest).contains(&last).then_some([first.min(last), first.max(last)])
    }

    /// Does before the loop the products of each trip's own input, as in a recurrent layer. They join the operands, and
    /// the body that it gives looks its share of them up.
    fn hoist_products(
        &mut self,
        body: &Graph,
        reaches: Vec<Option<[i128; 2]>>,
        count: u64,
        operands: &mut Vec<Id>,
    ) -> Option<Graph> {
        let count = usize::try_from(count).ok().filter(|&count| count > 1)?;
        let trips = Trips::new(body, reaches, MAX_STACKED_BYTES / size_of::<f32>() / count);
        let mut has_product: Vec<bool> = Vec::with_capacity(body.nodes.len());
        for (node, &dependence) in body.nodes.iter().zip(&trips.dependences) {
            let is_or_follows = matches!(node.op, Op::Contract(_)) || node.operands.iter().any(|&at| has_product[at]);
            has_product.push(dependence == Dependence::Counters && is_or_follows);
        }
        let (rest, taken) = trips.split(body.results.clone(), |value| has_product[value]);
        let (counter, step, [least, greatest]) = (0..body.results.len()).find_map(|state| {
            let step = counter_step(body, state).filter(|step| step.abs() == 1 && !taken.is_empty())?;
            Some((state, step, trips.reaches[state]?))
        })?;
        let stacks = trips.stack(self, operands, &taken, count);
        operands.extend(stacks);

        let (mut rw, parameters) = (Box::<Rewriter>::default(), self.types(operands));
        let (mut arguments, ty) = (rw.parameters(&parameters), parameters[counter]);
        let first = rw.constant(Scalar::from_integer(if step > 0 { least } else { greatest }, ty.dtype), ty);
        let ends = if step > 0 { [arguments[counter], first] } else { [first, arguments[counter]] };
        let trip = rw.add(Op::Binary(Binary::Subtract), &ends, ty);
        for (argument, &ty) in arguments.iter_mut().zip(&rest.parameters).skip(body.parameters.len()) {
            let axes = vec![(DynamicAxis { stride: ty.len, limit: count - 1 }, Layout::uniform(&[ty.len], 0))];
            let gather = Gather { layout: Layout::contiguous(&[ty.len]), axes };
            *argument = rw.add(Op::Gather(Box::new(gather)), &[*argument, trip], ty);
        }
        let results = rw.insert(&tidy(&rest), &arguments);
        Some(rw.extract(parameters, &results))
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

/// The state that goes up or down by 1, the constant or invariant parameter that it stops at, and whether it goes up.
fn counter_and_bound(While { condition, body, .. }: &While) -> Option<(usize, Op, bool)> {
    let test = &condition.nodes[condition.results[0]];
    let (Op::Compare(compare), &[low, high]) = (&test.op, &test.operands[..]) else { return None };
    let (counter, ty, bound, step) =
        [(low, high, 1), (high, low, -1)].into_iter().find_map(|(counter, bound, step)| {
            let Node { op: Op::Parameter(counter), ty, .. } = condition.nodes[counter] else { return None };
            (counter_step(body, counter)? == step && !condition.has_effects()).then_some((counter, ty, bound, step))
        })?;
    let (least, greatest) = ty.dtype.integer_range();
    let bound = match (compare, &condition.nodes[bound].op) {
        (Compare::Less, &Op::Parameter(index)) if index >= body.results.len() => Op::Parameter(index),
        (Compare::Less, &Op::Constant(end)) => Op::Constant(end),
        (Compare::LessEqual, Op::Constant(last)) => {
            let end = Some(last.to_integer(ty.dtype.lane()) + step).filter(|end| (least..=greatest).contains(end))?;
            Op::Constant(Scalar::from_integer(end, ty.dtype))
        }
        _ => return None,
    };
    Some((counter, bound, step > 0))
}
