//! Takes 3x3 filters to their 16 transformed points, as panels.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fearless_simd::prelude::*;

use excubecl_host::{Context, Input, OutOfMemory, dispatch};

use super::POINTS;
use super::transforms::{MAX_MAGNITUDE, transform_filter};
use crate::axes::Parts;
use crate::operand::{Operand, Reader, Region};
use crate::packed::Packed;
use crate::tasks::{share, threads_for};
use crate::tile::Panels;
use crate::vector::{MAX_PANEL, Widths, load, store};

/// Over its channels, each tap of a filter must weigh this share of the filter's greatest weight. Trained filters
/// do (the least in ResNet-50 is 0.48), while identity and masked ones do not.
const MIN_TAP_SHARE: f32 = 0.25;

/// Over its channels, a filter's least taps must weigh this share of an average tap, or an image could slip through
/// its holes. Trained and random filters do (the least in ResNet-50 is 0.10), while checkered and pruned ones do not.
const MIN_LEAST_SHARE: f32 = 0.05;

/// Channels that are copied, and then transformed, at a time.
const BLOCK_CHANNELS: usize = 64;

#[derive(Clone, PartialEq)]
struct Key(Operand, Widths);

/// One matrix of channels by filters for each point, or `None` if the filters fail the check.
pub fn transformed(context: &Context, filters: &Operand, input: &Input) -> Result<Arc<Option<Packed>>, OutOfMemory> {
    let key = Key(filters.clone(), Widths::of::<f32>(context.level));
    match input.derived.and_then(|derived| derived.get(&key, || transform(context, filters, input).ok())) {
        Some(kept) => Ok(kept),
        None => transform(context, filters, input).map(Arc::new),
    }
}

fn transform(context: &Context, filters: &Operand, input: &Input) -> Result<Option<Packed>, OutOfMemory> {
    let (level, widths) = (context.level, Widths::of::<f32>(context.level));
    let packed = Packed::empty::<f32>(widths, POINTS, filters.lines.len, filters.depth.len)?;
    let panels = Parts::within(filters.lines.len, widths.panel, widths.panel);
    let has_failed = AtomicBool::new(false);
    share(context, threads_for(context, filters.len() as u64), panels.count, &|space, tasks| {
        // SAFETY: the kernel was verified, and the regions below divide up the operand.
        let mut reader = unsafe { Reader::<f32>::new(level, filters, input, &mut space.readers[0]) };
        let tap_len = BLOCK_CHANNELS * widths.panel;
        let taps = space.buffers[0].reserve::<f32>(9 * tap_len)?;
        for lines in tasks.map(|task| panels.get(task)) {
            let mut weights =
                Weights { taps: [[0.0; MAX_PANEL]; 9], least: [0.0; MAX_PANEL], greatest: [0.0; MAX_PANEL] };
            for depth in Parts::within(filters.depth.len, widths.vector, BLOCK_CHANNELS).from(0) {
                let region = |batch| Region { batch, lines: lines.clone(), depth: depth.clone() };
                let from = std::array::from_fn(|tap| Panels::packed(taps.wrapping_add(tap * tap_len), 0, widths));
                let to = std::array::from_fn(|point| packed.panels(&region(point)).start);
                // SAFETY: each tap's copy and each point's panel have room for the region.
                unsafe {
                    from.iter().enumerate().for_each(|(tap, &copy)| reader.pack(&region(tap), copy));
                    dispatch!(level, simd => weights.transform(simd, from, to, depth.len(), lines.len()));
                }
            }
            if !(0..lines.len()).all(|filter| weights.is_well_filled(filter)) {
                has_failed.store(true, Ordering::Relaxed);
            }
        }
        Ok(())
    })?;
    Ok((!has_failed.into_inner()).then_some(packed))
}

/// For each filter of a panel, the sum of each tap's magnitudes, that of each channel's least, and the greatest.
struct Weights {
    taps: [[f32; MAX_PANEL]; 9],
    least: [f32; MAX_PANEL],
    greatest: [f32; MAX_PANEL],
}

impl Weights {
    fn is_well_filled(&self, filter: usize) -> bool {
        let taps = self.taps.each_ref().map(|tap| tap[filter]);
        taps.iter().all(|tap| (MIN_TAP_SHARE * self.greatest[filter]..MAX_MAGNITUDE).contains(tap))
            && self.least[filter] >= MIN_LEAST_SHARE * taps.iter().sum::<f32>() / 9.0
    }

    /// Transforms some channels of one panel, and counts their weights.
    #[inline(always)]
    unsafe fn transform<S: Simd>(
        &mut self,
        simd: S,
        from: [Panels<f32>; 9],
        to: [*mut f32; POINTS],
        channels: usize,
        filters: usize,
    ) {
        for channel in 0..channels {
            for lane in (0..filters.div_ceil(S::f32s::LEN)).map(|vector| vector * S::f32s::LEN) {
                let at = channel * from[0].step as usize + lane;
                // SAFETY: the vector lies in the panels, and `lane` is within a panel's width.
                unsafe {
                    let mut taps = [S::f32s::splat(simd, 0.0); 9];
                    let mut greatest: S::f32s = load(simd, self.greatest.as_ptr().add(lane));
                    let mut least = S::f32s::splat(simd, f32::INFINITY);
                    for ((tap, from), sums) in taps.iter_mut().zip(&from).zip(&mut self.taps) {
                        *tap = load(simd, from.start.add(at));
                        (least, greatest) = (least.min(tap.abs()), greatest.max(tap.abs()));
                        let sum = sums.as_mut_ptr().add(lane);
                        store(tap.abs() + load::<S, S::f32s>(simd, sum), sum);
                    }
                    let sum = self.least.as_mut_ptr().add(lane);
                    store(least + load::<S, S::f32s>(simd, sum), sum);
                    store(greatest, self.greatest.as_mut_ptr().add(lane));
                    for (&point, to) in transform_filter(taps).iter().zip(to) {
                        store(point, to.add(at));
                    }
                }
            }
        }
    }
}
