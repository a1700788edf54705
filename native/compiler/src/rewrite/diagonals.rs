//! What depends only on the distance between two indices is a vector, viewed along a matrix's diagonals.
//!
//! So a causal or windowed mask, or a bias by relative position, takes the work and memory of one row and one column.

use egg::Id;
use excubecl_ir::{Binary, DType, Layout, Op, Scalar, Type};

use super::views::{gather_layouts, with_layouts};
use super::{Rewriter, Rule, Term};
use crate::compose::compose_each;

pub const RULES: &[(&str, Rule)] =
    &[("distance-of-indices", distance_of_indices), ("compute-on-diagonals", compute_on_diagonals)];

/// A smaller matrix is quicker to compute in its reader than a vector is in one more kernel.
const MIN_SIDE: usize = 16;

/// Bounds the search through a run of additions.
const MAX_DEPTH: usize = 6;

/// A value that goes up by 1 from each element to the next.
#[derive(Clone, Copy)]
pub enum Ramp {
    /// From this number, and exactly.
    From(i128),
    /// From any integer, so it may wrap.
    Wrapping,
}

impl Ramp {
    pub fn of(rw: &Rewriter, class: Id) -> Option<Ramp> {
        ramp_within(rw, class, MAX_DEPTH)
    }

    fn shifted(self, by: i128) -> Ramp {
        if let Ramp::From(start) = self { Ramp::From(start + by) } else { self }
    }

    /// What a value of this type makes of it.
    fn stored_as(self, ty: Type) -> Option<Ramp> {
        let (least, greatest) = match ty.dtype {
            DType::F32 => (-1 << f32::MANTISSA_DIGITS, 1 << f32::MANTISSA_DIGITS),
            dtype if dtype.is_float() => return None,
            dtype => dtype.integer_range(),
        };
        match self {
            Ramp::From(start) if least <= start && start + ty.len as i128 - 1 <= greatest => Some(self),
            _ => (!ty.dtype.is_float()).then_some(Ramp::Wrapping),
        }
    }
}

fn ramp_within(rw: &Rewriter, class: Id, depth: usize) -> Option<Ramp> {
    let Term { op, operands, ty, .. } = rw.term(class);
    let inner = |class| ramp_within(rw, class, depth.checked_sub(1)?);
    let plus = |ramp, step, sign: i128| match (rw.as_constant(step), rw.as_float(step)) {
        (_, Some(by)) if by.fract() != 0.0 || by.abs() > f64::from(i32::MAX) => None,
        (Some(by), _) if ty.dtype.is_float() => Some(inner(ramp)?.shifted(sign * by.to_float(ty.dtype.lane()) as i128)),
        (Some(by), _) => Some(inner(ramp)?.shifted(sign * by.to_integer(ty.dtype.lane()))),
        _ => rw.as_view(step).filter(|(layout, _)| layout.is_uniform()).and(inner(ramp)).and(Some(Ramp::Wrapping)),
    };
    let ramp = match (op, &operands[..]) {
        (Op::Iota, _) => Ramp::From(0),
        (Op::View(layout), &[source]) if layout.is_contiguous() => inner(source)?.shifted(layout.offset as i128),
        (Op::Cast, &[source]) => match inner(source)? {
            // A float saturates where an integer would wrap.
            ramp @ Ramp::From(_) => ramp.stored_as(*ty).filter(|ramp| matches!(ramp, Ramp::From(_)))?,
            Ramp::Wrapping => return None,
        },
        (Op::Binary(Binary::Add), &[a, b]) => plus(a, b, 1).or_else(|| plus(b, a, 1))?,
        (Op::Binary(Binary::Subtract), &[a, b]) => plus(a, b, -1)?,
        _ => return None,
    };
    ramp.stored_as(*ty)
}

/// The difference or the order of a row's index and a column's.
fn distance_of_indices(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let (Op::Binary(Binary::Subtract) | Op::Compare(_), &[a, b]) = (&term.op, &term.operands[..]) else { return None };
    let views = [rw.as_view(a)?, rw.as_view(b)?];
    let sources = views.map(|(_, source)| source);
    let ramps = [Ramp::of(rw, sources[0])?, Ramp::of(rw, sources[1])?];
    let layouts = compose_each(&Layout::contiguous(&[term.ty.len]), views.iter().map(|&(layout, _)| layout))?;
    let axes = [only_step(&layouts[0])?, only_step(&layouts[1])?];
    let (down, across) = (axes[0].min(axes[1]), axes[0].max(axes[1]));
    let (shape, is_a_across) = (&layouts[0].shape, axes[0] == across);
    (down != across && shape[down].min(shape[across]) >= MIN_SIDE).then_some(())?;

    // The first diagonal is the bottom left corner.
    let corner = [0, 1].map(|side| layouts[side].offset + if axes[side] == down { shape[down] - 1 } else { 0 });
    let len = shape[down] + shape[across] - 1;
    let known = match [0, 1].map(|side| ramps[side].shifted(corner[side] as i128)) {
        [Ramp::From(a), Ramp::From(b)] => Some(a - b),
        _ => None,
    };
    let diagonals = if let Op::Compare(_) = term.op {
        let ty = Type::new(DType::S32, i32::try_from(len).ok()? as usize);
        let equal_at = if is_a_across { -known? } else { known? };
        let equal_at = rw.constant(Scalar::from_integer(equal_at.clamp(-1, len as i128), ty.dtype), ty);
        let index = rw.add(Op::Iota, &[], ty);
        let operands = if is_a_across { [index, equal_at] } else { [equal_at, index] };
        rw.add(term.op.clone(), &operands, Type::new(DType::U8, len))
    } else {
        let ty = Type::new(term.ty.dtype, len);
        Ramp::From(known.unwrap_or(0).abs()).stored_as(ty)?;
        let first = match known {
            Some(first) => rw.constant(Scalar::from_integer(first, ty.dtype), ty),
            None => {
                let corners = [0, 1].map(|side| rw.view(&Layout::uniform(&[len], corner[side]), sources[side]));
                rw.add(term.op.clone(), &corners, ty)
            }
        };
        let index = rw.add(Op::Iota, &[], ty);
        rw.add(Op::Binary(if is_a_across { Binary::Add } else { Binary::Subtract }), &[first, index], ty)
    };
    let mut spread = Layout::uniform(shape, shape[down] - 1);
    (spread.strides[down], spread.strides[across]) = (-1, 1);
    Some(rw.view(&spread, diagonals))
}

/// The one axis that the layout moves along, if it does so an element at a time.
fn only_step(layout: &Layout) -> Option<usize> {
    let mut moving = (0..layout.rank()).filter(|&axis| layout.strides[axis] != 0);
    moving.next().filter(|&axis| layout.strides[axis] == 1 && moving.next().is_none())
}

/// An elementwise op or a gather whose operands all repeat along the same diagonals is done once for each.
fn compute_on_diagonals(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let goes_back = |layout: &Layout| layout.strides.iter().any(|&stride| stride < 0);
    if let Op::Gather(gather) = &term.op {
        gather.axes.iter().any(|(_, layout)| goes_back(layout)).then_some(())?;
        let (layouts, spread) = collapsed(&gather_layouts(gather))?;
        let ty = Type::new(term.ty.dtype, layouts[0].len());
        let computed = rw.add(with_layouts(gather, layouts), &term.operands, ty);
        return Some(rw.view(&spread, computed));
    }
    let is_reversed = |&operand: &Id| rw.as_view(operand).is_some_and(|(layout, _)| goes_back(layout));
    (term.op.is_elementwise() && term.operands.iter().any(is_reversed)).then_some(())?;
    let whole = Layout::uniform(&[term.ty.len], 0);
    let viewed = |&operand: &Id| rw.as_view(operand).or(rw.as_constant(operand).map(|_| (&whole, operand)));
    let (views, sources): (Vec<_>, Vec<_>) = term.operands.iter().map(viewed).collect::<Option<_>>()?;
    let (layouts, spread) = collapsed(&compose_each(&Layout::contiguous(&[term.ty.len]), views.into_iter())?)?;
    let operands: Vec<_> = layouts.iter().zip(sources).map(|(layout, source)| rw.view(layout, source)).collect();
    let computed = rw.add(term.op.clone(), &operands, Type::new(term.ty.dtype, layouts[0].len()));
    Some(rw.view(&spread, computed))
}

/// Layouts of one shape with a last axis of diagonals in place of two others, and the view that spreads those out.
fn collapsed(layouts: &[Layout]) -> Option<(Vec<Layout>, Layout)> {
    let shape = &layouts[0].shape;
    let moving = || (0..shape.len()).filter(|&axis| layouts.iter().any(|layout| layout.strides[axis] != 0));
    let long = || moving().filter(|&axis| shape[axis] >= MIN_SIDE);
    let mut pairs = long().flat_map(|down| long().filter(move |&axis| axis > down).map(move |across| (down, across)));
    let (down, across) =
        pairs.find(|&(down, across)| layouts.iter().all(|layout| layout.strides[down] == -layout.strides[across]))?;
    let others: Vec<_> = moving().filter(|&axis| axis != down && axis != across).collect();
    let collapse = |layout: &Layout| {
        let diagonals = (shape[down] + shape[across] - 1, layout.strides[across]);
        let corner = layout.offset.wrapping_add_signed((shape[down] - 1) as isize * layout.strides[down]);
        Layout::from_axes(layout.select(others.iter().copied()).axes().chain([diagonals]), corner)
    };
    let layouts: Vec<_> = layouts.iter().map(collapse).collect();
    let mut spread = Layout::uniform(shape, shape[down] - 1);
    (spread.strides[down], spread.strides[across]) = (-1, 1);
    for (&axis, stride) in others.iter().zip(Layout::contiguous(&layouts[0].shape).strides) {
        spread.strides[axis] = stride;
    }
    Some((layouts, spread))
}
