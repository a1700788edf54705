//! The state of an exported file.

use std::ffi::{c_char, c_int};

use excubecl_runtime::file::State;

use crate::call::{handle, status, text};
use crate::handles::Table;
use crate::program::PROGRAMS;
use crate::tensor::{BUFFERS, Tensor};
use crate::types::*;

pub static STATES: Table<State> = Table::new("state");

/// Holds, between runs, the inputs and outputs that a file was exported with as `state:`, such as a language model's
/// cache. They start as zeros on the program's device. It serves every entry of that file, one run at a time.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_state_new(program: ex_cubecl_program_handle_t) -> ex_cubecl_state_handle_t {
    handle(|| Ok(STATES.insert(State::new(&PROGRAMS.get(program)?.loaded)?)))
}

/// A state with the present contents of another. They share each tensor until a run updates it.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_state_copy(state: ex_cubecl_state_handle_t) -> ex_cubecl_state_handle_t {
    handle(|| Ok(STATES.insert(STATES.get(state)?.copy()?)))
}

/// A new buffer with the present contents of one of a state's tensors, for the caller to free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_state_read(
    state: ex_cubecl_state_handle_t,
    name: *const c_char,
) -> ex_cubecl_buffer_handle_t {
    handle(|| {
        let state = STATES.get(state)?;
        // SAFETY: the header's contract for pointers.
        let (port, contents) = state.read(unsafe { text(name, "name") }?)?;
        Ok(BUFFERS.insert(Tensor::new(port.ty.clone(), contents)?))
    })
}

/// A run that has begun still finishes.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_state_free(state: ex_cubecl_state_handle_t) -> c_int {
    status(|| STATES.remove(state))
}
