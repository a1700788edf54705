//! Products and convolutions against an f64 reference.

use std::cell::RefCell;

use fastrand::Rng;

use excubecl_ir::{
    Access, Body, DType, Fused, Instruction, Kernel, Lane, Layout, Precision, Product, Role, Store, Type, Unary,
};
use excubecl_matrix_kernels::ProductPlan;

use crate::operands::{Tensor, positions, random_layout, run_everywhere};

/// Stores the product as it is, or else negated.
pub fn product_of(lhs: Layout, rhs: Layout, ranks: [usize; 3], lane: Lane, negates: bool) -> Product {
    let layout = Layout::contiguous(&lhs.shape[..ranks.iter().sum()]).coalesced();
    let mut instructions = vec![(Instruction::Product, lane)];
    instructions.extend(negates.then_some((Instruction::Unary(Unary::Negate, 0), lane)));
    let (shape, reduced) = (layout.shape.clone(), vec![false; layout.rank()]);
    let store = Store { value: instructions.len() - 1, access: Access { operand: 0, layout, lookups: vec![] } };
    Product { lhs, rhs, ranks, lane, epilogue: Fused { shape, reduced, instructions, stores: vec![store] } }
}

/// Each result, with the sum of its terms' magnitudes.
fn reference(product: &Product, lhs: &Tensor, rhs: &Tensor) -> Vec<(f64, f64)> {
    let depth = product.axes(Role::Depth);
    let sign = if product.epilogue.instructions.len() > 1 { -1.0 } else { 1.0 };
    let [starts, steps] = [0..depth.start, depth].map(|axes| {
        let [left, right] = [&product.lhs, &product.rhs].map(|layout| positions(&layout.select(axes.clone())));
        left.into_iter().zip(right).collect::<Vec<_>>()
    });
    let term = |start: (usize, usize), step: &(usize, usize)| {
        lhs.values[start.0 + step.0 - product.lhs.offset] * rhs.values[start.1 + step.1 - product.rhs.offset]
    };
    let add = |(sum, size), term: f64| (sum + sign * term, size + term.abs());
    starts.into_iter().map(|start| steps.iter().map(|step| term(start, step)).fold((0.0, 0.0), add)).collect()
}

fn check(product: Product, lhs: &Tensor, rhs: &Tensor) {
    check_with(Precision::Exact, product, lhs, rhs)
}

fn has_bf16_pairs(level: &str) -> bool {
    #[cfg(target_arch = "x86_64")]
    let is_quicker = is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("sse4a");
    #[cfg(not(target_arch = "x86_64"))]
    let is_quicker = false;
    is_quicker && level == "avx512"
}

/// A coarse product must be the true one of the rounded operands where pairs are quicker, and exact elsewhere.
fn check_with(precision: Precision, product: Product, lhs: &Tensor, rhs: &Tensor) {
    let (inputs, result) = ([lhs.ty, rhs.ty], Type::new(product.lane.dtype(), product.epilogue.element_count()));
    let body = Body::Product(Box::new(product.clone()));
    Kernel { inputs: inputs.into(), outputs: vec![result], body }.verify().unwrap();
    let plan = ProductPlan::new(&product, &inputs, &[result], precision);
    let round = |tensor: &Tensor| Tensor::new(DType::BF16, tensor.values.iter().copied());
    let rounded = (precision != Precision::Exact).then(|| reference(&product, &round(lhs), &round(rhs)));
    let mut expected = reference(&product, lhs, rhs);
    for (sum, size) in &mut expected {
        match product.lane {
            Lane::S32 => (*sum, *size) = ((*sum as i64 as i32).into(), 0.0),
            Lane::U32 => (*sum, *size) = ((*sum as i64 as u32).into(), 0.0),
            // The compiler counts on this being exact.
            _ if !inputs.iter().any(|input| input.dtype.is_float()) && *size <= f64::from(1 << 24) => *size = 0.0,
            _ => {}
        }
    }
    let tolerance = if product.lane == Lane::F32 { 1e-5 } else { 1e-13 };
    let compare = |level: &str, results: &[f64]| {
        let expected = rounded.as_ref().filter(|_| has_bf16_pairs(level)).unwrap_or(&expected);
        for (at, (&actual, &(sum, size))) in results.iter().zip(expected).enumerate() {
            let is_same = actual == sum || (actual.is_nan() && sum.is_nan());
            let is_close = is_same || (sum.is_finite() && (actual - sum).abs() <= tolerance * size);
            assert!(is_close, "{level}: {actual} at {at} should be {sum}, for {inputs:?} {product:?}");
        }
    };
    run_everywhere(
        &[lhs, rhs],
        result,
        // SAFETY: the kernel is valid, and the operands are made from its types.
        |context, inputs, outputs| unsafe { plan.run(context, inputs, outputs) }.unwrap(),
        compare,
    );
}

fn check_random(rng: &mut Rng, lhs: Layout, rhs: Layout, ranks: [usize; 3]) {
    let lane = if rng.usize(..4) == 0 { Lane::F64 } else { Lane::F32 };
    let [left, right] = [&lhs, &rhs].map(|layout| {
        let dtype = if rng.usize(..4) == 0 { DType::ALL[rng.usize(..DType::ALL.len())] } else { lane.dtype() };
        Tensor::random(rng, dtype, layout)
    });
    check(product_of(lhs, rhs, ranks, lane, rng.bool()), &left, &right);
}

fn random_roles(rng: &mut Rng) -> [Vec<usize>; 4] {
    [3, 14, 35, 35].map(|limit| {
        let rank = rng.usize(..3);
        (0..rank).map(|axis| rng.usize(1..=if axis + 1 == rank { limit } else { 3 })).collect()
    })
}

/// For these sizes of the batch, row, column and depth axes.
fn random_layouts(rng: &mut Rng, roles: [&[usize]; 4]) -> (Layout, Layout, [usize; 3]) {
    let (shape, ranks) = (roles.concat(), [0, 1, 2].map(|role| roles[role].len()));
    let (rows, columns) = (ranks[0]..ranks[0] + ranks[1], ranks[0] + ranks[1]..ranks.iter().sum());
    let lhs = random_layout(rng, &shape, |axis| !columns.contains(&axis));
    let rhs = random_layout(rng, &shape, |axis| !rows.contains(&axis));
    (lhs, rhs, ranks)
}

fn check_random_layouts(rng: &mut Rng, roles: [&[usize]; 4]) {
    let (lhs, rhs, ranks) = random_layouts(rng, roles);
    check_random(rng, lhs, rhs, ranks);
}

/// A dense `[rows, depth]` times a dense `[depth, columns]`, or times a dense `[columns, depth]`.
fn dense([rows, columns, depth]: [usize; 3], is_transposed: bool) -> Product {
    let strides = if is_transposed { [0, depth as isize, 1] } else { [0, 1, columns as isize] };
    let layout = |strides: [isize; 3]| Layout::from_axes([rows, columns, depth].into_iter().zip(strides), 0);
    product_of(layout([depth as isize, 0, 1]), layout(strides), [0, 1, 1], Lane::F32, false)
}

#[test]
fn any_axes_strides_and_types_agree_with_the_reference() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..1500 {
        let roles = random_roles(&mut rng);
        check_random_layouts(&mut rng, [&roles[0], &roles[1], &roles[2], &roles[3]]);
    }
}

#[test]
fn sizes_across_block_and_thread_boundaries_agree_with_the_reference() {
    let shapes = [
        [1, 199, 130, 257],
        [2, 50, 300, 70],
        [1, 128, 64, 128],
        [1, 800, 3, 65],
        [1, 3000, 1, 37],
        [1, 1, 2100, 100],
        [1, 1, 300, 900],
        [2, 3, 520, 131],
        [1, 6, 256, 64],
        [1, 9, 10, 5000],
        [2, 2, 3, 40_001],
        [1, 1, 1, 300_000],
        [1000, 3, 3, 3],
        [300, 1, 1, 50],
        [100, 8, 16, 8],
    ];
    let mut rng = Rng::with_seed(2);
    for [batch, rows, columns, depth] in shapes {
        for _ in 0..10 {
            check_random_layouts(&mut rng, [&[batch], &[rows], &[columns], &[depth]]);
        }
    }
}

/// Windows and weights, for `[images, height, width, filters, window, window, channels]`.
fn convolution(rng: &mut Rng, shape: [usize; 7], step: usize) -> [Layout; 2] {
    let [images, height, width, _, window, _, channels] = shape;
    let image = [images, height * step + window, width * step + window, channels];
    let strides: Vec<_> = random_layout(rng, &image, |_| true).strides.iter().map(|stride| stride.abs()).collect();
    let moves = [strides[0], strides[1] * step as isize, strides[2] * step as isize, 0];
    let windows = Layout::from_axes(shape.into_iter().zip([&moves, &strides[1..]].concat()), rng.usize(..3));
    [windows, random_layout(rng, &shape, |axis| axis >= 3)]
}

/// With the windows on either side, the channels first or last, and the images as a batch or not.
fn check_convolution(rng: &mut Rng, shape: [usize; 7], step: usize) {
    let [windows, weights] = convolution(rng, shape, step);
    let orders = [
        ([0, 1, 2, 3], [0, 3, 1], [&windows, &weights]),
        ([0, 1, 2, 3], [1, 2, 1], [&windows, &weights]),
        ([3, 0, 1, 2], [0, 1, 3], [&weights, &windows]),
        ([0, 3, 1, 2], [1, 1, 2], [&weights, &windows]),
    ];
    for (order, ranks, sides) in orders {
        let depth = if rng.bool() { [4, 5, 6] } else { [6, 4, 5] };
        let [lhs, rhs] = sides.map(|layout| layout.select(order.into_iter().chain(depth)));
        check_random(rng, lhs, rhs, ranks);
    }
}

#[test]
fn convolutions_agree_with_the_reference() {
    let mut rng = Rng::with_seed(3);
    for _ in 0..40 {
        let [images, height, width, filters, window, channels, step] =
            [2, 9, 20, 40, 4, 20, 2].map(|limit| rng.usize(1..=limit));
        check_convolution(&mut rng, [images, height, width, filters, window, window, channels], step);
    }
}

#[test]
fn convolutions_large_enough_for_winograd_agree_with_the_reference() {
    let mut rng = Rng::with_seed(7);
    for [images, height, width, filters, channels] in [
        [1, 8, 8, 32, 32],
        [1, 6, 13, 130, 70],
        [1, 17, 16, 70, 70],
        [2, 15, 16, 64, 50],
        [3, 7, 9, 37, 35],
        [2, 5, 45, 32, 48],
        [1, 7, 7, 150, 40],
        [1, 9, 6, 33, 270],
    ] {
        for _ in 0..4 {
            check_convolution(&mut rng, [images, height, width, filters, 3, 3, channels], 1);
        }
    }
}

#[test]
fn sparse_and_non_finite_convolutions_keep_their_accuracy() {
    let shape = [8, 8, 32, 3, 3, 32];
    let windows = Layout::from_axes(shape.into_iter().zip([320, 32, 0, 320, 32, 1]), 0);
    let weights = Layout::from_axes(shape.into_iter().zip([0, 0, 1, 3072, 1024, 32]), 0);
    type Change = fn(usize, f64) -> f64;
    let keep: Change = |_, value| value;
    let changes: [(Change, Change); 8] = [
        (|at, value| if at == 900 { value } else { 0.0 }, |_, value| value.powi(5)),
        (|at, value| if at == 900 { 1e9 } else { value }, |_, value| value.powi(5)),
        (|at, value| if at == 900 { f64::INFINITY } else { value }, keep),
        (|at, value| if at < 1600 { 0.0 } else { value }, keep),
        (|_, value| value.signum() * 3e38, |_, value| value * 1e-9),
        (|_, value| value.max(0.0), |at, value| if at / 1024 == 4 && at % 1024 % 33 == 0 { value } else { 0.0 }),
        (|at, value| if at < 640 { 0.0 } else { value }, |at, value| if at < 4096 { value } else { 0.0 }),
        (keep, |at, value| if at == 300 { f64::NEG_INFINITY } else { value }),
    ];
    let mut rng = Rng::with_seed(8);
    for (change_image, change_weights) in changes {
        let [lhs, rhs] = [(3200, change_image), (9216, change_weights)]
            .map(|(len, change)| Tensor::new(DType::F32, (0..len).map(|at| change(at, 2.0 * rng.f64() - 1.0))));
        check(product_of(windows.clone(), weights.clone(), [0, 2, 1], Lane::F32, false), &lhs, &rhs);
    }
}

#[test]
fn long_sums_of_equal_terms_keep_their_accuracy() {
    for shape @ [rows, columns, depth] in [[1, 1, 2_000_000], [5, 5, 400_000], [1, 128, 30_000], [130, 130, 13_000]] {
        let lhs = Tensor::new(DType::F32, vec![0.1; rows * depth]);
        let rhs = Tensor::new(DType::F32, vec![1.0; columns * depth]);
        check(dense(shape, false), &lhs, &rhs);
    }
}

#[test]
fn integers_are_exact_and_wrap() {
    let mut rng = Rng::with_seed(9);
    for shape @ [rows, columns, depth] in [[1, 9, 5], [5, 33, 17], [11, 7, 300], [40, 150, 70], [4, 4, 20_000]] {
        for dtype in [DType::S32, DType::U32] {
            let integer = |bits: u32| if dtype == DType::S32 { f64::from(bits as i32) } else { f64::from(bits) };
            let [a, b] = [rows, columns].map(|lines| (0..lines * depth).map(|_| rng.u32(..)).collect::<Vec<_>>());
            let sum = |at: usize| {
                let terms = (0..depth).map(|k| a[at / columns * depth + k].wrapping_mul(b[at % columns * depth + k]));
                integer(terms.fold(0, u32::wrapping_add))
            };
            let expected: Vec<_> = (0..rows * columns).map(sum).collect();
            let [lhs, rhs] = [&a, &b].map(|bits| Tensor::new(dtype, bits.iter().copied().map(integer)));
            let Product { lhs: left, rhs: right, ranks, .. } = dense(shape, true);
            let (product, result) =
                (product_of(left, right, ranks, dtype.lane(), false), Type::new(dtype, rows * columns));
            let plan = ProductPlan::new(&product, &[lhs.ty, rhs.ty], &[result], Precision::Exact);
            run_everywhere(
                &[&lhs, &rhs],
                result,
                // SAFETY: the kernel is valid, and the operands are made from its types.
                |context, inputs, outputs| unsafe { plan.run(context, inputs, outputs) }.unwrap(),
                |level, results| assert_eq!(results, expected, "{level} {shape:?}"),
            );
        }
    }
}

/// Small products of any layout, then ones that cross the boundaries of blocks, calls and segments.
fn layouts_for_pairs(rng: &mut Rng) -> Vec<(Layout, Layout, [usize; 3])> {
    let mut roles: Vec<_> = (0..400).map(|_| random_roles(rng)).collect();
    for shape in [[1, 199, 70, 257], [2, 13, 300, 70], [1, 20, 65, 1031], [1, 7, 9, 13_001], [100, 5, 3, 3]] {
        roles.extend(std::iter::repeat_n(shape.map(|size| vec![size]), 6));
    }
    roles.iter().map(|roles| random_layouts(rng, roles.each_ref().map(Vec::as_slice))).collect()
}

#[test]
fn pairs_of_narrow_integers_are_exact_and_wrap() {
    let mut rng = Rng::with_seed(10);
    let dtypes: Vec<_> = DType::ALL.into_iter().filter(|dtype| dtype.fits_s16()).collect();
    for (lhs, rhs, ranks) in layouts_for_pairs(&mut rng) {
        let [left, right] = [&lhs, &rhs].map(|layout| {
            let dtype = dtypes[rng.usize(..dtypes.len())];
            let (least, greatest) = dtype.integer_range();
            Tensor::new(dtype, (0..layout.extent().unwrap().end).map(|_| rng.i128(least..=greatest) as f64))
        });
        let lane = [Lane::F32, Lane::F32, Lane::S32, Lane::U32][rng.usize(..4)];
        check(product_of(lhs, rhs, ranks, lane, lane != Lane::U32 && rng.bool()), &left, &right);
    }
}

#[test]
fn pairs_of_extreme_integers_do_not_saturate() {
    let cases = [(DType::S16, -32768.0, Lane::S32), (DType::U8, 255.0, Lane::S32), (DType::U8, 255.0, Lane::F32)];
    for (dtype, value, lane) in cases {
        for depth in [2, 7, 70_000] {
            let Product { lhs, rhs, ranks, .. } = dense([6, 5, depth], false);
            let [left, right] = [6, 5].map(|lines| Tensor::new(dtype, vec![value; lines * depth]));
            check(product_of(lhs, rhs, ranks, lane, false), &left, &right);
        }
    }
}

#[test]
fn pairs_of_bf16_agree_with_the_reference() {
    let mut rng = Rng::with_seed(11);
    for (lhs, rhs, ranks) in layouts_for_pairs(&mut rng) {
        let [left, right] = [&lhs, &rhs].map(|layout| Tensor::random(&mut rng, DType::BF16, layout));
        check(product_of(lhs, rhs, ranks, Lane::F32, rng.bool()), &left, &right);
    }
    let [lhs, rhs] = [0.1, 0.7].map(|value| Tensor::new(DType::BF16, vec![value; 6 * 100_001]));
    check(dense([6, 6, 100_001], true), &lhs, &rhs);
}

#[test]
fn bytes_times_bf16_agree_with_the_reference() {
    let mut rng = Rng::with_seed(13);
    for (lhs, rhs, ranks) in layouts_for_pairs(&mut rng).into_iter().step_by(3) {
        let mut dtypes = [DType::BF16, [DType::S8, DType::U8, DType::S4][rng.usize(..3)]];
        rng.shuffle(&mut dtypes);
        let [left, right] = [Tensor::random(&mut rng, dtypes[0], &lhs), Tensor::random(&mut rng, dtypes[1], &rhs)];
        check(product_of(lhs, rhs, ranks, Lane::F32, rng.bool()), &left, &right);
    }
}

#[test]
fn coarse_products_round_each_operand_to_nearest() {
    let mut rng = Rng::with_seed(14);
    let mut layouts = Vec::new();
    for shape in
        [[1, 16, 16, 16], [3, 17, 33, 31], [1, 20, 300, 47], [1, 300, 130, 65], [2, 30, 140, 531], [1, 17, 19, 13_001]]
    {
        let sizes = shape.map(|size| [size]);
        layouts.extend((0..8).map(|_| random_layouts(&mut rng, sizes.each_ref().map(|size| &size[..]))));
    }
    for shape in [[1, 9, 8, 32, 3, 3, 32], [2, 5, 19, 70, 3, 3, 35], [1, 7, 7, 20, 7, 7, 3]] {
        for step in [1, 1, 2] {
            let [windows, weights] = convolution(&mut rng, shape, step);
            let turned = [&weights, &windows].map(|layout| layout.select([3, 0, 1, 2, 6, 4, 5]));
            layouts.extend([(turned[0].clone(), turned[1].clone(), [0, 1, 3]), (windows, weights, [0, 3, 1])]);
        }
    }
    for (lhs, rhs, ranks) in layouts {
        let mut dtypes = [DType::F32, [DType::F32, DType::F32, DType::BF16, DType::F16, DType::S8][rng.usize(..5)]];
        rng.shuffle(&mut dtypes);
        let [left, right] = [Tensor::random(&mut rng, dtypes[0], &lhs), Tensor::random(&mut rng, dtypes[1], &rhs)];
        let precision = if rng.bool() { Precision::Bf16 } else { Precision::Int8 };
        check_with(precision, product_of(lhs, rhs, ranks, Lane::F32, rng.bool()), &left, &right);
    }
}

#[test]
fn precision_leaves_thin_integer_and_f64_products_alone() {
    let mut rng = Rng::with_seed(15);
    let cases = [
        ([2, 90, 300], DType::F32, Lane::F32),
        ([40, 40, 40], DType::F64, Lane::F64),
        ([40, 40, 40], DType::S32, Lane::F32),
    ];
    for (shape, dtype, lane) in cases {
        let Product { lhs, rhs, ranks, .. } = dense(shape, false);
        let [left, right] =
            [shape[0], shape[1]].map(|lines| Tensor::new(dtype, (0..lines * shape[2]).map(|_| 600.0 * rng.f64())));
        let (product, result) =
            (product_of(lhs, rhs, ranks, lane, false), Type::new(lane.dtype(), shape[0] * shape[1]));
        let [exact, coarse] = [Precision::Exact, Precision::Bf16].map(|precision| {
            let (plan, all) =
                (ProductPlan::new(&product, &[left.ty, right.ty], &[result], precision), RefCell::new(vec![]));
            run_everywhere(
                &[&left, &right],
                result,
                // SAFETY: the kernel is valid, and the operands are made from its types.
                |context, inputs, outputs| unsafe { plan.run(context, inputs, outputs) }.unwrap(),
                |_, results| all.borrow_mut().extend_from_slice(results),
            );
            all.into_inner()
        });
        assert_eq!(exact, coarse, "{shape:?} {dtype:?}");
    }
}

#[test]
fn aligned_weights_that_are_read_where_they_lie_agree_with_the_reference() {
    let mut rng = Rng::with_seed(16);
    for shape in [[7, 336, 300], [60, 208, 530], [50, 1024, 70], [300, 80, 140]] {
        let product = dense(shape, false);
        let [left, right] = [&product.lhs, &product.rhs].map(|layout| Tensor::random(&mut rng, DType::F32, layout));
        check(product, &left, &right);
    }
}

#[test]
fn non_finite_bf16_reaches_only_its_own_results() {
    let mut rng = Rng::with_seed(12);
    // The longer depths leave their values in the room that the shorter ones pad.
    for depth in [38, 37, 2, 1, 258, 257] {
        for _ in 0..12 {
            let (lhs, rhs, ranks) = random_layouts(&mut rng, [&[], &[13], &[21], &[depth]]);
            let [left, right] = [&lhs, &rhs].map(|layout| {
                let mut values = Tensor::random(&mut rng, DType::BF16, layout).values;
                for value in [f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 0.0] {
                    let step = depth - 1 - rng.usize(..2.min(depth));
                    values[layout.position(rng.usize(..13 * 21) * depth + step)] = value;
                }
                Tensor::new(DType::BF16, values)
            });
            check(product_of(lhs, rhs, ranks, Lane::F32, false), &left, &right);
        }
    }
}

#[test]
fn only_the_bf16_instruction_flushes_subnormals() {
    let (subnormal, result) = (f64::from(f32::MIN_POSITIVE) / 2.0, Type::new(DType::F32, 64));
    for dtype in [DType::BF16, DType::F32] {
        let (lhs, rhs) = (Tensor::new(DType::BF16, [subnormal; 64]), Tensor::new(dtype, [1.0; 64]));
        let plan = ProductPlan::new(&dense([8, 8, 8], false), &[lhs.ty, rhs.ty], &[result], Precision::Exact);
        run_everywhere(
            &[&lhs, &rhs],
            result,
            // SAFETY: the kernel is valid, and the operands are made from its types.
            |context, inputs, outputs| unsafe { plan.run(context, inputs, outputs) }.unwrap(),
            |level, results| {
                let flushes = has_bf16_pairs(level) && dtype == DType::BF16;
                assert_eq!(results, [if flushes { 0.0 } else { 8.0 * subnormal }; 64], "{level} {dtype:?}");
            },
        );
    }
}

#[test]
fn an_infinity_reaches_only_its_own_results() {
    for shape @ [rows, columns, depth] in [[2, 9, 21], [13, 21, 37]] {
        let with_infinity = |len| (0..len).map(|at| if at == depth - 6 { f64::INFINITY } else { 1.0 });
        let [lhs, rhs] = [rows, columns].map(|lines| Tensor::new(DType::F32, with_infinity(lines * depth)));
        check(dense(shape, false), &lhs, &rhs);
        check(dense(shape, true), &lhs, &rhs);
    }
}

#[test]
fn every_16_bit_float_is_widened_exactly() {
    for dtype in [DType::F16, DType::BF16] {
        let values = (0..1 << 16).map(|bits| f64::from(dtype.decode(bits))).filter(|value| !value.is_nan());
        let rhs = Tensor::new(dtype, values);
        check(dense([1, rhs.ty.len, 1], false), &Tensor::new(DType::F32, [1.0]), &rhs);
    }
}

#[test]
fn a_banded_matrix_gives_every_term_that_matters() {
    let mut rng = Rng::with_seed(11);
    for case in 0..24 {
        let (lane, is_left) = (if case % 3 == 0 { Lane::F64 } else { Lane::F32 }, case % 2 == 0);
        let [lines, others, depth] = [rng.usize(130..400), rng.usize(64..140), [150, 700, 2100][case % 4 % 3]];
        let [line_step, depth_step] = if rng.bool() { [depth, 1] } else { [1, lines] };
        let (mut banded, is_falling) = (vec![0.0; lines * depth], rng.bool());
        // Some lines have only zeros.
        for line in 0..lines - 70 * (case % 5 / 4) {
            let first = if is_falling { lines - 1 - line } else { line } * (depth - 5) / lines;
            (first..first + 5).for_each(|at| banded[line * line_step + at * depth_step] = rng.f64() - 0.5);
        }
        let mut dense: Vec<_> = (0..others * depth).map(|_| rng.f64() - 0.5).collect();
        match case % 8 {
            1 | 2 => dense[rng.usize(..others * depth)] = f64::INFINITY,
            3 => banded[rng.usize(..lines * depth)] = f64::NAN,
            _ => {}
        }
        let [banded, dense] = [banded, dense].map(|values| Tensor::new(lane.dtype(), values));
        let layout = |own: [usize; 2], other: usize, step: usize, is_left: bool| {
            let (own, other) = ((own[0], own[1] as isize), (other, 0));
            Layout::from_axes(
                [if is_left { [own, other] } else { [other, own] }.as_slice(), &[(depth, step as isize)]].concat(),
                0,
            )
        };
        let [a, b] =
            [layout([lines, line_step], others, depth_step, is_left), layout([others, depth], lines, 1, !is_left)];
        match is_left {
            true => check(product_of(a, b, [0, 1, 1], lane, case % 7 < 3), &banded, &dense),
            false => check(product_of(b, a, [0, 1, 1], lane, case % 7 < 3), &dense, &banded),
        }
    }
}
