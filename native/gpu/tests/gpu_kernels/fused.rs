//! Views, lookups, partial stores and reductions, at sizes that reach each form of kernel.

use excubecl_frontend::{Padding, Tensor, Window};
use excubecl_ir::DType::{BF16, F16, F32, F64, S8, S32, S64, U8, U32, U64};
use excubecl_ir::{Reduction, Unary};

use crate::harness::{Check, Tolerance, floats};

fn softmax(x: Tensor) -> Tensor {
    let axis = [x.rank() - 1];
    let weights = (x - x.reduce_keeping(Reduction::Max, &axis)).unary(Unary::Exp);
    weights / weights.reduce_keeping(Reduction::Sum, &axis)
}

#[test]
fn views_are_read_in_place() {
    for (shape, dtype) in [([3, 5, 7], F32), ([4, 136, 128], F32), ([5, 121, 111], U8), ([2, 264, 128], S64)] {
        Check::new(format!("views of {shape:?}"), Tolerance::Exact).portable().run(|b| {
            let (x, row) = (b.parameter(dtype, &shape), b.parameter(dtype, &shape[2..]));
            let column = b.parameter(dtype, &[shape[1], 1]);
            vec![x.transpose(&[0, 2, 1]), x.reverse(&[2]).max(row) + column + b.iota(dtype, &shape, Some(2))]
        });
    }
}

#[test]
fn indices_of_every_type_are_clamped() {
    for (dtype, width) in [(S32, 5), (U32, 5), (S64, 5), (U64, 5), (S8, 5), (S32, 1024)] {
        Check::new(format!("indices of {dtype:?}"), Tolerance::Exact).portable().run(|b| {
            let (table, indices) = (b.parameter(F32, &[30, width]), b.parameter(dtype, &[70]));
            vec![table.take(indices, 0), table.take(indices, 1)]
        });
    }
}

#[test]
fn partial_stores_leave_the_rest() {
    for (width, dtype) in [(7, F16), (7, F64), (16384, F32)] {
        Check::new(format!("placing {dtype:?}"), Tolerance::Exact).portable().run(|b| {
            let (cache, update) = (b.parameter(dtype, &[45, width]), b.parameter(dtype, &[4, width]));
            let starts = [b.parameter(S32, &[]), b.full(0.0, S32, &[])];
            let padding = [Padding { low: 1, high: 2, interior: 1 }, Padding { low: -1, high: 3, interior: 0 }];
            vec![
                cache.place(&starts, update),
                update.pad(0.5, &padding),
                b.concatenate(&[update, update.reverse(&[0])], 1),
            ]
        });
    }
}

#[test]
fn reductions_match_along_any_axes() {
    let cases: [(&[usize], &[usize]); 10] = [
        (&[37], &[0]),
        (&[3, 1000], &[1]),
        (&[300, 7], &[0]),
        (&[3, 4, 5, 6], &[0, 2]),
        (&[300, 256], &[1]),
        (&[9001, 9], &[1]),
        (&[1100, 64], &[0]),
        (&[2001, 35], &[0]),
        (&[100_003], &[0]),
        (&[40, 3, 600], &[0, 2]),
    ];
    for (shape, axes) in cases {
        Check::new(format!("reducing {axes:?} of {shape:?}"), Tolerance::Sum).run(|b| {
            let (x, n) = (b.parameter(F32, shape), b.parameter(S64, shape));
            let doubled = x * 2.0;
            let sum = doubled.unary(Unary::Abs).reduce(Reduction::Sum, axes);
            vec![doubled, sum + 1.0, x.reduce(Reduction::Max, axes), (n * 1e9).reduce(Reduction::Sum, axes)]
        });
    }
}

#[test]
fn every_reduction_matches_and_keeps_nan() {
    let values = (0..400).map(|at| if at == 123 { f32::NAN } else { 0.8 + (at % 7) as f32 * 0.07 });
    Check::new("reductions", Tolerance::Function(0.0)).with(vec![floats(values)]).run(|b| {
        let operands = [F32, S32, U64].map(|dtype| b.parameter(dtype, &[10, 40]));
        operands.iter().flat_map(|x| Reduction::ALL.iter().map(|&reduction| x.reduce(reduction, &[1]))).collect()
    });
}

#[test]
fn rows_are_visited_again() {
    for (shape, dtype) in [([5, 3], F32), ([7, 333], BF16), ([180, 384], F32), ([2, 50_257], F32)] {
        let kernels = Check::new(format!("softmax of {shape:?}"), Tolerance::Sum)
            .run(|b| vec![softmax(b.parameter(dtype, &shape))]);
        assert!(kernels.iter().all(|kernel| kernel.fused().is_some_and(|fused| fused.revisits_rows())));
    }
    Check::new("softmax of columns", Tolerance::Sum)
        .run(|b| vec![softmax(b.parameter(F32, &[3000, 36]).transpose(&[1, 0])).transpose(&[1, 0])]);
}

#[test]
fn windows_are_pooled() {
    let [whole, sliding] = [(1, 1), (3, 2)].map(|(size, stride)| Window { size, stride, dilation: 1 });
    for shape in [[2, 9, 8, 3], [1, 45, 45, 16]] {
        Check::new(format!("pooling {shape:?}"), Tolerance::Exact).run(|b| {
            vec![
                b.parameter(F32, &shape)
                    .windows(&[whole, sliding, sliding, whole])
                    .reduce(Reduction::Max, &[4, 5, 6, 7]),
            ]
        });
    }
}

#[test]
fn more_operands_than_bindings_still_run() {
    // The longer ones also span several buffers each.
    for len in [33, 10_001] {
        let kernels = Check::new(format!("many operands of {len}"), Tolerance::Sum).tight().run(|b| {
            let sum = (0..12).map(|_| b.parameter(F32, &[len])).reduce(|a, b| a + b).unwrap();
            vec![sum, sum * 2.0, sum.cast(S64)]
        });
        assert!(kernels.iter().all(|kernel| kernel.inputs.len() == 12));
    }
}

#[test]
fn tensors_larger_than_a_buffer_are_split() {
    Check::new("split tensors", Tolerance::Sum).tight().run(|b| {
        let (table, indices) = (b.parameter(F32, &[37, 300]), b.parameter(S64, &[9]));
        let x = b.parameter(F32, &[2, 300]);
        let scattered = table.scatter(indices.reshape(&[9, 1]), b.parameter(F32, &[9, 300]), &[0], true);
        vec![
            table.take(indices, 0),
            x.matmul(table.transpose(&[1, 0])),
            softmax(table),
            table.transpose(&[1, 0]),
            scattered,
        ]
    });
}
