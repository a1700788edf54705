//! Work on all pairs of points holds only a strip of them. `test/nx/pairs_test.exs` checks the values.

use excubecl_frontend::{Builder, Tensor};
use excubecl_ir::{Reduction, Step, Unary};

use crate::{compiled, input, softmax};

const MB: usize = 1 << 20;

fn offsets<'b>(builder: &'b Builder, rows: usize, columns: usize, dimensions: usize) -> Tensor<'b> {
    input(builder, &[rows, 1, dimensions]) - input(builder, &[1, columns, dimensions])
}

fn squared_lengths(offsets: Tensor) -> Tensor {
    (offsets * offsets).reduce(Reduction::Sum, &[2])
}

#[test]
fn the_least_distance_along_either_axis() {
    for (dimensions, axis) in [(3, 0), (3, 1), (64, 1)] {
        let compiled =
            compiled(|b| vec![squared_lengths(offsets(b, 20_000, 10_000, dimensions)).reduce(Reduction::Min, &[axis])]);
        assert!(compiled.report.peak_bytes < 20 * MB, "{}", compiled.program);
    }
}

#[test]
fn forces_take_memory_in_proportion_to_the_bodies() {
    for (bodies, most) in [(1000, 2 * MB), (30_000, 25 * MB)] {
        let compiled = compiled(|b| {
            let offsets = offsets(b, bodies, bodies, 3);
            let inverse = squared_lengths(offsets).unary(Unary::Rsqrt).reshape(&[bodies, bodies, 1]);
            vec![(offsets * inverse).reduce(Reduction::Sum, &[1])]
        });
        assert!(compiled.report.peak_bytes < most, "{}", compiled.program);
    }
}

#[test]
fn products_run_in_strips_too() {
    let compiled = compiled(|b| {
        let scores = input(b, &[20_000, 16]).matmul(input(b, &[16, 10_000]));
        vec![(softmax(scores) * input(b, &[10_000])).reduce(Reduction::Max, &[1])]
    });
    assert!(compiled.report.peak_bytes < 40 * MB, "{}", compiled.program);
}

#[test]
fn there_is_no_loop_where_it_would_save_nothing() {
    let has_loop = |points: usize, build: &dyn for<'b> Fn(Tensor<'b>) -> Vec<Tensor<'b>>| {
        let program = compiled(|b| build(squared_lengths(offsets(b, points, points, 3)))).program;
        program.steps.iter().any(|step| matches!(step, Step::Jump(_)))
    };
    assert!(has_loop(2000, &|all| vec![all.reduce(Reduction::Min, &[1])]));
    assert!(!has_loop(200, &|all| vec![all.reduce(Reduction::Min, &[1])]));
    assert!(!has_loop(2000, &|all| vec![all.reduce(Reduction::Min, &[1]), all]));
    // Each strip would need the total of all of them.
    assert!(!has_loop(2000, &|all| {
        vec![(all / all.reduce_keeping(Reduction::Max, &[0, 1])).reduce(Reduction::Sum, &[1])]
    }));
}
