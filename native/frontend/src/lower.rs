//! Turns a [`Trace`] into a graph of primitives, region by region.
//!
//! It recurses only into loops and branches, whose depth is limited, and takes time linear in the trace.

mod complex;
mod control;
mod elementwise;
mod fourier;
mod linear_algebra;
mod ops;
mod placement;
mod reduction;
mod sliding;
mod value;
mod window;

use std::cell::{Cell, OnceCell, RefCell};

use excubecl_ir::{Binary, DType, Function, Reduction, TensorType};

use crate::trace::{Trace, TraceNode, TraceOp, ValueId};
use crate::{Builder, Error};
use control::Frame;
use placement::{Placement, ROOT, RegionId};
use value::Value;

/// The largest tensor that a trace may name: 512 GiB.
pub const MAX_TENSOR_BYTES: usize = 1 << 39;

/// How many times over a trace may be lowered, as folds repeat their bodies, and branches the loops and
/// callbacks that they share.
const MAX_REPEATS: usize = 64;

/// The function that a trace stands for, with the indices of the trace's nodes as its origins.
///
/// The error names the op at fault, with its types and shapes.
pub fn lower(trace: &Trace) -> Result<Function, Error> {
    if let Some(input) = trace.inputs.iter().find(|input| is_too_large(input)) {
        return Err(Error(format!("an argument of type {input} {}", too_large())));
    }
    let (builder, placement) = (Builder::new(), Placement::new(trace)?);
    let lowering = Lowering {
        trace,
        values: vec![Cell::new(None); placement.producers.len()],
        placement,
        builder: &builder,
        asked_for: RefCell::default(),
        budget: Cell::new(trace.nodes.len() * MAX_REPEATS),
        error: OnceCell::new(),
    };
    let parameter = |(index, input): (usize, &TensorType)| match trace.quantized.get(&index) {
        Some(&matrix) => Value::unpack(builder.quantized_parameter(matrix).cast(input.dtype), input),
        None => Value::unpack(builder.parameter(input.dtype, &[input.flat().len]), input),
    };
    let frame = Frame::new(trace.inputs.iter().enumerate().map(parameter).collect(), false);
    let results = lowering.region(ROOT, &trace.results, &frame);
    if let Some(error) = lowering.error.into_inner() {
        return Err(error);
    }
    let function = builder.finish(&results.iter().map(|result| result.pack()).collect::<Vec<_>>())?;
    let outputs = results.iter().map(|result| result.tensor_type()).collect();
    let stored =
        |(index, words)| if trace.quantized.contains_key(&index) { words } else { trace.inputs[index].clone() };
    Ok(Function {
        inputs: function.inputs.into_iter().enumerate().map(stored).collect(),
        outputs,
        graph: function.graph,
    })
}

fn is_too_large(ty: &TensorType) -> bool {
    ty.flat().size() > MAX_TENSOR_BYTES
}

fn too_large() -> String {
    format!("is too large: a tensor may take at most {} GiB", MAX_TENSOR_BYTES >> 30)
}

struct Lowering<'b> {
    trace: &'b Trace,
    placement: Placement,
    builder: &'b Builder,
    values: Vec<Cell<Option<Value<'b>>>>,
    /// The deferred nodes that the open branches have lowered. Leaving a branch forgets its own.
    asked_for: RefCell<Vec<usize>>,
    /// How many more nodes may be lowered.
    budget: Cell<usize>,
    error: OnceCell<Error>,
}

impl<'b> Lowering<'b> {
    /// Lowers a region's nodes, and gives the values of its results. After an error it gives none.
    fn region(&self, id: RegionId, results: &[ValueId], frame: &Frame<'b>) -> Vec<Value<'b>> {
        let region = &self.placement.regions[id];
        self.remembering(&region.deferred_callbacks, frame, || {
            for &index in &region.nodes {
                let operands = self.ask_for(&self.trace.nodes[index].operands, frame)?;
                self.define(index, self.node(index, &operands, frame))?;
            }
            self.ask_for(results, frame)
        })
        .unwrap_or_default()
    }

    /// The values, after lowering any deferred nodes that they wait on.
    fn ask_for(&self, values: &[ValueId], frame: &Frame<'b>) -> Option<Vec<Value<'b>>> {
        let known =
            |values: &[ValueId]| values.iter().map(|&value| self.values[value].get()).collect::<Option<Vec<_>>>();
        let is_missing = |value: &&ValueId| self.values[**value].get().is_none();
        let mut wanted: Vec<ValueId> = values.iter().rev().filter(is_missing).copied().collect();
        while let Some(value) = wanted.pop() {
            let index = self.placement.producers[value];
            let operands = &self.trace.nodes[index].operands;
            match known(operands) {
                _ if !is_missing(&&value) => {}
                Some(operands) => {
                    self.define(index, self.deferred_node(index, &operands, frame))?;
                    self.asked_for.borrow_mut().push(index);
                }
                None => wanted.extend([&value].into_iter().chain(operands.iter().rev().filter(is_missing))),
            }
        }
        known(values)
    }

    fn slots(&self, index: usize) -> &[Cell<Option<Value<'b>>>] {
        &self.values[self.placement.first_value[index]..][..self.trace.nodes[index].results.len()]
    }

    /// Keeps a node's results, or the first error.
    fn define(&self, index: usize, results: Vec<Value<'b>>) -> Option<()> {
        let node = &self.trace.nodes[index];
        if results.len() != node.results.len() {
            self.builder.fail(match self.operand_types(node).any(|ty| ty.complex) {
                true => "it does not take complex numbers. Apply it to their Nx.abs/1 or Nx.real/1",
                false => "the operands or results do not fit it",
            });
        }
        match self.budget.get().checked_sub(1) {
            Some(budget) => self.budget.set(budget),
            None => drop(self.builder.fail("too many branches share it")),
        }
        if let Err(Error(cause)) = self.builder.check() {
            self.error.get_or_init(|| Error(format!("{}: {cause}", self.describe(node))));
            return None;
        }
        self.builder.credit(index);
        self.slots(index).iter().zip(results).for_each(|(slot, result)| slot.set(Some(result)));
        Some(())
    }

    fn node(&self, index: usize, operands: &[Value<'b>], frame: &Frame<'b>) -> Vec<Value<'b>> {
        let node = &self.trace.nodes[index];
        if node.results.iter().any(is_too_large) {
            self.builder.fail(format!("the result {}", too_large()));
            return vec![];
        }
        if let Some(results) = self.control(index, operands, frame) {
            return results;
        }
        if node.results.iter().all(|ty| ty.flat().len == 0) {
            return node.results.iter().map(|ty| Value::zeros(self.builder, ty)).collect();
        }
        if let (true, [ty]) = (elementwise::is_elementwise(&node.op), &node.results[..]) {
            let mean = self.unrounded_sum(node).map(|sum| [sum, operands[1]]);
            let operands = mean.as_ref().map_or(operands, |operands| operands);
            let result = elementwise::lower(self.builder, &node.op, operands, ty).map(|result| result.convert(ty));
            let shaped = |result: Value<'b>| if frame.is_batched { result } else { result.broadcast(&ty.shape) };
            return result.map(shaped).into_iter().collect();
        }
        let results = ops::lower(self.builder, &node.op, operands, &node.results).unwrap_or_default();
        results.into_iter().zip(&node.results).map(|(result, ty)| result.convert(ty).reshape(&ty.shape)).collect()
    }

    /// The dividend in f32, if the node is the mean of narrow floats: a sum over a count. The sum may overflow a type
    /// that holds the mean.
    fn unrounded_sum(&self, node: &TraceNode) -> Option<Value<'b>> {
        let (TraceOp::Binary(Binary::Divide), &[dividend, _]) = (&node.op, &node.operands[..]) else { return None };
        let (sum, count) = (&self.trace.nodes[self.placement.producers[dividend]], self.operand_types(node).last()?);
        let is_mean = matches!(sum.op, TraceOp::Reduce(Reduction::Sum, _) | TraceOp::Window(Reduction::Sum, _))
            && sum.results[0].dtype.is_narrow_float()
            && sum.results[0].flat().len > 0
            && !count.dtype.is_float()
            && count.shape.is_empty();
        let terms = self.values[*sum.operands.first().filter(|_| is_mean)?].get()?;
        let wide = TensorType::real(DType::F32, &sum.results[0].shape);
        Some(ops::lower(self.builder, &sum.op, &[terms], std::slice::from_ref(&wide))?.pop()?.reshape(&wide.shape))
    }

    /// Such as `add(f32[2], s32[3]) -> f32[2]`.
    fn describe(&self, node: &TraceNode) -> String {
        format!("{}({}) -> {}", node.op.name(), list(self.operand_types(node)), list(node.results.iter()))
    }

    fn operand_types(&self, node: &TraceNode) -> impl ExactSizeIterator<Item = &TensorType> {
        node.operands.iter().map(|&value| {
            let producer = self.placement.producers[value];
            &self.trace.nodes[producer].results[value - self.placement.first_value[producer]]
        })
    }
}

/// The first few types.
fn list<'t>(types: impl ExactSizeIterator<Item = &'t TensorType>) -> String {
    const SHOWN: usize = 8;
    let rest = (types.len() > SHOWN).then(|| "..".to_string());
    types.take(SHOWN).map(TensorType::to_string).chain(rest).collect::<Vec<_>>().join(", ")
}
