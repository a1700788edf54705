//! Shaped tensors over a flat [`Graph`].
//!
//! No op fails or panics on the spot. The builder keeps the first fault and gives a placeholder, and
//! [`Builder::finish`] returns that fault. An op on or to an empty tensor adds no computing node.

mod contraction;
mod control;
mod elementwise;
mod indexing;
mod movement;
mod narrow_sums;
mod phases;

use std::cell::RefCell;
use std::sync::Arc;

use excubecl_ir::{
    Axis, DType, Dims, Function, Graph, Layout, Op, Quantized, Routine, Scalar, TensorType, Type, Value,
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub use contraction::{Conv, DotAxes};
pub use control::MAX_NESTING;
pub use elementwise::Operand;
pub use movement::{Padding, Window};

use crate::Error;

/// The verifier's bound on an iteration space.
const MAX_ELEMENTS: usize = 1 << 56;

/// Builds one [`Function`].
///
/// ```
/// use excubecl_frontend::Builder;
/// use excubecl_ir::{DType, Reduction, Unary};
///
/// let builder = Builder::new();
/// let x = builder.parameter(DType::F32, &[4, 8]);
/// let exponentials = (x - x.reduce_keeping(Reduction::Max, &[1])).unary(Unary::Exp);
/// let softmax = exponentials / exponentials.reduce_keeping(Reduction::Sum, &[1]);
/// assert!(builder.finish(&[softmax]).unwrap().graph.verify().is_ok());
/// ```
#[derive(Default)]
pub struct Builder {
    state: RefCell<State>,
}

/// A value with a shape. It may be read in the scope that made it, and in loops and branches inside that.
#[derive(Clone, Copy)]
pub struct Tensor<'b> {
    builder: &'b Builder,
    handle: usize,
}

struct State {
    inputs: Vec<TensorType>,
    handles: Vec<Handle>,
    /// The function's own scope, then each loop or branch that is open.
    scopes: Vec<Scope>,
    scopes_opened: usize,
    fault: Option<Error>,
}

struct Handle {
    source: Source,
    dtype: DType,
    shape: Dims,
}

#[derive(Clone, Copy)]
enum Source {
    /// Becomes a node wherever it is read, so that views and casts of it fold and loops do not carry it.
    Constant(Scalar),
    Node {
        depth: usize,
        scope: usize,
        value: Value,
    },
}

#[derive(Default)]
struct Scope {
    id: usize,
    graph: Graph,
    /// The values of the enclosing scope that the parameters stand for, in order.
    operands: Vec<Value>,
    /// From a value of the enclosing scope to the parameter node that stands for it.
    captures: FxHashMap<Value, Value>,
}

impl Default for State {
    fn default() -> State {
        State { inputs: vec![], handles: vec![], scopes: vec![Scope::default()], scopes_opened: 0, fault: None }
    }
}

impl State {
    fn scope(&mut self) -> &mut Scope {
        self.scopes.last_mut().expect("the function's own scope stays open")
    }

    /// The handle's value in the innermost scope, passed down through each scope between.
    fn resolve(&mut self, handle: usize) -> Value {
        let Handle { source, dtype, ref shape } = self.handles[handle];
        let ty = Type::new(dtype, element_count(shape));
        let constant = match source {
            Source::Node { depth, scope, value } if self.scopes.get(depth).is_some_and(|open| open.id == scope) => {
                return self.scopes[depth + 1..].iter_mut().fold(value, |outer, scope| scope.capture(outer, ty));
            }
            Source::Node { .. } => {
                self.fault.get_or_insert(Error::new("a value is read outside the loop or branch that made it"));
                Scalar(0)
            }
            Source::Constant(scalar) => scalar,
        };
        let op = if ty.len == 0 { Op::Literal(Arc::new([])) } else { Op::Constant(constant) };
        self.scope().graph.push(op, &[], ty)
    }
}

fn element_count(shape: &[usize]) -> usize {
    shape.iter().fold(1, |len, &size| len.saturating_mul(size))
}

/// Whether the axes are distinct, and each is below `rank`.
fn are_axes(axes: &[usize], rank: usize) -> bool {
    axes.iter().enumerate().all(|(at, axis)| *axis < rank && !axes[..at].contains(axis))
}

/// The axes below `rank` that are not among `axes`.
fn other_axes(axes: &[usize], rank: usize) -> Dims {
    (0..rank).filter(|axis| !axes.contains(axis)).collect()
}

impl Builder {
    pub fn new() -> Builder {
        Builder::default()
    }

    /// The function with these results, or the first fault.
    pub fn finish(&self, results: &[Tensor]) -> Result<Function, Error> {
        let outputs = results.iter().map(|result| result.tensor_type()).collect();
        let results = self.values(results).into_vec();
        self.check()?;
        let mut state = self.state.borrow_mut();
        let graph = Graph { results, ..std::mem::take(&mut state.scope().graph) };
        state.fault = Some(Error::new("the builder has finished"));
        Ok(Function { inputs: std::mem::take(&mut state.inputs), outputs, graph })
    }

    /// The first fault, if there has been one.
    pub fn check(&self) -> Result<(), Error> {
        self.state.borrow().fault.clone().map_or(Ok(()), Err)
    }

    /// Records a fault, unless there is one already, and gives a placeholder.
    pub fn fail(&self, message: impl Into<String>) -> Tensor<'_> {
        self.state.borrow_mut().fault.get_or_insert_with(|| Error::new(message));
        self.constant(Scalar(0), DType::F32, &[])
    }

    /// Gives an origin to the nodes that the open scope has gained since the last call.
    pub(crate) fn credit(&self, origin: usize) {
        self.state.borrow_mut().scope().graph.credit(origin.try_into().ok());
    }

    /// Adds an input after the last one. It may be called inside a loop or branch.
    pub fn parameter(&self, dtype: DType, shape: &[usize]) -> Tensor<'_> {
        let input = TensorType::real(dtype, shape);
        let mut state = self.state.borrow_mut();
        let value = state.scopes[0].graph.parameter(input.flat());
        state.inputs.push(input);
        drop(state);
        self.tensor(Source::Node { depth: 0, scope: 0, value }, dtype, shape)
    }

    /// Adds an input that holds the matrix's words, and gives the matrix.
    pub fn quantized_parameter(&self, matrix: Quantized) -> Tensor<'_> {
        if !matrix.is_valid() {
            let Quantized { bits, lines, depth, dtype, .. } = matrix;
            return self.fail(format!("a matrix of {lines} x {depth} {dtype} cannot be held in codes of {bits} bits"));
        }
        let shape = if matrix.is_depth_last { [matrix.lines, matrix.depth] } else { [matrix.depth, matrix.lines] };
        let words = self.parameter(DType::U32, &[matrix.stored().len]);
        self.push(Op::Dequantize(matrix), &[words], matrix.dtype, &shape)
    }

    pub fn constant(&self, scalar: Scalar, dtype: DType, shape: &[usize]) -> Tensor<'_> {
        self.tensor(Source::Constant(scalar), dtype, shape)
    }

    /// A constant, from a number that is cast to `dtype`.
    pub fn full(&self, value: f64, dtype: DType, shape: &[usize]) -> Tensor<'_> {
        self.constant(Scalar::from_float(value, dtype), dtype, shape)
    }

    /// Elements as they are stored in host memory.
    pub fn literal(&self, bytes: impl Into<Arc<[u8]>>, dtype: DType, shape: &[usize]) -> Tensor<'_> {
        let (bytes, ty) = (bytes.into(), Type::new(dtype, element_count(shape)));
        if bytes.len() != ty.size() {
            return self.fail(format!("{} bytes are not a {}", bytes.len(), TensorType::real(dtype, shape)));
        }
        // A `Scalar` would not keep the payload of a narrow NaN.
        match (ty.len == 1).then(|| Scalar::read(&bytes, dtype)) {
            Some(scalar) if !(dtype.is_narrow() && scalar.to_float(dtype.lane()).is_nan()) => {
                self.constant(scalar, dtype, shape)
            }
            _ => self.push(Op::Literal(bytes), &[], dtype, shape),
        }
    }

    /// Counts along `axis`, or with `None` through the whole tensor.
    pub fn iota(&self, dtype: DType, shape: &[usize], axis: Option<usize>) -> Tensor<'_> {
        match axis {
            None if element_count(shape) == 1 => self.full(0.0, dtype, shape),
            None => self.push(Op::Iota, &[], dtype, shape),
            Some(axis) if axis < shape.len() => self.iota(dtype, &[shape[axis]], None).broadcast_axes(shape, &[axis]),
            Some(axis) => self.fail(format!("iota: shape {shape:?} has no axis {axis}")),
        }
    }

    /// The routine's results, each reshaped to its entry of `shapes`. No operand may be empty.
    pub fn routine<const N: usize>(
        &self,
        routine: Routine,
        operands: &[Tensor],
        shapes: [&[usize]; N],
    ) -> [Tensor<'_>; N] {
        let types: Vec<_> = operands.iter().map(|operand| Type::new(operand.dtype(), operand.len())).collect();
        let Some(results) = routine.results(&types).filter(|results| results.len() == N) else {
            let cause = match routine {
                Routine::Sort { axis: Axis { len, .. }, .. } if i32::try_from(len).is_err() => {
                    format!("cannot sort an axis of {len} elements: the most is {}, as indices are s32", i32::MAX)
                }
                _ => format!("the {routine} does not take {operands:?}"),
            };
            return [self.fail(cause); N];
        };
        let tuple = self.push_tuple(Op::Routine(Box::new(routine)), &self.values(operands));
        std::array::from_fn(|at| self.result(tuple, at, results[at].dtype, &[results[at].len]).reshape(shapes[at]))
    }

    fn tensor(&self, source: Source, dtype: DType, shape: &[usize]) -> Tensor<'_> {
        if shape.iter().fold(1usize, |len, &size| len.saturating_mul(size.max(1))) > MAX_ELEMENTS {
            return self.fail(format!("shape {shape:?} has too many elements"));
        }
        let handles = &mut self.state.borrow_mut().handles;
        handles.push(Handle { source, dtype, shape: shape.into() });
        Tensor { builder: self, handle: handles.len() - 1 }
    }

    fn values(&self, tensors: &[Tensor]) -> SmallVec<[Value; 3]> {
        let mut state = self.state.borrow_mut();
        tensors.iter().map(|tensor| state.resolve(tensor.handle)).collect()
    }

    /// A tensor for a value of the innermost scope.
    fn local(&self, value: Value, dtype: DType, shape: &[usize]) -> Tensor<'_> {
        let mut state = self.state.borrow_mut();
        let source = Source::Node { depth: state.scopes.len() - 1, scope: state.scope().id, value };
        drop(state);
        self.tensor(source, dtype, shape)
    }

    fn push(&self, op: Op, operands: &[Tensor], dtype: DType, shape: &[usize]) -> Tensor<'_> {
        if shape.contains(&0) {
            return self.constant(Scalar(0), dtype, shape);
        }
        let operands = self.values(operands);
        let value = self.state.borrow_mut().scope().graph.push(op, &operands, Type::new(dtype, element_count(shape)));
        self.local(value, dtype, shape)
    }

    fn push_tuple(&self, op: Op, operands: &[Value]) -> Value {
        self.state.borrow_mut().scope().graph.push(op, operands, Type::TUPLE)
    }

    fn result(&self, tuple: Value, index: usize, dtype: DType, shape: &[usize]) -> Tensor<'_> {
        let ty = Type::new(dtype, element_count(shape));
        let value = self.state.borrow_mut().scope().graph.push(Op::Result(index), &[tuple], ty);
        self.local(value, dtype, shape)
    }
}

impl<'b> Tensor<'b> {
    pub fn builder(self) -> &'b Builder {
        self.builder
    }

    pub fn dtype(self) -> DType {
        self.inspect(|handle| handle.dtype)
    }

    pub fn shape(self) -> Dims {
        self.inspect(|handle| handle.shape.clone())
    }

    pub fn rank(self) -> usize {
        self.inspect(|handle| handle.shape.len())
    }

    pub fn len(self) -> usize {
        self.inspect(|handle| element_count(&handle.shape))
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    pub fn tensor_type(self) -> TensorType {
        self.inspect(|handle| TensorType::real(handle.dtype, &handle.shape))
    }

    /// The value of every element, if it is known to be one.
    pub fn as_constant(self) -> Option<Scalar> {
        match self.source() {
            Source::Constant(scalar) => Some(scalar),
            Source::Node { .. } => None,
        }
    }

    /// Where its elements lie: the start of every view.
    pub fn layout(self) -> Layout {
        self.inspect(|handle| Layout::contiguous(&handle.shape))
    }

    /// A constant of the same type and shape.
    pub fn full_like(self, value: f64) -> Tensor<'b> {
        self.builder.full(value, self.dtype(), &self.shape())
    }

    fn source(self) -> Source {
        self.inspect(|handle| handle.source)
    }

    fn inspect<T>(self, read: impl FnOnce(&Handle) -> T) -> T {
        read(&self.builder.state.borrow().handles[self.handle])
    }

    /// Records that `op` cannot be applied to this tensor with these arguments.
    fn reject(self, op: &str, arguments: impl std::fmt::Display) -> Tensor<'b> {
        self.builder.fail(format!("cannot {op} {self:?} {arguments}"))
    }
}

impl std::fmt::Debug for Tensor<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{}", self.tensor_type())
    }
}
