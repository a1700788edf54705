//! Adds a few slices to a tensor of a narrow type. A scatter sums only in a lane's type, so just the slices that it
//! reaches are widened, summed and put back.

use excubecl_ir::{Axis, DType, Reduction, Routine, SortOutput};

use super::{Padding, Tensor};

/// Widening and narrowing this many elements takes as long as sorting one index does.
const ELEMENTS_PER_INDEX: usize = 128;
/// The same, for starting the kernels that find repeated indices.
const ELEMENTS_PER_SORT: usize = 16 << 10;
/// The same, for each element of the updates.
const ELEMENTS_PER_UPDATE: usize = 8;

impl<'b> Tensor<'b> {
    /// Whether [`Tensor::add_to_slices`] is quicker than widening it all.
    pub(super) fn has_few_sums(self, count: usize, updates: Tensor) -> bool {
        let sorting = if count > 1 { count.saturating_mul(ELEMENTS_PER_INDEX) + ELEMENTS_PER_SORT } else { 0 };
        let cost = sorting.saturating_add(updates.len() * ELEMENTS_PER_UPDATE);
        cost <= self.len() && i32::try_from(self.len()).is_ok()
    }

    /// As [`Tensor::scatter`], with `count` indices. Each element still gets its updates in order, and rounds once.
    pub(super) fn add_to_slices(
        self,
        indices: Tensor<'b>,
        updates: Tensor<'b>,
        axes: &[usize],
        count: usize,
    ) -> Tensor<'b> {
        let (lane, shape) = (self.dtype().lane().dtype(), [count, updates.len() / count]);
        let (indices, updates) = (indices.reshape(&[count, axes.len()]), updates.reshape(&shape).cast(lane));
        let old = self.gather(indices, axes).reshape(&shape).cast(lane);
        let new = match count {
            1 => old + updates,
            _ => {
                let firsts = first_occurrences(self.slice_numbers(indices, axes));
                old.scatter(firsts, updates, &[0], true).take(firsts, 0)
            }
        };
        self.scatter(indices, new.cast(self.dtype()), axes, false)
    }

    /// A number for the slice that each row of indices names, or -1 if it is out of range.
    fn slice_numbers(self, indices: Tensor<'b>, axes: &[usize]) -> Tensor<'b> {
        let (shape, count) = (self.shape(), indices.shape()[0]);
        let mut numbers = self.builder.full(0.0, DType::S32, &[count]);
        let mut is_inside = self.builder.full(1.0, DType::U8, &[count]);
        for (column, &axis) in axes.iter().enumerate() {
            let index = indices.slice_axis(1, column, 1).reshape(&[count]);
            // Read as unsigned, a negative index is too great.
            let unsigned = index.cast(if index.dtype().size() == 8 { DType::U64 } else { DType::U32 });
            is_inside = is_inside.min(unsigned.less(shape[axis] as f64));
            numbers = numbers * shape[axis] as f64 + index.cast(DType::S32);
        }
        is_inside.select(numbers, -1.0)
    }
}

/// For each number, where it first occurs.
fn first_occurrences(numbers: Tensor) -> Tensor {
    let (builder, len) = (numbers.builder, numbers.len());
    let axis = Axis { outer: 1, len, inner: 1 };
    let sort = Routine::Sort { axis, descending: false, keep: len, output: SortOutput::Both };
    let [sorted, origins] = builder.routine(sort, &[numbers], [&[len]; 2]);
    let previous = sorted.pad(0.0, &[Padding { low: 1, high: -1, interior: 0 }]);
    let starts = sorted.not_equal(previous).select(builder.iota(DType::S32, &[len], None), 0.0);
    let latest = Routine::Scan { reduction: Reduction::Max, axis, reverse: false };
    let [starts] = builder.routine(latest, &[starts], [&[len]]);
    numbers.full_like(0.0).scatter(origins, origins.take(starts, 0), &[0], false)
}
