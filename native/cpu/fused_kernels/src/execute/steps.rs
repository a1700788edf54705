//! Runs a plan's steps on the machine's chunk.
//!
//! Raw access is sound because the kernel is verified, the chunk is inside its shape, and every slot has room for a
//! full chunk and a tile more. Steps run in order, so each finds its operands' places set.

use super::machine::Machine;
use super::reduce::{Terms, reduce};
use crate::chain::{Chain, Pass, Place};
use crate::plan::Step;
use crate::plan::node::{Cast, Domain, Id, Op};
use crate::plan::space::Orientation;
use crate::plan::streams::{MAX_STREAMS, Stream};
use crate::registers::vector_bytes;

impl Machine<'_> {
    /// # Safety
    /// The chunk is inside the shape and the plan's capacity, the steps before these have run on it, and no
    /// other thread stores to the same indices.
    #[inline]
    pub unsafe fn run(&mut self, steps: &[Step]) {
        let moved = std::mem::take(&mut self.moved);
        self.measure();
        for step in steps {
            // SAFETY: see the head of this file.
            unsafe {
                match *step {
                    Step::Chain(ref chain, _) if chain.fetches => self.chain_while_fetching(chain),
                    Step::Chain(ref chain, domain) => self.chain(chain, domain, &[]),
                    Step::Widen(by) => {
                        self.columns = self.columns.wrapping_add_signed(by);
                        self.extent[self.plan.space.split] = self.columns;
                    }
                    Step::Node(id)
                        if self.plan.homes[id].lasts_until.is_some_and(|axes| moved != !0 && moved & axes == 0) => {}
                    Step::Node(id) => match self.plan.nodes[id].op {
                        Op::Load(ref view) => self.load(id, view),
                        Op::Store(ref view) => self.store(id, view),
                        Op::Shifted(by) => {
                            let node = &self.plan.nodes[id];
                            let Place { start, row_stride, .. } = self.place(node.operands[0]);
                            self.set_place(id, start.add(by * node.size), row_stride);
                        }
                        _ => self.node(id),
                    },
                }
            }
        }
    }

    /// Fetches each stream's part of the next chunk.
    #[inline(never)]
    unsafe fn chain_while_fetching(&self, chain: &Chain) {
        let mut ahead = [(std::ptr::null(), 0); MAX_STREAMS];
        for (ahead, Stream { is_output, view, size, gap, len }) in ahead.iter_mut().zip(&self.plan.streams) {
            let start =
                if *is_output { self.outputs[view.operand].as_ptr() } else { self.inputs[view.operand].as_ptr() };
            *ahead = (start.wrapping_add((self.offset(view, None) + gap) * size), len * size);
        }
        // SAFETY: the stretches are only prefetched, which cannot fault, and the step is the same otherwise.
        unsafe { self.chain(chain, Domain::Element, &ahead[..self.plan.streams.len()]) }
    }

    #[inline(always)]
    unsafe fn chain(&self, chain: &Chain, domain: Domain, ahead: &[(*const u8, usize)]) {
        for &id in &chain.results {
            self.claim(id);
        }
        let (rows, columns) = self.size(domain);
        let size = if self.plan.space.is_flat { [1, rows * columns] } else { [rows, columns] };
        // SAFETY: its results have just claimed places, and a load stays in its input only if the overread does too.
        unsafe { Pass::new(self.level, chain, self.places, self.scratch, size, ahead).run() }
    }

    #[inline(never)]
    unsafe fn node(&self, id: Id) {
        let node = &self.plan.nodes[id];
        // SAFETY: earlier steps have set the operands' places, and the node's own slot holds a chunk and a tile more.
        unsafe {
            match node.op {
                Op::Gather(ref view) => self.gather(id, view),
                Op::Position(ref view) => self.position(id, view),
                Op::Product => self.load_product(id),
                Op::Expand => self.expand(id),
                Op::Cast(cast) => self.cast(id, cast),
                Op::Reduce(op, lane) => {
                    let Place { start, row_stride, .. } = self.place(node.operands[0]);
                    let is_vertical = self.plan.space.orientation == Orientation::Vertical;
                    let (rows, columns) = match self.plan.nodes[node.operands[0]].op {
                        Op::Fold(..) if is_vertical => (1, self.columns),
                        Op::Fold(..) => (self.rows, vector_bytes(self.level) / node.size),
                        _ => (self.rows, self.columns),
                    };
                    let terms = Terms { start, row_stride, rows, columns, is_vertical };
                    reduce(self.level, op, lane, terms, self.in_slot(id).start, self.continues);
                }
                _ => unreachable!("{node:?} is not a step"),
            }
        }
    }

    unsafe fn cast(&self, id: Id, cast: Cast) {
        let node = &self.plan.nodes[id];
        let (operand, owner) = (node.operands[0], self.plan.homes[id].owner);
        let (rows, columns) = self.size(node.domain);
        // SAFETY: both places hold the chunk.
        unsafe {
            let (from, to) = (self.place(operand), self.claim(owner));
            let is_dense = |place: Place, size: usize| place.row_stride == (columns * size) as isize;
            if rows == 1 || (is_dense(from, self.plan.nodes[operand].size) && is_dense(to, node.size)) {
                cast.run(self.level, from.start, to.start, rows * columns);
            } else if from.row_stride == 0 && owner == id {
                cast.run(self.level, from.start, to.start, columns);
                self.set_place(id, to.start, 0);
            } else {
                for row in 0..rows as isize {
                    cast.run(
                        self.level,
                        from.start.offset(row * from.row_stride),
                        to.start.offset(row * to.row_stride),
                        columns,
                    );
                }
            }
        }
    }
}
