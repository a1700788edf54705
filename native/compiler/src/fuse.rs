//! Decides the kernel boundaries, in one pass from the results back to the parameters.
//!
//! A group is a kernel in the making. It asks for values *through a layout*, which maps its own indices to
//! the value's elements. When the pass reaches a node, all who ask for it are known: either they compute it
//! themselves, and ask for its operands in turn, or it is stored and they load it.
//!
//! Groups run in order of rank, and every edge between them goes up in rank, so there is never a cycle.

mod cost;
mod cut;
mod emit;
mod facts;
mod group;
mod inline;
mod merge;
mod widen;

use excubecl_ir::{Graph, Kernel, Layout, Op, Value};
use petgraph::stable_graph::StableDiGraph;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::Options;
use crate::order::updated_operands;
use cost::Recipe;
use facts::Facts;
use group::{Group, GroupId, Member, MemberId, Output, Rank, Source};
use inline::Boundary;

/// Something to run.
pub enum Unit {
    Launch(Box<Launch>),
    /// A loop, a branch or a callback.
    Control(Value),
}

pub struct Launch {
    pub kernel: Kernel,
    pub inputs: Vec<Value>,
    /// A tuple node stands for all its results.
    pub outputs: Vec<Value>,
    /// What the first output holds before the kernel writes to it.
    pub overwrites: Option<Value>,
    /// The nodes that it stands for.
    pub computed: Vec<Value>,
    pub boundary: String,
}

/// The units of a graph that has no dead nodes, in the order to run them.
pub fn fuse(graph: &Graph, options: Options) -> Vec<Unit> {
    let facts = Facts::of(graph, options);
    let mut fuser = Fuser {
        graph,
        options,
        recipes: cost::recipes(graph, &facts),
        facts,
        groups: StableDiGraph::default(),
        members: Vec::new(),
        requests: vec![SmallVec::new(); graph.nodes.len()],
        overwritten_at: vec![usize::MAX; graph.nodes.len()],
    };
    (0..graph.nodes.len()).rev().for_each(|value| fuser.visit(value));
    let mut groups: Vec<_> =
        fuser.groups.node_weights().filter(|group| group.whole.is_some() || !group.outputs.is_empty()).collect();
    groups.sort_by_key(|group| group.rank);
    groups.into_iter().map(|group| fuser.emit(group)).collect()
}

struct Fuser<'a> {
    graph: &'a Graph,
    options: Options,
    facts: Facts,
    recipes: Vec<Recipe>,
    /// An edge goes from the group that stores a value to one that loads it.
    groups: StableDiGraph<Group, ()>,
    members: Vec<Member>,
    /// For each node not yet visited, the members that stand for it.
    requests: Vec<SmallVec<[MemberId; 2]>>,
    /// For each node, the earliest visited node that updates it in place.
    overwritten_at: Vec<Value>,
}

impl Fuser<'_> {
    fn visit(&mut self, value: Value) {
        let node = &self.graph.nodes[value];
        let requests = std::mem::take(&mut self.requests[value]);
        for target in updated_operands(node) {
            self.overwritten_at[target] = value;
        }
        if self.options.optimize && !matches!(node.op, Op::Constant(_) | Op::Iota | Op::View(_) | Op::Gather(_)) {
            self.merge_siblings(value, &requests);
        }
        match &node.op {
            // The products that read a quantised matrix ask for its words instead.
            Op::Parameter(_) | Op::Literal(_) | Op::Dequantize(_) => {}
            Op::Result(_) => self.requests[node.operands[0]].extend(requests),
            Op::Place(place) => {
                let group = self.store_through(value, 0, node.operands[1], &place.layout, Boundary::Updated);
                self.pin_all(group, &node.operands[..1]);
                self.pin_all(group, &node.operands[2..]);
                self.connect(group, &requests);
            }
            Op::Assemble(layouts) if self.cut_readers(value, layouts, &requests).is_some() => {}
            Op::Assemble(layouts) => {
                // An empty group stands for the whole, or each part would need an edge to each reader.
                let whole = self.groups.add_node(Group::new(Rank::of(value, layouts.len()), &[], Boundary::Joined));
                self.connect(whole, &requests);
                let mut last: Option<GroupId> = None;
                for (part, (layout, &operand)) in layouts.iter().zip(&node.operands).enumerate() {
                    match last.filter(|&group| self.interleaves_with(group, layout)) {
                        Some(group) => self.add_store(group, value, operand, layout.coalesced()),
                        None => {
                            let group = self.store_through(value, part, operand, layout, Boundary::Joined);
                            self.groups.add_edge(group, whole, ());
                            last = Some(group);
                        }
                    }
                }
            }
            Op::Attention(_) | Op::Routine(_) | Op::While(_) | Op::Cond(_) | Op::Callback(_) => {
                let group = self
                    .groups
                    .add_node(Group { whole: Some(value), ..Group::new(Rank::of(value, 0), &[], Boundary::Whole) });
                self.pin_all(group, &node.operands);
                self.connect(group, &requests);
            }
            _ => self.visit_fusible(value, &requests),
        }
    }

    fn visit_fusible(&mut self, value: Value, requests: &[MemberId]) {
        let mut requests = self.distinct(requests);
        let is_stored = self.facts.is_result[value] || requests.iter().any(|&member| self.members[member].is_pinned);
        let is_repeated = match self.graph.nodes[value].op {
            Op::Constant(_) => true,
            _ if !self.options.optimize => false,
            Op::Iota => true,
            _ if is_stored => false,
            // A view is no work: it passes the question on to its operand.
            Op::View(_) => true,
            _ => {
                let shifts = self.shared_shifts(value, &requests).unwrap_or(1);
                self.is_worth_repeating(value, &requests, shifts)
            }
        };
        if is_repeated {
            requests.retain(|&member| {
                let Member { group, is_pinned, .. } = self.members[member];
                is_pinned || self.check_room(group, value, false).and_then(|()| self.inline(member)).is_err()
            });
            if requests.is_empty() && !is_stored {
                return;
            }
        }
        let group = self.join(value, &requests).unwrap_or_else(|boundary| {
            let layout = Layout::contiguous(&[self.graph.nodes[value].ty.len]).coalesced();
            let group = self.groups.add_node(Group::new(Rank::of(value, 0), &layout.shape, boundary));
            let member = self.add_member(group, value, layout, false);
            self.groups[group].outputs.push(Output { value, member, place: member });
            self.inline(member).expect("a node fits a group of its own");
            group
        });
        self.connect(group, &requests);
    }

    /// Starts a group that writes `operand` into part of `value`.
    fn store_through(&mut self, value: Value, part: usize, operand: Value, layout: &Layout, why: Boundary) -> GroupId {
        let layout = layout.coalesced();
        let group = self.groups.add_node(Group::new(Rank::of(value, part), &layout.shape, why));
        self.add_store(group, value, operand, layout);
        group
    }

    fn add_store(&mut self, group: GroupId, value: Value, operand: Value, layout: Layout) {
        let member = self.request(group, operand, Layout::contiguous(&layout.shape), false);
        let place = self.add_member(group, value, layout, false);
        self.groups[group].outputs.push(Output { value, member, place });
    }

    /// Whether a new group that writes one part can write this one too, and should, because the two share cache
    /// lines: the channels of an image, or the halves of complex numbers.
    fn interleaves_with(&self, group: GroupId, layout: &Layout) -> bool {
        let (group, layout) = (&self.groups[group], layout.coalesced());
        let has_room = 2 * (group.outputs.len() + 1) <= self.options.target.max_operands.min(24);
        let is_spaced = layout.strides.last().is_some_and(|stride| (2..16).contains(stride));
        self.options.optimize && has_room && is_spaced && layout.shape == group.shape
    }

    /// Leaves one member for each way that a group asks for a value.
    fn distinct(&mut self, requests: &[MemberId]) -> Vec<MemberId> {
        if requests.len() < 2 {
            return requests.into();
        }
        let mut firsts = FxHashMap::default();
        let first_of = |&member: &MemberId| {
            let Member { group, layout, is_pinned, .. } = &self.members[member];
            if *is_pinned { member } else { *firsts.entry((*group, layout)).or_insert(member) }
        };
        let firsts: Vec<_> = requests.iter().map(first_of).collect();
        for (&member, &first) in requests.iter().zip(&firsts).filter(|(member, first)| member != first) {
            self.members[member].source = Source::Same(first);
            self.members[first].feeds_elements |= self.members[member].feeds_elements;
        }
        requests.iter().zip(firsts).filter(|&(&member, first)| member == first).map(|(_, first)| first).collect()
    }

    fn connect(&mut self, producer: GroupId, readers: &[MemberId]) {
        for &reader in readers {
            let reader = self.members[reader].group;
            if reader != producer {
                self.groups.add_edge(producer, reader, ());
            }
        }
    }
}
