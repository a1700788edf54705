//! naga turns shaders into what Metal and DirectX are given. Their own compilers are not run.

use std::error::Error;

use excubecl_frontend::{Builder, Tensor};
use excubecl_gpu::{COMPILATION, GpuKernel, Limits};
use excubecl_ir::DType::{BF16, F32, S32, U8};
use excubecl_ir::{Precision, Quantized};
use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};

use crate::harness::program;

type Translated = Result<String, Box<dyn Error>>;

fn validate(module: &naga::Module, capabilities: Capabilities) -> Result<ModuleInfo, Box<dyn Error>> {
    Ok(Validator::new(ValidationFlags::all(), capabilities).validate(module)?)
}

fn to_msl(module: &naga::Module, zero_initialize_workgroup_memory: bool) -> Translated {
    // That of iOS 14 and macOS 11, the oldest that the library is built for.
    let options = msl::Options { lang_version: (2, 3), zero_initialize_workgroup_memory, ..Default::default() };
    let info = validate(module, msl::supported_capabilities())?;
    let (source, translation) = msl::write_string(module, &info, &options, &Default::default())?;
    translation.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?;
    Ok(source)
}

fn to_hlsl(module: &naga::Module, shader_model: hlsl::ShaderModel) -> Translated {
    let zero_initialize_workgroup_memory = COMPILATION.zero_initialize_workgroup_memory;
    let options = hlsl::Options { shader_model, zero_initialize_workgroup_memory, ..Default::default() };
    let (info, mut source) = (validate(module, hlsl::supported_capabilities())?, String::new());
    let reflection = hlsl::Writer::new(&mut source, &options, &Default::default()).write(module, &info, None)?;
    reflection.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?;
    Ok(source)
}

/// DirectX has no cooperative matrices, so it is never given a shader that uses them.
fn translate(wgsl: &str) -> Result<(), Box<dyn Error>> {
    let module = naga::front::wgsl::parse_str(wgsl)?;
    to_msl(&module, COMPILATION.zero_initialize_workgroup_memory)?;
    if !wgsl.contains("wgpu_cooperative_matrix") {
        to_hlsl(&module, hlsl::ShaderModel::V6_0)?;
    }
    Ok(())
}

/// The shaders that an exported file would hold.
fn exported(build: impl for<'b> Fn(&'b Builder) -> Tensor<'b>) -> Vec<naga::Module> {
    let kernels = program(|b| vec![build(b)], Limits::PORTABLE.target()).kernels;
    let planned = GpuKernel::new(&kernels[0], Limits::PORTABLE, Precision::Int8).unwrap();
    planned.wgsl().map(|wgsl| naga::front::wgsl::parse_str(wgsl).unwrap()).collect()
}

/// `make test` names a folder in `EXCUBECL_GPU_SHADERS` for all its tests, and then runs this one again.
#[test]
#[ignore = "it needs the shaders that other tests have kept"]
fn every_shader_that_was_kept_translates() {
    let folder = std::env::var_os("EXCUBECL_GPU_SHADERS").expect("EXCUBECL_GPU_SHADERS names no folder");
    let paths: Vec<_> = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!paths.is_empty() || !crate::adapter::is_present(excubecl_gpu::adapter_count()), "no shader was kept");
    let failures = excubecl_gpu::in_parallel(&paths, |path| {
        translate(&std::fs::read_to_string(path).unwrap()).err().map(|error| format!("{}: {error:?}", path.display()))
    });
    let failures: Vec<_> = failures.into_iter().flatten().collect();
    assert!(failures.is_empty(), "of {} shaders: {failures:#?}", paths.len());
}

#[test]
fn no_thread_clears_the_shared_memory_of_an_exported_product() {
    let [module] = &exported(|b| b.parameter(BF16, &[64, 64]).matmul(b.parameter(BF16, &[64, 64])))[..] else {
        panic!("there are several dispatches")
    };
    let clears = |asked| {
        let source = to_msl(module, asked).unwrap();
        source.lines().any(|line| line.trim().starts_with("shared_") && line.ends_with(" = {};"))
    };
    assert!(clears(true) && !clears(COMPILATION.zero_initialize_workgroup_memory));
}

#[test]
fn packed_dot_products_and_narrow_stores_reach_every_shader_model() {
    let matrix = Quantized { bits: 4, lines: 64, depth: 64, is_depth_last: false, dtype: F32 };
    let product = &exported(|b| b.parameter(F32, &[1, 64]).matmul(b.quantized_parameter(matrix)))[0];
    let put =
        &exported(|b| b.parameter(U8, &[9]).scatter(b.parameter(S32, &[5, 1]), b.parameter(U8, &[5]), &[0], false))[0];
    let has = |translated: Translated, name| translated.unwrap().contains(name);
    assert!(has(to_msl(product, false), "packed_char4") && has(to_msl(put, false), "atomic_compare_exchange_weak"));
    assert!(has(to_hlsl(product, hlsl::ShaderModel::V6_4), "dot4add_i8packed"));
    assert!(has(to_hlsl(product, hlsl::ShaderModel::V5_1), "dot(int4("));
    assert!(has(to_hlsl(put, hlsl::ShaderModel::V5_1), "InterlockedCompareExchange"));
}
