//! Products on matrix units. Without them, as on Mesa 22, the same checks hold the portable kernels.

use excubecl_frontend::{Builder, Conv, Padding, Tensor};
use excubecl_gpu::{Adapter, GpuKernel, Limits};
use excubecl_ir::DType::{BF16, F16, F32, S8};
use excubecl_ir::{Body, DType, Kernel, Precision, Reduction, Scalar, Unary};
use fastrand::Rng;
use naga::valid::{Capabilities, ValidationFlags, Validator};

use crate::harness::{Check, Tolerance, download, floats, open, program, stored, upload};

/// With the adapter's own limits alone.
fn check(name: impl ToString, precision: Precision) -> Check {
    let check = Check::new(name, Tolerance::Sum);
    Check { devices: check.devices.iter().skip(1).copied().collect(), precision, ..check }
}

/// How many kinds of product the kernels would give to a device's units.
fn products_on_units(kernels: &[Kernel], precision: Precision) -> usize {
    let count = |kernel| {
        let planned = GpuKernel::new(kernel, Limits::WIDEST, precision).unwrap();
        let on_units: Vec<_> = planned.wgsl().filter(|wgsl| wgsl.contains("coopMultiplyAdd")).collect();
        for wgsl in &on_units {
            // These are for matrices of 16 x 16, which no software driver has.
            let module = naga::front::wgsl::parse_str(wgsl).unwrap();
            Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).unwrap();
            assert!(wgsl.contains("coop_mat16x16") && !wgsl.contains("= atomic"));
        }
        on_units.iter().map(|wgsl| wgsl.matches("= matrix_multiply").count()).sum::<usize>()
    };
    kernels.iter().map(count).sum()
}

fn product<'b>(b: &'b Builder, dtypes: [DType; 2], [rows, columns, depth]: [usize; 3]) -> Tensor<'b> {
    b.parameter(dtypes[0], &[rows, depth]).cast(F32).matmul(b.parameter(dtypes[1], &[depth, columns]).cast(F32))
}

#[test]
fn units_pass_their_check() {
    let Some(gpu) = open(Limits::WIDEST) else { return };
    assert!(!gpu.failed_features().contains(&"matrix units"));
    // If they were asked for and missing, the tests below would pass without ever reaching them.
    if Adapter::at(0).unwrap().software {
        assert_eq!(gpu.limits().matrix_size().is_some(), std::env::var_os("EXCUBECL_GPU_EMULATED_UNITS").is_some());
    }
}

#[test]
fn only_operands_that_may_become_f16_go_to_the_units() {
    let large = [200, 200, 400];
    for (dtypes, sizes, precision, expected) in [
        ([F16, F16], large, Precision::Exact, 1),
        ([BF16, S8], large, Precision::Exact, 1),
        ([F32, F16], large, Precision::Exact, 0),
        ([F32, F16], large, Precision::Bf16, 1),
        ([F16, F16], [16, 4000, 400], Precision::Exact, 0),
        ([F16, F16], [640, 640, 24], Precision::Exact, 0),
    ] {
        let kernels = program(|b| vec![product(b, dtypes, sizes)], Limits::WIDEST.target()).kernels;
        assert_eq!(products_on_units(&kernels, precision), expected, "{dtypes:?} {sizes:?} {precision:?}");
    }
}

#[test]
fn an_epilogue_is_fused_if_it_stores_whole_words() {
    for (dtype, columns, dispatches) in [(F16, 200, 1), (F32, 201, 1), (F16, 201, 2)] {
        let kernels =
            program(|b| vec![product(b, [F16; 2], [200, columns, 200]).max(0.0).cast(dtype)], Limits::WIDEST.target())
                .kernels;
        let planned = GpuKernel::new(&kernels[0], Limits::WIDEST, Precision::Exact).unwrap();
        assert_eq!((products_on_units(&kernels, Precision::Exact), planned.wgsl().count()), (1, dispatches));
    }
}

#[test]
fn f16_products_match_in_every_layout_with_their_epilogues() {
    // Whole runs, ragged edges, and so few tiles that the depth is cut.
    for [batch, rows, columns, depth] in [[2, 72, 136, 264], [3, 67, 65, 75], [1, 40, 40, 4200]] {
        let kernels = check(format!("{batch} of {rows} x {columns} x {depth}"), Precision::Exact).run(|b| {
            let operand = |shape: [usize; 2], is_transposed| match is_transposed {
                true => b.parameter(F16, &[batch, shape[1], shape[0]]).transpose(&[0, 2, 1]),
                false => b.parameter(F16, &[batch, shape[0], shape[1]]),
            };
            let multiply = |is_transposed| {
                let [lhs, rhs] = [[rows, depth], [depth, columns]].map(|shape| operand(shape, is_transposed).cast(F32));
                lhs.matmul(rhs)
            };
            vec![(multiply(false) + b.parameter(F32, &[columns])).max(0.0), multiply(true).cast(F16)]
        });
        assert_eq!((kernels.len(), products_on_units(&kernels, Precision::Exact)), (2, 2));
    }
}

#[test]
fn f16_convolutions_match() {
    for channels in [5, 16] {
        let conv = Conv {
            padding: vec![Padding { low: 1, high: 1, interior: 0 }; 2],
            input_permutation: [0, 3, 1, 2].into(),
            kernel_permutation: [3, 2, 0, 1].into(),
            output_permutation: [0, 3, 1, 2].into(),
            ..Conv::plain(2)
        };
        let kernels = check(format!("convolving {channels} channels"), Precision::Exact).run(|b| {
            vec![b.parameter(F16, &[2, 9, 10, channels]).conv(b.parameter(F16, &[3, 3, channels, 40]), &conv, F16)]
        });
        assert_eq!(products_on_units(&kernels, Precision::Exact), 1);
    }
}

const SIZES: [usize; 3] = [66, 64, 768];

/// A matrix of rows whose elements have random signs, and sizes near the one given for their row and depth.
fn graded(seed: u64, rows: usize, size: impl Fn(usize, usize) -> f32) -> Vec<f32> {
    let mut rng = Rng::with_seed(seed);
    let element = |at: usize| size(at / SIZES[2], at % SIZES[2]) * (1.0 + rng.f32()) * [1.0, -1.0][rng.usize(..2)];
    (0..rows * SIZES[2]).map(element).collect()
}

/// Each element must be within `bound` of the sum of its own terms' magnitudes, however small they are.
fn check_each_sum(dtype: DType, precision: Precision, bound: f64, cases: &[(&str, [Vec<f32>; 2])]) {
    let Some(gpu) = open(Limits::WIDEST) else { return };
    let [rows, columns, depth] = SIZES;
    let build = |b: &'_ Builder| {
        let [lhs, rhs] = [rows, columns].map(|outer| b.parameter(dtype, &[outer, depth]).cast(F32));
        b.finish(&[lhs.matmul(rhs.transpose(&[1, 0]))]).unwrap()
    };
    let options = excubecl_compiler::Options::new(gpu.target());
    let kernels = excubecl_compiler::compile(&build(&Builder::new()).graph, options).program.kernels;
    assert_eq!((kernels.len(), products_on_units(&kernels, precision)), (1, 1));
    let (kernel, prepared) = (&kernels[0], gpu.prepare(&kernels[0], precision).unwrap());
    for (name, operands) in cases {
        let bytes = operands.each_ref().map(|values| stored(&floats(values.iter().copied()), dtype));
        let (inputs, result) = (upload(&gpu, &kernel.inputs, &bytes), gpu.allocate(kernel.outputs[0]).unwrap());
        gpu.launch(&prepared, &Vec::from_iter(&inputs), &[&result]).unwrap();
        let numbers = |bytes: &[u8], dtype: DType| -> Vec<f64> {
            bytes.chunks(dtype.size()).map(|element| Scalar::read(element, dtype).to_float(dtype.lane())).collect()
        };
        let [lhs, rhs] = bytes.each_ref().map(|bytes| numbers(bytes, dtype));
        for (at, found) in numbers(&download(&gpu, &result), F32).into_iter().enumerate() {
            let terms = lhs[at / columns * depth..][..depth].iter().zip(&rhs[at % columns * depth..]);
            let (sum, magnitude) = terms.fold((0.0, 0.0), |(sum, all), (a, b)| (sum + a * b, all + (a * b).abs()));
            let is_right = match sum.is_finite() {
                true => (found - sum).abs() <= bound * magnitude,
                false => found == sum || found.is_nan() && sum.is_nan(),
            };
            assert!(is_right, "{name} in {dtype:?}: [{at}] is {found:e}, not {sum:e}");
        }
    }
}

fn with_special_values(mut values: Vec<f32>) -> Vec<f32> {
    values[3] = f32::INFINITY;
    values[SIZES[2] + 700] = f32::NAN;
    values
}

#[test]
fn f16_keeps_its_subnormals_and_special_values() {
    let ones = || graded(1, SIZES[1], |_, _| 1.0);
    let rows = graded(2, SIZES[0], |row, _| [1.0, 30_000.0, 2e-7][row % 3]);
    check_each_sum(F16, Precision::Exact, 1e-5, &[("the whole range", [with_special_values(rows), ones()])]);
}

#[test]
fn wider_operands_stay_within_their_bound_beyond_the_range_of_f16() {
    let [rows, columns, _] = SIZES;
    let even = |seed, outer, size| graded(seed, outer, move |_, _| size);
    let cases = [
        ("ordinary", [even(1, rows, 1.0), even(2, columns, 0.02)]),
        ("large by small", [even(3, rows, 1e12), even(4, columns, 1e-9)]),
        ("beyond any scale", [even(5, rows, 1e30), even(6, columns, 1e-30)]),
        ("growing along the depth", [graded(7, rows, |_, at| 1.06f32.powi(at as i32)), even(8, columns, 1.0)]),
        ("rows that just fit", [graded(9, rows, |row, _| [1.0, 2f32.powi(-29)][row % 2]), even(10, columns, 1.0)]),
        ("rows far apart", [graded(11, rows, |row, _| [1e6, 1e-8, 0.0][row % 3]), even(12, columns, 1.0)]),
        ("special values", [with_special_values(even(13, rows, 1.0)), even(14, columns, 1.0)]),
    ];
    check_each_sum(BF16, Precision::Exact, 1e-5, &cases);
    check_each_sum(F32, Precision::Bf16, 2.0 / 256.0, &cases);
}

#[test]
fn attention_matches() {
    for (dtype, precision, [queries, keys, depth], products) in [
        (F16, Precision::Exact, [70, 150, 72], 2),
        (BF16, Precision::Exact, [70, 70, 36], 2),
        (BF16, Precision::Exact, [33, 70, 35], 0),
        (F32, Precision::Bf16, [70, 150, 35], 2),
    ] {
        // Some weights are zero, and those of the last queries are too far apart for any scale.
        let mask = (0..queries * keys).map(|at| match (at / keys, at % keys) {
            (query, key) if key > query + keys / 3 => f32::NEG_INFINITY,
            (query, key) if query >= 64 && key % 2 == 0 => -40.0,
            _ => 0.0,
        });
        let mut check = check(format!("{dtype:?} attention, {precision:?}"), precision).with(vec![floats(mask)]);
        // Values are at most 1. A weight may be rounded, and so may a narrow result or an f32 value.
        check.tolerance = Tolerance::Function(if dtype == F16 { 2.0 / 1024.0 } else { 2.0 / 256.0 });
        let kernels = check.run(|b| {
            let mask = b.parameter(dtype, &[queries, keys]);
            let [query, key, value] =
                [queries, keys, keys].map(|len| b.parameter(dtype, &[len, 2, depth]).transpose(&[1, 0, 2]));
            let scores = query.matmul(key.transpose(&[0, 2, 1])) * 0.7 + mask;
            let weights = (scores - scores.reduce_keeping(Reduction::Max, &[2])).unary(Unary::Exp);
            vec![(weights / weights.reduce_keeping(Reduction::Sum, &[2])).matmul(value)]
        });
        assert!(matches!(kernels[..], [Kernel { body: Body::Attention(_), .. }]));
        assert_eq!(products_on_units(&kernels, precision), products);
    }
}
