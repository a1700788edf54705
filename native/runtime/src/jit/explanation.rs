//! What the compiler made of a function, as data for a front end to show.

use excubecl_ir::{Op, Step, Type};

use super::{Compiled, Drawing, nodes, on_large_stack, plan};
use crate::{Device, Result};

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

#[derive(Clone, Debug)]
pub struct Launch {
    pub step: usize,
    pub kind: String,
    pub device: Device,
    /// Why a program for a GPU runs it on the CPU.
    pub fallback: Option<String>,
    /// The graph's ops that it stands for.
    pub ops: Vec<String>,
    /// Why it was not fused with what follows.
    pub boundary: String,
    pub inputs: Vec<Type>,
    pub outputs: Vec<Type>,
    /// The kernel as text.
    pub code: String,
    pub wgsl: Option<String>,
}

impl Compiled {
    /// The compiler is deterministic, so this asks it again, and the cache need not keep its report.
    pub fn explain(&self) -> Result<Explanation> {
        on_large_stack(|| {
            let graph = &self.function.graph;
            let report = plan(graph, self.options)?.report;
            let program = self.executable.program();
            let launches = report.launches.into_iter().filter_map(|launch| {
                let Step::Launch { kernel: index, .. } = program.steps[launch.step] else { return None };
                let (kernel, placement) = (&program.kernels[index], self.executable.placement(index));
                Some(Launch {
                    step: launch.step,
                    kind: kernel.kind(),
                    device: placement.device,
                    fallback: placement.fallback.map(String::from),
                    ops: launch.ops,
                    boundary: launch.boundary,
                    inputs: kernel.inputs.clone(),
                    outputs: kernel.outputs.clone(),
                    code: kernel.to_string(),
                    wgsl: self.executable.wgsl(index),
                })
            });
            let is_op = |op: &Op| !matches!(op, Op::Parameter(_) | Op::Constant(_) | Op::Literal(_) | Op::Result(_));
            Ok(Explanation {
                device: self.options.device,
                graph: graph.to_string(),
                rewritten: report.graph.to_string(),
                op_count: nodes(graph).filter(|node| is_op(&node.op)).count(),
                rules: report.rules,
                launches: launches.collect(),
                steps: program.to_string(),
                peak_bytes: report.peak_bytes,
                drawing: Drawing::new(&self.function, program),
            })
        })
    }
}
