//! A kernel as commands for a device: plain data, which can be stored and launched by another process.

use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use excubecl_ir::{Kernel, Precision, Type};
use serde::{Deserialize, Serialize};

use crate::{Limits, Unsupported};

/// The most words of arguments that a dispatch takes: 16 KiB, the least uniform buffer that wgpu knows.
pub(crate) const MAX_ARGUMENTS: usize = 4096;

/// Operands are numbered through the inputs, the outputs and then the scratch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuKernel {
    pub(crate) inputs: Vec<Type>,
    pub(crate) outputs: Vec<Type>,
    pub(crate) scratch: Vec<Type>,
    pub(crate) commands: Vec<Command>,
    #[serde(skip)]
    pub(crate) cost: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    Dispatch { shader: Arc<Shader>, bindings: Vec<Span>, arguments: Vec<u32>, workgroups: [u32; 2] },
    Copy { from: Span, to: Span },
}

/// Words of an operand, all in one of its buffers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub operand: usize,
    pub words: Range<usize>,
}

/// Binds its storage buffers in order, and then a uniform buffer of arguments.
#[derive(Debug, Serialize, Deserialize)]
pub struct Shader {
    pub wgsl: String,
    /// For each storage buffer.
    pub writes: Vec<bool>,
    /// Whether this process made it, so that it stays in bounds without checks.
    #[serde(skip)]
    pub(crate) trusted: bool,
    #[serde(skip)]
    pub(crate) digest: OnceLock<u64>,
}

impl Shader {
    /// Writes its WGSL to the folder that `EXCUBECL_GPU_SHADERS` names, if any. A failure must not stop the launch.
    pub(crate) fn keep(&self) {
        if let Some(folder) = std::env::var_os("EXCUBECL_GPU_SHADERS") {
            let name = format!("{:016x}.wgsl", rustc_hash::FxBuildHasher.hash_one(&self.wgsl));
            _ = std::fs::write(std::path::Path::new(&folder).join(name), &self.wgsl);
        }
    }
}

impl Shader {
    pub(crate) fn handwritten(wgsl: &str, writes: &[bool]) -> Shader {
        Shader { wgsl: wgsl.into(), writes: writes.into(), trusted: false, digest: OnceLock::new() }
    }
}

impl PartialEq for Shader {
    fn eq(&self, other: &Shader) -> bool {
        (self.trusted, &self.writes, &self.wgsl) == (other.trusted, &other.writes, &other.wgsl)
    }
}

impl Eq for Shader {}

impl Hash for Shader {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(*self.digest.get_or_init(|| rustc_hash::FxBuildHasher.hash_one(&self.wgsl)));
    }
}

impl GpuKernel {
    /// Plans a verified kernel for any device that allows `limits`.
    pub fn new(kernel: &Kernel, limits: Limits, precision: Precision) -> Result<GpuKernel, Unsupported> {
        crate::plan::plan(kernel, limits, precision, false)
    }

    /// Roughly how long it takes, counted in multiply-adds.
    pub fn cost(&self) -> u64 {
        self.cost
    }

    /// Gives a stored kernel its cost again, from the kernel that it was planned for.
    pub fn with_cost_of(self, kernel: &Kernel) -> GpuKernel {
        GpuKernel { cost: crate::cost::of(kernel), ..self }
    }

    pub(crate) fn shaders(&self) -> impl Iterator<Item = &Arc<Shader>> {
        self.commands.iter().filter_map(|command| match command {
            Command::Dispatch { shader, .. } => Some(shader),
            Command::Copy { .. } => None,
        })
    }

    /// The WGSL of each dispatch, in order.
    pub fn wgsl(&self) -> impl Iterator<Item = &str> {
        self.shaders().map(|shader| shader.wgsl.as_str())
    }

    /// The same for people: each under a heading, and indented.
    pub fn listing(&self) -> String {
        let count = self.wgsl().count();
        let listed = |(wgsl, number)| format!("// Dispatch {number} of {count}\n{}", indented(wgsl));
        self.wgsl().zip(1..).map(listed).collect::<Vec<_>>().join("\n")
    }

    /// The types of its inputs and of its outputs.
    pub fn operands(&self) -> (&[Type], &[Type]) {
        (&self.inputs, &self.outputs)
    }
}

/// CubeCL writes a statement to a line, and no indentation.
fn indented(wgsl: &str) -> String {
    let mut depth = 0usize;
    let indent = |line: &str| {
        let own = depth.saturating_sub(line.starts_with('}').into());
        depth = (depth + line.matches('{').count()).saturating_sub(line.matches('}').count());
        format!("{}{line}\n", "  ".repeat(own))
    };
    wgsl.lines().map(str::trim).filter(|line| !line.is_empty()).map(indent).collect()
}

/// How many words hold a value on the device. Whole vectors, of four elements and of four words, are always there.
pub(crate) fn padded_words(ty: Type) -> usize {
    (ty.len.saturating_add(3) & !3).saturating_mul(ty.dtype.size()).div_ceil(16) * 4
}
