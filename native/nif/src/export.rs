//! Writing exported files, and loading them as programs.

use std::path::PathBuf;

use excubecl_runtime::file::{self, DeviceKind, ExportOptions, Exported};
use excubecl_runtime::{Buffer, Device};
use rustler::types::atom;
use rustler::{Binary, Encoder, Env, Term};

use crate::call::require;
use crate::error::{Error, Result};
use crate::program::{Program, describe_any, total_size};
use crate::storage::{Storage, host_buffer};
use crate::terms::{cpu, decode, decode_device, gpu, unexpected};

export!(file_export / 5, file_load / 2);

/// Any GPU's scheduler is the dirty IO one, which suits waiting for a disk too.
const WAITING: Device = Device::Gpu(0);

/// Each of `frozen` is a tensor's reference, a binary, or `nil` for an input.
fn file_export<'a>(env: Env<'a>, [program, frozen, devices, optimize, path]: [Term<'a>; 5]) -> Result<Term<'a>> {
    require(WAITING)?;
    let compiled = Program::decode(program)?.compiled()?;
    let function = &compiled.function;
    let (frozen, types) = (decode::<Vec<Term>>(frozen, "a list of weights")?, &function.graph.parameters);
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
    let frozen = frozen.into_iter().zip(types).map(weight).collect::<Result<Vec<_>>>()?;
    let devices = decode::<Vec<Term>>(devices, "a list for :devices")?.into_iter().map(decode_kind);
    let options = ExportOptions {
        devices: devices.collect::<Result<_>>()?,
        optimize: decode(optimize, "a boolean for :optimize")?,
        precision: compiled.options.precision,
    };
    file::export(function, &frozen, &options, &decode_path(path)?)?;
    Ok(atom::ok().encode(env))
}

fn file_load<'a>(env: Env<'a>, [path, device]: [Term<'a>; 2]) -> Result<Term<'a>> {
    require(WAITING)?;
    let exported = Exported::open(&decode_path(path)?)?;
    // Running it reads about every weight into memory.
    let bytes = total_size(exported.manifest().weights.iter().copied());
    Ok(describe_any(env, Program::Loaded(exported.load(decode_device(device)?)?), false, bytes))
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
