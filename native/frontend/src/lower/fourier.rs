//! Fourier transforms along any axis, of a signal cut or padded with zeros to any length.

use excubecl_ir::{Dims, Routine, TensorType};

use super::value::Value;
use crate::Padding;

pub fn complex<'b>(a: Value<'b>, axis: usize, inverse: bool, ty: &TensorType) -> Option<Value<'b>> {
    let len = *ty.shape.get(axis)?;
    along(a.convert(ty), axis, len, ty, |rows| Routine::Fft { rows, len, inverse })
}

pub fn real<'b>(a: Value<'b>, axis: usize, len: usize, inverse: bool, ty: &TensorType) -> Option<Value<'b>> {
    let ty = TensorType { dtype: ty.dtype.lane().dtype(), ..ty.clone() };
    let a = a.convert(&TensorType { complex: inverse, ..ty.clone() });
    along(a, axis, if inverse { len / 2 + 1 } else { len }, &ty, |rows| Routine::RealFft { rows, len, inverse })
}

/// Runs a routine on the lines of `axis`, each fitted to `len` elements.
fn along<'b>(
    a: Value<'b>,
    axis: usize,
    len: usize,
    ty: &TensorType,
    routine: impl Fn(usize) -> Routine,
) -> Option<Value<'b>> {
    let (shape, rank) = (a.shape(), ty.shape.len());
    (shape.len() == rank && axis < rank).then_some(())?;
    let mut padding = vec![Padding::default(); rank];
    padding[axis].high = isize::try_from(len).ok()? - shape[axis] as isize;
    let fitted = if len == shape[axis] { a } else { a.map(|part| part.pad(0.0, &padding)) };

    let to_last: Dims = (0..rank).filter(|&other| other != axis).chain([axis]).collect();
    let from_last: Dims = (0..axis).chain([rank - 1]).chain(axis..rank - 1).collect();
    let lines = TensorType { shape: to_last.iter().map(|&axis| ty.shape[axis]).collect(), ..ty.clone() };
    let routine = routine(lines.shape[..rank - 1].iter().product());
    let [stored] = a.re.builder().routine(routine, &[fitted.transpose(&to_last).pack()], [&[lines.flat().len]]);
    Some(Value::unpack(stored, &lines).transpose(&from_last))
}
