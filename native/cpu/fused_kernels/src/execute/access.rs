//! The steps that move elements between operands and places.

use excubecl_host::dispatch_narrow;

use super::copy::{Copier, copy_run, with_piece};
use super::machine::Machine;
use super::plane::Axis;
use crate::chain::{Place, VECTOR_BYTES, overread};
use crate::plan::Bundle;
use crate::plan::node::{Domain, Id, Op, View};
use crate::plan::space::Orientation;
use crate::registers::vector_bytes;
use crate::scalar::Number;

/// One side of a copy.
#[derive(Clone, Copy)]
pub(super) enum Side<'a> {
    View(&'a View),
    /// A value of this domain, with this many bytes between its rows.
    Place(Domain, isize),
}

impl Machine<'_> {
    /// The position of the chunk's first element in a view. `shift` may name a uniform offset.
    #[inline(always)]
    pub(super) fn offset(&self, view: &View, shift: Option<&Id>) -> usize {
        // SAFETY: a uniform node's place is its word.
        let shift = shift.map_or(0, |&id| unsafe { *self.place(id).start.cast::<u64>() } as usize);
        let moved: isize = self.origin.iter().zip(&view.strides).map(|(&index, &stride)| index as isize * stride).sum();
        (view.offset + shift).wrapping_add_signed(moved)
    }

    /// The bytes between the chunk's rows in the node's view, if that can serve as a place.
    #[inline(always)]
    fn row_stride(&self, id: Id, view: &View) -> Option<isize> {
        let node = &self.plan.nodes[id];
        let elements = match self.is_full {
            true => self.plan.homes[id].full_row_stride,
            false => self.plan.space.row_stride(self.extent, &view.strides, node.domain),
        };
        Some(elements? * node.size as isize)
    }

    /// Whether the node's readers stay before `end` when its rows start at `start`.
    #[inline(always)]
    pub(super) fn can_read_in_place(&self, id: Id, start: *const u8, row_stride: isize, end: *const u8) -> bool {
        let (node, home, space) = (&self.plan.nodes[id], &self.plan.homes[id], &self.plan.space);
        let (rows, columns) = self.size(node.domain);
        let lanes = vector_bytes(self.level) >> node.size.max(4).trailing_zeros();
        let run = if space.is_flat { rows * columns } else { columns };
        let mut beyond = if home.feeds_chains > 2 { overread(run, lanes) } else { 0 };
        if home.feeds_chains & 2 != 0 {
            beyond = beyond.max(overread(run, 2 * lanes));
        }
        if home.feeds_reduction && (columns < lanes || space.orientation == Orientation::Vertical) {
            beyond = beyond.max(columns.wrapping_neg() & (lanes - 1));
        }
        beyond == 0
            || start.addr() + (rows - 1) * row_stride.max(0) as usize + (columns + beyond) * node.size <= end.addr()
    }

    /// A copy along these axes of the chunk.
    #[inline(always)]
    pub(super) fn copier(&self, axes: std::ops::Range<usize>, size: usize, from: Side, to: Side) -> Copier {
        let mut copier = self.unarranged(axes, size, from, to);
        copier.arrange();
        copier
    }

    #[inline(always)]
    fn unarranged(&self, axes: std::ops::Range<usize>, size: usize, from: Side, to: Side) -> Copier {
        let mut copier = Copier::new(self.level, size);
        let (mut dense_from, mut dense_to) = (size as isize, size as isize);
        for axis in axes.rev() {
            let from = self.stride(from, axis, size, &mut dense_from);
            copier.add_outer(Axis { len: self.extent[axis], from, to: self.stride(to, axis, size, &mut dense_to) });
        }
        copier
    }

    /// Copies all the channels of the node's bundle between their operand and their slots.
    #[inline(never)]
    unsafe fn copy_bundle(&self, id: Id, view: &View, Bundle { channel, channels, spacing, .. }: Bundle) {
        let node = &self.plan.nodes[id];
        let is_store = matches!(node.op, Op::Store(_));
        let start = if is_store { self.output_start(id, view) } else { self.input_start(id, view).cast_mut() };
        let operand = (Side::View(view), start.wrapping_sub(channel * node.size), node.size as isize);
        let in_slot = Side::Place(node.domain, (self.columns * node.size) as isize);
        let slots = (in_slot, self.slot(id).wrapping_sub(channel * spacing), spacing as isize);
        let (from, to) = if is_store { (slots, operand) } else { (operand, slots) };
        let mut copier = self.unarranged(self.plan.space.axes(node.domain), node.size, from.0, to.0);
        copier.add_outer(Axis { len: channels, from: from.2, to: to.2 });
        copier.arrange();
        // SAFETY: each channel is a verified access of the kernel, and has a slot that nothing else uses.
        unsafe { copier.copy(from.1, to.1) }
    }

    /// In bytes, for the axes from the innermost out. `dense` is what a place's next stride would be.
    #[inline(always)]
    fn stride(&self, side: Side, axis: usize, size: usize, dense: &mut isize) -> isize {
        let space = &self.plan.space;
        match side {
            Side::View(view) => view.strides[axis] * size as isize,
            Side::Place(domain, _) if !space.axes(domain).contains(&axis) => 0,
            Side::Place(domain, row_stride) => {
                let stride = if domain == Domain::Element && axis + 1 == space.split { row_stride } else { *dense };
                *dense = stride * self.extent[axis] as isize;
                stride
            }
        }
    }

    /// Puts the node's place in its slot. Rows that are all alike are copied once, if chains allow it.
    ///
    /// # Safety
    /// The chunk's elements can be read from `start` through `from`.
    #[inline(never)]
    unsafe fn copy_to_slot(&self, id: Id, start: *const u8, from: Side) {
        let (node, space) = (&self.plan.nodes[id], &self.plan.space);
        let (mut place, mut axes) = (self.in_slot(id), space.axes(node.domain));
        let is_repeated = match from {
            Side::View(view) => view.strides[..space.split].iter().all(|&stride| stride == 0),
            Side::Place(domain, _) => domain == Domain::Uniform,
        };
        if is_repeated && node.domain == Domain::Element && !space.is_flat {
            axes.start = space.split;
            self.set_place(id, place.start, 0);
        }
        if self.plan.homes[id].is_row_scalar {
            (place, axes) = (self.set_place(id, place.start, node.size as isize), 0..space.split);
        }
        let copier = self.copier(axes, node.size, from, Side::Place(node.domain, place.row_stride));
        // SAFETY: the slot holds a chunk, and no value that is still to be read shares it.
        unsafe { copier.copy(start, place.start) }
    }

    #[inline(always)]
    fn input_start(&self, id: Id, view: &View) -> *const u8 {
        let node = &self.plan.nodes[id];
        self.inputs[view.operand].as_ptr().wrapping_add(self.offset(view, node.operands.first()) * node.size)
    }

    #[inline(always)]
    fn output_start(&self, id: Id, view: &View) -> *mut u8 {
        let node = &self.plan.nodes[id];
        self.outputs[view.operand].as_ptr().wrapping_add(self.offset(view, node.operands.get(1)) * node.size)
    }

    /// Puts the load's place in its input, and gives true, if it can be read there.
    #[inline(always)]
    fn load_in_place(&self, id: Id, view: &View) -> bool {
        let (start, end) = (self.input_start(id, view), self.inputs[view.operand].bytes().as_ptr_range().end);
        let stride = self.row_stride(id, view).filter(|&stride| self.can_read_in_place(id, start, stride, end));
        stride.map(|stride| self.set_place(id, start.cast_mut(), stride)).is_some()
    }

    #[inline(always)]
    pub(super) unsafe fn load(&self, id: Id, view: &View) {
        if let Some(bundle) = self.plan.homes[id].bundle {
            self.in_slot(id);
            if bundle.copies {
                // SAFETY: the chunk is inside the shape.
                unsafe { self.copy_bundle(id, view, bundle) }
            }
            return;
        }
        if self.load_in_place(id, view) {
            return;
        }
        let (node, start) = (&self.plan.nodes[id], self.input_start(id, view));
        match self.row_stride(id, view) {
            Some(_)
                if let (1, columns) = self.size(node.domain)
                    && columns * node.size < 64 =>
            {
                // Stale bytes after the row could be subnormal numbers, which some processors are slow on.
                let (slot, bytes) = (self.in_slot(id).start, columns * node.size);
                // SAFETY: the view is in bounds, and a slot has room for a tile.
                unsafe {
                    slot.cast::<[u8; 64]>().write([0; 64]);
                    with_piece!(bytes, Piece => copy_run::<Piece>(start, 1, slot, bytes));
                }
            }
            // SAFETY: the view is in bounds.
            _ => unsafe { self.copy_to_slot(id, start, Side::View(view)) },
        }
    }

    /// As [`Machine::load_in_place`].
    fn product_in_place(&self, id: Id) -> bool {
        let (Place { start, row_stride, .. }, end) = self.product;
        let is_dense = self.rows == 1 || row_stride == (self.columns * self.plan.nodes[id].size) as isize;
        let fits = (is_dense || !self.plan.space.is_flat) && self.can_read_in_place(id, start, row_stride, end);
        fits.then(|| self.set_place(id, start, row_stride)).is_some()
    }

    pub(super) unsafe fn load_product(&self, id: Id) {
        if !self.product_in_place(id) {
            let Place { start, row_stride, .. } = self.product.0;
            // SAFETY: an epilogue's chunk lies inside the block of the product that it was given.
            unsafe { self.copy_to_slot(id, start, Side::Place(Domain::Element, row_stride)) }
        }
    }

    #[inline(never)]
    pub(super) unsafe fn expand(&self, id: Id) {
        let operand = self.plan.nodes[id].operands[0];
        // SAFETY: the operand's place holds a value for each index of its domain.
        unsafe { self.copy_to_slot(id, self.place(operand).start, Side::Place(self.plan.nodes[operand].domain, 0)) }
    }

    /// Sets the place that a step is about to write. A store's is in its output, if the layout allows.
    #[inline(always)]
    pub fn claim(&self, id: Id) -> Place {
        match &self.plan.nodes[id].op {
            Op::Store(view)
                if self.plan.homes[id].bundle.is_none()
                    && let Some(stride) = self.row_stride(id, view) =>
            {
                self.set_place(id, self.output_start(id, view), stride)
            }
            Op::Fold(..) if self.plan.space.orientation == Orientation::Vertical => {
                self.set_place(id, self.slot(id), 0)
            }
            Op::Fold(..) => self.set_place(id, self.slot(id), VECTOR_BYTES as isize),
            // A halo would leave most rows astride cache lines.
            _ if self.plan.nodes[id].has_halo => {
                let row_stride = (self.columns * self.plan.nodes[id].size).next_multiple_of(VECTOR_BYTES);
                self.set_place(id, self.slot(id), row_stride as isize)
            }
            _ => self.in_slot(id),
        }
    }

    #[inline(always)]
    pub unsafe fn store(&self, id: Id, view: &View) {
        let home = &self.plan.homes[id];
        // SAFETY: the value's step has run on this chunk, whose indices no other thread stores to. So have those of a
        // bundle's other values, since its last member copies.
        unsafe {
            match home.bundle {
                Some(bundle) if bundle.copies => self.copy_bundle(id, view, bundle),
                None if !home.is_fed || self.place(id).start == self.slot(id) => self.copy_out(id, view),
                _ => {}
            }
        }
    }

    #[inline(never)]
    unsafe fn copy_out(&self, id: Id, view: &View) {
        let (plan, node) = (self.plan, &self.plan.nodes[id]);
        let source = if plan.homes[id].is_fed { id } else { node.operands[0] };
        let (start, from) = match &plan.nodes[source].op {
            Op::Load(loaded) if plan.homes[source].is_moved => (self.input_start(source, loaded), Side::View(loaded)),
            _ => {
                let place = self.place(source);
                (place.start.cast_const(), Side::Place(plan.nodes[source].domain, place.row_stride))
            }
        };
        let copier = self.copier(plan.space.axes(node.domain), node.size, from, Side::View(view));
        // SAFETY: verification keeps the views in bounds, and no output is an input.
        unsafe { copier.copy(start, self.output_start(id, view)) }
    }

    pub(super) unsafe fn position(&self, id: Id, view: &View) {
        let (node, space) = (&self.plan.nodes[id], &self.plan.space);
        let (start, mut axes) = (self.in_slot(id).start, space.axes(node.domain));
        if node.domain == Domain::Element
            && !space.is_flat
            && view.strides[..space.split].iter().all(|&stride| stride == 0)
        {
            axes.start = space.split;
            self.set_place(id, start, 0);
        }
        let (first, extent, strides) = (self.offset(view, None), &self.extent[axes.clone()], &view.strides[axes]);
        // SAFETY: the slot holds a chunk.
        dispatch_narrow!(self.level, _simd => unsafe {
            match node.size {
                4 => count::<u32>(start.cast(), first, extent, strides),
                _ => count::<u64>(start.cast(), first, extent, strides),
            }
        })
    }
}

/// Fills a dense box with its positions: a ramp, and then copies of what is there, moved on.
#[inline(always)]
unsafe fn count<T: Number>(target: *mut T, first: usize, extent: &[usize], strides: &[isize]) {
    let add = |position: T, steps: isize| position.binary(excubecl_ir::Binary::Add, T::from_word(steps as u64));
    let (mut filled, step) = (extent[extent.len() - 1], strides[strides.len() - 1]);
    let mut position = T::from_word(first as u64);
    // SAFETY: `filled` never passes the size of the box.
    unsafe {
        for at in 0..filled {
            *target.add(at) = position;
            position = add(position, step);
        }
        for (&len, &stride) in extent.iter().zip(strides).rev().skip(1) {
            let (total, mut shift) = (filled * len, stride);
            while filled < total {
                let (done, rest) = std::slice::from_raw_parts_mut(target, total).split_at_mut(filled);
                for (next, &position) in rest.iter_mut().zip(&*done) {
                    *next = add(position, shift);
                }
                (filled, shift) = ((2 * filled).min(total), 2 * shift);
            }
        }
    }
}
