//! The `excubecl` command: exported files and recorded graphs, with no BEAM.

mod bench;
mod check;
mod convert;
mod inputs;
mod inspect;
mod npy;
mod npz;
mod options;
mod samples;
mod source;
mod tensor;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use excubecl_runtime::Device;
use excubecl_runtime::file::Port;
use options::{Options, USAGE};
use source::Source;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let options = match Options::parse() {
        Ok(options) => options,
        Err(error) => {
            eprintln!("excubecl: {error}\nTry `excubecl --help`.");
            return ExitCode::from(2);
        }
    };
    match perform(&options, &mut std::io::stdout()) {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, such as `head`, has seen enough.
        Err(error) if error.downcast_ref::<std::io::Error>().is_some_and(|io| io.kind() == ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("excubecl: {error}");
            ExitCode::FAILURE
        }
    }
}

fn perform(options: &Options, out: &mut dyn Write) -> Result {
    use options::Command::*;
    if let Some(threads) = options.threads {
        excubecl_runtime::set_thread_count(threads.get());
    }
    match options.command {
        Help => Ok(write!(out, "{USAGE}")?),
        Version => Ok(writeln!(out, "excubecl {}", env!("CARGO_PKG_VERSION"))?),
        Devices => devices(out),
        Inspect => inspect::inspect(options, out),
        Run => run(options, out),
        Bench => bench::bench(options, out),
        Check => check::check(options, out),
    }
}

fn devices(out: &mut dyn Write) -> Result {
    writeln!(out, "cpu    {}", describe(Device::Cpu)?)?;
    for index in 0..Device::gpu_count() {
        writeln!(out, "gpu:{index}  {}", describe(Device::Gpu(index))?)?;
    }
    Ok(())
}

fn describe(device: Device) -> Result<String> {
    let info = device.info()?;
    let threads = info.threads.map(|threads| format!(", {threads} threads")).unwrap_or_default();
    Ok(format!("{} ({}{threads}{})", info.name, info.backend, if info.software { ", software" } else { "" }))
}

fn run(options: &Options, out: &mut dyn Write) -> Result {
    let source = Source::open(options.file(), options)?;
    let inputs = inputs::read(options.tensors(), &source.inputs())?;
    let results = source.prepare(options.device()?, options)?.run(inputs)?;
    for (result, Port { name, ty, .. }) in results.iter().zip(source.outputs()) {
        writeln!(out, "output {name}: {ty} = {}", tensor::preview(result)?)?;
    }
    options.output.as_ref().map_or(Ok(()), |folder| tensor::write_all(folder, &results, &source.outputs()))
}
