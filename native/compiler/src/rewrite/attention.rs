//! Finds `softmax(scale * q · kᵀ) · v` with its masks and biases, in the forms that Nx, Axon and Bumblebee trace.

mod masks;

use egg::Id;
use excubecl_ir::{Attention, Binary, Contraction, DType, Lane, Layout, Op, Reduction, Role, Scalar, Type, Unary};

use super::{Rewriter, Term};
use crate::compose::{axes_where, compose_among};
use masks::{Adjustment, Kept, Parts, take_apart};

/// The most additions and selects between the product and the softmax.
const MAX_ADJUSTMENTS: usize = 4;

const MIN_THIN_KEYS: usize = 64;

/// `scale * product`, and what is then done to it, in order.
struct Scores {
    product: Id,
    scale: f64,
    adjustments: Vec<Adjustment>,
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
    let is_test = attention.masks.iter().flat_map(|mask| (0..mask.layouts().count()).map(|at| at < mask.tests.len()));
    let is_test = [false; Attention::FIRST_MASK_OPERAND].into_iter().chain(is_test);
    let floats = operands.iter().zip(is_test).filter(|&(_, is_test)| !is_test).map(|(&operand, _)| rw.ty(operand));
    floats.chain([term.ty]).all(|ty| is_wide_float(ty.dtype)).then_some(())?;
    let fused = rw.add(Op::Attention(Box::new(attention)), &operands, term.ty);
    Some(rw.view(&reorder, fused))
}

/// The op, its operands, and where each element of its result belongs in that of `mix`.
fn fuse(rw: &mut Rewriter, mix: &Contraction, weights: Id, values: Id) -> Option<(Attention, Vec<Id>, Layout)> {
    let key_axis = only(mix.axes(Role::Depth))?;
    let keys = mix.lhs.shape[key_axis];
    let input = softmax_input(rw, uncast(rw, weights), keys)?;
    let Scores { product, scale, adjustments } = scores(rw, input, MAX_ADJUSTMENTS)?;
    let Term { op: Op::Contract(similarity), operands: factors, .. } = as_product(rw, product)?.clone() else {
        return None;
    };
    // One short query and a few keys are quicker as the sums that they have become.
    (keys >= MIN_THIN_KEYS || matches!(rw.term(product).op, Op::Contract(_))).then_some(())?;
    let similarity = similarity.normalized();
    let depth_axis = only(similarity.axes(Role::Depth))?;
    let width_axis = only(mix.axes(Role::Column))?;

    // All of these walk the scores, with the keys last.
    let score_axes = || (0..mix.lhs.rank()).filter(|&axis| axis != width_axis);
    let [scores, value, out] = [&mix.lhs, &mix.rhs, &mix.out].map(|layout| layout.select(score_axes()));
    if mix.lhs.strides[key_axis] != 1 || scores.len() != rw.ty(weights).len || scores.inverse().is_none() {
        return None;
    }
    let mut layouts = vec![scores.clone(), scores.clone(), scores, value, out];
    let to_similarity = axes_where(&similarity.out, &similarity.out, true).inverse()?;
    for (side, factor) in [&similarity.lhs, &similarity.rhs].into_iter().enumerate() {
        compose_among(&mut layouts, side, &to_similarity)?;
        compose_among(&mut layouts, side, &axes_where(factor, &similarity.out, true))?;
    }
    let masks = take_apart(rw, &mut layouts, 2, &adjustments);

    let last = layouts[0].rank() - 1;
    let query_side = (0..2).find(|&side| layouts[side].strides[last] == 0 && layouts[side].shape[last] == keys)?;
    let [query, key, value, out] = [query_side, 1 - query_side, 3, 4].map(|at| &layouts[at]);
    let query_axis = (0..last).rev().find(|&axis| key.strides[axis] == 0 && value.strides[axis] == 0);
    let along = |layout: &Layout, axis: Option<usize>| axis.map_or((1, 0), |at| (layout.shape[at], layout.strides[at]));
    let batched = |layout: &Layout, matrix: [(usize, isize); 2]| {
        let batch = layout.select((0..last).filter(|&axis| Some(axis) != query_axis));
        Layout::from_axes(batch.axes().chain(matrix), layout.offset)
    };
    let depth = |side: usize| along([&similarity.lhs, &similarity.rhs][side], Some(depth_axis));
    let of_scores = |at: usize| batched(&layouts[at], [query_axis, Some(last)].map(|axis| along(&layouts[at], axis)));
    let attention = Attention {
        query: batched(query, [along(query, query_axis), depth(query_side)]),
        key: batched(key, [along(key, Some(last)), depth(1 - query_side)]),
        value: batched(value, [along(value, Some(last)), along(&mix.rhs, Some(width_axis))]),
        masks: masks.iter().map(|parts| parts.mask(of_scores)).collect(),
        scale: Scalar::from_float(scale, DType::F32),
    };
    let operands = [factors[query_side], factors[1 - query_side], values].map(|class| rw.egraph.find(class));
    let operands = operands.into_iter().chain(masks.iter().flat_map(Parts::operands)).collect();
    Some((attention, operands, batched(out, [along(out, query_axis), along(&mix.out, Some(width_axis))])))
}

fn is_wide_float(dtype: DType) -> bool {
    dtype.lane() == Lane::F32 && dtype.bits() > 8
}

/// The operand of a cast between f32, f16 and bf16, or else the class itself.
fn uncast(rw: &Rewriter, class: Id) -> Id {
    match rw.term(class) {
        Term { op: Op::Cast, operands, ty, .. }
            if [*ty, rw.ty(operands[0])].iter().all(|ty| is_wide_float(ty.dtype)) =>
        {
            operands[0]
        }
        _ => class,
    }
}

/// As [`uncast`], for a cast that loses nothing.
fn unwidened(rw: &Rewriter, class: Id) -> Id {
    if rw.ty(class).dtype == DType::F32 { uncast(rw, class) } else { class }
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

fn scores(rw: &mut Rewriter, class: Id, adjustments_left: usize) -> Option<Scores> {
    let class = unwidened(rw, class);
    if let Some((product, scale)) = scaled_product(rw, class) {
        return (scale as f32).is_normal().then_some(Scores { product, scale, adjustments: Vec::new() });
    }
    let left = adjustments_left.checked_sub(1)?;
    let (mut inner, adjustment) = if let Some((select, kept)) = Kept::of(rw, class) {
        (scores(rw, kept, left)?, Adjustment::Keep(select))
    } else if let Some([kept, penalty]) = binary(rw, class, Binary::Subtract) {
        (scores(rw, kept, left)?, Adjustment::Add(negated(rw, penalty, MAX_ADJUSTMENTS)))
    } else {
        let [a, b] = binary(rw, class, Binary::Add)?;
        [[a, b], [b, a]].into_iter().find_map(|[kept, bias]| Some((scores(rw, kept, left)?, Adjustment::Add(bias))))?
    };
    inner.adjustments.push(adjustment);
    Some(inner)
}

/// Negates the parts of a penalty, so that they can still be taken apart.
fn negated(rw: &mut Rewriter, class: Id, depth: usize) -> Id {
    let Term { op, mut operands, ty, .. } = rw.term(class).clone();
    match op {
        Op::Constant(scalar) => rw.constant(Scalar::from_float(-scalar.to_float(ty.dtype.lane()), ty.dtype), ty),
        Op::View(_) | Op::Binary(Binary::Add) | Op::Select if depth > 0 => {
            let values = operands.iter_mut().skip(usize::from(op == Op::Select));
            values.for_each(|value| *value = negated(rw, *value, depth - 1));
            rw.add(op, &operands, ty)
        }
        _ => rw.add(Op::Unary(Unary::Negate), &[class], ty),
    }
}

/// The class's best form, or else one that it had before it became a sum, if that is a product.
fn as_product(rw: &Rewriter, class: Id) -> Option<&Term> {
    std::iter::once(rw.term(class)).chain(&rw.egraph[class].nodes).find(|form| matches!(form.op, Op::Contract(_)))
}

fn scaled_product(rw: &Rewriter, class: Id) -> Option<(Id, f64)> {
    let product = |class| Some(unwidened(rw, class)).filter(|&class| as_product(rw, class).is_some());
    let multiplied = || either(binary(rw, class, Binary::Multiply), |a, b| Some((product(a)?, rw.as_float(b)?)));
    let divided = || binary(rw, class, Binary::Divide).and_then(|[a, b]| Some((product(a)?, 1.0 / rw.as_float(b)?)));
    product(class).map(|product| (product, 1.0)).or_else(multiplied).or_else(divided)
}
