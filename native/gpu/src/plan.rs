//! Plans a kernel as dispatches that fit a device's limits.
//!
//! Every planner below names operands by their number in the [`GpuKernel`], inputs and outputs alike. Work
//! below [`SMALL`] takes one general shader whatever its shape, because its time is all in the launch; larger
//! work picks among a few faster forms.

mod attention;
mod blocks;
mod buffer;
mod evaluate;
mod fft;
mod frame;
mod fused;
mod nans;
mod panel;
mod product;
mod quantized;
mod reduce;
mod scan;
mod scatter;
mod sort;
mod team;
mod units;

use std::ops::Range;

use excubecl_ir::{Binary, Body, DType, Instruction, Kernel, Lane, Precision, Routine, Type};

use crate::kernel::{Command, MAX_ARGUMENTS, Span, padded_words};
use crate::shader::{self, THREADS, Value};
use crate::{GpuKernel, Limits, Unsupported};
use blocks::Blocks;
use frame::{Frame, Packing, Recorded};

/// In elements. A GPU moves this many in about a microsecond.
const SMALL: usize = 1 << 16;
/// About as many workgroups as the largest GPUs run at once.
const BUSY_WORKGROUPS: usize = 1024;

struct Plan {
    limits: Limits,
    precision: Precision,
    /// Whether work of every size takes the general shaders.
    general: bool,
    /// That of the whole kernel, which bounds that of each dispatch.
    cost: u64,
    operands: Vec<Type>,
    /// The quantised matrix, if it is among `operands` as a dense one.
    blocks: Option<Blocks>,
    commands: Vec<Command>,
    /// Takes the dispatches instead of `commands`, if they are to be part of another shader.
    inlined: Option<Vec<(Recorded, usize)>>,
}

/// A kernel's dispatches before they are compiled, each with its number of workgroups.
pub struct Inlined {
    pub dispatches: Vec<(Recorded, usize)>,
    pub scratch: Vec<Type>,
}

enum Refusal {
    /// A smaller part of the work might fit.
    TooManyBuffers,
    Other(Unsupported),
}

type Planned = Result<(), Refusal>;

fn refuse(reason: &str) -> Refusal {
    Refusal::Other(Unsupported(reason.into()))
}

pub fn plan(kernel: &Kernel, limits: Limits, precision: Precision, general: bool) -> Result<GpuKernel, Unsupported> {
    let Kernel { inputs, outputs, .. } = kernel;
    if inputs.iter().chain(outputs).any(|&ty| u32::try_from(padded_words(ty).max(ty.len.saturating_add(7))).is_err()) {
        return Err(Unsupported("an operand has 2^32 words or elements or more, and GPUs index in 32 bits".into()));
    }
    let mut plan = Plan::new(kernel, limits.meet(Limits::WIDEST), precision, general);
    plan.kernel(kernel).map_err(|refusal| match refusal {
        Refusal::Other(unsupported) => unsupported,
        Refusal::TooManyBuffers => Unsupported(format!(
            "its operands need more than the {} buffers of {} bytes that one dispatch can bind",
            limits.bindings, limits.buffer_bytes
        )),
    })?;
    let scratch = plan.operands.split_off(inputs.len() + outputs.len());
    Ok(GpuKernel {
        inputs: inputs.clone(),
        outputs: outputs.clone(),
        scratch,
        commands: plan.commands,
        cost: plan.cost,
    })
}

/// For a small kernel. No operand is split or packed, and each grid is one row.
pub fn plan_inlined(kernel: &Kernel, limits: Limits, precision: Precision) -> Option<Inlined> {
    let limits = Limits { subgroups: limits.subgroups, nans: limits.nans, bindings: usize::MAX, ..Limits::PORTABLE };
    let mut plan = Plan { inlined: Some(Vec::new()), ..Plan::new(kernel, limits, precision, false) };
    plan.kernel(kernel).ok()?;
    let scratch = plan.operands.split_off(kernel.inputs.len() + kernel.outputs.len());
    Some(Inlined { dispatches: plan.inlined?, scratch })
}

/// WGSL has no f64, and where an adapter adds it, its functions are wrong. It can still be moved, cast and ordered.
fn computes_in_f64(kernel: &Kernel) -> bool {
    let only_orders = |op: Binary| matches!(op, Binary::Min | Binary::Max);
    let computes = |(instruction, lane): &(Instruction, Lane)| match *instruction {
        _ if *lane != Lane::F64 => false,
        Instruction::Unary(..) | Instruction::Product => true,
        Instruction::Binary(op, ..) => !only_orders(op),
        Instruction::Reduce(reduction, _) => !only_orders(reduction.binary()),
        _ => false,
    };
    match &kernel.body {
        Body::Fused(fused) => fused.instructions.iter().any(computes),
        Body::Product(product) | Body::QuantizedProduct(product, _) => {
            product.epilogue.instructions.iter().any(computes)
        }
        _ if kernel.outputs[0].dtype != DType::F64 => false,
        Body::Routine(Routine::Scatter(scatter)) => scatter.add,
        Body::Routine(Routine::Scan { reduction, .. }) => !only_orders(reduction.binary()),
        body => !matches!(body, Body::Routine(Routine::Sort { .. })),
    }
}

impl Plan {
    fn new(kernel: &Kernel, limits: Limits, precision: Precision, general: bool) -> Plan {
        let (operands, cost) = ([&kernel.inputs[..], &kernel.outputs].concat(), crate::cost::of(kernel));
        Plan { limits, precision, general, cost, operands, blocks: None, commands: Vec::new(), inlined: None }
    }

    fn kernel(&mut self, kernel: &Kernel) -> Planned {
        if computes_in_f64(kernel) {
            return Err(refuse("GPUs do not compute f64 reliably"));
        }
        let output = kernel.inputs.len();
        match &kernel.body {
            Body::Fused(code) => fused::plan(self, &fused::with_outputs_from(code, output)),
            Body::Product(product) => {
                product::plan(self, product, [0, 1], &fused::with_outputs_from(&product.epilogue, output))
            }
            Body::BiasedAttention(attention) => attention::plan(self, &attention.upgraded(), output),
            Body::Attention(attention) => attention::plan(self, attention, output),
            Body::Routine(Routine::Scatter(scatter)) => scatter::plan(self, scatter),
            &Body::Routine(Routine::Scan { reduction, axis, reverse }) => {
                scan::plan(self, scan::Scan { reduction, axis, reverse, input: 0, output })
            }
            &Body::Routine(Routine::Sort { axis, descending, keep, output }) => {
                sort::plan(self, axis, descending, keep, output)
            }
            &Body::Routine(Routine::Fft { rows, len, inverse }) => fft::plan(self, rows, len, inverse, [0, output]),
            &Body::Routine(Routine::RealFft { rows, len, inverse }) => fft::plan_real(self, rows, len, inverse),
            Body::QuantizedProduct(product, matrix) => {
                quantized::plan(self, product, *matrix, &fused::with_outputs_from(&product.epilogue, output))
            }
            Body::Routine(Routine::Quantize(_)) => Err(refuse("quantising has no GPU kernel")),
            Body::Routine(Routine::Decompose(..)) => Err(refuse("decompositions have no GPU kernel")),
        }
    }

    fn is_general(&self, elements: usize) -> bool {
        self.general || elements < SMALL
    }

    /// A new operand that lives as long as one launch.
    fn scratch(&mut self, lane: Lane, len: usize) -> usize {
        self.operands.push(Type::new(lane.dtype(), len));
        self.operands.len() - 1
    }

    fn lane(&self, operand: usize) -> Lane {
        self.operands[operand].dtype.lane()
    }

    /// Plans `whole`, or if that binds too many buffers, `parts` instead.
    fn or_in_parts(
        &mut self,
        whole: impl FnOnce(&mut Plan) -> Planned,
        parts: impl FnOnce(&mut Plan) -> Planned,
    ) -> Planned {
        let (commands, operands) = (self.commands.len(), self.operands.len());
        match whole(self) {
            Err(Refusal::TooManyBuffers) => {
                self.commands.truncate(commands);
                self.operands.truncate(operands);
                parts(self)
            }
            planned => planned,
        }
    }

    /// Runs `body` once for each index below `count`.
    fn for_each(&mut self, count: usize, body: impl for<'a> Fn(&'a Frame<'a>, Value<'a>)) -> Planned {
        self.dispatch(count.div_ceil(THREADS), |frame, workgroup| {
            let index = workgroup * THREADS + frame.thread();
            frame.when(index.less(frame.count(count)), || body(frame, index));
        })
    }

    /// Runs `body` on every thread of so many workgroups, each of which is given its number.
    ///
    /// If that binds too many buffers, the smallest operands are copied into one, and back if written. If it
    /// would take too long for one submission, the workgroups are shared out among several dispatches.
    fn dispatch(&mut self, count: usize, body: impl for<'a> Fn(&'a Frame<'a>, Value<'a>)) -> Planned {
        let most = self.limits.workgroups;
        let grid = |count: usize| [count.div_ceil(count.div_ceil(most)), count.div_ceil(most)];
        let record = |plan: &Plan, packing: &Packing, workgroups: Range<usize>| {
            let frame = Frame::new(&plan.operands, plan.blocks, plan.limits, packing);
            let workgroup = frame.workgroup(grid(workgroups.len())[0]) + frame.count(workgroups.start);
            frame.when(workgroup.less(frame.count(workgroups.end)), || body(&frame, workgroup));
            frame.finish().ok_or_else(|| refuse("it counts past 2^31, and GPUs index in 32 bits"))
        };
        let mut packing = Packing::default();
        let mut recorded = record(self, &packing, 0..count)?;
        if let Some(inlined) = &mut self.inlined {
            inlined.push((recorded, count));
            return Ok(());
        }
        if recorded.bindings.len() > self.limits.bindings {
            packing = recorded.packing(self.limits).ok_or(Refusal::TooManyBuffers)?;
            packing.operand = self.scratch(Lane::U32, packing.words());
            recorded = record(self, &packing, 0..count)?;
        }
        if grid(count)[1] > most || recorded.arguments.len() > MAX_ARGUMENTS {
            return Err(refuse("it is too large for one dispatch"));
        }
        let shader = shader::compile(recorded.code).map_err(Refusal::Other)?;
        let copies: Vec<(Span, Span, bool)> = packing.copies(self.limits);
        self.commands.extend(copies.iter().cloned().map(|(from, to, _)| Command::Copy { from, to }));
        let parts = self.cost.div_ceil(self.limits.submission_cost).clamp(1, count as u64) as usize;
        for part in 0..parts {
            let [start, end] = [part, part + 1].map(|part| (part as u64 * count as u64 / parts as u64) as usize);
            let arguments = match parts {
                1 => recorded.arguments.clone(),
                _ => record(self, &packing, start..end)?.arguments,
            };
            let (bindings, workgroups) = (recorded.bindings.clone(), grid(end - start).map(|len| len as u32));
            self.commands.push(Command::Dispatch { shader: shader.clone(), bindings, arguments, workgroups });
        }
        let written = copies.into_iter().filter(|&(_, _, writes)| writes);
        self.commands.extend(written.map(|(to, from, _)| Command::Copy { from, to }));
        Ok(())
    }
}
