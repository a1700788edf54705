//! What exporting puts in a file, and how it gets there.

use excubecl_frontend::Builder;
use excubecl_ir::{Callback, DType, Function, Precision};
use excubecl_runtime::Device;
use excubecl_runtime::file::{Definition, DeviceKind, ExportOptions, Exported, export, export_entries};

use crate::{exported, floats, scratch, values_of};

/// `x * a + b` and `a`, with a last parameter that it does not read.
pub fn affine() -> Function {
    let builder = Builder::new();
    let [x, a, b, _] = [(); 4].map(|()| builder.parameter(DType::F32, &[3]));
    builder.finish(&[x * a + b, a]).unwrap()
}

pub fn affine_file(name: &str, a: f32) -> Exported {
    exported(name, &affine(), &[None, Some(floats(&[a; 3])), Some(floats(&[0.5; 3])), Some(floats(&[9.0; 3]))])
}

#[test]
fn weights_are_mapped_aligned_and_only_stored_if_read() {
    let file = affine_file("mapped", 2.0);
    assert_eq!(file.manifest().weights.len(), 2);
    let executable = file.load(Device::Cpu).unwrap().entries()[0].executable.clone();
    drop(file);
    let [first, second] = [(); 2].map(|()| executable.run(vec![floats(&[1.0, 2.0, 3.0])]).unwrap());
    assert_eq!(values_of(&first[0]), [2.5, 4.5, 6.5]);
    let [first, second] = [first, second].map(|results| results[1].host_bytes().unwrap().as_ptr().addr());
    assert_eq!((first, first % 64), (second, 0));
}

#[test]
fn equal_weights_are_stored_once() {
    assert_eq!(affine_file("tied", 0.5).manifest().weights.len(), 1);
}

#[test]
fn the_same_input_gives_the_same_bytes() {
    let mut devices = vec![DeviceKind::Cpu];
    devices.extend(cfg!(feature = "gpu").then_some(DeviceKind::Gpu));
    let [first, second] = ["same-1", "same-2"].map(|name| {
        devices.reverse();
        let options = ExportOptions { devices: devices.clone(), ..ExportOptions::default() };
        export(&affine(), &[None, Some(floats(&[2.0; 3])), None, None], &options, &scratch(name)).unwrap();
        std::fs::read(scratch(name)).unwrap()
    });
    assert_eq!(first, second);
}

#[test]
fn a_file_keeps_its_precision() {
    for precision in [Precision::Exact, Precision::Bf16, Precision::Int8] {
        let function = affine();
        let definition = Definition { precision, ..Definition::new(&function, vec![None; 4]) };
        export_entries(&[definition], &ExportOptions::default(), &scratch("precision")).unwrap();
        let loaded = Exported::open(&scratch("precision")).unwrap().load(Device::Cpu).unwrap();
        assert_eq!(loaded.entries()[0].executable.program().precision, precision);
    }
}

#[cfg(unix)]
#[test]
fn a_loaded_program_outlives_the_replacing_of_its_file() {
    let old = affine_file("replaced", 2.0).load(Device::Cpu).unwrap();
    let new = affine_file("replaced", 3.0).load(Device::Cpu).unwrap();
    let [old, new] =
        [old, new].map(|loaded| values_of(&loaded.entries()[0].executable.run(vec![floats(&[1.0; 3])]).unwrap()[0]));
    assert_eq!((old[0], new[0]), (2.5, 3.5));
}

#[test]
fn a_failed_write_leaves_nothing_behind() {
    let folder = scratch("failed");
    std::fs::create_dir_all(folder.join("taken/by-a-folder")).unwrap();
    let error = export(&affine(), &[None, None, None, None], &ExportOptions::default(), &folder.join("taken"));
    assert!(error.unwrap_err().to_string().starts_with("cannot write"));
    assert_eq!(std::fs::read_dir(folder).unwrap().count(), 1);
}

#[test]
fn a_callback_is_refused_by_name_even_inside_a_branch() {
    let builder = Builder::new();
    let x = builder.parameter(DType::U8, &[]);
    let logged = || {
        builder.callback(Callback { id: 0, name: "log_loss".into(), results: vec![] }, &[x]);
        vec![x]
    };
    let function = builder.finish(&builder.cond(x, logged, || vec![x])).unwrap();
    let error = export(&function, &[None], &ExportOptions::default(), &scratch("callback")).unwrap_err();
    assert!(error.to_string().starts_with("cannot export the callback log_loss"), "{error}");
    assert!(!scratch("callback").exists());
}

#[test]
fn wrong_weights_and_options_are_refused() {
    let refusal = |frozen: &[_], devices: &[_]| {
        let options = ExportOptions { devices: devices.to_vec(), ..ExportOptions::default() };
        export(&affine(), frozen, &options, &scratch("wrong")).unwrap_err().to_string()
    };
    assert_eq!(refusal(&[None], &[DeviceKind::Cpu]), "expected 4 arguments, got 1");
    let short = [None, Some(floats(&[1.0])), None, None];
    assert_eq!(refusal(&short, &[DeviceKind::Cpu]), "expected argument 1 to be a f32[3], got a f32[1]");
    assert_eq!(refusal(&[None, None, None, None], &[]), "a file needs a plan for at least one device");
}

/// The entries `double` and `triple` of [`affine`], whose `x` is the state `sum.x`.
fn export_summing(state: &str, output_names: [&str; 2], file: &str) -> excubecl_runtime::Result<()> {
    let function = affine();
    let definition = |name: &str, a| Definition {
        name: name.into(),
        input_names: vec!["sum.x".into()],
        output_names: output_names.map(String::from).into(),
        ..Definition::new(
            &function,
            vec![None, Some(floats(&[a; 3])), Some(floats(&[0.5; 3])), Some(floats(&[0.0; 3]))],
        )
    };
    let options = ExportOptions { state: vec![state.into()], ..ExportOptions::default() };
    export_entries(&[definition("double", 2.0), definition("triple", 3.0)], &options, &scratch(file))
}

#[test]
fn entries_share_their_weights_and_state() {
    export_summing("sum", ["sum.x", "summit"], "entries").unwrap();
    let manifest = Exported::open(&scratch("entries")).unwrap().manifest().clone();
    assert_eq!((manifest.entries.len(), manifest.weights.len()), (2, 3));
    assert_eq!(manifest.state(), [manifest.entries[1].outputs[0].clone()]);
}

#[test]
fn state_is_both_an_input_and_an_output() {
    let refusal = |state, names| export_summing(state, names, "no-state").unwrap_err().to_string();
    assert!(refusal("su", ["sum.x", "a"]).starts_with("the state su is no input"));
    assert!(refusal("sum", ["x", "a"]).starts_with("the state sum.x is no output"));
    assert!(refusal("sum", ["sum.x", "sum.a"]).starts_with("the state sum.a is no input"));
}
