//! The table of elementwise ops and reductions. Variants are named as in Nx, and only ever appended,
//! because exported files store their numbers.

use serde::{Deserialize, Serialize};

use crate::{DType, Lane, Scalar};

macro_rules! op_table {
    ($(#[$doc:meta])* $name:ident { $($(#[$op_doc:meta])* $op:ident = $number:literal: $operands:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum $name {
            $($(#[$op_doc])* $op,)*
        }

        $(const _: () = assert!($name::$op as usize == $number, "an op's number is its place in the table");)*

        impl $name {
            pub const ALL: &[$name] = &[$($name::$op,)*];

            pub fn accepts(self, lane: Lane) -> bool {
                match self {
                    $($name::$op => $operands(lane),)*
                }
            }
        }
    };
}

fn any(_: Lane) -> bool {
    true
}

fn float(lane: Lane) -> bool {
    lane.is_float()
}

fn integer(lane: Lane) -> bool {
    !lane.is_float()
}

op_table! {
    /// The result has the operand's type. Integers wrap.
    Unary {
        Abs = 0: any,
        Negate = 1: any,
        /// NaN and both zeros give themselves.
        Sign = 2: any,
        Ceil = 3: float,
        Floor = 4: float,
        /// Halves go away from zero.
        Round = 5: float,
        Exp = 6: float,
        Expm1 = 7: float,
        Log = 8: float,
        Log1p = 9: float,
        Sigmoid = 10: float,
        Sqrt = 11: float,
        Rsqrt = 12: float,
        Cbrt = 13: float,
        Sin = 14: float,
        Cos = 15: float,
        Tan = 16: float,
        Asin = 17: float,
        Acos = 18: float,
        Atan = 19: float,
        Sinh = 20: float,
        Cosh = 21: float,
        Tanh = 22: float,
        Asinh = 23: float,
        Acosh = 24: float,
        Atanh = 25: float,
        Erf = 26: float,
        Erfc = 27: float,
        ErfInv = 28: float,
        BitwiseNot = 29: integer,
        CountLeadingZeros = 30: integer,
        PopulationCount = 31: integer,
    }
}

op_table! {
    /// Both operands and the result have one type. Integers wrap.
    Binary {
        Add = 0: any,
        Subtract = 1: any,
        Multiply = 2: any,
        /// Integers truncate, and `x / 0` has all bits set.
        Divide = 3: any,
        /// Has the dividend's sign. For integers, `x % 0` is `x`.
        Remainder = 4: any,
        /// An integer to a negative power is 0, unless the base is 1 or -1.
        Pow = 5: any,
        Atan2 = 6: float,
        /// NaN if either operand is. -0.0 is less than 0.0.
        Min = 7: any,
        /// As for `Min`.
        Max = 8: any,
        BitwiseAnd = 9: integer,
        BitwiseOr = 10: integer,
        BitwiseXor = 11: integer,
        /// A negative count, or one of the width or more, shifts every bit out.
        LeftShift = 12: integer,
        /// Fills with the sign. Counts are as for `LeftShift`.
        RightShift = 13: integer,
    }
}

op_table! {
    /// Both operands have one type, and the result is 0 or 1. NaN is only ever not equal.
    Compare {
        Equal = 0: any,
        NotEqual = 1: any,
        Less = 2: any,
        LessEqual = 3: any,
    }
}

op_table! {
    /// Combines as the [`Binary`] op does, in any order that is the same from run to run.
    Reduction {
        Sum = 0: any,
        Product = 1: any,
        Min = 2: any,
        Max = 3: any,
    }
}

impl Reduction {
    pub fn binary(self) -> Binary {
        match self {
            Reduction::Sum => Binary::Add,
            Reduction::Product => Binary::Multiply,
            Reduction::Min => Binary::Min,
            Reduction::Max => Binary::Max,
        }
    }

    /// The result of reducing nothing.
    pub fn identity(self, dtype: DType) -> Scalar {
        let value = match self {
            Reduction::Sum => 0.0,
            Reduction::Product => 1.0,
            Reduction::Min => f64::INFINITY,
            Reduction::Max => f64::NEG_INFINITY,
        };
        Scalar::from_float(value, dtype)
    }
}
