//! What the safe interface refuses.

use std::panic::{AssertUnwindSafe, catch_unwind};

use excubecl_cpu::{Context, Input, Memory, Output, Prepared};
use excubecl_ir::{Axis, Body, DType, Kernel, Precision, Reduction, Routine, Type};

fn running_sum(len: usize) -> Kernel {
    let scan = Routine::Scan { reduction: Reduction::Sum, axis: Axis { outer: 1, len, inner: 1 }, reverse: false };
    let ty = Type::new(DType::U32, 2);
    Kernel { inputs: vec![ty], outputs: vec![ty], body: Body::Routine(scan) }
}

#[test]
fn a_kernel_that_leaves_its_operands_cannot_be_prepared() {
    assert!(running_sum(3).verified().is_err());
}

#[test]
fn short_and_misaligned_operands_are_refused() {
    let prepared = Prepared::new(running_sum(2).verified().unwrap(), Precision::Exact);
    let source = Memory::copy_of(&[1; 12]).unwrap();
    let run = |from: std::ops::Range<usize>, to: std::ops::Range<usize>| {
        let mut target = Memory::zeroed(12).unwrap();
        let (input, output) = (Input::new(&source[from], false), Output::new(&mut target[to]));
        let outcome = catch_unwind(AssertUnwindSafe(|| prepared.run(&Context::serial(), &[input], &[output])));
        outcome.ok().map(|_| target[..8].to_vec())
    };
    assert_eq!(run(0..8, 0..8), Some(vec![1, 1, 1, 1, 2, 2, 2, 2]));
    for (from, to) in [(0..4, 0..8), (0..8, 0..4), (1..9, 0..8), (0..8, 2..10)] {
        assert_eq!(run(from, to), None);
    }
}
