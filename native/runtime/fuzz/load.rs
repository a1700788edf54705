//! Gives a mutated file the right checksum, loads it, and runs whatever is small enough.
//!
//! Each kernel also runs alone on allocations of exactly its operands' sizes, because pooled memory would hide an
//! access just outside them from the sanitizer.
#![no_main]

use std::alloc::{Layout, alloc_zeroed, dealloc};

use excubecl_cpu::{Context, Input, Output, Prepared};
use excubecl_ir::{Kernel, Precision, Type};
use excubecl_runtime::file::{DeviceKind, Exported, LoadedEntry, State, seal};
use excubecl_runtime::{Buffer, Device, Run, Status};

/// These keep an input to a few milliseconds: the bytes of an operand, and estimated nanoseconds.
const MAX_BYTES: usize = 64 << 10;
const MAX_COST: u64 = 30_000;

libfuzzer_sys::fuzz_target!(init: excubecl_runtime::set_thread_count(1), |data: &[u8]| {
    let mut bytes = data.to_vec();
    seal(&mut bytes);
    let Ok(file) = Exported::copy_of(&bytes) else { return };
    (0..file.manifest().entries.len()).for_each(|entry| _ = file.program(entry, DeviceKind::Gpu));
    let Ok(loaded) = file.load(Device::Cpu) else { return };
    let is_small = loaded.state().iter().all(|port| port.ty.flat().size() <= MAX_BYTES);
    let state = is_small.then(|| State::new(&loaded).ok()).flatten();
    // The file's own bytes serve as elements, so that the fuzzer can steer indices too.
    let fill = |elements: &mut [u8]| elements.iter_mut().zip(data.iter().rev()).for_each(|(to, from)| *to = *from);
    for entry in loaded.entries().iter().take(4) {
        let program = entry.executable.program();
        program.kernels.iter().take(16).for_each(|kernel| run_alone(kernel, fill));
        if program.slots.iter().all(|slot| slot.size() <= MAX_BYTES) {
            run_whole(entry, state.as_ref(), fill);
        }
    }
});

fn run_whole(entry: &LoadedEntry, state: Option<&State>, fill: impl Fn(&mut [u8])) {
    let made_up = |ty: Type| {
        let mut elements = vec![0; ty.size()];
        fill(&mut elements);
        Buffer::from_bytes(Device::Cpu, ty, &elements).unwrap()
    };
    let (lent, loan) = state.and_then(|state| state.lend(entry).ok()).unzip();
    let mut lent = lent.into_iter().flatten();
    let arguments = entry
        .inputs
        .iter()
        .map(|port| port.is_state.then(|| lent.next()).flatten().unwrap_or_else(|| made_up(port.ty.flat())));
    let mut run = Run::new(entry.executable.clone(), arguments).unwrap();
    if let (Ok(Status::Done(results)), Some(loan)) = (run.resume_within(&mut { MAX_COST }), loan) {
        let kept = results.into_iter().zip(&entry.outputs).filter(|(_, port)| port.is_state);
        loan.repay(kept.map(|(result, _)| result).collect());
    }
}

fn run_alone(kernel: &Kernel, fill: impl Fn(&mut [u8])) {
    let (prepared, types) =
        (Prepared::new(kernel.verified().unwrap(), Precision::Exact), || kernel.inputs.iter().chain(&kernel.outputs));
    if prepared.cost() > MAX_COST || types().any(|ty| ty.size() > MAX_BYTES) {
        return;
    }
    let layouts: Vec<_> = types().map(|ty| Layout::from_size_align(ty.size(), ty.dtype.size()).unwrap()).collect();
    // SAFETY: no operand of a verified kernel is empty, and a failed allocation ends the fuzzer.
    let allocate = |&layout: &Layout| unsafe { std::slice::from_raw_parts_mut(alloc_zeroed(layout), layout.size()) };
    let mut operands: Vec<_> = layouts.iter().map(allocate).collect();
    operands.iter_mut().for_each(|operand| fill(operand));
    let (inputs, outputs) = operands.split_at_mut(kernel.inputs.len());
    let inputs: Vec<_> = inputs.iter().map(|bytes| Input::new(bytes, false)).collect();
    let outputs: Vec<_> = outputs.iter_mut().map(|bytes| Output::new(bytes)).collect();
    let _ = prepared.run(&Context::serial(), &inputs, &outputs);
    for (operand, layout) in operands.into_iter().zip(layouts) {
        // SAFETY: it was allocated above with this layout.
        unsafe { dealloc(operand.as_mut_ptr(), layout) }
    }
}
