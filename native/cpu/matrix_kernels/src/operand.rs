//! Hands blocks of an operand to the inner loops: where they lie if the loop can read that, else as a copy.

use std::marker::PhantomData;
use std::ops::Range;

use fearless_simd::Level;

use excubecl_host::{Input, OutOfMemory};
use excubecl_ir::{DType, Layout};

use crate::axes::{Axes, Steps, Table};
use crate::gather::{Source, gather};
use crate::pairs::Halves;
use crate::stored::is_readable;
use crate::tile::{Lines, Panels};
use crate::vector::{CACHE_LINE, MAX_LANES, Real, Widths, prefetch};
use crate::workspace::Buffer;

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

    /// How many elements it reads, counting repeats.
    pub fn len(&self) -> usize {
        self.batch.len * self.lines.len * self.depth.len
    }
}

/// Part of one matrix of an operand. Neither range is empty.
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
}

impl<'a, T: Real> Reader<'a, T> {
    /// # Safety
    /// `operand` stays inside `input`, and every region asked for stays inside `operand`.
    #[inline]
    pub unsafe fn new(level: Level, operand: &'a Operand, input: &Input<'a>, space: &'a mut ReaderSpace) -> Self {
        space.lines.reset();
        space.depth.reset();
        Reader { level, widths: Widths::of::<T>(level), lane: PhantomData, operand, input: *input, space }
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

/// The same forms with two steps of the depth in each element. `T` is f32, and the operand is bf16 or fits s16.
impl<T: Real> Reader<'_, T> {
    pub fn paired_lines(&mut self, region: &Region) -> Result<Lines<'_, T>, OutOfMemory> {
        let (halves, is_along_depth) = self.halves(region)?;
        let (space, pairs) = (&mut *self.space, region.depth.len().div_ceil(2));
        let (start, steps) = if is_along_depth {
            (halves.start.cast(), [halves.step / 2, 1])
        } else {
            let copy = space.copy.reserve(pairs * halves.step)?;
            let to = Panels::row_major(copy, halves.step as isize, self.widths);
            // SAFETY: the copy's rows are as long as those of the halves.
            unsafe { halves.interleave(self.level, self.widths, to) };
            (copy, [1, halves.step])
        };
        let lines = space.copied_lines.of(steps[0], region.lines.len());
        Ok(Lines { start, lines, depth: space.copied_depth.of(steps[1], pairs) })
    }

    pub fn paired_panels(&mut self, region: &Region) -> Result<Panels<T>, OutOfMemory> {
        let (widths, pairs) = (self.widths, region.depth.len().div_ceil(2));
        let len = widths.panels(region.lines.len()) * widths.panel * pairs;
        let panels = Panels::packed(self.space.copy.reserve(len)?, pairs, widths);
        // SAFETY: the copy has room for the region.
        unsafe { self.pack_pairs(region, panels)? };
        Ok(panels)
    }

    /// # Safety
    /// `to` has room for the region in whole panels.
    pub unsafe fn pack_pairs(&mut self, region: &Region, to: Panels<T>) -> Result<(), OutOfMemory> {
        let (halves, is_along_depth) = self.halves(region)?;
        if is_along_depth {
            let rows = self.space.copied_depth.of(1, halves.columns.div_ceil(2));
            let columns = self.space.copied_lines.of(halves.step / 2, halves.rows);
            let pairs = Source { start: halves.start.cast(), dtype: T::DTYPE, rows, columns };
            // SAFETY: these are the pairs just copied, and the caller has made room.
            unsafe { gather(self.level, self.widths, pairs, to) };
        } else {
            // SAFETY: the caller has made room.
            unsafe { halves.interleave(self.level, self.widths, to) };
        }
        Ok(())
    }

    /// Copies the region along its longer runs, and says whether those go down the depth.
    fn halves(&mut self, region: &Region) -> Result<(Halves, bool), OutOfMemory> {
        let (Operand { dtype, lines, depth, .. }, space) = (self.operand, &mut *self.space);
        let run = |axes: &Axes| if axes.stride == 1 { axes.run } else { 0 };
        let is_along_depth = run(depth) >= run(lines);
        let (rows, axes, range) = match is_along_depth {
            true => (space.lines.of(lines, &region.lines), depth, &region.depth),
            false => (space.depth.of(depth, &region.depth), lines, &region.lines),
        };
        // An odd number of vectors spreads the rows over the cache's sets.
        let step = range.len().next_multiple_of(MAX_LANES) | MAX_LANES;
        let start = space.halves.reserve(rows.len() * step)?;
        let halves = Halves { start, rows: rows.len(), columns: range.len(), step };
        // SAFETY: the region is inside the input, and the halves have its shape.
        unsafe {
            halves.fill(self.level, self.operand.start(self.input.bytes(), region.batch), *dtype, rows, axes, range)
        };
        Ok((halves, is_along_depth))
    }
}
