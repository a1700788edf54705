//! Winograd's convolution: which operands it takes, and its error on those that are chosen to hurt it.

use std::cell::RefCell;

use fastrand::Rng;

use excubecl_ir::{DType, Lane, Layout, Precision, Type};
use excubecl_matrix_kernels::ProductPlan;

use crate::operands::{Tensor, run_everywhere};
use crate::product::product_of;

/// The least result and number of filters that it takes.
const SIDE: usize = 8;
const FILTERS: usize = 32;
/// Half of an f32's last digit.
const ROUNDING: f64 = 1.0 / (1 << 24) as f64;

/// An image of `[SIDE + 2, SIDE + 2, channels]`, and filters of `[FILTERS, 3, 3, channels]`.
struct Convolution {
    channels: usize,
    image: Tensor,
    filters: Tensor,
}

/// The greatest of any result on any instruction set.
#[derive(Clone, Copy, Debug, Default)]
struct Errors {
    /// As a share of the sum of the terms' magnitudes.
    of_terms: f64,
    /// As a share of the sum over the channels of the window's magnitudes times the filter's.
    of_pairs: f64,
}

impl Convolution {
    /// Each function takes a row, a column and a channel.
    fn new(
        channels: usize,
        mut pixel: impl FnMut(usize, usize, usize) -> f64,
        mut tap: impl FnMut(usize, usize, usize) -> f64,
    ) -> Convolution {
        let places = |count: usize, side: usize| {
            (0..count * side * side * channels)
                .map(move |at| (at / channels / side % side, at / channels % side, at % channels))
        };
        let image = Tensor::new(DType::F32, places(1, SIDE + 2).map(|(y, x, channel)| pixel(y, x, channel)));
        let filters = Tensor::new(DType::F32, places(FILTERS, 3).map(|(y, x, channel)| tap(y, x, channel)));
        Convolution { channels, image, filters }
    }

    /// Those of each instruction set.
    fn results(&self) -> Vec<Vec<f64>> {
        let (shape, step) = ([SIDE, SIDE, FILTERS, 3, 3, self.channels], self.channels as isize);
        let row = (SIDE + 2) as isize * step;
        let [windows, weights] = [[row, step, 0, row, step, 1], [0, 0, 9 * step, 3 * step, step, 1]]
            .map(|strides| Layout::from_axes(shape.into_iter().zip(strides), 0));
        let (product, result) =
            (product_of(windows, weights, [0, 2, 1], Lane::F32, false), Type::new(DType::F32, SIDE * SIDE * FILTERS));
        let (plan, all) = (
            ProductPlan::new(&product, &[self.image.ty, self.filters.ty], &[result], Precision::Exact),
            RefCell::new(vec![]),
        );
        run_everywhere(
            &[&self.image, &self.filters],
            result,
            // SAFETY: the layouts lie inside the tensors, and the result has the type that was planned for.
            |context, inputs, outputs| unsafe { plan.run(context, inputs, outputs) }.unwrap(),
            |_, results| all.borrow_mut().push(results.to_vec()),
        );
        all.into_inner()
    }

    /// A NaN in the last pixel forces the plain product, which rounds the other results differently.
    fn takes_winograd(&self) -> bool {
        let mut pixels = self.image.values.clone();
        *pixels.last_mut().unwrap() = f64::NAN;
        let [image, filters] = [pixels, self.filters.values.clone()].map(|values| Tensor::new(DType::F32, values));
        let plain = Convolution { channels: self.channels, image, filters }.results();
        let others = (SIDE * SIDE - 1) * FILTERS;
        self.results().iter().zip(plain).all(|(results, plain)| results[..others] != plain[..others])
    }

    fn errors(&self) -> Errors {
        let (results, mut errors) = (self.results(), Errors::default());
        for at in 0..SIDE * SIDE * FILTERS {
            let (y, x, filter) = (at / FILTERS / SIDE, at / FILTERS % SIDE, at % FILTERS);
            let (mut sum, mut terms, mut pairs) = (0.0, 0.0, 0.0);
            for channel in 0..self.channels {
                let (mut window_size, mut filter_size) = (0.0, 0.0);
                for tap in 0..9 {
                    let pixel = self.image.values[((y + tap / 3) * (SIDE + 2) + x + tap % 3) * self.channels + channel];
                    let weight = self.filters.values[(filter * 9 + tap) * self.channels + channel];
                    (sum, terms) = (sum + pixel * weight, terms + (pixel * weight).abs());
                    (window_size, filter_size) = (window_size + pixel.abs(), filter_size + weight.abs());
                }
                pairs += window_size * filter_size;
            }
            for error in results.iter().map(|results| (results[at] - sum).abs()).filter(|&error| error != 0.0) {
                assert!(error.is_finite());
                errors = Errors {
                    of_terms: errors.of_terms.max(error / terms),
                    of_pairs: errors.of_pairs.max(error / pairs),
                };
            }
        }
        errors
    }

    /// Asserts the bound that `winograd.rs` derives, and gives the share of it that was reached.
    fn share_of_bound(&self) -> f64 {
        // An image this small is summed 64 channels at a time.
        let roundings = 10 + self.channels.min(64) + (self.channels - 1) / 64;
        let share = self.errors().of_pairs / (4.0 * roundings as f64 * ROUNDING);
        assert!(share <= 1.0, "{share} times the bound, with {} channels", self.channels);
        share
    }
}

/// From 0.5 to 1 in size, of either sign.
fn signed(rng: &mut Rng) -> f64 {
    (0.5 + rng.f64() / 2.0) * if rng.bool() { 1.0 } else { -1.0 }
}

fn normal(rng: &mut Rng) -> f64 {
    (0..12).map(|_| rng.f64() - 0.5).sum()
}

#[test]
fn ordinary_operands_take_it_and_are_as_accurate_as_any_product() {
    let (mut rng, mut other) = (Rng::with_seed(1), Rng::with_seed(2));
    for channels in [32, 33, 64, 300] {
        let rectified = Convolution::new(channels, |_, _, _| normal(&mut rng).max(0.0), |_, _, _| normal(&mut other));
        assert!(rectified.takes_winograd(), "{channels} channels");
        assert!(rectified.errors().of_terms <= 1e-5, "{channels} channels");
    }
}

#[test]
fn checkerboards_are_as_accurate_as_any_product() {
    // Where the image is large for one result, the filter is `faint`, and the other way round.
    type Pattern = fn(usize, usize, usize) -> bool;
    let patterns: [Pattern; 4] = [
        |_, x, channel| (x + channel) % 2 == 0,
        |y, _, channel| (y + channel) % 2 == 0,
        |y, x, channel| (y + x + channel) % 2 == 0,
        |y, x, channel| (3 * (y % 3) + x % 3 + channel) % 9 == 0,
    ];
    let (mut rng, mut other) = (Rng::with_seed(3), Rng::with_seed(4));
    for (number, is_large) in patterns.into_iter().enumerate() {
        for faint in [0.0, 1e-7, 1e-5, 1e-3, 0.01, 0.03, 0.05, 0.1] {
            let board = Convolution::new(
                32,
                |y, x, channel| signed(&mut rng) * if is_large(y, x, channel) { 1.0 } else { faint },
                |y, x, channel| signed(&mut other) * if is_large(y, x, channel) { faint } else { 1.0 },
            );
            let errors = board.errors();
            assert!(errors.of_terms <= 1e-5, "pattern {number}, {faint} in the gaps: {errors:?}");
        }
    }
}

/// The last channels satisfy the checks and add no term, as either the image or the filter is zero in each.
fn disguised(
    channels: usize,
    mut pixel: impl FnMut(usize, usize, usize) -> f64,
    mut tap: impl FnMut(usize, usize, usize) -> f64,
) -> Convolution {
    let mask = |channel: usize, own: usize| if channel + own == channels { 1024.0 } else { 0.0 };
    Convolution::new(
        channels,
        |y, x, channel| if channel < channels - 2 { pixel(y, x, channel) } else { mask(channel, 1) },
        |y, x, channel| if channel < channels - 2 { tap(y, x, channel) } else { mask(channel, 2) },
    )
}

/// No check of the operands apart can find every such case, which is why the bound is not in the terms' magnitudes.
#[test]
fn a_checkerboard_that_passes_the_checks_is_within_the_bound() {
    let (mut rng, mut other) = (Rng::with_seed(6), Rng::with_seed(7));
    for channels in [32, 300] {
        let board = disguised(
            channels,
            |_, x, channel| signed(&mut rng) * if (x + channel) % 2 == 0 { 1.0 } else { 1e-5 },
            |_, x, channel| signed(&mut other) * if (x + channel) % 2 == 0 { 1e-5 } else { 1.0 },
        );
        assert!(board.share_of_bound() > 0.0 && board.errors().of_terms > 1e-5, "it did not pass the checks");
    }
}

/// The first channel's window, the window of all the others, and then their filters likewise.
type Case = [f64; 36];

/// The worst that a long search found. The first channel puts about 1 in the sums, which then round every later term
/// the way that hurts most.
#[rustfmt::skip]
const WORST_KNOWN: Case = [
    5.9456342627469874e-8, -7.352622967657464e-8, 0.0, 6.582744943019645e-8, 0.0, 0.0, 0.0, 0.0, 1.0,
    0.0, -1.1974865883858038e-7, 0.0, 1.19817140270118e-7, 0.0, 0.0, 0.0, 0.0, 5.9159697377796045e-8,
    1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 5.6521481295628274e-8,
    0.999788019704657, -3.570631124071132e-8, 5.1425029605941356e-8, 4.4607522373771034e-7, 0.0,
    -5.125184386489357e-7, 0.0, 0.0, 1.524044599059098e-7,
];

fn share_of_bound(case: &Case, channels: usize) -> f64 {
    let value =
        |first: usize| move |y: usize, x: usize, channel: usize| case[first + 9 * channel.min(1) + y % 3 * 3 + x % 3];
    disguised(channels, value(0), value(18)).share_of_bound()
}

/// Climbs from the worst known case, for `EXCUBECL_STEPS` steps.
#[test]
fn a_search_comes_near_the_bound_and_does_not_pass_it() {
    let steps = std::env::var("EXCUBECL_STEPS").map_or(50, |steps| steps.parse().expect("a number"));
    let mut rng = Rng::with_seed(5);
    for channels in [32, 256] {
        let (mut worst, mut greatest) = (WORST_KNOWN, share_of_bound(&WORST_KNOWN, channels));
        assert!(greatest > 0.4, "{greatest} of the bound with {channels} channels");
        for _ in 0..steps {
            let mut case = worst;
            for _ in 0..rng.usize(1..4) {
                let at = rng.usize(..case.len());
                case[at] = match rng.usize(..4) {
                    0 => 0.0,
                    1 => case[at] * (1.0 + signed(&mut rng) * 0.5f64.powi(rng.i32(0..24))),
                    2 => signed(&mut rng) * 0.5f64.powi(rng.i32(20..26)),
                    _ => signed(&mut rng),
                };
            }
            let found = share_of_bound(&case, channels);
            if found >= greatest {
                (worst, greatest) = (case, found);
            }
        }
        println!("{greatest:.2} of the bound with {channels} channels, for {worst:?}");
    }
}
