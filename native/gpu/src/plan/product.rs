//! Matrix products, and so convolutions, whose rows and depth have several axes.
//!
//! A workgroup computes one tile of the result. For integers, or too few rows or columns for a tile, each element
//! is a reduction instead. Too few tiles to fill the device are also cut along the depth.

use excubecl_ir::{Binary, Fused, Instruction, Lane, Layout, Product, Reduction, Role, Store};

use super::evaluate::is_vector;
use super::frame::{Frame, Lanes, Mode};
use super::fused::{self, access, reshape, run, vector_width, with_general_rank, with_rank};
use super::panel::{DEPTH, Loader, Matrix, Panel, multiply, multiply_run, zeros};
use super::reduce::{self, Epilogue};
use super::team::Team;
use super::units::{self, Fit, Units};
use super::{BUSY_WORKGROUPS, Plan, Planned};
use crate::shader::{THREADS, Value, Variable, matrix};

/// A product of no more steps of [`Tile::SQUARE`] than this takes the general shader: 256 x 256 x 256.
const SMALL_STEPS: usize = 256;
/// Sums of this many terms are added up apart, so that rounding error grows with this and not the depth.
const BLOCK_DEPTH: usize = 256;
/// The most depth that one workgroup takes, for the same reason.
const MAX_DEPTH: usize = BLOCK_DEPTH * BLOCK_DEPTH;
/// With fewer rows or columns than this, a tile would mostly multiply padding.
const MIN_TILED: usize = 8;

/// Each thread has four columns of `4 * row_quads` rows.
#[derive(Clone, Copy)]
struct Tile {
    threads_across: usize,
    row_quads: usize,
}

impl Tile {
    const SQUARE: Tile = Tile { threads_across: 16, row_quads: 1 };
    /// Eleven multiply-adds to each word read from shared memory, against eight.
    const LARGE: Tile = Tile { threads_across: 16, row_quads: 2 };
    const TALL: Tile = Tile { threads_across: 8, row_quads: 1 };
    const WIDE: Tile = Tile { threads_across: 32, row_quads: 1 };

    fn threads_down(self) -> usize {
        THREADS / self.threads_across
    }

    fn rows(self) -> usize {
        4 * self.row_quads * self.threads_down()
    }

    fn columns(self) -> usize {
        4 * self.threads_across
    }
}

struct Tiling {
    matrices: [Matrix; 2],
    tile: Tile,
    /// The depth that each workgroup takes.
    part_len: usize,
    /// If the matrix units multiply. The tile is then square.
    fits: Option<[Fit; 2]>,
}

/// What a workgroup multiplies.
#[derive(Clone, Copy)]
struct Share<'a> {
    /// The batch and the first row, and the batch and the first column.
    corners: [[Value<'a>; 2]; 2],
    depths: [Value<'a>; 2],
}

/// An epilogue whose operands span too many buffers runs after the product, as a kernel that can be halved.
pub fn plan(plan: &mut Plan, product: &Product, operands: [usize; 2], epilogue: &Fused) -> Planned {
    plan.or_in_parts(
        |plan| plan_whole(plan, product, operands, epilogue),
        |plan| {
            let result = plan.scratch(product.lane, epilogue.element_count());
            plan_whole(plan, product, operands, &plain_store(result, product.lane, epilogue.element_count()))?;
            let mut rest = epilogue.clone();
            for (instruction, _) in
                rest.instructions.iter_mut().filter(|(instruction, _)| *instruction == Instruction::Product)
            {
                *instruction = Instruction::Load(access(result, Layout::contiguous(&epilogue.shape)));
            }
            fused::plan(plan, &rest)
        },
    )
}

/// The epilogue that only writes the product.
pub fn plain_store(output: usize, lane: Lane, len: usize) -> Fused {
    Fused {
        shape: [len][..].into(),
        reduced: vec![false],
        instructions: vec![(Instruction::Product, lane)],
        stores: vec![Store { value: 0, access: access(output, Layout::contiguous(&[len])) }],
    }
}

fn plan_whole(plan: &mut Plan, product: &Product, operands: [usize; 2], epilogue: &Fused) -> Planned {
    let [batch, rows, columns, depth] =
        [Role::Batch, Role::Row, Role::Column, Role::Depth].map(|role| product.size(role));
    let count = batch * rows * columns;
    let tiles = |tile: Tile| batch * rows.div_ceil(tile.rows()) * columns.div_ceil(tile.columns());
    let small = tiles(Tile::SQUARE).saturating_mul(depth.div_ceil(DEPTH)) <= SMALL_STEPS;
    let general = small || plan.general;
    let epilogue =
        &if general { with_general_rank(epilogue) } else { reshape(epilogue, |layout| with_rank(layout, 1)) };
    if !product.lane.is_float() || (rows.min(columns) < MIN_TILED && !(small && plan.general)) {
        let factors = [(operands[0], product.lhs.clone()), (operands[1], product.rhs.clone())];
        return sum_products(plan, &factors, product.lane, product.axes(Role::Depth).start, epilogue);
    }
    let dtypes = operands.map(|operand| plan.operands[operand].dtype);
    let fits = units::fits(plan, dtypes, [rows, columns, depth]).filter(|_| !(small && plan.general));
    // The units are quick only with wide loads, which are worth a shader of their own.
    let general = general && fits.is_none();
    let tile = match () {
        _ if general || fits.is_some() => Tile::SQUARE,
        _ if columns <= Tile::TALL.columns() => Tile::TALL,
        _ if rows <= Tile::WIDE.rows() => Tile::WIDE,
        _ if rows >= Tile::LARGE.rows() && tiles(Tile::LARGE) >= BUSY_WORKGROUPS / 4 => Tile::LARGE,
        _ => Tile::SQUARE,
    };
    let wanted_parts = if general { 1 } else { (BUSY_WORKGROUPS / 4 / tiles(tile)).min(depth / BLOCK_DEPTH).max(1) };
    let part_len = depth.div_ceil(wanted_parts).next_multiple_of(matrix::STEP).min(MAX_DEPTH);
    let parts = depth.div_ceil(part_len);
    let matrix = |operand, layout: &Layout, outer| {
        let [batch, outer, depth] = [Role::Batch, outer, Role::Depth]
            .map(|role| with_rank(&layout.select(product.axes(role)), if general { 3 } else { 1 }));
        Matrix { operand, batch, outer: Layout { offset: 0, ..outer }, depth: Layout { offset: 0, ..depth } }
    };
    let matrices = [matrix(operands[0], &product.lhs, Role::Row), matrix(operands[1], &product.rhs, Role::Column)];
    let tiling = Tiling { matrices, tile, part_len, fits };
    let is_aligned = !general && columns.is_multiple_of(4);
    if let Some(width) = fused_width(plan, epilogue, is_aligned, fits.is_some()).filter(|_| parts == 1) {
        return plan.dispatch(tiles(tile), |frame, workgroup| {
            tiling.run(frame, workgroup, width, |_, flat, values| run(frame, epilogue, flat, width, Some(values)));
        });
    }
    let (partials, width) = (plan.scratch(Lane::F32, parts * count), if is_aligned { 4 } else { 1 });
    plan.dispatch(parts * tiles(tile), |frame, workgroup| {
        let buffer = frame.buffer(partials, 0..parts * count, width, Mode::Write);
        tiling
            .run(frame, workgroup, width, |part, flat, values| buffer.store(part * frame.count(count) + flat, &values));
    })?;
    sum_products(plan, &[(partials, Layout::contiguous(&[parts, count]).select([1, 0]))], Lane::F32, 1, epilogue)
}

/// How many results the epilogue takes at a time, unless it must store whole words and cannot.
fn fused_width(plan: &Plan, epilogue: &Fused, is_aligned: bool, needs_whole_words: bool) -> Option<usize> {
    let last = epilogue.shape.len() - 1;
    let is_aligned = is_aligned && epilogue.shape[last].is_multiple_of(4);
    let accesses = epilogue.stores.iter().map(|store| &store.access);
    let narrow: Vec<_> = accesses.filter(|access| plan.operands[access.operand].dtype.size() < 4).collect();
    if !needs_whole_words || narrow.is_empty() {
        return Some(if is_aligned { vector_width(epilogue, epilogue.shape[last]) } else { 1 });
    }
    (is_aligned && narrow.iter().all(|access| is_vector(&access.layout, &access.lookups, last))).then_some(4)
}

/// Multiplies the factors, which have one shape, and sums all but the first `kept` axes into the epilogue.
fn sum_products(plan: &mut Plan, factors: &[(usize, Layout)], lane: Lane, kept: usize, epilogue: &Fused) -> Planned {
    let shape = factors[0].1.shape.clone();
    let mut instructions = vec![(Instruction::Position(Layout::reducing(&shape, |axis| axis >= kept)), Lane::U32)];
    let mut push = |instruction, lane| {
        instructions.push((instruction, lane));
        instructions.len() - 1
    };
    let mut term = None;
    for (operand, layout) in factors {
        let loaded = push(Instruction::Load(access(*operand, layout.clone())), plan.lane(*operand));
        let factor = push(Instruction::Convert(loaded), lane);
        term = Some(term.map_or(factor, |term| push(Instruction::Binary(Binary::Multiply, term, factor), lane)));
    }
    let value = push(Instruction::Reduce(Reduction::Sum, term.expect("there is a factor")), lane);
    let reduced = (0..shape.len()).map(|axis| axis >= kept).collect();
    let fused = Fused { shape, reduced, instructions, stores: Vec::new() };
    reduce::plan(plan, &fused, Some(Epilogue { code: epilogue, index: 0, value }))
}

impl Tiling {
    /// Computes a workgroup's tile. `emit` gets the part of the depth, a flat index and `width` results from there.
    fn run<'a>(
        &self,
        frame: &'a Frame<'a>,
        workgroup: Value<'a>,
        width: usize,
        emit: impl FnOnce(Value<'a>, Value<'a>, Lanes<'a>),
    ) {
        let (tile, [lhs, rhs]) = (self.tile, &self.matrices);
        let (rows, columns) = (lhs.outer.len(), rhs.outer.len());
        let (rest, across) = workgroup.div_rem(frame.count(columns.div_ceil(tile.columns())));
        let (rest, down) = rest.div_rem(frame.count(rows.div_ceil(tile.rows())));
        let (part, batch) = rest.div_rem(frame.count(lhs.batch.len()));
        let (first_row, first_column) = (down * tile.rows(), across * tile.columns());
        let start = part * frame.count(self.part_len);
        let end = (start + frame.count(self.part_len)).min(frame.count(lhs.depth.len()));
        let share = Share { corners: [[batch, first_row], [batch, first_column]], depths: [start, end] };
        let totals: Vec<_> = (0..4 * tile.row_quads).map(|_| zeros(frame).variable()).collect();
        let [row_quad, column_quad] = match self.fits {
            Some(fits) => self.sum_on_units(frame, fits, share, &totals),
            None => self.sum(frame, share, &totals),
        };

        // In an array, so that the epilogue is written once and not for each result.
        let per_row = 4 / width;
        let results = frame.private(Lane::F32, width, totals.len() * per_row);
        let elements: Vec<_> = totals.iter().flat_map(|total| total.get().components(4)).collect();
        elements.chunks(width).enumerate().for_each(|(at, values)| results.at(at).set(Value::vector(values)));
        let (rows, columns) = (frame.count(rows), frame.count(columns));
        frame.count_up(0, totals.len() * per_row, 1, |at| {
            let (own_row, own_column) = at.div_rem(per_row);
            let (quad, in_quad) = own_row.div_rem(4);
            let row = first_row + (row_quad + quad * tile.threads_down()) * 4 + in_quad;
            let column = first_column + column_quad * 4 + own_column;
            frame.when(row.less(rows) & column.less(columns), || {
                emit(part, (batch * rows + row) * columns + column, results.at(at).get().components(width));
            });
        });
    }

    /// Adds a thread's results to `totals`, and gives its first quad of rows and its quad of columns.
    fn sum<'a>(&self, frame: &'a Frame<'a>, share: Share<'a>, totals: &[Variable<'a>]) -> [Value<'a>; 2] {
        let (tile, thread, [start, end]) = (self.tile, frame.thread(), share.depths);
        let (row_quad, column_quad) = thread.div_rem(tile.threads_across);
        let row_quads: Vec<_> = (0..tile.row_quads).map(|at| row_quad + at * tile.threads_down()).collect();
        let (panels, loaders) = self.loaders(frame, thread, share);
        let fetch = |first: Value<'a>| loaders.iter().flat_map(move |loader| loader.fetch(|depth| first + depth, end));
        // The next panels are on their way from memory while these are multiplied.
        let fetched: Vec<_> = fetch(start).map(Value::variable).collect();
        in_blocks(frame, share.depths, totals, |[start, end], sums| {
            frame.count_up(start, end, DEPTH, |first| {
                let mut vectors = fetched.iter().map(|vector| vector.get()).collect::<Vec<_>>().into_iter();
                loaders.iter().for_each(|loader| loader.fill(&mut vectors));
                fetched.iter().zip(fetch(first + DEPTH)).for_each(|(vector, next)| vector.set(next));
                multiply(frame, panels, &row_quads, column_quad, sums);
            });
        });
        [row_quad, column_quad]
    }

    /// As [`Tiling::sum`].
    fn sum_on_units<'a>(
        &self,
        frame: &'a Frame<'a>,
        fits: [Fit; 2],
        share: Share<'a>,
        totals: &[Variable<'a>],
    ) -> [Value<'a>; 2] {
        let team = Team::new(frame, self.tile.threads_across, 1);
        let (units, quads) = (Units::new(frame, &team, fits), [team.number, team.member]);
        let feeds = [0, 1].map(|side| units.read(&self.matrices[side], share.corners[side]));
        in_blocks(frame, share.depths, totals, |depths, sums| {
            units.multiply(feeds.each_ref(), depths, sums, || {
                multiply_run(self.loaders(frame, team.thread, share).1.each_ref(), depths, quads, sums);
            });
        });
        quads
    }

    fn loaders<'a>(
        &self,
        frame: &'a Frame<'a>,
        thread: Value<'a>,
        share: Share<'a>,
    ) -> ([Panel<'a>; 2], [Loader<'a, '_>; 2]) {
        let panels = [self.tile.rows(), self.tile.columns()].map(|size| Panel::new(frame, size / 4));
        (panels, [0, 1].map(|side| Loader::new(frame, &self.matrices[side], panels[side], thread, share.corners[side])))
    }
}

/// Has `add` sum each block of the depth from zero, and adds those sums to `totals`.
fn in_blocks<'a>(
    frame: &'a Frame<'a>,
    [start, end]: [Value<'a>; 2],
    totals: &[Variable<'a>],
    add: impl FnOnce([Value<'a>; 2], &[Variable<'a>]),
) {
    frame.count_up(start, end, BLOCK_DEPTH, |block| {
        let sums: Vec<_> = totals.iter().map(|_| zeros(frame).variable()).collect();
        add([block, (block + BLOCK_DEPTH).min(end)], &sums);
        totals.iter().zip(sums).for_each(|(total, sum)| total.set(total.get() + sum.get()));
    });
}
