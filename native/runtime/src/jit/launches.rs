//! Each launch of a program, with the shapes and names of the tensors that it works on.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use excubecl_compiler::LaunchReport;
use excubecl_ir::{Body, Kernel, Program, Slot, Step, TensorType};

use super::{Labels, work};
use crate::file::Port;
use crate::{Device, Executable};

#[derive(Clone, Debug)]
pub struct Launch {
    pub step: usize,
    /// The last step of the loop kernel that it is in, where a profile has the time of that kernel's own code.
    pub loop_step: Option<usize>,
    pub kind: String,
    pub device: Device,
    /// Why a program for a GPU runs it on the CPU.
    pub fallback: Option<String>,
    /// The graph's ops that it stands for.
    pub ops: Vec<String>,
    /// Why it was not fused with what follows.
    pub boundary: String,
    /// A value that stands for no tensor of the function is flat.
    pub inputs: Vec<TensorType>,
    pub outputs: Vec<TensorType>,
    /// A product's factors, attention's queries and keys, or else its largest input and its first output.
    pub shapes: String,
    /// The layers that its ops belong to.
    pub layers: Vec<String>,
    /// The names of the function's inputs that it reads: a product's second factor, which is most often its weight,
    /// and then the largest first.
    pub reads: Vec<String>,
    pub flops: usize,
    pub bytes: usize,
    /// The kernel as text.
    pub code: String,
    pub wgsl: Option<String>,
}

/// What is known of the value in a slot.
#[derive(Clone, Default)]
struct Contents {
    shaped: Option<TensorType>,
    /// The input that it is, began as, or is a copy of.
    input: Option<usize>,
}

impl Launch {
    /// Of a program that has no graph, and so no ops, boundaries or layers.
    pub fn all(executable: &Executable, inputs: &[Port], outputs: &[Port]) -> Vec<Launch> {
        Launch::reported(executable, inputs, outputs, vec![], &Labels::default())
    }

    pub(super) fn reported(
        executable: &Executable,
        inputs: &[Port],
        outputs: &[Port],
        reports: Vec<LaunchReport>,
        labels: &Labels,
    ) -> Vec<Launch> {
        let program = executable.program();
        let mut slots = vec![Contents::default(); program.slots.len()];
        for (&slot, port) in program.results.iter().zip(outputs) {
            slots[slot].shaped = Some(port.ty.clone());
        }
        for (index, (&slot, port)) in program.parameters.iter().zip(inputs).enumerate() {
            slots[slot] = Contents { shaped: Some(port.ty.clone()), input: Some(index) };
        }
        let mut reports: BTreeMap<_, _> = reports.into_iter().map(|report| (report.step, report)).collect();
        let mut launches = Vec::new();
        for (step, action) in program.steps.iter().enumerate() {
            if let Step::Assign(moves) = action {
                for moved in moves {
                    let from = slots[moved.from].clone();
                    slots[moved.to].learn(from);
                }
            }
            let Step::Launch { kernel: index, inputs: read, outputs: written } = action else { continue };
            let report = reports.remove(&step).unwrap_or_default();
            note_outputs(&mut slots, program, &report, labels, read, written);

            let shaped = |&slot: &Slot| {
                let flat = || TensorType::real(program.slots[slot].dtype, &[program.slots[slot].len]);
                slots[slot].shaped.clone().unwrap_or_else(flat)
            };
            let [shaped_inputs, shaped_outputs]: [Vec<_>; 2] =
                [&read[..], &written[..]].map(|slots| slots.iter().map(shaped).collect());
            let (kernel, placement) = (&program.kernels[*index], executable.placement(*index));
            let mut ranked = read.to_vec();
            let is_product = matches!(kernel.body, Body::Product(_) | Body::QuantizedProduct(..));
            ranked.sort_by_key(|&slot| Reverse((is_product && slot == read[1], program.slots[slot].len)));
            let names = ranked.iter().filter_map(|&slot| slots[slot].input).map(|at| &inputs[at].name[..]);
            launches.push(Launch {
                step,
                loop_step: executable.loop_end(step),
                kind: kernel.kind(),
                device: placement.device,
                fallback: placement.fallback.map(String::from),
                shapes: main_shapes(kernel, &shaped_inputs, &shaped_outputs[0]),
                inputs: shaped_inputs,
                outputs: shaped_outputs,
                layers: distinct(report.origins.iter().filter_map(|&origin| labels.layer(origin))),
                reads: distinct(names),
                ops: report.ops,
                boundary: report.boundary,
                flops: work::flops(kernel),
                bytes: work::bytes(kernel),
                code: kernel.to_string(),
                wgsl: executable.wgsl(*index),
            });
        }
        launches
    }
}

impl Contents {
    /// What was known first stays, so a loop's state and a tensor that is updated keep their shapes.
    fn learn(&mut self, other: Contents) {
        self.shaped = self.shaped.take().or(other.shaped);
        self.input = self.input.or(other.input);
    }
}

fn note_outputs(
    slots: &mut [Contents],
    program: &Program,
    report: &LaunchReport,
    labels: &Labels,
    read: &[Slot],
    written: &[Slot],
) {
    let only_moves = !report.ops.is_empty() && report.ops.iter().all(|op| op == "view" || op == "cast");
    let input = if let (&[source], true) = (read, only_moves) { slots[source].input } else { None };
    for (&slot, origin) in written.iter().zip(report.output_origins.iter().cycle()) {
        let shaped = origin.and_then(|origin| labels.shaped(origin, program.slots[slot]));
        slots[slot].learn(Contents { shaped, input });
    }
}

fn main_shapes(kernel: &Kernel, inputs: &[TensorType], output: &TensorType) -> String {
    match (&kernel.body, inputs.iter().min_by_key(|input| Reverse(input.flat().len))) {
        (Body::Product(_) | Body::QuantizedProduct(..), _) => format!("{} × {}", inputs[0], inputs[1]),
        // Its keys are often part of a cache, which the compiler may also have rearranged.
        (Body::Attention(attention), _) => {
            let (heads, [queries, keys, depth, _]) = (attention.batch().iter().product(), attention.sizes());
            let matrices = |at: usize, rows| TensorType::real(inputs[at].dtype, &[heads, rows, depth]);
            format!("{} × {}", matrices(0, queries), matrices(1, keys))
        }
        (_, Some(largest)) if largest.flat().len > output.flat().len => format!("{largest} -> {output}"),
        _ => output.to_string(),
    }
}

fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut kept: Vec<String> = Vec::new();
    for name in names {
        if !kept.iter().any(|known| known == name) {
            kept.push(name.into());
        }
    }
    kept
}
