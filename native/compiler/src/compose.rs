//! Composing index maps where several layouts must keep sharing one shape.

use excubecl_ir::{Layout, Splits};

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
