//! Attention against an f64 reference.

use fastrand::Rng;

use excubecl_host::{Context, Input, Memory, Output};
use excubecl_ir::{Attention, Body, DType, Kernel, KeyTest, Lane, Layout, Mask, Precision, Scalar, Type};
use excubecl_matrix_kernels::AttentionPlan;

use crate::operands::{Tensor, positions, random_layout, run_everywhere};

fn reference(attention: &Attention, tensors: &[Tensor]) -> Vec<f64> {
    let [queries, keys, depth, width] = attention.sizes();
    let read = |(layout, tensor): (&Layout, &Tensor)| positions(layout).iter().map(|&at| tensor.values[at]).collect();
    let dense: Vec<Vec<f64>> = attention.layouts().zip(tensors).map(read).collect();
    let mut results = Vec::new();
    for (row, query) in dense[0].chunks(depth).enumerate() {
        let first_key = row / queries * keys;
        let score = |key: usize| {
            let dot: f64 = query.iter().zip(&dense[1][(first_key + key) * depth..]).map(|(a, b)| a * b).sum();
            let masked = |score: f64, (mask, first): (&Mask, usize)| {
                let mut elements = dense[first..].iter().map(|operand| operand[row * keys + key]);
                let failures = mask.tests.iter().zip(&mut elements).filter(|&((test, _), element)| match test {
                    KeyTest::NonZero => element == 0.0,
                    KeyTest::Zero => element != 0.0,
                    KeyTest::Before => key as f64 >= element,
                    KeyTest::From => (key as f64) < element,
                });
                let score = match (failures.count(), mask.fill.to_float(Lane::F32)) {
                    (0, _) => score + elements.take(mask.biases.len()).sum::<f64>(),
                    (_, fill) if mask.replaces => fill,
                    (_, fill) => score + fill,
                };
                // A sum with a large fill is rounded to it, or overflows.
                f64::from(score as f32)
            };
            attention.numbered_masks().fold(dot * attention.scale.to_float(Lane::F32), masked)
        };
        let scores: Vec<f64> = (0..keys).map(score).collect();
        let greatest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let weights: Vec<f64> = scores.iter().map(|score| (score - greatest).exp()).collect();
        let total: f64 = weights.iter().sum();
        let weighed = |key: usize, column| weights[key] * dense[2][(first_key + key) * width + column];
        results.extend((0..width).map(|column| (0..keys).map(|key| weighed(key, column)).sum::<f64>() / total));
    }
    results
}

/// The layouts are those of the query, the key, the value and perhaps a bias.
fn check(layouts: &[Layout], tensors: &[Tensor], dtype: DType) {
    check_masked(layouts, layouts[3..].iter().cloned().map(Mask::bias).collect(), tensors, dtype, Precision::Exact);
}

fn check_masked(layouts: &[Layout], masks: Vec<Mask>, tensors: &[Tensor], dtype: DType, precision: Precision) {
    let [query, key, value] = [0, 1, 2].map(|input| layouts[input].clone());
    let attention = Attention { query, key, value, masks, scale: Scalar::from_float(0.4, DType::F32) };
    let expected = reference(&attention, tensors);
    let (inputs, result) =
        (tensors.iter().map(|tensor| tensor.ty).collect::<Vec<_>>(), Type::new(dtype, expected.len()));
    let plan = AttentionPlan::new(&attention, &inputs, &[result], precision);
    let kernel = Kernel { inputs, outputs: vec![result], body: Body::Attention(Box::new(attention)) };
    kernel.verify().unwrap();
    // The values are at most 1, so a result is too, and bf16 rounds it by at most 2^-9. Weights that are rounded to
    // bf16 move it by at most 2^-8.
    let rounds_weights = precision != Precision::Exact || [dtype, tensors[2].ty.dtype] == [DType::BF16; 2];
    let tolerance = 1e-5 + f64::from(dtype == DType::BF16) / 512.0 + f64::from(rounds_weights) / 256.0;
    let compare = |level: &str, results: &[f64]| {
        for (at, (actual, expected)) in results.iter().zip(&expected).enumerate() {
            let is_close = (actual - expected).abs() <= tolerance || (actual.is_nan() && expected.is_nan());
            assert!(is_close, "{level}: {actual} at {at} should be {expected}, for {kernel:?}");
        }
    };
    let tensors: Vec<&Tensor> = tensors.iter().collect();
    run_everywhere(
        &tensors,
        result,
        // SAFETY: the kernel is valid, and the operands are made from its types.
        |context, inputs, outputs| unsafe { plan.run(context, inputs, outputs) }.unwrap(),
        compare,
    );
}

fn check_random(rng: &mut Rng, batch: &[usize], [queries, keys, depth, width]: [usize; 4]) {
    let matrices = [[queries, depth], [keys, depth], [keys, width], [queries, keys]];
    let (mut layouts, mut tensors) = (Vec::new(), Vec::new());
    for (input, matrix) in matrices.iter().enumerate().take(rng.usize(3..=4)) {
        let broadcast = rng.usize(..) & if input == 3 { usize::MAX } else { rng.usize(..2) };
        layouts.push(random_layout(rng, &[batch, matrix].concat(), |axis| broadcast >> axis & 1 == 0));
        let dtype = [DType::BF16, DType::F16, DType::F8E4M3].get(rng.usize(..12)).copied().unwrap_or(DType::F32);
        tensors.push(Tensor::random(rng, dtype, &layouts[input]));
    }
    check(&layouts, &tensors, if rng.usize(..4) == 0 { DType::BF16 } else { DType::F32 });
}

#[test]
fn any_strides_and_types_agree_with_the_reference() {
    let mut rng = Rng::with_seed(4);
    for _ in 0..300 {
        let batch: Vec<usize> = (0..rng.usize(..3)).map(|_| rng.usize(1..4)).collect();
        let sizes = [16, 70, 40, 40].map(|limit| rng.usize(1..=limit));
        check_random(&mut rng, &batch, sizes);
    }
}

#[test]
fn sizes_across_block_and_thread_boundaries_agree_with_the_reference() {
    let mut rng = Rng::with_seed(5);
    for sizes in [[128, 128, 32, 32], [400, 20, 8, 5], [30, 600, 16, 16], [1, 1000, 64, 64], [3, 257, 270, 70]] {
        for _ in 0..6 {
            check_random(&mut rng, &[2], sizes);
        }
    }
}

#[test]
fn masked_rows_are_finite_or_nan_as_in_a_plain_softmax() {
    const KEYS: usize = 603;
    let masks: [fn(usize) -> f64; 8] = [
        |_| f32::MIN.into(),
        |_| f64::NEG_INFINITY,
        |key| if key < 500 { f64::NEG_INFINITY } else { 0.0 },
        |key| if key < 500 { f32::MIN.into() } else { 0.0 },
        |key| if key > 2 { f64::NEG_INFINITY } else { 0.0 },
        |key| if key == 7 { f64::NAN } else { 0.0 },
        |key| if key == KEYS - 1 { f64::NAN } else { f64::NEG_INFINITY },
        |key| if key == 300 { f64::INFINITY } else { 0.0 },
    ];
    let mut rng = Rng::with_seed(6);
    for (batch, queries) in [(1, masks.len()), (masks.len(), 1)] {
        let shapes = [[queries, 16], [KEYS, 16], [KEYS, 8], [queries, KEYS]];
        let layouts = shapes.map(|[rows, columns]| Layout::contiguous(&[batch, rows, columns]));
        let mut tensors: Vec<_> =
            layouts[..3].iter().map(|layout| Tensor::random(&mut rng, DType::F32, layout)).collect();
        tensors.push(Tensor::new(DType::F32, masks.iter().flat_map(|mask| (0..KEYS).map(mask))));
        check(&layouts, &tensors, DType::F32);
    }
}

/// A layout that repeats along the queries, the keys, the diagonals or not at all, and elements that are `kept` in one
/// stretch of each run, with a few gaps.
fn random_band(
    rng: &mut Rng,
    [batch, queries, keys]: [usize; 3],
    dtype: DType,
    [kept, out]: [f64; 2],
) -> (Layout, Tensor) {
    let forms = [(0, 1, keys), (0, 1, keys), (-1, 1, queries + keys), (1, -1, queries + keys), (1, 0, queries)];
    let (down, across, run) = forms.get(rng.usize(..6)).copied().unwrap_or((keys as isize, 1, keys));
    let len = if down == keys as isize { queries * run } else { run };
    let offset = if down < 0 {
        queries - 1
    } else if across < 0 {
        keys - 1
    } else {
        0
    };
    let layout = Layout::from_axes([(batch, len as isize), (queries, down), (keys, across)], offset);
    let (mut values, stretch) = (Vec::new(), [rng.usize(..run) * rng.usize(..2), rng.usize(..2 * run)]);
    while values.len() < batch * len {
        let start = stretch[0] + rng.usize(..3);
        let is_kept = |at: usize| (start..start + stretch[1]).contains(&at) && at % 37 != 36;
        values.extend((0..run).map(|at| if is_kept(at) { kept * (1 + at % 2) as f64 } else { out }));
    }
    (layout, Tensor::new(dtype, values))
}

fn random_mask(rng: &mut Rng, shape: [usize; 3], tensors: &mut Vec<Tensor>) -> Mask {
    let [batch, queries, keys] = shape;
    let fill = [f32::MIN.into(), f64::NEG_INFINITY, -1e9, -1e30, -2.0][rng.usize(..5)];
    let mut mask =
        Mask { tests: vec![], biases: vec![], fill: Scalar::from_float(fill, DType::F32), replaces: rng.bool() };
    for _ in 0..rng.usize(..3) {
        let test = [KeyTest::NonZero, KeyTest::Zero, KeyTest::Before, KeyTest::From][rng.usize(..4)];
        let (layout, tensor) = if test.is_limit() {
            let first = rng.usize(..keys) as f64 - queries as f64;
            let limits = (0..batch * queries).map(|at| first + (at % queries + at / queries * 20) as f64);
            (Layout::reducing(&shape, |axis| axis == 2), Tensor::new(DType::S32, limits))
        } else {
            random_band(rng, shape, DType::U8, if test == KeyTest::Zero { [0.0, 3.0] } else { [1.0, 0.0] })
        };
        mask.tests.push((test, layout));
        tensors.push(tensor);
    }
    for _ in 0..rng.usize(..3 - mask.tests.len()) {
        let (dtype, kept) = ([DType::F32, DType::BF16][rng.usize(..2)], [0.0, 0.5][rng.usize(..2)]);
        let (layout, tensor) = random_band(rng, shape, dtype, [kept, fill]);
        mask.biases.push(layout);
        tensors.push(tensor);
    }
    mask
}

#[test]
fn any_masks_agree_with_the_reference() {
    let mut rng = Rng::with_seed(7);
    for _ in 0..300 {
        let batch = if rng.usize(..12) == 0 { 33 } else { rng.usize(1..4) };
        let queries = if rng.bool() || batch > 3 { rng.usize(1..10) } else { rng.usize(10..100) };
        let [keys, depth, width] = [rng.usize(2..600), rng.usize(14..36), rng.usize(14..70)];
        let layouts = [[queries, depth], [keys, depth], [keys, width]];
        let layouts = layouts.map(|[rows, columns]| Layout::contiguous(&[batch, rows, columns]));
        let dtype = [DType::F32, DType::BF16, DType::F16][rng.usize(..3)];
        let precision = if rng.usize(..3) == 0 { Precision::Bf16 } else { Precision::Exact };
        // These lose nothing if they are rounded to bf16.
        let rounded = |tensor: Tensor| Tensor::new(dtype, Tensor::new(DType::BF16, tensor.values).values);
        let random = |layout| Tensor::random(&mut rng, dtype, layout);
        let mut tensors: Vec<_> = layouts.iter().map(random).collect();
        if precision == Precision::Bf16 {
            tensors = tensors.into_iter().map(rounded).collect();
        }
        let masks = (0..rng.usize(1..4)).map(|_| random_mask(&mut rng, [batch, queries, keys], &mut tensors));
        check_masked(&layouts, masks.collect(), &tensors, DType::F32, precision);
    }
}

#[test]
fn keys_that_are_ruled_out_are_not_read() {
    const KEYS: usize = 700;
    let is_kept = |key: usize| (128..200).contains(&key);
    let each = |kept: f64, out: f64| (0..KEYS).map(move |key| if is_kept(key) { kept } else { out });
    for (queries, fill) in [(1, f32::MIN), (3, f32::NEG_INFINITY), (30, f32::MIN), (30, -1e4)] {
        let (query, key) = (Layout::contiguous(&[queries, 16]), Layout::contiguous(&[KEYS, 16]));
        let per_key = Layout::from_axes([(queries, 0), (KEYS, 1)], 0);
        let tests = vec![(KeyTest::NonZero, per_key.clone())];
        let tested = Mask { tests, biases: vec![], fill: Scalar::from_float(fill.into(), DType::F32), replaces: false };
        let added = (Mask::bias(per_key), Tensor::new(DType::F32, each(0.0, fill.into())));
        for (mask, operand) in [(tested, Tensor::new(DType::U8, each(1.0, 0.0))), added] {
            let mut rng = Rng::with_seed(8);
            let [queries, keys] = [&query, &key].map(|layout| Tensor::random(&mut rng, DType::F32, layout));
            let values = Tensor::new(DType::F32, each(2.0, f64::NAN).flat_map(|value| [value; 16]));
            let (tensors, scale) = ([&queries, &keys, &values, &operand], Scalar::from_float(1.0, DType::F32));
            let attention =
                Attention { query: query.clone(), key: key.clone(), value: key.clone(), masks: vec![mask], scale };
            let plan =
                AttentionPlan::new(&attention, &tensors.map(|tensor| tensor.ty), &[queries.ty], Precision::Exact);
            run_everywhere(
                &tensors,
                queries.ty,
                // SAFETY: the layouts stay inside these operands.
                |context, inputs, outputs| unsafe { plan.run(context, inputs, outputs) }.unwrap(),
                |level, results| {
                    assert!(results.iter().all(|result| (result - 2.0).abs() < 1e-5), "{level}: {results:?}")
                },
            );
        }
    }
}

#[test]
fn a_broadcast_depth_beyond_any_memory_is_an_error() {
    let (deep, value) = (Layout::uniform(&[1, 1 << 50], 0), Layout::uniform(&[1, 1], 0));
    let scale = Scalar::from_float(1.0, DType::F32);
    let attention = Attention { query: deep.clone(), key: deep, value, masks: vec![], scale };
    let one = Type::new(DType::F32, 1);
    let plan = AttentionPlan::new(&attention, &[one; 3], &[one], Precision::Exact);
    Kernel { inputs: vec![one; 3], outputs: vec![one], body: Body::Attention(Box::new(attention)) }.verify().unwrap();
    let [input, mut output] = [(); 2].map(|()| Memory::zeroed(one.size()).unwrap());
    let inputs = [Input::new(&input, false); 3];
    // SAFETY: it gives up before it reads or writes an operand.
    assert!(unsafe { plan.run(&Context::serial(), &inputs, &[Output::new(&mut output)]) }.is_err());
}
