//! The command as a user runs it.

#[path = "../../gpu/tests/support/adapter.rs"]
mod adapter;

use std::path::{Path, PathBuf};
use std::process::Command;

use excubecl_frontend::Builder;
use excubecl_ir::{DType, Function};
use excubecl_runtime::file::{ExportOptions, export};
use excubecl_runtime::{Buffer, Device, recording};

/// A folder with `scale.graph`, which gives `x * factor`, and `scale.excubecl`, whose factor is 2.
fn folder(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("command-line").join(name);
    std::fs::create_dir_all(&folder).unwrap();
    let function = scale();
    std::fs::write(folder.join("scale.graph"), recording::encode(&function).unwrap()).unwrap();
    let factor = Buffer::from_bytes(Device::Cpu, function.graph.parameters[1], &2f32.to_le_bytes()).unwrap();
    export(&function, &[None, Some(factor)], &ExportOptions::default(), &folder.join("scale.excubecl")).unwrap();
    write_npy(&folder.join("x.npy"), "'<f4', 'fortran_order': False, 'shape': (2, 3)", &[1., 2., 3., 4., 5., 6.]);
    folder
}

fn scale() -> Function {
    let builder = Builder::new();
    builder.finish(&[builder.parameter(DType::F32, &[2, 3]) * builder.parameter(DType::F32, &[])]).unwrap()
}

/// As NumPy writes it.
fn write_npy(path: &Path, fields: &str, values: &[f32]) {
    let header = format!("{:117}\n", format!("{{'descr': {fields}, }}"));
    let elements: Vec<_> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    std::fs::write(path, [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), &elements].concat()).unwrap();
}

/// Its exit code, and all that it printed.
fn excubecl(folder: &Path, line: &str) -> (i32, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_excubecl"))
        .args(line.split_whitespace())
        .current_dir(folder)
        .output()
        .unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[track_caller]
fn assert_prints(folder: &Path, line: &str, code: i32, expected: &str) {
    let (found, printed) = excubecl(folder, line);
    assert!(found == code && printed.contains(expected), "`{line}` gave {found}:\n{printed}");
}

#[test]
fn it_runs_a_file_and_a_graph_and_reads_what_it_wrote() {
    let folder = folder("run");
    write_npy(&folder.join("factor.npy"), "'<f4', 'fortran_order': False, 'shape': ()", &[0.25]);
    assert_prints(&folder, "run scale.excubecl x.npy -o out", 0, "f32[2, 3] = [2.0, 4.0, 6.0, 8.0, 10.0, 12.0]");
    assert_prints(&folder, "run scale.graph out/0.npy factor.npy", 0, "[0.5, 1.0, 1.5, 2.0, 2.5, 3.0]");
    write_npy(&folder.join("columns.npy"), "'<f4', 'fortran_order': True, 'shape': (2, 3)", &[1., 4., 2., 5., 3., 6.]);
    assert_prints(&folder, "run scale.excubecl columns.npy", 0, "[2.0, 4.0, 6.0, 8.0, 10.0, 12.0]");
}

#[test]
fn it_inspects_and_times() {
    let folder = folder("inspect");
    assert_prints(&folder, "inspect scale.excubecl", 0, "1 weights in 4 bytes\n  input 0: f32[2, 3]\n  output 0");
    assert_prints(&folder, "inspect scale.graph -v", 0, "multiply");
    assert_prints(&folder, "bench scale.graph --seconds 0 -v", 0, "of 3 runs");
    assert_prints(&folder, "bench scale.excubecl x.npy --seconds 0 --json", 0, r#""runs": 3}"#);
}

#[test]
fn it_says_what_is_wrong() {
    let folder = folder("wrong");
    write_npy(&folder.join("turned.npy"), "'<f4', 'fortran_order': False, 'shape': (3, 2)", &[0.0; 6]);
    write_npy(&folder.join("big-endian.npy"), "'>f4', 'fortran_order': False, 'shape': (2, 3)", &[0.0; 6]);
    write_npy(&folder.join("short.npy"), "'<f4', 'fortran_order': False, 'shape': (2, 3)", &[0.0; 5]);
    for (line, code, expected) in [
        ("", 2, "expected a command"),
        ("launch", 2, "there is no command"),
        ("run", 2, "run needs a file"),
        ("run scale.graph --device tpu", 2, "expected cpu, gpu or gpu:INDEX"),
        ("inspect missing", 1, "cannot read missing"),
        ("inspect x.npy", 1, "not a file exported by ExCubecl"),
        ("run scale.graph x.npy", 1, "expected 2 .npy files (f32[2, 3], f32[]), got 1"),
        ("run scale.excubecl scale.graph", 1, "scale.graph: it is not a .npy file"),
        ("run scale.excubecl turned.npy", 1, "expected f32[2, 3], which is NumPy's <f4, got <f4 of (3,2)"),
        ("run scale.excubecl big-endian.npy", 1, "got >f4"),
        ("run scale.excubecl short.npy", 1, "it has 20 bytes of elements, not 24"),
    ] {
        assert_prints(&folder, line, code, expected);
    }
}

#[test]
fn the_self_check_passes_and_can_fail() {
    let folder = folder("check");
    if !adapter::is_present(excubecl(&folder, "devices").1.matches("gpu:").count()) {
        return assert_prints(&folder, "check", 1, "GPU");
    }
    assert_prints(&folder, "check", 0, "ok     attention");
    assert_prints(&folder, "check scale.graph --tolerance=-1", 1, "FAILED scale.graph");
    assert_prints(&folder, "check scale.excubecl", 1, "no plan for the GPU");
}
