//! Running a program, on buffers in order or by name.

use std::ffi::c_int;
use std::sync::Arc;

use excubecl_runtime::file::{LoadedEntry, Loan, Port, State, by_name, missing};
use excubecl_runtime::{Buffer, Error, Result};

use crate::call::{items, items_mut, status, text};
use crate::program::entry;
use crate::state::STATES;
use crate::tensor::{BUFFERS, Tensor};
use crate::types::*;

/// Runs a program on `n` inputs, and returns when its `m` outputs are ready. Any number of threads may run one
/// program at once.
///
/// An output of 0 is replaced by a new buffer on the program's device, for the caller to free. Any other is
/// filled. Each buffer has the type and shape that the program describes, except that axes of size 1 do not
/// count. A buffer may be on any device, and may be both an input and an output.
///
/// Wrong arguments change nothing. A run that fails later may leave wrapped outputs half written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_program_run(
    program: ex_cubecl_program_handle_t,
    inputs: *const ex_cubecl_buffer_handle_t,
    n: usize,
    outputs: *mut ex_cubecl_buffer_handle_t,
    m: usize,
) -> c_int {
    status(|| {
        let entry = entry(program)?;
        if (n, m) != (entry.inputs.len(), entry.outputs.len()) {
            let (inputs, outputs) = (entry.inputs.len(), entry.outputs.len());
            return Err(Error::invalid(format!("expected {inputs} inputs and {outputs} outputs, got {n} and {m}")));
        }
        // SAFETY: the header's contract for pointers. This borrow ends before the next, since the two may overlap.
        let inputs = unsafe { items(inputs, n, "inputs") }?.iter().copied().map(Some).collect();
        // SAFETY: the header's contract for pointers.
        run(&entry, None, inputs, unsafe { items_mut(outputs, m, "outputs") }?.iter_mut().map(Some).collect())
    })
}

/// As `ex_cubecl_program_run`, with buffers by name and in any order. Outputs that are not named are dropped.
///
/// `state` may be 0. Otherwise it gives the inputs that are state, unless they are among `inputs`, and takes the
/// outputs that are, updated in place. Wrong arguments leave it as it was. A run that fails later loses it, and every
/// use but freeing it is then an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_program_run_named(
    program: ex_cubecl_program_handle_t,
    state: ex_cubecl_state_handle_t,
    inputs: *const ex_cubecl_named_buffer_t,
    n: usize,
    outputs: *mut ex_cubecl_named_buffer_t,
    m: usize,
) -> c_int {
    status(|| {
        let (entry, state) = (entry(program)?, (state != 0).then(|| STATES.get(state)).transpose()?);
        // SAFETY: the header's contract for pointers.
        let name = |named: &ex_cubecl_named_buffer_t| unsafe { text(named.name, "name") };
        // SAFETY: as above. This borrow ends before the next, since the two may overlap.
        let inputs = unsafe { items(inputs, n, "inputs") }?.iter().map(|named| Ok((name(named)?, named.buffer)));
        let inputs = by_name(&entry.inputs, "input", inputs.collect::<Result<Vec<_>>>()?)?;
        // SAFETY: the header's contract for pointers.
        let outputs = unsafe { items_mut(outputs, m, "outputs") }?.iter_mut();
        let outputs = outputs.map(|named| Ok((name(named)?, &mut named.buffer))).collect::<Result<Vec<_>>>()?;
        run(&entry, state.as_deref(), inputs, by_name(&entry.outputs, "output", outputs)?)
    })
}

/// For each input and output of the entry, there is the caller's handle or none.
fn run(
    entry: &LoadedEntry,
    state: Option<&State>,
    inputs: Vec<Option<u64>>,
    handles: Vec<Option<&mut u64>>,
) -> Result<()> {
    let is_held = |port: &Port| port.is_state && state.is_some();
    if let Some((port, _)) = entry.inputs.iter().zip(&inputs).find(|(port, input)| input.is_none() && !is_held(port)) {
        return Err(missing(port));
    }
    let inputs = find_all(&inputs, &entry.inputs, "input")?;
    let filled: Vec<_> =
        handles.iter().map(|handle| handle.as_deref().copied().filter(|&handle| handle != 0)).collect();
    let outputs = find_all(&filled, &entry.outputs, "output")?;

    let all_lent = || inputs.iter().chain(&outputs).flatten().filter_map(|tensor| tensor.lent());
    let destinations = outputs.iter().zip(&entry.outputs).map(|(output, port)| {
        let memory = output.as_ref()?.lent().filter(|memory| memory.is_dense() && !is_held(port))?;
        let is_apart = all_lent().filter(|other| other.overlaps(memory)).count() == 1;
        // SAFETY: it is none of the other operands' memory, and the header keeps everything else from using it.
        is_apart.then(|| unsafe { &mut *memory.row(0) })
    });
    let mut destinations: Vec<_> = destinations.collect();
    let (arguments, loan) = arguments(entry, state, &inputs)?;
    let results = entry.executable.run_into(arguments, &mut destinations)?;
    entry.executable.device().sync()?;
    let kept = results.iter().zip(&entry.outputs).filter(|(_, port)| is_held(port));
    let kept = kept.filter_map(|(result, _)| result.clone()).collect();

    let mut created = Vec::new();
    for (((result, output), handle), port) in results.into_iter().zip(&outputs).zip(handles).zip(&entry.outputs) {
        match (result, output, handle) {
            (Some(result), Some(output), _) => output.write(&result)?,
            (Some(result), None, Some(handle)) => created.push((handle, Tensor::new(port.ty.clone(), result)?)),
            _ => {}
        }
    }
    // Only now, so that a failure gives the caller nothing to free, and no state that has moved on unseen.
    if let Some(loan) = loan {
        loan.repay(kept);
    }
    created.into_iter().for_each(|(handle, tensor)| *handle = BUFFERS.insert(tensor));
    Ok(())
}

/// The state is asked last, since nothing gives it its tensors back but the end of a run.
fn arguments(
    entry: &LoadedEntry,
    state: Option<&State>,
    inputs: &[Option<Arc<Tensor>>],
) -> Result<(Vec<Buffer>, Option<Loan>)> {
    let given = inputs.iter().map(|input| input.as_ref().map(|input| input.read()).transpose());
    let given = given.collect::<Result<Vec<_>>>()?;
    let (lent, loan) = state.map(|state| state.lend(entry)).transpose()?.unzip();
    let mut lent = lent.into_iter().flatten();
    let argument = |(given, port): (Option<Buffer>, &Port)| given.or(if port.is_state { lent.next() } else { None });
    Ok((given.into_iter().zip(&entry.inputs).filter_map(argument).collect(), loan))
}

fn find_all(handles: &[Option<u64>], ports: &[Port], noun: &str) -> Result<Vec<Option<Arc<Tensor>>>> {
    handles.iter().zip(ports).map(|(handle, port)| handle.map(|handle| find(handle, port, noun)).transpose()).collect()
}

fn find(handle: u64, Port { name, ty, .. }: &Port, noun: &str) -> Result<Arc<Tensor>> {
    let tensor = BUFFERS.get(handle).map_err(|error| Error::invalid(format!("{noun} {name}: {error}")))?;
    let [found_axes, axes] = [&tensor.ty, ty].map(|ty| ty.shape.iter().filter(|&&size| size != 1));
    if (tensor.ty.dtype, tensor.ty.complex) == (ty.dtype, ty.complex) && found_axes.eq(axes) {
        Ok(tensor)
    } else {
        Err(Error::invalid(format!("expected {noun} {name} to be a {ty}, got a {}", tensor.ty)))
    }
}
