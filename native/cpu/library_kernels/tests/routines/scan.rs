//! Scans, against a plain loop.

use excubecl_ir::{Axis, DType, Reduction, Routine};

use crate::{Data, lines, run, same_floats};

fn scanned<T: Copy>(mut values: Vec<T>, axis: Axis, reverse: bool, combine: impl Fn(T, T) -> T) -> Vec<T> {
    for mut line in lines(axis.outer, axis.len, axis.inner) {
        if reverse {
            line.reverse();
        }
        line.windows(2).for_each(|pair| values[pair[1]] = combine(values[pair[0]], values[pair[1]]));
    }
    values
}

fn cases() -> impl Iterator<Item = (Routine, Reduction, Axis, bool)> {
    let shapes = [(1, 1, 1), (3, 4, 1), (2, 5, 1), (700, 103, 1), (4, 9, 3), (1, 30, 2100), (5, 1, 70)];
    shapes.into_iter().flat_map(|(outer, len, inner)| {
        let axis = Axis { outer, len, inner };
        Reduction::ALL.iter().flat_map(move |&reduction| {
            [false, true].map(|reverse| (Routine::Scan { reduction, axis, reverse }, reduction, axis, reverse))
        })
    })
}

#[test]
fn integer_scans_wrap() {
    let mut rng = fastrand::Rng::with_seed(3);
    for (routine, reduction, axis, reverse) in cases() {
        let combine = [i128::wrapping_add, i128::wrapping_mul, i128::min, i128::max][reduction as usize];
        for dtype in [DType::S32, DType::U32, DType::S64, DType::U64] {
            let data = Data::integers(dtype, (0..axis.outer * axis.len * axis.inner).map(|_| rng.i128(..) | 1));
            let expected = Data::integers(dtype, scanned(data.to_integers(), axis, reverse, combine));
            assert!(run(&routine, &[&data]) == [expected], "{routine:?} of {dtype:?}");
        }
    }
}

#[test]
fn float_scans_carry_nan() {
    let mut rng = fastrand::Rng::with_seed(4);
    for (routine, reduction, axis, reverse) in cases() {
        let combine = |a: f64, b: f64| {
            if (a + b).is_nan() { f64::NAN } else { [a + b, a * b, a.min(b), a.max(b)][reduction as usize] }
        };
        for dtype in [DType::F32, DType::F64] {
            // Sums and products of these are exact in any order.
            let mut value = || if rng.u8(..150) == 0 { f64::NAN } else { rng.choice([-2.0, -0.5, 0.5, 2.0]).unwrap() };
            let data = Data::floats(dtype, (0..axis.outer * axis.len * axis.inner).map(|_| value()));
            let expected = scanned(data.to_floats(), axis, reverse, combine);
            assert!(same_floats(&run(&routine, &[&data])[0].to_floats(), &expected), "{routine:?} of {dtype:?}");
        }
    }
}

#[test]
fn a_long_f32_sum_does_not_drift() {
    for inner in [1, 2] {
        let axis = Axis { outer: 1, len: 300_000, inner };
        let data = Data::floats(DType::F32, vec![0.1; axis.len * inner]);
        let sums = run(&Routine::Scan { reduction: Reduction::Sum, axis, reverse: false }, &[&data]);
        let exact = (0..axis.len * inner).map(|at| (at / inner + 1) as f64 * f64::from(0.1f32));
        assert!(sums == [Data::floats(DType::F32, exact)]);
    }
}
