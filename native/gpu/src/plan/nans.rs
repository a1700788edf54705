//! The NaNs of f32 arithmetic, worked out from the operands' bits, for a device whose own cannot be trusted.

use excubecl_ir::{Binary, Lane};

use crate::shader::Value;

const MAGNITUDE: usize = 0x7fff_ffff;
const INFINITY: usize = 0x7f80_0000;
const NAN: usize = 0x7fc0_0000;

/// `result`, or a NaN where `a op b` is one. Every other op sees to its own NaNs.
pub fn mended<'a>(result: Value<'a>, op: Binary, a: Value<'a>, b: Value<'a>) -> Value<'a> {
    let [a, b] = [a, b].map(|value| value.bitcast(Lane::U32));
    let [is_zero, is_infinite] = [0, INFINITY].map(|bits| [a, b].map(|value| (value & MAGNITUDE).equals(bits)));
    let are_infinite = is_infinite[0] & is_infinite[1];
    let is_invalid = match op {
        Binary::Add => are_infinite & !a.equals(b),
        Binary::Subtract => are_infinite & a.equals(b),
        Binary::Multiply => (is_zero[0] & is_infinite[1]) | (is_infinite[0] & is_zero[1]),
        Binary::Divide => are_infinite | (is_zero[0] & is_zero[1]),
        _ => return result,
    };
    let are_numbers = (a & MAGNITUDE).less(INFINITY + 1) & (b & MAGNITUDE).less(INFINITY + 1);
    (are_numbers & !is_invalid).select(result.bitcast(Lane::U32), NAN).bitcast(Lane::F32)
}
