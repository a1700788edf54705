//! Ops with an algorithm of their own. They take and give dense values, and nothing fuses into them.

use serde::{Deserialize, Serialize};

use crate::{DType, DynamicAxis, Layout, Quantized, Reduction, Type};

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Routine {
    /// Operands: target, indices, updates. The result is the updated target, and a kernel gets it as its
    /// output, already filled, with only the other two as inputs.
    Scatter(Scatter),
    /// Inclusive. The operand's type is a lane's.
    Scan { reduction: Reduction, axis: Axis, reverse: bool },
    /// Stable in both directions, with NaN greatest and the zeros equal. Gives the first `keep` of each line.
    Sort { axis: Axis, descending: bool, keep: usize, output: SortOutput },
    /// Transforms `rows` rows of `len` interleaved complex f32 or f64. The inverse divides by `len`.
    Fft { rows: usize, len: usize, inverse: bool },
    /// On f32 or f64, with Nx's conventions.
    Decompose(Decomposition, Matrices),
    /// As `Fft`, from `len` reals to the first `len / 2 + 1` complex terms, or back. The inverse ignores
    /// the imaginary parts that a real signal's transform cannot have.
    RealFft { rows: usize, len: usize, inverse: bool },
    /// Gives the words that come nearest to the operand, whose elements must be finite for that to mean anything.
    Quantize(Quantized),
}

/// The middle axis of a dense `[outer, len, inner]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Axis {
    pub outer: usize,
    pub len: usize,
    pub inner: usize,
}

/// Writes `count` slices. Indices are `[count, axes]`, of any integer type, and updates `[count, slice..]`.
///
/// A slice with an index outside its axis is skipped. On the CPU they take effect in order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Scatter {
    pub count: usize,
    pub axes: Vec<DynamicAxis>,
    /// Where a slice lies in the target when all its indices are 0.
    pub slice: Layout,
    /// Adds instead of replacing. The target's type is then a lane's.
    pub add: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum SortOutput {
    Values,
    /// As s32.
    Indices,
    /// Values, then indices.
    Both,
}

/// A dense `[batch, rows, columns]`, with a last axis of 2 if complex.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Matrices {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub complex: bool,
}

/// Results are complex if the operand is, unless noted. `k` is the lesser of `rows` and `columns`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Decomposition {
    /// Q and R, with an inner size of `rows` if `full`, else `k`.
    Qr {
        full: bool,
    },
    /// P (real), L and U, with `a = P L U`.
    Lu,
    /// The lower factor.
    Cholesky,
    /// Eigenvalues (real) by falling magnitude, and eigenvectors as columns.
    Eigh,
    /// U, the `k` singular values (real), and Vᴴ.
    Svd {
        full: bool,
    },
    Determinant,
    /// Solves `a x = b`. The second operand and the result are `[batch, rows, width]`.
    Solve {
        width: usize,
    },
    /// As `Solve`, reading only one triangle.
    TriangularSolve {
        width: usize,
        lower: bool,
    },
}

fn product(sizes: &[usize]) -> Option<usize> {
    sizes.iter().try_fold(1usize, |len, &size| len.checked_mul(size)).filter(|&len| len > 0)
}

impl Routine {
    /// The types of its results, or `None` if the operands do not fit.
    pub fn results(&self, operands: &[Type]) -> Option<Vec<Type>> {
        let dtype = operands.first()?.dtype;
        let lens: Vec<_> = operands.iter().map(|operand| operand.len).collect();
        let is_wide_float = matches!(dtype, DType::F32 | DType::F64);
        match *self {
            Routine::Scatter(Scatter { count, ref axes, ref slice, add }) => {
                let &[target, indices, updates] = operands else { return None };
                let fits = slice.shape.len() == slice.strides.len()
                    && slice.with_dynamic(axes.iter().copied()).extent()?.end <= target.len
                    && slice.is_injective()
                    && !indices.dtype.is_float()
                    && indices.len == product(&[count, axes.len()])?
                    && updates == Type::new(dtype, product(&[count, slice.len()])?)
                    && !(add && dtype.is_narrow());
                fits.then(|| vec![target])
            }
            Routine::Scan { axis, .. } => {
                (lens == [product(&[axis.outer, axis.len, axis.inner])?] && !dtype.is_narrow()).then(|| operands.into())
            }
            Routine::Sort { axis, keep, output, .. } => {
                let len = product(&[axis.outer, keep, axis.inner])?;
                let fits = lens == [product(&[axis.outer, axis.len, axis.inner])?]
                    && keep <= axis.len
                    && i32::try_from(axis.len).is_ok();
                let (values, indices) = (Type::new(dtype, len), Type::new(DType::S32, len));
                fits.then(|| match output {
                    SortOutput::Values => vec![values],
                    SortOutput::Indices => vec![indices],
                    SortOutput::Both => vec![values, indices],
                })
            }
            Routine::Fft { rows, len, .. } => {
                (is_wide_float && lens == [product(&[rows, len, 2])?]).then(|| operands.into())
            }
            Routine::RealFft { rows, len, inverse } => {
                let (signal, spectrum) = (product(&[rows, len])?, product(&[rows, len / 2 + 1, 2])?);
                let (from, to) = if inverse { (spectrum, signal) } else { (signal, spectrum) };
                (is_wide_float && lens == [from]).then(|| vec![Type::new(dtype, to)])
            }
            Routine::Quantize(matrix) => {
                (matrix.is_valid() && operands == [matrix.decoded()]).then(|| vec![matrix.stored()])
            }
            Routine::Decompose(decomposition, matrices) => {
                let (expected, results) = decomposition.lens(matrices)?;
                let fits = is_wide_float && lens == expected && operands.iter().all(|ty| ty.dtype == dtype);
                fits.then(|| results.into_iter().map(|len| Type::new(dtype, len)).collect())
            }
        }
    }
}

impl Decomposition {
    /// The lengths of its operands and of its results.
    fn lens(self, Matrices { batch, rows, columns, complex }: Matrices) -> Option<(Vec<usize>, Vec<usize>)> {
        let real = |rows, columns| product(&[batch, rows, columns]);
        let matrix = |rows, columns| product(&[batch, rows, columns, 1 + usize::from(complex)]);
        let (a, k) = (matrix(rows, columns)?, rows.min(columns));
        let or_k = |full, size| if full { size } else { k };
        let results = match self {
            Decomposition::Qr { full } => vec![matrix(rows, or_k(full, rows))?, matrix(or_k(full, rows), columns)?],
            Decomposition::Svd { full } => {
                vec![matrix(rows, or_k(full, rows))?, real(k, 1)?, matrix(or_k(full, columns), columns)?]
            }
            _ if rows != columns => return None,
            Decomposition::Lu => vec![real(k, k)?, a, a],
            Decomposition::Cholesky => vec![a],
            Decomposition::Eigh => vec![real(k, 1)?, a],
            Decomposition::Determinant => vec![matrix(1, 1)?],
            Decomposition::Solve { width } | Decomposition::TriangularSolve { width, .. } => {
                let b = matrix(rows, width)?;
                return Some((vec![a, b], vec![b]));
            }
        };
        Some((vec![a], results))
    }
}
