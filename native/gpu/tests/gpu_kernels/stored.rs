//! Looks inside a planned kernel, and edits its shaders, by way of its stored form.

use std::sync::Arc;

use excubecl_gpu::{Command, GpuKernel};
use excubecl_ir::Type;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Parts {
    pub inputs_and_outputs: [Vec<Type>; 2],
    pub scratch: Vec<Type>,
    pub commands: Vec<Command>,
}

impl Parts {
    pub fn of(kernel: &GpuKernel) -> Parts {
        postcard::from_bytes(&postcard::to_stdvec(kernel).unwrap()).unwrap()
    }

    pub fn to_kernel(&self) -> GpuKernel {
        postcard::from_bytes(&postcard::to_stdvec(self).unwrap()).unwrap()
    }
}

/// The kernel with the WGSL of each dispatch changed.
pub fn edited(kernel: &GpuKernel, edit: &dyn Fn(&str) -> String) -> GpuKernel {
    let mut parts = Parts::of(kernel);
    for command in &mut parts.commands {
        if let Command::Dispatch { shader, .. } = command {
            let shader = Arc::get_mut(shader).unwrap();
            shader.wgsl = edit(&shader.wgsl);
        }
    }
    parts.to_kernel()
}
