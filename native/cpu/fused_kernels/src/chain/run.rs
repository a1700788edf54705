//! The chain interpreter's inner loop.
//!
//! Nothing in it may call a function while the accumulator is live, or the compiler keeps the accumulator
//! in memory. Closures would also lose the instruction set, which is why the ops are macro arguments.

use excubecl_host::{CACHE_LINE, dispatch, prefetch};
use fearless_simd::Level;
use fearless_simd::prelude::*;

use super::{Chain, Code, Place, SHORT_TILE, TILE, TILE_BYTES};
use crate::function::PACK;
use crate::math::{self, Float, Pack};
use crate::registers::{hold, is_sse2, separately};
use crate::scalar::Number;

/// The vector types of one width.
trait Width<S: Simd> {
    type Mask: SimdMask<S> + Select<Self::Float> + Select<Self::Unsigned>;
    type Float: SimdFloat<S, Element: Float, Mask = Self::Mask, ByteVector = S::u8s>
        + SimdCvtFloat<Self::Signed>
        + SimdCvtFloat<Self::Unsigned>;
    type Signed: SimdInt<S, Mask = Self::Mask, ByteVector = S::u8s> + SimdCvtTruncate<Self::Float>;
    type Unsigned: SimdInt<S, Element: Number, Mask = Self::Mask, ByteVector = S::u8s> + SimdCvtTruncate<Self::Float>;
}

impl<S: Simd> Width<S> for u32 {
    type Mask = S::mask32s;
    type Float = S::f32s;
    type Signed = S::i32s;
    type Unsigned = S::u32s;
}

impl<S: Simd> Width<S> for u64 {
    type Mask = S::mask64s;
    type Float = S::f64s;
    type Signed = S::i64s;
    type Unsigned = S::u64s;
}

/// An opcode as a constant that a pattern can name.
struct Opcode<const CODE: u32, const SCALARS: u32>;

impl<const CODE: u32, const SCALARS: u32> Opcode<CODE, SCALARS> {
    const VALUE: u32 = CODE * 4 + SCALARS;
}

#[derive(Clone, Copy)]
struct Pass<'a> {
    chain: &'a Chain,
    places: *const Place,
    buffer: *mut u8,
    rows: usize,
    ahead: &'a [*const u8],
}

impl Chain {
    /// As it goes, it prefetches as many bytes as it covers from each address `ahead`.
    ///
    /// # Safety
    /// Each place that the ops name holds `rows` rows of `columns` elements, and allows the overread.
    /// `buffer` has [`super::BUFFER_BYTES`].
    #[inline]
    pub unsafe fn run(
        &self,
        level: Level,
        places: *const Place,
        buffer: *mut u8,
        rows: usize,
        columns: usize,
        ahead: &[*const u8],
    ) {
        let pass = Pass { chain: self, places, buffer, rows, ahead };
        // SAFETY: the caller vouches for the places.
        dispatch!(level, simd => unsafe {
            if self.is_wide { pass.split::<_, u64>(simd, columns) } else { pass.split::<_, u32>(simd, columns) }
        })
    }
}

impl Pass<'_> {
    #[inline(always)]
    unsafe fn split<S: Simd, W: Width<S>>(self, simd: S, columns: usize) {
        let (long, short) = (size_of::<[S::u8s; TILE]>(), size_of::<[S::u8s; SHORT_TILE]>());
        let end = columns * size_of::<W>();
        let tiled = match end % long {
            _ if const { is_sse2::<S>() } => 0,
            rest if rest <= short => end - rest,
            _ => end,
        };
        // SAFETY: the caller vouches for the places.
        unsafe {
            if const { !is_sse2::<S>() } && tiled > 0 {
                separately(
                    simd,
                    #[inline(always)]
                    || self.tiles::<S, W, TILE>(simd, 0, tiled),
                );
            }
            if tiled < end {
                separately(
                    simd,
                    #[inline(always)]
                    || self.tiles::<S, W, SHORT_TILE>(simd, tiled, end),
                );
            }
        }
    }

    /// Covers the bytes from `start` to `end` of each row.
    #[inline(always)]
    unsafe fn tiles<S: Simd, W: Width<S>, const N: usize>(self, simd: S, start: usize, end: usize) {
        let step = size_of::<[S::u8s; N]>();
        let (last, len) = (end.saturating_sub(step), end.min(step) / size_of::<W>());
        for row in 0..self.rows as isize {
            let mut column = start;
            while column < end {
                for stream in self.ahead {
                    for line in 0..step / CACHE_LINE {
                        prefetch(stream.wrapping_add(row as usize * end + column + line * CACHE_LINE));
                    }
                }
                // SAFETY: the caller vouches for the places.
                unsafe { self.tile::<S, W, N>(simd, row, column.min(last), len) };
                column += step;
            }
        }
    }

    /// Runs the ops on the tile that starts `column` bytes into a row, and has `len` elements inside it.
    #[inline(always)]
    unsafe fn tile<S: Simd, W: Width<S>, const N: usize>(self, simd: S, row: isize, column: usize, len: usize) {
        type Word<S, W> = <<W as Width<S>>::Unsigned as SimdBase<S>>::Element;
        let zero = W::Unsigned::splat(simd, false.into());
        let one = W::Unsigned::splat(simd, true.into());
        let float_zero: W::Float = zero.bitcast();
        let float_one = W::Float::splat(simd, true.into());
        let width = 8 * size_of::<W>() as u64;
        let mut tile = [zero; N];
        let mut op = self.chain.ops.as_ptr();

        macro_rules! address {
            ($operand:expr) => {{
                let place = &*self.places.add((*op).operands[$operand] as usize);
                place.start.offset(row * place.row_stride).add(column & place.column_mask).cast::<W::Unsigned>()
            }};
        }
        macro_rules! word {
            ($operand:expr) => {{
                let place = &*self.places.add((*op).operands[$operand] as usize);
                place.start.offset(row * place.row_stride).cast::<Word<S, W>>().read()
            }};
        }
        macro_rules! operand {
            (vector $operand:expr) => {
                Vectors(address!($operand))
            };
            (scalar $operand:expr) => {
                Splat(W::Unsigned::splat(simd, word!($operand)))
            };
        }
        // One loop that the compiler chose not to unroll would put the accumulator in memory for every op.
        macro_rules! unrolled {
            ($k:ident => $body:block) => {
                unrolled!($k => $body 0 1 2 3 4 5 6 7)
            };
            ($k:ident => $body:block $($at:literal)*) => {{
                const { assert!(N <= 8) };
                $(if const { $at < N } {
                    let $k = $at;
                    $body
                })*
            }};
        }
        macro_rules! apply {
            ($type:ident, $x:ident $(, $name:ident = $operand:expr)* => $value:expr) => {{
                $(let $name = $operand;)*
                unrolled!(k => {
                    let $x: W::$type = tile[k].bitcast();
                    $(let $name: W::$type = $name.get(k).bitcast();)*
                    tile[k] = $value.bitcast();
                })
            }};
        }
        macro_rules! store {
            ($target:expr) => {{
                let target = $target.cast::<W::Unsigned>();
                for k in 0..N {
                    target.add(k).write_unaligned(tile[k]);
                }
            }};
        }
        macro_rules! call {
            ($x:expr, $y:expr) => {{
                store!(self.buffer);
                let result = self.buffer.add(2 * TILE_BYTES);
                let function = self.chain.functions.get_unchecked((*op).operands[2] as usize);
                function.call(simd, $x, $y, result, len);
                apply!(Unsigned, _x, a = Vectors(result.cast::<W::Unsigned>()) => a)
            }};
        }
        macro_rules! function {
            ($name:ident) => {
                if const { is_sse2::<S>() } {
                    call!(self.buffer, self.buffer)
                } else if const { N < PACK } {
                    function!($name, N, 0)
                } else {
                    function!($name, PACK, 0);
                    function!($name, PACK, N - PACK)
                }
            };
            ($name:ident, $count:ident, $first:expr) => {{
                let mut pack = Pack::<S, _, $count>::new([float_zero; $count]);
                for k in 0..$count {
                    pack.0[k] = tile[$first + k].bitcast();
                }
                pack = math::$name(pack);
                for k in 0..$count {
                    tile[$first + k] = pack.0[k].bitcast();
                }
            }};
        }
        // A store is nearly always followed by a load or the end, and a test is quicker than a jump.
        macro_rules! take_shortcut {
            ($next:expr) => {{
                let next = $next;
                op = next;
                if (*next).opcode == Code::End as u32 * 4 {
                    return;
                } else if (*next).opcode == Code::Load as u32 * 4 {
                    apply!(Unsigned, _x, a = operand!(vector 0) => a);
                    op = next.add(1);
                }
            }};
        }
        macro_rules! call_binary {
            ($operand:expr) => {{
                let (operand, other) = ($operand, self.buffer.add(TILE_BYTES));
                for k in 0..N {
                    other.cast::<W::Unsigned>().add(k).write_unaligned(operand.get(k));
                }
                let (x, y) = if (*op).operands[3] == 0 { (self.buffer, other) } else { (other, self.buffer) };
                call!(x, y)
            }};
        }
        // The counts and masks that make a shift by the width or more give 0.
        macro_rules! shift {
            ($operand:expr) => {{
                let count = word!($operand).to_word();
                (count.min(width - 1) as u32, if count < width { !zero } else { zero })
            }};
        }
        macro_rules! rotate {
            ($rotated:ident, $k:ident => $body:expr) => {{
                let (left, right) = (word!(0).to_word(), word!(1).to_word());
                if (left | right) < width {
                    for $k in 0..N {
                        let $rotated = (tile[$k] << left as u32) | (tile[$k] >> right as u32);
                        $body
                    }
                } else {
                    std::hint::cold_path();
                    let ((left, keep_left), (right, keep_right)) = (shift!(0), shift!(1));
                    for $k in 0..N {
                        let $rotated = ((tile[$k] << left) & keep_left) | ((tile[$k] >> right) & keep_right);
                        $body
                    }
                }
            }};
        }
        macro_rules! step {
            (
                |$x:ident, $a:ident, $b:ident|
                special { $($special:ident $scalars:literal => $action:expr,)* }
                unary { $($unary:ident: $unary_type:ident => $unary_value:expr,)* }
                binary { $($binary:ident: $binary_type:ident => $binary_value:expr,)* }
                ternary { $($ternary:ident: $ternary_type:ident => $ternary_value:expr,)* }
            ) => {
                match (*op).opcode {
                    $(Opcode::<{ Code::$special as u32 }, $scalars>::VALUE => $action,)*
                    $(Opcode::<{ Code::$unary as u32 }, 0>::VALUE => apply!($unary_type, $x => $unary_value),)*
                    $(
                        Opcode::<{ Code::$binary as u32 }, 0>::VALUE =>
                            apply!($binary_type, $x, $a = operand!(vector 0) => $binary_value),
                        Opcode::<{ Code::$binary as u32 }, 1>::VALUE =>
                            apply!($binary_type, $x, $a = operand!(scalar 0) => $binary_value),
                    )*
                    $(
                        Opcode::<{ Code::$ternary as u32 }, 0>::VALUE =>
                            apply!($ternary_type, $x, $a = operand!(vector 0), $b = operand!(vector 1) => $ternary_value),
                        Opcode::<{ Code::$ternary as u32 }, 1>::VALUE =>
                            apply!($ternary_type, $x, $a = operand!(scalar 0), $b = operand!(vector 1) => $ternary_value),
                        Opcode::<{ Code::$ternary as u32 }, 2>::VALUE =>
                            apply!($ternary_type, $x, $a = operand!(vector 0), $b = operand!(scalar 1) => $ternary_value),
                        Opcode::<{ Code::$ternary as u32 }, 3>::VALUE =>
                            apply!($ternary_type, $x, $a = operand!(scalar 0), $b = operand!(scalar 1) => $ternary_value),
                    )*
                    _ => std::hint::unreachable_unchecked(),
                }
            };
        }

        // SAFETY: as below.
        unsafe { take_shortcut!(op) };
        loop {
            // SAFETY: `emit` makes only these opcodes and ends with `End`. The caller vouches for the places.
            unsafe {
                hold(&mut tile);
                step! {
                    |x, a, b|
                    special {
                        End 0 => return,
                        Load 0 => apply!(Unsigned, _x, a = operand!(vector 0) => a),
                        Load 1 => apply!(Unsigned, _x, a = operand!(scalar 0) => a),
                        Spill 0 => {
                            store!(address!(0));
                            take_shortcut!(op.add(1));
                            continue;
                        },
                        Store 0 => {
                            if len == N * W::Float::LEN {
                                store!(address!(0));
                            } else {
                                store!(self.buffer);
                                copy_short::<W::Unsigned, Word<S, W>>(self.buffer, address!(0).cast(), len);
                            }
                            take_shortcut!(op.add(1));
                            continue;
                        },
                        Exp 0 => function!(exp),
                        Log 0 => function!(log),
                        Tanh 0 => function!(tanh),
                        Erf 0 => function!(erf),
                        Sigmoid 0 => function!(sigmoid),
                        CallUnary 0 => call!(self.buffer, self.buffer),
                        CallBinary 0 => call_binary!(operand!(vector 0)),
                        CallBinary 1 => call_binary!(operand!(scalar 0)),
                        ShiftLeft 1 => {
                            let (count, keep) = shift!(0);
                            apply!(Unsigned, x => (x << count) & keep)
                        },
                        ShiftRightUnsigned 1 => {
                            let (count, keep) = shift!(0);
                            apply!(Unsigned, x => (x >> count) & keep)
                        },
                        ShiftRightSigned 1 => {
                            let (count, _) = shift!(0);
                            apply!(Signed, x => x >> count)
                        },
                        Rotate 3 => rotate!(rotated, k => tile[k] = rotated),
                        Mix 3 => {
                            let (term, sums) = (operand!(vector 2), address!(3));
                            rotate!(rotated, k => {
                                let sum = tile[k] + term.get(k);
                                sums.add(k).write_unaligned(sum);
                                tile[k] = rotated ^ sum;
                            })
                        },
                    }
                    unary {
                        Abs: Float => x.abs(),
                        Negate: Float => -x,
                        Sign: Float => x.abs().simd_gt(float_zero).select(float_one.copysign(x), x),
                        Square: Float => x * x,
                        Sqrt: Float => x.sqrt(),
                        Rsqrt: Float => float_one / x.sqrt(),
                        Floor: Float => x.floor(),
                        Ceil: Float => x.ceil(),
                        Round: Float => x.round(),
                        FromSigned: Signed => W::Float::float_from(x),
                        FromUnsigned: Unsigned => W::Float::float_from(x),
                        ToSigned: Float => W::Signed::truncate_from_precise(x),
                        ToUnsigned: Float => W::Unsigned::truncate_from_precise(x),
                        AbsInteger: Signed => x.abs(),
                        NegateInteger: Unsigned => zero - x,
                        Not: Unsigned => !x,
                    }
                    binary {
                        Add: Float => x + a,
                        Subtract: Float => x - a,
                        SubtractFrom: Float => a - x,
                        Multiply: Float => x * a,
                        Divide: Float => x / a,
                        DivideInto: Float => a / x,
                        Min: Float => math::min(x, a),
                        MinSwapped: Float => math::min(a, x),
                        Max: Float => math::max(x, a),
                        MaxSwapped: Float => math::max(a, x),
                        Equal: Float => x.simd_eq(a).select(one, zero),
                        NotEqual: Float => x.simd_eq(a).select(zero, one),
                        Less: Float => x.simd_lt(a).select(one, zero),
                        LessEqual: Float => x.simd_le(a).select(one, zero),
                        Greater: Float => a.simd_lt(x).select(one, zero),
                        GreaterEqual: Float => a.simd_le(x).select(one, zero),
                        AddInteger: Unsigned => x + a,
                        SubtractInteger: Unsigned => x - a,
                        SubtractIntegerFrom: Unsigned => a - x,
                        MultiplyInteger: Unsigned => x * a,
                        And: Unsigned => x & a,
                        Or: Unsigned => x | a,
                        Xor: Unsigned => x ^ a,
                        EqualInteger: Unsigned => x.simd_eq(a).select(one, zero),
                        NotEqualInteger: Unsigned => x.simd_eq(a).select(zero, one),
                        MinSigned: Signed => x.min(a),
                        MaxSigned: Signed => x.max(a),
                        LessSigned: Signed => x.simd_lt(a).select(one, zero),
                        LessEqualSigned: Signed => x.simd_le(a).select(one, zero),
                        GreaterSigned: Signed => a.simd_lt(x).select(one, zero),
                        GreaterEqualSigned: Signed => a.simd_le(x).select(one, zero),
                        MinUnsigned: Unsigned => x.min(a),
                        MaxUnsigned: Unsigned => x.max(a),
                        LessUnsigned: Unsigned => x.simd_lt(a).select(one, zero),
                        LessEqualUnsigned: Unsigned => x.simd_le(a).select(one, zero),
                        GreaterUnsigned: Unsigned => a.simd_lt(x).select(one, zero),
                        GreaterEqualUnsigned: Unsigned => a.simd_le(x).select(one, zero),
                    }
                    ternary {
                        AddThenAdd: Float => (x + a) + b,
                        AddThenMultiply: Float => (x + a) * b,
                        SubtractThenMultiply: Float => (x - a) * b,
                        MultiplyThenMultiply: Float => (x * a) * b,
                        MultiplyAdd: Float => x.mul_add(a, b),
                        MultiplySubtract: Float => x.mul_sub(a, b),
                        MultiplySubtractFrom: Float => (-x).mul_add(a, b),
                        AddProduct: Float => a.mul_add(b, x),
                        SubtractProduct: Float => (-a).mul_add(b, x),
                        SubtractFromProduct: Float => a.mul_sub(b, x),
                        Select: Unsigned => x.simd_eq(zero).select(b, a),
                        KeepIf: Unsigned => a.simd_eq(zero).select(b, x),
                        ReplaceIf: Unsigned => a.simd_eq(zero).select(x, b),
                    }
                }
                op = op.add(1);
            }
        }
    }
}

struct Vectors<V>(*mut V);
struct Splat<V>(V);

impl<V> Vectors<V> {
    #[inline(always)]
    unsafe fn get(&self, index: usize) -> V {
        // SAFETY: the caller vouches for the tile.
        unsafe { self.0.add(index).read_unaligned() }
    }
}

impl<V: Copy> Splat<V> {
    #[inline(always)]
    fn get(&self, _: usize) -> V {
        self.0
    }
}

/// Copies from an aligned buffer. The reads are volatile so that the loops do not become calls.
#[inline(always)]
unsafe fn copy_short<Vector, Word>(buffer: *const u8, target: *mut u8, len: usize) {
    // Otherwise every tile, whole or not, would pay for setting up these loops.
    let bytes = std::hint::black_box(len) * size_of::<Word>();
    let vectors = bytes / size_of::<Vector>();
    // SAFETY: both hold `bytes` bytes, a whole number of words.
    unsafe {
        for at in 0..vectors {
            target.cast::<Vector>().add(at).write_unaligned(buffer.cast::<Vector>().add(at).read_volatile());
        }
        for at in vectors * size_of::<Vector>() / size_of::<Word>()..bytes / size_of::<Word>() {
            target.cast::<Word>().add(at).write(buffer.cast::<Word>().add(at).read_volatile());
        }
    }
}
