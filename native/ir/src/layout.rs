//! Affine index maps: the one form of transposing, broadcasting, slicing, reversing and windowing.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

pub type Dims = SmallVec<[usize; 4]>;
pub type Strides = SmallVec<[isize; 4]>;

/// For each axis of a layout, the sizes that it is to be split into, outermost first.
pub type Splits = SmallVec<[Dims; 4]>;

/// Maps each index of `shape`, in row-major order, to the position `offset + index · strides`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Layout {
    pub shape: Dims,
    pub strides: Strides,
    pub offset: usize,
}

/// An axis whose index is known only at run time, and lies in `0..=limit`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DynamicAxis {
    pub stride: usize,
    pub limit: usize,
}

impl Layout {
    pub fn contiguous(shape: &[usize]) -> Layout {
        let mut strides: Strides = smallvec![0; shape.len()];
        let mut stride = 1isize;
        for axis in (0..shape.len()).rev() {
            strides[axis] = stride;
            stride = stride.saturating_mul(shape[axis] as isize);
        }
        Layout { shape: shape.into(), strides, offset: 0 }
    }

    /// Every index maps to `offset`.
    pub fn uniform(shape: &[usize], offset: usize) -> Layout {
        Layout { shape: shape.into(), strides: smallvec![0; shape.len()], offset }
    }

    /// Maps each index of `shape` to its place in the result of reducing the given axes.
    pub fn reducing(shape: &[usize], is_reduced: impl Fn(usize) -> bool) -> Layout {
        let kept: Dims = (0..shape.len()).map(|axis| if is_reduced(axis) { 1 } else { shape[axis] }).collect();
        let mut layout = Layout { shape: shape.into(), ..Layout::contiguous(&kept) };
        (0..shape.len()).filter(|&axis| is_reduced(axis)).for_each(|axis| layout.strides[axis] = 0);
        layout
    }

    pub fn from_axes(axes: impl IntoIterator<Item = (usize, isize)>, offset: usize) -> Layout {
        let (shape, strides) = axes.into_iter().unzip();
        Layout { shape, strides, offset }
    }

    /// The size and stride of each axis.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + Clone + '_ {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// How many indices it maps.
    pub fn len(&self) -> usize {
        self.shape.iter().fold(1, |len, &size| len.saturating_mul(size))
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many indices it maps, leaving out the axes that only repeat.
    pub fn distinct_len(&self) -> usize {
        self.axes().filter(|&(_, stride)| stride != 0).fold(1, |len, (size, _)| len.saturating_mul(size))
    }

    /// The position of the index that comes `flat`th in row-major order.
    #[inline]
    pub fn position(&self, mut flat: usize) -> usize {
        let mut position = self.offset as isize;
        for (size, stride) in self.axes().rev() {
            position += (flat % size) as isize * stride;
            flat /= size;
        }
        position as usize
    }

    /// The positions reached, or `None` if one is negative or overflows.
    pub fn extent(&self) -> Option<Range<usize>> {
        let start = isize::try_from(self.offset).ok()?;
        let (mut low, mut high) = (start, start);
        for (size, stride) in self.axes() {
            let reach = isize::try_from(size.checked_sub(1)?).ok()?.checked_mul(stride)?;
            let bound = if reach < 0 { &mut low } else { &mut high };
            *bound = bound.checked_add(reach)?;
        }
        Some(usize::try_from(low).ok()?..high as usize + 1)
    }

    /// The given axes, in the given order, with the same offset.
    pub fn select(&self, axes: impl IntoIterator<Item = usize>) -> Layout {
        Layout::from_axes(axes.into_iter().map(|axis| (self.shape[axis], self.strides[axis])), self.offset)
    }

    /// `count` elements of `axis`, every `step` from `start`. They must exist.
    pub fn narrowed(mut self, axis: usize, start: usize, count: usize, step: usize) -> Layout {
        self.offset += start * self.strides[axis] as usize;
        self.strides[axis] *= if count > 1 { step as isize } else { 1 };
        self.shape[axis] = count;
        self
    }

    /// The same map with as few axes as possible. Equal maps have equal coalesced forms.
    pub fn coalesced(&self) -> Layout {
        let mut layout = self.clone();
        coalesce_together(&mut [&mut layout], |_| true);
        layout
    }

    /// Whether it maps the `i`th index to `offset + i`.
    pub fn is_contiguous(&self) -> bool {
        let mut expected = 1;
        self.axes().rev().filter(|&(size, _)| size != 1).all(|(size, stride)| {
            let matches = stride == expected;
            expected = expected.saturating_mul(size as isize);
            matches
        })
    }

    pub fn is_identity(&self, len: usize) -> bool {
        self.offset == 0 && self.len() == len && self.is_contiguous()
    }

    /// Whether every index maps to the same position.
    pub fn is_uniform(&self) -> bool {
        self.distinct_len() == 1
    }

    /// Whether no two indices share a position. It may say no of a map that interleaves its axes.
    pub fn is_injective(&self) -> bool {
        let mut axes: SmallVec<[_; 6]> = self.axes().filter(|&(size, _)| size > 1).collect();
        axes.sort_by_key(|&(_, stride)| stride.unsigned_abs());
        let mut reach = 0usize;
        axes.into_iter().all(|(size, stride)| {
            let clears = stride.unsigned_abs() > reach;
            reach = reach.saturating_add((size - 1).saturating_mul(stride.unsigned_abs()));
            clears
        })
    }

    /// The map from each position back to its row-major index, if this only reorders `0..len`.
    pub fn inverse(&self) -> Option<Layout> {
        let mut order: Dims = (0..self.rank()).collect();
        crate::sort_indices(&mut order, |axis| std::cmp::Reverse(self.strides[axis]));
        let reorders = self.select(order.iter().copied()).is_identity(self.len());
        reorders.then(|| Layout::contiguous(&self.shape).select(order).coalesced())
    }

    pub fn split(&self, splits: &Splits) -> Layout {
        let axes = self.strides.iter().zip(splits).flat_map(|(&stride, sizes)| {
            let steps = Layout::contiguous(sizes).strides;
            sizes.iter().zip(steps).map(move |(&size, step)| (size, step * stride))
        });
        Layout::from_axes(axes, self.offset)
    }

    /// How to split this layout's axes so that each walks along a single axis of `view`.
    pub fn splits_for(&self, view: &Layout) -> Splits {
        let view = view.coalesced();
        let boundaries = Layout::contiguous(&view.shape).strides;
        let split_axis = |(mut size, stride): (usize, isize)| {
            let mut step = stride.unsigned_abs();
            let mut sizes = Dims::new();
            for boundary in boundaries.iter().rev().map(|&boundary| boundary as usize) {
                if step != 0 && boundary > step && boundary.is_multiple_of(step) {
                    let inner = boundary / step;
                    if inner < size && size.is_multiple_of(inner) {
                        sizes.insert(0, inner);
                        (size, step) = (size / inner, boundary);
                    }
                }
            }
            sizes.insert(0, size);
            sizes
        };
        self.axes().map(split_axis).collect()
    }

    /// The map that takes this layout's positions on through `view`, if that is affine on this shape.
    ///
    /// It is affine when no step carries from one of the view's axes into the next.
    pub fn through(&self, view: &Layout) -> Option<Layout> {
        let view = view.coalesced();
        let digits = |mut flat: usize| {
            let mut digits: Strides = smallvec![0; view.rank()];
            for axis in (0..view.rank()).rev() {
                digits[axis] = (flat % view.shape[axis]) as isize;
                flat /= view.shape[axis];
            }
            digits
        };
        let (mut low, mut high) = (digits(self.offset), digits(self.offset));
        let mut strides = Strides::new();
        for (size, stride) in self.axes() {
            let steps = digits(if size > 1 { stride.unsigned_abs() } else { 0 });
            let bounds = if stride < 0 { &mut low } else { &mut high };
            for (bound, step) in bounds.iter_mut().zip(&steps) {
                *bound += stride.signum() * step * (size as isize - 1);
            }
            strides.push(stride.signum() * steps.iter().zip(&view.strides).map(|(a, b)| a * b).sum::<isize>());
        }
        let stays_inside = (0..view.rank()).all(|axis| low[axis] >= 0 && high[axis] < view.shape[axis] as isize);
        stays_inside.then(|| Layout { shape: self.shape.clone(), strides, offset: view.position(self.offset) })
    }

    /// As [`Layout::through`], but free to reshape this layout.
    pub fn reshaped_through(&self, view: &Layout) -> Option<Layout> {
        let layout = self.coalesced();
        Some(layout.split(&layout.splits_for(view)).through(view)?.coalesced())
    }

    /// This layout with the run-time axes appended, which reaches every position that they can.
    pub fn with_dynamic(&self, dynamic: impl IntoIterator<Item = DynamicAxis>) -> Layout {
        let dynamic = dynamic.into_iter().map(|axis| (axis.limit.saturating_add(1), axis.stride as isize));
        Layout::from_axes(self.axes().chain(dynamic), self.offset)
    }
}

/// Drops unit axes from layouts of one shape, and merges neighbours that all of them walk as one.
///
/// `may_merge(axis)` is asked before `axis` joins an outer one. Returns the outermost old axis of each new one.
pub fn coalesce_together(layouts: &mut [&mut Layout], may_merge: impl Fn(usize) -> bool) -> Dims {
    let shape = layouts[0].shape.clone();
    let mut origins = Dims::new();
    let mut may_join = false;
    for (axis, &size) in shape.iter().enumerate() {
        may_join &= may_merge(axis);
        if size == 1 {
            continue;
        }
        let last = origins.len().wrapping_sub(1);
        let joins = may_join
            && layouts.iter().all(|layout| layout.strides[last] == layout.strides[axis].wrapping_mul(size as isize));
        if !joins {
            origins.push(axis);
        }
        let at = origins.len() - 1;
        for layout in layouts.iter_mut() {
            layout.shape[at] = if joins { layout.shape[at] * size } else { size };
            layout.strides[at] = layout.strides[axis];
        }
        may_join = true;
    }
    for layout in layouts {
        layout.shape.truncate(origins.len());
        layout.strides.truncate(origins.len());
    }
    origins
}

#[cfg(test)]
mod tests {
    use super::*;

    fn positions(layout: &Layout) -> Vec<usize> {
        (0..layout.len()).map(|flat| layout.position(flat)).collect()
    }

    /// Every in-bounds layout of rank 2 over 12 elements, with small sizes and strides.
    fn small_layouts() -> Vec<Layout> {
        let axes = || (1..=6).flat_map(|size| [-4, -1, 0, 1, 2, 3, 4, 6].map(|stride| (size, stride)));
        let layouts = axes().flat_map(|outer| {
            axes().flat_map(move |inner| [0, 1, 5, 11].map(|offset| Layout::from_axes([outer, inner], offset)))
        });
        layouts.filter(|layout| layout.extent().is_some_and(|extent| extent.end <= 12)).collect()
    }

    #[test]
    fn composing_agrees_with_applying_one_after_the_other() {
        let layouts = small_layouts();
        let mut composed_count = 0;
        for view in layouts.iter().filter(|layout| layout.len() == 12) {
            for access in &layouts {
                if let Some(composed) = access.reshaped_through(view) {
                    let expected: Vec<_> = positions(access).into_iter().map(|at| view.position(at)).collect();
                    assert_eq!(positions(&composed), expected, "{access} through {view}");
                    composed_count += 1;
                }
            }
        }
        assert!(composed_count > 10_000);
    }

    #[test]
    fn coalescing_inverting_and_injectivity_agree_with_the_positions() {
        for layout in small_layouts() {
            let mut reached = positions(&layout);
            assert_eq!(positions(&layout.coalesced()), reached);
            if let Some(inverse) = layout.inverse() {
                assert!(reached.iter().enumerate().all(|(flat, &at)| inverse.position(at) == flat));
            }
            reached.sort_unstable();
            reached.dedup();
            assert!(!layout.is_injective() || reached.len() == layout.len());
        }
    }
}
