//! Exported files: plans and weights that run with no compiler. `docs/format.md` gives the format.
//!
//! Nothing in a file is trusted. Opening one checks its checksum and the bounds of its sections, and loading a
//! plan verifies the program. Both take time and memory in proportion to the file, whatever sizes it names.

mod container;
#[cfg(feature = "jit")]
mod export;
mod shaders;

use std::fmt::{self, Display, Formatter};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

pub use container::{MAGIC, VERSION, seal};
use excubecl_ir::{Program, Step, TensorType, Type};
#[cfg(feature = "jit")]
pub use export::{ExportOptions, export};
use serde::{Deserialize, Serialize};

use crate::{Buffer, Device, Error, Executable, External, Result};

/// Callers are handed shapes in arrays of this size.
pub const MAX_RANK: usize = 32;

/// The first section, which says what the others are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub inputs: Vec<TensorType>,
    pub outputs: Vec<TensorType>,
    pub plans: Vec<Plan>,
    /// What a program's [`Step::Literal`] counts.
    pub weights: Vec<Type>,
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

/// A file that is whole and undamaged.
pub struct Exported {
    bytes: Arc<dyn External>,
    manifest: Manifest,
    /// Each plan's program and shaders, then each weight.
    sections: Vec<Range<usize>>,
}

/// One plan of a file, ready to run. It keeps the file's bytes alive.
pub struct Loaded {
    pub inputs: Vec<TensorType>,
    pub outputs: Vec<TensorType>,
    pub executable: Arc<Executable>,
}

impl Exported {
    /// Maps the file. It may be replaced or deleted while in use, but must not be written to.
    pub fn open(path: &Path) -> Result<Exported> {
        let failed = |error: std::io::Error| Error::invalid(format!("cannot read {}: {error}", path.display()));
        // Opening a pipe would wait for a writer.
        if !path.metadata().map_err(failed)?.is_file() {
            return Err(Error::invalid(format!("cannot read {}: it is not a file", path.display())));
        }
        // SAFETY: the caller leaves the file alone, and exporting replaces a file instead of writing to it.
        let mapping = std::fs::File::open(path).and_then(|file| unsafe { memmap2::Mmap::map(&file) });
        Exported::new(mapping.map_err(failed)?).map_err(|error| Error::invalid(format!("{}: {error}", path.display())))
    }

    /// Reads a copy of the bytes.
    pub fn copy_of(bytes: &[u8]) -> Result<Exported> {
        Exported::new(excubecl_cpu::Memory::copy_of(bytes)?)
    }

    /// Reads the bytes where they are. They must not change, and are best aligned to 64.
    pub fn new(bytes: impl External) -> Result<Exported> {
        let bytes = Arc::new(bytes);
        let (manifest, sections) = container::read(bytes.bytes())?;
        manifest.check_tensors()?;
        Ok(Exported { bytes, manifest, sections })
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The verified program of a plan.
    pub fn program(&self, device: DeviceKind) -> Result<Program> {
        let (mut program, rest): (Program, _) = container::decode_start(self.plan(device)?[0], "a plan")?;
        if !rest.is_empty() {
            program.precision = container::decode(rest, "a plan")?;
        }
        let fits = |tensors: &[TensorType], slots: &[usize]| {
            tensors.iter().map(TensorType::flat).eq(slots.iter().map(|&slot| program.slots[slot]))
        };
        program.verify_with_literals(&self.manifest.weights).map_err(malformed)?;
        if !fits(&self.manifest.inputs, &program.parameters) || !fits(&self.manifest.outputs, &program.results) {
            return Err(malformed("a plan does not fit the inputs and outputs"));
        }
        if !program.literals.is_empty() || program.steps.iter().any(|step| matches!(step, Step::Callback { .. })) {
            return Err(malformed("a plan has a callback, or literals of its own"));
        }
        Ok(program)
    }

    /// On a GPU, weights are uploaded, and shaders are given to the driver, at their first use.
    pub fn load(&self, device: Device) -> Result<Loaded> {
        let program = self.program(device.into())?;
        let Manifest { inputs, outputs, plans, weights } = &self.manifest;
        let weights = weights.iter().zip(&self.sections[2 * plans.len()..]).map(|(&ty, range)| {
            Buffer::external(ty, Section { file: self.bytes.clone(), range: range.clone() }).map(Buffer::into_constant)
        });
        let weights = weights.collect::<Result<_>>()?;
        let mut shaders = match device {
            Device::Cpu => Vec::new(),
            Device::Gpu(_) => {
                // A missing GPU is reported now, not at the first run.
                device.target()?;
                shaders::decode(self.plan(DeviceKind::Gpu)?[1], &program.kernels)?
            }
        }
        .into_iter();
        let executable = Executable::assemble(program, weights, device, |_| Ok(shaders.next()))?;
        Ok(Loaded { inputs: inputs.clone(), outputs: outputs.clone(), executable })
    }

    /// The sections of its program and its shaders.
    fn plan(&self, device: DeviceKind) -> Result<[&[u8]; 2]> {
        let index = self.manifest.plans.iter().position(|plan| plan.device == device).ok_or_else(|| {
            let option = device.to_string().to_lowercase();
            Error::invalid(format!(
                "the file has no plan for the {device}: export it with :{option} among its :devices"
            ))
        })?;
        Ok([0, 1].map(|part| &self.bytes.bytes()[self.sections[2 * index + part].clone()]))
    }
}

impl Manifest {
    fn check_tensors(&self) -> Result<()> {
        for tensor in self.inputs.iter().chain(&self.outputs) {
            if tensor.shape.len() > MAX_RANK {
                return Err(Error::invalid(format!("an exported input or output has at most {MAX_RANK} axes")));
            }
            let has_complex_form = matches!(tensor.dtype, excubecl_ir::DType::F32 | excubecl_ir::DType::F64);
            if tensor.complex && !has_complex_form || isize::try_from(tensor.flat().size()).is_err() {
                return Err(malformed(format_args!("there is no such tensor as {tensor}")));
            }
        }
        Ok(())
    }
}

struct Section {
    file: Arc<dyn External>,
    range: Range<usize>,
}

impl External for Section {
    fn bytes(&self) -> &[u8] {
        &self.file.bytes()[self.range.clone()]
    }
}

impl External for memmap2::Mmap {
    fn bytes(&self) -> &[u8] {
        self
    }
}

impl External for excubecl_cpu::Memory {
    fn bytes(&self) -> &[u8] {
        self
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

/// For a file that has the right checksum, and so was written wrong.
fn malformed(cause: impl Display) -> Error {
    Error::invalid(format!("the file is malformed: {cause}"))
}
