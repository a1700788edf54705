//! `excubecl inspect`.

use std::collections::BTreeMap;
use std::io::Write;

use excubecl_ir::{Program, Step};
use excubecl_runtime::file::VERSION;
use excubecl_runtime::{Device, Executable};

use crate::Result;
use crate::options::Options;
use crate::source::Source;

pub fn inspect(source: &Source, options: &Options, out: &mut dyn Write) -> Result {
    match source {
        Source::Exported(file) => {
            let weights = &file.manifest().weights;
            let size: usize = weights.iter().map(|weight| weight.size()).sum();
            writeln!(out, "An exported file of format {VERSION}, with {} weights in {size} bytes", weights.len())?;
        }
        Source::Recorded(function) => writeln!(out, "A recorded graph of {} nodes", function.graph.node_count())?,
    }
    for (noun, types) in [("input", source.inputs()), ("output", source.outputs())] {
        types.iter().enumerate().try_for_each(|(index, ty)| writeln!(out, "  {noun} {index}: {ty}"))?;
    }
    match (source, options.device()?) {
        // Its plans can be shown with no GPU, and even if none of them is for the CPU.
        (Source::Exported(file), Device::Cpu) => file.manifest().plans.iter().try_for_each(|plan| {
            show(&format!("For the {}", plan.device), &file.program(plan.device)?, options.verbose, out)
        }),
        (_, device) => {
            let executable = source.prepare(device, options.optimize)?;
            show(&format!("On {device}"), executable.program(), options.verbose, out)?;
            show_placements(&executable, options.verbose, out)
        }
    }
}

fn show(title: &str, program: &Program, verbose: bool, out: &mut dyn Write) -> Result {
    let mut launches = BTreeMap::<_, usize>::new();
    let kinds: Vec<_> = program.kernels.iter().map(|kernel| kernel.kind()).collect();
    for step in &program.steps {
        if let Step::Launch { kernel, .. } = step {
            *launches.entry(&kinds[*kernel]).or_default() += 1;
        }
    }
    writeln!(out, "{title}: {} launches of {} kernels", launches.values().sum::<usize>(), kinds.len())?;
    launches.iter().try_for_each(|(kind, count)| writeln!(out, "  {count:5} {kind}"))?;
    if verbose {
        program.kernels.iter().enumerate().try_for_each(|(index, kernel)| write!(out, "\nkernel {index}: {kernel}"))?;
        writeln!(out, "\n{program}")?;
    }
    Ok(())
}

fn show_placements(executable: &Executable, verbose: bool, out: &mut dyn Write) -> Result {
    for index in 0..executable.program().kernels.len() {
        if let Some(reason) = executable.placement(index).fallback {
            writeln!(out, "  kernel {index} runs on the CPU: {reason}")?;
        } else if let Some(wgsl) = verbose.then(|| executable.wgsl(index)).flatten() {
            writeln!(out, "// kernel {index}\n{wgsl}")?;
        }
    }
    Ok(())
}
