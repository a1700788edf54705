//! Any op on single elements, as a value that says which.

use excubecl_ir::{Binary, Compare, DType, Lane, Unary};
use fearless_simd::Level;

use crate::function::Function;
use crate::scalar::{Number, convert, with_lane};

/// Each takes and gives words: a lane's bits, with zeros above them. The lane that it names is its operands'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    Unary(Unary, Lane),
    Binary(Binary, Lane),
    Compare(Compare, Lane),
    Select,
    /// `a b + c` of floats, rounded once. Only a product of matrices may use it.
    MultiplyAdd(Lane),
    Convert(Lane, Lane),
    /// To this lane.
    Bitcast(Lane),
    Encode(DType),
    Decode(DType),
}

impl Operation {
    /// Whether its last bits depend on the instruction set.
    #[inline(always)]
    pub fn is_approximated(self) -> bool {
        self.as_function().is_some_and(Function::is_approximated)
    }

    /// Gives the bits that the vector form gives. Operands beyond its own are ignored.
    #[inline(always)]
    pub fn apply(self, level: Level, [a, b, c]: [u64; 3]) -> u64 {
        match self {
            Operation::Unary(_, lane) | Operation::Binary(_, lane)
                if let Some(function) = self.as_function().filter(|function| function.is_approximated()) =>
            {
                function.of_scalars(level, a, b) & (u64::MAX >> (64 - 8 * lane.size()))
            }
            Operation::Unary(op, lane) => with_lane!(lane, T => T::from_word(a).unary(op).to_word()),
            Operation::Binary(op, lane) => with_lane!(lane, T => T::from_word(a).binary(op, T::from_word(b)).to_word()),
            Operation::Compare(op, lane) => with_lane!(lane, T => T::from_word(a).compare(op, T::from_word(b)).into()),
            Operation::Select => std::hint::select_unpredictable(a != 0, b, c),
            Operation::MultiplyAdd(Lane::F32) => {
                f32::from_word(a).mul_add(f32::from_word(b), f32::from_word(c)).to_word()
            }
            Operation::MultiplyAdd(_) => f64::from_word(a).mul_add(f64::from_word(b), f64::from_word(c)).to_word(),
            Operation::Convert(from, to) => convert(from, to, a),
            Operation::Bitcast(_) => a,
            Operation::Encode(dtype) => dtype.encode(f32::from_word(a)).into(),
            Operation::Decode(dtype) => dtype.decode(a as u32 & (u32::MAX >> (32 - dtype.bits()))).to_word(),
        }
    }

    #[inline(always)]
    fn as_function(self) -> Option<Function> {
        match self {
            Operation::Unary(op, lane) => Some(Function::Unary(op, lane)),
            Operation::Binary(op, lane) => Some(Function::Binary(op, lane)),
            _ => None,
        }
    }
}
