//! Each rule fires where it should, and not on a near miss.

use excubecl_compiler::compile_without_rules;
use excubecl_frontend::{Builder, Conv, Tensor};
use excubecl_ir::{Binary, Body, DType, Lane, Reduction, Target, Unary};

use crate::{attention, compiled, compiled_for, graph, input, kinds};

/// `build` is called with `true` for the match, and `false` for the near miss.
#[track_caller]
fn check(rule: &str, build: impl for<'b> Fn(&'b Builder, bool) -> Tensor<'b>) {
    for matches in [true, false] {
        let fired = compiled(|builder| vec![build(builder, matches)]).report.rules;
        assert_eq!(fired.iter().any(|(name, _)| *name == rule), matches, "{fired:?}");
    }
}

fn pick<T>(matches: bool, hit: T, miss: T) -> T {
    if matches { hit } else { miss }
}

#[test]
fn views() {
    check("compose-views", |b, hit| {
        input(b, &[2, 3]).transpose(&[1, 0]).reshape(pick(hit, &[3, 2], &[2, 3])).transpose(&[1, 0])
    });
    check("view-of-literal", |b, hit| b.literal(vec![1, 2, 3], DType::U8, &[3]).slice_axis(0, 1, pick(hit, 1, 2)));
    check("view-of-part", |b, hit| {
        b.concatenate(&[input(b, &[4]), input(b, &[4])], 0).slice_axis(0, pick(hit, 5, 3), 2)
    });
    check("view-of-gather", |b, hit| {
        let rows = input(b, &[9, 4]).take(b.parameter(DType::S32, &[3]), 0);
        if hit { rows.transpose(&[1, 0]) } else { rows.broadcast(&[2, 3, 4]) }
    });
    check("gather-of-view", |b, hit| {
        let table = input(b, &[9, 4]);
        pick(hit, table.transpose(&[1, 0]), table.reverse(&[0])).take(b.parameter(DType::S32, &[3]), 0)
    });
    check("gather-before-widening", |b, hit| {
        let table = b.parameter(pick(hit, DType::S8, DType::F64), &[9, 4]).cast(DType::F32);
        (table * 0.5).take(b.parameter(DType::S32, &[3]), 0)
    });
    check("static-index", |b, hit| {
        let [frame, sample] = [0, 1].map(|axis| b.iota(DType::S32, &[5, 8], Some(axis)));
        input(b, &[24]).take(frame * pick(hit, 4.0, 5.0) + sample, 0)
    });
    check("simplify-layout", |b, hit| input(b, &[2, 3, 4]).transpose(pick(hit, &[2, 0, 1], &[2, 1, 0])));
    check("absorb-index-view", |b, hit| {
        let indices = b.parameter(DType::S32, &[3]);
        input(b, &[9, 4]).take(pick(hit, indices.reverse(&[0]), indices * indices), 0)
    });
    check("static-start", |b, hit| {
        let start = pick(hit, b.full(1.0, DType::S32, &[]), b.parameter(DType::S32, &[])) + 1.0;
        input(b, &[9]).place(&[start], input(b, &[4]))
    });
    check("scatter-in-runs", |b, hit| {
        let [frame, sample] = [0, 1].map(|axis| b.iota(DType::S32, &[5, 8], Some(axis)));
        let indices = (frame * pick(hit, 4.0, 5.0) + sample).reshape(&[40, 1]);
        input(b, &[24]).scatter(indices, input(b, &[40]), &[0], true)
    });
    check("fill-only-borders", |b, hit| {
        let (starts, shape) = ([1.0, 2.0].map(|start| b.full(start, DType::S32, &[])), &[100, 100]);
        pick(hit, b.full(0.0, DType::F32, shape), input(b, shape)).place(&starts, input(b, &[90, 90]))
    });
    check("static-index", |b, hit| input(b, &[9, 4]).take(b.iota(DType::S32, &[pick(hit, 9, 10)], None), 0));
}

#[test]
fn few_lookups_do_not_make_their_table() {
    check("gather-before-computing", |b, hit| {
        input(b, &[300]).unary(Unary::Exp).take(b.parameter(DType::S32, &[pick(hit, 3, 100)]), 0)
    });
    check("gather-before-joining", |b, hit| {
        let joined = b.concatenate(&[input(b, &[1000]), input(b, &[1000])], 0);
        joined.take(b.parameter(DType::S32, &[pick(hit, 3, 30)]), 0)
    });
    check("gather-before-reducing", |b, hit| {
        input(b, &[64, 9]).reduce(Reduction::Max, &[1]).take(b.parameter(DType::S32, &[pick(hit, 3, 30)]), 0)
    });
    check("gather-before-reordering", |b, hit| {
        let flat = input(b, &[50, 40]).transpose(&[1, 0]).reshape(&[2000]);
        flat.take(b.parameter(DType::S32, &[pick(hit, 3, 300)]), 0)
    });
    check("gather-of-gather", |b, hit| {
        let row = input(b, &[9, 40]).take(b.parameter(DType::S32, &[1]), 0);
        row.take(b.parameter(DType::S32, &[pick(hit, 3, 30)]), 1)
    });
}

#[test]
fn algebra_keeps_special_values() {
    check("drop-identity", |b, hit| input(b, &[8]) + pick(hit, -0.0, 0.0));
    check("drop-identity", |b, hit| input(b, &[8]) * pick(hit, 1.0, 0.0));
    check("power-to-product", |b, hit| input(b, &[8]).binary(Binary::Pow, pick(hit, 3.0, 0.5)));
    check("power-to-root", |b, hit| input(b, &[8]).binary(Binary::Pow, pick(hit, -0.5, 1.5)));
    check("decode-to-narrow", |b, hit| {
        let dtype = pick(hit, DType::F32, DType::F16);
        b.quantized_parameter(excubecl_ir::Quantized { bits: 4, lines: 16, depth: 64, is_depth_last: true, dtype })
            .cast(DType::BF16)
    });
    check("divide-by-power-of-two", |b, hit| input(b, &[8]) / pick(hit, -4.0, 3.0));
    check("divide-by-shifting", |b, hit| b.parameter(DType::S32, &[8]) % pick(hit, 4.0, -4.0));
    check("test-low-bits", |b, hit| (b.parameter(DType::S32, &[8]) % 4.0).equal(pick(hit, 0.0, 1.0)));
    check("test-truth-once", |b, hit| {
        let truth = input(b, &[8]).less(1.0);
        pick(hit, truth | truth.reverse(&[0]), truth + truth).not_equal(0.0)
    });
    check("fold-constants", |b, hit| b.full(2.0, pick(hit, DType::S32, DType::F32), &[4]) + 3.0);
}

#[test]
fn work_moves_to_where_it_is_least() {
    check("compute-before-broadcast", |b, hit| {
        input(b, &[8]).broadcast(&[4, 8]) + input(b, pick(hit, &[1, 8], &[4, 1]))
    });
    check("compute-before-join", |b, hit| {
        let halves = [(); 2].map(|()| input(b, &[8]).unary(Unary::Exp));
        b.concatenate(&halves, 0) * input(b, pick(hit, &[1], &[16]))
    });
    check("add-slice-in-place", |b, hit| {
        let padded = |row| {
            b.full(0.0, DType::F32, &[20, 4])
                .place(&[row, 0.0].map(|at| b.full(at, DType::S32, &[])), input(b, &[2, 4]))
        };
        padded(3.0) + padded(pick(hit, 5.0, 4.0))
    });
    check("slice-before-dot", |b, hit| {
        let product = input(b, &[8, 32]).matmul(input(b, &[32, 50]));
        if hit { product.slice_axis(0, 7, 1) } else { product.reverse(&[0]) }
    });
}

#[test]
fn contractions() {
    check("absorb-into-dot", |b, hit| {
        let x = input(b, &[8, 8]);
        pick(hit, x.transpose(&[1, 0]), x.unary(Unary::Exp)).matmul(x)
    });
    check("sum-of-products", |b, hit| {
        (input(b, &[8, 1, 16]) * input(b, &[pick(hit, 1, 8), 9, 16])).reduce(Reduction::Sum, &[2])
    });
    check("sum-of-products", |b, hit| {
        let x = b.parameter(pick(hit, DType::S32, DType::S64), &[8, 8]);
        x.matmul(x)
    });
    check("thin-dot-to-sum", |b, hit| {
        let conv = Conv { feature_groups: pick(hit, 8, 1), ..Conv::plain(2) };
        input(b, &[1, 8, 9, 9]).conv(input(b, &[8, pick(hit, 1, 8), 3, 3]), &conv, DType::F32)
    });
}

#[test]
fn narrow_integers_are_multiplied_as_floats_only_while_that_is_exact() {
    for (depth, lane) in [(1024, Lane::F32), (1025, Lane::S32)] {
        let program = compiled(|b| {
            let [x, y] = [[8, depth], [depth, 8]].map(|shape| b.parameter(DType::S8, &shape).cast(DType::S32));
            vec![x.matmul(y)]
        })
        .program;
        assert_eq!(program.kernels.len(), 1, "the operands are read as they are stored");
        assert!(matches!(&program.kernels[0].body, Body::Product(product) if product.lane == lane));
    }
}

#[test]
fn quantized_weights_are_read_as_stored_unless_their_cast_rounds() {
    for (weights, kernels) in [(DType::S8, 1), (DType::U8, 1), (DType::F8E4M3, 1), (DType::S16, 2)] {
        for dtype in [DType::BF16, DType::F16] {
            let graph =
                compiled(|b| vec![b.parameter(dtype, &[8, 32]).matmul(b.parameter(weights, &[32, 8]).cast(dtype))]);
            assert_eq!(graph.program.kernels.len(), kernels, "{weights:?} as {dtype:?}");
        }
    }
}

#[test]
fn loops() {
    check("unroll-loop", |b, hit| {
        let state = [b.full(0.0, DType::S32, &[]), input(b, &[8])];
        b.while_loop(&state, |s| s[0].less(pick(hit, 4.0, 400.0)), |s| vec![s[0] + 1.0, s[1] * s[1]])[1]
    });
    check("count-trips", |b, hit| {
        let state = [b.parameter(DType::S32, &[]), input(b, &[8])];
        b.while_loop(&state, |s| s[0].less(400.0), |s| vec![s[0] + pick(hit, 1.0, 2.0), s[1] * s[1]])[1]
    });
    check("count-trips", |b, hit| {
        let state = [b.parameter(DType::S32, &[]), input(b, &[8])];
        b.while_loop(&state, |s| s[0].greater(0.0), |s| vec![s[0] - pick(hit, 1.0, -1.0), s[1] * s[1]])[1]
    });
    // A scan, unless its last trips write to the same place.
    check("batch-trips", |b, hit| {
        let (inputs, zero) = (input(b, &[100, 8]), b.full(0.0, DType::S32, &[]));
        let trip = |s: &[_]| {
            let starts = [s[0], zero];
            let next = inputs.dynamic_slice(&starts, &[1, 8], &[1, 1]) + s[1] * 0.5;
            vec![s[0] + 1.0, next, s[2].place(&starts, next)]
        };
        b.while_loop(&[zero, input(b, &[1, 8]), input(b, &[100, 8])], |s| s[0].less(pick(hit, 100.0, 101.0)), trip)[2]
    });
    check("multiply-for-all-trips", |b, hit| {
        let (inputs, weights, zero) = (input(b, &[100, 32]), input(b, &[32, 32]), b.full(0.0, DType::S32, &[]));
        let trip = |s: &[_]| {
            let x = inputs.dynamic_slice(&[s[0], zero], &[1, 32], &[1, 1]);
            vec![s[0] + 1.0, pick(hit, x, x + s[1]).matmul(weights) + s[1].matmul(weights)]
        };
        b.while_loop(&[zero, input(b, &[1, 32])], |s| s[0].less(100.0), trip)[1]
    });
    check("batch-trips", |b, hit| {
        let state = [b.parameter(DType::S32, &[]), input(b, &[8])];
        b.while_loop(&state, |s| s[0].less(400.0), |s| vec![s[0] + 1.0, s[1] * pick(hit, s[1], s[1].reverse(&[0]))])[1]
    });
    check("constant-branch", |b, hit| {
        let (x, predicate) = (input(b, &[8]), pick(hit, b.full(1.0, DType::U8, &[]), b.parameter(DType::U8, &[])));
        b.cond(predicate, || vec![x + 1.0], || vec![x * x])[0]
    });
    check("bypass-branch", |b, hit| {
        let (x, y) = (input(b, &[8]), input(b, &[8]));
        b.cond(b.parameter(DType::U8, &[]), || vec![x, y + 1.0], || vec![pick(hit, x, y), y])[0]
    });
    check("transpose-invariant", |b, hit| {
        let (state, matrix) = ([b.parameter(DType::S32, &[]), input(b, &[32, 1])], input(b, &[32, 32]));
        b.while_loop(&state, |s| s[0].less(90.0), |s| vec![s[0] + 1.0, pick(hit, matrix, matrix * s[1]).matmul(s[1])])
            [1]
    });
    check("hoist-invariant", |b, hit| {
        let state = [b.parameter(DType::S32, &[]), input(b, &[8]), input(b, &[8])];
        b.while_loop(
            &state,
            |s| s[0].less(9.0),
            |s| vec![s[0] + 1.0, s[1] + s[pick(hit, 2, 1)].unary(Unary::Exp), s[2]],
        )[1]
    });
}

#[test]
fn diagonals() {
    fn positions(b: &Builder) -> [Tensor<'_>; 2] {
        [0, 1].map(|axis| b.iota(DType::S32, &[20, 40], Some(axis)))
    }
    check("distance-of-indices", |b, hit| {
        let [row, column] = positions(b);
        (row * pick(hit, 1.0, 2.0) + 3.0).less(column)
    });
    check("compute-on-diagonals", |b, hit| {
        let [row, column] = positions(b);
        (row - column) * if hit { column - row } else { row }
    });
}

#[test]
fn repeats_and_rotations() {
    fn cached<'b>(b: &'b Builder, cache: Tensor<'b>, at: Tensor<'b>, heads: Tensor<'b>) -> Tensor<'b> {
        let zero = b.full(0.0, DType::S32, &[]);
        cache.place(&[at, zero], heads.reshape(&[2, 1, 16]).broadcast(&[2, 3, 16]).reshape(&[1, 96]))
    }
    check("update-before-repeating", |b, hit| {
        let cache = pick(hit, b.full(0.0, DType::F32, &[50, 96]), input(b, &[50, 96]));
        cached(b, cache, b.parameter(DType::S32, &[]), input(b, &[32]))
    });
    check("keep-state-unrepeated", |b, hit| {
        let state = [b.parameter(DType::S32, &[]), b.full(0.0, DType::F32, &[50, 96]), input(b, &[32])];
        let trip = |s: &[_]| {
            let cache = cached(b, s[1], s[0], s[2]);
            let read = if hit { cache } else { cache.unary(Unary::Exp) }.transpose(&[1, 0]).slice_axis(0, 0, 32);
            vec![s[0] + 1.0, cache, read.reduce(Reduction::Max, &[1])]
        };
        b.while_loop(&state, |s| s[0].less(50.0), trip)[2]
    });
    check("sign-the-smaller-factor", |b, hit| {
        let (x, is_kept) = (input(b, &[9, 64]), b.parameter(DType::U8, &[64]).broadcast(&[9, 64]));
        is_kept.select(x, x.unary(Unary::Negate)) * input(b, pick(hit, &[64], &[9, 1]))
    });
    check("join-of-slices", |b, hit| {
        let [x, y] = [(); 2].map(|()| input(b, &[9, 64]));
        b.concatenate(&[x.slice_axis(1, 32, 32).unary(Unary::Negate), pick(hit, x, y).slice_axis(1, 0, 32)], 1)
    });
}

#[test]
fn the_rules_lower_the_kernel_count() {
    let graph = graph(|b| {
        let x = input(b, &[32, 32]);
        vec![attention(b, [(); 3].map(|()| x.matmul(input(b, &[32, 32]))))[0].matmul(input(b, &[32, 32]))]
    });
    assert_eq!(
        kinds(&compiled_for(Target::CPU, &graph).program),
        ["matmul", "matmul", "matmul", "attention", "matmul"]
    );
    assert!(kinds(&compile_without_rules(&graph, Target::CPU)).len() >= 7);
}

#[test]
fn attention_takes_quantized_keys_and_values() {
    let compiled = compiled(|b| {
        let [key, value] = [(); 2].map(|()| b.parameter(DType::S8, &[2, 16, 32]).cast(DType::F32));
        vec![attention(b, [input(b, &[2, 16, 32]), key, value])[0]]
    });
    assert!(kinds(&compiled.program).iter().any(|kind| kind == "attention"), "{}", compiled.report.graph);
}

#[test]
fn attention_is_left_apart_when_its_weights_are_needed() {
    let compiled = compiled(|b| attention(b, [(); 3].map(|()| input(b, &[2, 16, 32]))).into());
    assert_eq!(kinds(&compiled.program), ["matmul", "row", "matmul"]);
}
