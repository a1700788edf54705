//! Puts nodes in the order that they run, so that chains are as long, and spill as little, as they can.

use super::node::{Domain, Id, Node, Op};

/// When a node runs. Neighbours with one turn make one chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    pub section: Section,
    stage: u32,
    /// 0 for steps of their own, then one for each kind of chain.
    kind: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Section {
    Uniform,
    /// Once for each set of kept indices, before their rows are streamed through the body.
    Before,
    /// For each chunk, widened by the plan's halo.
    Halo,
    /// For each chunk.
    Body,
    /// When the reductions are complete.
    After,
}

/// Drops the nodes that no store needs, and renumbers the rest. Without `streams`, all work is in the body.
pub fn order(nodes: Vec<Node>, streams: bool) -> (Vec<Node>, Vec<Turn>) {
    let mut turns = earliest_turns(&nodes, streams);
    let mut order = depth_first(&nodes);
    postpone(&nodes, &order, &mut turns);
    excubecl_ir::sort_indices(&mut order, |id| turns[id]);

    let mut new_ids = vec![0; nodes.len()];
    order.iter().enumerate().for_each(|(new, &old)| new_ids[old] = new);
    let mut nodes: Vec<_> = nodes.into_iter().map(Some).collect();
    let renumbered = |id: Id| {
        let mut node = nodes[id].take()?;
        node.operands.iter_mut().for_each(|operand| *operand = new_ids[*operand]);
        Some((node, turns[id]))
    };
    order.into_iter().filter_map(renumbered).unzip()
}

fn earliest_turns(nodes: &[Node], streams: bool) -> Vec<Turn> {
    let mut turns: Vec<Turn> = Vec::with_capacity(nodes.len());
    for node in nodes {
        let latest = node.operands.iter().map(|&operand| turns[operand]).max();
        let section = match (&node.op, node.domain) {
            (_, Domain::Uniform) => Section::Uniform,
            _ if node.has_halo => Section::Halo,
            (Op::Reduce(..), _) | (_, Domain::Element) => Section::Body,
            _ if !streams => Section::Body,
            (Op::Store(_), _) => Section::After,
            _ if latest.is_some_and(|turn| turn.section >= Section::Body) => Section::After,
            _ => Section::Before,
        };
        let kind = match node.op.is_chained() && section != Section::Uniform {
            true => 3 * u8::from(node.domain == Domain::Element) + node.width().ilog2() as u8,
            false => 0,
        };
        let latest = latest.filter(|turn| turn.section == section);
        turns.push(Turn { section, stage: latest.map_or(0, |turn| turn.stage + u32::from(turn.kind > kind)), kind });
    }
    turns
}

/// Each node comes straight after its last operand where it can, which leaves that in the accumulator.
/// Deeper operands go first, so that fewer values wait in memory.
fn depth_first(nodes: &[Node]) -> Vec<Id> {
    let mut depths: Vec<u32> = Vec::with_capacity(nodes.len());
    for node in nodes {
        depths.push(node.operands.iter().map(|&operand| depths[operand] + 1).max().unwrap_or(0));
    }
    let mut is_placed = vec![false; nodes.len()];
    let mut order = Vec::with_capacity(nodes.len());
    let mut pending: Vec<Id> = (0..nodes.len()).rev().filter(|&id| matches!(nodes[id].op, Op::Store(_))).collect();
    while let Some(&id) = pending.last() {
        match nodes[id]
            .operands
            .iter()
            .rev()
            .filter(|&&operand| !is_placed[operand])
            .max_by_key(|&&operand| depths[operand])
        {
            Some(&operand) => pending.push(operand),
            None => {
                is_placed[id] = true;
                order.push(id);
                pending.pop();
            }
        }
    }
    order
}

/// Moves loads, and pieces of chains, to where they are first read, so that they wait in no slot.
fn postpone(nodes: &[Node], order: &[Id], turns: &mut [Turn]) {
    let mut first_reads: Vec<Option<Turn>> = vec![None; nodes.len()];
    for &id in order.iter().rev() {
        let (node, turn) = (&nodes[id], &mut turns[id]);
        if let Some(read) = first_reads[id].filter(|read| read.section == turn.section)
            && (matches!(node.op, Op::Load(_) | Op::Position(_) | Op::Expand)
                || (turn.kind != 0 && turn.kind == read.kind))
        {
            turn.stage = read.stage;
        }
        for &operand in &node.operands {
            first_reads[operand] = Some(first_reads[operand].map_or(*turn, |read| read.min(*turn)));
        }
    }
}
