//! Rewrites, fuses and plans a graph into a program. It is pure: no device, no clock, no global state.
//!
//! Passes recurse only into nested loops and branches, never along a graph's edges.

mod compose;
mod dequantize;
mod fuse;
mod order;
mod plan;
mod rewrite;
mod strips;

use excubecl_ir::{Graph, Origin, Precision, Program, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Options {
    pub target: Target,
    /// Without it, nothing is rewritten and each node is a kernel.
    pub optimize: bool,
    pub precision: Precision,
    /// Whether hot loops become machine code. That changes which form of a loop is quickest, but not its results.
    pub has_native_loops: bool,
}

impl Options {
    /// Optimised and exact.
    pub fn new(target: Target) -> Options {
        Options { target, optimize: true, precision: Precision::Exact, has_native_loops: false }
    }
}

#[derive(Clone, Debug)]
pub struct Compiled {
    pub program: Program,
    pub report: Report,
}

/// What the compiler did, for people.
#[derive(Clone, Debug)]
pub struct Report {
    /// After rewriting.
    pub graph: Graph,
    /// Each rule that fired, and how often.
    pub rules: Vec<(&'static str, usize)>,
    pub launches: Vec<LaunchReport>,
    /// The most memory that results and temporaries hold at once.
    pub peak_bytes: usize,
}

#[derive(Clone, Debug, Default)]
pub struct LaunchReport {
    /// Its index among the program's steps.
    pub step: usize,
    pub ops: Vec<String>,
    /// Where they came from, as far as that is known.
    pub origins: Vec<Origin>,
    /// One for each output, or one for all those of a routine.
    pub output_origins: Vec<Option<Origin>>,
    /// Why its result goes to memory instead of on into another kernel's work.
    pub boundary: String,
}

/// Compiles a graph that has passed [`Graph::verify`].
pub fn compile(graph: &Graph, options: Options) -> Compiled {
    let (graph, rules) =
        if options.optimize { rewrite::rewrite(graph, options.has_native_loops) } else { (graph.clone(), Vec::new()) };
    let graph = dequantize::expand(graph, options.target);
    debug_assert_eq!(graph.verify(), Ok(()));
    let (program, launches) = plan::plan(&graph, options);
    debug_assert_eq!(program.verify(), Ok(()));
    let peak_bytes = plan::peak_bytes(&program);
    Compiled { program, report: Report { graph, rules, launches, peak_bytes } }
}

/// Fuses and plans a graph as it stands, to show what the rewrite rules are worth.
pub fn compile_without_rules(graph: &Graph, target: Target) -> Program {
    plan::plan(&dequantize::expand(graph.clone(), target), Options::new(target)).0
}
