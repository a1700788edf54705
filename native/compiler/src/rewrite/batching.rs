//! Makes one body of many elementwise trips, which fuses into a kernel that keeps the state in registers.
//!
//! Their inputs are taken as one block beforehand, and what they each write to an output is placed as one block.

use excubecl_ir::{Graph, Layout, Node, Op, Place, Type, Unary, Value};

use super::Rewriter;
use super::trips::{Dependence, Slide, Trips, advanced, counter_step};
use crate::order::{read_counts, tidy};

/// By then a launch, of some tens of nanoseconds, is a small part of a batch.
const MAX_TRIPS: usize = 64;
/// Each is half of what one kernel takes.
const MAX_OPS: usize = 256;
const MAX_STORES: usize = 32;
/// The elements in a block. A few of them fit L1.
const MAX_BLOCK_LEN: usize = 4096;
const MIN_TRIPS_IN_BLOCK: usize = 4;
/// Native code does about this many scalar ops in the time that a kernel takes to load and store one trip's slices.
const MAX_SCALAR_OPS: usize = 256;

pub struct Batcher<'a> {
    trips: Trips<'a>,
    /// For each part of the state.
    outputs: Vec<Option<Output<'a>>>,
    /// One trip, which leaves counters alone and gives an output's update in its stead.
    trip: Graph,
    /// The body's values that it is handed.
    taken: Vec<Value>,
}

/// State of which each trip only writes the next slice.
struct Output<'a> {
    slide: Slide<'a>,
    update: Value,
}

impl<'a> Batcher<'a> {
    /// See [`Trips::reaches`].
    pub fn new(body: &'a Graph, reaches: Vec<Option<[i128; 2]>>) -> Self {
        let trips = Trips::new(body, reaches, MAX_BLOCK_LEN / MIN_TRIPS_IN_BLOCK);
        let reads = read_counts(body);
        let output = |(state, &result): (usize, &Value)| {
            let Node { op: Op::Place(place), operands, .. } = &body.nodes[result] else { return None };
            let (&[target, update, start], &[axis]) = (&operands[..], &place.axes[..]) else { return None };
            let is_output = body.nodes[target].op == Op::Parameter(state)
                && (reads[target], reads[result]) == (1, 1)
                && place.layout.with_dynamic([axis]).is_injective();
            Some(Output { slide: trips.slide(&place.layout, axis, start).filter(|_| is_output)?, update })
        };
        let outputs: Vec<_> = body.results.iter().enumerate().map(output).collect();
        let result = |(state, output): (usize, &Option<Output>)| match output {
            Some(output) => output.update,
            None if counter_step(body, state).is_none() => body.results[state],
            None => body.nodes.iter().position(|node| node.op == Op::Parameter(state)).expect("a counter is read"),
        };
        let (trip, taken) = trips.split(outputs.iter().enumerate().map(result).collect(), |_| true);
        Batcher { trips, outputs, trip: tidy(&trip), taken }
    }

    /// How many trips would fuse.
    pub fn size(&self) -> usize {
        let (Trips { body, dependences, .. }, trip) = (&self.trips, &self.trip);
        let fuses = |node: &Node| match node.op {
            Op::View(_) => match &trip.nodes[node.operands[0]] {
                Node { op: Op::Parameter(index), .. } if *index >= trip.results.len() => true,
                source => source.ty.len == 1 || source.op == Op::Iota,
            },
            ref op => op.is_elementwise() || matches!(op, Op::Parameter(_) | Op::Constant(_) | Op::Iota),
        };
        let ops = trip.nodes.iter().filter(|node| node.op.is_elementwise()).count();
        let updates = || self.outputs.iter().flatten().map(|output| output.update);
        let stacked = (0..body.nodes.len()).filter(|&value| dependences[value] == Dependence::Counters);
        let longest = stacked.chain(updates()).map(|value| body.nodes[value].ty.len).max().unwrap_or(1);
        let limits = [(MAX_OPS, ops), (MAX_STORES, updates().count()), (MAX_BLOCK_LEN, longest)];
        let most = limits.into_iter().filter_map(|(limit, each)| limit.checked_div(each)).fold(MAX_TRIPS, usize::min);
        if trip.nodes.iter().all(fuses) { most.max(1) } else { 1 }
    }

    /// Whether native code would do each trip sooner than a batch does: it writes a slice, and computes little.
    pub fn is_quicker_as_scalars(&self) -> bool {
        let nodes = &self.trips.body.nodes;
        let ops = nodes.iter().map(|node| match node.op {
            Op::Parameter(_) | Op::Constant(_) | Op::Iota | Op::View(_) => 0,
            Op::Place(_) => nodes[node.operands[1]].ty.len,
            Op::Unary(Unary::Abs | Unary::Negate) | Op::Gather(_) => node.ty.len,
            ref op if op.is_elementwise() && !matches!(op, Op::Unary(_)) => node.ty.len,
            // Functions are quicker in vectors, and a sum must keep the order that it has without native code.
            _ => usize::MAX,
        });
        self.outputs.iter().any(Option::is_some) && ops.fold(0, usize::saturating_add) <= MAX_SCALAR_OPS
    }

    /// A body that does two or more trips.
    pub fn batch(&self, count: usize) -> Graph {
        let parameters = &self.trips.body.parameters;
        let mut rw = Box::<Rewriter>::default();
        let arguments = rw.parameters(parameters);
        let blocks = self.trips.stack(&mut rw, &arguments, &self.taken, count);
        let mut graph = rw.extract(parameters.clone(), &blocks);

        // The trips are rewritten apart, or the rules would move their slices into the work on the blocks.
        let blocks = std::mem::take(&mut graph.results);
        let trips = self.unrolled([parameters.clone(), graph.types(&blocks)].concat(), count);
        let mut values = Vec::with_capacity(trips.nodes.len());
        for (value, Node { op, operands, ty }) in trips.nodes.into_iter().enumerate() {
            values.push(match op {
                Op::Parameter(index) if index >= parameters.len() => blocks[index - parameters.len()],
                _ => graph.push(op, &operands.iter().map(|&operand| values[operand]).collect::<Vec<_>>(), ty),
            });
            graph.credit(trips.origins.of(value));
        }
        graph.results = trips.results.iter().map(|&result| values[result]).collect();
        graph
    }

    /// The body's parameters are followed by the blocks.
    fn unrolled(&self, parameters: Vec<Type>, count: usize) -> Graph {
        let (body, trip, mut rw) = (self.trips.body, &self.trip, Box::<Rewriter>::default());
        let first = rw.parameters(&parameters);
        let slice = |len: usize, index: usize| Layout { offset: index * len, ..Layout::contiguous(&[len]) };
        let (mut arguments, mut history) = (first.clone(), Vec::with_capacity(count));
        for index in 0..count {
            for at in body.parameters.len()..first.len() {
                arguments[at] = rw.view(&slice(trip.parameters[at].len, index), first[at]);
            }
            history.push(rw.unroll(trip, &arguments, 1));
            for (state, &next) in history[index].iter().enumerate() {
                let distance = counter_step(body, state).map(|step| step * (index as i128 + 1));
                arguments[state] = distance.map_or(next, |distance| advanced(&mut rw, first[state], distance));
            }
        }
        for (state, output) in self.outputs.iter().enumerate() {
            let Some(Output { slide, update }) = *output else { continue };
            let Type { dtype, len } = body.nodes[update].ty;
            let (layouts, parts): (_, Vec<_>) =
                (0..count).map(|index| (slice(len, index), history[index][state])).unzip();
            let block = match trip.nodes[trip.results[state]].op {
                Op::Parameter(stacked) if stacked >= body.parameters.len() => first[stacked],
                _ => rw.add(Op::Assemble(layouts), &parts, Type::new(dtype, count * len)),
            };
            let (layout, axis, start) = slide.block(&mut rw, &first, count);
            let place = Place { layout, axes: vec![axis] };
            arguments[state] = rw.add(Op::Place(Box::new(place)), &[first[state], block, start], parameters[state]);
        }
        rw.extract(parameters.clone(), &arguments[..trip.results.len()])
    }
}
