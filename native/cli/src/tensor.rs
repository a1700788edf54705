//! Reading, making up, showing and writing tensors.

use std::path::{Path, PathBuf};

use excubecl_ir::{DType, Scalar, TensorType};
use excubecl_runtime::{Buffer, Device};

use crate::{Result, npy};

const PREVIEW_LEN: usize = 6;

pub fn read_all(paths: &[PathBuf], types: &[TensorType]) -> Result<Vec<Buffer>> {
    if paths.len() != types.len() {
        let types: Vec<_> = types.iter().map(TensorType::to_string).collect();
        return Err(format!("expected {} .npy files ({}), got {}", types.len(), types.join(", "), paths.len()).into());
    }
    let read = |path: &Path, ty: &TensorType| -> Result<Buffer> {
        Ok(Buffer::from_bytes(Device::Cpu, ty.flat(), &npy::decode(&std::fs::read(path)?, ty)?)?)
    };
    let inputs = paths.iter().zip(types);
    inputs.map(|(path, ty)| read(path, ty).map_err(|error| format!("{}: {error}", path.display()).into())).collect()
}

/// With no paths, floats are from -1 to 1, and integers are 0 or 1, which suits indices and masks alike.
pub fn read_or_make_up(paths: &[PathBuf], types: &[TensorType]) -> Result<Vec<Buffer>> {
    if !paths.is_empty() {
        return read_all(paths, types);
    }
    let mut random = fastrand::Rng::with_seed(1);
    let make_up = |ty: &TensorType| {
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
    Ok(types.iter().map(make_up).collect::<std::result::Result<_, _>>()?)
}

pub fn write_all(folder: &Path, tensors: &[Buffer], types: &[TensorType]) -> Result {
    let failed = |error| format!("cannot write to {}: {error}", folder.display());
    std::fs::create_dir_all(folder).map_err(failed)?;
    for (index, (tensor, ty)) in tensors.iter().zip(types).enumerate() {
        let bytes = npy::encode(ty, tensor.to_device(Device::Cpu)?.host_bytes().unwrap_or_default());
        std::fs::write(folder.join(format!("{index}.npy")), bytes).map_err(failed)?;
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
