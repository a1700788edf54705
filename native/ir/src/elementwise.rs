//! The table of elementwise ops and reductions. Variants are named as in Nx, and only ever appended,
//! because exported files number them.

use serde::{Deserialize, Serialize};

use crate::{DType, Lane, Scalar};

macro_rules! op_table {
    ($(#[$doc:meta])* $name:ident { $($(#[$op_doc:meta])* $op:ident: $operands:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum $name {
            $($(#[$op_doc])* $op,)*
        }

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
        Abs: any,
        Negate: any,
        /// NaN and both zeros give themselves.
        Sign: any,
        Ceil: float,
        Floor: float,
        /// Halves go away from zero.
        Round: float,
        Exp: float,
        Expm1: float,
        Log: float,
        Log1p: float,
        Sigmoid: float,
        Sqrt: float,
        Rsqrt: float,
        Cbrt: float,
        Sin: float,
        Cos: float,
        Tan: float,
        Asin: float,
        Acos: float,
        Atan: float,
        Sinh: float,
        Cosh: float,
        Tanh: float,
        Asinh: float,
        Acosh: float,
        Atanh: float,
        Erf: float,
        Erfc: float,
        ErfInv: float,
        BitwiseNot: integer,
        CountLeadingZeros: integer,
        PopulationCount: integer,
    }
}

op_table! {
    /// Both operands and the result have one type. Integers wrap.
    Binary {
        Add: any,
        Subtract: any,
        Multiply: any,
        /// Integers truncate, and `x / 0` has all bits set.
        Divide: any,
        /// Has the dividend's sign. For integers, `x % 0` is `x`.
        Remainder: any,
        /// An integer to a negative power is 0, unless the base is 1 or -1.
        Pow: any,
        Atan2: float,
        /// NaN if either operand is.
        Min: any,
        /// NaN if either operand is.
        Max: any,
        BitwiseAnd: integer,
        BitwiseOr: integer,
        BitwiseXor: integer,
        /// A negative count, or one of the width or more, shifts every bit out.
        LeftShift: integer,
        /// Fills with the sign. Counts are as for `LeftShift`.
        RightShift: integer,
    }
}

op_table! {
    /// Both operands have one type, and the result is 0 or 1. NaN is only ever not equal.
    Compare {
        Equal: any,
        NotEqual: any,
        Less: any,
        LessEqual: any,
    }
}

op_table! {
    /// Combines as the [`Binary`] op does, in any order that is the same from run to run.
    Reduction {
        Sum: any,
        Product: any,
        Min: any,
        Max: any,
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
