//! Indices that are sums of multiples of iotas, as for a signal's frames or an image's patches, need no lookup.

use egg::Id;
use excubecl_ir::{Binary, DynamicAxis, Layout, Op};

use super::Rewriter;
use crate::compose::compose_among;

/// Bounds the search for each gather.
const MAX_NODES: usize = 24;

/// Replaces `layouts[at]`, through which `indices` are read, with the map to the indices' values, if there is one
/// and it stays within `limit`. The other layouts may have their axes split.
pub fn trace_indices(rw: &Rewriter, indices: Id, layouts: &[Layout], at: usize, limit: usize) -> Option<Vec<Layout>> {
    let (dtype, count) = (rw.ty(indices).dtype, layouts.len());
    let integer = |class| rw.as_constant(class).map(|scalar| scalar.to_integer(dtype.lane()));
    // Each term is a class, the layout that reads it, and a factor. Arithmetic wraps, but a result in range is exact.
    let (mut layouts, mut pending) = ([layouts, &layouts[at..=at]].concat(), vec![(indices, count, 1i128)]);
    let (mut iotas, mut constant) = (Vec::new(), 0i128);
    for _ in 0..MAX_NODES {
        let Some((class, layout, factor)) = pending.pop() else { break };
        let term = rw.term(class);
        match (&term.op, &term.operands[..]) {
            (Op::Constant(_), _) => constant = constant.checked_add(factor.checked_mul(integer(class)?)?)?,
            (Op::Iota, _) => iotas.push((layout, factor)),
            (Op::View(view), &[source]) => {
                compose_among(&mut layouts, layout, view)?;
                pending.push((source, layout, factor));
            }
            (&Op::Binary(op @ (Binary::Add | Binary::Subtract)), &[a, b]) => {
                layouts.push(layouts[layout].clone());
                pending.extend([
                    (a, layout, factor),
                    (b, layouts.len() - 1, if op == Binary::Add { factor } else { -factor }),
                ]);
            }
            (Op::Binary(Binary::Multiply), &[a, b]) => {
                let (value, by) = integer(a).map(|by| (b, by)).or_else(|| integer(b).map(|by| (a, by)))?;
                pending.push((value, layout, i64::try_from(factor.checked_mul(by)?).ok()?.into()));
            }
            _ => return None,
        }
    }
    let total = |start: i128, part: &dyn Fn(&Layout) -> i128| {
        let sum =
            iotas.iter().try_fold(start, |sum, &(layout, factor)| sum.checked_add(factor * part(&layouts[layout])));
        isize::try_from(sum?).ok()
    };
    let strides = (0..layouts[at].rank()).map(|axis| total(0, &|layout| layout.strides[axis] as i128));
    let offset = total(constant, &|layout| layout.offset as i128)?.try_into().ok()?;
    let values = Layout { shape: layouts[at].shape.clone(), strides: strides.collect::<Option<_>>()?, offset };
    let last = values.extent()?.end - 1;
    (pending.is_empty() && last <= limit && last as i128 <= dtype.integer_range().1).then_some(())?;
    layouts[at] = values;
    layouts.truncate(count);
    Some(layouts)
}

/// How far indices with these values move a position along the axis.
pub fn scaled(values: &Layout, axis: DynamicAxis) -> Layout {
    let axes = values.axes().map(|(size, stride)| (size, stride.wrapping_mul(axis.stride as isize)));
    Layout::from_axes(axes, values.offset * axis.stride)
}
