//! A run of a pipeline's named kernels, compiled together as one graph. It names buffers by their indices there.

use std::sync::{Arc, LazyLock, OnceLock};

use excubecl_frontend::{Builder, Tensor, named};
use excubecl_ir::{Function, TensorType};
use quick_cache::UnitWeighter;
use quick_cache::sync::{Cache, DefaultLifecycle};
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use super::{MutableBuffer, Parameters};
use crate::jit::{self, Compiled, Options};
use crate::{Device, Error, Result};

/// With [`MAX_PLAN_BYTES`], this bounds what the plans hold beyond the cache of programs.
const MAX_PLANS: usize = 256;
/// A larger program is looked up by its graph instead.
const MAX_PLAN_BYTES: usize = 256 << 10;

/// Spares a repeated call from building and hashing its graph.
static PLANS: LazyLock<Cache<Recipe, Arc<Plan>, UnitWeighter, FxBuildHasher>> = LazyLock::new(|| {
    Cache::with(MAX_PLANS, MAX_PLANS as u64, UnitWeighter, FxBuildHasher, DefaultLifecycle::default())
});

/// Lets go of the programs that are kept for repeated calls.
pub fn forget_plans() {
    PLANS.clear();
}

#[derive(Clone, Default)]
pub struct Kernels {
    recipe: Recipe,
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
pub struct Stage {
    pub name: String,
    pub inputs: SmallVec<[usize; 4]>,
    pub output: usize,
    pub parameters: Parameters,
}

pub struct Plan {
    pub compiled: Arc<Compiled>,
    /// The buffer of each of the program's parameters.
    pub reads: Vec<usize>,
    /// The buffer of each of its results, in rising order.
    pub writes: Vec<usize>,
}

impl Kernels {
    /// `buffers` are all the pipeline's so far.
    pub fn push(&mut self, stage: Stage, buffers: &[MutableBuffer]) {
        let Recipe { device, types, stages } = &mut self.recipe;
        *device = buffers[stage.output].device();
        types.extend(buffers[types.len()..].iter().map(|buffer| buffer.ty().clone()));
        stages.push(stage);
        self.plan.take();
    }

    pub fn len(&self) -> usize {
        self.recipe.stages.len()
    }

    pub fn check(&self) -> Result<()> {
        self.recipe.build().map(drop)
    }

    /// Its plan, if finding that takes no compiling.
    pub fn plan(&self) -> Option<&Arc<Plan>> {
        self.plan.get().or_else(|| PLANS.get(&self.recipe).map(|plan| self.plan.get_or_init(|| plan)))
    }

    /// Its program, and whether that came from a cache.
    pub fn compile(&self) -> Result<(&Arc<Compiled>, bool)> {
        if let Some(plan) = self.plan() {
            return Ok((&plan.compiled, true));
        }
        let (function, reads, writes) = self.recipe.build()?;
        let options = Options { device: self.recipe.device, ..Options::default() };
        let (compiled, is_cached) = jit::find_or_compile(function, options)?;
        let plan = self.plan.get_or_init(|| Arc::new(Plan { compiled, reads, writes }));
        if plan.compiled.bytes <= MAX_PLAN_BYTES {
            PLANS.insert(self.recipe.clone(), plan.clone());
        }
        Ok((&plan.compiled, is_cached))
    }
}

impl Recipe {
    /// The function from the buffers that it reads to those that it writes, and the indices of both.
    fn build(&self) -> Result<(Function, Vec<usize>, Vec<usize>)> {
        let used = self.stages.iter().flat_map(|stage| stage.inputs.iter().chain([&stage.output]));
        if let Some(ty) = used.map(|&index| &self.types[index]).find(|ty| ty.complex) {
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
