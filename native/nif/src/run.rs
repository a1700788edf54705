//! Running a program for the calling process.
//!
//! Each function gives the list of results, `{:profile, results, timings}`, `{:paused, run}` or
//! `{:callback, run, id, inputs, bytes}`. Or it hands the run to one of the [`workers`], which sends one of those: for
//! a long kernel, and for all that involves a GPU. Only a run that stops early becomes a resource, and it goes when
//! its process does.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use excubecl_ir::{TensorType, Type};
use excubecl_runtime::{Buffer, Device, Run, SLICE, Status};
use parking_lot::Mutex;
use rustler::types::atom;
use rustler::{Atom, Binary, Encoder, Env, Resource, ResourceArc, Term};
use smallvec::SmallVec;

use crate::call::{INLINE_BUDGET, charge, is_on_normal_scheduler, require, require_for_copy};
use crate::error::{Error, Result};
use crate::program::{Program, total_size};
use crate::storage::{Storage, host_buffer, needs_copy};
use crate::terms::{decode, resource, unexpected};
use crate::workers::{self, Workers};

export!(run_start / 3, run_resume / 1, run_answer / 2, run_abandon / 1);

rustler::atoms! { donate, paused, callback, profile, remote }

/// A kernel estimated above this many nanoseconds goes to a worker, which then adds well under 1% to its time.
const MAX_DIRTY_COST: u64 = 40_000_000;

/// An estimate allows for fresh pages and a single thread, and a dirty scheduler costs 20 to 70 µs. So a loop, and a
/// program whose last run took no longer, get this much time on a normal scheduler whatever their estimates.
const QUICK: Duration = Duration::from_micros(600);
/// Even then, a kernel estimated above this many nanoseconds leaves it.
const MAX_QUICK_COST: u64 = 3_000_000;

/// Empty while a call is working on it, and once it is over.
struct Stopped(Mutex<Option<Run>>);

#[rustler::resource_impl]
impl Resource for Stopped {}

impl Stopped {
    fn decode<'a>(term: Term<'a>) -> Result<&'a Stopped> {
        resource(term, "a run's reference")
    }

    fn inspect<T>(&self, read: impl FnOnce(&Run) -> T) -> Result<T> {
        self.0.lock().as_ref().map(read).ok_or_else(is_over)
    }

    fn take(&self) -> Result<Run> {
        self.0.lock().take().ok_or_else(is_over)
    }
}

fn is_over() -> Error {
    Error::invalid("the run is over")
}

/// What a list of references, binaries and `{:donate, reference}` stands for.
#[derive(Default)]
struct Arguments<'a> {
    buffers: SmallVec<[Buffer; 8]>,
    donated: Vec<&'a Storage>,
}

impl<'a> Arguments<'a> {
    /// Leaves a normal scheduler if copying them is long work.
    fn decode(list: Term<'a>, types: impl ExactSizeIterator<Item = Type>) -> Result<Arguments<'a>> {
        let (env, count) = (list.get_env(), types.len());
        let miscounted = || Error::invalid(format!("expected a list of {count} tensors"));
        let (mut arguments, mut copied, mut rest) = (Arguments::default(), 0, list);
        for ty in types {
            let term;
            (term, rest) = rest.list_get_cell().map_err(|_| miscounted())?;
            let mut copies = |size| {
                copied += size;
                require_for_copy(env, copied)
            };
            if let Ok(binary) = Binary::from_term(term) {
                if needs_copy(binary, ty) {
                    copies(binary.len())?;
                }
                arguments.buffers.push(host_buffer(binary, ty)?);
                continue;
            }
            let buffer = arguments.storage(term)?.buffer()?;
            if buffer.is_volatile() {
                copies(ty.size())?;
            }
            arguments.buffers.push(buffer);
        }
        if rest.is_empty_list() { Ok(arguments) } else { Err(miscounted()) }
    }

    fn storage(&mut self, term: Term<'a>) -> Result<&'a Storage> {
        if !term.is_tuple() {
            return Storage::decode(term);
        }
        match term.decode::<(Atom, Term)>() {
            Ok((tag, storage)) if tag == donate() => {
                Storage::decode(storage).inspect(|&storage| self.donated.push(storage))
            }
            _ => Err(unexpected(term, "a tensor's reference, a binary or {:donate, reference}")),
        }
    }

    /// Donation takes effect only once `accept` has, so that a refused call consumes nothing.
    fn hand_to<T>(self, accept: impl FnOnce(SmallVec<[Buffer; 8]>) -> excubecl_runtime::Result<T>) -> Result<T> {
        let accepted = accept(self.buffers)?;
        self.donated.into_iter().for_each(|storage| drop(storage.take()));
        Ok(accepted)
    }
}

/// Gives `:remote` if an argument may be another node's, which is for Elixir to fetch.
fn run_start<'a>(env: Env<'a>, [program, arguments, mode]: [Term<'a>; 3]) -> Result<Term<'a>> {
    let executable = Program::decode(program)?.executable()?;
    let (is_long, was_quick) = (executable.cost() > INLINE_BUDGET, executable.was_quick.load(Relaxed));
    let is_profiled: bool = decode(mode, "a boolean")?;
    if executable.device() == Device::Cpu && is_long && !was_quick {
        require(Device::Cpu)?;
    }
    let arguments = match Arguments::decode(arguments, executable.parameter_types()) {
        Err(Error::Unknown) => return Ok(remote().encode(env)),
        decoded => decoded?,
    };
    let mut run = arguments.hand_to(|buffers| Run::new(executable.clone(), buffers))?;
    if is_profiled || crate::profile::is_everything_timed() {
        run.start_profile();
    }
    if run.may_wait() || (!is_long && !executable.has_loops()) {
        return advance(env, run, None);
    }
    let started = Instant::now();
    let status = match is_on_normal_scheduler() {
        true => run.resume_for(QUICK, if was_quick { MAX_QUICK_COST } else { INLINE_BUDGET }),
        false => run.resume_for(SLICE, MAX_DIRTY_COST),
    };
    let time = started.elapsed();
    charge(env, time.as_nanos() as u64);
    executable.was_quick.store(time < QUICK && !matches!(status, Ok(Status::Paused)), Relaxed);
    follow_up(env, status, run, None)
}

fn run_resume<'a>(env: Env<'a>, [handle]: [Term<'a>; 1]) -> Result<Term<'a>> {
    let stopped = Stopped::decode(handle)?;
    if !stopped.inspect(Run::may_wait)? {
        require(Device::Cpu)?;
    }
    advance(env, stopped.take()?, Some(handle))
}

fn run_answer<'a>(env: Env<'a>, [handle, results]: [Term<'a>; 2]) -> Result<Term<'a>> {
    let stopped = Stopped::decode(handle)?;
    let types = stopped.inspect(|run| {
        let results = run.pending_callback().map_or(&[][..], |callback| &callback.results);
        results.iter().map(TensorType::flat).collect::<Vec<_>>()
    })?;
    let results = Arguments::decode(results, types.into_iter())?;
    let mut run = stopped.take()?;
    results.hand_to(|buffers| run.answer(buffers))?;
    advance(env, run, Some(handle))
}

fn run_abandon<'a>(env: Env<'a>, [handle]: [Term<'a>; 1]) -> Result<Term<'a>> {
    drop(Stopped::decode(handle)?.take());
    Ok(atom::ok().encode(env))
}

fn advance<'a>(env: Env<'a>, mut run: Run, handle: Option<Term<'a>>) -> Result<Term<'a>> {
    if run.may_wait() {
        return hand_over(env, run, &workers::GPU);
    }
    let status = if is_on_normal_scheduler() {
        let mut left = INLINE_BUDGET;
        run.resume_within(&mut left).inspect(|_| charge(env, INLINE_BUDGET - left))
    } else {
        run.resume_for(SLICE, MAX_DIRTY_COST)
    };
    follow_up(env, status, run, handle)
}

fn follow_up<'a>(
    env: Env<'a>,
    status: excubecl_runtime::Result<Status>,
    run: Run,
    handle: Option<Term<'a>>,
) -> Result<Term<'a>> {
    if !is_on_normal_scheduler() {
        excubecl_runtime::dismiss_helpers();
    }
    let status = status.map_err(|error| Error::during(&run, error))?;
    if matches!(status, Status::Paused) && run.next_cost() > MAX_DIRTY_COST {
        return hand_over(env, run, &workers::LONG);
    }
    report(env, status, run, handle)
}

fn hand_over<'a>(env: Env<'a>, mut run: Run, workers: &'static Workers) -> Result<Term<'a>> {
    workers.hand_over(env, move |env| report(env, run.resume().map_err(|error| Error::during(&run, error))?, run, None))
}

fn report<'a>(env: Env<'a>, status: Status, mut run: Run, handle: Option<Term<'a>>) -> Result<Term<'a>> {
    let stop = |run| -> Result<Term> {
        let Some(handle) = handle else { return Ok(ResourceArc::new(Stopped(Mutex::new(Some(run)))).encode(env)) };
        *Stopped::decode(handle)?.0.lock() = Some(run);
        Ok(handle)
    };
    Ok(match status {
        Status::Done(results) => match run.take_profile() {
            Some(timings) => {
                (profile(), encode_storages(env, results), crate::profile::encode(env, timings)).encode(env)
            }
            None => encode_storages(env, results),
        },
        Status::Paused => (paused(), stop(run)?).encode(env),
        Status::Callback { callback: called, inputs } => {
            let bytes = total_size(inputs.iter().map(Buffer::ty));
            (callback(), stop(run)?, called.id, encode_storages(env, inputs), bytes).encode(env)
        }
    })
}

fn encode_storages(env: Env, buffers: Vec<Buffer>) -> Term {
    buffers.into_iter().rfold(Term::list_new_empty(env), |list, buffer| list.list_prepend(Storage::encode(env, buffer)))
}
