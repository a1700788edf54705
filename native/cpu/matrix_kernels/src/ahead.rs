//! Memory that the micro-kernel fetches while it multiplies, so that the next block of an operand is in cache.

use crate::vector::{CACHE_LINE, Real, Widths};

/// A grid of pieces, each as long as a row of a panel. Each tile takes a stretch of one column of it.
#[derive(Clone, Copy)]
pub struct Ahead {
    start: *const u8,
    rows: usize,
    columns: usize,
    /// In bytes, from one row to the next, and from one column to the next.
    steps: [isize; 2],
    /// How many rows a tile takes.
    share: usize,
    /// The column that the next tile takes.
    column: usize,
}

/// `count` pieces, `step` bytes apart.
pub struct Pieces {
    pub start: *const u8,
    pub step: isize,
    pub count: usize,
}

impl Ahead {
    pub const NOTHING: Ahead = Ahead::grid(std::ptr::null(), 0, 0, [0; 2]);

    /// The steps are in bytes.
    pub const fn grid(start: *const u8, rows: usize, columns: usize, steps: [isize; 2]) -> Ahead {
        Ahead { start, rows, columns, steps, share: 0, column: 0 }
    }

    /// `count` runs of `len` bytes, `step` bytes apart.
    pub fn runs<T: Real>(widths: Widths, start: *const u8, count: usize, step: isize, len: usize) -> Ahead {
        let piece = (widths.panel * size_of::<T>()).max(CACHE_LINE);
        if step == len as isize {
            return Ahead::grid(start, (count * len).div_ceil(piece), 1, [piece as isize, 0]);
        }
        Ahead::grid(start, count, (start.addr() % CACHE_LINE + len).div_ceil(piece), [step, piece as isize])
    }

    /// Spreads it evenly over this many tiles, each of which can fetch at most `limit` pieces.
    #[inline]
    pub fn spread(&mut self, tiles: impl FnOnce() -> usize, limit: usize) {
        if self.rows > 0 {
            self.share = self.rows.div_ceil((tiles() / self.columns).max(1)).min(limit);
        }
    }

    /// The next tile's share.
    #[inline(always)]
    pub fn take(&mut self) -> Pieces {
        let ([down, across], count) = (self.steps, self.share.min(self.rows));
        let start = self.start.wrapping_offset(self.column as isize * across);
        self.column += 1;
        if self.column == self.columns {
            (self.start, self.rows, self.column) =
                (self.start.wrapping_offset(count as isize * down), self.rows - count, 0);
        }
        Pieces { start, step: down, count }
    }
}
