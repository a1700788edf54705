//! Turns a finished group into a kernel.

use excubecl_ir::{
    Access, Body, DynamicAxis, Fused, Instruction, Kernel, Lane, Layout, Lookup, Op, Product, Register, Role, Store,
    Value, coalesce_together,
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::widen::Code;
use super::{Fuser, Group, Launch, Member, MemberId, Output, Source, Unit};
use crate::order::overwritten;

struct Emitter<'a> {
    fuser: &'a Fuser<'a>,
    code: Code,
    inputs: Vec<Value>,
    registers: FxHashMap<MemberId, Register>,
}

impl Fuser<'_> {
    pub(super) fn emit(&self, group: &Group) -> Unit {
        let graph = self.graph;
        let boundary = group.boundary.reason().into();
        let Some(value) = group.whole else { return Unit::Launch(Box::new(self.emit_fused(group))) };
        let node = &graph.nodes[value];
        let body = match &node.op {
            Op::Attention(attention) => Body::Attention(attention.clone()),
            Op::Routine(routine) => Body::Routine((**routine).clone()),
            _ => return Unit::Control(value),
        };
        let overwrites = overwritten(node);
        let inputs = node.operands[usize::from(overwrites.is_some())..].to_vec();
        let kernel =
            Kernel { inputs: graph.types(&inputs), outputs: graph.tuple_types(node).unwrap_or(vec![node.ty]), body };
        Unit::Launch(Box::new(Launch {
            kernel,
            inputs,
            outputs: vec![value],
            overwrites,
            computed: vec![value],
            boundary,
        }))
    }

    fn emit_fused(&self, group: &Group) -> Launch {
        let nodes = &self.graph.nodes;
        let inputs = group.product.iter().flat_map(|&([left, right], ..)| [left, self.stored_form(right)]).collect();
        let mut emitter = Emitter { fuser: self, code: Code::default(), inputs, registers: FxHashMap::default() };
        let is_work = |&member: &MemberId| {
            let Member { source, value, .. } = &self.members[member];
            matches!(source, Source::Computed(_)) && !nodes[*value].operands.is_empty()
        };
        let mut work: Vec<_> = group.members.iter().copied().filter(is_work).collect();
        work.sort_by_key(|&member| self.members[member].value);
        for &member in &work {
            emitter.register(member);
        }
        let mut outputs = Vec::new();
        let stores =
            group.outputs.iter().map(|output| emitter.store(output, index_of(&mut outputs, output.value))).collect();

        let Emitter { code, inputs, .. } = emitter;
        let fused = arrange(code.instructions, stores, group.rows());
        let body = match &group.product {
            None => Body::Fused(fused),
            Some(([_, right], contraction, lane)) => {
                let product = Box::new(Product {
                    lhs: contraction.lhs.clone(),
                    rhs: contraction.rhs.clone(),
                    ranks: [Role::Batch, Role::Row, Role::Column].map(|role| contraction.axes(role).count()),
                    lane: *lane,
                    epilogue: fused,
                });
                match nodes[*right].op {
                    Op::Dequantize(matrix) => Body::QuantizedProduct(product, matrix),
                    _ => Body::Product(product),
                }
            }
        };
        let mut computed: Vec<_> =
            work.iter().map(|&member| self.members[member].value).chain(outputs.clone()).collect();
        computed.sort_unstable();
        computed.dedup();
        Launch {
            kernel: Kernel { inputs: self.graph.types(&inputs), outputs: self.graph.types(&outputs), body },
            inputs,
            outputs,
            overwrites: self.updated(group).map(|value| nodes[value].operands[0]),
            computed,
            boundary: group.boundary.reason().into(),
        }
    }
}

fn index_of(values: &mut Vec<Value>, value: Value) -> usize {
    values.iter().position(|&known| known == value).unwrap_or_else(|| {
        values.push(value);
        values.len() - 1
    })
}

impl Emitter<'_> {
    /// Members with operands are emitted in the graph's order, so this goes at most one level deep.
    fn register(&mut self, mut id: MemberId) -> Register {
        let (members, nodes) = (&self.fuser.members, &self.fuser.graph.nodes);
        while let Source::Same(other) = members[id].source {
            id = other;
        }
        if let Some(&register) = self.registers.get(&id) {
            return register;
        }
        let member = &members[id];
        let node = &nodes[member.value];
        let (dtype, lane) = (node.ty.dtype, node.ty.dtype.lane());
        let register = match (&member.source, &node.op) {
            (Source::Computed(_), Op::Constant(scalar)) => self.code.push(Instruction::Constant(*scalar), lane),
            (Source::Computed(_), Op::Iota) => {
                let counter = if u32::try_from(node.ty.len).is_ok() { Lane::U32 } else { Lane::U64 };
                let position = self.code.push(Instruction::Position(member.layout.clone()), counter);
                self.code.cast(position, counter.dtype(), dtype)
            }
            (Source::Computed(_), Op::Contract(_)) => {
                let product = self.code.push(Instruction::Product, lane);
                self.code.settle(product, dtype)
            }
            (Source::Computed(operands), Op::Gather(gather)) => {
                let indices = operands[1..].iter().map(|&index| &members[index]).zip(&gather.axes);
                let lookups =
                    indices.map(|(index, (axis, _))| self.lookup(index.value, index.layout.clone(), *axis)).collect();
                self.load(&members[operands[0]], lookups, lane)
            }
            (Source::Computed(operands), op) => {
                let operands: SmallVec<[_; 3]> = operands.iter().map(|&operand| self.register(operand)).collect();
                self.code.apply(op, &operands, nodes[node.operands[0]].ty.dtype, dtype)
            }
            _ => self.load(member, Vec::new(), lane),
        };
        self.registers.insert(id, register);
        register
    }

    fn load(&mut self, member: &Member, lookups: Vec<Lookup>, lane: Lane) -> Register {
        let access =
            Access { operand: index_of(&mut self.inputs, member.value), layout: member.layout.clone(), lookups };
        self.code.push(Instruction::Load(access), lane)
    }

    fn lookup(&mut self, indices: Value, layout: Layout, axis: DynamicAxis) -> Lookup {
        Lookup { input: index_of(&mut self.inputs, indices), layout, axis }
    }

    fn store(&mut self, output: &Output, operand: usize) -> Store {
        let node = &self.fuser.graph.nodes[output.value];
        let layout = self.fuser.members[output.place].layout.clone();
        let mut lookups = Vec::new();
        if let Op::Place(place) = &node.op {
            let starts = node.operands[2..].iter().zip(&place.axes);
            lookups.extend(starts.map(|(&start, &axis)| self.lookup(start, Layout::uniform(&layout.shape, 0), axis)));
        }
        Store { value: self.register(output.member), access: Access { operand, layout, lookups } }
    }
}

/// Gives the kernel as few axes as it can have, in the order that suits its memory. A GPU keeps that order; the CPU
/// starts from it, and also weighs the width of its vectors.
fn arrange(instructions: Vec<(Instruction, Lane)>, stores: Vec<Store>, mut rows: Layout) -> Fused {
    let is_reduced = |rows: &Layout| rows.strides.iter().map(|&stride| stride == 0).collect();
    let mut fused = Fused { shape: rows.shape.clone(), reduced: is_reduced(&rows), instructions, stores };
    let innermost =
        fastest_axis(&fused).filter(|&axis| fused.row_len() > 1 && !fused.reduced[axis] && !fused.revisits_rows());

    let rank = fused.shape.len();
    let mut layouts = fused.layouts_mut();
    layouts.push(&mut rows);
    if let Some(innermost) = innermost {
        let order = (0..rank).filter(|&axis| axis != innermost).chain([innermost]);
        layouts.iter_mut().for_each(|layout| **layout = layout.select(order.clone()));
    }
    coalesce_together(&mut layouts, |_| true);
    Fused { shape: rows.shape.clone(), reduced: is_reduced(&rows), ..fused }
}

/// The axis along which the largest loads take their smallest steps. Of equals, the longest.
fn fastest_axis(fused: &Fused) -> Option<usize> {
    let largest = fused.loads().map(|access| &access.layout).max_by_key(|layout| layout.distinct_len())?;
    let moving = (0..largest.rank()).filter(|&axis| largest.strides[axis] != 0);
    moving.min_by_key(|&axis| (largest.strides[axis].abs(), std::cmp::Reverse(fused.shape[axis])))
}
