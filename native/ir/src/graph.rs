//! What to compute. Operands come before their readers, and casts and broadcasts are explicit.
//!
//! A value without elements is a `Parameter`, a `Literal` or a `Result`, and only control flow reads it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{
    Attention, Binary, Compare, Contraction, DynamicAxis, Layout, Origin, Origins, Quantized, Reduction, Routine,
    Scalar, TensorType, Type, Unary,
};

/// The index of a node in its graph.
pub type Value = usize;

/// A graph, with the tensors that its parameters and results stand for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Function {
    pub inputs: Vec<TensorType>,
    pub outputs: Vec<TensorType>,
    pub graph: Graph,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Graph {
    pub parameters: Vec<Type>,
    pub nodes: Vec<Node>,
    pub results: Vec<Value>,
    #[serde(skip)]
    pub origins: Origins,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Node {
    pub op: Op,
    pub operands: SmallVec<[Value; 3]>,
    pub ty: Type,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Op {
    Parameter(usize),
    /// The same in every element.
    Constant(Scalar),
    /// Elements as they are stored in host memory.
    Literal(Arc<[u8]>),
    /// Each element's own position, cast to the node's type.
    Iota,

    Unary(Unary),
    Binary(Binary),
    /// Gives u8.
    Compare(Compare),
    /// Operands: a u8 predicate, the value where it is not 0, and the value where it is.
    Select,
    /// Integers wrap. A float rounds to a float, and truncates and saturates to an integer, with NaN as 0.
    Cast,
    /// Between types of the same width.
    Bitcast,

    /// `result[i] = operand[layout(i)]`
    View(Layout),
    Gather(Box<Gather>),
    Place(Box<Place>),
    /// `result[layouts[k](i)] = operands[k][i]`. The parts cover the result and do not overlap.
    Assemble(Vec<Layout>),

    /// Combines `operand[i]` into `result[layout(i)]`, where `layout` is a [`Layout::reducing`].
    Reduce(Reduction, Layout),
    /// Gives a float type, and sums in its lane, to which operands of any type are cast. Or gives a 32-bit
    /// integer type, which both operands have unless both fit s16, and wraps.
    Contract(Box<Contraction>),
    Attention(Box<Attention>),

    // These four have the type `Type::TUPLE`.
    Routine(Box<Routine>),
    While(Arc<While>),
    Cond(Arc<Cond>),
    Callback(Arc<Callback>),
    /// One result of a tuple node.
    Result(usize),

    /// The matrix that the operand's words stand for.
    Dequantize(Quantized),
}

/// A view that also moves along run-time axes. Operands: the source, then integer indices for each axis.
///
/// `result[i] = source[layout(i) + Σ axis.stride * clamp(indices[index_layout(i)], 0, axis.limit)]`
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Gather {
    pub layout: Layout,
    /// Each index layout has the shape of `layout`.
    pub axes: Vec<(DynamicAxis, Layout)>,
}

/// A target with a region replaced. Operands: the target, the update, then one integer for each axis.
///
/// `result[layout(i) + Σ axis.stride * clamp(start, 0, axis.limit)] = update[i]`
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    pub layout: Layout,
    pub axes: Vec<DynamicAxis>,
}

/// Both graphs take all the operands. The body's results replace the leading ones, which are the state
/// and the loop's results; any others stay as they are.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct While {
    /// Gives one u8. The loop goes on while it is not 0.
    pub condition: Graph,
    pub body: Graph,
    /// The condition runs only once, and gives the number of trips as a u32 or u64.
    pub is_counted: bool,
}

/// The first operand is one u8, and both graphs take the others.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cond {
    pub then: Graph,
    pub otherwise: Graph,
}

/// A call out to whoever runs the program. Every one in a graph runs, used or not, in the graph's order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Callback {
    /// The caller's own number for it.
    pub id: usize,
    /// For messages.
    pub name: String,
    pub results: Vec<TensorType>,
}

impl Op {
    /// Whether each element of the result depends only on the same element of each operand.
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast | Op::Bitcast)
    }

    pub fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        let graphs = match self {
            Op::While(op) => [Some(&op.condition), Some(&op.body)],
            Op::Cond(op) => [Some(&op.then), Some(&op.otherwise)],
            _ => [None, None],
        };
        graphs.into_iter().flatten()
    }

    /// Whether it is, or holds, a callback.
    pub fn has_effects(&self) -> bool {
        matches!(self, Op::Callback(_)) || self.subgraphs().any(Graph::has_effects)
    }
}

impl Graph {
    pub fn push(&mut self, op: Op, operands: &[Value], ty: Type) -> Value {
        self.nodes.push(Node { op, operands: operands.into(), ty });
        self.nodes.len() - 1
    }

    /// Says where the nodes that were added since the last call came from.
    pub fn credit(&mut self, origin: Option<Origin>) {
        self.origins.extend_to(self.nodes.len(), origin);
    }

    /// Adds a parameter after the last one.
    pub fn parameter(&mut self, ty: Type) -> Value {
        self.parameters.push(ty);
        self.push(Op::Parameter(self.parameters.len() - 1), &[], ty)
    }

    pub fn types(&self, values: &[Value]) -> Vec<Type> {
        values.iter().map(|&value| self.nodes[value].ty).collect()
    }

    /// The types of a tuple node's results, or `None` for any other node.
    pub fn tuple_types(&self, node: &Node) -> Option<Vec<Type>> {
        match &node.op {
            Op::Routine(routine) => routine.results(&self.types(&node.operands)),
            Op::While(op) => Some(op.body.types(&op.body.results)),
            Op::Cond(op) => Some(op.then.types(&op.then.results)),
            Op::Callback(callback) => Some(callback.results.iter().map(TensorType::flat).collect()),
            _ => None,
        }
    }

    pub fn has_effects(&self) -> bool {
        self.nodes.iter().any(|node| node.op.has_effects())
    }

    /// How many nodes it has, with those of its loops and branches.
    pub fn node_count(&self) -> usize {
        self.nodes.iter().map(|node| 1 + node.op.subgraphs().map(Graph::node_count).sum::<usize>()).sum()
    }
}
