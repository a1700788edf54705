//! Exported files: plans and weights that run with no compiler. `docs/format.md` gives the format.
//!
//! Nothing in a file is trusted. Opening one checks its checksum and the bounds of its sections, and loading a
//! plan verifies the program. Both take time and memory in proportion to the file, whatever sizes it names.

mod container;
#[cfg(feature = "jit")]
mod export;
mod loaded;
mod manifest;
mod names;
mod shaders;
mod state;

use std::fmt::Display;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

pub use container::{MAGIC, VERSION, seal};
use excubecl_ir::{Program, Step};
#[cfg(feature = "jit")]
pub use export::{Definition, ExportOptions, export, export_entries};
pub use loaded::{Loaded, LoadedEntry};
pub use manifest::{DEFAULT_ENTRY, DeviceKind, Entry, MAX_RANK, Manifest, ManifestVersion1, Plan, Port};
pub use names::{by_name, find_entry, find_port, missing};
use state::Origin;
pub use state::{Loan, State};

use crate::{Buffer, Device, Error, Executable, External, Result};

/// A file that is whole and undamaged.
pub struct Exported {
    bytes: Arc<dyn External>,
    version: u32,
    manifest: Manifest,
    /// Each plan's program and shaders, then each weight.
    sections: Vec<Range<usize>>,
    /// For each entry, the section of its first plan.
    first_sections: Vec<usize>,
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
        let (version, manifest, sections) = container::read(bytes.bytes())?;
        manifest.check().map_err(malformed)?;
        let counts = manifest.entries.iter().map(|entry| 2 * entry.plans.len());
        let first_sections = counts.scan(0, |next, count| Some(std::mem::replace(next, *next + count))).collect();
        Ok(Exported { bytes, version, manifest, sections, first_sections })
    }

    /// Of the format that it was written in.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// In the present version's form.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The verified program of a plan, for the entry at this index.
    pub fn program(&self, entry: usize, device: DeviceKind) -> Result<Program> {
        let (mut program, rest): (Program, _) = container::decode_start(self.plan(entry, device)?[0], "a plan")?;
        if !rest.is_empty() {
            program.precision = container::decode(rest, "a plan")?;
        }
        let fits = |ports: &[Port], slots: &[usize]| {
            ports.iter().map(|port| port.ty.flat()).eq(slots.iter().map(|&slot| program.slots[slot]))
        };
        program.verify_with_literals(&self.manifest.weights).map_err(malformed)?;
        let Entry { inputs, outputs, .. } = &self.manifest.entries[entry];
        if !fits(inputs, &program.parameters) || !fits(outputs, &program.results) {
            return Err(malformed("a plan does not fit the inputs and outputs"));
        }
        if !program.literals.is_empty() || program.steps.iter().any(|step| matches!(step, Step::Callback { .. })) {
            return Err(malformed("a plan has a callback, or literals of its own"));
        }
        Ok(program)
    }

    /// The entries share each weight, which a GPU is given at its first use.
    pub fn load(&self, device: Device) -> Result<Loaded> {
        let Manifest { entries, weights } = &self.manifest;
        let weights = weights.iter().zip(&self.sections[self.sections.len() - weights.len()..]).map(|(&ty, range)| {
            Buffer::external(ty, Section { file: self.bytes.clone(), range: range.clone() }).map(Buffer::into_constant)
        });
        let weights = weights.collect::<Result<Vec<_>>>()?;
        let checksum = container::stored_checksum(self.bytes.bytes());
        let origin = Arc::new(Origin { checksum, device, ports: self.manifest.state() });
        let load = |(index, entry): (usize, &Entry)| {
            let (Entry { name, inputs, outputs, .. }, origin) = (entry.clone(), origin.clone());
            let executable = self.executable(index, &weights, device)?;
            Ok(Arc::new(LoadedEntry { name, inputs, outputs, executable, origin }))
        };
        Ok(Loaded { entries: entries.iter().enumerate().map(load).collect::<Result<_>>()? })
    }

    fn executable(&self, entry: usize, weights: &[Buffer], device: Device) -> Result<Arc<Executable>> {
        let mut program = self.program(entry, device.into())?;
        // A list of all weights for each entry would grow with the square of the file.
        let mut literals = Vec::new();
        for step in &mut program.steps {
            if let Step::Literal { literal, .. } = step {
                literals.push(weights[*literal].clone());
                *literal = literals.len() - 1;
            }
        }
        let mut shaders = match device {
            Device::Cpu => Vec::new(),
            Device::Gpu(index) if self.version == 1 => shaders::plan_again(index, &program)?,
            Device::Gpu(_) => {
                // A missing GPU is reported now, not at the first run.
                device.target()?;
                shaders::decode(self.plan(entry, DeviceKind::Gpu)?[1], &program.kernels)?
            }
        }
        .into_iter();
        Executable::assemble(program, literals, device, |_| Ok(shaders.next()))
    }

    /// The sections of its program and its shaders.
    fn plan(&self, entry: usize, device: DeviceKind) -> Result<[&[u8]; 2]> {
        let index =
            self.manifest.entries[entry].plans.iter().position(|plan| plan.device == device).ok_or_else(|| {
                let option = device.to_string().to_ascii_lowercase();
                Error::invalid(format!(
                    "the file has no plan for the {device}: export it with :{option} among its :devices"
                ))
            })?;
        let first = self.first_sections[entry] + 2 * index;
        Ok([0, 1].map(|part| &self.bytes.bytes()[self.sections[first + part].clone()]))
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

/// For a file that has the right checksum, and so was written wrong.
fn malformed(cause: impl Display) -> Error {
    Error::invalid(format!("the file is malformed: {cause}"))
}
