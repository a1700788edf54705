//! From the files on the command line to a program's inputs.

use std::path::{Path, PathBuf};

use excubecl_ir::DType;
use excubecl_runtime::file::{Port, State, by_name, missing};
use excubecl_runtime::{Buffer, Device};

use crate::{Result, npy, npz};

struct File<'a> {
    /// From `NAME=PATH`.
    name: Option<&'a str>,
    path: &'a Path,
    bytes: Vec<u8>,
}

/// A `.npy` file, or a member of a `.npz` file.
struct Array<'a> {
    name: Option<&'a str>,
    file: &'a File<'a>,
    member: Option<npz::Member<'a>>,
}

/// Arrays go by their names if all have one, and otherwise in order. State that is left out is as a new one's.
pub fn read(arguments: &[PathBuf], ports: &[Port]) -> Result<Vec<Buffer>> {
    let files = arguments.iter().map(|argument| File::read(argument)).collect::<Result<Vec<_>>>()?;
    let arrays = files.iter().map(|file| file.arrays(ports)).collect::<Result<Vec<_>>>()?;
    let arrays: Vec<_> = arrays.iter().flatten().collect();
    let names = match arrays.iter().map(|array| array.name).collect::<Option<Vec<_>>>() {
        Some(names) => names,
        None => names_in_order(&arrays, ports)?,
    };
    let input = |(array, port): (Option<&Array>, &Port)| match array {
        Some(array) => {
            array.decode(port).map_err(|error| format!("input {}: {}: {error}", port.name, array.path()).into())
        }
        None if port.is_state => Ok(State::initial(port)?),
        None => Err(missing(port).into()),
    };
    by_name(ports, "input", names.into_iter().zip(arrays))?.into_iter().zip(ports).map(input).collect()
}

/// With no arguments, floats are from -1 to 1, and integers are 0 or 1, which suits indices and masks alike.
pub fn read_or_make_up(arguments: &[PathBuf], ports: &[Port]) -> Result<Vec<Buffer>> {
    if !arguments.is_empty() {
        return read(arguments, ports);
    }
    let mut random = fastrand::Rng::with_seed(1);
    let make_up = |port @ Port { ty, .. }: &Port| {
        if port.is_state {
            return State::initial(port);
        }
        Buffer::from_fn(ty.flat(), |bytes| {
            for element in bytes.chunks_exact_mut(ty.dtype.size()) {
                let bits = match ty.dtype {
                    DType::F64 => (2.0 * random.f64() - 1.0).to_bits(),
                    dtype if dtype.is_float() => dtype.encode(2.0 * random.f32() - 1.0).into(),
                    _ => random.bool().into(),
                };
                element.copy_from_slice(&bits.to_le_bytes()[..element.len()]);
            }
            Ok(())
        })
    };
    Ok(ports.iter().map(make_up).collect::<std::result::Result<_, _>>()?)
}

/// The arrays are for all the inputs, or for all but the state. One that has a name must stand in that input's place.
fn names_in_order<'a>(arrays: &[&Array], ports: &'a [Port]) -> Result<Vec<&'a str>> {
    let ports: Vec<_> = ports.iter().filter(|port| arrays.len() == ports.len() || !port.is_state).collect();
    if arrays.len() != ports.len() {
        let ports: Vec<_> = ports.iter().map(|Port { name, ty, .. }| format!("{name}: {ty}")).collect();
        return Err(format!("expected {} .npy files ({}), got {}", ports.len(), ports.join(", "), arrays.len()).into());
    }
    for (array, port) in arrays.iter().zip(&ports) {
        if let Some(name) = array.name.filter(|&name| name != port.name) {
            let misplaced = format!("{} has the input {name} in the place of {}", array.path(), port.name);
            return Err(format!("{misplaced}: give each file as NAME=PATH").into());
        }
    }
    Ok(ports.into_iter().map(|port| &port.name[..]).collect())
}

impl<'a> File<'a> {
    fn read(argument: &'a Path) -> Result<File<'a>> {
        let (name, path) = match argument.to_str().and_then(|argument| argument.split_once('=')) {
            Some((name, path)) if !argument.exists() => (Some(name), Path::new(path)),
            _ => (None, argument),
        };
        let bytes = std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        Ok(File { name, path, bytes })
    }

    fn arrays(&'a self, ports: &[Port]) -> Result<Vec<Array<'a>>> {
        if self.name.is_none() && npz::is_archive(&self.bytes) {
            let members = npz::members(&self.bytes).map_err(|error| format!("{}: {error}", self.path.display()))?;
            // These are what `numpy.savez` calls the arrays that it is given in order.
            let is_name = |name: &&str| !name.starts_with("arr_") || ports.iter().any(|port| port.name == *name);
            let array = |member: npz::Member<'a>| Array {
                name: Some(member.name).filter(is_name),
                file: self,
                member: Some(member),
            };
            return Ok(members.into_iter().map(array).collect());
        }
        // A number, such as that of an earlier run's output, says nothing of which input the file is for.
        let is_name = |stem: &&str| stem.parse::<usize>().is_err() && ports.iter().any(|port| port.name == *stem);
        let stem = self.path.file_stem().and_then(|stem| stem.to_str()).filter(is_name);
        Ok(vec![Array { name: self.name.or(stem), file: self, member: None }])
    }
}

impl Array<'_> {
    fn path(&self) -> std::path::Display<'_> {
        self.file.path.display()
    }

    fn decode(&self, Port { ty, .. }: &Port) -> Result<Buffer> {
        let elements = match &self.member {
            Some(member) => npy::decode(&member.read(npy::max_size(ty))?, ty)?,
            None => npy::decode(&self.file.bytes, ty)?,
        };
        Ok(Buffer::from_bytes(Device::Cpu, ty.flat(), &elements)?)
    }
}
