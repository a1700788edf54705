//! What a command works on: an exported file, or a recorded graph that is compiled here.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use excubecl_ir::Function;
use excubecl_runtime::file::{DEFAULT_ENTRY, Exported, Port, find_entry};
use excubecl_runtime::jit::{Compiled, Options};
use excubecl_runtime::{Device, Executable, recording};

use crate::Result;

pub enum Source {
    /// With the index of an entry.
    Exported(Arc<Exported>, usize),
    Recorded(Arc<Function>),
}

impl Source {
    /// The entry that the options choose, or the only one.
    pub fn open(path: &Path, options: &crate::Options) -> Result<Source> {
        Source::choose(Source::open_all(path)?, options.entry.as_deref())
    }

    pub fn choose(mut all: Vec<Source>, name: Option<&str>) -> Result<Source> {
        let index = find_entry(&all.iter().map(Source::name).collect::<Vec<_>>(), name);
        let advice = if name.is_none() { " with --entry" } else { "" };
        Ok(all.swap_remove(index.map_err(|error| format!("{error}{advice}"))?))
    }

    /// One for each entry.
    pub fn open_all(path: &Path) -> Result<Vec<Source>> {
        let mut start = [0; recording::MAGIC.len()];
        // Whatever else it is, the loader says what is wrong with it.
        let is_read =
            path.is_file() && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
        if is_read && start == *recording::MAGIC {
            let function = recording::decode(&std::fs::read(path)?);
            Ok(vec![Source::Recorded(function.map_err(|error| format!("{}: {error}", path.display()))?.into())])
        } else {
            let file = Arc::new(Exported::open(path)?);
            Ok((0..file.manifest().entries.len()).map(|entry| Source::Exported(file.clone(), entry)).collect())
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Source::Exported(file, entry) => &file.manifest().entries[*entry].name,
            Source::Recorded(_) => DEFAULT_ENTRY,
        }
    }

    pub fn inputs(&self) -> Vec<Port> {
        match self {
            Source::Exported(file, entry) => file.manifest().entries[*entry].inputs.clone(),
            Source::Recorded(function) => Port::numbered(&function.inputs),
        }
    }

    pub fn outputs(&self) -> Vec<Port> {
        match self {
            Source::Exported(file, entry) => file.manifest().entries[*entry].outputs.clone(),
            Source::Recorded(function) => Port::numbered(&function.outputs),
        }
    }

    pub fn prepare(&self, device: Device, options: &crate::Options) -> Result<Arc<Executable>> {
        Ok(match self {
            Source::Exported(file, entry) => file.load(device)?.entries()[*entry].executable.clone(),
            Source::Recorded(function) => {
                let crate::Options { optimize, precision, .. } = *options;
                Compiled::new(function.clone(), Options { device, optimize, precision, eager: false })?.executable
            }
        })
    }
}
