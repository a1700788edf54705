//! Looks up a few elements of a large table without making the table, be it an identity, an outer product, a
//! function or a reduction of a loop's state, a padded or reordered tensor, or the result of another lookup.

use std::ops::Range;

use egg::Id;
use excubecl_ir::{Binary, Compare, DType, DynamicAxis, Gather, Layout, Op, Scalar, Type};

use super::views::gather_layouts;
use super::{Rewriter, Term};
use crate::compose::{as_box, compose_each};

/// A smaller table takes less time to make than the lookups in each of its sources do.
const MIN_TABLE_LEN: usize = 256;
/// Looking an element up takes as long as computing about this many in a row.
const ELEMENTS_PER_LOOKUP: usize = 8;
/// Bounds the search for each gather.
const MAX_NODES: usize = 24;
/// Finding the part that an element is in, and its place there, takes as long as copying about this many for each part.
const ELEMENTS_PER_PART: usize = 256;
/// A padded matrix has five.
const MAX_PARTS: usize = 8;

/// Otherwise a branch in a loop would fill the table on each trip.
pub fn gather_of_constant(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let Op::Gather(_) = term.op else { return None };
    rw.as_constant(term.operands[0]).map(|scalar| rw.constant(scalar, term.ty))
}

pub fn gather_before_computing(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let (Op::Gather(_), table) = (&term.op, term.operands[0]) else { return None };
    let len = Some(rw.ty(table).len).filter(|&len| len >= MIN_TABLE_LEN)?;
    let is_quicker = |lookups: usize| term.ty.len.saturating_mul(lookups.max(1) * ELEMENTS_PER_LOOKUP) <= len;
    match rw.term(table).op {
        Op::Iota if is_quicker(1) => gathered_positions(rw, term),
        ref op if op.is_elementwise() && is_quicker(sources(rw, table)?.len()) => Some(gather_from_operands(rw, term)),
        _ => None,
    }
}

/// The values that a short run of elementwise ops makes the class from.
fn sources(rw: &Rewriter, class: Id) -> Option<Vec<&Term>> {
    let (mut pending, mut found) = (vec![class], Vec::new());
    for _ in 0..MAX_NODES {
        let Some(class) = pending.pop() else { break };
        match rw.term(class) {
            Term { op: Op::Constant(_), .. } => {}
            Term { op, operands, .. } if op.is_elementwise() => pending.extend(operands),
            source => found.push(source),
        }
    }
    pending.is_empty().then_some(found)
}

/// Looks in each part of a joined or padded tensor, and keeps what came from the right one.
pub fn gather_before_joining(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let Op::Gather(_) = term.op else { return None };
    let Term { op: Op::Assemble(layouts), operands: parts, ty, .. } = rw.term(term.operands[0]).clone() else {
        return None;
    };
    let is_quicker = parts.len() <= MAX_PARTS && term.ty.len.saturating_mul(parts.len() * ELEMENTS_PER_PART) <= ty.len;
    let nests = parts.iter().any(|&part| matches!(rw.term(part).op, Op::Assemble(_)));
    (is_quicker && !nests && i32::try_from(ty.len).is_ok()).then_some(())?;
    let boxes: Vec<_> = layouts.iter().map(|layout| as_box(layout, ty.len)).collect::<Option<_>>()?;

    let mut found = None;
    for ((shape, start), (layout, &part)) in boxes.iter().zip(layouts.iter().zip(&parts)) {
        let (own, whole) = (Layout::contiguous(&layout.shape), Layout::contiguous(&[term.ty.len]));
        let (mut axes, mut operands) = (Vec::new(), vec![part]);
        let mut is_inside = rw.constant(Scalar(1), Type::new(DType::U8, term.ty.len));
        for (axis, (size, stride)) in own.axes().enumerate() {
            let (index, is_within) = index_within(rw, term, shape, axis, start[axis]..start[axis] + size);
            is_inside = rw.add(Op::Binary(Binary::Min), &[is_inside, is_within], rw.ty(is_inside));
            axes.push((DynamicAxis { stride: stride as usize, limit: size - 1 }, whole.clone()));
            operands.push(index);
        }
        let gather = Gather { layout: Layout::uniform(&whole.shape, 0), axes };
        let value = match rw.as_constant(part) {
            Some(scalar) => rw.constant(scalar, term.ty),
            None => rw.add(Op::Gather(Box::new(gather)), &operands, term.ty),
        };
        found = Some(found.map_or(value, |other| rw.add(Op::Select, &[is_inside, value, other], term.ty)));
    }
    found
}

/// How far into the range each element that the gather reads is, along an axis of its table, and whether it is inside.
fn index_within(rw: &mut Rewriter, gather: &Term, shape: &[usize], axis: usize, range: Range<usize>) -> (Id, Id) {
    let ty = Type::new(DType::U32, gather.ty.len);
    let iota = rw.add(Op::Iota, &[], Type::new(ty.dtype, shape[axis]));
    let indices = rw.view(&Layout::reducing(shape, |other| other != axis), iota);
    let index = rw.add(gather.op.clone(), &[&[indices], &gather.operands[1..]].concat(), ty);
    let [start, len] = [range.start, range.len()].map(|number| rw.constant(Scalar(number as u64), ty));
    // Before the start, it wraps to more than any length.
    let index = rw.add(Op::Binary(Binary::Subtract), &[index, start], ty);
    (index, rw.add(Op::Compare(Compare::Less), &[index, len], Type::new(DType::U8, ty.len)))
}

/// Reduces only the rows that are looked up.
pub fn gather_before_reducing(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let Op::Gather(gather) = &term.op else { return None };
    let Term { op: Op::Reduce(reduction, results), operands, ty, .. } = rw.term(term.operands[0]).clone() else {
        return None;
    };
    (results.len() >= MIN_TABLE_LEN && term.ty.len.saturating_mul(ELEMENTS_PER_LOOKUP) <= ty.len).then_some(())?;
    let source = Layout::contiguous(&results.shape);
    let (reduced, kept): (Vec<_>, Vec<_>) = (0..results.rank()).partition(|&axis| results.strides[axis] == 0);
    results.select(kept.iter().copied()).is_identity(ty.len).then_some(())?;

    let (row, rank) = (source.select(reduced), gather.layout.rank());
    let reach = gather.layout.with_dynamic(gather.axes.iter().map(|(axis, _)| *axis)).through(&source.select(kept))?;
    let with_row = |indices: &Layout| {
        Layout::from_axes(indices.axes().chain(row.shape.iter().map(|&size| (size, 0))), indices.offset)
    };
    let moved = |((axis, indices), &stride): (&(DynamicAxis, Layout), &isize)| {
        (DynamicAxis { stride: stride as usize, ..*axis }, with_row(indices))
    };
    let axes = gather.axes.iter().zip(&reach.strides[rank..]).map(moved).collect();
    let layout = Layout::from_axes(reach.axes().take(rank).chain(row.axes()), reach.offset);
    let terms = Type::new(rw.ty(operands[0]).dtype, layout.len());
    let operands = [&operands[..], &term.operands[1..]].concat();
    let rows = rw.add(Op::Gather(Box::new(Gather { layout, axes })), &operands, terms);
    // The whole reduction would have computed its terms as it went.
    (longest_new_table(rw, rows)? <= ty.len).then_some(())?;
    Some(rw.add(Op::Reduce(reduction, with_row(&Layout::contiguous(&[term.ty.len]))), &[rows], term.ty))
}

/// The most elements that are stored only so that the class can look some of them up.
fn longest_new_table(rw: &Rewriter, class: Id) -> Option<usize> {
    let gathers = sources(rw, class)?.into_iter().filter(|source| matches!(source.op, Op::Gather(_)));
    let tables = gathers.map(|gather| rw.term(gather.operands[0]));
    let is_new =
        |table: &&Term| table.op.is_elementwise() || matches!(table.op, Op::View(_) | Op::Gather(_) | Op::Iota);
    Some(tables.filter(is_new).map(|table| table.ty.len).max().unwrap_or(0))
}

/// Takes each position apart into an index for each axis of a view, where the two maps do not compose, as when a
/// transposed matrix is flattened.
pub fn gather_before_reordering(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let Op::Gather(_) = term.op else { return None };
    let (view, source) = rw.as_view(term.operands[0]).map(|(view, source)| (view.clone(), source))?;
    let is_quicker = term.ty.len.saturating_mul(view.rank() * ELEMENTS_PER_PART) <= view.len();
    (is_quicker && u32::try_from(view.len()).is_ok() && view.strides.iter().all(|&stride| stride >= 0)).then_some(())?;

    let (ty, whole) = (Type::new(DType::U32, term.ty.len), Layout::contiguous(&[term.ty.len]));
    let mut rest = gathered_positions(rw, &Term { ty, ..term.clone() })?;
    let (mut axes, mut operands) = (Vec::new(), vec![source]);
    for (size, stride) in view.axes().rev() {
        let divisor = rw.constant(Scalar(size as u64), ty);
        axes.push((DynamicAxis { stride: stride as usize, limit: size - 1 }, whole.clone()));
        operands.push(rw.add(Op::Binary(Binary::Remainder), &[rest, divisor], ty));
        rest = rw.add(Op::Binary(Binary::Divide), &[rest, divisor], ty);
    }
    let gather = Gather { layout: Layout::uniform(&whole.shape, view.offset), axes };
    Some(rw.add(Op::Gather(Box::new(gather)), &operands, term.ty))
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
