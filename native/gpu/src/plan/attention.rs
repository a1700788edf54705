//! Attention. A workgroup takes a tile of queries through the keys a tile at a time, and rescales its sums as the
//! greatest score grows, so that the scores never reach memory. A few queries take three plain kernels instead.

use excubecl_ir::{Attention, Binary, Compare, Fused, Instruction, Lane, Layout, Product, Reduction, Store, Unary};

use super::evaluate::position;
use super::frame::{Frame, Lanes, Mode};
use super::fused::{self, access, with_rank};
use super::panel::{DEPTH, Loader, Matrix, Panel, multiply, splat, zeros};
use super::team::Team;
use super::{Plan, Planned, product};
use crate::shader::{Value, Variable};

/// The queries, keys and result columns of a tile. Each thread has four of each.
const TILE: usize = 64;
const QUADS: usize = TILE / 4;
/// With fewer queries, a tile would mostly be padding, and the scores are small.
const MIN_TILED: usize = 16;

const QUERY: usize = 0;
const KEY: usize = 1;
const VALUE: usize = 2;
const BIAS: usize = 3;

pub fn plan(plan: &mut Plan, attention: &Attention, output: usize) -> Planned {
    let [queries, _, _, width] = attention.sizes();
    if queries < MIN_TILED {
        return plan_in_steps(plan, attention, output);
    }
    let tiles = attention.batch().iter().product::<usize>() * queries.div_ceil(TILE) * width.div_ceil(TILE);
    plan.dispatch(tiles, |frame, workgroup| run_tile(frame, attention, workgroup, output))
}

/// `outer` and `depth` count from the end of the batch axes.
fn matrix(operand: usize, layout: &Layout, [outer, depth]: [usize; 2]) -> Matrix {
    let batch = layout.rank() - 2;
    let axis = |at: usize| Layout { offset: 0, ..layout.select([batch + at]) };
    Matrix { operand, batch: with_rank(&layout.select(0..batch), 2), outer: axis(outer), depth: axis(depth) }
}

fn run_tile<'a>(frame: &'a Frame<'a>, attention: &Attention, workgroup: Value<'a>, output: usize) {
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
    let query = Loader::new(frame, &query, panels[0], team.thread, [batch, down * TILE]);
    let value = Loader::new(frame, &value, panels[1], team.thread, [batch, across * TILE]);

    let (zero, lowest) = (frame.float(0.0), frame.float(f32::NEG_INFINITY));
    let scale = frame.constant(attention.scale, Lane::F32);
    let four = |initial: Value<'a>| [(); 4].map(|()| initial.variable());
    let (greatest, totals, sums) = (four(lowest), four(zero), four(zeros(frame)));
    frame.count_up(0, keys, TILE, |first_key| {
        let (key, products) =
            (Loader::new(frame, &key, panels[1], team.thread, [batch, first_key]), four(zeros(frame)));
        frame.count_up(0, depth, DEPTH, |first| {
            [&query, &key].iter().for_each(|loader| loader.fill(loader.fetch(|at| first + at, depth)));
            multiply(frame, panels, &[row_quad], column_quad, &products);
        });
        let columns = [0, 1, 2, 3].map(|at| first_key + column_quad * 4 + at);
        let bias = attention.bias.as_ref().map(|layout| {
            let bias = matrix(BIAS, layout, [0, 1]);
            let start = position(frame, &bias.batch, batch);
            let rows = rows.map(|row| start + position(frame, &bias.outer, row.min(queries - 1)));
            (frame.whole(BIAS, Mode::Read), rows, columns.map(|at| position(frame, &bias.depth, at.min(keys - 1))))
        });
        let scores = [0, 1, 2, 3].map(|row| {
            let score = |(column, product): (usize, Value<'a>)| {
                let added =
                    bias.as_ref().map_or(zero, |(buffer, rows, columns)| buffer.get(rows[row] + columns[column]));
                columns[column].less(keys).select(product.fma(scale, added), lowest)
            };
            products[row].get().components(4).into_iter().enumerate().map(score).collect::<Lanes>()
        });

        let before = greatest.map(Variable::get);
        for (greatest, scores) in greatest.iter().zip(&scores) {
            greatest.set(scores.iter().fold(greatest.get(), |so_far, &score| so_far.max(score)));
        }
        team.combine(&greatest.map(|variable| (Binary::Max, variable)));
        // A private array lets the four steps below share their code.
        let weights = frame.private(Lane::F32, 4, 4);
        let by_row = [0, 1, 2, 3].map(|row| {
            // While every key so far is masked out, there is nothing to subtract.
            let shift = greatest[row].get().compare(Compare::Equal, lowest).select(zero, greatest[row].get());
            let decay = (before[row] - shift).exp();
            let weights: Lanes = scores[row].iter().map(|&score| (score - shift).exp()).collect();
            totals[row].set(weights.iter().fold(totals[row].get() * decay, |total, &weight| total + weight));
            sums[row].set(sums[row].get() * splat(decay));
            weights
        });
        (0..4).for_each(|column| weights.at(column).set(Value::vector(&by_row.each_ref().map(|row| row[column]))));
        // Each step takes one of every thread's four keys.
        frame.count_up(0, 4, 1, |column| {
            panels[0].at(column_quad, row_quad).set(weights.at(column).get());
            value.fill(value.fetch(|at| first_key + at * 4 + column, keys));
            multiply(frame, panels, &[row_quad], column_quad, &sums);
        });
    });

    team.combine(&totals.map(|variable| (Binary::Add, variable)));
    let (buffer, dtype) = (frame.whole(output, Mode::Write), frame.operand(output).dtype);
    for ((row, sum), total) in rows.into_iter().zip(sums).zip(totals) {
        for (at, result) in (sum.get() / splat(total.get())).components(4).into_iter().enumerate() {
            let column = across * TILE + column_quad * 4 + at;
            frame.when(row.less(queries) & column.less(width), || {
                buffer.store((batch * queries + row) * width + column, &[result.rounded_to(dtype)]);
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
    let mut push = |instruction| {
        instructions.push((instruction, Lane::F32));
        instructions.len() - 1
    };
    let (product, scale) =
        (push(Instruction::Load(access(scores, layout.clone()))), push(Instruction::Constant(attention.scale)));
    let mut score = push(Instruction::Binary(Binary::Multiply, product, scale));
    if let Some(bias) = &attention.bias {
        let bias = push(Instruction::Load(access(BIAS, bias.clone())));
        score = push(Instruction::Binary(Binary::Add, score, bias));
    }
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
