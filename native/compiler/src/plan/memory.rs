//! How much memory a program's own buffers need.

use std::rc::Rc;

use excubecl_ir::{Program, Slot, Step};

/// The most bytes that kernels' outputs hold at once, with each loop taken once and each branch in turn.
pub fn peak_bytes(program: &Program) -> usize {
    let mut memory = Memory { slots: vec![None; program.slots.len()], live: 0 };
    let mut peak = 0;
    for step in &program.steps {
        match step {
            Step::Launch { outputs, .. } => {
                for &slot in outputs {
                    if memory.slots[slot].as_ref().is_none_or(|buffer| Rc::strong_count(buffer) > 1) {
                        let size = program.slots[slot].size();
                        memory.live += size as u128;
                        memory.put(slot, Some(Rc::new(size)));
                    }
                }
                peak = peak.max(memory.live);
            }
            Step::Assign(moves) => {
                let slots = &mut memory.slots;
                let read = moves.iter().map(|at| if at.keep { slots[at.from].clone() } else { slots[at.from].take() });
                let read: Vec<_> = read.collect();
                moves.iter().zip(read).for_each(|(at, buffer)| memory.put(at.to, buffer));
            }
            Step::Release(slots) => slots.iter().for_each(|&slot| memory.put(slot, None)),
            _ => {}
        }
    }
    peak.try_into().unwrap_or(usize::MAX)
}

struct Memory {
    /// The size of each slot's buffer, if a kernel made it.
    slots: Vec<Option<Rc<usize>>>,
    live: u128,
}

impl Memory {
    fn put(&mut self, slot: Slot, buffer: Option<Rc<usize>>) {
        let freed = std::mem::replace(&mut self.slots[slot], buffer).and_then(Rc::into_inner);
        self.live -= freed.unwrap_or(0) as u128;
    }
}
