//! Writes a region as a loop over whole strips, and then once more for the rows that are left.

use std::sync::Arc;

use excubecl_ir::{
    Binary, Contraction, DType, DynamicAxis, Gather, Graph, Layout, Node, Op, Place, Reduction, Scalar, Type, Value,
    While,
};
use rustc_hash::FxHashMap;

use super::Region;
use super::axis::Axis;
use crate::compose::axes_where;

const COUNTER: Type = Type { dtype: DType::U32, len: 1 };

/// The new value of each old one.
type Renamed = FxHashMap<Value, Value>;

/// The loop's state is the first row of the next strip, and then the region's outputs.
pub fn as_loop(old: &Graph, region: &Region, axis: &Axis, rows: usize) -> Option<Graph> {
    let mut inputs: Vec<_> = region.values.iter().flat_map(|&value| old.nodes[value].operands.clone()).collect();
    inputs.retain(|&input| !region.contains[input] && !matches!(old.nodes[input].op, Op::Constant(_)));
    inputs.sort_unstable();
    inputs.dedup();
    // The loop takes the place of the region's last node, so earlier readers of its outputs move behind it.
    let last = *region.values.last()?;
    let moves_effect = (0..last).any(|value| region.follows[value] && old.nodes[value].op.has_effects());
    if moves_effect || inputs.iter().any(|&input| matches!(old.nodes[input].op, Op::Dequantize(_))) {
        return None;
    }
    let strips = Strips { old, region, axis };
    let (mut new, mut renamed) = (Graph { parameters: old.parameters.clone(), ..Graph::default() }, Renamed::default());
    let copy = |new: &mut Graph, renamed: &mut Renamed, value: Value| {
        let Node { op, operands, ty } = &old.nodes[value];
        let operands: Vec<_> = operands.iter().map(|operand| renamed[operand]).collect();
        renamed.insert(value, new.push(op.clone(), &operands, *ty));
        new.credit(old.origins.of(value));
    };
    let (before, after): (Vec<_>, Vec<_>) = (0..old.nodes.len()).partition(|&at| at < last && !region.follows[at]);
    before.into_iter().for_each(|value| copy(&mut new, &mut renamed, value));

    let mut operands = vec![new.push(Op::Constant(Scalar(0)), &[], COUNTER)];
    for &output in &region.outputs {
        let Node { op, ty, .. } = &old.nodes[output];
        operands.push(new.push(Op::Constant(reduction_of(op).identity(ty.dtype)), &[], *ty));
    }
    let state_len = operands.len();
    operands.extend(inputs.iter().map(|input| renamed[input]));

    let mut body = Graph::default();
    let parameters: Vec<_> = new.types(&operands).into_iter().map(|ty| body.parameter(ty)).collect();
    let mut condition = body.clone();
    condition.results = vec![condition.push(Op::Constant(Scalar((axis.len / rows) as u64)), &[], COUNTER)];
    let captured = inputs.iter().copied().zip(parameters[state_len..].iter().copied()).collect();
    body.results = strips.add(&mut body, &captured, &parameters[..state_len], rows)?;

    let types = new.types(&operands[..state_len]);
    let tuple = new.push(Op::While(Arc::new(While { condition, body, is_counted: true })), &operands, Type::TUPLE);
    let mut state: Vec<_> = (0..state_len).map(|at| new.push(Op::Result(at), &[tuple], types[at])).collect();
    if !axis.len.is_multiple_of(rows) {
        state = strips.add(&mut new, &renamed, &state, axis.len % rows)?;
    }
    renamed.extend(region.outputs.iter().copied().zip(state[1..].iter().copied()));
    after.into_iter().filter(|&value| !region.contains[value]).for_each(|value| copy(&mut new, &mut renamed, value));
    Some(Graph { results: old.results.iter().map(|result| renamed[result]).collect(), ..new })
}

/// How the totals of strips combine.
fn reduction_of(op: &Op) -> Reduction {
    if let Op::Reduce(reduction, _) = op { *reduction } else { Reduction::Sum }
}

struct Strips<'a> {
    old: &'a Graph,
    region: &'a Region,
    axis: &'a Axis,
}

impl Strips<'_> {
    /// Adds the work for a strip of so many rows, and gives the next state.
    fn add(&self, new: &mut Graph, inputs: &Renamed, state: &[Value], rows: usize) -> Option<Vec<Value>> {
        let (start, mut strips) = (state[0], Renamed::default());
        let moving = |stride: usize| DynamicAxis { stride, limit: self.axis.len - rows };
        for &value in &self.region.values {
            let (node, (layouts, axis)) = (&self.old.nodes[value], &self.axis.nodes[&value]);
            let mut layouts: Vec<_> = layouts.iter().map(|layout| layout.clone().narrowed(*axis, 0, rows, 1)).collect();
            let mut operands = Vec::new();
            for (&operand, layout) in node.operands.iter().zip(&mut layouts) {
                let (source, stride) = (&self.old.nodes[operand], layout.strides[*axis] as usize);
                let read = axes_where(layout, layout, true).coalesced();
                let ty = Type::new(source.ty.dtype, read.len());
                let dense = Layout::reducing(&layout.shape, |axis| layout.strides[axis] == 0);
                let (strip, strip_layout) = match source.op {
                    _ if self.region.contains[operand] => (strips[&operand], self.in_strip(operand, layout, rows)?),
                    Op::Constant(_) => (new.push(source.op.clone(), &[], ty), dense),
                    _ if stride == 0 => (inputs[&operand], layout.clone()),
                    _ => {
                        let axes = vec![(moving(stride), Layout::uniform(&read.shape, 0))];
                        let slice = Op::Gather(Box::new(Gather { layout: read, axes }));
                        (new.push(slice, &[inputs[&operand], start], ty), dense)
                    }
                };
                operands.push(strip);
                *layout = strip_layout;
            }
            let own = self.in_strip(value, layouts.last()?, rows)?;
            let ty = Type::new(node.ty.dtype, own.distinct_len());
            let op = match &node.op {
                Op::View(_) => Op::View(layouts[0].coalesced()),
                Op::Reduce(reduction, _) => Op::Reduce(*reduction, own.coalesced()),
                Op::Contract(_) => {
                    let product = Contraction { lhs: layouts[0].clone(), rhs: layouts[1].clone(), out: own };
                    Op::Contract(Box::new(product.normalized()))
                }
                op => op.clone(),
            };
            strips.insert(value, new.push(op, &operands, ty));
            new.credit(self.old.origins.of(value));
        }

        let step = new.push(Op::Constant(Scalar(rows as u64)), &[], COUNTER);
        let mut next = vec![new.push(Op::Binary(Binary::Add), &[start, step], COUNTER)];
        for (output, &so_far) in self.region.outputs.iter().zip(&state[1..]) {
            let (Node { op, ty, .. }, stride) = (&self.old.nodes[*output], self.axis.strides[output]);
            next.push(if stride == 0 {
                new.push(Op::Binary(reduction_of(op).binary()), &[so_far, strips[output]], *ty)
            } else {
                let layout = Layout::contiguous(&self.axis.shape_in(ty.len, stride)).narrowed(1, 0, rows, 1);
                let place = Place { layout: layout.coalesced(), axes: vec![moving(stride)] };
                new.push(Op::Place(Box::new(place)), &[so_far, strips[output], start], *ty)
            });
        }
        Some(next)
    }

    /// A layout on the first rows of a value, as one on a strip that has only those.
    fn in_strip(&self, value: Value, layout: &Layout, rows: usize) -> Option<Layout> {
        let stride = self.axis.strides[&value];
        if stride == 0 {
            return Some(layout.clone());
        }
        let shape = self.axis.shape_in(self.old.nodes[value].ty.len, stride);
        layout.through(&Layout { shape: shape[..].into(), ..Layout::contiguous(&[shape[0], rows, stride]) })
    }
}
