//! Decides whether a value is stored, or computed again by each of its readers. Costs are in picoseconds.
//!
//! Every value has a [`Recipe`]: what it takes to make it from what is in memory anyway. Repeating pays for the recipe
//! in each reader. Storing pays for it once, and for the memory.

use excubecl_ir::{Graph, Node, Op, Target, Type, Unary, Value};
use rustc_hash::FxHashSet;

use super::facts::{Facts, Reduced};
use super::{Fuser, Member, MemberId};
use crate::order::read_counts;

/// One more kernel, with a buffer for its result.
const LAUNCH: f64 = 300_000.0;
/// Starting one load or op in a kernel.
const STEP: f64 = 3000.0;
/// An op on fewer elements takes as long as one on this many.
const LEAST_ELEMENTS: f64 = 32.0;
/// For one element of four bytes: an op such as `add`, a division or root, and a function such as `exp`.
const QUICK_OP: f64 = 25.0;
const DIVISION: f64 = 150.0;
const FUNCTION: f64 = 400.0;
/// Finding where one index of a gather leads.
const LOOKUP: f64 = 800.0;
/// The CPU computes a value once for all its shifts along rows of at least this many elements, and no further apart.
/// Both must stay within what `plan/shifts.rs` of the fused kernels accepts, or each shift is computed by itself.
const MIN_SHIFTED_ROW: usize = 160;
const MAX_SHIFT: usize = 128;

/// Writing or reading one element. The larger the value, the further away it lies, and the more room it takes.
fn transfer(ty: Type) -> f64 {
    let per_byte = match ty.size() >> 10 {
        ..128 => 3.0,
        128..32_768 => 10.0,
        _ => 40.0,
    };
    per_byte * ty.dtype.size() as f64
}

#[derive(Clone, Copy, Default)]
pub struct Recipe {
    /// For each reader, whatever its size.
    setup: f64,
    /// For each element that a reader computes.
    work: f64,
    /// For each element that a kernel fetches, however often it then uses it.
    traffic: f64,
}

impl Recipe {
    /// A product or reduction is done once, and what follows it is best done while it is in cache.
    const UNREPEATABLE: Recipe = Recipe { setup: f64::INFINITY, work: 0.0, traffic: 0.0 };

    fn load(ty: Type) -> Recipe {
        Recipe { setup: STEP, work: if ty.dtype.is_narrow() { QUICK_OP } else { 0.0 }, traffic: transfer(ty) }
    }

    fn plus(self, other: Recipe) -> Recipe {
        Recipe { setup: self.setup + other.setup, work: self.work + other.work, traffic: self.traffic + other.traffic }
    }
}

/// The recipe of each node.
pub fn recipes(graph: &Graph, facts: &Facts) -> Vec<Recipe> {
    let is_in_memory = in_memory_anyway(graph, facts);
    let mut recipes: Vec<Recipe> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let obtain = |at: Value| if is_in_memory[at] { Recipe::load(graph.nodes[at].ty) } else { recipes[at] };
        let operands = &node.operands;
        recipes.push(match &node.op {
            Op::Constant(_) => Recipe::default(),
            Op::Iota => Recipe { setup: STEP, work: QUICK_OP, traffic: 0.0 },
            // What is broadcast is small, and stays in cache.
            Op::View(layout) if layout.distinct_len() < layout.len() => Recipe { setup: STEP, ..Recipe::default() },
            Op::View(_) => obtain(operands[0]),
            Op::Gather(gather) => {
                let lookups: usize = gather.axes.iter().map(|(_, indices)| indices.distinct_len()).sum();
                let work = LOOKUP * lookups as f64 / node.ty.len as f64;
                Recipe::load(node.ty).plus(Recipe { setup: 3.0 * STEP, work, traffic: 0.0 })
            }
            op if op.is_elementwise() => {
                let work = work_of(graph, node);
                let own = Recipe { setup: STEP.max(LEAST_ELEMENTS * work), work, traffic: 0.0 };
                let distinct = (0..operands.len()).filter(|&at| !operands[..at].contains(&operands[at]));
                distinct.map(|at| obtain(operands[at])).fold(own, Recipe::plus)
            }
            _ => Recipe::UNREPEATABLE,
        });
    }
    recipes
}

fn work_of(graph: &Graph, Node { op, operands, ty }: &Node) -> f64 {
    use excubecl_ir::Binary::{Atan2, Divide, Pow, Remainder};
    let from = graph.nodes[operands[0]].ty.dtype;
    let for_four_bytes = match op {
        // Loading it widened it already.
        Op::Cast if from.is_narrow() && from.size() <= ty.dtype.size() => 0.0,
        Op::Binary(Divide) | Op::Unary(Unary::Sqrt | Unary::Rsqrt) => DIVISION,
        Op::Unary(Unary::Abs | Unary::Negate) => QUICK_OP,
        Op::Binary(Pow | Atan2 | Remainder) | Op::Unary(_) => FUNCTION,
        _ => QUICK_OP,
    };
    for_four_bytes * (ty.dtype.lane().size() / 4) as f64
}

/// The values that are stored whatever is decided here.
fn in_memory_anyway(graph: &Graph, facts: &Facts) -> Vec<bool> {
    let (mut is_in_memory, reads) = (facts.is_result.clone(), read_counts(graph));
    for (value, Node { op, operands, .. }) in graph.nodes.iter().enumerate() {
        match op {
            Op::Parameter(_) | Op::Literal(_) | Op::Result(_) | Op::Attention(_) | Op::Place(_) | Op::Assemble(_) => {
                is_in_memory[value] = true;
            }
            // A statistic that takes a pass of its own leaves its operand behind for the other readers.
            Op::Reduce(..) if facts.reduced[value] == Some(Reduced::Otherwise) => {
                is_in_memory[operands[0]] |= reads[operands[0]] > 1;
            }
            _ => {}
        }
        if matches!(op, Op::Contract(_) | Op::Attention(_) | Op::Gather(_)) || graph.nodes[value].ty == Type::TUPLE {
            operands.iter().for_each(|&operand| is_in_memory[operand] = true);
        }
    }
    is_in_memory
}

impl Fuser<'_> {
    /// How many of the members the CPU computes as one, if they are shifts of an elementwise value along one group's
    /// rows, as in a separable stencil. It does not do so for shifts of shifts, of which there would be more.
    pub(super) fn shared_shifts(&mut self, value: Value, requests: &[MemberId]) -> Option<usize> {
        let members = || requests.iter().map(|&member| &self.members[member]);
        let Member { group: id, ref layout, .. } = *members().nth(1)?;
        let (group, target) = (&self.groups[id], self.options.target);
        let (len, _) = layout.axes().last().filter(|&(len, step)| step == 1 && len >= MIN_SHIFTED_ROW)?;
        let can_share = target == Target::CPU
            && self.graph.nodes[value].op.is_elementwise()
            && group.is_plain()
            && self.recipes[value].setup / STEP * requests.len() as f64 <= target.max_nodes as f64
            && members().all(|other| other.group == id && other.layout.strides == layout.strides);
        can_share.then_some(())?;

        let mut offsets: Vec<_> = members().map(|member| member.layout.offset).collect();
        offsets.sort_unstable();
        // What the shifted value is made from may be needed on several rows, at the same shifts on each.
        let count = group.shift_count.unwrap_or(offsets.len());
        let is_row = |row: &[usize]| row.len() == count && row[count - 1] - row[0] <= MAX_SHIFT.min(len / 8);
        offsets.chunks(count).all(is_row).then(|| *self.groups[id].shift_count.insert(count))
    }

    /// Whether it costs less for each of these members to compute the value than for one kernel to store it.
    /// They do so `shifts` at a time.
    pub(super) fn is_worth_repeating(&self, value: Value, requests: &[MemberId], shifts: usize) -> bool {
        let ty = self.graph.nodes[value].ty;
        let members = || requests.iter().map(|&member| &self.members[member]);
        let kernels = members().map(|member| member.group).collect::<FxHashSet<_>>().len();
        let computed: f64 = requests.iter().map(|&member| self.evaluations(member) as f64).sum();
        let fetched: f64 = members().map(|member| member.layout.distinct_len() as f64).sum();
        let (len, fetched) = (ty.len as f64, fetched.min(kernels as f64 * ty.len as f64));
        // A gather looks up an index once, however often its reader repeats what it finds.
        let computed = if let Op::Gather(_) = self.graph.nodes[value].op { fetched } else { computed / shifts as f64 };
        let in_each_reader =
            |recipe: Recipe| recipe.setup * requests.len() as f64 + recipe.work * computed + recipe.traffic * fetched;

        let recipe = self.recipes[value];
        let once = recipe.setup + (recipe.work + recipe.traffic + transfer(ty)) * len;
        // The earliest reader can store it on the way, if it takes each element once.
        let earliest = requests.iter().min_by_key(|&&member| self.groups[self.members[member].group].rank);
        let launch = if earliest.is_some_and(|&member| self.reaches_each_element_once(member)) { 0.0 } else { LAUNCH };
        in_each_reader(recipe) < launch + once + in_each_reader(Recipe::load(ty))
    }
}
