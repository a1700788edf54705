//! Contractions and attention on the CPU.
//!
//! Matrix products, convolutions and attention share one micro-kernel (`tile`), which reads its left operand
//! through offset tables and its right one as panels. `operand` finds or makes those forms for any layout and
//! type. The order of every sum follows from the shapes and the instruction set alone, never from the number of
//! threads or from whether an operand is copied. Nothing is kept from one run to the next.

mod ahead;
mod attention;
mod axes;
mod dots;
mod finish;
mod gather;
mod operand;
mod packed;
mod pairs;
mod product;
mod quantized;
#[cfg(target_arch = "x86_64")]
mod rounded;
mod stored;
mod stream;
mod tasks;
mod terms;
mod tile;
mod vector;
mod winograd;
mod workspace;

pub use attention::AttentionPlan;
pub use product::ProductPlan;
pub use quantized::QuantizedPlan;
pub use tile::{Lines, MAX_TERMS, Panels, Sums, multiply};
pub use vector::{Real, Vector, Widths, load, opaque, store};
