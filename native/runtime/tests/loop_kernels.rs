//! A kernel inside a loop gives the same results launched, interpreted and as native code.

#[path = "../../cpu/fused_kernels/tests/support/mod.rs"]
mod support;

use std::sync::Arc;

use excubecl_ir::{
    Binary, Body, Compare, DType, Instruction, Kernel, Lane, Layout, Move, Product, Program, Scalar, Step, Type, Unary,
};
use excubecl_runtime::{Buffer, Device, Error, Executable, Run, Status};
use support::{Case, assert_same, random};

const LANES: [Lane; 6] = [Lane::F32, Lane::F64, Lane::S32, Lane::S64, Lane::U32, Lane::U64];
const COUNT: Type = Type { dtype: DType::U32, len: 1 };

/// Repeats the body as often as its last parameter says. Its other slots are parameters too.
fn repeated(mut slots: Vec<Type>, kernels: Vec<Kernel>, body: Vec<Step>, results: Vec<usize>) -> Arc<Executable> {
    let head = [Step::StartCount(slots.len()), Step::CountDown(body.len() + 3)];
    let steps = [&head[..], &body, &[Step::Jump(1)]].concat();
    slots.push(COUNT);
    let program =
        Program { parameters: (0..slots.len()).collect(), slots, results, steps, kernels, ..Program::default() };
    Executable::new(program, Device::Cpu).unwrap()
}

fn buffer(ty: Type, bytes: &[u8]) -> Buffer {
    Buffer::from_bytes(Device::Cpu, ty, bytes).unwrap()
}

fn trips(count: u32) -> Buffer {
    buffer(COUNT, &count.to_le_bytes())
}

fn in_a_loop(case: &Case) -> Arc<Executable> {
    looped(case, Body::Fused(case.fused.clone()))
}

fn looped(case: &Case, body: Body) -> Arc<Executable> {
    let slots = [&case.inputs[..], &case.outputs].concat();
    let (inputs, outputs) = (0..case.inputs.len(), case.inputs.len()..slots.len());
    let kernel = Kernel { inputs: case.inputs.clone(), outputs: case.outputs.clone(), body };
    let launch = Step::Launch { kernel: 0, inputs: inputs.collect(), outputs: outputs.clone().collect() };
    repeated(slots, vec![kernel], vec![launch], outputs.collect())
}

fn run(executable: &Arc<Executable>, case: &Case, launches_each_kernel: bool) -> Vec<Vec<u8>> {
    let data = case.data[..case.inputs.len()].iter().cloned().chain(case.blank_outputs());
    let arguments = executable.parameter_types().zip(data).map(|(ty, bytes)| buffer(ty, &bytes));
    let mut run = Run::new(executable.clone(), arguments.chain([trips(2)])).unwrap();
    if launches_each_kernel {
        run.avoid_loop_kernels();
    }
    run.finish().unwrap().iter().map(|result| result.host_bytes().unwrap().to_vec()).collect()
}

fn compile(executable: &Executable) {
    assert_eq!(executable.compile_loops(), cfg!(feature = "codegen"));
}

#[test]
fn random_kernels_agree_with_the_reference() {
    for seed in 0..3000 {
        let case = random::case_within(seed, None, [4, 16, 60][seed as usize % 3]);
        let (executable, expected) = (in_a_loop(&case), case.expected());
        assert_same(&case, &run(&executable, &case, false), &expected, format_args!("seed {seed}, interpreted"));
        compile(&executable);
        assert_same(&case, &run(&executable, &case, false), &expected, format_args!("seed {seed}, native"));
    }
}

fn awkward_words(lane: Lane) -> Vec<u64> {
    if lane.is_float() {
        let sizes = [0.0, 1e-40, 0.5, 1.0, 2.5, 3e9, 5e9, 1e19, 3e19, f64::INFINITY, f64::NAN];
        return sizes.iter().flat_map(|&size| [size, -size]).map(|x| Scalar::from_float(x, lane.dtype()).0).collect();
    }
    let (least, greatest) = lane.dtype().integer_range();
    let values = [0, 1, -1, 2, -7, 31, 32, 63, 64, 65, 16_777_217, least, greatest, greatest / 2 + 1];
    values.map(|value| Scalar::from_integer(value, lane.dtype()).0).into()
}

/// One element of each of two inputs, with every instruction that takes their lane.
fn every_instruction(lane: Lane) -> Case {
    let mut case = Case::new(&[], &[]);
    let [a, b] = [(); 2].map(|()| case.load(lane.dtype(), vec![0; lane.size()], Layout::contiguous(&[])));
    let mut instructions: Vec<_> =
        Unary::ALL.iter().filter(|op| op.accepts(lane)).map(|&op| (Instruction::Unary(op, a), lane)).collect();
    instructions
        .extend(Binary::ALL.iter().filter(|op| op.accepts(lane)).map(|&op| (Instruction::Binary(op, a, b), lane)));
    instructions.extend(Compare::ALL.iter().map(|&op| (Instruction::Compare(op, a, b), Lane::U32)));
    for other in LANES.into_iter().filter(|&other| other != lane) {
        instructions.push((Instruction::Convert(a), other));
        instructions.extend((other.size() == lane.size()).then_some((Instruction::Bitcast(a), other)));
    }
    for (instruction, lane) in instructions {
        let value = case.push(instruction, lane);
        case.store(value, lane.dtype(), Layout::contiguous(&[]));
    }
    case
}

#[test]
fn every_op_keeps_its_bits_on_awkward_values() {
    for lane in LANES {
        let (mut case, words) = (every_instruction(lane), awkward_words(lane));
        let (interpreted, native) = (in_a_loop(&case), in_a_loop(&case));
        compile(&native);
        for pair in words.iter().flat_map(|&a| words.iter().map(move |&b| [a, b])) {
            case.data = pair.map(|word| word.to_le_bytes()[..lane.size()].to_vec()).into();
            let launched = run(&native, &case, true);
            for found in [run(&interpreted, &case, false), run(&native, &case, false)] {
                for (at, (found, launched)) in found.iter().zip(&launched).enumerate() {
                    let dtype = case.outputs[at].dtype;
                    let is_nan = |bytes: &[u8]| Scalar::read(bytes, dtype).to_float(dtype.lane()).is_nan();
                    let instruction = &case.fused.instructions[case.fused.stores[at].value];
                    assert!(found == launched || (is_nan(found) && is_nan(launched)), "{instruction:?} of {pair:x?}");
                }
            }
        }
    }
}

/// Adds 1 to the first element of its output, which is as long as its input.
fn increment(ty: Type) -> Kernel {
    let mut case = Case::new(&[], &[]);
    let x = case.load(ty.dtype, vec![0; ty.size()], Layout::contiguous(&[]));
    let one = case.push(Instruction::Constant(Scalar(1)), Lane::U32);
    let sum = case.push(Instruction::Binary(Binary::Add, x, one), Lane::U32);
    case.store(sum, ty.dtype, Layout::contiguous(&[]));
    Kernel { inputs: vec![ty], outputs: vec![ty], body: Body::Fused(case.fused) }
}

#[test]
fn a_shared_buffer_is_copied_before_it_is_written_wherever_the_run_pauses() {
    for (len, is_native) in [(3, false), (3, true), (100, false), (100, true), (50_000, true)] {
        let ty = Type::new(DType::U32, len);
        let body = vec![
            Step::Assign(vec![Move { from: 0, to: 1, keep: true }]),
            Step::Launch { kernel: 0, inputs: [0][..].into(), outputs: [1][..].into() },
            Step::Assign(vec![Move { from: 1, to: 0, keep: false }, Move { from: 0, to: 2, keep: false }]),
        ];
        let executable = repeated(vec![ty; 3], vec![increment(ty)], body, vec![0, 2]);
        if is_native {
            compile(&executable);
        }
        let start = buffer(ty, bytemuck::cast_slice(&vec![7u32; len]));
        let mut run = Run::new(executable, [start.clone(), start.clone(), start.clone(), trips(500)]).unwrap();
        let (mut pauses, budget) = (0, 200 + ty.size() as u64);
        let results = loop {
            match run.resume_within(&mut { budget }).unwrap() {
                Status::Done(results) => break results,
                _ => pauses += 1,
            }
        };
        let ends = |buffer: &Buffer| {
            let values: &[u32] = bytemuck::cast_slice(buffer.host_bytes().unwrap());
            [values[0], values[len - 1]]
        };
        assert_eq!([&results[0], &results[1], &start].map(ends), [[507, 7], [506, 7], [7, 7]]);
        assert!(pauses >= 3, "{pauses} pauses for {len} elements");
    }
}

#[test]
fn a_loop_with_much_state_fits_a_small_stack() {
    let (ty, count) = (Type::new(DType::F32, 16), 1200);
    let rotation = (0..count).map(|to| Move { from: (to + 1) % count, to, keep: false });
    let executable = repeated(vec![ty; count], vec![], vec![Step::Assign(rotation.collect())], vec![0]);
    executable.compile_loops();
    let state = (0..count).map(|at| buffer(ty, bytemuck::cast_slice(&[at as f32; 16])));
    let arguments: Vec<_> = state.chain([trips(5)]).collect();
    let thread = std::thread::Builder::new().stack_size(128 << 10).spawn(move || executable.run(arguments));
    let results = thread.unwrap().join().unwrap().unwrap();
    assert_eq!(bytemuck::cast_slice::<_, f32>(results[0].host_bytes().unwrap()), [5.0; 16]);
}

#[test]
fn reading_an_empty_buffer_is_an_error() {
    let ty = Type::new(DType::U32, 100);
    let launch = Step::Launch { kernel: 0, inputs: [0][..].into(), outputs: [1][..].into() };
    let executable = repeated(vec![ty; 2], vec![increment(ty)], vec![Step::Release(vec![0]), launch], vec![1]);
    for _ in 0..2 {
        let error = executable.run(vec![buffer(ty, &[0; 400]), buffer(ty, &[0; 400]), trips(1)]).unwrap_err();
        assert_eq!(error, Error::invalid("the program reads $0, which is empty"));
        compile(&executable);
    }
}

/// The C library launches some products that jit unrolls, and promises the same bits.
#[test]
fn a_small_product_has_the_bits_of_its_launch() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let (lane, [rows, columns, depth]) =
            (LANES[rng.usize(..2)], [rng.usize(2..8), rng.usize(1..8), rng.usize(2..16)]);
        let mut case = Case::new(&[rows * columns], &[false]);
        let mut factor = |lines: usize, [row, column]: [isize; 2]| {
            let words = (0..lines * depth).map(|_| Scalar::from_float(rng.f64() - 0.5, lane.dtype()).0);
            case.input(lane.dtype(), words.flat_map(|word| word.to_le_bytes()[..lane.size()].to_vec()).collect());
            let (line, step) = if rng.bool() { (depth as isize, 1) } else { (1, lines as isize) };
            Layout::from_axes([(rows, row * line), (columns, column * line), (depth, step)], 0)
        };
        let (lhs, rhs) = (factor(rows, [1, 0]), factor(columns, [0, 1]));
        let sums = case.push(Instruction::Product, lane);
        case.store(sums, lane.dtype(), Layout::contiguous(&[rows * columns]));
        let product = Product { lhs, rhs, ranks: [0, 1, 1], lane, epilogue: case.fused.clone() };
        let executable = looped(&case, Body::Product(Box::new(product)));
        let (launched, interpreted) = (run(&executable, &case, true), run(&executable, &case, false));
        compile(&executable);
        assert!(interpreted == launched && run(&executable, &case, false) == launched, "{rows} x {depth} x {columns}");
    }
}
