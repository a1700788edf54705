//! `excubecl inspect`.

use std::collections::BTreeMap;
use std::io::Write;

use excubecl_ir::{Program, Step};
use excubecl_runtime::file::Port;
use excubecl_runtime::{Device, Executable};

use crate::Result;
use crate::options::Options;
use crate::source::Source;

/// Shows every entry, unless the options choose one.
pub fn inspect(options: &Options, out: &mut dyn Write) -> Result {
    let mut sources = Source::open_all(options.file())?;
    if options.entry.is_some() {
        sources = vec![Source::choose(sources, options.entry.as_deref())?];
    }
    match &sources[0] {
        Source::Exported(file, _) => {
            let (version, weights) = (file.version(), &file.manifest().weights);
            let size: usize = weights.iter().map(|weight| weight.size()).sum();
            writeln!(out, "An exported file of format {version}, with {} weights in {size} bytes", weights.len())?;
        }
        Source::Recorded(function) => writeln!(out, "A recorded graph of {} nodes", function.graph.node_count())?,
    }
    sources.iter().try_for_each(|source| show_entry(source, options, out))
}

fn show_entry(source: &Source, options: &Options, out: &mut dyn Write) -> Result {
    writeln!(out, "Entry {}", source.name())?;
    for (noun, ports) in [("input", source.inputs()), ("output", source.outputs())] {
        for Port { name, ty, is_state } in ports.iter().filter(|port| options.verbose || !port.is_state) {
            writeln!(out, "  {noun} {name}: {ty}{}", if *is_state { ", state" } else { "" })?;
        }
        let state: Vec<_> = ports.iter().filter(|port| port.is_state).collect();
        if let Some(first) = state.first().filter(|_| !options.verbose) {
            let size = state.iter().map(|port| port.ty.flat().size()).fold(0, usize::saturating_add);
            writeln!(out, "  {noun}s that are state: {} in {size} bytes, such as {}", state.len(), first.name)?;
        }
    }
    match (source, options.device()?) {
        // Its plans can be shown with no GPU, and even if none of them is for the CPU.
        (Source::Exported(file, entry), Device::Cpu) => {
            file.manifest().entries[*entry].plans.iter().try_for_each(|plan| {
                show(&format!("For the {}", plan.device), &file.program(*entry, plan.device)?, options.verbose, out)
            })
        }
        (_, device) => {
            let executable = source.prepare(device, options)?;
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
