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
}

impl Limits {
    /// wgpu's portable limits. A kernel planned for them runs on every device.
    pub const PORTABLE: Limits = Limits { buffer_bytes: 128 << 20, bindings: 8, workgroups: 65_535, subgroups: false };

    /// As much as is of use, so that a device opened with these is held only to its adapter's own.
    /// Metal has 31 buffer slots, of which arguments and wgpu take one each.
    pub const WIDEST: Limits = Limits { buffer_bytes: 1 << 30, bindings: 29, workgroups: 65_535, subgroups: true };

    pub fn target(self) -> Target {
        // Shaders are inlined whole, and drivers take long over long ones.
        Target { max_operands: self.bindings.max(7), multiplies_quantized: false, ..Target::CPU }
    }

    /// What both allow.
    pub(crate) fn meet(self, other: Limits) -> Limits {
        Limits {
            buffer_bytes: 1 << self.buffer_bytes.min(other.buffer_bytes).max(256).ilog2(),
            bindings: self.bindings.min(other.bindings),
            workgroups: self.workgroups.min(other.workgroups).max(1),
            subgroups: self.subgroups && other.subgroups,
        }
    }

    pub(crate) fn of(limits: &wgpu::Limits, features: wgpu::Features) -> Limits {
        let buffer_bytes = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
        Limits::WIDEST.meet(Limits {
            buffer_bytes: usize::try_from(buffer_bytes).unwrap_or(usize::MAX),
            bindings: limits.max_storage_buffers_per_shader_stage as usize,
            workgroups: limits.max_compute_workgroups_per_dimension as usize,
            subgroups: features.contains(wgpu::Features::SUBGROUP),
        })
    }

    pub(crate) fn buffer_words(self) -> usize {
        self.buffer_bytes / 4
    }
}
