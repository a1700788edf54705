//! What each elementwise op means on the GPU, as CubeCL functions of one element.
//!
//! Shader compilers assume that no NaN or infinity occurs, and WGSL leaves much undefined. So special values
//! are recognised and made by their bits, and `zero`, a 0 that is known only at run time, hides a value from
//! algebraic rewriting.

mod convert;
mod double;
mod float;
mod functions;
mod integer;
mod wide;

use cubecl::ir::pliron::value::Value;
use cubecl::prelude::{ReadValue, Scope};
use excubecl_ir::{Binary, Compare, DType, Lane, Unary};

/// A lane is that of the operands. f64 has only conversions and what follows from its order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Unary(Unary, Lane),
    Binary(Binary, Lane),
    Compare(Compare, Lane),
    /// From the first lane to the second.
    Convert(Lane, Lane),
    Encode(DType),
    Decode(DType),
    /// To the nearest value of a narrow float type.
    Round(DType),
    SortKey(Lane),
    Turn,
}

impl Op {
    /// Whether it takes dozens of the device's operations, or hundreds.
    pub fn is_long(self) -> bool {
        match self {
            Op::Unary(op, lane) => {
                use Unary::{Abs, Ceil, Floor, Negate, Round, Rsqrt, Sign, Sqrt};
                lane.is_float() && !matches!(op, Abs | Negate | Sign | Ceil | Floor | Round | Sqrt | Rsqrt)
            }
            Op::Binary(op, _) => matches!(op, Binary::Divide | Binary::Remainder | Binary::Pow | Binary::Atan2),
            Op::Convert(from, to) => (from.is_float() || to.is_float()) && from.size().max(to.size()) == 8,
            Op::Encode(dtype) | Op::Decode(dtype) | Op::Round(dtype) => dtype != DType::BF16,
            Op::Turn => true,
            Op::Compare(..) | Op::SortKey(_) => false,
        }
    }
}

pub fn expand(scope: &Scope, op: Op, operands: &[Value], zero: Value) -> Value {
    let (a, b) = (operands[0], operands[operands.len() - 1]);
    let signed = |lane: Lane| lane.dtype().is_signed_integer();
    macro_rules! call {
        ($module:ident::$function:ident($($operand:expr),* $(; $($known:expr),*)?)) => {
            $module::$function::expand(scope, $($operand.into(),)* $($($known),*)?).read_value(scope)
        };
    }
    // Were a function to share a product with another, a compiler might fuse it here and not in the next shader.
    let private = |x: Value, key: u32| call!(float::private_copy(x, zero; key));
    match op {
        Op::Unary(function, Lane::F32) if op.is_long() => {
            call!(float::unary(private(a, 2 * function as u32 + 2), zero; function))
        }
        Op::Binary(function @ (Binary::Pow | Binary::Atan2), Lane::F32) => {
            let key = 2 * function as u32 + 3;
            call!(float::binary(private(a, key), private(b, key), zero; function))
        }
        Op::Unary(op, Lane::F32) => call!(float::unary(a, zero; op)),
        Op::Unary(op, lane) if lane.size() == 4 => call!(integer::unary(a; op, signed(lane))),
        Op::Unary(op, lane) => call!(wide::unary(a; op, signed(lane))),
        Op::Binary(op, Lane::F64) => call!(double::extreme(a, b; op == Binary::Max)),
        Op::Binary(op, Lane::F32) => call!(float::binary(a, b, zero; op)),
        Op::Binary(op, lane) if lane.size() == 4 => call!(integer::binary(a, b; op, signed(lane))),
        Op::Binary(op, lane) => call!(wide::binary(a, b; op, signed(lane))),
        Op::Compare(op, Lane::F64) => call!(double::compare(a, b; op)),
        Op::Compare(op, Lane::F32) => call!(float::compare(a, b; op)),
        Op::Compare(op, lane) if lane.size() == 4 => call!(integer::compare(a, b; op, signed(lane))),
        Op::Compare(op, lane) => call!(wide::compare(a, b; op, signed(lane))),
        Op::Convert(Lane::F64, Lane::F32) => call!(double::to_float(a, zero)),
        Op::Convert(Lane::F64, to) if to.size() == 4 => call!(double::to_word(a; signed(to))),
        Op::Convert(Lane::F64, to) => call!(double::to_wide(a; signed(to))),
        Op::Convert(Lane::F32, Lane::F64) => call!(double::from_float(a)),
        Op::Convert(from, Lane::F64) if from.size() == 4 => {
            call!(double::from_wide(call!(wide::extend(a; signed(from))); signed(from)))
        }
        Op::Convert(from, Lane::F64) => call!(double::from_wide(a; signed(from))),
        Op::Convert(Lane::F32, to) if to.size() == 4 => call!(convert::float_to_word(a; signed(to))),
        Op::Convert(Lane::F32, to) => call!(convert::float_to_wide(a; signed(to))),
        Op::Convert(from, Lane::F32) if from.size() == 4 => call!(convert::word_to_float(a, zero; signed(from))),
        Op::Convert(from, Lane::F32) => call!(convert::wide_to_float(a, zero; signed(from))),
        Op::Convert(from, to) if from.size() == to.size() => a,
        Op::Convert(from, _) if from.size() == 4 => call!(wide::extend(a; signed(from))),
        Op::Convert(..) => call!(wide::low(a)),
        Op::Encode(dtype) => call!(convert::encode(a; convert::Format::of(dtype))),
        Op::Decode(dtype) => call!(convert::decode(a, zero; convert::Format::of(dtype))),
        Op::Round(dtype) => call!(convert::round(a; convert::Format::of(dtype))),
        Op::SortKey(Lane::F32) => call!(convert::float_key(a)),
        Op::SortKey(Lane::F64) => call!(double::key(a)),
        Op::SortKey(lane) if lane.size() == 4 => call!(integer::key(a; signed(lane))),
        Op::SortKey(lane) => call!(wide::key(a; signed(lane))),
        Op::Turn => call!(functions::turn(a, b)),
    }
}
