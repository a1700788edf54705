//! Reduces a full QR or SVD when nothing reads the vectors that only the full form has.
//!
//! Those take the square of the matrix's longer side, and the full form is the default of Nx's `svd`.

use excubecl_ir::{Decomposition, Graph, Layout, Matrices, Node, Op, Place, Routine, Scalar, Type, Value};

use crate::order::tidy;

/// A factor as `[outer, full, inner]`, whose reduced form keeps the start of the middle axis.
#[derive(Clone, Copy)]
struct Factor {
    outer: usize,
    full: usize,
    kept: usize,
    inner: usize,
    /// Whether the rest is zeros, as in R, and not more vectors.
    is_padded: bool,
}

impl Factor {
    /// The same view, of the reduced form, if it reads only that.
    fn reduced_view(self, view: &Layout) -> Option<Layout> {
        let Factor { outer, full, kept, inner, .. } = self;
        let along = view.reshaped_through(&Layout::from_axes([(outer, 0), (full, 1), (inner, 0)], 0))?;
        let strides = Layout::contiguous(&[outer, kept, inner]).strides;
        let reduced = Layout { shape: [outer, full, inner][..].into(), strides, offset: 0 };
        view.reshaped_through(&reduced).filter(|_| along.extent().is_some_and(|reach| reach.end <= kept))
    }

    fn reduced_part(self) -> Layout {
        Layout::contiguous(&[self.outer, self.full, self.inner]).narrowed(1, 0, self.kept, 1)
    }
}

/// The graph with such decompositions reduced, if it has a full one.
pub fn reduce_decompositions(graph: &Graph) -> Option<Graph> {
    graph.nodes.iter().any(|node| as_full(node).is_some()).then_some(())?;
    let graph = tidy(graph);
    let factors: Vec<_> = graph.nodes.iter().map(|node| larger_factor(&graph, node)).collect();

    let mut stays_full = vec![false; graph.nodes.len()];
    let operands = graph.nodes.iter().flat_map(|node| node.operands.iter().map(|&value| (value, Some(&node.op))));
    for (value, reader) in operands.chain(graph.results.iter().map(|&value| (value, None))) {
        let Some(factor) = factors[value].filter(|factor| !factor.is_padded) else { continue };
        if !matches!(reader, Some(Op::View(view)) if factor.reduced_view(view).is_some()) {
            stays_full[graph.nodes[value].operands[0]] = true;
        }
    }
    let shrunk = |value: Value| factors[value].filter(|_| !stays_full[graph.nodes[value].operands[0]]);

    let mut reduced = Graph { parameters: graph.parameters.clone(), ..Graph::default() };
    let mut renamed = Vec::with_capacity(graph.nodes.len());
    for (value, node) in graph.nodes.iter().enumerate() {
        let mut op = node.op.clone();
        if let Some((decomposition, matrices)) = as_full(node).filter(|_| !stays_full[value]) {
            op = Op::Routine(Box::new(Routine::Decompose(decomposition, matrices)));
        }
        if let Op::View(view) = &mut op
            && let Some(factor) = shrunk(node.operands[0]).filter(|factor| !factor.is_padded)
        {
            *view = factor.reduced_view(view).expect("its decomposition would have stayed full");
        }
        let operands: Vec<_> = node.operands.iter().map(|&operand| renamed[operand]).collect();
        let len = shrunk(value).map_or(node.ty.len, |factor| factor.reduced_part().len());
        let mut new = reduced.push(op, &operands, Type { len, ..node.ty });
        if let Some(factor) = shrunk(value).filter(|factor| factor.is_padded) {
            let zeros = reduced.push(Op::Constant(Scalar(0)), &[], node.ty);
            let place = Place { layout: factor.reduced_part(), axes: Vec::new() };
            new = reduced.push(Op::Place(Box::new(place)), &[zeros, new], node.ty);
        }
        renamed.push(new);
        reduced.credit(graph.origins.of(value));
    }
    reduced.results = graph.results.iter().map(|&result| renamed[result]).collect();
    Some(reduced)
}

/// The reduced form of a full decomposition.
fn as_full(node: &Node) -> Option<(Decomposition, Matrices)> {
    let Op::Routine(routine) = &node.op else { return None };
    match **routine {
        Routine::Decompose(Decomposition::Qr { full: true }, size) => Some((Decomposition::Qr { full: false }, size)),
        Routine::Decompose(Decomposition::Svd { full: true }, size) => Some((Decomposition::Svd { full: false }, size)),
        _ => None,
    }
}

/// The node as a result of a full decomposition, if the reduced one's is smaller.
fn larger_factor(graph: &Graph, node: &Node) -> Option<Factor> {
    let Op::Result(index) = node.op else { return None };
    let (decomposition, Matrices { batch, rows, columns, complex }) = as_full(&graph.nodes[node.operands[0]])?;
    let (kept, parts) = (rows.min(columns), 1 + usize::from(complex));
    let (outer, full, inner, is_padded) = match (decomposition, index) {
        (_, 0) => (batch * rows, rows, parts, false),
        (Decomposition::Qr { .. }, _) => (batch, rows, columns * parts, true),
        (_, 2) => (batch, columns, columns * parts, false),
        _ => return None,
    };
    (kept < full).then_some(Factor { outer, full, kept, inner, is_padded })
}
