//! Computes a block of squares and filters: transforms the image, multiplies each point, and transforms back.

use std::ops::Range;

use fearless_simd::Level;
use fearless_simd::prelude::*;

use excubecl_fused_kernels::Block;
use excubecl_host::{Input, OutOfMemory, dispatch};
use excubecl_ir::DType;

use super::filters::{GROUP_CHANNELS, GROUP_LEN, Group};
use super::transforms::{Fill, transform_pixels, transform_sums};
use super::{POINTS, Winograd};
use crate::ahead::Ahead;
use crate::axes::{Parts, Steps};
use crate::finish::Finisher;
use crate::gather::{Source, gather};
use crate::operand::{Reader, Region};
use crate::packed::Packed;
use crate::terms::Terms;
use crate::tile::{self, Lines, MAX_TERMS, Panels, Sums};
use crate::vector::{MAX_LANES, Widths};
use crate::workspace::{Buffer, Workspace};

/// Squares that lie side by side in one image.
struct Band {
    /// How many squares of the block come before it.
    skipped: usize,
    squares: usize,
    batch: usize,
    /// Its top left result, as a line of the image operand.
    first: usize,
    /// How many results it has down and across. An odd edge cuts its last squares short.
    size: [usize; 2],
}

impl Winograd {
    fn bands(&self, block: &Range<usize>) -> impl Iterator<Item = Band> {
        let ([height, width], mut square) = (self.size, block.start);
        let (down, across) = (height.div_ceil(2), width.div_ceil(2));
        std::iter::from_fn(move || {
            let (image, y, x) = (square / across / down, square / across % down, square % across);
            let (skipped, squares) = (square - block.start, (across - x).min(block.end - square));
            let pixel = (image * height + 2 * y) * width + 2 * x;
            let (batch, first) = (pixel / self.image.lines.len, pixel % self.image.lines.len);
            let size = [(height - 2 * y).min(2), (width - 2 * x).min(2 * squares)];
            square += squares;
            (squares > 0).then_some(Band { skipped, squares, batch, first, size })
        })
    }
}

/// For each square, a row of each point.
#[derive(Clone, Copy)]
struct Points {
    start: *mut f32,
    /// From one point to the next.
    step: usize,
    /// From one square to the next. An extra cache line keeps the rows of a tile out of each other's cache sets.
    stride: usize,
}

impl Points {
    fn new(buffer: &mut Buffer, squares: usize, step: usize) -> Result<Points, OutOfMemory> {
        let stride = POINTS * step + MAX_LANES;
        Ok(Points { start: buffer.reserve(squares * stride)?, step, stride })
    }

    fn at(&self, square: usize, point: usize) -> *mut f32 {
        self.start.wrapping_add(square * self.stride + point * self.step)
    }
}

pub struct Worker<'a> {
    plan: &'a Winograd,
    level: Level,
    widths: Widths,
    image: &'a [u8],
    filters: Input<'a>,
    /// Every filter's points, unless each task transforms its own.
    packed: Option<&'a Packed>,
    finisher: Finisher<'a>,
    space: &'a mut Workspace,
    /// The squares whose points are in the first buffer.
    transformed: Range<usize>,
    /// The filters whose last group of channels has its points in the second reader's copy.
    transformed_filters: Range<usize>,
    channels: Vec<isize>,
    pixels: Vec<isize>,
    fills: Vec<Fill>,
}

impl<'a> Worker<'a> {
    pub fn new(
        plan: &'a Winograd,
        level: Level,
        inputs: &[Input<'a>],
        packed: Option<&'a Packed>,
        finisher: Finisher<'a>,
        space: &'a mut Workspace,
    ) -> Self {
        let channels = (0..plan.image.depth.len).map(|channel| plan.image.depth.offset(channel)).collect();
        let (image, filters) = (inputs[plan.image_input].bytes(), inputs[1 - plan.image_input]);
        let (widths, pixels, fills) = (Widths::of::<f32>(level), Vec::new(), Vec::new());
        Worker {
            plan,
            level,
            widths,
            image,
            filters,
            packed,
            finisher,
            space,
            transformed: 0..0,
            transformed_filters: 0..0,
            channels,
            pixels,
            fills,
        }
    }

    /// Gives false if a window or a filter is too sparse, or not finite.
    ///
    /// # Safety
    /// The squares and filters exist, and no other thread computes the same results.
    pub unsafe fn convolve(&mut self, squares: Range<usize>, filters: Range<usize>) -> Result<bool, OutOfMemory> {
        let [points, sums, _] = &mut self.space.buffers;
        let points = Points::new(points, squares.len(), self.widths.padded(self.channels.len()))?;
        let sums = Points::new(sums, squares.len(), self.widths.padded(filters.len()))?;
        // SAFETY: the bands are inside the image, and the points and sums have room for the block.
        unsafe {
            if self.transformed != squares {
                for band in self.plan.bands(&squares) {
                    if !self.transform_band(&band, points)? {
                        return Ok(false);
                    }
                }
                self.transformed = squares.clone();
            }
            if let Some(packed) = self.packed {
                self.multiply(packed, points, sums, squares.len(), &filters);
            } else if !self.transform_and_multiply(points, sums, squares.len(), &filters)? {
                return Ok(false);
            }
            self.plan.bands(&squares).try_for_each(|band| self.finish_band(&band, sums, &filters))?;
        }
        Ok(true)
    }

    unsafe fn transform_band(&mut self, band: &Band, points: Points) -> Result<bool, OutOfMemory> {
        let Winograd { image, strides: [down, across], .. } = self.plan;
        // Past an odd edge the last pixel is repeated. It reaches only results that are thrown away.
        let [last_y, last_x] = band.size.map(|size| size as isize + 1);
        let first = image.offset as isize + image.batch.offset(band.batch) + image.lines.offset(band.first);
        self.pixels.clear();
        for y in 0..4 {
            let row = first + y.min(last_y) * down;
            self.pixels.extend((0..2 * band.squares as isize + 2).map(|x| row + x.min(last_x) * across));
        }
        let mut start = self.image.as_ptr().cast::<f32>();
        if image.dtype != DType::F32 || image.depth.stride != 1 || image.depth.len != points.step {
            let copy = self.space.buffers[2].reserve::<f32>(self.pixels.len() * points.step)?;
            let source =
                Source { start: start.cast(), dtype: image.dtype, rows: &self.pixels, columns: &self.channels };
            // SAFETY: the pixels are in the image, and the copy has room for their padded channels.
            unsafe {
                gather(self.level, self.widths, source, Panels::row_major(copy, points.step as isize, self.widths))
            };
            self.pixels.iter_mut().enumerate().for_each(|(index, pixel)| *pixel = (index * points.step) as isize);
            start = copy;
        }
        // SAFETY: each pixel now has `points.step` contiguous elements.
        Ok(dispatch!(self.level, simd => unsafe { self.transform_squares(simd, start, band, points) }))
    }

    #[inline(always)]
    unsafe fn transform_squares<S: Simd>(&mut self, simd: S, start: *const f32, band: &Band, points: Points) -> bool {
        let (vectors, width) = (points.step / S::f32s::LEN, self.pixels.len() / 4);
        self.fills.clear();
        for &pixel in &self.pixels {
            // SAFETY: the offset is of a pixel of the band, which has this many vectors.
            self.fills.push(unsafe { Fill::of(simd, start.offset(pixel), vectors) });
        }
        for square in 0..band.squares {
            let pixels =
                std::array::from_fn(|at| start.wrapping_offset(self.pixels[at / 4 * width + 2 * square + at % 4]));
            // SAFETY: the pixels are the band's, and `points` has a place for each of its squares.
            unsafe { transform_pixels(simd, &pixels, points.at(band.skipped + square, 0), points.step, vectors) };
        }
        let row = |at: usize| Fill::join([self.fills[at], self.fills[at + 1], self.fills[at + 2]]);
        let window = |at: usize| Fill::join([row(at), row(at + width), row(at + 2 * width)]);
        (0..band.size[0]).all(|y| (0..band.size[1]).all(|x| window(y * width + x).is_enough()))
    }

    unsafe fn multiply(
        &mut self,
        packed: &Packed,
        points: Points,
        sums: Points,
        squares: usize,
        filters: &Range<usize>,
    ) {
        let [lines, steps]: &mut [Steps; 2] = &mut self.space.steps;
        let (lines, steps) = (lines.of(points.stride, squares), steps.of(1, self.channels.len()));
        let parts = Parts::within(steps.len(), MAX_LANES, MAX_TERMS);
        let mut calls = (0..POINTS).flat_map(|point| parts.from(0).map(move |depth| (point, depth))).peekable();
        let panels = |(batch, depth): &(usize, Range<usize>)| {
            packed.panels::<f32>(&Region { batch: *batch, lines: filters.clone(), depth: depth.clone() })
        };
        while let Some(call) = calls.next() {
            let right = panels(&call);
            let ahead = calls.peek().map_or(0, |next| panels(next).start.addr() as isize - right.start.addr() as isize);
            let (point, depth) = call;
            let sums =
                Sums { start: sums.at(0, point), stride: sums.stride, columns: filters.len(), add: depth.start > 0 };
            let left = Lines { start: points.at(0, point), lines, depth: &steps[depth] };
            // SAFETY: the points have been written, and the sums have room.
            unsafe { tile::multiply(self.level, left, right, ahead / size_of::<f32>() as isize, sums) };
        }
    }

    /// As [`Worker::multiply`], for one group of filters as they are stored. Gives false if they fail their check.
    unsafe fn transform_and_multiply(
        &mut self,
        points: Points,
        sums: Points,
        squares: usize,
        filters: &Range<usize>,
    ) -> Result<bool, OutOfMemory> {
        let Workspace { readers: [reader, spare, ..], steps: [lines, steps, ..], .. } = &mut *self.space;
        let (lines, steps) = (lines.of(points.stride, squares), steps.of(1, self.channels.len()));
        let room = spare.copy.reserve::<f32>((POINTS + 9) * GROUP_LEN)?;
        // SAFETY: the kernel was verified, and the regions below are inside the operand.
        let mut reader = unsafe { Reader::<f32>::new(self.level, &self.plan.filters, &self.filters, reader) };
        let (mut group, parts) =
            (Group::new(self.level, filters.clone()), Parts::within(steps.len(), MAX_LANES, GROUP_CHANNELS));
        for (part, depth) in parts.from(0).enumerate() {
            let panels = std::array::from_fn(|point| {
                Panels::packed(room.wrapping_add(point * GROUP_LEN), depth.len(), self.widths)
            });
            if parts.count > 1 || self.transformed_filters != *filters {
                // SAFETY: there is room for the points, and after them for the taps.
                unsafe { group.transform(&mut reader, &depth, room.add(POINTS * GROUP_LEN), panels) };
                if part + 1 == parts.count && !group.is_well_filled() {
                    return Ok(false);
                }
            }
            // The points share out the fetching of the next channels' taps, which may be the next group's first.
            let first = if part + 1 < parts.count { filters.start } else { filters.end };
            let (next_filters, next) =
                (first..self.plan.filters.lines.len.min(first + filters.len()), parts.get((part + 1) % parts.count));
            for (tap, sharers) in (Parts { len: POINTS, unit: 1, count: 9 }).from(0).enumerate() {
                let shares = Parts { len: next.len(), unit: 1, count: sharers.len() };
                for (point, share) in sharers.zip(shares.from(next.start)) {
                    let ahead = match next_filters.is_empty() || share.is_empty() {
                        true => Ahead::NOTHING,
                        false => reader.ahead(&Region { batch: tap, lines: next_filters.clone(), depth: share }),
                    };
                    let left = Lines { start: points.at(0, point), lines, depth: &steps[depth.clone()] };
                    let sums =
                        Sums { start: sums.at(0, point), stride: sums.stride, columns: filters.len(), add: part > 0 };
                    // SAFETY: both sides' points have been written, and the sums have room.
                    unsafe { tile::multiply_terms(self.level, Terms::Floats, left, panels[point], ahead, sums) };
                }
            }
        }
        self.transformed_filters = filters.clone();
        Ok(true)
    }

    unsafe fn finish_band(&mut self, band: &Band, sums: Points, filters: &Range<usize>) -> Result<(), OutOfMemory> {
        let (plan, widths) = (self.plan, self.widths);
        let (row_len, pixels) = (2 * band.squares * sums.step, band.size[1]);
        let results = self.space.buffers[2].reserve::<f32>(2 * row_len + filters.len() * widths.padded(pixels))?;
        dispatch!(self.level, simd => for square in 0..band.squares {
            let to = std::array::from_fn(|at| results.wrapping_add(at / 2 * row_len + (2 * square + at % 2) * sums.step));
            // SAFETY: the sums have been written, and the buffer has room for two rows of results.
            unsafe { transform_sums(simd, sums.at(band.skipped + square, 0), sums.step, to, sums.step / widths.vector) };
        });
        let (all_pixels, all_filters) = (plan.image.lines.len, plan.filters.lines.len);
        for y in 0..band.size[0] {
            let (row, pixel) = (results.wrapping_add(y * row_len), band.first + y * plan.size[1]);
            let block = if plan.image_input == 0 {
                let first = (band.batch * all_pixels + pixel) * all_filters + filters.start;
                let (product, columns) = (row.cast(), filters.len());
                Block { product, row_stride: sums.step, first, rows: pixels, columns, pitch: all_filters }
            } else {
                let (turned, row_stride) = (results.wrapping_add(2 * row_len), widths.padded(pixels));
                let [columns, rows] = &mut self.space.steps;
                let (rows, columns) = (rows.of(1, filters.len()), columns.of(sums.step, pixels));
                let source = Source { start: row.cast(), dtype: DType::F32, rows, columns };
                // SAFETY: the buffer has room for this row of results transposed.
                unsafe { gather(self.level, widths, source, Panels::row_major(turned, row_stride as isize, widths)) };
                let first = (band.batch * all_filters + filters.start) * all_pixels + pixel;
                Block {
                    product: turned.cast(),
                    row_stride,
                    first,
                    rows: filters.len(),
                    columns: pixels,
                    pitch: all_pixels,
                }
            };
            // SAFETY: these results exist, and belong to this task.
            unsafe { self.finisher.apply(block) };
        }
        Ok(())
    }
}
