//! Copies a plane of short rows, such as pixels, several rows at a time with AVX-512.
//!
//! Its loads and stores are masked, so unlike [`super::shuffle`] it can leave gaps in the target, and needs no margins.

use std::arch::x86_64::{_mm512_loadu_epi8, _mm512_mask_storeu_epi8, _mm512_maskz_loadu_epi8, _mm512_permutexvar_epi8};

use super::plane::Plane;

const WINDOW: usize = 64;
/// Fewer windows would not repay working out the pattern.
const MIN_WINDOWS: usize = 8;
/// Fewer elements to a window are moved as quickly one by one.
const MIN_ELEMENTS: usize = 4;

/// Gives false, having done nothing, if too little of the plane fits a window.
///
/// # Safety
/// The plane's elements, of `SIZE` bytes, are in bounds on both sides, and the two sides do not overlap.
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
pub unsafe fn permute<const SIZE: usize>(plane: Plane) -> bool {
    let Plane { mut rows, mut columns, .. } = plane;
    if rows.len == 1 && columns.to != SIZE as isize {
        // One channel on its way between the others.
        std::mem::swap(&mut rows, &mut columns);
    }
    let rows_in_window = |row_stride: isize, column_stride: isize| {
        let room = WINDOW.checked_sub((columns.len - 1) * column_stride.unsigned_abs() + SIZE)?;
        Some(1 + room / row_stride.unsigned_abs().max(1))
    };
    let (Some(read), Some(written)) = (rows_in_window(rows.from, columns.from), rows_in_window(rows.to, columns.to))
    else {
        return false;
    };
    let together = read.min(written);
    if together < 2 || together * columns.len < MIN_ELEMENTS || rows.len < MIN_WINDOWS * together {
        return false;
    }

    let lowest = |row_stride: isize, column_stride: isize| {
        ((together - 1) as isize * row_stride).min(0) + ((columns.len - 1) as isize * column_stride).min(0)
    };
    let (lowest_from, lowest_to) = (lowest(rows.from, columns.from), lowest(rows.to, columns.to));
    let (mut pattern, mut read_mask, mut write_mask) = ([0i8; WINDOW], 0u64, 0u64);
    for row in 0..together as isize {
        for column in 0..columns.len as isize {
            let from = (row * rows.from + column * columns.from - lowest_from) as usize;
            let to = (row * rows.to + column * columns.to - lowest_to) as usize;
            pattern[to..to + SIZE].copy_from_slice(&std::array::from_fn::<_, SIZE, _>(|byte| (from + byte) as i8));
            read_mask |= ((1 << SIZE) - 1) << from;
            write_mask |= ((1 << SIZE) - 1) << to;
        }
    }
    // SAFETY: the pattern is a whole vector.
    let pattern = unsafe { _mm512_loadu_epi8(pattern.as_ptr()) };
    let copy_window = |row: usize| {
        let from = plane.from.wrapping_offset(row as isize * rows.from + lowest_from);
        let to = plane.to.wrapping_offset(row as isize * rows.to + lowest_to);
        // SAFETY: the masks name only the elements of `together` rows from this one on, which are in the plane.
        unsafe {
            let window = _mm512_maskz_loadu_epi8(read_mask, from.cast());
            _mm512_mask_storeu_epi8(to.cast(), write_mask, _mm512_permutexvar_epi8(pattern, window));
        }
    };
    // The last window overlaps the one before.
    let (mut row, last) = (0, rows.len - together);
    while row < last {
        copy_window(row);
        row += together;
    }
    copy_window(last);
    true
}
