//! `version2.excubecl` was exported on x86-64, for both devices, from the model in `test/nx/entries_test.exs`, and is
//! never written again. `version2.outputs` holds its `sums` after each of [`STEPS`], which are exact in f32. The C,
//! Swift and Kotlin tests read both files too.

use excubecl_ir::{DType, Type};
use excubecl_runtime::file::{Exported, Loaded, State, seal};
use excubecl_runtime::{Buffer, Device};

use crate::{bytes_of, floats, kept};

/// Each entry with its `ids`. The `gain` is always 0.5.
const STEPS: [(&str, &[i32]); 3] = [("prefill", &[1, 4, 7, 2]), ("decode", &[5]), ("decode", &[9])];

fn load(device: Device) -> Loaded {
    Exported::open(&kept("version2.excubecl")).unwrap().load(device).unwrap()
}

#[track_caller]
fn assert_step(loaded: &Loaded, state: &State, step: usize) {
    let (name, ids) = STEPS[step];
    let entry = loaded.choose(name).unwrap().entry().unwrap().clone();
    let ids = Buffer::from_bytes(Device::Cpu, Type::new(DType::S32, ids.len()), bytemuck::cast_slice(ids)).unwrap();
    let (mut arguments, loan) = state.lend(&entry).unwrap();
    arguments.extend([floats(&[0.5]), ids]);
    let mut results = entry.executable.run(arguments).unwrap();
    let sums = bytes_of(&results.pop().unwrap());
    loan.repay(results);
    assert_eq!(sums, std::fs::read(kept("version2.outputs")).unwrap()[step * sums.len()..][..sums.len()]);
}

#[test]
fn its_weights_are_narrow_and_stored_once() {
    let file = Exported::open(&kept("version2.excubecl")).unwrap();
    let mut large: Vec<_> = file.manifest().weights.iter().copied().filter(|weight| weight.size() > 256).collect();
    large.sort();
    assert_eq!((file.version(), large), (2, vec![Type::new(DType::U32, 64 * 17), Type::new(DType::BF16, 10 * 64)]));
}

#[test]
fn the_cpu_updates_its_state_in_place() {
    let loaded = load(Device::Cpu);
    let state = State::new(&loaded).unwrap();
    let address = || state.read("cache.rows").unwrap().1.host_bytes().unwrap().as_ptr();
    let first = address();
    for step in 0..STEPS.len() {
        assert_step(&loaded, &state, step);
        assert_eq!(address(), first);
    }
}

#[test]
fn a_copy_of_a_state_goes_its_own_way() {
    let loaded = load(Device::Cpu);
    let state = State::new(&loaded).unwrap();
    assert_step(&loaded, &state, 0);
    let copy = state.copy().unwrap();
    (1..STEPS.len()).for_each(|step| assert_step(&loaded, &state, step));
    assert_step(&load(Device::Cpu), &copy, 1);
}

fn refusal<T>(result: excubecl_runtime::Result<T>) -> String {
    result.err().unwrap().to_string()
}

#[test]
fn a_state_serves_one_file() {
    let state = State::new(&load(Device::Cpu)).unwrap();
    let stateless = Exported::open(&kept("version1.excubecl")).unwrap().load(Device::Cpu).unwrap();
    assert!(refusal(State::new(&stateless)).starts_with("the file has no state"));
    let mut bytes = std::fs::read(kept("version2.excubecl")).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    seal(&mut bytes);
    let with_another_weight = Exported::copy_of(&bytes).unwrap().load(Device::Cpu).unwrap();
    for other in [stateless, with_another_weight] {
        assert_eq!(refusal(state.lend(&other.entries()[0])), "the state was made for another file");
    }
}

#[test]
fn a_state_is_in_use_during_a_run_and_lost_with_it() {
    let loaded = load(Device::Cpu);
    let state = State::new(&loaded).unwrap();
    let copy = state.copy().unwrap();
    let assert_refused = |start| {
        let refusals =
            [refusal(state.lend(&loaded.entries()[1])), refusal(state.copy()), refusal(state.read("cache.rows"))];
        assert!(refusals.iter().all(|refusal| refusal.starts_with(start)), "{refusals:?}");
    };
    let loan = state.lend(&loaded.entries()[0]).unwrap();
    assert_refused("the state is in use");
    drop(loan);
    assert_refused("the state was lost");
    assert_step(&loaded, &copy, 0);
}

#[cfg(feature = "gpu")]
#[test]
fn it_runs_with_every_kernel_on_a_gpu() {
    if !crate::adapter::is_present(Device::gpu_count()) {
        return;
    }
    let device = Device::best_gpu().unwrap();
    let loaded = load(device);
    for executable in loaded.entries().iter().map(|entry| &entry.executable) {
        assert!((0..executable.program().kernels.len()).all(|kernel| executable.placement(kernel).device == device));
    }
    let state = State::new(&loaded).unwrap();
    assert!(refusal(state.lend(&load(Device::Cpu).entries()[0])).ends_with("but the program is on the CPU"));
    (0..STEPS.len()).for_each(|step| assert_step(&loaded, &state, step));
}
