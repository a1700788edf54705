//! Kernels with their data, and ways to run them.

#![allow(dead_code, reason = "each test file uses its own part")]

pub mod random;
pub mod reference;

use excubecl_fused_kernels::FusedPlan;
use excubecl_host::{Context, Input, Output};
use excubecl_ir::{Access, Body, DType, Fused, Instruction, Kernel, Lane, Layout, Register, Scalar, Store, Type};

/// What an output holds before a kernel runs, and must still hold wherever the kernel does not store.
pub const UNTOUCHED: u8 = 0x01;

pub struct Case {
    pub fused: Fused,
    pub inputs: Vec<Type>,
    pub outputs: Vec<Type>,
    pub data: Vec<Vec<u8>>,
}

impl Case {
    pub fn new(shape: &[usize], reduced: &[bool]) -> Case {
        let fused = Fused { shape: shape.into(), reduced: reduced.into(), instructions: vec![], stores: vec![] };
        Case { fused, inputs: vec![], outputs: vec![], data: vec![] }
    }

    pub fn push(&mut self, instruction: Instruction, lane: Lane) -> Register {
        self.fused.instructions.push((instruction, lane));
        self.fused.instructions.len() - 1
    }

    pub fn input(&mut self, dtype: DType, bytes: Vec<u8>) -> usize {
        self.inputs.push(Type::new(dtype, bytes.len() / dtype.size()));
        self.data.push(bytes);
        self.inputs.len() - 1
    }

    pub fn load(&mut self, dtype: DType, bytes: Vec<u8>, layout: Layout) -> Register {
        let operand = self.input(dtype, bytes);
        self.push(Instruction::Load(Access { operand, layout, lookups: vec![] }), dtype.lane())
    }

    pub fn store(&mut self, value: Register, dtype: DType, layout: Layout) {
        self.outputs.push(Type::new(dtype, layout.extent().unwrap().end));
        let access = Access { operand: self.outputs.len() - 1, layout, lookups: vec![] };
        self.fused.stores.push(Store { value, access });
    }

    pub fn blank_outputs(&self) -> Vec<Vec<u8>> {
        self.outputs.iter().map(|output| vec![UNTOUCHED; output.size()]).collect()
    }

    pub fn expected(&self) -> Vec<Vec<u8>> {
        let mut outputs = self.blank_outputs();
        reference::evaluate(self, &mut outputs);
        outputs
    }

    pub fn run(&self, context: &Context) -> Vec<Vec<u8>> {
        let (inputs, outputs) = (self.inputs.clone(), self.outputs.clone());
        Kernel { inputs, outputs, body: Body::Fused(self.fused.clone()) }.verify().unwrap();
        let plan = FusedPlan::new(&self.fused, &self.inputs, &self.outputs);
        // SAFETY: the kernel is valid, and the operands are made from its types.
        self.with_operands(|inputs, outputs| unsafe { plan.run(context, inputs, outputs) }.unwrap())
    }

    /// Gives what `work` leaves in the outputs.
    pub fn with_operands(&self, work: impl FnOnce(&[Input], &[Output])) -> Vec<Vec<u8>> {
        let sources: Vec<_> = self.data.iter().map(|bytes| Fenced::new(bytes)).collect();
        let mut targets: Vec<_> = self.blank_outputs().iter().map(|bytes| Fenced::new(bytes)).collect();
        let inputs: Vec<_> = sources.iter().map(|source| Input::new(source.bytes(), false)).collect();
        work(&inputs, &targets.iter_mut().map(|target| Output::new(target.bytes_mut())).collect::<Vec<_>>());
        targets.iter().map(|target| target.bytes().to_vec()).collect()
    }
}

pub fn assert_same(case: &Case, actual: &[Vec<u8>], expected: &[Vec<u8>], what: std::fmt::Arguments) {
    for (output, Type { dtype, .. }) in case.outputs.iter().copied().enumerate() {
        let elements = actual[output].chunks(dtype.size()).zip(expected[output].chunks(dtype.size()));
        for (at, (actual, expected)) in elements.enumerate().filter(|(_, (actual, expected))| actual != expected) {
            let [x, y] = [actual, expected].map(|bytes| Scalar::read(bytes, dtype).to_float(dtype.lane()));
            let is_same_float = dtype.is_float() && (x == y || (x.is_nan() && y.is_nan()));
            assert!(is_same_float, "{what}: output {output}[{at}] is {x}, not {y}, in {:?}", case.fused);
        }
    }
}

/// Bytes that end where a forbidden page begins, so that a step past them is a fault.
struct Fenced {
    mapping: memmap2::MmapMut,
    range: std::ops::Range<usize>,
}

impl Fenced {
    /// A multiple of any system's page size.
    const FENCE: usize = 1 << 16;

    fn new(bytes: &[u8]) -> Fenced {
        let end = bytes.len().next_multiple_of(Fenced::FENCE);
        let mut mapping = memmap2::MmapMut::map_anon(end + Fenced::FENCE).unwrap();
        mapping[end - bytes.len()..end].copy_from_slice(bytes);
        #[cfg(unix)]
        {
            unsafe extern "C" {
                fn mprotect(start: *mut u8, len: usize, protection: i32) -> i32;
            }
            // SAFETY: the pages are the mapping's own, and nothing is meant to touch them.
            assert_eq!(unsafe { mprotect(mapping.as_mut_ptr().add(end), Fenced::FENCE, 0) }, 0);
        }
        Fenced { mapping, range: end - bytes.len()..end }
    }

    fn bytes(&self) -> &[u8] {
        &self.mapping[self.range.clone()]
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.mapping[self.range.clone()]
    }
}

/// Every instruction set that the host has, on one thread and on several.
pub fn contexts() -> impl Iterator<Item = Context> {
    excubecl_host::levels().iter().flat_map(|&level| [1, 3].map(|threads| Context { level, threads }))
}
