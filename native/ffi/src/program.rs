//! Loading exported files, and describing them.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::Arc;

use excubecl_ir::{DType, TensorType};
use excubecl_runtime::file::{Exported, Loaded, LoadedEntry, Port};
use excubecl_runtime::{Device, Error, KeepPooled, Result};

use crate::call::{handle, items, name, put, status, text};
use crate::handles::Table;
use crate::lent::{Lent, View};
use crate::types::{self, *};

pub static PROGRAMS: Table<Program> = Table::new("program");

pub struct Program {
    pub loaded: Loaded,
    /// What the caller is given pointers to. Without a chosen entry, there are no inputs or outputs.
    entry_names: Vec<CString>,
    input_names: Vec<CString>,
    output_names: Vec<CString>,
    state_names: Vec<CString>,
    _temporaries: KeepPooled,
}

/// The only or the chosen entry of a program.
pub fn entry(program: u64) -> Result<Arc<LoadedEntry>> {
    PROGRAMS.get(program)?.loaded.entry().cloned()
}

fn load(exported: Result<Exported>, device: Device) -> Result<u64> {
    exported?.load(device).map(insert)
}

fn insert(loaded: Loaded) -> u64 {
    let for_c = |name: &str| CString::new(name).expect("the loader refuses a NUL in a name");
    let names = |ports: &[Port]| ports.iter().map(|port| for_c(&port.name)).collect();
    PROGRAMS.insert(Program {
        entry_names: loaded.entries().iter().map(|entry| for_c(&entry.name)).collect(),
        input_names: loaded.entry().map_or(Vec::new(), |entry| names(&entry.inputs)),
        output_names: loaded.entry().map_or(Vec::new(), |entry| names(&entry.outputs)),
        state_names: names(loaded.state()),
        loaded,
        _temporaries: KeepPooled::default(),
    })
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

/// The name of an entry, counting from 0, or null after the last. Like all a program's names, it is in UTF-8, and
/// valid until that handle is freed.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_program_entry_name(program: ex_cubecl_program_handle_t, index: usize) -> *const c_char {
    name(|| Ok(nth(&PROGRAMS.get(program)?.entry_names, index, "entry")?.as_ptr()))
}

/// A new program that is one entry of another, and shares its weights. The two are freed apart, in any order.
///
/// A file of one entry needs no such choice. Until one of several is chosen, a program has no inputs or outputs, and
/// cannot run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_program_entry(
    program: ex_cubecl_program_handle_t,
    name: *const c_char,
) -> ex_cubecl_program_handle_t {
    // SAFETY: the header's contract for pointers.
    handle(|| PROGRAMS.get(program)?.loaded.choose(unsafe { text(name, "name") }?).map(insert))
}

/// Gives how many inputs and outputs a program has, with those that are state.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_program_counts(
    program: ex_cubecl_program_handle_t,
    inputs: *mut usize,
    outputs: *mut usize,
) -> c_int {
    status(|| {
        let entry = entry(program)?;
        // SAFETY: the header's contract for pointers.
        unsafe { put(inputs, entry.inputs.len(), "inputs").and(put(outputs, entry.outputs.len(), "outputs")) }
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
    status(|| unsafe { put(out, describe(program, |entry| &entry.inputs, index, "input")?, "out") })
}

/// Describes one of a program's outputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_program_output(
    program: ex_cubecl_program_handle_t,
    index: usize,
    out: *mut ex_cubecl_tensor_info_t,
) -> c_int {
    // SAFETY: the header's contract for pointers.
    status(|| unsafe { put(out, describe(program, |entry| &entry.outputs, index, "output")?, "out") })
}

/// The name of one of a program's inputs, or null after the last.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_program_input_name(program: ex_cubecl_program_handle_t, index: usize) -> *const c_char {
    name(|| entry(program).and_then(|_| Ok(nth(&PROGRAMS.get(program)?.input_names, index, "input")?.as_ptr())))
}

/// The name of one of a program's outputs, or null after the last.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_program_output_name(program: ex_cubecl_program_handle_t, index: usize) -> *const c_char {
    name(|| entry(program).and_then(|_| Ok(nth(&PROGRAMS.get(program)?.output_names, index, "output")?.as_ptr())))
}

/// The name of one of the inputs and outputs that a state holds, or null after the last.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_program_state_name(program: ex_cubecl_program_handle_t, index: usize) -> *const c_char {
    name(|| Ok(nth(&PROGRAMS.get(program)?.state_names, index, "state")?.as_ptr()))
}

/// Runs that have begun still finish.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_program_free(program: ex_cubecl_program_handle_t) -> c_int {
    status(|| PROGRAMS.remove(program))
}

fn describe(
    program: u64,
    side: fn(&LoadedEntry) -> &[Port],
    index: usize,
    noun: &str,
) -> Result<ex_cubecl_tensor_info_t> {
    let entry = entry(program)?;
    Ok(info(&nth(side(&entry), index, noun)?.ty, entry.executable.device()))
}

fn nth<'a, T>(items: &'a [T], index: usize, noun: &str) -> Result<&'a T> {
    items
        .get(index)
        .ok_or_else(|| Error::invalid(format!("there is no {noun} {index}: the program has {}", items.len())))
}
