//! Attention. A workgroup takes a tile of queries through the keys a tile at a time, and rescales its sums as the
//! greatest score grows, so that the scores never reach memory. A few queries take three plain kernels instead.

use excubecl_ir::{
    Attention, Binary, Compare, Fused, Instruction, KeyTest, Lane, Layout, Mask, Product, Reduction, Register, Scalar,
    Store, Unary,
};

use super::evaluate::position;
use super::frame::{Frame, Lanes, Mode};
use super::fused::{self, access, with_rank};
use super::panel::{Loader, Matrix, Panel, multiply, multiply_run, splat, zeros};
use super::team::Team;
use super::units::{self, Feed, Fit, Units};
use super::{Plan, Planned, product};
use crate::shader::matrix::TILE;
use crate::shader::{Value, Variable};

/// Each thread has four of a tile's queries, keys and result columns.
const QUADS: usize = TILE / 4;
/// With fewer queries, a tile would mostly be padding, and the scores are small.
const MIN_TILED: usize = 16;

const QUERY: usize = 0;
const KEY: usize = 1;
const VALUE: usize = 2;

pub fn plan(plan: &mut Plan, attention: &Attention, output: usize) -> Planned {
    let [queries, keys, depth, width] = attention.sizes();
    if queries < MIN_TILED {
        return plan_in_steps(plan, attention, output);
    }
    let tiles = attention.batch().iter().product::<usize>() * queries.div_ceil(TILE) * width.div_ceil(TILE);
    let [query, key, value, result] = [QUERY, KEY, VALUE, output].map(|operand| plan.operands[operand].dtype);
    // A narrow result comes of weights of its type, so they may be rounded as far.
    let fits = [
        units::fits(plan, [query, key], [queries, keys, depth]),
        units::fits(plan, [result, value], [queries, width, keys]),
    ];
    let stores_whole_words = stored_width(width) * result.size() >= 4;
    let fits = fits.map(|fits| fits.filter(|_| stores_whole_words));
    plan.dispatch(tiles, |frame, workgroup| run_tile(frame, attention, fits, workgroup, output))
}

/// How many results a thread stores at a time, in rows of this many.
fn stored_width(width: usize) -> usize {
    if width.is_multiple_of(4) { 4 } else { 1 }
}

/// `outer` and `depth` count from the end of the batch axes.
fn matrix(operand: usize, layout: &Layout, [outer, depth]: [usize; 2]) -> Matrix {
    let batch = layout.rank() - 2;
    let axis = |at: usize| Layout { offset: 0, ..layout.select([batch + at]) };
    Matrix { operand, batch: with_rank(&layout.select(0..batch), 2), outer: axis(outer), depth: axis(depth) }
}

/// `fits` are for the product that gives the scores, and for the one that weighs the values.
fn run_tile<'a>(
    frame: &'a Frame<'a>,
    attention: &Attention,
    fits: [Option<[Fit; 2]>; 2],
    workgroup: Value<'a>,
    output: usize,
) {
    let sizes = attention.sizes();
    let [queries, keys, depth, width] = sizes.map(|size| frame.count(size));
    let (rest, across) = workgroup.div_rem(frame.count(sizes[3].div_ceil(TILE)));
    let (batch, down) = rest.div_rem(frame.count(sizes[0].div_ceil(TILE)));
    let team = Team::new(frame, QUADS, 1);
    let (row_quad, column_quad) = (team.number, team.member);
    let rows = [0, 1, 2, 3].map(|at| down * TILE + row_quad * 4 + at);
    let panels = [(); 2].map(|()| Panel::new(frame, QUADS));
    let query = matrix(QUERY, &attention.query, [0, 1]);
    let (key, value) = (matrix(KEY, &attention.key, [0, 1]), matrix(VALUE, &attention.value, [1, 0]));
    let loader = |matrix, side: usize, first| Loader::new(frame, matrix, panels[side], team.thread, [batch, first]);
    let (query_loader, value_loader) = (loader(&query, 0, down * TILE), loader(&value, 1, across * TILE));
    let [scoring, weighing] = fits.map(|fits| fits.map(|fits| Units::new(frame, &team, fits)));

    let (zero, lowest) = (frame.float(0.0), frame.float(f32::NEG_INFINITY));
    let scale = frame.constant(attention.scale, Lane::F32);
    let four = |initial: Value<'a>| [(); 4].map(|()| initial.variable());
    let (greatest, totals, sums) = (four(lowest), four(zero), four(zeros(frame)));
    frame.count_up(0, keys, TILE, |first_key| {
        let (products, depths) = (four(zeros(frame)), [frame.literal(0), depth]);
        let score = || {
            multiply_run([&query_loader, &loader(&key, 1, first_key)], depths, [row_quad, column_quad], &products);
        };
        match &scoring {
            Some(units) => {
                let feeds = [units.read(&query, [batch, down * TILE]), units.read(&key, [batch, first_key])];
                units.multiply(feeds.each_ref(), depths, &products, score);
            }
            None => score(),
        }
        let columns = [0, 1, 2, 3].map(|at| first_key + column_quad * 4 + at);
        let products = products.iter().flat_map(|row| row.get().components(4));
        let mut scores: Vec<_> = products.map(|product| product * scale).collect();
        mask_scores(
            frame,
            attention,
            batch,
            [rows.map(|row| row.min(queries - 1)), columns.map(|at| at.min(keys - 1))],
            &mut scores,
        );
        let scores = [0, 1, 2, 3].map(|row| {
            (0..4).map(|column| columns[column].less(keys).select(scores[4 * row + column], lowest)).collect::<Lanes>()
        });

        let before = greatest.map(Variable::get);
        for (greatest, scores) in greatest.iter().zip(&scores) {
            greatest.set(scores.iter().fold(greatest.get(), |so_far, &score| so_far.max(score)));
        }
        team.combine(&greatest.map(|variable| (Binary::Max, variable)));
        let by_row = [0, 1, 2, 3].map(|row| {
            // While every key so far is masked out, there is nothing to subtract.
            let shift = greatest[row].get().compare(Compare::Equal, lowest).select(zero, greatest[row].get());
            let decay = (before[row] - shift).exp();
            let weights: Lanes = scores[row].iter().map(|&score| (score - shift).exp()).collect();
            totals[row].set(weights.iter().fold(totals[row].get() * decay, |total, &weight| total + weight));
            sums[row].set(sums[row].get() * splat(decay));
            weights
        });
        let weigh = || {
            // A private array lets the four steps below share their code.
            let weights = frame.private(Lane::F32, 4, 4);
            (0..4).for_each(|column| weights.at(column).set(Value::vector(&by_row.each_ref().map(|row| row[column]))));
            // Each step takes one of every thread's four keys.
            frame.count_up(0, 4, 1, |column| {
                panels[0].at(column_quad, row_quad).set(weights.at(column).get());
                value_loader.fill(value_loader.fetch(|at| first_key + at * 4 + column, keys));
                multiply(frame, panels, &[row_quad], column_quad, &sums);
            });
        };
        match &weighing {
            Some(units) => {
                let weights = Feed::Tile(std::array::from_fn(|at| by_row[at / 4][at % 4]));
                let feeds = [&weights, &units.read(&value, [batch, across * TILE])];
                units.multiply(feeds, [first_key, (first_key + TILE).min(keys)], &sums, weigh);
            }
            None => weigh(),
        }
    });

    team.combine(&totals.map(|variable| (Binary::Add, variable)));
    let at_a_time = stored_width(sizes[3]);
    let buffer = frame.buffer(output, 0..frame.operand(output).len, at_a_time, Mode::Write);
    for ((row, sum), total) in rows.into_iter().zip(sums).zip(totals) {
        for (at, results) in (sum.get() / splat(total.get())).components(4).chunks(at_a_time).enumerate() {
            let column = across * TILE + column_quad * 4 + at;
            frame.when(row.less(queries) & column.less(width), || {
                buffer.store((batch * queries + row) * width + column, results);
            });
        }
    }
}

/// The comparison that a test makes, and the order in it of the operand and of 0 or, for a limit, the key's index.
fn comparison(test: KeyTest) -> (Compare, [usize; 2]) {
    match test {
        KeyTest::NonZero => (Compare::NotEqual, [0, 1]),
        KeyTest::Zero => (Compare::Equal, [0, 1]),
        KeyTest::Before => (Compare::Less, [1, 0]),
        KeyTest::From => (Compare::LessEqual, [0, 1]),
    }
}

/// Masks a thread's scores, which are those of four queries with four keys.
fn mask_scores<'a>(
    frame: &'a Frame<'a>,
    attention: &Attention,
    batch: Value<'a>,
    [queries, keys]: [[Value<'a>; 4]; 2],
    scores: &mut [Value<'a>],
) {
    let read = |(layout, operand): (&Layout, usize)| -> Vec<_> {
        let (grid, buffer) = (matrix(operand, layout, [0, 1]), frame.whole(operand, Mode::Read));
        let start = position(frame, &grid.batch, batch);
        let rows = queries.map(|query| start + position(frame, &grid.outer, query));
        let columns = keys.map(|key| position(frame, &grid.depth, key));
        (0..16).map(|at| buffer.get(rows[at / 4] + columns[at % 4])).collect()
    };
    for (mask, first) in attention.numbered_masks() {
        let operands: Vec<_> = mask.layouts().zip(first..).map(read).collect();
        let (tested, biases) = operands.split_at(mask.tests.len());
        for (at, score) in scores.iter_mut().enumerate() {
            let bias = biases.iter().map(|bias| bias[at]).reduce(|sum, bias| sum + bias);
            let passes = mask.tests.iter().zip(tested).map(|(&(test, _), tested)| {
                let other = if test.is_limit() {
                    keys[at % 4].bitcast(Lane::S32)
                } else {
                    frame.constant(Scalar(0), Lane::U32)
                };
                let (op, order) = comparison(test);
                let [a, b] = order.map(|side| [tested[at], other][side]);
                a.compare(op, b)
            });
            let passed = bias.map_or(*score, |bias| *score + bias);
            *score = passes.reduce(|all, passes| all & passes).map_or(passed, |passes| {
                let fill = frame.constant(mask.fill, Lane::F32);
                passes.select(passed, if mask.replaces { fill } else { *score + fill })
            });
        }
    }
}

fn plan_in_steps(plan: &mut Plan, attention: &Attention, output: usize) -> Planned {
    let [queries, keys, depth, width] = attention.sizes();
    let batch = attention.batch();
    let dense = |last: usize| Layout::contiguous(&[batch, &[queries, last]].concat());
    let [scores, weights] = [(); 2].map(|()| plan.scratch(Lane::F32, dense(keys).len()));
    // Each operand's last two axes, placed among the rows, the columns and the depth.
    let multiply = |operands, layouts: [(&Layout, [Option<usize>; 3]); 2], sizes: [usize; 3], result| {
        let [lhs, rhs] = layouts.map(|(layout, axes)| {
            let strides = axes.map(|axis| axis.map_or(0, |axis| layout.strides[batch.len() + axis]));
            Layout::from_axes(layout.axes().take(batch.len()).chain(sizes.into_iter().zip(strides)), layout.offset)
        });
        let epilogue = product::plain_store(result, Lane::F32, dense(sizes[1]).len());
        (Product { lhs, rhs, ranks: [batch.len(), 1, 1], lane: Lane::F32, epilogue }, operands)
    };
    let by_row = [Some(0), None, Some(1)];
    let first = multiply(
        [QUERY, KEY],
        [(&attention.query, by_row), (&attention.key, [None, Some(0), Some(1)])],
        [queries, keys, depth],
        scores,
    );
    let last = multiply(
        [weights, VALUE],
        [(&dense(keys), by_row), (&attention.value, [None, Some(1), Some(0)])],
        [queries, width, keys],
        output,
    );
    product::plan(plan, &first.0, first.1, &first.0.epilogue)?;
    fused::plan(plan, &softmax(attention, dense(keys), scores, weights))?;
    product::plan(plan, &last.0, last.1, &last.0.epilogue)
}

fn softmax(attention: &Attention, layout: Layout, scores: usize, weights: usize) -> Fused {
    let mut instructions = Vec::new();
    let mut push_as = |instruction, lane| {
        instructions.push((instruction, lane));
        instructions.len() - 1
    };
    let product = push_as(Instruction::Load(access(scores, layout.clone())), Lane::F32);
    let scale = push_as(Instruction::Constant(attention.scale), Lane::F32);
    let mut score = push_as(Instruction::Binary(Binary::Multiply, product, scale), Lane::F32);
    for (mask, first) in attention.numbered_masks() {
        score = masked(&mut push_as, mask, first, score);
    }
    let mut push = |instruction| push_as(instruction, Lane::F32);
    let greatest = push(Instruction::Reduce(Reduction::Max, score));
    let shifted = push(Instruction::Binary(Binary::Subtract, score, greatest));
    let weight = push(Instruction::Unary(Unary::Exp, shifted));
    let total = push(Instruction::Reduce(Reduction::Sum, weight));
    let value = push(Instruction::Binary(Binary::Divide, weight, total));
    let reduced = (0..layout.rank()).map(|axis| axis == layout.rank() - 1).collect();
    Fused {
        shape: layout.shape.clone(),
        reduced,
        instructions,
        stores: vec![Store { value, access: access(weights, layout) }],
    }
}

/// Adds the instructions for one mask, whose operands start at `first`.
fn masked(
    push: &mut impl FnMut(Instruction, Lane) -> Register,
    mask: &Mask,
    first: usize,
    score: Register,
) -> Register {
    let mut bias = None;
    for (layout, operand) in mask.biases.iter().zip(first + mask.tests.len()..) {
        let term = push(Instruction::Load(access(operand, layout.clone())), Lane::F32);
        bias = Some(bias.map_or(term, |sum| push(Instruction::Binary(Binary::Add, sum, term), Lane::F32)));
    }
    let passed = bias.map_or(score, |bias| push(Instruction::Binary(Binary::Add, score, bias), Lane::F32));
    if mask.tests.is_empty() {
        return passed;
    }
    let fill = push(Instruction::Constant(mask.fill), Lane::F32);
    let failed = if mask.replaces { fill } else { push(Instruction::Binary(Binary::Add, score, fill), Lane::F32) };
    mask.tests.iter().zip(first..).fold(passed, |kept, ((test, layout), operand)| {
        let (other, lane) = if test.is_limit() {
            let index = Layout::reducing(&layout.shape, |axis| axis + 1 < layout.rank());
            (Instruction::Bitcast(push(Instruction::Position(index), Lane::U32)), Lane::S32)
        } else {
            (Instruction::Constant(Scalar(0)), Lane::U32)
        };
        let sides = [push(Instruction::Load(access(operand, layout.clone())), lane), push(other, lane)];
        let (op, [a, b]) = comparison(*test);
        let passes = push(Instruction::Compare(op, sides[a], sides[b]), Lane::U32);
        push(Instruction::Select(passes, kept, failed), Lane::F32)
    })
}
