//! A file's first section, which says what the others are, and the rules that it keeps to.

use std::fmt::{self, Display, Formatter};

use excubecl_ir::{DType, TensorType, Type};
use serde::{Deserialize, Serialize};

use crate::{Device, Error, Result};

/// Callers are handed shapes in arrays of this size.
pub const MAX_RANK: usize = 32;

/// The entry of a file that was given only a function.
pub const DEFAULT_ENTRY: &str = "main";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub entries: Vec<Entry>,
    /// What the `Literal` steps of all programs count.
    pub weights: Vec<Type>,
}

/// One function, at one set of shapes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub plans: Vec<Plan>,
}

/// An input or an output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub ty: TensorType,
    /// Whether a [`State`](super::State) holds it between runs, under its name.
    pub is_state: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub device: DeviceKind,
    pub program_size: usize,
    /// 0 for the CPU.
    pub shaders_size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum DeviceKind {
    Cpu,
    Gpu,
}

/// Version 1 had one entry, and no names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ManifestVersion1 {
    pub inputs: Vec<TensorType>,
    pub outputs: Vec<TensorType>,
    pub plans: Vec<Plan>,
    pub weights: Vec<Type>,
}

impl From<ManifestVersion1> for Manifest {
    fn from(ManifestVersion1 { inputs, outputs, plans, weights }: ManifestVersion1) -> Manifest {
        let (inputs, outputs) = (Port::numbered(&inputs), Port::numbered(&outputs));
        Manifest { entries: vec![Entry { name: DEFAULT_ENTRY.into(), inputs, outputs, plans }], weights }
    }
}

impl Manifest {
    /// In the order of their sections.
    pub fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.entries.iter().flat_map(|entry| &entry.plans)
    }

    /// Each tensor of the state once, in the order of their names.
    pub fn state(&self) -> Vec<Port> {
        let ports = self.entries.iter().flat_map(|entry| entry.inputs.iter().chain(&entry.outputs));
        let mut state: Vec<_> = ports.filter(|port| port.is_state).collect();
        state.sort_unstable_by_key(|port| &port.name);
        state.dedup();
        state.into_iter().cloned().collect()
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.entries.is_empty() {
            return Err(Error::invalid("a file needs at least one entry"));
        }
        check_names("entries", self.entries.iter().map(|entry| &entry.name[..]).collect())?;
        for entry in &self.entries {
            for (nouns, ports) in [("inputs", &entry.inputs), ("outputs", &entry.outputs)] {
                check_names(nouns, ports.iter().map(|port| &port.name[..]).collect())?;
                ports.iter().try_for_each(Port::check)?;
            }
        }
        match self.state().windows(2).find(|pair| pair[0].name == pair[1].name) {
            Some([a, b]) => Err(Error::invalid(format!("the state {} is both a {} and a {}", a.name, a.ty, b.ty))),
            _ => Ok(()),
        }
    }
}

impl Port {
    /// Named by their positions.
    pub fn numbered(types: &[TensorType]) -> Vec<Port> {
        let port = |(at, ty): (usize, &TensorType)| Port { name: at.to_string(), ty: ty.clone(), is_state: false };
        types.iter().enumerate().map(port).collect()
    }

    fn check(&self) -> Result<()> {
        let Port { name, ty, .. } = self;
        if ty.shape.len() > MAX_RANK {
            return Err(Error::invalid(format!("{name}: an exported input or output has at most {MAX_RANK} axes")));
        }
        if ty.complex && !matches!(ty.dtype, DType::F32 | DType::F64) || isize::try_from(ty.flat().size()).is_err() {
            return Err(Error::invalid(format!("{name}: there is no such tensor as {ty}")));
        }
        Ok(())
    }
}

/// C callers are handed names as strings that a NUL ends.
fn check_names(nouns: &str, mut names: Vec<&str>) -> Result<()> {
    if let Some(name) = names.iter().find(|name| name.is_empty() || name.contains('\0')) {
        return Err(Error::invalid(format!("the {nouns} need names that are not empty and have no NUL, not {name:?}")));
    }
    names.sort_unstable();
    match names.windows(2).find(|pair| pair[0] == pair[1]) {
        Some(pair) => Err(Error::invalid(format!("two {nouns} are named {}", pair[0]))),
        None => Ok(()),
    }
}

impl From<Device> for DeviceKind {
    fn from(device: Device) -> DeviceKind {
        if device == Device::Cpu { DeviceKind::Cpu } else { DeviceKind::Gpu }
    }
}

impl Display for DeviceKind {
    fn fmt(&self, formatter: &mut Formatter) -> fmt::Result {
        formatter.write_str(if *self == DeviceKind::Cpu { "CPU" } else { "GPU" })
    }
}
