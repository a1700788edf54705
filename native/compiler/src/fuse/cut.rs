//! Cuts the readers of a joined value into pieces that each read one part, so that the whole is never stored.
//!
//! A shift around a ring, or a stencil on padding, then costs a few small kernels for its edges instead of a copy.

use excubecl_ir::{Dims, Layout, Op, Value};
use petgraph::Direction::Outgoing;
use rustc_hash::FxHashMap;

use super::group::{Rank, first_row_axis};
use super::{Fuser, Group, GroupId, Member, MemberId, Output, Source};
use crate::compose::as_box;

/// Each piece repeats the work of compiling its group.
const MAX_PIECES: usize = 16;
/// A cut copies every member, and views add members without limit, so a chain of both would take quadratic time.
const MAX_MEMBERS: usize = 1024;
/// Copying this much takes as long as a kernel for an edge does.
const BYTES_PER_PIECE: usize = 32 << 10;
/// Parts with shorter runs share cache lines, and would leave vectors mostly empty.
const MIN_RUN: usize = 32;
/// As in a pixel, or a point in space.
const MAX_CHANNELS: isize = 4;

/// A box of indices.
#[derive(Clone)]
struct Region {
    start: Dims,
    shape: Dims,
}

impl Region {
    fn of(&self, layout: &Layout) -> Layout {
        let moved: isize = self.start.iter().zip(&layout.strides).map(|(&index, stride)| index as isize * stride).sum();
        Layout { shape: self.shape.clone(), offset: layout.offset.wrapping_add_signed(moved), ..layout.clone() }
    }

    fn halves(&self, axis: usize, at: usize) -> [Region; 2] {
        let [mut low, mut high] = [self.clone(), self.clone()];
        low.shape[axis] = at;
        high.start[axis] += at;
        high.shape[axis] -= at;
        [high, low]
    }
}

/// A joined value whose parts are boxes.
struct Joined {
    shape: Dims,
    parts: Vec<Region>,
}

/// A part of a group, with the part that each of its requests reads, and the layout that it reads it through.
type Piece = (Region, Vec<(usize, Layout)>);

impl Joined {
    fn new(layouts: &[Layout], len: usize) -> Option<Joined> {
        let (shape, _) = as_box(&layouts[0], len)?;
        let part = |layout: &Layout| {
            let (_, start) = as_box(layout, len).filter(|(own, _)| *own == shape)?;
            Some(Region { start, shape: layout.shape.clone() })
        };
        Some(Joined { parts: layouts.iter().map(part).collect::<Option<_>>()?, shape })
    }

    /// For each axis that parts divide, the map from a position to its index there.
    fn coordinates(&self) -> impl Iterator<Item = (usize, Layout)> {
        let is_divided = |&axis: &usize| self.parts.iter().any(|part| part.shape[axis] < self.shape[axis]);
        (0..self.shape.len()).filter(is_divided).map(|axis| (axis, Layout::reducing(&self.shape, |own| own != axis)))
    }

    /// Divides a group's indices until each access stays in one part. It cuts only the axes before `first_uncut`.
    fn pieces(&self, accesses: &[&Layout], first_uncut: usize) -> Option<Vec<Piece>> {
        let shape = accesses[0].shape.clone();
        let (mut pending, mut pieces) = (vec![Region { start: shape.iter().map(|_| 0).collect(), shape }], Vec::new());
        'regions: while let Some(region) = pending.pop() {
            (pending.len() + pieces.len() < MAX_PIECES).then_some(())?;
            let mut reads = Vec::new();
            for access in accesses.iter().map(|access| region.of(access)) {
                let reach = |(axis, coordinate)| {
                    let indices = access.through(&coordinate)?;
                    Some((axis, indices.extent()?, indices))
                };
                let reaches: Vec<_> = self.coordinates().map(reach).collect::<Option<_>>()?;
                let end = |part: &Region, axis: usize| part.start[axis] + part.shape[axis];
                let (index, part) = self.parts.iter().enumerate().find(|(_, part)| {
                    reaches.iter().all(|(axis, reach, _)| (part.start[*axis]..end(part, *axis)).contains(&reach.start))
                })?;
                if let Some((axis, _, indices)) = reaches.iter().find(|(axis, reach, _)| reach.end > end(part, *axis)) {
                    let (axis, at) = cut_below(indices, end(part, *axis), first_uncut)?;
                    pending.extend(region.halves(axis, at));
                    continue 'regions;
                }
                let within = Layout { shape: self.shape.clone(), ..Layout::contiguous(&part.shape) };
                let layout = access.through(&within)?;
                reads.push((index, Layout { offset: layout.offset - part.of(&within).offset, ..layout }));
            }
            pieces.push((region, reads));
        }
        Some(pieces)
    }
}

/// The axis and index at which to cut, to part as much as one cut can of what `indices` has below the seam.
fn cut_below(indices: &Layout, seam: usize, first_uncut: usize) -> Option<(usize, usize)> {
    let span = |axis: usize| indices.strides[axis].unsigned_abs() * (indices.shape[axis] - 1);
    let axis = (0..first_uncut).filter(|&axis| span(axis) > 0).max_by_key(|&axis| span(axis))?;
    let first_end = indices.extent()?.end - span(axis);
    let below = seam.checked_sub(first_end).map_or(1, |room| 1 + room / indices.strides[axis].unsigned_abs());
    Some((axis, if indices.strides[axis] > 0 { below } else { indices.shape[axis] - below }))
}

impl Fuser<'_> {
    /// Has the readers of an `Assemble` read its parts instead, if all can and it pays.
    pub(super) fn cut_readers(&mut self, value: Value, layouts: &[Layout], requests: &[MemberId]) -> Option<()> {
        let node = &self.graph.nodes[value];
        let largest = (0..layouts.len()).max_by_key(|&part| layouts[part].len())?;
        let has_long_runs =
            layouts[largest].coalesced().axes().last().is_some_and(|(len, step)| step == 1 && len >= MIN_RUN);
        // Channels that only change places are worked on one by one. Those pieces read the same slices, and so merge.
        let is_channel = |layout: &Layout| layout.strides.first().is_some_and(|step| (2..=MAX_CHANNELS).contains(step));
        let moves_channels = layouts.iter().all(is_channel)
            && node.operands.iter().all(|&part| matches!(self.graph.nodes[part].op, Op::View(_)))
            && node.ty.size() >= BYTES_PER_PIECE;
        let is_small = layouts.len() <= MAX_PIECES && requests.len() <= MAX_PIECES * MAX_PIECES;
        let is_wanted =
            self.options.optimize && (has_long_runs || moves_channels) && is_small && !self.facts.is_result[value];
        (is_wanted && requests.iter().all(|&member| self.can_be_cut(member, value))).then_some(())?;

        // A part that is computed would be stored anyway if it is read twice, and might as well be stored in place.
        let mut requests = self.distinct(requests);
        let reads: usize = requests.iter().map(|&member| self.members[member].layout.len()).sum();
        let part = &self.graph.nodes[node.operands[largest]].op;
        (reads <= node.ty.len || matches!(part, Op::View(_) | Op::Parameter(_) | Op::Result(_))).then_some(())?;

        let joined = Joined::new(layouts, node.ty.len)?;
        for &member in &requests {
            for (_, coordinate) in joined.coordinates() {
                let splits = self.members[member].layout.splits_for(&coordinate);
                self.split(self.members[member].group, &splits);
            }
        }
        requests.sort_by_key(|&member| self.members[member].group);
        let mut cuts = Vec::new();
        for own in requests.chunk_by(|&a, &b| self.members[a].group == self.members[b].group) {
            let group = &self.groups[self.members[own[0]].group];
            let accesses: Vec<_> = own.iter().map(|&member| &self.members[member].layout).collect();
            cuts.push((own, joined.pieces(&accesses, first_row_axis(&group.shape, group.row_len))?));
        }
        let count: usize = cuts.iter().map(|(_, pieces)| pieces.len()).sum();
        let affordable = cuts.len() + layouts.len() + node.ty.size() / BYTES_PER_PIECE;
        (count <= affordable.min(MAX_PIECES)).then_some(())?;
        cuts.into_iter().for_each(|(own, pieces)| self.cut(value, own, pieces));
        Some(())
    }

    fn can_be_cut(&self, member: MemberId, value: Value) -> bool {
        let Member { group: id, is_pinned, .. } = self.members[member];
        let group = &self.groups[id];
        // A new piece runs after all the older ones, so none of those may wait for it.
        let is_older_piece =
            |reader: GroupId| Rank { piece: group.rank.piece, ..self.groups[reader].rank } == group.rank;
        !is_pinned
            && group.members.len() <= MAX_MEMBERS
            && group.product.is_none()
            && self.updated(group).is_none()
            && self.check_room(id, value, false).is_ok()
            && !self.groups.neighbors_directed(id, Outgoing).any(is_older_piece)
    }

    /// Replaces the group of these requests for `value` with its pieces. The group itself becomes the last.
    fn cut(&mut self, value: Value, requests: &[MemberId], pieces: Vec<Piece>) {
        let (whole, count) = (self.members[requests[0]].group, pieces.len());
        self.groups[whole].inputs.remove(&value);
        for (index, (region, reads)) in pieces.into_iter().enumerate() {
            let (group, copies) =
                if index + 1 < count { self.copy_group(whole, value) } else { (whole, Default::default()) };
            let kept: Dims = (0..region.shape.len()).filter(|&axis| region.shape[axis] > 1).collect();
            self.map_layouts(group, |layout| region.of(layout).select(kept.iter().copied()));
            for (member, (part, layout)) in requests.iter().zip(reads) {
                let id = *copies.get(member).unwrap_or(member);
                self.members[id].value = self.graph.nodes[value].operands[part];
                self.members[id].layout = layout.select(kept.iter().copied());
                self.enqueue(id);
            }
        }
    }

    /// Gives the copy of each member too. `visited` is the node that the pass has reached.
    fn copy_group(&mut self, id: GroupId, visited: Value) -> (GroupId, FxHashMap<MemberId, MemberId>) {
        let (group, first) = (&self.groups[id], self.members.len());
        let originals = group.members.clone();
        let copies: FxHashMap<_, _> = originals.iter().copied().zip(first..).collect();
        let output = |old: &Output| Output { value: old.value, member: copies[&old.member], place: copies[&old.place] };
        let copy = self.groups.add_node(Group {
            members: (first..first + originals.len()).collect(),
            outputs: group.outputs.iter().map(output).collect(),
            inputs: group.inputs.clone(),
            op_count: group.op_count,
            row_len: group.row_len,
            ..Group::new(Rank { piece: first, ..group.rank }, &group.shape, group.boundary)
        });
        for original in originals {
            let Member { value, ref layout, ref source, is_pinned, feeds_elements, .. } = self.members[original];
            let source = match source {
                Source::Memory => Source::Memory,
                Source::Same(other) => Source::Same(copies[other]),
                Source::Computed(operands) => {
                    Source::Computed(operands.iter().map(|operand| copies[operand]).collect())
                }
            };
            self.members.push(Member { group: copy, value, layout: layout.clone(), source, is_pinned, feeds_elements });
            let node = &self.graph.nodes[value];
            let awaited = if matches!(node.op, Op::Result(_)) && value > visited { node.operands[0] } else { value };
            if awaited < visited {
                self.requests[awaited].push(copies[&original]);
            }
        }
        self.copy_edges(id, copy);
        (copy, copies)
    }
}
