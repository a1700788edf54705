//! A tile's product on matrix units, which take f16 and sum in f32.
//!
//! An f16 has more digits than a bf16, but far less range. So wider operands are scaled by a power of two, and each
//! run of the depth checks what it has read. If that did not fit, the run is repeated with a better scale, or by the
//! portable code if none will do. No operand ever loses more than its precision allows.
//!
//! A shader that uses the units must have no atomic operation, because naga then writes invalid SPIR-V. So it stores
//! only whole words.

use excubecl_ir::{Binary, DType, Lane, Layout, Precision};

use super::Plan;
use super::evaluate::position;
use super::frame::{Buffer, Frame, Mode};
use super::panel::{Matrix, splat};
use super::team::Team;
use crate::shader::matrix::{Function, Panel, STEP, STORED_ROWS, STORED_STRIDE, SUBGROUPS, TILE};
use crate::shader::{Condition, THREADS, Value, Variable};

/// With fewer rows, columns or terms, the units would mostly multiply padding.
const MIN_SIDE: usize = 32;
/// How many elements of a panel each thread reads. As f16, they are one load of 16 bytes.
const RUN: usize = TILE * STEP / THREADS;

/// What an f32's exponent field holds for 2^0. Scales are kept as such fields.
const BIAS: usize = 127;
/// The least and greatest sums of the fields of an element and its scale. From 2^-16, a subnormal f16 still has nine
/// bits, and below 2^15 no rounding overflows.
const FITTING: [usize; 2] = [2 * BIAS - 16, 2 * BIAS + 14];
/// Any two scales between these are undone by one normal f32.
const SCALES: [usize; 2] = [BIAS - 50, BIAS + 50];
/// It suits elements from 2^-25 to 64, as most weights and activations are.
const FIRST_SCALE: usize = BIAS + 9;
/// A new scale leaves room for elements that are so many powers of two larger, if it can.
const HEADROOM: usize = 2;

/// How an operand becomes f16.
#[derive(Clone, Copy, PartialEq)]
pub enum Fit {
    AsItIs,
    Scaled,
}

/// How operands of these types go to the units, if a product of these rows, columns and depth is to use them.
pub fn fits(plan: &Plan, dtypes: [DType; 2], sizes: [usize; 3]) -> Option<[Fit; 2]> {
    let fit = |dtype: DType| match dtype {
        _ if dtype == DType::F16 || dtype.bits() <= 8 => Some(Fit::AsItIs),
        _ if dtype == DType::BF16 || plan.precision >= Precision::Bf16 => Some(Fit::Scaled),
        _ => None,
    };
    let is_worthwhile = plan.limits.matrix_size().is_some() && sizes.iter().all(|&size| size >= MIN_SIDE);
    Some([fit(dtypes[0])?, fit(dtypes[1])?]).filter(|_| is_worthwhile)
}

/// One product that a workgroup makes again and again. Each thread gets four rows and four columns of the result.
pub struct Units<'a> {
    frame: &'a Frame<'a>,
    /// The whole workgroup.
    team: Team<'a>,
    scales: [Option<Variable<'a>>; 2],
}

/// One thread's part in filling a panel.
pub enum Feed<'a, 'k> {
    Memory(Reader<'a, 'k>),
    /// A tile that is laid out as a result is, whose columns are the depth.
    Tile([Value<'a>; 16]),
}

/// Reads a run of neighbours for each panel.
pub struct Reader<'a, 'k> {
    matrix: &'k Matrix,
    buffer: Buffer<'a>,
    /// How many elements a load gives: the whole run, or one.
    width: usize,
    /// Where the run starts in the panel: its row or column, and its depth.
    corner: [Value<'a>; 2],
    /// Where its loads are at depth 0.
    starts: Vec<Value<'a>>,
}

/// The extremes among the elements that have been read.
struct Extent<'a> {
    /// Of the bits of the greatest magnitude, so that both are minima.
    complement: Variable<'a>,
    /// One less than the bits of the least magnitude. That wraps for a zero, which fits any scale.
    least: Variable<'a>,
}

impl<'a> Units<'a> {
    /// Every thread of the workgroup must make each call on it.
    pub fn new(frame: &'a Frame<'a>, team: &Team<'a>, fits: [Fit; 2]) -> Units<'a> {
        let scales = fits.map(|fit| (fit == Fit::Scaled).then(|| frame.literal(FIRST_SCALE).variable()));
        Units { frame, team: team.widened(), scales }
    }

    /// Reads the rows or columns from `first` of a matrix. Past its edge it repeats the last, as a `Loader` does.
    pub fn read<'k>(&self, matrix: &'k Matrix, [batch, first]: [Value<'a>; 2]) -> Feed<'a, 'k> {
        let (frame, along_depth) = (self.frame, matrix.lies_along_depth());
        let len = frame.operand(matrix.operand).len;
        let width = if has_whole_runs(matrix) && len.is_multiple_of(RUN) { RUN } else { 1 };
        let (line, run) = self.team.thread.div_rem(if along_depth { STEP / RUN } else { TILE / RUN });
        let corner = if along_depth { [line, run * RUN] } else { [run * RUN, line] };
        let (loads, outer_width) = if along_depth { (1, 1) } else { (RUN / width, width) };
        let (start, last) = (position(frame, &matrix.batch, batch), frame.count(matrix.outer.len()) - outer_width);
        let starts = (0..loads).map(|at| start + position(frame, &matrix.outer, (first + corner[0] + at).min(last)));
        let buffer = frame.buffer(matrix.operand, 0..len, width, Mode::Read);
        Feed::Memory(Reader { matrix, buffer, width, corner, starts: starts.collect() })
    }

    /// Adds the product over a run of the depth to `sums`, which has a vector for each row. `portable` does the same.
    pub fn multiply(
        &self,
        feeds: [&Feed<'a, '_>; 2],
        depths: [Value<'a>; 2],
        sums: &[Variable<'a>],
        portable: impl FnOnce(),
    ) {
        const TRY: usize = 0;
        const DONE: usize = 1;
        const GIVE_UP: usize = 2;
        let frame = self.frame;
        if self.scales.iter().all(Option::is_none) {
            self.accumulate(feeds, depths);
            return self.drain(sums);
        }
        let state = frame.literal(TRY).variable();
        frame.repeat_while(
            || state.get().equals(TRY),
            || {
                let extents = self.accumulate(feeds, depths);
                let minima = extents.iter().flat_map(|extent| [extent.complement, extent.least]);
                self.team.combine(&minima.map(|minimum| (Binary::Min, minimum)).collect::<Vec<_>>());
                let scaled = || self.scales.iter().flatten().zip(&extents);
                let all_fit = || {
                    let each = scaled().map(|(scale, extent)| extent.fits(scale.get()));
                    each.reduce(|all, fits| all & fits).expect("an operand is scaled")
                };
                let did_fit = all_fit();
                frame.when(did_fit, || self.drain(sums));
                for (scale, extent) in scaled() {
                    scale.set(extent.fits(scale.get()).select(scale.get(), extent.best_scale(frame)));
                }
                state.set(did_fit.select(DONE, all_fit().select(TRY, GIVE_UP)));
            },
        );
        frame.when(state.get().equals(GIVE_UP), portable);
    }

    /// Leaves the product in the units. Gives the extent of what this thread read of each scaled operand.
    fn accumulate(&self, feeds: [&Feed<'a, '_>; 2], [start, end]: [Value<'a>; 2]) -> Vec<Extent<'a>> {
        let frame = self.frame;
        let panels = [0, 1].map(|side| Panel { side, along_depth: feeds[side].lies_along_depth() });
        let extents = self.scales.map(|scale| scale.map(|_| Extent::new(frame)));
        // The next panels are on their way from memory while these are multiplied.
        let fetched =
            feeds.map(|feed| feed.fetch(frame, start, end).into_iter().map(Value::variable).collect::<Vec<_>>());
        self.call(Function::Clear, &[]);
        frame.count_up(start, end, STEP, |first| {
            for side in 0..2 {
                let write = |place: Value<'a>, elements: &[Value<'a>]| {
                    let scaled = self.scales[side].zip(extents[side].as_ref());
                    self.fill(place, elements, scaled);
                };
                match feeds[side] {
                    Feed::Memory(reader) => {
                        let run: Vec<_> = fetched[side].iter().map(|element| element.get()).collect();
                        write(place_in(panels[side], reader.corner), &run);
                    }
                    Feed::Tile(elements) => {
                        let ([row, column], done) = (self.own_corner(), first - start);
                        frame.when((column - done).less(STEP), || {
                            for (at, elements) in elements.chunks(4).enumerate() {
                                write(place_in(panels[side], [row + at, column - done]), elements);
                            }
                        });
                    }
                }
                let next = feeds[side].fetch(frame, first + STEP, end);
                fetched[side].iter().zip(next).for_each(|(element, next)| element.set(next));
            }
            frame.barrier();
            let subgroup = self.subgroup();
            frame.when(subgroup.less(SUBGROUPS), || _ = self.call(Function::Multiply(panels), &[subgroup]));
            frame.barrier();
        });
        extents.into_iter().flatten().collect()
    }

    fn fill(&self, place: Value<'a>, elements: &[Value<'a>], scaled: Option<(Variable<'a>, &Extent<'a>)>) {
        let mut elements = elements.to_vec();
        if let Some((scale, extent)) = scaled {
            extent.include(&elements);
            elements.iter_mut().for_each(|element| *element = *element * power_of_two(scale.get()));
        }
        for (at, four) in elements.chunks(4).enumerate() {
            let words = four.iter().map(|element| element.bitcast(Lane::U32));
            self.call(Function::Fill, &[place + 4 * at].into_iter().chain(words).collect::<Vec<_>>());
        }
    }

    /// Adds what the units hold to `sums`, through shared memory.
    fn drain(&self, sums: &[Variable<'a>]) {
        let (frame, [row, column]) = (self.frame, self.own_corner());
        let undo = |field: Value<'a>, scale: &Variable<'a>| field + BIAS - scale.get();
        let unscale = splat(power_of_two(self.scales.iter().flatten().fold(frame.literal(BIAS), undo)));
        let ((own_half, row), subgroup) = (row.div_rem(STORED_ROWS), self.subgroup());
        frame.count_up(0, TILE / STORED_ROWS, 1, |half| {
            frame.when((subgroup / 2).equals(half), || _ = self.call(Function::Store, &[subgroup]));
            frame.barrier();
            frame.when(own_half.equals(half), || {
                for (at, sum) in sums.iter().enumerate() {
                    let first = (row + at) * STORED_STRIDE + column;
                    let four = [0, 1, 2, 3].map(|at| self.call(Function::Stored, &[first + at]).bitcast(Lane::F32));
                    sum.set(Value::vector(&four).fma(unscale, sum.get()));
                }
            });
            frame.barrier();
        });
    }

    /// The first row and column of this thread's results.
    fn own_corner(&self) -> [Value<'a>; 2] {
        let (row_quad, column_quad) = self.team.thread.div_rem(TILE / 4);
        [row_quad * 4, column_quad * 4]
    }

    fn subgroup(&self) -> Value<'a> {
        let (thread, size) = self.frame.thread_by_subgroup();
        thread / size
    }

    fn call(&self, function: Function, operands: &[Value<'a>]) -> Value<'a> {
        self.frame.call(function, self.frame.limits().matrix_size().expect("the device has units"), operands)
    }
}

impl<'a> Feed<'a, '_> {
    fn lies_along_depth(&self) -> bool {
        match self {
            Feed::Memory(reader) => reader.matrix.lies_along_depth(),
            Feed::Tile(_) => true,
        }
    }

    /// What it reads from memory for the panel that starts at this depth. From `end` on, that is zeros.
    fn fetch(&self, frame: &'a Frame<'a>, first: Value<'a>, end: Value<'a>) -> Vec<Value<'a>> {
        let Feed::Memory(Reader { matrix, buffer, width, corner, starts }) = self else { return Vec::new() };
        let (loads, depth_width) = if matrix.lies_along_depth() { (RUN / width, *width) } else { (1, 1) };
        let (mut run, zero) = (Vec::new(), frame.literal(0).bitcast(Lane::F32));
        for index in (0..loads).map(|at| first + corner[1] + at) {
            let step = position(frame, &matrix.depth, index.min(end - depth_width));
            let elements = starts.iter().flat_map(|&start| buffer.load(start + step));
            run.extend(elements.map(|element| index.less(end).select(element.convert(Lane::F32), zero)));
        }
        run
    }
}

impl<'a> Extent<'a> {
    fn new(frame: &'a Frame<'a>) -> Extent<'a> {
        let [complement, least] = [(); 2].map(|()| frame.literal(u32::MAX as usize).variable());
        Extent { complement, least }
    }

    fn include(&self, elements: &[Value<'a>]) {
        for magnitude in elements.iter().map(|element| element.bitcast(Lane::U32) & i32::MAX as usize) {
            self.complement.set(self.complement.get().min(magnitude ^ u32::MAX as usize));
            self.least.set(self.least.get().min(magnitude - 1));
        }
    }

    /// The least and greatest exponent fields. No scale fits that of a subnormal, an infinity or a NaN.
    fn fields(&self) -> [Value<'a>; 2] {
        [self.least.get() >> 23, (self.complement.get() ^ u32::MAX as usize) >> 23]
    }

    fn fits(&self, scale: Value<'a>) -> Condition<'a> {
        let [least, greatest] = self.fields();
        !(least + scale).less(FITTING[0]) & (greatest + scale).less(FITTING[1] + 1)
    }

    fn best_scale(&self, frame: &'a Frame<'a>) -> Value<'a> {
        let highest = frame.literal(FITTING[1]) - self.fields()[1];
        let best = self.fits(highest - HEADROOM).select(highest - HEADROOM, highest);
        best.less(SCALES[0]).select(SCALES[0], best.min(SCALES[1]))
    }
}

fn power_of_two(field: Value) -> Value {
    (field << 23).bitcast(Lane::F32)
}

fn place_in<'a>(panel: Panel, [outer, depth]: [Value<'a>; 2]) -> Value<'a> {
    let [outer_stride, depth_stride] = panel.strides();
    outer * outer_stride + depth * depth_stride + panel.start()
}

/// Whether every run of a matrix is one aligned stretch of memory.
fn has_whole_runs(matrix: &Matrix) -> bool {
    let Matrix { batch, outer, depth, .. } = matrix;
    let (along, across) = if matrix.lies_along_depth() { (depth, outer) } else { (outer, depth) };
    let is_aligned = |layout: &Layout, axes: usize| {
        layout.axes().take(axes).all(|(size, stride)| size == 1 || stride.unsigned_abs().is_multiple_of(RUN))
    };
    along.axes().last().is_some_and(|(size, stride)| stride == 1 && size.is_multiple_of(RUN))
        && is_aligned(along, along.rank() - 1)
        && is_aligned(across, across.rank())
        && is_aligned(batch, batch.rank())
        && batch.offset.is_multiple_of(RUN)
}
