//! A nest of loops as one piece of scalar code.
//!
//! A launch takes tens of nanoseconds to find its operands, which is more than a loop's small kernels spend on their
//! elements. So [`lower`] turns the steps of a loop into [`code`], with each small kernel [`unroll`]ed into it. The
//! code stops for the caller to launch any other kernel. [`interpret`] runs it, and with the `codegen` feature it
//! becomes `native` once it is hot. Both give the same bits.

mod builder;
mod code;
mod frame;
mod interpret;
mod lower;
#[cfg(feature = "codegen")]
mod native;
mod survey;
mod unroll;

use std::ops::Range;

use excubecl_ir::{Program, Slot, Step};

pub use code::{Home, Request, Stop};
pub use frame::{Frame, Handle, Server};

pub struct LoopKernel {
    /// It is entered at the first of them.
    pub steps: Range<usize>,
    /// Where each slot that it names lies in a frame.
    pub homes: Vec<(Slot, Home)>,
    /// The slots whose elements are in the frame, and which the rest of the program fills or reads.
    pub shared: Vec<Shared>,
    /// The most bytes that one request may have to copy.
    pub largest_write: usize,
    stops: Vec<(Stop, code::Label)>,
    frame_words: usize,
    interpreter: interpret::Interpreter,
    #[cfg(feature = "codegen")]
    compiler: native::Compiler,
}

pub struct Shared {
    pub slot: Slot,
    pub bytes: Range<usize>,
    pub is_written: bool,
}

impl LoopKernel {
    /// One for each outermost loop that has no callback, in order. The program has been verified against the
    /// literals whose bytes these are.
    pub fn find_all(program: &Program, literals: &[&[u8]]) -> Vec<LoopKernel> {
        let mut loops: Vec<Range<usize>> = vec![];
        let is_callback = |&at: &usize| matches!(program.steps[at], Step::Callback { .. });
        let callbacks: Vec<_> = (0..program.steps.len()).filter(is_callback).collect();
        let callbacks_before = |step: usize| callbacks.partition_point(|&at| at < step);
        for steps in program.loops() {
            if callbacks_before(steps.start) == callbacks_before(steps.end) {
                loops.truncate(loops.partition_point(|earlier| earlier.end <= steps.start));
                loops.push(steps);
            }
        }
        if loops.is_empty() {
            return vec![];
        }
        let survey = survey::Survey::new(program, literals);
        loops.into_iter().filter_map(|steps| lower::lower(program, &survey, steps)).collect()
    }

    /// Makes native code now instead of when it is hot. Gives whether there is any.
    pub fn compile(&self) -> bool {
        #[cfg(feature = "codegen")]
        return self.compiler.compile_now();
        #[cfg(not(feature = "codegen"))]
        false
    }
}
