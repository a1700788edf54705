//! Products and gathers read a quantised matrix's blocks where they lie.

use excubecl_compiler::{Options, compile};
use excubecl_frontend::{Builder, Tensor};
use excubecl_gpu::{GpuKernel, Limits};
use excubecl_ir::DType::{self, BF16, F16, F32, S32};
use excubecl_ir::{Body, Kernel, Precision, Quantized, Scalar};
use fastrand::Rng;

use crate::harness::{Check, Tolerance, floats, program};
use crate::stored::Parts;

fn matrix(bits: usize, lines: usize, depth: usize, dtype: DType) -> Quantized {
    Quantized { bits, lines, depth, is_depth_last: false, dtype }
}

/// Any codes, with scales of either sign that keep the elements within 1.
fn words(matrix: Quantized) -> Vec<Scalar> {
    let mut rng = Rng::with_seed(3);
    let word = |at: usize| match at % Quantized::group_words(matrix.bits) < Quantized::PANEL_LINES {
        true => [0, 16].map(|bit| BF16.encode((rng.f32() - 0.5) / 64.0) << bit).iter().sum(),
        false => rng.u32(..),
    };
    (0..matrix.stored().len).map(word).map(|word| Scalar(word.into())).collect()
}

fn multiply(b: &Builder, matrix: Quantized, rows: usize) -> Tensor<'_> {
    let weights = b.quantized_parameter(matrix);
    b.parameter(matrix.dtype, &[rows, weights.shape()[0]]).matmul(weights)
}

fn assert_reads_blocks(kernels: &[Kernel]) {
    assert!(kernels.iter().all(|kernel| matches!(kernel.body, Body::QuantizedProduct(..))), "{kernels:?}");
}

#[test]
fn products_match_for_few_rows_and_many_along_either_axis() {
    let cases = [
        (matrix(4, 576, 576, F32), 1),
        (matrix(8, 45, 1301, F32), 3),
        (matrix(4, 3, 5, F32), 2),
        (matrix(8, 9000, 130, BF16), 1),
        (matrix(4, 20, 130, F16), 7),
        (matrix(4, 70, 200, BF16), 20),
        (matrix(8, 260, 1100, F32), 70),
        (matrix(4, 192, 320, F16), 128),
        (Quantized { is_depth_last: true, ..matrix(4, 300, 260, F32) }, 1),
        (Quantized { is_depth_last: true, ..matrix(8, 50, 70, F32) }, 9),
    ];
    for (matrix, rows) in cases {
        let check = Check::new(format!("{rows} rows by {matrix:?}"), Tolerance::Sum).with(vec![words(matrix)]);
        assert_reads_blocks(&check.run(|b| vec![multiply(b, matrix, rows).max(-1.0)]));
    }
}

#[test]
fn some_lines_are_multiplied_by_a_strided_operand() {
    let matrix = matrix(4, 90, 100, F32);
    for rows in [2, 9] {
        let check = Check::new(format!("{rows} rows by some lines"), Tolerance::Sum).with(vec![words(matrix)]);
        assert_reads_blocks(&check.portable().run(|b| {
            let lines = b.quantized_parameter(matrix).slice(&[0, 21], &[100, 50], &[1, 1]);
            vec![b.parameter(F32, &[100, rows]).transpose(&[1, 0]).matmul(lines) + b.parameter(F32, &[50])]
        }));
    }
}

#[test]
fn a_matrix_may_span_buffers() {
    let matrix = matrix(8, 200, 190, F32);
    for rows in [1, 8] {
        let check = Check::new(format!("{rows} rows by a split matrix"), Tolerance::Sum).with(vec![words(matrix)]);
        assert_reads_blocks(&check.tight().run(|b| vec![multiply(b, matrix, rows)]));
    }
}

#[test]
fn rows_that_are_whole_bytes_lose_nothing_in_int8() {
    for (matrix, rows) in [(matrix(4, 50, 576, F32), 1), (matrix(8, 50, 100, F32), 3)] {
        for unit in [0.25, 2f32.powi(-100), 2f32.powi(112)] {
            let mut rng = Rng::with_seed(4);
            let element = |at| unit * if at % 4 == 0 { [127.0, -127.0][at % 3 % 2] } else { rng.i8(-127..).into() };
            let left = floats((0..rows * matrix.depth).map(element));
            let check = Check::new(format!("bytes of {unit:e} by {matrix:?}"), Tolerance::Sum);
            Check { precision: Precision::Int8, ..check.with(vec![words(matrix), left]) }
                .run(|b| vec![multiply(b, matrix, rows)]);
        }
    }
}

#[test]
fn int8_rounds_within_its_bound_and_keeps_nan() {
    let (matrix, mut rng) = (matrix(8, 50, 8, F32), Rng::with_seed(5));
    let left = floats((0..24).map(|at| if at == 10 { f32::NAN } else { rng.f32() * 2.0 - 1.0 }));
    // Each of eight terms is out by at most 1/254 times a weight.
    let check = Check::new("rounded rows", Tolerance::Function(8.0 / 254.0)).with(vec![words(matrix), left]);
    Check { precision: Precision::Int8, ..check }.run(|b| vec![multiply(b, matrix, 3)]);
}

#[test]
fn a_token_is_one_dispatch_of_wide_loads_and_packed_dot_products() {
    for bits in [4, 8] {
        let kernels =
            program(|b| vec![multiply(b, matrix(bits, 1536, 576, F32), 1)], Limits::PORTABLE.target()).kernels;
        for precision in [Precision::Exact, Precision::Int8] {
            let planned = GpuKernel::new(&kernels[0], Limits::PORTABLE, precision).unwrap();
            let [wgsl] = Vec::from_iter(planned.wgsl())[..] else { panic!("there are several dispatches") };
            assert!(wgsl.lines().filter(|line| line.contains("var<storage")).all(|line| line.contains("vec4<u32>")));
            assert_eq!(wgsl.contains("dot4I8Packed"), precision == Precision::Int8);
        }
    }
}

#[test]
fn nothing_holds_the_decoded_matrix() {
    let table = Quantized { is_depth_last: true, ..matrix(8, 4000, 576, F32) };
    for rows in [1, 40] {
        let b = Builder::new();
        let weights = b.quantized_parameter(table);
        let logits = weights.take(b.parameter(S32, &[rows]), 0).matmul(weights.transpose(&[1, 0]));
        let function = b.finish(&[logits.matmul(weights)]).unwrap();
        let compiled = compile(&function.graph, Options::new(Limits::PORTABLE.target()));
        let scratch = compiled.program.kernels.iter().map(|kernel| {
            let planned = GpuKernel::new(kernel, Limits::PORTABLE, Precision::Exact).unwrap();
            Parts::of(&planned).scratch.iter().map(|ty| ty.size()).sum::<usize>()
        });
        assert!(compiled.report.peak_bytes + scratch.max().unwrap() < table.decoded().size() / 3, "{rows} rows");
    }
}

#[test]
fn lines_are_gathered() {
    for bits in [4, 8] {
        let table = Quantized { is_depth_last: true, ..matrix(bits, 37, 100, BF16) };
        let check = Check::new(format!("gathering {bits} bits"), Tolerance::Exact).with(vec![words(table)]);
        check.portable().run(|b| vec![b.quantized_parameter(table).take(b.parameter(S32, &[9]), 0)]);
    }
}
