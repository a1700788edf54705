//! Parameters, loops, branches, callbacks, and folds with a traced function.

use std::cell::RefCell;
use std::ops::Range;

use excubecl_ir::{Callback, DType, Reduction, TensorType};

use super::placement::RegionId;
use super::value::Value;
use super::{Lowering, elementwise, reduction, window};
use crate::Tensor;
use crate::trace::{TraceOp, ValueId};

/// An elementwise fold takes this many elements in one kernel, so a window of 3 x 3 needs no loop.
const STEPS_PER_TRIP: usize = 16;

/// What one lowering of the function, or of a loop's or fold's body, shares with its branches.
pub struct Frame<'b> {
    parameters: Vec<Value<'b>>,
    /// Whether each scalar of the trace stands for a vector of them.
    pub is_batched: bool,
    memos: RefCell<Vec<Memo<'b>>>,
}

/// Lets several branches ask for a callback that must run at most once. It passes through each of them.
#[derive(Clone)]
struct Memo<'b> {
    node: usize,
    /// Whether it has run, and then its results, or zeros.
    state: Vec<Value<'b>>,
}

impl<'b> Frame<'b> {
    pub fn new(parameters: Vec<Value<'b>>, is_batched: bool) -> Frame<'b> {
        Frame { parameters, is_batched, memos: RefCell::default() }
    }
}

fn parts<'b>(values: &[Value<'b>]) -> Vec<Tensor<'b>> {
    values.iter().flat_map(|value| value.parts()).collect()
}

/// Takes as many parts as `like` has, and groups them as it does.
fn regroup<'b>(parts: &mut impl Iterator<Item = Tensor<'b>>, like: &[Value<'b>]) -> Vec<Value<'b>> {
    like.iter().map_while(|like| Value::from_parts(parts, like.is_complex())).collect()
}

fn conform<'b>(values: &[Value<'b>], types: &[TensorType]) -> Vec<Value<'b>> {
    values.iter().zip(types).map(|(value, ty)| value.convert(ty).broadcast(&ty.shape)).collect()
}

impl<'b> Lowering<'b> {
    /// The node's results, or `None` if it is not one of this module's.
    pub(super) fn control(&self, index: usize, operands: &[Value<'b>], frame: &Frame<'b>) -> Option<Vec<Value<'b>>> {
        let (node, region) = (&self.trace.nodes[index], self.placement.first_region[index]);
        let types = &node.results[..];
        let call = |id: usize, name: &str, results: &[TensorType]| {
            let callback = Callback { id, name: name.into(), results: results.into() };
            let stored =
                self.builder.callback(callback, &operands.iter().map(|value| value.pack()).collect::<Vec<_>>());
            stored.into_iter().zip(results).map(|(stored, ty)| Value::unpack(stored, ty)).collect::<Vec<_>>()
        };
        Some(match (&node.op, operands, types) {
            (TraceOp::Parameter(position), [], [ty]) => {
                let shaped = |value: &Value<'b>| if frame.is_batched { *value } else { value.reshape(&ty.shape) };
                frame.parameters.get(*position).map(|value| shaped(value).convert(ty)).into_iter().collect()
            }
            (TraceOp::While(condition, next), _, _) => {
                let body = |region, results, state| self.region(region, results, &Frame::new(state, false));
                self.repeat(
                    &conform(operands, types),
                    |state| self.first(&body(region, std::slice::from_ref(condition), state)).predicate(),
                    |state| conform(&body(region + 1, next, state), types),
                )
            }
            (TraceOp::Cond(then, otherwise), &[predicate], _) if frame.is_batched => {
                let pairs = self.region(region, then, frame).into_iter().zip(self.region(region + 1, otherwise, frame));
                let select = |((a, b), ty): ((Value<'b>, Value<'b>), _)| {
                    elementwise::select(predicate, a.convert(ty), b.convert(ty))
                };
                pairs.zip(types).map(select).collect()
            }
            (TraceOp::Cond(then, otherwise), &[predicate], _) => {
                let arm = |region, results| conform(&self.region(region, results, frame), types);
                self.branch(predicate, &|| arm(region, then), &|| arm(region + 1, otherwise), types, frame)
            }
            (TraceOp::Call(id, name), _, _) => call(*id, name, types),
            (TraceOp::Show(id, name), _, _) => {
                call(*id, name, &[]);
                conform(operands, types)
            }
            (TraceOp::After, _, _) => conform(operands, types),
            (TraceOp::Fold(axes, result), &[a, initial], [ty]) => {
                self.fold(a.convert(ty), initial.convert(ty), axes, (region, *result), ty).into_iter().collect()
            }
            (TraceOp::WindowFold(axes, result), &[a, initial], [ty]) => {
                let (windows, inside) = window::windows(a.convert(ty), initial.convert(ty), axes);
                // Otherwise the body's first op would be blamed for a window that does not fit.
                self.builder.check().ok()?;
                self.fold(windows, initial.convert(ty), &inside, (region, *result), ty).into_iter().collect()
            }
            _ => return None,
        })
    }

    /// Runs `lower` with a fresh memo for each of the nodes.
    pub(super) fn remembering<T>(&self, nodes: &[usize], frame: &Frame<'b>, lower: impl FnOnce() -> T) -> T {
        let fresh = |&node: &usize| {
            let results = self.trace.nodes[node].results.iter().map(|ty| Value::zeros(self.builder, ty));
            Memo { node, state: std::iter::once(self.flag(false)).chain(results).collect() }
        };
        let outer_count = frame.memos.borrow().len();
        frame.memos.borrow_mut().extend(nodes.iter().map(fresh));
        let result = lower();
        frame.memos.borrow_mut().truncate(outer_count);
        result
    }

    /// Lowers a node that a branch asks for. One that calls back runs only if no earlier branch ran it.
    pub(super) fn deferred_node(&self, index: usize, operands: &[Value<'b>], frame: &Frame<'b>) -> Vec<Value<'b>> {
        let compute = || self.node(index, operands, frame);
        let Some(at) = frame.memos.borrow().iter().position(|memo| memo.node == index) else { return compute() };
        let state = frame.memos.borrow()[at].state.clone();
        let results = match state.split_first() {
            Some((has_run, kept)) if has_run.re.as_constant().is_none() => {
                self.branch(*has_run, &|| kept.into(), &compute, &self.trace.nodes[index].results, frame)
            }
            _ => compute(),
        };
        frame.memos.borrow_mut()[at].state = [&[self.flag(true)], &results[..]].concat();
        results
    }

    fn flag(&self, is_set: bool) -> Value<'b> {
        self.builder.full(f64::from(u8::from(is_set)), DType::U8, &[]).into()
    }

    /// A body's one result, or a placeholder after an error.
    fn first(&self, results: &[Value<'b>]) -> Value<'b> {
        results.first().copied().unwrap_or_else(|| self.builder.fail("a body has no result").into())
    }

    fn branch(
        &self,
        predicate: Value<'b>,
        then: &dyn Fn() -> Vec<Value<'b>>,
        otherwise: &dyn Fn() -> Vec<Value<'b>>,
        types: &[TensorType],
        frame: &Frame<'b>,
    ) -> Vec<Value<'b>> {
        let mut memos = frame.memos.borrow().clone();
        let arm = |lower: &dyn Fn() -> Vec<Value<'b>>| {
            frame.memos.replace(memos.clone());
            let outer_count = self.asked_for.borrow().len();
            let mut results = parts(&lower());
            let forgotten = self.asked_for.borrow_mut().split_off(outer_count);
            forgotten.into_iter().flat_map(|index| self.slots(index)).for_each(|slot| slot.set(None));
            results.extend(frame.memos.borrow().iter().flat_map(|memo| parts(&memo.state)));
            results
        };
        let merged = &mut self.builder.cond(predicate.predicate(), || arm(then), || arm(otherwise)).into_iter();
        let results = types.iter().map_while(|ty| Value::from_parts(merged, ty.complex)).collect();
        memos.iter_mut().for_each(|memo| memo.state = regroup(merged, &memo.state));
        frame.memos.replace(memos);
        results
    }

    fn repeat(
        &self,
        initial: &[Value<'b>],
        condition: impl FnOnce(Vec<Value<'b>>) -> Tensor<'b>,
        body: impl FnOnce(Vec<Value<'b>>) -> Vec<Value<'b>>,
    ) -> Vec<Value<'b>> {
        let state = |parts: &[Tensor<'b>]| regroup(&mut parts.iter().copied(), initial);
        state(&self.builder.while_loop(&parts(initial), |now| condition(state(now)), |now| parts(&body(state(now)))))
    }

    /// Passes a value through `step`, with each index below `count`.
    fn count_up(
        &self,
        count: usize,
        initial: Value<'b>,
        step: impl FnOnce(Tensor<'b>, Value<'b>) -> Value<'b>,
    ) -> Value<'b> {
        let zero = self.builder.full(0.0, reduction::index_type(count), &[]);
        let next = |state: Vec<Value<'b>>| vec![(state[0].re + 1.0).into(), step(state[0].re, state[1])];
        self.repeat(&[zero.into(), initial], |state| state[0].re.less(count as f64), next)[1]
    }

    /// Combines the elements along `axes` in order, with the body given as its region and result.
    fn fold(
        &self,
        a: Value<'b>,
        initial: Value<'b>,
        axes: &[usize],
        (region, result): (RegionId, ValueId),
        ty: &TensorType,
    ) -> Option<Value<'b>> {
        if a.re.is_empty() {
            return Some(initial.broadcast(&ty.shape));
        }
        let is_batched = self.is_batchable(region);
        if let Some(reduction) = self.as_reduction(result, ty).filter(|_| is_batched) {
            let identity = self.builder.constant(reduction.identity(ty.dtype), ty.dtype, &[]);
            let terms = self.first(&self.region(region, &[result], &Frame::new(vec![a, identity.into()], true)));
            let reduced = reduction::reduce(reduction, terms.convert(ty).broadcast(&a.shape()), axes)?;
            return elementwise::binary(reduction.binary(), reduced.reshape(&ty.shape), initial);
        }
        let (rows, [len, width]) = reduction::as_rows(a, axes)?;
        let step = |accumulator: Value<'b>, elements: Value<'b>| {
            let shape = accumulator.shape();
            let frame = Frame::new(vec![elements.reshape(&shape), accumulator], is_batched);
            self.first(&self.region(region, &[result], &frame)).convert(ty).broadcast(&shape)
        };
        let block = |row: Tensor<'b>, column, lengths: [usize; 2]| {
            rows.map(|part| part.dynamic_slice(&[row, column], &lengths, &[1, 1]))
        };
        let folded = if is_batched {
            let steps = |accumulator, block: Value<'b>, rows: Range<usize>| {
                rows.map(|row| block.map(|part| part.slice_axis(0, row, 1))).fold(accumulator, step)
            };
            let (trips, mut accumulator) = (len / STEPS_PER_TRIP, initial.broadcast(&[width]));
            if trips > 0 {
                accumulator = self.count_up(trips, accumulator, |trip, accumulator| {
                    let row = trip.cast(reduction::index_type(len)) * STEPS_PER_TRIP as f64;
                    steps(accumulator, block(row, row.full_like(0.0), [STEPS_PER_TRIP, width]), 0..STEPS_PER_TRIP)
                });
            }
            steps(accumulator, rows, trips * STEPS_PER_TRIP..len)
        } else {
            self.count_up(width, initial.broadcast(&[width]), |column, results| {
                let result = self.count_up(len, initial, |row, so_far| step(so_far, block(row, column, [1, 1])));
                Value::map_all(&[results, result.reshape(&[1])], |parts| parts[0].place(&[column], parts[1]))
            })
        };
        Some(folded.reshape(&ty.shape))
    }

    /// The reduction that a fold is, if its body only combines the accumulator with a term of the element.
    fn as_reduction(&self, result: ValueId, ty: &TensorType) -> Option<Reduction> {
        let (nodes, producers) = (&self.trace.nodes, &self.placement.producers);
        let last = &nodes[producers[result]];
        let accumulator =
            *last.operands.iter().find(|&&value| matches!(nodes[producers[value]].op, TraceOp::Parameter(1)))?;
        let since = &nodes[producers[accumulator]..=producers[result]];
        let reads = since.iter().flat_map(|node| node.operands.iter().chain(node.op.bodies().flatten()));
        let is_read_once = reads.filter(|&&value| value == accumulator).count() == 1;
        let TraceOp::Binary(op) = last.op else { return None };
        let keeps_type = (last.results[0].dtype, last.results[0].complex) == (ty.dtype, ty.complex);
        Reduction::ALL.iter().copied().find(|reduction| reduction.binary() == op && is_read_once && keeps_type)
    }

    /// Whether a region only does elementwise work on scalars.
    fn is_batchable(&self, region: RegionId) -> bool {
        self.placement.regions[region].nodes.iter().all(|&index| {
            let (node, first) = (&self.trace.nodes[index], self.placement.first_region[index]);
            let is_plain = match node.op {
                TraceOp::Cond(..) => self.is_batchable(first) && self.is_batchable(first + 1),
                TraceOp::Parameter(_) => true,
                ref op => elementwise::is_elementwise(op),
            };
            is_plain && node.results.iter().all(|ty| ty.shape.is_empty())
        }) && self.placement.regions[region].is_pure()
    }
}
