//! Plans a kernel as dispatches that fit a device's limits.
//!
//! Every planner below names operands by their number in the [`GpuKernel`], inputs and outputs alike. Work
//! below [`SMALL`] takes one general shader whatever its shape, because its time is all in the launch; larger
//! work picks among a few faster forms.

mod attention;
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

use excubecl_ir::{Body, Instruction, Kernel, Lane, Routine, Type};

use crate::kernel::{Command, MAX_ARGUMENTS, Span};
use crate::shader::{self, THREADS, Value};
use crate::{GpuKernel, Limits, Unsupported};
use frame::{Frame, Packing};

/// In elements. A GPU moves this many in about a microsecond.
const SMALL: usize = 1 << 16;
/// About as many workgroups as the largest GPUs run at once.
const BUSY_WORKGROUPS: usize = 1024;

struct Plan {
    limits: Limits,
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

pub fn plan(kernel: &Kernel, limits: Limits) -> Result<GpuKernel, Unsupported> {
    let Kernel { inputs, outputs, .. } = kernel;
    let operands = [&inputs[..], outputs].concat();
    let mut plan = Plan { limits: limits.meet(Limits::WIDEST), operands, commands: Vec::new() };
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

/// WGSL has no f64, and where an adapter adds it, its functions are wrong. Its bits can still be moved and sorted.
fn computes_in_f64(kernel: &Kernel) -> bool {
    let is_f64 = |ty: &Type| ty.dtype.lane() == Lane::F64;
    let in_code = kernel.fused().is_some_and(|fused| {
        use Instruction::{Bitcast, Constant, Load, Select};
        fused.instructions.iter().any(|(instruction, lane)| {
            !matches!(instruction, Constant(_) | Load(_) | Select(..) | Bitcast(_))
                && (*lane == Lane::F64 || instruction.operands().any(|at| fused.instructions[at].1 == Lane::F64))
        })
    });
    in_code
        || match &kernel.body {
            Body::Product(product) => product.lane == Lane::F64 || kernel.inputs[..2].iter().any(is_f64),
            Body::Routine(Routine::Scatter(scatter)) => scatter.add && is_f64(&kernel.outputs[0]),
            Body::Routine(Routine::Scan { .. } | Routine::Fft { .. } | Routine::RealFft { .. }) => {
                is_f64(&kernel.outputs[0])
            }
            _ => false,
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
            Body::Routine(Routine::Decompose(..)) => Err(refuse("decompositions have no GPU kernel")),
        }
    }

    /// A new operand that lives as long as one launch.
    fn scratch(&mut self, lane: Lane, len: usize) -> usize {
        self.operands.push(Type::new(lane.dtype(), len));
        self.operands.len() - 1
    }

    fn lane(&self, operand: usize) -> Lane {
        self.operands[operand].dtype.lane()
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
