//! Named kernels bound to buffers, and compiled together as one graph. A lone kernel is a pipeline of one.

use std::sync::{Arc, LazyLock, OnceLock};

use excubecl_frontend::{Builder, Tensor, named};
use excubecl_ir::{Function, TensorType};
use quick_cache::UnitWeighter;
use quick_cache::sync::{Cache, DefaultLifecycle};
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use super::queue::{self, Command, History, Work};
use super::{MutableBuffer, Parameters};
use crate::jit::{self, Compiled, Options};
use crate::{Device, Error, Result};

/// With [`MAX_PLAN_BYTES`], this bounds what the plans hold beyond the cache of programs.
const MAX_PLANS: usize = 256;
/// A larger program is looked up by its graph instead.
const MAX_PLAN_BYTES: usize = 256 << 10;
/// Less work than this, in nanoseconds, takes less time than handing it to another thread.
const MAX_UNQUEUED_COST: u64 = 5_000;

/// Spares a repeated call from building and hashing its graph.
static PLANS: LazyLock<Cache<Recipe, Arc<Plan>, UnitWeighter, FxBuildHasher>> = LazyLock::new(|| {
    Cache::with(MAX_PLANS, MAX_PLANS as u64, UnitWeighter, FxBuildHasher, DefaultLifecycle::default())
});

/// Lets go of the programs that are kept for repeated calls.
pub fn forget_plans() {
    PLANS.clear();
}

#[derive(Clone, Default)]
pub struct Pipeline {
    recipe: Recipe,
    /// Each once, in the order of `recipe.types`.
    buffers: SmallVec<[MutableBuffer; 4]>,
    /// From a buffer's address to its index.
    indices: FxHashMap<usize, usize>,
    plan: OnceLock<Arc<Plan>>,
}

/// All that decides the program.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Recipe {
    device: Device,
    types: Vec<TensorType>,
    stages: Vec<Stage>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Stage {
    name: String,
    inputs: SmallVec<[usize; 4]>,
    output: usize,
    parameters: Parameters,
}

struct Plan {
    compiled: Arc<Compiled>,
    /// The buffer of each of the program's parameters.
    reads: Vec<usize>,
    /// The buffer of each of its results, in rising order.
    writes: Vec<usize>,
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
        Pipeline::of(name, inputs, output, parameters.clone()).recipe.build()?;
        if self.stage_count() > 0 && output.device() != self.device() {
            let (expected, got) = (self.device(), output.device());
            return Err(Error::invalid(format!(
                "expected an output on {expected}, as the pipeline's others, got one on {got}"
            )));
        }
        self.push(name, inputs, output, parameters);
        Ok(())
    }

    pub fn stage_count(&self) -> usize {
        self.recipe.stages.len()
    }

    /// Where it runs: on the device of its outputs. Inputs from elsewhere are copied there.
    pub fn device(&self) -> Device {
        self.recipe.device
    }

    /// Whether running it moves no data to or from a GPU.
    pub fn is_on_cpu(&self) -> bool {
        self.buffers.iter().all(|buffer| buffer.device() == Device::Cpu)
    }

    /// Its program, if finding that takes no compiling.
    pub fn compiled(&self) -> Option<&Arc<Compiled>> {
        let plan = self.plan.get().or_else(|| PLANS.get(&self.recipe).map(|plan| self.plan.get_or_init(|| plan)));
        plan.map(|plan| &plan.compiled)
    }

    /// Its program, and whether that came from a cache.
    pub fn compile(&self) -> Result<(&Arc<Compiled>, bool)> {
        if let Some(compiled) = self.compiled() {
            return Ok((compiled, true));
        }
        let (function, reads, writes) = self.recipe.build()?;
        let options = Options { device: self.device(), ..Options::default() };
        let (compiled, is_cached) = jit::find_or_compile(function, options)?;
        let plan = self.plan.get_or_init(|| Arc::new(Plan { compiled, reads, writes }));
        if plan.compiled.bytes <= MAX_PLAN_BYTES {
            PLANS.insert(self.recipe.clone(), plan.clone());
        }
        Ok((&plan.compiled, is_cached))
    }

    /// Compiles it if need be, and queues it.
    pub fn submit(self: Arc<Self>) -> Result<Command> {
        let is_tiny = self.compile()?.0.executable.cost() <= MAX_UNQUEUED_COST && self.is_on_cpu();
        queue::start(Box::new(self), is_tiny)
    }

    /// As [`Pipeline::submit`], but runs it on this thread if no earlier command is in its way.
    pub fn start(self: Arc<Self>) -> Result<Command> {
        self.compile()?;
        queue::start(Box::new(self), true)
    }

    fn push(&mut self, name: &str, inputs: &[MutableBuffer], output: &MutableBuffer, parameters: Parameters) {
        self.recipe.device = output.device();
        let (inputs, output) = (inputs.iter().map(|input| self.index_of(input)).collect(), self.index_of(output));
        self.recipe.stages.push(Stage { name: name.into(), inputs, output, parameters });
        self.plan.take();
    }

    fn index_of(&mut self, buffer: &MutableBuffer) -> usize {
        *self.indices.entry(Arc::as_ptr(&buffer.0).addr()).or_insert_with(|| {
            self.buffers.push(buffer.clone());
            self.recipe.types.push(buffer.ty().clone());
            self.buffers.len() - 1
        })
    }

    fn plan(&self) -> &Plan {
        self.plan.get().expect("a pipeline is compiled before it is queued")
    }
}

impl Recipe {
    /// The function from the buffers that it reads to those that it writes, and the indices of both.
    fn build(&self) -> Result<(Function, Vec<usize>, Vec<usize>)> {
        if let Some(ty) = self.types.iter().find(|ty| ty.complex) {
            return Err(Error::invalid(format!("named kernels expect real buffers, got {ty}")));
        }
        let builder = Builder::new();
        let mut values: Vec<Option<Tensor>> = vec![None; self.types.len()];
        let mut reads = Vec::new();
        for stage in &self.stages {
            let inputs = stage.inputs.iter().map(|&index| {
                *values[index].get_or_insert_with(|| {
                    reads.push(index);
                    builder.parameter(self.types[index].dtype, &self.types[index].shape)
                })
            });
            let inputs: Vec<_> = inputs.collect();
            let result = named::build(&stage.name, &inputs, &self.types[stage.output], &stage.parameters)?;
            values[stage.output] = Some(result);
        }
        let mut writes: Vec<_> = self.stages.iter().map(|stage| stage.output).collect();
        writes.sort_unstable();
        writes.dedup();
        let results: Vec<_> = writes.iter().filter_map(|&index| values[index]).collect();
        Ok((builder.finish(&results)?, reads, writes))
    }
}

impl Work for Arc<Pipeline> {
    fn visit_buffers(&self, visit: &mut dyn FnMut(&History, bool)) {
        for (index, buffer) in self.buffers.iter().enumerate() {
            visit(&buffer.0.history, self.plan().writes.binary_search(&index).is_ok());
        }
    }

    fn perform(self: Box<Self>) -> Result<()> {
        let Plan { compiled, reads, writes } = self.plan();
        let results = compiled.executable.run(reads.iter().map(|&index| self.buffers[index].contents()).collect())?;
        self.device().sync()?;
        writes.iter().zip(results).for_each(|(&index, result)| self.buffers[index].replace(result));
        Ok(())
    }
}
