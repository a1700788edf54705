//! Finds the keys that masks rule out for a group of queries, and applies the masks to the rest.
//!
//! Keys are skipped on a guess. Their span carries a bound on their scores, and the guess stands only if that leaves
//! them no weight beside the keys that were visited.

use std::ops::Range;

use fearless_simd::Level;
use fearless_simd::prelude::*;
use smallvec::SmallVec;

use excubecl_host::{Input, dispatch, widen};
use excubecl_ir::{Attention, DType, KeyTest, Lane, Layout, Mask, Type};

use super::{GROUP_QUERIES, Rows};
use crate::axes::Axes;
use crate::tile::{MAX_TERMS, Sums};
use crate::vector::{MAX_LANES, load, store};

/// A fill or a bias that is no greater than this is taken to rule a key out.
const RULING_OUT: f32 = -1000.0;

/// A score this far below its row's greatest has a weight of 0 in f32.
const VANISHING: f64 = 104.0;

/// Room for a block of keys and a group's other diagonals, in whole vectors.
const RUN_ROOM: usize = MAX_TERMS + 2 * MAX_LANES;

/// One operand of a mask.
struct Grid {
    input: usize,
    dtype: DType,
    offset: usize,
    batch: Axes,
    query_stride: isize,
    key_stride: isize,
}

/// The distinct elements of part of a grid: one run if the rows are equal or shifted copies, else one for each row.
struct Runs {
    start: *const u8,
    dtype: DType,
    count: usize,
    len: usize,
    /// From run to run, and within one.
    strides: [isize; 2],
    /// How far into its run the first row starts. Each later row starts one earlier.
    lead: usize,
}

impl Runs {
    /// Widens part of a run.
    #[inline]
    fn read<'a>(&self, level: Level, run: usize, part: Range<usize>, to: &'a mut [u32]) -> &'a [u32] {
        assert!(run < self.count && part.end <= self.len);
        let position = run as isize * self.strides[0] + part.start as isize * self.strides[1];
        let (from, to) = (self.start.wrapping_offset(position * self.dtype.size() as isize), &mut to[..part.len()]);
        // SAFETY: the runs are inside a verified operand, whose lane has 32 bits.
        unsafe { widen(level, self.dtype, from, self.strides[1], to.as_mut_ptr().cast(), to.len()) };
        to
    }
}

pub struct MaskPlan {
    tests: Vec<(KeyTest, Grid)>,
    biases: Vec<Grid>,
    fill: f32,
    replaces: bool,
}

impl MaskPlan {
    pub fn new(mask: &Mask, first_input: usize, inputs: &[Type]) -> MaskPlan {
        let grid = |layout: &Layout, input: usize| {
            let rank = layout.rank() - 2;
            let (query_stride, key_stride) = (layout.strides[rank], layout.strides[rank + 1]);
            let batch = Axes::new(layout, 0..rank);
            Grid { input, dtype: inputs[input].dtype, offset: layout.offset, batch, query_stride, key_stride }
        };
        let first_bias = first_input + mask.tests.len();
        MaskPlan {
            tests: mask.tests.iter().zip(first_input..).map(|((test, layout), at)| (*test, grid(layout, at))).collect(),
            biases: mask.biases.iter().zip(first_bias..).map(|(layout, at)| grid(layout, at)).collect(),
            fill: mask.fill.to_float(Lane::F32) as f32,
            replaces: mask.replaces,
        }
    }
}

/// No score is greater than both `constant` and its scaled product plus `added`.
#[derive(Clone, Copy)]
struct Bound {
    added: f64,
    constant: f64,
}

impl Bound {
    const NONE: Bound = Bound { added: f64::NEG_INFINITY, constant: f64::NEG_INFINITY };
    const PRODUCT: Bound = Bound { added: 0.0, ..Bound::NONE };

    /// Allows for the rounding of a sum in f32.
    fn plus(self, term: f32) -> Bound {
        let term = f64::from(term) * (1.0 + 1e-6f64.copysign(term.into()));
        Bound { added: self.added + term, constant: self.constant + term }
    }

    fn max(self, other: Bound) -> Bound {
        Bound { added: self.added.max(other.added), constant: self.constant.max(other.constant) }
    }

    fn is_none(self) -> bool {
        self.added.max(self.constant) == f64::NEG_INFINITY
    }
}

/// The keys that a group of queries should visit.
#[derive(Clone)]
pub struct Span {
    pub keys: Range<usize>,
    skipped: Bound,
}

impl Span {
    /// Whether any key outside it may have a score above -inf.
    pub fn is_guess(&self) -> bool {
        !self.skipped.is_none()
    }

    /// Whether the other keys have no weight in a row whose greatest score is `greatest`, if no scaled product is
    /// above `ceiling`.
    pub fn is_enough(&self, greatest: f32, ceiling: f32) -> bool {
        let Bound { added, constant } = self.skipped;
        let vanishes = |score: f64| score < f64::from(greatest) - VANISHING;
        vanishes(constant) && (added == f64::NEG_INFINITY || vanishes(f64::from(ceiling) + added))
    }
}

/// The masks of one run of a kernel. They remember their last answers, which under padding serve all of a prompt's heads.
#[derive(Clone)]
pub struct Masks<'a> {
    level: Level,
    plans: &'a [MaskPlan],
    inputs: &'a [Input<'a>],
    keys: usize,
    last_span: Option<(Rows, Span)>,
    /// Scores that no mask changes.
    last_clear: Option<(Rows, Range<usize>)>,
}

impl<'a> Masks<'a> {
    /// # Safety
    /// These are a verified kernel's, and only a group of its queries is ever asked about.
    pub unsafe fn new(level: Level, plans: &'a [MaskPlan], inputs: &'a [Input<'a>], keys: usize) -> Self {
        Masks { level, plans, inputs, keys, last_span: None, last_clear: None }
    }

    /// How many words [`Masks::apply`] works in.
    pub fn room(&self) -> usize {
        let operands = self.plans.iter().map(|mask| mask.tests.len() + mask.biases.len());
        operands.max().unwrap_or(0) * GROUP_QUERIES * RUN_ROOM
    }

    /// Whether all the scores of a row without any key to visit are equal, if no scaled product passes `±ceiling`.
    pub fn flatten(&self, ceiling: f32) -> bool {
        let [MaskPlan { biases, fill, replaces, .. }] = self.plans else { return false };
        biases.is_empty() && (*replaces || (fill + ceiling == *fill && fill - ceiling == *fill))
    }

    fn runs(&self, grid: &Grid, rows: &Rows, keys: &Range<usize>) -> Runs {
        let Grid { dtype, query_stride, key_stride, .. } = *grid;
        let (count, lead) = match query_stride {
            0 => (1, 0),
            _ if query_stride == -key_stride => (1, rows.queries.len() - 1),
            _ => (rows.queries.len(), 0),
        };
        let within = (rows.queries.start + lead) as isize * query_stride + keys.start as isize * key_stride;
        let position = grid.offset as isize + grid.batch.offset(rows.batch) + within;
        let start = self.inputs[grid.input].as_ptr().wrapping_offset(position * dtype.size() as isize);
        Runs { start, dtype, count, len: keys.len() + lead, strides: [query_stride, key_stride], lead }
    }

    /// The keys, of all there are, that a limit leaves a query.
    #[inline]
    fn allowed(&self, (test, grid): &(KeyTest, Grid), batch: usize, query: usize) -> Range<usize> {
        let position = grid.offset as isize + grid.batch.offset(batch) + query as isize * grid.query_stride;
        // SAFETY: a limit's operand is of s32, and has an element for each query.
        let limit = unsafe { *self.inputs[grid.input].as_ptr().cast::<i32>().offset(position) };
        let limit = (limit.max(0) as usize).min(self.keys);
        if *test == KeyTest::Before { 0..limit } else { limit..self.keys }
    }

    /// Whether every operand is the same for both groups.
    #[inline]
    fn are_alike(&self, a: &Rows, b: &Rows) -> bool {
        let is_alike = |grid: &Grid| {
            (grid.query_stride == 0 || a.queries == b.queries)
                && (a.batch == b.batch || grid.batch.offset(a.batch) == grid.batch.offset(b.batch))
        };
        self.plans
            .iter()
            .all(|mask| mask.tests.iter().all(|(_, grid)| is_alike(grid)) && mask.biases.iter().all(is_alike))
    }

    #[inline]
    pub fn span(&mut self, rows: &Rows) -> Span {
        let span = match self.last_span.take() {
            Some((known, span)) if self.are_alike(&known, rows) => span,
            _ => self.find_span(rows),
        };
        self.last_span = Some((rows.clone(), span.clone()));
        span
    }

    fn find_span(&self, rows: &Rows) -> Span {
        let mut span = Span { keys: 0..self.keys, skipped: Bound::NONE };
        let ruling_out = || self.plans.iter().enumerate().filter(|(_, mask)| mask.fill <= RULING_OUT);
        let tests = || ruling_out().flat_map(|(index, mask)| mask.tests.iter().map(move |test| (index, test)));
        // Limits go first, because they leave less to search.
        for (index, limit) in tests().filter(|(_, (test, _))| test.is_limit()) {
            let allowed = rows.queries.clone().map(|query| self.allowed(limit, rows.batch, query));
            let kept = allowed.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default();
            self.narrow(&mut span, rows, kept, Some(index));
        }
        for (index, (test, grid)) in tests().filter(|(_, (test, _))| !test.is_limit()) {
            let kept = self.search(grid, rows, &span.keys, |word| (word != 0) == (*test == KeyTest::NonZero));
            self.narrow(&mut span, rows, kept, Some(index));
        }
        for grid in self.plans.iter().flat_map(|mask| &mask.biases) {
            let keeps = |word| f32::from_bits(word) > RULING_OUT || f32::from_bits(word).is_nan();
            let kept = self.search(grid, rows, &span.keys, keeps);
            self.narrow(&mut span, rows, kept, None);
        }
        span
    }

    /// Skips the keys outside `kept`, all of which fail a test of the mask `failed`, if there is one.
    fn narrow(&self, span: &mut Span, rows: &Rows, kept: Range<usize>, failed: Option<usize>) {
        let Range { start, end } = span.keys;
        let first = kept.start.clamp(start, end);
        span.keys = first..kept.end.clamp(first, end);
        for keys in [start..first, span.keys.end..end].iter().filter(|keys| !keys.is_empty()) {
            let mut bound = Bound::PRODUCT;
            for (index, mask) in self.plans.iter().enumerate() {
                let filled = if mask.replaces {
                    Bound { constant: mask.fill.into(), ..Bound::NONE }
                } else {
                    bound.plus(mask.fill)
                };
                if failed != Some(index) && !bound.is_none() {
                    bound = mask.biases.iter().fold(bound, |bound, grid| bound.plus(self.greatest(grid, rows, keys)));
                }
                if !mask.tests.is_empty() {
                    bound = if failed == Some(index) { filled } else { bound.max(filled) };
                }
            }
            span.skipped = span.skipped.max(bound);
        }
    }

    /// The least range of these keys outside which no row has an element to keep.
    fn search(&self, grid: &Grid, rows: &Rows, keys: &Range<usize>, keeps: impl Fn(u32) -> bool) -> Range<usize> {
        if keys.is_empty() {
            return keys.clone();
        }
        let (runs, mut room) = (self.runs(grid, rows, keys), [0; MAX_TERMS]);
        let has_any = |words: &[u32]| words.iter().fold(false, |any, &word| any | keeps(word));
        let (mut first, mut end) = (runs.len, 0);
        for run in 0..runs.count {
            for part in parts(0..first) {
                let words = runs.read(self.level, run, part.clone(), &mut room);
                if keeps(words[0]) || has_any(words) {
                    first = part.start + words.iter().take_while(|&&word| !keeps(word)).count();
                    break;
                }
            }
            for part in parts(end.max(first)..runs.len).rev() {
                let words = runs.read(self.level, run, part.clone(), &mut room);
                if keeps(words[words.len() - 1]) || has_any(words) {
                    end = part.end - words.iter().rev().take_while(|&&word| !keeps(word)).count();
                    break;
                }
            }
        }
        if first < end { keys.start + first.saturating_sub(runs.lead)..keys.start + end } else { keys.end..keys.end }
    }

    /// Of a bias, leaving out NaN.
    fn greatest(&self, grid: &Grid, rows: &Rows, keys: &Range<usize>) -> f32 {
        let (runs, mut room) = (self.runs(grid, rows, keys), [0; MAX_TERMS]);
        let mut greatest = [f32::NEG_INFINITY; MAX_LANES];
        for (run, part) in (0..runs.count).flat_map(|run| parts(0..runs.len).map(move |part| (run, part))) {
            let len = runs.read(self.level, run, part, &mut room).len();
            room[len..len.next_multiple_of(MAX_LANES)].fill(f32::NEG_INFINITY.to_bits());
            for words in &room.as_chunks::<MAX_LANES>().0[..len.div_ceil(MAX_LANES)] {
                for (greatest, bias) in greatest.iter_mut().zip(words.map(f32::from_bits)) {
                    *greatest = if bias > *greatest { bias } else { *greatest };
                }
            }
        }
        greatest.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    /// Masks the products of a group with at most a block of keys. Gives the scale that they still lack.
    ///
    /// # Safety
    /// The keys exist, the scores have a padded row for each query, and `room` has [`Masks::room`] words.
    #[inline]
    pub unsafe fn apply(
        &mut self,
        rows: &Rows,
        keys: &Range<usize>,
        scores: Sums<f32>,
        scale: f32,
        room: *mut u32,
    ) -> f32 {
        let is_clear =
            self.last_clear.as_ref().is_some_and(|(known, clear)| clear == keys && self.are_alike(known, rows));
        // SAFETY: the keys, the scores and the room go on unchanged.
        if self.plans.is_empty() || is_clear || unsafe { !self.change(rows, keys, scores, scale, room) } {
            self.last_clear = Some((rows.clone(), keys.clone()));
            return scale;
        }
        1.0
    }

    /// Scales and masks the scores, unless no mask would change them.
    ///
    /// # Safety
    /// As for [`Masks::apply`].
    unsafe fn change(&self, rows: &Rows, keys: &Range<usize>, scores: Sums<f32>, scale: f32, room: *mut u32) -> bool {
        let mut is_changed = false;
        for mask in self.plans {
            // SAFETY: `room` has that many words, which nothing else uses during this call.
            let mut rooms =
                unsafe { std::slice::from_raw_parts_mut(room, self.room()) }.chunks_mut(GROUP_QUERIES * RUN_ROOM);
            // Gives nothing if no element would change a score.
            let mut widened = |grid: &Grid, is_idle: fn(&[u32]) -> bool| {
                let (runs, room) = (self.runs(grid, rows, keys), rooms.next()?);
                let mut all_idle = true;
                for (run, room) in room.chunks_mut(RUN_ROOM).take(runs.count).enumerate() {
                    let words = runs.read(self.level, run, 0..runs.len, room);
                    all_idle = all_idle && is_idle(words);
                }
                let step = if runs.count > 1 { RUN_ROOM as isize } else { -isize::from(runs.lead > 0) };
                (!all_idle).then(|| Words { start: room[runs.lead..].as_ptr(), step })
            };
            let mut tile = Tile {
                allowed: [[0, keys.len()]; GROUP_QUERIES],
                tests: SmallVec::new(),
                biases: SmallVec::new(),
                fill: mask.fill,
                replaces: mask.replaces,
            };
            for test in &mask.tests {
                match test {
                    (KeyTest::NonZero, grid) => tile.tests.extend(widened(grid, has_no_zero).zip(Some(true))),
                    (KeyTest::Zero, grid) => tile.tests.extend(widened(grid, is_all_zero).zip(Some(false))),
                    limit => {
                        for ([start, end], query) in tile.allowed.iter_mut().zip(rows.queries.clone()) {
                            let allowed = self.allowed(limit, rows.batch, query);
                            *start = allowed.start.saturating_sub(keys.start).max(*start);
                            *end = allowed.end.saturating_sub(keys.start).min(*end);
                        }
                    }
                }
            }
            tile.biases.extend(mask.biases.iter().filter_map(|grid| widened(grid, is_all_zero)));
            let count = rows.queries.len();
            let is_limited = tile.allowed[..count].iter().any(|&allowed| allowed != [0, keys.len()]);
            if is_limited || !tile.tests.is_empty() || !tile.biases.is_empty() {
                // SAFETY: the scores have `count` padded rows, and the room after each run has whole vectors.
                dispatch!(self.level, simd => unsafe { tile.apply(simd, scores, count, if is_changed { 1.0 } else { scale }) });
                is_changed = true;
            }
        }
        is_changed
    }
}

fn parts(range: Range<usize>) -> impl DoubleEndedIterator<Item = Range<usize>> {
    range.clone().step_by(MAX_TERMS).map(move |start| start..range.end.min(start + MAX_TERMS))
}

fn has_no_zero(words: &[u32]) -> bool {
    words.iter().fold(true, |none, &word| none & (word != 0))
}

fn is_all_zero(words: &[u32]) -> bool {
    words.iter().fold(0, |any, &word| any | word) == 0
}

/// An operand's elements for a block of scores, with rows `step` apart.
#[derive(Clone, Copy)]
struct Words {
    start: *const u32,
    step: isize,
}

impl Words {
    /// # Safety
    /// A vector can be read from this column of this row.
    #[inline(always)]
    unsafe fn load<S: Simd>(self, simd: S, row: usize, column: usize) -> S::u32s {
        // SAFETY: the address is that of this row and column.
        unsafe { load(simd, self.start.offset(row as isize * self.step).add(column)) }
    }
}

/// What one mask does to a block of scores.
struct Tile {
    /// For each row, the start and end of the columns within its limits.
    allowed: [[usize; 2]; GROUP_QUERIES],
    /// Each with whether it passes where it is not 0.
    tests: SmallVec<[(Words, bool); Attention::MAX_MASK_OPERANDS]>,
    biases: SmallVec<[Words; Attention::MAX_MASK_OPERANDS]>,
    fill: f32,
    replaces: bool,
}

impl Tile {
    /// # Safety
    /// The scores and the operands have these rows, padded to whole vectors.
    #[inline(always)]
    unsafe fn apply<S: Simd>(&self, simd: S, scores: Sums<f32>, rows: usize, scale: f32) {
        let (tests, biases, fill) = (&self.tests[..], &self.biases[..], S::f32s::splat(simd, self.fill));
        for (row, &[start, end]) in self.allowed[..rows].iter().enumerate() {
            let mut columns = S::f32s::from_fn(simd, |lane| lane as f32);
            for column in (0..scores.columns).step_by(S::f32s::LEN) {
                // SAFETY: `row` and `column` stay inside the padded rows.
                unsafe {
                    let place = scores.start.add(row * scores.stride + column);
                    let score = load::<S, S::f32s>(simd, place) * scale;
                    let filled = if self.replaces { fill } else { score + fill };
                    let mut bias = S::f32s::splat(simd, 0.0);
                    for words in biases {
                        bias += words.load(simd, row, column).bitcast::<S::f32s>();
                    }
                    let mut passes = columns.simd_ge(start as f32) & columns.simd_lt(end as f32);
                    for &(words, wants_nonzero) in tests {
                        let is_zero = words.load(simd, row, column).simd_eq(0);
                        passes &= if wants_nonzero { !is_zero } else { is_zero };
                    }
                    store(passes.select(score + bias, filled), place);
                }
                columns += S::f32s::LEN as f32;
            }
        }
    }
}
