//! Elementwise ops. Shapes broadcast from the last axis, as in Nx. Types never convert by themselves.

use excubecl_ir::{Binary, Compare, DType, Dims, Op, Scalar, Unary};

use super::Tensor;

/// A tensor, or a number that takes the type of the other operand.
pub trait Operand<'b>: Copy {
    fn beside(self, other: Tensor<'b>) -> Tensor<'b>;
}

impl<'b> Operand<'b> for Tensor<'b> {
    fn beside(self, _: Tensor<'b>) -> Tensor<'b> {
        self
    }
}

impl<'b> Operand<'b> for f64 {
    fn beside(self, other: Tensor<'b>) -> Tensor<'b> {
        other.builder.full(self, other.dtype(), &[])
    }
}

/// Broadcasts the tensors to one shape. Sizes that disagree are `broadcast`'s fault to report.
fn broadcast_together<const N: usize>(tensors: [Tensor; N]) -> [Tensor; N] {
    let mut shape = Dims::new();
    for own in tensors.map(Tensor::shape) {
        shape.insert_many(0, std::iter::repeat_n(1, own.len().saturating_sub(shape.len())));
        shape
            .iter_mut()
            .rev()
            .zip(own.iter().rev())
            .filter(|(size, _)| **size == 1)
            .for_each(|(size, own)| *size = *own);
    }
    tensors.map(|tensor| tensor.broadcast(&shape))
}

impl<'b> Tensor<'b> {
    pub fn unary(self, op: Unary) -> Tensor<'b> {
        if !op.accepts(self.dtype().lane()) {
            return self.builder.fail(format!("{} does not take {self:?}", Op::Unary(op).name()));
        }
        self.builder.push(Op::Unary(op), &[self], self.dtype(), &self.shape())
    }

    pub fn binary(self, op: Binary, other: impl Operand<'b>) -> Tensor<'b> {
        let other = other.beside(self);
        if self.dtype() != other.dtype() || !op.accepts(self.dtype().lane()) {
            return self.builder.fail(format!("{} does not take {self:?} and {other:?}", Op::Binary(op).name()));
        }
        let operands = broadcast_together([self, other]);
        self.builder.push(Op::Binary(op), &operands, self.dtype(), &operands[0].shape())
    }

    /// Gives u8.
    pub fn compare(self, op: Compare, other: impl Operand<'b>) -> Tensor<'b> {
        let other = other.beside(self);
        if self.dtype() != other.dtype() {
            return self.reject("compare", format!("with {other:?}"));
        }
        let operands = broadcast_together([self, other]);
        self.builder.push(Op::Compare(op), &operands, DType::U8, &operands[0].shape())
    }

    /// `then` where this tensor, of any type, is not 0, and `otherwise` elsewhere.
    pub fn select(self, then: Tensor<'b>, otherwise: impl Operand<'b>) -> Tensor<'b> {
        let otherwise = otherwise.beside(then);
        if then.dtype() != otherwise.dtype() {
            return self.reject("select by", format!("between {then:?} and {otherwise:?}"));
        }
        let operands = broadcast_together([self.predicate(), then, otherwise]);
        self.builder.push(Op::Select, &operands, then.dtype(), &operands[0].shape())
    }

    /// A u8 that is 0 exactly where this tensor is.
    pub fn predicate(self) -> Tensor<'b> {
        if self.dtype() == DType::U8 { self } else { self.not_equal(0.0) }
    }

    pub fn cast(self, dtype: DType) -> Tensor<'b> {
        let lane = self.dtype().lane();
        let scalar = match self.as_constant() {
            _ if dtype == self.dtype() => return self,
            None => return self.builder.push(Op::Cast, &[self], dtype, &self.shape()),
            Some(scalar) if lane.is_float() => Scalar::from_float(scalar.to_float(lane), dtype),
            Some(scalar) => Scalar::from_integer(scalar.to_integer(lane), dtype),
        };
        self.builder.constant(scalar, dtype, &self.shape())
    }

    pub fn bitcast(self, dtype: DType) -> Tensor<'b> {
        match self.dtype() {
            own if own == dtype => self,
            own if own.bits() == dtype.bits() => self.builder.push(Op::Bitcast, &[self], dtype, &self.shape()),
            _ => self.reject("bitcast", format!("to {dtype}")),
        }
    }

    pub fn min(self, other: impl Operand<'b>) -> Tensor<'b> {
        self.binary(Binary::Min, other)
    }

    pub fn max(self, other: impl Operand<'b>) -> Tensor<'b> {
        self.binary(Binary::Max, other)
    }

    pub fn equal(self, other: impl Operand<'b>) -> Tensor<'b> {
        self.compare(Compare::Equal, other)
    }

    pub fn not_equal(self, other: impl Operand<'b>) -> Tensor<'b> {
        self.compare(Compare::NotEqual, other)
    }

    pub fn less(self, other: impl Operand<'b>) -> Tensor<'b> {
        self.compare(Compare::Less, other)
    }

    pub fn greater(self, other: impl Operand<'b>) -> Tensor<'b> {
        other.beside(self).less(self)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident,)*) => {$(
        impl<'b, T: Operand<'b>> std::ops::$trait<T> for Tensor<'b> {
            type Output = Tensor<'b>;

            fn $method(self, other: T) -> Tensor<'b> {
                self.binary(Binary::$op, other)
            }
        }

        impl<'b> std::ops::$trait<Tensor<'b>> for f64 {
            type Output = Tensor<'b>;

            fn $method(self, other: Tensor<'b>) -> Tensor<'b> {
                self.beside(other).binary(Binary::$op, other)
            }
        }
    )*};
}

operators! {
    Add add Add,
    Sub sub Subtract,
    Mul mul Multiply,
    Div div Divide,
    Rem rem Remainder,
    BitAnd bitand BitwiseAnd,
    BitOr bitor BitwiseOr,
    BitXor bitxor BitwiseXor,
}

impl<'b> std::ops::Neg for Tensor<'b> {
    type Output = Tensor<'b>;

    fn neg(self) -> Tensor<'b> {
        self.unary(Unary::Negate)
    }
}
