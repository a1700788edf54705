//! Scatter, scan, sort and the Fourier transforms.

use excubecl_frontend::{Builder, Tensor};
use excubecl_ir::DType::{self, F16, F32, F64, S32, S64, U8, U64};
use excubecl_ir::{Axis, Reduction, Routine, Scalar, SortOutput};

use crate::harness::{Check, Tolerance, floats};

fn apply<'b>(b: &'b Builder, routine: Routine, dtype: DType, from: usize, to: usize) -> Vec<Tensor<'b>> {
    b.routine(routine, &[b.parameter(dtype, &[from])], [&[to]]).to_vec()
}

#[test]
fn scatter_adds_repeats_and_skips_what_is_outside() {
    for (dtype, index) in [(F32, S32), (S32, U64), (S64, S64)] {
        Check::new(format!("adding {dtype:?}"), Tolerance::Sum).portable().run(|b| {
            let updates = b.parameter(dtype, &[900, 5]) * 123_456_789.0;
            vec![b.parameter(dtype, &[30, 5, 4]).scatter(b.parameter(index, &[900, 2]) / 3.0, updates, &[0, 2], true)]
        });
    }
    let indices: Vec<_> = [5, -1, 0, 9, 8, 1 << 32].map(|index| Scalar::from_integer(index, S64)).into();
    for dtype in [F16, F64] {
        Check::new(format!("putting {dtype:?}"), Tolerance::Exact).portable().with(vec![indices.clone()]).run(|b| {
            let indices = b.parameter(S64, &[6, 1]);
            vec![b.parameter(dtype, &[9, 3]).scatter(indices, b.parameter(dtype, &[6, 3]), &[0], false)]
        });
    }
}

#[test]
fn scans_match() {
    let axes = [[1, 1, 1], [3, 5, 1], [2, 3000, 1], [3, 70, 37], [1, 70_001, 1], [1, 2500, 33]];
    for (at, [outer, len, inner]) in axes.into_iter().enumerate() {
        for (reduction, dtype) in
            [(Reduction::Sum, F32), (Reduction::Sum, S64), (Reduction::Max, F32), (Reduction::Product, S32)]
        {
            let routine = Routine::Scan { reduction, axis: Axis { outer, len, inner }, reverse: at % 2 == 0 };
            let count = outer * len * inner;
            Check::new(format!("{routine:?}"), Tolerance::Sum).run(|b| apply(b, routine.clone(), dtype, count, count));
        }
    }
}

#[test]
fn sorts_are_stable() {
    let cases = [
        ([1, 1, 1], 1),
        ([70, 5, 3], 5),
        ([2, 1024, 1], 1024),
        ([2, 2500, 2], 2500),
        ([2, 5200, 1], 10),
        ([1, 5200, 1], 1500),
    ];
    let special = [f32::NAN, -0.0, 0.0, f32::INFINITY, -f32::NAN, f32::NEG_INFINITY, 1.5, -1.5, 0.0];
    for (at, ([outer, len, inner], keep)) in cases.into_iter().enumerate() {
        for dtype in [F32, F64, S64, U8] {
            let (axis, count) = (Axis { outer, len, inner }, outer * len * inner);
            let routine = Routine::Sort { axis, descending: at % 2 == 0, keep, output: SortOutput::Both };
            let value = |at: usize| if at % 7 < 3 { special[at % 9] } else { (at * 7919 % 1000) as f32 - 500.0 };
            let values = (0..count).map(|at| Scalar::from_float(value(at).into(), dtype)).collect();
            let kept = [outer * keep * inner];
            Check::new(format!("{routine:?} of {dtype:?}"), Tolerance::Exact)
                .portable()
                .with(vec![values])
                .run(|b| b.routine(routine.clone(), &[b.parameter(dtype, &[count])], [&kept, &kept]).to_vec());
        }
    }
}

#[test]
fn transforms_of_any_length_match() {
    for (rows, len) in [(2, 1), (3, 2), (2, 15), (3, 400), (2, 127), (3, 131), (1, 2 * 1009), (33, 2048)] {
        for inverse in [false, true] {
            let (complex, real) = (Routine::Fft { rows, len, inverse }, Routine::RealFft { rows, len, inverse });
            let check = Check::new(format!("{complex:?}"), Tolerance::Sum).portable();
            check.run(|b| apply(b, complex.clone(), F32, 2 * rows * len, 2 * rows * len));
            let (signal, spectrum) = (rows * len, 2 * rows * (len / 2 + 1));
            let (from, to) = if inverse { (spectrum, signal) } else { (signal, spectrum) };
            check.run(|b| apply(b, real.clone(), F32, from, to));
        }
    }
}

#[test]
fn a_scan_keeps_a_leading_negative_zero_and_carries_nan() {
    let routine =
        Routine::Scan { reduction: Reduction::Sum, axis: Axis { outer: 1, len: 5, inner: 1 }, reverse: false };
    let check =
        Check::new("special scans", Tolerance::Exact).with(vec![floats([-0.0, 1.0, f32::INFINITY, f32::NAN, 2.0])]);
    check.run(|b| apply(b, routine.clone(), F32, 5, 5));
}
