//! A compiled function as a resource: making one, and describing it.

use std::sync::Arc;

use excubecl_ir::{Function, Precision, Step, TensorType, Type};
use excubecl_runtime::file::{Loaded, Port};
use excubecl_runtime::jit::{self, Compiled, Labels, Launch, Options};
use excubecl_runtime::{Buffer, Device, Executable, recording};
use rustler::{Binary, Encoder, Env, Resource, ResourceArc, Term};

use crate::call::require;
use crate::error::{Error, Result};
use crate::terms::{atom, decode, decode_device, encode_device, resource, unexpected};
use crate::{export, storage, trace};

export!(
    program_compile / 4,
    program_load / 4,
    program_record / 1,
    program_signature / 1,
    program_explain / 2,
    program_launches / 1
);

/// Freeing more than this could hold a scheduler for a millisecond.
const MAX_FREED_INLINE: usize = 256 << 10;

pub enum Program {
    Compiled(Arc<Compiled>),
    Loaded(Loaded),
}

#[rustler::resource_impl]
impl Resource for Program {
    fn destructor(self, _: Env<'_>) {
        let is_large = match &self {
            Program::Compiled(compiled) => compiled.bytes > MAX_FREED_INLINE && Arc::strong_count(compiled) == 1,
            Program::Loaded(_) => true,
        };
        if is_large {
            // If no thread starts, the closure and the program are dropped here.
            let _ = std::thread::Builder::new().spawn(move || drop(self));
        }
    }
}

impl Program {
    pub fn decode<'a>(term: Term<'a>) -> Result<&'a Program> {
        resource(term, "a program's reference")
    }

    pub fn executable(&self) -> Result<&Arc<Executable>> {
        match self {
            Program::Compiled(compiled) => Ok(&compiled.executable),
            Program::Loaded(loaded) => Ok(&loaded.entry()?.executable),
        }
    }

    pub fn compiled(&self) -> Result<&Compiled> {
        match self {
            Program::Compiled(compiled) => Ok(compiled),
            Program::Loaded(_) => {
                Err(Error::invalid("a program from an exported file has no graph: look at it with `excubecl inspect`"))
            }
        }
    }
}

fn program_compile<'a>(env: Env<'a>, [trace, settings @ ..]: [Term<'a>; 4]) -> Result<Term<'a>> {
    require(Device::Cpu)?;
    let trace = trace::decode(trace)?;
    compile(env, settings, move || Ok(excubecl_frontend::lower(&trace)?))
}

fn program_load<'a>(env: Env<'a>, [recorded, settings @ ..]: [Term<'a>; 4]) -> Result<Term<'a>> {
    require(Device::Cpu)?;
    let bytes = decode::<Binary>(recorded, "a recorded graph")?.as_slice();
    compile(env, settings, || recording::decode(bytes))
}

fn compile<'a>(
    env: Env<'a>,
    [device, optimize, precision]: [Term<'a>; 3],
    function: impl FnOnce() -> excubecl_runtime::Result<Function> + Send,
) -> Result<Term<'a>> {
    let eager = optimize.atom_to_string().is_ok_and(|atom| atom == "eager");
    let optimize = eager || decode(optimize, "a boolean for :optimize")?;
    let options = Options { device: decode_device(device)?, optimize, eager, precision: decode_precision(precision)? };
    let (compiled, cached) = jit::on_large_stack(|| jit::find_or_compile(function()?, options))?;
    Ok(describe(env, &compiled, cached))
}

fn decode_precision(term: Term) -> Result<Precision> {
    match term.atom_to_string().as_deref() {
        Ok("exact") => Ok(Precision::Exact),
        Ok("bf16") => Ok(Precision::Bf16),
        Ok("int8") => Ok(Precision::Int8),
        _ => Err(unexpected(term, "a precision")),
    }
}

/// What `ExCubecl.Program.build/2` takes.
pub fn describe<'a>(env: Env<'a>, compiled: &Arc<Compiled>, cached: bool) -> Term<'a> {
    describe_any(env, Program::Compiled(compiled.clone()), cached, compiled.bytes)
}

/// `bytes` is roughly how much memory it holds.
pub fn describe_any(env: Env, resource: Program, cached: bool, bytes: usize) -> Term {
    let executables = match &resource {
        Program::Compiled(compiled) => vec![compiled.executable.clone()],
        Program::Loaded(loaded) => loaded.entries().iter().map(|entry| entry.executable.clone()).collect(),
    };
    let steps = executables.iter().flat_map(|executable| &executable.program().steps);
    let fallbacks = executables.iter().flat_map(|executable| {
        let kernels = executable.program().kernels.iter().enumerate();
        kernels.filter_map(|(index, kernel)| executable.placement(index).fallback.map(|why| (kernel.kind(), why)))
    });
    map!(env, {
        ref: ResourceArc::new(resource),
        cached: cached,
        bytes: bytes,
        result_bytes: total_size(executables.iter().flat_map(|executable| executable.result_types())),
        kernels: steps.filter(|step| matches!(step, Step::Launch { .. })).count(),
        fallbacks: fallbacks.collect::<Vec<_>>(),
    })
}

pub fn total_size(types: impl Iterator<Item = Type>) -> usize {
    types.map(Type::size).fold(0, usize::saturating_add)
}

fn program_record<'a>(env: Env<'a>, [program]: [Term<'a>; 1]) -> Result<Term<'a>> {
    require(Device::Cpu)?;
    let bytes = recording::encode(&Program::decode(program)?.compiled()?.function)?;
    let buffer = Buffer::from_bytes(Device::Cpu, Type::new(excubecl_ir::DType::U8, bytes.len()), &bytes)?;
    storage::encode_bytes(env, &buffer, 0..bytes.len())
}

fn program_signature<'a>(env: Env<'a>, [program]: [Term<'a>; 1]) -> Result<Term<'a>> {
    require(Device::Cpu)?;
    Ok(match Program::decode(program)? {
        Program::Compiled(compiled) => {
            let Function { inputs, outputs, .. } = &*compiled.function;
            export::encode_signature(env, &Port::numbered(inputs), &Port::numbered(outputs))
        }
        Program::Loaded(loaded) => {
            loaded.entry().map(|entry| export::encode_signature(env, &entry.inputs, &entry.outputs))?
        }
    })
}

/// The labels are `nil`, or `{trace, input_names, layers}`.
fn program_explain<'a>(env: Env<'a>, [program, labels]: [Term<'a>; 2]) -> Result<Term<'a>> {
    require(Device::Cpu)?;
    let labels = match decode(labels, "a trace with its labels")? {
        Some((trace, inputs, layers)) => Some(Labels::new(trace::decode(trace)?, inputs, layers)),
        None => None,
    };
    let explanation = Program::decode(program)?.compiled()?.explain(labels.as_ref())?;
    let drawing = explanation.drawing;
    Ok(map!(env, {
        __struct__: atom(env, "Elixir.ExCubecl.Explanation"),
        device: encode_device(env, explanation.device),
        graph: explanation.graph,
        rewritten: explanation.rewritten,
        op_count: explanation.op_count,
        rules: explanation.rules,
        kernels: explanation.launches.iter().map(|launch| encode_launch(env, launch)).collect::<Vec<_>>(),
        steps: explanation.steps,
        peak_bytes: explanation.peak_bytes,
        drawing: map!(env, { nodes: drawing.nodes, edges: Vec::from_iter(drawing.edges) }),
    }))
}

/// As much of an explanation's kernels as is known without a graph.
fn program_launches<'a>(env: Env<'a>, [program]: [Term<'a>; 1]) -> Result<Term<'a>> {
    require(Device::Cpu)?;
    let launches = match Program::decode(program)? {
        Program::Compiled(compiled) => compiled.explain(None)?.launches,
        Program::Loaded(loaded) => {
            loaded.entry().map(|entry| Launch::all(&entry.executable, &entry.inputs, &entry.outputs))?
        }
    };
    Ok(launches.iter().map(|launch| encode_launch(env, launch)).collect::<Vec<_>>().encode(env))
}

fn encode_launch<'a>(env: Env<'a>, launch: &Launch) -> Term<'a> {
    let names = |types: &[TensorType]| types.iter().map(TensorType::to_string).collect::<Vec<_>>().encode(env);
    map!(env, {
        step: launch.step,
        loop_step: launch.loop_step,
        kind: launch.kind,
        device: encode_device(env, launch.device),
        fallback: launch.fallback,
        ops: launch.ops,
        boundary: launch.boundary,
        inputs: names(&launch.inputs),
        outputs: names(&launch.outputs),
        shapes: launch.shapes,
        layers: launch.layers,
        reads: launch.reads,
        flops: launch.flops,
        bytes: launch.bytes,
        code: launch.code,
        wgsl: launch.wgsl,
    })
}
