//! Compiles functions for each kind of device, and writes the plans with the weights that they read.
//!
//! The compiler sees weights as parameters, as it does under `jit`, so both run the same kernels.

use std::path::Path;

use excubecl_ir::{Function, Op, Precision, Program, Step, Target, TensorType, Type};
use rustc_hash::{FxHashMap, FxHashSet};

use super::container::writer;
use super::{DEFAULT_ENTRY, DeviceKind, Entry, Manifest, Plan, Port, shaders};
use crate::{Buffer, Device, Error, Result, jit};

#[derive(Clone, Debug)]
pub struct ExportOptions {
    pub devices: Vec<DeviceKind>,
    /// The inputs and outputs that are state: those with one of these names, or with one and a dot at their start.
    pub state: Vec<String>,
}

impl Default for ExportOptions {
    fn default() -> ExportOptions {
        ExportOptions { devices: vec![DeviceKind::Cpu], state: Vec::new() }
    }
}

/// What becomes one entry.
pub struct Definition<'a> {
    pub name: String,
    pub function: &'a Function,
    /// One for each of the function's inputs. Those that are `None` are the inputs of the entry.
    pub frozen: Vec<Option<Buffer>>,
    pub input_names: Vec<String>,
    pub output_names: Vec<String>,
    pub precision: Precision,
    /// Whether to rewrite and fuse.
    pub optimize: bool,
}

impl<'a> Definition<'a> {
    /// An exact and optimised one, whose inputs and outputs are named by their positions.
    pub fn new(function: &'a Function, frozen: Vec<Option<Buffer>>) -> Definition<'a> {
        let positions = |count| (0..count).map(|at: usize| at.to_string()).collect();
        Definition {
            name: DEFAULT_ENTRY.into(),
            function,
            input_names: positions(frozen.iter().filter(|weight| weight.is_none()).count()),
            output_names: positions(function.outputs.len()),
            frozen,
            precision: Precision::Exact,
            optimize: true,
        }
    }

    /// With no plans yet.
    fn entry(&self, state: &[String]) -> Result<Entry> {
        jit::verify(self.function)?;
        check(self.function, &self.frozen)?;
        let ports = |names: &[String], types: Vec<&TensorType>| {
            if names.len() != types.len() {
                return Err(Error::invalid(format!("expected {} names, got {}", types.len(), names.len())));
            }
            let is_state = |name| state.iter().any(|start| is_within(name, start));
            let port = |(name, ty): (_, &TensorType)| Port {
                name: String::clone(name),
                ty: ty.clone(),
                is_state: is_state(name),
            };
            Ok(names.iter().zip(types).map(port).collect())
        };
        let inputs = self.function.inputs.iter().zip(&self.frozen).filter(|(_, weight)| weight.is_none());
        Ok(Entry {
            name: self.name.clone(),
            inputs: ports(&self.input_names, inputs.map(|(input, _)| input).collect())?,
            outputs: ports(&self.output_names, self.function.outputs.iter().collect())?,
            plans: Vec::new(),
        })
    }
}

/// Writes a file with the one entry of [`Definition::new`].
pub fn export(function: &Function, frozen: &[Option<Buffer>], options: &ExportOptions, path: &Path) -> Result<()> {
    export_entries(&[Definition::new(function, frozen.into())], options, path)
}

pub fn export_entries(definitions: &[Definition], options: &ExportOptions, path: &Path) -> Result<()> {
    jit::on_large_stack(|| {
        let entries = definitions.iter().map(|definition| definition.entry(&options.state));
        let mut manifest = Manifest { entries: entries.collect::<Result<_>>()?, weights: Vec::new() };
        manifest.check()?;
        check_state(&manifest, &options.state)?;
        let mut devices = options.devices.clone();
        devices.sort();
        devices.dedup();
        if devices.is_empty() {
            return Err(Error::invalid("a file needs a plan for at least one device"));
        }
        let prepare = |definition: &Definition| {
            let on_host = |weight: &Option<Buffer>| weight.as_ref().map(|weight| weight.to_device(Device::Cpu));
            let frozen = definition.frozen.iter().map(|weight| on_host(weight).transpose());
            let programs = devices.iter().map(|&device| compile(definition, device));
            Ok((frozen.collect::<Result<Vec<_>>>()?, programs.collect::<Result<Vec<_>>>()?))
        };
        let prepared = definitions.iter().map(prepare).collect::<Result<Vec<_>>>()?;

        let (mut weights, mut encoded) = (Weights::default(), Vec::new());
        for (entry, (frozen, programs)) in manifest.entries.iter_mut().zip(&prepared) {
            for (&device, program) in devices.iter().zip(programs) {
                let shaders = if device == DeviceKind::Gpu { shaders::encode(program)? } else { Vec::new() };
                let program = encode(&freeze(program, frozen, &mut weights))?;
                entry.plans.push(Plan { device, program_size: program.len(), shaders_size: shaders.len() });
                encoded.extend([program, shaders]);
            }
        }
        manifest.weights = weights.types;
        let sections: Vec<_> = encoded.iter().map(Vec::as_slice).chain(weights.contents).collect();
        writer::write(path, &manifest, &sections)
    })
}

fn is_within(name: &str, start: &str) -> bool {
    name.strip_prefix(start).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// State that is never read, or never written, comes from a slip in the names.
fn check_state(manifest: &Manifest, starts: &[String]) -> Result<()> {
    let state = manifest.state();
    let unmatched = starts.iter().filter(|start| !state.iter().any(|port| is_within(&port.name, start)));
    let inputs: FxHashSet<_> = manifest.entries.iter().flat_map(|entry| &entry.inputs).map(|port| &port.name).collect();
    let outputs: FxHashSet<_> =
        manifest.entries.iter().flat_map(|entry| &entry.outputs).map(|port| &port.name).collect();
    for name in unmatched.chain(state.iter().map(|port| &port.name)) {
        if !inputs.contains(name) {
            return Err(Error::invalid(format!("the state {name} is no input: pass a template under that name")));
        } else if !outputs.contains(name) {
            return Err(Error::invalid(format!("the state {name} is no output: return it under that name")));
        }
    }
    Ok(())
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

fn compile(definition: &Definition, device: DeviceKind) -> Result<Program> {
    let target = if device == DeviceKind::Gpu { shaders::target()? } else { Target::CPU };
    let Definition { optimize, precision, .. } = *definition;
    let options = excubecl_compiler::Options { target, optimize, precision, has_native_loops: false };
    let program = excubecl_compiler::compile(&definition.function.graph, options).program;
    program.verify().map_err(|rule| Error::Internal(format!("the compiler made an invalid program: {rule}")))?;
    Ok(program)
}

/// An exact program has nothing after it, as in the files from before there was a choice.
fn encode(program: &Program) -> Result<Vec<u8>> {
    match program.precision {
        Precision::Exact => writer::encode(program, "a plan"),
        precision => writer::encode(&(program, precision), "a plan"),
    }
}

/// Equal tensors, such as tied embeddings, are stored once for all entries and plans.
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
