//! Loops, branches and callbacks as steps.

use excubecl_ir::{Cond, Op, Slot, Step, Value, While};
use rustc_hash::FxHashSet;

use super::{Binding, Planner, Scope, last_mentions, slots_of};

impl Planner {
    pub(super) fn plan_control(&mut self, scope: &mut Scope, value: Value) {
        let node = &scope.graph.nodes[value];
        let mut outputs = match &node.op {
            Op::While(op) => self.plan_while(scope, op, &node.operands),
            Op::Cond(op) => self.plan_cond(scope, op, &node.operands),
            Op::Callback(callback) => {
                let inputs = slots_of(&scope.borrow_or_own(&node.operands));
                let outputs: Vec<_> = callback.results.iter().map(|ty| self.owned_slot(ty.flat()).slot).collect();
                self.steps.push(Step::Callback { callback: callback.clone(), inputs, outputs: outputs.clone() });
                outputs
            }
            op => unreachable!("{} is not control flow", op.name()),
        }
        .into_iter();
        scope.bind(value, |_| Binding { slot: outputs.next().expect("each result has a slot"), is_owned: true });
    }

    /// Gives a slot of its own to each source. That is the one it has, if it is owned, so that what passes through
    /// loops and branches need not move.
    fn adopt(&mut self, sources: &[Binding]) -> Vec<Slot> {
        let last = last_mentions(sources);
        let slot = |(at, source): (usize, &Binding)| match source.is_owned && last[&source.slot] == at {
            true => source.slot,
            false => self.owned_slot(self.slots[source.slot]).slot,
        };
        let slots: Vec<_> = sources.iter().enumerate().map(slot).collect();
        self.assign(sources, &slots);
        slots
    }

    /// Gives the slots of the state.
    fn plan_while(&mut self, scope: &mut Scope, op: &While, operands: &[Value]) -> Vec<Slot> {
        let (initial, captured) = operands.split_at(op.body.results.len());
        let state = self.adopt(&scope.take(initial, captured));
        let captured = scope.borrow_or_own(captured).into_iter().map(Binding::borrowed);
        let parameters: Vec<_> = state.iter().map(|&slot| Binding { slot, is_owned: true }).chain(captured).collect();
        let borrowed: Vec<_> = parameters.iter().map(|binding| binding.borrowed()).collect();

        let mut top = self.steps.len();
        let test = self.plan_graph(&op.condition, &borrowed)[0];
        let mut spent: Vec<_> = test.is_owned.then_some(test.slot).into_iter().collect();
        if op.is_counted {
            self.steps.push(Step::StartCount(test.slot));
            self.release(std::mem::take(&mut spent));
            top = self.steps.len();
        }
        let exit = self.reserve_jump();
        self.release(spent.clone());
        let results = self.plan_graph(&op.body, &parameters);
        self.assign(&results, &state);
        self.steps.push(Step::Jump(top));
        let to = self.steps.len();
        self.steps[exit] =
            if op.is_counted { Step::CountDown(to) } else { Step::JumpIfZero { predicate: test.slot, to } };
        self.release(spent);
        state
    }

    /// Gives the slots of the results.
    fn plan_cond(&mut self, scope: &mut Scope, op: &Cond, operands: &[Value]) -> Vec<Slot> {
        let predicate = scope.borrow_or_own(&operands[..1])[0].slot;
        // A branch that owned a buffer under two names could free it too early.
        let slots: Vec<_> = slots_of(&scope.borrow_or_own(operands));
        let mut seen = FxHashSet::default();
        let repeated: Vec<_> =
            operands.iter().zip(slots).filter(|&(_, slot)| !seen.insert(slot)).map(|(&at, _)| at).collect();
        let captured = scope.take(&operands[1..], &repeated);

        let skip_then = self.reserve_jump();
        let results = self.plan_graph(&op.then, &captured);
        let outputs = self.adopt(&results);
        let skip_otherwise = self.reserve_jump();
        self.steps[skip_then] = Step::JumpIfZero { predicate, to: self.steps.len() };
        let results = self.plan_graph(&op.otherwise, &captured);
        self.assign(&results, &outputs);
        self.steps[skip_otherwise] = Step::Jump(self.steps.len());
        outputs
    }

    /// Holds the place of a jump whose destination is not known yet.
    fn reserve_jump(&mut self) -> usize {
        self.steps.push(Step::Jump(0));
        self.steps.len() - 1
    }
}
