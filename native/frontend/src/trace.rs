//! An Nx function, flattened. Operands are as Nx leaves them: neither cast nor broadcast.
//!
//! Each node gives its results the next value numbers, and refers only to earlier ones. The body of a loop
//! or fold shares no value with anything outside it, while a branch may read any value of its scope.
//! Everything deserializes from plain tuples, lists and names.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use excubecl_ir::{Binary, Compare, DType, Dims, Quantized, Reduction, TensorType, Unary, variant_name};
use serde::{Deserialize, Deserializer, de};

/// The index of a result among those of all the nodes.
pub type ValueId = usize;

#[derive(Clone, Debug, Default)]
pub struct Trace {
    pub inputs: Vec<TensorType>,
    pub nodes: Vec<TraceNode>,
    pub results: Vec<ValueId>,
    /// By number, the inputs that arrive as the words of a quantised matrix with their elements.
    pub quantized: BTreeMap<usize, Quantized>,
}

/// A [`Quantized`] as a tuple.
pub type QuantizedTuple = (usize, usize, usize, bool, DType);

pub fn quantized((bits, lines, depth, is_depth_last, dtype): QuantizedTuple) -> Quantized {
    Quantized { bits, lines, depth, is_depth_last, dtype }
}

/// A [`TensorType`] as a tuple.
pub type TypeTuple = (DType, bool, Dims);

pub fn tensor_types(tuples: Vec<TypeTuple>) -> Vec<TensorType> {
    tuples.into_iter().map(|(dtype, complex, shape)| TensorType { dtype, complex, shape }).collect()
}

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "(TraceOp, Vec<ValueId>, Vec<TypeTuple>)")]
pub struct TraceNode {
    pub op: TraceOp,
    pub operands: Vec<ValueId>,
    pub results: Vec<TensorType>,
}

impl From<(TraceOp, Vec<ValueId>, Vec<TypeTuple>)> for TraceNode {
    fn from((op, operands, results): (TraceOp, Vec<ValueId>, Vec<TypeTuple>)) -> TraceNode {
        TraceNode { op, operands, results: tensor_types(results) }
    }
}

/// One axis of a sliding window: size, stride, dilation, and the padding before and after.
pub type WindowAxis = (usize, usize, usize, isize, isize);

/// One spatial axis of a convolution: stride, input and kernel dilation, and the padding before and after.
pub type ConvAxis = (usize, usize, usize, isize, isize);

/// Ops and operands are Nx's, in Nx's order, unless noted. What a result's type tells is not repeated.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TraceOp {
    /// Of the function, or of the innermost loop or fold.
    Parameter(usize),
    /// A 64-bit integer, an f64 or a pair of f64, whichever is of the result's kind.
    Constant(Bytes),
    Literal(Bytes),
    Iota(Option<usize>),
    Eye,

    Unary(Unary),
    Binary(Binary),
    /// With the type to compare in.
    Compare(Compare, DType),
    /// A bitwise op on the operands' truth.
    Logical(Binary),
    Conjugate,
    Imag,
    IsNan,
    IsInfinity,
    /// From complex to real it keeps the real part.
    AsType,
    Bitcast,
    Select,
    Clip,

    Reshape,
    Broadcast(Dims),
    Transpose(Dims),
    Reverse(Dims),
    Pad(Vec<(isize, isize, usize)>),
    Concatenate(usize),
    Stack(usize),
    /// Lengths and strides. The starts follow the tensor.
    Slice(Dims, Dims),
    /// The starts follow the target and the update.
    PutSlice,
    Gather(Dims),
    Take(usize),
    TakeAlongAxis(usize),
    IndexedAdd(Dims),
    IndexedPut(Dims),

    Reduce(Reduction, Dims),
    All(Dims),
    Any(Dims),
    /// Where the least or greatest is, on one axis or in the whole tensor, and whether the last tie wins.
    ArgExtreme(Reduction, Option<usize>, bool),
    Window(Reduction, Vec<WindowAxis>),
    WindowScatter(Reduction, Vec<WindowAxis>),
    /// The value is the body's result. Its parameters are an element and the accumulator.
    Fold(Dims, ValueId),
    WindowFold(Vec<WindowAxis>, ValueId),
    /// The axis, and whether to go backwards.
    Cumulative(Reduction, usize, bool),
    /// The axis, and whether to descend.
    Sort(usize, bool),
    Argsort(usize, bool),
    TopK,

    /// The contracted and batch axes of each operand.
    Dot(Dims, Dims, Dims, Dims),
    /// Spatial axes, feature groups, batch groups, and the input, kernel and output permutations.
    Conv(Vec<ConvAxis>, usize, usize, Box<[Dims; 3]>),
    /// The axis, and whether it is the inverse.
    Fft(usize, bool),
    /// The axis, the signal's length, and whether it is the inverse.
    RealFft(usize, usize, bool),
    /// Whether the triangle is the lower one, and whether the matrix is on the left.
    TriangularSolve(bool, bool, Transform),
    Solve,
    Qr,
    Lu,
    Cholesky,
    /// The size above which no eigenvalue is taken for rounding error.
    Eigh(f64),
    /// Whether the full matrices were asked for, which square results do not tell.
    Svd(bool),
    Determinant,
    /// Gives the words of a quantised matrix.
    Quantize(QuantizedTuple),

    /// The condition and the next state.
    While(ValueId, Vec<ValueId>),
    /// The results of each branch. The one operand is the predicate.
    Cond(Vec<ValueId>, Vec<ValueId>),
    /// A callback, by number and name, that gives results.
    Call(usize, String),
    /// A callback that only looks. The results are the operands.
    Show(usize, String),
    /// The leading operands, once all the others have been computed.
    After,
}

/// What is done to a triangular matrix before solving with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Transform {
    None,
    Transpose,
    Conjugate,
}

impl TraceOp {
    /// The values that each of its bodies or branches gives.
    pub(crate) fn bodies(&self) -> impl Iterator<Item = &[ValueId]> {
        use std::slice::from_ref;
        let bodies = match self {
            TraceOp::While(condition, next) => [Some(from_ref(condition)), Some(&next[..])],
            TraceOp::Cond(then, otherwise) => [Some(&then[..]), Some(&otherwise[..])],
            TraceOp::Fold(_, result) | TraceOp::WindowFold(_, result) => [Some(from_ref(result)), None],
            _ => [None, None],
        };
        bodies.into_iter().flatten()
    }

    /// Its name in messages, which is Nx's where it can be.
    pub(crate) fn name(&self) -> String {
        match self {
            TraceOp::Unary(op) => variant_name(op),
            TraceOp::Binary(op) => variant_name(op),
            TraceOp::Compare(op, _) => variant_name(op),
            TraceOp::Reduce(reduction, _) => format!("reduce_{}", variant_name(reduction)),
            TraceOp::ArgExtreme(extreme, ..) => format!("arg{}", variant_name(extreme)),
            TraceOp::Window(reduction, _)
            | TraceOp::WindowScatter(reduction, _)
            | TraceOp::Cumulative(reduction, ..) => {
                format!("{}_{}", variant_name(self), variant_name(reduction))
            }
            TraceOp::Fold(..) => "reduce".into(),
            TraceOp::WindowFold(..) => "window_reduce".into(),
            op => variant_name(op),
        }
    }
}

/// Bytes that deserialize in one copy.
#[derive(Clone)]
pub struct Bytes(pub Arc<[u8]>);

impl fmt::Debug for Bytes {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} bytes", self.0.len())
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
        let bytes = <&[u8]>::deserialize(deserializer)?;
        // An `Arc` cannot be allocated fallibly, so ask for as much memory first.
        Vec::<u8>::new().try_reserve_exact(bytes.len()).map_err(de::Error::custom)?;
        Ok(Bytes(bytes.into()))
    }
}
