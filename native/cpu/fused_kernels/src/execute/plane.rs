//! The two innermost axes of a copy, which each way of copying takes at once.

/// Strides are in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub len: usize,
    pub from: isize,
    pub to: isize,
}

/// Two axes and two addresses.
#[derive(Clone, Copy)]
pub struct Plane {
    pub from: *const u8,
    pub to: *mut u8,
    pub rows: Axis,
    pub columns: Axis,
}

impl Plane {
    #[inline(always)]
    pub fn at(&self, row: usize, column: usize) -> (*const u8, *mut u8) {
        let (row, column) = (row as isize, column as isize);
        let from = self.from.wrapping_offset(row * self.rows.from + column * self.columns.from);
        (from, self.to.wrapping_offset(row * self.rows.to + column * self.columns.to))
    }
}
