//! Scatter, scan, sort and the Fourier transforms.

use excubecl_frontend::{Builder, Tensor};
use excubecl_gpu::Limits;
use excubecl_ir::DType::{self, F16, F32, F64, S32, S64, U8, U64};
use excubecl_ir::{Axis, Precision, Reduction, Routine, Scalar, SortOutput, Type};

use crate::harness::{Check, Tolerance, download, floats, open, program};
use crate::stored::edited;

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
fn a_workgroup_adds_to_each_bin_of_a_histogram_once() {
    const BINS: usize = 3;
    const WORKGROUPS: usize = 24;
    const COUNT: usize = 256 * WORKGROUPS;
    let Some(gpu) = open(Limits::PORTABLE) else { return };
    let program = program(
        |b| {
            let bins = b.parameter(F32, &[BINS + 1]);
            vec![bins.scatter(b.parameter(S32, &[COUNT, 1]), b.parameter(F32, &[COUNT]), &[0], true)]
        },
        gpu.target(),
    );
    // The element after the bins counts, as an integer, the exchanges of the last loop, which adds to them.
    let counting = edited(&gpu.prepare(&program.kernels[0], Precision::Exact).unwrap(), &|wgsl| {
        let target = wgsl.lines().find_map(|line| line.split_once("read_write> ")?.1.split(':').next()).unwrap();
        let (before, after) = wgsl.split_at(wgsl.rfind("loop {").unwrap());
        let count = |line: &str| match line.contains("atomicExchange(") {
            true => format!("atomicAdd(&{target}[{BINS}], 1u);\n{line}\n"),
            false => format!("{line}\n"),
        };
        before.to_owned() + &after.lines().map(count).collect::<String>()
    });
    let indices: Vec<_> = (0..COUNT).map(|at| (at % BINS) as i32).collect();
    let indices = gpu.upload(Type::new(S32, COUNT), bytemuck::cast_slice(&indices)).unwrap();
    let ones = gpu.upload(Type::new(F32, COUNT), bytemuck::cast_slice(&[1f32; COUNT])).unwrap();
    let bins = gpu.upload(Type::new(F32, BINS + 1), &[0; 4 * (BINS + 1)]).unwrap();
    gpu.launch(&counting, &[&indices, &ones], &[&bins]).unwrap();
    let words: Vec<_> = download(&gpu, &bins).as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes)).collect();
    assert_eq!(words[..BINS], [((COUNT / BINS) as f32).to_bits(); BINS]);
    // An addition takes two, and two more each time that it meets another workgroup's.
    let (exchanges, least) = (words[BINS] as usize, 2 * BINS * WORKGROUPS);
    assert!((least..=least * WORKGROUPS).contains(&exchanges), "{exchanges} exchanges for {COUNT} updates");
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
