//! Chooses the memory to fetch for the next chunk while a chain computes.
//!
//! A kernel that reads memory in some steps and computes in others makes the processor's own prefetching stop and
//! start, so that it waits for the one and then the other.

use excubecl_ir::{Fused, Type};

use super::node::{Domain, Op, View};
use super::space::Orientation;
use super::{Plan, Step};

/// More prefetches than this to a tile would hold up its own loads.
pub const MAX_STREAMS: usize = 4;
/// Less than this is mostly in the last cache, and prefetching it made reductions 15% slower. From memory it gains 20%.
const MIN_REDUCED_BYTES: usize = 16 << 20;
/// The same for other kernels, which lost 10% at 21 MB and gained 45% at 33 MB.
const MIN_MAPPED_BYTES: usize = 24 << 20;
/// An operand that is smaller stays in cache, and a stretch that is larger would not.
const L2_SHARE: usize = 256 << 10;

/// A stretch of an operand that moves with the chunk.
#[derive(Debug)]
pub struct Stream {
    pub is_output: bool,
    pub view: View,
    /// The bytes in an element.
    pub size: usize,
    /// The next chunk has `len` elements, from `gap` past the start of this one.
    pub gap: usize,
    pub len: usize,
}

impl Plan {
    pub(super) fn find_streams(&mut self, fused: &Fused, inputs: &[Type], outputs: &[Type]) {
        let is_map = self.space.orientation == Orientation::Map;
        if self.is_one_chunk || (is_map && !self.has_phases()) {
            return;
        }
        let stores = fused.stores.iter().map(|store| (&store.access, true, outputs[store.access.operand]));
        let accesses = fused.loads().map(|access| (access, false, inputs[access.operand])).chain(stores);
        for (access, is_output, ty) in
            accesses.filter(|(access, _, ty)| access.lookups.is_empty() && ty.size() >= L2_SHARE)
        {
            let (size, strides) = (ty.dtype.size(), self.space.strides(&access.layout));
            let Some((gap, len)) = self.following(&strides, size) else { continue };
            let view = View { operand: access.operand, offset: access.layout.offset, strides };
            let stream = Stream { is_output, view, size, gap, len };
            let is_like = |other: &Stream| (other.is_output, other.view.operand) == (is_output, access.operand);
            match self.streams.iter().position(is_like).filter(|_| is_map) {
                // The taps of a stencil, and the channels of a pixel, read what the furthest has read.
                Some(at) if self.streams[at].view.offset < stream.view.offset => self.streams[at] = stream,
                None if self.streams.len() < MAX_STREAMS => self.streams.push(stream),
                _ => {}
            }
        }
        let chunk_bytes: usize = self.streams.iter().map(|stream| stream.len * stream.size).sum();
        let bytes = chunk_bytes.saturating_mul(self.space.chunk_count(0..self.space.shape.len()));
        let mut chains = self.steps.iter_mut().filter_map(|step| match step {
            Step::Chain(chain, Domain::Element) => Some(chain),
            _ => None,
        });
        let chain = match is_map {
            true => chains.max_by_key(|chain| chain.ops.len()).filter(|_| bytes >= MIN_MAPPED_BYTES),
            false => chains.next().filter(|_| bytes >= MIN_REDUCED_BYTES),
        };
        if let Some(chain) = chain {
            chain.fetches = true;
        }
    }

    /// Whether it has a halo, or copies each chunk's elements in or out.
    fn has_phases(&self) -> bool {
        self.nodes.iter().zip(&self.homes).any(|(node, home)| {
            let is_copied = home.full_row_stride.is_none() && home.lasts_until.is_none() && !home.is_row_scalar;
            let is_access = matches!(node.op, Op::Load(_) | Op::Store(_));
            node.domain == Domain::Element && (node.has_halo || (is_access && is_copied))
        })
    }

    /// A stream's `gap` and `len`, if chunks take one stretch of the operand after another.
    fn following(&self, strides: &[isize], size: usize) -> Option<(usize, usize)> {
        let space = &self.space;
        let steps =
            space.chunk.iter().zip(strides).map(|(len, &stride)| (len - 1).checked_mul(stride.try_into().ok()?));
        let gap = steps.sum::<Option<usize>>()? + 1;
        let elements = space.chunk_len(0..space.shape.len());
        if space.orientation != Orientation::Map {
            return (size >= 4 && gap == elements && !strides.contains(&0)).then_some((gap, gap));
        }
        let axis = (0..space.shape.len()).rfind(|&axis| space.chunk[axis] < space.shape[axis])?;
        let len = space.chunk[axis].checked_mul(strides[axis].try_into().ok()?)?;
        (gap <= len && len <= 16 * elements && len * size <= L2_SHARE).then_some((gap, len))
    }
}
