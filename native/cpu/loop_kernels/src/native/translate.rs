//! From code to Cranelift's IR. An operation with no exact instruction calls its scalar form, as the interpreter does.

use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::{F32, F64, I32, I64};
use cranelift_codegen::ir::{self, AbiParam, Block, Function, InstBuilder, MemFlagsData, Signature};
use cranelift_codegen::isa::{CallConv, TargetFrontendConfig};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext, Switch, Variable};
use excubecl_fused_kernels::Operation;
use excubecl_ir::{Binary, Compare, Lane, Unary};
use fearless_simd::Level;

use super::carried;
use crate::code::{Code, Element, FAILED, FRAME, Op, Value};
use crate::frame::{Host, serve};

/// A call of [`serve`] that keeps every register. Around a plain call, however rare, a loop keeps its values in memory.
pub fn serve_keeping_registers(function: &mut Function, target: TargetFrontendConfig) {
    function.signature = signature(CallConv::PreserveAll, &[I64; 4], &[]);
    let mut context = FunctionBuilderContext::new();
    let mut builder = FunctionBuilder::new(function, &mut context);
    let block = builder.create_block();
    builder.append_block_params_for_function_params(block);
    builder.switch_to_block(block);
    let arguments = builder.block_params(block).to_vec();
    call(&mut builder, serve as *const u8, target.default_call_conv, &arguments, &[]);
    builder.ins().return_(&[]);
    builder.seal_all_blocks();
    builder.finalize(target);
}

/// `serve` is the code of [`serve_keeping_registers`].
pub fn translate(code: &Code, function: &mut Function, target: TargetFrontendConfig, serve: *const u8) {
    function.signature = signature(target.default_call_conv, &[I64, I32, I64, I64], &[I32]);
    let mut context = FunctionBuilderContext::new();
    let mut builder = FunctionBuilder::new(function, &mut context);
    let [start, failed] = [(); 2].map(|()| builder.create_block());
    let blocks: Vec<_> = (0..code.label_count).map(|_| builder.create_block()).collect();
    builder.append_block_params_for_function_params(start);
    builder.switch_to_block(start);
    let &[frame, stop, level, host] = builder.block_params(start) else { unreachable!("there are four parameters") };
    // The frame's address has a register of its own, or it would be the first to be spilled.
    let callers_pin = builder.ins().get_pinned_reg(I64);
    builder.ins().set_pinned_reg(frame);
    let mut entries = Switch::new();
    code.entries.iter().enumerate().for_each(|(at, &label)| entries.set_entry(at as u128, blocks[label as usize]));
    entries.emit(&mut builder, stop, failed);

    let values = vec![None; code.values.len()];
    let mut translator = Translator {
        builder,
        code,
        target,
        serve,
        values,
        blocks,
        failed,
        level,
        host,
        callers_pin,
        is_open: false,
        cells: vec![],
    };
    translator.builder.set_cold_block(failed);
    translator.builder.switch_to_block(failed);
    translator.stop(FAILED);
    let (loops, mut next) = (carried::find(code), 0);
    for (&top, carried) in &loops {
        code.ops[next..top].iter().for_each(|op| translator.op(op));
        translator.carry(&carried.cells, &code.ops[top..=carried.last]);
        next = carried.last + 1;
    }
    code.ops[next..].iter().for_each(|op| translator.op(op));
    translator.builder.seal_all_blocks();
    translator.builder.finalize(target);
}

extern "C" fn apply(a: u64, b: u64, c: u64, operation: &Operation, level: &Level) -> u64 {
    operation.apply(*level, [a, b, c])
}

fn signature(call_conv: CallConv, parameters: &[ir::Type], results: &[ir::Type]) -> Signature {
    let [params, returns] = [parameters, results].map(|types| types.iter().copied().map(AbiParam::new).collect());
    Signature { params, returns, call_conv }
}

/// Of a function whose arguments are all 64 bits wide.
fn call(
    builder: &mut FunctionBuilder,
    function: *const u8,
    convention: CallConv,
    arguments: &[ir::Value],
    results: &[ir::Type],
) -> Option<ir::Value> {
    let signature = builder.import_signature(signature(convention, &vec![I64; arguments.len()], results));
    let function = builder.ins().iconst(I64, function.expose_provenance() as i64);
    let call = builder.ins().call_indirect(signature, function, arguments);
    builder.inst_results(call).first().copied()
}

fn type_of(lane: Lane) -> ir::Type {
    match lane {
        Lane::F32 => F32,
        Lane::F64 => F64,
        Lane::S32 | Lane::U32 => I32,
        Lane::S64 | Lane::U64 => I64,
    }
}

struct Translator<'a> {
    builder: FunctionBuilder<'a>,
    code: &'a Code,
    target: TargetFrontendConfig,
    serve: *const u8,
    values: Vec<Option<ir::Value>>,
    /// Of each label.
    blocks: Vec<Block>,
    failed: Block,
    level: ir::Value,
    host: ir::Value,
    /// What the pinned register held, which Cranelift leaves to us to restore.
    callers_pin: ir::Value,
    /// Whether the last op may be followed by the next.
    is_open: bool,
    /// The cells of the frame that the loop at hand keeps in registers too.
    cells: Vec<(Element, Variable)>,
}

impl Translator<'_> {
    /// A loop's ops, from its label to its jump back. Whatever else reaches the label loads the cells first.
    fn carry(&mut self, cells: &[Element], ops: &[Op]) {
        let Op::Label(label) = ops[0] else { unreachable!("a loop starts at a label") };
        self.op(&ops[0]);
        for &cell in cells {
            let (variable, value) = (self.builder.declare_var(type_of(cell.dtype.lane())), self.load(cell));
            self.builder.def_var(variable, value);
            self.cells.push((cell, variable));
        }
        let entrance = std::mem::replace(&mut self.blocks[label as usize], self.builder.create_block());
        ops.iter().for_each(|op| self.op(op));
        self.blocks[label as usize] = entrance;
        self.cells.clear();
    }

    fn variable(&self, at: Element) -> Option<Variable> {
        self.cells.iter().find(|(cell, _)| *cell == at).map(|&(_, variable)| variable)
    }

    fn op(&mut self, op: &Op) {
        match *op {
            Op::Label(label) => {
                if self.is_open {
                    self.builder.ins().jump(self.blocks[label as usize], &[]);
                }
                self.builder.switch_to_block(self.blocks[label as usize]);
                self.is_open = true;
            }
            _ if !self.is_open => {}
            Op::Compute { to, ref operation, operands } => {
                let (operands, lane) = (operands.map(|value| self.get(value)), self.code.values[to as usize].0);
                let value = self.inlined(*operation, operands).unwrap_or_else(|| {
                    let [a, b, c] = operands.map(|operand| self.reinterpreted(operand, I64));
                    let arguments = [a, b, c, self.address(operation), self.level];
                    let word =
                        call(&mut self.builder, apply as *const u8, self.target.default_call_conv, &arguments, &[I64]);
                    self.reinterpreted(word.expect("it has a result"), type_of(lane))
                });
                self.values[to as usize] = Some(value);
            }
            Op::Load { to, at } => self.values[to as usize] = Some(self.load(at)),
            Op::Store { from, at } => {
                let (value, address, flags) = (self.get(from), self.get(at.address), MemFlagsData::trusted());
                self.variable(at).into_iter().for_each(|variable| self.builder.def_var(variable, value));
                match at.dtype.size() {
                    1 => self.builder.ins().istore8(flags, value, address, at.offset),
                    2 => self.builder.ins().istore16(flags, value, address, at.offset),
                    _ => self.builder.ins().store(flags, value, address, at.offset),
                };
            }
            Op::Request { condition, ref request, handles } => {
                let [serving, after] = [(); 2].map(|()| self.builder.create_block());
                if self.code.values[condition as usize].1.is_none() {
                    self.builder.set_cold_block(serving);
                }
                let [condition, handle, other] = [condition, handles[0], handles[1]].map(|value| self.get(value));
                self.builder.ins().brif(condition, serving, &[], after, &[]);
                self.builder.switch_to_block(serving);
                let address = self.address(request);
                call(&mut self.builder, self.serve, CallConv::PreserveAll, &[self.host, address, handle, other], &[]);
                let flag = offset_of!(Host, has_failed) as i32;
                let has_failed = self.builder.ins().uload8(I32, MemFlagsData::trusted(), self.host, flag);
                self.builder.ins().brif(has_failed, self.failed, &[], after, &[]);
                self.builder.switch_to_block(after);
            }
            Op::Jump(label) => {
                self.builder.ins().jump(self.blocks[label as usize], &[]);
                self.is_open = false;
            }
            Op::JumpIfZero(value, label) => {
                let (value, after) = (self.get(value), self.builder.create_block());
                self.builder.ins().brif(value, after, &[], self.blocks[label as usize], &[]);
                self.builder.switch_to_block(after);
            }
            Op::Stop(stop) => self.stop(stop),
        }
    }

    fn stop(&mut self, stop: u32) {
        let stop = self.integer(I32, stop.into());
        self.builder.ins().set_pinned_reg(self.callers_pin);
        self.builder.ins().return_(&[stop]);
        self.is_open = false;
    }

    fn get(&mut self, value: Value) -> ir::Value {
        match self.code.values[value as usize] {
            _ if value == FRAME => self.builder.ins().get_pinned_reg(I64),
            (Lane::F32, Some(bits)) => self.builder.ins().f32const(ir::immediates::Ieee32::with_bits(bits as u32)),
            (Lane::F64, Some(bits)) => self.builder.ins().f64const(ir::immediates::Ieee64::with_bits(bits)),
            (lane, Some(bits)) => self.integer(type_of(lane), bits as i64),
            (_, None) => self.values[value as usize].expect("a value is made before it is read"),
        }
    }

    fn integer(&mut self, ty: ir::Type, value: i64) -> ir::Value {
        self.builder.ins().iconst(ty, if ty == I32 { i64::from(value as u32) } else { value })
    }

    fn address<T>(&mut self, of: *const T) -> ir::Value {
        self.integer(I64, of.expose_provenance() as i64)
    }

    fn load(&mut self, at: Element) -> ir::Value {
        if let Some(variable) = self.variable(at) {
            return self.builder.use_var(variable);
        }
        let (address, flags) = (self.get(at.address), MemFlagsData::trusted());
        let ins = self.builder.ins();
        match (at.dtype.size(), at.dtype.is_signed_integer()) {
            (1, false) => ins.uload8(I32, flags, address, at.offset),
            (1, true) => ins.sload8(I32, flags, address, at.offset),
            (2, false) => ins.uload16(I32, flags, address, at.offset),
            (2, true) => ins.sload16(I32, flags, address, at.offset),
            _ => ins.load(type_of(at.dtype.lane()), flags, address, at.offset),
        }
    }

    /// The same bits as another type, cut short or with zeros above them.
    fn reinterpreted(&mut self, value: ir::Value, to: ir::Type) -> ir::Value {
        let from = self.builder.func.dfg.value_type(value);
        let ins = self.builder.ins();
        let nearer = match from {
            _ if from == to => return value,
            _ if from.bits() == to.bits() => ins.bitcast(to, MemFlagsData::new(), value),
            F32 | F64 => ins.bitcast(from.as_int(), MemFlagsData::new(), value),
            I32 => ins.uextend(I64, value),
            _ => ins.ireduce(I32, value),
        };
        self.reinterpreted(nearer, to)
    }

    fn inlined(&mut self, operation: Operation, [a, b, c]: [ir::Value; 3]) -> Option<ir::Value> {
        match operation {
            Operation::Unary(op, lane) => self.unary(op, lane, a),
            Operation::Binary(op, lane) if lane.is_float() => self.float_binary(op, a, b),
            Operation::Binary(op, lane) => self.integer_binary(op, lane, a, b),
            Operation::Compare(op, lane) => Some(self.compare(op, lane, a, b)),
            Operation::Select => Some(self.builder.ins().select(a, b, c)),
            Operation::MultiplyAdd(_) => Some(self.builder.ins().fma(a, b, c)),
            Operation::Convert(from, to) => Some(self.convert(from, to, a)),
            Operation::Bitcast(lane) => Some(self.reinterpreted(a, type_of(lane))),
            Operation::Encode(_) | Operation::Decode(_) => None,
        }
    }

    fn unary(&mut self, op: Unary, lane: Lane, a: ir::Value) -> Option<ir::Value> {
        let ins = self.builder.ins();
        Some(match (op, lane.is_float()) {
            (Unary::Abs, true) => ins.fabs(a),
            (Unary::Negate, true) => ins.fneg(a),
            (Unary::Ceil, _) => ins.ceil(a),
            (Unary::Floor, _) => ins.floor(a),
            (Unary::Sqrt, _) => ins.sqrt(a),
            (Unary::Abs, false) if lane.dtype().is_signed_integer() => ins.iabs(a),
            (Unary::Negate, false) => ins.ineg(a),
            (Unary::BitwiseNot, _) => ins.bnot(a),
            (Unary::CountLeadingZeros, _) => ins.clz(a),
            (Unary::PopulationCount, _) => ins.popcnt(a),
            _ => return None,
        })
    }

    fn float_binary(&mut self, op: Binary, a: ir::Value, b: ir::Value) -> Option<ir::Value> {
        let ins = self.builder.ins();
        Some(match op {
            Binary::Add => ins.fadd(a, b),
            Binary::Subtract => ins.fsub(a, b),
            Binary::Multiply => ins.fmul(a, b),
            Binary::Divide => ins.fdiv(a, b),
            // Cranelift's too give NaN for NaN, and order the zeros.
            Binary::Min => ins.fmin(a, b),
            Binary::Max => ins.fmax(a, b),
            _ => return None,
        })
    }

    fn integer_binary(&mut self, op: Binary, lane: Lane, a: ir::Value, b: ir::Value) -> Option<ir::Value> {
        let (ty, is_signed) = (type_of(lane), lane.dtype().is_signed_integer());
        let ins = self.builder.ins();
        Some(match (op, is_signed) {
            (Binary::Add, _) => ins.iadd(a, b),
            (Binary::Subtract, _) => ins.isub(a, b),
            (Binary::Multiply, _) => ins.imul(a, b),
            (Binary::Min, true) => ins.smin(a, b),
            (Binary::Min, false) => ins.umin(a, b),
            (Binary::Max, true) => ins.smax(a, b),
            (Binary::Max, false) => ins.umax(a, b),
            (Binary::BitwiseAnd, _) => ins.band(a, b),
            (Binary::BitwiseOr, _) => ins.bor(a, b),
            (Binary::BitwiseXor, _) => ins.bxor(a, b),
            (Binary::LeftShift | Binary::RightShift, _) => self.shift(op, ty, is_signed, a, b),
            (Binary::Divide | Binary::Remainder, _) => self.divide(op, ty, is_signed, a, b),
            (Binary::Pow | Binary::Atan2, _) => return None,
        })
    }

    /// Cranelift takes a count modulo the width, where ours shifts every bit out.
    fn shift(&mut self, op: Binary, ty: ir::Type, is_signed: bool, a: ir::Value, count: ir::Value) -> ir::Value {
        let [zero, most] = [0, i64::from(ty.bits()) - 1].map(|value| self.integer(ty, value));
        let shifted = match op {
            Binary::LeftShift => self.builder.ins().ishl(a, count),
            _ if !is_signed => self.builder.ins().ushr(a, count),
            _ => {
                let count = self.builder.ins().umin(count, most);
                return self.builder.ins().sshr(a, count);
            }
        };
        let is_whole = self.builder.ins().icmp(IntCC::UnsignedGreaterThan, count, most);
        self.builder.ins().select(is_whole, zero, shifted)
    }

    /// The processor traps on a divisor of 0, and on -1 if the quotient overflows, so it divides those by 1.
    fn divide(&mut self, op: Binary, ty: ir::Type, is_signed: bool, a: ir::Value, b: ir::Value) -> ir::Value {
        let [zero, one, all_set] = [0, 1, -1].map(|value| self.integer(ty, value));
        let is_zero = self.builder.ins().icmp(IntCC::Equal, b, zero);
        let divisor = self.builder.ins().select(is_zero, one, b);
        let result = if is_signed {
            let negates = self.builder.ins().icmp(IntCC::Equal, b, all_set);
            let (divisor, negated) = (self.builder.ins().select(negates, one, divisor), self.builder.ins().ineg(a));
            let a = self.builder.ins().select(negates, negated, a);
            if op == Binary::Divide { self.builder.ins().sdiv(a, divisor) } else { self.builder.ins().srem(a, divisor) }
        } else if op == Binary::Divide {
            self.builder.ins().udiv(a, divisor)
        } else {
            self.builder.ins().urem(a, divisor)
        };
        self.builder.ins().select(is_zero, if op == Binary::Divide { all_set } else { a }, result)
    }

    fn compare(&mut self, op: Compare, lane: Lane, a: ir::Value, b: ir::Value) -> ir::Value {
        let (float, signed) = match op {
            Compare::Equal => (FloatCC::Equal, IntCC::Equal),
            Compare::NotEqual => (FloatCC::NotEqual, IntCC::NotEqual),
            Compare::Less => (FloatCC::LessThan, IntCC::SignedLessThan),
            Compare::LessEqual => (FloatCC::LessThanOrEqual, IntCC::SignedLessThanOrEqual),
        };
        let truth = match lane {
            Lane::F32 | Lane::F64 => self.builder.ins().fcmp(float, a, b),
            Lane::S32 | Lane::S64 => self.builder.ins().icmp(signed, a, b),
            Lane::U32 | Lane::U64 => self.builder.ins().icmp(signed.unsigned(), a, b),
        };
        self.builder.ins().uextend(I32, truth)
    }

    /// As Rust's `as` does. The lanes differ in more than their sign.
    fn convert(&mut self, from: Lane, to: Lane, a: ir::Value) -> ir::Value {
        let (ins, ty) = (self.builder.ins(), type_of(to));
        match (from, to) {
            (Lane::F32, Lane::F64) => ins.fpromote(ty, a),
            (Lane::F64, Lane::F32) => ins.fdemote(ty, a),
            (Lane::F32 | Lane::F64, Lane::S32 | Lane::S64) => ins.fcvt_to_sint_sat(ty, a),
            (Lane::F32 | Lane::F64, _) => ins.fcvt_to_uint_sat(ty, a),
            (Lane::S32 | Lane::S64, Lane::F32 | Lane::F64) => ins.fcvt_from_sint(ty, a),
            (_, Lane::F32 | Lane::F64) => ins.fcvt_from_uint(ty, a),
            (Lane::S32, _) => ins.sextend(ty, a),
            (Lane::U32, _) => ins.uextend(ty, a),
            _ => ins.ireduce(ty, a),
        }
    }
}
