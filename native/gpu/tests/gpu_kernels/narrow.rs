//! Narrow elements share words, and threads that store neighbours must not disturb each other.

use excubecl_frontend::Padding;
use excubecl_gpu::Limits;
use excubecl_ir::DType::{self, BF16, F8E4M3, F16, F32, S2, S8, S16, S32, U8};
use excubecl_ir::{Axis, Precision, Reduction, Routine, Scalar, SortOutput, Type};

use crate::harness::{Check, Tolerance, download, open, program};

#[test]
fn every_type_takes_the_bytes_that_it_does_on_the_host() {
    let Some(gpu) = open(Limits::PORTABLE) else { return };
    for dtype in DType::ALL {
        let ty = Type::new(dtype, 1 << 16);
        assert_eq!(gpu.allocate(ty).unwrap().size(), ty.size(), "{dtype:?}");
    }
}

/// The rows are odd, so that every place in a word begins and ends a run. Outputs start with random contents.
#[test]
fn stores_leave_the_rest_of_their_words() {
    for (dtype, rows, width) in [(U8, 9, 7), (S2, 9, 7), (F8E4M3, 9, 7), (S16, 9, 7), (BF16, 301, 333), (S8, 300, 332)]
    {
        Check::new(format!("storing {rows} x {width} of {dtype:?}"), Tolerance::Exact).portable().run(|b| {
            let (cache, update) = (b.parameter(dtype, &[rows + 40, width + 40]), b.parameter(dtype, &[rows, width]));
            let padding = [Padding { low: 1, high: 2, interior: 0 }, Padding { low: 1, high: 2, interior: 1 }];
            vec![
                cache.place(&[b.parameter(S32, &[]), b.parameter(S32, &[])], update),
                update.pad(1.0, &padding),
                b.concatenate(&[update, update.reverse(&[1])], 1),
                update.transpose(&[1, 0]),
                update.reduce(Reduction::Max, &[0]),
                update.reduce(Reduction::Min, &[1]),
            ]
        });
    }
}

#[test]
fn narrow_operands_are_packed_together_and_split() {
    for len in [33, 40_001] {
        Check::new(format!("many narrow operands of {len}"), Tolerance::Exact).tight().run(|b| {
            let greatest = (0..7).map(|_| b.parameter(S8, &[len]).reverse(&[0])).reduce(|a, b| a.max(b)).unwrap();
            [S8, U8, S16, F16, BF16, S2, F32].map(|dtype| (greatest + 1.0).cast(dtype)).into()
        });
    }
}

#[test]
fn narrow_elements_are_scattered_and_sorted() {
    for dtype in [U8, S16, BF16] {
        let indices = (0..999).map(|at| Scalar(at * 7 % 1501)).collect();
        Check::new(format!("putting {dtype:?}"), Tolerance::Exact).portable().with(vec![indices]).run(|b| {
            let indices = b.parameter(S32, &[999, 1]);
            vec![b.parameter(dtype, &[1501, 3]).scatter(indices, b.parameter(dtype, &[999, 3]), &[0], false)]
        });
        let axis = Axis { outer: 3, len: 101, inner: 3 };
        let sort = Routine::Sort { axis, descending: true, keep: 55, output: SortOutput::Values };
        Check::new(format!("sorting {dtype:?}"), Tolerance::Exact)
            .portable()
            .run(|b| b.routine(sort.clone(), &[b.parameter(dtype, &[909])], [&[495]]).to_vec());
    }
}

#[test]
fn one_of_several_puts_to_a_byte_wins_whole() {
    const COUNT: usize = 4000;
    let Some(gpu) = open(Limits::PORTABLE) else { return };
    let program = program(
        |b| vec![b.parameter(U8, &[7]).scatter(b.parameter(U8, &[COUNT, 1]), b.parameter(U8, &[COUNT]), &[0], false)],
        gpu.target(),
    );
    let upload = |bytes: Vec<u8>| gpu.upload(Type::new(U8, bytes.len()), &bytes).unwrap();
    // Each update has one bit, so a mixture of two shows. The last element gets none.
    let indices = upload((0..COUNT).map(|at| (at / 2 % 6) as u8).collect());
    let (updates, target) = (upload((0..COUNT).map(|at| 1 << (at % 7)).collect()), upload(vec![0xff; 7]));
    let kernel = gpu.prepare(&program.kernels[0], Precision::Exact).unwrap();
    gpu.launch(&kernel, &[&indices, &updates], &[&target]).unwrap();
    let bits: Vec<_> = download(&gpu, &target).iter().map(|byte| byte.count_ones()).collect();
    assert_eq!(bits, [1, 1, 1, 1, 1, 1, 8]);
}
