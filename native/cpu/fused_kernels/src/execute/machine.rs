//! One thread's state while it runs a plan's steps on chunk after chunk.
//!
//! Each step leaves a [`Place`] for its value: in the operand itself where the layout allows, else in a slot.

use std::ops::Range;

use excubecl_host::{Input, Output};

use fearless_simd::Level;

use super::uniform;
use crate::chain::{BUFFER_BYTES, Place, TILE_BYTES};
use crate::plan::node::{Domain, Id};
use crate::plan::space::Orientation;
use crate::plan::{Axes, Plan};

pub struct Machine<'a> {
    pub plan: &'a Plan,
    pub level: Level,
    pub inputs: &'a [Input<'a>],
    pub outputs: &'a [Output<'a>],
    pub(super) scratch: *mut u8,
    pub(super) places: *mut Place,
    /// The chunk's first index, and its extent.
    pub origin: &'a mut [usize],
    pub extent: &'a mut [usize],
    /// The extent is the space's full chunk.
    pub is_full: bool,
    /// The axes along which the chunk has moved since steps last ran. All the bits, if it has changed size.
    pub(super) moved: Axes,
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
