//! Finds an axis that runs through every value of a region.

use excubecl_ir::{Graph, Layout, Node, Op, Value};
use rustc_hash::FxHashMap;

use super::Region;

/// Following an axis takes a sweep for each change of direction. This bounds the time on a tangled graph.
const MAX_SWEEPS: usize = 8;

pub struct Axis {
    pub len: usize,
    /// Its stride in each value, or 0 in one that reduces it.
    pub strides: FxHashMap<Value, usize>,
    /// For each node: its [`layouts`], split to have the axis, and which of their axes that is.
    pub nodes: FxHashMap<Value, (Vec<Layout>, usize)>,
}

/// Tries the axes of the region's first value, outermost first. One with fewer indices than `strips` is a last resort.
pub fn find(graph: &Graph, region: &Region, strips: usize) -> Option<Axis> {
    let sources = region.values.iter().take(2).filter_map(|&value| Some((value, layouts(&graph.nodes[value])?.pop()?)));
    let mut candidates = Vec::new();
    for (value, own) in sources {
        let usable = own.axes().filter(|&(len, stride)| stride > 0 && len > 1 && u32::try_from(len).is_ok());
        candidates.extend(usable.map(|(len, stride)| (value, len, stride as usize)));
    }
    candidates.sort_by_key(|&(_, len, _)| len < strips);
    candidates.into_iter().find_map(|(value, len, stride)| {
        let strides = [(value, stride)].into_iter().collect();
        Axis { len, strides, nodes: FxHashMap::default() }.followed(graph, region)
    })
}

/// How a node's indices reach each of its operands, and then its own elements.
fn layouts(node: &Node) -> Option<Vec<Layout>> {
    match &node.op {
        Op::View(layout) => Some(vec![layout.clone(), Layout::contiguous(&layout.shape)]),
        Op::Reduce(_, layout) => Some(vec![Layout::contiguous(&layout.shape), layout.clone()]),
        Op::Contract(product) => Some(vec![product.lhs.clone(), product.rhs.clone(), product.out.clone()]),
        op => op.is_elementwise().then(|| vec![Layout::contiguous(&[node.ty.len]); node.operands.len() + 1]),
    }
}

impl Axis {
    /// A value of `len` elements, as the axes before this one, this one, and those after it.
    pub fn shape_in(&self, len: usize, stride: usize) -> [usize; 3] {
        [len / stride / self.len, self.len, stride]
    }

    fn followed(mut self, graph: &Graph, region: &Region) -> Option<Axis> {
        for _ in 0..MAX_SWEEPS {
            for &value in region.values.iter().chain(region.values.iter().rev()) {
                if !self.nodes.contains_key(&value) {
                    self.pass_through(graph, region, value)?;
                }
            }
        }
        (self.nodes.len() == region.values.len()).then_some(self)
    }

    /// If the axis has reached one side of the node, takes it to the others. Fails if that cannot be done.
    fn pass_through(&mut self, graph: &Graph, region: &Region, value: Value) -> Option<()> {
        let node = &graph.nodes[value];
        let sides = || node.operands.iter().copied().chain([value]);
        let known = sides().enumerate().find_map(|(at, side)| Some((at, side, *self.strides.get(&side)?)));
        let Some((at, side, stride)) = known else { return Some(()) };
        let layouts = layouts(node)?;
        let splits = layouts[at].splits_for(&self.coordinate(graph.nodes[side].ty.len, stride)?);
        let layouts: Vec<_> = layouts.iter().map(|layout| layout.split(&splits)).collect();
        let axis = layouts[at].axes().position(|own| own == (self.len, stride as isize))?;

        for (side, layout) in sides().zip(&layouts) {
            let stride = usize::try_from(layout.strides[axis]).ok()?;
            if !region.contains[side] {
                continue;
            }
            let fits = if stride == 0 {
                // Totals of narrow floats would round at each strip.
                side == value && !node.ty.dtype.is_narrow_float()
            } else {
                // Each strip of the node reaches the same strip of this side, and no other.
                let indices = layout.through(&self.coordinate(graph.nodes[side].ty.len, stride)?)?;
                indices.offset == 0 && indices.distinct_len() == self.len && indices.strides[axis] == 1
            };
            (fits && *self.strides.entry(side).or_insert(stride) == stride).then_some(())?;
        }
        self.nodes.insert(value, (layouts, axis));
        Some(())
    }

    /// The map from each position in a value to its index along the axis, if the value can have it at this stride.
    fn coordinate(&self, len: usize, stride: usize) -> Option<Layout> {
        let fits = len.is_multiple_of(stride.checked_mul(self.len)?);
        fits.then(|| Layout::reducing(&self.shape_in(len, stride), |axis| axis != 1))
    }
}
