//! Neighbouring ops of one kind, and the functions that do them.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use excubecl_fused_kernels::Operation;
use excubecl_host::dispatch_narrow;
use excubecl_ir::{Binary, Compare, Lane};
use fearless_simd::Level;

use crate::code::{Element, Op};

pub struct Batch {
    function: Function,
    /// Of each op: the value that it makes or stores, and then its three operands, or its address and offset.
    items: Box<[[u32; 4]]>,
    /// For the function that has none built in.
    operation: Operation,
}

/// It takes the words of the code's values. See [`Batch::run`] for what it requires.
type Function = unsafe fn(&Batch, *mut u64, Level);

impl Batch {
    pub fn can_join(op: &Op, next: &Op) -> bool {
        match (op, next) {
            (Op::Compute { operation: a, .. }, Op::Compute { operation: b, .. }) => a == b,
            (Op::Load { at: a, .. }, Op::Load { at: b, .. }) | (Op::Store { at: a, .. }, Op::Store { at: b, .. }) => {
                a.dtype == b.dtype
            }
            _ => false,
        }
    }

    /// Each of the ops computes, loads or stores, and can join the one before.
    pub fn new(ops: &[Op]) -> Batch {
        let item = |op: &Op| match *op {
            Op::Compute { to, operands: [a, b, c], .. } => [to, a, b, c],
            Op::Load { to: value, at } | Op::Store { from: value, at } => [value, at.address, at.offset as u32, 0],
            _ => unreachable!("a batch has no control flow"),
        };
        let (function, operation) = match ops[0] {
            Op::Compute { operation, .. } => (computing(operation), operation),
            Op::Load { at, .. } => (loading(at), Operation::Select),
            Op::Store { at, .. } => (storing(at), Operation::Select),
            _ => unreachable!("a batch has no control flow"),
        };
        Batch { function, items: ops.iter().map(item).collect(), operation }
    }

    /// # Safety
    /// There is a word for each value that the ops name. Each address is of an aligned element of its type, which
    /// nothing else holds if it is written.
    #[inline(always)]
    pub unsafe fn run(&self, values: *mut u64, level: Level) {
        // SAFETY: `new` chose the function for these items, whose values and addresses are all sound.
        unsafe { (self.function)(self, values, level) }
    }

    /// # Safety
    /// There is a word for each value that the ops name.
    #[inline(always)]
    unsafe fn compute(&self, values: *mut u64, operation: Operation, level: Level) {
        for &[to, a, b, c] in &self.items {
            // SAFETY: all four are values of the code.
            unsafe { *values.add(to as usize) = operation.apply(level, [a, b, c].map(|at| *values.add(at as usize))) }
        }
    }
}

/// Returns a function with the operation built in, if it is the one wanted.
macro_rules! build_in {
    ($wanted:expr, $operation:expr) => {
        if $wanted == $operation {
            // SAFETY: a `Function` is called with a word for each value.
            return |batch, values, level| unsafe { batch.compute(values, $operation, level) };
        }
    };
}

fn computing(wanted: Operation) -> Function {
    macro_rules! build_in_lanes {
        ($op:expr, $kind:ident, $($lane:ident)*) => { $(build_in!(wanted, Operation::$kind($op, Lane::$lane));)* };
    }
    build_in_lanes!(Binary::Add, Binary, F32 F64 S32 S64 U32 U64);
    build_in_lanes!(Binary::Subtract, Binary, F32 F64 S32 S64 U32 U64);
    build_in_lanes!(Binary::Multiply, Binary, F32 F64 S32 S64 U32 U64);
    build_in_lanes!(Binary::Divide, Binary, F32 F64);
    build_in_lanes!(Binary::Min, Binary, F32 F64 S32 S64 U32 U64);
    build_in_lanes!(Binary::Max, Binary, F32 F64 S32 S64 U32 U64);
    build_in_lanes!(Binary::BitwiseAnd, Binary, S32 U32);
    build_in_lanes!(Binary::BitwiseOr, Binary, S32 U32);
    build_in_lanes!(Binary::BitwiseXor, Binary, S32 U32 U64);
    build_in_lanes!(Binary::LeftShift, Binary, S32 U32);
    build_in_lanes!(Binary::RightShift, Binary, S32 U32);
    build_in_lanes!(Compare::Equal, Compare, F32 F64 S32 S64 U32 U64);
    build_in_lanes!(Compare::NotEqual, Compare, F32 F64 S32 S64 U32 U64);
    build_in_lanes!(Compare::Less, Compare, F32 F64 S32 S64 U32 U64);
    build_in_lanes!(Compare::LessEqual, Compare, F32 F64 S32 S64 U32 U64);
    build_in!(wanted, Operation::Select);
    build_in!(wanted, Operation::Convert(Lane::S32, Lane::U64));
    build_in!(wanted, Operation::Convert(Lane::U32, Lane::U64));
    // SAFETY: a `Function` is called with a word for each value.
    unsafe {
        match wanted {
            // Code for the baseline would call a function for each.
            Operation::MultiplyAdd(Lane::F32) => |batch, values, level| {
                const OPERATION: Operation = Operation::MultiplyAdd(Lane::F32);
                dispatch_narrow!(level, _simd => batch.compute(values, OPERATION, level))
            },
            Operation::MultiplyAdd(_) => |batch, values, level| {
                const OPERATION: Operation = Operation::MultiplyAdd(Lane::F64);
                dispatch_narrow!(level, _simd => batch.compute(values, OPERATION, level))
            },
            _ => |batch, values, level| batch.compute(values, batch.operation, level),
        }
    }
}

fn loading(at: Element) -> Function {
    // SAFETY: a `Function` is called with sound values and addresses, and each arm reads the type's size.
    unsafe {
        match (at.dtype.size(), at.dtype.is_signed_integer()) {
            (1, false) => |batch, values, _| load(batch, values, |bits: u8| bits.into()),
            (1, true) => |batch, values, _| load(batch, values, |bits: i8| (bits as u32).into()),
            (2, false) => |batch, values, _| load(batch, values, |bits: u16| bits.into()),
            (2, true) => |batch, values, _| load(batch, values, |bits: i16| (bits as u32).into()),
            (4, _) => |batch, values, _| load(batch, values, |bits: u32| bits.into()),
            _ => |batch, values, _| load(batch, values, |bits: u64| bits),
        }
    }
}

fn storing(at: Element) -> Function {
    // SAFETY: a `Function` is called with sound values and addresses, and each arm writes the type's size.
    unsafe {
        match at.dtype.size() {
            1 => |batch, values, _| store(batch, values, |word| word as u8),
            2 => |batch, values, _| store(batch, values, |word| word as u16),
            4 => |batch, values, _| store(batch, values, |word| word as u32),
            _ => |batch, values, _| store(batch, values, |word| word),
        }
    }
}

/// # Safety
/// As for [`Batch::run`], with elements of type `T`.
#[inline(always)]
unsafe fn load<T>(batch: &Batch, values: *mut u64, widen: impl Fn(T) -> u64) {
    for &[to, address, offset, _] in &batch.items {
        // SAFETY: both values are the code's, and the address is of a `T`.
        unsafe {
            let from = *values.add(address as usize) as usize + offset as usize;
            *values.add(to as usize) = widen(with_exposed_provenance::<T>(from).read());
        }
    }
}

/// # Safety
/// As for [`Batch::run`], with elements of type `T`.
#[inline(always)]
unsafe fn store<T>(batch: &Batch, values: *mut u64, narrow: impl Fn(u64) -> T) {
    for &[from, address, offset, _] in &batch.items {
        // SAFETY: both values are the code's, and the address is of a `T` that may be written.
        unsafe {
            let to = *values.add(address as usize) as usize + offset as usize;
            with_exposed_provenance_mut::<T>(to).write(narrow(*values.add(from as usize)));
        }
    }
}
