//! `excubecl bench`. A run's time counts allocating its outputs and waiting for them. Its inputs are already on
//! the device, and its outputs stay there. State goes from each run to the next, as in an app, so it is not copied.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use excubecl_ir::Step;
use excubecl_runtime::{Buffer, Executable, Run};

use crate::options::Options;
use crate::source::Source;
use crate::{Result, describe, inputs, tensor};

const MIN_RUNS: usize = 3;
/// Bounds the memory of the timings of a tiny program.
const MAX_RUNS: usize = 1_000_000;

pub fn bench(options: &Options, out: &mut dyn Write) -> Result {
    let device = options.device()?;
    // Opens the device, which is no part of loading.
    device.target()?;
    let (prepared, load) = timed(|| {
        let source = Source::open(options.file(), options)?;
        Ok((source.prepare(device, options)?, source))
    })?;
    let (executable, source) = prepared;
    let inputs = inputs::read_or_make_up(options.tensors(), &source.inputs())?;
    let inputs = inputs.iter().map(|input| input.to_device(device)).collect::<std::result::Result<Vec<_>, _>>()?;
    device.sync()?;
    let (carried, mut next) = (carried(&source), inputs.clone());
    let mut run = || -> Result<_> {
        let arguments = std::mem::take(&mut next);
        let (results, time) =
            timed(|| Ok(executable.run(arguments).and_then(|results| device.sync().map(|()| results))?))?;
        next.extend(inputs.iter().zip(&carried).map(|(input, from)| from.map_or(input, |at| &results[at]).clone()));
        Ok((results, time))
    };

    let (results, first) = run()?;
    if let Some(folder) = &options.output {
        tensor::write_all(folder, &results, &source.outputs())?;
    }
    drop(results);
    // A recorded graph's weights are arguments, which a GPU keeps from their second use.
    run()?;
    let (started, mut times) = (Instant::now(), Vec::new());
    while times.len() < MIN_RUNS || started.elapsed() < options.duration && times.len() < MAX_RUNS {
        times.push(run()?.1);
    }
    times.sort();
    let (least, median, runs) = (times[0], times[times.len() / 2], times.len());

    if options.json {
        let [load, first, median, least] = [load, first, median, least].map(|time| time.as_secs_f64());
        let figures = format!(r#""load": {load}, "first": {first}, "median": {median}, "least": {least}"#);
        return Ok(writeln!(out, r#"{{{figures}, "runs": {runs}}}"#)?);
    }
    let preparing = if matches!(source, Source::Exported(..)) { "load" } else { "compile" };
    writeln!(out, "device     {}\n{preparing:11}{load:.2?}\nfirst run  {first:.2?}", describe(device)?)?;
    writeln!(out, "median     {median:.2?} of {runs} runs\nleast      {least:.2?}")?;
    if options.verbose { profile(&executable, next, out) } else { Ok(()) }
}

/// For each input, the output that replaces it, if it is state.
fn carried(source: &Source) -> Vec<Option<usize>> {
    let outputs = source.outputs();
    source.inputs().iter().map(|input| outputs.iter().position(|output| input.is_state && output == input)).collect()
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, Duration)> {
    let started = Instant::now();
    work().map(|result| (result, started.elapsed()))
}

/// The time of each kernel in one more run, slowest first.
fn profile(executable: &Arc<Executable>, inputs: Vec<Buffer>, out: &mut dyn Write) -> Result {
    let mut run = Run::new(executable.clone(), inputs)?;
    run.start_profile();
    run.finish()?;
    let program = executable.program();
    let mut totals: Vec<_> = (0..program.kernels.len()).map(|kernel| (Duration::ZERO, 0, kernel)).collect();
    let mut in_loops = Duration::ZERO;
    for (step, total) in program.steps.iter().zip(run.take_profile().map_or(Vec::new(), |profile| profile.totals)) {
        if let Step::Launch { kernel, .. } = *step {
            totals[kernel].0 += total.time;
            totals[kernel].1 += total.calls;
        } else {
            in_loops += total.time;
        }
    }
    totals.sort_by(|a, b| b.cmp(a));
    writeln!(out, "\n      time  launches  kernel")?;
    for (time, calls, kernel) in totals {
        let text = program.kernels[kernel].to_string();
        writeln!(out, "{time:>10.2?}{calls:>10}  {kernel}: {}", text.lines().next().unwrap_or_default())?;
    }
    if !in_loops.is_zero() {
        writeln!(out, "{in_loops:>10.2?}{:>10}  loops, with the kernels that they do not launch", "")?;
    }
    Ok(())
}
