//! The state of an exported file as a resource. Elixir runs the program between a `state_lend` and a `state_repay`.

use excubecl_runtime::Device;
use excubecl_runtime::file::{self, Loaded};
use parking_lot::Mutex;
use rustler::types::atom;
use rustler::{Encoder, Env, Resource, ResourceArc, Term};

use crate::call::require;
use crate::error::{Error, Result};
use crate::export::encode_ports;
use crate::program::{Program, total_size};
use crate::storage::Storage;
use crate::terms::{MAX_INLINE_ITEMS, decode, items, resource};

export!(state_new / 1, state_copy / 1, state_read / 2, state_lend / 2, state_repay / 2, state_abandon / 1);

struct State(file::State);

#[rustler::resource_impl]
impl Resource for State {}

/// Empty once it is over. It goes when its process does.
struct Loan(Mutex<Option<file::Loan>>);

#[rustler::resource_impl]
impl Resource for Loan {}

fn take_loan(term: Term) -> Result<Option<file::Loan>> {
    resource::<Loan>(term, "a loan's reference").map(|loan| loan.0.lock().take())
}

fn decode_state<'a>(term: Term<'a>) -> Result<&'a file::State> {
    resource::<State>(term, "a state's reference").map(|state| &state.0)
}

fn decode_loaded<'a>(term: Term<'a>) -> Result<&'a Loaded> {
    match Program::decode(term)? {
        Program::Loaded(loaded) => Ok(loaded),
        Program::Compiled(_) => Err(Error::invalid("only a program from an exported file has state")),
    }
}

/// Also gives what it holds, and their bytes.
fn state_new<'a>(env: Env<'a>, [program]: [Term<'a>; 1]) -> Result<Term<'a>> {
    let loaded = decode_loaded(program)?;
    require(loaded.device())?;
    let (state, bytes) = (file::State::new(loaded)?, total_size(loaded.state().iter().map(|port| port.ty.flat())));
    Ok((ResourceArc::new(State(state)), encode_ports(env, loaded.state()), bytes).encode(env))
}

fn state_copy<'a>(env: Env<'a>, [state]: [Term<'a>; 1]) -> Result<Term<'a>> {
    Ok(ResourceArc::new(State(decode_state(state)?.copy()?)).encode(env))
}

fn state_read<'a>(env: Env<'a>, [state, name]: [Term<'a>; 2]) -> Result<Term<'a>> {
    let (_, buffer) = decode_state(state)?.read(decode(name, "a name")?)?;
    Ok(Storage::encode(env, buffer))
}

/// Gives `{tensors, loan}`.
fn state_lend<'a>(env: Env<'a>, [state, program]: [Term<'a>; 2]) -> Result<Term<'a>> {
    let entry = decode_loaded(program)?.entry()?;
    if entry.inputs.len() > MAX_INLINE_ITEMS {
        require(Device::Cpu)?;
    }
    let (lent, loan) = decode_state(state)?.lend(entry)?;
    let lent: Vec<_> = lent.into_iter().map(|buffer| Storage::encode(env, buffer)).collect();
    Ok((lent, ResourceArc::new(Loan(Mutex::new(Some(loan))))).encode(env))
}

/// Deallocates the results' references, which would otherwise make the next run copy what they hold.
fn state_repay<'a>(env: Env<'a>, [loan, results]: [Term<'a>; 2]) -> Result<Term<'a>> {
    let loan = take_loan(loan)?.ok_or_else(|| Error::invalid("the loan is over"))?;
    let storages = items(results, "a list of tensors", Storage::decode).collect::<Result<Vec<_>>>()?;
    loan.repay(storages.iter().map(|storage| storage.take().ok_or(Error::Deallocated)).collect::<Result<_>>()?);
    Ok(atom::ok().encode(env))
}

fn state_abandon<'a>(env: Env<'a>, [loan]: [Term<'a>; 1]) -> Result<Term<'a>> {
    drop(take_loan(loan)?);
    Ok(atom::ok().encode(env))
}
