//! Rules that turn chains of index maps into one.

use egg::Id;
use excubecl_ir::{Binary, DType, DynamicAxis, Gather, Layout, Op, Place, Scalar, Type, Unary};

use super::affine::{scaled, trace_indices};
use super::lookups::{
    gather_before_computing, gather_before_joining, gather_before_reducing, gather_before_reordering,
    gather_of_constant, gather_of_gather,
};
use super::repeats::update_before_repeating;
use super::updates::{choose_before_updating, update_before_reordering};
use super::widening::gather_before_widening;
use super::{Rewriter, Rule, Term};
use crate::compose::{as_box, compose_among, compose_each, sum};

pub const RULES: &[(&str, Rule)] = &[
    ("simplify-layout", simplify_layout),
    ("compose-views", compose_views),
    ("view-of-literal", view_of_literal),
    ("view-of-part", view_of_part),
    ("view-of-gather", view_of_gather),
    ("gather-of-constant", gather_of_constant),
    ("gather-of-view", gather_of_view),
    ("gather-before-widening", gather_before_widening),
    ("absorb-index-view", absorb_index_view),
    ("static-index", static_index),
    ("gather-before-computing", gather_before_computing),
    ("gather-before-joining", gather_before_joining),
    ("gather-before-reducing", gather_before_reducing),
    ("gather-before-reordering", gather_before_reordering),
    ("gather-of-gather", gather_of_gather),
    ("static-start", static_start),
    ("update-before-reordering", update_before_reordering),
    ("choose-before-updating", choose_before_updating),
    ("update-before-repeating", update_before_repeating),
    ("join-of-slices", join_of_slices),
    ("fill-only-borders", fill_only_borders),
];

fn simplify_layout(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let first = term.operands[0];
    let is_reducible = |layout: &Layout| layout.coalesced().rank() < layout.rank();
    match &term.op {
        Op::View(layout) if is_reducible(layout) || layout.is_identity(rw.ty(first).len) => {
            Some(rw.view(layout, first))
        }
        Op::Reduce(op, layout) if is_reducible(layout) => {
            Some(rw.add(Op::Reduce(*op, layout.coalesced()), &[first], term.ty))
        }
        Op::Gather(gather) if gather.axes.is_empty() => Some(rw.view(&gather.layout, first)),
        Op::Place(place) if place.layout.is_identity(term.ty.len) => Some(term.operands[1]),
        Op::Assemble(layouts) if layouts[0].is_identity(term.ty.len) => Some(first),
        _ => None,
    }
}

/// A view's layout, and the best form of its source.
fn viewed<'a>(rw: &'a Rewriter, term: &'a Term) -> Option<(&'a Layout, &'a Term)> {
    if let Op::View(layout) = &term.op { Some((layout, rw.term(term.operands[0]))) } else { None }
}

fn compose_views(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let (outer, _) = viewed(rw, term)?;
    let (inner, source) = rw.as_view(term.operands[0])?;
    Some(rw.view(&outer.reshaped_through(inner)?, source))
}

fn view_of_literal(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let (layout, Term { op: Op::Literal(bytes), .. }) = viewed(rw, term)? else { return None };
    let dtype = term.ty.dtype;
    let scalar = layout.is_uniform().then(|| Scalar::read(&bytes[layout.offset * dtype.size()..], dtype))?;
    Some(rw.constant(scalar, term.ty))
}

/// A view that stays inside one part of a joined value reads that part.
fn view_of_part(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    /// Searching more parts for every view would make unstacking quadratic.
    const MAX_PARTS: usize = 64;
    let (view, Term { op: Op::Assemble(layouts), operands, .. }) = viewed(rw, term)? else { return None };
    let reach = view.extent()?;
    let (layout, part) = layouts.iter().zip(operands).take(MAX_PARTS).find_map(|(layout, &part)| {
        let covers =
            layout.is_contiguous() && layout.offset <= reach.start && reach.end <= layout.offset + layout.len();
        match covers {
            true => Some((Layout { offset: view.offset - layout.offset, ..view.clone() }, part)),
            false => (layout.coalesced() == *view).then(|| (Layout::contiguous(&[view.len()]), part)),
        }
    })?;
    Some(rw.view(&layout, part))
}

/// A gather's own layout, then those of its indices.
pub fn gather_layouts(gather: &Gather) -> Vec<Layout> {
    std::iter::once(&gather.layout).chain(gather.axes.iter().map(|(_, layout)| layout)).cloned().collect()
}

/// The inverse of [`gather_layouts`].
pub fn with_layouts(gather: &Gather, mut layouts: Vec<Layout>) -> Op {
    let layout = layouts.remove(0);
    Op::Gather(Box::new(Gather { layout, axes: gather.axes.iter().map(|(axis, _)| *axis).zip(layouts).collect() }))
}

fn view_of_gather(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let (view, Term { op: Op::Gather(gather), operands, .. }) = viewed(rw, term)? else { return None };
    // A broadcast or an overlap would repeat each lookup.
    if view.distinct_len().min(view.extent()?.len()) < view.len() {
        return None;
    }
    let op = with_layouts(gather, compose_each(view, gather_layouts(gather).iter())?);
    Some(rw.add(op, &operands.clone(), term.ty))
}

fn gather_of_view(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let Op::Gather(gather) = &term.op else { return None };
    let (view, source) = rw.as_view(term.operands[0])?;
    let splits = gather.layout.splits_for(view);
    let layout = gather.layout.split(&splits);
    let composed = layout.with_dynamic(gather.axes.iter().map(|(axis, _)| *axis)).through(view)?;
    let (mut moved, strides) = (composed.select(0..layout.rank()), &composed.strides[layout.rank()..]);
    let mut operands = [&[source], &term.operands[1..]].concat();
    // An axis that runs backwards is taken from its far end, which is worth the arithmetic on a few indices.
    let are_few = |index| rw.ty(index).len <= (view.len() / 64).max(1);
    strides.iter().zip(&operands[1..]).all(|(&stride, &index)| stride >= 0 || are_few(index)).then_some(())?;
    let mut axes = Vec::new();
    for (((axis, indices), &stride), index) in gather.axes.iter().zip(strides).zip(&mut operands[1..]) {
        if stride < 0 {
            moved.offset -= axis.limit * stride.unsigned_abs();
            let limit = i32::try_from(axis.limit).ok()?.into();
            let forwards = rw.clamped(*index, 0, limit);
            let limit = rw.constant(Scalar::from_integer(limit, DType::S32), rw.ty(forwards));
            *index = rw.add(Op::Binary(Binary::Subtract), &[limit, forwards], rw.ty(forwards));
        }
        axes.push((DynamicAxis { stride: stride.unsigned_abs(), ..*axis }, indices.split(&splits)));
    }
    Some(rw.add(Op::Gather(Box::new(Gather { layout: moved, axes })), &operands, term.ty))
}

impl Rewriter {
    /// Integers of any type as s32, within bounds that fit it.
    pub(super) fn clamped(&mut self, mut class: Id, least: i128, greatest: i128) -> Id {
        let ty = self.ty(class);
        let (low, high) = ty.dtype.integer_range();
        for (op, bound) in [(Binary::Max, least), (Binary::Min, greatest)] {
            let bound = self.constant(Scalar::from_integer(bound.clamp(low, high), ty.dtype), ty);
            class = self.add(Op::Binary(op), &[class, bound], ty);
        }
        self.add(Op::Cast, &[class], Type::new(DType::S32, ty.len))
    }
}

fn absorb_index_view(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let Op::Gather(gather) = &term.op else { return None };
    let (mut layouts, mut operands) = (gather_layouts(gather), term.operands.clone());
    for (at, operand) in operands.iter_mut().enumerate().skip(1) {
        if let Some((view, source)) = rw.as_view(*operand)
            && compose_among(&mut layouts, at, view).is_some()
        {
            *operand = source;
        }
    }
    (operands != term.operands).then(|| rw.add(with_layouts(gather, layouts), &operands, term.ty))
}

/// How far a constant index moves along its axis.
fn constant_offset(rw: &Rewriter, index: Id, axis: DynamicAxis) -> Option<usize> {
    let index = rw.as_constant(index)?.to_integer(rw.ty(index).dtype.lane());
    Some(index.clamp(0, axis.limit as i128) as usize * axis.stride)
}

/// Indices that are constant, or that follow a pattern, become part of the layout.
fn static_index(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let Op::Gather(gather) = &term.op else { return None };
    let (at, mut layouts) =
        gather.axes.iter().zip(&term.operands[1..]).enumerate().find_map(|(at, ((axis, _), &index))| {
            let mut layouts = gather_layouts(gather);
            let moved = if let Some(offset) = constant_offset(rw, index, *axis) {
                Layout::uniform(&gather.layout.shape, offset)
            } else {
                layouts = trace_indices(rw, index, &layouts, 1 + at, axis.limit)?;
                scaled(&layouts[1 + at], *axis)
            };
            layouts[0] = sum(&layouts[0], &moved);
            Some((at, layouts))
        })?;
    let (mut gather, mut operands) = ((**gather).clone(), term.operands.clone());
    gather.axes.remove(at);
    layouts.remove(1 + at);
    operands.remove(1 + at);
    Some(rw.add(with_layouts(&gather, layouts), &operands, term.ty))
}

fn static_start(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let Op::Place(old) = &term.op else { return None };
    let mut place = Place { layout: old.layout.clone(), axes: Vec::new() };
    let mut operands = term.operands[..2].to_vec();
    for (&axis, &start) in old.axes.iter().zip(&term.operands[2..]) {
        match if axis.limit == 0 { Some(0) } else { constant_offset(rw, start, axis) } {
            Some(offset) => place.layout.offset += offset,
            None => {
                place.axes.push(axis);
                operands.push(start);
            }
        }
    }
    (place.axes.len() < old.axes.len()).then(|| rw.add(Op::Place(Box::new(place)), &operands, term.ty))
}

/// Two slices of one value, joined in any order and one perhaps negated, are a view of it. So a token's rotary
/// embedding is one kernel.
fn join_of_slices(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    /// Shorter runs would leave vectors mostly empty.
    const MIN_RUN: usize = 16;
    /// For more, a reader that is cut in two at the seam is quicker, although it is one more launch.
    const MAX_LEN: usize = 16 << 10;
    (term.ty.len <= MAX_LEN).then_some(())?;
    let (Op::Assemble(layouts), &[first, second]) = (&term.op, &term.operands[..]) else { return None };
    let slice = |part: Id| {
        let is_negated = rw.term(part).op == Op::Unary(Unary::Negate);
        // A slice of a product has a better form, which would compute the product piece by piece.
        let forms = &rw.egraph[if is_negated { rw.term(part).operands[0] } else { part }].nodes;
        forms.iter().find_map(|form| match &form.op {
            Op::View(layout) => Some((layout.coalesced(), rw.egraph.find(form.operands[0]), is_negated)),
            _ => None,
        })
    };
    let [(a, source, negates_a), (b, other, negates_b)] = [slice(first)?, slice(second)?];
    let stacked = |a: &Layout, b: &Layout| {
        let parts = [(2, b.offset as isize - a.offset as isize)];
        a.axes().eq(b.axes()).then(|| Layout::from_axes(parts.into_iter().chain(a.axes()), a.offset))
    };
    let to_parts = stacked(&layouts[0].coalesced(), &layouts[1].coalesced())?.inverse()?;
    let view = to_parts.reshaped_through(&stacked(&a, &b)?)?;
    let which = to_parts.reshaped_through(&Layout::from_axes([(2, 1), (a.len(), 0)], 0))?;
    let has_long_runs =
        |layout: &Layout, step| layout.axes().last().is_some_and(|(len, own)| own == step && len >= MIN_RUN);
    (source == other && has_long_runs(&view, 1) && has_long_runs(&which, 0) && !(negates_a && negates_b))
        .then_some(())?;

    let plain = rw.view(&view, source);
    if !negates_a && !negates_b {
        return Some(plain);
    }
    let negated = rw.add(Op::Unary(Unary::Negate), &[plain], term.ty);
    let parts = rw.add(Op::Iota, &[], Type::new(DType::U8, 2));
    let is_second = rw.view(&which, parts);
    Some(rw.add(
        Op::Select,
        &if negates_a { [is_second, plain, negated] } else { [is_second, negated, plain] },
        term.ty,
    ))
}

/// Padding, and the gradient of a slice, write their fill only around the tensor, and their readers may skip both.
fn fill_only_borders(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    /// Filling less than this twice is quicker than a kernel for each border.
    const MIN_BYTES: usize = 16 << 10;
    let (Op::Place(place), &[fill, update]) = (&term.op, &term.operands[..]) else { return None };
    let is_uniform = rw.as_constant(fill).is_some() || rw.as_view(fill).is_some_and(|(layout, _)| layout.is_uniform());
    let (shape, start) = as_box(&place.layout, term.ty.len).filter(|_| is_uniform && term.ty.size() >= MIN_BYTES)?;
    let (mut layouts, mut parts, mut inside) = (vec![place.layout.clone()], vec![update], Layout::contiguous(&shape));
    for (axis, &len) in place.layout.shape.iter().enumerate() {
        let [before, middle, after] =
            [(0, start[axis]), (start[axis], start[axis] + len), (start[axis] + len, shape[axis])]
                .map(|(from, to)| inside.clone().narrowed(axis, from, to - from, 1));
        for border in [before, after].into_iter().filter(|border| !border.is_empty()) {
            parts.push(rw.view(&Layout::uniform(&[border.len()], 0), fill));
            layouts.push(border);
        }
        inside = middle;
    }
    Some(rw.add(Op::Assemble(layouts), &parts, term.ty))
}
