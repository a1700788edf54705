//! Finds the codes and scales that come nearest to a matrix, for 16 lines at a time.

use excubecl_host::fearless_simd::Level;
use excubecl_host::{Context, Input, Output, dispatch, encode_bf16, widen};
use excubecl_ir::Quantized;

use crate::work::{Done, Shared, for_ranges};

const LINES: usize = Quantized::PANEL_LINES;

/// A number for each line of a panel.
type Across = [f32; LINES];

/// Adding this to a small float rounds it to an integer, and leaves that in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;

pub struct QuantizePlan(pub Quantized);

impl QuantizePlan {
    pub fn cost(&self) -> usize {
        self.0.decoded().len.saturating_mul(3)
    }

    pub fn run(&self, context: &Context, input: &Input, output: &Output) -> Done {
        let (matrix, output) = (self.0, Shared::<u32>::new(output));
        for_ranges(context, matrix.panels(), self.cost(), &|panels| {
            for panel in panels {
                // SAFETY: each panel is in one task's range.
                let words = unsafe { output.part(panel * matrix.panel_words(), matrix.panel_words()) };
                words.fill(0);
                for (group, words) in words.chunks_mut(Quantized::group_words(matrix.bits)).enumerate() {
                    for half in 0..2 {
                        let block = self.read_block(context.level, input, panel, 2 * group + half);
                        dispatch!(context.level, _simd => match matrix.bits {
                            4 => write_block::<4>(&block, half, words),
                            _ => write_block::<8>(&block, half, words),
                        });
                    }
                }
            }
            Ok(())
        })
    }

    /// What lies outside the matrix is 0.
    fn read_block(&self, level: Level, input: &Input, panel: usize, block: usize) -> [Across; Quantized::BLOCK_LEN] {
        let Quantized { lines, depth, dtype, .. } = self.0;
        let ([line_stride, depth_stride], first) = (self.0.strides(), panel * LINES);
        let mut elements = [[0.0; LINES]; Quantized::BLOCK_LEN];
        for (across, at) in elements.iter_mut().zip(block * Quantized::BLOCK_LEN..depth) {
            let start = input.bytes()[(first * line_stride + at * depth_stride) * dtype.size()..].as_ptr();
            // SAFETY: these lines are in the matrix, and there is room for a panel's worth.
            unsafe {
                widen(level, dtype, start, line_stride as isize, across.as_mut_ptr().cast(), LINES.min(lines - first))
            };
        }
        elements
    }
}

/// Adds the first or second block of a group to its words.
#[inline(always)]
fn write_block<const BITS: usize>(block: &[Across], half: usize, group: &mut [u32]) {
    let (scales, (start, bit)) = (best_scales::<BITS>(block), Quantized::block_start(BITS, half));
    for line in 0..LINES {
        group[line] |= (scales[line].to_bits() >> 16) << (16 * half);
    }
    for (words, steps) in group[start..].as_chunks_mut::<LINES>().0.iter_mut().zip(block.chunks(Quantized::WORD_CODES))
    {
        for (byte, across) in steps.iter().enumerate() {
            for line in 0..LINES {
                // A block of zeros has a scale of zero.
                let (code, _) = nearest::<BITS>(if scales[line] == 0.0 { 0.0 } else { across[line] / scales[line] });
                words[line] |= code << (8 * byte + bit);
            }
        }
    }
}

/// What a code stands for, in units of the scale.
#[inline(always)]
fn value<const BITS: usize>(code: usize) -> f32 {
    (if BITS == 4 { Quantized::LEVELS[code].into() } else { code as i32 } - Quantized::bias(BITS)) as f32
}

/// The code whose value is nearest, and that value.
#[inline(always)]
fn nearest<const BITS: usize>(units: f32) -> (u32, f32) {
    if BITS == 8 {
        let carried = units.clamp(value::<8>(0), value::<8>(255)) + ROUNDER;
        return (carried.to_bits().wrapping_add(128) & 0xff, carried - ROUNDER);
    }
    let mut best = (0, value::<4>(0));
    for code in 1..Quantized::LEVELS.len() {
        let is_past = units > (value::<4>(code - 1) + value::<4>(code)) / 2.0;
        best = if is_past { (code as u32, value::<4>(code)) } else { best };
    }
    best
}

/// Tries scales that put each line's largest element near either end of the codes, and keeps the one that errs least.
#[inline(always)]
fn best_scales<const BITS: usize>(block: &[Across]) -> Across {
    let mut largest = [0f32; LINES];
    for across in block {
        for line in 0..LINES {
            largest[line] = if across[line].abs() > largest[line].abs() { across[line] } else { largest[line] };
        }
    }
    // In 8 bits, steps of about one bf16 from each scale to the next.
    let (step, tries) = if BITS == 4 { (0.024, -5..=5) } else { (-0.006, 0..=5) };
    let (mut best, mut least) = ([0.0; LINES], [f32::INFINITY; LINES]);
    for end in [value::<BITS>(0), value::<BITS>((1 << BITS) - 1)] {
        for goal in tries.clone().map(|steps| end * (1.0 + step * steps as f32)) {
            let mut scales = largest;
            for scale in &mut scales {
                *scale = f32::from_bits(u32::from(encode_bf16(*scale / goal)) << 16);
            }
            let errors = errors::<BITS>(block, scales, largest);
            for line in 0..LINES {
                let is_better = errors[line] < least[line];
                best[line] = if is_better { scales[line] } else { best[line] };
                least[line] = if is_better { errors[line] } else { least[line] };
            }
        }
    }
    best
}

/// The sums of squared errors, in units of the largest element so that they neither overflow nor vanish.
///
/// Large elements count for more. Plain squares favour scales that clip them, which costs a language model more.
#[inline(always)]
fn errors<const BITS: usize>(block: &[Across], scales: Across, largest: Across) -> Across {
    let (mut inverses, mut shares, mut sums) = (scales, scales, [0.0; LINES]);
    for line in 0..LINES {
        (inverses[line], shares[line]) = (1.0 / scales[line], (scales[line] / largest[line]).abs());
    }
    for across in block {
        for line in 0..LINES {
            let units = across[line] * inverses[line];
            let error = (units - nearest::<BITS>(units).1) * shares[line];
            sums[line] += error * error * (0.25 + units.abs() * shares[line]);
        }
    }
    sums
}
