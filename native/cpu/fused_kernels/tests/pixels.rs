//! Seeded random kernels of the kinds that images make, which have paths of their own, against the scalar reference.

mod support;

use excubecl_ir::{
    Access, Binary, Compare, DType, DynamicAxis, Instruction, Lane, Layout, Lookup, Reduction, Register, Scalar, Store,
    Type, Unary,
};
use fastrand::Rng;
use support::{Case, assert_same, contexts};

/// On both sides of the lengths of tiles and chunks.
const WIDTHS: [usize; 10] = [15, 70, 161, 255, 256, 257, 321, 700, 2049, 8200];

fn check(count: u64, make: impl Fn(&mut Rng) -> Case) {
    for seed in 0..count {
        let case = make(&mut Rng::with_seed(seed));
        let expected = case.expected();
        for context in contexts() {
            assert_same(&case, &case.run(&context), &expected, format_args!("seed {seed}, {context:?}"));
        }
    }
}

fn choose<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())]
}

/// One row or several.
fn shape(rng: &mut Rng) -> Vec<usize> {
    let width = choose(rng, &WIDTHS);
    let height = rng.usize(1..=(12_000 / width).min(40));
    if height == 1 { vec![width] } else { vec![height, width] }
}

/// Rows that are `pitch` elements apart.
fn rows(shape: &[usize], pitch: usize, step: usize, offset: usize) -> Layout {
    let strides = [pitch as isize, step as isize];
    Layout::from_axes(shape.iter().copied().zip(strides[2 - shape.len()..].iter().copied()), offset)
}

/// An input that has the ends of an integer type's range often, or else small floats.
fn input(rng: &mut Rng, case: &mut Case, dtype: DType, len: usize) -> usize {
    let mut element = || match dtype.is_float() {
        true => Scalar::from_float(f64::from(rng.i16(-600..600)) / 2.0, dtype),
        false => {
            let (least, greatest) = dtype.integer_range();
            let any = rng.i128(least..=greatest);
            Scalar::from_integer(choose(rng, &[least, greatest, any, any]), dtype)
        }
    };
    case.input(dtype, (0..len).flat_map(|_| element().0.to_le_bytes().into_iter().take(dtype.size())).collect())
}

fn load(case: &mut Case, operand: usize, layout: Layout, lookups: Vec<Lookup>) -> Register {
    case.push(Instruction::Load(Access { operand, layout, lookups }), case.inputs[operand].dtype.lane())
}

fn convert(case: &mut Case, value: Register, lane: Lane) -> Register {
    if case.fused.instructions[value].1 == lane { value } else { case.push(Instruction::Convert(value), lane) }
}

fn constant(case: &mut Case, number: i32, lane: Lane) -> Register {
    case.push(Instruction::Constant(Scalar::from_integer(number.into(), lane.dtype())), lane)
}

fn binary(case: &mut Case, op: Binary, a: Register, b: Register) -> Register {
    case.push(Instruction::Binary(op, a, b), case.fused.instructions[a].1)
}

fn with_constant(case: &mut Case, op: Binary, a: Register, number: i32) -> Register {
    let b = constant(case, number, case.fused.instructions[a].1);
    binary(case, op, a, b)
}

/// Stores a value as any type of its lane, or as a byte.
fn store(rng: &mut Rng, case: &mut Case, mut value: Register) {
    let dtype = match case.fused.instructions[value].1 {
        Lane::F32 if rng.bool() => {
            value = with_constant(case, Binary::Max, value, rng.i32(0..2));
            value = with_constant(case, Binary::Min, value, 255);
            DType::U8
        }
        Lane::S32 | Lane::U32 => choose(rng, &[DType::U8, DType::U8, DType::S8, DType::U16, DType::S16, DType::S32]),
        lane => lane.dtype(),
    };
    let value = convert(case, value, dtype.lane());
    case.store(value, dtype, Layout::contiguous(&case.fused.shape.clone()));
}

#[test]
fn work_on_small_integers_gives_the_bits_of_wide_lanes() {
    use Binary::*;
    check(600, |rng| {
        let (shape, lane) = (shape(rng), choose(rng, &[Lane::S32, Lane::U32]));
        let reduces = rng.u8(..8) == 0;
        let reduced: Vec<_> = (0..shape.len()).map(|axis| reduces && axis + 1 == shape.len()).collect();
        let (mut case, mut values) = (Case::new(&shape, &reduced), Vec::new());
        for _ in 0..rng.usize(1..4) {
            let width = shape[shape.len() - 1];
            let (pitch, step) = choose(rng, &[(width, 1), (width, 1), (width + 3, 1), (0, 1), (1, 0), (0, 0)]);
            let layout = rows(&shape, pitch, step, 0);
            let dtype = choose(rng, &[DType::U8, DType::U8, DType::U8, DType::U8, DType::U16, DType::S16]);
            let operand = input(rng, &mut case, dtype, layout.extent().unwrap().end);
            let loaded = load(&mut case, operand, layout, vec![]);
            values.push(convert(&mut case, loaded, lane));
        }
        for _ in 0..rng.usize(1..10) {
            let number = choose(rng, &[0, 1, 2, 3, 7, 15, 16, 128, 255, 257, -1, -300, 32_767, 65_535]);
            let choices = [values[values.len() - 1], choose(rng, &values), constant(&mut case, number, lane)];
            let [a, b, c] = [2, 3, 3].map(|count| choose(rng, &choices[..count]));
            let (a, b) = if rng.u8(..4) == 0 { (b, a) } else { (a, b) };
            values.push(match rng.u8(..10) {
                0 => case.push(Instruction::Unary(Unary::Abs, a), lane),
                1 | 2 => {
                    let truth = case.push(Instruction::Compare(choose(rng, Compare::ALL), a, b), Lane::U32);
                    case.push(Instruction::Select(truth, choose(rng, &choices), c), lane)
                }
                3 => with_constant(&mut case, choose(rng, &[LeftShift, RightShift]), a, rng.i32(0..9)),
                _ => {
                    let ops =
                        [Add, Add, Add, Subtract, Subtract, Multiply, Min, Max, BitwiseAnd, BitwiseOr, BitwiseXor];
                    binary(&mut case, choose(rng, &ops), a, b)
                }
            });
        }
        let last = values[values.len() - 1];
        if reduces {
            let total = case.push(Instruction::Reduce(Reduction::Sum, last), lane);
            case.store(total, lane.dtype(), Layout::reducing(&shape, |axis| reduced[axis]));
        } else {
            store(rng, &mut case, last);
        }
        case
    });
}

#[test]
fn separable_stencils_agree_whatever_their_taps() {
    check(200, |rng| {
        let shape = shape(rng);
        let mut case = Case::new(&shape, &vec![false; shape.len()]);
        let (dtype, lane) = choose(
            rng,
            &[(DType::U8, Lane::S32), (DType::U8, Lane::F32), (DType::F32, Lane::F32), (DType::F64, Lane::F64)],
        );
        let (down, across, spacing) = (rng.usize(2..5), rng.usize(2..6), rng.usize(1..5));
        let pitch = shape[shape.len() - 1] + (across - 1) * spacing;
        let len = rows(&shape, pitch, 1, (down - 1) * pitch + (across - 1) * spacing).extent().unwrap().end;
        let image = input(rng, &mut case, dtype, len);
        let weights: Vec<_> = (0..down).map(|_| constant(&mut case, rng.i32(-1..5), lane)).collect();
        // One column may differ from the others, and another be a result too.
        let (odd, kept) = (rng.usize(..4 * across), rng.usize(..4 * across));
        let mut sum = constant(&mut case, 8, lane);
        for right in 0..across {
            let mut column = weights[0];
            for (row, &weight) in weights.iter().enumerate() {
                let tap = load(&mut case, image, rows(&shape, pitch, 1, row * pitch + right * spacing), vec![]);
                let tap = convert(&mut case, tap, lane);
                let term = if row % 3 == 2 { tap } else { binary(&mut case, Binary::Multiply, tap, weight) };
                column = binary(&mut case, if right == odd { Binary::Subtract } else { Binary::Add }, column, term);
            }
            if right == kept {
                store(rng, &mut case, column);
            }
            sum = binary(&mut case, Binary::Add, sum, column);
        }
        store(rng, &mut case, sum);
        case
    });
}

#[test]
fn any_number_of_channels_is_parted_and_joined() {
    check(200, |rng| {
        let shape = shape(rng);
        let mut case = Case::new(&shape, &vec![false; shape.len()]);
        let dtype = choose(rng, &[DType::U8, DType::U16, DType::F32, DType::F64]);
        let (from, to, gap) = (rng.usize(1..10), rng.usize(1..10), rng.usize(..2));
        let channel = |count: usize, at: usize| rows(&shape, shape[shape.len() - 1] * count + gap, count, at);
        let image = input(rng, &mut case, dtype, channel(from, from - 1).extent().unwrap().end);
        let loaded: Vec<_> = (0..from).map(|at| load(&mut case, image, channel(from, at), vec![])).collect();
        case.outputs.push(Type::new(dtype, channel(to, to - 1).extent().unwrap().end));
        // A channel that is left out must stay as it was.
        let skipped = rng.usize(1..4 * to);
        for at in (0..to).filter(|&at| at != skipped) {
            let value = binary(&mut case, Binary::Max, loaded[at % from], choose(rng, &loaded));
            let value =
                loaded.iter().skip(to).fold(value, |value, &other| binary(&mut case, Binary::Min, value, other));
            case.fused
                .stores
                .push(Store { value, access: Access { operand: 0, layout: channel(to, at), lookups: vec![] } });
        }
        case
    });
}

#[test]
fn gathers_agree_however_far_apart_their_elements_are() {
    check(300, |rng| {
        let shape = shape(rng);
        let mut case = Case::new(&shape, &vec![false; shape.len()]);
        let (width, channels) = (shape[shape.len() - 1], rng.usize(1..5));
        let scale = choose(rng, &[0.01, 0.4, 1.0, 1.9, 2.7, 3.9, 7.0, 15.5, 17.0]);
        let pitch = ((width.div_ceil(channels) as f64 * scale) as usize + 1) * channels;
        let mut columns: Vec<_> = (0..width)
            .map(|at| (((at / channels) as f64 * scale) as usize * channels + at % channels) as i32)
            .collect();
        match rng.u8(..6) {
            0 => columns.reverse(),
            1 => columns[rng.usize(..width)] = rng.i32(..),
            _ => {}
        }
        let input_of = case.input(DType::S32, columns.into_iter().flat_map(i32::to_le_bytes).collect());
        let across = Lookup {
            input: input_of,
            layout: rows(&shape, 0, 1, 0),
            axis: DynamicAxis { stride: 1, limit: pitch - 1 },
        };
        let input_of = case.input(DType::U8, (0..shape[0]).map(|_| rng.u8(..4)).collect());
        let down =
            Lookup { input: input_of, layout: rows(&shape, 1, 0, 0), axis: DynamicAxis { stride: pitch, limit: 2 } };
        let (layout, lookups) = match rng.u8(..4) {
            0 if pitch >= width => (rows(&shape, 0, 1, 0), vec![down]),
            1 => (rows(&shape, 1, 0, 0), vec![across]),
            _ => (rows(&shape, 0, 0, 0), vec![down, across]),
        };
        let len = layout.with_dynamic(lookups.iter().map(|lookup| lookup.axis)).extent().unwrap().end;
        let dtype = choose(rng, &[DType::U8, DType::U8, DType::S16, DType::F32, DType::F32]);
        let image = input(rng, &mut case, dtype, len);
        let found = load(&mut case, image, layout, lookups);
        let value = if rng.bool() { found } else { with_constant(&mut case, Binary::Add, found, 1) };
        store(rng, &mut case, value);
        case
    });
}

#[test]
fn short_reductions_of_operands_that_are_read_again_agree() {
    check(60, |rng| {
        let (terms, others) = (rng.usize(2..10), choose(rng, &[2, 3, 4, 30]));
        let points = 33_000 / (terms * others) + rng.usize(..300);
        // The reduced axis is the last, and the points come before or after the others.
        let at = rng.usize(..2);
        let shape = if at == 0 { [points, others, terms] } else { [others, points, terms] };
        let mut case = Case::new(&shape, &[false, false, true]);
        let dtype = choose(rng, &[DType::F32, DType::F64, DType::U32, DType::U8]);
        let [a, b] = [at, 1 - at].map(|own| {
            let layout = Layout::reducing(&shape, |axis| axis == 1 - own);
            let operand = input(rng, &mut case, dtype, layout.extent().unwrap().end);
            load(&mut case, operand, layout, vec![])
        });
        let term = binary(&mut case, choose(rng, &[Binary::Multiply, Binary::Subtract]), a, b);
        let op = choose(rng, &[Reduction::Sum, Reduction::Sum, Reduction::Min, Reduction::Max]);
        let total = case.push(Instruction::Reduce(op, term), dtype.lane());
        case.store(total, dtype, Layout::reducing(&shape, |axis| axis == 2));
        if rng.u8(..4) == 0 {
            let share = binary(&mut case, Binary::Subtract, total, a);
            case.store(share, dtype, Layout::contiguous(&shape));
        }
        case
    });
}

#[test]
fn symmetric_filters_of_bytes_agree() {
    check(100, |rng| {
        let shape = shape(rng);
        let mut case = Case::new(&shape, &vec![false; shape.len()]);
        let (radius, dtype) = (rng.usize(1..4), choose(rng, &[DType::U8, DType::S16]));
        let pitch = shape[shape.len() - 1] + 2 * radius;
        let image = input(rng, &mut case, dtype, rows(&shape, pitch, 1, 2 * radius).extent().unwrap().end);
        let tap = |case: &mut Case, at: usize| {
            let loaded = load(case, image, rows(&shape, pitch, 1, at), vec![]);
            if dtype == DType::U8 { loaded } else { with_constant(case, Binary::BitwiseAnd, loaded, 1023) }
        };
        let centre = tap(&mut case, radius);
        let mut sum = with_constant(&mut case, Binary::Multiply, centre, rng.i32(1..20));
        for at in (0..radius).rev() {
            let [a, b] = [at, 2 * radius - at].map(|at| tap(&mut case, at));
            let (first, second) = match rng.i32(1..5) {
                1 => (binary(&mut case, Binary::Add, sum, a), b),
                weight => {
                    let pair = binary(&mut case, Binary::Add, a, b);
                    (sum, with_constant(&mut case, Binary::Multiply, pair, weight))
                }
            };
            sum = binary(&mut case, Binary::Add, first, second);
        }
        if rng.bool() {
            sum = with_constant(&mut case, Binary::Add, sum, 8);
        }
        let result = with_constant(&mut case, Binary::RightShift, sum, rng.i32(0..9));
        store(rng, &mut case, result);
        case
    });
}

#[test]
fn interpolations_agree_whichever_operands_vary() {
    check(150, |rng| {
        let shape = shape(rng);
        let mut case = Case::new(&shape, &vec![false; shape.len()]);
        let mut values = Vec::new();
        for _ in 0..4 {
            let width = shape[shape.len() - 1];
            let (pitch, step) = choose(rng, &[(width, 1), (width, 1), (width, 1), (0, 1), (1, 0), (0, 0)]);
            let (layout, dtype) = (rows(&shape, pitch, step, 0), choose(rng, &[DType::U8, DType::F32]));
            let operand = input(rng, &mut case, dtype, layout.extent().unwrap().end);
            let loaded = load(&mut case, operand, layout, vec![]);
            values.push(convert(&mut case, loaded, Lane::F32));
        }
        for _ in 0..rng.usize(1..4) {
            let [from, to, weight] = [(); 3].map(|()| choose(rng, &values));
            let gap = binary(&mut case, Binary::Subtract, to, from);
            let step = binary(&mut case, Binary::Multiply, gap, weight);
            values.push(binary(&mut case, Binary::Add, from, step));
        }
        store(rng, &mut case, values[values.len() - 1]);
        case
    });
}
