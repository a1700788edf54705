//! Copies planes of short rows, such as pixels, several rows at a time with AVX-512.
//!
//! Its loads and stores are masked, so unlike [`super::shuffle`] it can leave gaps in the target, and needs no margins.

use std::arch::x86_64::{_mm512_loadu_epi8, _mm512_mask_storeu_epi8, _mm512_maskz_loadu_epi8, _mm512_permutexvar_epi8};

use excubecl_host::prefetch;

use super::plane::Axis;

const WINDOW: usize = 64;
/// Fewer windows would not repay working out the pattern.
const MIN_WINDOWS: usize = 8;
/// Fewer elements to a window are moved as quickly one by one.
const MIN_ELEMENTS: usize = 4;
/// A chunk's copy is over before the processor has noticed the stream, so it fetches this far ahead itself.
const WINDOWS_AHEAD: isize = 16;

/// How a window of the source becomes a window of the target.
pub struct Permutation {
    rows: Axis,
    /// The rows in a window.
    together: usize,
    /// For each byte of the target's window, the byte of the source's that it takes.
    pattern: [i8; WINDOW],
    source: Window,
    target: Window,
}

struct Window {
    /// In bytes from its first row's first element.
    start: isize,
    /// A bit for each byte that belongs to one of its elements.
    mask: u64,
}

impl Permutation {
    /// For so many planes of elements of `SIZE` bytes, unless too little of one fits a window.
    #[inline]
    pub fn new<const SIZE: usize>(mut rows: Axis, mut columns: Axis, planes: usize) -> Option<Permutation> {
        if rows.len == 1 && columns.to != SIZE as isize {
            // One channel on its way between the others.
            std::mem::swap(&mut rows, &mut columns);
        }
        let rows_in_window = |row_stride: isize, column_stride: isize| {
            let room = WINDOW.checked_sub((columns.len - 1) * column_stride.unsigned_abs() + SIZE)?;
            Some(1 + room / row_stride.unsigned_abs().max(1))
        };
        let together = rows_in_window(rows.from, columns.from)?.min(rows_in_window(rows.to, columns.to)?).min(rows.len);
        if together < 2 || together * columns.len < MIN_ELEMENTS || planes * rows.len < MIN_WINDOWS * together {
            return None;
        }

        let window = |row_stride: isize, column_stride: isize| {
            let (last_row, last_column) = ((together - 1) as isize, (columns.len - 1) as isize);
            Window { start: (last_row * row_stride).min(0) + (last_column * column_stride).min(0), mask: 0 }
        };
        let (mut source, mut target) = (window(rows.from, columns.from), window(rows.to, columns.to));
        let mut pattern = [0; WINDOW];
        for row in 0..together as isize {
            for column in 0..columns.len as isize {
                let from = (row * rows.from + column * columns.from - source.start) as usize;
                let to = (row * rows.to + column * columns.to - target.start) as usize;
                pattern[to..to + SIZE].copy_from_slice(&std::array::from_fn::<_, SIZE, _>(|byte| (from + byte) as i8));
                source.mask |= ((1 << SIZE) - 1) << from;
                target.mask |= ((1 << SIZE) - 1) << to;
            }
        }
        Some(Permutation { rows, together, pattern, source, target })
    }

    /// # Safety
    /// The plane that starts at these addresses is in bounds on both sides, and the two sides do not overlap.
    #[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
    pub unsafe fn copy(&self, from: *const u8, to: *mut u8) {
        let Permutation { rows, together, .. } = *self;
        let (from, to) = (from.wrapping_offset(self.source.start), to.wrapping_offset(self.target.start));
        let (read, written) = (self.source.mask, self.target.mask);
        // SAFETY: the pattern is a whole vector.
        let pattern = unsafe { _mm512_loadu_epi8(self.pattern.as_ptr()) };
        let copy_window = |row: usize| {
            let (from, to) =
                (from.wrapping_offset(row as isize * rows.from), to.wrapping_offset(row as isize * rows.to));
            prefetch(from.wrapping_offset(WINDOWS_AHEAD * together as isize * rows.from));
            // SAFETY: the masks name only the elements of `together` rows from this one on, which are in the plane.
            unsafe {
                let window = _mm512_maskz_loadu_epi8(read, from.cast());
                _mm512_mask_storeu_epi8(to.cast(), written, _mm512_permutexvar_epi8(pattern, window));
            }
        };
        // The last window overlaps the one before.
        let (mut row, last) = (0, rows.len - together);
        while row < last {
            copy_window(row);
            row += together;
        }
        copy_window(last);
    }
}
