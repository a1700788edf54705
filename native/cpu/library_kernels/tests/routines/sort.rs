//! Sorts and top-k, against the standard library's stable sort.

use std::cmp::Ordering;

use excubecl_ir::{Axis, DType, Routine, SortOutput};

use crate::{Data, lines, run};

fn random(rng: &mut fastrand::Rng, dtype: DType, len: usize) -> Data {
    if !dtype.is_float() {
        return Data::integers(dtype, (0..len).map(|_| rng.i128(..) >> rng.choice([0, 124]).unwrap()));
    }
    let special = Data::floats(dtype, [0.0, -0.0, f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 1.0, -1.0]);
    let mut bits = || if rng.u8(..8) == 0 { special.bits[rng.usize(..8)] } else { rng.u64(..) >> (64 - dtype.bits()) };
    Data { dtype, bits: (0..len).map(|_| bits()).collect() }
}

fn check(data: &Data, axis: Axis, keep: usize) {
    let (floats, integers) = (data.to_floats(), data.to_integers());
    let compare = |a: usize, b: usize| -> Ordering {
        match data.dtype.is_float() {
            true => floats[a].partial_cmp(&floats[b]).unwrap_or(floats[a].is_nan().cmp(&floats[b].is_nan())),
            false => integers[a].cmp(&integers[b]),
        }
    };
    for descending in [false, true] {
        let mut values = Data { dtype: data.dtype, bits: vec![0; axis.outer * keep * axis.inner] };
        let mut indices = Data { dtype: DType::S32, ..values.clone() };
        for (from, to) in lines(axis.outer, axis.len, axis.inner).zip(lines(axis.outer, keep, axis.inner)) {
            let mut order: Vec<_> = (0..axis.len).collect();
            order.sort_by(|&a, &b| if descending { compare(from[b], from[a]) } else { compare(from[a], from[b]) });
            for (to, index) in to.into_iter().zip(order) {
                (values.bits[to], indices.bits[to]) = (data.bits[from[index]], index as u64);
            }
        }
        for (output, expected) in [
            (SortOutput::Values, vec![&values]),
            (SortOutput::Indices, vec![&indices]),
            (SortOutput::Both, vec![&values, &indices]),
        ] {
            let routine = Routine::Sort { axis, descending, keep, output };
            assert!(run(&routine, &[data]).iter().eq(expected), "{routine:?} of {:?}", data.dtype);
        }
    }
}

#[test]
fn every_type_sorts_stably_and_keeps_its_bits() {
    let mut rng = fastrand::Rng::with_seed(1);
    for dtype in DType::ALL {
        for (outer, len, inner) in [(1, 1, 1), (3, 7, 1), (2, 33, 3), (9, 300, 1), (1, 1500, 2)] {
            let data = random(&mut rng, dtype, outer * len * inner);
            for keep in [1, 5, 16, 17, 150, len - 1, len].into_iter().filter(|keep| (1..=len).contains(keep)) {
                check(&data, Axis { outer, len, inner }, keep);
            }
        }
    }
}

#[test]
fn a_long_line_is_sorted_whether_shuffled_ordered_or_constant() {
    let (mut rng, len) = (fastrand::Rng::with_seed(2), 70_001);
    for dtype in [DType::F32, DType::F64] {
        let ordered = Data::floats(dtype, (0..len).map(|at| at as f64));
        for data in [random(&mut rng, dtype, len), ordered, Data::floats(dtype, vec![-0.0; len])] {
            [50, len].into_iter().for_each(|keep| check(&data, Axis { outer: 1, len, inner: 1 }, keep));
        }
    }
}
