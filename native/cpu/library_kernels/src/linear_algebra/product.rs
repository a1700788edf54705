//! The products and triangular solves that blocked algorithms spend their time in, on the CPU's one
//! micro-kernel. No element's rounding depends on how the work is divided, and so none on the threads.

use excubecl_host::{Context, dispatch};
use excubecl_matrix_kernels::{Lines, MAX_TERMS, Panels, Sums, Widths, multiply};

use super::matrix::{Block, View};
use super::number::Number;
use crate::work::{Done, Room, for_both, keep_loop_as_written};

/// The fewest multiply-adds worth dividing between two threads: about 25 µs.
const MIN_SPLIT_WORK: usize = 1 << 19;
/// Reals of a column packed at a time. With `MAX_TERMS` columns, they fill 192 KB of L2.
const PACKED_HEIGHT: usize = 96;
/// Columns of the result computed at a time, a multiple of the micro-kernel's six.
const STRIP: usize = 96;
/// The most f64 in a vector.
const MAX_LANES: usize = 8;
/// Triangles up to this size are solved by substitution, for this many right-hand sides at once.
const LEAF: usize = 16;

/// The context of each half, if the work is worth dividing.
pub fn halved(context: &Context, multiply_adds: usize) -> Option<Context> {
    (context.threads > 1 && multiply_adds >= MIN_SPLIT_WORK)
        .then(|| Context { threads: context.threads.div_ceil(2), ..*context })
}

/// `to += sign * a * b`
pub fn add_product<T: Number>(context: &Context, to: Block<T>, sign: f64, a: View<T>, b: View<T>) -> Done {
    let (rows, columns) = (to.rows(), to.columns());
    assert!(a.rows == rows && b.columns == columns && a.columns == b.rows);
    if to.view().steps[0] != 1 {
        return add_product(context, to.transposed(), sign, b.transposed(), a.transposed());
    }
    let Some(each) = halved(context, rows * columns * a.columns).filter(|_| rows.max(columns) >= 16) else {
        return add_packed_product(context, to, sign, a, b);
    };
    // Halves of the columns would each pack all of `a`, which matters unless they are many.
    let halves = if rows >= 16 && (columns < 4 * STRIP || rows > columns) {
        let half = (rows / 2).next_multiple_of(MAX_LANES);
        let [top, bottom] = to.split_rows(half);
        [(top, a.part(..half, ..), b), (bottom, a.part(half.., ..), b)]
    } else {
        let [left, right] = to.split_columns(columns / 2);
        [(left, a, b.part(.., ..columns / 2)), (right, a, b.part(.., columns / 2..))]
    };
    for_both(context, halves, &|(to, a, b)| add_product(&each, to, sign, a, b))
}

/// The micro-kernel is row-major, so it computes the transpose: `b` is read in place, and `a` packed. A
/// complex product is a real one in which each column of `a` is followed by itself times `i`.
fn add_packed_product<T: Number>(context: &Context, mut to: Block<T>, sign: f64, a: View<T>, b: View<T>) -> Done {
    let widths = Widths::of::<f64>(context.level);
    let (most_rows, most_terms) = (PACKED_HEIGHT / T::PARTS, MAX_TERMS / T::PARTS);
    let packed_height = (a.rows.min(most_rows) * T::PARTS).next_multiple_of(widths.panel);
    let mut packed = Room::<f64>::new(packed_height * a.columns.min(most_terms) * T::PARTS)?;
    let (mut depth, mut lines) = ([0; MAX_TERMS], [0; STRIP]);
    let offset = |term: usize| (term / T::PARTS * b.steps[0] * T::PARTS + term % T::PARTS) as isize;
    depth.iter_mut().take(a.columns * T::PARTS).enumerate().for_each(|(term, at)| *at = offset(term));
    lines.iter_mut().take(b.columns).enumerate().for_each(|(line, at)| *at = (line * b.steps[1] * T::PARTS) as isize);
    let factors = [T::of(sign), T::new(0.0, if b.is_conjugated { -sign } else { sign })];
    let stride = to.view().steps[1] * T::PARTS;

    for (terms, rows) in
        spans(a.columns, most_terms).flat_map(|terms| spans(a.rows, most_rows).map(move |rows| (terms.clone(), rows)))
    {
        dispatch!(context.level, _simd => pack(a.part(rows.clone(), terms.clone()), factors, widths.panel, &mut packed));
        let (depth, height) = (&depth[..terms.len() * T::PARTS], rows.len() * T::PARTS);
        let (right, whole) =
            (Panels::packed(packed.as_mut_ptr(), depth.len(), widths), height - height % widths.vector);
        for columns in spans(b.columns, STRIP) {
            let left = Lines {
                start: b.part(terms.clone(), columns.clone()).start().cast(),
                lines: &lines[..columns.len()],
                depth,
            };
            let mut to = to.reborrow().part(rows.clone(), columns);
            let sums = Sums { start: to.start().cast::<f64>(), stride, columns: whole, add: true };
            // SAFETY: the lines are a part of `b`, the panels were just packed, and the sums are whole vectors of `to`.
            unsafe { multiply(context.level, left, right, 0, sums) };
            if whole == height {
                continue;
            }
            // The micro-kernel writes whole vectors, which the last rows do not fill.
            let mut rest = [[0.0; MAX_LANES]; STRIP];
            let start = right.skip(0, whole / widths.panel).start.wrapping_add(whole % widths.panel);
            let sums = Sums { start: rest.as_mut_ptr().cast(), stride: MAX_LANES, columns: widths.vector, add: false };
            // SAFETY: as above, with one vector of a panel, and one vector of `rest` for each line.
            unsafe { multiply(context.level, left, Panels { start, ..right }, 0, sums) };
            for (column, rest) in rest.iter().enumerate().take(to.columns()) {
                let reals: &mut [f64] = bytemuck::cast_slice_mut(to.column(column));
                reals[whole..].iter_mut().zip(rest).for_each(|(to, sum)| *to += sum);
            }
        }
    }
    Ok(())
}

fn spans(len: usize, most: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    (0..len).step_by(most).map(move |start| start..len.min(start + most))
}

/// Copies `a`, times each factor that its type needs, into panels of `width` reals.
#[inline(always)]
fn pack<T: Number>(a: View<T>, factors: [T; 2], width: usize, packed: &mut [f64]) {
    let height = width / T::PARTS;
    let panels = bytemuck::cast_slice_mut::<f64, T>(packed).chunks_exact_mut(width * a.columns);
    let scaled = |element: T, part: usize| factors[part] * if a.is_conjugated { element.conjugated() } else { element };
    for (panel, rows) in panels.zip(spans(a.rows, height)) {
        let a = a.part(rows, ..);
        if a.rows < height {
            panel.fill(T::of(0.0));
        }
        for part in 0..T::PARTS {
            if a.steps[0] == 1 {
                for (column, to) in panel.chunks_exact_mut(width).enumerate() {
                    let (to, from) = (&mut to[part * height..][..a.rows], a.column(column));
                    // Whole chunks first, because the compiler's own vector loop needs a longer run.
                    let ((to, to_rest), (from, from_rest)) = (to.as_chunks_mut::<4>(), from.as_chunks::<4>());
                    for (to, &[a, b, c, d]) in to.iter_mut().zip(from) {
                        *to = [scaled(a, part), scaled(b, part), scaled(c, part), scaled(d, part)];
                        keep_loop_as_written();
                    }
                    to_rest.iter_mut().zip(from_rest).for_each(|(to, &from)| *to = scaled(from, part));
                }
                continue;
            }
            for row in 0..a.rows {
                for (to, &from) in panel.chunks_exact_mut(width).zip(a.transposed().column(row)) {
                    to[part * height + row] = scaled(from, part);
                }
            }
        }
    }
}

/// The part of a matrix that a solve reads.
#[derive(Clone, Copy, PartialEq)]
pub enum Triangle {
    Lower,
    Upper,
    /// The diagonal is taken to be ones.
    UnitLower,
    UnitUpper,
}

/// Replaces `b` with the `x` of `a * x = b`.
pub fn solve_triangle<T: Number>(context: &Context, triangle: Triangle, a: View<T>, b: Block<T>) -> Done {
    let (size, width) = (b.rows(), b.columns());
    if let Some(each) = halved(context, size * (size / 2 + LEAF) * width).filter(|_| width >= 4 * LEAF) {
        let halves = b.split_columns((width / 2).next_multiple_of(LEAF));
        return for_both(context, halves, &|half| solve_triangle(&each, triangle, a, half));
    }
    let is_lower = matches!(triangle, Triangle::Lower | Triangle::UnitLower);
    if size <= LEAF {
        let is_unit = matches!(triangle, Triangle::UnitLower | Triangle::UnitUpper);
        match width {
            ..4 => substitute::<T, 1>(is_lower, is_unit, a, b),
            _ => dispatch!(context.level, _simd => substitute::<T, LEAF>(is_lower, is_unit, a, b)),
        }
        return Ok(());
    }
    let half = (size / 2).next_multiple_of(LEAF / 2);
    let [top, bottom] = b.split_rows(half);
    let mut order = [(0..half, top), (half..size, bottom)];
    if !is_lower {
        order.reverse();
    }
    let [(first, mut known), (second, mut rest)] = order;
    solve_triangle(context, triangle, a.part(first.clone(), first.clone()), known.reborrow())?;
    add_product(context, rest.reborrow(), -1.0, a.part(second.clone(), first), known.view())?;
    solve_triangle(context, triangle, a.part(second.clone(), second), rest)
}

/// Solves for `WIDTH` right-hand sides at a time, a lane each.
#[inline(always)]
fn substitute<T: Number, const WIDTH: usize>(is_lower: bool, is_unit: bool, a: View<T>, mut b: Block<T>) {
    let size = b.rows();
    let mut solved = [[T::of(0.0); WIDTH]; LEAF];
    for columns in spans(b.columns(), WIDTH) {
        let mut b = b.reborrow().part(.., columns);
        for (row, lanes) in solved.iter_mut().enumerate().take(size) {
            lanes.iter_mut().enumerate().take(b.columns()).for_each(|(lane, to)| *to = b.view().at(row, lane));
        }
        for step in 0..size {
            let (row, known) = if is_lower { (step, 0..step) } else { (size - 1 - step, size - step..size) };
            let mut lanes = solved[row];
            for column in known {
                let factor = a.at(row, column);
                for (lane, &known) in lanes.iter_mut().zip(&solved[column]) {
                    *lane -= factor * known;
                }
            }
            if !is_unit {
                let divisor = a.at(row, row);
                for lane in &mut lanes {
                    *lane = lane.over(divisor);
                }
            }
            solved[row] = lanes;
        }
        for (row, lanes) in solved.iter().enumerate().take(size) {
            lanes.iter().enumerate().take(b.columns()).for_each(|(lane, &value)| b.set(row, lane, value));
        }
    }
}
