//! Damaged files, and files with the right checksum that were made to break the rules.

use excubecl_ir::*;
use excubecl_runtime::file::{DeviceKind, Entry, Exported, MAGIC, Manifest, Plan, Port, VERSION, seal};
use excubecl_runtime::{Device, Result};

use crate::writing::affine_file;
use crate::{kept, scratch};

fn load(bytes: &[u8]) -> Result<()> {
    Exported::copy_of(bytes)?.load(Device::Cpu).map(drop)
}

#[track_caller]
fn assert_refused(bytes: &[u8], expected: &str) {
    let message = load(bytes).unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

fn small_file(name: &str) -> Vec<u8> {
    affine_file(name, 2.0);
    std::fs::read(scratch(name)).unwrap()
}

/// The file that `docs/format.md` describes, for a program with no weights.
fn file_of(program: &Program, edit: impl FnOnce(&mut Manifest)) -> Vec<u8> {
    let tensors = |slots: &[Slot]| {
        let types = slots.iter().map(|&slot| program.slots[slot]).map(|ty| TensorType::real(ty.dtype, &[ty.len]));
        Port::numbered(&types.collect::<Vec<_>>())
    };
    let encoded = postcard::to_stdvec(program).unwrap();
    let plans = vec![Plan { device: DeviceKind::Cpu, program_size: encoded.len(), shaders_size: 0 }];
    let (inputs, outputs) = (tensors(&program.parameters), tensors(&program.results));
    let mut manifest =
        Manifest { entries: vec![Entry { name: "only".into(), inputs, outputs, plans }], weights: vec![] };
    edit(&mut manifest);
    let mut bytes = [&MAGIC[..], &VERSION.to_le_bytes(), &[0; 12], &postcard::to_stdvec(&manifest).unwrap()].concat();
    for section in manifest.entries.iter().flat_map(|_| [&encoded[..], &[]]) {
        bytes.resize(bytes.len().next_multiple_of(64), 0);
        bytes.extend(section);
    }
    seal(&mut bytes);
    bytes
}

fn launching(kernel: Kernel) -> Program {
    let slots = [&kernel.inputs[..], &kernel.outputs].concat();
    let (inputs, outputs) = (0..kernel.inputs.len(), kernel.inputs.len()..slots.len());
    let steps = vec![Step::Launch { kernel: 0, inputs: inputs.clone().collect(), outputs: outputs.clone().collect() }];
    Program {
        slots,
        parameters: inputs.collect(),
        results: outputs.collect(),
        steps,
        kernels: vec![kernel],
        ..Program::default()
    }
}

fn file_launching(inputs: &[Type], outputs: &[Type], body: Body) -> Vec<u8> {
    file_of(&launching(Kernel { inputs: inputs.into(), outputs: outputs.into(), body }), |_| {})
}

fn f32s(len: usize) -> Type {
    Type::new(DType::F32, len)
}

/// Copies `len` elements.
fn copy(len: usize) -> Fused {
    let access = Access { operand: 0, layout: Layout::contiguous(&[len]), lookups: vec![] };
    let instructions = vec![(Instruction::Load(access.clone()), Lane::F32)];
    Fused { shape: [len][..].into(), reduced: vec![false], instructions, stores: vec![Store { value: 0, access }] }
}

fn copying() -> Program {
    launching(Kernel { inputs: vec![f32s(4)], outputs: vec![f32s(4)], body: Body::Fused(copy(4)) })
}

#[test]
fn every_truncation_and_every_flipped_bit_is_refused() {
    let bytes = small_file("damaged");
    assert_refused(&[], "empty");
    (1..bytes.len()).for_each(|len| assert_refused(&bytes[..len], "truncated"));
    assert_refused(&[&bytes[..], &[0]].concat(), "damaged");
    for bit in 0..8 * bytes.len() {
        let mut altered = bytes.clone();
        altered[bit / 8] ^= 1 << (bit % 8);
        let expected = match bit / 8 {
            0..8 => "not a file exported by ExCubecl",
            8..12 => "format version",
            16..24 => "should have",
            _ => "its checksum is wrong",
        };
        assert_refused(&altered, expected);
    }
}

#[test]
fn the_version_is_summed_and_a_newer_one_says_what_to_do() {
    let mut bytes = small_file("newer");
    bytes[8] = 1;
    assert_refused(&bytes, "its checksum is wrong");
    bytes[8] = 3;
    assert_refused(&bytes, "format version 3, but this library reads versions 1 to 2: update this library");
}

#[test]
fn what_is_not_a_file_is_named() {
    for path in [scratch("missing"), kept("")] {
        let message = Exported::open(&path).err().unwrap().to_string();
        assert!(message.starts_with(&format!("cannot read {}", path.display())), "{message}");
    }
}

#[test]
fn a_missing_plan_is_named() {
    let message = affine_file("cpu-only", 2.0).program(0, DeviceKind::Gpu).unwrap_err().to_string();
    assert_eq!(message, "the file has no plan for the GPU: export it with :gpu among its :devices");
}

#[test]
fn a_manifest_must_fit_the_file_and_the_plan() {
    assert_eq!(load(&file_of(&copying(), |_| {})), Ok(()));
    assert_refused(&file_of(&copying(), |manifest| manifest.weights.push(f32s(usize::MAX))), "do not add up");
    assert_refused(
        &file_of(&copying(), |manifest| manifest.entries[0].plans[0].program_size = usize::MAX),
        "do not add up",
    );
    assert_refused(
        &file_of(&copying(), |manifest| manifest.entries[0].outputs[0].ty.shape[0] = 5),
        "does not fit the inputs",
    );
    assert_refused(
        &file_of(&copying(), |manifest| manifest.entries[0].inputs[0].ty.shape.extend([1; 32])),
        "at most 32 axes",
    );
    assert_refused(
        &file_of(&copying(), |manifest| manifest.entries[0].inputs[0].ty.shape.push(1 << 62)),
        "no such tensor",
    );
}

#[test]
fn names_are_distinct_and_state_has_one_type() {
    let refused = |edit: fn(&mut Vec<Entry>), expected| {
        assert_refused(&file_of(&copying(), |manifest| edit(&mut manifest.entries)), expected)
    };
    refused(|entries| entries.clear(), "at least one entry");
    refused(|entries| entries.push(entries[0].clone()), "two entries are named only");
    refused(|entries| entries[0].name.clear(), "not empty");
    refused(|entries| entries[0].outputs[0].name.push('\0'), "no NUL");
    refused(|entries| entries[0].inputs.extend_from_within(..), "two inputs are named 0");
    let reshaped = |entries: &mut Vec<Entry>| {
        entries[0].inputs[0].is_state = true;
        entries[0].outputs[0] = Port { ty: TensorType::real(DType::F32, &[2, 2]), ..entries[0].inputs[0].clone() };
    };
    refused(reshaped, "the state 0 is both");
}

#[test]
fn a_program_must_keep_to_its_slots_and_weights() {
    let with = |step| Program { steps: vec![step], ..copying() };
    let launch =
        |inputs: &[_], outputs: &[_]| Step::Launch { kernel: 0, inputs: inputs.into(), outputs: outputs.into() };
    let callback = Callback { id: 0, name: "hook".into(), results: vec![] }.into();
    for (step, expected) in [
        (launch(&[0], &[0]), "an output is also another operand"),
        (launch(&[2], &[1]), "2 refers to nothing"),
        (Step::Literal { literal: 0, to: 1 }, "0 refers to nothing"),
        (Step::Jump(2), "do not fit the step"),
        (Step::Callback { callback, inputs: vec![], outputs: vec![] }, "has a callback"),
    ] {
        assert_refused(&file_of(&with(step), |_| {}), expected);
    }
}

#[test]
fn a_kernel_must_keep_to_its_operands_and_to_a_bounded_size() {
    let fused = |input, outputs: &[_], fused| file_launching(&[f32s(input)], outputs, Body::Fused(fused));
    assert_refused(&fused(3, &[f32s(4)], copy(4)), "a layout leaves its operand");
    assert_refused(&fused(4, &[f32s(4), f32s(4)], copy(4)), "the stores and the outputs differ");
    let mut long = copy(4);
    long.instructions.resize(100_000, (Instruction::Unary(Unary::Abs, 0), Lane::F32));
    assert_refused(&fused(4, &[f32s(4)], long), "a kernel is too long");

    let scatter = |stride, slice| {
        let scatter = Scatter { count: 1, axes: vec![DynamicAxis { stride, limit: 1 }], slice, add: false };
        file_launching(&[Type::new(DType::S32, 1), f32s(1)], &[f32s(4)], Body::Routine(Routine::Scatter(scatter)))
    };
    assert_eq!(load(&scatter(1, Layout::uniform(&[], 2))), Ok(()));
    assert_refused(&scatter(usize::MAX, Layout::uniform(&[], 2)), "a stride is too large");
    assert_refused(&scatter(1, Layout::uniform(&[1; 1000], 2)), "too many axes");

    let (tall, scale) = (Layout::uniform(&[1 << 40, 1], 0), Scalar(0));
    let attention = Attention { query: tall.clone(), key: tall.clone(), value: tall, masks: vec![], scale };
    let attention = file_launching(&[f32s(1); 3], &[f32s(1 << 40)], Body::Attention(attention.into()));
    assert_refused(&attention, "attention has too many indices");

    let masked = |test, layout: Layout, operand| {
        let (square, fill) = (Layout::contiguous(&[2, 2]), Scalar(0));
        let masks = vec![Mask { tests: vec![(test, layout)], biases: vec![], fill, replaces: true }];
        let attention = Attention { query: square.clone(), key: square.clone(), value: square, masks, scale };
        file_launching(&[f32s(4), f32s(4), f32s(4), operand], &[f32s(4)], Body::Attention(attention.into()))
    };
    let (per_query, [bytes, words]) = (Layout::reducing(&[2, 2], |axis| axis == 1), [DType::U8, DType::S32]);
    assert_eq!(load(&masked(KeyTest::Before, per_query.clone(), Type::new(words, 2))), Ok(()));
    assert_refused(&masked(KeyTest::Before, per_query.clone(), Type::new(bytes, 2)), "limit is one s32");
    assert_refused(&masked(KeyTest::Zero, per_query, Type::new(words, 2)), "truths are u8");
    assert_refused(&masked(KeyTest::Zero, Layout::contiguous(&[2, 2]), Type::new(bytes, 3)), "leaves its operand");
}

#[test]
fn loading_costs_nothing_for_the_sizes_that_a_file_names() {
    let huge = 1 << 54;
    let axis = Axis { outer: 1, len: huge, inner: 1 };
    let square = Matrices { batch: 1, rows: 1 << 27, columns: 1 << 27, complex: false };
    for body in [
        Body::Fused(copy(huge)),
        Body::Routine(Routine::Fft { rows: 1, len: huge / 2, inverse: false }),
        Body::Routine(Routine::Scan { reduction: Reduction::Sum, axis, reverse: false }),
        Body::Routine(Routine::Decompose(Decomposition::Cholesky, square)),
    ] {
        assert_eq!(load(&file_launching(&[f32s(huge)], &[f32s(huge)], body)), Ok(()));
    }
}

#[test]
fn a_run_that_needs_too_much_memory_is_an_error() {
    let mut fill = copy(1 << 54);
    fill.instructions[0].0 = Instruction::Constant(Scalar(0));
    let file = Exported::copy_of(&file_launching(&[], &[f32s(1 << 54)], Body::Fused(fill))).unwrap();
    let error = file.load(Device::Cpu).unwrap().entries()[0].executable.run(vec![]).unwrap_err();
    assert!(error.to_string().starts_with("out of memory"), "{error}");
}
