//! The meaning of a fused kernel, one element at a time.

use excubecl_ir::{Access, Binary, Compare, Fused, Instruction, Lane, Layout, Level, Scalar, Unary};

use super::Case;

/// Writes the outputs. An epilogue's product is the last input.
pub fn evaluate(case: &Case, outputs: &mut [Vec<u8>]) {
    let fused = &case.fused;
    let values = vec![Vec::new(); fused.instructions.len()];
    let mut evaluator = Evaluator { case, fused, levels: fused.levels(), values };
    let flat = Layout::contiguous(&fused.shape);
    let [kept, reduced] =
        [false, true].map(|wanted| flat.select((0..flat.rank()).filter(|&axis| fused.reduced[axis] == wanted)));
    for row in 0..kept.len() {
        let indices: Vec<_> = (0..reduced.len()).map(|at| kept.position(row) + reduced.position(at)).collect();
        evaluator.run_row(&indices, outputs);
    }
}

struct Evaluator<'a> {
    case: &'a Case,
    fused: &'a Fused,
    levels: Vec<Level>,
    /// For each register, its values along the current row.
    values: Vec<Vec<Scalar>>,
}

impl Evaluator<'_> {
    fn read(&self, input: usize, position: usize) -> Scalar {
        let dtype = self.case.inputs[input].dtype;
        Scalar::read(&self.case.data[input][position * dtype.size()..], dtype)
    }

    fn position(&self, access: &Access, index: usize) -> usize {
        access.lookups.iter().fold(access.layout.position(index), |position, lookup| {
            let lane = self.case.inputs[lookup.input].dtype.lane();
            let found = self.read(lookup.input, lookup.layout.position(index)).to_integer(lane);
            position + lookup.axis.stride * found.clamp(0, lookup.axis.limit as i128) as usize
        })
    }

    fn value(&self, register: usize, at: usize) -> Scalar {
        self.values[register][at.min(self.values[register].len() - 1)]
    }

    fn run_row(&mut self, indices: &[usize], outputs: &mut [Vec<u8>]) {
        for register in 0..self.values.len() {
            let mut values = std::mem::take(&mut self.values[register]);
            let count = if self.levels[register] == Level::Element { indices.len() } else { 1 };
            values.clear();
            values.extend((0..count).map(|at| self.evaluate(register, indices, at)));
            self.values[register] = values;
        }
        for store in &self.fused.stores {
            let dtype = self.case.outputs[store.access.operand].dtype;
            let count = if self.fused.stores_per_row(store) { 1 } else { indices.len() };
            for (at, &index) in indices[..count].iter().enumerate() {
                let mut bits = self.value(store.value, at).0;
                if dtype.lane() == Lane::F32 {
                    bits = dtype.encode(f32::from_bits(bits as u32)).into();
                }
                let offset = self.position(&store.access, index) * dtype.size();
                outputs[store.access.operand][offset..][..dtype.size()]
                    .copy_from_slice(&bits.to_le_bytes()[..dtype.size()]);
            }
        }
    }

    fn evaluate(&self, register: usize, indices: &[usize], at: usize) -> Scalar {
        let (instruction, lane) = &self.fused.instructions[register];
        let (lane, dtype) = (*lane, lane.dtype());
        let value = |register| self.value(register, at);
        let lane_of = |register: usize| self.fused.instructions[register].1;
        match *instruction {
            Instruction::Constant(constant) => constant,
            Instruction::Load(ref access) => self.read(access.operand, self.position(access, indices[at])),
            Instruction::Position(ref layout) => Scalar(layout.position(indices[at]) as u64),
            Instruction::Product => self.read(self.case.inputs.len() - 1, indices[at]),
            Instruction::Unary(op, a) if lane.is_float() => {
                Scalar::from_float(float_unary(op, value(a).to_float(lane)), dtype)
            }
            Instruction::Unary(op, a) => Scalar::from_integer(integer_unary(op, value(a), lane), dtype),
            Instruction::Binary(op, a, b) => binary(op, value(a), value(b), lane),
            Instruction::Compare(op, a, b) => Scalar(compare(op, value(a), value(b), lane_of(a)).into()),
            Instruction::Select(predicate, a, b) => value(if value(predicate).0 != 0 { a } else { b }),
            Instruction::Convert(a) if lane_of(a).is_float() => {
                Scalar::from_float(value(a).to_float(lane_of(a)), dtype)
            }
            Instruction::Convert(a) => Scalar::from_integer(value(a).to_integer(lane_of(a)), dtype),
            Instruction::Bitcast(a) => value(a),
            Instruction::Encode(narrow, a) => Scalar(narrow.encode(f32::from_bits(value(a).0 as u32)).into()),
            Instruction::Decode(narrow, a) => Scalar(narrow.decode(value(a).0 as u32).to_bits().into()),
            Instruction::Reduce(op, a) if lane.is_float() => {
                let terms = (0..indices.len()).map(|at| self.value(a, at).to_float(lane));
                Scalar::from_float(terms.reduce(|a, b| float_binary(op.binary(), a, b)).unwrap(), dtype)
            }
            Instruction::Reduce(op, a) => {
                (0..indices.len()).map(|at| self.value(a, at)).reduce(|a, b| binary(op.binary(), a, b, lane)).unwrap()
            }
        }
    }
}

fn compare(op: Compare, a: Scalar, b: Scalar, lane: Lane) -> bool {
    use std::cmp::Ordering::{Equal, Less};
    let order = match lane.is_float() {
        true => a.to_float(lane).partial_cmp(&b.to_float(lane)),
        false => a.to_integer(lane).partial_cmp(&b.to_integer(lane)),
    };
    match op {
        Compare::Equal => order == Some(Equal),
        Compare::NotEqual => order != Some(Equal),
        Compare::Less => order == Some(Less),
        Compare::LessEqual => matches!(order, Some(Less | Equal)),
    }
}

fn binary(op: Binary, a: Scalar, b: Scalar, lane: Lane) -> Scalar {
    match lane.is_float() {
        true => Scalar::from_float(float_binary(op, a.to_float(lane), b.to_float(lane)), lane.dtype()),
        false => Scalar::from_integer(integer_binary(op, a.to_integer(lane), b.to_integer(lane), lane), lane.dtype()),
    }
}

pub fn float_unary(op: Unary, x: f64) -> f64 {
    match op {
        Unary::Abs => x.abs(),
        Unary::Negate => -x,
        Unary::Sign if x == 0.0 => x,
        Unary::Sign => x.signum(),
        Unary::Ceil => x.ceil(),
        Unary::Floor => x.floor(),
        Unary::Round => x.round(),
        Unary::Exp => x.exp(),
        Unary::Expm1 => x.exp_m1(),
        Unary::Log => x.ln(),
        Unary::Log1p => x.ln_1p(),
        Unary::Sigmoid if x < 0.0 => x.exp() / (1.0 + x.exp()),
        Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Unary::Sqrt => x.sqrt(),
        Unary::Rsqrt => 1.0 / x.sqrt(),
        Unary::Cbrt => x.cbrt(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Tan => x.tan(),
        Unary::Asin => x.asin(),
        Unary::Acos => x.acos(),
        Unary::Atan => x.atan(),
        Unary::Sinh => x.sinh(),
        Unary::Cosh => x.cosh(),
        Unary::Tanh => x.tanh(),
        Unary::Asinh => libm::asinh(x),
        Unary::Acosh if x < 1.0 => f64::NAN,
        Unary::Acosh => libm::acosh(x),
        Unary::Atanh => libm::atanh(x),
        Unary::Erf => libm::erf(x),
        Unary::Erfc => libm::erfc(x),
        Unary::ErfInv => erf_inv(x),
        Unary::BitwiseNot | Unary::CountLeadingZeros | Unary::PopulationCount => unreachable!("{op:?} of a float"),
    }
}

/// Newton's method, from a first guess that is good to two digits.
fn erf_inv(x: f64) -> f64 {
    let size = x.abs();
    if size >= 1.0 || x.is_nan() {
        return if size == 1.0 { x * f64::INFINITY } else { f64::NAN };
    }
    let log = ((1.0 - size) * (1.0 + size)).ln();
    let shifted = 4.33 + log / 2.0;
    let mut y = ((shifted * shifted - log / 0.147).sqrt() - shifted).max(0.0).sqrt();
    for _ in 0..8 {
        let excess = if size < 0.5 { libm::erf(y) - size } else { (1.0 - size) - libm::erfc(y) };
        y -= excess * (y * y).exp() / std::f64::consts::FRAC_2_SQRT_PI;
    }
    y.copysign(x)
}

pub fn float_binary(op: Binary, a: f64, b: f64) -> f64 {
    match op {
        Binary::Add => a + b,
        Binary::Subtract => a - b,
        Binary::Multiply => a * b,
        Binary::Divide => a / b,
        Binary::Remainder => a % b,
        Binary::Pow => a.powf(b),
        Binary::Atan2 => a.atan2(b),
        Binary::Min | Binary::Max if a.is_nan() || b.is_nan() => f64::NAN,
        Binary::Min => std::cmp::min_by(a, b, f64::total_cmp),
        Binary::Max => std::cmp::max_by(a, b, f64::total_cmp),
        _ => unreachable!("{op:?} of floats"),
    }
}

fn integer_unary(op: Unary, value: Scalar, lane: Lane) -> i128 {
    let x = value.to_integer(lane);
    match op {
        Unary::Abs => x.abs(),
        Unary::Negate => -x,
        Unary::Sign => x.signum(),
        Unary::BitwiseNot => !x,
        Unary::CountLeadingZeros => (value.0.leading_zeros() + lane.dtype().bits() - 64).into(),
        Unary::PopulationCount => value.0.count_ones().into(),
        _ => unreachable!("{op:?} of an integer"),
    }
}

fn integer_binary(op: Binary, a: i128, b: i128, lane: Lane) -> i128 {
    let shift = if (0..lane.dtype().bits().into()).contains(&b) { b } else { 64 };
    match op {
        Binary::Add => a + b,
        Binary::Subtract => a - b,
        Binary::Multiply => a.wrapping_mul(b),
        Binary::Divide => a.checked_div(b).unwrap_or(-1),
        Binary::Remainder => a.checked_rem(b).unwrap_or(a),
        Binary::Pow if b < 0 && a.abs() != 1 => 0,
        Binary::Pow => (0..64).rev().fold(1, |power: i128, bit| {
            power.wrapping_mul(power).wrapping_mul(if b.abs() >> bit & 1 == 1 { a } else { 1 })
        }),
        Binary::Min => a.min(b),
        Binary::Max => a.max(b),
        Binary::BitwiseAnd => a & b,
        Binary::BitwiseOr => a | b,
        Binary::BitwiseXor => a ^ b,
        Binary::LeftShift => a << shift,
        Binary::RightShift => a >> shift,
        Binary::Atan2 => unreachable!("atan2 of integers"),
    }
}
