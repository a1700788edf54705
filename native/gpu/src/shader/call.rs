//! Calls of WGSL functions, for which CubeCL has no operation.
//!
//! Each stands in the kernel as what no optimiser drops or reorders: a comment with the function's name, an
//! `atomicXor` for each operand, and an `atomicSub` for the result. Nothing else uses those two. The lines that CubeCL
//! writes for them are then replaced.

use cubecl::ir::dialect::{atomic, general};
use cubecl::ir::pliron::value::Value;
use cubecl::ir::types::AtomicType;
use cubecl::prelude::*;

use super::code::{Code, Expression, Statement, visit};
use super::matrix::{self, Function};

/// The calls of one shader.
pub struct Calls {
    /// What the atomic operations seem to change.
    marker: Value,
    functions: Vec<Function>,
    matrix_size: usize,
}

impl Calls {
    /// `None` if the code makes none.
    pub fn of(code: &Code, scope: &Scope) -> Option<Calls> {
        let (mut functions, mut matrix_size) = (Vec::new(), None);
        visit(&code.body, &mut |statement| {
            if let Statement::Let(Expression::Call(function, size), _) = *statement {
                functions.extend(Some(function).filter(|function| !functions.contains(function)));
                matrix_size = Some(size);
            }
        });
        let (matrix_size, word) = (matrix_size?, AtomicType::get(scope.ctx(), u32::__expand_as_type(scope)));
        Some(Calls { marker: scope.create_shared(word, None), functions, matrix_size })
    }

    pub fn expand(&self, scope: &Scope, function: Function, operands: &[Value]) -> Value {
        let (marker, zero) = (self.marker, NativeExpand::<u32>::from(0).read_value(scope));
        scope.register(&general::CommentOp::new(scope.ctx_mut(), format!("call {}", function.name())));
        for &operand in operands {
            scope.register_with_result(&atomic::AtomicXorOp::new(scope.ctx_mut(), marker, operand));
        }
        scope.register_with_result(&atomic::AtomicISubOp::new(scope.ctx_mut(), marker, zero))
    }

    /// The shader with its calls made, and their functions declared.
    pub fn resolve(&self, wgsl: &str) -> String {
        let mut lines = Vec::new();
        let (mut name, mut operands) = ("", Vec::new());
        for line in wgsl.lines() {
            if let Some(called) = line.trim().strip_prefix("// call ") {
                name = called;
            } else if let Some((_, operand)) = atomic_operation(line, "atomicXor") {
                operands.push(operand);
            } else if let Some((result, _)) = atomic_operation(line, "atomicSub") {
                lines.push(format!("{result} = {name}({});", operands.join(", ")));
                operands.clear();
            } else {
                lines.push(line.into());
            }
        }
        matrix::declarations(self.matrix_size, &self.functions) + &lines.join("\n")
    }
}

/// The left side and the operand.
fn atomic_operation<'a>(line: &'a str, name: &str) -> Option<(&'a str, &'a str)> {
    let (result, call) = line.split_once(" = ")?;
    let (_marker, operand) = call.strip_prefix(name)?.strip_prefix('(')?.strip_suffix(");")?.split_once(", ")?;
    Some((result, operand))
}
