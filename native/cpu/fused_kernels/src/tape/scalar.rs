//! A tape's ops on single elements. Each writes its result to memory, and also hands it to the next entry in a
//! register, which spares a run of dependent ops the wait for memory.

use excubecl_ir::{Binary, Compare, Lane, Unary};

use super::{Code, Entry, Tape, next};
use crate::execute::uniform::{self, read, write};
use crate::function::Function;
use crate::plan::node::{Cast, Node, Op, unsigned};
use crate::scalar::{Number, with_lane};

/// The index of the operand that is in a register, when none is.
const NONE: usize = 3;

trait Register: Number {
    /// The unsigned type of its width.
    type Bits: Register;
    fn take(registers: (u64, f32, f64)) -> Self;
    fn put(self, registers: &mut (u64, f32, f64));
}

macro_rules! registers {
    ($($type:ty: $bits:ty, $index:tt;)*) => {$(
        impl Register for $type {
            type Bits = $bits;

            #[inline(always)]
            fn take(registers: (u64, f32, f64)) -> Self {
                registers.$index as Self
            }

            #[inline(always)]
            fn put(self, registers: &mut (u64, f32, f64)) {
                registers.$index = self as _;
            }
        }
    )*};
}
registers! { u32: u32, 0; i32: u32, 0; u64: u64, 0; i64: u64, 0; f32: u32, 1; f64: u64, 2; }

/// The code for `$value`, which reads the named operands as `$T`, with operand `$held` in a register.
macro_rules! code {
    ($T:ty, $held:expr, |$($name:ident = $at:literal),*| $value:expr) => {{
        unsafe fn run<const HELD: usize>(entry: *const Entry, word: u64, single: f32, double: f64) {
            let mut registers = (word, single, double);
            // SAFETY: whoever runs the tape vouches for its addresses, and an entry follows.
            unsafe {
                $(let $name: $T = if HELD == $at { Register::take(registers) } else { *(*entry).operands[$at].cast() };)*
                let result = $value;
                std::ptr::write((*entry).target.cast(), result);
                Register::put(result, &mut registers);
                next(entry, registers.0, registers.1, registers.2)
            }
        }
        match $held {
            $($at => run::<$at> as Code,)*
            _ => run::<NONE> as Code,
        }
    }};
}

/// The code for each of the listed ops of an enum, which `$value` sees as the constant `OP`.
macro_rules! among {
    ($op:expr, $Enum:ident: $($name:ident)|*, $value:expr) => {
        match $op {
            $($Enum::$name => {
                const OP: $Enum = $Enum::$name;
                Some($value)
            })*
            #[allow(unreachable_patterns, reason = "some lists are whole")]
            _ => None,
        }
    };
}

/// Whether one element takes as long as a vector of them.
pub fn is_slow(op: &Op) -> bool {
    match *op {
        Op::Unary(op, lane) => Function::Unary(op, lane).is_approximated(),
        Op::Binary(op, lane) => Function::Binary(op, lane).is_approximated(),
        _ => false,
    }
}

impl<'a> Tape<'a> {
    /// Records a node that computes from its operands alone.
    #[allow(clippy::unnecessary_cast, reason = "the table of conversions has a diagonal")]
    pub(super) fn scalar(&mut self, node: &'a Node, operands: &[(*const u8, usize)], target: *mut u8) {
        let addresses: [_; 3] = std::array::from_fn(|at| operands[at.min(operands.len() - 1)].0);
        let float = if node.size == 4 { Lane::F32 } else { Lane::F64 };
        match node.op {
            Op::Binary(op, lane) if self.binary(op, lane, [addresses[0], addresses[1]], target) => {}
            Op::Unary(op, lane) if self.unary(op, lane, addresses[0], target) => {}
            Op::Compare(op, lane) => self.compute(lane, unsigned(node.size), addresses, target, |held| {
                among!(op, Compare: Equal | NotEqual | Less | LessEqual, with_lane!(lane, T => {
                    code!(T, held, |a = 0, b = 1| <T as Register>::Bits::from(a.compare(OP, b)))
                }))
                .expect("the list is whole")
            }),
            Op::Select => {
                self.compute(unsigned(node.size), unsigned(node.size), addresses, target, |held| match node.size {
                    4 => code!(u32, held, |a = 0, b = 1, c = 2| std::hint::select_unpredictable(a != 0, b, c)),
                    _ => code!(u64, held, |a = 0, b = 1, c = 2| std::hint::select_unpredictable(a != 0, b, c)),
                })
            }
            Op::Convert(from, to) | Op::Cast(Cast::Lanes(from, to)) => self.compute(
                from,
                to,
                addresses,
                target,
                |held| with_lane!(from, A => with_lane!(to, B => code!(A, held, |a = 0| a as B))),
            ),
            Op::MultiplyAdd { negates_product, negates_term } => {
                self.multiply_add(float, [negates_product, negates_term], addresses, target)
            }
            _ => {
                let sizes: [_; 3] = std::array::from_fn(|at| operands[at.min(operands.len() - 1)].1);
                let level = self.level;
                // SAFETY: whoever runs the tape vouches for its addresses.
                self.call(move || unsafe {
                    write(target, node.size, uniform::compute(level, node, |at| read(addresses[at], sizes[at])))
                })
            }
        }
    }

    /// Gives false, having recorded nothing, unless the op is one of the quick ones.
    pub(super) fn binary(&mut self, op: Binary, lane: Lane, [a, b]: [*const u8; 2], target: *mut u8) -> bool {
        macro_rules! choose {
            ($T:ty, $held:expr, $($name:ident)|*) => {
                among!(op, Binary: $($name)|*, code!($T, $held, |a = 0, b = 1| a.binary(OP, b)))
            };
        }
        let held = self.held_among(lane, &[a, b]);
        let code = match lane {
            Lane::F32 => choose!(f32, held, Add | Subtract | Multiply | Divide | Min | Max),
            Lane::F64 => choose!(f64, held, Add | Subtract | Multiply | Divide | Min | Max),
            _ => None,
        };
        let code = code.or_else(|| match lane.size() {
            _ if lane.is_float() => None,
            4 => choose!(u32, held, Add | Subtract | Multiply | BitwiseAnd | BitwiseOr | BitwiseXor | LeftShift),
            _ => choose!(u64, held, Add | Subtract | Multiply | BitwiseAnd | BitwiseOr | BitwiseXor | LeftShift),
        });
        let code = code.or_else(|| match lane {
            Lane::S32 => choose!(i32, held, Divide | Remainder | Min | Max | RightShift),
            Lane::U32 => choose!(u32, held, Divide | Remainder | Min | Max | RightShift),
            Lane::S64 => choose!(i64, held, Divide | Remainder | Min | Max | RightShift),
            Lane::U64 => choose!(u64, held, Divide | Remainder | Min | Max | RightShift),
            _ => None,
        });
        code.map(|code| self.push(Entry { code, target, operands: [a, b, b] }, Some(lane))).is_some()
    }

    /// As [`Tape::binary`].
    fn unary(&mut self, op: Unary, lane: Lane, a: *const u8, target: *mut u8) -> bool {
        let held = self.held_among(lane, &[a]);
        let code = match lane {
            Lane::F32 => among!(op, Unary: Abs | Negate | Sqrt | Rsqrt, code!(f32, held, |a = 0| a.unary(OP))),
            Lane::F64 => among!(op, Unary: Abs | Negate | Sqrt | Rsqrt, code!(f64, held, |a = 0| a.unary(OP))),
            _ => None,
        };
        code.map(|code| self.push(Entry { code, target, operands: [a; 3] }, Some(lane))).is_some()
    }

    fn multiply_add(&mut self, lane: Lane, negates: [bool; 2], operands: [*const u8; 3], target: *mut u8) {
        macro_rules! choose {
            ($T:ty, $held:expr) => {
                match negates {
                    [true, _] => code!($T, $held, |a = 0, b = 1, c = 2| c - a * b),
                    [_, true] => code!($T, $held, |a = 0, b = 1, c = 2| a * b - c),
                    _ => code!($T, $held, |a = 0, b = 1, c = 2| a * b + c),
                }
            };
        }
        self.compute(lane, lane, operands, target, |held| match lane {
            Lane::F32 => choose!(f32, held),
            _ => choose!(f64, held),
        })
    }

    pub(super) fn copy_element(&mut self, size: usize, from: *const u8, to: *mut u8) {
        if size < 4 {
            // SAFETY: whoever runs the tape vouches for its addresses.
            return self.call(move || unsafe { write(to, size, read(from, size)) });
        }
        let held = self.held.filter(|&(address, lane)| address == from && lane.size() == size);
        let lane = held.map_or(unsigned(size), |(_, lane)| lane);
        self.compute(lane, lane, [from; 3], to, |held| with_lane!(lane, T => code!(T, held, |a = 0| a)))
    }

    fn compute(
        &mut self,
        from: Lane,
        to: Lane,
        operands: [*const u8; 3],
        target: *mut u8,
        code: impl Fn(usize) -> Code,
    ) {
        self.push(Entry { code: code(self.held_among(from, &operands)), target, operands }, Some(to))
    }

    /// Which of the operands the previous entry leaves in the register for this lane.
    fn held_among(&self, lane: Lane, operands: &[*const u8]) -> usize {
        let held = self.held.filter(|(_, held)| (held.is_float(), held.size()) == (lane.is_float(), lane.size()));
        held.and_then(|(address, _)| operands.iter().position(|&operand| operand == address)).unwrap_or(NONE)
    }
}
