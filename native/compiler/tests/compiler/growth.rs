//! Work and memory that must not grow with a tensor of which little is needed.

use excubecl_compiler::Compiled;
use excubecl_frontend::{Builder, Padding, Tensor};
use excubecl_ir::{DType, Decomposition, Matrices, Op, Reduction, Routine};

use crate::{compiled, input};

const LEN: usize = 1 << 20;

fn fired(compiled: &Compiled, rule: &str) -> bool {
    compiled.report.rules.iter().any(|(name, _)| *name == rule)
}

/// A loop on a large state, whose step takes the state and the counter.
fn looping(dtype: DType, step: impl for<'b> Fn(Tensor<'b>, Tensor<'b>) -> Tensor<'b>) -> Compiled {
    compiled(|b| {
        let state = [b.parameter(DType::S32, &[]), b.parameter(dtype, &[LEN])];
        b.while_loop(&state, |s| s[0].less(999.0), |s| vec![s[0] + 1.0, step(s[1], s[0])])
    })
}

fn ones<'b>(like: Tensor<'b>, len: usize) -> Tensor<'b> {
    like.builder().full(1.0, like.dtype(), &[len])
}

#[test]
fn a_loop_that_may_update_its_state_never_copies_it() {
    let loops = [
        looping(DType::F32, |x, at| at.less(5.0).select(x.place(&[at], ones(x, 4)), x)),
        looping(DType::F32, |x, at| x.dynamic_slice(&[at], &[1], &[1]).less(0.0).select(x, x.place(&[at], ones(x, 4)))),
        looping(DType::F32, |x, at| {
            let both = x.place(&[at], ones(x, 2)).scatter(at * 2.0, ones(x, 1), &[0], true);
            at.less(5.0).select(both, at.less(7.0).select(x.place(&[at + 9.0], ones(x, 3)), x))
        }),
    ];
    for compiled in loops {
        assert!(compiled.report.peak_bytes < 4 * LEN + 1024, "{}", compiled.program);
    }
}

#[test]
fn a_branch_in_a_loop_does_not_fill_a_table_to_read_one_element() {
    for rule in ["gather-of-constant", "gather-before-computing"] {
        let compiled = compiled(|b| {
            let is_constant = rule == "gather-of-constant";
            let table = if is_constant { b.full(1.0, DType::F32, &[LEN]) } else { b.iota(DType::F32, &[LEN], None) };
            let state = [b.parameter(DType::S32, &[]), input(b, &[1]), table];
            let results = b.while_loop(
                &state,
                |s| s[0].less(999.0),
                |s| {
                    let add = || vec![s[1] + s[2].dynamic_slice(&[s[0]], &[1], &[1])];
                    vec![s[0] + 1.0, b.cond(s[0].less(5.0), add, || vec![s[1]])[0], s[2]]
                },
            );
            vec![results[1]]
        });
        assert!(fired(&compiled, rule) && compiled.report.peak_bytes < 1024, "{}", compiled.program);
    }
}

#[test]
fn a_choice_of_other_tensors_or_by_element_stays() {
    let loops = [
        looping(DType::F32, |x, at| at.less(5.0).select(x.place(&[at], ones(x, 4)), x * 2.0)),
        looping(DType::F32, |x, at| x.less(5.0).select(x.place(&[at], ones(x, 4)), x)),
        looping(DType::F32, |x, at| at.less(5.0).select(x.place(&[at], ones(x, LEN / 2)), x)),
    ];
    assert!(!loops.iter().any(|compiled| fired(compiled, "choose-before-updating")));
}

#[test]
fn a_few_sums_in_a_narrow_state_widen_only_what_they_reach() {
    for (dtype, count) in [(DType::U8, 1), (DType::BF16, 1), (DType::S16, 10), (DType::F16, 500)] {
        let compiled = looping(dtype, |x, at| {
            let indices = x.builder().iota(DType::S32, &[count], None) * at;
            x.scatter(indices, ones(x, count), &[0], true)
        });
        assert!(compiled.report.peak_bytes < dtype.size() * LEN + 64 * count, "{}", compiled.program);
    }
}

#[test]
fn rows_of_a_table_that_is_made_from_little_come_without_it() {
    const SIDE: usize = 30_000;
    fn along(b: &Builder, axis: usize) -> Tensor<'_> {
        b.iota(DType::S32, &[SIDE, SIDE], Some(axis))
    }
    let tables: [for<'b> fn(&'b Builder) -> Tensor<'b>; 5] = [
        |b| along(b, 0).equal(along(b, 1)).cast(DType::F32),
        |b| b.parameter(DType::S32, &[SIDE, 1]).equal(along(b, 1)).cast(DType::F32),
        |b| input(b, &[SIDE, 1]) * input(b, &[SIDE]) + 1.0,
        |b| (input(b, &[SIDE, 1]) - input(b, &[SIDE])).transpose(&[1, 0]),
        |b| b.iota(DType::F32, &[SIDE, SIDE], None),
    ];
    for (table, axis) in tables.into_iter().flat_map(|table| [(table, 0), (table, 1)]) {
        let compiled = compiled(|b| vec![table(b).take(b.parameter(DType::S32, &[2]), axis)]);
        assert!(compiled.report.peak_bytes <= 32 * SIDE, "{}", compiled.program);
    }
}

#[test]
fn looking_into_a_reduction_never_stores_its_terms() {
    const POINTS: usize = 1000;
    let cases = [(100_000, 0, false), (10_000, 0, false), (10, 6, false), (10, 0, true), (10_000, 0, true)];
    for ((lookups, depth, is_shared), axes) in cases.into_iter().flat_map(|case| [(case, 1), (case, 2)]) {
        let compiled = compiled(|b| {
            let gaps = input(b, &[POINTS, 1, 64]) - input(b, &[POINTS, 64]);
            let terms = (0..depth).fold(gaps * gaps, |terms, _| terms * terms + terms);
            let distances = terms.reduce(Reduction::Sum, &[2]);
            let found = match axes {
                1 => distances.reshape(&[POINTS * POINTS]).take(b.parameter(DType::S32, &[lookups]), 0),
                _ => distances.take(b.parameter(DType::S32, &[lookups.div_ceil(POINTS)]), 0),
            };
            [found].into_iter().chain(is_shared.then(|| terms.reduce(Reduction::Max, &[2]))).collect()
        });
        assert!(compiled.report.peak_bytes <= 12 * POINTS * POINTS, "{}", compiled.program);
    }
}

#[test]
fn a_sum_that_is_needed_whole_is_not_added_again_in_another_order() {
    let compiled = compiled(|b| {
        let sums = input(b, &[40, 500]).reduce(Reduction::Sum, &[0]);
        let scores = sums * sums + 1.0;
        vec![scores.equal(scores.take(b.parameter(DType::S32, &[]), 0))]
    });
    assert_eq!(compiled.report.graph.nodes.iter().filter(|node| matches!(node.op, Op::Reduce(..))).count(), 1);
}

#[test]
fn a_loop_that_looks_into_a_function_of_its_state_computes_only_that() {
    let loops = [
        looping(DType::F32, |x, at| {
            let padded = x.reshape(&[1024; 2]).pad(0.0, &[Padding { low: 1, high: 1, interior: 0 }; 2]);
            x.place(&[at], padded.dynamic_slice(&[at, at], &[3, 3], &[1, 1]).reshape(&[9]))
        }),
        looping(DType::F32, |x, at| x.place(&[at], x.builder().concatenate(&[x, x], 0).take(at.reshape(&[1]), 0))),
        looping(DType::F32, |x, at| x.place(&[at], (x * x + 1.0).take(at.reshape(&[1]), 0))),
        looping(DType::F32, |x, at| x.place(&[at], x.reshape(&[2, LEN / 2]).take(at, 0).take(at.reshape(&[1]), 0))),
        looping(DType::F32, |x, at| {
            x.place(&[at], x.reshape(&[LEN / 4, 4]).reduce(Reduction::Sum, &[1]).take(at.reshape(&[1]), 0))
        }),
        looping(DType::F32, |x, at| {
            x.place(&[at], x.reshape(&[1024; 2]).transpose(&[1, 0]).reshape(&[LEN]).take(at.reshape(&[1]), 0))
        }),
    ];
    for compiled in loops {
        assert!(compiled.report.peak_bytes < 4 * LEN + 1024, "{}", compiled.program);
    }
}

#[test]
fn an_update_between_a_transpose_and_its_inverse_is_made_in_place() {
    let transposing = |back: [usize; 2], is_scatter: bool| {
        looping(DType::F32, |x, at| {
            let (turned, row) = (x.reshape(&[128, LEN / 128]).transpose(&[1, 0]), ones(x, 128).reshape(&[1, 128]));
            let updated = if is_scatter { turned.scatter(at, row, &[0], true) } else { turned.place(&[at, at], row) };
            updated.reshape(&back).transpose(&[1, 0]).reshape(&[LEN])
        })
    };
    for is_scatter in [false, true] {
        assert!(transposing([LEN / 128, 128], is_scatter).report.peak_bytes < 4 * LEN + 1024);
        assert!(!fired(&transposing([LEN / 64, 64], is_scatter), "update-before-reordering"));
    }
}

#[test]
fn loops_and_branches_compute_only_the_results_that_matter() {
    let peak = |is_history_read: bool| {
        let compiled = compiled(|b| {
            let state = [input(b, &[]), input(b, &[]), b.full(1.0, DType::F32, &[LEN])];
            let last = b.while_loop(&state, |s| s[0].less(999.0), |s| vec![s[0] + s[1], s[1] * 2.0, s[2] * s[0]]);
            let both =
                b.cond(last[0].less(5.0), || vec![last[0].broadcast(&[LEN]), last[0]], || vec![state[2], state[0]]);
            vec![if is_history_read { last[2] } else { both[1] }]
        });
        compiled.report.peak_bytes
    };
    assert!(peak(false) < 1024 && peak(true) >= 4 * LEN);
}

#[test]
fn a_table_that_is_needed_whole_is_looked_up() {
    let compiled = compiled(|b| {
        let table = input(b, &[100, 1]) * input(b, &[100]);
        vec![table.take(b.parameter(DType::S32, &[2]), 0), table]
    });
    assert_eq!(compiled.report.graph.nodes.iter().filter(|node| matches!(node.op, Op::Gather(_))).count(), 1);
}

#[test]
fn a_full_svd_is_reduced_unless_its_further_vectors_are_read() {
    const ROWS: usize = 30_000;
    let peak = |columns_read: usize| {
        let compiled = compiled(|b| {
            let size = Matrices { batch: 1, rows: ROWS, columns: 8, complex: false };
            let svd = Routine::Decompose(Decomposition::Svd { full: true }, size);
            let [u, s, _] = b.routine(svd, &[input(b, &[ROWS, 8])], [&[ROWS, ROWS], &[8], &[8, 8]]);
            vec![u.slice_axis(1, 0, columns_read), s]
        });
        compiled.report.peak_bytes
    };
    assert!(peak(0).max(peak(3)).max(peak(8)) < 2 * ROWS * 8 * 4);
    assert!(peak(9) > ROWS * ROWS * 4);
}
