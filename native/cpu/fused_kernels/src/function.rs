//! The ops that are too long to sit in the chain interpreter's loop, as calls on a tile in memory.

use excubecl_host::dispatch;
use excubecl_ir::{Binary, Lane, Unary};
use fearless_simd::Level;
use fearless_simd::prelude::*;

use crate::math::{self, Float, Pack, Real, each};
use crate::registers::{is_sse2, separately};
use crate::scalar::{Number, with_lane};

/// Functions take this many vectors at a time. More would not fit AVX2's sixteen registers.
pub const PACK: usize = 4;
/// The bytes in a pack of the widest vectors.
pub const PACK_BYTES: usize = PACK * 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    Unary(Unary, Lane),
    Binary(Binary, Lane),
}

/// Three runs that do not overlap, each with room for `len` elements rounded up to a pack.
struct Arguments {
    x: *const u8,
    y: *const u8,
    result: *mut u8,
    len: usize,
}

impl Function {
    /// Whether it has a vector form whose last bits the scalar library would not match.
    #[inline(always)]
    pub fn is_approximated(self) -> bool {
        use Unary::*;
        match self {
            Function::Unary(Abs | Negate | Sign | Ceil | Floor | Round | Sqrt | Rsqrt, _) => false,
            Function::Unary(_, lane) | Function::Binary(Binary::Pow | Binary::Atan2, lane) => lane.is_float(),
            Function::Binary(..) => false,
        }
    }

    pub fn of_scalars(self, level: Level, x: u64, y: u64) -> u64 {
        let mut runs = [[0; PACK_BYTES / 8]; 3];
        (runs[0][0], runs[1][0]) = (x, y);
        let [x, y, result] = runs.each_mut().map(|run| run.as_mut_ptr().cast::<u8>());
        // SAFETY: each run is a whole pack.
        dispatch!(level, simd => unsafe { self.call(simd, x, y, result, 1) });
        runs[2][0]
    }

    /// # Safety
    /// The arguments are as [`Arguments`] says. They come one by one so that they travel in registers.
    #[inline(never)]
    pub unsafe fn call<S: Simd>(self, simd: S, x: *const u8, y: *const u8, result: *mut u8, len: usize) {
        // A copy would load two fields at once, and wait for every store of the tile before theirs.
        let arguments = &Arguments { x, y, result, len };
        let (Function::Unary(_, lane) | Function::Binary(_, lane)) = self;
        // Without a fused multiply-add the formulas are long, and one vector at a time keeps them small.
        let is_sse2 = const { is_sse2::<S>() };
        // SAFETY: each arm reads the runs as the function's own lane.
        unsafe {
            match (self, lane) {
                (Function::Binary(Binary::Pow, _), Lane::F32) if square::<S, f32>(simd, 2.0, arguments) => {}
                (Function::Binary(Binary::Pow, _), Lane::F64) if square::<S, f64>(simd, 2.0, arguments) => {}
                (Function::Binary(Binary::Pow, _), Lane::F32) => single_pow(simd, arguments),
                (_, Lane::F32) if is_sse2 => self.call_float::<S, S::f32s, 1>(simd, arguments),
                (_, Lane::F64) if is_sse2 => self.call_float::<S, S::f64s, 1>(simd, arguments),
                (_, Lane::F32) => self.call_float::<S, S::f32s, PACK>(simd, arguments),
                (_, Lane::F64) => self.call_float::<S, S::f64s, PACK>(simd, arguments),
                (Function::Binary(op @ (Binary::Divide | Binary::Remainder), _), Lane::S32 | Lane::U32) => {
                    if !divide_small::<S, f32>(simd, op, arguments) {
                        divide(simd, op, lane, arguments)
                    }
                }
                (Function::Binary(op @ (Binary::Divide | Binary::Remainder), _), _)
                    if divide_small::<S, f64>(simd, op, arguments) => {}
                _ => with_lane!(lane, T => self.call_integer::<S, T>(simd, arguments)),
            }
        }
    }

    #[inline(always)]
    unsafe fn call_float<S, V, const K: usize>(self, simd: S, arguments: &Arguments)
    where
        S: Simd,
        V: SimdFloat<S, Element: Float + Number>,
    {
        let Arguments { x, y, result, len } = *arguments;
        macro_rules! packs {
            ($count:tt $coverage:ident $function:ident($($operand:ident),*)) => {
                separately(simd, #[inline(always)] move || { let mut is_complete = true;
                    for at in 0..len.div_ceil($count * V::LEN) {
                        let value = math::$function($($operand.cast::<Pack<S, V, $count>>().add(at).read_unaligned()),*);
                        result.cast::<Pack<S, V, $count>>().add(at).write_unaligned(value);
                        is_complete &= packs!($coverage value);
                    }
                    if !is_complete {
                        self.one_by_one::<V::Element>(&Arguments { x, y, result, len }, true);
                    }
                })
            };
            (total $value:ident) => { true };
            (partial $value:ident) => { Pack::<S, V, K>::all($value.equals($value)) };
        }
        // SAFETY: the runs are rounded up to a pack, and a pack of floats is valid for any bits.
        unsafe {
            match self {
                // Chains do these five in registers, except with SSE2, so here they mostly get one scalar.
                Function::Unary(Unary::Exp, _) => packs!(1 total exp(x)),
                Function::Unary(Unary::Log, _) => packs!(1 total log(x)),
                Function::Unary(Unary::Sigmoid, _) => packs!(1 total sigmoid(x)),
                Function::Unary(Unary::Tanh, _) => packs!(1 total tanh(x)),
                Function::Unary(Unary::Erf, _) => packs!(1 total erf(x)),

                Function::Unary(Unary::Expm1, _) => packs!(K total expm1(x)),
                Function::Unary(Unary::Log1p, _) => packs!(K total log1p(x)),
                Function::Unary(Unary::Erfc, _) => packs!(K total erfc(x)),
                Function::Unary(Unary::ErfInv, _) => packs!(K total erf_inv(x)),
                Function::Unary(Unary::Asin, _) => packs!(K total asin(x)),
                Function::Unary(Unary::Acos, _) => packs!(K total acos(x)),
                Function::Unary(Unary::Atan, _) => packs!(K total atan(x)),
                Function::Unary(Unary::Atanh, _) => packs!(K total atanh(x)),
                Function::Unary(Unary::Cbrt, _) => packs!(K partial cbrt(x)),
                Function::Unary(Unary::Sin, _) => packs!(K partial sin(x)),
                Function::Unary(Unary::Cos, _) => packs!(K partial cos(x)),
                Function::Unary(Unary::Tan, _) => packs!(K partial tan(x)),
                Function::Unary(Unary::Sinh, _) => packs!(K partial sinh(x)),
                Function::Unary(Unary::Cosh, _) => packs!(K partial cosh(x)),
                Function::Unary(Unary::Asinh, _) => packs!(K partial asinh(x)),
                Function::Unary(Unary::Acosh, _) => packs!(K partial acosh(x)),
                Function::Binary(Binary::Atan2, _) => packs!(K partial atan2(x, y)),
                Function::Binary(Binary::Remainder, _) => packs!(K partial remainder(x, y)),
                _ => self.one_by_one::<V::Element>(arguments, false),
            }
        }
    }

    /// Gives the ops that can be vectorised loops of their own.
    #[inline(always)]
    unsafe fn call_integer<S: Simd, T: Number>(self, simd: S, arguments: &Arguments) {
        // SAFETY: each run has room for `len` elements of the lane, and `map` stops there.
        simd.vectorize(
            #[inline(always)]
            || unsafe {
                match self {
                    Function::Unary(Unary::Sign, _) => arguments.map(|x: T, _| x.unary(Unary::Sign)),
                    Function::Unary(Unary::CountLeadingZeros, _) => {
                        arguments.map(|x: T, _| x.unary(Unary::CountLeadingZeros))
                    }
                    Function::Binary(Binary::LeftShift, _) => arguments.map(|x: T, y| x.binary(Binary::LeftShift, y)),
                    Function::Binary(Binary::RightShift, _) => arguments.map(|x: T, y| x.binary(Binary::RightShift, y)),
                    _ => self.one_by_one::<T>(arguments, false),
                }
            },
        )
    }

    #[inline(never)]
    unsafe fn one_by_one<T: Number>(self, arguments: &Arguments, only_nans: bool) {
        let (x, y, result) = (arguments.x.cast::<T>(), arguments.y.cast::<T>(), arguments.result.cast::<T>());
        for at in 0..arguments.len {
            // SAFETY: `at` is below `len`, and the result overlaps neither operand.
            unsafe {
                let result = &mut *result.add(at);
                match self {
                    _ if only_nans && (*result).partial_cmp(result).is_some() => {}
                    Function::Unary(op, _) => *result = (*x.add(at)).unary(op),
                    Function::Binary(op, _) => *result = (*x.add(at)).binary(op, *y.add(at)),
                }
            }
        }
    }
}

impl Arguments {
    #[inline(always)]
    unsafe fn map<T: Copy>(&self, op: impl Fn(T, T) -> T) {
        let Arguments { x, y, result, len } = *self;
        for at in 0..len {
            // SAFETY: `at` is below `len`, and the result overlaps neither operand.
            unsafe { *result.cast::<T>().add(at) = op(*x.cast::<T>().add(at), *y.cast::<T>().add(at)) }
        }
    }
}

/// Gives false unless every power is `two`. An eager op has its power as an operand, where no rule can see it.
unsafe fn square<S: Simd, T: Number>(simd: S, two: T, arguments: &Arguments) -> bool {
    separately(
        simd,
        #[inline(always)]
        // SAFETY: each run has room for `len` elements of the lane.
        move || unsafe {
            let powers = std::slice::from_raw_parts(arguments.y.cast::<T>(), arguments.len);
            let squares = powers.iter().fold(true, |all, &power| all & (power == two));
            if squares {
                arguments.map(|x: T, _| x.binary(Binary::Multiply, x));
            }
            squares
        },
    )
}

unsafe fn single_pow<S: Simd>(simd: S, &Arguments { x, y, result, len }: &Arguments) {
    const K: usize = PACK;
    type Singles<S> = [<S as Simd>::f32s; K / 2];
    // SAFETY: the runs are rounded up to a pack, which holds whole pairs of vectors.
    separately(
        simd,
        #[inline(always)]
        || unsafe {
            for at in 0..len.div_ceil(K * S::f64s::LEN) {
                let (x, y) =
                    (x.cast::<Singles<S>>().add(at).read_unaligned(), y.cast::<Singles<S>>().add(at).read_unaligned());
                let base = Pack::<S, _, K>::new(each!(k => <[S::f64s; 2]>::from(x[k / 2].widen())[k % 2]));
                let power = Pack::new(each!(k => <[S::f64s; 2]>::from(y[k / 2].widen())[k % 2]));
                let [a, b, c, d] = math::pow(base, power).0;
                result.cast::<Singles<S>>().add(at).write_unaligned([a.narrow(b), c.narrow(d)]);
            }
        },
    )
}

/// No vector unit divides integers, but the f64 quotient of 32-bit ones truncates to the right answer.
unsafe fn divide<S: Simd>(simd: S, op: Binary, lane: Lane, arguments: &Arguments) {
    #[inline(always)]
    unsafe fn run<T: Number + Into<f64>>(op: Binary, arguments: &Arguments) {
        const ROUNDER: f64 = (3u64 << 51) as f64;
        let quotient = |x: T, y: T| {
            let whole = ((x.into() / y.into()).trunc() + ROUNDER).to_bits();
            T::from_word(if y == T::default() { !0 } else { whole })
        };
        // SAFETY: each run has room for `len` elements of the lane, which is `T`.
        unsafe {
            match op {
                Binary::Divide => arguments.map(quotient),
                _ => arguments.map(|x: T, y| x.binary(Binary::Subtract, quotient(x, y).binary(Binary::Multiply, y))),
            }
        }
    }
    // SAFETY: each arm reads the runs as their own lane.
    separately(
        simd,
        #[inline(always)]
        || unsafe { if lane == Lane::S32 { run::<i32>(op, arguments) } else { run::<u32>(op, arguments) } },
    )
}

/// As [`divide`], in floats of the integers' own width. Gives false unless all are positive and fit the mantissa, as
/// pixels, indices and times do.
unsafe fn divide_small<S: Simd, F: Float + Number>(simd: S, op: Binary, arguments: &Arguments) -> bool {
    use Binary::{Add, Divide, Multiply, Subtract};
    // SAFETY: each run has room for `len` elements of the lane, which are read as floats only for their bits.
    separately(
        simd,
        #[inline(always)]
        move || unsafe {
            let [x, y] =
                [arguments.x, arguments.y].map(|run| std::slice::from_raw_parts(run.cast::<F::Word>(), arguments.len));
            let one = F::Word::from_word(1);
            let or = |a: F::Word, b| a.binary(Binary::BitwiseOr, b);
            let bits = x.iter().zip(y).fold(one, |bits, (&x, &y)| or(or(bits, x), or(y, y.binary(Subtract, one))));
            let fits = bits.to_word() >> F::MANTISSA_BITS == 0;
            // A float whose low bits are an integer that has been added to it.
            let carrier = F::rounded((1u64 << F::MANTISSA_BITS) as f64);
            let float = |integer: F| F::from_word(integer.to_word() | carrier.to_word()).binary(Subtract, carrier);
            if fits {
                arguments.map(|x: F, y| {
                    let quotient = float(x).binary(Divide, float(y)).unary(Unary::Floor);
                    let remainder = float(x).binary(Subtract, quotient.binary(Multiply, float(y)));
                    let result = if op == Divide { quotient } else { remainder };
                    F::from_word(result.binary(Add, carrier).to_word() ^ carrier.to_word())
                });
            }
            fits
        },
    )
}
