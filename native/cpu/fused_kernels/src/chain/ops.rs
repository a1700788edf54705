//! What each op of a chain does to a tile.
//!
//! A closure would lose the instruction set, which is why the ops are macro arguments.

use std::marker::PhantomData;

use fearless_simd::prelude::*;

use super::convention::{Convention, Cursor, Edge};
use super::narrow::{self, Bf16, ByteOperand};
use super::tile::{Operand, Width, load, store, store_inside, unrolled};
use super::{Code, Op, TILE_BYTES};
use crate::function::PACK;
use crate::math::{self, Pack};
use crate::registers::is_sse2;
use crate::scalar::Number;

pub trait Operation {
    const THEN: Then = Then::Next;

    /// # Safety
    /// The places that the cursor's op names hold the tile.
    unsafe fn apply<S: Simd, W: Width<S>, const N: usize>(simd: S, at: Cursor, tile: &mut [W::Unsigned; N]);
}

pub enum Then {
    Next,
    Pause,
    End,
}

/// The neighbour that an op does as well. A jump costs as much as a simple op.
#[derive(Clone, Copy, PartialEq)]
pub enum Joined {
    None,
    /// The load before it.
    Load,
    /// The end after it.
    End,
}

struct Loading<O>(PhantomData<O>);
struct Ending<O>(PhantomData<O>);

impl<O: Operation> Operation for Loading<O> {
    #[inline(always)]
    unsafe fn apply<S: Simd, W: Width<S>, const N: usize>(simd: S, at: Cursor, tile: &mut [W::Unsigned; N]) {
        // SAFETY: the loaded place is one that the op names, so it holds the tile too.
        unsafe {
            load(at.tile_at((*at.op).loaded), tile);
            O::apply::<S, W, N>(simd, at, tile)
        }
    }
}

impl<O: Operation> Operation for Ending<O> {
    const THEN: Then = Then::End;

    #[inline(always)]
    unsafe fn apply<S: Simd, W: Width<S>, const N: usize>(simd: S, at: Cursor, tile: &mut [W::Unsigned; N]) {
        // SAFETY: ending reads and writes nothing more than the op does.
        unsafe { O::apply::<S, W, N>(simd, at, tile) }
    }
}

/// The function for this op, if there is one that also does its neighbour.
pub fn handler<S: Convention, W: Width<S>, const N: usize>(op: Op, joined: Joined) -> Option<*const ()> {
    /// `$joins` is the one neighbour that it can take in.
    macro_rules! operation {
        ($then:ident, $joins:ident, [$($scalars:literal)*], |$simd:ident, $at:ident, $tile:ident| $body:expr) => {{
            struct This<const SCALARS: u8>;

            impl<const SCALARS: u8> Operation for This<SCALARS> {
                const THEN: Then = Then::$then;

                #[inline(always)]
                #[allow(unused_variables, unused_unsafe, reason = "each op uses its own part")]
                unsafe fn apply<S: Simd, W: Width<S>, const N: usize>($simd: S, $at: Cursor, $tile: &mut [W::Unsigned; N]) {
                    // SAFETY: each body touches only the places that its op names, and the buffer.
                    unsafe { $body }
                }
            }
            match (op.scalars, joined) {
                $(
                    ($scalars, Joined::None) => Some(S::handler::<W, This<$scalars>, N>()),
                    ($scalars, _) if joined == Joined::$joins => operation!(@$joins This<$scalars>),
                )*
                _ => None,
            }
        }};
        (@None $This:ty) => { None };
        (@Load $This:ty) => { if const { N > 2 } { Some(S::handler::<W, Loading<$This>, N>()) } else { None } };
        (@End $This:ty) => { Some(S::handler::<W, Ending<$This>, N>()) };
    }
    macro_rules! lanes {
        ($type:ident, $joins:ident, |$x:ident| $value:expr) => { lanes!($type, $joins, [0], $x => $value) };
        ($type:ident, $joins:ident, |$x:ident, $a:ident| $value:expr) => { lanes!($type, $joins, [0 1], $x $a 0 => $value) };
        ($type:ident, $joins:ident, |$x:ident, $a:ident, $b:ident| $value:expr) => {
            lanes!($type, $joins, [0 1 2 3], $x $a 0 $b 1 => $value)
        };
        ($type:ident, $joins:ident, $variants:tt, $x:ident $($name:ident $index:literal)* => $value:expr) => {
            operation!(Next, $joins, $variants, |simd, at, tile| {
                $(let $name = at.operand::<S, W>(simd, $index, SCALARS);)*
                unrolled!(k => {
                    let $x: W::$type = tile[k].bitcast();
                    $(let $name: W::$type = $name.get(k).bitcast();)*
                    tile[k] = $value.bitcast()
                })
            })
        };
    }
    macro_rules! function {
        ($name:ident) => {
            operation!(Next, None, [0], |simd, at, tile| {
                if const { is_sse2::<S>() } {
                    call::<S, W, N>(simd, at, tile, None)
                } else if const { N < PACK } {
                    function!($name, tile, N, 0)
                } else {
                    function!($name, tile, PACK, 0);
                    function!($name, tile, PACK, N - PACK)
                }
            })
        };
        ($name:ident, $tile:ident, $count:ident, $first:expr) => {{
            let mut pack = Pack::<S, W::Float, $count>::new([$tile[0].bitcast(); $count]);
            for k in 0..$count {
                pack.0[k] = $tile[$first + k].bitcast();
            }
            pack = math::$name(pack);
            for k in 0..$count {
                $tile[$first + k] = pack.0[k].bitcast();
            }
        }};
    }
    macro_rules! fold {
        ($type:ident, |$x:ident $(, $factor:ident)?| $term:expr, |$a:ident, $b:ident| $combined:expr) => {
            operation!(Next, End, [0], |simd, at, tile| {
                $(let $factor = at.operand::<S, W>(simd, 0, 0);)?
                let (target, identity) = (at.row_start(2).cast::<W::$type>(), W::Unsigned::splat(simd, at.word::<S, W>(3)));
                let mut terms = [identity; N];
                unrolled!(k => {
                    let $x: W::$type = tile[k].bitcast();
                    $(let $factor: W::$type = $factor.get(k).bitcast();)?
                    terms[k] = $term.bitcast()
                });
                if at.edge != Edge::default() {
                    let counts = at.edge.mask::<W::Unsigned, N>();
                    unrolled!(k => terms[k] = identity ^ ((terms[k] ^ identity) & counts.add(k).read_unaligned()));
                }
                // A tree: each vector from the second on joins the one that has its index without the highest bit.
                unrolled!(k => if k + 1 < N {
                    let (from, to) = (N - 1 - k, (N - 1 - k) - (N - k).next_power_of_two() / 2);
                    let ($a, $b): (W::$type, W::$type) = (terms[to].bitcast(), terms[from].bitcast());
                    terms[to] = $combined.bitcast();
                });
                let $a: W::$type = terms[0].bitcast();
                let $b = if at.column == 0 { identity.bitcast() } else { target.read() };
                target.write($combined)
            })
        };
    }
    macro_rules! total {
        ($type:ident, |$x:ident $(, $factor:ident)?| $term:expr) => {
            operation!(Next, End, [0], |simd, at, tile| {
                $(let $factor = at.operand::<S, W>(simd, 0, 0);)?
                let (totals, counts) = (at.tile::<W::$type>(2), at.edge.mask::<W::Unsigned, N>());
                macro_rules! each {
                    ($k:ident, $value:ident => $total:expr) => {
                        unrolled!($k => {
                            let $x: W::$type = tile[$k].bitcast();
                            $(let $factor: W::$type = $factor.get($k).bitcast();)?
                            let $value = $term;
                            totals.add($k).write_unaligned($total)
                        })
                    };
                }
                if at.edge.repeated > 0 {
                    // The first row replaces the totals, except those that the tile before has started.
                    let stale = W::Unsigned::splat(simd, Number::from_word(if at.row == 0 { !0 } else { 0 }));
                    each!(k, term => {
                        let (counts, total) = (counts.add(k).read_unaligned(), totals.add(k).read_unaligned().bitcast::<W::Unsigned>());
                        (term.bitcast::<W::Unsigned>() & counts).bitcast::<W::$type>() + (total & !(counts & stale)).bitcast::<W::$type>()
                    })
                } else if at.row == 0 {
                    each!(k, term => term)
                } else {
                    each!(k, term => term + totals.add(k).read_unaligned())
                }
            })
        };
    }
    /// Ops on floats, whose first operand is unsigned bytes.
    macro_rules! with_bytes {
        ($variants:tt, |$x:ident, $a:ident, $b:ident| $value:expr) => {
            operation!(Next, None, $variants, |simd, at, tile| {
                let (mut bytes, other) = (*tile, at.operand::<S, W>(simd, 1, SCALARS));
                narrow::load::<S, W, u8, N>(simd, at, &mut bytes);
                unrolled!(k => {
                    let ($x, $b): (W::Float, W::Float) = (tile[k].bitcast(), other.get(k).bitcast());
                    let $a = W::Float::float_from(bytes[k].bitcast::<W::Signed>());
                    tile[k] = $value.bitcast()
                })
            })
        };
    }
    /// Ops on unsigned halves, with operands of bytes, of halves, and a last that is a scalar.
    macro_rules! halves {
        ($variants:tt, |$x:ident; $($byte:ident $at:literal)*; $($half:ident $index:literal)*; $($scalar:ident $last:literal)?| $value:expr) => {
            operation!(Next, None, $variants, |simd, at, tile| {
                $(let $byte = ByteOperand::of(at, $at);)*
                $(let $half = at.operand::<S, W>(simd, $index, SCALARS);)*
                $(let $scalar = at.word::<S, W>($last).to_word() as u16;)?
                unrolled!(k => {
                    let $x: S::u16s = tile[k].bitcast();
                    $(let $byte = $byte.get(simd, k);)*
                    $(let $half: S::u16s = $half.get(k).bitcast();)*
                    tile[k] = $value.bitcast()
                })
            })
        };
    }
    use Code::*;
    match op.code {
        End => operation!(End, None, [0], |simd, at, tile| ()),
        Pause => operation!(Pause, None, [0], |simd, at, tile| store(tile, at.buffer.cast())),
        Resume => operation!(Next, None, [0], |simd, at, tile| load(at.buffer.cast(), tile)),
        Load => lanes!(Unsigned, None, |_x, a| a),
        Spill => operation!(Next, End, [0], |simd, at, tile| store(tile, at.tile(0))),
        Store => operation!(Next, End, [0], |simd, at, tile| store_inside::<S, W, N>(at, tile)),
        CallUnary => operation!(Next, None, [0], |simd, at, tile| call::<S, W, N>(simd, at, tile, None)),
        CallBinary => operation!(Next, None, [0 1], |simd, at, tile| {
            call::<S, W, N>(simd, at, tile, Some(at.operand::<S, W>(simd, 0, SCALARS)))
        }),
        ShiftLeft => operation!(Next, Load, [1], |simd, at, tile| {
            let (count, keep) = at.shift::<S, W>(simd, 0);
            unrolled!(k => tile[k] = (tile[k] << count) & keep)
        }),
        ShiftRightUnsigned => operation!(Next, Load, [1], |simd, at, tile| {
            let (count, keep) = at.shift::<S, W>(simd, 0);
            unrolled!(k => tile[k] = (tile[k] >> count) & keep)
        }),
        ShiftRightSigned => operation!(Next, Load, [1], |simd, at, tile| {
            let (count, _) = at.shift::<S, W>(simd, 0);
            unrolled!(k => tile[k] = (tile[k].bitcast::<W::Signed>() >> count).bitcast())
        }),
        Rotate => operation!(Next, None, [3], |simd, at, tile| rotate::<S, W, N, false>(simd, at, tile)),
        Mix => operation!(Next, None, [3], |simd, at, tile| rotate::<S, W, N, true>(simd, at, tile)),

        Exp => function!(exp),
        Log => function!(log),
        Tanh => function!(tanh),
        Erf => function!(erf),
        Sigmoid => function!(sigmoid),

        FoldSum => fold!(Float, |x| x, |a, b| a + b),
        FoldSquares => fold!(Float, |x| x * x, |a, b| a + b),
        FoldProducts => fold!(Float, |x, a| x * a, |a, b| a + b),
        FoldMin => fold!(Float, |x| x, |a, b| math::min(a, b)),
        FoldMax => fold!(Float, |x| x, |a, b| math::max(a, b)),
        FoldSumInteger => fold!(Unsigned, |x| x, |a, b| a + b),
        FoldMinSigned => fold!(Signed, |x| x, |a, b| a.min(b)),
        FoldMaxSigned => fold!(Signed, |x| x, |a, b| a.max(b)),
        FoldMinUnsigned => fold!(Unsigned, |x| x, |a, b| a.min(b)),
        FoldMaxUnsigned => fold!(Unsigned, |x| x, |a, b| a.max(b)),
        Total => total!(Float, |x| x),
        TotalSquares => total!(Float, |x| x * x),
        TotalProducts => total!(Float, |x, a| x * a),
        TotalInteger => total!(Unsigned, |x| x),

        Abs => lanes!(Float, Load, |x| x.abs()),
        Negate => lanes!(Float, None, |x| -x),
        Sign => {
            lanes!(Float, None, |x| x.abs().simd_gt(of::<S, _>(x, false)).select(of::<S, _>(x, true).copysign(x), x))
        }
        Square => lanes!(Float, Load, |x| x * x),
        Sqrt => lanes!(Float, None, |x| x.sqrt()),
        Rsqrt => lanes!(Float, None, |x| of::<S, _>(x, true) / x.sqrt()),
        Floor => lanes!(Float, None, |x| x.floor()),
        Ceil => lanes!(Float, None, |x| x.ceil()),
        Round => lanes!(Float, None, |x| x.round()),
        RoundToBf16 => lanes!(Float, None, |x| narrow::round_to_bf16::<S, W>(x)),
        RoundToF16 => lanes!(Float, None, |x| narrow::round_to_f16::<S, W>(x)),
        FromSigned => lanes!(Signed, Load, |x| W::Float::float_from(x)),
        FromUnsigned => lanes!(Unsigned, None, |x| W::Float::float_from(x)),
        ToSigned => lanes!(Float, None, |x| W::Signed::truncate_from_precise(x)),
        ToUnsigned => lanes!(Float, None, |x| W::Unsigned::truncate_from_precise(x)),
        Saturate => lanes!(Float, None, [1], x a 0 => saturate::<S, W>(x, a)),
        AbsInteger => lanes!(Signed, None, |x| x.abs()),
        NegateInteger => lanes!(Unsigned, None, |x| of::<S, _>(x, false) - x),
        Not => lanes!(Unsigned, None, |x| !x),
        CountOnes => lanes!(Unsigned, None, |x| x.count_ones()),

        Add => lanes!(Float, Load, |x, a| x + a),
        Subtract => lanes!(Float, Load, |x, a| x - a),
        SubtractFrom => lanes!(Float, Load, |x, a| a - x),
        Multiply => lanes!(Float, Load, |x, a| x * a),
        Divide => lanes!(Float, Load, |x, a| x / a),
        DivideInto => lanes!(Float, None, |x, a| a / x),
        Min => lanes!(Float, Load, |x, a| math::min(x, a)),
        Max => lanes!(Float, Load, |x, a| math::max(x, a)),
        AtMost => lanes!(Float, None, [1], x a 0 => math::at_most(x, a)),
        AtLeast => lanes!(Float, None, [1], x a 0 => math::at_least(x, a)),
        Relu => lanes!(Float, Load, [1], x a 0 => x.simd_le(a).select(of::<S, _>(x, false), x)),
        Equal => lanes!(Float, Load, |x, a| truth::<S, W::Unsigned>(x, x.simd_eq(a), true)),
        NotEqual => lanes!(Float, None, |x, a| truth::<S, W::Unsigned>(x, x.simd_eq(a), false)),
        Less => lanes!(Float, Load, |x, a| truth::<S, W::Unsigned>(x, x.simd_lt(a), true)),
        LessEqual => lanes!(Float, Load, |x, a| truth::<S, W::Unsigned>(x, x.simd_le(a), true)),
        Greater => lanes!(Float, Load, |x, a| truth::<S, W::Unsigned>(x, a.simd_lt(x), true)),
        GreaterEqual => lanes!(Float, Load, |x, a| truth::<S, W::Unsigned>(x, a.simd_le(x), true)),
        AddInteger => lanes!(Unsigned, Load, |x, a| x + a),
        SubtractInteger => lanes!(Unsigned, None, |x, a| x - a),
        SubtractIntegerFrom => lanes!(Unsigned, None, |x, a| a - x),
        MultiplyInteger => lanes!(Unsigned, None, |x, a| x * a),
        And => lanes!(Unsigned, Load, |x, a| x & a),
        Or => lanes!(Unsigned, None, |x, a| x | a),
        Xor => lanes!(Unsigned, None, |x, a| x ^ a),
        EqualInteger => lanes!(Unsigned, Load, |x, a| truth::<S, W::Unsigned>(x, x.simd_eq(a), true)),
        NotEqualInteger => lanes!(Unsigned, Load, |x, a| truth::<S, W::Unsigned>(x, x.simd_eq(a), false)),
        MinSigned => lanes!(Signed, None, |x, a| x.min(a)),
        MaxSigned => lanes!(Signed, None, |x, a| x.max(a)),
        LessSigned => lanes!(Signed, None, |x, a| truth::<S, W::Unsigned>(x, x.simd_lt(a), true)),
        LessEqualSigned => lanes!(Signed, None, |x, a| truth::<S, W::Unsigned>(x, x.simd_le(a), true)),
        GreaterSigned => lanes!(Signed, None, |x, a| truth::<S, W::Unsigned>(x, a.simd_lt(x), true)),
        GreaterEqualSigned => lanes!(Signed, None, |x, a| truth::<S, W::Unsigned>(x, a.simd_le(x), true)),
        MinUnsigned => lanes!(Unsigned, None, |x, a| x.min(a)),
        MaxUnsigned => lanes!(Unsigned, None, |x, a| x.max(a)),
        LessUnsigned => lanes!(Unsigned, None, |x, a| truth::<S, W::Unsigned>(x, x.simd_lt(a), true)),
        LessEqualUnsigned => lanes!(Unsigned, None, |x, a| truth::<S, W::Unsigned>(x, x.simd_le(a), true)),
        GreaterUnsigned => lanes!(Unsigned, None, |x, a| truth::<S, W::Unsigned>(x, a.simd_lt(x), true)),
        GreaterEqualUnsigned => lanes!(Unsigned, None, |x, a| truth::<S, W::Unsigned>(x, a.simd_le(x), true)),

        AddThenAdd => lanes!(Float, Load, |x, a, b| (x + a) + b),
        AddThenMultiply => lanes!(Float, None, |x, a, b| (x + a) * b),
        SubtractThenMultiply => lanes!(Float, Load, |x, a, b| (x - a) * b),
        MultiplyThenMultiply => lanes!(Float, Load, |x, a, b| (x * a) * b),
        MultiplyThenAddInteger => lanes!(Unsigned, None, |x, a, b| x * a + b),
        AtLeastThenAtMost => lanes!(Float, None, [3], x a 0 b 1 => math::at_most(math::at_least(x, a), b)),
        ReluThenAtMost => {
            lanes!(Float, None, [3], x a 0 b 1 => math::at_most(x.simd_le(a).select(of::<S, _>(x, false), x), b))
        }
        AddThenSaturate => lanes!(Float, None, [2 3], x a 0 b 1 => saturate::<S, W>(x + a, b)),
        MultiplyAdd => lanes!(Float, Load, |x, a, b| x * a + b),
        MultiplySubtract => lanes!(Float, None, |x, a, b| x * a - b),
        MultiplySubtractFrom => lanes!(Float, None, |x, a, b| b - x * a),
        AddProduct => lanes!(Float, None, |x, a, b| x + a * b),
        SubtractProduct => lanes!(Float, None, |x, a, b| x - a * b),
        SubtractFromProduct => lanes!(Float, None, |x, a, b| a * b - x),
        Select => lanes!(Unsigned, None, |x, a, b| x.simd_eq(of::<S, _>(x, false)).select(b, a)),
        KeepIf => lanes!(Unsigned, None, |x, a, b| a.simd_eq(of::<S, _>(x, false)).select(b, x)),
        ReplaceIf => lanes!(Unsigned, None, |x, a, b| a.simd_eq(of::<S, _>(x, false)).select(x, b)),

        // No chain of 64-bit lanes has the others, so they get no code.
        _ if const { size_of::<W>() == 8 } => None,
        LoadUnsignedBytes => operation!(Next, None, [0], |simd, at, tile| narrow::load::<S, W, u8, N>(simd, at, tile)),
        LoadSignedBytes => operation!(Next, None, [0], |simd, at, tile| narrow::load::<S, W, i8, N>(simd, at, tile)),
        LoadUnsignedHalves => {
            operation!(Next, None, [0], |simd, at, tile| narrow::load::<S, W, u16, N>(simd, at, tile))
        }
        LoadSignedHalves => operation!(Next, None, [0], |simd, at, tile| narrow::load::<S, W, i16, N>(simd, at, tile)),
        LoadBf16 => operation!(Next, None, [0], |simd, at, tile| narrow::load::<S, W, Bf16, N>(simd, at, tile)),
        LoadBytesAsFloats => operation!(Next, None, [0], |simd, at, tile| {
            narrow::load::<S, W, u8, N>(simd, at, tile);
            unrolled!(k => tile[k] = W::Float::float_from(tile[k].bitcast::<W::Signed>()).bitcast())
        }),
        AddScaledBytes => with_bytes!([2], |x, a, b| x + a * b),
        InterpolateToBytes => with_bytes!([0 2], |x, a, b| x + (a - x) * b),
        InterpolateTo => lanes!(Float, None, |x, a, b| x + (a - x) * b),
        InterpolateFrom => lanes!(Float, None, |x, a, b| a + (x - a) * b),
        StoreBytes => operation!(Next, End, [0], |simd, at, tile| narrow::store::<S, W, u8, N>(simd, at, tile)),
        StoreBf16 => operation!(Next, End, [0], |simd, at, tile| narrow::store::<S, W, Bf16, N>(simd, at, tile)),

        StoreHalves => operation!(Next, End, [0], |simd, at, tile| narrow::store_halves::<S, W, u16, N>(at, tile)),
        StoreHalvesAsBytes => {
            operation!(Next, End, [0], |simd, at, tile| narrow::store_halves::<S, W, u8, N>(at, tile))
        }
        LoadBytesAsHalves => halves!([0], |_x; a 0;;| a),
        LoadThenAddBytes => halves!([0], |_x; a 0 b 1;;| a + b),
        LoadThenScaleBytes => halves!([2], |_x; a 0;; b 1| a * b),
        AddBytes => halves!([0], |x; a 0;;| x + a),
        SubtractBytes => halves!([0], |x; a 0;;| x - a),
        AddThenAddBytes => halves!([0], |x; a 0 b 1;;| x + a + b),
        AddScaledSumOfBytes => halves!([4], |x; a 0 b 1;; c 2| x + (a + b) * c),
        AddScaledSumOfHalves => halves!([4], |x;; a 0 b 1; c 2| x + (a + b) * c),
        ShiftRightSignedHalves => halves!([1], |x;;; a 0| x.bitcast::<S::i16s>() >> u32::from(a % 16)),
        ShiftRightUnsignedHalves => halves!([1], |x;;; a 0| x >> u32::from(a % 16)),
        AddThenShiftHalves => halves!([2 3], |x;; a 0; b 1| (x + a) >> u32::from(b % 16)),
        AddTwiceThenShiftHalves => halves!([4 5 6 7], |x;; a 0 b 1; c 2| (x + a + b) >> u32::from(c % 16)),
        AbsHalves => lanes!(Half, None, |x| x.abs()),
        AddHalves => lanes!(Half, Load, |x, a| x + a),
        SubtractHalves => lanes!(Half, None, |x, a| x - a),
        SubtractHalvesFrom => lanes!(Half, None, |x, a| a - x),
        MultiplyHalves => lanes!(Half, Load, |x, a| x * a),
        MinHalves => lanes!(Half, None, |x, a| x.min(a)),
        MaxHalves => lanes!(Half, None, |x, a| x.max(a)),
        EqualHalves => lanes!(Half, None, |x, a| truth::<S, W::Half>(x, x.simd_eq(a), true)),
        NotEqualHalves => lanes!(Half, None, |x, a| truth::<S, W::Half>(x, x.simd_eq(a), false)),
        LessHalves => lanes!(Half, None, |x, a| truth::<S, W::Half>(x, x.simd_lt(a), true)),
        LessEqualHalves => lanes!(Half, None, |x, a| truth::<S, W::Half>(x, a.simd_lt(x), false)),
        GreaterHalves => lanes!(Half, None, |x, a| truth::<S, W::Half>(x, a.simd_lt(x), true)),
        GreaterEqualHalves => lanes!(Half, None, |x, a| truth::<S, W::Half>(x, x.simd_lt(a), false)),
        AddThenAddHalves => lanes!(Half, None, |x, a, b| x + a + b),
        MultiplyThenAddHalves => lanes!(Half, Load, |x, a, b| x * a + b),
        SelectHalves => lanes!(Half, None, |x, a, b| x.simd_eq(of::<S, _>(x, false)).select(b, a)),
        KeepHalvesIf => lanes!(Half, None, |x, a, b| a.simd_eq(of::<S, _>(x, false)).select(b, x)),
        ReplaceHalvesIf => lanes!(Half, None, |x, a, b| a.simd_eq(of::<S, _>(x, false)).select(x, b)),
    }
}

/// [`Code::Saturate`]. The processor's own minimum and conversion are exact in the lanes that are kept.
#[inline(always)]
fn saturate<S: Simd, W: Width<S>>(x: W::Float, most: W::Float) -> W::Unsigned {
    let zero = of::<S, _>(x, false);
    let truncated = W::Signed::truncate_from(x.min(most)).bitcast::<W::Unsigned>();
    x.simd_gt(zero).select(truncated, zero.bitcast())
}

/// Zeros or ones, in the type of a vector at hand.
#[inline(always)]
fn of<S: Simd, V: SimdBase<S>>(like: V, value: bool) -> V {
    V::splat(like.token(), value.into())
}

/// 1 where the mask is as `wanted`, and otherwise 0.
#[inline(always)]
fn truth<S: Simd, V: SimdBase<S>>(like: impl SimdBase<S>, mask: V::Mask, wanted: bool) -> V {
    mask.select(V::splat(like.token(), wanted.into()), V::splat(like.token(), (!wanted).into()))
}

#[inline(always)]
unsafe fn call<S: Simd, W: Width<S>, const N: usize>(
    simd: S,
    at: Cursor,
    tile: &mut [W::Unsigned; N],
    other: Option<Operand<W::Unsigned>>,
) {
    // SAFETY: the buffer holds three tiles, and the op is a call.
    unsafe {
        let (function, is_exchanged) = (*at.op).call.unwrap_unchecked();
        let (mut x, mut y, result) = (at.buffer, at.buffer, at.buffer.add(2 * TILE_BYTES));
        store(tile, x.cast());
        if let Some(other) = other {
            let copy = at.buffer.add(TILE_BYTES);
            unrolled!(k => copy.cast::<W::Unsigned>().add(k).write_unaligned(other.get(k)));
            *(if is_exchanged { &mut x } else { &mut y }) = copy;
        }
        function.call(simd, x, y, result, (size_of_val(tile) - at.edge.missing as usize) / size_of::<W>());
        load(result.cast(), tile);
    }
}

/// [`Code::Rotate`], or with `MIXES` [`Code::Mix`].
#[inline(always)]
unsafe fn rotate<S: Simd, W: Width<S>, const N: usize, const MIXES: bool>(
    simd: S,
    at: Cursor,
    tile: &mut [W::Unsigned; N],
) {
    // SAFETY: the counts are scalars, and a mix names two more places that hold the tile.
    unsafe {
        let (terms, sums) = (at.tile::<W::Unsigned>(2), at.tile::<W::Unsigned>(3));
        macro_rules! each {
            ($x:ident => $rotated:expr) => {
                unrolled!(k => {
                    let $x = tile[k];
                    tile[k] = $rotated;
                    if MIXES {
                        let sum = $x + terms.add(k).read_unaligned();
                        sums.add(k).write_unaligned(sum);
                        tile[k] ^= sum;
                    }
                })
            };
        }
        let (left, right) = (at.word::<S, W>(0).to_word(), at.word::<S, W>(1).to_word());
        if (left | right) < 8 * size_of::<W>() as u64 {
            each!(x => (x << left as u32) | (x >> right as u32))
        } else {
            std::hint::cold_path();
            let ((left, keep_left), (right, keep_right)) = (at.shift::<S, W>(simd, 0), at.shift::<S, W>(simd, 1));
            each!(x => ((x << left) & keep_left) | ((x >> right) & keep_right))
        }
    }
}
