//! Values of a shader under construction.
//!
//! Operators are the device's own: unsigned and wrapping, or plain f32. Methods that take an op of the IR have
//! that op's exact meaning.

use std::ops;

use excubecl_ir::{Binary, Compare, DType, Lane, Unary};
use smallvec::{SmallVec, smallvec};

use super::code::{Expression, Id, Native, Recorder, Variable};
use super::ops::Op;

/// An element, or a vector of them. An s32 is held as a u32, and any 64-bit lane as two.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    pub(super) code: &'a Recorder,
    pub(super) id: Id,
    pub lane: Lane,
}

#[derive(Clone, Copy)]
pub struct Condition<'a>(pub(super) Value<'a>);

/// A value, or a literal.
pub trait Operand<'a>: Copy {
    fn value(self, code: &'a Recorder) -> Value<'a>;
}

impl<'a> Operand<'a> for Value<'a> {
    fn value(self, _: &'a Recorder) -> Value<'a> {
        self
    }
}

impl<'a> Operand<'a> for usize {
    fn value(self, code: &'a Recorder) -> Value<'a> {
        code.literal(self)
    }
}

impl<'a> Value<'a> {
    pub(super) fn map(self, expression: Expression, lane: Lane) -> Value<'a> {
        self.code.emit(expression, &[self.id], lane)
    }

    fn with(self, expression: Expression, other: impl Operand<'a>) -> Value<'a> {
        self.code.emit(expression, &[self.id, other.value(self.code).id], self.lane)
    }

    fn native(self, op: Native, other: impl Operand<'a>) -> Value<'a> {
        self.with(Expression::Native(op), other)
    }

    pub fn code(self) -> &'a Recorder {
        self.code
    }

    pub fn variable(self) -> Variable<'a> {
        Variable::new(self)
    }

    pub fn less(self, other: impl Operand<'a>) -> Condition<'a> {
        Condition(self.native(Native::Less, other))
    }

    pub fn equals(self, other: impl Operand<'a>) -> Condition<'a> {
        Condition(self.native(Native::Equal, other))
    }

    pub fn min(self, other: impl Operand<'a>) -> Value<'a> {
        self.native(Native::Min, other)
    }

    pub fn div_rem(self, divisor: impl Operand<'a>) -> (Value<'a>, Value<'a>) {
        let quotient = self / divisor;
        (quotient, self - quotient * divisor)
    }

    /// `self * factor + addend`
    pub fn fma(self, factor: Value<'a>, addend: Value<'a>) -> Value<'a> {
        self.code.emit(Expression::Native(Native::Fma), &[self.id, factor.id, addend.id], self.lane)
    }

    /// The sum of the products of eight signed bytes, each side a vector of two words.
    pub fn dot_bytes(self, other: Value<'a>) -> Value<'a> {
        self.native(Native::DotBytes, other).bitcast(Lane::S32)
    }

    /// Of floats. It may drop a NaN.
    pub fn max(self, other: Value<'a>) -> Value<'a> {
        self.native(Native::FloatMax, other)
    }

    /// Its relative error grows with the operand's size.
    pub fn exp(self) -> Value<'a> {
        self.map(Expression::Native(Native::FloatExp), self.lane)
    }

    pub fn unary(self, op: Unary) -> Value<'a> {
        self.map(Expression::Op(Op::Unary(op, self.lane)), self.lane)
    }

    pub fn binary(self, op: Binary, other: Value<'a>) -> Value<'a> {
        self.with(Expression::Op(Op::Binary(op, self.lane)), other)
    }

    pub fn compare(self, op: Compare, other: Value<'a>) -> Condition<'a> {
        Condition(self.with(Expression::Op(Op::Compare(op, self.lane)), other))
    }

    pub fn convert(self, lane: Lane) -> Value<'a> {
        if lane == self.lane { self } else { self.map(Expression::Op(Op::Convert(self.lane, lane)), lane) }
    }

    pub fn bitcast(self, lane: Lane) -> Value<'a> {
        match (self.lane == Lane::F32, lane == Lane::F32) {
            (true, false) => self.map(Expression::ToBits, lane),
            (false, true) => self.map(Expression::FromBits, lane),
            _ => Value { lane, ..self },
        }
    }

    pub fn encode(self, dtype: DType) -> Value<'a> {
        self.map(Expression::Op(Op::Encode(dtype)), Lane::U32)
    }

    pub fn decode(self, dtype: DType) -> Value<'a> {
        self.map(Expression::Op(Op::Decode(dtype)), Lane::F32)
    }

    /// What an output of this type holds for it.
    pub fn rounded_to(self, dtype: DType) -> Value<'a> {
        if dtype.is_narrow_float() { self.map(Expression::Op(Op::Round(dtype)), Lane::F32) } else { self }
    }

    /// The same value, but no compiler can see how it was made. It adds zero, because two exclusive ors would cancel.
    pub fn opaque(self) -> Value<'a> {
        let zero = self.code.emit(Expression::Argument(0), &[], Lane::U32);
        Value::from_words(&self.words().iter().map(|&word| word + zero).collect::<SmallVec<[_; 2]>>(), self.lane)
    }

    /// An unsigned integer that sorts as this does, with NaN greatest and the zeros equal.
    pub fn sort_key(self) -> Value<'a> {
        self.map(Expression::Op(Op::SortKey(self.lane)), if self.lane.size() == 4 { Lane::U32 } else { Lane::U64 })
    }

    /// The cosine and sine of `self / steps` of a turn, where `self < steps < 2^29`.
    pub fn turn(self, steps: Value<'a>) -> [Value<'a>; 2] {
        let both = Value { lane: Lane::F32, ..self.with(Expression::Op(Op::Turn), steps) };
        [both.component(0), both.component(1)]
    }

    pub fn shuffle_xor(self, mask: Value<'a>) -> Value<'a> {
        let words: SmallVec<[_; 2]> = self.words().iter().map(|word| word.with(Expression::ShuffleXor, mask)).collect();
        Value::from_words(&words, self.lane)
    }

    /// A vector of 32-bit elements. One of a single element is that element.
    pub fn vector(components: &[Value<'a>]) -> Value<'a> {
        let (first, ids) = (components[0], components.iter().map(|value| value.id).collect::<SmallVec<[_; 4]>>());
        if ids.len() == 1 { first } else { first.code.emit(Expression::Vector, &ids, first.lane) }
    }

    pub fn component(self, index: usize) -> Value<'a> {
        self.map(Expression::Component(index), self.lane)
    }

    /// The inverse of [`Value::vector`].
    pub fn components(self, width: usize) -> SmallVec<[Value<'a>; 4]> {
        if width == 1 { smallvec![self] } else { (0..width).map(|index| self.component(index)).collect() }
    }

    /// An element from its words, the low one first.
    pub fn from_words(words: &[Value<'a>], lane: Lane) -> Value<'a> {
        Value::vector(words).bitcast(lane)
    }

    pub fn words(self) -> SmallVec<[Value<'a>; 4]> {
        self.bitcast(Lane::U32).components(self.lane.size() / 4)
    }
}

impl<'a> Condition<'a> {
    pub fn select(self, then: impl Operand<'a>, otherwise: impl Operand<'a>) -> Value<'a> {
        let (then, otherwise) = (then.value(self.0.code), otherwise.value(self.0.code));
        self.0.code.emit(Expression::Select, &[self.0.id, then.id, otherwise.id], then.lane)
    }
}

macro_rules! operators {
    ($($name:ident $method:ident: $integer:ident $(or $float:ident)?,)*) => {$(
        impl<'a, T: Operand<'a>> ops::$name<T> for Value<'a> {
            type Output = Value<'a>;

            fn $method(self, other: T) -> Value<'a> {
                $(if self.lane == Lane::F32 {
                    return self.native(Native::$float, other);
                })?
                self.native(Native::$integer, other)
            }
        }
    )*};
}

operators! {
    Add add: Add or FloatAdd,
    Sub sub: Subtract or FloatSubtract,
    Mul mul: Multiply or FloatMultiply,
    Div div: Divide or FloatDivide,
    Shl shl: ShiftLeft,
    Shr shr: ShiftRight,
    BitAnd bitand: And,
    BitOr bitor: Or,
    BitXor bitxor: Xor,
}

impl<'a> ops::BitAnd for Condition<'a> {
    type Output = Condition<'a>;

    fn bitand(self, other: Self) -> Self {
        Condition(self.0.native(Native::Both, other.0))
    }
}

impl<'a> ops::BitOr for Condition<'a> {
    type Output = Condition<'a>;

    fn bitor(self, other: Self) -> Self {
        Condition(self.0.native(Native::Either, other.0))
    }
}

impl<'a> ops::Not for Condition<'a> {
    type Output = Condition<'a>;

    fn not(self) -> Self {
        Condition(self.0.map(Expression::Native(Native::Not), Lane::U32))
    }
}
