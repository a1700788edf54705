//! Each op rounds on its own, whatever a shader's compiler would like to do and however the device divides.

use excubecl_frontend::{Builder, Tensor};
use excubecl_gpu::{Gpu, GpuKernel, Limits};
use excubecl_ir::DType::{self, F32};
use excubecl_ir::{Binary, Precision, Reduction, Type, Unary};
use fastrand::Rng;

use crate::harness::{Check, Tolerance, download, floats, open, program};
use crate::stored::edited;

fn planned(build: impl for<'b> Fn(&'b Builder) -> Tensor<'b>) -> GpuKernel {
    let kernels = program(|b| vec![build(b)], Limits::PORTABLE.target()).kernels;
    assert_eq!(kernels.len(), 1);
    GpuKernel::new(&kernels[0], Limits::PORTABLE, Precision::Exact).unwrap()
}

fn run(gpu: &Gpu, kernel: &GpuKernel, inputs: &[&[f32]]) -> Vec<f32> {
    let upload = |values: &&[f32]| gpu.upload(Type::new(F32, values.len()), bytemuck::cast_slice(values)).unwrap();
    let (inputs, output) = (Vec::from_iter(inputs.iter().map(upload)), gpu.allocate(kernel.operands().1[0]).unwrap());
    gpu.launch(kernel, &Vec::from_iter(&inputs), &[&output]).unwrap();
    download(gpu, &output).as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

/// A line of WGSL that is `let name = left operator right;`, of floats.
struct FloatOp<'a> {
    name: &'a str,
    operator: &'a str,
    operands: [&'a str; 2],
}

/// CubeCL declares no types, so this follows floats from where they are made.
fn float_ops(wgsl: &str) -> Vec<FloatOp<'_>> {
    let (mut floats, mut ops) = (Vec::new(), Vec::new());
    for line in wgsl.lines() {
        match Vec::from_iter(line.trim_end_matches(';').split(' '))[..] {
            ["let", name, "=", made] if made.starts_with("f32(") || made.starts_with("bitcast<f32>") => {
                floats.push(name)
            }
            ["let", name, "=", left, operator @ ("+" | "-" | "*" | "/"), right]
                if floats.contains(&left) || floats.contains(&right) =>
            {
                floats.push(name);
                ops.push(FloatOp { name, operator, operands: [left, right] });
            }
            _ => {}
        }
    }
    ops
}

/// Whether other arithmetic reads a result of this operator directly, or CubeCL has already fused the two.
fn is_exposed(kernel: &GpuKernel, operator: &str) -> bool {
    if kernel.wgsl().any(|wgsl| wgsl.contains("fma(")) {
        return true;
    }
    let shaders: Vec<_> = kernel.wgsl().map(float_ops).collect();
    assert!(shaders.iter().flatten().any(|op| op.operator == operator), "no `{operator}` was recognised");
    shaders.iter().any(|ops| {
        let is_read = |op: &FloatOp| ops.iter().any(|reader| reader.operands.contains(&op.name));
        ops.iter().any(|op| op.operator == operator && is_read(op))
    })
}

/// The kernel on a device whose every quotient is wrong by so many ULP.
fn dividing_badly(kernel: &GpuKernel, ulps: i32) -> GpuKernel {
    edited(kernel, &|original| {
        let divisions = float_ops(original).into_iter().filter(|op| op.operator == "/");
        let wgsl = divisions.fold(original.to_owned(), |wgsl, FloatOp { operands: [a, b], .. }| {
            wgsl.replace(&format!("= {a} / {b};"), &format!("= bitcast<f32>(bitcast<i32>({a} / {b}) + ({ulps}));"))
        });
        assert!(wgsl != original, "no division was recognised");
        wgsl
    })
}

/// Exact quotients, ones as near to a tie as can be, and random ones. None has a subnormal in it.
fn divisions() -> (Vec<f32>, Vec<f32>) {
    let mut rng = Rng::with_seed(1);
    let mut pairs: Vec<(f32, f32)> = Vec::new();
    for divisor in 1..=300u16 {
        pairs.extend((1..=100u16).map(|quotient| (f32::from(quotient * divisor), f32::from(divisor))));
    }
    for _ in 0..5000 {
        // An odd 25-bit number is a tie. Times the divisor, this one is 1 away from a multiple of 2^25.
        let divisor = rng.u64(1 << 23..1 << 24) | 1;
        let inverse = (0..4).fold(divisor, |x, _| x.wrapping_mul(2u64.wrapping_sub(divisor.wrapping_mul(x))));
        for tie in [inverse, inverse.wrapping_neg()].map(|tie| tie % (1 << 25)) {
            pairs.push((((tie * divisor + 1) >> 25) as f32, divisor as f32));
        }
    }
    let ends = [f32::MIN_POSITIVE, 1f32.next_down(), 1.0, 1f32.next_up(), 2f32.powi(127), f32::MAX];
    pairs.extend(ends.iter().flat_map(|&a| ends.map(|b| (a, b))));
    pairs.extend((0..100_000).map(|_| (f32::from_bits(rng.u32(..)), f32::from_bits(rng.u32(..)))));
    pairs.into_iter().filter(|(a, b)| a.is_normal() && b.is_normal() && (a / b).abs() > f32::MIN_POSITIVE).unzip()
}

#[test]
fn a_quotient_is_rounded_to_nearest_though_the_device_divides_badly() {
    let Some(gpu) = open(Limits::PORTABLE) else { return };
    let (dividends, divisors) = divisions();
    let shape = [dividends.len()];
    let kernel = planned(|b| b.parameter(F32, &shape).binary(Binary::Divide, b.parameter(F32, &shape)));
    for ulps in [0, 1, -1, 3, -3, 30, -30] {
        let quotients = run(&gpu, &dividing_badly(&kernel, ulps), &[&dividends, &divisors]);
        for ((a, b), quotient) in dividends.iter().zip(&divisors).zip(quotients) {
            assert_eq!(quotient, a / b, "{a:e} / {b:e}, with the device {ulps} ULP out");
        }
    }
}

#[test]
fn no_op_is_fused_with_the_next_or_moved_past_it() {
    type Formula = (for<'b> fn(Tensor<'b>, Tensor<'b>) -> Tensor<'b>, fn(f32, f32) -> f32);
    macro_rules! formulas {
        ($(|$x:ident, $y:ident| $body:expr,)*) => { [$((|$x, $y| $body, |$x, $y| $body)),*] };
    }
    let formulas: [Formula; 7] = formulas![
        |x, y| x * y + x,
        |x, y| x * x - y * y,
        |x, y| x * y + x * x,
        |x, y| (x + y) - x,
        |x, y| (x + y) + x,
        |x, y| x * y * x,
        |x, y| x / y * y,
    ];
    let Some(gpu) = open(Limits::PORTABLE) else { return };
    let mut rng = Rng::with_seed(2);
    let [xs, ys] = [(); 2].map(|()| Vec::from_iter((0..1000).map(|_| (rng.f32() + 0.01) * 7.3)));
    for (number, (on_tensors, on_numbers)) in formulas.into_iter().enumerate() {
        let kernel = planned(|b| on_tensors(b.parameter(F32, &[1000]), b.parameter(F32, &[1000])));
        let expected: Vec<_> = xs.iter().zip(&ys).map(|(&x, &y)| on_numbers(x, y)).collect();
        assert!(run(&gpu, &kernel, &[&xs, &ys]) == expected, "formula {number}");
    }
}

/// A software adapter fuses nothing, so this reads the shaders.
#[test]
fn only_a_sum_is_offered_a_product_to_fuse() {
    fn square(b: &Builder) -> Tensor<'_> {
        let x = b.parameter(F32, &[64, 100]);
        x * x
    }
    assert!(!is_exposed(&planned(|b| square(b) + 1.0), "*"));
    assert!(!is_exposed(&planned(|b| square(b).unary(Unary::Negate) + 1.0), "*"));
    assert!(!is_exposed(&planned(|b| (square(b) + 1.0) * 3.0), "+"));
    assert!(!is_exposed(&planned(|b| (square(b) - 1.0).reduce(Reduction::Sum, &[1])), "-"));
    assert!(is_exposed(&planned(|b| square(b).reduce(Reduction::Sum, &[1])), "*"));
}

#[test]
fn narrow_floats_round_to_even_at_every_tie() {
    for dtype in [DType::F16, DType::BF16, DType::F8E5M2, DType::F8E4M3] {
        let mut sizes: Vec<_> = (0..1 << (dtype.bits() - 1)).map(|code| f64::from(dtype.decode(code))).collect();
        sizes.retain(|size| size.is_finite());
        sizes.push(2.0 * sizes[sizes.len() - 1] - sizes[sizes.len() - 2]);
        let ties = sizes.windows(2).map(|pair| (pair[0] as f32, pair[0].midpoint(pair[1]) as f32));
        let near = ties.flat_map(|(size, tie)| [size, tie.next_down(), tie, tie.next_up()]);
        let ends = [f32::MAX, f32::INFINITY, f32::NAN, f32::from_bits(0x7f80_0001), f32::from_bits(0x7fff_ffff)];
        let values = floats(near.chain(ends).flat_map(|size| [size, -size]));
        let len = values.len();
        Check::new(format!("rounding to {dtype:?}"), Tolerance::Exact).portable().with(vec![values]).run(|b| {
            let narrow = b.parameter(F32, &[len]).cast(dtype);
            vec![narrow, narrow.cast(F32)]
        });
    }
}

#[test]
fn negative_zero_is_below_zero() {
    let Some(gpu) = open(Limits::PORTABLE) else { return };
    let bits = |values: &[f32]| Vec::from_iter(values.iter().map(|value| value.to_bits()));
    let (xs, ys) = ([0.0, -0.0, 0.0, -0.0], [0.0, 0.0, -0.0, -0.0]);
    for (reduction, expected) in [(Reduction::Max, [0.0, 0.0, 0.0, -0.0]), (Reduction::Min, [0.0, -0.0, -0.0, -0.0])] {
        for dtype in [F32, DType::F64] {
            let pairwise = planned(|b| {
                let [x, y] = [(); 2].map(|()| b.parameter(F32, &[4]).cast(dtype));
                x.binary(reduction.binary(), y).cast(F32)
            });
            assert_eq!(bits(&run(&gpu, &pairwise, &[&xs, &ys])), bits(&expected), "{reduction:?} of {dtype:?}");
        }
        let reducing = planned(|b| b.parameter(F32, &[40, 4]).reduce(reduction, &[0]));
        assert_eq!(bits(&run(&gpu, &reducing, &[&[xs, ys].concat().repeat(20)])), bits(&expected), "{reduction:?}");
    }
}
