//! Tries a device's features as it opens. One that gives a wrong answer is left unused.

use excubecl_ir::Lane::{F32, U32};
use excubecl_ir::{
    Access, Binary, Body, Fused, Instruction, Kernel, Layout, Move, Precision, Program, Reduction, Step, Store, Type,
};

use super::Gpu;
use crate::{Error, GpuBuffer, GpuKernel, Limits, Nest};

#[derive(Clone, Copy)]
pub struct Probe {
    pub feature: &'static str,
    pub is_used: fn(Limits) -> bool,
    pub without: fn(Limits) -> Limits,
    /// An error is a failure too.
    pub passes: fn(&Gpu) -> Result<bool, Error>,
}

impl Probe {
    /// Each runs without the features that failed before it.
    pub const ALL: &[Probe] = &[
        Probe {
            feature: "subgroups",
            is_used: |limits| limits.subgroups,
            without: |limits| Limits { subgroups: false, ..limits },
            passes: sums_rows,
        },
        Probe {
            feature: "nans",
            is_used: |limits| limits.nans,
            without: |limits| Limits { nans: false, ..limits },
            passes: makes_nans,
        },
        Probe {
            feature: "matrix units",
            is_used: |limits| limits.matrix_size().is_some(),
            without: |limits| Limits { matrix_sizes: 0, ..limits },
            passes: super::matrix::multiplies,
        },
        Probe {
            feature: "loops in shaders",
            is_used: |limits| limits.nests,
            without: |limits| Limits { nests: false, ..limits },
            passes: runs_a_nest,
        },
    ];
}

impl Gpu {
    /// The features that failed their probes.
    pub fn failed_features(&self) -> &[&'static str] {
        &self.failed_features
    }

    /// A driver may answer a bad shader by losing the device. `reopen` then gives another, without that feature.
    pub(super) fn checked(
        mut self,
        probes: &[Probe],
        reopen: impl Fn(Limits) -> Result<Gpu, Error>,
    ) -> Result<Gpu, Error> {
        let mut failed = Vec::new();
        for probe in probes {
            if (probe.is_used)(self.limits) && (probe.passes)(&self) != Ok(true) {
                failed.push(probe.feature);
                let limits = (probe.without)(self.limits);
                if self.is_lost() {
                    // DirectX 12 cannot open an adapter again while anything holds its lost device.
                    drop(self);
                    self = reopen(limits)?;
                }
                self.limits = self.limits.meet(limits);
            }
        }
        self.failed_features = failed;
        self.trim().map(|()| self)
    }

    /// Plans a kernel as any other, runs it on these inputs, and gives its first output.
    pub(super) fn try_kernel(&self, kernel: &Kernel, precision: Precision, inputs: &[&[u8]]) -> Result<Vec<u8>, Error> {
        let planned = self.prepare(kernel, precision).map_err(|reason| Error::Driver(reason.0))?;
        let inputs = kernel.inputs.iter().zip(inputs).map(|(&ty, bytes)| self.upload(ty, bytes));
        let (inputs, output) = (inputs.collect::<Result<Vec<_>, _>>()?, self.allocate(kernel.outputs[0])?);
        self.launch(&planned, &Vec::from_iter(&inputs), &[&output])?;
        let mut bytes = vec![0; output.ty().size()];
        self.download(&output, &mut bytes).map(|()| bytes)
    }
}

/// Reductions number their threads by subgroups, which they take to be full and all of one size. The lengths give
/// teams that are smaller than any subgroup, about as large, and a whole workgroup.
fn sums_rows(gpu: &Gpu) -> Result<bool, Error> {
    for shape @ [rows, len] in [[70, 7], [9, 100], [3, 1000]] {
        let terms: Vec<u32> =
            (1..=(rows * len) as u32).map(|at| at.wrapping_mul(at).wrapping_mul(0x9e37_79b9)).collect();
        let sum = |row: &[u32]| row.iter().copied().fold(0, u32::wrapping_add);
        let fused = Fused {
            shape: shape[..].into(),
            reduced: vec![false, true],
            instructions: vec![
                (Instruction::Load(access(0, Layout::contiguous(&shape))), U32),
                (Instruction::Reduce(Reduction::Sum, 0), U32),
            ],
            stores: vec![Store { value: 1, access: access(0, Layout::reducing(&shape, |axis| axis == 1)) }],
        };
        let [inputs, outputs] = [rows * len, rows].map(|len| vec![Type::new(U32.dtype(), len)]);
        let kernel = Kernel { inputs, outputs, body: Body::Fused(fused) };
        let sums = gpu.try_kernel(&kernel, Precision::Exact, &[bytemuck::cast_slice(&terms)])?;
        if !words(&sums).eq(terms.chunks(len).map(sum)) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Arithmetic must pass a NaN on, and make one of `∞ - ∞`, `0 × ∞` and the like. Fast math allows it not to.
fn makes_nans(gpu: &Gpu) -> Result<bool, Error> {
    const OPS: [Binary; 4] = [Binary::Add, Binary::Subtract, Binary::Multiply, Binary::Divide];
    let values = [0.0, 1.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    let (left, right): (Vec<_>, Vec<_>) = values.iter().flat_map(|&a| values.map(|b| (a, b))).unzip();
    let len = left.len();
    let layout = |offset| Layout { offset, ..Layout::contiguous(&[len]) };
    let loads = [0, 1].map(|input| Instruction::Load(access(input, layout(0))));
    let instructions = loads.into_iter().chain(OPS.map(|op| Instruction::Binary(op, 0, 1)));
    let fused = Fused {
        shape: [len][..].into(),
        reduced: vec![false],
        instructions: instructions.map(|instruction| (instruction, F32)).collect(),
        stores: (0..OPS.len()).map(|op| Store { value: 2 + op, access: access(0, layout(op * len)) }).collect(),
    };
    let ty = |len| Type::new(F32.dtype(), len);
    let kernel = Kernel { inputs: vec![ty(len); 2], outputs: vec![ty(OPS.len() * len)], body: Body::Fused(fused) };
    let results = gpu.try_kernel(&kernel, Precision::Exact, &[&left, &right].map(|side| bytemuck::cast_slice(side)))?;

    let on_host: [fn(f32, f32) -> f32; 4] = [|a, b| a + b, |a, b| a - b, |a, b| a * b, |a, b| a / b];
    let expected = on_host.into_iter().flat_map(|op| left.iter().zip(&right).map(move |(&a, &b)| op(a, b)));
    Ok(words(&results).map(|bits| f32::from_bits(bits).is_nan()).eq(expected.map(f32::is_nan)))
}

/// Some compilers refuse a barrier in a loop that reads its own count. This one swaps two values three times.
fn runs_a_nest(gpu: &Gpu) -> Result<bool, Error> {
    let swap = [(1, 2), (2, 1)].map(|(from, to)| Move { from, to, keep: false });
    let program = Program {
        slots: vec![Type::new(U32.dtype(), 1); 3],
        parameters: vec![0, 1, 2],
        steps: vec![Step::StartCount(0), Step::CountDown(4), Step::Assign(swap.into()), Step::Jump(1)],
        ..Program::default()
    };
    let Some(nest) = Nest::find_all(&program, gpu.limits).pop() else { return Ok(false) };
    let inputs = [3u32, 10, 20].map(|value| gpu.upload(program.slots[0], &value.to_le_bytes()));
    let inputs = inputs.into_iter().collect::<Result<Vec<_>, _>>()?;
    let launch = |kernel: &GpuKernel, inputs: &[GpuBuffer]| {
        let outputs = kernel.outputs.iter().map(|&ty| gpu.allocate(ty)).collect::<Result<Vec<_>, _>>()?;
        gpu.launch(kernel, &Vec::from_iter(inputs), &Vec::from_iter(&outputs)).map(|()| outputs)
    };
    let results = launch(&nest.finish, &launch(&nest.start, &inputs)?[..1])?;
    let mut first = [0; 4];
    gpu.download(&results[0], &mut first).map(|()| u32::from_le_bytes(first) == 20)
}

pub(super) fn access(operand: usize, layout: Layout) -> Access {
    Access { operand, layout, lookups: Vec::new() }
}

pub(super) fn words(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word))
}
