//! Writes an op on any element type as instructions on the six lanes, so that no device has to.
//!
//! Every register holds a value of its op's own type, so a value is the same whether or not it was stored on the way.

use excubecl_ir::{Binary, DType, Instruction, Lane, Op, Register, Scalar, Unary};
use rustc_hash::FxHashMap;

/// Instructions, none twice.
#[derive(Default)]
pub struct Code {
    pub instructions: Vec<(Instruction, Lane)>,
    known: FxHashMap<(Instruction, Lane), Register>,
}

impl Code {
    pub fn push(&mut self, instruction: Instruction, lane: Lane) -> Register {
        *self.known.entry((instruction, lane)).or_insert_with_key(|key| {
            self.instructions.push(key.clone());
            self.instructions.len() - 1
        })
    }

    /// An elementwise op or a reduction, with a result of `dtype` and a first operand of `from`.
    pub fn apply(&mut self, op: &Op, operands: &[Register], from: DType, dtype: DType) -> Register {
        let (a, lane) = (operands[0], dtype.lane());
        let result = match *op {
            Op::Cast => return self.cast(a, from, dtype),
            Op::Bitcast => return self.bitcast(a, from, dtype),
            Op::Select => return self.push(Instruction::Select(a, operands[1], operands[2]), lane),
            Op::Compare(op) => return self.push(Instruction::Compare(op, a, operands[1]), lane),
            Op::Unary(op @ (Unary::CountLeadingZeros | Unary::PopulationCount)) if dtype.is_narrow() => {
                let bits = self.with_constant(Binary::BitwiseAnd, a, (1 << dtype.bits()) - 1);
                let count = self.push(Instruction::Unary(op, bits), lane);
                let padding = if op == Unary::CountLeadingZeros { 32 - dtype.bits() } else { 0 };
                self.with_constant(Binary::Subtract, count, padding.into())
            }
            Op::Unary(op) => self.push(Instruction::Unary(op, a), lane),
            Op::Binary(op) => self.push(Instruction::Binary(op, a, operands[1]), lane),
            Op::Reduce(op, _) => self.push(Instruction::Reduce(op, a), lane),
            _ => unreachable!("{} is not computed from registers", op.name()),
        };
        if stays_in_type(op, dtype) { result } else { self.settle(result, dtype) }
    }

    /// Brings a computed value back into its type.
    pub fn settle(&mut self, value: Register, dtype: DType) -> Register {
        if dtype.is_float() { self.round(value, dtype) } else { self.wrap(value, dtype) }
    }

    pub fn cast(&mut self, mut value: Register, from: DType, to: DType) -> Register {
        if to.is_float() {
            let value = self.convert(value, to.lane());
            // Every byte is exact in f16 and bf16.
            let is_exact = from == to || (from.bits() <= 8 && to.bits() == 16);
            return if is_exact { value } else { self.round(value, to) };
        }
        let (least, greatest) = to.integer_range();
        if from.is_float() {
            if to.is_narrow() && !self.is_clipped(value, least, greatest) {
                value = self.with_constant(Binary::Max, value, least);
                value = self.with_constant(Binary::Min, value, greatest);
            }
            return self.convert(value, to.lane());
        }
        let value = self.convert(value, to.lane());
        let (from_least, from_greatest) = from.integer_range();
        if least <= from_least && from_greatest <= greatest { value } else { self.wrap(value, to) }
    }

    /// Whether the value has just been clipped to these bounds, as images are before a cast.
    fn is_clipped(&self, value: Register, least: i128, greatest: i128) -> bool {
        let inside = |value: Register, op, bound| match self.instructions[value] {
            (Instruction::Binary(own, inner, constant), lane) if own == op => {
                let wanted = Instruction::Constant(Scalar::from_integer(bound, lane.dtype()));
                (self.instructions[constant].0 == wanted).then_some(inner)
            }
            _ => None,
        };
        inside(value, Binary::Min, greatest).and_then(|inner| inside(inner, Binary::Max, least)).is_some()
    }

    fn bitcast(&mut self, value: Register, from: DType, to: DType) -> Register {
        if !from.is_narrow() {
            return if from == to { value } else { self.push(Instruction::Bitcast(value), to.lane()) };
        }
        let (bits, bits_type) = match from.is_float() {
            true => (self.push(Instruction::Encode(from, value), Lane::U32), DType::U32),
            false => (value, from),
        };
        if !to.is_float() {
            return self.cast(bits, bits_type, to);
        }
        let bits = self.cast(bits, bits_type, if to.bits() == 8 { DType::U8 } else { DType::U16 });
        self.push(Instruction::Decode(to, bits), Lane::F32)
    }

    fn convert(&mut self, value: Register, lane: Lane) -> Register {
        if self.instructions[value].1 == lane { value } else { self.push(Instruction::Convert(value), lane) }
    }

    fn round(&mut self, value: Register, dtype: DType) -> Register {
        if !dtype.is_narrow_float() {
            return value;
        }
        if let (Instruction::Constant(scalar), lane) = self.instructions[value] {
            return self.push(Instruction::Constant(Scalar::from_float(scalar.to_float(lane), dtype)), lane);
        }
        let bits = self.push(Instruction::Encode(dtype, value), Lane::U32);
        self.push(Instruction::Decode(dtype, bits), Lane::F32)
    }

    fn wrap(&mut self, value: Register, dtype: DType) -> Register {
        if !dtype.is_narrow() {
            return value;
        }
        if !dtype.is_signed_integer() {
            return self.with_constant(Binary::BitwiseAnd, value, dtype.integer_range().1);
        }
        let spare = (32 - dtype.bits()).into();
        let raised = self.with_constant(Binary::LeftShift, value, spare);
        self.with_constant(Binary::RightShift, raised, spare)
    }

    fn with_constant(&mut self, op: Binary, value: Register, constant: i128) -> Register {
        let lane = self.instructions[value].1;
        let constant = self.push(Instruction::Constant(Scalar::from_integer(constant, lane.dtype())), lane);
        self.push(Instruction::Binary(op, value, constant), lane)
    }
}

/// Whether the op's exact result is always a value of its operands' type.
fn stays_in_type(op: &Op, dtype: DType) -> bool {
    use Binary::{BitwiseAnd, BitwiseOr, BitwiseXor, Max, Min, Remainder, RightShift};
    use Unary::{Abs, Ceil, Floor, Negate, Round, Sign};
    match *op {
        Op::Unary(op) => dtype.is_float() && matches!(op, Abs | Negate | Sign | Ceil | Floor | Round),
        Op::Binary(op) => matches!(op, Min | Max | Remainder | BitwiseAnd | BitwiseOr | BitwiseXor | RightShift),
        Op::Reduce(op, _) => matches!(op.binary(), Min | Max),
        _ => false,
    }
}
