//! Runs code on any processor.
//!
//! An unrolled kernel repeats each op for several elements. Such a *batch* goes to one function, which has the
//! operation built in, so it costs one indirect call.

mod batches;

use std::ptr::with_exposed_provenance;

use fearless_simd::Level;

use crate::code::{Code, FAILED, FRAME, Op, Request, Value};
use crate::frame::{Handle, Host, serve};
use batches::Batch;

pub struct Interpreter {
    instructions: Vec<Instruction>,
    /// For each stop, the instruction that comes next.
    entries: Vec<usize>,
    /// Each value's bits at the start, with zeros above them.
    constants: Vec<u64>,
}

/// A jump names the instruction that it goes to.
enum Instruction {
    Batch(Batch),
    Request { condition: Value, request: Request, handles: [Value; 2] },
    Jump(usize),
    JumpIfZero(Value, usize),
    Stop(u32),
}

impl Interpreter {
    pub fn new(code: &Code) -> Interpreter {
        let (mut instructions, mut targets) = (Vec::new(), vec![0; code.label_count]);
        for ops in code.ops.chunk_by(Batch::can_join) {
            instructions.push(match ops[0] {
                Op::Label(label) => {
                    targets[label as usize] = instructions.len();
                    continue;
                }
                Op::Compute { .. } | Op::Load { .. } | Op::Store { .. } => Instruction::Batch(Batch::new(ops)),
                Op::Request { condition, request, handles } => Instruction::Request { condition, request, handles },
                Op::Jump(label) => Instruction::Jump(label as usize),
                Op::JumpIfZero(value, label) => Instruction::JumpIfZero(value, label as usize),
                Op::Stop(stop) => Instruction::Stop(stop),
            });
        }
        for instruction in &mut instructions {
            if let Instruction::Jump(to) | Instruction::JumpIfZero(_, to) = instruction {
                *to = targets[*to];
            }
        }
        Interpreter {
            instructions,
            entries: code.entries.iter().map(|&label| targets[label as usize]).collect(),
            constants: code.values.iter().map(|(_, constant)| constant.unwrap_or(0)).collect(),
        }
    }

    /// Goes on from the stop with this index, and gives that of the next. `values` is empty, or as a call left it.
    ///
    /// # Safety
    /// Every address that the code computes from the frame is of an aligned element or a handle.
    pub unsafe fn run(&self, values: &mut Vec<u64>, frame: u64, stop: usize, level: Level, host: &mut Host) -> u32 {
        if values.len() != self.constants.len() {
            values.clone_from(&self.constants);
        }
        let values = &mut values[..];
        values[FRAME as usize] = frame;
        let mut next = self.entries[stop];
        loop {
            let instruction = &self.instructions[next];
            next += 1;
            // Most are batches, and a test for them is quicker than a table of jumps.
            if let Instruction::Batch(batch) = instruction {
                // SAFETY: there is a word for each of the code's values, and its addresses are sound.
                unsafe { batch.run(values.as_mut_ptr(), level) };
                continue;
            }
            match *instruction {
                Instruction::Request { condition, ref request, handles } if values[condition as usize] != 0 => {
                    let [handle, other] =
                        handles.map(|at| with_exposed_provenance::<Handle>(values[at as usize] as usize));
                    // SAFETY: both values were read from the homes of handles.
                    unsafe { serve(host, request, &*handle, &*other) };
                    if host.has_failed {
                        return FAILED;
                    }
                }
                Instruction::Jump(to) => next = to,
                Instruction::JumpIfZero(value, to) if values[value as usize] == 0 => next = to,
                Instruction::Stop(stop) => return stop,
                _ => {}
            }
        }
    }
}
