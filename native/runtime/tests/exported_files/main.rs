//! Exported files: what is written, what is refused, and that each version stays readable.
#![cfg(feature = "jit")]

#[cfg(feature = "gpu")]
#[path = "../../../gpu/tests/support/adapter.rs"]
mod adapter;
mod refusals;
#[cfg(feature = "gpu")]
mod schema;
mod version1;
mod version2;
mod writing;

use std::path::{Path, PathBuf};

use excubecl_ir::{DType, Function, Type};
use excubecl_runtime::file::{ExportOptions, Exported, export};
use excubecl_runtime::{Buffer, Device};

/// A path of this test's own.
fn scratch(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("exported-files");
    std::fs::create_dir_all(&folder).unwrap();
    folder.join(name)
}

/// A file that is kept with the tests.
fn kept(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/exported_files").join(name)
}

fn floats(values: &[f32]) -> Buffer {
    Buffer::from_bytes(Device::Cpu, Type::new(DType::F32, values.len()), bytemuck::cast_slice(values)).unwrap()
}

fn bytes_of(buffer: &Buffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.ty().size()];
    buffer.read(&mut bytes).unwrap();
    bytes
}

fn values_of(buffer: &Buffer) -> Vec<f32> {
    bytes_of(buffer).as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

/// Exports for the CPU.
fn exported(name: &str, function: &Function, frozen: &[Option<Buffer>]) -> Exported {
    export(function, frozen, &ExportOptions::default(), &scratch(name)).unwrap();
    Exported::open(&scratch(name)).unwrap()
}
