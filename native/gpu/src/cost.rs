//! Roughly how long a device takes over a kernel, counted in multiply-adds. It only has to bound a submission.

use excubecl_ir::{Attention, Body, Fused, Kernel, Routine, Type};

use crate::shader::THREADS;
use crate::shader::matrix::TILE;

/// GPUs do several multiply-adds in the time that they move a byte.
const BYTE: u64 = 4;
/// An instruction may be a whole function, and comes with index arithmetic.
const INSTRUCTION: u64 = 8;

pub fn of_moving(bytes: usize) -> u64 {
    BYTE.saturating_mul(bytes as u64)
}

pub fn of(kernel: &Kernel) -> u64 {
    let moving = |types: &[Type]| of_moving(types.iter().map(|ty| ty.size()).fold(0, usize::saturating_add));
    let (reading, writing) = (moving(&kernel.inputs), moving(&kernel.outputs));
    let passes = |len: usize| u64::from(len.max(2).ilog2());
    match &kernel.body {
        // A gather or an update touches little of its largest operand, so operands' sizes say nothing here.
        Body::Fused(fused) => of_fused(fused),
        Body::Product(product) | Body::QuantizedProduct(product, _) => {
            // Integers take no tiles, so each term loads both its factors.
            let term = if product.lane.is_float() { 1 } else { 2 * (INSTRUCTION + of_moving(product.lane.size())) };
            let terms = term.saturating_mul(product.lhs.len() as u64);
            terms.saturating_add(reading).saturating_add(of_fused(&product.epilogue))
        }
        Body::Attention(attention) => of_attention(attention).saturating_add(reading),
        Body::BiasedAttention(attention) => of_attention(&attention.upgraded()).saturating_add(reading),
        // If floats collide, each thread looks at all those of its workgroup.
        Body::Routine(Routine::Scatter(scatter)) if scatter.add && kernel.outputs[0].dtype.is_float() => {
            (THREADS as u64 * INSTRUCTION).saturating_mul((scatter.count * scatter.slice.len()) as u64)
        }
        Body::Routine(Routine::Scatter(_)) => reading.saturating_mul(INSTRUCTION),
        Body::Routine(Routine::Sort { axis, .. }) => reading.saturating_mul(2 * passes(axis.len)),
        Body::Routine(Routine::Fft { len, .. } | Routine::RealFft { len, .. }) => {
            reading.saturating_mul(2 * passes(*len))
        }
        Body::Routine(_) => reading.saturating_add(writing),
    }
}

fn of_fused(fused: &Fused) -> u64 {
    let accesses = fused.loads().count() + fused.stores.len();
    let each = INSTRUCTION * fused.instructions.len() as u64 + of_moving(4 * accesses);
    each.saturating_mul(fused.element_count() as u64)
}

/// Each tile of the result's columns works out the scores again.
fn of_attention(attention: &Attention) -> u64 {
    let [queries, _, _, width] = attention.sizes();
    let scoring = attention.key.len().saturating_mul(width.div_ceil(TILE));
    (queries as u64).saturating_mul(scoring.saturating_add(attention.value.len()) as u64)
}
