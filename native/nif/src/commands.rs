//! Mutable buffers, commands and pipelines as resources.
//!
//! A job is `{pipeline}`, or `{name, inputs, output, parameters}` for one kernel. Nothing here waits
//! for a command: a process asks to be sent a message.

use std::sync::Arc;

use excubecl_ir::TensorType;
use excubecl_runtime::commands::{self, Command, MutableBuffer, Parameter, Parameters, Pipeline, Progress};
use excubecl_runtime::{Buffer, Device};
use parking_lot::Mutex;
use rustler::types::atom::{error, nil, ok};
use rustler::{Encoder, Env, OwnedEnv, Resource, ResourceArc, Term};
use smallvec::SmallVec;

use crate::call::{INLINE_BUDGET, charge, require};
use crate::error::{Error, Result};
use crate::numbers::number;
use crate::program::{self, Program};
use crate::storage::Storage;
use crate::terms::{MAX_INLINE_ITEMS, decode, encode_device, encode_dtype, items, unexpected};

export!(
    kernel_names / 0,
    buffer_new / 3,
    buffer_info / 1,
    buffer_contents / 1,
    buffer_writer / 1,
    buffer_write / 2,
    buffer_free / 1,
    job_compile / 1,
    job_start / 3,
    command_fence / 0,
    command_progress / 1,
    command_watch / 2,
    pipeline_new / 0,
    pipeline_add / 2,
    pipeline_free / 1,
);

rustler::atoms! { pending, running, uncompiled, wait }

/// Longer work, in nanoseconds, goes to the queue's workers, so that no dirty scheduler is held for long.
const MAX_DIRTY_COST: u64 = 20_000_000;
/// With more commands unfinished than this, a submitter waits for its own, which bounds the queue's memory.
const MAX_BACKLOG: usize = 1 << 14;

/// Empty once freed. Commands and pipelines hold the buffer itself.
struct BufferRef(Mutex<Option<MutableBuffer>>);
struct CommandRef(Command);
/// Empty once freed. A run holds the stages that there were when it began.
struct PipelineRef(Mutex<Option<Arc<Pipeline>>>);

#[rustler::resource_impl]
impl Resource for BufferRef {}
#[rustler::resource_impl]
impl Resource for CommandRef {}
#[rustler::resource_impl]
impl Resource for PipelineRef {}

fn resource<'a, T: Resource>(term: Term<'a>, expected: &str) -> Result<&'a T> {
    let unknown =
        || Error::invalid(format!("expected {expected}, got a reference to something else or from another node"));
    term.try_get_resource().ok_or_else(|| if term.is_ref() { unknown() } else { unexpected(term, expected) })
}

fn buffer(term: Term) -> Result<MutableBuffer> {
    resource::<BufferRef>(term, "a buffer")?.0.lock().clone().ok_or_else(|| is_freed("buffer"))
}

fn command<'a>(term: Term<'a>) -> Result<&'a Command> {
    resource(term, "a command id").map(|CommandRef(command)| command)
}

fn encode_command(env: Env, command: Command) -> Term {
    ResourceArc::new(CommandRef(command)).encode(env)
}

fn is_freed(what: &str) -> Error {
    Error::invalid(format!("the {what} has been freed"))
}

fn kernel_names<'a>(env: Env<'a>, []: [Term<'a>; 0]) -> Result<Term<'a>> {
    Ok(commands::kernel_names().collect::<Vec<_>>().encode(env))
}

/// The elements of a storage that Elixir made only to hand them over.
fn take(storage: Term) -> Result<Buffer> {
    Storage::decode(storage)?.take().ok_or(Error::Deallocated)
}

fn buffer_new<'a>(env: Env<'a>, [storage, shape, complex]: [Term<'a>; 3]) -> Result<Term<'a>> {
    let (shape, complex) = (decode::<Vec<usize>>(shape, "a list of sizes")?.into(), decode(complex, "a boolean")?);
    let contents = take(storage)?;
    let buffer = MutableBuffer::new(TensorType { dtype: contents.ty().dtype, complex, shape }, contents)?;
    Ok(ResourceArc::new(BufferRef(Mutex::new(Some(buffer)))).encode(env))
}

fn buffer_info<'a>(env: Env<'a>, [term]: [Term<'a>; 1]) -> Result<Term<'a>> {
    let buffer = buffer(term)?;
    let (ty, device) = (buffer.ty(), buffer.device());
    Ok(map!(env, {
        dtype: encode_dtype(env, ty.dtype),
        complex: ty.complex,
        shape: ty.shape[..],
        size: ty.flat().size(),
        device: encode_device(env, device),
    }))
}

fn buffer_contents<'a>(env: Env<'a>, [term]: [Term<'a>; 1]) -> Result<Term<'a>> {
    Ok(Storage::encode(env, buffer(term)?.contents()))
}

fn buffer_writer<'a>(env: Env<'a>, [term]: [Term<'a>; 1]) -> Result<Term<'a>> {
    Ok(buffer(term)?.writer().map_or(nil().encode(env), |writer| encode_command(env, writer)))
}

fn buffer_write<'a>(env: Env<'a>, [term, storage]: [Term<'a>; 2]) -> Result<Term<'a>> {
    Ok(encode_command(env, buffer(term)?.write(take(storage)?)?))
}

fn buffer_free<'a>(env: Env<'a>, [term]: [Term<'a>; 1]) -> Result<Term<'a>> {
    resource::<BufferRef>(term, "a buffer")?.0.lock().take().ok_or_else(|| is_freed("buffer"))?;
    Ok(ok().encode(env))
}

fn word(term: Term, expected: &str) -> Result<String> {
    /// No name is nearly so long, and an error quotes it.
    const MAX_LEN: usize = 255;
    let is_short = term.decode_as_binary().is_ok_and(|binary| binary.len() <= MAX_LEN);
    let text = if term.is_binary() && is_short { term.decode() } else { term.atom_to_string() };
    text.map_err(|_| unexpected(term, expected))
}

/// Takes `{name, value}`, where the value is a word or a flat list of numbers.
fn parameter(pair: Term) -> Result<(String, Parameter)> {
    let (name, value): (Term, Term) = decode(pair, "a parameter")?;
    let name = word(name, "a parameter's name")?;
    let expected = format!("a word or numbers for {name}");
    if !value.is_list() {
        return Ok((name, Parameter::Word(word(value, &expected)?)));
    }
    let numbers = items(value, &expected, |item| number(item).ok_or_else(|| unexpected(item, &expected)));
    Ok((name, Parameter::Numbers(numbers.collect::<Result<_>>()?)))
}

fn with_stage<T>(stage: Term, then: impl FnOnce(&str, &[MutableBuffer], &MutableBuffer, Parameters) -> T) -> Result<T> {
    let (name, inputs, output, parameters): (Term, Term, Term, Term) = decode(stage, "a kernel's call")?;
    let inputs: SmallVec<[_; 4]> = items(inputs, "a list of buffers", buffer).collect::<Result<_>>()?;
    let parameters = items(parameters, "parameters", parameter).collect::<Result<_>>()?;
    Ok(then(&word(name, "a kernel's name")?, &inputs, &buffer(output)?, parameters))
}

fn job(term: Term) -> Result<Arc<Pipeline>> {
    match term.decode::<(Term,)>() {
        Ok((pipeline,)) => {
            resource::<PipelineRef>(pipeline, "a pipeline")?.0.lock().clone().ok_or_else(|| is_freed("pipeline"))
        }
        Err(_) => with_stage(term, Pipeline::of).map(Arc::new),
    }
}

fn job_compile<'a>(env: Env<'a>, [term]: [Term<'a>; 1]) -> Result<Term<'a>> {
    require(Device::Cpu)?;
    let job = job(term)?;
    let (compiled, cached) = job.compile()?;
    Ok(program::describe(env, compiled, cached))
}

/// Gives `{:ok, ids}`, `{:wait, ids}` if the caller is to wait for them, or `{:uncompiled, device}`.
fn job_start<'a>(env: Env<'a>, [term, finish, may_compile]: [Term<'a>; 3]) -> Result<Term<'a>> {
    let (job, finish) = (job(term)?, decode::<bool>(finish, "a boolean")?);
    if job.stage_count() > MAX_INLINE_ITEMS {
        require(Device::Cpu)?;
    }
    let cost = match job.known_cost() {
        Some(cost) => cost,
        None if !decode::<bool>(may_compile, "a boolean")? => {
            return Ok((uncompiled(), encode_device(env, job.device())).encode(env));
        }
        None => require(Device::Cpu).and_then(|()| Ok(job.cost()?))?,
    };
    let (stages, runs_here) = (job.stage_count(), finish && cost <= MAX_DIRTY_COST && job.is_on_cpu());
    if runs_here {
        if cost > INLINE_BUDGET {
            require(Device::Cpu)?;
        }
        charge(env, cost);
    }
    let command = if runs_here { job.start() } else { job.submit() }?;
    let waits = command.progress() != Progress::Finished(Ok(())) && (finish || commands::backlog() > MAX_BACKLOG);
    let ids: SmallVec<[_; 4]> = (0..stages).map(|_| encode_command(env, command.clone())).collect();
    Ok((if waits { wait() } else { ok() }, &ids[..]).encode(env))
}

fn command_fence<'a>(env: Env<'a>, []: [Term<'a>; 0]) -> Result<Term<'a>> {
    Ok(encode_command(env, Command::fence()))
}

/// Gives `:pending`, `:running`, `:ok` or `{:error, message}`.
fn command_progress<'a>(env: Env<'a>, [id]: [Term<'a>; 1]) -> Result<Term<'a>> {
    Ok(match command(id)?.progress() {
        Progress::Pending => pending().encode(env),
        Progress::Running => running().encode(env),
        Progress::Finished(Ok(())) => ok().encode(env),
        Progress::Finished(Err(failure)) => (error(), failure.to_string()).encode(env),
    })
}

/// Whether the caller will be sent the message. It is not if the command has finished.
fn command_watch<'a>(env: Env<'a>, [id, message]: [Term<'a>; 2]) -> Result<Term<'a>> {
    let (mut owned, caller) = (OwnedEnv::new(), env.pid());
    let message = owned.save(message);
    // Sending fails only if the caller has ended.
    let is_watched = command(id)?.watch(move || _ = owned.send_and_clear(&caller, |env| message.load(env)))?;
    Ok(is_watched.encode(env))
}

fn pipeline_new<'a>(env: Env<'a>, []: [Term<'a>; 0]) -> Result<Term<'a>> {
    Ok(ResourceArc::new(PipelineRef(Mutex::new(Some(Arc::default())))).encode(env))
}

/// The stage is a kernel's call, or `{program, inputs, outputs}` with `nil` for an output to drop.
fn pipeline_add<'a>(env: Env<'a>, [pipeline, stage]: [Term<'a>; 2]) -> Result<Term<'a>> {
    require(Device::Cpu)?;
    let mut held = resource::<PipelineRef>(pipeline, "a pipeline")?.0.lock();
    let pipeline = Arc::make_mut(held.as_mut().ok_or_else(|| is_freed("pipeline"))?);
    match stage.decode::<(Term, Term, Term)>() {
        Ok((program, inputs, outputs)) => {
            let Program::Loaded(loaded) = Program::decode(program)? else {
                return Err(Error::invalid("expected a program that was loaded from an exported file"));
            };
            let inputs: Vec<_> = items(inputs, "a list of buffers", buffer).collect::<Result<_>>()?;
            let wanted = |term: Term| (nil() != term).then(|| buffer(term)).transpose();
            let outputs: Vec<_> = items(outputs, "a list of buffers", wanted).collect::<Result<_>>()?;
            pipeline.add_program(loaded.entry()?, &inputs, &outputs)?
        }
        Err(_) => {
            with_stage(stage, |name, inputs, output, parameters| pipeline.add(name, inputs, output, parameters))??
        }
    }
    Ok(ok().encode(env))
}

fn pipeline_free<'a>(env: Env<'a>, [pipeline]: [Term<'a>; 1]) -> Result<Term<'a>> {
    require(Device::Cpu)?;
    resource::<PipelineRef>(pipeline, "a pipeline")?.0.lock().take().ok_or_else(|| is_freed("pipeline"))?;
    Ok(ok().encode(env))
}
