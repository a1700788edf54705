//! A nest of loops on small values as one shader, so that no trip waits for the host.
//!
//! Its kernels are planned as ever, and one workgroup runs their dispatches in turn, with the same bits. Its slots lie
//! in one buffer, the arena. After a bounded amount of work it saves its place there and ends, and the host starts it
//! again. So no dispatch is long, and a run can stop between two.

mod homes;
mod machine;

use std::ops::Range;

use excubecl_ir::{Body, DType, Kernel, Program, Routine, Slot, Spans, Step, Type};

use crate::kernel::{Command, Span, padded_words};
use crate::plan::plan_inlined;
use crate::shader::link;
use crate::{GpuKernel, Limits};
use homes::Homes;

/// Each step has fewer elements, or terms of a product. So one workgroup soon does it, and no launch of it would go to
/// matrix units.
const MAX_ELEMENTS: usize = 1 << 15;
/// Of one dispatch, and of them all. With `MAX_ELEMENTS`, they bound the work between two chances to stop.
const MAX_WORKGROUPS: [usize; 2] = [8, 96];
/// In simple operations. A driver takes seconds to compile a longer shader.
const MAX_CODE: usize = 30_000;
const MAX_STEPS: usize = 1024;
/// By all its moves. Exchanging buffers between dispatches is quicker for more.
const MAX_COPIED_WORDS: usize = 1 << 16;
/// What the nest only reads is copied there too, each time that it is entered.
const MAX_ARENA_WORDS: usize = 1 << 20;
/// What a slow device could do in the time of one dispatch, as [`GpuKernel::cost`] counts it.
const COST: u64 = 1 << 30;

/// Each kernel that advances it writes the arena and a u32, which is 0 until the nest is over.
pub struct Nest {
    /// It is entered at the first of them, and left after the last.
    pub steps: Range<usize>,
    pub inputs: Vec<Slot>,
    pub literals: Vec<usize>,
    pub outputs: Vec<Slot>,
    /// The inputs that it leaves empty.
    pub released: Vec<Slot>,
    /// Reads the inputs and then the literals, and advances it.
    pub start: GpuKernel,
    /// Advances it again.
    pub resume: GpuKernel,
    /// Writes the outputs from the arena.
    pub finish: GpuKernel,
}

impl Nest {
    /// The outermost loops of a verified program that are small enough, in order.
    pub fn find_all(program: &Program, limits: Limits) -> Vec<Nest> {
        let loops = program.loops();
        if loops.is_empty() || !limits.nests {
            return Vec::new();
        }
        let (spans, mut nests) = (Spans::new(program), Vec::<Nest>::new());
        // An outer loop ends after those inside it.
        for steps in loops.into_iter().rev() {
            if nests.last().is_none_or(|later| steps.end <= later.steps.start) {
                nests.extend(Nest::plan(program, &spans, steps, limits));
            }
        }
        nests.reverse();
        nests
    }

    fn plan(program: &Program, spans: &Spans, steps: Range<usize>, limits: Limits) -> Option<Nest> {
        let own = &program.steps[steps.clone()];
        if own.len() > MAX_STEPS || !own.iter().all(|step| is_small(program, step)) || !program.is_closed(&steps) {
            return None;
        }
        let mut launches = Vec::new();
        let (mut workgroups, mut work) = (0, 0);
        for step in own {
            let Step::Launch { kernel, .. } = step else { continue };
            let inlined = plan_inlined(&program.kernels[*kernel], limits, program.precision)?;
            for (dispatch, count) in &inlined.dispatches {
                (workgroups, work) = (workgroups + count, work + link::work(&dispatch.code.body));
                if *count > MAX_WORKGROUPS[0] || workgroups > MAX_WORKGROUPS[1] || work > MAX_CODE {
                    return None;
                }
            }
            launches.push(inlined);
        }
        let homes = Homes::new(program, spans, steps.clone(), &launches);
        if homes.copied > MAX_COPIED_WORDS || homes.words > MAX_ARENA_WORDS.min(limits.buffer_words()) {
            return None;
        }
        let dispatches = machine::dispatches(program, steps.clone(), &homes, &launches)?;
        Some(Nest::assemble(program, steps, homes, dispatches))
    }

    /// The dispatches bind the arena and the status as operands 0 and 1.
    fn assemble(program: &Program, steps: Range<usize>, homes: Homes, [mut start, resume]: [Command; 2]) -> Nest {
        let (arena, status) = (Type::new(DType::U32, homes.words), Type::new(DType::U32, 1));
        let slot = |&slot: &Slot| (program.slots[slot], homes.of_slot(slot));
        let literal = |&literal: &usize| (program.literals[literal].ty, homes.of_literal(literal));
        let inputs: Vec<_> = homes.inputs.iter().map(slot).chain(homes.literals.iter().map(literal)).collect();
        let outputs: Vec<_> = homes.outputs.iter().map(slot).collect();
        let types = |values: &[(Type, usize)]| values.iter().map(|&(ty, _)| ty).collect();
        let span = |operand, ty, first| Span { operand, words: first..first + padded_words(ty) };

        let copies_in = (0..).zip(&inputs).map(|(operand, &(ty, home))| Command::Copy {
            from: span(operand, ty, 0),
            to: span(inputs.len(), ty, home),
        });
        let copies_out = (1..)
            .zip(&outputs)
            .map(|(operand, &(ty, home))| Command::Copy { from: span(0, ty, home), to: span(operand, ty, 0) });
        if let Command::Dispatch { bindings, .. } = &mut start {
            bindings.iter_mut().for_each(|binding| binding.operand += inputs.len());
        }
        let kernel =
            |inputs, outputs, commands| GpuKernel { inputs, outputs, scratch: Vec::new(), commands, cost: COST };
        Nest {
            start: kernel(types(&inputs), vec![arena, status], copies_in.chain([start]).collect()),
            resume: kernel(Vec::new(), vec![arena, status], vec![resume]),
            finish: kernel(vec![arena], types(&outputs), copies_out.collect()),
            steps,
            inputs: homes.inputs,
            literals: homes.literals,
            outputs: homes.outputs,
            released: homes.released,
        }
    }
}

fn is_small(program: &Program, step: &Step) -> bool {
    match *step {
        Step::Launch { kernel, .. } => {
            let kernel = &program.kernels[kernel];
            kernel.inputs.iter().chain(&kernel.outputs).all(|&ty| padded_words(ty) <= MAX_ARENA_WORDS)
                && elements(kernel).is_some_and(|count| count < MAX_ELEMENTS)
                && !may_tear(kernel)
        }
        Step::Callback { .. } => false,
        _ => true,
    }
}

/// The arena is written a word at a time, so two puts to one element of two words could each leave a half.
fn may_tear(kernel: &Kernel) -> bool {
    matches!(&kernel.body, Body::Routine(Routine::Scatter(scatter)) if !scatter.add && scatter.count > 1)
        && kernel.outputs[0].dtype.size() > 4
}

/// `None` for the kinds of kernel that only models have, whose loops are not small.
fn elements(kernel: &Kernel) -> Option<usize> {
    match &kernel.body {
        Body::Fused(fused) => Some(fused.element_count()),
        Body::Product(product) => Some(product.lhs.len()),
        Body::Routine(Routine::Scatter(scatter)) => Some(scatter.count * scatter.slice.len()),
        Body::Routine(_) => kernel.inputs.iter().chain(&kernel.outputs).map(|ty| ty.len).max(),
        Body::Attention(_) | Body::BiasedAttention(_) | Body::QuantizedProduct(..) => None,
    }
}
