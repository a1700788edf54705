//! What a loop or a branch takes from the graph around it.

use egg::Id;
use excubecl_ir::{Graph, Op};
use rustc_hash::FxHashMap;

use super::{Rewriter, Term};

/// What a subgraph's parameter becomes.
#[derive(Clone, Copy)]
pub enum Argument {
    Parameter(usize),
    /// A constant or an iota, which costs nothing to make again inside.
    Inlined(Id),
    /// A quantised matrix, or views and casts of one, made again inside from the parameter that holds its words.
    Decoded(Id, usize),
}

/// The operands of a rewritten loop or branch.
#[derive(Default)]
pub struct Operands {
    pub classes: Vec<Id>,
    captured: FxHashMap<Id, usize>,
}

impl Operands {
    pub fn push(&mut self, class: Id) -> usize {
        self.classes.push(class);
        self.classes.len() - 1
    }

    pub fn capture(&mut self, class: Id) -> usize {
        let index = self.captured.get(&class).copied().unwrap_or_else(|| self.push(class));
        self.captured.insert(class, index);
        index
    }
}

impl Rewriter {
    pub(super) fn argument(&self, class: Id, operands: &mut Operands) -> Argument {
        match self.term(class).op {
            Op::Constant(_) | Op::Iota => Argument::Inlined(class),
            _ if let Some(steps) = self.decoding(class) => {
                Argument::Decoded(class, operands.capture(steps[0].operands[0]))
            }
            _ => Argument::Parameter(operands.capture(class)),
        }
    }

    /// The terms that lead from a quantised matrix's words to the class, if they only decode, view and cast.
    pub(super) fn decoding(&self, class: Id) -> Option<Vec<&Term>> {
        let mut steps = vec![self.term(class)];
        while let Term { op: Op::View(_) | Op::Cast, operands, .. } = steps[steps.len() - 1] {
            steps.push(self.term(operands[0]));
        }
        steps.reverse();
        matches!(steps[0].op, Op::Dequantize(_)).then_some(steps)
    }

    /// Rewrites a subgraph in an e-graph of its own.
    pub(super) fn nested(&mut self, graph: &Graph, arguments: &[Argument], operands: &Operands) -> Graph {
        let parameters = self.types(&operands.classes);
        let mut inner = Box::new(Rewriter {
            fired: std::mem::take(&mut self.fired),
            has_native_loops: self.has_native_loops,
            ..Rewriter::default()
        });
        let inner_class = |&argument: &Argument| match argument {
            Argument::Parameter(index) => inner.add(Op::Parameter(index), &[], parameters[index]),
            Argument::Decoded(class, index) => {
                let words = inner.add(Op::Parameter(index), &[], parameters[index]);
                self.decoding(class)
                    .into_iter()
                    .flatten()
                    .fold(words, |from, step| inner.add(step.op.clone(), &[from], step.ty))
            }
            Argument::Inlined(class) => inner.add(self.term(class).op.clone(), &[], self.ty(class)),
        };
        let arguments: Vec<_> = arguments.iter().map(inner_class).collect();
        let results = inner.insert(graph, &arguments);
        self.fired = std::mem::take(&mut inner.fired);
        inner.extract(parameters, &results)
    }
}
