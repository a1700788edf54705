//! What a command works on: an exported file, or a recorded graph that is compiled here.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use excubecl_ir::{Function, TensorType};
use excubecl_runtime::file::Exported;
use excubecl_runtime::jit::{Compiled, Options};
use excubecl_runtime::{Device, Executable, recording};

use crate::Result;

pub enum Source {
    Exported(Exported),
    Recorded(Arc<Function>),
}

impl Source {
    pub fn open(path: &Path) -> Result<Source> {
        let mut start = [0; recording::MAGIC.len()];
        // Whatever else it is, the loader says what is wrong with it.
        let is_read =
            path.is_file() && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
        if is_read && start == *recording::MAGIC {
            let function = recording::decode(&std::fs::read(path)?);
            Ok(Source::Recorded(function.map_err(|error| format!("{}: {error}", path.display()))?.into()))
        } else {
            Ok(Source::Exported(Exported::open(path)?))
        }
    }

    pub fn inputs(&self) -> &[TensorType] {
        match self {
            Source::Exported(file) => &file.manifest().inputs,
            Source::Recorded(function) => &function.inputs,
        }
    }

    pub fn outputs(&self) -> &[TensorType] {
        match self {
            Source::Exported(file) => &file.manifest().outputs,
            Source::Recorded(function) => &function.outputs,
        }
    }

    pub fn prepare(&self, device: Device, optimize: bool) -> Result<Arc<Executable>> {
        Ok(match self {
            Source::Exported(file) => file.load(device)?.executable,
            Source::Recorded(function) => {
                Compiled::new(function.clone(), Options { device, optimize, ..Options::default() })?.executable
            }
        })
    }
}
