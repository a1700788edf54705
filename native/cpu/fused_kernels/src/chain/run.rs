//! The chain interpreter's inner loop.
//!
//! Nothing in it may call a function while the accumulator is live, or the compiler keeps the accumulator
//! in memory. Closures would also lose the instruction set, which is why the ops are macro arguments.

use std::ops::Range;

use excubecl_host::dispatch;
use fearless_simd::Level;
use fearless_simd::prelude::*;

use super::{Chain, Code, Place, SHORT_TILE, TILE, TILE_BYTES, tiled_len};
use crate::function::{Arguments, separately};
use crate::scalar::Number;

/// The vector types of one width.
trait Width<S: Simd> {
    type Mask: SimdMask<S> + Select<Self::Float> + Select<Self::Unsigned>;
    type Float: SimdFloat<S, Mask = Self::Mask, ByteVector = S::u8s>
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
}

impl Chain {
    /// # Safety
    /// Each place that the ops name holds `rows` rows of `columns` elements, and allows the overread.
    /// `buffer` has [`super::BUFFER_BYTES`].
    #[inline]
    pub unsafe fn run(&self, level: Level, places: *const Place, buffer: *mut u8, rows: usize, columns: usize) {
        let pass = Pass { chain: self, places, buffer, rows };
        // SAFETY: the caller vouches for the places.
        dispatch!(level, simd => unsafe {
            if self.is_wide { pass.split::<_, u64>(simd, columns) } else { pass.split::<_, u32>(simd, columns) }
        })
    }
}

impl Pass<'_> {
    #[inline(always)]
    unsafe fn split<S: Simd, W: Width<S>>(self, simd: S, columns: usize) {
        // Processors without AVX2 are too rare to be worth a second copy of the loop.
        let has_long_tiles = const { !cfg!(target_arch = "x86_64") || size_of::<S::u8s>() > 16 };
        let tiled = if has_long_tiles { tiled_len(columns, W::Float::LEN) * size_of::<W>() } else { 0 };
        let end = columns * size_of::<W>();
        // SAFETY: the caller vouches for the places.
        unsafe {
            if has_long_tiles && tiled > 0 {
                separately(
                    simd,
                    #[inline(always)]
                    || self.tiles::<S, W, TILE>(simd, 0..tiled),
                );
            }
            if tiled < end {
                separately(
                    simd,
                    #[inline(always)]
                    || self.tiles::<S, W, SHORT_TILE>(simd, tiled..end),
                );
            }
        }
    }

    #[inline(always)]
    unsafe fn tiles<S: Simd, W: Width<S>, const N: usize>(self, simd: S, bytes: Range<usize>) {
        for row in 0..self.rows as isize {
            let mut column = bytes.start;
            while column < bytes.end {
                // SAFETY: the caller vouches for the places.
                unsafe { self.tile::<S, W, N>(simd, row, column, bytes.end) };
                column += size_of::<[S::u8s; N]>();
            }
        }
    }

    /// Runs the ops on the tile that starts `column` bytes into a row of `end` bytes.
    #[inline(always)]
    unsafe fn tile<S: Simd, W: Width<S>, const N: usize>(self, simd: S, row: isize, column: usize, end: usize) {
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
        macro_rules! apply {
            ($type:ident, $x:ident $(, $name:ident = $operand:expr)* => $value:expr) => {{
                $(let $name = $operand;)*
                for _k in 0..N {
                    let $x: W::$type = tile[_k].bitcast();
                    $(let $name: W::$type = $name.get(_k).bitcast();)*
                    tile[_k] = $value.bitcast();
                }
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
                let len = ((end - column) / size_of::<W>()).min(N * W::Float::LEN);
                let function = self.chain.functions.get_unchecked((*op).operands[2] as usize);
                function.call(simd, &Arguments { x: $x, y: $y, result, len });
                apply!(Unsigned, _x, a = Vectors(result.cast::<W::Unsigned>()) => a)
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

        loop {
            // SAFETY: `emit` makes only these opcodes and ends with `End`. The caller vouches for the places.
            unsafe {
                hold_in_registers(&mut tile);
                step! {
                    |x, a, b|
                    special {
                        End 0 => return,
                        Load 0 => apply!(Unsigned, _x, a = operand!(vector 0) => a),
                        Load 1 => apply!(Unsigned, _x, a = operand!(scalar 0) => a),
                        Spill 0 => store!(address!(0)),
                        Store 0 => {
                            if end - column >= size_of_val(&tile) {
                                store!(address!(0));
                            } else {
                                store!(self.buffer);
                                copy_tail::<W::Unsigned, Word<S, W>>(self.buffer, address!(0).cast(), end - column);
                            }
                        },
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
                        Min: Float => crate::math::min(x, a),
                        MinSwapped: Float => crate::math::min(a, x),
                        Max: Float => crate::math::max(x, a),
                        MaxSwapped: Float => crate::math::max(a, x),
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

/// Emits nothing. Without it, AVX2's shortage of registers in a few ops puts part of the accumulator in memory
/// for all of them, and each op takes 10 ns instead of 2.
#[inline(always)]
unsafe fn hold_in_registers<V, const N: usize>(_tile: &mut [V; N]) {
    #[cfg(target_arch = "x86_64")]
    if size_of::<V>() == 32 {
        use std::arch::x86_64::__m256i;

        #[inline]
        #[target_feature(enable = "avx2")]
        fn hold(mut vector: __m256i) -> __m256i {
            // SAFETY: there is no instruction.
            unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) vector, options(nomem, nostack, preserves_flags)) };
            vector
        }
        for vector in _tile {
            let vector = std::ptr::from_mut(vector).cast::<__m256i>();
            // SAFETY: only AVX2 has vectors of this size.
            unsafe { *vector = hold(*vector) };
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
unsafe fn copy_tail<Vector, Word>(buffer: *const u8, target: *mut u8, bytes: usize) {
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
