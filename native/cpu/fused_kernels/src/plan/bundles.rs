//! Finds loads, or stores, that between them take every channel of the same pixels. One copy then moves them all, a
//! whole vector at a time, where each alone would pass over all the others.

use super::Plan;
use super::node::{Id, Op, View};
use super::order::Turn;

/// As in two pixels side by side.
const MAX_BUNDLED: usize = 8;

/// A member's part in a bundle. The members' slots lie in the order of their channels.
#[derive(Clone, Copy, Debug)]
pub struct Bundle {
    pub channel: usize,
    pub channels: usize,
    /// The bytes from one member's slot to the next.
    pub spacing: usize,
    /// Its step does the copy: the first of the loads, or the last of the stores.
    pub copies: bool,
}

impl Plan {
    /// Gives the members of each bundle, in the order of their channels.
    pub(super) fn find_bundles(&self, turns: &[Turn]) -> Vec<Vec<Id>> {
        let mut ids: Vec<Id> = (0..self.nodes.len()).filter(|&id| self.as_channel(id).is_some()).collect();
        let start = |id: Id| self.as_channel(id).map(|(view, is_store, _)| (is_store, view.operand, view.offset));
        excubecl_ir::sort_indices(&mut ids, start);
        let follows = |&a: &Id, &b: &Id| {
            let strides = |id: Id| self.as_channel(id).map(|(view, ..)| &view.strides);
            start(a).map(|(is_store, operand, offset)| (is_store, operand, offset + 1)) == start(b)
                && strides(a) == strides(b)
                && (turns[a].section, self.nodes[a].domain) == (turns[b].section, self.nodes[b].domain)
        };
        let mut bundles = Vec::new();
        for run in ids.chunk_by(follows) {
            let channels = self.as_channel(run[0]).map_or(1, |(.., channels)| channels);
            bundles.extend(run.chunks_exact(channels).map(<[Id]>::to_vec));
        }
        bundles
    }

    /// The view, whether it is a store's, and how many channels it steps over, if the node would pass through its slot.
    fn as_channel(&self, id: Id) -> Option<(&View, bool, usize)> {
        let (node, home) = (&self.nodes[id], &self.homes[id]);
        let (view, is_store) = match (&node.op, node.operands.len()) {
            (Op::Load(view), 0) if !home.is_moved && !home.is_row_scalar && home.lasts_until.is_none() => (view, false),
            (Op::Store(view), 1) if home.is_fed => (view, true),
            _ => return None,
        };
        let step = *view.strides[self.space.axes(node.domain)].last()?;
        (2..=MAX_BUNDLED as isize).contains(&step).then_some((view, is_store, step as usize))
    }
}
