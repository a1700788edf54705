//! `excubecl check`: whether a GPU gives what the CPU does.

use std::io::Write;

use excubecl_ir::Scalar;
use excubecl_runtime::{Buffer, Device};

use crate::options::Options;
use crate::source::Source;
use crate::{Result, describe, inputs, samples, tensor};

pub fn check(options: &Options, out: &mut dyn Write) -> Result {
    let device = options.device()?;
    if device == Device::Cpu {
        return Err("check compares a GPU with the CPU, so its device is a GPU".into());
    }
    let programs = match options.paths.first() {
        Some(path) => vec![(path.display().to_string(), Source::open(path, options)?)],
        None => samples::all()?.into_iter().map(|(name, function)| (name, Source::Recorded(function.into()))).collect(),
    };
    writeln!(out, "{} against {}", describe(device)?, describe(Device::Cpu)?)?;
    for feature in device.failed_features()? {
        writeln!(out, "unused {feature}: the device failed its self-check of them")?;
    }
    let mut failures = 0;
    for (name, source) in &programs {
        let (passes, detail) = compare(source, device, options).unwrap_or_else(|error| (false, error.to_string()));
        writeln!(out, "{:6} {name}: {detail}", if passes { "ok" } else { "FAILED" })?;
        failures += usize::from(!passes);
    }
    if failures == 0 { Ok(()) } else { Err(format!("{failures} of {} programs failed", programs.len()).into()) }
}

/// A built-in program must also keep every kernel on the GPU, or the CPU would be checking itself.
fn compare(source: &Source, device: Device, options: &Options) -> Result<(bool, String)> {
    let inputs = inputs::read_or_make_up(options.tensors(), &source.inputs())?;
    let expected = source.prepare(Device::Cpu, options)?.run(inputs.clone())?;
    let executable = source.prepare(device, options)?;
    let mut error = 0.0f64;
    for (found, expected) in executable.run(inputs)?.iter().zip(&expected) {
        error = error.max(relative_error(found, expected)?);
    }
    let kernels = executable.program().kernels.len();
    let fallbacks = (0..kernels).filter(|&kernel| executable.placement(kernel).fallback.is_some()).count();
    let passes = error <= options.tolerance && (fallbacks == 0 || !options.paths.is_empty());
    Ok((passes, format!("error {error:.1e}, {} of {kernels} kernels on the GPU", kernels - fallbacks)))
}

/// The largest difference, as a share of the largest finite value, beyond a narrow type's last rounding. Integers
/// that differ, and a NaN or an infinity on one side only, are infinitely wrong.
fn relative_error(found: &Buffer, expected: &Buffer) -> Result<f64> {
    let dtype = expected.ty().dtype;
    let number = |element: Scalar| element.to_float(dtype.lane());
    let last_place = if dtype.is_narrow_float() { f64::from(dtype.decode(dtype.encode(1.0) + 1)) - 1.0 } else { 0.0 };
    let (mut difference, mut largest) = (0.0f64, f64::MIN_POSITIVE);
    for (found, expected) in tensor::elements(found)?.zip(tensor::elements(expected)?) {
        let (a, b) = (number(found), number(expected));
        if dtype.is_float() && a.is_finite() && b.is_finite() {
            difference = difference.max((a - b).abs() - last_place * b.abs());
            largest = largest.max(b.abs());
        } else if found != expected && !(a.is_nan() && b.is_nan()) {
            return Ok(f64::INFINITY);
        }
    }
    Ok(difference / largest)
}
