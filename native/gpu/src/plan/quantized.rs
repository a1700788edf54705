//! Products whose right operand is a quantised matrix, which is read where it lies.
//!
//! A few rows, as in decoding a token, are bound by memory. They stream the matrix past once, 16 bytes to a load and
//! with neighbouring threads on neighbouring bytes. Other products take the plain kernels, which decode as they load.

use std::ops::Range;

use excubecl_ir::{Binary, Fused, Lane, Layout, Precision, Product, Quantized, Reading, Role};

use super::blocks::{self, BYTES, Blocks, MATRIX};
use super::evaluate::position;
use super::frame::{Frame, Lanes, Mode};
use super::fused::{accesses, reshape, run, vector_width, with_general_rank, with_rank};
use super::team::Teams;
use super::{BUSY_WORKGROUPS, Plan, Planned, product, refuse};
use crate::shader::{THREADS, Value, Variable};

const LEFT: usize = 0;
/// A thread keeps four sums for each row. From here on, a tile is no longer mostly padding.
const MIN_TILED_ROWS: usize = 8;
/// The lines whose words one load takes.
const QUAD: usize = 4;
/// The threads that cover a panel's lines.
const PANEL_QUADS: usize = Quantized::PANEL_LINES / QUAD;
/// A step takes two words of each block in a group, so a group has this many.
const GROUP_STEPS: usize = Quantized::BLOCK_WORDS / 2;
/// Adding this to a small float rounds it to an integer, and leaves that in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// A team takes four lines through the depth, for all the rows.
struct Stream {
    blocks: Blocks,
    lines: Range<usize>,
    /// Of the left operand. Only `rows` has an offset.
    rows: Layout,
    depth: Layout,
    /// How many of the left operand's elements a load takes.
    left_width: usize,
    multiplies_bytes: bool,
}

pub fn plan(plan: &mut Plan, product: &Product, matrix: Quantized, epilogue: &Fused) -> Planned {
    let (blocks, reading) = (Blocks(matrix), matrix.reading_in(product).expect("the kernel was verified"));
    let tiled = |plan: &mut Plan| plan_as_dense(plan, product, blocks, &reading, epilogue);
    match &reading {
        Reading::Lines(lines) if product.size(Role::Row) < MIN_TILED_ROWS => {
            plan.or_in_parts(|plan| Stream::new(plan, product, blocks, lines).plan(plan, epilogue), tiled)
        }
        _ => tiled(plan),
    }
}

fn plan_as_dense(plan: &mut Plan, product: &Product, blocks: Blocks, reading: &Reading, epilogue: &Fused) -> Planned {
    let lookups = accesses(epilogue).flat_map(|access| &access.lookups).map(|lookup| lookup.input);
    if epilogue.loads().map(|load| load.operand).chain(lookups).any(|operand| operand == MATRIX) {
        return Err(refuse("it reads a quantised matrix both as blocks and as words"));
    }
    if u32::try_from(blocks.dense().len).is_err() {
        return Err(refuse("its quantised matrix is too large, because GPUs index in 32 bits"));
    }
    let (first_line, steps) = match reading {
        Reading::Lines(lines) => (lines.start, [blocks.pitch(), 1]),
        Reading::Depth => (0, [1, blocks.pitch()]),
    };
    let mut rhs = Layout::uniform(&product.rhs.shape, first_line * blocks.pitch());
    for (axes, step) in [Role::Column, Role::Depth].map(|role| product.axes(role)).into_iter().zip(steps) {
        let within = Layout::contiguous(&rhs.shape[axes.clone()]).strides;
        axes.zip(within).for_each(|(axis, stride)| rhs.strides[axis] = stride * step as isize);
    }
    (plan.operands[MATRIX], plan.blocks) = (blocks.dense(), Some(blocks));
    product::plan(plan, &Product { rhs, ..product.clone() }, [LEFT, MATRIX], epilogue)
}

impl Stream {
    fn new(plan: &Plan, product: &Product, blocks: Blocks, lines: &Range<usize>) -> Stream {
        let [rows, depth] = [Role::Row, Role::Depth].map(|role| product.lhs.select(product.axes(role)).coalesced());
        let is_aligned = depth.strides[..] == [1]
            && [depth.len(), rows.offset].iter().all(|size| size.is_multiple_of(4))
            && rows.strides.iter().all(|stride| stride % 4 == 0);
        Stream {
            blocks,
            lines: lines.clone(),
            rows: with_rank(&rows, 1),
            depth: with_rank(&Layout { offset: 0, ..depth }, 1),
            left_width: if is_aligned { 4 } else { 1 },
            multiplies_bytes: plan.precision == Precision::Int8,
        }
    }

    fn plan(&self, plan: &mut Plan, epilogue: &Fused) -> Planned {
        let first_quad = self.lines.start / Quantized::PANEL_LINES * PANEL_QUADS;
        let (quads, steps) = (self.lines.end.div_ceil(QUAD) - first_quad, self.blocks.0.groups() * GROUP_STEPS);
        // As few threads to a team as keep the device busy, because joining their sums is work too.
        let wanted = (BUSY_WORKGROUPS * THREADS / 4).div_ceil(quads).min(steps).next_power_of_two();
        let size = wanted.clamp(GROUP_STEPS, THREADS / PANEL_QUADS);
        let teams = Teams { rows: quads, len: steps, size, spacing: PANEL_QUADS, parts: 1 };

        let epilogue =
            &if plan.general { with_general_rank(epilogue) } else { reshape(epilogue, |layout| with_rank(layout, 1)) };
        let is_aligned = !plan.general && self.lines.start.is_multiple_of(4) && self.lines.len().is_multiple_of(4);
        let width = if is_aligned { vector_width(epilogue, epilogue.shape[epilogue.shape.len() - 1]) } else { 1 };
        plan.dispatch(teams.workgroups(), |frame, workgroup| {
            let (team, share) = teams.join(frame, workgroup);
            let line = (share.row + frame.count(first_quad)) * QUAD;
            // Rounding the rows up lets more shapes share a shader.
            let zeros = Value::vector(&[frame.float(0.0); QUAD]);
            let sums: Vec<_> = (0..self.rows.len().next_power_of_two()).map(|_| zeros.variable()).collect();
            frame.count_up(team.member, share.range.end, team.size(), |step| self.step(frame, line, step, &sums));

            let totals = sums.iter().flat_map(|sum| sum.get().components(QUAD));
            let totals: Vec<_> = totals.map(|total| (Binary::Add, total.variable())).collect();
            team.combine(&totals);
            // In an array, so that the epilogue is written once, and the team shares it out.
            let totals: Vec<_> = totals.iter().map(|(_, total)| total.get()).collect();
            let results = frame.private(Lane::F32, width, totals.len() / width);
            totals.chunks(width).enumerate().for_each(|(at, values)| results.at(at).set(Value::vector(values)));
            let (columns, per_row) = (frame.count(self.lines.len()), QUAD / width);
            frame.count_up(team.member, frame.count(self.rows.len() * per_row), team.size(), |at| {
                let (row, in_quad) = at.div_rem(per_row);
                // A line before the first wraps.
                let column = line + in_quad - frame.count(self.lines.start);
                frame.when(share.is_real & column.less(columns), || {
                    run(frame, epilogue, row * columns + column, width, Some(results.at(at).get().components(width)));
                });
            });
        })
    }

    /// Adds 16 terms for each of four lines to each row's sums.
    fn step<'a>(&self, frame: &'a Frame<'a>, line: Value<'a>, step: Value<'a>, sums: &[Variable<'a>]) {
        let matrix = frame.buffer(MATRIX, 0..frame.operand(MATRIX).len, QUAD, Mode::Read);
        let (group, word) = step.div_rem(GROUP_STEPS);
        let (start, words) = (self.blocks.group_start(line, group), [word, word + GROUP_STEPS]);
        let scales = matrix.load(start);
        let load = |block| words.map(|word| matrix.load(self.blocks.codes_start(start, block, word)));
        let of_both = (self.blocks.0.bits == 4).then(|| load(frame.literal(0)));
        frame.count_up(0, 2, 1, |block| {
            let codes = of_both.unwrap_or_else(|| load(block));
            let scales: Lanes = scales.iter().map(|&scales| blocks::scale(scales, block)).collect();
            let levels = codes.map(|codes| codes.iter().map(|&codes| self.blocks.levels(codes, block)).collect());
            let depth = group * Quantized::GROUP_DEPTH + block * Quantized::BLOCK_LEN;
            let row = |row| words.map(|word| self.load_left(frame, row, depth + word * Quantized::WORD_CODES)).concat();
            let rows: Vec<_> = (0..sums.len()).map(row).collect();
            if self.multiplies_bytes {
                add_bytes(frame, &rows, &levels, &scales, sums);
            } else {
                add_floats(self.blocks.0, &rows, &levels, &scales, sums);
            }
        });
    }

    /// Four elements of a row. Past the depth they are zeros, and past the rows they repeat the last.
    fn load_left<'a>(&self, frame: &'a Frame<'a>, row: usize, first: Value<'a>) -> Vec<Value<'a>> {
        let buffer = frame.buffer(LEFT, 0..frame.operand(LEFT).len, self.left_width, Mode::Read);
        let start = frame.word(self.rows.position(row.min(self.rows.len() - 1)) as u32);
        let (len, zero) = (frame.count(self.depth.len()), frame.float(0.0));
        let load = |at: usize| {
            let (index, is_inside) = (first + at, (first + at).less(len));
            let elements = buffer.load(start + position(frame, &self.depth, is_inside.select(index, 0)));
            elements.into_iter().map(move |element| is_inside.select(element.convert(Lane::F32), zero))
        };
        (0..4).step_by(self.left_width).flat_map(load).collect()
    }
}

/// Each of `rows` has eight elements of one block, and `levels` the two words that they meet in each line.
fn add_floats<'a>(
    matrix: Quantized,
    rows: &[Vec<Value<'a>>],
    levels: &[Lanes<'a>; 2],
    scales: &[Value<'a>],
    sums: &[Variable<'a>],
) {
    let weights = |at: usize| {
        let lines = levels[at / 4].iter().zip(scales);
        let weights = lines.map(|(&levels, &scale)| blocks::element(matrix, levels >> (at % 4 * 8), scale));
        Value::vector(&weights.collect::<Lanes>())
    };
    let weights: Vec<_> = (0..8).map(weights).collect();
    for (row, sum) in rows.iter().zip(sums) {
        let terms = row.iter().zip(&weights);
        sum.set(terms.fold(sum.get(), |sum, (&element, &weights)| Value::vector(&[element; QUAD]).fma(weights, sum)));
    }
}

/// As [`add_floats`], with the rows rounded to bytes. Each thread rounds its own part of a block, which is no coarser
/// than rounding the block, and saves a dispatch.
fn add_bytes<'a>(
    frame: &'a Frame<'a>,
    rows: &[Vec<Value<'a>>],
    levels: &[Lanes<'a>; 2],
    scales: &[Value<'a>],
    sums: &[Variable<'a>],
) {
    let lines: Lanes =
        (0..QUAD).map(|line| Value::vector(&[0, 1].map(|at| levels[at][line] ^ (128 * BYTES)))).collect();
    for (row, sum) in rows.iter().zip(sums) {
        let (bytes, scale) = to_bytes(frame, row);
        let dots: Lanes = lines.iter().map(|line| line.dot_bytes(bytes).convert(Lane::F32)).collect();
        sum.set(Value::vector(&dots).fma(Value::vector(scales) * Value::vector(&[scale; QUAD]), sum.get()));
    }
}

/// Two words of signed bytes, and their scale, which is NaN unless the elements are finite.
fn to_bytes<'a>(frame: &'a Frame<'a>, elements: &[Value<'a>]) -> (Value<'a>, Value<'a>) {
    // Magnitudes order as their bits do, with NaN greatest. Below the least one here, the factor would overflow.
    let sizes = elements.iter().map(|element| element.bitcast(Lane::U32) & i32::MAX as usize);
    let least = frame.word((128.0 * f32::MIN_POSITIVE).to_bits());
    let bits = sizes.fold(least, |largest, size| largest.binary(Binary::Max, size));
    let largest = bits.bitcast(Lane::F32);
    // A GPU flushes the reciprocal of a number above 2^126.
    let factor = frame.float(127.0 / 4.0) / (largest * frame.float(0.25)).opaque();
    let rounder = frame.float(ROUNDER);
    let word = |four: &[Value<'a>]| {
        let bytes = four.iter().map(|element| element.fma(factor, rounder).bitcast(Lane::U32) & 255);
        bytes.rev().reduce(|word, byte| (word << 8) | byte)
    };
    let is_finite = bits.less(f32::INFINITY.to_bits() as usize);
    let scale = is_finite.select(largest * frame.float(1.0 / 127.0), frame.float(f32::NAN));
    (Value::vector(&elements.chunks(4).filter_map(word).collect::<Lanes>()), scale)
}
