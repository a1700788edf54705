//! Shows two faults that a software driver forgives, and Metal does not: an index outside its buffer or shared array,
//! and a read of shared memory that nothing has written.
//!
//! With `EXCUBECL_TEST_STRICT_SHADERS` set, every [`crate::harness::Check`] runs its kernels this way.

use std::collections::HashMap;
use std::sync::Arc;

use excubecl_gpu::{Command, Gpu, GpuBuffer, GpuKernel, Limits};
use excubecl_ir::DType::{F32, U32};
use excubecl_ir::{Precision, Reduction, Type};

use crate::harness::{download, open, program};
use crate::stored::{Parts, edited};

const FLAG: Type = Type { dtype: U32, len: 1 };

pub fn is_wanted() -> bool {
    std::env::var_os("EXCUBECL_TEST_STRICT_SHADERS").is_some()
}

/// Launches a kernel with NaNs in its shared memory, and says whether it stayed in bounds. A dispatch that has no
/// binding to spare is left as it is.
pub fn launch(gpu: &Gpu, kernel: &GpuKernel, inputs: &[&GpuBuffer], outputs: &[&GpuBuffer]) -> bool {
    let (mut parts, flag_operand) = (Parts::of(kernel), inputs.len() + outputs.len());
    parts.inputs_and_outputs[1].push(FLAG);
    let make_room = |operand: &mut usize| *operand += usize::from(*operand >= flag_operand);
    for command in &mut parts.commands {
        match command {
            Command::Copy { from, to } => [from, to].into_iter().for_each(|span| make_room(&mut span.operand)),
            Command::Dispatch { shader, bindings, .. } => {
                bindings.iter_mut().for_each(|span| make_room(&mut span.operand));
                if bindings.len() < gpu.limits().bindings {
                    let shader = Arc::get_mut(shader).unwrap();
                    shader.wgsl = watched(&shader.wgsl, bindings.len());
                    shader.writes.push(true);
                    let mut span = bindings[0].clone();
                    (span.operand, span.words) = (flag_operand, 0..1);
                    bindings.push(span);
                }
            }
        }
    }
    let flag = gpu.upload(FLAG, &[0; 4]).unwrap();
    gpu.launch(&parts.to_kernel(), inputs, &[outputs, &[&flag]].concat()).unwrap();
    download(gpu, &flag) == [0; 4]
}

/// The flag takes the binding of the arguments, which move up by one.
fn watched(wgsl: &str, flag_binding: usize) -> String {
    // By the names of arrays, and of pointers to them.
    let (mut lengths, mut poisoning, mut lines) = (HashMap::new(), String::new(), Vec::new());
    for line in wgsl.lines() {
        let mut written = line.to_string();
        if let Some((name, element, len)) = shared_array(line) {
            lengths.insert(name, format!("{len}u"));
            poisoning += &format!("for (var at = own; at < {len}u; at += 256u) {{ {}; }}\n", poison(name, element));
        } else if let Some(name) = between(line, "var<storage", ":").and_then(|rest| rest.rsplit(' ').next()) {
            lengths.insert(name, format!("arrayLength(&{name})"));
        } else if let Some((_, arguments)) = line.split_once("var<uniform>") {
            written = format!(
                "@group(0) @binding({flag_binding}) var<storage, read_write> is_outside: u32;\n\
                 @group(0) @binding({}) var<uniform>{arguments}",
                flag_binding + 1
            );
        } else if let Some(rest) = line.strip_prefix("fn kernel(") {
            written = format!("fn kernel(@builtin(local_invocation_index) own: u32, {rest}\n{poisoning}");
            written += "workgroupBarrier();";
        } else if let Some((len, index)) =
            between(line, "= &(*", ")").and_then(|of| lengths.get(of)).zip(between(line, "[", "]"))
        {
            written = format!("if {index} >= {len} {{ is_outside = 1u; }}\n{line}");
        } else if let Some(len) = between(line, "= &", ";").and_then(|array| lengths.get(array)).cloned() {
            lengths.insert(between(line, "let ", " =").unwrap(), len);
        }
        lines.push(written);
    }
    lines.join("\n")
}

/// Its name, the type of its elements, and its length.
fn shared_array(line: &str) -> Option<(&str, &str, &str)> {
    let (name, contents) = line.strip_prefix("var<workgroup> ")?.strip_suffix(">;")?.split_once(": array<")?;
    contents.rsplit_once(", ").map(|(element, len)| (name, element, len))
}

/// A constant may not be a NaN, so it is made from the index.
fn poison(array: &str, element: &str) -> String {
    match element {
        "atomic<u32>" => format!("atomicStore(&{array}[at], ~at)"),
        _ if element.contains("u32") => format!("{array}[at] = {element}(~at)"),
        _ => format!("{array}[at] = {element}(bitcast<f32>(~at))"),
    }
}

fn between<'a>(line: &'a str, before: &str, after: &str) -> Option<&'a str> {
    Some(line.split_once(before)?.1.split_once(after)?.0)
}

#[test]
fn a_stray_index_and_unwritten_shared_memory_both_show() {
    let Some(gpu) = &open(Limits::PORTABLE) else { return };
    let kernels = program(|b| vec![b.parameter(F32, &[1000]).reduce(Reduction::Sum, &[0])], gpu.target()).kernels;
    let planned = gpu.prepare(&kernels[0], Precision::Exact).unwrap();
    let ones = gpu.upload(kernels[0].inputs[0], bytemuck::cast_slice(&[1f32; 1000])).unwrap();
    let run = |edit: &dyn Fn(&str) -> String| {
        let sum = gpu.allocate(kernels[0].outputs[0]).unwrap();
        let is_in_bounds = launch(gpu, &edited(&planned, edit), &[&ones], &[&sum]);
        (is_in_bounds, f32::from_le_bytes(download(gpu, &sum).as_chunks().0[0]))
    };
    assert_eq!(run(&str::to_string), (true, 1000.0));
    assert!(!run(&|wgsl| wgsl.replace("array<u32, 1024>", "array<u32, 255>")).0);
    // This stays inside the shared array, and leaves the buffers.
    assert!(!run(&|wgsl| wgsl.replace("= u32(v", "= 500u + u32(v")).0);
    let unwritten = |wgsl: &str| {
        let lines: Vec<_> = wgsl.lines().collect();
        let kept = lines.windows(2).filter(|pair| !(pair[0].starts_with('*') && pair[1] == "workgroupBarrier();"));
        kept.map(|pair| pair[0]).chain(lines.last().copied()).collect::<Vec<_>>().join("\n")
    };
    assert!(run(&unwritten).1.is_nan());
}
