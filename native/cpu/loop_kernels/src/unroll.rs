//! A small kernel as one scalar op for each instruction and index.

use excubecl_fused_kernels::Operation;
use excubecl_ir::{
    Access, Binary, Body, Compare, DType, Fused, Instruction, Kernel, Lane, Layout, Product, Reduction, Register, Role,
    Routine, Scatter, Store, Type,
};
use rustc_hash::FxHashMap;

use crate::builder::{Builder, work_of};
use crate::code::{Element, FRAME, Value, stored_lane};

/// Unrolling changes the order of a sum of floats. So that the C library gives jit's bits, this limit is the same with
/// and without a code generator.
const MAX_WORK_WITH_SUMS: usize = 256;

/// Launching a product takes about as long as this many ops.
const MAX_PRODUCT_WORK: usize = if cfg!(feature = "codegen") { 1024 } else { 256 };

/// Under this depth, a launched product adds its terms one after another.
const MAX_ORDERED_DEPTH: usize = 15;

/// About this many indices go through the instructions together: enough to overlap, and few enough for the registers.
const GROUP_LEN: usize = 8;

/// How many ops take as long as a launch of a kernel with this many loads and stores, and this many instructions.
fn launch_work(accesses: usize, instructions: usize) -> usize {
    let native = 600 + 24 * accesses + 6 * instructions;
    if cfg!(feature = "codegen") { native } else { native / 9 }
}

/// Where an operand's elements are.
#[derive(Clone, Copy)]
pub enum Operand {
    Frame(usize),
    Address(Value),
}

/// A kernel that is quicker unrolled than launched.
#[derive(Clone, Copy)]
pub struct Small {
    /// Roughly how many ops it becomes.
    pub work: usize,
    /// Whether its last bits may differ from a launch's.
    pub reorders: bool,
}

pub fn as_small(kernel: &Kernel) -> Option<Small> {
    let (work, reorders, limit) = match &kernel.body {
        // A launch would do the same, one scalar at a time.
        Body::Fused(fused) if fused.shape.is_empty() => (fused.instructions.len(), false, usize::MAX),
        Body::Fused(fused) => {
            let is_sum = |(instruction, lane): &(Instruction, Lane)| {
                lane.is_float() && matches!(instruction, Instruction::Reduce(Reduction::Sum | Reduction::Product, _))
            };
            let launch = launch_work(fused.loads().count() + fused.stores.len(), fused.instructions.len());
            (fused_work(fused), fused.instructions.iter().any(is_sum), launch)
        }
        Body::Product(product) => {
            let is_plain = kernel.inputs[..2].iter().all(|input| input.dtype == product.lane.dtype());
            let reorders = !is_plain || product.size(Role::Depth) > MAX_ORDERED_DEPTH;
            (product.lhs.len().saturating_add(fused_work(&product.epilogue)), reorders, MAX_PRODUCT_WORK)
        }
        Body::Routine(Routine::Scatter(Scatter { count, axes, slice, .. })) => {
            (count.saturating_mul(5 * axes.len() + 4 * slice.len()), false, launch_work(0, 0))
        }
        _ => return None,
    };
    (work <= if reorders { MAX_WORK_WITH_SUMS } else { limit }).then_some(Small { work, reorders })
}

fn fused_work(fused: &Fused) -> usize {
    let (elements, rows) = (fused.element_count(), fused.element_count() / fused.row_len());
    let instructions = fused.instructions.iter().zip(fused.levels()).map(|((instruction, lane), level)| {
        let work = match *instruction {
            Instruction::Reduce(..) => return elements,
            Instruction::Constant(_) | Instruction::Position(_) | Instruction::Product => 0,
            Instruction::Load(ref access) => {
                1 + 4 * access.lookups.iter().filter(|lookup| !lookup.layout.is_uniform()).count()
            }
            _ => work_of(operation(fused, instruction, *lane)),
        };
        work.saturating_mul([1, rows, elements][level as usize])
    });
    let stores = fused.stores.iter().map(|store| if fused.stores_per_row(store) { rows } else { elements });
    instructions.chain(stores).fold(0, usize::saturating_add)
}

/// Of an instruction that depends on its operands alone.
fn operation(fused: &Fused, instruction: &Instruction, lane: Lane) -> Operation {
    match *instruction {
        Instruction::Unary(op, _) => Operation::Unary(op, lane),
        Instruction::Binary(op, ..) => Operation::Binary(op, lane),
        Instruction::Compare(op, a, _) => Operation::Compare(op, fused.instructions[a].1),
        Instruction::Select(..) => Operation::Select,
        Instruction::Convert(a) => Operation::Convert(fused.instructions[a].1, lane),
        Instruction::Bitcast(_) => Operation::Bitcast(lane),
        Instruction::Encode(dtype, _) => Operation::Encode(dtype),
        Instruction::Decode(dtype, _) => Operation::Decode(dtype),
        _ => unreachable!("{instruction:?} is no operation"),
    }
}

/// The registers that matter, with each load just before its first reader, which keeps few values alive.
fn with_late_loads(fused: &Fused) -> Vec<Register> {
    let is_load = |register: &Register| matches!(fused.instructions[*register].0, Instruction::Load(_));
    let work = (0..fused.instructions.len()).filter(|register| !is_load(register));
    let reads = work.flat_map(|register| fused.instructions[register].0.operands().chain([register]));
    let mut is_done = vec![false; fused.instructions.len()];
    let all = reads.chain(fused.stores.iter().map(|store| store.value));
    all.filter(|&register| !std::mem::replace(&mut is_done[register], true)).collect()
}

/// The kernel is one that [`as_small`] accepts.
pub fn unroll(builder: &mut Builder, kernel: &Kernel, inputs: &[Operand], outputs: &[Operand]) {
    let (loaded, undecoded) = (FxHashMap::default(), FxHashMap::default());
    let mut unroller = Unroller { builder, kernel, inputs, outputs, loaded, undecoded };
    match &kernel.body {
        Body::Fused(fused) => unroller.fused(fused, None),
        Body::Product(product) => unroller.fused(&product.epilogue, Some(product)),
        Body::Routine(Routine::Scatter(scatter)) => unroller.scatter(scatter),
        _ => unreachable!("only small kernels are unrolled"),
    }
}

struct Unroller<'a> {
    builder: &'a mut Builder,
    kernel: &'a Kernel,
    inputs: &'a [Operand],
    outputs: &'a [Operand],
    /// Inputs do not change during a kernel, so each element is loaded once.
    loaded: FxHashMap<Element, Value>,
    /// The bits that each decoded value came from. A copy gives them back, whatever NaN they are.
    undecoded: FxHashMap<(Value, DType), Value>,
}

impl Unroller<'_> {
    fn fused(&mut self, fused: &Fused, product: Option<&Product>) {
        let count = fused.element_count();
        let rows = Layout::reducing(&fused.shape, |axis| fused.reduced[axis]);
        let mut members = vec![vec![]; count / fused.row_len()];
        (0..count).for_each(|index| members[rows.position(index)].push(index));
        let mut stores: Vec<Vec<&Store>> = vec![vec![]; fused.instructions.len()];
        fused.stores.iter().for_each(|store| stores[store.value].push(store));

        let (order, levels) = (with_late_loads(fused), fused.levels());
        // For each register, its value at each index.
        let mut registers = vec![vec![FRAME; count]; fused.instructions.len()];
        for group in members.chunks(GROUP_LEN.div_ceil(fused.row_len())) {
            for &register in &order {
                let (instruction, lane) = &fused.instructions[register];
                for (row, &index) in group.iter().flat_map(|row| row.iter().map(move |index| (row, index))) {
                    let first_alike = [0, row[0], index][levels[register] as usize];
                    registers[register][index] = match *instruction {
                        _ if first_alike < index => registers[register][first_alike],
                        Instruction::Constant(constant) => self.builder.constant(*lane, constant.0),
                        Instruction::Position(ref layout) => {
                            self.builder.constant(*lane, layout.position(index) as u64)
                        }
                        Instruction::Product => self.sum(product.expect("only an epilogue has a product"), index),
                        Instruction::Load(ref access) => {
                            let shift = self.shift(access, index);
                            self.value(access.operand, access.layout.position(index), shift)
                        }
                        Instruction::Reduce(op, terms) => {
                            self.reduce(op, *lane, row.iter().map(|&member| registers[terms][member]).collect())
                        }
                        _ => {
                            let operands: Vec<_> =
                                instruction.operands().map(|operand| registers[operand][index]).collect();
                            self.compute(operation(fused, instruction, *lane), *lane, &operands)
                        }
                    };
                    for store in stores[register].iter().filter(|store| index == row[0] || !fused.stores_per_row(store))
                    {
                        self.write(&store.access, index, registers[register][index]);
                    }
                }
            }
        }
    }

    /// Stores a value of the output's lane.
    fn write(&mut self, access: &Access, index: usize, mut value: Value) {
        let dtype = self.kernel.outputs[access.operand].dtype;
        if dtype.is_narrow_float() {
            value = self.compute(Operation::Encode(dtype), Lane::U32, &[value]);
        }
        let shift = self.shift(access, index);
        self.store(access.operand, access.layout.position(index), shift, value);
    }

    /// One element of a product, summed as the micro-kernel sums it.
    fn sum(&mut self, product: &Product, index: usize) -> Value {
        let (lane, depth) = (product.lane, product.size(Role::Depth));
        let is_fused = lane.is_float() && excubecl_host::has_fused_multiply_add();
        let mut sum = self.builder.constant(lane, 0);
        for term in index * depth..(index + 1) * depth {
            let [a, b] = [(0, &product.lhs), (1, &product.rhs)].map(|(input, layout)| {
                let value = self.value(input, layout.position(term), None);
                self.builder.convert(value, self.kernel.inputs[input].dtype.lane(), lane)
            });
            sum = if is_fused {
                self.builder.compute(Operation::MultiplyAdd(lane), lane, &[a, b, sum])
            } else {
                let term = self.builder.binary(Binary::Multiply, lane, a, b);
                self.builder.binary(Binary::Add, lane, term, sum)
            };
        }
        sum
    }

    /// A slice that is out of range writes back what the first slice holds, which needs no branch.
    fn scatter(&mut self, scatter: &Scatter) {
        let lane = stored_lane(self.kernel.outputs[0].dtype);
        for slice in 0..scatter.count {
            let zero = self.builder.constant(Lane::U64, 0);
            let (mut shift, mut is_inside) = (zero, self.builder.constant(Lane::U32, 1));
            for (at, axis) in scatter.axes.iter().enumerate() {
                let index = self.value(0, slice * scatter.axes.len() + at, None);
                // A negative index becomes a huge one.
                let index = self.builder.convert(index, self.kernel.inputs[0].dtype.lane(), Lane::U64);
                let fits = self.builder.compare_to(Compare::LessEqual, Lane::U64, index, axis.limit as u64);
                let step = self.scaled(index, axis.stride);
                (shift, is_inside) = match at {
                    0 => (step, fits),
                    _ => (
                        self.builder.binary(Binary::Add, Lane::U64, shift, step),
                        self.builder.binary(Binary::BitwiseAnd, Lane::U32, is_inside, fits),
                    ),
                };
            }
            let shift = self.builder.compute(Operation::Select, Lane::U64, &[is_inside, shift, zero]);
            for index in 0..scatter.slice.len() {
                let position = scatter.slice.position(index);
                let at = self.in_memory(self.outputs[0], self.kernel.outputs[0], position, Some(shift));
                let old = self.builder.load(at);
                let mut new = self.load(1, slice * scatter.slice.len() + index, None);
                if scatter.add {
                    new = self.builder.binary(Binary::Add, lane, old, new);
                }
                let value = self.builder.compute(Operation::Select, lane, &[is_inside, new, old]);
                self.store(0, position, Some(shift), value);
            }
        }
    }

    /// In pairs, so that the ops overlap. A sum starts from 0, which makes a sum of -0.0s positive as elsewhere.
    fn reduce(&mut self, op: Reduction, lane: Lane, mut terms: Vec<Value>) -> Value {
        if op == Reduction::Sum && lane.is_float() {
            terms.push(self.builder.constant(lane, 0));
        }
        while terms.len() > 1 {
            let pairs = terms.chunks(2).map(|pair| match *pair {
                [a, b] => self.builder.binary(op.binary(), lane, a, b),
                _ => pair[0],
            });
            terms = pairs.collect();
        }
        terms[0]
    }

    fn compute(&mut self, operation: Operation, lane: Lane, operands: &[Value]) -> Value {
        match operation {
            Operation::Convert(from, to) => self.builder.convert(operands[0], from, to),
            Operation::Encode(dtype) if let Some(&bits) = self.undecoded.get(&(operands[0], dtype)) => bits,
            _ => self.builder.compute(operation, lane, operands),
        }
    }

    /// How many elements the lookups move an access on, as a u64. Each index is clamped, as verification assumes.
    fn shift(&mut self, access: &Access, index: usize) -> Option<Value> {
        let mut sum = None;
        for lookup in access.lookups.iter().filter(|lookup| lookup.axis.stride != 0) {
            let dtype = self.kernel.inputs[lookup.input].dtype;
            let mut step = self.value(lookup.input, lookup.layout.position(index), None);
            if dtype.is_signed_integer() {
                step = self.builder.binary_by(Binary::Max, dtype.lane(), step, 0);
            }
            step = self.builder.convert(step, dtype.lane(), Lane::U64);
            step = self.builder.binary_by(Binary::Min, Lane::U64, step, lookup.axis.limit as u64);
            step = self.scaled(step, lookup.axis.stride);
            sum = Some(sum.map_or(step, |sum| self.builder.binary(Binary::Add, Lane::U64, sum, step)));
        }
        sum
    }

    fn scaled(&mut self, value: Value, factor: usize) -> Value {
        if factor == 1 { value } else { self.builder.binary_by(Binary::Multiply, Lane::U64, value, factor as u64) }
    }

    /// An element of an input, in its lane.
    fn value(&mut self, input: usize, position: usize, shift: Option<Value>) -> Value {
        let (bits, dtype) = (self.load(input, position, shift), self.kernel.inputs[input].dtype);
        if !dtype.is_narrow_float() {
            return bits;
        }
        let value = self.builder.compute(Operation::Decode(dtype), Lane::F32, &[bits]);
        self.undecoded.insert((value, dtype), bits);
        value
    }

    /// An element of an input, as it is stored.
    fn load(&mut self, input: usize, position: usize, shift: Option<Value>) -> Value {
        let (operand, ty) = (self.inputs[input], self.kernel.inputs[input]);
        if let (Operand::Frame(start), None) = (operand, shift) {
            return self.builder.read(start + position * ty.dtype.size(), ty.dtype);
        }
        let at = self.in_memory(operand, ty, position, shift);
        *self.loaded.entry(at).or_insert_with(|| self.builder.load(at))
    }

    fn store(&mut self, output: usize, position: usize, shift: Option<Value>, value: Value) {
        let (operand, ty) = (self.outputs[output], self.kernel.outputs[output]);
        if let (Operand::Frame(start), None) = (operand, shift) {
            return self.builder.write(start + position * ty.dtype.size(), ty.dtype, value);
        }
        let at = self.in_memory(operand, ty, position, shift);
        self.builder.store(at, value);
        if let Operand::Frame(start) = operand {
            self.builder.forget(start..start + ty.size());
        }
    }

    /// Where an element is, with the operand's memory up to date.
    fn in_memory(&mut self, operand: Operand, ty: Type, position: usize, shift: Option<Value>) -> Element {
        let (mut address, start) = match operand {
            Operand::Address(address) => (address, 0),
            Operand::Frame(start) => {
                self.builder.flush(start..start + ty.size());
                (FRAME, start)
            }
        };
        if let Some(shift) = shift {
            let bytes = self.scaled(shift, ty.dtype.size());
            address = self.builder.binary(Binary::Add, Lane::U64, address, bytes);
        }
        self.builder.element(address, start + position * ty.dtype.size(), ty.dtype)
    }
}
