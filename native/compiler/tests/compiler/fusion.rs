//! Where kernel boundaries fall.

use excubecl_frontend::{Builder, Conv, Padding, Tensor, Window};
use excubecl_ir::{Binary, DType, Reduction, Target, Unary};

use crate::{compiled, compiled_for, graph, input, kinds, softmax};

#[track_caller]
fn check(expected: &[&str], build: impl for<'b> Fn(&'b Builder) -> Vec<Tensor<'b>>) {
    let compiled = compiled(build);
    assert_eq!(kinds(&compiled.program), expected, "{}", compiled.report.graph);
}

fn gelu(x: Tensor) -> Tensor {
    ((x / std::f64::consts::SQRT_2).unary(Unary::Erf) + 1.0) * x / 2.0
}

fn rolled(x: Tensor, axis: usize, by: usize) -> Tensor {
    x.builder().concatenate(&[x.slice_axis(axis, by, x.shape()[axis] - by), x.slice_axis(axis, 0, by)], axis)
}

fn normalize(x: Tensor, axis: usize) -> Tensor {
    fn mean(x: Tensor, axis: usize) -> Tensor {
        x.reduce_keeping(Reduction::Sum, &[axis]) / x.shape()[axis] as f64
    }
    let variance = mean((x - mean(x, axis)).binary(Binary::Pow, 2.0), axis);
    let [gain, bias] = [(); 2].map(|()| input(x.builder(), &[x.shape()[x.rank() - 1]]));
    gain * (variance + 1e-5).unary(Unary::Rsqrt) * (x - mean(x, axis)) + bias
}

#[test]
fn quick_work_is_done_again_rather_than_stored() {
    // The CPU computes a value once for shifts that are near one another.
    for (op, len, shift, count) in [
        (Binary::Subtract, 100_000, 999, 1),
        (Binary::Pow, 100_000, 999, 2),
        (Binary::Pow, 100_000, 1, 1),
        (Binary::Pow, 20, 1, 1),
    ] {
        let program = compiled(|b| {
            let x = input(b, &[len]);
            let first = x.slice_axis(0, 1, len - 1).binary(op, x.slice_axis(0, 0, len - 1));
            vec![first.slice_axis(0, shift, len - 1 - shift) - first.slice_axis(0, 0, len - 1 - shift)]
        });
        assert_eq!(kinds(&program.program).len(), count);
    }
}

#[test]
fn even_costly_work_is_done_again_if_storing_it_takes_much_memory() {
    for (len, is_stored) in [(300, true), (10_000, false)] {
        let compiled = compiled(|b| {
            let pairs = (input(b, &[len, 1]) - input(b, &[len])).unary(Unary::Exp);
            vec![(pairs / pairs.reduce_keeping(Reduction::Sum, &[0, 1])).reduce(Reduction::Max, &[1])]
        });
        assert_eq!(compiled.report.peak_bytes >= len * len * 4, is_stored);
    }
}

#[test]
fn channels_that_change_places_are_not_stored() {
    check(&["elementwise"], |b| {
        let [x, y] = [(); 2].map(|()| input(b, &[50_000, 3]));
        vec![rolled(x, 1, 1) * rolled(y, 1, 2) - rolled(x, 1, 2) * rolled(y, 1, 1)]
    });
}

#[test]
fn batch_statistics_store_no_centred_copy() {
    let report = compiled(|b| {
        let x = input(b, &[1000, 64]);
        let centred = x - x.reduce_keeping(Reduction::Sum, &[0]);
        vec![centred * (centred * centred).reduce_keeping(Reduction::Sum, &[0])]
    });
    assert!(report.report.peak_bytes < 1000 * 64 * 5);
}

#[test]
fn interleaved_parts_share_a_kernel() {
    for (axis, count) in [(1, 1), (0, 2)] {
        let program = compiled(|b| vec![b.concatenate(&[input(b, &[100, 1]) + 1.0, input(b, &[100, 1]) * 2.0], axis)]);
        assert_eq!(kinds(&program.program).len(), count);
    }
}

#[test]
fn a_join_is_not_stored_if_its_readers_can_be_cut_at_the_seams() {
    let stored = |build: &dyn for<'b> Fn(Tensor<'b>) -> Tensor<'b>| {
        let compiled = compiled(|b| vec![build(input(b, &[300, 200]))]);
        (kinds(&compiled.program).len(), compiled.report.peak_bytes / (300 * 200 * 4))
    };
    assert_eq!(stored(&|x| x * x + rolled(x, 0, 1) + rolled(x, 0, 299) + rolled(x, 1, 1) + rolled(x, 1, 199)), (7, 1));
    assert_eq!(stored(&|x| softmax(rolled(x, 0, 7))), (2, 1));
    // A row cannot be cut.
    assert_eq!(stored(&|x| softmax(rolled(x, 1, 7))), (3, 2));
}

#[test]
fn a_chain_of_joins_is_cut_only_while_that_is_quick() {
    const LEN: usize = 1 << 20;
    for (reversed, copies) in [(&[][..], 1), (&[0], 2)] {
        let compiled = compiled(|b| {
            let padding = [Padding { low: 1, high: 0, interior: 0 }];
            vec![(0..1500).fold(input(b, &[LEN]), |x, _| x.pad(0.0, &padding).reverse(reversed))]
        });
        assert_eq!(compiled.report.peak_bytes / (LEN * 4), copies);
    }
}

#[test]
fn readers_of_separate_shares_compute_their_own() {
    check(&["elementwise", "elementwise"], |b| {
        let x = input(b, &[4000]).unary(Unary::Exp);
        vec![x.slice_axis(0, 0, 2000) + 1.0, x.slice_axis(0, 2000, 2000) * 2.0]
    });
}

#[test]
fn work_for_many_small_slices_is_done_once() {
    for (slices, count) in [(2, 1), (40, 2)] {
        let program = compiled(|b| {
            let x = input(b, &[8 * slices]).unary(Unary::Exp);
            vec![(1..slices).fold(x.slice_axis(0, 0, 8), |sum, at| sum * x.slice_axis(0, 8 * at, 8))]
        });
        assert_eq!(kinds(&program.program).len(), count);
    }
}

#[test]
fn elementwise_work_is_one_kernel_with_many_outputs() {
    check(&["elementwise"], |b| vec![gelu(input(b, &[5, 7]).transpose(&[1, 0])).slice_axis(0, 1, 3)]);
    check(&["elementwise"], |b| {
        let [weight, gradient, first, second] = [(); 4].map(|()| input(b, &[64, 3]));
        let step = b.parameter(DType::S32, &[]).cast(DType::F32) + 1.0;
        let correction = |decay| step.full_like(1.0) - step.full_like(decay).binary(Binary::Pow, step);
        let (first, second) = (first * 0.9 + gradient * 0.1, second * 0.999 + gradient * gradient * 0.001);
        let change = first / correction(0.9) / ((second / correction(0.999)).unary(Unary::Sqrt) + 1e-8);
        vec![weight - change * 0.01, first, second]
    });
}

#[test]
fn short_trailing_rows_are_visited_again_in_one_kernel() {
    check(&["row"], |b| vec![softmax(input(b, &[3, 5, 7]))]);
    check(&["row"], |b| vec![softmax(input(b, &[7]))]);
    check(&["row"], |b| vec![normalize(input(b, &[30, 8]).take(b.parameter(DType::U32, &[2, 5]), 0), 2)]);
    check(&["reduction", "reduction", "elementwise"], |b| vec![softmax(input(b, &[2, 70_000]))]);
    check(&["reduction", "reduction", "elementwise"], |b| vec![normalize(input(b, &[30, 8]), 0)]);
}

#[test]
fn reductions_of_one_value_share_a_pass() {
    check(&["reduction"], |b| {
        let x = input(b, &[30, 8]).unary(Unary::Exp);
        vec![x.reduce(Reduction::Sum, &[0]), (x * x).reduce(Reduction::Max, &[0]), x]
    });
    check(&["reduction", "reduction"], |b| {
        let x = input(b, &[8, 8]);
        vec![x.reduce(Reduction::Sum, &[0]), x.reduce(Reduction::Sum, &[1])]
    });
}

#[test]
fn readers_of_one_slice_or_statistic_share_a_pass() {
    for (second, count) in [(0, 1), (50, 2)] {
        let program = compiled(|b| {
            let x = input(b, &[100]);
            vec![x.slice_axis(0, 0, 50) + 1.0, x.slice_axis(0, second, 50) * 2.0]
        });
        assert_eq!(kinds(&program.program).len(), count);
    }
    check(&["row"], |b| {
        let x = input(b, &[30, 8]);
        let centred = x - x.reduce_keeping(Reduction::Sum, &[1]);
        let moment = |power| centred.binary(Binary::Pow, power).reduce(Reduction::Sum, &[1]);
        let (third, variance) = (moment(3.0), moment(2.0));
        vec![third / variance, moment(4.0) / (variance * variance)]
    });
}

#[test]
fn a_product_takes_in_what_follows_it() {
    check(&["matmul"], |b| vec![gelu(input(b, &[9, 32]).matmul(input(b, &[32, 5])) + input(b, &[5]))]);
    check(&["matmul"], |b| vec![input(b, &[9, 32]).matmul(input(b, &[32, 5])).transpose(&[1, 0]) + input(b, &[9])]);
    check(&["matmul"], |b| {
        let convolved = input(b, &[2, 4, 9, 9]).conv(input(b, &[6, 4, 3, 3]), &Conv::plain(2), DType::F32);
        vec![(convolved + input(b, &[6, 1, 1])).max(0.0)]
    });
}

#[test]
fn costly_work_is_not_repeated() {
    check(&["elementwise", "elementwise"], |b| vec![input(b, &[800]).unary(Unary::Exp) + input(b, &[5, 800])]);
    check(&["elementwise", "reduction"], |b| {
        let windows = input(b, &[6400]).unary(Unary::Exp).windows(&[Window { size: 3, stride: 1, dilation: 1 }]);
        vec![windows.reduce(Reduction::Max, &[1])]
    });
}

#[test]
fn kernels_keep_to_the_target_limits() {
    let target = Target { max_operands: 7, ..Target::CPU };
    let graph = graph(|b| vec![(0..30).fold(input(b, &[8]), |sum, _| sum + input(b, &[8]))]);
    let program = compiled_for(target, &graph).program;
    assert!(program.kernels.iter().all(|kernel| kernel.inputs.len() + kernel.outputs.len() <= 7));
    assert_eq!(kinds(&program).len(), 6);
}

#[test]
fn a_deep_graph_needs_no_deep_stack() {
    let graph = graph(|b| vec![(0..50_000).fold(input(b, &[8]), |x, _| x * x + 0.5)]);
    let compile = move || kinds(&compiled_for(Target::CPU, &graph).program).len();
    let count = std::thread::Builder::new().stack_size(128 << 10).spawn(compile).unwrap().join().unwrap();
    assert_eq!(count, 100_000usize.div_ceil(Target::CPU.max_nodes));
}
