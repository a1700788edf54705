//! Writing exported files, and loading them as programs.

use std::path::PathBuf;

use excubecl_runtime::file::{self, Definition, DeviceKind, ExportOptions, Exported, Loaded, LoadedEntry, Port};
use excubecl_runtime::{Buffer, Device};
use rustler::types::atom;
use rustler::{Binary, Encoder, Env, ResourceArc, Term};

use crate::call::require;
use crate::error::{Error, Result};
use crate::program::{Program, describe_any, total_size};
use crate::storage::{Storage, host_buffer};
use crate::terms::{cpu, decode, decode_device, encode_dtype, gpu, unexpected};

export!(file_export / 4, file_load / 2);

/// Any GPU's scheduler is the dirty IO one, which suits waiting for a disk too.
const WAITING: Device = Device::Gpu(0);

fn file_export<'a>(env: Env<'a>, [entries, devices, state, path]: [Term<'a>; 4]) -> Result<Term<'a>> {
    require(WAITING)?;
    let definitions = decode::<Vec<Term>>(entries, "a list of entries")?.into_iter().map(decode_definition);
    let definitions = definitions.collect::<Result<Vec<_>>>()?;
    let devices = decode::<Vec<Term>>(devices, "a list for :devices")?.into_iter().map(decode_kind);
    let options = ExportOptions { devices: devices.collect::<Result<_>>()?, state: decode(state, "names for :state")? };
    file::export_entries(&definitions, &options, &decode_path(path)?)?;
    Ok(atom::ok().encode(env))
}

/// `{name, program, frozen, names, optimize}`. Each of `frozen` is a tensor's reference, a binary, or `nil` for an
/// input. `names` has those of the inputs and those of the outputs, or is `nil` for their positions.
fn decode_definition(entry: Term) -> Result<Definition> {
    let (name, program, frozen, names, optimize): (String, Term, Term, Term, Term) = decode(entry, "a named entry")?;
    let compiled = Program::decode(program)?.compiled()?;
    let (frozen, types) = (decode::<Vec<Term>>(frozen, "a list of weights")?, &compiled.function.graph.parameters);
    if frozen.len() != types.len() {
        return Err(Error::invalid(format!("expected {} arguments, got {}", types.len(), frozen.len())));
    }
    let weight = |(term, &ty): (Term, _)| -> Result<Option<Buffer>> {
        match Binary::from_term(term) {
            _ if atom::nil() == term => Ok(None),
            Ok(binary) => host_buffer(binary, ty).map(Some),
            Err(_) => Storage::decode(term)?.buffer().map(Some),
        }
    };
    let frozen = frozen.into_iter().zip(types).map(weight).collect::<Result<_>>()?;
    let (precision, optimize) = (compiled.options.precision, decode(optimize, "a boolean for :optimize")?);
    let mut definition = Definition { name, precision, optimize, ..Definition::new(&compiled.function, frozen) };
    if let Some(names) = decode(names, "the names of the inputs and of the outputs")? {
        (definition.input_names, definition.output_names) = names;
    }
    Ok(definition)
}

/// Describes the whole file as a program, with `entries`: each one's name, reference and signature.
fn file_load<'a>(env: Env<'a>, [path, device]: [Term<'a>; 2]) -> Result<Term<'a>> {
    require(WAITING)?;
    let exported = Exported::open(&decode_path(path)?)?;
    let loaded = exported.load(decode_device(device)?)?;
    let describe = |chosen: Loaded| {
        let LoadedEntry { name, inputs, outputs, executable, .. } = &**chosen.entry()?;
        Ok(map!(env, {
            name: name,
            ref: ResourceArc::new(Program::Loaded(chosen.clone())),
            result_bytes: total_size(executable.result_types()),
            inputs: encode_ports(env, inputs),
            outputs: encode_ports(env, outputs),
        }))
    };
    let entries = loaded.each().map(describe).collect::<Result<Vec<_>>>()?;
    // Running it reads about every weight into memory.
    let bytes = total_size(exported.manifest().weights.iter().copied());
    let whole = describe_any(env, Program::Loaded(loaded), false, bytes);
    Ok(whole.map_put(crate::terms::atom(env, "entries"), entries).expect("a description is a map"))
}

pub fn encode_signature<'a>(env: Env<'a>, inputs: &[Port], outputs: &[Port]) -> Term<'a> {
    map!(env, { inputs: encode_ports(env, inputs), outputs: encode_ports(env, outputs) })
}

pub fn encode_ports<'a>(env: Env<'a>, ports: &[Port]) -> Term<'a> {
    let encode = |Port { name, ty, is_state }: &Port| {
        let dtype = encode_dtype(env, ty.dtype);
        map!(env, { name: name, state: is_state, dtype: dtype, complex: ty.complex, shape: ty.shape[..] })
    };
    ports.iter().map(encode).collect::<Vec<_>>().encode(env)
}

fn decode_kind(term: Term) -> Result<DeviceKind> {
    match term {
        _ if cpu() == term => Ok(DeviceKind::Cpu),
        _ if gpu() == term => Ok(DeviceKind::Gpu),
        _ => Err(unexpected(term, ":cpu or :gpu among the :devices")),
    }
}

fn decode_path(term: Term) -> Result<PathBuf> {
    decode::<&str>(term, "a path in UTF-8").map(PathBuf::from)
}
