//! Hands blocks of an operand to the inner loops: where they lie if the loop can read that, else as a copy.

use std::marker::PhantomData;
use std::ops::Range;

use fearless_simd::Level;

use excubecl_host::{Input, OutOfMemory};
use excubecl_ir::{DType, Layout};

use crate::ahead::Ahead;
use crate::axes::{Axes, Steps, Table};
use crate::gather::{Source, gather};
use crate::pairs::Halves;
use crate::stored::is_readable;
use crate::terms::Terms;
use crate::tile::{Lines, Panels};
use crate::vector::{CACHE_LINE, MAX_LANES, Real, Widths, prefetch};
use crate::workspace::Buffer;
#[cfg(target_arch = "x86_64")]
use crate::{rounded::ToPairs, stored::RunLoop};

/// A batch of matrices in one input. Its lines are the rows of a left operand, or the columns of a right one.
#[derive(Clone, Debug, PartialEq)]
pub struct Operand {
    pub dtype: DType,
    pub offset: usize,
    pub batch: Axes,
    pub lines: Axes,
    pub depth: Axes,
}

impl Operand {
    pub fn new(layout: &Layout, dtype: DType, roles: [Range<usize>; 3]) -> Operand {
        let [batch, lines, depth] = roles.map(|axes| Axes::new(layout, axes));
        Operand { dtype, offset: layout.offset, batch, lines, depth }
    }

    #[inline]
    fn position(&self, batch: usize) -> isize {
        self.offset as isize + self.batch.offset(batch)
    }

    #[inline]
    fn start(&self, input: &[u8], batch: usize) -> *const u8 {
        input.as_ptr().wrapping_offset(self.position(batch) * self.dtype.size() as isize)
    }

    /// Starts bringing a region into cache, if it is contiguous one way or the other. The region may be empty.
    pub fn prefetch(&self, input: &[u8], region: &Region) {
        let Operand { dtype, lines, depth, .. } = self;
        let [(outer, runs), (inner, run)] = match depth.stride {
            1 => [(lines, &region.lines), (depth, &region.depth)],
            _ => [(depth, &region.depth), (lines, &region.lines)],
        };
        if inner.is_contiguous(run) {
            let (start, size) = (self.start(input, region.batch), dtype.size());
            for index in runs.clone() {
                let first = start.wrapping_offset((outer.offset(index) + inner.offset(run.start)) * size as isize);
                (0..(run.len() * size).div_ceil(CACHE_LINE))
                    .for_each(|line| prefetch(first.wrapping_add(line * CACHE_LINE)));
            }
        }
    }

    /// The positions from its first element to its last, unless it reads under half of them.
    pub fn reach(&self) -> Option<Range<usize>> {
        let axes = [&self.batch, &self.lines, &self.depth].into_iter().flat_map(Axes::axes);
        Layout::from_axes(axes, self.offset).extent().filter(|reach| reach.len() / 2 <= self.len())
    }

    /// How many elements it reads, counting repeats.
    pub fn len(&self) -> usize {
        self.batch.len * self.lines.len * self.depth.len
    }
}

/// Part of one matrix of an operand. Neither range is empty.
#[derive(Clone, PartialEq)]
pub struct Region {
    pub batch: usize,
    pub lines: Range<usize>,
    pub depth: Range<usize>,
}

/// What a [`Reader`] keeps from one kernel to the next, so that it need not allocate.
#[derive(Default)]
pub struct ReaderSpace {
    lines: Table,
    depth: Table,
    stacked_depth: Vec<isize>,
    copied_lines: Steps,
    copied_depth: Steps,
    pub copy: Buffer,
    pub halves: Buffer,
}

/// One thread's access to an operand. What it returns is valid until its next call.
pub struct Reader<'a, T> {
    level: Level,
    widths: Widths,
    lane: PhantomData<T>,
    operand: &'a Operand,
    input: Input<'a>,
    space: &'a mut ReaderSpace,
    /// The region that [`Reader::kept_paired_lines`] copied last, where that starts, and its steps.
    kept: Option<(Region, *const T, [usize; 2])>,
}

impl<'a, T: Real> Reader<'a, T> {
    /// # Safety
    /// `operand` stays inside `input`, and every region asked for stays inside `operand`.
    #[inline]
    pub unsafe fn new(level: Level, operand: &'a Operand, input: &Input<'a>, space: &'a mut ReaderSpace) -> Self {
        space.lines.reset();
        space.depth.reset();
        Reader { level, widths: Widths::of::<T>(level), lane: PhantomData, operand, input: *input, space, kept: None }
    }

    /// The region as lines, which are contiguous if that is asked for.
    #[inline]
    pub fn lines(&mut self, region: &Region, contiguous: bool) -> Result<Lines<'_, T>, OutOfMemory> {
        let in_place =
            self.operand.dtype == T::DTYPE && (!contiguous || self.operand.depth.is_contiguous(&region.depth));
        let (start, operand, space) =
            (self.operand.start(self.input.bytes(), region.batch), self.operand, &mut *self.space);
        let lines = space.lines.of(&operand.lines, &region.lines);
        let depth = space.depth.of(&operand.depth, &region.depth);
        if in_place {
            return Ok(Lines { start: start.cast(), lines, depth });
        }
        let widths = self.widths;
        let step = widths.padded(depth.len());
        let copy = space.copy.reserve::<T>(lines.len() * step)?;
        let source = Source { start, dtype: operand.dtype, rows: lines, columns: depth };
        // SAFETY: the region is inside the input, and the copy has room for its padded lines.
        unsafe { gather(self.level, self.widths, source, Panels::row_major(copy, step as isize, widths)) };
        let (lines, depth) = (space.copied_lines.of(step, lines.len()), space.copied_depth.of(1, depth.len()));
        Ok(Lines { start: copy, lines, depth })
    }

    /// The region with a row for each line, contiguous and of a type that inner loops read.
    #[inline]
    pub fn stored_lines(&mut self, region: &Region) -> Result<Source<'_>, OutOfMemory> {
        if !is_readable(self.operand.dtype, T::DTYPE) || !self.operand.depth.is_contiguous(&region.depth) {
            return self.lines(region, true).map(Source::from);
        }
        let (start, operand) = (self.operand.start(self.input.bytes(), region.batch), self.operand);
        let rows = self.space.lines.of(&operand.lines, &region.lines);
        Ok(Source { start, dtype: operand.dtype, rows, columns: self.space.depth.of(&operand.depth, &region.depth) })
    }

    /// The region where it lies, with a row for each step of the depth.
    #[inline]
    pub fn stored_rows(&mut self, region: &Region) -> Source<'_> {
        let (start, operand) = (self.operand.start(self.input.bytes(), region.batch), self.operand);
        let rows = self.space.depth.of(&operand.depth, &region.depth);
        Source { start, dtype: operand.dtype, rows, columns: self.space.lines.of(&operand.lines, &region.lines) }
    }

    /// The region as panels, which are left where they lie if `in_place` allows it and they have that form.
    #[inline]
    pub fn panels(&mut self, region: &Region, in_place: bool) -> Result<Panels<T>, OutOfMemory> {
        let widths = self.widths;
        if in_place && let Some(panels) = self.panels_in_place(region) {
            return Ok(panels);
        }
        let len = widths.panels(region.lines.len()) * widths.panel * region.depth.len();
        let panels = Panels::packed(self.space.copy.reserve(len)?, region.depth.len(), widths);
        // SAFETY: the copy has room for the region.
        unsafe { self.pack(region, panels) };
        Ok(panels)
    }

    #[inline]
    pub fn panels_in_place(&self, region: &Region) -> Option<Panels<T>> {
        let widths = self.widths;
        let Operand { dtype, lines, depth, .. } = self.operand;
        if *dtype != T::DTYPE || !lines.is_contiguous(&region.lines) || !depth.is_evenly_spaced(&region.depth) {
            return None;
        }
        let first =
            self.operand.position(region.batch) + lines.offset(region.lines.start) + depth.offset(region.depth.start);
        let highest = first + ((region.depth.len() - 1) as isize * depth.stride).max(0);
        // The last vector of a row may take in other elements of the input, whose products are ignored.
        let fits = highest as usize + widths.padded(region.lines.len()) <= self.input.size() / size_of::<T>();
        let start = self.input.as_ptr().cast::<T>().cast_mut().wrapping_offset(first);
        fits.then(|| Panels::row_major(start, depth.stride, widths))
    }

    /// The region's memory, to be fetched, if it is evenly spaced runs one way or the other.
    pub fn ahead(&self, region: &Region) -> Ahead {
        let Operand { dtype, lines, depth, .. } = self.operand;
        let [(outer, runs), (inner, run)] = match depth.stride {
            1 => [(lines, &region.lines), (depth, &region.depth)],
            _ => [(depth, &region.depth), (lines, &region.lines)],
        };
        if !inner.is_contiguous(run) || !outer.is_evenly_spaced(runs) {
            return Ahead::NOTHING;
        }
        let (first, size) = (outer.offset(runs.start) + inner.offset(run.start), dtype.size() as isize);
        let start = self.operand.start(self.input.bytes(), region.batch).wrapping_offset(first * size);
        Ahead::runs::<T>(self.widths, start, runs.len(), outer.stride * size, run.len() * dtype.size())
    }

    /// A copy of the region in `count` evenly spaced matrices from its own on, one below another. It has at most a
    /// vector of lines.
    pub fn stacked_panels(&mut self, region: &Region, count: usize) -> Result<Panels<T>, OutOfMemory> {
        let (start, operand, space) =
            (self.operand.start(self.input.bytes(), region.batch), self.operand, &mut *self.space);
        let depth = space.depth.of(&operand.depth, &region.depth);
        space.stacked_depth.clear();
        for first in (0..count as isize).map(|batch| batch * operand.batch.stride) {
            space.stacked_depth.extend(depth.iter().map(|offset| first + offset));
        }
        let (rows, columns) = (&space.stacked_depth[..], space.lines.of(&operand.lines, &region.lines));
        let step = self.widths.vector;
        let panels = Panels::row_major(space.copy.reserve(rows.len() * step)?, step as isize, self.widths);
        // SAFETY: the regions are inside the input, and the copy has a vector for each of their rows.
        unsafe { gather(self.level, self.widths, Source { start, dtype: operand.dtype, rows, columns }, panels) };
        Ok(panels)
    }

    /// # Safety
    /// `to` has room for the region.
    pub unsafe fn pack(&mut self, region: &Region, to: Panels<T>) {
        // SAFETY: the region is inside the input, and the caller has made room.
        unsafe { gather(self.level, self.widths, self.stored_rows(region), to) }
    }
}

/// The same forms with two steps of the depth in each element. `T` is f32, and `terms` were chosen for the operand.
impl<T: Real> Reader<'_, T> {
    pub fn paired_lines(&mut self, terms: Terms, region: &Region) -> Result<Lines<'_, T>, OutOfMemory> {
        self.kept = None;
        self.kept_paired_lines(terms, region)
    }

    /// As [`Reader::paired_lines`], with no new copy if the reader's last call was for the same region.
    pub fn kept_paired_lines(&mut self, terms: Terms, region: &Region) -> Result<Lines<'_, T>, OutOfMemory> {
        let (start, steps) = match self.kept.take() {
            Some((kept, start, steps)) if kept == *region => (start, steps),
            _ => self.copy_pairs(terms, region)?,
        };
        self.kept = Some((region.clone(), start, steps));
        let lines = self.space.copied_lines.of(steps[0], region.lines.len());
        Ok(Lines { start, lines, depth: self.space.copied_depth.of(steps[1], region.depth.len().div_ceil(2)) })
    }

    /// Gives where the copy starts, and how far apart its lines and its pairs are.
    fn copy_pairs(&mut self, terms: Terms, region: &Region) -> Result<(*const T, [usize; 2]), OutOfMemory> {
        if self.runs_along_depth() {
            return self.halves(terms, region).map(|halves| (halves.start.cast_const().cast(), [halves.step / 2, 1]));
        }
        let step = spread_step(region.lines.len());
        let copy = self.space.copy.reserve(region.depth.len().div_ceil(2) * step)?;
        // SAFETY: each row of the copy has room for the lines in whole vectors.
        unsafe { self.pack_pairs(terms, region, Panels::row_major(copy, step as isize, self.widths))? };
        Ok((copy, [1, step]))
    }

    pub fn paired_panels(&mut self, terms: Terms, region: &Region) -> Result<Panels<T>, OutOfMemory> {
        let (widths, pairs) = (self.widths, region.depth.len().div_ceil(2));
        let len = widths.panels(region.lines.len()) * widths.panel * pairs;
        let panels = Panels::packed(self.space.copy.reserve(len)?, pairs, widths);
        // SAFETY: the copy has room for the region.
        unsafe { self.pack_pairs(terms, region, panels)? };
        Ok(panels)
    }

    /// # Safety
    /// `to` has room for the region in whole vectors, and in whole chunks of halves.
    pub unsafe fn pack_pairs(&mut self, terms: Terms, region: &Region, to: Panels<T>) -> Result<(), OutOfMemory> {
        #[cfg(target_arch = "x86_64")]
        if terms == Terms::Bf16Pairs && !self.runs_along_depth() {
            let to = Panels { start: to.start.cast(), step: to.step, panel_step: to.panel_step };
            // SAFETY: the region is inside the input, and the caller has made room.
            unsafe { f32::run_loop(self.level, self.operand.dtype, &ToPairs { from: self.stored_rows(region), to }) };
            return Ok(());
        }
        let halves = self.halves(terms, region)?;
        if self.runs_along_depth() {
            let rows = self.space.copied_depth.of(1, halves.columns.div_ceil(2));
            let columns = self.space.copied_lines.of(halves.step / 2, halves.rows);
            let pairs = Source { start: halves.start.cast(), dtype: T::DTYPE, rows, columns };
            // SAFETY: these are the pairs just copied, and the caller has made room.
            unsafe { gather(self.level, self.widths, pairs, to) };
        } else {
            // SAFETY: `to` has room for the region in whole chunks of halves, which is what is written.
            unsafe { halves.interleave(self.level, self.widths, to) };
        }
        Ok(())
    }

    /// Whether the operand's longer runs go down the depth.
    fn runs_along_depth(&self) -> bool {
        let run = |axes: &Axes| if axes.stride == 1 { axes.run } else { 0 };
        run(&self.operand.depth) >= run(&self.operand.lines)
    }

    /// Copies the region along its longer runs.
    fn halves(&mut self, terms: Terms, region: &Region) -> Result<Halves, OutOfMemory> {
        let is_along_depth = self.runs_along_depth();
        let (Operand { dtype, lines, depth, .. }, space) = (self.operand, &mut *self.space);
        let (rows, axes, range) = match is_along_depth {
            true => (space.lines.of(lines, &region.lines), depth, &region.depth),
            false => (space.depth.of(depth, &region.depth), lines, &region.lines),
        };
        let step = 2 * spread_step(range.len().div_ceil(2));
        let start = space.halves.reserve(rows.len() * step)?;
        let halves = Halves { start, rows: rows.len(), columns: range.len(), step };
        let source = (self.operand.start(self.input.bytes(), region.batch), *dtype);
        // SAFETY: the region is inside the input, and the halves have its shape.
        unsafe { halves.fill(self.level, terms, source, rows, axes, range) };
        Ok(halves)
    }
}

/// Room for this many 32-bit elements in an odd number of cache lines, which spreads rows over the cache's sets.
fn spread_step(len: usize) -> usize {
    len.next_multiple_of(MAX_LANES) | MAX_LANES
}
