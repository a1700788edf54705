//! Showing and writing tensors.

use std::path::Path;

use excubecl_ir::{DType, Scalar};
use excubecl_runtime::file::Port;
use excubecl_runtime::{Buffer, Device};

use crate::{Result, npy};

const PREVIEW_LEN: usize = 6;

/// Writes each under its position, and under its name if that is no number and can be a file's.
pub fn write_all(folder: &Path, tensors: &[Buffer], ports: &[Port]) -> Result {
    let failed = |error| format!("cannot write to {}: {error}", folder.display());
    std::fs::create_dir_all(folder).map_err(failed)?;
    for (index, (tensor, Port { name, ty, .. })) in tensors.iter().zip(ports).enumerate() {
        let bytes = npy::encode(ty, tensor.to_device(Device::Cpu)?.host_bytes().unwrap_or_default());
        let is_usable = name.parse::<usize>().is_err() && !name.contains(['/', '\\', ':']);
        for stem in is_usable.then(|| name.clone()).into_iter().chain([index.to_string()]) {
            std::fs::write(folder.join(format!("{stem}.npy")), &bytes).map_err(failed)?;
        }
    }
    Ok(())
}

pub fn elements(tensor: &Buffer) -> Result<impl Iterator<Item = Scalar>> {
    let (tensor, dtype) = (tensor.to_device(Device::Cpu)?, tensor.ty().dtype);
    Ok((0..tensor.ty().len)
        .map(move |at| Scalar::read(&tensor.host_bytes().unwrap_or_default()[at * dtype.size()..], dtype)))
}

/// Its first stored elements.
pub fn preview(tensor: &Buffer) -> Result<String> {
    let (dtype, lane) = (tensor.ty().dtype, tensor.ty().dtype.lane());
    let show = |element: Scalar| match dtype {
        DType::F64 => format!("{:?}", element.to_float(lane)),
        _ if dtype.is_float() => format!("{:?}", element.to_float(lane) as f32),
        _ => element.to_integer(lane).to_string(),
    };
    let more = (tensor.ty().len > PREVIEW_LEN).then(|| "...".into());
    Ok(format!("[{}]", elements(tensor)?.take(PREVIEW_LEN).map(show).chain(more).collect::<Vec<_>>().join(", ")))
}
