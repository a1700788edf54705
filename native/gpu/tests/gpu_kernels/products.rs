//! Matrix products, convolutions and attention, at sizes that reach each form of kernel.

use excubecl_frontend::{Conv, Padding};
use excubecl_ir::DType::{BF16, F32, S8, S16, S32, U8, U32};
use excubecl_ir::{Body, Reduction, Unary};

use crate::harness::{Check, Tolerance, floats};

#[test]
fn products_match_with_their_epilogues() {
    let sizes = [
        [1, 1, 1, 1],
        [3, 5, 7, 9],
        [1, 130, 67, 300],
        [70, 9, 12, 50],
        [2, 200, 24, 700],
        [1, 20, 520, 500],
        [1, 70, 68, 1100],
        [1, 67, 65, 1100],
        [1, 1, 1200, 300],
        [1, 3, 2, 40_000],
        [300, 2, 2, 2],
        [130, 129, 12 * 4, 3],
    ];
    for [batch, rows, columns, depth] in sizes {
        Check::new(format!("{batch} of {rows} x {columns} x {depth}"), Tolerance::Sum).run(|b| {
            let (x, bias) = (b.parameter(F32, &[batch, rows, depth]), b.parameter(F32, &[columns]));
            let (plain, transposed) =
                (b.parameter(F32, &[batch, depth, columns]), b.parameter(F32, &[batch, columns, depth]));
            vec![(x.matmul(plain) + bias).max(0.0), x.matmul(transposed.transpose(&[0, 2, 1])).transpose(&[2, 0, 1])]
        });
    }
}

#[test]
fn a_long_sum_of_equal_terms_stays_accurate() {
    let tenths = floats(vec![0.1; 8 * 4000]);
    Check::new("equal terms", Tolerance::Sum)
        .portable()
        .with(vec![tenths.clone(), tenths])
        .run(|b| vec![b.parameter(F32, &[8, 4000]).matmul(b.parameter(F32, &[4000, 8]))]);
}

#[test]
fn narrow_operands_are_widened() {
    Check::new("narrow products", Tolerance::Sum).portable().run(|b| {
        let (x, image) = (b.parameter(BF16, &[20, 33]), b.parameter(U8, &[33, 18]));
        vec![x.matmul(x.transpose(&[1, 0])), x.cast(F32).matmul(image.cast(F32))]
    });
}

#[test]
fn narrow_integers_sum_in_32_bits() {
    for (dtypes, sums) in [([S8, U8], S32), ([S16, S16], S32), ([U8, U8], U32)] {
        Check::new(format!("{dtypes:?} products"), Tolerance::Exact).portable().run(|b| {
            let [x, y] =
                [(dtypes[0], [9, 701]), (dtypes[1], [701, 9])].map(|(dtype, shape)| b.parameter(dtype, &shape));
            vec![x.cast(sums).matmul(y.cast(sums))]
        });
    }
}

#[test]
fn convolutions_match() {
    for (size, channels, features, feature_groups) in [(9, 3, 5, 1), (50, 24, 40, 1), (20, 8, 8, 8), (12, 8, 16, 2)] {
        let conv = Conv {
            strides: [2, 1][..].into(),
            padding: vec![Padding { low: 1, high: 1, interior: 0 }, Padding { low: -1, high: 2, interior: 0 }],
            kernel_dilation: [1, 2][..].into(),
            feature_groups,
            input_permutation: [0, 3, 1, 2].into(),
            kernel_permutation: [3, 2, 0, 1].into(),
            output_permutation: [0, 3, 1, 2].into(),
            ..Conv::plain(2)
        };
        Check::new(format!("convolving {size} x {channels}"), Tolerance::Sum).portable().run(|b| {
            let kernel = b.parameter(F32, &[3, 3, channels / feature_groups, features]);
            vec![b.parameter(F32, &[2, size, size, channels]).conv(kernel, &conv, F32)]
        });
    }
}

#[test]
fn attention_matches_under_any_mask() {
    for [queries, keys, depth] in [[1, 40, 16], [5, 300, 8], [32, 32, 32], [70, 150, 72]] {
        // The first query sees nothing at all, the second only the lowest scores, and the third no early key.
        let mask = (0..queries * keys).map(|at| match (at / keys, at % keys) {
            (0, _) if queries > 1 => f32::NEG_INFINITY,
            (1, _) => f32::MIN,
            (2, key) if key < keys / 2 => f32::NEG_INFINITY,
            (query, key) => {
                if key > query + keys / 3 {
                    f32::MIN
                } else {
                    0.0
                }
            }
        });
        let check = Check::new(format!("attention {queries} x {keys}"), Tolerance::Sum).with(vec![floats(mask)]);
        let kernels = check.run(|b| {
            let mask = b.parameter(F32, &[queries, keys]);
            let [query, key, value] =
                [queries, keys, keys].map(|len| b.parameter(F32, &[2, len, 3, depth]).transpose(&[0, 2, 1, 3]));
            let scores = query.matmul(key.transpose(&[0, 1, 3, 2])) * 0.7 + mask;
            let weights = (scores - scores.reduce_keeping(Reduction::Max, &[3])).unary(Unary::Exp);
            vec![(weights / weights.reduce_keeping(Reduction::Sum, &[3])).matmul(value)]
        });
        assert!(queries < 32 || kernels.iter().all(|kernel| matches!(kernel.body, Body::Attention(_))));
    }
}

#[test]
fn an_epilogue_of_too_many_buffers_still_runs() {
    let kernels = Check::new("a large epilogue", Tolerance::Sum).tight().run(|b| {
        let product = b.parameter(F32, &[100, 10]).matmul(b.parameter(F32, &[10, 100]));
        vec![(0..3).fold(product, |sum, _| sum + b.parameter(F32, &[100, 100]))]
    });
    assert_eq!(kernels.len(), 1);
}
