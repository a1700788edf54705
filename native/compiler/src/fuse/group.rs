//! A kernel in the making, and the moves that reshape its space of indices.

use excubecl_ir::{Contraction, Dims, Lane, Layout, Op, Splits, Value};
use petgraph::Direction::{Incoming, Outgoing};
use petgraph::stable_graph::NodeIndex;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::{Boundary, Fuser};
use crate::compose::{compose, compose_each};

pub type GroupId = NodeIndex;
pub type MemberId = usize;

/// Lower ranks run first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub node: Value,
    pub part: usize,
    /// Tells apart the pieces of a group that was cut.
    pub piece: usize,
}

impl Rank {
    pub fn of(node: Value, part: usize) -> Rank {
        Rank { node, part, piece: 0 }
    }
}

pub struct Group {
    pub rank: Rank,
    /// Every member's layout has this shape. No axis has size 1.
    pub shape: Dims,
    /// The size of the trailing axes, which reductions run along, or 1.
    pub row_len: usize,
    pub members: Vec<MemberId>,
    pub outputs: Vec<Output>,
    /// The values that it would load if it took in nothing more.
    pub inputs: FxHashSet<Value>,
    pub op_count: usize,
    /// At how many shifts along its rows it takes the values that it computes once for all of them.
    pub shift_count: Option<usize>,
    /// The matrix product that it is the epilogue of, with its axes in the order of the group's indices.
    pub product: Option<([Value; 2], Contraction, Lane)>,
    /// A node that is the whole unit, with nothing fused.
    pub whole: Option<Value>,
    pub boundary: Boundary,
}

/// One value, as a group sees it through one layout.
pub struct Member {
    pub group: GroupId,
    pub value: Value,
    pub layout: Layout,
    pub source: Source,
    /// Whether it has to come from memory.
    pub is_pinned: bool,
    /// Whether work on the elements of a row depends on it.
    pub feeds_elements: bool,
}

pub enum Source {
    Memory,
    Same(MemberId),
    /// By the node's op, from these.
    Computed(SmallVec<[MemberId; 3]>),
}

pub struct Output {
    pub value: Value,
    pub member: MemberId,
    /// The member whose layout says where each element goes.
    pub place: MemberId,
}

impl Group {
    pub fn new(rank: Rank, shape: &[usize], boundary: Boundary) -> Group {
        Group {
            rank,
            shape: shape.into(),
            row_len: 1,
            members: Vec::new(),
            outputs: Vec::new(),
            inputs: FxHashSet::default(),
            op_count: 0,
            shift_count: None,
            product: None,
            whole: None,
            boundary,
        }
    }

    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether it has neither reductions nor a product.
    pub fn is_plain(&self) -> bool {
        self.row_len == 1 && self.product.is_none()
    }

    /// Maps each index to the number of its row.
    pub fn rows(&self) -> Layout {
        let first = first_row_axis(&self.shape, self.row_len);
        Layout::reducing(&self.shape, |axis| axis >= first)
    }

    /// Whether the layout stands still within each row.
    pub fn is_per_row(&self, layout: &Layout) -> bool {
        self.row_len > 1 && is_per_row(layout, self.row_len)
    }
}

pub fn first_row_axis(shape: &[usize], row_len: usize) -> usize {
    (0..=shape.len()).rfind(|&axis| shape[axis..].iter().product::<usize>() >= row_len).unwrap_or(0)
}

pub fn is_per_row(layout: &Layout, row_len: usize) -> bool {
    layout.strides[first_row_axis(&layout.shape, row_len)..].iter().all(|&stride| stride == 0)
}

impl Fuser<'_> {
    pub(super) fn add_member(
        &mut self,
        group: GroupId,
        value: Value,
        layout: Layout,
        feeds_elements: bool,
    ) -> MemberId {
        self.members.push(Member { group, value, layout, source: Source::Memory, is_pinned: false, feeds_elements });
        self.groups[group].members.push(self.members.len() - 1);
        self.members.len() - 1
    }

    /// Asks for a value that the pass has yet to reach.
    pub(super) fn request(&mut self, group: GroupId, value: Value, layout: Layout, feeds_elements: bool) -> MemberId {
        let member = self.add_member(group, value, layout, feeds_elements);
        self.enqueue(member);
        member
    }

    /// Has the member wait for the pass to reach its value.
    pub(super) fn enqueue(&mut self, member: MemberId) {
        let Member { group, value, .. } = self.members[member];
        self.requests[value].push(member);
        if !matches!(self.graph.nodes[value].op, Op::Constant(_)) {
            self.groups[group].inputs.insert(value);
        }
    }

    /// Asks for a value in memory.
    pub(super) fn pin(&mut self, group: GroupId, value: Value, layout: Layout) -> MemberId {
        let member = self.request(group, value, layout, false);
        self.members[member].is_pinned = true;
        member
    }

    pub(super) fn pin_all(&mut self, group: GroupId, values: &[Value]) {
        for &value in values {
            self.pin(group, value, Layout::uniform(&self.groups[group].shape, 0));
        }
    }

    /// Gives one group the producers and readers of another.
    pub(super) fn copy_edges(&mut self, from: GroupId, to: GroupId) {
        for producer in self.groups.neighbors_directed(from, Incoming).collect::<Vec<_>>() {
            self.groups.add_edge(producer, to, ());
        }
        for reader in self.groups.neighbors_directed(from, Outgoing).collect::<Vec<_>>() {
            self.groups.add_edge(to, reader, ());
        }
    }

    /// Splits the group's axes. Its indices keep their order.
    pub(super) fn split(&mut self, group: GroupId, splits: &Splits) {
        if splits.iter().any(|sizes| sizes.len() > 1) {
            self.map_layouts(group, |layout| layout.split(splits));
        }
    }

    /// As [`Fuser::split`], given the resulting shape.
    pub(super) fn refine(&mut self, group: GroupId, shape: &[usize]) {
        if self.groups[group].shape[..] != *shape {
            let indices = Layout::contiguous(shape);
            self.map_layouts(group, |layout| indices.through(layout).expect("the shape only splits axes"));
        }
    }

    pub(super) fn map_layouts(&mut self, group: GroupId, mut map: impl FnMut(&Layout) -> Layout) {
        let group = &mut self.groups[group];
        for &member in &group.members {
            self.members[member].layout = map(&self.members[member].layout);
        }
        group.shape = self.members[group.members[0]].layout.shape.clone();
    }

    /// `access` taken on through `view`, splitting the group's axes if that is needed and enough.
    pub(super) fn compose_in(&mut self, group: GroupId, access: &Layout, view: &Layout) -> Option<Layout> {
        let (composed, splits) = compose(access, view)?;
        self.split(group, &splits);
        Some(composed)
    }

    /// The layouts of the member's group, then its rows, over a space that reaches the member's value
    /// through `layout`. Both must reach each element of the value once.
    pub(super) fn rebased(&self, member: MemberId, layout: &Layout) -> Option<Vec<Layout>> {
        let group = &self.groups[self.members[member].group];
        let (old_indices, _) = compose(layout, &self.members[member].layout.inverse()?)?;
        let rows = group.rows();
        compose_each(&old_indices, group.members.iter().map(|&member| &self.members[member].layout).chain([&rows]))
    }

    pub(super) fn set_layouts(&mut self, group: GroupId, layouts: Vec<Layout>) {
        let mut layouts = layouts.into_iter();
        self.map_layouts(group, |_| layouts.next().expect("one layout per member"));
    }

    pub(super) fn mark_feeding_elements(&mut self, group: GroupId) {
        self.groups[group].members.iter().for_each(|&member| self.members[member].feeds_elements = true);
    }

    /// The node that the group updates in place, if any.
    pub(super) fn updated(&self, group: &Group) -> Option<Value> {
        group
            .outputs
            .first()
            .map(|output| output.value)
            .filter(|&value| matches!(self.graph.nodes[value].op, Op::Place(_)))
    }
}
