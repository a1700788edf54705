//! Checks of what the stages promise each other. Executors trust a verified kernel with raw memory.

mod graph;
mod kernel;
mod program;

use std::iter::{repeat, repeat_n};

pub use kernel::Verified;

use crate::{Attention, DType, DynamicAxis, KeyTest, Lane, Layout, Type};

/// Says which rule a graph, kernel or program breaks.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

type Checked<T = ()> = Result<T, Invalid>;

/// No iteration space is larger, so index arithmetic cannot overflow.
const MAX_INDICES: usize = 1 << 56;

/// Planning a kernel may take time in the square of a layout's rank. At most 56 axes can be longer than 1.
const MAX_RANK: usize = 256;

fn require(holds: bool, rule: &str) -> Checked {
    if holds { Ok(()) } else { Err(Invalid(rule.into())) }
}

fn get<T>(items: &[T], index: usize) -> Checked<&T> {
    items.get(index).ok_or_else(|| Invalid(format!("{index} refers to nothing")))
}

fn within(place: impl std::fmt::Display, checked: Checked) -> Checked {
    checked.map_err(|Invalid(rule)| Invalid(format!("{place}: {rule}")))
}

/// The layout stays inside `len` elements, wherever its run-time axes take it.
fn in_bounds(layout: &Layout, dynamic: impl IntoIterator<Item = DynamicAxis> + Clone, len: usize) -> Checked {
    require(layout.shape.len() == layout.strides.len(), "a layout has one stride per axis")?;
    require(layout.rank() <= MAX_RANK, "a layout has too many axes")?;
    require(layout.len() <= MAX_INDICES, "a layout has too many indices")?;
    let strides = layout.strides.iter().map(|stride| stride.unsigned_abs());
    let mut strides = strides.chain(dynamic.clone().into_iter().map(|axis| axis.stride));
    require(strides.all(|stride| stride <= MAX_INDICES), "a stride is too large")?;
    let layout = layout.with_dynamic(dynamic);
    require(layout.rank() <= 2 * MAX_RANK, "a layout has too many run-time axes")?;
    require(layout.extent().is_some_and(|extent| extent.end <= len), "a layout leaves its operand")
}

fn can_contract(result: DType, operands: [Type; 2]) -> bool {
    let [a, b] = operands.map(|operand| operand.dtype);
    result.is_float() || (result.bits() == 32 && ([a, b] == [result; 2] || (a.fits_s16() && b.fits_s16())))
}

fn is_count(ty: Type) -> bool {
    ty.len == 1 && matches!(ty.dtype, DType::U32 | DType::U64)
}

fn verify_attention(attention: &Attention, operands: &[Type], result: Type) -> Checked {
    let is_f32_lane = |dtype: DType| dtype.lane() == Lane::F32;
    require(attention.layouts().count() == operands.len(), "attention has one layout per operand")?;
    let mask_operands = operands.len() - Attention::FIRST_MASK_OPERAND;
    require(mask_operands.max(attention.masks.len()) <= Attention::MAX_MASK_OPERANDS, "attention has too many masks")?;
    let rank = attention.query.rank();
    require(rank >= 2 && attention.layouts().all(|layout| layout.rank() == rank), "attention's ranks differ")?;
    let [queries, keys, depth, width] = attention.sizes();
    let matrices = [[queries, depth], [keys, depth], [keys, width]].into_iter().chain(repeat([queries, keys]));
    let tests = attention
        .masks
        .iter()
        .flat_map(|mask| mask.tests.iter().map(|&(test, _)| Some(test)).chain(repeat_n(None, mask.biases.len())));
    let tests = repeat_n(None, Attention::FIRST_MASK_OPERAND).chain(tests);
    for (((layout, operand), matrix), test) in attention.layouts().zip(operands).zip(matrices).zip(tests) {
        in_bounds(layout, [], operand.len)?;
        require(layout.shape[..] == [attention.batch(), &matrix].concat(), "attention's shapes differ")?;
        match test.map(KeyTest::is_limit) {
            None => require(is_f32_lane(operand.dtype), "attention computes in f32"),
            Some(false) => require(operand.dtype == DType::U8, "a mask's truths are u8"),
            Some(true) => {
                require(operand.dtype == DType::S32 && layout.strides[rank - 1] == 0, "a query's limit is one s32")
            }
        }?;
    }
    let terms = (attention.query.len() / depth).saturating_mul(keys).saturating_mul(depth.max(width));
    require(terms <= MAX_INDICES, "attention has too many indices")?;
    let len = (attention.query.len() / depth).checked_mul(width);
    require(is_f32_lane(result.dtype) && Some(result.len) == len, "attention's result has the wrong type")
}
