//! Chains: runs of elementwise ops of the form `accumulator = op(accumulator, operands)`.
//!
//! The accumulator is a *tile* of eight vectors that stays in registers from op to op, so decoding an op
//! costs less than doing it. A chain handles one width, 16, 32 or 64 bits, whatever the lanes' types.
//!
//! The last tile of a row overlaps the one before, so a chain never writes where it reads. A row that is
//! shorter than its tile is read up to [`overread`] elements past its end, but only the row is written.

mod convention;
mod narrow;
mod ops;
mod run;
mod tile;

use std::sync::OnceLock;

pub use narrow::{round_to_bf16, round_to_f16};
pub use run::Pass;

use crate::function::Function;

/// Vectors in a tile. Eight leave AVX2 as many registers again for operands.
const TILE: usize = 8;
/// Vectors in the tile for tiny kernels and short tails.
const SHORT_TILE: usize = 2;
/// The bytes in the widest vector, and in a tile of those.
pub const VECTOR_BYTES: usize = 64;
pub const TILE_BYTES: usize = TILE * VECTOR_BYTES;
/// The tiles that a chain needs for calls and tails.
pub const BUFFER_BYTES: usize = 3 * TILE_BYTES;

/// Where a value's rows are.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub start: *mut u8,
    /// In bytes.
    pub row_stride: isize,
    /// All ones, or 0 for a temporary that holds just the current tile.
    pub column_mask: usize,
}

#[derive(Debug)]
pub struct Chain {
    /// The bytes in a lane.
    pub width: u8,
    /// Starts with a [`Code::Load`], and ends with [`Code::End`].
    pub ops: Vec<Op>,
    /// For each width of vector, the ops on short tiles and on long ones.
    pub linked: [[OnceLock<Box<[Linked]>>; 2]; 3],
    /// The nodes whose places it writes.
    pub results: Vec<usize>,
    /// As it runs, it prefetches the plan's streams.
    pub fetches: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Op {
    pub code: Code,
    /// 1 if the first operand is a scalar, plus 2 if the second is.
    pub scalars: u8,
    /// Indices of places.
    pub operands: [u32; 4],
    pub call: Call,
}

/// A function, and whether its arguments are exchanged.
pub type Call = Option<(Function, bool)>;

/// An op with the function that does it. Places are offsets in bytes.
#[derive(Debug)]
pub struct Linked {
    code: *const (),
    operands: [u32; 4],
    /// The place that it loads first, if it does.
    loaded: u32,
    call: Call,
}

// SAFETY: the pointer is to code.
unsafe impl Send for Linked {}
// SAFETY: the code never changes.
unsafe impl Sync for Linked {}

impl Op {
    pub fn new(code: Code, place: usize) -> Op {
        Op { code, scalars: 0, operands: [place as u32, 0, 0, 0], call: None }
    }
}

/// In the comments, `x` is the accumulator, and `a` and `b` are the operands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Code {
    End,
    /// Returns to the loop over tiles, leaving `x` in the buffer for `Resume`.
    Pause,
    Resume,
    Load,
    Store,
    /// Stores a whole tile, even past the end of the row.
    Spill,
    /// Loads and stores of narrow elements. A store leaves `x` alone.
    LoadUnsignedBytes,
    LoadSignedBytes,
    LoadUnsignedHalves,
    LoadSignedHalves,
    LoadBf16,
    /// `LoadUnsignedBytes`, then `FromSigned`.
    LoadBytesAsFloats,
    StoreBytes,
    StoreBf16,
    /// `call(x)`
    CallUnary,
    /// `call(x, a)`
    CallBinary,

    /// The commonest functions are done in registers. They have a `call` too, for SSE2.
    Exp,
    Log,
    Tanh,
    Erf,
    Sigmoid,

    Abs,
    Negate,
    Sign,
    Square,
    Sqrt,
    Rsqrt,
    Floor,
    Ceil,
    Round,
    RoundToBf16,
    RoundToF16,
    FromSigned,
    FromUnsigned,
    ToSigned,
    ToUnsigned,
    /// `ToSigned` of `x` held between 0 and `a`, a scalar that fits. A NaN gives 0.
    Saturate,
    AbsInteger,
    NegateInteger,
    Not,
    CountOnes,

    Add,
    Subtract,
    SubtractFrom,
    Multiply,
    Divide,
    DivideInto,
    Min,
    Max,
    /// `Min` and `Max` with a constant that is neither a NaN nor a zero, and `Max` with +0.
    AtMost,
    AtLeast,
    Relu,
    Equal,
    NotEqual,
    Less,
    LessEqual,
    Greater,
    GreaterEqual,

    AddInteger,
    SubtractInteger,
    SubtractIntegerFrom,
    MultiplyInteger,
    And,
    Or,
    Xor,
    EqualInteger,
    NotEqualInteger,
    MinSigned,
    MaxSigned,
    LessSigned,
    LessEqualSigned,
    GreaterSigned,
    GreaterEqualSigned,
    MinUnsigned,
    MaxUnsigned,
    LessUnsigned,
    LessEqualUnsigned,
    GreaterUnsigned,
    GreaterEqualUnsigned,

    /// Shift counts are scalars.
    ShiftLeft,
    ShiftRightSigned,
    ShiftRightUnsigned,
    /// `x << a | x >> b`
    Rotate,
    /// One round of an add-rotate-xor cipher: `d = x + c`, then `(x << a | x >> b) ^ d`.
    Mix,

    /// Each combines the tile into the one vector that place `c` has for the row, and leaves `x` alone.
    /// `d` is the identity.
    FoldSum,
    FoldSquares,
    /// Of `x a`.
    FoldProducts,
    FoldMin,
    FoldMax,
    FoldSumInteger,
    FoldMinSigned,
    FoldMaxSigned,
    FoldMinUnsigned,
    FoldMaxUnsigned,
    /// Each adds the tile to the one row that place `c` has, and leaves `x` alone.
    Total,
    TotalSquares,
    /// Of `x a`.
    TotalProducts,
    TotalInteger,

    /// Two common ops for the price of one jump, each rounded as it is alone: `(x + a) + b`, and so on.
    AddThenAdd,
    AddThenMultiply,
    SubtractThenMultiply,
    MultiplyThenMultiply,
    MultiplyThenAddInteger,
    AtLeastThenAtMost,
    ReluThenAtMost,
    AddThenSaturate,
    /// `x a + b`
    MultiplyAdd,
    /// `x a - b`
    MultiplySubtract,
    /// `b - x a`
    MultiplySubtractFrom,
    /// `x + a b`
    AddProduct,
    /// `x - a b`
    SubtractProduct,
    /// `x + a b`, where `a` is unsigned bytes and `b` a scalar.
    AddScaledBytes,
    /// In f32: `x + (a - x) b`, the same where `a` is unsigned bytes, and `a + (x - a) b`.
    InterpolateTo,
    InterpolateToBytes,
    InterpolateFrom,
    /// `a b - x`
    SubtractFromProduct,
    /// `if x { a } else { b }`
    Select,
    /// `if a { x } else { b }`
    KeepIf,
    /// `if a { b } else { x }`
    ReplaceIf,

    /// Ops on 16-bit lanes, which are ordered as signed. A scalar has its value in both halves of its word, so loads,
    /// spills and bitwise ops are those of 32-bit lanes.
    LoadBytesAsHalves,
    StoreHalvesAsBytes,
    StoreHalves,
    AbsHalves,
    AddHalves,
    SubtractHalves,
    SubtractHalvesFrom,
    MultiplyHalves,
    MinHalves,
    MaxHalves,
    ShiftRightSignedHalves,
    ShiftRightUnsignedHalves,
    EqualHalves,
    NotEqualHalves,
    LessHalves,
    LessEqualHalves,
    GreaterHalves,
    GreaterEqualHalves,
    SelectHalves,
    KeepHalvesIf,
    ReplaceHalvesIf,
    AddThenAddHalves,
    MultiplyThenAddHalves,
    /// `(x + a) >> b` and `(x + a + b) >> c`, unsigned.
    AddThenShiftHalves,
    AddTwiceThenShiftHalves,
    /// `x + (a + b) c`, where `c` is a scalar.
    AddScaledSumOfHalves,
    /// The operands of these are unsigned bytes, but for a scale, which is a scalar.
    AddBytes,
    SubtractBytes,
    AddThenAddBytes,
    LoadThenAddBytes,
    LoadThenScaleBytes,
    AddScaledSumOfBytes,
}

/// How many elements a chain reads past a row of `len`, with `lanes` in a vector.
#[inline(always)]
pub fn overread(len: usize, lanes: usize) -> usize {
    (if len <= SHORT_TILE * lanes { SHORT_TILE } else { TILE } * lanes).saturating_sub(len)
}

/// Whether so much of the work on rows of `len` would be wasted that copying them together is quicker.
pub fn wastes_tiles(len: usize, lanes: usize) -> bool {
    len < 6 * lanes || (len > TILE * lanes && len < 10 * lanes)
}
