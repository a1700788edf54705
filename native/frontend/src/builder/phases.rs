//! A convolution of a dilated input, without multiplying by the zeros in between.
//!
//! With dilation `d`, outputs that are `d` apart meet the same taps of the kernel. So each such phase is a
//! plain convolution with a slice of the kernel, and the phases interleave. This is the gradient of every
//! strided convolution, and it saves a factor of `d` on each axis.

use excubecl_ir::{DType, Dims, Layout};

use super::{Conv, MAX_ELEMENTS, Padding, Tensor, element_count};

/// Each phase is a product of its own. This allows a stride of 32 in two dimensions, as for large patches.
const MAX_PHASES: usize = 1024;

/// Every `step`th output of one spatial axis.
#[derive(Clone, Copy)]
struct Phase {
    step: usize,
    first_output: usize,
    outputs: usize,
    first_tap: usize,
    taps: usize,
    /// The input that the first tap meets for the first output. It is negative in the padding.
    first_input: isize,
}

impl Phase {
    /// The phases of an axis, or `None` if it has no outputs.
    fn all(size: usize, taps: usize, Padding { low, high, interior }: Padding) -> Option<Vec<Phase>> {
        (low.unsigned_abs().max(high.unsigned_abs()) <= MAX_ELEMENTS).then_some(())?;
        let step = interior + 1;
        let padded_size = ((size - 1) * step + 1).checked_add_signed(low + high)?;
        let outputs = padded_size.checked_sub(taps)? + 1;
        let phase = |first_output: usize| {
            let position = first_output as isize - low;
            let first_tap = (-position).rem_euclid(step as isize) as usize;
            Phase {
                step,
                first_output,
                outputs: (outputs - first_output).div_ceil(step),
                first_tap,
                taps: taps.saturating_sub(first_tap).div_ceil(step),
                first_input: (position + first_tap as isize) / step as isize,
            }
        };
        Some((0..step.min(outputs)).map(phase).collect())
    }

    fn inputs(self) -> usize {
        self.outputs + self.taps - 1
    }
}

impl<'b> Tensor<'b> {
    /// `None` if the convolution is not of this kind. Its ranks and permutations have been checked.
    pub(super) fn conv_by_phases(self, kernel: Tensor<'b>, conv: &Conv, dtype: DType) -> Option<Tensor<'b>> {
        let steps: Dims = conv.padding.iter().map(|padding| padding.interior.saturating_add(1)).collect();
        let is_unit = conv.strides.iter().chain(&conv.kernel_dilation).all(|&step| step == 1);
        (is_unit && (2..=MAX_PHASES).contains(&element_count(&steps)) && !self.is_empty() && !kernel.is_empty())
            .then_some(())?;

        // For each spatial axis, its number in the input, the kernel and the output.
        let [inputs, taps, outputs] = [&conv.input_permutation, &conv.kernel_permutation, &conv.output_permutation];
        let axes = |spatial: usize| [inputs, taps, outputs].map(|permutation| permutation[spatial + 2]);
        let (own, kernel_shape) = (self.shape(), kernel.shape());
        let (mut shape, mut padding) = (own.clone(), vec![Padding::default(); own.len()]);
        shape[outputs[0]] = own[inputs[0]].checked_div(conv.batch_groups)?;
        shape[outputs[1]] = kernel_shape[taps[0]];
        let mut combinations: Vec<Vec<Phase>> = vec![vec![]];
        for (spatial, &edges) in conv.padding.iter().enumerate() {
            let [input, tap, output] = axes(spatial);
            let phases = Phase::all(own[input], kernel_shape[tap], edges)?;
            let beyond = |phase: &Phase| phase.first_input + phase.inputs() as isize - own[input] as isize;
            padding[input].low = phases.iter().map(|phase| -phase.first_input).max()?.max(0);
            padding[input].high = phases.iter().map(beyond).max()?.max(0);
            shape[output] = phases.iter().map(|phase| phase.outputs).sum();
            let extended =
                |known: &Vec<Phase>| phases.iter().map(|&phase| [known, &[phase][..]].concat()).collect::<Vec<_>>();
            combinations = combinations.iter().flat_map(extended).collect();
        }
        let padded = self.pad(0.0, &padding);
        (self.builder.check().is_ok() && element_count(&shape) <= MAX_ELEMENTS).then_some(())?;

        let plain = Conv { padding: vec![Padding::default(); steps.len()], ..conv.clone() };
        let part = |phases: &Vec<Phase>| {
            let (mut read, mut weights, mut written) = (padded.layout(), kernel.layout(), Layout::contiguous(&shape));
            for (spatial, phase) in phases.iter().enumerate() {
                let [input, tap, output] = axes(spatial);
                read = read.narrowed(input, (phase.first_input + padding[input].low) as usize, phase.inputs(), 1);
                weights = weights.narrowed(tap, phase.first_tap, phase.taps, phase.step);
                written = written.narrowed(output, phase.first_output, phase.outputs, phase.step);
            }
            match weights.is_empty() {
                true => (self.builder.full(0.0, dtype, &written.shape), written),
                false => (padded.view(read).conv(kernel.view(weights), &plain, dtype), written),
            }
        };
        Some(self.builder.assemble(combinations.iter().map(part), dtype, &shape))
    }
}
