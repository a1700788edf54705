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
fn write_elements(path: &Path, fields: &str, elements: &[u8]) {
    let header = format!("{:117}\n", format!("{{'descr': {fields}, }}"));
    std::fs::write(path, [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), elements].concat()).unwrap();
}

fn write_npy(path: &Path, fields: &str, values: &[f32]) {
    write_elements(path, fields, &values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>());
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
fn it_converts_values_that_fit_and_says_why_others_do_not() {
    let folder = folder("convert");
    let (integers, floats) =
        (|pair: [i64; 2]| pair.map(i64::to_le_bytes).concat(), |pair: [f64; 2]| pair.map(f64::to_le_bytes).concat());
    for (dtype, kind, elements, expected) in [
        (DType::U32, "<i8", integers([7, 4294967295]), Ok("[7, 4294967295]")),
        (DType::S32, ">i8", [-2i64, 300].map(i64::to_be_bytes).concat(), Ok("[-2, 300]")),
        (DType::F32, ">f8", [0.1, f64::INFINITY].map(f64::to_be_bytes).concat(), Ok("[0.1, inf]")),
        (DType::S32, "|b1", vec![1, 0], Ok("[1, 0]")),
        (DType::F8E4M3, "|b1", vec![1, 0], Ok("[1.0, 0.0]")),
        (DType::BF16, "<u2", vec![0x80, 0x3f, 0, 0xc0], Ok("[1.0, -2.0]")),
        (DType::BF16, "<f8", floats([1.001, -2.0]), Ok("[1.0, -2.0]")),
        (DType::U8, "<f8", floats([3.0, 255.0]), Ok("[3, 255]")),
        (DType::F32, "<c16", [floats([1.0, 0.0]), floats([2.0, 0.0])].concat(), Ok("[1.0, 2.0]")),
        (DType::F32, "<c16", [floats([1.0, 0.0]), floats([2.0, 1.0])].concat(), Err("[1] has an imaginary part")),
        (DType::U32, "<i8", integers([7, -1]), Err("the element at [1] is -1, and u32 holds only 0 to 4294967295")),
        (DType::S4, "|i1", vec![8, 0], Err("is 8, and s4 holds only -8 to 7")),
        (DType::S32, "<f8", floats([0.5, 0.0]), Err("is 0.5, and s32 holds only whole numbers")),
        (DType::S32, "<f8", floats([0.0, f64::NAN]), Err("is NaN, and s32 holds only whole numbers")),
        (DType::F32, "<i8", integers([16777217, 0]), Err("which f32 cannot hold exactly")),
        (DType::F32, "<f8", floats([1e39, 0.0]), Err("is 1e39, which is beyond the range of f32")),
        (DType::F8E4M3, "<f8", floats([500.0, 0.0]), Err("beyond the range")),
    ] {
        let builder = Builder::new();
        let same = builder.finish(&[builder.parameter(dtype, &[2])]).unwrap();
        std::fs::write(folder.join("same.graph"), recording::encode(&same).unwrap()).unwrap();
        write_elements(&folder.join("a.npy"), &format!("'{kind}', 'fortran_order': False, 'shape': (2,)"), &elements);
        assert_prints(&folder, "run same.graph a.npy", expected.is_err().into(), expected.unwrap_or_else(|why| why));
    }
}

/// The archives hold `ids=[1, 4, 7, 2], gain=0.5`, as NumPy's `savez` and `savez_compressed` wrote them.
#[test]
fn it_takes_entries_and_inputs_by_name() {
    let (folder, tests) = (folder("names"), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests"));
    let kept = tests.join("../../runtime/tests/exported_files");
    std::fs::copy(kept.join("version2.excubecl"), folder.join("model")).unwrap();
    for archive in ["stored.npz", "deflated.npz"] {
        let mut bytes = std::fs::read(tests.join(archive)).unwrap();
        std::fs::write(folder.join(archive), &bytes).unwrap();
        std::fs::write(folder.join("short.npz"), &bytes[..bytes.len() - 10]).unwrap();
        bytes[100] ^= 1;
        std::fs::write(folder.join("damaged.npz"), bytes).unwrap();
    }
    write_npy(&folder.join("ids.npy"), "'<f4', 'fortran_order': False, 'shape': (4,)", &[1., 4., 7., 2.]);
    write_npy(&folder.join("five.npy"), "'<f4', 'fortran_order': False, 'shape': (1,)", &[5.]);
    for name in ["gain.npy", "half.npy"] {
        write_npy(&folder.join(name), "'<f4', 'fortran_order': False, 'shape': ()", &[0.5]);
    }
    let sums = std::fs::read(kept.join("version2.outputs")).unwrap();
    let assert_gives = |inputs: &str, step: usize| {
        assert_prints(&folder, &format!("run model -o out {inputs}"), 0, "output sums: f32[64]");
        assert!(std::fs::read(folder.join("out/sums.npy")).unwrap().ends_with(&sums[256 * step..][..256]), "{inputs}");
    };
    for inputs in ["stored.npz", "deflated.npz", "ids.npy gain.npy", "ids.npy gain=half.npy", "half.npy ids.npy"] {
        assert_gives(&format!("--entry prefill {inputs}"), 0);
    }
    assert_gives("-e decode ids=five.npy gain.npy out/cache.rows.npy out/cache.offset.npy", 1);
    assert_prints(
        &folder,
        "inspect model",
        0,
        "Entry decode\n  input gain: f32[]\n  input ids: s32[1]\n  inputs that are state: 2",
    );
    for (inputs, expected) in [
        ("stored.npz", "choose one of prefill, decode with --entry"),
        ("-e encode stored.npz", "there is no entry \"encode\""),
        ("-e prefill ids.npy", "the input gain is missing: expected a f32[]"),
        ("-e prefill stored.npz gian=half.npy", "there is no input \"gian\": expected one of gain, ids, cache.offset"),
        ("-e prefill stored.npz gain.npy", "the input gain is given twice"),
        ("-e prefill ids.npy half.npy", "ids.npy has the input ids in the place of gain"),
        ("-e decode stored.npz", "input ids: stored.npz: expected s32[1], got an array of the shape [4]"),
        ("-e prefill short.npz", "short.npz: it is a truncated or damaged .npz file"),
        ("-e prefill damaged.npz", "damaged.npz: it is damaged"),
    ] {
        assert_prints(&folder, &format!("run model {inputs}"), 1, expected);
    }
}

#[test]
fn it_inspects_and_times() {
    let folder = folder("inspect");
    assert_prints(
        &folder,
        "inspect scale.excubecl",
        0,
        "1 weights in 4 bytes\nEntry main\n  input 0: f32[2, 3]\n  output 0",
    );
    assert_prints(&folder, "inspect scale.graph -v", 0, "multiply");
    assert_prints(&folder, "bench scale.graph --seconds 0 -v", 0, "of 3 runs");
    assert_prints(&folder, "bench scale.excubecl x.npy --seconds 0 --json", 0, r#""runs": 3}"#);
}

#[test]
fn it_says_what_is_wrong() {
    let folder = folder("wrong");
    write_npy(&folder.join("turned.npy"), "'<f4', 'fortran_order': False, 'shape': (3, 2)", &[0.0; 6]);
    write_npy(&folder.join("text.npy"), "'<U1', 'fortran_order': False, 'shape': (2, 3)", &[0.0; 6]);
    write_npy(&folder.join("short.npy"), "'<f4', 'fortran_order': False, 'shape': (2, 3)", &[0.0; 5]);
    for (line, code, expected) in [
        ("", 2, "expected a command"),
        ("launch", 2, "there is no command"),
        ("run", 2, "run needs a file"),
        ("run scale.graph --device tpu", 2, "expected cpu, gpu or gpu:INDEX"),
        ("inspect missing", 1, "cannot read missing"),
        ("inspect x.npy", 1, "not a file exported by ExCubecl"),
        ("run scale.graph x.npy", 1, "expected 2 .npy files (0: f32[2, 3], 1: f32[]), got 1"),
        ("run scale.excubecl scale.graph", 1, "scale.graph: it is not a .npy file"),
        (
            "run scale.excubecl turned.npy",
            1,
            "input 0: turned.npy: expected f32[2, 3], got an array of the shape [3, 2]",
        ),
        ("run scale.excubecl text.npy", 1, "its elements are NumPy's <U1, which cannot be read as f32"),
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
