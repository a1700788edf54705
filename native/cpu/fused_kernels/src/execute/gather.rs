//! The step that loads from offsets: an element, a row or a run along the last axis from each.

use std::ops::Range;

use excubecl_host::{CACHE_LINE, dispatch_narrow, prefetch};

use super::access::Side;
use super::copy::{copy_run, with_piece};
use super::machine::Machine;
use super::uniform::read;
use crate::plan::node::{Domain, Id, View};
use crate::scalar::Number;

/// How far ahead a gather of runs fetches. Eight short runs take about as long as a miss in L2.
const RUNS_AHEAD: usize = 8;

/// Evenly spaced offsets, and where what each names goes. Steps are in bytes.
#[derive(Clone, Copy)]
struct Runs {
    source: *const u8,
    size: usize,
    offsets: *const u8,
    offset_step: usize,
    is_wide: bool,
    target: *mut u8,
    target_step: isize,
    count: usize,
}

impl Runs {
    #[inline(always)]
    unsafe fn ends(&self, run: usize) -> (*const u8, *mut u8) {
        // SAFETY: `run` is below `count`, and there is an offset for each run.
        let offset = unsafe {
            let at = self.offsets.add(run * self.offset_step);
            if self.is_wide { *at.cast::<u64>() as usize } else { *at.cast::<u32>() as usize }
        };
        (self.source.wrapping_add(offset * self.size), self.target.wrapping_offset(run as isize * self.target_step))
    }
}

impl Machine<'_> {
    pub(super) unsafe fn gather(&self, id: Id, view: &View) {
        let (plan, node) = (self.plan, &self.plan.nodes[id]);
        let (index, size) = (&plan.nodes[node.operands[0]], node.size);
        let source = self.inputs[view.operand].as_ptr().wrapping_add(self.offset(view, None).wrapping_mul(size));
        let (offsets, place) = (self.place(node.operands[0]), self.claim(plan.homes[id].owner));
        let (rows, columns) = self.size(node.domain);
        let end = self.inputs[view.operand].bytes().as_ptr_range().end;
        let one_per_row = Runs {
            source,
            size,
            offsets: offsets.start,
            offset_step: offsets.row_stride as usize,
            is_wide: index.size == 8,
            target: place.start,
            target_step: place.row_stride,
            count: rows,
        };
        // SAFETY: the offsets are clamped, so verification bounds them, and the places hold the chunk.
        unsafe {
            if index.domain != node.domain {
                let axes = plan.space.split..self.extent.len();
                let copier = self.copier(axes, size, Side::View(view), Side::Place(Domain::Element, 0));
                return match copier.run_bytes() {
                    Some(_)
                        if rows == 1
                            && plan.homes[id].owner == id
                            && self.can_read_in_place(id, one_per_row.ends(0).0, 0, end) =>
                    {
                        self.set_place(id, one_per_row.ends(0).0.cast_mut(), place.row_stride);
                    }
                    Some(bytes) => self.copy_runs(one_per_row, bytes),
                    None => (0..rows).map(|row| one_per_row.ends(row)).for_each(|(from, to)| copier.copy(from, to)),
                };
            }
            let len = if view.strides.last() == Some(&1) { self.extent[self.extent.len() - 1] } else { 1 };
            if len > 1 && len == columns {
                return self.copy_runs(one_per_row, len * size);
            }
            let (rows, columns) = if plan.space.is_flat { (1, rows * columns) } else { (rows, columns) };
            let pick = match index.size {
                4 => [pick::<u32, u8>, pick::<u32, u16>, pick::<u32, u32>, pick::<u32, u64>],
                _ => [pick::<u64, u8>, pick::<u64, u16>, pick::<u64, u32>, pick::<u64, u64>],
            }[size.ilog2() as usize];
            for row in 0..rows as isize {
                let offsets = offsets.start.offset(row * offsets.row_stride);
                let target = place.start.offset(row * place.row_stride);
                if len == 1 {
                    let of_row = node.operands.get(1).map(|&id| self.place(id));
                    let shift = of_row.map_or(0, |place| read(place.start.offset(row * place.row_stride), index.size));
                    let source = source.wrapping_add(shift as usize * size);
                    let done =
                        if index.size == 4 { self.gather_near(source..end, size, offsets, target, columns) } else { 0 };
                    pick(source, offsets.add(done * index.size), target.add(done * size), columns - done);
                } else {
                    let (offset_step, target_step, count) = (len * index.size, (len * size) as isize, columns / len);
                    self.copy_runs(
                        Runs { offsets, offset_step, target, target_step, count, ..one_per_row },
                        len * size,
                    );
                }
            }
        }
    }

    /// Gathers the first elements of a row by permuting vectors, if the processor can, and says how many.
    #[inline(always)]
    #[allow(unused_variables, reason = "only x86 does")]
    unsafe fn gather_near(
        &self,
        source: Range<*const u8>,
        size: usize,
        offsets: *const u8,
        target: *mut u8,
        len: usize,
    ) -> usize {
        #[cfg(target_arch = "x86_64")]
        if let fearless_simd::Level::Avx512(_) = self.level {
            let available = (source.end.addr() - source.start.addr()) >> size.trailing_zeros();
            let row = super::window::Row { source: source.start, available, offsets: offsets.cast(), target, len };
            // SAFETY: the offsets are clamped, so that each names an element of the input from `source` on.
            return unsafe { row.gather_near(size) };
        }
        0
    }

    #[inline(never)]
    unsafe fn copy_runs(&self, runs: Runs, bytes: usize) {
        // SAFETY: each offset was clamped so that its run is in the source, and the target has room for all runs.
        dispatch_narrow!(self.level, _simd => with_piece!(bytes, Piece => unsafe {
            // As captured references, these would be read again after every store.
            let (runs, bytes) = (runs, bytes);
            for run in 0..runs.count {
                // The processor cannot guess where the next runs start. It runs far enough ahead on tiny ones.
                if size_of::<Piece>() >= 16 {
                    let later = runs.ends((run + RUNS_AHEAD).min(runs.count - 1)).0;
                    prefetch(later);
                    prefetch(later.wrapping_add(bytes.min(2 * CACHE_LINE) - 1));
                }
                let (from, to) = runs.ends(run);
                copy_run::<Piece>(from, 1, to, bytes);
            }
        }))
    }
}

unsafe fn pick<Offset: Number, T: Copy>(source: *const u8, offsets: *const u8, target: *mut u8, len: usize) {
    for at in 0..len {
        // SAFETY: the offsets and the target are `len` long, and each offset was clamped to the source.
        unsafe {
            *target.cast::<T>().add(at) =
                *source.cast::<T>().add((*offsets.cast::<Offset>().add(at)).to_word() as usize)
        }
    }
}
