//! Stages bound to buffers: named kernels, whose runs compile as one graph each, and loaded programs.
//!
//! A lone kernel is a pipeline of one.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::kernels::{Kernels, Plan, Stage};
use super::queue::{self, Command, History, Work};
use super::{MutableBuffer, Parameters};
use crate::file::{LoadedEntry, Port};
use crate::jit::Compiled;
use crate::{Buffer, Device, Error, Result};

/// Less work than this, in nanoseconds, takes less time than handing it to another thread.
const MAX_UNQUEUED_COST: u64 = 5_000;

#[derive(Clone)]
pub struct Pipeline {
    device: Device,
    /// Never empty.
    parts: SmallVec<[Part; 1]>,
    /// Each once.
    buffers: SmallVec<[MutableBuffer; 4]>,
    is_written: SmallVec<[bool; 8]>,
    /// From a buffer's address to its index.
    indices: FxHashMap<usize, usize>,
}

/// Named kernels, and the programs that follow them.
#[derive(Clone, Default)]
struct Part {
    kernels: Kernels,
    programs: Vec<ProgramStage>,
}

#[derive(Clone)]
struct ProgramStage {
    entry: Arc<LoadedEntry>,
    inputs: Vec<usize>,
    outputs: Vec<Option<usize>>,
}

impl Default for Pipeline {
    fn default() -> Pipeline {
        let (buffers, is_written, indices) = Default::default();
        Pipeline { device: Device::default(), parts: smallvec![Part::default()], buffers, is_written, indices }
    }
}

impl Pipeline {
    /// One kernel, which is not checked until it is compiled.
    pub fn of(name: &str, inputs: &[MutableBuffer], output: &MutableBuffer, parameters: Parameters) -> Pipeline {
        let mut pipeline = Pipeline::default();
        pipeline.push(name, inputs, output, parameters);
        pipeline
    }

    /// Appends a stage, or says what is wrong with it and changes nothing.
    pub fn add(
        &mut self,
        name: &str,
        inputs: &[MutableBuffer],
        output: &MutableBuffer,
        parameters: Parameters,
    ) -> Result<()> {
        Pipeline::of(name, inputs, output, parameters.clone()).parts[0].kernels.check()?;
        self.check_device("an output", output.device())?;
        self.push(name, inputs, output, parameters);
        Ok(())
    }

    /// As [`Pipeline::add`], for an entry of a loaded file. An output with no buffer is dropped.
    pub fn add_program(
        &mut self,
        entry: &Arc<LoadedEntry>,
        inputs: &[MutableBuffer],
        outputs: &[Option<MutableBuffer>],
    ) -> Result<()> {
        let device = entry.executable.device();
        check_ports("input", &entry.inputs, inputs.iter().map(Some))?;
        check_ports("output", &entry.outputs, outputs.iter().map(Option::as_ref))?;
        self.check_device("a program", device)?;
        if let Some(other) = outputs.iter().flatten().map(MutableBuffer::device).find(|&other| other != device) {
            return Err(Error::invalid(format!("expected outputs on {device}, as the program is, got one on {other}")));
        }
        let stage = ProgramStage {
            entry: entry.clone(),
            inputs: inputs.iter().map(|input| self.index_of(input, false)).collect(),
            outputs: outputs.iter().map(|output| output.as_ref().map(|output| self.index_of(output, true))).collect(),
        };
        self.device = device;
        self.parts.last_mut().expect("there is always a part").programs.push(stage);
        Ok(())
    }

    pub fn stage_count(&self) -> usize {
        self.parts.iter().map(|part| part.kernels.len() + part.programs.len()).sum()
    }

    /// Where it runs: on the device of its outputs. Inputs from elsewhere are copied there.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Whether running it moves no data to or from a GPU.
    pub fn is_on_cpu(&self) -> bool {
        self.device == Device::Cpu && self.buffers.iter().all(|buffer| buffer.device() == Device::Cpu)
    }

    /// Roughly how many nanoseconds a run takes, if finding that takes no compiling.
    pub fn known_cost(&self) -> Option<u64> {
        self.parts.iter().try_fold(0u64, |total, part| {
            let programs = part.programs.iter().map(|stage| stage.entry.executable.cost());
            Some(programs.chain([part.kernels.plan()?.compiled.executable.cost()]).fold(total, u64::saturating_add))
        })
    }

    /// Compiles it if need be, and gives its cost.
    pub fn cost(&self) -> Result<u64> {
        self.compile()?;
        Ok(self.known_cost().expect("it has just been compiled"))
    }

    /// Compiles all its named kernels. Gives the program of those before any loaded one, and whether all came from
    /// a cache.
    pub fn compile(&self) -> Result<(&Arc<Compiled>, bool)> {
        let (first, mut is_cached) = self.parts[0].kernels.compile()?;
        for part in &self.parts[1..] {
            is_cached &= part.kernels.compile()?.1;
        }
        Ok((first, is_cached))
    }

    /// Compiles it if need be, and queues it.
    pub fn submit(self: Arc<Self>) -> Result<Command> {
        let is_tiny = self.cost()? <= MAX_UNQUEUED_COST && self.is_on_cpu();
        queue::start(Box::new(self), is_tiny)
    }

    /// As [`Pipeline::submit`], but runs it on this thread if no earlier command is in its way.
    pub fn start(self: Arc<Self>) -> Result<Command> {
        self.compile()?;
        queue::start(Box::new(self), true)
    }

    fn check_device(&self, what: &str, got: Device) -> Result<()> {
        if self.stage_count() == 0 || got == self.device {
            return Ok(());
        }
        Err(Error::invalid(format!("expected {what} on {}, as the pipeline's others, got one on {got}", self.device)))
    }

    fn push(&mut self, name: &str, inputs: &[MutableBuffer], output: &MutableBuffer, parameters: Parameters) {
        self.device = output.device();
        let inputs = inputs.iter().map(|input| self.index_of(input, false)).collect();
        let stage = Stage { name: name.into(), inputs, output: self.index_of(output, true), parameters };
        if self.parts.last().is_some_and(|part| !part.programs.is_empty()) {
            self.parts.push(Part::default());
        }
        self.parts.last_mut().expect("there is always a part").kernels.push(stage, &self.buffers);
    }

    fn index_of(&mut self, buffer: &MutableBuffer, is_written: bool) -> usize {
        let index = *self.indices.entry(Arc::as_ptr(&buffer.0).addr()).or_insert_with(|| {
            self.buffers.push(buffer.clone());
            self.is_written.push(false);
            self.buffers.len() - 1
        });
        self.is_written[index] |= is_written;
        index
    }
}

fn check_ports<'a>(
    role: &str,
    ports: &[Port],
    buffers: impl ExactSizeIterator<Item = Option<&'a MutableBuffer>>,
) -> Result<()> {
    if buffers.len() != ports.len() {
        let names: Vec<_> = ports.iter().map(|port| &port.name[..]).collect();
        let (names, count) = (names.join(", "), buffers.len());
        return Err(Error::invalid(format!("expected a buffer for each {role} of the program ({names}), got {count}")));
    }
    let mut given = ports.iter().zip(buffers).filter_map(|(port, buffer)| Some((port, buffer?.ty())));
    given.find(|(port, ty)| port.ty != **ty).map_or(Ok(()), |(Port { name, ty, .. }, got)| {
        Err(Error::invalid(format!("expected {ty} for the {role} {name:?}, got {got}")))
    })
}

impl Work for Arc<Pipeline> {
    fn visit_buffers(&self, visit: &mut dyn FnMut(&History, bool)) {
        self.buffers
            .iter()
            .zip(&self.is_written)
            .for_each(|(buffer, &is_written)| visit(&buffer.0.history, is_written));
    }

    fn perform(self: Box<Self>) -> Result<()> {
        // No buffer changes until every stage has succeeded.
        let mut written: SmallVec<[Option<Buffer>; 4]> = smallvec![None; self.buffers.len()];
        let arguments = |indices: &[usize], written: &[Option<Buffer>]| {
            let latest = |&index: &usize| written[index].clone().unwrap_or_else(|| self.buffers[index].contents());
            indices.iter().map(latest).collect()
        };
        for Part { kernels, programs } in &self.parts {
            let Plan { compiled, reads, writes } =
                &**kernels.plan().expect("a pipeline is compiled before it is queued");
            let results = compiled.executable.run(arguments(reads, &written))?;
            writes.iter().zip(results).for_each(|(&index, result)| written[index] = Some(result));
            for ProgramStage { entry, inputs, outputs } in programs {
                let results = entry.executable.run(arguments(inputs, &written))?;
                for (index, result) in outputs.iter().zip(results).filter_map(|(&index, result)| Some((index?, result)))
                {
                    written[index] = Some(result);
                }
            }
        }
        self.device.sync()?;
        for (buffer, contents) in self.buffers.iter().zip(written).filter_map(|(buffer, new)| Some((buffer, new?))) {
            buffer.replace(contents);
        }
        Ok(())
    }
}
