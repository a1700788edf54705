//! Whether a group can compute a node itself, and what it then asks for.

use excubecl_ir::{Contraction, Gather, Layout, Op, Value};
use petgraph::Direction;

use super::facts::Reduced;
use super::group::{first_row_axis, is_per_row};
use super::{Fuser, GroupId, Member, MemberId, Output, Rank, Source};
use crate::compose::{axes_where, compose, compose_each, sum};

/// Copying this many elements before an update takes less time than one more kernel does.
const CHEAP_COPY_LEN: usize = 256;

/// Why a value goes to memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Boundary {
    Result,
    Unoptimized,
    Whole,
    Updated,
    Joined,
    ReadFromMemory,
    Shared,
    Repeated,
    Sliced,
    Reduction,
    Product,
    Layout,
    Full,
    Overwritten,
}

impl Boundary {
    pub fn reason(self) -> &'static str {
        match self {
            Boundary::Result => "it is a result",
            Boundary::Unoptimized => "fusion is off",
            Boundary::Whole => "this op has a kernel of its own",
            Boundary::Updated => "it updates a tensor in place",
            Boundary::Joined => "it is part of a concatenated or padded tensor",
            Boundary::ReadFromMemory => "a matmul, gather, routine, loop or branch needs it in memory",
            Boundary::Shared => "several kernels read it",
            Boundary::Repeated => "its reader would compute each element several times",
            Boundary::Sliced => "it is read in several slices",
            Boundary::Reduction => "its reader does not work along the reduced rows",
            Boundary::Product => "its reader cannot be this matmul's epilogue",
            Boundary::Layout => "its reader's index map does not compose with this one",
            Boundary::Full => "its reader has reached the device's limit on operands or ops",
            Boundary::Overwritten => "its operand is updated in place before its reader runs",
        }
    }
}

impl Fuser<'_> {
    /// Has the earliest group that asks for the value compute it, and store it for any others.
    pub(super) fn join(&mut self, value: Value, requests: &[MemberId]) -> Result<GroupId, Boundary> {
        let (node, is_result) = (&self.graph.nodes[value], self.facts.is_result[value]);
        if !self.options.optimize {
            return Err(Boundary::Unoptimized);
        }
        let willing = requests.iter().map(|&member| &self.members[member]).filter(|member| !member.is_pinned);
        let group = willing.map(|member| member.group).min_by_key(|&group| self.groups[group].rank);
        let group = group.ok_or(if is_result { Boundary::Result } else { Boundary::ReadFromMemory })?;
        let (own, others): (Vec<_>, Vec<_>) = requests.iter().partition(|&&member| self.members[member].group == group);
        if own.iter().any(|&member: &MemberId| self.members[member].is_pinned) {
            return Err(Boundary::ReadFromMemory);
        }
        let is_stored = is_result || !others.is_empty();
        self.check_room(group, value, is_stored)?;

        // A group that waits for no one yet can move up to here, ahead of those that will load the value.
        let rank = self.groups[group].rank;
        let is_late = others.iter().any(|&member: &MemberId| self.groups[self.members[member].group].rank < rank);
        let waits = self.groups.neighbors_directed(group, Direction::Incoming).next().is_some();
        if is_late && (waits || self.updated(&self.groups[group]).is_some()) {
            return Err(Boundary::Shared);
        }

        if let Some(Reduced::ShortRows(row_len)) = self.facts.reduced[value] {
            self.find_rows(own[0], row_len);
        }
        if own.len() > 1 {
            let is_sliced = own.iter().all(|&member| 2 * self.evaluations(member) <= node.ty.len);
            return Err(if is_sliced { Boundary::Sliced } else { Boundary::Repeated });
        }
        if !self.fits_rows(own[0]) {
            return Err(Boundary::Reduction);
        }
        if self.evaluations(own[0]) > node.ty.len {
            return Err(Boundary::Repeated);
        }
        if is_stored && !self.reaches_each_element_once(own[0]) {
            return Err(if is_result { Boundary::Result } else { Boundary::Shared });
        }
        self.inline(own[0])?;
        if is_stored {
            self.groups[group].outputs.push(Output { value, member: own[0], place: own[0] });
        }
        if is_late {
            self.groups[group].rank = Rank::of(value, 0);
        }
        Ok(group)
    }

    pub(super) fn check_room(&self, group: GroupId, value: Value, is_stored: bool) -> Result<(), Boundary> {
        let (group, nodes, target) = (&self.groups[group], &self.graph.nodes, self.options.target);
        let loaded = || nodes[value].operands.iter().filter(|&&operand| !matches!(nodes[operand].op, Op::Constant(_)));
        // Reading an operand after its update costs a copy of it, but storing a large view is a copy too.
        let viewed = if matches!(nodes[value].op, Op::View(_)) { nodes[value].ty.len } else { 0 };
        let is_dear = |operand: Value| nodes[operand].ty.len > CHEAP_COPY_LEN.max(2 * viewed);
        if loaded().any(|&operand| self.overwritten_at[operand] <= group.rank.node && is_dear(operand)) {
            return Err(Boundary::Overwritten);
        }
        let added = loaded().filter(|operand| !group.inputs.contains(operand)).count() + usize::from(is_stored);
        let has_room = (added <= 1 || group.inputs.len() + group.outputs.len() + added - 1 <= target.max_operands)
            && (group.op_count < target.max_nodes || matches!(nodes[value].op, Op::Constant(_) | Op::View(_)));
        if has_room { Ok(()) } else { Err(Boundary::Full) }
    }

    /// Makes a plain group work row by row, if it broadcasts the member along rows of this length.
    fn find_rows(&mut self, member: MemberId, row_len: usize) {
        let Member { group, value, ref layout, .. } = self.members[member];
        let rows = self.graph.nodes[value].ty.len;
        if !self.groups[group].is_plain() || layout.len() != rows * row_len {
            return;
        }
        let per_row = Layout::reducing(&[rows, row_len], |axis| axis == 1);
        if let Some((_, splits)) = compose(&Layout::contiguous(&layout.shape), &per_row)
            && is_per_row(&layout.split(&splits), row_len)
        {
            self.split(group, &splits);
            self.groups[group].row_len = row_len;
            self.mark_feeding_elements(group);
        }
    }

    /// How many times the group would compute the member.
    pub(super) fn evaluations(&self, member: MemberId) -> usize {
        let Member { group, value, ref layout, .. } = self.members[member];
        let group = &self.groups[group];
        if layout.is_uniform() && self.graph.nodes[value].op.is_elementwise() {
            return 1;
        }
        group.element_count() / if group.is_per_row(layout) { group.row_len } else { 1 }
    }

    /// A reduction may feed work on the elements of a row only if it is along those same rows.
    fn fits_rows(&self, member: MemberId) -> bool {
        let Member { group, value, ref layout, feeds_elements, .. } = self.members[member];
        let group = &self.groups[group];
        let is_scalar_work = layout.is_uniform() && self.graph.nodes[value].op.is_elementwise();
        let is_other = self.facts.reduced[value].is_some_and(|reduced| reduced != Reduced::ShortRows(group.row_len));
        is_scalar_work || !(group.is_per_row(layout) && feeds_elements && is_other)
    }

    pub(super) fn reaches_each_element_once(&self, member: MemberId) -> bool {
        let Member { group, value, ref layout, .. } = self.members[member];
        let group = &self.groups[group];
        let row_len = if group.is_per_row(layout) { group.row_len } else { 1 };
        let written = layout.select(0..first_row_axis(&layout.shape, row_len));
        written.len() == self.graph.nodes[value].ty.len && written.is_injective()
    }

    /// Has the member computed. On failure, the group is as good as it was.
    pub(super) fn inline(&mut self, member: MemberId) -> Result<(), Boundary> {
        let Member { group, value, ref layout, feeds_elements, .. } = self.members[member];
        let (node, layout) = (&self.graph.nodes[value], layout.clone());
        self.members[member].source = match &node.op {
            Op::View(view) => {
                let layout = self.compose_in(group, &layout, view).ok_or(Boundary::Layout)?;
                Source::Same(self.request(group, node.operands[0], layout, feeds_elements))
            }
            Op::Reduce(_, out) if out.len() == node.ty.len => {
                Source::Same(self.request(group, node.operands[0], layout, feeds_elements))
            }
            Op::Reduce(_, out) => {
                let layout = self.reduced_layout(group, &layout, out).ok_or(Boundary::Reduction)?;
                Source::Computed([self.request(group, node.operands[0], layout, true)][..].into())
            }
            Op::Gather(gather) => self.inline_gather(group, &layout, gather, &node.operands)?,
            Op::Contract(contraction) => {
                self.become_epilogue(member, contraction).ok_or(Boundary::Product)?;
                self.pin_all(group, &[node.operands[0], self.stored_form(node.operands[1])]);
                Source::Computed([][..].into())
            }
            _ => {
                let operands = node.operands.iter();
                Source::Computed(operands.map(|&at| self.request(group, at, layout.clone(), feeds_elements)).collect())
            }
        };
        self.groups[group].inputs.remove(&value);
        self.groups[group].op_count += usize::from(node.op.is_elementwise());
        Ok(())
    }

    /// What a product's right operand is read from.
    pub(super) fn stored_form(&self, value: Value) -> Value {
        let node = &self.graph.nodes[value];
        if let Op::Dequantize(_) = node.op { node.operands[0] } else { value }
    }

    fn inline_gather(
        &mut self,
        group: GroupId,
        layout: &Layout,
        gather: &Gather,
        operands: &[Value],
    ) -> Result<Source, Boundary> {
        let views = std::iter::once(&gather.layout).chain(gather.axes.iter().map(|(_, indices)| indices));
        let layouts = compose_each(layout, views).ok_or(Boundary::Layout)?;
        self.refine(group, &layouts[0].shape);
        Ok(Source::Computed(operands.iter().zip(layouts).map(|(&at, layout)| self.pin(group, at, layout)).collect()))
    }

    /// How the group reads a reduction's operand, given how it reads the result. A plain group gains the
    /// reduced axes.
    fn reduced_layout(&mut self, id: GroupId, layout: &Layout, out: &Layout) -> Option<Layout> {
        let (group, operand) = (&self.groups[id], Layout::contiguous(&out.shape));
        let (row_start, within_row) = (axes_where(&operand, out, true), axes_where(&operand, out, false).coalesced());
        let row_len = within_row.len();
        if group.is_plain() {
            let row_start = self.compose_in(id, layout, &row_start)?;
            let still = Layout::uniform(&within_row.shape, 0);
            self.map_layouts(id, |layout| Layout::from_axes(layout.axes().chain(still.axes()), layout.offset));
            self.groups[id].row_len = row_len;
            return Some(Layout::from_axes(row_start.axes().chain(within_row.axes()), row_start.offset));
        }
        if group.row_len != row_len || !group.is_per_row(layout) {
            return None;
        }
        let (row_start, splits) = compose(layout, &row_start)?;
        let first = first_row_axis(&row_start.shape, row_len);
        let (within_row, more_splits) = compose(&Layout::reducing(&row_start.shape, |axis| axis < first), &within_row)?;
        self.split(id, &splits);
        self.split(id, &more_splits);
        Some(sum(&row_start.split(&more_splits), &within_row))
    }

    /// Reorders the group's indices to those of the product, whose operands swap if that makes the first
    /// store run along the columns.
    fn become_epilogue(&mut self, member: MemberId, contraction: &Contraction) -> Option<()> {
        let Member { group: id, value, ref layout, .. } = self.members[member];
        let group = &self.groups[id];
        if !group.is_plain() || layout.len() != self.graph.nodes[value].ty.len {
            return None;
        }
        let store = group.members.iter().position(|&member| member == group.outputs[0].place)?;
        let choices = [contraction.normalized(), contraction.swapped().normalized()].into_iter().enumerate();
        let operands = &self.graph.nodes[value].operands;
        let (_, is_swapped, contraction, layouts) = choices
            .filter(|&(is_swapped, _)| is_swapped == 0 || self.stored_form(operands[1]) == operands[1])
            .filter_map(|(is_swapped, contraction)| {
                let layouts = self.rebased(member, &axes_where(&contraction.out, &contraction.out, true))?;
                Some((layouts[store].strides.last().map(|stride| stride.abs()), is_swapped == 1, contraction, layouts))
            })
            .min_by_key(|&(store_stride, is_swapped, ..)| (store_stride, is_swapped))?;
        let factors = if is_swapped { [operands[1], operands[0]] } else { [operands[0], operands[1]] };
        self.set_layouts(id, layouts);
        self.groups[id].product = Some((factors, contraction, self.graph.nodes[value].ty.dtype.lane()));
        Some(())
    }
}
