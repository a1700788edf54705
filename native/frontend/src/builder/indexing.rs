//! Ops that read or write at places known only at run time. Reads and slices clamp; scatters skip.

use excubecl_ir::{Dims, DynamicAxis, Gather, Layout, Op, Place, Routine, Scatter};

use super::{Tensor, are_axes, other_axes};

/// The axis along which a run of `length` elements may start anywhere that it fits.
fn dynamic_axis(layout: &Layout, axis: usize, length: usize) -> DynamicAxis {
    DynamicAxis { stride: layout.strides[axis] as usize, limit: layout.shape[axis].saturating_sub(length) }
}

impl<'b> Tensor<'b> {
    /// Indices are `[batch.., axes]`. The result is `[batch.., the other axes..]`.
    pub fn gather(self, indices: Tensor<'b>, axes: &[usize]) -> Tensor<'b> {
        let (own, rows) = (self.layout(), indices.layout());
        if rows.shape.last() != Some(&axes.len()) || !are_axes(axes, own.rank()) {
            return self.reject("gather from", format!("with the indices {indices:?} on the axes {axes:?}"));
        }
        let (batch, rest) = (rows.select(0..rows.rank() - 1), own.select(other_axes(axes, own.rank())));
        let layout = Layout::from_axes(still(&batch).chain(rest.axes()), 0);
        let lookups = axes.iter().enumerate().map(|(column, &axis)| {
            (indices, dynamic_axis(&own, axis, 1), Layout::from_axes(batch.axes().chain(still(&rest)), column))
        });
        self.look_up(layout, lookups)
    }

    /// The axes of `indices` take the place of `axis`.
    pub fn take(self, indices: Tensor<'b>, axis: usize) -> Tensor<'b> {
        let (own, picks) = (self.layout(), indices.layout());
        if axis >= own.rank() {
            return self.reject("take from", format!("with the indices {indices:?} on axis {axis}"));
        }
        let (before, after) = (own.select(0..axis), own.select(axis + 1..own.rank()));
        let layout = Layout::from_axes(before.axes().chain(still(&picks)).chain(after.axes()), 0);
        let picks = Layout::from_axes(still(&before).chain(picks.axes()).chain(still(&after)), 0);
        self.look_up(layout, [(indices, dynamic_axis(&own, axis, 1), picks)])
    }

    /// The elements of a matrix where some rows cross some columns. Both are lists of indices.
    pub(crate) fn take_grid(self, rows: Tensor<'b>, columns: Tensor<'b>) -> Tensor<'b> {
        let (own, shape) = (self.layout(), [rows.len(), columns.len()]);
        let lookup = |axis| {
            ([rows, columns][axis], dynamic_axis(&own, axis, 1), Layout::reducing(&shape, |other| other != axis))
        };
        self.look_up(Layout::uniform(&shape, 0), [lookup(0), lookup(1)])
    }

    /// `indices` has this tensor's shape, except on `axis`.
    pub fn take_along_axis(self, indices: Tensor<'b>, axis: usize) -> Tensor<'b> {
        let (own, picks) = (self.layout(), indices.layout());
        let agrees = |at: usize| at == axis || own.shape[at] == picks.shape[at];
        if axis >= own.rank() || picks.rank() != own.rank() || !(0..own.rank()).all(agrees) {
            return self.reject("take along an axis of", format!("with the indices {indices:?} on axis {axis}"));
        }
        let mut layout = Layout { shape: picks.shape.clone(), ..own.clone() };
        layout.strides[axis] = 0;
        self.look_up(layout, [(indices, dynamic_axis(&own, axis, 1), picks)])
    }

    /// As [`Tensor::slice`], from starts that are integers of one element.
    pub fn dynamic_slice(self, starts: &[Tensor<'b>], lengths: &[usize], strides: &[usize]) -> Tensor<'b> {
        match self.region(starts, lengths, strides) {
            Some((layout, moving)) => {
                let everywhere = Layout::uniform(&layout.shape, 0);
                self.look_up(layout, moving.into_iter().map(|(start, axis)| (start, axis, everywhere.clone())))
            }
            None => self.reject("slice", format!("from {starts:?}, with lengths {lengths:?} and strides {strides:?}")),
        }
    }

    /// Replaces the region that begins at `starts`, which are integers of one element.
    pub fn place(self, starts: &[Tensor<'b>], update: Tensor<'b>) -> Tensor<'b> {
        let region = self.region(starts, &update.shape(), &Dims::from_elem(1, starts.len()));
        match region.filter(|_| update.dtype() == self.dtype()) {
            None => self.reject("put a slice in", format!("with the update {update:?} at {starts:?}")),
            Some(_) if update.is_empty() => self,
            Some(_) if update.len() == self.len() => update,
            Some((layout, moving)) => {
                let (starts, axes): (Vec<_>, Vec<_>) = moving.into_iter().unzip();
                let operands = [&[self, update], &starts[..]].concat();
                self.builder.push(Op::Place(Box::new(Place { layout, axes })), &operands, self.dtype(), &self.shape())
            }
        }
    }

    /// Indices are `[count.., axes]`, and updates `[count.., the other axes..]`. Adds them if `add`.
    pub fn scatter(self, indices: Tensor<'b>, updates: Tensor<'b>, axes: &[usize], add: bool) -> Tensor<'b> {
        let own = self.layout();
        if axes.is_empty() || !are_axes(axes, own.rank()) || updates.dtype() != self.dtype() {
            return self.reject("scatter into", format!("with {updates:?} at {indices:?} on the axes {axes:?}"));
        }
        if self.is_empty() || updates.is_empty() {
            return self;
        }
        let count = indices.len() / axes.len();
        if add && self.dtype().is_narrow() && count > 0 && self.has_few_sums(count, updates) {
            return self.add_to_slices(indices, updates, axes, count);
        }
        let scatter = Scatter {
            count,
            axes: axes.iter().map(|&axis| dynamic_axis(&own, axis, 1)).collect(),
            slice: own.select(other_axes(axes, own.rank())),
            add,
        };
        let dtype = if add { self.dtype().lane().dtype() } else { self.dtype() };
        let operands = [self.cast(dtype), indices, updates.cast(dtype)];
        let [result] = self.builder.routine(Routine::Scatter(scatter), &operands, [&own.shape]);
        result.cast(self.dtype())
    }

    /// Where a slice lies when its run-time starts are 0, and the axes that they move it along.
    fn region(
        self,
        starts: &[Tensor<'b>],
        lengths: &[usize],
        strides: &[usize],
    ) -> Option<(Layout, Vec<(Tensor<'b>, DynamicAxis)>)> {
        let (mut layout, mut moving) = (self.layout(), Vec::new());
        if [starts.len(), lengths.len(), strides.len()] != [layout.rank(); 3] {
            return None;
        }
        for (axis, &start) in starts.iter().enumerate() {
            if lengths[axis] > layout.shape[axis] || strides[axis] == 0 || start.len() != 1 || start.dtype().is_float()
            {
                return None;
            }
            let dynamic = dynamic_axis(&layout, axis, lengths[axis]);
            let known = start.as_constant().map(|scalar| scalar.to_integer(start.dtype().lane()));
            if known.is_none() && dynamic.limit > 0 {
                moving.push((start, dynamic));
            }
            let first = known.unwrap_or(0).clamp(0, dynamic.limit as i128) as usize;
            layout = layout.narrowed(axis, first, lengths[axis].div_ceil(strides[axis]), strides[axis]);
        }
        Some((layout, moving))
    }

    fn look_up(
        self,
        layout: Layout,
        lookups: impl IntoIterator<Item = (Tensor<'b>, DynamicAxis, Layout)>,
    ) -> Tensor<'b> {
        let (mut operands, mut axes) = (vec![self], Vec::new());
        for (indices, axis, index_layout) in lookups {
            if indices.dtype().is_float() || (self.is_empty() && !layout.is_empty()) {
                return self.reject("index", format!("with {indices:?}"));
            }
            operands.push(indices);
            axes.push((axis, index_layout));
        }
        if axes.is_empty() || self.as_constant().is_some() {
            return self.view(layout);
        }
        let shape = layout.shape.clone();
        self.builder.push(Op::Gather(Box::new(Gather { layout, axes })), &operands, self.dtype(), &shape)
    }
}

/// The layout's axes, with strides of 0.
pub(super) fn still(layout: &Layout) -> impl Iterator<Item = (usize, isize)> + '_ {
    layout.shape.iter().map(|&size| (size, 0))
}
