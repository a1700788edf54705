//! Where one graph's values are, and when each is last needed.

use std::ops::Range;

use excubecl_ir::{Graph, Op, Slot, Type, Value};
use rustc_hash::FxHashSet;

use crate::fuse::Unit;

#[derive(Clone, Copy)]
pub struct Binding {
    pub slot: Slot,
    pub is_owned: bool,
}

impl Binding {
    pub fn borrowed(self) -> Binding {
        Binding { is_owned: false, ..self }
    }
}

struct Buffer {
    ty: Type,
    binding: Option<Binding>,
    last_reader: Option<usize>,
}

pub struct Scope<'a> {
    pub graph: &'a Graph,
    buffers: Vec<Buffer>,
    /// A tuple node has one for each result. A parameter or a result may be named by several nodes.
    buffers_of: Vec<Range<usize>>,
    unit: usize,
}

pub fn reads(graph: &Graph, unit: &Unit) -> Vec<Value> {
    match unit {
        Unit::Launch(launch) => launch.inputs.iter().copied().chain(launch.overwrites).collect(),
        Unit::Control(value) => graph.nodes[*value].operands.to_vec(),
    }
}

impl<'a> Scope<'a> {
    pub fn new(graph: &'a Graph, parameters: &[Binding], units: &[Unit]) -> Self {
        let bound = |(&ty, &binding)| Buffer { ty, binding: Some(binding), last_reader: None };
        let mut buffers: Vec<_> = graph.parameters.iter().zip(parameters).map(bound).collect();
        let mut buffers_of: Vec<Range<usize>> = Vec::with_capacity(graph.nodes.len());
        for node in &graph.nodes {
            let (start, count) = match node.op {
                Op::Parameter(index) => (index, 1),
                Op::Result(index) => (buffers_of[node.operands[0]].start + index, 1),
                _ => {
                    let types = graph.tuple_types(node).unwrap_or_else(|| vec![node.ty]);
                    buffers.extend(types.iter().map(|&ty| Buffer { ty, binding: None, last_reader: None }));
                    (buffers.len() - types.len(), types.len())
                }
            };
            buffers_of.push(start..start + count);
        }
        let readers = units.iter().map(|unit| reads(graph, unit)).chain([graph.results.clone()]);
        for (unit, values) in readers.enumerate() {
            values.into_iter().for_each(|value| buffers[buffers_of[value].start].last_reader = Some(unit));
        }
        Scope { graph, buffers, buffers_of, unit: 0 }
    }

    pub fn unread_parameters(&self) -> Vec<Slot> {
        let unread = self.buffers.iter().filter(|buffer| buffer.last_reader.is_none());
        unread
            .filter_map(|buffer| buffer.binding)
            .filter(|binding| binding.is_owned)
            .map(|binding| binding.slot)
            .collect()
    }

    pub fn start_unit(&mut self, unit: usize) {
        self.unit = unit;
    }

    /// Of the values that the unit touched, the owned slots that nothing later reads.
    pub fn finish_unit(&mut self, touched: impl Iterator<Item = Value>) -> Vec<Slot> {
        let mut finished = Vec::new();
        for buffer in touched.flat_map(|value| self.buffers_of[value].clone()) {
            let Buffer { binding, last_reader, .. } = &mut self.buffers[buffer];
            if let Some(binding) =
                binding.as_mut().filter(|binding| binding.is_owned && *last_reader <= Some(self.unit))
            {
                finished.push(binding.slot);
                binding.is_owned = false;
            }
        }
        finished
    }

    pub fn is_bound(&self, value: Value) -> bool {
        self.buffers[self.buffers_of[value].start].binding.is_some()
    }

    /// The value's slots, made now if it has none.
    pub fn bind(&mut self, value: Value, mut new_slot: impl FnMut(Type) -> Binding) -> Vec<Slot> {
        let buffers = self.buffers[self.buffers_of[value].clone()].iter_mut();
        buffers.map(|Buffer { ty, binding, .. }| binding.get_or_insert_with(|| new_slot(*ty)).slot).collect()
    }

    pub fn borrow_or_own(&self, values: &[Value]) -> Vec<Binding> {
        let binding = |&value: &Value| self.buffers[self.buffers_of[value].start].binding;
        values.iter().map(|value| binding(value).expect("a value is stored before it is read")).collect()
    }

    /// Gives up to this unit the values that it reads last, unless it also needs them as `kept`.
    pub fn take(&mut self, values: &[Value], kept: &[Value]) -> Vec<Binding> {
        let kept: FxHashSet<_> = kept.iter().map(|&value| self.buffers_of[value].start).collect();
        let mut bindings = self.borrow_or_own(values);
        for (taken, &value) in bindings.iter_mut().zip(values) {
            let buffer = self.buffers_of[value].start;
            taken.is_owned &= self.buffers[buffer].last_reader == Some(self.unit) && !kept.contains(&buffer);
            if taken.is_owned {
                self.buffers[buffer].binding = Some(taken.borrowed());
            }
        }
        bindings
    }
}
