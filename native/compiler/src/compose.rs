//! Composing index maps where several layouts must keep sharing one shape.

use excubecl_ir::{Dims, Layout, Splits};

/// `access` taken on through `view`, and how its axes had to be split for that.
pub fn compose(access: &Layout, view: &Layout) -> Option<(Layout, Splits)> {
    let splits = access.splits_for(view);
    Some((access.split(&splits).through(view)?, splits))
}

/// Takes `layouts[index]` on through `view`, and splits the others to match.
pub fn compose_among(layouts: &mut [Layout], index: usize, view: &Layout) -> Option<()> {
    let (composed, splits) = compose(&layouts[index], view)?;
    layouts.iter_mut().for_each(|layout| *layout = layout.split(&splits));
    layouts[index] = composed;
    Some(())
}

/// `access` taken through each of the views, with all results of one shape.
pub fn compose_each<'a>(access: &Layout, views: impl Iterator<Item = &'a Layout> + Clone) -> Option<Vec<Layout>> {
    let access = views.clone().fold(access.clone(), |access, view| access.split(&access.splits_for(view)));
    views.map(|view| access.through(view)).collect()
}

/// The map that gives the sum of both positions.
pub fn sum(a: &Layout, b: &Layout) -> Layout {
    let axes = a.axes().zip(&b.strides).map(|((size, stride), other)| (size, stride + other));
    Layout::from_axes(axes, a.offset + b.offset)
}

/// The axes along which `by` moves, or those along which it stands still.
pub fn axes_where(layout: &Layout, by: &Layout, moves: bool) -> Layout {
    layout.select((0..by.rank()).filter(|&axis| (by.strides[axis] != 0) == moves))
}

/// If the layout is a box in a dense tensor of `len` elements: that tensor's shape, and the box's first index.
pub fn as_box(layout: &Layout, len: usize) -> Option<(Dims, Dims)> {
    let outer = std::iter::once(len as isize).chain(layout.strides.iter().copied());
    let shape = outer.zip(&layout.strides).map(|(outer, &stride)| outer.checked_div(stride)?.try_into().ok());
    let whole = Layout::contiguous(&shape.collect::<Option<Dims>>()?);
    (whole.len() == len && whole.strides == layout.strides).then_some(())?;
    let start: Dims = whole.axes().map(|(size, stride)| layout.offset / stride as usize % size).collect();
    (0..whole.rank()).all(|axis| start[axis] + layout.shape[axis] <= whole.shape[axis]).then_some((whole.shape, start))
}
