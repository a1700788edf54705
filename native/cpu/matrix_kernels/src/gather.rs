//! Copies a block of an operand of any type and layout into panels, casting it on the way.

use fearless_simd::Level;
use fearless_simd::prelude::*;

use excubecl_ir::DType;

use crate::stored::{Loop, Stored, is_readable};
use crate::tile::{Lines, Panels};
use crate::vector::{MAX_LANES, Real, Vector, Widths, panel_vectors, store};

/// A matrix whose element `(i, j)` is `rows[i] + columns[j]` elements past `start`.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub start: *const u8,
    pub dtype: DType,
    pub rows: &'a [isize],
    pub columns: &'a [isize],
}

impl<'a, T: Real> From<Lines<'a, T>> for Source<'a> {
    fn from(Lines { start, lines, depth }: Lines<'a, T>) -> Self {
        Source { start: start.cast(), dtype: T::DTYPE, rows: lines, columns: depth }
    }
}

/// Fills `to` with `source`. The lanes past the last column get zeros.
///
/// # Safety
/// Every element of `source` can be read, and `to` has room for them in whole vectors.
pub unsafe fn gather<T: Real>(level: Level, widths: Widths, source: Source, to: Panels<T>) {
    use DType::*;
    // SAFETY: each arm reads the source as the type that it is stored as.
    unsafe {
        match source.dtype {
            dtype if is_readable(dtype, T::DTYPE) => T::run_loop(level, dtype, &ByVectors(source, to)),
            S8 | S4 | S2 => by_elements(source, to, widths, |x: i8| x.into()),
            U8 | U4 | U2 => by_elements(source, to, widths, |x: u8| x.into()),
            S16 => by_elements(source, to, widths, |x: i16| x.into()),
            U16 => by_elements(source, to, widths, |x: u16| x.into()),
            S32 => by_elements(source, to, widths, |x: i32| x.into()),
            U32 => by_elements(source, to, widths, |x: u32| x.into()),
            S64 => by_elements(source, to, widths, |x: i64| x as f64),
            U64 => by_elements(source, to, widths, |x: u64| x as f64),
            F32 => by_elements(source, to, widths, |x: f32| x.into()),
            F64 => by_elements(source, to, widths, |x: f64| x),
            F16 | BF16 => by_elements(source, to, widths, |x: u16| source.dtype.decode(x.into()).into()),
            F8E5M2 | F8E4M3 => by_elements(source, to, widths, |x: u8| source.dtype.decode(x.into()).into()),
        }
    }
}

unsafe fn by_elements<T: Real, E: Copy>(source: Source, to: Panels<T>, widths: Widths, value: impl Fn(E) -> f64) {
    let are_neighbours = is_run(source.columns, source.columns.len());
    for (row, &offset) in source.rows.iter().enumerate() {
        for (panel, columns) in source.columns.chunks(widths.panel).enumerate() {
            let (from, to) = (source.start.cast::<E>().wrapping_offset(offset), to.skip(row, panel).start);
            // SAFETY: these are elements of the source, and their places in a panel, which is other memory.
            unsafe {
                let lanes = std::slice::from_raw_parts_mut(to, columns.len()).iter_mut();
                if are_neighbours {
                    // This loop vectorises.
                    let run = std::slice::from_raw_parts(from.wrapping_offset(columns[0]), columns.len());
                    lanes.zip(run).for_each(|(lane, &element)| *lane = T::from_f64(value(element)));
                } else {
                    lanes.zip(columns).for_each(|(lane, &at)| *lane = T::from_f64(value(*from.wrapping_offset(at))));
                }
                (columns.len()..widths.padded(columns.len())).for_each(|lane| *to.add(lane) = T::default());
            }
        }
    }
}

/// Whether the offsets are `len` neighbours.
#[inline(always)]
pub fn is_run(offsets: &[isize], len: usize) -> bool {
    offsets.len() == len && (0..len).fold(0, |differs, at| differs | (offsets[at] - at as isize) ^ offsets[0]) == 0
}

/// Goes through square blocks, along whichever axis is closer together in memory.
struct ByVectors<'a, T>(Source<'a>, Panels<T>);

impl<T: Real> Loop<T> for ByVectors<'_, T> {
    #[inline(always)]
    unsafe fn run<S: Simd, E: Stored<T>>(&self, simd: S) {
        let ByVectors(source, mut to) = *self;
        let lanes = Vector::<S, T>::LEN;
        let Source { rows, mut columns, .. } = source;
        let panel_len = panel_vectors::<S>() * lanes;
        if columns.len() >= panel_len && is_run(columns, columns.len()) {
            let (from, panels) = (source.start.cast::<E>().wrapping_offset(columns[0]), columns.len() / panel_len);
            // SAFETY: the columns are neighbours, and fill this many panels.
            unsafe { copy_panels::<S, T, E>(simd, from, rows, panels, to) };
            (columns, to) = (&columns[panels * panel_len..], to.skip(0, panels));
        }
        let gap = |offsets: &[isize]| offsets.get(1).map_or(usize::MAX, |second| second.abs_diff(offsets[0]));
        let along_rows = gap(columns) <= gap(rows);
        let (outer, inner) = if along_rows { (rows.len(), columns.len()) } else { (columns.len(), rows.len()) };
        for outer in 0..outer.div_ceil(lanes) {
            for inner in 0..inner.div_ceil(lanes) {
                let (down, across) = if along_rows { (outer, inner) } else { (inner, outer) };
                let rows = &rows[down * lanes..rows.len().min((down + 1) * lanes)];
                let columns = &columns[across * lanes..columns.len().min((across + 1) * lanes)];
                let panel = to.skip(down * lanes, across / panel_vectors::<S>()).start;
                let first = panel.wrapping_add(across % panel_vectors::<S>() * lanes);
                // SAFETY: the rows and columns are some of the source's, and `first` is their place in the panels.
                unsafe { copy_block::<S, T, E>(simd, source.start.cast(), rows, columns, first, to.step) };
            }
        }
    }
}

/// Copies whole panels from rows that are contiguous.
#[inline(always)]
unsafe fn copy_panels<S: Simd, T: Real, E: Stored<T>>(
    simd: S,
    from: *const E,
    rows: &[isize],
    panels: usize,
    to: Panels<T>,
) {
    let (lanes, vectors) = (Vector::<S, T>::LEN, panel_vectors::<S>());
    for (row, &offset) in rows.iter().enumerate() {
        for panel in 0..panels {
            let (from, to) =
                (from.wrapping_offset(offset).wrapping_add(panel * vectors * lanes), to.skip(row, panel).start);
            for at in (0..vectors).map(|vector| vector * lanes) {
                // SAFETY: the row has these elements, and the panel has room for them.
                unsafe { store(E::load(simd, from.add(at)), to.add(at)) };
            }
        }
    }
}

/// Writes one vector for each of `rows`, `step` apart.
#[inline(always)]
unsafe fn copy_block<S: Simd, T: Real, E: Stored<T>>(
    simd: S,
    from: *const E,
    rows: &[isize],
    columns: &[isize],
    to: *mut T,
    step: isize,
) {
    let lanes = Vector::<S, T>::LEN;
    let zero = Vector::<S, T>::splat(simd, T::default());
    // SAFETY: a vector is loaded only where all its lanes are elements of the block.
    unsafe {
        if is_run(columns, lanes) {
            let from = from.wrapping_offset(columns[0]);
            for (row, &offset) in rows.iter().enumerate() {
                store(E::load(simd, from.wrapping_offset(offset)), to.offset(row as isize * step));
            }
        } else if is_run(rows, lanes) {
            let mut block = [zero; MAX_LANES];
            for (column, vector) in block.iter_mut().enumerate().take(lanes) {
                if let Some(offset) = columns.get(column) {
                    *vector = E::load(simd, from.wrapping_offset(rows[0] + offset));
                }
            }
            transpose(&mut block);
            for (row, &vector) in block.iter().enumerate().take(lanes) {
                store(vector, to.offset(row as isize * step));
            }
        } else {
            for (row, offset) in rows.iter().enumerate() {
                let to = to.offset(row as isize * step);
                store(zero, to);
                for (lane, column) in columns.iter().enumerate() {
                    *to.add(lane) = (*from.wrapping_offset(offset + column)).widen();
                }
            }
        }
    }
}

/// Transposes the first `V::LEN` vectors. Each perfect shuffle moves one bit of the index from row to lane.
#[inline(always)]
fn transpose<S: Simd, V: SimdBase<S>>(block: &mut [V; MAX_LANES]) {
    for _ in 0..V::LEN.ilog2() {
        let before = *block;
        for at in 0..V::LEN / 2 {
            (block[2 * at], block[2 * at + 1]) = before[at].interleave(before[at + V::LEN / 2]);
        }
    }
}
