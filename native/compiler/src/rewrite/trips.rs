//! Finds the work of a loop's body that depends on its counters but on no other state, such as taking the next input
//! and scaling or projecting it. That can be done for many trips at once, with full vectors and larger products.

use egg::Id;
use excubecl_ir::{Binary, Contraction, DynamicAxis, Gather, Graph, Layout, Node, Op, Scalar, Type, Value};

use super::Rewriter;
use crate::order::replace_with_parameters;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Dependence {
    Invariant,
    Counters,
    State,
}

pub struct Trips<'a> {
    pub body: &'a Graph,
    /// For each node.
    pub dependences: Vec<Dependence>,
    /// For each part of the state, the least and greatest values that it has in any trip, if it is a counter whose
    /// start and trips are known.
    pub reaches: Vec<Option<[i128; 2]>>,
}

/// A slice that a counter moves along an axis, never so far that it is clamped. Several trips' slices are then one.
#[derive(Clone, Copy)]
pub struct Slide<'a> {
    layout: &'a Layout,
    axis: DynamicAxis,
    counter: usize,
    step: isize,
}

impl Slide<'_> {
    /// The layout, axis and start of `count` trips' slices, from the first trip's arguments.
    pub fn block(&self, rw: &mut Rewriter, arguments: &[Id], count: usize) -> (Layout, DynamicAxis, Id) {
        let Slide { layout, axis, counter, step } = *self;
        let distance = (count - 1) * step.unsigned_abs();
        let behind = if step < 0 { distance } else { 0 };
        let axes = [(count, step * axis.stride as isize)].into_iter().chain(layout.axes());
        let start = advanced(rw, arguments[counter], -(behind as i128));
        (
            Layout::from_axes(axes, layout.offset + behind * axis.stride),
            DynamicAxis { limit: axis.limit - distance, ..axis },
            start,
        )
    }
}

pub fn advanced(rw: &mut Rewriter, counter: Id, distance: i128) -> Id {
    let ty = rw.ty(counter);
    let distance = rw.constant(Scalar::from_integer(distance, ty.dtype), ty);
    rw.add(Op::Binary(Binary::Add), &[counter, distance], ty)
}

/// What a trip adds to this part of the state, if it is an integer that only counts.
pub fn counter_step(body: &Graph, state: usize) -> Option<i128> {
    let Node { op, operands, ty } = &body.nodes[*body.results.get(state)?];
    let (sign, a, b) = match (op, &operands[..]) {
        (Op::Binary(Binary::Add), &[a, b]) if matches!(body.nodes[a].op, Op::Constant(_)) => (1, b, a),
        (Op::Binary(Binary::Add), &[a, b]) => (1, a, b),
        (Op::Binary(Binary::Subtract), &[a, b]) => (-1, a, b),
        _ => return None,
    };
    let Op::Constant(step) = body.nodes[b].op else { return None };
    let counts =
        body.nodes[a].op == Op::Parameter(state) && ty.len == 1 && !ty.dtype.is_float() && !ty.dtype.is_narrow();
    counts.then(|| sign * step.to_integer(ty.dtype.lane())).filter(|&step| step != 0)
}

impl<'a> Trips<'a> {
    /// A value longer than `max_len` is left to its own trip.
    pub fn new(body: &'a Graph, reaches: Vec<Option<[i128; 2]>>, max_len: usize) -> Self {
        let mut dependences: Vec<Dependence> = Vec::with_capacity(body.nodes.len());
        for Node { op, operands, ty } in &body.nodes {
            let stacks =
                op.is_elementwise() || matches!(op, Op::View(_) | Op::Gather(_) | Op::Reduce(..) | Op::Contract(_));
            let greatest = operands.iter().map(|&operand| dependences[operand]).max();
            dependences.push(match (op, greatest) {
                (&Op::Parameter(index), _) if counter_step(body, index).is_some() => Dependence::Counters,
                (&Op::Parameter(index), _) if index < body.results.len() => Dependence::State,
                _ if *ty == Type::TUPLE => Dependence::State,
                (_, None | Some(Dependence::Invariant)) => Dependence::Invariant,
                (_, Some(Dependence::Counters)) if stacks && ty.len <= max_len => Dependence::Counters,
                _ => Dependence::State,
            });
        }
        Trips { body, dependences, reaches }
    }

    pub fn slide(&self, layout: &'a Layout, axis: DynamicAxis, start: Value) -> Option<Slide<'a>> {
        let Op::Parameter(counter) = self.body.nodes[start].op else { return None };
        let (step, [least, greatest]) = (counter_step(self.body, counter)?.try_into().ok()?, self.reaches[counter]?);
        (0 <= least && greatest <= axis.limit as i128).then_some(Slide { layout, axis, counter, step })
    }

    /// Gives a body with these results that takes, as further parameters, the last `wanted` values that depend only on
    /// counters. Also gives those values.
    pub fn split(&self, results: Vec<Value>, wanted: impl Fn(Value) -> bool) -> (Graph, Vec<Value>) {
        let (mut rest, mut taken) = (Graph { results, ..self.body.clone() }, Vec::new());
        replace_with_parameters(&mut rest, |value, node| {
            let is_work = !matches!(node.op, Op::View(_) | Op::Parameter(_));
            (is_work && self.dependences[value] == Dependence::Counters && wanted(value)).then(|| {
                taken.push(value);
                self.body.parameters.len() + taken.len() - 1
            })
        });
        rest.parameters.extend(self.body.types(&taken));
        (rest, taken)
    }

    /// Adds each of the values for `count` trips, one trip after another, from the first trip's arguments.
    pub fn stack(&self, rw: &mut Rewriter, arguments: &[Id], values: &[Value], count: usize) -> Vec<Id> {
        let nodes = &self.body.nodes;
        let pitch =
            |value: Value| if self.dependences[value] == Dependence::Counters { nodes[value].ty.len } else { 0 };
        let stacked = |layout: &Layout, value: Value| {
            Layout::from_axes([(count, pitch(value) as isize)].into_iter().chain(layout.axes()), layout.offset)
        };
        let mut classes = vec![Id::default(); nodes.len()];
        for (value, Node { op, operands, ty }) in nodes.iter().enumerate() {
            let mut inputs: Vec<_> = operands.iter().map(|&operand| classes[operand]).collect();
            let all = Type::new(ty.dtype, count * ty.len);
            classes[value] = match (self.dependences[value], op) {
                (Dependence::State, _) => continue,
                (Dependence::Invariant, &Op::Parameter(index)) => arguments[index],
                (Dependence::Invariant, _) => rw.add(op.clone(), &inputs, *ty),
                (_, &Op::Parameter(index)) => {
                    let step = counter_step(self.body, index).expect("it is a counter");
                    let factors = [rw.add(Op::Iota, &[], all), rw.constant(Scalar::from_integer(step, ty.dtype), all)];
                    let first = rw.view(&Layout::uniform(&[count], 0), arguments[index]);
                    let steps = rw.add(Op::Binary(Binary::Multiply), &factors, all);
                    rw.add(Op::Binary(Binary::Add), &[first, steps], all)
                }
                (_, Op::View(layout)) => rw.view(&stacked(layout, operands[0]), inputs[0]),
                (_, Op::Reduce(op, layout)) => rw.add(Op::Reduce(*op, stacked(layout, value)), &inputs, all),
                (_, Op::Gather(gather))
                    if let ([(axis, _)], 0) = (&gather.axes[..], pitch(operands[0]))
                        && let Some(slide) = self.slide(&gather.layout, *axis, operands[1]) =>
                {
                    let (layout, axis, start) = slide.block(rw, arguments, count);
                    let axes = vec![(axis, Layout::uniform(&layout.shape, 0))];
                    rw.add(Op::Gather(Box::new(Gather { layout, axes })), &[inputs[0], start], all)
                }
                (_, Op::Gather(gather)) => {
                    let axes = gather.axes.iter().zip(&operands[1..]);
                    let axes = axes.map(|((axis, layout), &indices)| (*axis, stacked(layout, indices))).collect();
                    rw.add(
                        Op::Gather(Box::new(Gather { layout: stacked(&gather.layout, operands[0]), axes })),
                        &inputs,
                        all,
                    )
                }
                (_, Op::Contract(old)) => {
                    let (lhs, rhs) = (stacked(&old.lhs, operands[0]), stacked(&old.rhs, operands[1]));
                    let contraction = Contraction { lhs, rhs, out: stacked(&old.out, value) }.normalized();
                    rw.add(Op::Contract(Box::new(contraction)), &inputs, all)
                }
                _ => {
                    for (input, &operand) in inputs.iter_mut().zip(operands) {
                        *input = rw.view(&stacked(&Layout::contiguous(&[ty.len]), operand), *input);
                    }
                    rw.add(op.clone(), &inputs, all)
                }
            };
            rw.credit(self.body.origins.of(value));
        }
        values.iter().map(|&value| classes[value]).collect()
    }
}
