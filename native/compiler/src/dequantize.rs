//! Decides how each reader of a quantised matrix gets its elements.
//!
//! A product reads the words themselves, where the target can. For any other reader, decoding is written out as views,
//! shifts and a multiplication, which every device has and which fuse into the reader. A gather decodes only the lines
//! that it takes. Afterwards, only such products read an [`Op::Dequantize`], as their right operand.

mod decoder;

use std::sync::Arc;

use excubecl_ir::{Contraction, Gather, Graph, Lane, Node, Op, Quantized, Role, Target, Value};

use decoder::Decoder;

pub fn expand(graph: Graph, target: Target) -> Graph {
    if !has_matrices(&graph) {
        return graph;
    }
    let new = Graph { parameters: graph.parameters.clone(), ..Graph::default() };
    let (renamed, decoded) = (Vec::new(), vec![None; graph.nodes.len()]);
    let mut expansion = Expansion { old: &graph, new, target, renamed, decoded };
    for node in &graph.nodes {
        let value = expansion.add(node);
        expansion.new.credit(graph.origins.of(expansion.renamed.len()));
        expansion.renamed.push(value);
    }
    let results = graph.results.iter().map(|&result| expansion.dense(result)).collect();
    Graph { results, ..expansion.new }
}

fn has_matrices(graph: &Graph) -> bool {
    graph.nodes.iter().any(|node| matches!(node.op, Op::Dequantize(_)) || node.op.subgraphs().any(has_matrices))
}

struct Expansion<'a> {
    old: &'a Graph,
    new: Graph,
    target: Target,
    /// The new value of each old one.
    renamed: Vec<Value>,
    /// For each old matrix, its decoded elements, once something has needed them.
    decoded: Vec<Option<Value>>,
}

impl Expansion<'_> {
    fn add(&mut self, node: &Node) -> Value {
        let mut op = node.op.clone();
        let target = self.target;
        let expand_in = |graph: &mut Graph| *graph = expand(std::mem::take(graph), target);
        match &mut op {
            Op::Contract(contraction) if let Some(product) = self.product(contraction, node) => return product,
            Op::Gather(gather) if let Some(lines) = self.gather(gather, node) => return lines,
            Op::While(op) => {
                let op = Arc::make_mut(op);
                [&mut op.condition, &mut op.body].into_iter().for_each(expand_in)
            }
            Op::Cond(op) => {
                let op = Arc::make_mut(op);
                [&mut op.then, &mut op.otherwise].into_iter().for_each(expand_in)
            }
            _ => {}
        }
        let operands: Vec<_> = node.operands.iter().map(|&operand| self.dense(operand)).collect();
        self.new.push(op, &operands, node.ty)
    }

    /// The product, if the target can compute it from the words of an operand.
    fn product(&mut self, contraction: &Contraction, node: &Node) -> Option<Value> {
        (self.target.multiplies_quantized && node.ty.dtype.lane() == Lane::F32).then_some(())?;
        let is_direct = |(contraction, [_, right]): &(Contraction, [Value; 2])| {
            let [columns, summed] =
                [Role::Column, Role::Depth].map(|role| contraction.rhs.select(contraction.axes(role)));
            contraction.size(Role::Batch) == 1
                && self.matrix(*right).is_some_and(|(matrix, _)| matrix.reading(&columns, &summed).is_some())
        };
        let (a, b) = (node.operands[0], node.operands[1]);
        let orders = [(contraction.normalized(), [a, b]), (contraction.swapped().normalized(), [b, a])];
        let (contraction, [left, right]) = orders.into_iter().find(is_direct)?;
        let operands = [self.dense(left), self.renamed[right]];
        Some(self.new.push(Op::Contract(Box::new(contraction)), &operands, node.ty))
    }

    /// The gather's result, if it takes lines from a quantised matrix, or from a cast of one.
    fn gather(&mut self, gather: &Gather, node: &Node) -> Option<Value> {
        let [source, index] = node.operands[..] else { return None };
        let Node { op, operands, .. } = &self.old.nodes[source];
        let (matrix, words) = self.matrix(if *op == Op::Cast { operands[0] } else { source })?;
        let lines = Decoder::new(&mut self.new, matrix, words).gather(gather, self.renamed[index])?;
        Some(if *op == Op::Cast { self.new.push(Op::Cast, &[lines], node.ty) } else { lines })
    }

    /// If an old value is a quantised matrix: its form, and the new value of its words.
    fn matrix(&self, value: Value) -> Option<(Quantized, Value)> {
        let Node { op: Op::Dequantize(matrix), operands, .. } = &self.old.nodes[value] else { return None };
        Some((*matrix, self.renamed[operands[0]]))
    }

    /// An old value as plain elements.
    fn dense(&mut self, value: Value) -> Value {
        let Some((matrix, words)) = self.matrix(value) else { return self.renamed[value] };
        *self.decoded[value].get_or_insert_with(|| Decoder::new(&mut self.new, matrix, words).whole())
    }
}
