//! Adds a small slice to a sum in place, rather than padding it with zeros first.
//!
//! The gradient of many slices of one tensor, as in an unrolled scan, is a sum of such terms. It would otherwise
//! take time and memory in proportion to the square of their number.

use egg::Id;
use excubecl_ir::{Binary, Layout, Op, Place, Scalar};

use super::{Rewriter, Term};
use crate::compose::as_box;

/// A larger share of the whole is better added by one kernel for all the terms.
const MIN_WHOLES_PER_SLICE: usize = 8;
/// Bounds the search for a term that misses a slice. Sliding windows of up to half this many steps find one.
const MAX_SEARCHED: usize = 128;

pub fn add_slice_in_place(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let (Op::Binary(Binary::Add), &[a, b]) = (&term.op, &term.operands[..]) else { return None };
    let (sum, (layout, slice)) = [(a, b), (b, a)].into_iter().find_map(|(sum, padded)| {
        let padded = as_padded(rw, padded)?;
        (rw.sums_without_negative_zero.contains(&rw.age(sum)) || has_zeros_added(rw, sum, &padded.0))
            .then_some((sum, padded))
    })?;
    // The padding would have made each -0.0 a 0.0.
    let mut target = sum;
    if !rw.sums_without_negative_zero.contains(&rw.age(sum)) {
        let zeros = rw.constant(Scalar(0), term.ty);
        target = rw.add(Op::Binary(Binary::Add), &[sum, zeros], term.ty);
    }
    let old = rw.view(&layout, target);
    let new = rw.add(Op::Binary(Binary::Add), &[old, slice], rw.ty(slice));
    let placed = rw.add(Op::Place(Box::new(Place { layout, axes: Vec::new() })), &[target, new], term.ty);
    rw.sums_without_negative_zero.insert(rw.age(placed));
    Some(placed)
}

/// Where the slice lies, and the slice, if the class is a small one among zeros.
fn as_padded(rw: &Rewriter, class: Id) -> Option<(Layout, Id)> {
    rw.egraph[class].nodes.iter().find_map(|form| {
        let (Op::Place(place), &[fill, slice]) = (&form.op, &form.operands[..]) else { return None };
        let is_small = place.layout.len() * MIN_WHOLES_PER_SLICE <= form.ty.len;
        (is_small && rw.as_constant(fill) == Some(Scalar(0))).then(|| (place.layout.clone(), slice))
    })
}

/// Whether the class is a sum with a padded slice that has only zeros in this box. It then has no -0.0 there.
fn has_zeros_added(rw: &Rewriter, class: Id, within: &Layout) -> bool {
    let ty = rw.ty(class);
    let Some((other_shape, other_start)) = as_box(within, ty.len) else { return false };
    let is_apart = |(layout, _): (Layout, Id)| {
        let (shape, start) = as_box(&layout, ty.len)?;
        let misses = |axis: usize| {
            start[axis] + layout.shape[axis] <= other_start[axis]
                || other_start[axis] + within.shape[axis] <= start[axis]
        };
        Some(shape == other_shape && (0..shape.len()).any(misses))
    };
    let mut terms = vec![class];
    for at in 0..MAX_SEARCHED {
        let Some(&term) = terms.get(at) else { break };
        if as_padded(rw, term).and_then(is_apart) == Some(true) {
            return true;
        }
        if let Term { op: Op::Binary(Binary::Add), operands, .. } = rw.term(term) {
            terms.extend(operands);
        }
    }
    false
}
