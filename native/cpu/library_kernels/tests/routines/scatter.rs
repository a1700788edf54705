//! Scatter, against a plain loop.

use excubecl_ir::{DType, DynamicAxis, Layout, Routine, Scatter};

use crate::{Data, run};

fn check(rng: &mut fastrand::Rng, scatter: Scatter, len: usize, dtype: DType, index_type: DType) {
    let mut random = |len| match dtype.is_float() {
        true => Data::floats(dtype, (0..len).map(|_| rng.f64() * 8.0)),
        false => Data::integers(dtype, (0..len).map(|_| rng.i128(..))),
    };
    let (target, updates) = (random(len), random(scatter.count * scatter.slice.len()));
    let axes = scatter.axes.iter().cycle().take(scatter.count * scatter.axes.len());
    let mut index = |limit| if rng.u8(..20) == 0 { rng.i128(..) } else { rng.i128(-1..=limit as i128 + 1) };
    let indices = Data::integers(index_type, axes.map(|axis| index(axis.limit)));
    let mut expected = target.clone();
    for (indices, updates) in
        indices.to_integers().chunks(scatter.axes.len()).zip(updates.bits.chunks(scatter.slice.len()))
    {
        let steps = indices.iter().zip(&scatter.axes);
        if steps.clone().all(|(index, axis)| (0..=axis.limit as i128).contains(index)) {
            let offset: usize = steps.map(|(&index, axis)| index as usize * axis.stride).sum();
            for (at, &new) in updates.iter().enumerate() {
                let old = &mut expected.bits[offset + scatter.slice.position(at)];
                *old = match dtype {
                    _ if !scatter.add => new,
                    DType::F32 => (f32::from_bits(*old as u32) + f32::from_bits(new as u32)).to_bits().into(),
                    DType::F64 => (f64::from_bits(*old) + f64::from_bits(new)).to_bits(),
                    _ => old.wrapping_add(new) & u64::MAX >> (64 - dtype.bits()),
                };
            }
        }
    }
    let routine = Routine::Scatter(scatter);
    assert!(run(&routine, &[&target, &indices, &updates]) == [expected], "{routine:?} of {dtype:?} at {index_type:?}");
}

#[test]
fn updates_apply_in_order_and_those_out_of_range_are_skipped() {
    let mut rng = fastrand::Rng::with_seed(5);
    let shape = [5, 7, 67];
    let whole = Layout::contiguous(&shape);
    let axis = |axis: usize| DynamicAxis { stride: whole.strides[axis] as usize, limit: shape[axis] - 1 };
    let mut forms: Vec<_> = [&[0][..], &[1], &[2], &[0, 1], &[2, 0], &[0, 1, 2]]
        .map(|axes| (axes.iter().map(|&at| axis(at)).collect(), whole.select((0..3).filter(|at| !axes.contains(at)))))
        .into();
    let overlapping = Layout::from_axes([(200, 1)], 3);
    forms.push((vec![DynamicAxis { stride: 2, limit: 100 }], overlapping));
    let mut index_types = DType::ALL.into_iter().filter(|dtype| !dtype.is_float()).cycle();
    for (axes, slice) in forms {
        for (dtype, add) in DType::ALL.into_iter().flat_map(|dtype| [(dtype, false), (dtype, !dtype.is_narrow())]) {
            let scatter = Scatter { count: rng.usize(1..700), axes: axes.clone(), slice: slice.clone(), add };
            check(&mut rng, scatter, whole.len(), dtype, index_types.next().unwrap());
        }
        index_types.next();
    }
}

#[test]
fn short_runs_keep_their_order_whether_or_not_slices_overlap() {
    let mut rng = fastrand::Rng::with_seed(8);
    for (len, runs) in (2..=17).flat_map(|len| [(len, 1), (len, 3)]) {
        for (stride, add) in [(len, true), (len, false), (1, true), (1, false)] {
            let slice = Layout::from_axes([(runs, 200), (len, 1)], 2);
            let scatter = Scatter { count: 300, axes: vec![DynamicAxis { stride, limit: 9 }], slice, add };
            check(&mut rng, scatter, 600, DType::F32, DType::S64);
        }
    }
}

#[test]
fn a_crowded_histogram_adds_to_its_target() {
    let mut rng = fastrand::Rng::with_seed(16);
    for dtype in [DType::S32, DType::U64, DType::F32] {
        let axes = vec![DynamicAxis { stride: 1, limit: 99 }];
        let scatter = Scatter { count: 50_001, axes, slice: Layout::contiguous(&[]), add: true };
        check(&mut rng, scatter, 100, dtype, DType::S32);
    }
}
