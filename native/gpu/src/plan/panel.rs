//! The inner step of a matrix product: a panel of each operand goes through shared memory, and each thread
//! multiplies a block of them in its registers.

use excubecl_ir::{Lane, Layout};

use super::evaluate::position;
use super::frame::{Buffer, Frame, Mode};
use crate::shader::{Array, THREADS, Value, Variable};

/// How much of the summed dimension a panel holds. Two of the largest fit 16 KiB.
pub const DEPTH: usize = 16;

/// An operand as a batch of matrices. Only `batch` has an offset.
pub struct Matrix {
    pub operand: usize,
    pub batch: Layout,
    /// Its rows or columns.
    pub outer: Layout,
    pub depth: Layout,
}

/// `[DEPTH, quads]` vectors of four neighbours along the outer dimension.
#[derive(Clone, Copy)]
pub struct Panel<'a> {
    array: Array<'a>,
    quads: usize,
}

/// One thread's part in filling a panel from a run of a matrix's rows or columns.
pub struct Loader<'a, 'k> {
    frame: &'a Frame<'a>,
    matrix: &'k Matrix,
    buffer: Buffer<'a>,
    panel: Panel<'a>,
    thread: Value<'a>,
    /// The depth and quad of each vector that it loads, and where its elements are at depth 0.
    vectors: Vec<(Value<'a>, Value<'a>, [Value<'a>; 4])>,
}

impl Matrix {
    /// Whether its neighbours along the summed dimension are the closer ones in memory.
    pub fn lies_along_depth(&self) -> bool {
        let gap = |layout: &Layout| layout.strides.last().map_or(0, |stride| stride.unsigned_abs()).wrapping_sub(1);
        gap(&self.depth) < gap(&self.outer)
    }
}

impl<'a> Panel<'a> {
    pub fn new(frame: &'a Frame<'a>, quads: usize) -> Panel<'a> {
        Panel { array: frame.shared(Lane::F32, 4, DEPTH * (quads + 1)), quads }
    }

    /// A spare vector in each row puts threads that write down a column in different banks.
    pub fn at(self, depth: Value<'a>, quad: Value<'a>) -> Variable<'a> {
        self.array.at(depth * (self.quads + 1) + quad)
    }
}

impl<'a, 'k> Loader<'a, 'k> {
    /// Past the matrix's edge it repeats the last row or column, whose results nobody keeps.
    pub fn new(
        frame: &'a Frame<'a>,
        matrix: &'k Matrix,
        panel: Panel<'a>,
        thread: Value<'a>,
        [batch, first]: [Value<'a>; 2],
    ) -> Self {
        // Neighbouring threads take neighbours in memory.
        let along_depth = frame.word(matrix.lies_along_depth().into()).equals(1);
        let (start, last) = (position(frame, &matrix.batch, batch), frame.count(matrix.outer.len()) - 1);
        let vectors = (0..DEPTH * panel.quads).step_by(THREADS).map(|round| {
            let slot = (thread + round) & (DEPTH * panel.quads - 1);
            let ((down, deep), (deeper, across)) = (slot.div_rem(DEPTH), slot.div_rem(panel.quads));
            let (depth, quad) = (along_depth.select(deep, deeper), along_depth.select(down, across));
            let outer = |at: usize| start + position(frame, &matrix.outer, (first + quad * 4 + at).min(last));
            (depth, quad, [0, 1, 2, 3].map(outer))
        });
        Loader {
            frame,
            matrix,
            buffer: frame.whole(matrix.operand, Mode::Read),
            panel,
            thread,
            vectors: vectors.collect(),
        }
    }

    /// Reads its vectors, with `index` giving the place in the summed dimension of each depth. From `end` on
    /// they are zeros.
    pub fn fetch(&self, index: impl Fn(Value<'a>) -> Value<'a>, end: Value<'a>) -> Vec<Value<'a>> {
        let fetch = |&(depth, _, starts): &(Value<'a>, _, [Value<'a>; 4])| {
            let index = index(depth);
            let step = position(self.frame, &self.matrix.depth, index.min(end - 1));
            let elements = starts.map(|start| self.buffer.get(start + step).convert(Lane::F32));
            index.less(end).select(Value::vector(&elements), zeros(self.frame))
        };
        self.vectors.iter().map(fetch).collect()
    }

    pub fn fill(&self, fetched: impl IntoIterator<Item = Value<'a>>) {
        self.frame.when(self.thread.less(DEPTH * self.panel.quads), || {
            for (&(depth, quad, _), vector) in self.vectors.iter().zip(fetched) {
                self.panel.at(depth, quad).set(vector);
            }
        });
    }
}

pub fn zeros<'a>(frame: &'a Frame<'a>) -> Value<'a> {
    splat(frame.literal(0).bitcast(Lane::F32))
}

pub fn splat(value: Value) -> Value {
    Value::vector(&[value; 4])
}

/// Once the panels are filled, adds the product of some quads of rows and one of columns to `sums`, which has a
/// vector for each row. The panels may then be filled again.
pub fn multiply<'a>(
    frame: &'a Frame<'a>,
    [lhs, rhs]: [Panel<'a>; 2],
    row_quads: &[Value<'a>],
    column_quad: Value<'a>,
    sums: &[Variable<'a>],
) {
    frame.barrier();
    let mut running: Vec<_> = sums.iter().map(|sum| sum.get()).collect();
    for depth in (0..DEPTH).map(|depth| frame.literal(depth)) {
        let columns = rhs.at(depth, column_quad).get();
        let rows = row_quads.iter().flat_map(|&quad| lhs.at(depth, quad).get().components(4));
        running.iter_mut().zip(rows).for_each(|(sum, row)| *sum = splat(row).fma(columns, *sum));
    }
    sums.iter().zip(running).for_each(|(sum, value)| sum.set(value));
    frame.barrier();
}

/// Fills the panels and multiplies them, over a run of the summed dimension.
pub fn multiply_run<'a>(
    [lhs, rhs]: [&Loader<'a, '_>; 2],
    [start, end]: [Value<'a>; 2],
    [row_quad, column_quad]: [Value<'a>; 2],
    sums: &[Variable<'a>],
) {
    lhs.frame.count_up(start, end, DEPTH, |first| {
        [lhs, rhs].iter().for_each(|loader| loader.fill(loader.fetch(|at| first + at, end)));
        multiply(lhs.frame, [lhs.panel, rhs.panel], &[row_quad], column_quad, sums);
    });
}
