//! A kernel's instructions, in the finer pieces that the interpreter runs.
//!
//! A node's value is untyped: so many bytes for each element. Ops carry the lane that they read them as.

use excubecl_ir::{Binary, Compare, DType, Lane, Reduction, Strides, Unary};
use smallvec::SmallVec;

/// The index of a node.
pub type Id = usize;

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub operands: SmallVec<[Id; 3]>,
    /// Bytes in an element of its value.
    pub size: usize,
    pub domain: Domain,
    /// It is computed for the plan's halo too: the further columns that [`Op::Shifted`] reads.
    pub has_halo: bool,
}

impl Node {
    /// The bytes in a lane of the chain that it would run in.
    pub fn width(&self) -> usize {
        if matches!(self.op, Op::Half(_)) { 2 } else { self.size.max(4) }
    }
}

/// What a value varies with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Domain {
    Uniform,
    /// Only the space's kept axes.
    Kept,
    Element,
}

/// A layout on the axes of the space, in elements of an operand.
#[derive(Clone, Debug)]
pub struct View {
    pub operand: usize,
    pub offset: usize,
    pub strides: Strides,
}

#[derive(Clone, Debug)]
pub enum Op {
    Constant(u64),
    /// Elements as they are stored. An operand, if there is one, is a uniform offset.
    Load(View),
    /// From the offsets that its operand gives. The view walks along each row if those are one per row, and else may
    /// walk along the last axis. A second operand adds an offset for each row.
    Gather(View),
    /// Of its first operand. A second is a uniform offset.
    Store(View),
    Product,
    Position(View),
    /// Repeats a value for each element.
    Expand,
    /// Its operand's value, so many columns on.
    Shifted(usize),
    Cast(Cast),
    Reduce(Reduction, Lane),

    Unary(Unary, Lane),
    Binary(Binary, Lane),
    /// Gives 0 or 1 in the operands' width.
    Compare(Compare, Lane),
    /// The predicate has the width of the choices.
    Select,
    /// Between a float and an integer of one width.
    Convert(Lane, Lane),
    /// A float to the signed integer of its width, held between 0 and the second operand, a constant that fits.
    Saturate,
    /// An f32 to the nearest f16 or bf16, which stays an f32.
    RoundTo(DType),
    /// `± a b ± c`, with at most one minus. The product is rounded, as it would be alone.
    MultiplyAdd {
        negates_product: bool,
        negates_term: bool,
    },
    /// `a + b c` in f32, where `b` is unsigned bytes and `c` is uniform.
    AddScaledBytes,
    /// `a + (b - a) c` in f32, where `b` may be unsigned bytes.
    Interpolate {
        to_bytes: bool,
    },
    /// A [`Cast`] as a chain reads or writes memory, for the commonest narrow types.
    Resize(Cast),
    /// `a << b | a >> c`, for uniform counts.
    Rotate,
    /// Combines its first operand into one vector for each row, or in a vertical reduction into one row, for a
    /// `Reduce` to finish. The second is the identity.
    Fold(Reduction, Lane),
    Half(Half),
}

/// An op on 16-bit lanes. A uniform operand has its value in both halves of a 32-bit word.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Half {
    FromBytes,
    ToBytes,
    /// The second operand of these two is unsigned bytes.
    AddBytes,
    SubtractBytes,
    /// `a + (b + c) d`, a step of a symmetric filter. `b` and `c` vary with each element, and `d` is uniform.
    AddScaledSum {
        of_bytes: bool,
    },
    Abs,
    /// Not a shift. Like `Compare`, it orders lanes as signed.
    Binary(Binary),
    ShiftRight {
        is_signed: bool,
    },
    Compare(Compare),
    Select,
}

/// A change of size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cast {
    Widen(DType),
    Narrow(DType),
    Lanes(Lane, Lane),
}

impl Op {
    /// Whether it runs inside a chain, not as a step of its own.
    pub fn is_chained(&self) -> bool {
        use Op::*;
        !matches!(
            self,
            Constant(_)
                | Load(_)
                | Gather(_)
                | Store(_)
                | Product
                | Position(_)
                | Expand
                | Shifted(_)
                | Cast(_)
                | Reduce(..)
        )
    }
}

pub fn unsigned(size: usize) -> Lane {
    if size == 8 { Lane::U64 } else { Lane::U32 }
}
