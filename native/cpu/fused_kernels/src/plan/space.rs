//! The order in which a kernel's indices are visited, and how they are cut into chunks.
//!
//! A chunk is a box of indices, seen as a matrix: its leading axes make the rows, and the others the columns,
//! along which vectors run. The cut depends on the kernel alone, so results do not depend on threads.

use std::cmp::Reverse;
use std::ops::Range;

use excubecl_ir::{Access, Dims, Fused, Instruction, Layout, Level, Reduction, Strides};
use smallvec::{SmallVec, smallvec};

use super::node::Domain;
use super::survey::{MAX_CHANNELS, is_copy, quick_op_count};
use crate::chain::wastes_tiles;

/// Shorter runs are transposed rather than summed across a vector.
const MIN_HORIZONTAL_RUN: usize = 32;
/// A fold adds up tiles one after another, and the rounding error of more than these would show.
const MAX_FOLDED: usize = 8192;
const MAX_FOLDED_ROWS: usize = 32;
const MIN_VERTICAL_RUN: usize = 8;
/// Sixteen columns of this many rows fit L2.
const MAX_VERTICAL_RESIDENT: usize = 4096;
/// A transposed operand is read in runs of at least this many elements.
const TRANSPOSED_RUN: usize = 32;
/// A chunk this large has paid for its set-up, so it takes no further axis if it can be read in place.
const ENOUGH: usize = 512;
/// Chunks are multiples of this where they can be: the elements in a tile of the widest vectors.
const GRAIN: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Orientation {
    /// Nothing is reduced. The row axes count as kept, so that work on them alone is done once per row.
    Map,
    /// The column axes are reduced.
    Horizontal,
    /// The row axes are reduced.
    Vertical,
}

#[derive(Debug)]
pub struct Space {
    pub shape: Dims,
    /// The first column axis.
    pub split: usize,
    pub orientation: Orientation,
    /// The extent of a full chunk on each axis.
    pub chunk: Dims,
    /// Rows are too short for tiles, so chains take a chunk as one run, and every value in it is dense.
    pub is_flat: bool,
    /// Chunks step along the outermost kept axis first, because the leading operand stands still on it. What has
    /// been transposed for one chunk then serves the next, as with the distances between two sets of points.
    pub reuses_columns: bool,
    /// For each axis, the kernel's axis that it steps along, and how far.
    sources: SmallVec<[(usize, isize); 4]>,
}

impl Space {
    /// Chunks have about `budget` elements. `lanes` only guides choices that leave results alone.
    pub fn new(fused: &Fused, revisits_rows: bool, budget: usize, lanes: usize) -> Space {
        let leader = leading_layout(fused);
        let leader = leader.as_ref();
        let mut order: Dims = (0..fused.shape.len()).collect();
        excubecl_ir::sort_indices(&mut order, |axis| {
            Reverse((reach(leader.map_or(0, |layout| layout.strides[axis])), fused.reduced[axis]))
        });
        let orientation = orient(fused, &order, revisits_rows);
        excubecl_ir::sort_indices(&mut order, |axis| fused.reduced[axis] != (orientation == Orientation::Vertical));

        let (mut shape, mut sources) = (Dims::new(), SmallVec::<[(usize, isize); 4]>::new());
        for axis in order {
            let size = fused.shape[axis];
            let continues = |outer: usize| {
                let walks_on = |layout: &Layout| layout.strides[outer] == layout.strides[axis] * size as isize;
                fused.reduced[outer] == fused.reduced[axis] && layouts(fused).all(walks_on)
            };
            let joins = sources.last().is_some_and(|&(outer, _)| continues(outer));
            let outer_size = if joins { sources.pop().and(shape.pop()) } else { None };
            shape.push(size * outer_size.unwrap_or(1));
            sources.push((axis, 1));
        }
        let reduced_count = sources.iter().filter(|&&(axis, _)| fused.reduced[axis]).count();
        let split = match orientation {
            Orientation::Map => shape.len().saturating_sub(1),
            Orientation::Horizontal => shape.len() - reduced_count,
            Orientation::Vertical => reduced_count,
        };
        let chunk = smallvec![1; shape.len()];
        let mut space = Space { shape, split, orientation, chunk, is_flat: false, reuses_columns: false, sources };
        space.reuses_columns = orientation == Orientation::Vertical
            && fused.row_len() < MIN_HORIZONTAL_RUN
            && leader.is_some_and(|layout| space.strides(layout)[split] == 0);
        space.cut(fused, leader, revisits_rows, budget);
        let columns: usize = space.chunk[split..].iter().product();
        let is_one_row = space.chunk[..split].iter().all(|&extent| extent == 1);
        let is_better_in_place = columns >= 4 * lanes && space.copying_outweighs_work(fused);
        space.is_flat = split == 0 || (!is_one_row && wastes_tiles(columns, lanes) && !is_better_in_place);
        if space.is_flat && orientation == Orientation::Map && space.has_little_work_on_rows(fused) {
            space.split = 0;
        }
        space
    }

    /// The kernel's own order, with the columns of a product as the column axes if the axes allow it.
    pub fn for_epilogue(fused: &Fused, columns: usize, lanes: usize) -> Space {
        let mut shape = fused.shape.clone();
        let mut sources: SmallVec<[_; 4]> = (0..shape.len()).map(|axis| (axis, 1)).collect();
        let (mut split, mut left) = (shape.len(), columns);
        while split > 0 && left.is_multiple_of(shape[split - 1]) {
            split -= 1;
            left /= shape[split];
        }
        if left > 1 && split > 0 && shape[split - 1].is_multiple_of(left) {
            shape[split - 1] /= left;
            shape.insert(split, left);
            sources.insert(split - 1, (split - 1, left as isize));
        } else if left > 1 || columns == 1 {
            split = 0;
        }
        let is_flat = split == 0 || wastes_tiles(columns, lanes);
        Space {
            chunk: shape.clone(),
            shape,
            split,
            orientation: Orientation::Map,
            is_flat,
            reuses_columns: false,
            sources,
        }
    }

    pub fn strides(&self, layout: &Layout) -> Strides {
        self.sources.iter().map(|&(axis, step)| layout.strides[axis] * step).collect()
    }

    /// The axes that the values of a domain vary with.
    #[inline]
    pub fn axes(&self, domain: Domain) -> Range<usize> {
        match (domain, self.orientation) {
            (Domain::Uniform, _) => 0..0,
            (Domain::Kept, Orientation::Vertical) => self.split..self.shape.len(),
            (Domain::Kept, _) => 0..self.split,
            (Domain::Element, _) => 0..self.shape.len(),
        }
    }

    /// The axes that tasks divide up, and the reduced ones.
    #[inline]
    pub fn outer_and_reduced(&self) -> (Range<usize>, Range<usize>) {
        let (rows, columns) = (0..self.split, self.split..self.shape.len());
        match self.orientation {
            Orientation::Map => (0..self.shape.len(), 0..0),
            Orientation::Horizontal => (rows, columns),
            Orientation::Vertical => (columns, rows),
        }
    }

    /// The elements between the rows of a box in a view, if the view can serve as a place for it.
    pub fn row_stride(&self, extent: &[usize], strides: &[isize], domain: Domain) -> Option<isize> {
        let axes = self.axes(domain);
        let split = if domain == Domain::Element && !self.is_flat { self.split } else { axes.start };
        let mut expected = 1;
        let mut row_stride = None;
        for axis in axes.rev().filter(|&axis| extent[axis] > 1) {
            if axis < split && row_stride.is_none() {
                expected = *row_stride.insert(strides[axis]);
            } else if strides[axis] != expected {
                return None;
            }
            expected = expected.saturating_mul(extent[axis] as isize);
        }
        Some(row_stride.unwrap_or_else(|| extent[self.split..].iter().product::<usize>() as isize))
    }

    pub fn domain(&self, strides: &[isize]) -> Domain {
        let kept = self.axes(Domain::Kept);
        let moving = (0..strides.len()).filter(|&axis| strides[axis] != 0);
        let domains = moving.map(|axis| if kept.contains(&axis) { Domain::Kept } else { Domain::Element });
        domains.max().unwrap_or(Domain::Uniform)
    }

    /// Whether a chain can reduce what it computes, and so need not store it.
    pub fn can_fold(&self, op: Reduction) -> bool {
        let (rows, columns) = (self.chunk_len(0..self.split), self.chunk_len(self.split..self.shape.len()));
        match self.orientation {
            Orientation::Vertical => op == Reduction::Sum && !self.is_flat && (2..=MAX_FOLDED_ROWS).contains(&rows),
            _ if op == Reduction::Product || (self.is_flat && rows > 1) => false,
            _ => (MIN_HORIZONTAL_RUN..=MAX_FOLDED).contains(&columns),
        }
    }

    /// How many chunks it takes to cover these axes.
    pub fn chunk_count(&self, axes: Range<usize>) -> usize {
        axes.map(|axis| self.shape[axis].div_ceil(self.chunk[axis])).product()
    }

    pub fn chunk_len(&self, axes: Range<usize>) -> usize {
        self.chunk[axes].iter().product()
    }

    /// Whether closing the gaps between its operands' rows would take longer than its ops do on half-empty tiles, as
    /// with a stencil.
    fn copying_outweighs_work(&self, fused: &Fused) -> bool {
        const OPS_PER_COPY: usize = 3;
        let columns = self.chunk_len(self.split..self.shape.len()) as isize;
        let row_stride = |layout| self.row_stride(&self.chunk, &self.strides(layout), Domain::Element);
        let copies = || operand_layouts(fused).filter_map(row_stride).filter(|&stride| stride > columns).count();
        self.orientation == Orientation::Map && quick_op_count(fused).is_some_and(|ops| ops < OPS_PER_COPY * copies())
    }

    /// Whether all the work for each row follows from one load, and is quick. For a few channels, spreading that load
    /// along the row and working on every element then beats spreading each result.
    fn has_little_work_on_rows(&self, fused: &Fused) -> bool {
        let is_per_row = |layout: &&Layout| self.domain(&self.strides(layout)) == Domain::Kept;
        self.shape[self.split..].iter().product::<usize>() <= MAX_CHANNELS
            && quick_op_count(fused).is_some()
            && fused.loads().all(|access| access.lookups.is_empty())
            && operand_layouts(fused).filter(is_per_row).count() == 1
    }

    fn cut(&mut self, fused: &Fused, leader: Option<&Layout>, revisits_rows: bool, budget: usize) {
        let rank = self.shape.len();
        if !revisits_rows && fused.element_count() <= budget {
            return self.chunk.clone_from(&self.shape);
        }
        let (outer, reduced) = self.outer_and_reduced();
        let is_vertical = self.orientation == Orientation::Vertical;
        let row_len = fused.row_len();
        if revisits_rows || (is_vertical && row_len <= MIN_HORIZONTAL_RUN) {
            self.ensure(reduced.rev(), row_len);
        } else if is_vertical {
            self.ensure(reduced.rev(), 8);
        }
        if is_vertical {
            self.ensure(outer.rev(), if revisits_rows && row_len > 512 { 16 } else { 64 });
        }
        // What is read or written once for each long row may as well go one element at a time.
        let is_large = |layout: &&Layout| {
            layout.distinct_len() > budget
                && (row_len < MIN_VERTICAL_RUN || fused.layout_level(layout) == Level::Element)
        };
        for layout in operand_layouts(fused).filter(is_large) {
            let (order, strides) = (self.inside_out(Some(layout)), self.strides(layout));
            let is_transposed = order[0] != rank - 1 && strides[rank - 1] != 0;
            if is_transposed && self.chunk_len(0..rank) <= budget {
                self.ensure(order.into_iter().filter(|&axis| strides[axis] != 0), TRANSPOSED_RUN);
            }
        }
        for (filled, axis) in self.inside_out(leader).into_iter().enumerate() {
            let len = self.chunk_len(0..rank);
            let is_in_place = |layout| self.row_stride(&self.chunk, &self.strides(layout), Domain::Element).is_some();
            if !is_copy(fused)
                && filled >= 2
                && len >= ENOUGH
                && self.chunk[axis] == 1
                && (self.reuses_columns || leader.is_some_and(is_in_place))
            {
                break;
            }
            let room = budget * self.chunk[axis] / len;
            if room < self.shape[axis] {
                let inner = if axis < self.split { len / self.chunk[axis] } else { self.chunk_len(axis + 1..rank) };
                let step = GRAIN >> inner.trailing_zeros().min(GRAIN.ilog2());
                let step = step.min(1 << room.max(1).ilog2());
                // A few chunks are shared among threads more evenly if they are alike.
                let count = self.shape[axis].div_ceil((room / step * step).max(1));
                self.chunk[axis] = self.chunk[axis].max(self.shape[axis].div_ceil(count).next_multiple_of(step));
                break;
            }
            self.chunk[axis] = self.shape[axis];
        }
    }

    /// Grows the chunk along these axes, in turn, until they span `wanted` indices.
    fn ensure(&mut self, axes: impl Iterator<Item = usize>, mut wanted: usize) {
        for axis in axes {
            self.chunk[axis] = self.chunk[axis].max(wanted.min(self.shape[axis]));
            wanted = wanted.div_ceil(self.chunk[axis]);
        }
    }

    /// The axes in the order that the layout has them in memory, innermost first.
    fn inside_out(&self, layout: Option<&Layout>) -> Dims {
        let mut order: Dims = (0..self.shape.len()).rev().collect();
        if let Some(strides) = layout.map(|layout| self.strides(layout)) {
            excubecl_ir::sort_indices(&mut order, |axis| reach(strides[axis]));
        }
        order
    }
}

/// An axis that only repeats counts as outermost.
fn reach(stride: isize) -> usize {
    stride.unsigned_abs().wrapping_sub(1)
}

/// The stores', then the loads'.
fn accesses(fused: &Fused) -> impl Iterator<Item = &Access> {
    fused.stores.iter().map(|store| &store.access).chain(fused.loads())
}

fn operand_layouts(fused: &Fused) -> impl Iterator<Item = &Layout> {
    accesses(fused).flat_map(|access| access.layouts())
}

fn layouts(fused: &Fused) -> impl Iterator<Item = &Layout> {
    let positions = fused.instructions.iter().filter_map(|(instruction, _)| match instruction {
        Instruction::Position(layout) => Some(layout),
        _ => None,
    });
    operand_layouts(fused).chain(positions)
}

/// The layout whose order in memory is followed: the first of the largest that move within a row.
///
/// Short rows can be reduced with vectors along any kept axis, so then one that moves along the result's own wins.
fn leading_layout(fused: &Fused) -> Option<Layout> {
    let has_short_rows = (2..MIN_HORIZONTAL_RUN).contains(&fused.row_len());
    let stored = fused.stores[0].access.layout.strides.iter().position(|&stride| stride == 1);
    let stored = stored.filter(|&axis| has_short_rows && fused.shape[axis] >= TRANSPOSED_RUN);
    let rank = |layout: &Layout| (stored.is_some_and(|axis| layout.strides[axis] != 0), layout.distinct_len());
    let moves_in_rows = |layout: &Layout| fused.layout_level(layout) == Level::Element;
    accesses(fused).map(as_if_in_order).filter(moves_in_rows).min_by_key(|layout| Reverse(rank(layout)))
}

/// How the access would walk if its lookups counted upwards, which keeps the rows of a gathered table innermost.
fn as_if_in_order(access: &Access) -> Layout {
    let mut layout = access.layout.clone();
    for lookup in &access.lookups {
        for (stride, &step) in layout.strides.iter_mut().zip(&lookup.layout.strides) {
            *stride = stride.saturating_add(step.saturating_mul(lookup.axis.stride as isize));
        }
    }
    layout
}

/// `order` has the axes as they are in memory, innermost last.
fn orient(fused: &Fused, order: &[usize], revisits_rows: bool) -> Orientation {
    let Some(&innermost) = order.last().filter(|_| fused.reduced.contains(&true)) else { return Orientation::Map };
    let alike = order.iter().rev().take_while(|&&axis| fused.reduced[axis] == fused.reduced[innermost]);
    let run: usize = alike.map(|&axis| fused.shape[axis]).product();
    let row_len = fused.row_len();
    let row_count = fused.element_count() / row_len;
    let is_vertical = match fused.reduced[innermost] {
        true => run < MIN_HORIZONTAL_RUN && row_count >= 16,
        false => run >= MIN_VERTICAL_RUN || (row_len < MIN_HORIZONTAL_RUN && row_count >= MIN_VERTICAL_RUN),
    };
    match is_vertical && !(revisits_rows && row_len > MAX_VERTICAL_RESIDENT) {
        true => Orientation::Vertical,
        false => Orientation::Horizontal,
    }
}
