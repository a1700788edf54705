//! What the compiler made of a function, as data for a front end to show.

use excubecl_ir::Op;

use super::{Compiled, Drawing, Labels, Launch, nodes, on_large_stack, plan};
use crate::file::Port;
use crate::{Device, Error, Result};

#[derive(Clone, Debug)]
pub struct Explanation {
    pub device: Device,
    /// The IR as text, before and after rewriting.
    pub graph: String,
    pub rewritten: String,
    /// How many nodes of the first compute or move something.
    pub op_count: usize,
    /// Each rule that fired, with how often.
    pub rules: Vec<(&'static str, usize)>,
    pub launches: Vec<Launch>,
    /// The program as text.
    pub steps: String,
    pub peak_bytes: usize,
    pub drawing: Drawing,
}

impl Compiled {
    /// The compiler is deterministic, so this asks it again, and the cache need not keep its report.
    pub fn explain(&self, labels: Option<&Labels>) -> Result<Explanation> {
        on_large_stack(|| {
            // Different traces may share a program, whose graph has the origins of only the first.
            let lowered = labels.map(|labels| excubecl_frontend::lower(&labels.trace)).transpose()?;
            if lowered.as_ref().is_some_and(|lowered| *lowered != *self.function) {
                return Err(Error::invalid("the program was not compiled from this trace"));
            }
            let (function, unlabelled) = (lowered.as_ref().unwrap_or(&self.function), Labels::default());
            let (graph, labels) = (&function.graph, labels.unwrap_or(&unlabelled));
            let report = plan(graph, self.options)?.report;
            let program = self.executable.program();
            let mut inputs = Port::numbered(&function.inputs);
            for (index, port) in inputs.iter_mut().enumerate() {
                port.name = labels.inputs.get(index).cloned().unwrap_or_else(|| format!("input {index}"));
                // A quantised matrix is shown as what it decodes to.
                port.ty = labels.trace.inputs.get(index).unwrap_or(&port.ty).clone();
            }
            let outputs = Port::numbered(&function.outputs);
            let is_op = |op: &Op| !matches!(op, Op::Parameter(_) | Op::Constant(_) | Op::Literal(_) | Op::Result(_));
            Ok(Explanation {
                device: self.options.device,
                graph: graph.to_string(),
                rewritten: report.graph.to_string(),
                op_count: nodes(graph).filter(|node| is_op(&node.op)).count(),
                rules: report.rules,
                launches: Launch::reported(&self.executable, &inputs, &outputs, report.launches, labels),
                steps: program.to_string(),
                peak_bytes: report.peak_bytes,
                drawing: Drawing::new(&inputs, &outputs, program),
            })
        })
    }
}
