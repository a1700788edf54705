//! Copies a plane of very short rows, such as pixels, by rearranging sixteen bytes at a time.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::u8x16;

use super::plane::Plane;
use crate::registers::is_sse2;

const WINDOW: usize = 16;
/// Fewer rows would not repay working out the pattern.
const MIN_ROWS: usize = 32;
/// The same, for rows that are quick to copy one by one because they are in order.
const MIN_PLAIN_ROWS: usize = 96;

/// Gives the rows that it has copied, which leave out those whose window would reach past either box. It may have
/// written anything to the rows after them.
#[inline(always)]
pub unsafe fn shuffle<S: Simd>(simd: S, plane: Plane, size: usize) -> Option<Range<usize>> {
    let Plane { rows, columns, .. } = plane;
    let (bytes, gap) = (columns.len * size, rows.from.unsigned_abs());
    let row_span = (columns.len - 1) * columns.from.unsigned_abs() + size;
    let is_dense = columns.to == size as isize && rows.to == bytes as isize;
    let least = if columns.from == size as isize { MIN_PLAIN_ROWS } else { MIN_ROWS };
    if const { is_sse2::<S>() } || !is_dense || bytes.max(row_span) > WINDOW || rows.len < least || gap == 0 {
        return None;
    }
    let together = (WINDOW / bytes).min(1 + (WINDOW - row_span) / gap);
    let lowest = ((together - 1) as isize * rows.from).min(0) + ((columns.len - 1) as isize * columns.from).min(0);
    let mut pattern = [0; WINDOW];
    for row in 0..together {
        for column in 0..columns.len {
            let start = (row as isize * rows.from + column as isize * columns.from - lowest) as usize;
            (0..size).for_each(|byte| pattern[row * bytes + column * size + byte] = (start + byte) as u8);
        }
    }
    // How many rows at the source's high end, and at the target's, a window takes in without copying them.
    let spare = (WINDOW - row_span - (together - 1) * gap).div_ceil(gap);
    let beyond = (WINDOW - together * bytes).div_ceil(bytes);
    let (first, end) = if rows.from < 0 { (spare, rows.len - beyond) } else { (0, rows.len - spare.max(beyond)) };
    let groups = end.checked_sub(first)? / together;
    let pattern = u8x16::load_array(simd, pattern);
    let (mut from, mut to) = plane.at(first, 0);
    for _ in 0..groups {
        // SAFETY: both windows lie between the first and last bytes of their boxes.
        unsafe {
            let window = from.offset(lowest).cast::<u8x16<S>>().read_unaligned();
            to.cast::<u8x16<S>>().write_unaligned(window.swizzle_dyn(pattern));
        }
        (from, to) = (from.wrapping_offset(together as isize * rows.from), to.wrapping_add(together * bytes));
    }
    Some(first..first + groups * together)
}
