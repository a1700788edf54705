//! Named kernels, commands and pipelines.
//!
//! The queue works on buffers of our own. Lent memory gets a stand-in that is filled before a run and copied back
//! after it, so a run that has any finishes before its call returns.

use std::ffi::{CString, c_char, c_int};
use std::sync::{Arc, LazyLock};

use excubecl_runtime::Result;
use excubecl_runtime::commands::{self, Command, MutableBuffer, Parameter, Parameters, Progress};
use excubecl_runtime::file::LoadedEntry;
use parking_lot::Mutex;

use crate::call::{handle, items, put, status, text};
use crate::handles::Table;
use crate::tensor::{BUFFERS, Home, Tensor};
use crate::types::{ex_cubecl_buffer_handle_t, ex_cubecl_program_handle_t};

pub type ex_cubecl_command_handle_t = u64;
pub type ex_cubecl_pipeline_handle_t = u64;

/// One of the `EX_CUBECL_COMMAND_` values.
pub type ex_cubecl_command_state_t = i32;
pub const EX_CUBECL_COMMAND_PENDING: ex_cubecl_command_state_t = 0;
pub const EX_CUBECL_COMMAND_RUNNING: ex_cubecl_command_state_t = 1;
pub const EX_CUBECL_COMMAND_COMPLETED: ex_cubecl_command_state_t = 2;
pub const EX_CUBECL_COMMAND_FAILED: ex_cubecl_command_state_t = 3;

/// A named kernel's parameter: `word` if that is not null, and otherwise `count` numbers.
#[repr(C)]
pub struct ex_cubecl_param_t {
    pub name: *const c_char,
    pub word: *const c_char,
    pub numbers: *const f64,
    pub count: usize,
}

static COMMANDS: Table<Command> = Table::new("command");
static PIPELINES: Table<Mutex<Pipeline>> = Table::new("pipeline");

#[derive(Clone, Default)]
struct Pipeline {
    stages: Arc<commands::Pipeline>,
    stand_ins: Vec<StandIn>,
}

#[derive(Clone)]
struct StandIn {
    tensor: Arc<Tensor>,
    buffer: MutableBuffer,
    is_written: bool,
}

/// A use of a named kernel.
struct Call<'a> {
    name: &'a str,
    inputs: Vec<Arc<Tensor>>,
    output: Arc<Tensor>,
    parameters: Parameters,
}

impl Call<'_> {
    /// # Safety
    /// The header's contract for pointers.
    unsafe fn decode(
        name: *const c_char,
        (inputs, n): (*const u64, usize),
        output: u64,
        (params, param_count): (*const ex_cubecl_param_t, usize),
    ) -> Result<Self> {
        // SAFETY: each pointer is null, which is refused, or has its count of items or a final zero, during the call.
        unsafe {
            let parameter = |param: &ex_cubecl_param_t| {
                let value = match param.word.is_null() {
                    true => Parameter::Numbers(items(param.numbers, param.count, "numbers")?.into()),
                    false => Parameter::Word(text(param.word, "word")?.into()),
                };
                Ok((text(param.name, "params[].name")?.into(), value))
            };
            Ok(Call {
                name: text(name, "name")?,
                inputs: items(inputs, n, "inputs")?.iter().map(|&input| BUFFERS.get(input)).collect::<Result<_>>()?,
                output: BUFFERS.get(output)?,
                parameters: items(params, param_count, "params")?.iter().map(parameter).collect::<Result<_>>()?,
            })
        }
    }
}

impl Pipeline {
    fn of(call: Call) -> Result<Pipeline> {
        let mut stand_ins = Vec::new();
        let (inputs, output) = bind(&mut stand_ins, &call)?;
        Ok(Pipeline { stages: commands::Pipeline::of(call.name, &inputs, &output, call.parameters).into(), stand_ins })
    }

    fn add(&mut self, call: Call) -> Result<()> {
        let mut stand_ins = self.stand_ins.clone();
        let (inputs, output) = bind(&mut stand_ins, &call)?;
        Arc::make_mut(&mut self.stages).add(call.name, &inputs, &output, call.parameters)?;
        self.stand_ins = stand_ins;
        Ok(())
    }

    /// An output's handle may be 0.
    fn add_program(&mut self, entry: &Arc<LoadedEntry>, inputs: &[u64], outputs: &[u64]) -> Result<()> {
        let mut stand_ins = self.stand_ins.clone();
        let mut buffer = |handle: u64, is_written| queued(&mut stand_ins, &BUFFERS.get(handle)?, is_written);
        let inputs: Vec<_> = inputs.iter().map(|&input| buffer(input, false)).collect::<Result<_>>()?;
        let outputs = outputs.iter().map(|&output| (output != 0).then(|| buffer(output, true)).transpose());
        Arc::make_mut(&mut self.stages).add_program(entry, &inputs, &outputs.collect::<Result<Vec<_>>>()?)?;
        self.stand_ins = stand_ins;
        Ok(())
    }

    fn run(self) -> Result<Command> {
        let command = self.stages.start()?;
        command.wait()?;
        for StandIn { tensor, buffer, .. } in self.stand_ins.iter().filter(|stand_in| stand_in.is_written) {
            tensor.write(&buffer.read())?;
        }
        Ok(command)
    }

    fn submit(self) -> Result<u64> {
        let command = if self.stand_ins.is_empty() { self.stages.submit() } else { self.run() };
        Ok(COMMANDS.insert(command?))
    }
}

/// The queue's buffers for a call's inputs and output.
fn bind(stand_ins: &mut Vec<StandIn>, call: &Call) -> Result<(Vec<MutableBuffer>, MutableBuffer)> {
    let inputs = call.inputs.iter().map(|input| queued(stand_ins, input, false)).collect::<Result<_>>()?;
    Ok((inputs, queued(stand_ins, &call.output, true)?))
}

/// The tensor's own buffer, or else its stand-in.
fn queued(stand_ins: &mut Vec<StandIn>, tensor: &Arc<Tensor>, is_written: bool) -> Result<MutableBuffer> {
    if let Home::Own(buffer) = &tensor.home {
        return Ok(buffer.clone());
    }
    if let Some(known) = stand_ins.iter_mut().find(|known| Arc::ptr_eq(&known.tensor, tensor)) {
        known.is_written |= is_written;
        return Ok(known.buffer.clone());
    }
    let buffer = MutableBuffer::new(tensor.ty.clone(), tensor.read()?)?;
    stand_ins.push(StandIn { tensor: tensor.clone(), buffer: buffer.clone(), is_written });
    Ok(buffer)
}

/// A pipeline as it is now, with the present contents of its lent memory.
fn snapshot(pipeline: u64) -> Result<Pipeline> {
    let pipeline = PIPELINES.get(pipeline)?.lock().clone();
    for StandIn { tensor, buffer, .. } in &pipeline.stand_ins {
        buffer.write(tensor.read()?)?;
    }
    Ok(pipeline)
}

/// The name of a kernel, counting from 0, or null after the last. Needs `jit`, as all down to the pipelines do.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_kernel_name(index: usize) -> *const c_char {
    static NAMES: LazyLock<Vec<CString>> = LazyLock::new(|| commands::kernel_names().flat_map(CString::new).collect());
    NAMES.get(index).map_or(std::ptr::null(), |name| name.as_ptr())
}

/// Runs a named kernel on the device of `output`, and returns once that holds its result. A failure leaves it
/// untouched.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_kernel_run(
    name: *const c_char,
    inputs: *const ex_cubecl_buffer_handle_t,
    n: usize,
    output: ex_cubecl_buffer_handle_t,
    params: *const ex_cubecl_param_t,
    param_count: usize,
) -> c_int {
    // SAFETY: the header's contract for pointers.
    status(|| Pipeline::of(unsafe { Call::decode(name, (inputs, n), output, (params, param_count)) }?)?.run().map(drop))
}

/// Checks and queues a named kernel. Commands that share a buffer take effect in the order submitted. One that has
/// a wrapped buffer finishes before this returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_kernel_submit(
    name: *const c_char,
    inputs: *const ex_cubecl_buffer_handle_t,
    n: usize,
    output: ex_cubecl_buffer_handle_t,
    params: *const ex_cubecl_param_t,
    param_count: usize,
) -> ex_cubecl_command_handle_t {
    // SAFETY: the header's contract for pointers.
    handle(|| Pipeline::of(unsafe { Call::decode(name, (inputs, n), output, (params, param_count)) }?)?.submit())
}

/// A command that completes when all earlier ones have finished.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_command_fence() -> ex_cubecl_command_handle_t {
    handle(|| Ok(COMMANDS.insert(Command::fence())))
}

/// Gives how far a command has got.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_command_poll(
    command: ex_cubecl_command_handle_t,
    out: *mut ex_cubecl_command_state_t,
) -> c_int {
    status(|| {
        let state = match COMMANDS.get(command)?.progress() {
            Progress::Pending => EX_CUBECL_COMMAND_PENDING,
            Progress::Running => EX_CUBECL_COMMAND_RUNNING,
            Progress::Finished(Ok(())) => EX_CUBECL_COMMAND_COMPLETED,
            Progress::Finished(Err(_)) => EX_CUBECL_COMMAND_FAILED,
        };
        // SAFETY: the header's contract for pointers.
        unsafe { put(out, state, "out") }
    })
}

/// Waits for a command, and gives its error if it failed.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_command_wait(command: ex_cubecl_command_handle_t) -> c_int {
    status(|| COMMANDS.get(command)?.wait())
}

/// Frees the handle. The command still runs.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_command_free(command: ex_cubecl_command_handle_t) -> c_int {
    status(|| COMMANDS.remove(command))
}

/// An empty pipeline: a list of stages. Neighbouring named kernels compile as one fused graph.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_pipeline_new() -> ex_cubecl_pipeline_handle_t {
    handle(|| Ok(PIPELINES.insert(Mutex::default())))
}

/// Checks a stage as `ex_cubecl_kernel_run` would, and appends it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_pipeline_add(
    pipeline: ex_cubecl_pipeline_handle_t,
    name: *const c_char,
    inputs: *const ex_cubecl_buffer_handle_t,
    n: usize,
    output: ex_cubecl_buffer_handle_t,
    params: *const ex_cubecl_param_t,
    param_count: usize,
) -> c_int {
    status(|| {
        // SAFETY: the header's contract for pointers.
        let call = unsafe { Call::decode(name, (inputs, n), output, (params, param_count)) }?;
        PIPELINES.get(pipeline)?.lock().add(call)
    })
}

/// Appends a loaded program, or one entry of a file, as a stage. It takes a buffer for each input and output, in the
/// program's order, and drops an output whose handle is 0. The pipeline keeps the program, even if its handle is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_pipeline_add_program(
    pipeline: ex_cubecl_pipeline_handle_t,
    program: ex_cubecl_program_handle_t,
    inputs: *const ex_cubecl_buffer_handle_t,
    n: usize,
    outputs: *const ex_cubecl_buffer_handle_t,
    m: usize,
) -> c_int {
    status(|| {
        // SAFETY: the header's contract for pointers.
        let (inputs, outputs) = unsafe { (items(inputs, n, "inputs")?, items(outputs, m, "outputs")?) };
        PIPELINES.get(pipeline)?.lock().add_program(&crate::program::entry(program)?, inputs, outputs)
    })
}

/// Runs a pipeline on its buffers' present contents, and returns once every stage's output holds its result.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_pipeline_run(pipeline: ex_cubecl_pipeline_handle_t) -> c_int {
    status(|| snapshot(pipeline)?.run().map(drop))
}

/// Queues a pipeline as one command, as `ex_cubecl_kernel_submit` does a kernel.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_pipeline_submit(pipeline: ex_cubecl_pipeline_handle_t) -> ex_cubecl_command_handle_t {
    handle(|| snapshot(pipeline)?.submit())
}

/// A run that was submitted still finishes.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_pipeline_free(pipeline: ex_cubecl_pipeline_handle_t) -> c_int {
    status(|| PIPELINES.remove(pipeline))
}
