//! Joins groups that read the same elements, so that it is read, or computed, once.

use excubecl_ir::Value;
use petgraph::Direction::{Incoming, Outgoing};
use rustc_hash::FxHashMap;

use super::facts::Reduced;
use super::group::is_per_row;
use super::{Fuser, GroupId, Member, MemberId, Rank};

impl Fuser<'_> {
    pub(super) fn merge_siblings(&mut self, value: Value, requests: &[MemberId]) {
        if requests.iter().all(|&member| self.members[member].group == self.members[requests[0]].group) {
            return;
        }
        let len = self.graph.nodes[value].ty.len;
        let reads_all = |&member: &MemberId| {
            let member = &self.members[member];
            !member.is_pinned && member.layout.len() == len && member.layout.inverse().is_some()
        };
        let mut siblings: Vec<_> = requests.iter().copied().filter(reads_all).collect();
        siblings.sort_by_key(|&member| self.groups[self.members[member].group].rank);
        for pair in siblings.windows(2) {
            let is_plain = |member: MemberId| self.groups[self.members[member].group].is_plain();
            if is_plain(pair[1]) {
                self.merge(pair[0], pair[1])
            } else {
                self.merge(pair[1], pair[0])
            };
        }
        self.merge_slice_readers(len, requests);
        if let Some(Reduced::ShortRows(row_len)) = self.facts.reduced[value] {
            self.merge_statistic_readers(row_len, requests);
        }
    }

    fn merge_slice_readers(&mut self, len: usize, requests: &[MemberId]) {
        let mut hosts = FxHashMap::default();
        for &guest in requests {
            let Member { group, ref layout, is_pinned, .. } = self.members[guest];
            let is_slice = (2..len).contains(&layout.len()) && layout.distinct_len() == layout.len();
            if is_slice && !is_pinned && self.groups[group].is_plain() {
                let host = hosts.entry(layout.clone()).or_insert(guest);
                if self.merge(*host, guest).is_none() {
                    *host = guest;
                }
            }
        }
    }

    /// Work on a statistic of each row joins a group that has the rows, as a variance's second use does.
    fn merge_statistic_readers(&mut self, row_len: usize, requests: &[MemberId]) {
        let reads_all = |&member: &MemberId| !self.members[member].is_pinned && self.reaches_each_element_once(member);
        let readers: Vec<_> = requests.iter().copied().filter(reads_all).collect();
        let has_rows = |&&member: &&MemberId| {
            let group = &self.groups[self.members[member].group];
            group.row_len == row_len && group.is_per_row(&self.members[member].layout)
        };
        if let Some(&host) = readers.iter().find(has_rows) {
            readers.into_iter().for_each(|guest| _ = self.merge(host, guest));
        }
    }

    /// Moves the guest's group into the host's, lining the two members up.
    fn merge(&mut self, host_member: MemberId, guest_member: MemberId) -> Option<()> {
        let (host_id, guest_id) = (self.members[host_member].group, self.members[guest_member].group);
        let (host, guest, target) = (&self.groups[host_id], &self.groups[guest_id], self.options.target);
        let (host_layout, guest_layout) = (&self.members[host_member].layout, &self.members[guest_member].layout);
        // A guest with fewer rows, such as a total of the host's statistics, would be spread along the host's.
        let has_same_rows = guest.row_len == host.row_len && guest.element_count() == host.element_count();
        let fits = host_id != guest_id
            && (guest.is_plain() || (guest.row_len > 1 && has_same_rows))
            // Only a reduction chooses its order of indices later; others would gain strided accesses.
            && (host.row_len > 1 || host_layout.coalesced() == guest_layout.coalesced())
            && self.updated(host).or(self.updated(guest)).is_none()
            && host.op_count + guest.op_count <= target.max_nodes
            && host.inputs.union(&guest.inputs).count() + host.outputs.len() + guest.outputs.len() <= target.max_operands;
        if !fits {
            return None;
        }
        let rank = self.shared_rank(host_id, guest_id)?;
        let mut layouts = if host_layout == guest_layout {
            guest.members.iter().map(|&member| self.members[member].layout.clone()).chain([guest.rows()]).collect()
        } else {
            self.rebased(guest_member, host_layout)?
        };
        let guest_rows = layouts.pop()?;
        if guest.is_plain() {
            if host.row_len > 1 {
                self.mark_feeding_elements(guest_id);
            }
        } else if !is_per_row(&guest_rows, host.row_len) {
            return None;
        }

        self.refine(host_id, &guest_rows.shape);
        self.set_layouts(guest_id, layouts);
        self.copy_edges(guest_id, host_id);
        let guest = self.groups.remove_node(guest_id)?;
        guest.members.iter().for_each(|&member| self.members[member].group = host_id);
        let host = &mut self.groups[host_id];
        host.rank = rank;
        host.members.extend(guest.members);
        host.outputs.extend(guest.outputs);
        host.inputs.extend(guest.inputs);
        host.op_count += guest.op_count;
        Some(())
    }

    /// One of the two ranks at which both groups could run.
    fn shared_rank(&self, a: GroupId, b: GroupId) -> Option<Rank> {
        let rank = |group: GroupId| self.groups[group].rank;
        let (early, late) = if rank(a) < rank(b) { (a, b) } else { (b, a) };
        if self.groups.neighbors_directed(late, Incoming).all(|producer| rank(producer) < rank(early)) {
            return Some(rank(early));
        }
        self.groups.neighbors_directed(early, Outgoing).all(|reader| rank(reader) > rank(late)).then(|| rank(late))
    }
}
