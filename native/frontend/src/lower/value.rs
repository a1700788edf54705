//! A real tensor, or a complex one as two. Parts interleave only where data enters or leaves a graph.

use excubecl_ir::{DType, Dims, Layout, TensorType};

use super::complex::Complex;
use crate::{Builder, Tensor};

#[derive(Clone, Copy, Debug)]
pub struct Value<'b> {
    pub re: Tensor<'b>,
    pub im: Option<Tensor<'b>>,
    /// The interleaved form, if the parts came from one.
    packed: Option<Tensor<'b>>,
}

impl<'b> From<Tensor<'b>> for Value<'b> {
    fn from(re: Tensor<'b>) -> Value<'b> {
        Value { re, im: None, packed: None }
    }
}

impl<'b> From<Complex<'b>> for Value<'b> {
    fn from(Complex { re, im }: Complex<'b>) -> Value<'b> {
        Value { re, im: Some(im), packed: None }
    }
}

impl<'b> Value<'b> {
    pub fn zeros(builder: &'b Builder, ty: &TensorType) -> Value<'b> {
        Value::from(builder.full(0.0, ty.dtype, &ty.shape)).convert(ty)
    }

    /// From its stored elements, in any shape.
    pub fn unpack(stored: Tensor<'b>, ty: &TensorType) -> Value<'b> {
        if !ty.complex {
            return stored.reshape(&ty.shape).into();
        }
        let part = |offset| stored.view(Layout::from_axes([(stored.len() / 2, 2)], offset)).reshape(&ty.shape);
        Value { re: part(0), im: Some(part(1)), packed: Some(stored) }
    }

    /// Its stored elements, in any shape.
    pub fn pack(self) -> Tensor<'b> {
        match (self.packed, self.im) {
            (Some(packed), _) => packed,
            (None, Some(im)) => self.re.builder().stack(&[self.re, im], self.re.rank()),
            (None, None) => self.re,
        }
    }

    pub fn parts(self) -> impl Iterator<Item = Tensor<'b>> {
        std::iter::once(self.re).chain(self.im)
    }

    /// The inverse of [`Value::parts`].
    pub fn from_parts(parts: &mut impl Iterator<Item = Tensor<'b>>, complex: bool) -> Option<Value<'b>> {
        let re = parts.next()?;
        Some(if complex { Complex { re, im: parts.next()? }.into() } else { re.into() })
    }

    pub fn real(self) -> Option<Tensor<'b>> {
        self.im.is_none().then_some(self.re)
    }

    pub fn complex(self) -> Complex<'b> {
        Complex { re: self.re, im: self.im.unwrap_or_else(|| self.re.full_like(0.0)) }
    }

    pub fn is_complex(self) -> bool {
        self.im.is_some()
    }

    pub fn shape(self) -> Dims {
        self.re.shape()
    }

    pub fn tensor_type(self) -> TensorType {
        TensorType { complex: self.is_complex(), ..self.re.tensor_type() }
    }

    /// Applies an op that treats the two parts alike.
    pub fn map(self, op: impl Fn(Tensor<'b>) -> Tensor<'b>) -> Value<'b> {
        Value { re: op(self.re), im: self.im.map(op), packed: None }
    }

    /// As [`Value::map`], on the same part of each value.
    pub fn map_all(values: &[Value<'b>], op: impl Fn(&[Tensor<'b>]) -> Tensor<'b>) -> Value<'b> {
        let on = |part: fn(&Value<'b>) -> Tensor<'b>| op(&values.iter().map(part).collect::<Vec<_>>());
        let is_complex = values.iter().any(|value| value.is_complex());
        Value { re: on(|value| value.re), im: is_complex.then(|| on(|value| value.complex().im)), packed: None }
    }

    /// Applies a product of real tensors to the parts, with no work for a part that is not there.
    pub fn bilinear(self, other: Value<'b>, product: impl Fn(Tensor<'b>, Tensor<'b>) -> Tensor<'b>) -> Value<'b> {
        match (self.im, other.im) {
            (Some(im), Some(other_im)) => Value::from(Complex {
                re: product(self.re, other.re) - product(im, other_im),
                im: product(self.re, other_im) + product(im, other.re),
            }),
            (_, None) => self.map(|part| product(part, other.re)),
            (None, _) => other.map(|part| product(self.re, part)),
        }
    }

    pub fn conjugate(self) -> Value<'b> {
        Value { re: self.re, im: self.im.map(|im| -im), packed: None }
    }

    pub fn cast(self, dtype: DType) -> Value<'b> {
        if self.re.dtype() == dtype { self } else { self.map(|part| part.cast(dtype)) }
    }

    /// To the type's elements. A real type keeps the real part.
    pub fn convert(self, ty: &TensorType) -> Value<'b> {
        match (self.is_complex(), ty.complex) {
            (true, false) => self.re.cast(ty.dtype).into(),
            (false, true) => self.cast(ty.dtype).complex().into(),
            _ => self.cast(ty.dtype),
        }
    }

    pub fn reshape(self, shape: &[usize]) -> Value<'b> {
        Value { packed: self.packed, ..self.map(|part| part.reshape(shape)) }
    }

    pub fn broadcast(self, shape: &[usize]) -> Value<'b> {
        self.map(|part| part.broadcast(shape))
    }

    pub fn transpose(self, axes: &[usize]) -> Value<'b> {
        if axes.iter().copied().eq(0..self.re.rank()) { self } else { self.map(|part| part.transpose(axes)) }
    }

    /// A u8 that is 1 where it is not 0.
    pub fn truth(self) -> Tensor<'b> {
        self.im.into_iter().fold(self.re.not_equal(0.0), |truth, im| truth | im.not_equal(0.0))
    }

    /// A real tensor that is 0 exactly where this is.
    pub fn predicate(self) -> Tensor<'b> {
        self.real().unwrap_or_else(|| self.truth())
    }
}
