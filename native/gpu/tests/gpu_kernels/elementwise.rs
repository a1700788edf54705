//! Every elementwise op and cast, on the values where GPUs and their compilers go wrong.

use excubecl_ir::{Binary, Compare, DType, Scalar, Unary};
use fastrand::Rng;

use crate::harness::{Check, Tolerance, floats};

const INTEGERS: [DType; 4] = [DType::S32, DType::U32, DType::S64, DType::U64];

/// Subnormals are left out, because a GPU may flush them.
fn edges(dtype: DType) -> Vec<Scalar> {
    let sizes =
        [0.0, 1e-30, 1e-10, 0.49999997, 0.5, 0.99999994, 1.0, 1.0000001, 1.5, 2.0, 2.5, 3.0, 7.0, 17.0, 88.5, 300.7];
    let large = [
        464.0,
        65520.0,
        8388609.0,
        8388610.0,
        2147483648.0,
        4294967296.0,
        1e19,
        2e19,
        1e30,
        3e38,
        f64::INFINITY,
        f64::NAN,
    ];
    let integers = [0, 1, 2, 3, 7, 31, 32, 33, 63, 64, 127, 128, 0x100_0001, 0x7fff_ffff, 0x8000_0000, 0xffff_ffff];
    let wide = [1 << 32, 0x1_0000_0101, 0x100_0001_0000_0001, 0x1234_5678_9abc_def1, (1 << 63) - 1, 1 << 63];
    if dtype.is_float() {
        sizes
            .into_iter()
            .chain(large)
            .flat_map(|size| [size, -size])
            .map(|value| Scalar::from_float(value, dtype))
            .collect()
    } else {
        integers
            .into_iter()
            .chain(wide)
            .flat_map(|size| [size, -size])
            .map(|value| Scalar::from_integer(value, dtype))
            .collect()
    }
}

/// Of every size, with more of them where functions change most.
fn spread(seed: u64, dtype: DType) -> Vec<Scalar> {
    let mut rng = Rng::with_seed(seed);
    let element = |at: usize| match (dtype.is_float(), at % 5) {
        (true, 0) => Scalar::from_float(f32::from_bits(rng.u32(0x0080_0000..0x7f80_0000)).into(), dtype),
        (true, 1) => Scalar::from_float(1.0 + (rng.f64() - 0.5) * 0.5f64.powi(rng.i32(0..20)), dtype),
        (true, kind) => Scalar::from_float((rng.f64() * 2.0 - 1.0) * [1.0, 10.0, 120.0][kind - 2], dtype),
        (false, _) => Scalar::from_integer((rng.i64(..) >> rng.u32(0..64)).into(), dtype),
    };
    (0..6001).map(element).collect()
}

fn singles(dtype: DType) -> Vec<Scalar> {
    [edges(dtype), spread(1, dtype)].concat()
}

pub fn pairs(dtype: DType) -> Vec<Vec<Scalar>> {
    let edges = edges(dtype);
    let (mut left, mut right): (Vec<_>, Vec<_>) =
        edges.iter().flat_map(|&a| edges.iter().map(move |&b| (a, b))).unzip();
    left.extend(spread(1, dtype).repeat(3));
    right.extend((0..3).flat_map(|shift| spread(2, dtype).into_iter().cycle().skip(shift).take(6001)));
    vec![left, right]
}

/// `edit` is that of a [`Check`].
pub fn check_unary_ops(dtype: DType, edit: Option<fn(&str) -> String>) {
    use Unary::*;
    for &op in Unary::ALL.iter().filter(|op| op.accepts(dtype.lane())) {
        let is_exact = matches!(op, Abs | Negate | Sign | Ceil | Floor | Round);
        let tolerance = if is_exact { Tolerance::Exact } else { Tolerance::Function(0.0) };
        let values = singles(dtype);
        let len = values.len();
        let check = Check::new(format!("{op:?} of {dtype:?}"), tolerance).portable().with(vec![values]);
        Check { edit, ..check }.run(|b| vec![b.parameter(dtype, &[len]).unary(op)]);
    }
}

pub fn check_binary_ops(dtype: DType, edit: Option<fn(&str) -> String>) {
    let len = pairs(dtype)[0].len();
    for &op in Binary::ALL.iter().filter(|op| op.accepts(dtype.lane())) {
        let tolerance = match op {
            Binary::Pow | Binary::Atan2 => Tolerance::Function(0.0),
            _ => Tolerance::Exact,
        };
        let check = Check::new(format!("{op:?} of {dtype:?}"), tolerance).portable().with(pairs(dtype));
        Check { edit, ..check }.run(|b| vec![b.parameter(dtype, &[len]).binary(op, b.parameter(dtype, &[len]))]);
    }
}

#[test]
fn unary_ops_match() {
    [DType::F32].into_iter().chain(INTEGERS).for_each(|dtype| check_unary_ops(dtype, None));
}

#[test]
fn binary_ops_and_comparisons_match() {
    for dtype in [DType::F32].into_iter().chain(INTEGERS) {
        check_binary_ops(dtype, None);
        let len = pairs(dtype)[0].len();
        Check::new(format!("comparing {dtype:?}"), Tolerance::Exact).portable().with(pairs(dtype)).run(|b| {
            let (x, y) = (b.parameter(dtype, &[len]), b.parameter(dtype, &[len]));
            Compare::ALL.iter().map(|&op| x.compare(op, y)).collect()
        });
    }
}

#[test]
fn f64_is_ordered() {
    let len = pairs(DType::F64)[0].len();
    Check::new("ordering f64", Tolerance::Exact).portable().with(pairs(DType::F64)).run(|b| {
        let (x, y) = (b.parameter(DType::F64, &[len]), b.parameter(DType::F64, &[len]));
        Compare::ALL.iter().map(|&op| x.compare(op, y)).chain([x.min(y), x.max(y)]).collect()
    });
}

#[test]
fn casts_match() {
    for from in DType::ALL {
        let mut values = singles(from);
        if from == DType::F64 {
            let beyond_f32 =
                [1e300, -1e39, 1e-300, 3.4028235677973366e38, 1.0 + 0.5f64.powi(24), 2147483647.5, -2147483648.5];
            values.extend(beyond_f32.map(|value| Scalar::from_float(value, from)));
        }
        let len = values.len();
        // A narrow type is its lane's once loaded, so only its own load and the way back need trying.
        let targets: Vec<_> = DType::ALL.into_iter().filter(|to| !from.is_narrow() || *to == DType::F32).collect();
        let check = Check::new(format!("casting {from:?}"), Tolerance::Exact).portable().with(vec![values]);
        check.run(|b| {
            let x = b.parameter(from, &[len]);
            targets.iter().map(|&to| x.cast(to)).collect()
        });
    }
}

#[test]
fn every_narrow_float_is_decoded_and_encoded_again() {
    for (float, bits) in
        [(DType::F16, DType::U16), (DType::BF16, DType::U16), (DType::F8E5M2, DType::U8), (DType::F8E4M3, DType::U8)]
    {
        let codes = (0..1 << float.bits()).filter(|&code| !float.decode(code).is_nan());
        let codes: Vec<_> = codes.map(|code| Scalar(code.into())).collect();
        let len = codes.len();
        Check::new(format!("{float:?}"), Tolerance::Exact).portable().with(vec![codes]).run(|b| {
            let value = b.parameter(bits, &[len]).bitcast(float);
            vec![value, value.unary(Unary::Negate).bitcast(bits)]
        });
    }
}

#[test]
fn no_identity_is_applied_that_loses_a_special_value() {
    let values = floats([f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -0.0, 0.0, -2.0, 3.0]);
    Check::new("identities", Tolerance::Exact).with(vec![values]).run(|b| {
        let (x, n) = (b.parameter(DType::F32, &[7]), b.parameter(DType::S32, &[7]));
        let zero = n.binary(Binary::BitwiseXor, n);
        vec![
            x.binary(Binary::Subtract, x),
            x + x.unary(Unary::Negate),
            x * 0.0,
            x + 0.0,
            x / 0.0,
            x.binary(Binary::Divide, x),
            x.not_equal(x),
            x + f64::INFINITY,
            x * zero.cast(DType::F32),
            zero.bitcast(DType::F32).unary(Unary::Log),
            n / zero,
        ]
    });
}

#[test]
fn a_long_chain_of_functions_is_one_shader() {
    let kernels = Check::new("a chain", Tolerance::Sum).portable().run(|b| {
        let powers = (50..70).map(|hundredths| f64::from(hundredths) / 100.0);
        vec![powers.fold(b.parameter(DType::F32, &[100]), |x, power| x.unary(Unary::Cos).binary(Binary::Pow, power))]
    });
    assert_eq!(kernels.len(), 1);
}
