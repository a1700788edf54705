//! Every routine against a plain reference or an identity that its results must satisfy.

mod decompositions;
mod fft;
mod scan;
mod scatter;
mod sort;

use excubecl_host::fearless_simd::Level;
use excubecl_host::{Context, Input, Memory, Output, levels};
use excubecl_ir::{DType, Routine, Scalar, Type};
use excubecl_library_kernels::RoutinePlan;

/// Elements as they are stored, one to a `u64`.
#[derive(Clone, Debug, PartialEq)]
struct Data {
    dtype: DType,
    bits: Vec<u64>,
}

impl Data {
    fn floats(dtype: DType, values: impl IntoIterator<Item = f64>) -> Data {
        let encode = |value: f64| if dtype == DType::F64 { value.to_bits() } else { dtype.encode(value as f32).into() };
        Data { dtype, bits: values.into_iter().map(encode).collect() }
    }

    fn integers(dtype: DType, values: impl IntoIterator<Item = i128>) -> Data {
        let encode = |value| Scalar::from_integer(value, dtype).0 & u64::MAX >> (64 - 8 * dtype.size());
        Data { dtype, bits: values.into_iter().map(encode).collect() }
    }

    fn scalars(&self) -> impl Iterator<Item = Scalar> {
        self.bits.iter().map(|bits| Scalar::read(&bits.to_le_bytes(), self.dtype))
    }

    fn to_floats(&self) -> Vec<f64> {
        self.scalars().map(|scalar| scalar.to_float(self.dtype.lane())).collect()
    }

    fn to_integers(&self) -> Vec<i128> {
        self.scalars().map(|scalar| scalar.to_integer(self.dtype.lane())).collect()
    }

    fn memory(&self) -> Memory {
        let bytes = self.bits.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(self.dtype.size()));
        Memory::copy_of(&bytes.collect::<Vec<_>>()).unwrap()
    }

    fn read(dtype: DType, bytes: &[u8]) -> Data {
        let element = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        Data { dtype, bits: bytes.chunks(dtype.size()).map(element).collect() }
    }
}

/// Runs it on every instruction set, which must all agree to the bit.
fn run(routine: &Routine, operands: &[&Data]) -> Vec<Data> {
    let results = levels().iter().map(|&level| run_on(level, routine, operands));
    results.reduce(|a, b| agreed(a, b, routine)).expect("there is a level")
}

fn agreed(a: Vec<Data>, b: Vec<Data>, routine: &Routine) -> Vec<Data> {
    assert!(
        a.iter().zip(&b).all(|(a, b)| a == b || a.dtype.is_float() && same_floats(&a.to_floats(), &b.to_floats())),
        "{routine:?}"
    );
    a
}

/// Runs it on one thread and on several, which must agree to the bit.
fn run_on(level: Level, routine: &Routine, operands: &[&Data]) -> Vec<Data> {
    let types: Vec<_> = operands.iter().map(|data| Type::new(data.dtype, data.bits.len())).collect();
    let results = routine.results(&types).expect("the operands fit");
    let first_input = usize::from(matches!(routine, Routine::Scatter(_)));
    let plan = RoutinePlan::new(routine, &types[first_input..], &results);
    let memories: Vec<_> = operands[first_input..].iter().map(|data| data.memory()).collect();
    let inputs: Vec<_> = memories.iter().map(|bytes| Input::new(bytes, false)).collect();
    let run_in = |context: Context| -> Vec<Data> {
        let mut memories: Vec<_> = results.iter().map(|ty| Memory::copy_of(&vec![0xa5; ty.size()]).unwrap()).collect();
        if first_input == 1 {
            memories[0] = operands[0].memory();
        }
        let outputs: Vec<_> = memories.iter_mut().map(|memory| Output::new(memory)).collect();
        // SAFETY: the kernel is valid, and the operands are made from its types.
        unsafe { plan.run(&context, &inputs, &outputs) }.unwrap();
        results.iter().zip(&memories).map(|(ty, memory)| Data::read(ty.dtype, memory)).collect()
    };
    agreed(run_in(Context { level, threads: 1 }), run_in(Context { level, threads: 3 }), routine)
}

fn same_floats(a: &[f64], b: &[f64]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan())
}

/// The positions of each line along an axis.
fn lines(outer: usize, len: usize, inner: usize) -> impl Iterator<Item = Vec<usize>> {
    (0..outer * inner)
        .map(move |line| (0..len).map(|step| (line / inner * len + step) * inner + line % inner).collect())
}
