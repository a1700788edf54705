//! Integer arithmetic on constants: enough to count a loop's trips and to make indices static.
//! Float arithmetic is left to the device, so that a constant rounds as any other value does.

use excubecl_ir::{Binary, Compare, DType, Op, Scalar};

/// The constant that `op` gives, if it is one that can be known here.
pub fn fold(op: &Op, operands: &[(Scalar, DType)], dtype: DType) -> Option<Scalar> {
    let integer = |at: usize| {
        let (scalar, dtype) = *operands.get(at)?;
        (!dtype.is_float()).then(|| scalar.to_integer(dtype.lane()))
    };
    let value = match op {
        Op::Constant(scalar) => return Some(*scalar),
        Op::View(_) => return Some(operands[0].0),
        Op::Cast => match integer(0) {
            Some(value) => value,
            None => return Some(Scalar::from_float(operands[0].0.to_float(operands[0].1.lane()), dtype)),
        },
        Op::Compare(op) => compare(*op, integer(0)?, integer(1)?).into(),
        Op::Binary(op) => binary(*op, integer(0)?, integer(1)?)?,
        _ => return None,
    };
    Some(Scalar::from_integer(value, dtype))
}

fn compare(op: Compare, a: i128, b: i128) -> bool {
    match op {
        Compare::Equal => a == b,
        Compare::NotEqual => a != b,
        Compare::Less => a < b,
        Compare::LessEqual => a <= b,
    }
}

fn binary(op: Binary, a: i128, b: i128) -> Option<i128> {
    match op {
        Binary::Add => Some(a + b),
        Binary::Subtract => Some(a - b),
        Binary::Multiply => Some(a.wrapping_mul(b)),
        Binary::Divide => a.checked_div(b),
        Binary::Remainder => a.checked_rem(b),
        Binary::Min => Some(a.min(b)),
        Binary::Max => Some(a.max(b)),
        Binary::BitwiseAnd => Some(a & b),
        Binary::BitwiseOr => Some(a | b),
        Binary::BitwiseXor => Some(a ^ b),
        _ => None,
    }
}
