//! What a run promises about memory and pausing, and the cache about sharing.
#![cfg(feature = "jit")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;

use excubecl_frontend::{Builder, MAX_NESTING, Tensor};
use excubecl_ir::{Cond, DType, Function, Graph, Op, Program, Reduction, Step, Type};
use excubecl_runtime::jit::{self, Options};
use excubecl_runtime::{Buffer, Device, Error, Executable, Run, Status, recording};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it is the system's allocator, with a counter that allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the system's allocator has the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from the system's allocator, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn function(shapes: &[&[usize]], body: impl for<'b> FnOnce(&[Tensor<'b>]) -> Vec<Tensor<'b>>) -> Function {
    let builder = Builder::new();
    let inputs: Vec<_> = shapes.iter().map(|shape| builder.parameter(DType::F32, shape)).collect();
    builder.finish(&body(&inputs)).unwrap()
}

fn compile(function: Function) -> Arc<Executable> {
    jit::compile(function, Options::default()).unwrap().executable.clone()
}

fn floats(values: &[f32]) -> Buffer {
    Buffer::from_bytes(Device::Cpu, Type::new(DType::F32, values.len()), bytemuck::cast_slice(values)).unwrap()
}

fn values(buffer: &Buffer) -> &[f32] {
    bytemuck::cast_slice(buffer.host_bytes().unwrap())
}

/// Adds 1 to a vector until its greatest element reaches the limit.
fn count_up(len: usize) -> Arc<Executable> {
    compile(function(&[&[len], &[]], |inputs| {
        inputs[0].builder().while_loop(
            &inputs[..1],
            |state| state[0].reduce(Reduction::Max, &[0]).less(inputs[1]),
            |state| vec![state[0] + 1.0],
        )
    }))
}

/// Writes its second argument over the start of its first.
fn overwrite(rows: usize, columns: usize) -> Arc<Executable> {
    compile(function(&[&[rows, columns], &[1, columns]], |inputs| {
        let zero = inputs[0].builder().full(0.0, DType::S32, &[]);
        vec![inputs[0].place(&[zero, zero], inputs[1])]
    }))
}

#[test]
fn a_loop_allocates_nothing_after_its_first_trips() {
    for len in [16, 1_000] {
        let executable = count_up(len);
        // Otherwise one of the runs would start the compiler's thread.
        executable.compile_loops();
        let allocations = |trips: f32| {
            let (arguments, before) = (vec![floats(&vec![0.0; len]), floats(&[trips])], ALLOCATIONS.get());
            assert_eq!(values(&executable.run(arguments).unwrap()[0]), vec![trips; len]);
            ALLOCATIONS.get() - before
        };
        allocations(100.0);
        assert_eq!(allocations(1_000.0), allocations(100.0));
    }
}

#[test]
fn a_loop_exchanges_its_state_wherever_it_pauses() {
    let executable = compile(function(&[&[3], &[3], &[]], |inputs| {
        let initial = [inputs[0], inputs[1], inputs[2].full_like(0.0)];
        let body = |state: &[_]| -> Vec<Tensor> { vec![state[1], state[0], state[2] + 1.0] };
        inputs[0].builder().while_loop(&initial, |state| state[2].less(inputs[2]), body)
    }));
    for budget in (200..700).step_by(7) {
        let mut run = Run::new(executable.clone(), [floats(&[1.0; 3]), floats(&[2.0; 3]), floats(&[1001.0])]).unwrap();
        let results = loop {
            if let Status::Done(results) = run.resume_within(&mut { budget }).unwrap() {
                break results;
            }
        };
        assert_eq!(results.iter().map(values).collect::<Vec<_>>(), [&[2.0; 3][..], &[1.0; 3], &[1001.0]]);
    }
}

#[test]
fn a_run_pauses_when_its_budget_is_spent_and_goes_on_on_another_thread() {
    let mut run = Run::new(count_up(16), [floats(&[0.0; 16]), floats(&[1000.0])]).unwrap();
    assert!(matches!(run.resume_within(&mut 2_000), Ok(Status::Paused)));
    assert!(matches!(run.answer([]), Err(Error::Invalid(_))));
    assert_eq!(values(&std::thread::spawn(move || run.finish()).join().unwrap().unwrap()[0]), [1000.0; 16]);
}

#[test]
fn only_an_argument_that_nothing_else_holds_is_written_in_place() {
    let (executable, target) = (overwrite(3, 1), floats(&[1.0, 2.0, 3.0]));
    let copied = executable.run(vec![target.clone(), floats(&[9.0])]).unwrap();
    assert_eq!((values(&copied[0]), values(&target)), (&[9.0, 2.0, 3.0][..], &[1.0, 2.0, 3.0][..]));

    let address = values(&target).as_ptr();
    assert_eq!(values(&executable.run(vec![target, floats(&[9.0])]).unwrap()[0]).as_ptr(), address);

    let bytes: Arc<[u8]> = bytemuck::cast_slice(&[1f32, 2.0, 3.0]).into();
    let external = Buffer::external(Type::new(DType::F32, 3), bytes.clone()).unwrap();
    executable.run(vec![external, floats(&[9.0])]).unwrap();
    assert_eq!(bytes[..4], 1f32.to_ne_bytes());
}

#[test]
fn a_product_sees_every_change_to_its_weights() {
    const SIZE: usize = 96;
    let product = compile(function(&[&[SIZE, SIZE], &[SIZE, SIZE]], |inputs| vec![inputs[0].matmul(inputs[1])]));
    let ones = floats(&[1.0; SIZE * SIZE]);
    let first_element_thrice = |weights: &Buffer| {
        [(); 3].map(|()| values(&product.run(vec![ones.clone(), weights.clone()]).unwrap()[0])[0] - SIZE as f32)
    };
    let weights = floats(&[1.0; SIZE * SIZE]);
    assert_eq!(first_element_thrice(&weights), [0.0; 3]);

    let mut weights = overwrite(SIZE, SIZE).run(vec![weights, floats(&[2.0; SIZE])]).unwrap().remove(0);
    assert_eq!(first_element_thrice(&weights), [1.0; 3]);

    let pointer = weights.expose().unwrap().cast::<f32>();
    for value in [3.0, 4.0] {
        // SAFETY: the buffer is alive, and nothing is reading it.
        unsafe { pointer.write(value) };
        assert_eq!(first_element_thrice(&weights), [value - 1.0; 3]);
    }
}

#[test]
fn results_go_to_their_destinations_whether_computed_repeated_or_passed_through() {
    let executable = compile(function(&[&[2]], |inputs| {
        let doubled = inputs[0] * 2.0;
        vec![inputs[0] + 1.0, doubled, doubled, inputs[0], inputs[0] - 1.0]
    }));
    let mut memory = [[0f32; 2]; 4];
    let mut destinations: Vec<_> =
        memory.iter_mut().map(|part| Some(bytemuck::cast_slice_mut(part))).chain([None]).collect();
    let results = executable.run_into(vec![floats(&[3.0, 4.0])], &mut destinations).unwrap();
    assert!(results[..4].iter().all(Option::is_none));
    assert_eq!(values(results[4].as_ref().unwrap()), [2.0, 3.0]);
    assert_eq!(memory, [[4.0, 5.0], [6.0, 8.0], [6.0, 8.0], [3.0, 4.0]]);
}

#[test]
fn reading_an_empty_slot_is_an_error() {
    let (slots, steps) = (vec![Type::new(DType::F32, 1)], vec![Step::Release(vec![0])]);
    let program = Program { slots, parameters: vec![0], results: vec![0], steps, ..Program::default() };
    let error = Executable::new(program, Device::Cpu).unwrap().run(vec![floats(&[1.0])]).unwrap_err();
    assert_eq!(error, Error::invalid("the program reads $0, which is empty"));
}

#[test]
fn concurrent_callers_compile_once() {
    let chain = function(&[&[7]], |inputs| vec![(0..2_000).fold(inputs[0], |sum, _| sum * inputs[0])]);
    let compile = || jit::find_or_compile(chain.clone(), Options::default()).unwrap();
    let outcomes =
        std::thread::scope(|scope| [(); 8].map(|()| scope.spawn(compile)).map(|thread| thread.join().unwrap()));
    assert_eq!(outcomes.iter().filter(|(_, is_cached)| !is_cached).count(), 1);
    assert!(outcomes.iter().all(|(compiled, _)| Arc::ptr_eq(compiled, &outcomes[0].0)));
}

#[test]
fn a_recording_that_nests_too_deeply_is_refused_without_overflowing_the_stack() {
    let nested = |depth| {
        let graph = (0..depth).fold(Graph::default(), |then, _| {
            let mut graph = Graph::default();
            graph.push(Op::Cond(Arc::new(Cond { then, otherwise: Graph::default() })), &[], Type::TUPLE);
            graph
        });
        recording::encode(&Function { inputs: vec![], outputs: vec![], graph }).unwrap()
    };
    assert!(recording::decode(&nested(MAX_NESTING)).is_ok());
    assert!(recording::decode(&nested(MAX_NESTING + 1)).unwrap_err().to_string().contains("nest at most"));

    // The magic string and no inputs or outputs, then over and over: no parameters, and one node that is a branch.
    let shallow = nested(1);
    let (head, level) = shallow[..recording::MAGIC.len() + 5].split_at(recording::MAGIC.len() + 2);
    let mut bytes = [head, &level.repeat(1_000_000)].concat();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    assert!(matches!(recording::decode(&bytes), Err(Error::Invalid(_))));
}
