//! One thread's state while it runs a plan's steps on chunk after chunk.
//!
//! Each step leaves a [`Place`] for its value: in the operand itself where the layout allows, else in a slot.
//! Raw access is sound because the kernel is verified, the chunk is inside its shape, and every slot has
//! room for a full chunk and a tile more.

use std::ops::Range;

use excubecl_host::{Input, OutOfMemory, Output, Scratch};
use excubecl_ir::Dims;
use fearless_simd::Level;

use super::reduce::{Terms, reduce};
use super::uniform;
use crate::chain::{BUFFER_BYTES, Chain, Place, TILE_BYTES};
use crate::plan::node::{Cast, Domain, Id, Op};
use crate::plan::space::Orientation;
use crate::plan::{Plan, Step};

pub struct Machine<'a> {
    pub plan: &'a Plan,
    pub level: Level,
    pub inputs: &'a [Input<'a>],
    pub outputs: &'a [Output<'a>],
    scratch: Scratch,
    /// The chunk's first index, and its extent.
    pub origin: Dims,
    pub extent: Dims,
    pub rows: usize,
    pub columns: usize,
    /// Reductions combine this chunk with the ones before.
    pub continues: bool,
    /// In an epilogue, the chunk's part of the product, and the end of what may be read.
    pub product: (Place, *const u8),
}

impl<'a> Machine<'a> {
    /// # Safety
    /// The operands have the types that the plan was made for.
    #[inline]
    pub unsafe fn new(
        plan: &'a Plan,
        level: Level,
        inputs: &'a [Input],
        outputs: &'a [Output],
    ) -> Result<Self, OutOfMemory> {
        let scratch = Scratch::new(plan.scratch.size)?;
        let nowhere = Place { start: std::ptr::null_mut(), row_stride: 0, column_mask: 0 };
        // SAFETY: the scratch map has room for these words, places and temporaries.
        unsafe {
            let (words, places) = (
                scratch.start().add(plan.scratch.words).cast(),
                scratch.start().add(plan.scratch.places).cast::<Place>(),
            );
            uniform::evaluate(level, &plan.nodes[..plan.uniform_count], inputs, outputs, words);
            for id in 0..plan.uniform_count {
                *places.add(id) = Place { start: words.add(id).cast(), ..nowhere };
            }
            for at in 0..plan.scratch.temporary_count {
                *places.add(plan.nodes.len() + at) =
                    Place { start: scratch.start().add(BUFFER_BYTES + at * TILE_BYTES), ..nowhere };
            }
        }
        let (origin, extent) = (Dims::from_elem(0, plan.space.chunk.len()), Dims::from_slice(&plan.space.chunk));
        let product = (nowhere, std::ptr::null());
        Ok(Machine {
            plan,
            level,
            inputs,
            outputs,
            scratch,
            origin,
            extent,
            rows: 0,
            columns: 0,
            continues: false,
            product,
        })
    }

    /// Moves to the `index`th chunk along these axes.
    #[inline]
    pub fn seek(&mut self, axes: Range<usize>, mut index: usize) {
        let space = &self.plan.space;
        let first = axes.start;
        for axis in axes.rev() {
            let (size, step) = (space.shape[axis], space.chunk[axis]);
            if step < size {
                let count = if axis == first { usize::MAX } else { size.div_ceil(step) };
                let digit = if index < count { std::mem::take(&mut index) } else { (index % count, index /= count).0 };
                self.origin[axis] = digit * step;
                self.extent[axis] = step.min(size - digit * step);
            }
        }
    }

    /// # Safety
    /// The chunk is inside the shape and the plan's capacity, the steps before these have run on it, and no
    /// other thread stores to the same indices.
    #[inline]
    pub unsafe fn run(&mut self, steps: &[Step]) {
        let (rows, columns) = self.extent.split_at(self.plan.space.split);
        (self.rows, self.columns) = (rows.iter().product(), columns.iter().product());
        for step in steps {
            // SAFETY: see the head of this file.
            unsafe {
                match *step {
                    Step::Chain(ref chain, domain) => self.chain(chain, domain),
                    Step::Node(id) => self.node(id),
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn chain(&self, chain: &Chain, domain: Domain) {
        let (rows, columns) = self.size(domain);
        let (rows, columns) = if self.plan.space.is_flat { (1, rows * columns) } else { (rows, columns) };
        // SAFETY: loads have allowed for the overread.
        unsafe {
            for &id in &chain.results {
                self.claim(id);
            }
            chain.run(self.level, self.places(), self.scratch.start(), rows, columns);
        }
    }

    #[inline(always)]
    unsafe fn node(&self, id: Id) {
        let node = &self.plan.nodes[id];
        // SAFETY: the caller's promise.
        unsafe {
            match node.op {
                Op::Load(ref view) => self.load(id, view),
                Op::Store(ref view) => self.store(id, view),
                Op::Gather(ref view) => self.gather(id, view),
                Op::Position(ref view) => self.position(id, view),
                Op::Product => self.load_product(id),
                Op::Expand => self.expand(id),
                Op::Cast(cast) => self.cast(id, cast),
                Op::Reduce(op, lane) => {
                    let Place { start, row_stride, .. } = self.place(node.operands[0]);
                    let is_vertical = self.plan.space.orientation == Orientation::Vertical;
                    let terms = Terms { start, row_stride, rows: self.rows, columns: self.columns, is_vertical };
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
    fn places(&self) -> *mut Place {
        self.scratch.start().wrapping_add(self.plan.scratch.places).cast()
    }

    #[inline(always)]
    pub fn place(&self, id: Id) -> Place {
        debug_assert!(id < self.plan.nodes.len());
        // SAFETY: there is a place for each node.
        unsafe { *self.places().add(id) }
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
        unsafe { *self.places().add(id) = place };
        place
    }

    /// Puts the node's place in its slot, with no gaps between rows.
    #[inline(always)]
    pub fn in_slot(&self, id: Id) -> Place {
        self.set_place(id, self.slot(id), (self.columns * self.plan.nodes[id].size) as isize)
    }

    #[inline(always)]
    pub fn slot(&self, id: Id) -> *mut u8 {
        self.scratch.start().wrapping_add(self.plan.homes[id].slot)
    }
}
