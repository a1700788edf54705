//! Where everything that a nest names lies in its arena, in words.
//!
//! A move is a copy there. But two slots that are never filled at once can have one home, and then a move between them
//! is nothing. So state that is updated in place stays in place.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use excubecl_ir::{Program, Slot, Spans, Step};

use crate::kernel::padded_words;
use crate::plan::Inlined;

type Slots = BTreeSet<Slot>;

#[derive(Default)]
pub struct Homes {
    /// The size of the arena. Its first word says where the nest goes on.
    pub words: usize,
    pub inputs: Vec<Slot>,
    pub literals: Vec<usize>,
    pub outputs: Vec<Slot>,
    pub released: Vec<Slot>,
    /// For each step that starts a count, two words that hold it between dispatches.
    pub counters: BTreeMap<usize, usize>,
    /// For each launch, the homes of its kernel's scratch operands.
    pub scratch: Vec<Vec<usize>>,
    /// Room for all that any one step copies.
    pub staging: usize,
    /// The words that all its steps copy.
    pub copied: usize,
    of_slots: BTreeMap<Slot, usize>,
    of_literals: BTreeMap<usize, usize>,
}

impl Homes {
    pub fn new(program: &Program, spans: &Spans, steps: Range<usize>, launches: &[Inlined]) -> Homes {
        let own = &program.steps[steps.clone()];
        let (mut named, mut written) = (Slots::new(), Slots::new());
        for step in own {
            let (reads, writes) = step.slots();
            named.extend(reads.iter().chain(&writes).chain(released(step)));
            written.extend(writes);
        }
        let shared: Slots = named.iter().copied().filter(|&slot| spans.is_shared(slot, &steps)).collect();
        let filled = filled_before(own, steps.start, shared.clone());
        let (kept, released): (Vec<_>, _) = shared.iter().partition(|slot| filled[own.len()].contains(slot));

        let mut homes = Homes { released, inputs: shared.into_iter().collect(), ..Homes::default() };
        homes.outputs = kept.into_iter().filter(|slot| written.contains(slot)).collect();
        homes.reserve(1);
        for group in groups(own, named, &filled) {
            let home = homes.reserve(group.first().map_or(0, |&slot| padded_words(program.slots[slot])));
            homes.of_slots.extend(group.into_iter().map(|slot| (slot, home)));
        }
        let mut most_copied = 0;
        for (at, step) in steps.zip(own) {
            match step {
                Step::Literal { literal, .. } => {
                    let words = padded_words(program.literals[*literal].ty);
                    homes.copied = homes.copied.saturating_add(words);
                    if !homes.literals.contains(literal) {
                        let home = homes.reserve(words);
                        homes.literals.push(*literal);
                        homes.of_literals.insert(*literal, home);
                    }
                }
                Step::StartCount(_) => {
                    let home = homes.reserve(2);
                    homes.counters.insert(at, home);
                }
                Step::Assign(moves) => {
                    let copied = moves.iter().filter(|moved| homes.of_slot(moved.from) != homes.of_slot(moved.to));
                    let words =
                        copied.map(|moved| padded_words(program.slots[moved.to])).fold(0, usize::saturating_add);
                    (homes.copied, most_copied) = (homes.copied.saturating_add(words), most_copied.max(words));
                }
                _ => {}
            }
        }
        homes.staging = homes.reserve(most_copied);
        for launch in launches {
            let scratch = launch.scratch.iter().map(|&ty| homes.reserve(padded_words(ty))).collect();
            homes.scratch.push(scratch);
        }
        homes
    }

    pub fn of_slot(&self, slot: Slot) -> usize {
        self.of_slots[&slot]
    }

    pub fn of_literal(&self, literal: usize) -> usize {
        self.of_literals[&literal]
    }

    fn reserve(&mut self, words: usize) -> usize {
        let home = self.words;
        self.words = home.saturating_add(words);
        home
    }
}

fn released(step: &Step) -> &[Slot] {
    if let Step::Release(slots) = step { slots } else { &[] }
}

/// The slots that may be filled before each of the steps, which are numbered from `first`, and after the last.
fn filled_before(steps: &[Step], first: usize, at_entry: Slots) -> Vec<Slots> {
    let mut filled: Vec<Option<Slots>> = vec![None; steps.len() + 1];
    let mut pending = vec![(0, at_entry)];
    while let Some((at, mut slots)) = pending.pop() {
        if filled[at].as_ref().is_some_and(|known| known.is_superset(&slots)) {
            continue;
        }
        slots.extend(filled[at].iter().flatten());
        filled[at] = Some(slots.clone());
        let Some(step) = steps.get(at) else { continue };
        match step {
            Step::Assign(moves) => slots.retain(|&slot| !moves.iter().any(|moved| moved.from == slot && !moved.keep)),
            _ => slots.retain(|slot| !released(step).contains(slot)),
        }
        slots.extend(step.slots().1);
        pending.extend(step.target().map(|to| (to - first, slots.clone())));
        pending.extend((!matches!(step, Step::Jump(_))).then_some((at + 1, slots)));
    }
    filled.into_iter().map(Option::unwrap_or_default).collect()
}

/// The slots, in groups that can each have one home.
fn groups(steps: &[Step], slots: Slots, filled: &[Slots]) -> Vec<Slots> {
    let mut groups: Vec<Slots> = slots.into_iter().map(|slot| [slot].into()).collect();
    let moves = steps.iter().flat_map(|step| if let Step::Assign(moves) = step { &moves[..] } else { &[] });
    for moved in moves {
        let group_of = |slot| groups.iter().position(|group| group.contains(&slot)).expect("the step names it");
        let (from, to) = (group_of(moved.from), group_of(moved.to));
        let are_both_in = |filled: &Slots| !filled.is_disjoint(&groups[from]) && !filled.is_disjoint(&groups[to]);
        if from != to && !filled.iter().any(are_both_in) {
            let joining = groups.swap_remove(from.max(to));
            groups[from.min(to)].extend(joining);
        }
    }
    groups
}
