//! All that planning a kernel knows of a device.

use excubecl_ir::Target;
use serde::{Deserialize, Serialize};

/// Workgroups of 256 threads and 16 KiB of shared memory are taken for granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Limits {
    /// A larger tensor is split into buffers of this size. A power of two, and at least 256.
    pub buffer_bytes: usize,
    /// The most buffers that one shader binds.
    pub bindings: usize,
    /// The most workgroups along one dimension of a dispatch.
    pub workgroups: usize,
    /// Whether the threads of a subgroup can exchange values directly.
    pub subgroups: bool,
    /// Whether the device's own arithmetic makes and passes on NaNs. If not, elementwise ops work them out from bits.
    pub nans: bool,
    /// The most work in one submission, as [`crate::GpuKernel::cost`] counts it.
    pub submission_cost: u64,
    /// The sizes of square f16 matrix that a subgroup can multiply into f32: 8, 16, both as their sum, or 0.
    pub matrix_sizes: usize,
    /// Whether a shader may wait at barriers inside a loop whose trips depend on its data.
    pub nests: bool,
}

/// Windows resets a GPU that takes two seconds over one submission, and macOS may do so sooner. This is a third of a
/// second at 100 GFLOPS, which is a phone's speed.
const SUBMISSION_COST: u64 = 1 << 34;

impl Limits {
    /// wgpu's portable limits. A kernel planned for them runs on every device.
    pub const PORTABLE: Limits = Limits {
        buffer_bytes: 128 << 20,
        bindings: 8,
        workgroups: 65_535,
        subgroups: false,
        nans: true,
        submission_cost: SUBMISSION_COST,
        matrix_sizes: 0,
        nests: true,
    };

    /// As much as is of use, so that a device opened with these is held only to its adapter's own.
    /// Metal has 31 buffer slots, of which wgpu takes two and the arguments one.
    pub const WIDEST: Limits = Limits {
        buffer_bytes: 1 << 30,
        bindings: 28,
        workgroups: 65_535,
        subgroups: true,
        nans: true,
        submission_cost: SUBMISSION_COST,
        matrix_sizes: 8 | 16,
        nests: true,
    };

    pub fn target(self) -> Target {
        // Shaders are inlined whole, and drivers take long over long ones.
        Target { max_operands: self.bindings.max(7), ..Target::CPU }
    }

    /// What both allow.
    pub(crate) fn meet(self, other: Limits) -> Limits {
        Limits {
            buffer_bytes: 1 << self.buffer_bytes.min(other.buffer_bytes).max(256).ilog2(),
            bindings: self.bindings.min(other.bindings),
            workgroups: self.workgroups.min(other.workgroups).max(1),
            subgroups: self.subgroups && other.subgroups,
            nans: self.nans && other.nans,
            submission_cost: self.submission_cost.min(other.submission_cost).max(1),
            matrix_sizes: self.matrix_sizes & other.matrix_sizes,
            nests: self.nests && other.nests,
        }
    }

    pub(crate) fn of(limits: &wgpu::Limits, features: wgpu::Features) -> Limits {
        let buffer_bytes = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
        let beside_arguments = limits.max_buffers_and_acceleration_structures_per_shader_stage.saturating_sub(1);
        Limits::WIDEST.meet(Limits {
            buffer_bytes: usize::try_from(buffer_bytes).unwrap_or(usize::MAX),
            bindings: limits.max_storage_buffers_per_shader_stage.min(beside_arguments) as usize,
            workgroups: limits.max_compute_workgroups_per_dimension as usize,
            subgroups: features.contains(wgpu::Features::SUBGROUP),
            nans: true,
            submission_cost: SUBMISSION_COST,
            // Only the adapter knows which.
            matrix_sizes: Limits::WIDEST.matrix_sizes,
            nests: true,
        })
    }

    /// The size of matrix that its units multiply, if they are to be used.
    pub fn matrix_size(self) -> Option<usize> {
        self.matrix_sizes.checked_ilog2().filter(|_| self.subgroups).map(|power| 1 << power)
    }

    pub(crate) fn buffer_words(self) -> usize {
        self.buffer_bytes / 4
    }
}
