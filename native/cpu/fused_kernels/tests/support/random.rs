//! Seeded random kernels whose results do not depend on the order of sums or on fused multiply-adds.
//!
//! Floats are multiplied and summed only while they are known to be small whole numbers, and their bits
//! are looked at only when they come straight from an input.

use excubecl_ir::{
    Access, Binary, Compare, DType, DynamicAxis, Instruction, Lane, Layout, Level, Lookup, Reduction, Register, Scalar,
    Unary,
};
use fastrand::Rng;

use super::Case;

const LANES: [Lane; 6] = [Lane::F32, Lane::F64, Lane::S32, Lane::S64, Lane::U32, Lane::U64];
/// On both sides of the lengths of vectors, tiles and chunks.
const SIZES: [usize; 24] =
    [2, 2, 3, 3, 4, 5, 7, 8, 10, 16, 17, 31, 33, 64, 65, 80, 100, 128, 129, 384, 1000, 2049, 4100, 20011];
const MAX_ELEMENTS: usize = 40_000;
/// Every whole number up to here is an f32.
const EXACT: f64 = (1 << 24) as f64;

#[derive(Clone, Copy)]
struct Value {
    register: Register,
    lane: Lane,
    /// The most that its size can be, if it is a whole number.
    bound: f64,
    follows_reduction: bool,
}

struct Generator {
    rng: Rng,
    case: Case,
    values: Vec<Value>,
    may_revisit: bool,
}

/// With `product`, an epilogue of that lane, whose product is the last input.
pub fn case(seed: u64, product: Option<Lane>) -> Case {
    case_within(seed, product, MAX_ELEMENTS)
}

pub fn case_within(seed: u64, product: Option<Lane>, max_elements: usize) -> Case {
    let mut rng = Rng::with_seed(seed);
    let mut shape: Vec<usize> = Vec::new();
    for _ in 0..rng.usize(..5) {
        let room = max_elements / shape.iter().product::<usize>();
        let fitting = SIZES.partition_point(|&size| size <= room);
        shape.extend(rng.choice(&SIZES[..fitting]));
    }
    rng.shuffle(&mut shape);
    let reduces = product.is_none() && rng.bool();
    let mut reduced: Vec<bool> = shape.iter().map(|_| reduces && rng.bool()).collect();
    let may_revisit = rng.bool();
    if may_revisit {
        reduced.sort();
    }
    let mut generator = Generator { rng, case: Case::new(&shape, &reduced), values: Vec::new(), may_revisit };
    if let Some(lane) = product {
        generator.push(Instruction::Product, lane, 3.0);
    }
    let most = if generator.rng.bool() { 3 } else { 24 };
    for _ in 0..generator.rng.usize(1..most) {
        generator.grow();
    }
    for age in 0..generator.rng.usize(1..4) {
        generator.store(generator.values[generator.values.len().saturating_sub(1 + age * age)]);
    }
    if let Some(lane) = product {
        generator.input(lane.dtype(), shape.iter().product(), true);
    }
    generator.case
}

impl Generator {
    fn choose<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.rng.usize(..items.len())]
    }

    fn push(&mut self, instruction: Instruction, lane: Lane, bound: f64) -> Value {
        let follows_reduction = matches!(instruction, Instruction::Reduce(..))
            || instruction.operands().any(|register| self.values[register].follows_reduction);
        let bound = if bound <= EXACT { bound } else { f64::INFINITY };
        self.values.push(Value { register: self.case.push(instruction, lane), lane, bound, follows_reduction });
        self.values[self.values.len() - 1]
    }

    fn scalar(&mut self, dtype: DType, is_small: bool) -> Scalar {
        let edges =
            [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 0.5, -2.5, 2.0, 8.0, 31.0, 32.0, 64.0, 3e9, -1.0, 1e-40];
        match if is_small { 0 } else { self.rng.u8(..8) } {
            0..3 => Scalar::from_float(self.rng.i8(-3..=3).into(), dtype),
            3 => Scalar::from_float(self.choose(&edges), dtype),
            _ if dtype.is_float() => Scalar::from_float((self.rng.f64() - 0.5) * 600.0, dtype),
            _ => Scalar::from_integer((self.rng.i64(..) >> self.rng.u8(..64)).into(), dtype),
        }
    }

    fn input(&mut self, dtype: DType, len: usize, is_small: bool) -> usize {
        let palette: Vec<u64> = (0..61).map(|_| self.scalar(dtype, is_small).0).collect();
        let stored =
            |bits: u64| if dtype.lane() == Lane::F32 { dtype.encode(f32::from_bits(bits as u32)).into() } else { bits };
        let palette: Vec<_> = palette.into_iter().map(|bits| stored(bits).to_le_bytes()).collect();
        let bytes = (0..len).flat_map(|_| &palette[self.rng.usize(..palette.len())][..dtype.size()]).copied().collect();
        self.case.input(dtype, bytes)
    }

    /// Dense, or transposed, reversed, stepped and padded. It stands still on the axes that `repeats` names.
    fn layout(&mut self, repeats: &[bool]) -> Layout {
        let shape = self.case.fused.shape.clone();
        let mut order: Vec<usize> = (0..shape.len()).rev().filter(|&axis| !repeats[axis]).collect();
        if self.rng.u8(..4) == 0 {
            self.rng.shuffle(&mut order);
        }
        let is_plain = self.rng.u8(..3) > 0;
        let mut layout = Layout::uniform(&shape, if is_plain { 0 } else { self.rng.usize(..3) });
        let mut stride = 1;
        for axis in order {
            let quirk = if is_plain { 9 } else { self.rng.u8(..6) };
            stride = if quirk == 0 { stride * self.rng.usize(2..4) } else { stride + usize::from(quirk == 1) };
            layout.strides[axis] = if quirk == 2 { -(stride as isize) } else { stride as isize };
            layout.offset += if quirk == 2 { stride * (shape[axis] - 1) } else { 0 };
            stride *= shape[axis];
        }
        layout
    }

    /// One that may also broadcast, or overlap itself as windows do.
    fn read_layout(&mut self, broadcasts: bool) -> Layout {
        let repeats: Vec<bool> = (0..self.case.fused.shape.len()).map(|_| broadcasts && self.rng.bool()).collect();
        let mut layout = self.layout(&repeats);
        if let Some(stride) = layout.strides.first_mut().filter(|_| self.rng.u8(..8) == 0) {
            *stride = 1;
        }
        layout
    }

    fn lookup(&mut self, layout: Layout) -> Lookup {
        let dtype = self.choose(&[DType::S32, DType::U32, DType::S64, DType::U64, DType::U8, DType::S16]);
        let input = self.input(dtype, layout.extent().unwrap().end, false);
        Lookup { input, layout, axis: DynamicAxis { stride: self.rng.usize(..40), limit: self.rng.usize(..9) } }
    }

    fn dtype(&mut self, lane: Lane) -> DType {
        let narrow: Vec<_> = DType::ALL.into_iter().filter(|dtype| dtype.lane() == lane).collect();
        if self.rng.bool() { lane.dtype() } else { self.choose(&narrow) }
    }

    fn leaf(&mut self, lane: Lane) -> Value {
        let is_small = self.rng.u8(..3) > 0;
        let bound = if is_small { 3.0 } else { f64::INFINITY };
        let broadcasts = self.rng.u8(..3) == 0;
        let layout = self.read_layout(broadcasts);
        match self.rng.u8(..10) {
            0 | 1 => {
                let constant = self.scalar(lane.dtype(), is_small);
                self.push(Instruction::Constant(constant), lane, bound)
            }
            2 if matches!(lane, Lane::U32 | Lane::U64) => self.push(Instruction::Position(layout), lane, f64::INFINITY),
            _ => {
                let count = self.choose(&[0, 0, 0, 0, 0, 1, 1, 2]);
                let layouts: Vec<_> = (0..count).map(|_| self.read_layout(true)).collect();
                let lookups: Vec<_> = layouts.into_iter().map(|layout| self.lookup(layout)).collect();
                let len = layout.with_dynamic(lookups.iter().map(|lookup| lookup.axis)).extent().unwrap().end;
                let dtype = self.dtype(lane);
                let operand = self.input(dtype, len, is_small);
                self.push(Instruction::Load(Access { operand, layout, lookups }), lane, bound)
            }
        }
    }

    /// Mostly a recent value, so that kernels are deep as well as wide.
    fn value(&mut self, lane: Lane) -> Value {
        let usable = |value: &&Value| value.lane == lane && (self.may_revisit || !value.follows_reduction);
        let known: Vec<Value> = self.values.iter().filter(usable).copied().collect();
        match self.rng.u8(..4) {
            0 | 1 if !known.is_empty() => known[known.len() - 1],
            2 if !known.is_empty() => self.choose(&known),
            _ => self.leaf(lane),
        }
    }

    fn binary(&mut self, op: Binary, a: Value, b: Value) -> Value {
        let bound = match op {
            _ if !a.lane.is_float() => f64::INFINITY,
            Binary::Multiply => a.bound * b.bound,
            Binary::Add | Binary::Subtract | Binary::Min | Binary::Max => a.bound + b.bound,
            _ => f64::INFINITY,
        };
        self.push(Instruction::Binary(op, a.register, b.register), a.lane, bound)
    }

    fn grow(&mut self) {
        let recent = self.values.last().map(|value| value.lane).filter(|_| self.rng.u8(..6) > 0);
        let lane = recent
            .unwrap_or_else(|| self.choose(&[Lane::F32, Lane::F32, LANES[1], LANES[2], LANES[3], LANES[4], LANES[5]]));
        let a = self.value(lane);
        match self.rng.u8(..16) {
            0 => {}
            1 | 2 => self.unary(a),
            3 => {
                let (op, b, lane) = (self.choose(Compare::ALL), self.value(lane), self.choose(&LANES));
                let (x, y) = (self.value(lane), self.value(lane));
                let truth = self.push(Instruction::Compare(op, a.register, b.register), Lane::U32, 1.0);
                let predicate = if self.rng.bool() { truth } else { self.value(Lane::U32) };
                self.push(Instruction::Select(predicate.register, x.register, y.register), lane, x.bound.max(y.bound));
            }
            4 => {
                let other = self.choose(&LANES);
                if other != lane {
                    self.push(
                        Instruction::Convert(a.register),
                        other,
                        if other.is_float() { a.bound } else { f64::INFINITY },
                    );
                }
            }
            5 => self.reinterpret(),
            6 if matches!(lane, Lane::U32 | Lane::U64) => self.cipher_round(a),
            7..11 if self.case.fused.reduced.contains(&true) => self.reduce(a),
            _ if lane.is_float() => {
                let ops = [Binary::Add, Binary::Subtract, Binary::Min, Binary::Max, Binary::Divide, Binary::Remainder];
                let (op, mut b) = (self.choose(&ops), self.value(lane));
                let c = self.value(lane);
                if op == Binary::Divide {
                    b = self.leaf(lane);
                } else if b.bound * c.bound <= EXACT && self.rng.bool() {
                    b = self.binary(Binary::Multiply, b, c);
                }
                let (a, b) = if op != Binary::Divide && self.rng.bool() { (b, a) } else { (a, b) };
                self.binary(op, a, b);
            }
            _ => {
                let (op, b) = (self.choose(Binary::ALL), self.value(lane));
                self.binary(if op.accepts(lane) { op } else { Binary::Add }, a, b);
            }
        }
    }

    fn unary(&mut self, a: Value) {
        use Unary::*;
        let op = match a.lane.is_float() {
            true => self.choose(&[Abs, Negate, Sign, Ceil, Floor, Round, Sqrt]),
            false => self.choose(&[Abs, Negate, Sign, BitwiseNot, CountLeadingZeros, PopulationCount]),
        };
        let bound = if a.lane.is_float() && op != Sqrt { a.bound } else { f64::INFINITY };
        self.push(Instruction::Unary(op, a.register), a.lane, bound);
    }

    fn reinterpret(&mut self) {
        let dtype = self.choose(&[DType::F16, DType::BF16, DType::F8E5M2, DType::F8E4M3]);
        let (bits, float) = (self.value(Lane::U32), self.leaf(Lane::F32));
        match self.rng.u8(..4) {
            0 => self.push(Instruction::Bitcast(bits.register), Lane::F32, f64::INFINITY),
            1 => self.push(Instruction::Bitcast(bits.register), Lane::S32, f64::INFINITY),
            _ => {
                let encoded = self.push(Instruction::Encode(dtype, float.register), Lane::U32, f64::INFINITY);
                let decoded = self.push(Instruction::Decode(dtype, encoded.register), Lane::F32, float.bound);
                // Which NaN an encoding holds is not defined, so nothing else may read it.
                self.values[encoded.register] = decoded;
                decoded
            }
        };
    }

    fn cipher_round(&mut self, x: Value) {
        let (lane, width) = (x.lane, u64::from(x.lane.dtype().bits()));
        let left = self.rng.u64(..=width);
        let [left, right] =
            [left, width - left].map(|count| self.push(Instruction::Constant(Scalar(count)), lane, 64.0));
        let other = self.value(lane);
        let sum = self.binary(Binary::Add, other, x);
        let (high, low) = (self.binary(Binary::LeftShift, x, left), self.binary(Binary::RightShift, x, right));
        let rotated = self.binary(Binary::BitwiseOr, high, low);
        self.binary(Binary::BitwiseXor, sum, rotated);
    }

    fn reduce(&mut self, mut a: Value) {
        let mut op = self.choose(Reduction::ALL);
        let sum_bound = a.bound * self.case.fused.row_len() as f64;
        if a.lane.is_float() && op == Reduction::Product {
            a = self.push(
                Instruction::Unary(Unary::Sign, a.register),
                a.lane,
                if a.bound <= EXACT { 1.0 } else { a.bound },
            );
        } else if a.lane.is_float() && op == Reduction::Sum && sum_bound > EXACT {
            op = Reduction::Max;
        }
        let bound = if op == Reduction::Sum { sum_bound } else { a.bound };
        let total = self.push(
            Instruction::Reduce(op, a.register),
            a.lane,
            if a.lane.is_float() { bound } else { f64::INFINITY },
        );
        if self.rng.bool() {
            self.binary(Binary::Add, total, total);
        }
    }

    fn store(&mut self, value: Value) {
        let is_per_row = self.case.fused.levels()[value.register] != Level::Element
            && (self.rng.u8(..4) > 0 || (value.follows_reduction && !self.may_revisit));
        let repeats: Vec<bool> = self.case.fused.reduced.iter().map(|&reduced| reduced && is_per_row).collect();
        let (layout, dtype) = (self.layout(&repeats), self.dtype(value.lane));
        // A stored integer must fit its type, and a byte's worth always does once it is cut to a byte.
        let dtype = if dtype.bits() < 8 { value.lane.dtype() } else { dtype };
        self.case.store(value.register, dtype, layout);
        if self.rng.u8(..6) == 0 {
            let lookup = self.lookup(Layout::uniform(&self.case.fused.shape, 1));
            self.case.outputs.last_mut().unwrap().len += lookup.axis.stride * lookup.axis.limit;
            self.case.fused.stores.last_mut().unwrap().access.lookups.push(lookup);
        }
    }
}
