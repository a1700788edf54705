//! Finds `softmax(scale * q · kᵀ + bias) · v`, in the forms that Nx, Axon and Bumblebee trace.

use egg::Id;
use excubecl_ir::{Attention, Binary, Contraction, DType, Lane, Layout, Op, Reduction, Role, Scalar, Type, Unary};

use super::{Rewriter, Term};
use crate::compose::{axes_where, compose_among};

/// `scale * product + bias`
struct Scores {
    product: Id,
    scale: f64,
    bias: Option<Id>,
}

pub fn attention(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let Op::Contract(mix) = &term.op else { return None };
    let (a, b) = (term.operands[0], term.operands[1]);
    let (attention, mut operands, out) =
        fuse(rw, &mix.normalized(), a, b).or_else(|| fuse(rw, &mix.swapped().normalized(), b, a))?;
    let reorder = out.inverse()?;
    // The products have read through the casts of quantized keys and values, which the kernel cannot.
    for operand in &mut operands[1..3] {
        let ty = rw.ty(*operand);
        if ty.dtype.bits() <= 8 {
            *operand = rw.add(Op::Cast, &[*operand], Type::new(DType::BF16, ty.len));
        }
    }
    let dtypes = operands.iter().map(|&operand| rw.ty(operand).dtype).chain([term.ty.dtype]);
    if !dtypes.into_iter().all(|dtype| dtype.lane() == Lane::F32 && dtype.bits() > 8) {
        return None;
    }
    let fused = rw.add(Op::Attention(Box::new(attention)), &operands, term.ty);
    Some(rw.view(&reorder, fused))
}

/// The op, its operands, and where each element of its result belongs in that of `mix`.
fn fuse(rw: &Rewriter, mix: &Contraction, weights: Id, values: Id) -> Option<(Attention, Vec<Id>, Layout)> {
    let key_axis = only(mix.axes(Role::Depth))?;
    let keys = mix.lhs.shape[key_axis];
    let Scores { product, scale, bias } = scores(rw, softmax_input(rw, weights, keys)?)?;
    let Term { op: Op::Contract(similarity), operands: factors, .. } = rw.term(product) else { return None };
    let similarity = similarity.normalized();
    let depth_axis = only(similarity.axes(Role::Depth))?;
    let width_axis = only(mix.axes(Role::Column))?;

    // All of these walk the scores, with the keys last.
    let score_axes = || (0..mix.lhs.rank()).filter(|&axis| axis != width_axis);
    let [scores, value, out] = [&mix.lhs, &mix.rhs, &mix.out].map(|layout| layout.select(score_axes()));
    if mix.lhs.strides[key_axis] != 1 || scores.len() != rw.ty(weights).len || scores.inverse().is_none() {
        return None;
    }
    let mut layouts = [scores.clone(), scores.clone(), scores, value, out];
    let to_similarity = axes_where(&similarity.out, &similarity.out, true).inverse()?;
    for (side, factor) in [&similarity.lhs, &similarity.rhs].into_iter().enumerate() {
        compose_among(&mut layouts, side, &to_similarity)?;
        compose_among(&mut layouts, side, &axes_where(factor, &similarity.out, true))?;
    }
    let bias = bias.map(|bias| match rw.as_view(bias) {
        Some((view, source)) if compose_among(&mut layouts, 2, view).is_some() => source,
        _ => bias,
    });

    let last = layouts[0].rank() - 1;
    let query_side = (0..2).find(|&side| layouts[side].strides[last] == 0 && layouts[side].shape[last] == keys)?;
    let [query, key, bias_layout, value, out] = [query_side, 1 - query_side, 2, 3, 4].map(|at| &layouts[at]);
    let query_axis = (0..last).rev().find(|&axis| key.strides[axis] == 0 && value.strides[axis] == 0);
    let along = |layout: &Layout, axis: Option<usize>| axis.map_or((1, 0), |at| (layout.shape[at], layout.strides[at]));
    let batched = |layout: &Layout, matrix: [(usize, isize); 2]| {
        let batch = layout.select((0..last).filter(|&axis| Some(axis) != query_axis));
        Layout::from_axes(batch.axes().chain(matrix), layout.offset)
    };
    let depth = |side: usize| along([&similarity.lhs, &similarity.rhs][side], Some(depth_axis));
    let attention = Attention {
        query: batched(query, [along(query, query_axis), depth(query_side)]),
        key: batched(key, [along(key, Some(last)), depth(1 - query_side)]),
        value: batched(value, [along(value, Some(last)), along(&mix.rhs, Some(width_axis))]),
        bias: bias.map(|_| batched(bias_layout, [along(bias_layout, query_axis), along(bias_layout, Some(last))])),
        scale: Scalar::from_float(scale, DType::F32),
    };
    let operands = [factors[query_side], factors[1 - query_side], values].into_iter().chain(bias).collect();
    Some((attention, operands, batched(out, [along(out, query_axis), along(&mix.out, Some(width_axis))])))
}

fn only(mut axes: impl Iterator<Item = usize>) -> Option<usize> {
    axes.next().filter(|_| axes.next().is_none())
}

fn binary(rw: &Rewriter, class: Id, op: Binary) -> Option<[Id; 2]> {
    let term = rw.term(class);
    (term.op == Op::Binary(op)).then(|| [term.operands[0], term.operands[1]])
}

/// Tries both orders of a commutative op's operands.
fn either<T>(operands: Option<[Id; 2]>, matches: impl Fn(Id, Id) -> Option<T>) -> Option<T> {
    let [a, b] = operands?;
    matches(a, b).or_else(|| matches(b, a))
}

/// The `x` of `exp(x - max(x)) / sum(exp(x - max(x)))` along rows of `len`.
fn softmax_input(rw: &Rewriter, weights: Id, len: usize) -> Option<Id> {
    let per_row = Layout::reducing(&[rw.ty(weights).len / len, len], |axis| axis == 1).coalesced();
    let broadcast = |class| rw.as_view(class).filter(|(layout, _)| **layout == per_row).map(|(_, source)| source);
    let reduces = |class, op, operand| {
        let term = rw.term(class);
        matches!(&term.op, Op::Reduce(found, layout) if *found == op && *layout == per_row)
            && term.operands[0] == operand
    };
    let divided = binary(rw, weights, Binary::Divide).and_then(|[powers, sums]| Some((powers, broadcast(sums)?)));
    let (powers, sums) = divided.or_else(|| {
        either(binary(rw, weights, Binary::Multiply), |powers, reciprocals| {
            let [one, sums] = binary(rw, broadcast(reciprocals)?, Binary::Divide)?;
            (rw.as_float(one)? == 1.0).then_some((powers, sums))
        })
    })?;
    let Term { op: Op::Unary(Unary::Exp), operands, .. } = rw.term(powers) else { return None };
    let [input, maxima] = binary(rw, operands[0], Binary::Subtract)?;
    (reduces(sums, Reduction::Sum, powers) && reduces(broadcast(maxima)?, Reduction::Max, input)).then_some(input)
}

fn scores(rw: &Rewriter, class: Id) -> Option<Scores> {
    let product = |class| matches!(rw.term(class).op, Op::Contract(_)).then_some(class);
    let scaled = |class, bias| {
        let plain = product(class).map(|product| (product, 1.0));
        let multiplied = || either(binary(rw, class, Binary::Multiply), |a, b| Some((product(a)?, rw.as_float(b)?)));
        let divided =
            || binary(rw, class, Binary::Divide).and_then(|[a, b]| Some((product(a)?, 1.0 / rw.as_float(b)?)));
        let (product, scale) = plain.or_else(multiplied).or_else(divided)?;
        (scale as f32).is_normal().then_some(Scores { product, scale, bias })
    };
    scaled(class, None).or_else(|| either(binary(rw, class, Binary::Add), |a, bias| scaled(a, Some(bias))))
}
