//! The error of each elementary function, in units in the last place, against the system's f64 library.
//!
//! `cargo test --release --workspace --test fused_accuracy -- --ignored --nocapture` tries every f32.

mod support;

use excubecl_host::Context;
use excubecl_ir::{Binary, DType, Instruction, Lane, Layout, Scalar, Unary};
use support::reference::{float_binary, float_unary};
use support::{Case, contexts};

#[derive(Clone, Copy, Debug)]
enum Function {
    Unary(Unary),
    Binary(Binary),
}

fn unary_functions() -> impl Iterator<Item = Function> {
    Unary::ALL.iter().filter(|op| op.accepts(Lane::F32)).map(|&op| Function::Unary(op))
}

fn functions() -> impl Iterator<Item = Function> {
    unary_functions().chain([Binary::Pow, Binary::Atan2, Binary::Remainder].map(Function::Binary))
}

impl Function {
    /// In f64 the reference has an error of its own, which is allowed for.
    fn bound(self, lane: Lane) -> f64 {
        use Unary::*;
        match self {
            Function::Unary(Abs | Negate | Sign | Ceil | Floor | Round) | Function::Binary(Binary::Remainder) => 0.0,
            Function::Unary(Exp | Log | Tanh | Erf) if lane == Lane::F32 => 2.0,
            _ if lane == Lane::F32 => 4.0,
            _ => 5.0,
        }
    }

    fn run(self, context: &Context, lane: Lane, arguments: &[[f64; 2]]) -> Vec<f64> {
        let (dtype, shape) = (lane.dtype(), &[arguments.len()][..usize::from(arguments.len() > 1)]);
        let mut case = Case::new(shape, &vec![false; shape.len()]);
        let [x, y] = [0, 1].map(|at| {
            let bytes = match lane {
                Lane::F32 => arguments.iter().flat_map(|pair| (pair[at] as f32).to_le_bytes()).collect(),
                _ => arguments.iter().flat_map(|pair| pair[at].to_le_bytes()).collect(),
            };
            case.load(dtype, bytes, Layout::contiguous(shape))
        });
        let result = match self {
            Function::Unary(op) => case.push(Instruction::Unary(op, x), lane),
            Function::Binary(op) => case.push(Instruction::Binary(op, x, y), lane),
        };
        case.store(result, dtype, Layout::contiguous(shape));
        case.run(context)[0].chunks(dtype.size()).map(|bytes| Scalar::read(bytes, dtype).to_float(lane)).collect()
    }

    /// The greatest error, and where it is.
    fn worst(self, lane: Lane, arguments: &[[f64; 2]], results: &[f64]) -> (f64, [f64; 2]) {
        let exact = |[x, y]: [f64; 2]| match self {
            Function::Unary(op) => float_unary(op, x),
            Function::Binary(op) => float_binary(op, x, y),
        };
        let errors = arguments.iter().zip(results).map(|(&pair, &result)| (ulps(result, exact(pair), lane), pair));
        errors.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap()
    }
}

/// A wrong NaN, infinity or sign is infinitely far off.
fn ulps(actual: f64, exact: f64, lane: Lane) -> f64 {
    let rounded = if lane == Lane::F32 { exact as f32 as f64 } else { exact };
    if !rounded.is_finite() || !actual.is_finite() || actual.is_sign_negative() != exact.is_sign_negative() {
        let agrees = (actual.is_nan() && exact.is_nan()) || actual.to_bits() == rounded.to_bits();
        return if agrees { 0.0 } else { f64::INFINITY };
    }
    let binade = f64::from_bits(exact.to_bits() & 0x7ff << 52);
    let unit = match lane {
        Lane::F32 => binade.max(f32::MIN_POSITIVE.into()) * f64::from(f32::EPSILON),
        _ => binade.max(f64::MIN_POSITIVE) * f64::EPSILON,
    };
    (actual - exact).abs() / unit
}

fn edges() -> impl Iterator<Item = f64> + Clone {
    let sizes =
        [0.0, 5e-324, 1e-45, 1e-38, 0.5, 1.0, 2.0, 3.0, 10.0, 88.7, 89.4, 103.9, 709.7, 710.4, 745.0, 3.4e38, 1.7e308];
    sizes.into_iter().chain([f64::INFINITY, f64::NAN]).flat_map(|size| [size, -size])
}

/// Special values, every magnitude, the busy middle, and the neighbours of 1 and of multiples of π / 2.
fn samples(lane: Lane) -> Vec<[f64; 2]> {
    let mut rng = fastrand::Rng::with_seed(7);
    let mut sample = move || {
        let size = match rng.u8(..6) {
            0 if lane == Lane::F32 => f32::from_bits(rng.u32(..)).into(),
            0 => f64::from_bits(rng.u64(..)),
            1 => 1.0 + (rng.f64() - 0.5) * 0.5f64.powi(rng.i32(0..53)),
            2 => f64::from(rng.u32(..) >> rng.u8(8..32)) * std::f64::consts::FRAC_PI_2,
            3 => rng.f64() * 2f64.powi(rng.i32(-30..11)),
            _ => rng.f64() * 2f64.powi(rng.i32(0..4)),
        };
        if rng.bool() { size } else { -size }
    };
    let pairs = edges().flat_map(|x| edges().map(move |y| [x, y])).chain((0..100_000).map(|_| [sample(), sample()]));
    pairs.map(|pair| pair.map(|x| Scalar::from_float(x, lane.dtype()).to_float(lane))).collect()
}

fn same_bits(a: &[f64], b: &[f64]) -> bool {
    a.iter().zip(b).all(|(a, b)| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan()))
}

#[test]
fn sampled_errors_are_within_their_bounds_and_the_same_everywhere() {
    let mut failures = Vec::new();
    for lane in [Lane::F32, Lane::F64] {
        let arguments = samples(lane);
        for function in functions() {
            let results = function.run(&Context::serial(), lane, &arguments);
            let (error, at) = function.worst(lane, &arguments, &results);
            println!("{lane:?} {function:?}: {error:.2} at {at:?}");
            if error > function.bound(lane) {
                failures.push((lane, function, error, at));
            }
            for context in contexts().filter(|context| context.threads > 1) {
                assert!(same_bits(&function.run(&context, lane, &arguments), &results), "{function:?} on {context:?}");
            }
            for at in (0..4000).step_by(41) {
                let alone = function.run(&Context::serial(), lane, &arguments[at..=at]);
                assert!(same_bits(&alone, &results[at..=at]), "{function:?} of {:?} alone", arguments[at]);
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn round_results_are_exact() {
    use Unary::*;
    let ones =
        [(Exp, 0.0), (Cos, 0.0), (Cosh, 0.0), (Erfc, 0.0), (Tanh, 30.0), (Erf, 6.0), (Erf, 1e30), (Sigmoid, 99.0)];
    let zeros = [Expm1, Log1p, Sin, Tan, Asin, Atan, Sinh, Tanh, Asinh, Atanh, Erf, ErfInv].map(|op| (op, 0.0));
    let others = [
        (Log, 1.0, 0.0),
        (Acos, 1.0, 0.0),
        (Acosh, 1.0, 0.0),
        (Sigmoid, 0.0, 0.5),
        (Cbrt, 27.0, 3.0),
        (Expm1, -99.0, -1.0),
    ];
    let unary = ones.map(|(op, x)| (op, x, 1.0)).into_iter().chain(zeros.map(|(op, x)| (op, x, 0.0))).chain(others);
    let powers = [([2.0, 3.0], 8.0), ([-3.0, 5.0], -243.0), ([10.0, 7.0], 1e7), ([9.0, 0.5], 3.0), ([2.0, -2.0], 0.25)];
    let cases = unary.map(|(op, x, exact)| (Function::Unary(op), [x, x], exact));
    for (function, pair, exact) in cases.chain(powers.map(|(pair, exact)| (Function::Binary(Binary::Pow), pair, exact)))
    {
        for lane in [DType::F32, DType::F64].map(DType::lane) {
            assert_eq!(
                function.run(&Context::serial(), lane, &[pair; 3]),
                [exact; 3],
                "{function:?} of {pair:?} in {lane:?}"
            );
        }
    }
}

/// `FUSED_STEP=101` tries every 101st value only.
#[test]
#[ignore = "takes about an hour"]
fn every_f32_is_within_its_bound() {
    const BATCH: u64 = 1 << 20;
    let step: u64 = std::env::var("FUSED_STEP").map_or(1, |step| step.parse().unwrap());
    for function in unary_functions() {
        let batches = (0..1 << 32).step_by((BATCH * step) as usize).map(|first: u64| {
            let value = |at| f32::from_bits((first + at * step) as u32).into();
            let arguments: Vec<_> = (0..BATCH).map(|at| [value(at); 2]).collect();
            function.worst(Lane::F32, &arguments, &function.run(&Context::serial(), Lane::F32, &arguments))
        });
        let (error, [at, _]) = batches.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        println!("{function:?}: {error:.2} at {at:e}");
        assert!(error <= function.bound(Lane::F32));
    }
}
