//! Compiling a [`Function`] to an [`Executable`], through a cache that is bounded in entries and in bytes.

mod drawing;
mod explanation;
mod labels;
mod launches;
mod work;

use std::cell::Cell;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use excubecl_ir::{Function, Graph, Instruction, Kernel, Node, Op, Precision, Program, Step};
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{OptionsBuilder, Weighter};
use rustc_hash::FxBuildHasher;

use crate::{Device, Error, Executable, Result};
pub use drawing::Drawing;
pub use explanation::Explanation;
pub use labels::Labels;
pub use launches::Launch;

/// A large model's entry is under a megabyte, so only literals fill this.
pub const MAX_CACHE_BYTES: u64 = 64 << 20;
pub const MAX_CACHE_ENTRIES: usize = 4096;

/// Holds [`excubecl_frontend::MAX_NESTING`] levels of every recursive pass, even unoptimised.
const LARGE_STACK: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Options {
    pub device: Device,
    /// Whether to rewrite and fuse.
    pub optimize: bool,
    /// Whether it is one op, which will soon meet other shapes, so that a GPU should reuse its general shaders.
    pub eager: bool,
    pub precision: Precision,
}

pub struct Compiled {
    pub function: Arc<Function>,
    pub options: Options,
    pub executable: Arc<Executable>,
    /// Roughly how much memory it holds.
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheStats {
    pub entries: usize,
    /// What the entries count for against [`MAX_CACHE_BYTES`].
    pub bytes: u64,
    pub hits: u64,
    pub misses: u64,
}

/// Hashed once, outside the cache's lock.
#[derive(Clone, PartialEq, Eq)]
struct Key {
    hash: u64,
    options: Options,
    function: Arc<Function>,
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

/// A least weight makes the bound on bytes a bound on entries too.
#[derive(Clone)]
struct Footprint;

impl Weighter<Key, Arc<Compiled>> for Footprint {
    fn weight(&self, _: &Key, compiled: &Arc<Compiled>) -> u64 {
        (compiled.bytes as u64).max(MAX_CACHE_BYTES / MAX_CACHE_ENTRIES as u64)
    }
}

static CACHE: LazyLock<Cache<Key, Arc<Compiled>, Footprint, FxBuildHasher>> = LazyLock::new(|| {
    let mut options = OptionsBuilder::new();
    // Shards would divide the bytes between them, and so turn large entries away.
    options.shards(1).estimated_items_capacity(MAX_CACHE_ENTRIES).weight_capacity(MAX_CACHE_BYTES);
    let options = options.build().expect("the options are complete");
    Cache::with_options(options, Footprint, FxBuildHasher, DefaultLifecycle::default())
});
static HITS: AtomicU64 = AtomicU64::new(0);
static MISSES: AtomicU64 = AtomicU64::new(0);

impl Default for Options {
    fn default() -> Options {
        Options { device: Device::Cpu, optimize: true, eager: false, precision: Precision::Exact }
    }
}

/// Concurrent callers with one function wait for the first to compile it.
pub fn compile(function: Function, options: Options) -> Result<Arc<Compiled>> {
    find_or_compile(function, options).map(|(compiled, _)| compiled)
}

/// As [`compile`], and says whether it came from the cache.
pub fn find_or_compile(function: Function, options: Options) -> Result<(Arc<Compiled>, bool)> {
    let key = Key { hash: FxBuildHasher.hash_one((&function, options)), options, function: Arc::new(function) };
    let mut is_cached = true;
    let compiled = CACHE.get_or_insert_with(&key, || {
        is_cached = false;
        Compiled::new(key.function.clone(), options).map(Arc::new)
    })?;
    // A full cache may drop an entry as it arrives, but keeps one that comes again.
    if !is_cached && !CACHE.contains_key(&key) {
        CACHE.insert(key, compiled.clone());
    }
    if is_cached { &HITS } else { &MISSES }.fetch_add(1, Relaxed);
    Ok((compiled, is_cached))
}

/// Programs that are held elsewhere go on working.
pub fn clear_cache() {
    CACHE.clear();
}

pub fn cache_stats() -> CacheStats {
    CacheStats { entries: CACHE.len(), bytes: CACHE.weight(), hits: HITS.load(Relaxed), misses: MISSES.load(Relaxed) }
}

/// Runs `work` on a stack that holds the deepest nesting, which a BEAM scheduler's does not. A panic is an error.
pub fn on_large_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread_local!(static IS_LARGE: Cell<bool> = const { Cell::new(false) });
    if IS_LARGE.get() {
        return work();
    }
    std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().name("excubecl-jit".into()).stack_size(LARGE_STACK);
        let thread = builder.spawn_scoped(scope, || {
            IS_LARGE.set(true);
            work()
        });
        let thread = thread.map_err(|_| Error::OutOfMemory { device: Device::Cpu, bytes: LARGE_STACK })?;
        thread.join().map_err(Error::from_panic)?
    })
}

impl Compiled {
    /// Compiles afresh, without the cache.
    pub fn new(function: Arc<Function>, options: Options) -> Result<Compiled> {
        on_large_stack(|| {
            verify(&function)?;
            let program = plan(&function.graph, options)?.program;
            let bytes = graph_bytes(&function.graph) + program_bytes(&program);
            let executable =
                Executable::prepare(program, options.device, options.eager).map_err(|error| match error {
                    Error::Invalid(rule) => Error::Internal(format!("the compiler made an invalid program: {rule}")),
                    other => other,
                })?;
            Ok(Compiled { function, options, executable, bytes })
        })
    }
}

fn plan(graph: &Graph, Options { device, optimize, precision, .. }: Options) -> Result<excubecl_compiler::Compiled> {
    let has_native_loops = cfg!(feature = "codegen") && device == Device::Cpu;
    let options = excubecl_compiler::Options { target: device.target()?, optimize, precision, has_native_loops };
    Ok(excubecl_compiler::compile(graph, options))
}

pub(crate) fn check_nesting(graph: &Graph) -> Result<()> {
    let limit = excubecl_frontend::MAX_NESTING;
    let is_shallow = graphs(graph).all(|(_, depth)| depth <= limit);
    if is_shallow { Ok(()) } else { Err(Error::invalid(format!("loops and branches may nest at most {limit} deep"))) }
}

pub(crate) fn verify(Function { inputs, outputs, graph }: &Function) -> Result<()> {
    check_nesting(graph)?;
    graph.verify()?;
    let agrees = inputs.iter().map(|input| input.flat()).eq(graph.parameters.iter().copied())
        && outputs.iter().map(|output| output.flat()).eq(graph.types(&graph.results));
    if agrees { Ok(()) } else { Err(Error::invalid("a function's inputs and outputs do not fit its graph")) }
}

/// The graph and all those within it, each with its depth.
fn graphs(graph: &Graph) -> impl Iterator<Item = (&Graph, usize)> {
    let mut pending = vec![(graph, 0)];
    std::iter::from_fn(move || {
        let (graph, depth) = pending.pop()?;
        pending.extend(graph.nodes.iter().flat_map(|node| node.op.subgraphs()).map(|inner| (inner, depth + 1)));
        Some((graph, depth))
    })
}

pub(crate) fn nodes(graph: &Graph) -> impl Iterator<Item = &Node> {
    graphs(graph).flat_map(|(graph, _)| &graph.nodes)
}

/// A program shares the bytes of its graph's literals, so they count only here.
fn graph_bytes(graph: &Graph) -> usize {
    let literal_bytes = |node: &Node| if matches!(node.op, Op::Literal(_)) { node.ty.size() } else { 0 };
    nodes(graph).map(|node| size_of::<Node>() + literal_bytes(node)).sum()
}

/// A prepared kernel is taken to be as large as the kernel.
fn program_bytes(program: &Program) -> usize {
    let instructions = program.kernels.iter().filter_map(Kernel::fused).map(|fused| fused.instructions.len());
    let kernels = size_of_val(&program.kernels[..]) + instructions.sum::<usize>() * size_of::<Instruction>();
    2 * kernels + program.steps.len() * size_of::<Step>()
}
