//! Sliding windows: pooling, and its gradient.
//!
//! A small window is written out as one shifted view for each of its elements. That is plain elementwise
//! work, which fuses with its neighbours and vectorises along whichever axis is contiguous.

use excubecl_ir::{Dims, Layout, Reduction, Scalar};

use super::elementwise::is_nan;
use super::reduction::{self, index_type, widened};
use super::sliding::{UNTOUCHED, overlap, reduce_by_scans};
use super::value::Value;
use crate::trace::WindowAxis;
use crate::{Padding, Tensor, Window};

/// A window of 5 x 5 is still written out.
const MAX_WRITTEN_OUT: usize = 25;
/// An axis of a larger window is reduced on its own if so many windows read each element.
const MIN_SEPARATE_OVERLAP: usize = 3;
/// From here on, two scans are quicker than reading each window. Sums break even at 45, and maxima at 80.
const MIN_SCANNED_OVERLAP: usize = 64;

/// Every window of the padded value as `[positions.., window..]`, and the axes inside a window.
pub fn windows<'b>(a: Value<'b>, fill: Value<'b>, axes: &[WindowAxis]) -> (Value<'b>, Dims) {
    let split = |&(size, stride, dilation, low, high): &WindowAxis| {
        (Window { size, stride, dilation }, Padding { low, high, interior: 0 })
    };
    let (windows, padding): (Vec<_>, Vec<_>) = axes.iter().map(split).unzip();
    let windows = Value::map_all(&[a, fill], |parts| parts[0].pad(parts[1], &padding).windows(&windows));
    (windows, (axes.len()..2 * axes.len()).collect())
}

fn identity(reduction: Reduction, like: Tensor) -> Value {
    like.builder().constant(reduction.identity(like.dtype()), like.dtype(), &[]).into()
}

pub fn reduce<'b>(reduction: Reduction, a: Value<'b>, axes: &[WindowAxis]) -> Option<Value<'b>> {
    let (windows, inside) = windows(a, identity(reduction, a.re), axes);
    if a.is_complex() && reduction != Reduction::Sum {
        return reduction::reduce(reduction, windows, &inside);
    }
    a.re.builder().check().ok()?;
    Some(a.map(|part| reduce_by_axes(reduction, part, axes)))
}

/// Takes the axes along which large windows overlap one at a time, and then the rest together. The windows must fit.
fn reduce_by_axes<'b>(reduction: Reduction, mut a: Tensor<'b>, axes: &[WindowAxis]) -> Tensor<'b> {
    let mut rest = axes.to_vec();
    let size = axes.iter().fold(1usize, |len, &(size, ..)| len.saturating_mul(size));
    if size > MAX_WRITTEN_OUT && !a.is_empty() {
        for (axis, &window) in axes.iter().enumerate() {
            let mut alone = vec![UNTOUCHED; axes.len()];
            alone[axis] = window;
            a = match overlap(window, a.shape()[axis]) {
                MIN_SCANNED_OVERLAP.. => reduce_by_scans(reduction, in_lane(a), axis, window),
                MIN_SEPARATE_OVERLAP.. => reduce_directly(reduction, a, &alone),
                _ => continue,
            };
            rest[axis] = UNTOUCHED;
        }
    }
    reduce_directly(reduction, a, &rest)
}

fn reduce_directly<'b>(reduction: Reduction, a: Tensor<'b>, axes: &[WindowAxis]) -> Tensor<'b> {
    let (windows, inside) = windows(a.into(), identity(reduction, a), axes);
    let reduced = combine(reduction, [windows.re], &inside, |[x]| in_lane(x));
    reduced.reshape(&reduced.shape()[..reduced.rank().min(axes.len())])
}

fn in_lane(a: Tensor) -> Tensor {
    a.cast(a.dtype().lane().dtype())
}

/// Reduces `term` of some tensors of windows over each window, whose axes stay with size 1.
fn combine<'b, const N: usize>(
    reduction: Reduction,
    windows: [Tensor<'b>; N],
    inside: &[usize],
    term: impl Fn([Tensor<'b>; N]) -> Tensor<'b>,
) -> Tensor<'b> {
    let mut first = windows[0].layout();
    let offsets = Layout::from_axes(first.axes().skip(inside.len()), 0);
    if windows[0].is_empty() || offsets.len() > MAX_WRITTEN_OUT {
        return term(windows).reduce_keeping(reduction, inside);
    }
    first.shape.iter_mut().skip(inside.len()).for_each(|size| *size = 1);
    let at = |index| term(windows.map(|all| all.view(Layout { offset: offsets.position(index), ..first.clone() })));
    (1..offsets.len()).fold(at(0), |so_far, index| so_far.binary(reduction.binary(), at(index)))
}

/// Adds each element of `source` to `initial` where its window of `a` is extreme. The last tie wins, and
/// padding never does.
pub fn scatter<'b>(
    extreme: Reduction,
    a: Tensor<'b>,
    source: Tensor<'b>,
    initial: Tensor<'b>,
    axes: &[WindowAxis],
) -> Option<Tensor<'b>> {
    let (builder, a, index) = (a.builder(), a.cast(widened(a.dtype())), index_type(a.len()));
    let (elements, inside) = windows(a.into(), identity(extreme, a), axes);
    let (positions, _) =
        windows(builder.iota(index, &a.shape(), None).into(), builder.full(-1.0, index, &[]).into(), axes);
    builder.check().ok()?;
    let best = combine(extreme, [elements.re], &inside, |[x]| x);
    let candidate = |[x, position]: [Tensor<'b>; 2]| (x.equal(best) | is_nan(x)).select(position, -1.0);
    let chosen = combine(Reduction::Max, [elements.re, positions.re], &inside, candidate);

    let tiles = |&(size, stride, dilation, low, high): &WindowAxis| (stride, dilation, low, high) == (size, 1, 0, 0);
    if !axes.iter().all(tiles) {
        return Some(initial.broadcast(&[a.len()]).scatter(chosen, source, &[0], true));
    }
    // Windows that tile the tensor share no element, so each element only asks whether it was chosen.
    let interleaved: Dims = inside.iter().enumerate().flat_map(|(position, &inside)| [position, inside]).collect();
    let source = if initial.as_constant() == Some(Scalar(0)) { source } else { source + initial };
    let [positions, chosen, source] =
        [positions.re, chosen, source.reshape(&chosen.shape())].map(|x| x.transpose(&interleaved));
    let tiled = positions.equal(chosen).select(source, initial);
    let covered: Dims = positions.shape().chunks(2).map(|sizes| sizes.iter().product()).collect();
    let rest =
        |(&whole, &covered): (&usize, &usize)| Padding { high: (whole - covered) as isize, ..Padding::default() };
    Some(tiled.reshape(&covered).pad(initial, &a.shape().iter().zip(&covered).map(rest).collect::<Vec<_>>()))
}
