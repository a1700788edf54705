//! Builds a valid function and its arguments from a seed, one random op at a time.

use std::cell::{Cell, RefCell};
use std::ops::RangeInclusive;

use excubecl_frontend::{Builder, Tensor};
use excubecl_ir::{DType, Dims, Function, Quantized, Scalar};
use fastrand::Rng;

use crate::bitwise::EVERY_FLOAT;
use crate::value::{SMALL, Value};

/// Around the widths of vectors and tiles.
const SIZES: [usize; 14] = [1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 12, 16, 17];
const LARGE_SIZES: [usize; 7] = [31, 32, 64, 65, 100, 129, 300];

pub const FLOATS: [DType; 8] = {
    use DType::*;
    [F32, F32, F32, F32, F32, F64, BF16, F16]
};
pub const INTEGERS: [DType; 11] = {
    use DType::*;
    [S32, S32, U32, U8, U8, S64, U64, S8, S16, U16, U4]
};

/// What a graph is made of.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Every op, with a bound on how far rounding may move each result.
    Any,
    /// Only the ops whose bits compiling must keep, on inexact values.
    Bitwise,
}

pub struct Case {
    pub kind: Kind,
    pub function: Function,
    pub arguments: Vec<Vec<u8>>,
    /// For each result, how far two right programs may differ.
    pub tolerances: Vec<f64>,
}

pub struct Generator<'b> {
    pub builder: &'b Builder,
    pub kind: Kind,
    pub random: RefCell<Rng>,
    /// The values in scope, oldest first.
    pub values: RefCell<Vec<Value<'b>>>,
    arguments: RefCell<Vec<Vec<u8>>>,
    pub depth: Cell<usize>,
    pub callbacks: Cell<usize>,
    /// The most elements of a value.
    pub max_len: usize,
}

/// With fewer `steps`, a seed gives the beginning of the same graph.
pub fn generate(kind: Kind, seed: u64, steps: usize) -> Case {
    let builder = Builder::new();
    let mut random = Rng::with_seed(seed);
    // One graph in eight is large enough for threads, and a few pass the compiler's highest thresholds.
    let max_len = match random.u8(..8) {
        0 if kind == Kind::Bitwise && random.u8(..4) == 0 => 300_000,
        0 => 150_000,
        _ => 2_000,
    };
    let (values, arguments, depth, callbacks) = Default::default();
    let generator =
        Generator { builder: &builder, kind, random: random.into(), values, arguments, depth, callbacks, max_len };
    let first = generator.source(generator.dtype(), &generator.shape());
    generator.values.borrow_mut().push(first);
    generator.grow(steps);

    let mut results: Vec<_> = generator.values.borrow().iter().copied().filter(|_| generator.one_in(5)).collect();
    results.extend(generator.values.borrow().last());
    let tensors: Vec<_> = results.iter().map(|result| result.tensor).collect();
    Case {
        kind,
        function: builder.finish(&tensors).unwrap_or_else(|error| panic!("seed {seed} builds no graph: {error}")),
        arguments: generator.arguments.take(),
        tolerances: results.iter().map(|result| 2.0 * result.error).collect(),
    }
}

impl<'b> Generator<'b> {
    /// An op that turns out not to suit its operands leaves dead nodes, which the compiler must cope with too.
    pub fn grow(&self, steps: usize) {
        for _ in 0..steps {
            let is_useful = |value: &Value| value.is_informative() && (1..=self.max_len).contains(&value.tensor.len());
            let made = (0..10).find_map(|_| self.any_op(self.recent()).filter(is_useful));
            self.values.borrow_mut().extend(made);
        }
    }

    fn any_op(&self, x: Value<'b>) -> Option<Value<'b>> {
        match self.kind {
            Kind::Any => self.op(x),
            Kind::Bitwise => self.bitwise_op(x),
        }
    }

    pub fn between(&self, range: RangeInclusive<usize>) -> usize {
        self.random.borrow_mut().usize(range)
    }

    pub fn below(&self, count: usize) -> usize {
        self.between(0..=count - 1)
    }

    pub fn one_in(&self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn permutation(&self, rank: usize) -> Dims {
        let mut axes: Dims = (0..rank).collect();
        self.random.borrow_mut().shuffle(&mut axes);
        axes
    }

    pub fn some_axes(&self, rank: usize) -> Dims {
        (0..rank).filter(|_| self.one_in(2)).collect()
    }

    pub fn dtype(&self) -> DType {
        match self.kind {
            Kind::Bitwise if !self.one_in(10) => self.pick(&EVERY_FLOAT),
            Kind::Any if !self.one_in(4) => self.pick(&FLOATS),
            _ => self.pick(&INTEGERS),
        }
    }

    pub fn size(&self) -> usize {
        if self.one_in(if self.max_len > 10_000 { 2 } else { 12 }) {
            self.pick(&LARGE_SIZES)
        } else {
            self.pick(&SIZES)
        }
    }

    pub fn shape(&self) -> Dims {
        if self.kind == Kind::Bitwise && self.one_in(2) {
            return self.shape_at_threshold();
        }
        let shapes =
            std::iter::repeat_with(|| (0..self.pick(&[0, 1, 2, 2, 2, 3, 3, 4])).map(|_| self.size()).collect());
        shapes.into_iter().find(|shape: &Dims| self.fits(shape)).expect("it goes on until one fits")
    }

    pub fn fits(&self, shape: &[usize]) -> bool {
        shape.iter().product::<usize>() <= self.max_len
    }

    /// Mostly the newest, so that chains form, and sometimes any, so that values are shared.
    pub fn recent(&self) -> Value<'b> {
        let values = self.values.borrow();
        let reach = self.pick(&[1, 1, 1, 3, values.len()]).min(values.len());
        self.pick(&values[values.len() - reach..])
    }

    /// A value of exactly this type and shape, old or new.
    pub fn like(&self, dtype: DType, shape: &[usize]) -> Value<'b> {
        let is_alike = |value: &&Value| value.dtype() == dtype && value.tensor.shape()[..] == *shape;
        let alike: Vec<_> = self.values.borrow().iter().filter(is_alike).copied().collect();
        let old = match self.below(5) {
            0..3 if !alike.is_empty() => Some(self.pick(&alike)),
            3 => self.recent().resized(shape).cast(dtype),
            _ => None,
        };
        old.unwrap_or_else(|| self.source(dtype, shape))
    }

    /// A value of this type that broadcasts to the shape.
    pub fn partner(&self, dtype: DType, shape: &[usize]) -> Value<'b> {
        match self.below(4) {
            0 => self.source(dtype, &[]),
            1 => self.like(dtype, &shape.iter().map(|&size| self.pick(&[1, size])).collect::<Dims>()),
            _ => self.like(dtype, shape),
        }
    }

    /// Integers around `0..size`, some of them outside.
    pub fn indices(&self, shape: &[usize], size: usize) -> Tensor<'b> {
        let dtype = self.pick(&[DType::S32, DType::S32, DType::S64, DType::U32, DType::U8]);
        let index = || Scalar::from_integer(self.between(0..=size + 1) as i128 - 1, dtype);
        match self.below(5) {
            0 => self.builder.constant(index(), dtype, shape),
            1 => self.like(dtype, shape).tamed().tensor,
            _ => self.data(dtype, shape, index),
        }
    }

    /// A new constant, iota, literal or parameter.
    pub fn source(&self, dtype: DType, shape: &[usize]) -> Value<'b> {
        if self.kind == Kind::Bitwise && dtype.is_float() && !self.one_in(8) {
            return self.inexact(dtype, shape);
        }
        let least = if dtype.is_float() || dtype.is_signed_integer() { -SMALL } else { 0.0 };
        let small = || Scalar::from_float(least + self.between(0..=(SMALL - least) as usize) as f64, dtype);
        let special = || Scalar::from_float(self.pick(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0]), dtype);
        let (len, small_value) = (shape.iter().product::<usize>(), |tensor| Value::exact(tensor, SMALL));
        match (self.below(12), dtype.is_float()) {
            (0, _) => small_value(self.builder.constant(small(), dtype, shape)),
            (1, _) => small_value(self.builder.full(self.pick(&[0.0, 1.0, 2.0]), dtype, shape)),
            (2, _) if !shape.is_empty() => {
                let axis = self.below(shape.len());
                Value::exact(self.builder.iota(dtype, shape, Some(axis)), shape[axis] as f64).rounded()
            }
            (3, true) => {
                let element = || if self.one_in(len / 2 + 2) { special() } else { small() };
                Value { infinite: true, ..small_value(self.data(dtype, shape, element)) }
            }
            (4, true) => {
                let fraction = || Scalar::from_float(2.0 * self.random.borrow_mut().f64() - 1.0, dtype);
                Value { error: f64::MIN_POSITIVE, ..Value::exact(self.data(dtype, shape, fraction), 1.0) }
            }
            (5, true) if len > 1 && dtype != DType::F64 && dtype.bits() > 8 => self.quantized(dtype, shape),
            (3..7, false) => {
                let any = || Scalar::from_integer(self.random.borrow_mut().i64(..).into(), dtype);
                Value::exact(self.data(dtype, shape, any), f64::INFINITY)
            }
            _ => small_value(self.data(dtype, shape, small)),
        }
    }

    /// A parameter of codes near zero with scales of ±1, cut into a matrix at any axis.
    fn quantized(&self, dtype: DType, shape: &[usize]) -> Value<'b> {
        let (before, after) = shape.split_at(self.pick(&[1, shape.len() - 1]));
        let (mut sizes, is_depth_last) = ([before, after].map(|axes| axes.iter().product()), self.one_in(2));
        sizes.rotate_left(usize::from(!is_depth_last));
        let matrix = Quantized { bits: self.pick(&[4, 8]), lines: sizes[0], depth: sizes[1], is_depth_last, dtype };
        let word = |at: usize| match (at % Quantized::group_words(matrix.bits), self.random.borrow_mut().u32(..)) {
            (..Quantized::PANEL_LINES, bits) => bits & 0x8000_8000 | 0x3f80_3f80,
            (_, bits) if matrix.bits == 8 => (bits & 0x0f0f_0f0f) + 0x7878_7878,
            (_, bits) => (bits & 0x3333_3333) + 0x6666_6666,
        };
        self.arguments.borrow_mut().push((0..matrix.stored().len).map(word).flat_map(u32::to_le_bytes).collect());
        Value::exact(self.builder.quantized_parameter(matrix).reshape(shape), 14.0)
    }

    /// A parameter with its argument, or sometimes a literal.
    pub fn data(&self, dtype: DType, shape: &[usize], element: impl Fn() -> Scalar) -> Tensor<'b> {
        let stored = |Scalar(bits)| match dtype {
            _ if dtype.is_narrow_float() => dtype.encode(f32::from_bits(bits as u32)).into(),
            _ => bits,
        };
        let mut bytes = vec![];
        for _ in 0..shape.iter().product() {
            bytes.extend(&u64::to_le_bytes(stored(element()))[..dtype.size()]);
        }
        if self.one_in(8) {
            return self.builder.literal(bytes, dtype, shape);
        }
        self.arguments.borrow_mut().push(bytes);
        self.builder.parameter(dtype, shape)
    }
}
