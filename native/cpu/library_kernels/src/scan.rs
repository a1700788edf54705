//! Inclusive scans. The order of operations depends only on the shape.
//!
//! f32 sums and products run in f64 and round once, so long scans do not drift. These loops are bound by
//! memory or by the chain of operations, so the baseline's vectors are as fast as wider ones.

use std::marker::PhantomData;

use bytemuck::Pod;
use excubecl_fused_kernels::Number;
use excubecl_host::{Context, Input, Output};
use excubecl_ir::{Axis, Binary, Lane, Reduction};

use crate::work::{Done, Shared, elements, for_ranges};

/// Elements scanned among themselves before the carry joins them, which shortens the chain as many times.
const GROUP: usize = 4;
/// Columns scanned together: a page of f32 from each row.
const TILE: usize = 1024;

pub struct ScanPlan {
    axis: Axis,
    reverse: bool,
    scan: fn(&ScanPlan, &Context, &Input, &Output) -> Done,
}

impl ScanPlan {
    pub fn new(reduction: Reduction, axis: Axis, reverse: bool, lane: Lane) -> ScanPlan {
        fn arithmetic<T: Number + Pod + Sync>(
            reduction: Reduction,
        ) -> fn(&ScanPlan, &Context, &Input, &Output) -> Done {
            if reduction == Reduction::Sum { scan::<Sum<T>> } else { scan::<Product<T>> }
        }
        fn extreme<T: Number + Pod + Sync>(reduction: Reduction) -> fn(&ScanPlan, &Context, &Input, &Output) -> Done {
            if reduction == Reduction::Max { scan::<Extreme<T, true>> } else { scan::<Extreme<T, false>> }
        }
        // Integers wrap, so unsigned sums and products serve for the signed ones too.
        let scan = match (reduction, lane) {
            (Reduction::Sum, Lane::F32) => scan::<InF64<Sum<f64>>>,
            (Reduction::Product, Lane::F32) => scan::<InF64<Product<f64>>>,
            (Reduction::Sum | Reduction::Product, Lane::F64) => arithmetic::<f64>(reduction),
            (Reduction::Sum | Reduction::Product, Lane::S32 | Lane::U32) => arithmetic::<u32>(reduction),
            (Reduction::Sum | Reduction::Product, Lane::S64 | Lane::U64) => arithmetic::<u64>(reduction),
            (Reduction::Max, Lane::F32) => scan::<Ranked<f32, true>>,
            (Reduction::Min, Lane::F32) => scan::<Ranked<f32, false>>,
            (Reduction::Max, Lane::F64) => scan::<Ranked<f64, true>>,
            (Reduction::Min, Lane::F64) => scan::<Ranked<f64, false>>,
            (_, Lane::S32) => extreme::<i32>(reduction),
            (_, Lane::S64) => extreme::<i64>(reduction),
            (_, Lane::U32) => extreme::<u32>(reduction),
            (_, Lane::U64) => extreme::<u64>(reduction),
        };
        ScanPlan { axis, reverse, scan }
    }

    pub fn cost(&self) -> usize {
        self.axis.outer * self.axis.len * self.axis.inner / 2
    }

    pub fn run(&self, context: &Context, input: &Input, output: &Output) -> Done {
        (self.scan)(self, context, input, output)
    }
}

trait Operation {
    type Element: Pod + Sync;
    type Total: Pod;
    fn widen(element: Self::Element) -> Self::Total;
    fn narrow(total: Self::Total) -> Self::Element;
    fn combine(earlier: Self::Total, later: Self::Total) -> Self::Total;
}

/// The parts of an [`Operation`] whose totals are elements.
macro_rules! totals_are_elements {
    () => {
        type Element = T;
        type Total = T;

        fn widen(element: T) -> T {
            element
        }

        fn narrow(total: T) -> T {
            total
        }
    };
}

struct Sum<T>(PhantomData<T>);
struct Product<T>(PhantomData<T>);
struct Extreme<T, const GREATEST: bool>(PhantomData<T>);
/// An [`Extreme`] of floats as one of integers in the same order, which compare sooner.
struct Ranked<T, const GREATEST: bool>(PhantomData<T>);
struct InF64<O>(PhantomData<O>);

impl<T: Number + Pod + Sync> Operation for Sum<T> {
    totals_are_elements!();

    fn combine(earlier: T, later: T) -> T {
        earlier.binary(Binary::Add, later)
    }
}

impl<T: Number + Pod + Sync> Operation for Product<T> {
    totals_are_elements!();

    fn combine(earlier: T, later: T) -> T {
        earlier.binary(Binary::Multiply, later)
    }
}

impl<T: Number + Pod + Sync, const GREATEST: bool> Operation for Extreme<T, GREATEST> {
    totals_are_elements!();

    fn combine(earlier: T, later: T) -> T {
        later.binary(if GREATEST { Binary::Max } else { Binary::Min }, earlier)
    }
}

macro_rules! ranked {
    ($float:ty, $rank:ty) => {
        impl<const GREATEST: bool> Operation for Ranked<$float, GREATEST> {
            type Element = $float;
            type Total = $rank;

            /// A NaN gets the rank that always wins, which is a NaN's too.
            fn widen(element: $float) -> $rank {
                let (bits, winner) = (element.to_bits() as $rank, if GREATEST { <$rank>::MAX } else { <$rank>::MIN });
                std::hint::select_unpredictable(
                    element.is_nan(),
                    winner,
                    bits ^ (bits >> (<$rank>::BITS - 1) & <$rank>::MAX),
                )
            }

            fn narrow(rank: $rank) -> $float {
                bytemuck::cast(rank ^ (rank >> (<$rank>::BITS - 1) & <$rank>::MAX))
            }

            fn combine(earlier: $rank, later: $rank) -> $rank {
                Extreme::<$rank, GREATEST>::combine(earlier, later)
            }
        }
    };
}

ranked!(f32, i32);
ranked!(f64, i64);

impl<O: Operation<Total = f64>> Operation for InF64<O> {
    type Element = f32;
    type Total = f64;

    fn widen(element: f32) -> f64 {
        element.into()
    }

    fn narrow(total: f64) -> f32 {
        total as f32
    }

    fn combine(earlier: f64, later: f64) -> f64 {
        O::combine(earlier, later)
    }
}

fn scan<O: Operation>(plan: &ScanPlan, context: &Context, input: &Input, output: &Output) -> Done {
    let Axis { outer, len, inner } = plan.axis;
    let (input, output) = (elements::<O::Element>(input), Shared::<O::Element>::new(output));
    if inner == 1 {
        return for_ranges(context, outer, plan.cost(), &|lines| {
            for start in lines.map(|line| line * len) {
                // SAFETY: each line belongs to one task.
                let (from, to) = (&input[start..][..len], unsafe { output.part(start, len) });
                if plan.reverse { scan_line::<O, true>(from, to) } else { scan_line::<O, false>(from, to) }
            }
            Ok(())
        });
    }
    // Narrower tiles give every thread one, down to a few cache lines.
    let width = inner.div_ceil(context.threads.div_ceil(outer)).next_multiple_of(64).min(TILE);
    let tiles = inner.div_ceil(width);
    for_ranges(context, outer * tiles, plan.cost(), &|range| {
        let mut totals = [bytemuck::Zeroable::zeroed(); TILE];
        for tile in range {
            let column = tile % tiles * width;
            let totals: &mut [O::Total] = &mut totals[..width.min(inner - column)];
            for step in 0..len {
                let start = (tile / tiles * len + if plan.reverse { len - 1 - step } else { step }) * inner + column;
                // SAFETY: each tile belongs to one task.
                let (from, to) = (&input[start..][..totals.len()], unsafe { output.part(start, totals.len()) });
                if step == 0 {
                    totals.iter_mut().zip(from).for_each(|(total, &element)| *total = O::widen(element));
                    to.copy_from_slice(from);
                    continue;
                }
                for ((total, &element), result) in totals.iter_mut().zip(from).zip(to) {
                    *total = O::combine(*total, O::widen(element));
                    *result = O::narrow(*total);
                }
            }
        }
        Ok(())
    })
}

#[inline(always)]
fn scan_line<O: Operation, const REVERSE: bool>(from: &[O::Element], to: &mut [O::Element]) {
    let len = from.len();
    let at = |step: usize, len: usize| if REVERSE { len - 1 - step } else { step };
    let mut carry = O::widen(from[at(0, len)]);
    to[at(0, len)] = from[at(0, len)];
    let mut step = 1;
    while step + GROUP <= len {
        let start = if REVERSE { len - step - GROUP } else { step };
        let (from, to) = (&from[start..start + GROUP], &mut to[start..start + GROUP]);
        let before = carry;
        let mut local = O::widen(from[at(0, GROUP)]);
        for index in 0..GROUP {
            if index > 0 {
                local = O::combine(local, O::widen(from[at(index, GROUP)]));
            }
            carry = O::combine(before, local);
            to[at(index, GROUP)] = O::narrow(carry);
        }
        step += GROUP;
    }
    for step in step..len {
        carry = O::combine(carry, O::widen(from[at(step, len)]));
        to[at(step, len)] = O::narrow(carry);
    }
}
