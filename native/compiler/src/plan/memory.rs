//! How much memory a program's own buffers need.

use excubecl_ir::{Program, Slot, Step};

/// The most bytes that kernels' outputs hold at once, with each loop taken once, and each branch from the same start.
pub fn peak_bytes(program: &Program) -> usize {
    let mut memory = Memory { slots: vec![None; program.slots.len()], ..Memory::default() };
    // For each open first branch, where the second starts, and how many changes came before both.
    let mut forks: Vec<(usize, usize)> = Vec::new();
    let mut peak = 0;
    for (at, step) in program.steps.iter().enumerate() {
        if let Some((_, changes)) = forks.pop_if(|(second, _)| *second == at) {
            memory.undo_to(changes);
        }
        match step {
            Step::Launch { outputs, .. } => {
                for &slot in outputs {
                    if memory.slots[slot].is_none_or(|buffer| memory.buffers[buffer].holders > 1) {
                        memory.buffers.push(Buffer { size: program.slots[slot].size(), holders: 0 });
                        memory.put(slot, Some(memory.buffers.len() - 1));
                    }
                }
                peak = peak.max(memory.live);
            }
            Step::Assign(moves) => {
                let read: Vec<_> = moves.iter().map(|moved| memory.slots[moved.from]).collect();
                moves.iter().filter(|moved| !moved.keep).for_each(|moved| memory.put(moved.from, None));
                moves.iter().zip(read).for_each(|(moved, buffer)| memory.put(moved.to, buffer));
            }
            Step::Release(slots) => slots.iter().for_each(|&slot| memory.put(slot, None)),
            // A first branch ends by jumping on, and a loop's body by jumping back.
            &Step::JumpIfZero { to, .. } if matches!(program.steps[to - 1], Step::Jump(next) if next >= to) => {
                forks.push((to, memory.changes.len()));
            }
            _ => {}
        }
    }
    peak.try_into().unwrap_or(usize::MAX)
}

struct Buffer {
    size: usize,
    holders: usize,
}

#[derive(Default)]
struct Memory {
    buffers: Vec<Buffer>,
    /// Each slot's buffer, if a kernel made it.
    slots: Vec<Option<usize>>,
    /// Each slot that was written, and what it held before.
    changes: Vec<(Slot, Option<usize>)>,
    live: u128,
}

impl Memory {
    fn put(&mut self, slot: Slot, buffer: Option<usize>) {
        let old = self.replace(slot, buffer);
        self.changes.push((slot, old));
    }

    fn undo_to(&mut self, change_count: usize) {
        for (slot, buffer) in self.changes.split_off(change_count).into_iter().rev() {
            self.replace(slot, buffer);
        }
    }

    fn replace(&mut self, slot: Slot, buffer: Option<usize>) -> Option<usize> {
        if let Some(new) = buffer.map(|index| &mut self.buffers[index]) {
            self.live += if new.holders == 0 { new.size as u128 } else { 0 };
            new.holders += 1;
        }
        let replaced = std::mem::replace(&mut self.slots[slot], buffer);
        if let Some(old) = replaced.map(|index| &mut self.buffers[index]) {
            old.holders -= 1;
            self.live -= if old.holders == 0 { old.size as u128 } else { 0 };
        }
        replaced
    }
}
