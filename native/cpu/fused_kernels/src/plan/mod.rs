//! Turns a kernel into steps over a chunk, and gives their values slots in one block of scratch memory.
//!
//! Planning takes time in proportion to the instructions, whatever the sizes.

mod bundles;
mod cost;
mod emit;
mod halves;
mod lower;
pub mod node;
mod order;
mod shifts;
pub mod space;
pub mod streams;
mod survey;
mod unroll;

use std::ops::Range;

use excubecl_ir::{Fused, Type};
use smallvec::{SmallVec, smallvec};

use crate::chain::{BUFFER_BYTES, Chain, Place, TILE_BYTES, VECTOR_BYTES};
pub use bundles::Bundle;
use emit::{Readers, emit};
use node::{Domain, Id, Node, Op};
use order::{Section, Turn};
use shifts::Shifts;
use space::{Orientation, Space};
use streams::Stream;

/// An epilogue takes a block in chunks of at most this many rows.
pub const MAX_EPILOGUE_ROWS: usize = 256;

/// A bit for each axis of the space, which has fewer than 57.
pub type Axes = u64;

#[derive(Debug)]
pub struct Plan {
    pub space: Space,
    /// In the order that they run.
    pub nodes: Vec<Node>,
    /// For each node.
    pub homes: Vec<Home>,
    /// The uniform nodes come first, and are no steps.
    pub uniform_count: usize,
    pub steps: Vec<Step>,
    /// The steps for each chunk. Others come before and after, if rows are streamed.
    pub body: Range<usize>,
    /// The most elements in a chunk, and the most kept indices.
    pub capacity: usize,
    pub kept_capacity: usize,
    pub is_one_chunk: bool,
    /// What a chain that fetches is to fetch.
    pub streams: Vec<Stream>,
    pub scratch: ScratchMap,
    /// Rough nanoseconds on one thread.
    pub cost: u64,
}

#[derive(Debug)]
pub enum Step {
    Node(Id),
    Chain(Chain, Domain),
    /// Adds so many columns to the chunk: a halo, which a later step takes away.
    Widen(isize),
}

/// Where a node's value goes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Home {
    /// The node whose place it is written to: its own, or that of the store that alone reads it.
    pub owner: Id,
    /// The offset in scratch memory of room for it, for when it cannot be used where it lies.
    pub slot: usize,
    /// For a load or store, [`Space::row_stride`] in a full chunk.
    pub full_row_stride: Option<isize>,
    /// These may read past the ends of its rows. A bit for each width of chain that reads it.
    pub feeds_chains: usize,
    pub feeds_reduction: bool,
    /// It has a slot to itself, and is not made again until the chunk changes size or moves along one of these axes.
    pub lasts_until: Option<Axes>,
    /// A load of elements that stands still along each row of a chunk, and that only chains read.
    pub is_row_scalar: bool,
    /// A load that its store copies straight from the input.
    pub is_moved: bool,
    /// A store whose value is produced in its place.
    pub is_fed: bool,
    pub bundle: Option<Bundle>,
}

/// Offsets in a thread's scratch memory. A chain's buffer comes first, then its temporaries.
#[derive(Debug, Default)]
pub struct ScratchMap {
    pub temporary_count: usize,
    /// A [`Place`] for each node, then for each temporary.
    pub places: usize,
    /// A word for each uniform node.
    pub words: usize,
    /// The chunk's first index, then its extent.
    pub chunk: usize,
    pub size: usize,
}

impl Plan {
    pub fn new(fused: &Fused, inputs: &[Type], outputs: &[Type]) -> Plan {
        let unrolled = unroll::unroll(fused);
        let fused = unrolled.as_ref().unwrap_or(fused);
        let revisits_rows = fused.reduced.contains(&true) && fused.revisits_rows();
        let space = Space::new(fused, revisits_rows, cost::chunk_budget(fused, inputs, outputs), widest_lanes(fused));
        let shifts = shifts::find(fused, &space);
        let [elements, kept] = [Domain::Element, Domain::Kept].map(|domain| space.chunk_len(space.axes(domain)));
        // A row with a halo is also padded to whole vectors.
        let padding = if shifts.halo > 0 { shifts.halo + VECTOR_BYTES } else { 0 };
        let capacities = [elements + kept * padding, kept];
        let streams = space.orientation != Orientation::Map && !revisits_rows;
        let mut plan = Plan::on(space, capacities, streams, &shifts, fused, inputs, outputs);
        plan.find_streams(fused, inputs, outputs);
        plan
    }

    pub fn for_epilogue(fused: &Fused, inputs: &[Type], outputs: &[Type], columns: usize) -> Plan {
        let space = Space::for_epilogue(fused, columns, widest_lanes(fused));
        let capacity = cost::chunk_budget(fused, inputs, outputs).min(fused.element_count());
        Plan::on(space, [capacity, capacity.min(MAX_EPILOGUE_ROWS)], false, &Shifts::default(), fused, inputs, outputs)
    }

    fn on(
        space: Space,
        capacities: [usize; 2],
        streams: bool,
        shifts: &Shifts,
        fused: &Fused,
        inputs: &[Type],
        outputs: &[Type],
    ) -> Plan {
        let (nodes, turns) = order::order(lower::lower(fused, &space, shifts, inputs, outputs), streams);
        let mut plan = Plan {
            cost: cost::estimate(&nodes, &space),
            is_one_chunk: space.chunk == space.shape,
            homes: (0..nodes.len()).map(|owner| Home { owner, ..Home::default() }).collect(),
            uniform_count: turns.partition_point(|turn| turn.section == Section::Uniform),
            space,
            nodes,
            steps: Vec::new(),
            body: 0..0,
            capacity: capacities[0],
            kept_capacity: capacities[1],
            streams: Vec::new(),
            scratch: ScratchMap::default(),
        };
        if plan.uniform_count < plan.nodes.len() {
            let mut readers: Readers = vec![SmallVec::new(); plan.nodes.len()];
            for (id, node) in plan.nodes.iter().enumerate() {
                node.operands.iter().for_each(|&operand| readers[operand].push(id));
            }
            plan.choose_homes(&turns, &readers);
            plan.find_lasting();
            let ends = plan.make_steps(&turns, &readers, shifts.halo as isize);
            plan.assign_slots(&ends, &readers, &plan.find_bundles(&turns));
        } else {
            // An epilogue with no steps still has a machine, whose words and places need room.
            plan.assign_slots(&[], &Readers::new(), &[]);
        }
        plan
    }

    fn choose_homes(&mut self, turns: &[Turn], readers: &Readers) {
        for (id, node) in self.nodes.iter().enumerate().skip(self.uniform_count) {
            if let Op::Load(view) | Op::Store(view) = &node.op {
                self.homes[id].full_row_stride = self.space.row_stride(&self.space.chunk, &view.strides, node.domain);
            }
            if let (Op::Load(view), Domain::Element, false) = (&node.op, node.domain, self.space.is_flat) {
                self.homes[id].is_row_scalar = (self.space.split..view.strides.len())
                    .all(|axis| view.strides[axis] == 0 || self.space.chunk[axis] == 1)
                    && node.size >= 4
                    && readers[id].iter().all(|&reader| self.nodes[reader].op.is_chained());
            }
            for &reader_id in &readers[id] {
                let reader = &self.nodes[reader_id];
                self.homes[id].feeds_chains |= if reader.op.is_chained() { reader.width() } else { 0 };
                self.homes[id].feeds_reduction |= matches!(reader.op, Op::Reduce(..));
                if !matches!(reader.op, Op::Store(_)) {
                    continue;
                }
                let is_only_reader = readers[id].len() == 1;
                let can_feed = reader.domain == node.domain && turns[reader_id].section == turns[id].section;
                match node.op {
                    Op::Load(_) => self.homes[id].is_moved = is_only_reader,
                    Op::Gather(_) | Op::Cast(_) if can_feed && is_only_reader => {
                        self.homes[id].owner = reader_id;
                        self.homes[reader_id].is_fed = true;
                    }
                    _ => self.homes[reader_id].is_fed = can_feed && node.op.is_chained(),
                }
            }
        }
    }

    fn find_lasting(&mut self) {
        let Space { shape, chunk, .. } = &self.space;
        let cut = |moves: &dyn Fn(usize) -> bool| {
            (0..shape.len())
                .filter(|&axis| chunk[axis] < shape[axis] && moves(axis))
                .fold(0, |axes, axis| axes | 1 << axis)
        };
        for (id, node) in self.nodes.iter().enumerate().filter(|(_, node)| node.domain == Domain::Element) {
            let changes = match &node.op {
                Op::Load(view) | Op::Position(view) => Some(cut(&|axis| view.strides[axis] != 0)),
                Op::Expand => (node.operands[0] < self.uniform_count).then_some(0),
                Op::Cast(_) => self.homes[node.operands[0]].lasts_until,
                _ => None,
            };
            self.homes[id].lasts_until = changes.filter(|&axes| axes != cut(&|_| true) && self.homes[id].owner == id);
        }
    }

    /// Gives the node that follows each step.
    fn make_steps(&mut self, turns: &[Turn], readers: &Readers, halo: isize) -> Vec<Id> {
        let mut ends = Vec::new();
        let (mut start, mut has_halo) = (self.uniform_count, false);
        while let Some(node) = self.nodes.get(start) {
            if std::mem::replace(&mut has_halo, node.has_halo) != node.has_halo {
                self.steps.push(Step::Widen(if has_halo { halo } else { -halo }));
                ends.push(start);
            }
            let mut end = start + 1;
            let step = if node.op.is_chained() {
                end = start + turns[start..].partition_point(|&turn| turn == turns[start]);
                let (chain, temporary_count) = emit(self, start..end, readers);
                self.scratch.temporary_count = self.scratch.temporary_count.max(temporary_count);
                Step::Chain(chain, node.domain)
            } else {
                Step::Node(start)
            };
            if !self.homes[start].is_moved {
                self.steps.push(step);
                ends.push(end);
                self.body.start += usize::from(turns[start].section < Section::Body);
                self.body.end += usize::from(turns[start].section <= Section::Body);
            }
            start = end;
        }
        ends
    }

    /// A slot of elements is reused once its last reader has run. Kept values outlive the body's repeats.
    fn assign_slots(&mut self, ends: &[Id], readers: &Readers, bundles: &[Vec<Id>]) {
        let map = &mut self.scratch;
        map.places = BUFFER_BYTES + map.temporary_count * TILE_BYTES;
        map.words = map.places + (self.nodes.len() + map.temporary_count) * size_of::<Place>();
        map.chunk = map.words + self.uniform_count * size_of::<u64>();
        map.size = (map.chunk + 2 * size_of_val(&self.space.chunk[..])).next_multiple_of(64);

        for members in bundles {
            let Node { ref op, size, domain, .. } = self.nodes[members[0]];
            let spacing = slot_bytes(size * if domain == Domain::Element { self.capacity } else { self.kept_capacity });
            let copier = if matches!(op, Op::Store(_)) { members.iter().max() } else { members.iter().min() };
            for (channel, id) in members.iter().enumerate() {
                let bundle = Bundle { channel, channels: members.len(), spacing, copies: Some(id) == copier };
                (self.homes[*id].bundle, self.homes[*id].slot) = (Some(bundle), map.size);
                map.size += spacing;
            }
        }

        let mut free: [SmallVec<[usize; 4]>; 4] = Default::default();
        let mut released_after: Vec<SmallVec<[Id; 2]>> = vec![SmallVec::new(); self.steps.len()];
        for (index, step) in self.steps.iter().enumerate() {
            let written: SmallVec<[Id; 4]> = match *step {
                Step::Chain(ref chain, _) => chain.results[..].into(),
                Step::Node(id) if matches!(self.nodes[id].op, Op::Store(_) | Op::Shifted(_)) => smallvec![],
                Step::Node(id) => smallvec![self.homes[id].owner],
                Step::Widen(_) => smallvec![],
            };
            for id in written {
                if self.homes[id].bundle.is_some() {
                    continue;
                }
                let Node { size, domain, .. } = self.nodes[id];
                let is_element = domain == Domain::Element;
                let is_fold = matches!(self.nodes[id].op, Op::Fold(..));
                // Its shifts read it where it lies, long after their own steps.
                let is_shifted = readers[id].iter().any(|&reader| matches!(self.nodes[reader].op, Op::Shifted(_)));
                let is_shared = is_element && !is_fold && !is_shifted && self.homes[id].lasts_until.is_none();
                let reused = if is_shared { free[size.ilog2() as usize].pop() } else { None };
                let capacity = if is_element { self.capacity } else { self.kept_capacity };
                let bytes = match self.space.orientation {
                    _ if !is_fold => capacity * size,
                    Orientation::Vertical => self.kept_capacity * size,
                    _ => self.kept_capacity * VECTOR_BYTES,
                };
                self.homes[id].slot = reused.unwrap_or(map.size);
                if reused.is_none() {
                    map.size += slot_bytes(bytes);
                }
                if is_shared {
                    let last_reader = readers[id].last().copied().unwrap_or(id);
                    released_after[ends.partition_point(|&end| end <= last_reader)].push(id);
                }
            }
            for &id in &released_after[index] {
                free[self.nodes[id].size.ilog2() as usize].push(self.homes[id].slot);
            }
        }
    }

    /// The bytes in an element of an epilogue's product, or 0 if it is not read.
    pub fn product_size(&self) -> usize {
        self.nodes.iter().find(|node| matches!(node.op, Op::Product)).map_or(0, |node| node.size)
    }

    /// Whether a chain in `domain` reads this node as one scalar for each row.
    pub fn is_scalar(&self, id: Id, domain: Domain) -> bool {
        match self.nodes[id].domain {
            Domain::Uniform => true,
            Domain::Kept => domain == Domain::Element && self.space.orientation != Orientation::Vertical,
            Domain::Element => self.homes[id].is_row_scalar,
        }
    }
}

/// A slot has room for a tile past its value.
fn slot_bytes(value_bytes: usize) -> usize {
    value_bytes.next_multiple_of(64) + TILE_BYTES
}

/// How many of the kernel's widest elements fit a vector.
fn widest_lanes(fused: &Fused) -> usize {
    let has_doubles = fused.instructions.iter().any(|(_, lane)| *lane == excubecl_ir::Lane::F64);
    crate::registers::vector_bytes(excubecl_host::level()) / if has_doubles { 8 } else { 4 }
}
