//! Loading and running exported files.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;

use excubecl_ir::{DType, TensorType};
use excubecl_runtime::file::{Exported, Loaded};
use excubecl_runtime::{Device, Error, KeepPooled, Result};

use crate::call::{handle, items, items_mut, put, status, text};
use crate::handles::Table;
use crate::lent::{Lent, View};
use crate::tensor::{BUFFERS, Tensor};
use crate::types::{self, *};

static PROGRAMS: Table<Program> = Table::new("program");

struct Program {
    loaded: Loaded,
    _temporaries: KeepPooled,
}

fn load(exported: Result<Exported>, device: Device) -> Result<u64> {
    Ok(PROGRAMS.insert(Program { loaded: exported?.load(device)?, _temporaries: KeepPooled::default() }))
}

/// Verifies a file written by `ExCubecl.export`, and maps its weights. `path` is in UTF-8. The file may be
/// replaced or deleted while the program lives, but must not be written to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_program_load(
    path: *const c_char,
    device: ex_cubecl_device_t,
) -> ex_cubecl_program_handle_t {
    // SAFETY: the header's contract for pointers.
    handle(|| load(Exported::open(unsafe { text(path, "path") }?.as_ref()), types::device(device)?))
}

/// As `ex_cubecl_program_load`, from a copy of a file's bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_program_load_memory(
    data: *const u8,
    size: usize,
    device: ex_cubecl_device_t,
) -> ex_cubecl_program_handle_t {
    // SAFETY: the header's contract for pointers.
    handle(|| load(Exported::copy_of(unsafe { items(data, size, "data") }?), types::device(device)?))
}

/// As `ex_cubecl_program_load_memory`, with no copy. The bytes are best aligned to 64, and stay valid and
/// unchanged until `release(context)` is called. That happens when the program, and any output that is one of its
/// weights, has been freed, but not if this call fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_program_wrap(
    data: *const u8,
    size: usize,
    device: ex_cubecl_device_t,
    release: ex_cubecl_release_t,
    context: *mut c_void,
) -> ex_cubecl_program_handle_t {
    handle(|| {
        // SAFETY: the caller keeps the memory valid until it is released, and it is only read.
        let memory = Arc::new(unsafe { Lent::new(data.cast_mut(), &TensorType::real(DType::U8, &[size]), 0) }?);
        let program = load(Exported::new(View { memory: memory.clone(), is_volatile: false }), types::device(device)?)?;
        memory.release_with(release, context);
        Ok(program)
    })
}

/// Gives how many inputs and outputs a program has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_program_counts(
    program: ex_cubecl_program_handle_t,
    inputs: *mut usize,
    outputs: *mut usize,
) -> c_int {
    status(|| {
        let loaded = &PROGRAMS.get(program)?.loaded;
        // SAFETY: the header's contract for pointers.
        unsafe { put(inputs, loaded.inputs.len(), "inputs").and(put(outputs, loaded.outputs.len(), "outputs")) }
    })
}

/// Describes one of a program's inputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_program_input(
    program: ex_cubecl_program_handle_t,
    index: usize,
    out: *mut ex_cubecl_tensor_info_t,
) -> c_int {
    // SAFETY: the header's contract for pointers.
    status(|| unsafe { put(out, describe(program, |loaded| &loaded.inputs, index, "input")?, "out") })
}

/// Describes one of a program's outputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_program_output(
    program: ex_cubecl_program_handle_t,
    index: usize,
    out: *mut ex_cubecl_tensor_info_t,
) -> c_int {
    // SAFETY: the header's contract for pointers.
    status(|| unsafe { put(out, describe(program, |loaded| &loaded.outputs, index, "output")?, "out") })
}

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
        let loaded = &PROGRAMS.get(program)?.loaded;
        if (n, m) != (loaded.inputs.len(), loaded.outputs.len()) {
            let (inputs, outputs) = (loaded.inputs.len(), loaded.outputs.len());
            return Err(Error::invalid(format!("expected {inputs} inputs and {outputs} outputs, got {n} and {m}")));
        }
        // SAFETY: the header's contract for pointers. This borrow ends before the next, since the two may overlap.
        let inputs = unsafe { items(inputs, n, "inputs") }?.iter().zip(&loaded.inputs).enumerate();
        let inputs = inputs.map(|(at, (&input, ty))| find(input, ty, "input", at)).collect::<Result<Vec<_>>>()?;
        // SAFETY: the header's contract for pointers.
        run(loaded, &inputs, unsafe { items_mut(outputs, m, "outputs") }?)
    })
}

/// Runs that have begun still finish.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_program_free(program: ex_cubecl_program_handle_t) -> c_int {
    status(|| PROGRAMS.remove(program))
}

fn describe(
    program: u64,
    side: fn(&Loaded) -> &[TensorType],
    index: usize,
    noun: &str,
) -> Result<ex_cubecl_tensor_info_t> {
    let loaded = &PROGRAMS.get(program)?.loaded;
    let missing = || Error::invalid(format!("there is no {noun} {index}: the program has {}", side(loaded).len()));
    side(loaded).get(index).map(|ty| info(ty, loaded.executable.device())).ok_or_else(missing)
}

fn find(handle: u64, expected: &TensorType, noun: &str, index: usize) -> Result<Arc<Tensor>> {
    let tensor = BUFFERS.get(handle).map_err(|error| Error::invalid(format!("{noun} {index}: {error}")))?;
    let [found_axes, axes] = [&tensor.ty, expected].map(|ty| ty.shape.iter().filter(|&&size| size != 1));
    if (tensor.ty.dtype, tensor.ty.complex) == (expected.dtype, expected.complex) && found_axes.eq(axes) {
        Ok(tensor)
    } else {
        Err(Error::invalid(format!("expected {noun} {index} to be a {expected}, got a {}", tensor.ty)))
    }
}

fn run(loaded: &Loaded, inputs: &[Arc<Tensor>], handles: &mut [u64]) -> Result<()> {
    let outputs = handles.iter().zip(&loaded.outputs).enumerate();
    let outputs = outputs.map(|(at, (&output, ty))| (output != 0).then(|| find(output, ty, "output", at)).transpose());
    let outputs = outputs.collect::<Result<Vec<_>>>()?;
    let all_lent = || inputs.iter().chain(outputs.iter().flatten()).filter_map(|tensor| tensor.lent());
    let destinations = outputs.iter().map(|output| {
        let memory = output.as_ref()?.lent().filter(|memory| memory.is_dense())?;
        let is_apart = all_lent().filter(|other| other.overlaps(memory)).count() == 1;
        // SAFETY: it is none of the other operands' memory, and the header keeps everything else from using it.
        is_apart.then(|| unsafe { &mut *memory.row(0) })
    });
    let mut destinations: Vec<_> = destinations.collect();
    let arguments = inputs.iter().map(|input| input.read()).collect::<Result<_>>()?;
    let results = loaded.executable.run_into(arguments, &mut destinations)?;
    loaded.executable.device().sync()?;

    let mut created = Vec::new();
    for (((result, output), handle), ty) in results.into_iter().zip(&outputs).zip(handles).zip(&loaded.outputs) {
        match (result, output) {
            (Some(result), Some(output)) => output.write(&result)?,
            (Some(result), None) => created.push((handle, Tensor::new(ty.clone(), result)?)),
            (None, _) => {}
        }
    }
    // Only now, so that a failure gives the caller nothing to free.
    created.into_iter().for_each(|(handle, tensor)| *handle = BUFFERS.insert(tensor));
    Ok(())
}
