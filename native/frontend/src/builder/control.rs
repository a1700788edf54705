//! Loops, branches and callbacks. A body may read any enclosing tensor, which then becomes an operand.

use std::sync::Arc;

use excubecl_ir::{Callback, Cond, Graph, Op, TensorType, Type, Value, While};

use super::{Builder, Scope, Tensor};

/// How deep loops and branches may nest. Later stages recurse on this depth.
pub const MAX_NESTING: usize = 128;

impl Scope {
    /// The parameter that stands for `outer`.
    pub(super) fn capture(&mut self, outer: Value, ty: Type) -> Value {
        *self.captures.entry(outer).or_insert_with(|| {
            self.operands.push(outer);
            self.graph.parameter(ty)
        })
    }
}

impl Builder {
    /// Runs `body` on the state while `condition`, of one element, is not 0. Gives the last state.
    pub fn while_loop<'b>(
        &'b self,
        initial: &[Tensor<'b>],
        condition: impl FnOnce(&[Tensor<'b>]) -> Tensor<'b>,
        body: impl FnOnce(&[Tensor<'b>]) -> Vec<Tensor<'b>>,
    ) -> Vec<Tensor<'b>> {
        if !self.may_nest() {
            return initial.into();
        }
        let mut operands = self.values(initial).into_vec();
        let (mut condition, _) =
            self.subgraph(initial, &mut operands, |state| vec![condition(state).scalar_predicate()]);
        let (body, next) = self.subgraph(initial, &mut operands, body);
        condition.parameters.clone_from(&body.parameters);
        if !next.iter().map(|next| next.tensor_type()).eq(initial.iter().map(|initial| initial.tensor_type())) {
            self.fail(format!("a loop turns its state {initial:?} into {next:?}"));
        }
        self.results(
            self.push_tuple(Op::While(Arc::new(While { condition, body, is_counted: false })), &operands),
            initial,
        )
    }

    /// Runs `then` if the predicate, of one element, is not 0, and else `otherwise`.
    pub fn cond<'b>(
        &'b self,
        predicate: Tensor<'b>,
        then: impl FnOnce() -> Vec<Tensor<'b>>,
        otherwise: impl FnOnce() -> Vec<Tensor<'b>>,
    ) -> Vec<Tensor<'b>> {
        if !self.may_nest() {
            return vec![];
        }
        let mut operands = Vec::new();
        let (mut then, results) = self.subgraph(&[], &mut operands, |_| then());
        let (otherwise, others) = self.subgraph(&[], &mut operands, |_| otherwise());
        then.parameters.clone_from(&otherwise.parameters);
        if !results.iter().map(|result| result.tensor_type()).eq(others.iter().map(|other| other.tensor_type())) {
            self.fail(format!("one branch gives {results:?} and another {others:?}"));
        }
        operands.insert(0, self.values(&[predicate.scalar_predicate()])[0]);
        self.results(self.push_tuple(Op::Cond(Arc::new(Cond { then, otherwise })), &operands), &results)
    }

    /// Gives the callback's results as they are stored, each of rank 1.
    pub fn callback(&self, callback: Callback, operands: &[Tensor]) -> Vec<Tensor<'_>> {
        let types: Vec<_> = callback.results.iter().map(TensorType::flat).collect();
        let tuple = self.push_tuple(Op::Callback(Arc::new(callback)), &self.values(operands));
        types.iter().enumerate().map(|(index, ty)| self.result(tuple, index, ty.dtype, &[ty.len])).collect()
    }

    fn may_nest(&self) -> bool {
        if self.state.borrow().scopes.len() > MAX_NESTING {
            self.fail(format!("loops and branches nest more than {MAX_NESTING} deep"));
        }
        self.check().is_ok()
    }

    /// Builds a graph whose parameters are `operands`, and adds what it captures to them. The leading
    /// parameters are loop state, which changes, so they never stand for an enclosing value.
    fn subgraph<'b>(
        &'b self,
        state: &[Tensor<'b>],
        operands: &mut Vec<Value>,
        build: impl FnOnce(&[Tensor<'b>]) -> Vec<Tensor<'b>>,
    ) -> (Graph, Vec<Tensor<'b>>) {
        let mut builder = self.state.borrow_mut();
        builder.scopes_opened += 1;
        let mut scope = Scope { id: builder.scopes_opened, operands: std::mem::take(operands), ..Scope::default() };
        for (index, &outer) in scope.operands.iter().enumerate() {
            let parameter = scope.graph.parameter(builder.scope().graph.nodes[outer].ty);
            if index >= state.len() {
                scope.captures.insert(outer, parameter);
            }
        }
        builder.scopes.push(scope);
        drop(builder);

        let state = state.iter().enumerate().map(|(value, like)| self.local(value, like.dtype(), &like.shape()));
        let results = build(&state.collect::<Vec<_>>());
        let values = self.values(&results).into_vec();
        let scope = self.state.borrow_mut().scopes.pop().expect("it was pushed above");
        *operands = scope.operands;
        (Graph { results: values, ..scope.graph }, results)
    }

    fn results(&self, tuple: Value, like: &[Tensor]) -> Vec<Tensor<'_>> {
        like.iter().enumerate().map(|(index, like)| self.result(tuple, index, like.dtype(), &like.shape())).collect()
    }
}

impl<'b> Tensor<'b> {
    fn scalar_predicate(self) -> Tensor<'b> {
        self.reshape(&[]).predicate()
    }
}
