//! Takes 3x3 filters to their 16 transformed points, as panels.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use fearless_simd::Level;
use fearless_simd::prelude::*;

use excubecl_host::{Context, Input, OutOfMemory, dispatch};

use super::POINTS;
use super::transforms::{MAX_MAGNITUDE, transform_filter};
use crate::axes::Parts;
use crate::operand::{Operand, Reader, Region};
use crate::packed::Packed;
use crate::tasks::{share, threads_to_wake};
use crate::tile::Panels;
use crate::vector::{MAX_LANES, MAX_PANEL, Widths, load, panel_vectors, store};

/// Over its channels, each tap of a filter must weigh this share of the filter's greatest weight. Trained filters
/// do (the least in ResNet-50 is 0.48), while identity and masked ones do not.
const MIN_TAP_SHARE: f32 = 0.25;

/// Over its channels, a filter's least taps must weigh this share of an average tap, or an image could slip through
/// its holes. Trained and random filters do (the least in ResNet-50 is 0.10), while checkered and pruned ones do not.
const MIN_LEAST_SHARE: f32 = 0.05;

/// Channels and filters that are transformed at a time. Their points take 256 KB.
pub const GROUP_CHANNELS: usize = 64;
pub const GROUP_FILTERS: usize = MAX_PANEL;

/// Room for one tap, or one point, of a group. The extra cache line keeps them out of each other's cache sets.
pub const GROUP_LEN: usize = GROUP_CHANNELS * GROUP_FILTERS + MAX_LANES;

/// One matrix of channels by filters for each point, or `None` if the filters fail the check.
pub fn transform_all(context: &Context, filters: &Operand, input: &Input) -> Result<Option<Packed>, OutOfMemory> {
    let (level, widths) = (context.level, Widths::of::<f32>(context.level));
    // An odd number of rows keeps the points out of each other's cache sets.
    let packed = Packed::empty::<f32>(widths, POINTS, filters.lines.len, filters.depth.len | 1)?;
    let groups = Parts::within(filters.lines.len, widths.panel, GROUP_FILTERS);
    let has_failed = AtomicBool::new(false);
    share(context, threads_to_wake(context, filters.len() as u64), groups.count, &|space, tasks| {
        // SAFETY: the kernel was verified, and the regions below divide up the operand.
        let mut reader = unsafe { Reader::<f32>::new(level, filters, input, &mut space.readers[0]) };
        let taps = space.buffers[0].reserve::<f32>(9 * GROUP_LEN)?;
        for lines in tasks.map(|task| groups.get(task)) {
            let mut group = Group::new(level, lines.clone());
            for depth in Parts::within(filters.depth.len, MAX_LANES, GROUP_CHANNELS).from(0) {
                let to = |batch| packed.panels(&Region { batch, lines: lines.clone(), depth: depth.clone() });
                // SAFETY: there is room for the taps, and each point's panels have room for the region.
                unsafe { group.transform(&mut reader, &depth, taps, std::array::from_fn(to)) };
            }
            if !group.is_well_filled() {
                has_failed.store(true, Ordering::Relaxed);
            }
        }
        Ok(())
    })?;
    Ok((!has_failed.into_inner()).then_some(packed))
}

/// Up to [`GROUP_FILTERS`] filters, which are weighed as their channels are transformed.
pub struct Group {
    level: Level,
    filters: Range<usize>,
    weights: Weights,
}

impl Group {
    pub fn new(level: Level, filters: Range<usize>) -> Group {
        let zeros = [0.0; GROUP_FILTERS];
        Group { level, filters, weights: Weights { taps: [zeros; 9], least: zeros, greatest: zeros } }
    }

    /// # Safety
    /// These are at most [`GROUP_CHANNELS`] of the reader's channels. `taps` has room for nine times [`GROUP_LEN`]
    /// elements, and each of `to`, which have the same steps, for the channels of these filters.
    pub unsafe fn transform(
        &mut self,
        reader: &mut Reader<f32>,
        channels: &Range<usize>,
        taps: *mut f32,
        to: [Panels<f32>; POINTS],
    ) {
        let from = std::array::from_fn(|tap| {
            let region = Region { batch: tap, lines: self.filters.clone(), depth: channels.clone() };
            reader.panels_in_place(&region).unwrap_or_else(|| {
                let copy =
                    Panels::packed(taps.wrapping_add(tap * GROUP_LEN), channels.len(), Widths::of::<f32>(self.level));
                // SAFETY: each tap has `GROUP_LEN` elements of `taps`, which hold a group's filters and channels.
                unsafe { reader.pack(&region, copy) };
                copy
            })
        });
        // SAFETY: the taps have these channels and filters, and the points have room for them.
        dispatch!(self.level, simd => unsafe { self.weights.transform(simd, &from, &to, channels.len(), self.filters.len()) })
    }

    /// Once every channel has been transformed.
    pub fn is_well_filled(&self) -> bool {
        (0..self.filters.len()).all(|filter| self.weights.is_well_filled(filter))
    }
}

/// For each filter of a group, the sum of each tap's magnitudes, that of each channel's least, and the greatest.
struct Weights {
    taps: [[f32; GROUP_FILTERS]; 9],
    least: [f32; GROUP_FILTERS],
    greatest: [f32; GROUP_FILTERS],
}

impl Weights {
    fn is_well_filled(&self, filter: usize) -> bool {
        let taps = self.taps.each_ref().map(|tap| tap[filter]);
        taps.iter().all(|tap| (MIN_TAP_SHARE * self.greatest[filter]..MAX_MAGNITUDE).contains(tap))
            && self.least[filter] >= MIN_LEAST_SHARE * taps.iter().sum::<f32>() / 9.0
    }

    /// Transforms some channels of a group, and counts their weights.
    #[inline(always)]
    unsafe fn transform<S: Simd>(
        &mut self,
        simd: S,
        from: &[Panels<f32>; 9],
        to: &[Panels<f32>; POINTS],
        channels: usize,
        filters: usize,
    ) {
        let panel_len = panel_vectors::<S>() * S::f32s::LEN;
        for channel in 0..channels {
            for lane in (0..filters.div_ceil(S::f32s::LEN)).map(|vector| vector * S::f32s::LEN) {
                let (panel, column) = (lane / panel_len, lane % panel_len);
                let at = to[0].skip(channel, panel).start.addr() - to[0].start.addr() + column * size_of::<f32>();
                // SAFETY: the vector lies in the panels, and `lane` is within a group's width.
                unsafe {
                    let mut taps = [S::f32s::splat(simd, 0.0); 9];
                    let mut greatest: S::f32s = load(simd, self.greatest.as_ptr().add(lane));
                    let mut least = S::f32s::splat(simd, f32::INFINITY);
                    for ((tap, from), sums) in taps.iter_mut().zip(from).zip(&mut self.taps) {
                        *tap = load(simd, from.skip(channel, panel).start.add(column));
                        (least, greatest) = (least.min(tap.abs()), greatest.max(tap.abs()));
                        let sum = sums.as_mut_ptr().add(lane);
                        store(tap.abs() + load::<S, S::f32s>(simd, sum), sum);
                    }
                    let sum = self.least.as_mut_ptr().add(lane);
                    store(least + load::<S, S::f32s>(simd, sum), sum);
                    store(greatest, self.greatest.as_mut_ptr().add(lane));
                    for (&point, to) in transform_filter(taps).iter().zip(to) {
                        store(point, to.start.byte_add(at));
                    }
                }
            }
        }
    }
}
