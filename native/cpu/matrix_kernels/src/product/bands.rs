//! Skips the zeros of a banded matrix, which is how libraries resize images and filter spectra.
//!
//! A few neighbouring lines of such a matrix have all their other values in a short span of the depth. The terms
//! outside it are zero if the other operand is finite, so that is checked too. A dense matrix is told by its first
//! line.

use std::ops::Range;

use excubecl_host::{Input, dispatch};
use fearless_simd::Level;

use super::summer::Piece;
use super::{Factors, Method};
use crate::operand::Operand;
use crate::tile::TILE_ROWS;
use crate::vector::{Real, Widths};

/// With fewer lines on either side, or a shorter depth, looking takes about as long as the product.
const MIN_SIZE: usize = 64;
/// Rows that share a span. Fewer would each have to find the other operand's panels again.
const GROUP_ROWS: usize = 4 * TILE_ROWS;
const MAX_GROUPS: usize = 64;
/// Zeros are passed this many at a time.
const STRETCH: usize = 32;

pub struct Bands {
    is_left: bool,
    /// How many lines each group has. It does not depend on how the product is shared out, so neither do the sums.
    group_len: usize,
    spans: [Range<usize>; MAX_GROUPS],
}

impl Bands {
    /// Gives them if either operand's would save half of the work.
    #[inline]
    pub fn find<T: Real>(factors: &Factors, level: Level, inputs: [&Input; 2]) -> Option<Bands> {
        let Factors { left, right, method, lane, .. } = factors;
        let is_large = [left.lines.len, right.lines.len, left.depth.len].iter().all(|&len| len >= MIN_SIZE);
        let is_plain = *method == Method::Tiles && [lane.dtype(), left.dtype, right.dtype] == [T::DTYPE; 3];
        (is_large && is_plain && left.batch.len == 1).then_some(())?;
        let (operands, units) = ([left, right], [GROUP_ROWS, Widths::of::<T>(level).panel]);
        (0..2).find_map(|side| {
            let [own, other] = [side, 1 - side].map(|at| elements::<T>(operands[at], inputs[at]));
            let bands = Bands::of(operands[side], own?, side == 0, units[side], level)?;
            are_finite(other?, level).then_some(bands)
        })
    }

    fn of<T: Real>(operand: &Operand, elements: &[T], is_left: bool, unit: usize, level: Level) -> Option<Bands> {
        let Operand { lines, depth, .. } = operand;
        let [outer, inner] = if depth.stride == 1 { [lines, depth] } else { [depth, lines] };
        inner.is_contiguous(&(0..inner.len)).then_some(())?;
        let group_len = lines.len.div_ceil(MAX_GROUPS).next_multiple_of(unit);
        let mut spans = [const { 0..0 }; MAX_GROUPS];
        let first = operand.reach()?.start as isize;
        for at in 0..outer.len {
            let run = &elements[(operand.offset as isize + outer.offset(at) - first) as usize..][..inner.len];
            let filled = Some(trimmed(run, level)).filter(|filled| filled.len() <= run.len() / 2)?;
            let (own_lines, steps) = if depth.stride == 1 { (at..at + 1, filled) } else { (filled, at..at + 1) };
            if !own_lines.is_empty() && !steps.is_empty() {
                for span in &mut spans[own_lines.start / group_len..own_lines.end.div_ceil(group_len)] {
                    let start = if span.end == 0 { steps.start } else { span.start.min(steps.start) };
                    *span = start..span.end.max(steps.end);
                }
            }
        }
        let kept: usize = spans.iter().map(Range::len).sum();
        (kept <= lines.len.div_ceil(group_len) * depth.len / 2).then_some(Bands { is_left, group_len, spans })
    }

    /// The parts of a piece, in order, each with only the depth that matters to it. That is never empty.
    pub fn parts(&self, piece: &Piece) -> impl Iterator<Item = Piece> {
        let lines = if self.is_left { &piece.rows } else { &piece.columns };
        (lines.start / self.group_len..lines.end.div_ceil(self.group_len)).map(move |group| {
            let own = lines.start.max(group * self.group_len)..lines.end.min((group + 1) * self.group_len);
            let start = self.spans[group].start.clamp(piece.depth.start, piece.depth.end - 1);
            let depth = start..self.spans[group].end.clamp(start + 1, piece.depth.end);
            let (rows, columns) = if self.is_left { (own, piece.columns.clone()) } else { (piece.rows.clone(), own) };
            Piece { batch: piece.batch, rows, columns, depth }
        })
    }
}

/// From the operand's first element to its last, unless it is a small part of those.
fn elements<'a, T: Real>(operand: &Operand, input: &Input<'a>) -> Option<&'a [T]> {
    let reach = operand.reach()?;
    // SAFETY: an input is aligned to its elements, and any bits are a float.
    Some(&unsafe { input.bytes().align_to::<T>() }.1[reach])
}

/// A range outside which there are only zeros.
fn trimmed<T: Real>(run: &[T], level: Level) -> Range<usize> {
    let is_filled = |value: &T| *value != T::default();
    dispatch!(level, _simd => {
        let has_any = |stretch: &[T; STRETCH]| stretch.iter().fold(false, |any, value| any | is_filled(value));
        let before = run.as_chunks().0.iter().take_while(|stretch| !has_any(stretch)).count() * STRETCH;
        let Some(start) = run[before..].iter().position(is_filled).map(|at| before + at) else { return 0..0 };
        let after = run.as_rchunks().1.iter().rev().take_while(|stretch| !has_any(stretch)).count() * STRETCH;
        start..run[..run.len() - after].iter().rposition(is_filled).map_or(start, |last| last + 1)
    })
}

fn are_finite<T: Real>(values: &[T], level: Level) -> bool {
    dispatch!(level, _simd => values.iter().fold(true, |all, &value| all & (value * T::default() == T::default())))
}
