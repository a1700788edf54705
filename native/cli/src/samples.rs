//! The programs of the self-check. Between them they reach every kind of GPU kernel, at sizes that are multiples of
//! no vector or tile, and every elementwise op, at the values where drivers differ.

use excubecl_frontend::{Builder, Conv, Padding, Tensor};
use excubecl_ir::DType::{self, *};
use excubecl_ir::{Axis, Binary, Compare, Function, Lane, Reduction, Routine, SortOutput, Unary};

use crate::Result;

type Sample = for<'b> fn(&'b Builder) -> Vec<Tensor<'b>>;

const SAMPLES: &[(&str, Sample)] = &[
    ("unary ops on f32", |builder| {
        let x = builder.parameter(F32, &[1001]) * 0.9;
        Unary::ALL.iter().filter(|op| op.accepts(Lane::F32)).map(|&op| x.unary(op)).collect()
    }),
    ("binary ops on f32", |builder| {
        let [x, y] = [(); 2].map(|()| builder.parameter(F32, &[1001]) * 0.25);
        Binary::ALL.iter().filter(|op| op.accepts(Lane::F32)).map(|&op| (x + 2.0).binary(op, y + 1.5)).collect()
    }),
    ("NaN and infinity", |builder| {
        let values = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, 1.0, -2.5];
        let x = builder.literal(values.map(f32::to_le_bytes).concat(), F32, &[6, 1]);
        let y = x.reshape(&[6]) * builder.parameter(U8, &[6]).max(1.0).cast(F32);
        let comparisons = Compare::ALL.iter().map(|&op| x.compare(op, y));
        comparisons.chain([x.min(y), x.max(y), x * y, x - y, x / y, y.unary(Unary::Tanh), y.cast(S32)]).collect()
    }),
    ("ops on s32", |builder| integer_ops(builder, S32)),
    ("ops on u64", |builder| integer_ops(builder, U64)),
    ("narrow types", |builder| {
        let x = builder.parameter(F32, &[1001]) * 128.0;
        [U8, S8, S16, F16, BF16].map(|dtype| x.cast(dtype)).into()
    }),
    ("transpose, pad and join", |builder| {
        let x = builder.parameter(F32, &[131, 67]);
        let padded = x.reverse(&[0]).pad(-1.0, &[Padding { low: 1, high: 2, interior: 1 }; 2]);
        vec![x.transpose(&[1, 0]), padded, builder.concatenate(&[x, x * 2.0], 1)]
    }),
    ("row, column and whole reductions", |builder| {
        let x = builder.parameter(F32, &[301, 1027]);
        vec![x.reduce(Reduction::Max, &[1]), x.reduce(Reduction::Sum, &[0]), (x * x).reduce(Reduction::Sum, &[0, 1])]
    }),
    ("softmax", |builder| vec![softmax(builder.parameter(F32, &[37, 1027]))]),
    ("matmul with an epilogue", |builder| {
        let product = builder.parameter(F32, &[131, 259]).matmul(builder.parameter(F32, &[259, 77]));
        vec![(product + builder.parameter(F32, &[77])).max(0.0)]
    }),
    ("f16 and bf16 matmuls, on any matrix units", |builder| {
        let multiply = |dtype, [rows, depth, columns]: [usize; 3]| {
            builder
                .parameter(dtype, &[rows, depth])
                .cast(F32)
                .matmul(builder.parameter(dtype, &[depth, columns]).cast(F32))
        };
        vec![multiply(F16, [131, 259, 77]), multiply(BF16, [131, 520, 72])]
    }),
    ("vector by matrix", |builder| vec![builder.parameter(F32, &[1, 515]).matmul(builder.parameter(F32, &[515, 301]))]),
    ("attention", |builder| {
        let [query, key, value] = [(); 3].map(|()| builder.parameter(F32, &[3, 70, 32]));
        vec![softmax(query.matmul(key.transpose(&[0, 2, 1])) * 0.125).matmul(value)]
    }),
    ("convolution", |builder| {
        let (image, kernel) = (builder.parameter(F32, &[2, 5, 23, 19]), builder.parameter(F32, &[17, 5, 3, 3]));
        vec![image.conv(kernel, &Conv::plain(2), F32)]
    }),
    ("gather, scatter and update", |builder| {
        let (table, indices) = (builder.parameter(F32, &[97, 33]), scattered(builder, U32, 301) % 97.0);
        let rows = table.take(indices, 0);
        let start = builder.parameter(S32, &[]);
        let updated = table.place(&[start + 3.0, start], rows.slice(&[0, 0], &[5, 7], &[1, 1]));
        vec![table.scatter(indices.reshape(&[301, 1]), rows, &[0], true), updated]
    }),
    ("cumulative sum", |builder| {
        let scan =
            Routine::Scan { reduction: Reduction::Sum, axis: Axis { outer: 3, len: 5003, inner: 1 }, reverse: false };
        builder.routine(scan, &[builder.parameter(F32, &[3, 5003])], [&[3, 5003]]).into()
    }),
    ("sort", |builder| {
        let axis = Axis { outer: 3, len: 5003, inner: 1 };
        let sort = Routine::Sort { axis, descending: true, keep: 5003, output: SortOutput::Both };
        builder.routine(sort, &[builder.parameter(F32, &[3, 5003])], [&[3, 5003]; 2]).into()
    }),
    ("Fourier transform", |builder| {
        let fft = Routine::Fft { rows: 3, len: 400, inverse: false };
        builder.routine(fft, &[builder.parameter(F32, &[3, 400, 2])], [&[3, 400, 2]]).into()
    }),
    ("loop and branch", |builder| {
        let initial = [builder.full(0.0, S32, &[]), builder.parameter(F32, &[67])];
        builder.while_loop(
            &initial,
            |state| state[0].less(40.0),
            |state| {
                let is_odd = (state[0] % 2.0).equal(1.0);
                vec![state[0] + 1.0, builder.cond(is_odd, || vec![state[1] * 0.75], || vec![state[1] + initial[1]])[0]]
            },
        )
    }),
];

pub fn all() -> Result<Vec<(String, Function)>> {
    let build = |&(name, sample): &(&str, Sample)| {
        let builder = Builder::new();
        Ok((name.into(), builder.finish(&sample(&builder))?))
    };
    SAMPLES.iter().map(build).collect()
}

fn softmax(x: Tensor) -> Tensor {
    let axis = [x.rank() - 1];
    let exponentials = (x - x.reduce_keeping(Reduction::Max, &axis)).unary(Unary::Exp);
    exponentials / exponentials.reduce_keeping(Reduction::Sum, &axis)
}

/// Integers that are spread over the type's whole range.
fn scattered(builder: &Builder, dtype: DType, len: usize) -> Tensor<'_> {
    let x = (builder.iota(dtype, &[len], None) + builder.parameter(dtype, &[len])) * 1_664_525.0;
    x * x * x
}

/// The second operand is small, so that there are shifts within and beyond the width, and divisions by zero.
fn integer_ops(builder: &Builder, dtype: DType) -> Vec<Tensor<'_>> {
    let (x, y) = (scattered(builder, dtype, 1001), scattered(builder, dtype, 1001) % 71.0);
    let unary = Unary::ALL.iter().filter(|op| op.accepts(dtype.lane())).map(|&op| x.unary(op));
    unary.chain(Binary::ALL.iter().filter(|op| op.accepts(dtype.lane())).map(|&op| x.binary(op, y))).collect()
}
