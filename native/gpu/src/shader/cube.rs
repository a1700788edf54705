//! Builds recorded code as a CubeCL kernel, and has CubeCL optimise it and write its WGSL.

use cubecl::frontend::branch::{WhileBuilder, if_expand};
use cubecl::ir::OpInserter;
use cubecl::ir::dialect::{atomic, bitwise, branch, cmp, general, math, memory, vector};
use cubecl::ir::pliron::r#type::{TypeHandle, Typed};
use cubecl::ir::pliron::value::Value;
use cubecl::ir::settings::Dim3;
use cubecl::ir::types::{ArrayType, AtomicType, VectorType};
use cubecl::prelude::*;
use cubecl::wgpu::WgslCompiler;
use cubecl::{Compiler, ir::metadata::Info};
use excubecl_ir::Lane;
use smallvec::SmallVec;

use super::call::Calls;
use super::code::{Atomic, Builtin, Code, Expression, Native, Statement, THREADS};
use super::ops;

pub fn to_wgsl(code: &Code) -> Result<String, String> {
    let mut settings = KernelSettings::new(Dim3::new_1d(THREADS as u32), ExecutionMode::Unchecked, AddressType::U32);
    settings.kernel_name = "kernel".into();
    // A `KernelBuilder` would look for configuration files in the working directory and its parents.
    let scope = Scope::root(settings.clone());
    let bindings = code.bindings.iter().enumerate().map(|(position, binding)| {
        let words = vector_type(&scope, Lane::U32, binding.width);
        scope.global(position, None, if binding.atomic { AtomicType::get(scope.ctx(), words).into() } else { words })
    });
    let bindings = bindings.collect();
    let arguments = scope.global(code.bindings.len(), None, vector_type(&scope, Lane::U32, 4));
    let zero = argument(&scope, arguments, 0);
    let mut builder = Builder { bindings, arguments, zero, values: Vec::new(), calls: Calls::of(code, &scope) };
    builder.block(&scope, &code.body);
    let definition = KernelDefinition { body: scope, info: Info::default(), settings };
    let shader = WgslCompiler.compile(definition, &Default::default()).map_err(|error| error.to_string())?;
    let wgsl = builder.calls.map_or_else(|| shader.to_string(), |calls| calls.resolve(&shader.to_string()));
    let lines = wgsl.lines().filter(|line| !names_unused_binding(&wgsl, line));
    Ok(lines.map(|line| declare_access(code, &substitute(line)) + "\n").collect())
}

/// CubeCL takes the address of every binding, even one whose loads it has dropped. Vulkan's validation layer would
/// count that as a write.
fn names_unused_binding(wgsl: &str, line: &str) -> bool {
    let address = line.strip_prefix("let ").and_then(|rest| rest.strip_suffix(';')?.split_once(" = &v"));
    address.is_some_and(|(pointer, binding)| {
        wgsl.contains(&format!("read_write> v{binding}:")) && !wgsl.contains(&format!("(*{pointer})"))
    })
}

/// Puts what CubeCL cannot write in the place of its stand-in.
fn substitute(line: &str) -> String {
    match line.split_once(" = ") {
        Some((name, value)) if let Some(call) = value.strip_suffix(".old_value;") => {
            format!("{name} = u32({call}.exchanged);")
        }
        Some((name, value))
            if let Some((a, b)) =
                value.strip_prefix("dot(").and_then(|rest| rest.strip_suffix(");")?.split_once(", ")) =>
        {
            format!("{name} = bitcast<u32>(dot4I8Packed({a}.x, {b}.x) + dot4I8Packed({a}.y, {b}.y));")
        }
        _ => line.into(),
    }
}

/// CubeCL declares every buffer as writable storage. Saying which are only read lets a driver cache them and
/// overlap dispatches, and arguments in a uniform buffer take no storage binding.
fn declare_access(code: &Code, line: &str) -> String {
    let position = line.strip_prefix("@group(0) @binding(").and_then(|rest| rest.split(')').next()?.parse().ok());
    match position.map(|position: usize| code.bindings.get(position)) {
        Some(Some(binding)) if !binding.writes => line.replace("read_write", "read"),
        Some(None) => {
            let sized = format!(">, {}>;", code.argument_count.div_ceil(4));
            line.replace("storage, read_write", "uniform").replace(">>;", &sized)
        }
        _ => line.into(),
    }
}

fn vector_type(scope: &Scope, lane: Lane, width: usize) -> TypeHandle {
    let scalar = if lane == Lane::F32 { f32::__expand_as_type(scope) } else { u32::__expand_as_type(scope) };
    match width * lane.size() / 4 {
        1 => scalar,
        words => VectorType::get(scope.ctx(), scalar, words).into(),
    }
}

/// Adds one of CubeCL's own operations, and gives its result.
macro_rules! operation {
    ($scope:expr, $op:path, $($operand:expr),*) => {
        $scope.register_with_result(&<$op>::new($scope.ctx_mut(), $($operand),*))
    };
}

fn argument(scope: &Scope, arguments: Value, index: usize) -> Value {
    let at = scope.const_usize(index / 4);
    let pointer = scope.register_with_result(&memory::IndexOp::maybe_checked(scope.ctx_mut(), arguments, at, false));
    let four = operation!(scope, memory::LoadOp, pointer);
    operation!(scope, vector::CompositeExtractOp, four, index % 4)
}

struct Builder {
    bindings: Vec<Value>,
    arguments: Value,
    /// A zero that no compiler can see.
    zero: Value,
    /// By id, which counts up through the code.
    values: Vec<Value>,
    calls: Option<Calls>,
}

impl Builder {
    fn block(&mut self, scope: &Scope, statements: &[Statement]) {
        for statement in statements {
            match statement {
                Statement::Let(expression, operands) => {
                    let operands: SmallVec<[_; 4]> = operands.iter().map(|&id| self.values[id as usize]).collect();
                    let value = self.expression(scope, *expression, &operands);
                    self.values.push(value);
                }
                Statement::If(condition, body) => {
                    if_expand(scope, self.values[*condition as usize].into(), |scope| self.block(scope, body))
                }
                Statement::While { test, condition, body } => {
                    let repeat = WhileBuilder::new(scope, |scope| {
                        self.block(scope, test);
                        self.values[*condition as usize].into()
                    });
                    repeat.with_body(scope, |scope| self.block(scope, body));
                }
                &Statement::Set(pointer, value) => {
                    let (pointer, value) = (self.values[pointer as usize], self.values[value as usize]);
                    scope.register(&memory::StoreOp::new(scope.ctx_mut(), pointer, value));
                }
                Statement::Barrier => sync_cube::expand(scope),
                Statement::StorageBarrier => sync_storage::expand(scope),
            }
        }
    }

    fn expression(&self, scope: &Scope, expression: Expression, operands: &[Value]) -> Value {
        let operand = |at: usize| operands[at];
        match expression {
            Expression::Literal(word) => NativeExpand::<u32>::from(word).read_value(scope),
            Expression::Argument(0) => self.zero,
            Expression::Argument(index) => argument(scope, self.arguments, index),
            Expression::Builtin(which) => builtin(scope, which).read_value(scope),
            Expression::Native(op) => native(scope, op, operands),
            Expression::Select => operation!(scope, general::SelectOp, operand(0), operand(1), operand(2)),
            Expression::Op(op) if op.is_long() => {
                in_own_block(scope, |scope| ops::expand(scope, op, operands, self.zero))
            }
            Expression::Op(op) => ops::expand(scope, op, operands, self.zero),
            Expression::FromBits => reinterpret_value(scope, operand(0), f32::__expand_as_type(scope)),
            Expression::ToBits => reinterpret_value(scope, operand(0), u32::__expand_as_type(scope)),
            Expression::Vector => {
                let ty = VectorType::get(scope.ctx(), operand(0).get_type(scope.ctx()), operands.len()).into();
                operation!(scope, vector::CompositeConstructOp, ty, operands.to_vec())
            }
            Expression::Component(index) => operation!(scope, vector::CompositeExtractOp, operand(0), index),
            Expression::Variable => {
                let pointer = scope.create_local_mut(operand(0).get_type(scope.ctx()), None);
                scope.register(&memory::StoreOp::new(scope.ctx_mut(), pointer, operand(0)));
                pointer
            }
            Expression::Array { lane, width, len, shared } => {
                let ty: TypeHandle = ArrayType::get(scope.ctx(), vector_type(scope, lane, width), len).into();
                if shared { scope.create_shared(ty, None) } else { scope.create_local_mut(ty, None) }
            }
            Expression::Atomics(len) => {
                let word = AtomicType::get(scope.ctx(), vector_type(scope, Lane::U32, 1)).into();
                let ty: TypeHandle = ArrayType::get(scope.ctx(), word, len).into();
                scope.create_shared(ty, None)
            }
            Expression::Binding(position) => self.bindings[position],
            Expression::Element => {
                let index = cast_value(scope, operand(1), usize::__expand_as_type(scope));
                scope.register_with_result(&memory::IndexOp::maybe_checked(scope.ctx_mut(), operand(0), index, false))
            }
            Expression::Get => operation!(scope, memory::LoadOp, operand(0)),
            Expression::AtomicGet => operation!(scope, atomic::AtomicLoadOp, operand(0)),
            Expression::Atomic(Atomic::Add) => operation!(scope, atomic::AtomicIAddOp, operand(0), operand(1)),
            Expression::Atomic(Atomic::And) => operation!(scope, atomic::AtomicAndOp, operand(0), operand(1)),
            Expression::Atomic(Atomic::Or) => operation!(scope, atomic::AtomicOrOp, operand(0), operand(1)),
            Expression::Atomic(Atomic::Exchange) => operation!(scope, atomic::AtomicExchangeOp, operand(0), operand(1)),
            Expression::CompareExchange => {
                operation!(scope, atomic::AtomicCompareExchangeWeakOp, operand(0), operand(1), operand(2))
            }
            Expression::Call(function, _) => {
                self.calls.as_ref().expect("the code has calls").expand(scope, function, operands)
            }
            Expression::ShuffleXor => {
                plane_shuffle_xor::expand::<u32>(scope, operand(0).into(), operand(1).into()).read_value(scope)
            }
        }
    }
}

/// CubeCL compares each operation with every earlier one that is in scope, so a kernel of forty functions took
/// 16 s to compile. A block that always runs takes their operations out of scope again, and drivers remove it.
fn in_own_block(scope: &Scope, build: impl FnOnce(&Scope) -> Value) -> Value {
    let always = branch::IfOp::new(scope.ctx_mut(), scope.const_bool(true));
    let [then, otherwise] = [always.then_block(scope.ctx()), always.else_block(scope.ctx())]
        .map(|block| scope.child(OpInserter::new_at_block_end(block)));
    let value = build(&then);
    let result = scope.create_local_mut(value.get_type(scope.ctx()), None);
    then.register(&memory::StoreOp::new(scope.ctx_mut(), result, value));
    then.terminate_yield();
    otherwise.terminate_yield();
    scope.register(&always);
    operation!(scope, memory::LoadOp, result)
}

fn builtin(scope: &Scope, builtin: Builtin) -> NativeExpand<u32> {
    match builtin {
        Builtin::Thread => UNIT_POS_X::expand(scope),
        Builtin::WorkgroupX => CUBE_POS_X::expand(scope),
        Builtin::WorkgroupY => CUBE_POS_Y::expand(scope),
        Builtin::Subgroup => PLANE_POS::expand(scope),
        Builtin::SubgroupSize => PLANE_DIM::expand(scope),
        Builtin::ThreadInSubgroup => UNIT_POS_PLANE::expand(scope),
    }
}

fn native(scope: &Scope, op: Native, operands: &[Value]) -> Value {
    let (a, b) = (operands[0], operands[1.min(operands.len() - 1)]);
    match op {
        Native::Add => operation!(scope, math::IAddOp, a, b),
        Native::Subtract => operation!(scope, math::ISubOp, a, b),
        Native::Multiply => operation!(scope, math::IMulOp, a, b),
        Native::Divide => operation!(scope, math::UDivOp, a, b),
        Native::ShiftLeft => operation!(scope, bitwise::ShiftLeftOp, a, b),
        Native::ShiftRight => operation!(scope, bitwise::ShiftRightOp, a, b),
        Native::And => operation!(scope, bitwise::BitwiseAndOp, a, b),
        Native::Or => operation!(scope, bitwise::BitwiseOrOp, a, b),
        Native::Xor => operation!(scope, bitwise::BitwiseXorOp, a, b),
        Native::Min => operation!(scope, cmp::UMinOp, a, b),
        Native::Less => operation!(scope, cmp::ULessThanOp, a, b),
        Native::Equal => operation!(scope, cmp::IEqualOp, a, b),
        Native::Both => operation!(scope, general::BoolAndOp, a, b),
        Native::Either => operation!(scope, general::BoolOrOp, a, b),
        Native::Not => operation!(scope, general::BoolNotOp, a),
        Native::FloatAdd => operation!(scope, math::FAddOp, a, b),
        Native::FloatSubtract => operation!(scope, math::FSubOp, a, b),
        Native::FloatMultiply => operation!(scope, math::FMulOp, a, b),
        Native::FloatDivide => operation!(scope, math::FDivOp, a, b),
        Native::FloatMax => operation!(scope, cmp::FMaxOp, a, b),
        Native::FloatExp => operation!(scope, math::ExpOp, a),
        Native::DotBytes => operation!(scope, vector::UDotOp, a, b),
        Native::Fma => operation!(scope, math::FmaOp, a, b, operands[2]),
    }
}
