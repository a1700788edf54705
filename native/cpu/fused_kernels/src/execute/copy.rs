//! Copies a box of elements from one strided arrangement to another.
//!
//! Every load, store, broadcast and transposition that cannot be done in place comes here. Nothing outside
//! the box is written, and nothing is read before its first element or after its last.

use excubecl_host::dispatch_narrow;
use fearless_simd::Level;
use fearless_simd::prelude::*;
use smallvec::SmallVec;

use super::plane::{Axis, Plane};
use super::shuffle::shuffle;
use super::transpose::{Element, transpose};
#[cfg(target_arch = "x86_64")]
use super::{channels::Channels, permute::Permutation};

/// From here on the system's `memcpy` is quicker than a plain loop.
const LONG_RUN: usize = 2048;

/// glibc's `memcpy` is seven times slower on Zen 3 when the target is just past the source in its page, as in a shift.
#[inline(always)]
fn suits_memcpy(from: *const u8, to: *mut u8) -> bool {
    !(1..32).contains(&(to.addr().wrapping_sub(from.addr()) % 4096))
}

/// A copy that is ready to be made between any two addresses.
pub struct Copier {
    level: Level,
    size: usize,
    /// The axes around the plane.
    outer: SmallVec<[Axis; 6]>,
    rows: Axis,
    columns: Axis,
}

impl Copier {
    /// For one element of `size` bytes.
    #[inline(always)]
    pub fn new(level: Level, size: usize) -> Copier {
        let unit = Axis { len: 1, from: size as isize, to: size as isize };
        Copier { level, size, outer: SmallVec::new(), rows: unit, columns: unit }
    }

    #[inline(always)]
    pub fn add_outer(&mut self, axis: Axis) {
        let is_first = self.columns.len == 1;
        let inner = self.outer.last_mut().unwrap_or(&mut self.columns);
        if (axis.from, axis.to) == (inner.from * inner.len as isize, inner.to * inner.len as isize) {
            inner.len *= axis.len;
        } else if axis.len > 1 && is_first {
            *inner = axis;
        } else if axis.len > 1 {
            self.outer.push(axis);
        }
    }

    /// Chooses the plane, once all the axes are there: the target's innermost axis, and then the source's if
    /// that is another, or else the next, unless that would make the plane tiny.
    #[inline(always)]
    pub fn arrange(&mut self) {
        let (step, outer, columns) = (self.size as isize, &mut self.outer[..], &mut self.columns);
        for axis in outer.iter_mut() {
            if axis.to.abs() < columns.to.abs() {
                std::mem::swap(axis, columns);
            }
        }
        let mut partner = 0;
        for (at, axis) in outer.iter().enumerate() {
            if columns.from.abs() > step && axis.from == step {
                partner = at;
                break;
            } else if outer[partner].len * columns.len < 256 && axis.len > outer[partner].len {
                partner = at;
            }
        }
        if let Some(last) = outer.len().checked_sub(1) {
            outer.swap(partner, last);
            self.rows = outer[last];
            self.outer.truncate(last);
        }
    }

    /// The length in bytes, if it is one contiguous run on both sides.
    pub fn run_bytes(&self) -> Option<usize> {
        let step = self.size as isize;
        (self.rows.len == 1 && self.columns.from == step && self.columns.to == step)
            .then_some(self.columns.len * self.size)
    }

    /// # Safety
    /// Both boxes are in bounds and aligned to their elements, and they do not overlap.
    #[inline]
    pub unsafe fn copy(&self, from: *const u8, to: *mut u8) {
        // SAFETY: both ways touch only the boxes' elements, and a single run is the whole box.
        unsafe {
            match self.run_bytes() {
                Some(bytes) if bytes < LONG_RUN || suits_memcpy(from, to) => to.copy_from_nonoverlapping(from, bytes),
                _ => self.copy_planes(from, to),
            }
        }
    }

    #[inline(never)]
    unsafe fn copy_planes(&self, from: *const u8, to: *mut u8) {
        #[cfg(target_arch = "x86_64")]
        if let Some(channels) = Channels::new(self.level, self.rows, self.columns, self.size) {
            // SAFETY: the planes divide up the boxes.
            return each_plane(&self.outer, from, to, &|from, to| unsafe { channels.copy(from, to) });
        }
        #[cfg(target_arch = "x86_64")]
        if let Some(permutation) = self.permutation() {
            // SAFETY: the planes divide up the boxes, and AVX-512 as a level includes its byte permutes.
            return each_plane(&self.outer, from, to, &|from, to| unsafe { permutation.copy(from, to) });
        }
        each_plane(&self.outer, from, to, &|from, to| {
            let plane = Plane { from, to, rows: self.rows, columns: self.columns };
            // SAFETY: the planes divide up the boxes, and each arm moves elements of their size.
            unsafe {
                match self.size {
                    1 => dispatch_narrow!(self.level, simd => plane.copy::<_, u8>(simd)),
                    2 => dispatch_narrow!(self.level, simd => plane.copy::<_, u16>(simd)),
                    4 => dispatch_narrow!(self.level, simd => plane.copy::<_, u32>(simd)),
                    _ => dispatch_narrow!(self.level, simd => plane.copy::<_, u64>(simd)),
                }
            }
        });
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn permutation(&self) -> Option<Permutation> {
        let Copier { rows, columns, .. } = *self;
        if !matches!(self.level, Level::Avx512(_)) || repeats_one_row(rows, columns, self.size) {
            return None;
        }
        let planes = self.outer.iter().map(|axis| axis.len).product();
        match self.size {
            1 => Permutation::new::<1>(rows, columns, planes),
            2 => Permutation::new::<2>(rows, columns, planes),
            4 => Permutation::new::<4>(rows, columns, planes),
            _ => Permutation::new::<8>(rows, columns, planes),
        }
    }
}

/// Recurses once for each axis, and a kernel has fewer than 57.
fn each_plane(outer: &[Axis], from: *const u8, to: *mut u8, copy: &impl Fn(*const u8, *mut u8)) {
    let Some((axis, inner)) = outer.split_last() else { return copy(from, to) };
    for at in 0..axis.len as isize {
        each_plane(inner, from.wrapping_offset(at * axis.from), to.wrapping_offset(at * axis.to), copy);
    }
}

/// Whether the plane fills a dense target with copies of one dense row.
#[inline(always)]
fn repeats_one_row(rows: Axis, columns: Axis, size: usize) -> bool {
    let step = size as isize;
    (columns.from, columns.to, rows.from, rows.to) == (step, step, 0, columns.len as isize * step)
}

/// Evaluates `$body` with `$Piece` as the largest type of up to 32 bytes that fits a run of `$bytes`.
macro_rules! with_piece {
    ($bytes:expr, $Piece:ident => $body:expr) => {
        with_piece!($bytes, $Piece, $body, 32.. => [u64; 4], 16.. => [u64; 2], 8.. => u64, 4.. => u32, 2.. => u16, _ => u8)
    };
    ($bytes:expr, $Piece:ident, $body:expr, $($range:pat => $type:ty),*) => {
        match $bytes {
            $($range => {
                type $Piece = $type;
                $body
            })*
        }
    };
}
pub(crate) use with_piece;

/// Copies a run of at least one piece. The last piece overlaps the one before. With `moves` at 0, every piece
/// is the first.
#[inline(always)]
pub unsafe fn copy_run<Piece>(from: *const u8, moves: usize, to: *mut u8, bytes: usize) {
    let last = bytes - size_of::<Piece>();
    // SAFETY: no piece starts after `last`.
    let copy = |at: usize| unsafe {
        to.add(at).cast::<Piece>().write_unaligned(from.add(at * moves).cast::<Piece>().read_unaligned())
    };
    copy(0);
    if size_of::<Piece>() == 32 {
        if moves == 1 && bytes >= LONG_RUN && suits_memcpy(from, to) {
            // SAFETY: both runs are `bytes` long, and lie in boxes that do not overlap.
            return unsafe { to.copy_from_nonoverlapping(from, bytes) };
        }
        let mut at = 32;
        while at < last {
            // The `min` does nothing, except keep the compiler from making the loop a call.
            copy(at.min(last));
            copy((at + 32).min(last));
            at += 64;
        }
    }
    copy(last);
}

impl Plane {
    #[inline(always)]
    unsafe fn copy<S: Simd, T: Element>(self, simd: S) {
        let (step, bytes) = (size_of::<T>() as isize, self.columns.len * size_of::<T>());
        let Plane { rows, columns, .. } = self;
        // SAFETY: each way covers the same plane.
        unsafe {
            if columns.to != step {
                self.strided::<T>();
            } else if repeats_one_row(rows, columns, size_of::<T>()) {
                self.repeat(bytes);
            } else if let Some(done) = shuffle(simd, self, size_of::<T>()) {
                for rest in [0..done.start, done.end..rows.len] {
                    let (from, to) = self.at(rest.start, 0);
                    Plane { from, to, rows: Axis { len: rest.len(), ..rows }, columns }.one_by_one::<T>();
                }
            } else if columns.from == step {
                with_piece!(bytes, Piece => for row in 0..rows.len {
                    let (from, to) = self.at(row, 0);
                    copy_run::<Piece>(from, 1, to, bytes);
                });
            } else if columns.from == 0 {
                with_piece!(bytes, Piece => for row in 0..rows.len {
                    let (from, to) = self.at(row, 0);
                    let pattern = [from.cast::<T>().read(); 32];
                    copy_run::<Piece>(pattern.as_ptr().cast(), 0, to, bytes);
                });
            } else if rows.from != step || rows.len == 1 || !transpose::<S, T>(simd, self) {
                self.strided::<T>();
            }
        }
    }

    /// Fills a dense plane with one row, doubling what is there.
    unsafe fn repeat(self, bytes: usize) {
        let (total, mut filled) = (bytes * self.rows.len, bytes);
        // SAFETY: each copy is from the part that is filled to the part that is not.
        unsafe {
            self.to.copy_from_nonoverlapping(self.from, bytes);
            while filled < total {
                self.to.add(filled).copy_from_nonoverlapping(self.to, filled.min(total - filled));
                filled *= 2;
            }
        }
    }

    /// Gives the strides that can be vectorised loops of their own.
    #[inline(always)]
    unsafe fn strided<T: Element>(mut self) {
        if self.columns.len < 8 && self.rows.len > self.columns.len {
            std::mem::swap(&mut self.rows, &mut self.columns);
        }
        let (step, len) = (size_of::<T>() as isize, self.columns.len);
        // SAFETY: every arm is the same plane.
        unsafe {
            match (self.columns.from / step, self.columns.to / step) {
                (-1, 1) => Plane { columns: Axis { len, from: -step, to: step }, ..self }.one_by_one::<T>(),
                (2, 1) => Plane { columns: Axis { len, from: 2 * step, to: step }, ..self }.one_by_one::<T>(),
                (3, 1) => Plane { columns: Axis { len, from: 3 * step, to: step }, ..self }.one_by_one::<T>(),
                (4, 1) => Plane { columns: Axis { len, from: 4 * step, to: step }, ..self }.one_by_one::<T>(),
                _ => self.one_by_one::<T>(),
            }
        }
    }

    #[inline(always)]
    unsafe fn one_by_one<T: Element>(self) {
        for row in 0..self.rows.len {
            let (from, to) = self.at(row, 0);
            for column in 0..self.columns.len as isize {
                // SAFETY: the element is in the plane.
                unsafe {
                    *to.offset(column * self.columns.to).cast::<T>() =
                        *from.offset(column * self.columns.from).cast::<T>()
                }
            }
        }
    }
}
