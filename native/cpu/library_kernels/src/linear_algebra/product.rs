//! The products and triangular solves that blocked algorithms spend their time in, on the CPU's one
//! micro-kernel. No element's rounding depends on how the work is divided, and so none on the threads.

use excubecl_host::{Context, dispatch_narrow};
use excubecl_matrix_kernels::{Lines, MAX_TERMS, Panels, Sums, Widths, multiply};

use super::matrix::{Block, View};
use super::number::Number;
use crate::work::{Done, Room, for_both, keep_loop_as_written};

/// The fewest multiply-adds worth dividing between two threads: about 12 µs.
const MIN_SPLIT_WORK: usize = 1 << 18;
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
        dispatch_narrow!(context.level, _simd => pack(a.part(rows.clone(), terms.clone()), factors, widths.panel, &mut packed));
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

/// How many right-hand sides each thread should take, of a triangle of this size.
pub fn sides_per_thread(context: &Context, size: usize, width: usize) -> usize {
    let threads = (size * (size / 2 + LEAF) * width / (MIN_SPLIT_WORK / 2)).min(width / (2 * LEAF));
    width.div_ceil(threads.clamp(1, context.threads)).next_multiple_of(LEAF)
}

/// Replaces `b` with the `x` of `a * x = b`.
pub fn solve_triangle<T: Number>(context: &Context, triangle: Triangle, a: View<T>, b: Block<T>) -> Done {
    let (size, width) = (b.rows(), b.columns());
    if context.threads > 1 && sides_per_thread(context, size, width) < width {
        let each = Context { threads: context.threads.div_ceil(2), ..*context };
        let halves = b.split_columns((width / 2).next_multiple_of(LEAF));
        return for_both(context, halves, &|half| solve_triangle(&each, triangle, a, half));
    }
    let is_lower = matches!(triangle, Triangle::Lower | Triangle::UnitLower);
    if size <= LEAF {
        let is_unit = matches!(triangle, Triangle::UnitLower | Triangle::UnitUpper);
        match width {
            ..4 => substitute::<T, 1>(is_lower, is_unit, a, b),
            _ => dispatch_narrow!(context.level, _simd => substitute::<T, LEAF>(is_lower, is_unit, a, b)),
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
    let size = b.rows().min(LEAF);
    let (mut factors, mut solved) = ([[T::of(0.0); LEAF]; LEAF], [[T::of(0.0); WIDTH]; LEAF]);
    copy_triangle(a, is_lower, &mut factors[..size]);
    for columns in spans(b.columns(), WIDTH) {
        let mut b = b.reborrow().part(.., columns);
        exchange(&mut b, &mut solved[..size], is_lower);
        for (step, factors) in factors.iter().enumerate().take(size) {
            let mut lanes = solved[step];
            for (&factor, known) in factors.iter().zip(&solved[..step]) {
                for (lane, &known) in lanes.iter_mut().zip(known) {
                    *lane -= factor * known;
                }
                keep_loop_as_written();
            }
            if !is_unit {
                for lane in &mut lanes {
                    *lane = lane.over(factors[step]);
                }
            }
            solved[step] = lanes;
        }
        exchange(&mut b, &mut solved[..size], is_lower);
    }
}

/// An upper triangle is turned half round, so that either way only a row's last term waits for the row before.
#[inline(never)]
fn copy_triangle<T: Number>(a: View<T>, is_lower: bool, factors: &mut [[T; LEAF]]) {
    let index = |step: usize| if is_lower { step } else { a.rows - 1 - step };
    for (step, factors) in factors.iter_mut().enumerate() {
        for (known, factor) in factors[..step + 1].iter_mut().enumerate() {
            *factor = a.at(index(step), index(known));
            keep_loop_as_written();
        }
    }
}

/// Swaps the rows of `b` with `rows`, which are in the same order or the reverse.
#[inline(never)]
fn exchange<T: Number, const WIDTH: usize>(b: &mut Block<T>, rows: &mut [[T; WIDTH]], in_order: bool) {
    let (last, width, [down, across]) = (rows.len() - 1, b.columns().min(WIDTH), b.view().steps);
    assert!(rows.len() == b.rows());
    for (at, lanes) in rows.iter_mut().enumerate() {
        let row = b.start().wrapping_add(down * if in_order { at } else { last - at });
        // SAFETY: these are the elements of a row of the block, which is borrowed exclusively.
        unsafe {
            match (across, width == WIDTH) {
                (1, true) => *lanes = row.cast::<[T; WIDTH]>().replace(*lanes),
                _ => lanes[..width]
                    .iter_mut()
                    .enumerate()
                    .for_each(|(lane, value)| *value = row.add(lane * across).replace(*value)),
            }
        }
    }
}
