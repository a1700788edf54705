//! Runs work on all pairs of some points a strip at a time, where fusing alone would store every pair.
//!
//! A value is *wide* if it is many times larger than what it is made from. The work around a wide value that is stored
//! is a *region*. If one axis runs through all of it, the region becomes a loop over strips of that axis. Each trip
//! writes its part of the region's results, or adds to them if they reduce that axis.

mod axis;
mod emit;

use excubecl_ir::{Graph, Op, Value};

use crate::fuse::Unit;

/// A wide value is at least this many times the size of the largest value that it is made from, its *source*.
const MIN_GROWTH: usize = 16;
/// A strip is this many times the size of the source, so memory grows with the points and not with the pairs.
const STRIP_GROWTH: usize = 32;
/// A smaller strip would not keep the threads busy, and a larger one would leave the last cache.
const MIN_STRIP_BYTES: usize = 1 << 20;
const MAX_STRIP_BYTES: usize = 16 << 20;
const MIN_STRIPS: usize = 3;

/// The graph with one region as a loop, if its units store a wide value that strips would save.
pub fn first_in_strips(graph: &Graph, units: &[Unit]) -> Option<Graph> {
    let launches = units.iter().filter_map(|unit| if let Unit::Launch(launch) = unit { Some(launch) } else { None });
    let size = |value: Value| graph.nodes[value].ty.size();
    let stored = launches.flat_map(|launch| launch.outputs.iter().copied());
    let mut stored: Vec<_> = stored.filter(|&value| size(value) >= MIN_STRIPS * MIN_STRIP_BYTES).collect();
    let (sources, is_wide) = (!stored.is_empty()).then(|| sources(graph))?;
    let strips = |value: Value| {
        size(value) / sources[value].saturating_mul(STRIP_GROWTH).clamp(MIN_STRIP_BYTES, MAX_STRIP_BYTES)
    };
    stored.retain(|&value| is_wide[value] && strips(value) >= MIN_STRIPS);
    stored.sort_by_key(|&value| size(value));
    while let Some(largest) = stored.pop() {
        let region = Region::around(graph, &is_wide, largest);
        let kept: usize = region.outputs.iter().map(|&output| size(output)).sum();
        if kept <= size(largest) / MIN_STRIPS
            && let Some(axis) = axis::find(graph, &region, strips(largest))
            && let Some(looped) = emit::as_loop(graph, &region, &axis, (axis.len / strips(largest)).max(1))
        {
            return Some(looped);
        }
        stored.retain(|&value| !region.contains[value]);
    }
    None
}

/// For each value, the bytes in its source, and whether it is wide. Any other value is its own source.
fn sources(graph: &Graph) -> (Vec<usize>, Vec<bool>) {
    let (mut sources, mut is_wide) = (Vec::<usize>::new(), Vec::new());
    for node in &graph.nodes {
        let largest = node.operands.iter().map(|&operand| sources[operand]).max().unwrap_or(0);
        let can_be_cut = node.op.is_elementwise() || matches!(node.op, Op::View(_) | Op::Reduce(..) | Op::Contract(_));
        let grows = can_be_cut && node.ty.size() / MIN_GROWTH >= largest;
        is_wide.push(grows);
        sources.push(match &node.op {
            Op::Constant(_) => 0,
            // A strip counts as all that it is cut from, so that it is not cut again.
            Op::Gather(gather) if gather.axes.iter().all(|(_, indices)| indices.is_uniform()) => largest,
            _ if grows => largest,
            _ => node.ty.size(),
        });
    }
    (sources, is_wide)
}

struct Region {
    /// In the graph's order.
    values: Vec<Value>,
    /// For each value of the graph: whether it is one of those, and whether it depends on their wide work.
    contains: Vec<bool>,
    follows: Vec<bool>,
    /// What the rest of the graph reads of it.
    outputs: Vec<Value>,
}

impl Region {
    /// The wide work that is connected to `seed`, its readers, and whatever lies between them.
    fn around(graph: &Graph, is_wide: &[bool], seed: Value) -> Region {
        let nodes = &graph.nodes;
        // Anyone can make a broadcast again, so sharing one connects nothing.
        let is_broadcast = |value: Value| {
            is_wide[value] && matches!(nodes[value].op, Op::View(_)) && !is_wide[nodes[value].operands[0]]
        };
        let is_work = |value: Value| is_wide[value] && !is_broadcast(value);
        let mut connected = petgraph::unionfind::UnionFind::new(nodes.len());
        for value in (0..nodes.len()).filter(|&value| is_work(value)) {
            for &operand in nodes[value].operands.iter().filter(|&&operand| is_work(operand)) {
                connected.union(value, operand);
            }
        }

        let (mut contains, mut follows) = (Vec::new(), Vec::<bool>::new());
        for (value, node) in nodes.iter().enumerate() {
            contains.push(node.operands.iter().chain([&value]).any(|&at| connected.equiv(at, seed)));
            follows.push(contains[value] || node.operands.iter().any(|&operand| follows[operand]));
        }
        let mut is_read_outside = vec![false; nodes.len()];
        graph.results.iter().for_each(|&result| is_read_outside[result] = true);
        for value in (0..nodes.len()).rev() {
            for &operand in &nodes[value].operands {
                is_read_outside[operand] |= !contains[value];
                contains[operand] |= contains[value] && (follows[operand] || is_broadcast(operand));
            }
        }
        let values: Vec<_> = (0..nodes.len()).filter(|&value| contains[value]).collect();
        let outputs = values.iter().copied().filter(|&value| follows[value] && is_read_outside[value]).collect();
        Region { values, contains, follows, outputs }
    }
}
