//! A tensor of a random graph, with what is known of its elements before it runs.
//!
//! Optimising may change rounding, so each value carries a bound on how far that can move it. Most values are
//! small integers held in floats, which no order of operations changes. Only those feed an op that is not
//! continuous, such as a comparison, so two right programs never take different paths.

use excubecl_frontend::Tensor;
use excubecl_ir::{Binary, DType};

#[derive(Clone, Copy)]
pub struct Value<'b> {
    pub tensor: Tensor<'b>,
    /// Of the magnitudes of its finite elements.
    pub bound: f64,
    /// Of an element's distance from the true result. If 0, each finite element is an exact integer.
    pub error: f64,
    /// Whether it may hold an infinity. Any float may hold NaN.
    pub infinite: bool,
}

/// The bound of a tamed value.
pub const SMALL: f64 = 4.0;

/// Twice the relative error of one rounding.
pub fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => f64::EPSILON,
        DType::F32 => f32::EPSILON.into(),
        DType::F16 => 1.0 / 1024.0,
        _ => 1.0 / 128.0,
    }
}

impl<'b> Value<'b> {
    pub fn exact(tensor: Tensor<'b>, bound: f64) -> Value<'b> {
        Value { tensor, bound, error: 0.0, infinite: false }
    }

    pub fn dtype(self) -> DType {
        self.tensor.dtype()
    }

    pub fn is_exact(self) -> bool {
        self.error == 0.0
    }

    /// Whether nothing can overflow, and a wrong element would stand out from the rounding.
    pub fn is_informative(self) -> bool {
        !self.dtype().is_float() || (self.bound < 3e4 && self.error < 0.05)
    }

    /// A tensor made only of this one's elements.
    pub fn moved(self, tensor: Tensor<'b>) -> Value<'b> {
        Value { tensor, ..self }
    }

    /// A tensor made only of the elements of both.
    pub fn merged(self, other: Value<'b>, tensor: Tensor<'b>) -> Value<'b> {
        let (bound, error) = (self.bound.max(other.bound), self.error.max(other.error));
        Value { tensor, bound, error, infinite: self.infinite || other.infinite }
    }

    /// Allows for rounding, unless the result is an integer that its type holds. Integers wrap.
    pub fn rounded(self) -> Value<'b> {
        match self.dtype() {
            dtype if !dtype.is_float() => Value::exact(self.tensor, f64::INFINITY),
            dtype if self.is_exact() && self.bound * epsilon(dtype) <= 1.0 => self,
            dtype => Value { error: self.error + self.bound.max(1.0) * epsilon(dtype), ..self },
        }
    }

    /// A function of it that changes by at most `slope` times as much, and is within the error allowed a GPU.
    pub fn smooth(self, tensor: Tensor<'b>, slope: f64, bound: f64) -> Value<'b> {
        let accuracy = if self.dtype() == DType::F64 { 1e-14 } else { 1e-5 };
        Value { tensor, bound, error: self.error * slope + bound * accuracy, infinite: false }.rounded()
    }

    /// The result of adding or subtracting.
    pub fn sum(self, other: Value<'b>, tensor: Tensor<'b>) -> Value<'b> {
        Value { bound: self.bound + other.bound, error: self.error + other.error, ..self.merged(other, tensor) }
            .rounded()
    }

    /// The result of adding up `terms` of its elements.
    pub fn total(self, terms: usize, tensor: Tensor<'b>) -> Value<'b> {
        let (terms, lane) = (terms as f64, tensor.dtype().lane().dtype());
        let bound = self.bound * terms;
        let order = if self.is_exact() { 0.0 } else { bound * epsilon(lane) * terms.sqrt() };
        Value { tensor, bound, error: self.error * terms + order, ..self }.rounded()
    }

    /// The result of multiplying. Near 0, rounding would decide what an infinity times an inexact value is.
    pub fn product(self, other: Value<'b>, tensor: Tensor<'b>) -> Option<Value<'b>> {
        let is_unstable = (self.infinite && !other.is_exact()) || (other.infinite && !self.is_exact());
        let error = self.error * other.bound + other.error * self.bound + self.error * other.error;
        let error = if tensor.dtype().is_float() { error } else { 0.0 };
        (!is_unstable).then(|| Value { bound: self.bound * other.bound, error, ..self.merged(other, tensor) }.rounded())
    }

    /// Within [`SMALL`], and without infinities.
    pub fn tamed(self) -> Value<'b> {
        let tensor = match self.is_exact() {
            _ if self.bound <= SMALL && !self.infinite => return self,
            true if !self.infinite => self.tensor.binary(Binary::Remainder, SMALL + 1.0),
            _ => self.tensor.max(-SMALL).min(SMALL),
        };
        Value { tensor, bound: SMALL, infinite: false, ..self }
    }

    pub fn cast(self, dtype: DType) -> Option<Value<'b>> {
        match (self.dtype().is_float(), dtype.is_float()) {
            _ if self.dtype() == dtype => Some(self),
            (_, false) => self.is_exact().then(|| self.moved(self.tensor.cast(dtype)).rounded()),
            (false, true) => Some(self.tamed()).map(|small| small.moved(small.tensor.cast(dtype))),
            (true, true) => Some(self.moved(self.tensor.cast(dtype)).rounded()),
        }
    }

    /// Its elements, repeated or cut short to fill `shape`.
    pub fn resized(self, shape: &[usize]) -> Value<'b> {
        let (len, wanted) = (self.tensor.len(), shape.iter().product::<usize>());
        let repeats = wanted.div_ceil(len);
        let flat = self.tensor.reshape(&[len]).broadcast(&[repeats, len]).reshape(&[repeats * len]);
        self.moved(flat.slice_axis(0, 0, wanted).reshape(shape))
    }
}
