//! Writes code, keeping the frame's elements in values for as long as it can.
//!
//! A write to the frame is put off until the next jump, and dropped if its slot is released first. So what one
//! kernel hands to the next never goes through memory.

use std::collections::BTreeMap;

use excubecl_fused_kernels::Operation;
use excubecl_ir::{Binary, Compare, DType, Lane};
use fearless_simd::Level;
use rustc_hash::FxHashMap;

use crate::code::{Code, Element, FRAME, Label, Op, Request, Value, stored_lane};

pub struct Builder {
    code: Code,
    /// Of all the ops so far, in units of a quick one.
    pub work: usize,
    constants: FxHashMap<(Lane, u64), Value>,
    /// The last three hold since the last label.
    computed: FxHashMap<(Operation, [Value; 3]), Value>,
    /// What the frame's memory holds, by offset.
    stored: BTreeMap<usize, Value>,
    /// What it has yet to be given.
    unstored: BTreeMap<usize, (Value, DType)>,
}

impl Builder {
    pub fn new() -> Builder {
        Builder {
            code: Code { values: vec![(Lane::U64, None)], ..Code::default() },
            work: 0,
            constants: FxHashMap::default(),
            computed: FxHashMap::default(),
            stored: BTreeMap::new(),
            unstored: BTreeMap::new(),
        }
    }

    /// Leaves out what nothing reads.
    pub fn finish(self, entries: Vec<Label>) -> Code {
        let Code { ops, values, label_count, .. } = self.code;
        let mut is_read = vec![false; values.len()];
        let mut kept = Vec::with_capacity(ops.len());
        for op in ops.into_iter().rev() {
            if !matches!(op, Op::Compute { to, .. } | Op::Load { to, .. } if !is_read[to as usize]) {
                op.reads().for_each(|value| is_read[value as usize] = true);
                kept.push(op);
            }
        }
        kept.reverse();
        Code { ops: kept, values, label_count, entries }
    }

    pub fn constant(&mut self, lane: Lane, word: u64) -> Value {
        let word = word & (u64::MAX >> (64 - 8 * lane.size()));
        let values = &mut self.code.values;
        *self.constants.entry((lane, word)).or_insert_with(|| {
            values.push((lane, Some(word)));
            values.len() as Value - 1
        })
    }

    /// Gives a value in `lane`.
    pub fn compute(&mut self, operation: Operation, lane: Lane, operands: &[Value]) -> Value {
        let operands = std::array::from_fn(|at| operands[at.min(operands.len() - 1)]);
        if let [Some(a), Some(b), Some(c)] = operands.map(|value| self.code.values[value as usize].1)
            && !operation.is_approximated()
        {
            return self.constant(lane, operation.apply(Level::baseline(), [a, b, c]));
        }
        if let Some(&known) = self.computed.get(&(operation, operands)) {
            return known;
        }
        let to = self.value(lane);
        self.computed.insert((operation, operands), to);
        self.push(Op::Compute { to, operation, operands });
        self.work += work_of(operation) - 1;
        to
    }

    pub fn binary(&mut self, op: Binary, lane: Lane, a: Value, b: Value) -> Value {
        self.compute(Operation::Binary(op, lane), lane, &[a, b])
    }

    /// With a constant on the right.
    pub fn binary_by(&mut self, op: Binary, lane: Lane, a: Value, word: u64) -> Value {
        let b = self.constant(lane, word);
        self.binary(op, lane, a, b)
    }

    pub fn compare(&mut self, op: Compare, lane: Lane, a: Value, b: Value) -> Value {
        self.compute(Operation::Compare(op, lane), Lane::U32, &[a, b])
    }

    /// With a constant on the right.
    pub fn compare_to(&mut self, op: Compare, lane: Lane, a: Value, word: u64) -> Value {
        let b = self.constant(lane, word);
        self.compare(op, lane, a, b)
    }

    pub fn convert(&mut self, value: Value, from: Lane, to: Lane) -> Value {
        let keeps_bits = from == to || (from.size() == to.size() && !from.is_float() && !to.is_float());
        if keeps_bits { value } else { self.compute(Operation::Convert(from, to), to, &[value]) }
    }

    /// The element that lies `offset` bytes after an address.
    pub fn element(&mut self, address: Value, offset: usize, dtype: DType) -> Element {
        match i32::try_from(offset) {
            Ok(offset) => Element { address, offset, dtype },
            Err(_) => {
                Element { address: self.binary_by(Binary::Add, Lane::U64, address, offset as u64), offset: 0, dtype }
            }
        }
    }

    /// Reads memory as it is. The frame's must be up to date.
    pub fn load(&mut self, at: Element) -> Value {
        let to = self.value(stored_lane(at.dtype));
        self.push(Op::Load { to, at });
        to
    }

    pub fn store(&mut self, at: Element, from: Value) {
        self.push(Op::Store { from, at });
    }

    /// An element of the frame.
    pub fn read(&mut self, offset: usize, dtype: DType) -> Value {
        let unstored = self.unstored.get(&offset).map(|(value, _)| value);
        if let Some(&known) = unstored.or(self.stored.get(&offset)) {
            return known;
        }
        let at = self.element(FRAME, offset, dtype);
        let value = self.load(at);
        self.stored.insert(offset, value);
        value
    }

    pub fn write(&mut self, offset: usize, dtype: DType, value: Value) {
        if self.stored.get(&offset) == Some(&value) {
            self.unstored.remove(&offset);
        } else {
            self.unstored.insert(offset, (value, dtype));
        }
    }

    /// Brings these bytes of the frame up to date.
    pub fn flush(&mut self, bytes: std::ops::Range<usize>) {
        for (offset, (value, dtype)) in self.unstored.extract_if(bytes, |_, _| true).collect::<Vec<_>>() {
            let at = self.element(FRAME, offset, dtype);
            self.store(at, value);
            self.stored.insert(offset, value);
        }
    }

    /// Drops the writes to these bytes of the frame, which nothing will read.
    pub fn discard(&mut self, bytes: std::ops::Range<usize>) {
        self.unstored.extract_if(bytes, |_, _| true).for_each(drop);
    }

    /// After a store that may have changed any of these bytes of the frame.
    pub fn forget(&mut self, bytes: std::ops::Range<usize>) {
        self.stored.extract_if(bytes, |_, _| true).for_each(drop);
    }

    pub fn request(&mut self, condition: Value, request: Request, handles: [Value; 2]) {
        self.push(Op::Request { condition, request, handles });
    }

    pub fn new_label(&mut self) -> Label {
        self.code.label_count += 1;
        self.code.label_count as Label - 1
    }

    /// Adds a label, a jump or a stop. What follows the last two is reached only through a label.
    pub fn control(&mut self, op: Op) {
        self.flush(0..usize::MAX);
        if matches!(op, Op::Label(_)) {
            self.computed = FxHashMap::default();
            self.stored.clear();
        }
        self.push(op);
    }

    fn value(&mut self, lane: Lane) -> Value {
        self.code.values.push((lane, None));
        self.code.values.len() as Value - 1
    }

    fn push(&mut self, op: Op) {
        self.code.ops.push(op);
        self.work += 1;
    }
}

/// Roughly how many quick ops take as long.
pub fn work_of(operation: Operation) -> usize {
    match operation {
        _ if operation.is_approximated() => 100,
        Operation::Encode(_) | Operation::Decode(_) | Operation::Binary(Binary::Remainder | Binary::Pow, _) => 12,
        Operation::Binary(Binary::Divide, _) => 4,
        _ => 1,
    }
}
