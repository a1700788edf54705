//! The NIF behind the Elixir API: terms in, a call of the runtime, terms out.
//!
//! Every function starts on a normal scheduler, and moves to a dirty one before any long work (`call`).

#[macro_use]
mod call;
#[macro_use]
mod terms;

mod commands;
mod error;
mod export;
mod numbers;
mod profile;
mod program;
mod run;
mod state;
mod storage;
mod system;
mod trace;
mod workers;

rustler::init!("Elixir.ExCubecl.Native");
