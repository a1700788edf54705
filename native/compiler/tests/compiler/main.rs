//! The structure of compiled programs. Their values are checked where they can be run, in the runtime.

mod fusion;
mod growth;
mod plan;
mod rules;
mod strips;

use excubecl_compiler::{Compiled, Options, compile};
use excubecl_frontend::{Builder, Tensor};
use excubecl_ir::{DType, Graph, Reduction, Step, Target, Unary};

fn graph(build: impl for<'b> Fn(&'b Builder) -> Vec<Tensor<'b>>) -> Graph {
    let builder = Builder::new();
    builder.finish(&build(&builder)).unwrap().graph
}

fn compiled_for(target: Target, graph: &Graph) -> Compiled {
    graph.verify().unwrap();
    let compiled = compile(graph, Options::new(target));
    compiled.report.graph.verify().unwrap();
    compiled.program.verify().unwrap();
    compiled
}

fn compiled(build: impl for<'b> Fn(&'b Builder) -> Vec<Tensor<'b>>) -> Compiled {
    compiled_for(Target::CPU, &graph(build))
}

/// The kind of each kernel, in the order of the steps.
fn kinds(program: &excubecl_ir::Program) -> Vec<String> {
    let kind =
        |step: &Step| if let Step::Launch { kernel, .. } = step { Some(program.kernels[*kernel].kind()) } else { None };
    program.steps.iter().filter_map(kind).collect()
}

fn input<'b>(builder: &'b Builder, shape: &[usize]) -> Tensor<'b> {
    builder.parameter(DType::F32, shape)
}

fn softmax(x: Tensor) -> Tensor {
    let last = [x.rank() - 1];
    let powers = (x - x.reduce_keeping(Reduction::Max, &last)).unary(Unary::Exp);
    powers / powers.reduce_keeping(Reduction::Sum, &last)
}

/// Over `[2, 16, 4 * 8]` inputs, with 4 heads. Gives the result and the weights.
fn attention<'b>(builder: &'b Builder, [query, key, value]: [Tensor<'b>; 3]) -> [Tensor<'b>; 2] {
    let heads = |x: Tensor<'b>| x.reshape(&[2, 16, 4, 8]).transpose(&[0, 2, 1, 3]);
    let scores = heads(query).matmul(heads(key).transpose(&[0, 1, 3, 2])) * 0.35 + input(builder, &[2, 1, 1, 16]);
    let weights = softmax(scores);
    [weights.matmul(heads(value)).transpose(&[0, 2, 1, 3]).reshape(&[32, 32]), weights]
}
