//! What an adapter's matrix units offer, what a device must be opened with to use them, and whether they work.

use excubecl_ir::{Body, DType, Fused, Instruction, Kernel, Lane, Layout, Precision, Product, Store, Type};
use wgpu::CooperativeScalarType::{F16, F32};
use wgpu::Features;

use super::Gpu;
use super::check::{access, words};
use crate::Error;
use crate::shader::{THREADS, matrix};

pub(super) const FEATURES: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SHADER_F16);

/// A shader has the units' panels beside the portable ones.
pub(super) const SHARED_BYTES: u32 = 32 << 10;

/// For [`crate::Limits::matrix_sizes`].
pub(super) fn sizes(adapter: &wgpu::Adapter) -> usize {
    let info = adapter.get_info();
    let is_capable = (info.device_type != wgpu::DeviceType::Cpu || uses_emulation(&info))
        && adapter.features().contains(FEATURES)
        && is_enabled(adapter)
        && adapter.limits().max_compute_workgroup_storage_size >= SHARED_BYTES
        && info.subgroup_max_size as usize <= THREADS / matrix::SUBGROUPS;
    let offered = adapter.cooperative_matrix_properties().into_iter().filter(|shape| {
        is_capable && (shape.ab_type, shape.cr_type) == (F16, F32) && [shape.n_size, shape.k_size] == [shape.m_size; 2]
    });
    offered.fold(0, |sizes, shape| sizes | shape.m_size as usize)
}

/// A software adapter's units serve only for tests. On Mesa 26 a product on them takes five times as long to compile as
/// the portable one, and longer to run. It crashes on them if its subgroups are wider than its matrices' rows.
fn uses_emulation(info: &wgpu::AdapterInfo) -> bool {
    std::env::var_os("EXCUBECL_GPU_EMULATED_UNITS").is_some() && info.subgroup_max_size <= 8
}

/// wgpu goes by the shapes that a Vulkan driver lists. One may list some and lack the feature, and then not open.
#[cfg(not(target_vendor = "apple"))]
fn is_enabled(adapter: &wgpu::Adapter) -> bool {
    let mut matrices = ash::vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default();
    let mut features = ash::vk::PhysicalDeviceFeatures2::default().push_next(&mut matrices);
    // SAFETY: the adapter is only asked, while it lives, about an extension that wgpu has found it to have.
    unsafe {
        let Some(vulkan) = adapter.as_hal::<wgpu::hal::api::Vulkan>() else { return true };
        let instance = vulkan.shared_instance().raw_instance();
        instance.get_physical_device_features2(vulkan.raw_physical_device(), &mut features);
    }
    matrices.cooperative_matrix == ash::vk::TRUE
}

#[cfg(target_vendor = "apple")]
fn is_enabled(_: &wgpu::Adapter) -> bool {
    true
}

/// A tile whose sums are exact in f32 and too large for f16. One row is subnormal, and one holds an infinity.
pub(super) fn multiplies(gpu: &Gpu) -> Result<bool, Error> {
    const SIDE: usize = matrix::TILE;
    let element = |seed: usize, at: usize| ((at * at + seed * at) % 251 + 1) as f32;
    let mut lhs: Vec<_> = (0..SIDE * SIDE).map(|at| element(3, at)).collect();
    let rhs: Vec<_> = (0..SIDE * SIDE).map(|at| element(7, at)).collect();
    lhs[..SIDE].iter_mut().for_each(|element| *element /= (1 << 24) as f32);
    lhs[SIDE] = f32::INFINITY;

    let layout = |strides: [isize; 3]| Layout::from_axes(strides.map(|stride| (SIDE, stride)), 0);
    let epilogue = Fused {
        shape: [SIDE * SIDE][..].into(),
        reduced: vec![false],
        instructions: vec![(Instruction::Product, Lane::F32)],
        stores: vec![Store { value: 0, access: access(0, Layout::contiguous(&[SIDE * SIDE])) }],
    };
    let [rows, columns] = [[SIDE as isize, 0, 1], [0, SIDE as isize, 1]].map(layout);
    let product = Product { lhs: rows, rhs: columns, ranks: [0, 1, 1], lane: Lane::F32, epilogue };
    let [narrow, wide] = [DType::F16, DType::F32].map(|dtype| Type::new(dtype, SIDE * SIDE));
    let kernel = Kernel { inputs: vec![narrow; 2], outputs: vec![wide], body: Body::Product(product.into()) };
    let stored = |values: &Vec<f32>| values.iter().map(|&value| DType::F16.encode(value) as u16).collect::<Vec<_>>();
    let inputs = [&lhs, &rhs].map(stored);
    let found = gpu.try_kernel(&kernel, Precision::Exact, &inputs.each_ref().map(|side| bytemuck::cast_slice(side)))?;

    let dot = |row: &[f32], column: &[f32]| row.iter().zip(column).map(|(a, b)| a * b).sum::<f32>();
    let expected = lhs.chunks(SIDE).flat_map(|row| rhs.chunks(SIDE).map(|column| dot(row, column)));
    // Units may cut their sums short of the last bits.
    let agree = |(found, expected): (f32, f32)| found == expected || (found / expected - 1.0).abs() < 1e-5;
    Ok(words(&found).map(f32::from_bits).zip(expected).all(agree))
}
