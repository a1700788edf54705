//! Compiles a graph, and runs each of its kernels on both devices from the same operands.

use std::sync::LazyLock;

use excubecl_compiler::{Options, compile};
use excubecl_cpu::{Context, Input, Memory, Output, Prepared};
use excubecl_frontend::{Builder, Tensor};
use excubecl_gpu::{Gpu, GpuBuffer, Limits, adapter_count};
use excubecl_ir::{DType, Kernel, Lane, Precision, Program, Scalar, Step, Target, Type};
use fastrand::Rng;

use crate::stored::edited;
use crate::{adapter, strict};

/// So tight that small tensors are split, packed and dispatched in two dimensions.
pub const TIGHT: Limits = Limits { buffer_bytes: 1 << 14, bindings: 6, workgroups: 11, ..Limits::PORTABLE };

static DEVICES: LazyLock<Vec<Gpu>> =
    LazyLock::new(|| [Limits::PORTABLE, Limits::WIDEST, TIGHT].into_iter().filter_map(open).collect());

/// `None`, with a notice, on a machine that has no adapter at all.
pub fn open(limits: Limits) -> Option<Gpu> {
    adapter::is_present(adapter_count()).then(|| Gpu::open(0, limits).unwrap())
}

fn devices() -> &'static [Gpu] {
    if adapter::is_present(adapter_count()) { &DEVICES } else { &[] }
}

#[derive(Clone, Copy)]
pub enum Tolerance {
    /// The same bits, but for a NaN's.
    Exact,
    /// That of functions: 1e-5 relative, or this much absolute.
    Function(f64),
    /// That of sums: 1e-5 of the greatest result.
    Sum,
}

pub struct Check {
    pub name: String,
    pub devices: Vec<&'static Gpu>,
    pub tolerance: Tolerance,
    /// The first parameters' elements. The others are random.
    pub arguments: Vec<Vec<Scalar>>,
    /// The device's own if `None`.
    pub target: Option<Target>,
    /// What the GPU is allowed. The CPU is always exact.
    pub precision: Precision,
    /// Changes each shader, as another driver's compiler might.
    pub edit: Option<fn(&str) -> String>,
}

impl Check {
    /// With portable limits and the adapter's own.
    pub fn new(name: impl ToString, tolerance: Tolerance) -> Check {
        let devices = devices().iter().take(2).collect();
        Check {
            name: name.to_string(),
            devices,
            tolerance,
            arguments: Vec::new(),
            target: None,
            precision: Precision::Exact,
            edit: None,
        }
    }

    /// For shaders that are the same under all limits.
    pub fn portable(self) -> Check {
        Check { devices: devices().iter().take(1).collect(), ..self }
    }

    pub fn tight(self) -> Check {
        Check { devices: devices().iter().skip(2).collect(), target: Some(Target::CPU), ..self }
    }

    pub fn with(self, arguments: Vec<Vec<Scalar>>) -> Check {
        Check { arguments, ..self }
    }

    /// Gives the kernels that ran last, or with no adapter those that would have.
    pub fn run(&self, build: impl for<'b> Fn(&'b Builder) -> Vec<Tensor<'b>>) -> Vec<Kernel> {
        let mut kernels = None;
        for gpu in &self.devices {
            let program = program(&build, self.target.unwrap_or(gpu.target()));
            self.run_program(gpu, &program);
            kernels = Some(program.kernels);
        }
        kernels.unwrap_or_else(|| program(&build, self.target.unwrap_or(Limits::PORTABLE.target())).kernels)
    }

    fn run_program(&self, gpu: &Gpu, program: &Program) {
        let mut rng = Rng::with_seed(7);
        let mut slots: Vec<Option<Vec<u8>>> = vec![None; program.slots.len()];
        for (at, &slot) in program.parameters.iter().enumerate() {
            let ty = program.slots[slot];
            slots[slot] =
                Some(self.arguments.get(at).map_or_else(|| random(&mut rng, ty), |given| stored(given, ty.dtype)));
        }
        for step in &program.steps {
            match step {
                Step::Literal { literal, to } => slots[*to] = Some(program.literals[*literal].bytes.to_vec()),
                Step::Release(released) => released.iter().for_each(|&slot| slots[slot] = None),
                Step::Assign(moves) => {
                    let take = |slot: &mut Option<Vec<u8>>, keep| if keep { slot.clone() } else { slot.take() };
                    let values: Vec<_> = moves.iter().map(|step| take(&mut slots[step.from], step.keep)).collect();
                    moves.iter().zip(values).for_each(|(step, value)| slots[step.to] = value);
                }
                Step::Launch { kernel, inputs, outputs } => {
                    let inputs: Vec<_> = inputs.iter().map(|&slot| slots[slot].clone().unwrap()).collect();
                    // What a kernel does not write must stay as it was.
                    let fill =
                        |&slot: &usize| slots[slot].take().unwrap_or_else(|| random(&mut rng, program.slots[slot]));
                    let before: Vec<_> = outputs.iter().map(fill).collect();
                    let after = self.run_kernel(gpu, &program.kernels[*kernel], &inputs, &before);
                    outputs.iter().zip(after).for_each(|(&slot, bytes)| slots[slot] = Some(bytes));
                }
                _ => panic!("{}: a test of kernels has control flow", self.name),
            }
        }
    }

    fn run_kernel(&self, gpu: &Gpu, kernel: &Kernel, inputs: &[Vec<u8>], outputs: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let context = format!("{} with {:?}", self.name, gpu.limits());
        let prepared = gpu.prepare(kernel, self.precision).unwrap_or_else(|reason| panic!("{context}: {reason}"));
        let prepared = self.edit.map(|edit| edited(&prepared, &edit)).unwrap_or(prepared);
        let (sources, results) = (upload(gpu, &kernel.inputs, inputs), upload(gpu, &kernel.outputs, outputs));
        let (read, written) = (Vec::from_iter(&sources), Vec::from_iter(&results));
        if strict::is_wanted() {
            assert!(strict::launch(gpu, &prepared, &read, &written), "{context}: an index is out of bounds");
        } else {
            gpu.launch(&prepared, &read, &written).unwrap_or_else(|error| panic!("{context}: {error}"));
        }
        let expected = on_cpu(kernel, inputs, outputs);
        for (output, (result, expected)) in results.iter().zip(&expected).enumerate() {
            let dtype = result.ty().dtype;
            let (actual, expected) = (elements(&download(gpu, result), dtype), elements(expected, dtype));
            let wrong = mismatches(&actual, &expected, dtype, self.tolerance);
            let describe = |&at: &usize| {
                let operands = kernel.inputs.iter().zip(inputs).filter(|(ty, _)| ty.len == actual.len());
                let operands: Vec<_> =
                    operands.map(|(ty, bytes)| show(elements(bytes, ty.dtype)[at], ty.dtype)).collect();
                format!("[{at}] of {operands:?} is {}, not {}", show(actual[at], dtype), show(expected[at], dtype))
            };
            let examples: Vec<_> = wrong.iter().take(4).map(describe).collect();
            assert!(wrong.is_empty(), "{context}: {} wrong in output {output}: {examples:#?}", wrong.len());
        }
        expected
    }
}

pub fn program(build: impl for<'b> Fn(&'b Builder) -> Vec<Tensor<'b>>, target: Target) -> Program {
    let builder = Builder::new();
    let function = builder.finish(&build(&builder)).unwrap();
    compile(&function.graph, Options::new(target)).program
}

pub fn upload(gpu: &Gpu, types: &[Type], values: &[Vec<u8>]) -> Vec<GpuBuffer> {
    types.iter().zip(values).map(|(&ty, bytes)| gpu.upload(ty, bytes).unwrap()).collect()
}

pub fn download(gpu: &Gpu, buffer: &GpuBuffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.ty().size()];
    gpu.download(buffer, &mut bytes).unwrap();
    bytes
}

fn on_cpu(kernel: &Kernel, inputs: &[Vec<u8>], outputs: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let [inputs, mut outputs] =
        [inputs, outputs].map(|values| values.iter().map(|bytes| Memory::copy_of(bytes).unwrap()).collect::<Vec<_>>());
    let sources: Vec<_> = inputs.iter().map(|bytes| Input::new(bytes, false)).collect();
    let results: Vec<_> = outputs.iter_mut().map(|bytes| Output::new(bytes)).collect();
    Prepared::new(kernel.verified().unwrap(), Precision::Exact).run(&Context::serial(), &sources, &results).unwrap();
    outputs.iter().map(|bytes| bytes.to_vec()).collect()
}

fn mismatches(actual: &[Scalar], expected: &[Scalar], dtype: DType, tolerance: Tolerance) -> Vec<usize> {
    let number = |scalar: Scalar| scalar.to_float(dtype.lane());
    let greatest =
        expected.iter().map(|&scalar| number(scalar).abs()).filter(|size| size.is_finite()).fold(0.0, f64::max);
    // A result that lands near a tie may round to either neighbour.
    let relative =
        if dtype.is_narrow() { 1.0 / f64::from(dtype.encode(2.0).wrapping_sub(dtype.encode(1.0))) } else { 1e-5 };
    let agree = |actual: Scalar, expected: Scalar| {
        let (a, e) = (number(actual), number(expected));
        // A GPU may flush subnormals, or round them otherwise.
        let is_subnormal = dtype.lane() == Lane::F32 && e != 0.0 && a.abs().max(e.abs()) <= f32::MIN_POSITIVE.into();
        let allowed = match tolerance {
            Tolerance::Exact => -1.0,
            Tolerance::Function(absolute) => (relative * e.abs()).max(absolute),
            Tolerance::Sum => (relative * e.abs()).max(1e-5 * greatest),
        };
        actual == expected
            || dtype.is_float()
                && (a.is_nan() && e.is_nan() || is_subnormal || e.is_finite() && (a - e).abs() < allowed)
    };
    (0..actual.len()).filter(|&at| !agree(actual[at], expected[at])).collect()
}

fn show(scalar: Scalar, dtype: DType) -> String {
    if dtype.is_float() {
        format!("{:e}", scalar.to_float(dtype.lane()))
    } else {
        scalar.to_integer(dtype.lane()).to_string()
    }
}

fn elements(bytes: &[u8], dtype: DType) -> Vec<Scalar> {
    bytes.chunks(dtype.size()).map(|element| Scalar::read(element, dtype)).collect()
}

pub fn stored(elements: &[Scalar], dtype: DType) -> Vec<u8> {
    let bits =
        |&Scalar(bits)| if dtype.lane() == Lane::F32 { dtype.encode(f32::from_bits(bits as u32)).into() } else { bits };
    elements.iter().flat_map(|element| u64::to_le_bytes(bits(element)).into_iter().take(dtype.size())).collect()
}

/// Floats from -1 to 1, and integers that are mostly fit to be indices.
pub fn random(rng: &mut Rng, Type { dtype, len }: Type) -> Vec<u8> {
    let element = |_| match dtype.is_float() {
        true => Scalar::from_float(rng.f64() * 2.0 - 1.0, dtype),
        false => Scalar::from_integer(rng.i128(-3..40), dtype),
    };
    stored(&(0..len).map(element).collect::<Vec<_>>(), dtype)
}

pub fn floats(values: impl IntoIterator<Item = f32>) -> Vec<Scalar> {
    values.into_iter().map(|value| Scalar(value.to_bits().into())).collect()
}
