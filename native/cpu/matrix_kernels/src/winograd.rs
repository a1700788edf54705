//! 3x3 convolutions by Winograd's F(2x2, 3x3): 16 multiplications for four results, where a product takes 36.
//!
//! Each result is still made from its own window alone, and small integers give exact results. But within a channel,
//! every pixel of a window meets every tap of a filter on the way, in terms whose magnitudes add up to at most 4 times
//! their product. A term is rounded 4 times as a filter, twice as a pixel, once as a product, at most 255 + 15 times
//! in its sums, and 4 times as a result. So the error is at most `4 * 281 * 2^-24`, or 7e-5, of the sum over the
//! channels of (the window's magnitudes) times (the filter's magnitudes).
//!
//! That is 9 times the sum of the true terms' magnitudes if windows and filters are evenly filled, and any number of
//! times if each is zero where the other is not. The common ways to be uneven are checked for. When a check fails, as
//! it also does for a NaN or an infinity, the caller computes the plain product instead.

mod filters;
mod transforms;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering};

use excubecl_host::{Context, Input, OutOfMemory, Output};
use excubecl_ir::{Lane, Layout, Product, Role, Type};

use crate::axes::{Axes, Parts};
use crate::finish::FinishPlan;
use crate::operand::Operand;
use crate::tasks::{is_balanced, share};
use crate::tile::{MAX_TERMS, TILE_ROWS};
use crate::vector::Widths;
use worker::Worker;

/// The transformed elements of a square of 2x2 results, each of which takes part in a product of its own.
const POINTS: usize = 16;
/// With fewer channels or filters, the transforms cost what the products save: with 16 channels and 32
/// filters the two ways tie on Zen 3.
const MIN_CHANNELS: usize = 32;
/// Keeps the sums short enough to need no wider type.
const MAX_CHANNELS: usize = 16 * MAX_TERMS;
/// With fewer squares, reading the larger filters costs what the products save.
const MIN_SQUARES: usize = 16;
/// The most squares of a block.
const MAX_BLOCK_SQUARES: usize = 11 * TILE_ROWS;
/// As wide as a block of the plain product.
const BLOCK_FILTERS: usize = 128;

pub struct Winograd {
    /// Its lines are the top left corners of the windows, and its depth is the channels.
    image: Operand,
    /// Its batch is the nine taps, its lines the filters, and its depth the channels.
    filters: Operand,
    /// The input that the image is. As input 0, its pixels are the rows of the result, and otherwise the columns.
    image_input: usize,
    /// The height and width of one image of the result.
    size: [usize; 2],
    /// How far apart the image's pixels are, down and across.
    strides: [isize; 2],
    squares: usize,
}

impl Winograd {
    /// `None` unless the product is such a convolution, and large enough to gain.
    pub fn new(product: &Product, inputs: &[Type]) -> Option<Winograd> {
        let channels = product.size(Role::Depth) / 9;
        let fits = product.size(Role::Depth) == 9 * channels && (MIN_CHANNELS..=MAX_CHANNELS).contains(&channels);
        // A product of integers may have been put in f32 because it is exact there, which the transforms are not.
        if !fits || product.lane != Lane::F32 || !inputs[..2].iter().any(|input| input.dtype.is_float()) {
            return None;
        }
        // Maps [tap down, tap across, channel] to the depth index, with the channels last or first.
        let orders = [Layout::contiguous(&[3, 3, channels]), Layout::contiguous(&[channels, 3, 3]).select([1, 2, 0])];
        orders.iter().find_map(|order| (0..2).find_map(|input| Winograd::matching(product, inputs, input, order)))
    }

    fn matching(product: &Product, inputs: &[Type], image_input: usize, order: &Layout) -> Option<Winograd> {
        let side = |input: usize| {
            let (layout, role) = [(&product.lhs, Role::Row), (&product.rhs, Role::Column)][input];
            let roles = [Role::Batch, role, Role::Depth].map(|role| product.axes(role));
            let taps = order.through(&layout.select(product.axes(Role::Depth)))?;
            let operand = Operand { depth: Axes::new(&taps, 2..3), ..Operand::new(layout, inputs[input].dtype, roles) };
            Some((operand, taps, layout))
        };
        let ((image, window, _), (filters, taps, weights)) = (side(image_input)?, side(1 - image_input)?);
        let [(height, down), (width, across)] = image.lines.last_two()?;
        let images = image.batch.len * image.lines.len / (height * width);
        let squares = images * height.div_ceil(2) * width.div_ceil(2);
        let shares_filters = weights.select(product.axes(Role::Batch)).is_uniform();
        let gains = squares >= MIN_SQUARES && filters.lines.len >= MIN_CHANNELS;
        (window.strides[..2] == [down, across] && shares_filters && gains).then(|| Winograd {
            image,
            filters: Operand { batch: Axes::new(&taps, 0..2), ..filters },
            image_input,
            size: [height, width],
            strides: [down, across],
            squares,
        })
    }

    /// Gives false if the operands fail a check. The outputs may then be partly written.
    pub fn run(
        &self,
        context: &Context,
        finish: &FinishPlan,
        inputs: &[Input],
        outputs: &[Output],
    ) -> Result<bool, OutOfMemory> {
        let mut transformed = None;
        if self.shares_points() {
            transformed = filters::transform_all(context, &self.filters, &inputs[1 - self.image_input])?;
            if transformed.is_none() {
                return Ok(false);
            }
        }
        let [squares, columns] = self.blocks(Widths::of::<f32>(context.level), context.threads);
        let has_failed = AtomicBool::new(false);
        share(context, context.threads, squares.count * columns.count, &|space, tasks| {
            let finisher = finish.finisher(context, inputs, outputs)?;
            let mut worker = Worker::new(self, context.level, inputs, transformed.as_ref(), finisher, space);
            for task in tasks.take_while(|_| !has_failed.load(Ordering::Relaxed)) {
                // SAFETY: the kernel was verified, and the tasks divide up its result.
                if !unsafe { worker.convolve(squares.get(task / columns.count), columns.get(task % columns.count))? } {
                    has_failed.store(true, Ordering::Relaxed);
                }
            }
            Ok(())
        })?;
        Ok(!has_failed.into_inner())
    }

    /// Whether the filters are one group, whose points a thread can keep in its cache.
    fn has_small_filters(&self) -> bool {
        self.filters.lines.len <= filters::GROUP_FILTERS && self.filters.depth.len <= filters::GROUP_CHANNELS
    }

    /// Whether all the filters are transformed first. Otherwise tasks transform a group at a time, in cache, which
    /// would repeat the work for each block of squares.
    fn shares_points(&self) -> bool {
        self.squares > MAX_BLOCK_SQUARES && !self.has_small_filters()
    }

    fn blocks(&self, widths: Widths, threads: usize) -> [Parts; 2] {
        // Few squares keep the transformed image in cache, but large filters have to be read for each block.
        let is_cut_finely = self.has_small_filters() && self.squares > MAX_BLOCK_SQUARES;
        let limit = if is_cut_finely { 3 * TILE_ROWS } else { MAX_BLOCK_SQUARES };
        let mut squares = Parts::within(self.squares, TILE_ROWS, limit);
        let width = if self.shares_points() { BLOCK_FILTERS } else { filters::GROUP_FILTERS };
        let mut columns = Parts::within(self.filters.lines.len, widths.panel, width);
        while !is_balanced(squares.count * columns.count, threads) {
            if squares.count == 1 && columns.can_split(BLOCK_FILTERS / 2) {
                columns.count += 1;
            } else if squares.can_split(2 * TILE_ROWS) {
                squares.count += 1;
            } else {
                break;
            }
        }
        [squares, columns]
    }
}
