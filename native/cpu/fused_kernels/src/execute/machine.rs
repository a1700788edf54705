//! One thread's state while it runs a plan's steps on chunk after chunk.
//!
//! Each step leaves a [`Place`] for its value: in the operand itself where the layout allows, else in a slot.
//! Raw access is sound because the kernel is verified, the chunk is inside its shape, and every slot has
//! room for a full chunk and a tile more.

use std::ops::Range;

use excubecl_host::{Input, Output};

use fearless_simd::Level;

use super::reduce::{Terms, reduce};
use super::{uniform, vector_bytes};
use crate::chain::{BUFFER_BYTES, Chain, Pass, Place, TILE_BYTES};
use crate::plan::node::{Cast, Domain, Id, Op};
use crate::plan::space::Orientation;
use crate::plan::{Axes, MAX_STREAMS, Plan, Step};

pub struct Machine<'a> {
    pub plan: &'a Plan,
    pub level: Level,
    pub inputs: &'a [Input<'a>],
    pub outputs: &'a [Output<'a>],
    scratch: *mut u8,
    places: *mut Place,
    /// The chunk's first index, and its extent.
    pub origin: &'a mut [usize],
    pub extent: &'a mut [usize],
    /// The extent is the space's full chunk.
    pub is_full: bool,
    /// The axes along which the chunk has moved since steps last ran. All the bits, if it has changed size.
    moved: Axes,
    pub rows: usize,
    pub columns: usize,
    /// Reductions combine this chunk with the ones before.
    pub continues: bool,
    /// In an epilogue, the chunk's part of the product, and the end of what may be read.
    pub product: (Place, *const u8),
}

impl<'a> Machine<'a> {
    /// # Safety
    /// The operands have the types that the plan was made for. The scratch memory is of the plan's size, and
    /// outlives the machine, which alone uses it.
    #[inline(always)]
    pub unsafe fn new(
        plan: &'a Plan,
        level: Level,
        inputs: &'a [Input],
        outputs: &'a [Output],
        scratch: *mut u8,
    ) -> Self {
        let (map, chunk) = (&plan.scratch, &plan.space.chunk[..]);
        let nowhere = Place { start: std::ptr::null_mut(), row_stride: 0, column_mask: 0 };
        // SAFETY: the scratch map has room for all of these.
        unsafe {
            let (words, places) = (scratch.add(map.words).cast(), scratch.add(map.places).cast::<Place>());
            if plan.uniform_count > 0 {
                uniform::evaluate(level, &plan.nodes[..plan.uniform_count], inputs, outputs, words);
            }
            for id in 0..plan.uniform_count {
                *places.add(id) = Place { start: words.add(id).cast(), ..nowhere };
            }
            for at in 0..map.temporary_count {
                *places.add(plan.nodes.len() + at) =
                    Place { start: scratch.add(BUFFER_BYTES + at * TILE_BYTES), ..nowhere };
            }
            let indices = scratch.add(map.chunk).cast::<usize>();
            for (axis, &len) in chunk.iter().enumerate() {
                // Volatile, or the loop would become two calls, which a tiny kernel notices.
                indices.add(axis).write_volatile(0);
                indices.add(chunk.len() + axis).write_volatile(len);
            }
            let (origin, extent) = std::slice::from_raw_parts_mut(indices, 2 * chunk.len()).split_at_mut(chunk.len());
            let product = (nowhere, std::ptr::null());
            let (rows, columns, is_full, continues) = (0, 0, false, false);
            Machine {
                plan,
                level,
                inputs,
                outputs,
                scratch,
                places,
                origin,
                extent,
                is_full,
                moved: !0,
                rows,
                columns,
                continues,
                product,
            }
        }
    }

    /// Moves to the `index`th chunk along these axes.
    #[inline]
    pub fn seek(&mut self, axes: Range<usize>, mut index: usize) {
        let space = &self.plan.space;
        let is_forward = space.reuses_columns && axes.start == space.split;
        for (turn, backward) in axes.clone().rev().enumerate() {
            let axis = if is_forward { axes.start + turn } else { backward };
            let (size, step) = (space.shape[axis], space.chunk[axis]);
            if step < size {
                let count = if turn + 1 == axes.len() { usize::MAX } else { size.div_ceil(step) };
                let digit = if index < count { std::mem::take(&mut index) } else { (index % count, index /= count).0 };
                let (origin, extent) = (digit * step, step.min(size - digit * step));
                self.moved |=
                    if extent != self.extent[axis] { !0 } else { Axes::from(origin != self.origin[axis]) << axis };
                (self.origin[axis], self.extent[axis]) = (origin, extent);
            }
        }
    }

    /// Takes in a new extent.
    #[inline(always)]
    pub fn measure(&mut self) {
        (self.rows, self.columns, self.is_full) = (1, 1, true);
        for (axis, (&len, &full)) in self.extent.iter().zip(&self.plan.space.chunk).enumerate() {
            *(if axis < self.plan.space.split { &mut self.rows } else { &mut self.columns }) *= len;
            self.is_full &= len == full;
        }
    }

    /// # Safety
    /// The chunk is inside the shape and the plan's capacity, the steps before these have run on it, and no
    /// other thread stores to the same indices.
    #[inline]
    pub unsafe fn run(&mut self, steps: &[Step]) {
        let (was_full, moved) = (self.is_full, std::mem::take(&mut self.moved));
        self.measure();
        let mut streams = &self.plan.streams[..];
        for step in steps {
            // SAFETY: see the head of this file.
            unsafe {
                match *step {
                    Step::Chain(ref chain, Domain::Element) if was_full && !streams.is_empty() => {
                        self.chain_while_fetching(chain, std::mem::take(&mut streams))
                    }
                    Step::Chain(ref chain, domain) => self.chain(chain, domain, &[]),
                    Step::Node(id)
                        if self.plan.homes[id].lasts_until.is_some_and(|axes| moved != !0 && moved & axes == 0) => {}
                    Step::Node(id) => match self.plan.nodes[id].op {
                        Op::Load(ref view) => self.load(id, view),
                        Op::Store(ref view) => self.store(id, view),
                        _ => self.node(id),
                    },
                }
            }
        }
    }

    /// Fetches what follows each stream's place: its next chunk, or this one if its step is still to come.
    #[inline(never)]
    unsafe fn chain_while_fetching(&self, chain: &Chain, streams: &[Id]) {
        let mut ahead = [std::ptr::null(); MAX_STREAMS];
        for (ahead, &id) in ahead.iter_mut().zip(streams) {
            *ahead = self.place(id).start.wrapping_add(self.rows * self.columns * self.plan.nodes[id].size);
        }
        // SAFETY: the caller's promise.
        unsafe { self.chain(chain, Domain::Element, &ahead[..streams.len()]) }
    }

    #[inline(always)]
    unsafe fn chain(&self, chain: &Chain, domain: Domain, ahead: &[*const u8]) {
        for &id in &chain.results {
            self.claim(id);
        }
        // SAFETY: loads have allowed for the overread.
        unsafe { self.pass(chain, domain, ahead).run() }
    }

    #[inline(always)]
    pub fn pass<'p>(&self, chain: &'p Chain, domain: Domain, ahead: &'p [*const u8]) -> Pass<'p> {
        let (rows, columns) = self.size(domain);
        let (rows, columns) = if self.plan.space.is_flat { (1, rows * columns) } else { (rows, columns) };
        Pass::new(self.level, chain, self.places, self.scratch, [rows, columns], ahead)
    }

    #[inline(never)]
    pub unsafe fn node(&self, id: Id) {
        let node = &self.plan.nodes[id];
        // SAFETY: the caller's promise.
        unsafe {
            match node.op {
                Op::Gather(ref view) => self.gather(id, view),
                Op::Position(ref view) => self.position(id, view),
                Op::Product => self.load_product(id),
                Op::Expand => self.expansion(id).run(),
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

    /// The rows and columns of a value in the chunk. Kept values make one row.
    #[inline(always)]
    pub fn size(&self, domain: Domain) -> (usize, usize) {
        match (domain, self.plan.space.orientation) {
            (Domain::Element, _) => (self.rows, self.columns),
            (_, Orientation::Vertical) => (1, self.columns),
            _ => (1, self.rows),
        }
    }

    #[inline(always)]
    pub fn place(&self, id: Id) -> Place {
        // SAFETY: there is a place for each node.
        unsafe { *self.place_address(id) }
    }

    #[inline(always)]
    pub fn place_address(&self, id: Id) -> *mut Place {
        debug_assert!(id < self.plan.nodes.len());
        self.places.wrapping_add(id)
    }

    /// A kept value's row stride is the one that element chains see, whatever is given.
    #[inline(always)]
    pub fn set_place(&self, id: Id, start: *mut u8, row_stride: isize) -> Place {
        let node = &self.plan.nodes[id];
        let row_stride = match (node.domain, self.plan.space.orientation) {
            (Domain::Element, _) => row_stride,
            (_, Orientation::Vertical) => 0,
            _ => node.size as isize,
        };
        let place = Place { start, row_stride, column_mask: !0 };
        // SAFETY: there is a place for each node.
        unsafe { *self.places.add(id) = place };
        place
    }

    /// Puts the node's place in its slot, with no gaps between rows.
    #[inline(always)]
    pub fn in_slot(&self, id: Id) -> Place {
        self.set_place(id, self.slot(id), (self.columns * self.plan.nodes[id].size) as isize)
    }

    #[inline(always)]
    pub fn slot(&self, id: Id) -> *mut u8 {
        self.scratch.wrapping_add(self.plan.homes[id].slot)
    }
}
