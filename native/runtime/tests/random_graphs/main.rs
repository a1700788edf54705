//! Random valid graphs give the same results however they are compiled and run.
//!
//! `EXCUBECL_GRAPHS` sets how many to try, and `EXCUBECL_SEED` the first seed. A failure prints its seed, and
//! the shortest beginning of its graph that still fails.
#![cfg(all(feature = "jit", unix))]

#[cfg(feature = "gpu")]
#[path = "../../../gpu/tests/support/adapter.rs"]
mod adapter;
mod bitwise;
mod control;
mod exported;
mod fenced;
mod generator;
mod ops;
mod value;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use excubecl_ir::{Scalar, Type};
use excubecl_runtime::jit::{self, Compiled, Options};
use excubecl_runtime::{Buffer, Context, Device, Error, Executable, External, Result, Run, Status};
use fenced::Fenced;
use generator::{Case, Kind, generate};

const MAX_STEPS: u64 = 24;
const MAX_REPORTS: usize = 5;

/// A result, or the input of a callback with its id.
struct Observation {
    callback: Option<usize>,
    ty: Type,
    bytes: Vec<u8>,
}

#[test]
fn on_the_cpu() {
    check_many(Kind::Any, Device::Cpu, 2_000);
}

/// With `optimize: false` each op is a kernel of its own, as it is eagerly.
#[test]
fn bit_for_bit_on_the_cpu() {
    check_many(Kind::Bitwise, Device::Cpu, 3_000);
}

#[cfg(feature = "gpu")]
#[test]
fn on_the_gpu() {
    if adapter::is_present(Device::gpu_count()) {
        check_many(Kind::Any, Device::best_gpu().unwrap(), 40);
        check_many(Kind::Bitwise, Device::best_gpu().unwrap(), 40);
    }
}

fn check_many(kind: Kind, device: Device, default_count: u64) {
    let setting = |name| std::env::var(name).ok().map(|number| number.parse::<u64>().expect("a number"));
    let (first, count) = (setting("EXCUBECL_SEED").unwrap_or(0), setting("EXCUBECL_GRAPHS").unwrap_or(default_count));
    let failure = |seed, steps| {
        let case = generate(kind, seed, steps);
        let outcome = catch_unwind(AssertUnwindSafe(|| check(&case, device))).map_err(Error::from_panic).flatten();
        outcome.err().map(|error| format!("seed {seed}, {steps} steps: {error}\n{}", case.function.graph))
    };
    let failures = (first..first + count).filter_map(|seed| {
        let steps = (1 + seed % MAX_STEPS) as usize;
        let whole = failure(seed, steps)?;
        Some((1..steps).find_map(|fewer| failure(seed, fewer)).unwrap_or(whole))
    });
    let failures: Vec<_> = failures.take(MAX_REPORTS).collect();
    assert!(failures.is_empty(), "on {device}:\n{}", failures.join("\n"));
}

fn check(case: &Case, device: Device) -> Result<()> {
    let function = Arc::new(case.function.clone());
    let upload = |device| {
        let arguments = function.graph.parameters.iter().zip(&case.arguments);
        arguments.map(|(&ty, bytes)| Buffer::from_bytes(device, ty, bytes)).collect::<Result<Vec<_>>>()
    };
    // A GPU's functions have other last bits than the CPU's, so its bits are held to its own.
    let reference = if case.kind == Kind::Bitwise { device } else { Device::Cpu };
    let plain = Options { optimize: false, device: reference, ..Options::default() };
    let plain = Compiled::new(function.clone(), plain)?.executable;
    if reference != Device::Cpu && uses_f64(&plain) {
        return Ok(());
    }
    let expected = observe(&plain, upload(reference)?, Context::serial())?;
    let same = |what, found: &[_], expected: &[_]| compare(what, found, expected, case.kind, &[]);

    let (options, arguments) = (Options { device, ..Options::default() }, upload(device)?);
    let fresh = Compiled::new(function.clone(), options)?.executable;
    let mut placements = (0..fresh.program().kernels.len()).map(|kernel| fresh.placement(kernel));
    if let Some(reason) = placements.find_map(|placement| placement.fallback.filter(|_| !uses_f64(&fresh))) {
        return Err(Error::invalid(format!("a kernel fell back to the CPU: {reason}")));
    }
    let found = observe(&fresh, arguments.clone(), Context::serial())?;
    let tolerances = if case.kind == Kind::Any { &case.tolerances[..] } else { &[] };
    compare("optimised against unoptimised", &found, &expected, case.kind, tolerances)?;

    if device == Device::Cpu && !function.graph.has_effects() {
        same("fenced against plain", &observe_fenced(&plain, case)?, &expected)?;
        same("fenced against plain", &observe_fenced(&fresh, case)?, &found)?;
    }

    // By the third run, a GPU's copies of the arguments are kept and used. The last owns its arguments.
    let cached = jit::compile(case.function.clone(), options)?.executable.clone();
    let many = |threads| Context { threads, ..Context::parallel() };
    same("many threads against one", &observe(&fresh, arguments.clone(), many(3))?, &found)?;
    if !cached.compile_loops() && cfg!(feature = "codegen") {
        return Err(Error::invalid("a loop has no native code"));
    }
    same("cached, with native loops, against fresh", &observe(&cached, arguments.clone(), many(2))?, &found)?;
    for (argument, original) in arguments.iter().zip(&case.arguments) {
        if read(argument)? != *original {
            return Err(Error::invalid("an argument was overwritten"));
        }
    }
    same("donated against shared", &observe(&cached, arguments, many(8))?, &found)
}

/// No GPU computes in f64.
fn uses_f64(executable: &Executable) -> bool {
    let kernels = executable.program().kernels.iter();
    let lanes =
        kernels.filter_map(|kernel| kernel.fused()).flat_map(|fused| &fused.instructions).map(|(_, lane)| lane.dtype());
    executable.program().slots.iter().map(|slot| slot.dtype).chain(lanes).any(|dtype| dtype == excubecl_ir::DType::F64)
}

fn read(buffer: &Buffer) -> Result<Vec<u8>> {
    let mut bytes = vec![0; buffer.ty().size()];
    buffer.read(&mut bytes).map(|()| bytes)
}

/// The results, and then the callbacks in the order that they came.
fn observe(executable: &Arc<Executable>, arguments: Vec<Buffer>, context: Context) -> Result<Vec<Observation>> {
    let mut run = Run::new(executable.clone(), arguments)?;
    run.set_context(context);
    // One run takes every step in the ordinary way, and the others check their short cuts against it.
    if context.threads == 1 {
        run.avoid_loop_kernels();
        run.start_profile();
    }
    let observation = |callback, buffer: &Buffer| Ok(Observation { callback, ty: buffer.ty(), bytes: read(buffer)? });
    let mut callbacks = vec![];
    loop {
        match run.resume()? {
            Status::Paused => {}
            Status::Callback { callback, inputs } => {
                callbacks.push(observation(Some(callback.id), &inputs[0]));
                run.answer(inputs)?;
            }
            Status::Done(results) => {
                return results.iter().map(|result| observation(None, result)).chain(callbacks).collect();
            }
        }
    }
}

/// The results, with them and the arguments in memory that has no slack on one side.
fn observe_fenced(executable: &Arc<Executable>, case: &Case) -> Result<Vec<Observation>> {
    let fence = |bytes: &[u8]| Fenced::new(bytes, !case.function.graph.nodes.len().is_multiple_of(4));
    let arguments =
        executable.parameter_types().zip(&case.arguments).map(|(ty, bytes)| Buffer::external(ty, fence(bytes)));
    let mut results: Vec<_> = executable.result_types().map(|ty| fence(&vec![0xa5; ty.size()])).collect();
    let mut destinations: Vec<_> = results.iter_mut().map(|result| Some(result.bytes_mut())).collect();
    executable.run_into(arguments.collect::<Result<_>>()?, &mut destinations)?;
    let observation = |(ty, result): (Type, &Fenced)| Observation { callback: None, ty, bytes: result.bytes().into() };
    Ok(executable.result_types().zip(&results).map(observation).collect())
}

/// What has no tolerance must be equal. All NaNs are equal, and unless the graph is bitwise so are the zeros.
fn compare(what: &str, found: &[Observation], expected: &[Observation], kind: Kind, tolerances: &[f64]) -> Result<()> {
    let outline = |all: &[Observation]| all.iter().map(|one| (one.callback, one.ty)).collect::<Vec<_>>();
    if outline(found) != outline(expected) {
        return Err(Error::invalid(format!("{what}: {:?} is not {:?}", outline(found), outline(expected))));
    }
    for (index, (found, expected)) in found.iter().zip(expected).enumerate().filter(|(_, (a, b))| a.bytes != b.bytes) {
        let (dtype, tolerance) = (found.ty.dtype, tolerances.get(index).copied().unwrap_or(0.0));
        let pairs = found.bytes.chunks(dtype.size()).zip(expected.bytes.chunks(dtype.size()));
        for (at, (a, b)) in pairs.enumerate().filter(|(_, (a, b))| a != b) {
            let [a, b] = [a, b].map(|bytes| Scalar::read(bytes, dtype).to_float(dtype.lane()));
            let is_near = kind == Kind::Any && (a - b).abs() <= tolerance;
            if !dtype.is_float() || !(is_near || (a.is_nan() && b.is_nan())) {
                return Err(Error::invalid(format!("{what}: output {index}[{at}] is {a}, not {b} ± {tolerance:.1e}")));
            }
        }
    }
    Ok(())
}
