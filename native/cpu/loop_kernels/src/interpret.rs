//! Runs code one op at a time, on any processor.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use excubecl_ir::DType;
use fearless_simd::Level;

use crate::code::{Code, Element, FAILED, FRAME, Op, Value};
use crate::frame::{Handle, Host, serve};

/// Goes on from the stop with this index, and gives that of the next. A value's bits have zeros above them.
///
/// # Safety
/// Every address that the code computes from the frame is of an aligned element or a handle.
pub unsafe fn run(code: &Code, values: &mut Vec<u64>, frame: u64, stop: usize, level: &Level, host: &mut Host) -> u32 {
    if values.is_empty() {
        values.extend(code.values.iter().map(|(_, constant)| constant.unwrap_or(0)));
    }
    let values = &mut values[..];
    values[FRAME as usize] = frame;
    let mut label = code.entries[stop];
    loop {
        for op in &code.ops[code.labels[label as usize] + 1..] {
            let get = |value: Value| values[value as usize];
            let address = |at: Element| get(at.address) as usize + at.offset as usize;
            match *op {
                Op::Compute { to, ref operation, function, operands: [a, b, c] } => {
                    values[to as usize] = function(get(a), get(b), get(c), operation, level)
                }
                Op::Load { to, at } => {
                    // SAFETY: the address is of an element.
                    values[to as usize] = unsafe { load(with_exposed_provenance(address(at)), at.dtype) }
                }
                // SAFETY: the address is of an element in the frame, or in a buffer that nothing else holds.
                Op::Store { from, at } => unsafe {
                    store(with_exposed_provenance_mut(address(at)), at.dtype, get(from))
                },
                Op::Request { condition, ref request, handles } if get(condition) != 0 => {
                    // SAFETY: both values were read from the homes of handles.
                    let [handle, other] =
                        handles.map(|at| unsafe { &*with_exposed_provenance::<Handle>(get(at) as usize) });
                    if serve(host, request, handle, other) == 0 {
                        return FAILED;
                    }
                }
                Op::JumpIfZero(value, _) if get(value) != 0 => {}
                Op::Jump(to) | Op::JumpIfZero(_, to) => {
                    label = to;
                    break;
                }
                Op::Stop(stop) => return stop,
                Op::Request { .. } | Op::Label(_) => {}
            }
        }
    }
}

/// # Safety
/// The address is of an aligned element of the type.
#[inline(always)]
unsafe fn load(from: *const u8, dtype: DType) -> u64 {
    // SAFETY: each arm reads the type's size.
    unsafe {
        match (dtype.size(), dtype.is_signed_integer()) {
            (4, _) => from.cast::<u32>().read().into(),
            (8, _) => from.cast::<u64>().read(),
            (1, false) => from.read().into(),
            (1, true) => (from.cast::<i8>().read() as u32).into(),
            (_, false) => from.cast::<u16>().read().into(),
            (_, true) => (from.cast::<i16>().read() as u32).into(),
        }
    }
}

/// # Safety
/// As for [`load`], and the element may be written.
#[inline(always)]
unsafe fn store(to: *mut u8, dtype: DType, word: u64) {
    // SAFETY: each arm writes the type's size.
    unsafe {
        match dtype.size() {
            4 => to.cast::<u32>().write(word as u32),
            8 => to.cast::<u64>().write(word),
            1 => to.write(word as u8),
            _ => to.cast::<u16>().write(word as u16),
        }
    }
}
