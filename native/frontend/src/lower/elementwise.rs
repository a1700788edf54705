//! Nx's elementwise ops, with the promotions that Nx leaves implicit.
//!
//! Shapes come only from the operands, so a scalar function lowers just as well for many scalars at once.

use excubecl_ir::{Binary, Compare, DType, Scalar, TensorType, Unary};

use super::complex::Complex;
use super::value::Value;
use crate::trace::TraceOp;
use crate::{Builder, Tensor};

pub fn is_elementwise(op: &TraceOp) -> bool {
    use TraceOp::*;
    matches!(op, Constant(_) | Unary(_) | Binary(_) | Compare(..) | Logical(_))
        || matches!(op, Conjugate | Imag | IsNan | IsInfinity | AsType | Bitcast | Select | Clip)
}

/// The result, still to be converted and broadcast to `ty`, or `None` if the operands do not fit.
pub fn lower<'b>(builder: &'b Builder, op: &TraceOp, operands: &[Value<'b>], ty: &TensorType) -> Option<Value<'b>> {
    let promoted = |value: Value<'b>| value.cast(ty.dtype);
    let either_part = |a: Value<'b>, test: fn(Tensor<'b>) -> Tensor<'b>| a.parts().map(test).reduce(|re, im| re | im);
    Some(match (op, operands) {
        (TraceOp::Constant(bytes), []) => constant(builder, &bytes.0, ty)?,
        (TraceOp::Unary(op), &[a]) => unary(*op, promoted(a))?,
        (TraceOp::Binary(op), &[a, b]) => {
            let dtype = working_type(ty.dtype, [a, b]);
            binary(*op, a.cast(dtype), b.cast(dtype))?
        }
        (TraceOp::Compare(op, dtype), &[a, b]) => compare(*op, a, b, working_type(*dtype, [a, b]))?.into(),
        (TraceOp::Logical(op), &[a, b]) => a.truth().binary(*op, b.truth()).into(),
        (TraceOp::Conjugate, &[a]) => a.convert(ty).conjugate(),
        (TraceOp::Imag, &[a]) => a.complex().im.into(),
        (TraceOp::IsNan, &[a]) => either_part(a, is_nan)?.into(),
        (TraceOp::IsInfinity, &[a]) => either_part(a, is_infinity)?.into(),
        (TraceOp::AsType, &[a]) => a,
        (TraceOp::Bitcast, &[a]) => a.real()?.bitcast(ty.dtype).into(),
        (TraceOp::Select, &[predicate, a, b]) => select(predicate, promoted(a), promoted(b)),
        (TraceOp::Clip, &[a, low, high]) => {
            promoted(a).real()?.max(promoted(low).real()?).min(promoted(high).real()?).into()
        }
        _ => return None,
    })
}

/// The type in which to combine operands that Nx promotes to `dtype`. A narrow float would lose an operand that it
/// cannot hold, as f16 makes a count of 65,520 infinite, so then only the result is rounded to it.
fn working_type(dtype: DType, operands: [Value; 2]) -> DType {
    let is_held = |operand: Value| {
        let own = operand.re.dtype();
        match operand.re.as_constant().map(|scalar| scalar.to_float(own.lane())) {
            _ if own == dtype => true,
            Some(value) => Scalar::from_float(value, dtype).to_float(dtype.lane()) == value,
            None => own.bits() <= 8 && dtype.bits() == 16,
        }
    };
    if dtype.is_narrow_float() && !operands.into_iter().all(is_held) { DType::F32 } else { dtype }
}

fn constant<'b>(builder: &'b Builder, bytes: &[u8], ty: &TensorType) -> Option<Value<'b>> {
    let wide = if ty.dtype.is_float() { DType::F64 } else { DType::S64 };
    let mut parts = bytes.chunks_exact(wide.size()).map(|part| builder.constant(Scalar::read(part, wide), wide, &[]));
    Value::from_parts(&mut parts, ty.complex)
}

pub fn select<'b>(predicate: Value<'b>, then: Value<'b>, otherwise: Value<'b>) -> Value<'b> {
    let predicate = predicate.predicate().predicate();
    Value::map_all(&[then, otherwise], |parts| predicate.select(parts[0], parts[1]))
}

pub fn is_nan(a: Tensor) -> Tensor {
    if a.dtype().is_float() { a.not_equal(a) } else { a.builder().full(0.0, DType::U8, &a.shape()) }
}

fn is_infinity(a: Tensor) -> Tensor {
    match a.dtype() {
        dtype if dtype.is_float() && dtype != DType::F8E4M3 => a.unary(Unary::Abs).equal(f64::INFINITY),
        _ => a.builder().full(0.0, DType::U8, &a.shape()),
    }
}

fn unary(op: Unary, a: Value) -> Option<Value> {
    Some(match (a.real(), op) {
        (Some(a), Unary::Ceil | Unary::Floor | Unary::Round) if !a.dtype().is_float() => a.into(),
        (Some(a), _) => a.unary(op).into(),
        (None, Unary::Abs) => a.complex().abs().into(),
        (None, _) => a.complex().unary(op)?.into(),
    })
}

/// The parts of both operands have one type.
pub fn binary<'b>(op: Binary, a: Value<'b>, b: Value<'b>) -> Option<Value<'b>> {
    if let (Some(a), Some(b)) = (a.real(), b.real()) {
        return Some(a.binary(op, b).into());
    }
    Some(match op {
        Binary::Add | Binary::Subtract => Value::map_all(&[a, b], |parts| parts[0].binary(op, parts[1])),
        Binary::Multiply => a.bilinear(b, |a, b| a * b),
        Binary::Divide if !b.is_complex() => a.map(|part| part / b.re),
        Binary::Divide => a.complex().divide(b.complex()).into(),
        Binary::Pow => a.complex().pow(b.complex()).into(),
        Binary::Atan2 => a.complex().atan2(b.complex()).into(),
        _ => return None,
    })
}

fn compare<'b>(op: Compare, a: Value<'b>, b: Value<'b>, dtype: DType) -> Option<Tensor<'b>> {
    if let (Some(a), Some(b)) = (a.real(), b.real()) {
        return Some(compare_reals(op, a, b, dtype));
    }
    let [a, b]: [Complex; 2] = [a, b].map(|value| value.cast(dtype).complex());
    match op {
        Compare::Equal => Some(a.re.equal(b.re) & a.im.equal(b.im)),
        Compare::NotEqual => Some(a.re.not_equal(b.re) | a.im.not_equal(b.im)),
        Compare::Less | Compare::LessEqual => None,
    }
}

/// Integers compare by value, even where `dtype` cannot hold them both.
fn compare_reals<'b>(op: Compare, a: Tensor<'b>, b: Tensor<'b>, dtype: DType) -> Tensor<'b> {
    let compare_as = |dtype| a.cast(dtype).compare(op, b.cast(dtype));
    let fits = |constant: Tensor, other: Tensor| {
        let (least, greatest) = other.dtype().integer_range();
        constant
            .as_constant()
            .is_some_and(|scalar| (least..=greatest).contains(&scalar.to_integer(constant.dtype().lane())))
    };
    let unless_negative = |signed: Tensor<'b>, holds: bool| {
        let answer = signed.builder().full(f64::from(u8::from(holds)), DType::U8, &[]);
        signed.less(0.0).select(answer, compare_as(DType::U64))
    };
    match (a.dtype(), b.dtype()) {
        _ if dtype.is_float() => compare_as(dtype),
        (own, _) if fits(b, a) => compare_as(own),
        (_, own) if fits(a, b) => compare_as(own),
        (DType::U64, other) if other.is_signed_integer() => unless_negative(b, op == Compare::NotEqual),
        (other, DType::U64) if other.is_signed_integer() => unless_negative(a, op != Compare::Equal),
        _ => compare_as(dtype),
    }
}
