//! Rules on elementwise ops.

use egg::Id;
use excubecl_ir::{Binary, Compare, DType, Layout, Op, Quantized, Reduction, Scalar, Type, Unary};
use smallvec::SmallVec;

use super::fold::fold;
use super::sparse_sum::add_slice_in_place;
use super::{Rewriter, Rule, Term};
use crate::compose::{axes_where, compose_each};

pub const RULES: &[(&str, Rule)] = &[
    ("fold-constants", fold_constants),
    ("drop-identity", drop_identity),
    ("decode-to-narrow", decode_to_narrow),
    ("test-truth-once", test_truth_once),
    ("test-low-bits", test_low_bits),
    ("power-to-product", power_to_product),
    ("power-to-root", power_to_root),
    ("divide-by-power-of-two", divide_by_power_of_two),
    ("divide-by-shifting", divide_by_shifting),
    ("add-slice-in-place", add_slice_in_place),
    ("sign-the-smaller-factor", sign_the_smaller_factor),
    ("compute-before-broadcast", compute_before_broadcast),
    ("compute-before-join", compute_before_join),
];

fn fold_constants(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let known = |&operand: &Id| Some((rw.as_constant(operand)?, rw.ty(operand).dtype));
    let operands: SmallVec<[_; 3]> = term.operands.iter().map(known).collect::<Option<_>>()?;
    let scalar = fold(&term.op, &operands, term.ty.dtype)?;
    Some(rw.constant(scalar, term.ty))
}

fn drop_identity(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let is = |class, value| rw.as_constant(class) == Some(Scalar::from_float(value, term.ty.dtype));
    match (&term.op, &term.operands[..]) {
        (Op::Cast | Op::Bitcast | Op::Reduce(..), &[a]) if rw.ty(a) == term.ty => Some(a),
        (Op::Select, &[predicate, a, b]) => Some(if rw.as_constant(predicate)?.0 != 0 { a } else { b }),
        (Op::Binary(Binary::Multiply | Binary::Divide | Binary::Pow), &[a, b]) if is(b, 1.0) => Some(a),
        (Op::Binary(Binary::Multiply), &[a, b]) if is(a, 1.0) => Some(b),
        // Adding +0.0 would turn -0.0 into +0.0.
        (Op::Binary(Binary::Add), &[a, b]) if is(b, -0.0) => Some(a),
        (Op::Binary(Binary::Add), &[a, b]) if is(a, -0.0) => Some(b),
        (Op::Binary(Binary::Subtract), &[a, b]) if is(b, 0.0) => Some(a),
        _ => None,
    }
}

/// A product can then still read the words.
fn decode_to_narrow(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let Term { op: Op::Dequantize(matrix), operands, .. } = rw.term(term.operands[0]) else { return None };
    let narrow = Quantized { dtype: term.ty.dtype, ..*matrix };
    (term.op == Op::Cast && matrix.dtype == DType::F32 && narrow.is_valid())
        .then_some(operands[0])
        .map(|words| rw.add(Op::Dequantize(narrow), &[words], term.ty))
}

/// The operand of an integer comparison with 0.
pub fn compared_with_zero(rw: &Rewriter, term: &Term) -> Option<Id> {
    let (Op::Compare(Compare::Equal | Compare::NotEqual), &[a, b]) = (&term.op, &term.operands[..]) else {
        return None;
    };
    (rw.as_constant(b) == Some(Scalar(0)) && !rw.ty(b).dtype.is_float()).then_some(a)
}

/// Whether every element is known to be 0 or 1.
pub fn is_truth(rw: &Rewriter, class: Id) -> bool {
    /// Bounds the search through a long run of logical ops.
    const MAX_DEPTH: usize = 4;
    fn within(rw: &Rewriter, class: Id, depth: usize) -> bool {
        let Term { op, operands, ty, .. } = rw.term(class);
        let keeps_truths = matches!(
            op,
            Op::Binary(Binary::BitwiseAnd | Binary::BitwiseOr | Binary::BitwiseXor)
                | Op::Reduce(Reduction::Min | Reduction::Max, _)
                | Op::View(_)
        );
        matches!(op, Op::Compare(_))
            || (ty.dtype == DType::U8 && matches!(op, Op::Constant(Scalar(0 | 1))))
            || (keeps_truths && depth < MAX_DEPTH && operands.iter().all(|&operand| within(rw, operand, depth + 1)))
    }
    within(rw, class, 0)
}

/// Logical ops, `any` and `all` first test their operands against 0, which a comparison's result does not need.
fn test_truth_once(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    compared_with_zero(rw, term).filter(|&value| term.op == Op::Compare(Compare::NotEqual) && is_truth(rw, value))
}

/// Whether a power of two divides a number does not depend on its sign.
fn test_low_bits(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let forms = &rw.egraph[compared_with_zero(rw, term)?].nodes;
    let remainder = forms.iter().find(|form| form.op == Op::Binary(Binary::Remainder))?;
    let (dividend, ty) = (remainder.operands[0], remainder.ty);
    let mask = power_of_two(rw, remainder.operands[1])? - 1;
    let mask = rw.constant(Scalar::from_integer(mask, ty.dtype), ty);
    let low_bits = rw.add(Op::Binary(Binary::BitwiseAnd), &[dividend, mask], ty);
    (low_bits != term.operands[0]).then(|| rw.add(term.op.clone(), &[low_bits, term.operands[1]], term.ty))
}

/// The value of an integer constant that is 2, 4, 8 and so on.
fn power_of_two(rw: &Rewriter, class: Id) -> Option<i128> {
    let dtype = rw.ty(class).dtype;
    let value = rw.as_constant(class).filter(|_| !dtype.is_float())?.to_integer(dtype.lane());
    (value >= 2 && value.count_ones() == 1).then_some(value)
}

fn power_to_product(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let (Op::Binary(Binary::Pow), &[base, exponent]) = (&term.op, &term.operands[..]) else { return None };
    let (dtype, exponent) = (term.ty.dtype, rw.as_constant(exponent)?);
    // Each factor adds a rounding.
    let allowed = if dtype.is_float() { -4.0..=12.0 } else { 2.0..=64.0 };
    let exponent = Some(exponent.to_float(dtype.lane())).filter(|n| allowed.contains(n) && n.fract() == 0.0)? as i32;
    let bits = exponent.unsigned_abs().checked_ilog2()?;
    if dtype.is_narrow_float() && exponent != 2 {
        return Some(in_f32(rw, term));
    }
    // Inverting first overflows or underflows only where the power does.
    let mut factor = base;
    if exponent < 0 {
        let one = rw.constant(Scalar::from_float(1.0, dtype), term.ty);
        factor = rw.add(Op::Binary(Binary::Divide), &[one, base], term.ty);
    }
    let mut multiply = |a, b| rw.add(Op::Binary(Binary::Multiply), &[a, b], term.ty);
    Some((0..bits).rev().fold(factor, |power, bit| {
        let square = multiply(power, power);
        if exponent.unsigned_abs() >> bit & 1 == 1 { multiply(square, factor) } else { square }
    }))
}

/// The op on a narrow float's wider lane, so that whatever it is rewritten to rounds to the narrow type only once.
fn in_f32(rw: &mut Rewriter, term: &Term) -> Id {
    let wide = Type::new(DType::F32, term.ty.len);
    let operands: Vec<_> = term.operands.iter().map(|&operand| rw.add(Op::Cast, &[operand], wide)).collect();
    let result = rw.add(term.op.clone(), &operands, wide);
    rw.add(Op::Cast, &[result], term.ty)
}

fn power_to_root(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let (Op::Binary(Binary::Pow), &[base, exponent]) = (&term.op, &term.operands[..]) else { return None };
    let (ty, exponent) = (term.ty, rw.as_float(exponent)?);
    (exponent.abs() == 0.5 && ty.dtype.bits() > 8).then_some(())?;
    // A power, unlike a root, takes -0.0 and -infinity as positive.
    let [least, greatest] =
        [f64::NEG_INFINITY, f64::INFINITY].map(|value| rw.constant(Scalar::from_float(value, ty.dtype), ty));
    let is_least = rw.add(Op::Compare(Compare::Equal), &[base, least], Type::new(DType::U8, ty.len));
    let base = rw.add(Op::Select, &[is_least, greatest, base], ty);
    let root = rw.add(Op::Unary(if exponent > 0.0 { Unary::Sqrt } else { Unary::Rsqrt }), &[base], ty);
    Some(rw.add(Op::Unary(Unary::Abs), &[root], ty))
}

/// No other divisor has an exact reciprocal.
fn divide_by_power_of_two(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let (Op::Binary(Binary::Divide), &[dividend, divisor]) = (&term.op, &term.operands[..]) else { return None };
    let (dtype, divisor) = (term.ty.dtype, rw.as_float(divisor)?);
    let reciprocal = Scalar::from_float(1.0 / divisor, dtype);
    let is_exact = divisor.to_bits() << 12 == 0 && reciprocal.to_float(dtype.lane()) == 1.0 / divisor;
    // A GPU may flush a subnormal factor to 0.
    if !is_exact || !((1.0 / divisor) as f32).is_normal() {
        return None;
    }
    let reciprocal = rw.constant(reciprocal, term.ty);
    Some(rw.add(Op::Binary(Binary::Multiply), &[dividend, reciprocal], term.ty))
}

/// No vector unit divides integers.
fn divide_by_shifting(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let (&Op::Binary(op @ (Binary::Divide | Binary::Remainder)), &[dividend, divisor]) = (&term.op, &term.operands[..])
    else {
        return None;
    };
    let dtype = term.ty.dtype;
    let divisor = power_of_two(rw, divisor).filter(|_| term.ty.len > 1)?;
    let with = |rw: &mut Rewriter, op, class, constant: i128| {
        let constant = rw.constant(Scalar::from_integer(constant, dtype), term.ty);
        rw.add(Op::Binary(op), &[class, constant], term.ty)
    };
    // A shift rounds down, so a negative dividend is first raised to make it round toward zero.
    let mut raised = dividend;
    if dtype.is_signed_integer() {
        let sign = with(rw, Binary::RightShift, dividend, (dtype.bits() - 1).into());
        let raise = with(rw, Binary::BitwiseAnd, sign, divisor - 1);
        raised = rw.add(Op::Binary(Binary::Add), &[dividend, raise], term.ty);
    }
    if op == Binary::Divide {
        return Some(with(rw, Binary::RightShift, raised, divisor.ilog2().into()));
    }
    let multiple = with(rw, Binary::BitwiseAnd, raised, -divisor);
    Some(rw.add(Op::Binary(Binary::Subtract), &[dividend, multiple], term.ty))
}

/// A pattern of signs moves from one factor to another that repeats, as from a rotated query to the sines.
fn sign_the_smaller_factor(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let (Op::Binary(Binary::Multiply), &[a, b]) = (&term.op, &term.operands[..]) else { return None };
    let (signed, other) = if rw.term(a).op == Op::Select { (a, b) } else { (b, a) };
    let Term { op: Op::Select, operands: choices, .. } = rw.term(signed) else { return None };
    let negates = |at: usize| {
        let Term { op, operands, .. } = rw.term(choices[at]);
        *op == Op::Unary(Unary::Negate) && rw.egraph.find(operands[0]) == rw.egraph.find(choices[3 - at])
    };
    let negated_at = (1..3).find(|&at| negates(at))?;
    let (plain, views) = (choices[3 - negated_at], [rw.as_view(choices[0])?, rw.as_view(other)?]);
    let layouts = compose_each(&Layout::contiguous(&[term.ty.len]), views.iter().map(|&(layout, _)| layout))?;
    let broadcast = Layout::reducing(&layouts[0].shape, |axis| layouts.iter().all(|layout| layout.strides[axis] == 0));
    let ty = Some(Type::new(term.ty.dtype, broadcast.distinct_len())).filter(|ty| ty.len < term.ty.len)?;

    let sources = views.map(|(_, source)| source);
    let [pattern, factor] = [0, 1].map(|at| rw.view(&axes_where(&layouts[at], &broadcast, true), sources[at]));
    let mut choices = [pattern, factor, factor];
    choices[negated_at] = rw.add(Op::Unary(Unary::Negate), &[factor], ty);
    let signed = rw.add(Op::Select, &choices, ty);
    let signed = rw.view(&broadcast, signed);
    Some(rw.add(term.op.clone(), &[plain, signed], term.ty))
}

/// An op on operands that all repeat in the same way is done once for each distinct element.
fn compute_before_broadcast(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    if !term.op.is_elementwise() {
        return None;
    }
    let repeats = |layout: &Layout| Layout::reducing(&layout.shape, |axis| layout.strides[axis] == 0).coalesced();
    let mut varying = term.operands.iter().filter(|&&operand| rw.as_constant(operand).is_none());
    let (first, _) = rw.as_view(*varying.next()?).filter(|(layout, _)| layout.distinct_len() < term.ty.len)?;
    let broadcast = repeats(first);
    if !varying.all(|&operand| rw.as_view(operand).is_some_and(|(layout, _)| repeats(layout) == broadcast)) {
        return None;
    }
    let len = broadcast.distinct_len();
    let distinct = |&operand: &Id| match rw.as_view(operand) {
        Some((layout, source)) => rw.view(&axes_where(layout, layout, true), source),
        None => rw.view(&Layout::uniform(&[len], 0), operand),
    };
    let operands: Vec<_> = term.operands.iter().map(distinct).collect();
    let computed = rw.add(term.op.clone(), &operands, Type::new(term.ty.dtype, len));
    Some(rw.view(&broadcast, computed))
}

/// An op on two joined halves moves into each half, where it fuses with what made them. This is what
/// makes a random draw one kernel.
fn compute_before_join(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    if !term.op.is_elementwise() {
        return None;
    }
    let is_uniform =
        |class| rw.as_constant(class).is_some() || rw.as_view(class).is_some_and(|(at, _)| at.is_uniform());
    let mut varying = term.operands.iter().copied().filter(|&operand| !is_uniform(operand));
    let joined = rw.term(varying.next()?);
    let Op::Assemble(layouts) = &joined.op else { return None };
    let is_computed_half = |&part: &Id| rw.term(part).op.is_elementwise() && 2 * rw.ty(part).len == term.ty.len;
    if !joined.operands.iter().all(is_computed_half) || !varying.all(|operand| rw.term(operand).op == joined.op) {
        return None;
    }
    let layouts = layouts.clone();
    let half = |layout: &Layout| {
        let operands: Vec<_> = term.operands.iter().map(|&operand| rw.view(layout, operand)).collect();
        rw.add(term.op.clone(), &operands, Type::new(term.ty.dtype, layout.len()))
    };
    let halves: Vec<_> = layouts.iter().map(half).collect();
    Some(rw.add(Op::Assemble(layouts), &halves, term.ty))
}
