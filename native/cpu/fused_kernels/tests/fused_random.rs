//! Random kernels against the scalar reference, on every instruction set and with one thread or several.

mod support;

use excubecl_fused_kernels::{Block, EpiloguePlan, FusedPlan};
use excubecl_host::Context;
use excubecl_ir::{Binary, DType, Instruction, Lane, Layout, Reduction, Unary};
use support::{Case, assert_same, contexts, random};

/// `FUSED_SEEDS=100000` makes a longer search.
fn seeds(count: u64) -> std::ops::Range<u64> {
    0..std::env::var("FUSED_SEEDS").map_or(count, |count| count.parse().unwrap())
}

#[test]
fn kernels_agree_with_the_reference() {
    for seed in seeds(1000) {
        let case = random::case(seed, None);
        let expected = case.expected();
        for context in contexts() {
            assert_same(&case, &case.run(&context), &expected, format_args!("seed {seed}, {context:?}"));
        }
    }
}

#[test]
fn epilogues_agree_with_the_reference_however_they_are_cut_into_blocks() {
    for seed in seeds(400) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let lane = if rng.bool() { Lane::F32 } else { Lane::F64 };
        let case = random::case(seed, Some(lane));
        let (len, expected) = (case.fused.element_count(), case.expected());
        let pitch = rng.choice((1..=len).filter(|&pitch| len % pitch == 0).collect::<Vec<_>>()).unwrap();
        let (height, width) = (rng.usize(1..300), if rng.bool() { pitch } else { rng.usize(1..200) });
        let plan = EpiloguePlan::new(&case.fused, &case.inputs, &case.outputs, pitch);
        for context in contexts().filter(|context| context.threads == 1) {
            let actual = case.with_operands(|inputs, outputs| {
                // SAFETY: the kernel is valid, and the operands are made from its types.
                let mut epilogue = unsafe { plan.bind(&context, inputs, outputs) }.unwrap();
                for row in (0..len / pitch).step_by(height) {
                    for column in (0..pitch).step_by(width) {
                        let (first, rows, columns) =
                            (row * pitch + column, height.min(len / pitch - row), width.min(pitch - column));
                        let product = inputs[inputs.len() - 1].bytes()[first * lane.size()..].as_ptr();
                        // SAFETY: the last input holds the whole product.
                        unsafe { epilogue.apply(Block { product, row_stride: pitch, first, rows, columns, pitch }) };
                    }
                }
            });
            assert_same(&case, &actual, &expected, format_args!("seed {seed}, pitch {pitch}, {context:?}"));
        }
    }
}

#[test]
fn a_chain_of_thousands_of_ops_keeps_its_accumulator_across_pauses() {
    let mut case = Case::new(&[203], &[false]);
    let x = case.load(DType::U32, (0..203u32).flat_map(u32::to_le_bytes).collect(), Layout::contiguous(&[203]));
    let op = |at: usize| [Binary::Add, Binary::BitwiseXor, Binary::Multiply][at % 3];
    let last = (0..3000).fold(x, |value, at| case.push(Instruction::Binary(op(at), value, x), Lane::U32));
    case.store(last, DType::U32, Layout::contiguous(&[203]));
    for context in contexts() {
        assert_same(&case, &case.run(&context), &case.expected(), format_args!("{context:?}"));
    }
}

/// Sums f32 along the reduced axes.
fn sum(shape: &[usize], reduced: &[bool], values: &[f32], layout: Layout) -> Case {
    let mut case = Case::new(shape, reduced);
    let terms = case.load(DType::F32, values.iter().flat_map(|value| value.to_le_bytes()).collect(), layout);
    let total = case.push(Instruction::Reduce(Reduction::Sum, terms), Lane::F32);
    case.store(total, DType::F32, Layout::reducing(shape, |axis| reduced[axis]));
    case
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

#[test]
fn fifty_million_ones_sum_exactly_along_a_row_and_down_a_column() {
    let ones = [1.0; 80_000];
    for (width, stride) in [(2, 0), (3, 1), (16, 1)] {
        let layout = Layout::from_axes([(10_000, 1), (5000, width as isize - 1), (width, stride)], 0);
        let case = sum(&[10_000, 5000, width], &[true, true, false], &[&ones[..], &ones].concat(), layout);
        assert_eq!(floats(&case.run(&Context::parallel())[0]), vec![5e7; width]);
    }
}

#[test]
fn sums_are_accurate_and_do_not_depend_on_the_threads() {
    let mut rng = fastrand::Rng::with_seed(1);
    let values: Vec<f32> = (0..1_200_000).map(|_| 0.1 + rng.f32() * 1e-3).collect();
    for shape in [[2, 600_000], [400_000, 3], [30_000, 40], [1000, 1200]] {
        for reduced in [[true, false], [false, true], [true, true]] {
            let mut case = sum(&shape, &reduced, &values, Layout::contiguous(&shape));
            // A computed term is summed inside its chain.
            let size = case.push(Instruction::Unary(Unary::Abs, 0), Lane::F32);
            let total = case.push(Instruction::Reduce(Reduction::Sum, size), Lane::F32);
            case.store(total, DType::F32, Layout::reducing(&shape, |axis| reduced[axis]));
            let [one, many] =
                [1, 7].map(|threads| floats(&case.run(&Context { threads, ..Context::serial() }).concat()));
            assert_eq!(one, many);
            for (actual, exact) in one.into_iter().zip(floats(&case.expected().concat())) {
                assert!((actual - exact).abs() <= 1e-6 * exact, "{shape:?} {reduced:?}: {actual} is not {exact}");
            }
        }
    }
}

#[test]
fn planning_does_not_depend_on_the_size() {
    for reduced in [[false, false], [true, false], [false, true]] {
        let shape = [1 << 28, 1 << 27];
        let mut case = Case::new(&shape, &reduced);
        let x = case.load(DType::F32, vec![0; 4], Layout::contiguous(&shape));
        let y = case.push(Instruction::Binary(Binary::Pow, x, x), Lane::F32);
        case.store(y, DType::F32, Layout::from_axes([(shape[0], 1), (shape[1], 1 << 28)], 0));
        assert!(FusedPlan::new(&case.fused, &case.outputs, &case.outputs).cost() > 1 << 50);
    }
}

#[test]
fn a_long_epilogue_that_ignores_its_one_product_stays_inside_its_scratch() {
    let mut case = Case::new(&[], &[]);
    let one = case.load(DType::F32, 1f32.to_le_bytes().into(), Layout::contiguous(&[]));
    let total = (1..8000).fold(one, |total, _| case.push(Instruction::Binary(Binary::Add, total, one), Lane::F32));
    case.store(total, DType::F32, Layout::contiguous(&[]));
    let plan = EpiloguePlan::new(&case.fused, &case.inputs, &case.outputs, 1);
    let actual = case.with_operands(|inputs, outputs| {
        let product = inputs[0].as_ptr();
        let block = Block { product, row_stride: 1, first: 0, rows: 1, columns: 1, pitch: 1 };
        // SAFETY: the input stands in for the product's one element.
        unsafe { plan.bind(&Context::serial(), inputs, outputs).unwrap().apply(block) };
    });
    assert_eq!(floats(&actual[0]), [8000.0]);
}
