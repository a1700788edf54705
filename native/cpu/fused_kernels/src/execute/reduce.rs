//! Reduces a chunk along its rows or down its columns.
//!
//! Rows are read in whole vectors, and so past their ends, except when reducing along rows of a vector or more.

use excubecl_host::dispatch;
use excubecl_ir::{Lane, Reduction};
use fearless_simd::Level;
use fearless_simd::prelude::*;

use crate::math;
use crate::registers::{is_sse2, separately};
use crate::scalar::Number;

/// A row's running sums start afresh after this many vectors, which bounds their rounding error.
const BLOCK: usize = 256;

#[derive(Clone, Copy)]
pub struct Terms {
    pub start: *const u8,
    /// In bytes.
    pub row_stride: isize,
    pub rows: usize,
    pub columns: usize,
    /// One total for each column, not one for each row.
    pub is_vertical: bool,
}

/// How the lanes of `V` combine.
trait Combine<S: Simd, V: SimdBase<S>> {
    const OP: Reduction;
    fn vectors(a: V, b: V) -> V;
    fn across(vector: V) -> V::Element;
}

trait Floats<S: Simd>: SimdFloat<S, Element: PartialEq, ByteVector = S::u8s> {}

impl<S: Simd, V: SimdFloat<S, Element: PartialEq, ByteVector = S::u8s>> Floats<S> for V {}

macro_rules! combinations {
    ($($name:ident: $op:ident, $bound:path, |$a:ident, $b:ident| $vectors:expr, $across:expr;)*) => {$(
        struct $name;

        impl<S: Simd, V: $bound> Combine<S, V> for $name {
            const OP: Reduction = Reduction::$op;

            #[inline(always)]
            fn vectors($a: V, $b: V) -> V {
                $vectors
            }

            #[inline(always)]
            fn across($a: V) -> V::Element {
                $across
            }
        }
    )*};
}

combinations! {
    Sum: Sum, SimdBase<S>, |a, b| a + b, a.reduce_sum();
    Product: Product, SimdBase<S>, |a, b| a * b, a.reduce_product();
    Min: Min, SimdInt<S>, |a, b| a.min(b), a.reduce_min();
    Max: Max, SimdInt<S>, |a, b| a.max(b), a.reduce_max();
    FloatMin: Min, Floats<S>, |a, b| math::min(a, b), math::extreme(a, #[inline(always)] |a| a.reduce_min());
    FloatMax: Max, Floats<S>, |a, b| math::max(a, b), math::extreme(a, #[inline(always)] |a| a.reduce_max());
}

/// The bits of the result of reducing nothing.
fn identity(op: Reduction, lane: Lane) -> u64 {
    let (one, least, greatest) = match lane {
        Lane::F32 => (1f32.to_word(), f32::NEG_INFINITY.to_word(), f32::INFINITY.to_word()),
        Lane::F64 => (1f64.to_word(), f64::NEG_INFINITY.to_word(), f64::INFINITY.to_word()),
        Lane::S32 => (1, i32::MIN.to_word(), i32::MAX.to_word()),
        Lane::S64 => (1, i64::MIN.to_word(), i64::MAX.to_word()),
        Lane::U32 | Lane::U64 => (1, 0, u64::MAX),
    };
    match op {
        Reduction::Sum => 0,
        Reduction::Product => one,
        Reduction::Min => greatest,
        Reduction::Max => least,
    }
}

/// Writes the totals, or with `continues` combines the terms into those that are there.
///
/// # Safety
/// Each row is readable, and `totals` is writable, up to a whole number of vectors.
pub unsafe fn reduce(level: Level, op: Reduction, lane: Lane, terms: Terms, totals: *mut u8, continues: bool) {
    let job = Job { terms, totals, continues, identity: identity(op, lane) };
    // SAFETY: the job touches only the rows and the totals, in whole vectors.
    dispatch!(level, simd => unsafe { job.choose(simd, op, lane) })
}

/// Combines the totals of the segments of long rows. Those of f32 are summed in f64, so that a sum's
/// error does not grow with the number of segments.
///
/// # Safety
/// As for [`reduce`]. The terms are vertical.
pub unsafe fn reduce_segments(level: Level, op: Reduction, lane: Lane, terms: Terms, totals: *mut u8) {
    /// The columns whose sums are on the stack at a time.
    const BAND: usize = 64;
    // SAFETY: each row has `columns` terms of the lane's type, and there is a total for each column.
    unsafe {
        if (op, lane) != (Reduction::Sum, Lane::F32) {
            return reduce(level, op, lane, terms, totals, false);
        }
        for first in (0..terms.columns).step_by(BAND) {
            let sums = &mut [0f64; BAND][..BAND.min(terms.columns - first)];
            for row in 0..terms.rows as isize {
                let row = terms.start.offset(row * terms.row_stride).cast::<f32>().add(first);
                sums.iter_mut().enumerate().for_each(|(at, sum)| *sum += f64::from(*row.add(at)));
            }
            sums.iter().enumerate().for_each(|(at, &sum)| *totals.cast::<f32>().add(first + at) = sum as f32);
        }
    }
}

#[derive(Clone, Copy)]
struct Job {
    terms: Terms,
    totals: *mut u8,
    continues: bool,
    identity: u64,
}

impl Job {
    #[inline(always)]
    unsafe fn choose<S: Simd>(self, simd: S, op: Reduction, lane: Lane) {
        macro_rules! cases {
            ($($op:ident $lanes:pat => $combine:ident $vector:ident,)*) => {
                match (op, lane) {
                    $((Reduction::$op, $lanes) => separately(simd, #[inline(always)] || self.run::<S, S::$vector, $combine>(simd)),)*
                }
            };
        }
        // SAFETY: each case reads vectors of its own lane's width.
        unsafe {
            cases! {
                Sum Lane::F32 => Sum f32s,
                Sum Lane::F64 => Sum f64s,
                Sum Lane::S32 | Lane::U32 => Sum u32s,
                Sum Lane::S64 | Lane::U64 => Sum u64s,
                Product Lane::F32 => Product f32s,
                Product Lane::F64 => Product f64s,
                Product Lane::S32 | Lane::U32 => Product u32s,
                Product Lane::S64 | Lane::U64 => Product u64s,
                Min Lane::F32 => FloatMin f32s,
                Min Lane::F64 => FloatMin f64s,
                Min Lane::S32 => Min i32s,
                Min Lane::S64 => Min i64s,
                Min Lane::U32 => Min u32s,
                Min Lane::U64 => Min u64s,
                Max Lane::F32 => FloatMax f32s,
                Max Lane::F64 => FloatMax f64s,
                Max Lane::S32 => Max i32s,
                Max Lane::S64 => Max i64s,
                Max Lane::U32 => Max u32s,
                Max Lane::U64 => Max u64s,
            }
        }
    }

    #[inline(always)]
    unsafe fn run<S: Simd, V: SimdBase<S, Element: Number>, C: Combine<S, V>>(self, simd: S) {
        let identity = V::splat(simd, Number::from_word(self.identity));
        // SAFETY: the rows taken at a time never pass `terms.rows`.
        unsafe {
            if !self.terms.is_vertical {
                return self.along_rows::<S, V, C>(simd, identity);
            }
            let mut row = 0;
            while row < self.terms.rows {
                let first = (row == 0 && !self.continues).then_some(identity);
                row += match self.terms.rows - row {
                    // Only a sum's accuracy needs several rows at once.
                    _ if is_sse2::<S>() && C::OP != Reduction::Sum => self.down_columns::<S, V, C, 1>(row, first),
                    8.. => self.down_columns::<S, V, C, 8>(row, first),
                    3.. => self.down_columns::<S, V, C, 3>(row, first),
                    _ => self.down_columns::<S, V, C, 1>(row, first),
                };
            }
        }
    }

    #[inline(always)]
    unsafe fn vector<V>(&self, row: usize, at: usize) -> V {
        // SAFETY: the vector starts in the row, which is readable up to a whole number of vectors.
        unsafe { self.terms.start.offset(row as isize * self.terms.row_stride).cast::<V>().add(at).read_unaligned() }
    }

    /// Combines `ROWS` rows, pairwise, into the totals or onto `first`.
    #[inline(always)]
    unsafe fn down_columns<S: Simd, V: SimdBase<S>, C: Combine<S, V>, const ROWS: usize>(
        &self,
        row: usize,
        first: Option<V>,
    ) -> usize {
        for at in 0..self.terms.columns.div_ceil(V::LEN) {
            // SAFETY: each vector starts inside its row, and rows and totals have room up to a whole vector.
            unsafe {
                let mut terms = [self.vector::<V>(row, at); ROWS];
                for (below, term) in terms.iter_mut().enumerate() {
                    *term = self.vector(row + below, at);
                }
                for distance in [4, 2, 1] {
                    for k in 0..distance.min(ROWS.saturating_sub(distance)) {
                        terms[k] = C::vectors(terms[k], terms[k + distance]);
                    }
                }
                let total = self.totals.cast::<V>().add(at);
                let before = if let Some(first) = first { first } else { total.read_unaligned() };
                total.write_unaligned(C::vectors(terms[0], before));
            }
        }
        ROWS
    }

    #[inline(always)]
    unsafe fn along_rows<S: Simd, V: SimdBase<S, Element: Number>, C: Combine<S, V>>(&self, simd: S, identity: V) {
        let (whole, rest) = (self.terms.columns / V::LEN, self.terms.columns % V::LEN);
        if (whole, rest, self.continues) == (1, 0, false) {
            for row in 0..self.terms.rows {
                // SAFETY: a row is exactly one vector, and has one total.
                unsafe { *self.totals.cast::<V::Element>().add(row) = C::across(self.vector(row, 0)) }
            }
            return;
        }
        // The last vector ends with the row if it can, and then repeats some elements.
        let repeated = if whole > 0 { V::LEN - rest } else { 0 };
        let is_new = V::Mask::from_bitmask(simd, ((1 << rest) - 1) << repeated);
        let last = (whole * V::LEN - repeated) * size_of::<V::Element>();
        for row in 0..self.terms.rows {
            // SAFETY: `whole` vectors fit the row, and the last ends with it or, in a short row, within one vector.
            unsafe {
                let last = self.terms.start.offset(row as isize * self.terms.row_stride).add(last).cast::<V>();
                let mut total = is_new.select(last.read_unaligned(), identity);
                let mut at = 0;
                while at + 4 <= whole {
                    let mut partials = [identity; 4];
                    let end = whole.min(at + BLOCK);
                    while at + 4 <= end {
                        for (k, partial) in partials.iter_mut().enumerate() {
                            *partial = C::vectors(self.vector(row, at + k), *partial);
                        }
                        at += 4;
                    }
                    let [a, b, c, d] = partials;
                    total = C::vectors(total, C::vectors(C::vectors(a, b), C::vectors(c, d)));
                }
                for at in at..whole {
                    total = C::vectors(self.vector(row, at), total);
                }
                let (target, total) = (self.totals.cast::<V::Element>().add(row), C::across(total));
                *target = if self.continues { total.binary(C::OP.binary(), *target) } else { total };
            }
        }
    }
}
