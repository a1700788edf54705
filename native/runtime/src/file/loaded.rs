//! A file's entries on one device, ready to run. Each keeps the file's bytes alive.

use std::sync::Arc;

use super::state::Origin;
use super::{Port, find_entry};
use crate::{Device, Executable, Result};

/// All of a file's entries, or one that was chosen from them.
#[derive(Clone)]
pub struct Loaded {
    /// Never empty.
    pub(super) entries: Vec<Arc<LoadedEntry>>,
}

pub struct LoadedEntry {
    pub name: String,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub executable: Arc<Executable>,
    pub(super) origin: Arc<Origin>,
}

impl Loaded {
    pub fn entries(&self) -> &[Arc<LoadedEntry>] {
        &self.entries
    }

    /// The only one.
    pub fn entry(&self) -> Result<&Arc<LoadedEntry>> {
        match &self.entries[..] {
            [only] => Ok(only),
            _ => self.find(None),
        }
    }

    /// The same file, with only the named entry.
    pub fn choose(&self, name: &str) -> Result<Loaded> {
        self.find(Some(name)).map(|entry| Loaded { entries: vec![entry.clone()] })
    }

    /// What [`Loaded::choose`] gives for each entry.
    pub fn each(&self) -> impl Iterator<Item = Loaded> {
        self.entries.iter().map(|entry| Loaded { entries: vec![entry.clone()] })
    }

    pub fn device(&self) -> Device {
        self.entries[0].executable.device()
    }

    /// The tensors that a [`State`](super::State) of the file holds, in the order of their names.
    pub fn state(&self) -> &[Port] {
        &self.entries[0].origin.ports
    }

    fn find(&self, name: Option<&str>) -> Result<&Arc<LoadedEntry>> {
        let names: Vec<_> = self.entries.iter().map(|entry| &entry.name[..]).collect();
        find_entry(&names, name).map(|index| &self.entries[index])
    }
}
