//! Looks up a few elements of a large table without making the table, be it an identity, an outer product, a
//! function of a loop's state or the result of another lookup.

use egg::Id;
use excubecl_ir::{Binary, DType, DynamicAxis, Gather, Layout, Op, Scalar, Type};

use super::views::gather_layouts;
use super::{Rewriter, Term};
use crate::compose::compose_each;

/// A smaller table takes less time to make than the lookups in each of its sources do.
const MIN_TABLE_LEN: usize = 256;
/// Looking an element up takes as long as computing about this many in a row.
const ELEMENTS_PER_LOOKUP: usize = 8;
/// Bounds the search for each gather.
const MAX_NODES: usize = 24;

pub fn gather_before_computing(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let (Op::Gather(_), table) = (&term.op, term.operands[0]) else { return None };
    let len = Some(rw.ty(table).len).filter(|&len| len >= MIN_TABLE_LEN)?;
    let is_quicker = |sources: usize| term.ty.len.saturating_mul(sources.max(1) * ELEMENTS_PER_LOOKUP) <= len;
    match rw.term(table).op {
        Op::Iota if is_quicker(1) => gathered_positions(rw, term),
        ref op if op.is_elementwise() && is_quicker(source_count(rw, table)?) => Some(gather_from_operands(rw, term)),
        _ => None,
    }
}

/// How many values a short run of elementwise ops makes the class from.
fn source_count(rw: &Rewriter, class: Id) -> Option<usize> {
    let (mut pending, mut count) = (vec![class], 0);
    for _ in 0..MAX_NODES {
        let Some(class) = pending.pop() else { break };
        match rw.term(class) {
            Term { op: Op::Constant(_), .. } => {}
            Term { op, operands, .. } if op.is_elementwise() => pending.extend(operands),
            _ => count += 1,
        }
    }
    pending.is_empty().then_some(count)
}

/// `x[i][j]` is one lookup, and not a copy of a row and then another.
pub fn gather_of_gather(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let Op::Gather(outer) = &term.op else { return None };
    let Term { op: Op::Gather(inner), operands, ty, .. } = rw.term(term.operands[0]) else { return None };
    (term.ty.len * 2 <= ty.len).then_some(())?;

    // With the outer gather's run-time axes after its own, which may have been split.
    let reach = outer.layout.with_dynamic(outer.axes.iter().map(|(axis, _)| *axis));
    let composed = compose_each(&reach, gather_layouts(inner).iter())?;
    let rank = composed[0].rank() - outer.axes.len();
    let is_unsplit = composed[0].shape[rank..] == reach.shape[outer.layout.rank()..];
    let keeps_inner_indices = composed[1..].iter().all(|layout| layout.strides[rank..].iter().all(|&step| step == 0));
    (is_unsplit && keeps_inner_indices).then_some(())?;

    let layout = composed[0].select(0..rank);
    let mut axes: Vec<_> =
        inner.axes.iter().zip(&composed[1..]).map(|((axis, _), indices)| (*axis, indices.select(0..rank))).collect();
    for ((axis, indices), &stride) in outer.axes.iter().zip(&composed[0].strides[rank..]) {
        let indices = Layout::contiguous(&layout.shape).through(indices)?;
        axes.push((DynamicAxis { stride: stride.try_into().ok()?, ..*axis }, indices));
    }
    let operands = [&operands[..], &term.operands[1..]].concat();
    Some(rw.add(Op::Gather(Box::new(Gather { layout, axes })), &operands, term.ty))
}

/// A gather from an elementwise op's result, as that op on gathers from its operands.
pub fn gather_from_operands(rw: &mut Rewriter, gather: &Term) -> Id {
    let Term { op, mut operands, .. } = rw.term(gather.operands[0]).clone();
    for operand in &mut operands {
        let ty = Type::new(rw.ty(*operand).dtype, gather.ty.len);
        *operand = match rw.as_constant(*operand) {
            Some(scalar) => rw.constant(scalar, ty),
            None => rw.add(gather.op.clone(), &[&[*operand], &gather.operands[1..]].concat(), ty),
        };
    }
    rw.add(op, &operands, gather.ty)
}

/// A gather from an iota is the positions that it would read.
fn gathered_positions(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let Op::Gather(gather) = &term.op else { return None };
    i32::try_from(rw.ty(term.operands[0]).len).ok()?;
    let ty = Type::new(DType::S32, term.ty.len);
    let mut terms = Vec::new();
    for (along, (size, stride)) in gather.layout.axes().enumerate().filter(|(_, (_, stride))| *stride != 0) {
        let iota = rw.add(Op::Iota, &[], Type::new(ty.dtype, size));
        terms.push((rw.view(&Layout::reducing(&gather.layout.shape, |axis| axis != along), iota), stride as i128));
    }
    for ((axis, layout), &indices) in gather.axes.iter().zip(&term.operands[1..]) {
        let indices = rw.clamped(indices, 0, axis.limit as i128);
        terms.push((rw.view(layout, indices), axis.stride as i128));
    }
    let mut positions = rw.constant(Scalar::from_integer(gather.layout.offset as i128, ty.dtype), ty);
    for (indices, stride) in terms {
        let stride = rw.constant(Scalar::from_integer(stride, ty.dtype), ty);
        let steps = rw.add(Op::Binary(Binary::Multiply), &[indices, stride], ty);
        positions = rw.add(Op::Binary(Binary::Add), &[positions, steps], ty);
    }
    Some(rw.add(Op::Cast, &[positions], term.ty))
}
