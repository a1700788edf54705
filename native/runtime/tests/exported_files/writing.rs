//! What exporting puts in a file, and how it gets there.

use excubecl_frontend::Builder;
use excubecl_ir::{Callback, DType, Function, Precision};
use excubecl_runtime::Device;
use excubecl_runtime::file::{DeviceKind, ExportOptions, Exported, export};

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
    let executable = file.load(Device::Cpu).unwrap().executable;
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
        let options = ExportOptions { precision, ..ExportOptions::default() };
        export(&affine(), &[None, None, None, None], &options, &scratch("precision")).unwrap();
        let loaded = Exported::open(&scratch("precision")).unwrap().load(Device::Cpu).unwrap();
        assert_eq!(loaded.executable.program().precision, precision);
    }
}

#[cfg(unix)]
#[test]
fn a_loaded_program_outlives_the_replacing_of_its_file() {
    let old = affine_file("replaced", 2.0).load(Device::Cpu).unwrap();
    let new = affine_file("replaced", 3.0).load(Device::Cpu).unwrap();
    let [old, new] = [old, new].map(|loaded| values_of(&loaded.executable.run(vec![floats(&[1.0; 3])]).unwrap()[0]));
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
