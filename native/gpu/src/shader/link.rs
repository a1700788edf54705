//! Puts the code of several dispatches into one shader, for one workgroup to run in turn.
//!
//! Their buffers become stretches of one array of atomic words, the arena, and they take turns with their shared
//! arrays. Each thread counts the work that it has done, so that the shader can stop in time.

use std::cell::{Cell, RefCell};

use excubecl_ir::Lane;
use smallvec::SmallVec;

use super::code::{Array, Atomic, Builtin, Code, Expression, Id, Recorder, Statement, Variable, visit};
use super::value::{Condition, Value};

/// Work is counted in simple operations. A loop's iteration counts for at least this many, which bounds their number.
pub const ITERATION: usize = 64;
/// What a function such as `exp` counts for.
const LONG_OPERATION: usize = 32;

pub struct Linker<'a> {
    code: &'a Recorder,
    arena: Array<'a>,
    shared: Vec<(Expression, Value<'a>)>,
    spent: Variable<'a>,
    loops: Cell<usize>,
}

/// One dispatch while it is copied.
struct Inlining<'a, 'k> {
    linker: &'k Linker<'a>,
    code: &'k Code,
    arguments: &'k [u32],
    /// Where each binding starts in the arena.
    starts: &'k [usize],
    workgroup: Value<'a>,
    unused_shared: RefCell<Vec<(Expression, Value<'a>)>>,
    /// By the id that they had.
    values: RefCell<Vec<Linked<'a>>>,
}

#[derive(Clone, Copy)]
enum Linked<'a> {
    Value(Value<'a>),
    /// A binding, or a pointer into one: its first word in the arena, and how many words it gives at a time.
    Words(Value<'a>, usize),
}

/// The shared arrays that serve each of these in turn.
pub fn shared_arrays<'c>(codes: impl Iterator<Item = &'c Code>) -> Vec<Expression> {
    let mut all = Vec::new();
    for code in codes {
        let mut unused = all.clone();
        visit(&code.body, &mut |statement| match *statement {
            Statement::Let(array, _) if shared_bytes(array) > 0 => {
                match unused.iter().position(|&other| other == array) {
                    Some(at) => _ = unused.remove(at),
                    None => all.push(array),
                }
            }
            _ => {}
        });
    }
    all
}

pub fn shared_bytes(expression: Expression) -> usize {
    match expression {
        Expression::Array { lane, width, len, shared: true } => lane.size() * width * len,
        Expression::Atomics(len) => 4 * len,
        _ => 0,
    }
}

/// Of running each statement once.
pub fn work(statements: &[Statement]) -> usize {
    let mut work = 0;
    visit(statements, &mut |statement| {
        work += match statement {
            Statement::Let(Expression::Op(op), _) if op.is_long() => LONG_OPERATION,
            Statement::While { .. } => ITERATION,
            _ => 1,
        }
    });
    work
}

impl<'a> Linker<'a> {
    /// `shared` is what [`shared_arrays`] gives.
    pub fn new(code: &'a Recorder, arena: Array<'a>, shared: &[Expression]) -> Linker<'a> {
        let shared = shared.iter().map(|&array| (array, code.emit(array, &[], Lane::U32))).collect();
        Linker { code, arena, shared, spent: code.literal(0).variable(), loops: Cell::new(0) }
    }

    /// Runs one workgroup of a dispatch, whose bindings start at these words of the arena.
    pub fn inline(&self, code: &Code, arguments: &[u32], starts: &[usize], workgroup: Value<'a>) {
        self.spend(work(&code.body));
        let (unused_shared, values) = (RefCell::new(self.shared.clone()), RefCell::default());
        Inlining { linker: self, code, arguments, starts, workgroup, unused_shared, values }.block(&code.body);
    }

    pub fn spend(&self, work: usize) {
        self.spent.set(self.spent.get() + work);
    }

    /// This thread's work so far.
    pub fn spent(&self) -> Value<'a> {
        self.spent.get()
    }

    /// How many loops the inlined code has.
    pub fn loops(&self) -> usize {
        self.loops.get()
    }
}

impl<'a> Inlining<'a, '_> {
    fn block(&self, statements: &[Statement]) {
        let Linker { code, arena, loops, .. } = self.linker;
        for statement in statements {
            match statement {
                Statement::Let(expression, operands) => {
                    let linked = self.expression(*expression, operands);
                    self.values.borrow_mut().push(linked);
                }
                Statement::If(condition, body) => code.when(Condition(self.value(*condition)), || self.block(body)),
                Statement::While { test, condition, body } => {
                    loops.set(loops.get() + 1);
                    let goes_on = || {
                        self.block(test);
                        Condition(self.value(*condition))
                    };
                    code.repeat_while(goes_on, || {
                        self.linker.spend(ITERATION + work(body));
                        self.block(body);
                    });
                }
                &Statement::Set(pointer, value) => match self.linked(pointer) {
                    Linked::Value(pointer) => code.push(Statement::Set(pointer.id, self.value(value).id)),
                    Linked::Words(first, count) => {
                        for (at, word) in self.value(value).components(count).into_iter().enumerate() {
                            arena.at(first + at).atomic(Atomic::Exchange, word);
                        }
                    }
                },
                Statement::Barrier => code.barrier(),
                Statement::StorageBarrier => code.storage_barrier(),
            }
        }
    }

    fn expression(&self, expression: Expression, operands: &[Id]) -> Linked<'a> {
        let Linker { code, arena, .. } = self.linker;
        Linked::Value(match (expression, operands.first().map(|&id| self.linked(id))) {
            (Expression::Binding(at), _) => {
                return Linked::Words(code.word(self.starts[at] as u32), self.code.bindings[at].width);
            }
            (Expression::Element, Some(Linked::Words(first, count))) => {
                return Linked::Words(first + self.value(operands[1]) * count, count);
            }
            (Expression::Get, Some(Linked::Words(first, count))) => {
                Value::vector(&(0..count).map(|at| arena.at(first + at).atomic_get()).collect::<Vec<_>>())
            }
            (Expression::Argument(index), _) if index > 0 => code.word(self.arguments[index]),
            (Expression::Builtin(Builtin::WorkgroupX), _) => self.workgroup,
            (Expression::Builtin(Builtin::WorkgroupY), _) => code.literal(0),
            _ if shared_bytes(expression) > 0 => {
                let mut unused = self.unused_shared.borrow_mut();
                let at = unused.iter().position(|&(array, _)| array == expression).expect("each has been declared");
                unused.remove(at).1
            }
            _ => {
                let operands: SmallVec<[_; 4]> = operands.iter().map(|&id| self.value(id).id).collect();
                code.emit(expression, &operands, Lane::U32)
            }
        })
    }

    fn linked(&self, id: Id) -> Linked<'a> {
        self.values.borrow()[id as usize]
    }

    fn value(&self, id: Id) -> Value<'a> {
        match self.linked(id) {
            Linked::Value(value) => value,
            Linked::Words(first, _) => self.linker.arena.at(first).0,
        }
    }
}
