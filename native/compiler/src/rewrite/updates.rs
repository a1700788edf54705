//! Keeps small updates in place where the ops around them would copy the whole tensor, as on each trip of a loop.

use egg::Id;
use excubecl_ir::{DType, DynamicAxis, Gather, Layout, Op, Place, Routine, Scalar, Scatter, Type};

use super::{Rewriter, Term};

/// Choosing among fewer elements takes less time than finding and reading back those that are updated.
const MIN_LEN: usize = 32;
/// Updates to a larger share of the whole are better chosen in one pass.
const MIN_WHOLES_PER_UPDATE: usize = 4;
/// Bounds the search for the tensor that both choices come from.
const MAX_UPDATES: usize = 64;

/// A choice between a tensor and the same tensor after small updates only chooses what the updates write.
pub fn choose_before_updating(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let (Op::Select, &[predicate, then, otherwise]) = (&term.op, &term.operands[..]) else { return None };
    let (spread, flags) = rw.as_view(predicate).filter(|(layout, _)| layout.is_uniform() && term.ty.len >= MIN_LEN)?;
    let flag = Flag { flags, offset: spread.offset };

    // A target is older than its update, so undoing the younger side's last update leads to what they share.
    let (mut sides, mut undone) = ([then, otherwise], Vec::new());
    while rw.age(sides[0]) != rw.age(sides[1]) {
        let side = usize::from(rw.age(sides[1]) > rw.age(sides[0]));
        let update = as_update(rw, sides[side]).filter(|_| undone.len() < MAX_UPDATES)?;
        sides[side] = update.operands[0];
        undone.push((update.clone(), side));
    }
    let written: usize = undone.iter().map(|(update, _)| written_len(rw, update)).sum();
    if written * MIN_WHOLES_PER_UPDATE > term.ty.len {
        return None;
    }
    let mut tensor = sides[0];
    for (update, side) in undone.into_iter().rev() {
        tensor = redo(rw, update, tensor, flag, side);
    }
    Some(tensor)
}

/// An update between a transpose and its inverse goes to the tensor as it lies.
pub fn update_before_reordering(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let Op::View(back) = &term.op else { return None };
    let update = as_update(rw, term.operands[0])?;
    let (forth, tensor) = rw.as_view(update.operands[0])?;
    let is_undone = forth.len() == term.ty.len && back.reshaped_through(forth)?.is_identity(rw.ty(tensor).len);
    (is_undone && written_len(rw, update) * MIN_WHOLES_PER_UPDATE <= term.ty.len).then_some(())?;

    let reordered = |layout: &Layout, axes: &[DynamicAxis]| {
        let reach = layout.with_dynamic(axes.iter().copied()).through(forth)?;
        let moved =
            |(axis, &stride): (&DynamicAxis, &isize)| Some(DynamicAxis { stride: stride.try_into().ok()?, ..*axis });
        let axes = axes.iter().zip(&reach.strides[layout.rank()..]).map(moved).collect::<Option<_>>()?;
        Some((reach.select(0..layout.rank()), axes))
    };
    let operands = [&[tensor], &update.operands[1..]].concat();
    if let Op::Place(place) = &update.op {
        let (layout, axes) = reordered(&place.layout, &place.axes)?;
        return Some(rw.add(Op::Place(Box::new(Place { layout, axes })), &operands, term.ty));
    }
    let scatter = as_scatter(update)?;
    let (slice, axes) = reordered(&scatter.slice, &scatter.axes)?;
    let routine = Routine::Scatter(Scatter { slice, axes, ..*scatter });
    Some(rw.add_tuple(Op::Routine(Box::new(routine)), &operands, &[term.ty])[0])
}

/// The one element that the predicate repeats.
#[derive(Clone, Copy)]
struct Flag {
    flags: Id,
    offset: usize,
}

impl Flag {
    /// `chosen` where the predicate picks this side, 0 for the first and 1 for the second, and else `other`.
    fn choose(self, rw: &mut Rewriter, side: usize, chosen: Id, other: Id) -> Id {
        let ty = rw.ty(chosen);
        let predicate = rw.view(&Layout::uniform(&[ty.len], self.offset), self.flags);
        let operands = if side == 0 { [predicate, chosen, other] } else { [predicate, other, chosen] };
        rw.add(Op::Select, &operands, ty)
    }
}

/// The `place` or scatter that makes the class. Its first operand is the target.
fn as_update(rw: &Rewriter, class: Id) -> Option<&Term> {
    let term = rw.term(class);
    match term.op {
        Op::Place(_) => Some(term),
        Op::Result(_) => Some(rw.term(term.operands[0])).filter(|tuple| as_scatter(tuple).is_some()),
        _ => None,
    }
}

fn as_scatter(term: &Term) -> Option<&Scatter> {
    let Op::Routine(routine) = &term.op else { return None };
    if let Routine::Scatter(scatter) = &**routine { Some(scatter) } else { None }
}

fn written_len(rw: &Rewriter, update: &Term) -> usize {
    rw.ty(update.operands[if as_scatter(update).is_some() { 2 } else { 1 }]).len
}

/// Applies the update to `target`, so that it changes nothing unless its side is chosen.
fn redo(rw: &mut Rewriter, update: Term, target: Id, flag: Flag, side: usize) -> Id {
    let (Term { op, mut operands, .. }, ty) = (update, rw.ty(target));
    operands[0] = target;
    if let Op::Place(place) = &op {
        let everywhere = Layout::uniform(&place.layout.shape, 0);
        let axes = place.axes.iter().map(|&axis| (axis, everywhere.clone())).collect();
        let read = Op::Gather(Box::new(Gather { layout: place.layout.clone(), axes }));
        let old = rw.add(read, &[&[target], &operands[2..]].concat(), rw.ty(operands[1]));
        operands[1] = flag.choose(rw, side, operands[1], old);
        return rw.add(op, &operands, ty);
    }
    // A scatter skips an index of -1.
    let own = rw.ty(operands[1]);
    let signed = if own.dtype.is_signed_integer() { own } else { Type::new(DType::S64, own.len) };
    let indices = rw.add(Op::Cast, &[operands[1]], signed);
    let nowhere = rw.constant(Scalar::from_integer(-1, signed.dtype), signed);
    operands[1] = flag.choose(rw, side, indices, nowhere);
    rw.add_tuple(op, &operands, &[ty])[0]
}
