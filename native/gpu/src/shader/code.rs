//! What one thread of a shader does, recorded while a planner runs.
//!
//! A value may be used only inside the block that made it; a [`Variable`] carries one out.

use std::cell::{Cell, RefCell};

use excubecl_ir::{Lane, Scalar};
use smallvec::SmallVec;

use super::matrix::Function;
use super::ops::Op;
use super::value::{Condition, Operand, Value};

/// The size of every workgroup: the most that wgpu's portable limits allow.
pub const THREADS: usize = 256;

/// Numbers the results of a shader's expressions, in the order recorded.
pub type Id = u32;

#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct Code {
    pub bindings: Vec<Binding>,
    pub argument_count: usize,
    pub body: Vec<Statement>,
}

/// A storage buffer, as an array of vectors of so many words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Binding {
    pub width: usize,
    pub writes: bool,
    pub atomic: bool,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub enum Statement {
    /// The operands come in the order that the expression describes.
    Let(Expression, SmallVec<[Id; 4]>),
    If(Id, Vec<Statement>),
    /// Runs `test`, and then `body` and itself again if `condition` holds.
    While {
        test: Vec<Statement>,
        condition: Id,
        body: Vec<Statement>,
    },
    /// Writes the second through the first.
    Set(Id, Id),
    Barrier,
    StorageBarrier,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Expression {
    Literal(u32),
    Argument(usize),
    Builtin(Builtin),
    /// The device's own arithmetic, for indices and sums of products.
    Native(Native),
    /// Of a condition and two values.
    Select,
    Op(Op),
    FromBits,
    ToBits,
    Vector,
    Component(usize),
    /// A pointer to a copy of the operand.
    Variable,
    Array {
        lane: Lane,
        width: usize,
        len: usize,
        shared: bool,
    },
    /// A shared array of so many words, which only atomic operations reach.
    Atomics(usize),
    Binding(usize),
    /// A pointer into an array or binding.
    Element,
    Get,
    AtomicGet,
    /// Of a pointer and a word. Gives the word that was there.
    Atomic(Atomic),
    /// Of a pointer, the word expected there and a new one. Gives 1 if it made the exchange, and may fail for no reason.
    CompareExchange,
    /// The first operand of the thread whose place in the subgroup differs by the bits of the second.
    ShuffleXor,
    /// On cooperative matrices of so many rows and columns.
    Call(Function, usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Builtin {
    Thread,
    WorkgroupX,
    WorkgroupY,
    Subgroup,
    SubgroupSize,
    ThreadInSubgroup,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Native {
    Add,
    Subtract,
    Multiply,
    Divide,
    ShiftLeft,
    ShiftRight,
    And,
    Or,
    Xor,
    Min,
    Less,
    Equal,
    Both,
    Either,
    Not,
    FloatAdd,
    FloatSubtract,
    FloatMultiply,
    FloatDivide,
    FloatMax,
    FloatExp,
    Fma,
    DotBytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Atomic {
    Add,
    And,
    Or,
    Exchange,
}

pub struct Recorder {
    block: RefCell<Vec<Statement>>,
    next_id: Cell<Id>,
    /// The first is always 0, which compilers cannot know.
    arguments: RefCell<Vec<u32>>,
    overflowed: Cell<bool>,
}

#[derive(Clone, Copy)]
pub struct Variable<'a>(pub(super) Value<'a>);

/// Elements of one lane, or vectors of them.
#[derive(Clone, Copy)]
pub struct Array<'a>(Value<'a>);

/// Looks at each statement, and at those inside it.
pub fn visit(statements: &[Statement], look: &mut impl FnMut(&Statement)) {
    for statement in statements {
        look(statement);
        match statement {
            Statement::If(_, body) => visit(body, look),
            Statement::While { test, body, .. } => [test, body].into_iter().for_each(|block| visit(block, look)),
            _ => {}
        }
    }
}

impl Recorder {
    pub fn new() -> Recorder {
        let arguments = RefCell::new(vec![0]);
        Recorder { block: RefCell::default(), next_id: Cell::new(0), arguments, overflowed: Cell::new(false) }
    }

    /// The code and its arguments, or `None` if a count was too large.
    pub fn finish(self, bindings: Vec<Binding>) -> Option<(Code, Vec<u32>)> {
        let arguments = self.arguments.into_inner();
        let code = Code { bindings, argument_count: arguments.len(), body: self.block.into_inner() };
        (!self.overflowed.get()).then_some((code, arguments))
    }

    pub(super) fn emit(&self, expression: Expression, operands: &[Id], lane: Lane) -> Value<'_> {
        let id = self.next_id.replace(self.next_id.get() + 1);
        self.push(Statement::Let(expression, operands.into()));
        Value { code: self, id, lane }
    }

    pub(super) fn push(&self, statement: Statement) {
        self.block.borrow_mut().push(statement);
    }

    fn nested<T>(&self, record: impl FnOnce() -> T) -> (Vec<Statement>, T) {
        let outer = self.block.take();
        let result = record();
        (self.block.replace(outer), result)
    }

    /// Part of the shader, so only for what does not depend on a shape.
    pub fn literal(&self, value: usize) -> Value<'_> {
        self.emit(Expression::Literal(value as u32), &[], Lane::U32)
    }

    /// An argument. Positions wrap, so a negative stride is its two's complement.
    pub fn word(&self, word: u32) -> Value<'_> {
        let index = self.arguments.borrow().len();
        self.arguments.borrow_mut().push(word);
        self.emit(Expression::Argument(index), &[], Lane::U32)
    }

    /// An argument that is compared or divided by. It leaves a bit spare, so that a step past it cannot wrap.
    pub fn count(&self, count: usize) -> Value<'_> {
        self.require(i32::try_from(count).is_ok());
        self.word(count as u32)
    }

    /// Fails the recording unless something fits 32 bits.
    pub fn require(&self, fits: bool) {
        self.overflowed.set(self.overflowed.get() || !fits);
    }

    pub fn constant(&self, Scalar(bits): Scalar, lane: Lane) -> Value<'_> {
        let words: SmallVec<[_; 2]> = (0..lane.size() / 4).map(|at| self.word((bits >> (32 * at)) as u32)).collect();
        Value::from_words(&words, lane)
    }

    pub fn float(&self, value: f32) -> Value<'_> {
        self.word(value.to_bits()).bitcast(Lane::F32)
    }

    fn builtin(&self, builtin: Builtin) -> Value<'_> {
        self.emit(Expression::Builtin(builtin), &[], Lane::U32)
    }

    /// This thread's place in its workgroup.
    pub fn thread(&self) -> Value<'_> {
        self.builtin(Builtin::Thread)
    }

    /// A place in the workgroup that keeps each subgroup together, and the size of a subgroup.
    pub fn thread_by_subgroup(&self) -> (Value<'_>, Value<'_>) {
        let size = self.builtin(Builtin::SubgroupSize);
        (self.builtin(Builtin::Subgroup) * size + self.builtin(Builtin::ThreadInSubgroup), size)
    }

    /// This workgroup's place in a grid of this width.
    pub fn workgroup(&self, width: usize) -> Value<'_> {
        self.builtin(Builtin::WorkgroupY) * self.count(width) + self.builtin(Builtin::WorkgroupX)
    }

    pub fn when(&self, condition: Condition, body: impl FnOnce()) {
        let (block, ()) = self.nested(body);
        self.push(Statement::If(condition.0.id, block));
    }

    pub fn repeat_while<'a>(&'a self, test: impl FnOnce() -> Condition<'a>, body: impl FnOnce()) {
        let (test, condition) = self.nested(test);
        let (body, ()) = self.nested(body);
        self.push(Statement::While { test, condition: condition.0.id, body });
    }

    /// Runs `body` with `start`, `start + step` and so on, below `end`.
    pub fn count_up<'a>(
        &'a self,
        start: impl Operand<'a>,
        end: impl Operand<'a>,
        step: impl Operand<'a>,
        body: impl FnOnce(Value<'a>),
    ) {
        let index = start.value(self).variable();
        self.repeat_while(
            || index.get().less(end),
            || {
                body(index.get());
                index.set(index.get() + step);
            },
        );
    }

    /// Waits for the whole workgroup, and makes its writes to shared arrays visible.
    pub fn barrier(&self) {
        self.push(Statement::Barrier);
    }

    /// As [`Recorder::barrier`], and also for its writes to bindings.
    pub fn storage_barrier(&self) {
        self.push(Statement::StorageBarrier);
    }

    pub fn shared(&self, lane: Lane, width: usize, len: usize) -> Array<'_> {
        Array(self.emit(Expression::Array { lane, width, len, shared: true }, &[], lane))
    }

    /// Shared words that only [`Variable::atomic`] reaches.
    pub fn shared_atomics(&self, len: usize) -> Array<'_> {
        Array(self.emit(Expression::Atomics(len), &[], Lane::U32))
    }

    /// An array that each thread has to itself.
    pub fn private(&self, lane: Lane, width: usize, len: usize) -> Array<'_> {
        Array(self.emit(Expression::Array { lane, width, len, shared: false }, &[], lane))
    }

    pub fn call(&self, function: Function, matrix_size: usize, words: &[Value]) -> Value<'_> {
        let operands: SmallVec<[_; 8]> = words.iter().map(|word| word.id).collect();
        self.emit(Expression::Call(function, matrix_size), &operands, Lane::U32)
    }

    pub fn binding(&self, index: usize) -> Array<'_> {
        Array(self.emit(Expression::Binding(index), &[], Lane::U32))
    }
}

impl<'a> Variable<'a> {
    pub(super) fn new(initial: Value<'a>) -> Variable<'a> {
        Variable(initial.map(Expression::Variable, initial.lane))
    }

    pub fn lane(self) -> Lane {
        self.0.lane
    }

    pub fn get(self) -> Value<'a> {
        self.0.map(Expression::Get, self.0.lane)
    }

    pub fn set(self, value: Value<'a>) {
        self.0.code.push(Statement::Set(self.0.id, value.id));
    }

    pub fn atomic_get(self) -> Value<'a> {
        self.0.map(Expression::AtomicGet, Lane::U32)
    }

    pub fn atomic(self, op: Atomic, word: Value<'a>) -> Value<'a> {
        self.0.code.emit(Expression::Atomic(op), &[self.0.id, word.id], Lane::U32)
    }

    /// See [`Expression::CompareExchange`].
    pub fn compare_exchange(self, expected: Value<'a>, word: Value<'a>) -> Value<'a> {
        self.0.code.emit(Expression::CompareExchange, &[self.0.id, expected.id, word.id], Lane::U32)
    }
}

impl<'a> Array<'a> {
    pub fn at(self, index: impl Operand<'a>) -> Variable<'a> {
        let Value { code, id, lane } = self.0;
        Variable(code.emit(Expression::Element, &[id, index.value(code).id], lane))
    }
}
