//! Ops that move elements to places known in advance: views, padding, joining and windows.

use excubecl_ir::{DType, Dims, Layout, Op, Place};

use super::{Builder, MAX_ELEMENTS, Operand, Tensor, are_axes, element_count};

/// How one axis grows. A negative edge cuts elements off instead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Padding {
    pub low: isize,
    pub high: isize,
    /// Between each two elements.
    pub interior: usize,
}

/// How a window slides along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub size: usize,
    pub stride: usize,
    /// The step between the window's own elements.
    pub dilation: usize,
}

/// The elements of one axis that are left after padding, and where they land.
struct Landing {
    first: usize,
    count: usize,
    start: usize,
    step: usize,
    padded_size: usize,
}

impl Padding {
    fn land(self, size: usize) -> Option<Landing> {
        let step = if size > 1 { self.interior.min(MAX_ELEMENTS) as i128 + 1 } else { 1 };
        let (size, low) = (size as i128, self.low as i128);
        let padded_size = low + if size == 0 { 0 } else { (size - 1) * step + 1 } + self.high as i128;
        let first_at_or_after = |position: i128| (position - low + step - 1).div_euclid(step).clamp(0, size);
        let (first, end) = (first_at_or_after(0), first_at_or_after(padded_size));
        Some(Landing {
            padded_size: usize::try_from(padded_size).ok()?,
            first: first as usize,
            count: (end - first) as usize,
            start: (low + first * step).clamp(0, padded_size) as usize,
            step: if end - first > 1 { step as usize } else { 1 },
        })
    }
}

impl Window {
    /// How many elements it reaches across.
    fn span(self) -> Option<usize> {
        self.size.checked_sub(1)?.checked_mul(self.dilation)?.checked_add(1)
    }

    /// The axis of the window's positions and the axis of its elements, as sizes and strides.
    pub(super) fn split(self, (size, stride): (usize, isize)) -> Option<[(usize, isize); 2]> {
        let count =
            size.checked_sub(self.span()?).map_or(Some(0), |slack| Some(slack.checked_div(self.stride)? + 1))?;
        let stepping = |count, step: usize| (count, if count > 1 { stride.saturating_mul(step as isize) } else { 0 });
        Some([stepping(count, self.stride), stepping(self.size, self.dilation)])
    }
}

impl<'b> Tensor<'b> {
    pub fn reshape(self, shape: &[usize]) -> Tensor<'b> {
        if element_count(shape) != self.len() {
            return self.reject("reshape", format!("to {shape:?}"));
        }
        self.builder.tensor(self.source(), self.dtype(), shape)
    }

    /// `result[i] = self[layout(i)]`, in the layout's shape.
    pub fn view(self, layout: Layout) -> Tensor<'b> {
        let shape = layout.shape.clone();
        if !layout.is_empty() && layout.extent().is_none_or(|extent| extent.end > self.len()) {
            return self.reject("view", format!("as {layout}"));
        }
        if self.as_constant().is_some() || layout.is_identity(self.len()) {
            return self.builder.tensor(self.source(), self.dtype(), &shape);
        }
        self.builder.push(Op::View(layout), &[self], self.dtype(), &shape)
    }

    /// Axis `i` of the result is axis `axes[i]` of this tensor.
    pub fn transpose(self, axes: &[usize]) -> Tensor<'b> {
        if axes.len() != self.rank() || !are_axes(axes, axes.len()) {
            return self.reject("transpose", format!("by the axes {axes:?}"));
        }
        self.view(self.layout().select(axes.iter().copied()))
    }

    /// Aligns the last axes.
    pub fn broadcast(self, shape: &[usize]) -> Tensor<'b> {
        if self.inspect(|handle| handle.shape[..] == *shape) {
            return self;
        }
        self.broadcast_axes(shape, &(shape.len().saturating_sub(self.rank())..shape.len()).collect::<Dims>())
    }

    /// Axis `i` of this tensor becomes axis `axes[i]` of the result.
    pub fn broadcast_axes(self, shape: &[usize], axes: &[usize]) -> Tensor<'b> {
        let own = self.layout();
        let fits = |(&size, &axis): (&usize, &usize)| size == 1 || size == shape[axis];
        if axes.len() != own.rank() || !are_axes(axes, shape.len()) || !own.shape.iter().zip(axes).all(fits) {
            return self.reject("broadcast", format!("to {shape:?}"));
        }
        let mut layout = Layout::uniform(shape, 0);
        for ((size, stride), &axis) in own.axes().zip(axes) {
            layout.strides[axis] = if size == 1 { 0 } else { stride };
        }
        self.view(layout)
    }

    /// As in Nx, a length counts the elements that are stepped over too.
    pub fn slice(self, starts: &[usize], lengths: &[usize], strides: &[usize]) -> Tensor<'b> {
        let shape = self.shape();
        let fits = |axis: usize| starts[axis].saturating_add(lengths[axis]) <= shape[axis] && strides[axis] > 0;
        if [starts.len(), lengths.len(), strides.len()] != [shape.len(); 3] || !(0..shape.len()).all(fits) {
            return self.reject("slice", format!("from {starts:?}, with lengths {lengths:?} and strides {strides:?}"));
        }
        self.view((0..shape.len()).fold(self.layout(), |layout, axis| {
            layout.narrowed(axis, starts[axis], lengths[axis].div_ceil(strides[axis]), strides[axis])
        }))
    }

    pub fn slice_axis(self, axis: usize, start: usize, length: usize) -> Tensor<'b> {
        if self.shape().get(axis).is_none_or(|&size| start.saturating_add(length) > size) {
            return self.reject("slice", format!("along axis {axis}, from {start} with length {length}"));
        }
        self.view(self.layout().narrowed(axis, start, length, 1))
    }

    pub fn reverse(self, axes: &[usize]) -> Tensor<'b> {
        let mut layout = self.layout();
        if !are_axes(axes, layout.rank()) {
            return self.reject("reverse", format!("along the axes {axes:?}"));
        }
        for &axis in axes {
            layout.offset += layout.shape[axis].saturating_sub(1) * layout.strides[axis] as usize;
            layout.strides[axis] *= -1;
        }
        self.view(layout)
    }

    /// Takes one `Padding` per axis, and a fill of one element.
    pub fn pad(self, fill: impl Operand<'b>, padding: &[Padding]) -> Tensor<'b> {
        let (fill, own) = (fill.beside(self), self.shape());
        let landings: Option<Vec<_>> = padding.iter().zip(&own).map(|(padding, &size)| padding.land(size)).collect();
        let fits = padding.len() == own.len() && fill.len() == 1 && fill.dtype() == self.dtype();
        let Some(landings) = landings.filter(|_| fits) else {
            let amounts: Vec<_> = padding.iter().map(|axis| [axis.low, axis.high, axis.interior as isize]).collect();
            return self.reject("pad", format!("with {fill:?} by the low, high and interior amounts {amounts:?}"));
        };
        let shape: Dims = landings.iter().map(|landing| landing.padded_size).collect();
        let filled = |shape: &[usize]| fill.view(Layout::uniform(shape, 0));
        if landings.iter().any(|landing| landing.count == 0) || element_count(&shape) > MAX_ELEMENTS {
            return filled(&shape);
        }

        let (mut kept, mut inside) = (self.layout(), Layout::contiguous(&shape));
        for (axis, &Landing { first, count, start, step, .. }) in landings.iter().enumerate() {
            kept = kept.narrowed(axis, first, count, 1);
            inside = inside.narrowed(axis, start, count, step);
        }
        let kept = self.view(kept);
        if kept.len() == element_count(&shape) {
            return kept.reshape(&shape);
        }
        let place = Box::new(Place { layout: inside, axes: vec![] });
        self.builder.push(Op::Place(place), &[filled(&shape), kept], self.dtype(), &shape)
    }

    /// Every window that fits, one `Window` per axis, and at least one must. The result is `[positions.., window..]`.
    pub fn windows(self, windows: &[Window]) -> Tensor<'b> {
        let spans: Dims = windows.iter().map(|window| window.span().unwrap_or(0)).collect();
        if spans.iter().zip(&self.shape()).any(|(span, size)| span > size) {
            return self.builder.fail(format!(
                "the window spans {spans:?} with its dilation, but the padded input is only {:?}. Pad the input, or use \
                 a smaller window",
                self.shape()
            ));
        }
        let axes: Option<Vec<_>> = windows.iter().zip(self.layout().axes()).map(|(w, axis)| w.split(axis)).collect();
        let Some(axes) = axes.filter(|_| windows.len() == self.rank()) else {
            let steps: Vec<_> = windows.iter().map(|axis| [axis.size, axis.stride, axis.dilation]).collect();
            return self.reject("take windows of", format!("with the sizes, strides and dilations {steps:?}"));
        };
        self.view(Layout::from_axes([0, 1].into_iter().flat_map(|half| axes.iter().map(move |axis| axis[half])), 0))
    }
}

impl Builder {
    pub fn concatenate<'b>(&'b self, parts: &[Tensor<'b>], axis: usize) -> Tensor<'b> {
        let sized = |part: &Tensor, size| {
            let mut shape = part.shape();
            *shape.get_mut(axis)? = size;
            Some((part.dtype(), shape))
        };
        let size = parts.iter().fold(0usize, |sum, part| sum.saturating_add(*part.shape().get(axis).unwrap_or(&0)));
        let whole = parts.first().and_then(|first| sized(first, size));
        let agree = parts.iter().all(|part| sized(part, size) == whole);
        let Some((dtype, shape)) = whole.filter(|(_, shape)| agree && element_count(shape) <= MAX_ELEMENTS) else {
            return self.fail(format!("cannot concatenate {parts:?} on axis {axis}"));
        };
        let mut start = 0;
        let placed = parts.iter().map(|&part| {
            let size = part.shape()[axis];
            start += size;
            (part, Layout::contiguous(&shape).narrowed(axis, start - size, size, 1))
        });
        self.assemble(placed, dtype, &shape)
    }

    /// Joins tensors of one shape along a new axis.
    pub fn stack<'b>(&'b self, parts: &[Tensor<'b>], axis: usize) -> Tensor<'b> {
        let with_axis = |part: &Tensor<'b>| {
            let mut shape = part.shape();
            shape.insert(axis.min(shape.len()), 1);
            part.reshape(&shape)
        };
        self.concatenate(&parts.iter().map(with_axis).collect::<Vec<_>>(), axis)
    }

    /// The parts must cover `shape` without overlapping. Empty ones are left out.
    pub(crate) fn assemble<'b>(
        &'b self,
        parts: impl Iterator<Item = (Tensor<'b>, Layout)>,
        dtype: DType,
        shape: &[usize],
    ) -> Tensor<'b> {
        let (parts, layouts): (Vec<_>, Vec<_>) = parts.filter(|(part, _)| !part.is_empty()).unzip();
        match parts[..] {
            [whole] => whole.reshape(shape),
            _ => self.push(Op::Assemble(layouts), &parts, dtype, shape),
        }
    }
}
