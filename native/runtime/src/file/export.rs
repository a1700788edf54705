//! Compiles a function for each kind of device, and writes the plans with the weights that they read.
//!
//! The compiler sees weights as parameters, as it does under `jit`, so both run the same kernels.

use std::path::Path;

use excubecl_ir::{Function, Op, Precision, Program, Step, Target, Type};
use rustc_hash::{FxHashMap, FxHashSet};

use super::container::writer;
use super::{DeviceKind, Manifest, Plan, shaders};
use crate::{Buffer, Device, Error, Result, jit};

#[derive(Clone, Debug)]
pub struct ExportOptions {
    pub devices: Vec<DeviceKind>,
    /// Whether to rewrite and fuse.
    pub optimize: bool,
    pub precision: Precision,
}

impl Default for ExportOptions {
    fn default() -> ExportOptions {
        ExportOptions { devices: vec![DeviceKind::Cpu], optimize: true, precision: Precision::Exact }
    }
}

/// `frozen` has an entry for each of the function's inputs. Those that are `None` are the inputs of the file.
pub fn export(function: &Function, frozen: &[Option<Buffer>], options: &ExportOptions, path: &Path) -> Result<()> {
    jit::on_large_stack(|| {
        jit::verify(function)?;
        check(function, frozen)?;
        let mut devices = options.devices.clone();
        devices.sort();
        devices.dedup();
        if devices.is_empty() {
            return Err(Error::invalid("a file needs a plan for at least one device"));
        }
        let on_host =
            frozen.iter().map(|weight| weight.as_ref().map(|weight| weight.to_device(Device::Cpu)).transpose());
        let frozen = on_host.collect::<Result<Vec<_>>>()?;
        let compiled = devices.iter().map(|&device| compile(function, device, options));
        let compiled = compiled.collect::<Result<Vec<_>>>()?;

        let (mut weights, mut plans, mut encoded) = (Weights::default(), Vec::new(), Vec::new());
        for (&device, program) in devices.iter().zip(&compiled) {
            let shaders = if device == DeviceKind::Gpu { shaders::encode(&program.kernels)? } else { Vec::new() };
            let program = encode(&freeze(program, &frozen, &mut weights))?;
            plans.push(Plan { device, program_size: program.len(), shaders_size: shaders.len() });
            encoded.extend([program, shaders]);
        }
        let inputs = function.inputs.iter().zip(&frozen).filter(|(_, weight)| weight.is_none());
        let manifest = Manifest {
            inputs: inputs.map(|(input, _)| input.clone()).collect(),
            outputs: function.outputs.clone(),
            plans,
            weights: weights.types,
        };
        manifest.check_tensors()?;
        let sections: Vec<_> = encoded.iter().map(Vec::as_slice).chain(weights.contents).collect();
        writer::write(path, &manifest, &sections)
    })
}

fn check(function: &Function, frozen: &[Option<Buffer>]) -> Result<()> {
    for node in jit::nodes(&function.graph) {
        if let Op::Callback(callback) = &node.op {
            return Err(Error::invalid(format!(
                "cannot export the callback {}: an exported file runs without Elixir. Return its inputs instead",
                callback.name
            )));
        }
    }
    let types = &function.graph.parameters;
    if frozen.len() != types.len() {
        return Err(Error::invalid(format!("expected {} arguments, got {}", types.len(), frozen.len())));
    }
    for (index, (&expected, weight)) in types.iter().zip(frozen).enumerate() {
        if let Some(found) = weight.as_ref().map(Buffer::ty).filter(|&found| found != expected) {
            return Err(Error::invalid(format!("expected argument {index} to be a {expected}, got a {found}")));
        }
    }
    Ok(())
}

fn compile(function: &Function, device: DeviceKind, options: &ExportOptions) -> Result<Program> {
    let target = if device == DeviceKind::Gpu { shaders::target()? } else { Target::CPU };
    let options = excubecl_compiler::Options { target, optimize: options.optimize, precision: options.precision };
    let program = excubecl_compiler::compile(&function.graph, options).program;
    program.verify().map_err(|rule| Error::Internal(format!("the compiler made an invalid program: {rule}")))?;
    Ok(program)
}

/// An exact program has nothing after it, so that older libraries can read it.
fn encode(program: &Program) -> Result<Vec<u8>> {
    match program.precision {
        Precision::Exact => writer::encode(program, "a plan"),
        precision => writer::encode(&(program, precision), "a plan"),
    }
}

/// Equal tensors, such as tied embeddings, are stored once for all plans.
#[derive(Default)]
struct Weights<'a> {
    types: Vec<Type>,
    contents: Vec<&'a [u8]>,
    indices: FxHashMap<(Type, &'a [u8]), usize>,
}

impl<'a> Weights<'a> {
    fn index(&mut self, ty: Type, bytes: &'a [u8]) -> usize {
        *self.indices.entry((ty, bytes)).or_insert_with(|| {
            self.types.push(ty);
            self.contents.push(bytes);
            self.types.len() - 1
        })
    }
}

/// The program with its literals, and the frozen parameters that it reads, as the file's weights.
fn freeze<'a>(program: &'a Program, frozen: &'a [Option<Buffer>], weights: &mut Weights<'a>) -> Program {
    let read = slots_read(program);
    let (mut parameters, mut steps) = (Vec::new(), Vec::new());
    for (&slot, weight) in program.parameters.iter().zip(frozen) {
        match weight.as_ref().and_then(Buffer::host_bytes) {
            None => parameters.push(slot),
            Some(_) if !read.contains(&slot) => {}
            Some(bytes) => steps.push(Step::Literal { literal: weights.index(program.slots[slot], bytes), to: slot }),
        }
    }
    let added = steps.len();
    steps.extend(program.steps.iter().cloned().map(|mut step| {
        match &mut step {
            Step::Literal { literal, .. } => {
                let own = &program.literals[*literal];
                *literal = weights.index(own.ty, &own.bytes);
            }
            Step::Jump(to) | Step::JumpIfZero { to, .. } | Step::CountDown(to) => *to += added,
            Step::Launch { .. } | Step::Assign(_) | Step::Release(_) | Step::Callback { .. } | Step::StartCount(_) => {}
        }
        step
    }));
    Program { parameters, steps, literals: Vec::new(), ..program.clone() }
}

/// A kernel that writes part of an output reads it too.
fn slots_read(program: &Program) -> FxHashSet<usize> {
    let mut read: FxHashSet<_> = program.results.iter().copied().collect();
    for step in &program.steps {
        match step {
            Step::Launch { inputs, outputs, .. } => read.extend(inputs.iter().chain(outputs)),
            Step::Callback { inputs, .. } => read.extend(inputs),
            Step::Assign(moves) => read.extend(moves.iter().map(|moved| moved.from)),
            Step::JumpIfZero { predicate: slot, .. } | Step::StartCount(slot) => read.extend([slot]),
            Step::Literal { .. } | Step::Release(_) | Step::Jump(_) | Step::CountDown(_) => {}
        }
    }
    read
}
