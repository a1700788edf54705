//! Plans a kernel as dispatches that fit a device's limits.
//!
//! Every planner below names operands by their number in the [`GpuKernel`], inputs and outputs alike. Work
//! below [`SMALL`] takes one general shader whatever its shape, because its time is all in the launch; larger
//! work picks among a few faster forms.

mod attention;
mod buffer;
mod evaluate;
mod fft;
mod frame;
mod fused;
mod panel;
mod product;
mod reduce;
mod scan;
mod scatter;
mod sort;
mod team;

use excubecl_ir::{Binary, Body, DType, Instruction, Kernel, Lane, Precision, Routine, Type};

use crate::kernel::{Command, MAX_ARGUMENTS, Span, padded_words};
use crate::shader::{self, THREADS, Value};
use crate::{GpuKernel, Limits, Unsupported};
use frame::{Frame, Packing};

/// In elements. A GPU moves this many in about a microsecond.
const SMALL: usize = 1 << 16;
/// About as many workgroups as the largest GPUs run at once.
const BUSY_WORKGROUPS: usize = 1024;

struct Plan {
    limits: Limits,
    #[expect(dead_code)]
    precision: Precision,
    /// Whether work of every size takes the general shaders.
    general: bool,
    operands: Vec<Type>,
    commands: Vec<Command>,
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
    let operands = [&inputs[..], outputs].concat();
    if operands.iter().any(|&ty| u32::try_from(padded_words(ty).max(ty.len.saturating_add(7))).is_err()) {
        return Err(Unsupported("an operand has 2^32 words or elements or more, and GPUs index in 32 bits".into()));
    }
    let mut plan = Plan { limits: limits.meet(Limits::WIDEST), precision, general, operands, commands: Vec::new() };
    plan.kernel(kernel).map_err(|refusal| match refusal {
        Refusal::Other(unsupported) => unsupported,
        Refusal::TooManyBuffers => Unsupported(format!(
            "its operands need more than the {} buffers of {} bytes that one dispatch can bind",
            limits.bindings, limits.buffer_bytes
        )),
    })?;
    let scratch = plan.operands.split_off(inputs.len() + outputs.len());
    Ok(GpuKernel { inputs: inputs.clone(), outputs: outputs.clone(), scratch, commands: plan.commands })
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
        Body::Product(product) => product.epilogue.instructions.iter().any(computes),
        _ if kernel.outputs[0].dtype != DType::F64 => false,
        Body::Routine(Routine::Scatter(scatter)) => scatter.add,
        Body::Routine(Routine::Scan { reduction, .. }) => !only_orders(reduction.binary()),
        body => !matches!(body, Body::Routine(Routine::Sort { .. })),
    }
}

impl Plan {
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
            Body::Routine(Routine::Quantize(_)) | Body::QuantizedProduct(..) => {
                Err(refuse("only the CPU has this kernel"))
            }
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
    /// If that binds too many buffers, the smallest operands are copied into one, and back if written.
    fn dispatch(&mut self, count: usize, body: impl for<'a> Fn(&'a Frame<'a>, Value<'a>)) -> Planned {
        let height = count.div_ceil(self.limits.workgroups);
        let width = count.div_ceil(height);
        let record = |plan: &Plan, packing: &Packing| {
            let frame = Frame::new(&plan.operands, plan.limits, packing);
            let workgroup = frame.workgroup(width);
            frame.when(workgroup.less(frame.count(count)), || body(&frame, workgroup));
            frame.finish().ok_or_else(|| refuse("it counts past 2^31, and GPUs index in 32 bits"))
        };
        let mut packing = Packing::default();
        let mut recorded = record(self, &packing)?;
        if recorded.bindings.len() > self.limits.bindings {
            packing = recorded.packing(self.limits).ok_or(Refusal::TooManyBuffers)?;
            packing.operand = self.scratch(Lane::U32, packing.words());
            recorded = record(self, &packing)?;
        }
        if height > self.limits.workgroups || recorded.arguments.len() > MAX_ARGUMENTS {
            return Err(refuse("it is too large for one dispatch"));
        }
        let shader = shader::compile(recorded.code).map_err(Refusal::Other)?;
        let (bindings, arguments) = (recorded.bindings, recorded.arguments);
        let copies: Vec<(Span, Span, bool)> = packing.copies(self.limits);
        self.commands.extend(copies.iter().cloned().map(|(from, to, _)| Command::Copy { from, to }));
        self.commands.push(Command::Dispatch {
            shader,
            bindings,
            arguments,
            workgroups: [width as u32, height as u32],
        });
        let written = copies.into_iter().filter(|&(_, _, writes)| writes);
        self.commands.extend(written.map(|(to, from, _)| Command::Copy { from, to }));
        Ok(())
    }
}
