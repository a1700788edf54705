//! The command line.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use excubecl_ir::Precision;
use excubecl_runtime::Device;
use lexopt::prelude::*;

use crate::Result;

pub const USAGE: &str = "\
Usage: excubecl COMMAND [FILE] [INPUT ...] [OPTIONS]

FILE is a file from ExCubecl.export, or a graph from ExCubecl.Recording.
An INPUT is NAME=PATH.npy, a .npy file with an input's name, or a .npz file of arrays with such names.
Other .npy files are taken in the order of the inputs.

Commands:
  inspect FILE             Verify it, and show its entries, inputs, outputs, weights and kernels
  run FILE INPUT ...       Run it once, and show the start of each output
  bench FILE [INPUT ...]   Time its loading, its first run and later runs
  check [FILE [INPUT ...]] Compare a GPU with the CPU, on FILE or on a built-in set of programs
  devices                  List the devices

bench and check make up any inputs if none are given. State that is not given is zeros.

Options:
  -d, --device DEVICE      cpu, gpu or gpu:INDEX. The default is cpu, and for check gpu
  -e, --entry NAME         Which of the file's entries, if it has several
  -o, --output FOLDER      run, bench: write the outputs there as 0.npy, 1.npy and so on, and as NAME.npy
  -v, --verbose            inspect: also show the state, each kernel's code and the steps.
                           bench: time each kernel
      --seconds SECONDS    bench: how long to run for, by default 2
      --json               bench: print the figures as JSON, in seconds
      --tolerance RATIO    check: the error allowed, as a share of an output's largest value, by default 1e-4
      --threads COUNT      How many CPU threads to use, by default one for each core
      --precision NAME     Compile a recorded graph with exact, bf16 or int8 products, by default exact
      --no-optimize        Compile a recorded graph with no rewriting or fusion
  -h, --help
  -V, --version
";

#[derive(Clone, Copy, PartialEq)]
pub enum Command {
    Help,
    Version,
    Devices,
    Inspect,
    Run,
    Bench,
    Check,
}

#[derive(Clone, Copy)]
enum DeviceChoice {
    BestGpu,
    Exactly(Device),
}

pub struct Options {
    pub command: Command,
    /// The file, then the tensors.
    pub paths: Vec<PathBuf>,
    device: Option<DeviceChoice>,
    pub entry: Option<String>,
    pub output: Option<PathBuf>,
    pub verbose: bool,
    pub duration: Duration,
    pub json: bool,
    pub tolerance: f64,
    pub threads: Option<NonZero<usize>>,
    pub optimize: bool,
    pub precision: Precision,
}

impl Options {
    pub fn parse() -> Result<Options> {
        let mut options = Options {
            command: Command::Help,
            paths: Vec::new(),
            device: None,
            entry: None,
            output: None,
            verbose: false,
            duration: Duration::from_secs(2),
            json: false,
            tolerance: 1e-4,
            threads: None,
            optimize: true,
            precision: Precision::Exact,
        };
        let (mut parser, mut name) = (lexopt::Parser::from_env(), None);
        while let Some(argument) = parser.next()? {
            match argument {
                Short('h') | Long("help") => return Ok(options),
                Short('V') | Long("version") => return Ok(Options { command: Command::Version, ..options }),
                Short('d') | Long("device") => options.device = Some(parser.value()?.parse_with(parse_device)?),
                Short('e') | Long("entry") => options.entry = Some(parser.value()?.string()?),
                Short('o') | Long("output") => options.output = Some(parser.value()?.into()),
                Short('v') | Long("verbose") => options.verbose = true,
                Long("seconds") => options.duration = Duration::try_from_secs_f64(parser.value()?.parse()?)?,
                Long("json") => options.json = true,
                Long("tolerance") => options.tolerance = parser.value()?.parse()?,
                Long("threads") => options.threads = Some(parser.value()?.parse()?),
                Long("precision") => options.precision = parser.value()?.parse_with(parse_precision)?,
                Long("no-optimize") => options.optimize = false,
                Value(word) if name.is_none() => name = Some(word.string()?),
                Value(path) => options.paths.push(path.into()),
                _ => return Err(argument.unexpected().into()),
            }
        }
        let name = name.ok_or("expected a command")?;
        let (command, path_counts) = match name.as_str() {
            "help" => (Command::Help, 0..=usize::MAX),
            "devices" => (Command::Devices, 0..=0),
            "inspect" => (Command::Inspect, 1..=1),
            "run" => (Command::Run, 1..=usize::MAX),
            "bench" => (Command::Bench, 1..=usize::MAX),
            "check" => (Command::Check, 0..=usize::MAX),
            _ => return Err(format!("there is no command {name:?}").into()),
        };
        match options.paths.get(*path_counts.end()) {
            Some(extra) => Err(format!("{name} has no use for {}", extra.display()).into()),
            None if options.paths.len() < *path_counts.start() => Err(format!("{name} needs a file").into()),
            None => Ok(Options { command, ..options }),
        }
    }

    pub fn file(&self) -> &Path {
        &self.paths[0]
    }

    pub fn tensors(&self) -> &[PathBuf] {
        self.paths.get(1..).unwrap_or_default()
    }

    pub fn device(&self) -> Result<Device> {
        let default =
            if self.command == Command::Check { DeviceChoice::BestGpu } else { DeviceChoice::Exactly(Device::Cpu) };
        match self.device.unwrap_or(default) {
            DeviceChoice::BestGpu => Ok(Device::best_gpu()?),
            DeviceChoice::Exactly(device) => Ok(device),
        }
    }
}

fn parse_precision(name: &str) -> std::result::Result<Precision, &'static str> {
    match name {
        "exact" => Ok(Precision::Exact),
        "bf16" => Ok(Precision::Bf16),
        "int8" => Ok(Precision::Int8),
        _ => Err("expected exact, bf16 or int8"),
    }
}

fn parse_device(name: &str) -> std::result::Result<DeviceChoice, &'static str> {
    match name {
        "cpu" => Ok(DeviceChoice::Exactly(Device::Cpu)),
        "gpu" => Ok(DeviceChoice::BestGpu),
        _ => {
            let index = name.strip_prefix("gpu:").and_then(|index| index.parse().ok());
            index.map(|index| DeviceChoice::Exactly(Device::Gpu(index))).ok_or("expected cpu, gpu or gpu:INDEX")
        }
    }
}
