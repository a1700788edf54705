//! Decides which loop body or branch each node of a trace belongs to.
//!
//! A node's home is the innermost region that holds all its readers. If only branches read it, and not
//! both of one pair, it may not be needed at all. Then plain arithmetic is computed at home anyway, but a
//! loop or callback, and whatever waits on it, is left for the branch that asks.

use rustc_hash::FxHashSet;

use crate::trace::{Trace, TraceOp, ValueId};
use crate::{Error, MAX_NESTING};

pub type RegionId = usize;

/// The function's own region.
pub const ROOT: RegionId = 0;

/// A branch this deep moves out to its scope, so that a `cond` with hundreds of clauses fits the limit.
const MAX_BRANCH_DEPTH: usize = 32;

#[derive(Default)]
pub struct Region {
    /// The nodes to lower on entering it, in order.
    pub nodes: Vec<usize>,
    /// The nodes at home here that wait to be asked for, and must then run only once.
    pub deferred_callbacks: Vec<usize>,
    parent: RegionId,
    depth: usize,
    /// The function or body that it is, or is a branch in.
    scope: RegionId,
    /// For a branch, the other one, if their `cond` runs whenever the parent does.
    alternative: Option<RegionId>,
    effects: Effects,
}

impl Region {
    /// Whether it holds no loop or callback.
    pub fn is_pure(&self) -> bool {
        self.effects == Effects::None
    }
}

/// Why it matters whether something runs.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Effects {
    #[default]
    None,
    MayNotEnd,
    CallsBack,
}

pub struct Placement {
    pub regions: Vec<Region>,
    /// For each node with bodies or branches, the region of the first. The second's follows it.
    pub first_region: Vec<RegionId>,
    /// For each node, its first result.
    pub first_value: Vec<ValueId>,
    /// For each value, its node.
    pub producers: Vec<usize>,
    /// `None` for a node that nothing reads.
    homes: Vec<Option<RegionId>>,
    /// Pairs of a node and a region that needs it whenever that runs.
    needed: FxHashSet<(usize, RegionId)>,
}

impl Placement {
    pub fn new(trace: &Trace) -> Result<Placement, Error> {
        let (mut first_value, mut producers) = (Vec::with_capacity(trace.nodes.len()), Vec::new());
        for (index, node) in trace.nodes.iter().enumerate() {
            if node.operands.iter().chain(node.op.bodies().flatten()).any(|&value| value >= producers.len()) {
                return Err(Error(format!("{} reads a value that does not come before it", node.op.name())));
            }
            first_value.push(producers.len());
            producers.extend(std::iter::repeat_n(index, node.results.len()));
        }
        if trace.results.iter().any(|&value| value >= producers.len()) {
            return Err(Error::new("a result of the trace is no value of it"));
        }
        let mut placement = Placement {
            regions: vec![Region::default()],
            first_region: vec![ROOT; trace.nodes.len()],
            first_value,
            producers,
            homes: vec![None; trace.nodes.len()],
            needed: FxHashSet::default(),
        };
        placement.find_homes(trace)?;
        placement.fill_regions(trace);
        Ok(placement)
    }

    fn find_homes(&mut self, trace: &Trace) -> Result<(), Error> {
        self.read(&trace.results, ROOT, true);
        for (index, node) in trace.nodes.iter().enumerate().rev() {
            let Some(mut home) = self.homes[index] else { continue };
            let (is_cond, scope) = (matches!(node.op, TraceOp::Cond(..)), self.regions[home].scope);
            if is_cond && self.regions[home].depth - self.regions[scope].depth >= MAX_BRANCH_DEPTH {
                home = scope;
                self.homes[index] = Some(home);
            }
            let is_needed = self.needed.contains(&(index, home));
            self.read(&node.operands, home, is_needed);

            let (first, depth) = (self.regions.len(), self.regions[home].depth + 1);
            self.first_region[index] = first;
            for (at, results) in node.op.bodies().enumerate() {
                if depth > MAX_NESTING {
                    return Err(Error(format!("{} nests more than {MAX_NESTING} deep", node.op.name())));
                }
                let scope = if is_cond { scope } else { first + at };
                let alternative = (is_cond && is_needed).then_some(first + 1 - at);
                self.regions.push(Region { parent: home, depth, scope, alternative, ..Region::default() });
                self.read(results, first + at, true);
            }
        }
        Ok(())
    }

    /// Notes that `region` reads the values, and whether it does so every time that it runs.
    fn read(&mut self, values: &[ValueId], region: RegionId, always: bool) {
        for &value in values {
            let node = self.producers[value];
            self.homes[node] = Some(self.homes[node].map_or(region, |home| self.common_ancestor(home, region)));
            let mut needing = always.then_some(region);
            while let Some(region) = needing.filter(|&region| self.needed.insert((node, region))) {
                let Region { alternative, parent, .. } = self.regions[region];
                needing = alternative.filter(|&other| self.needed.contains(&(node, other))).map(|_| parent);
            }
        }
    }

    fn common_ancestor(&self, mut a: RegionId, mut b: RegionId) -> RegionId {
        while a != b {
            let deeper = if self.regions[a].depth > self.regions[b].depth { &mut a } else { &mut b };
            *deeper = self.regions[*deeper].parent;
        }
        a
    }

    fn fill_regions(&mut self, trace: &Trace) {
        // For each deferred node, the greatest effects that asking for it may have.
        let mut deferred: Vec<Option<Effects>> = vec![None; trace.nodes.len()];
        for (index, node) in trace.nodes.iter().enumerate() {
            let Some(home) = self.homes[index] else { continue };
            let awaited = |values: &[ValueId]| {
                values.iter().filter_map(|&value| deferred[self.producers[value]]).max().unwrap_or_default()
            };
            let own = match node.op {
                TraceOp::Call(..) | TraceOp::Show(..) => Effects::CallsBack,
                TraceOp::While(..) => Effects::MayNotEnd,
                _ => Effects::None,
            };
            let bodies = node.op.bodies().zip(&self.regions[self.first_region[index]..]);
            let own = bodies.fold(own, |own, (results, region)| own.max(region.effects).max(awaited(results)));
            let effects = own.max(awaited(&node.operands));

            let region = &mut self.regions[home];
            region.effects = region.effects.max(effects);
            if effects == Effects::None || self.needed.contains(&(index, home)) {
                region.nodes.push(index);
            } else {
                deferred[index] = Some(effects);
                region.deferred_callbacks.extend((own == Effects::CallsBack).then_some(index));
            }
        }
    }
}
