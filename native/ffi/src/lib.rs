//! The C library: `include/ex_cubecl.h` is generated from this crate, and its doc comments are the header's.
//!
//! No panic crosses it, and no handle or enum is trusted. The header's opening comment gives the one safety
//! contract of all its functions: a pointer is null, or valid for what the call reads or writes.

#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod buffer;
mod call;
#[cfg(feature = "jit")]
mod commands;
mod handles;
mod lent;
mod program;
mod run;
mod state;
mod system;
mod tensor;
#[cfg(feature = "gpu")]
mod texture;
mod types;
