//! The random loops, branches and callbacks.

use excubecl_frontend::Tensor;
use excubecl_ir::{Callback, DType, Scalar, TensorType};

use crate::generator::{Generator, Kind};
use crate::value::{SMALL, Value};

const MAX_DEPTH: usize = 3;
const MAX_TRIPS: usize = 70;

impl<'b> Generator<'b> {
    pub fn control(&self, x: Value<'b>) -> Option<Value<'b>> {
        let mut results = match self.below(7) {
            _ if !x.is_exact() || self.depth.get() == MAX_DEPTH => return None,
            0..2 => self.repeat(x),
            2..4 => self.branch(x),
            4..6 => self.scan(x)?,
            _ => vec![self.echo(x)],
        };
        let last = results.pop();
        self.values.borrow_mut().extend(results);
        last
    }

    fn repeat(&self, x: Value<'b>) -> Vec<Value<'b>> {
        let initial = self.carried(x);
        let most = if self.depth.get() == 0 && self.max_len < 10_000 && self.one_in(3) { MAX_TRIPS } else { 5 };
        let trips = Scalar::from_integer(self.between(0..=most) as i128, DType::S32);
        let limit = if self.one_in(2) {
            self.data(DType::S32, &[], || trips)
        } else {
            self.builder.constant(trips, DType::S32, &[])
        };
        let counter = self.builder.full(0.0, DType::S32, &[]);
        let state: Vec<_> = [counter].into_iter().chain(initial.iter().map(|value| value.tensor)).collect();
        let results = self.builder.while_loop(
            &state,
            |state| state[0].less(limit),
            |state| {
                let next = self.scope(
                    &[&[Value::exact(state[0], most as f64)], &small(&state[1..])[..]].concat(),
                    &small(&state[1..]),
                );
                [state[0] + 1.0].into_iter().chain(next).collect()
            },
        );
        [vec![Value::exact(results[0], most as f64)], small(&results[1..])].concat()
    }

    /// Goes along a tensor, either way, and writes a slice for each trip. Its index may run past either end.
    fn scan(&self, x: Value<'b>) -> Option<Vec<Value<'b>>> {
        let (dtype, shape, len) = (x.dtype(), x.tensor.shape(), self.between(1..=MAX_TRIPS));
        let at = self.between(0..=shape.len());
        let with_len = |len| [&shape[..at], &[len], &shape[at..]].concat();
        (self.depth.get() == 0 && self.fits(&with_len(len))).then_some(())?;
        let [inputs, outputs] = [(); 2].map(|()| Some(self.like(dtype, &with_len(len))).filter(|all| all.is_exact()));
        let (inputs, outputs, x) = (inputs?.tamed(), outputs?.tamed(), x.tamed());
        let (step, stride) = (self.pick(&[1.0, 1.0, -1.0]), self.pick(&[1.0, 1.0, 1.0, 2.0]));
        let trips = (len as f64 / stride).floor() + self.pick(&[0.0, 0.0, 0.0, -1.0, 2.0]);
        let integer = |value| self.builder.full(value, DType::S32, &[]);
        let [counter, index] = [trips, len as f64].map(|end| integer(if step > 0.0 { 0.0 } else { end - 1.0 }));
        let results = self.builder.while_loop(
            &[counter, index, outputs.tensor, x.tensor],
            |state| if step > 0.0 { state[0].less(trips) } else { state[0].greater(-1.0) },
            |state| {
                let mut starts = vec![integer(0.0); shape.len()];
                starts.insert(at, state[usize::from(stride > 1.0 || self.one_in(2))]);
                let input = inputs.tensor.dynamic_slice(&starts, &with_len(1), &vec![1; starts.len()]);
                let [input, carried] = [input.reshape(&shape), state[3]].map(|tensor| Value::exact(tensor, SMALL));
                let index = Value::exact(state[1], 2.0 * MAX_TRIPS as f64);
                let input = Value::exact(self.scope(&[index, input], &[input])[0], SMALL);
                let input = self.projected(input).unwrap_or(input);
                let carried = self.projected(carried).unwrap_or(carried);
                let next = carried.sum(input, carried.tensor + input.tensor).tamed().tensor;
                let written = state[2].place(&starts, self.pick(&[next, next, input.tensor]).reshape(&with_len(1)));
                vec![state[0] + step, state[1] + step * stride, written, next]
            },
        );
        Some(small(&results[2..]))
    }

    /// Sometimes its product with a square matrix.
    fn projected(&self, x: Value<'b>) -> Option<Value<'b>> {
        let shape = x.tensor.shape();
        let width = *shape.last().filter(|&&width| self.kind == Kind::Any && width <= 32 && self.one_in(3))?;
        let weights = Some(self.source(x.dtype(), &[width, width])).filter(|weights| weights.is_exact())?.tamed();
        let product = x.tensor.reshape(&[x.tensor.len() / width, width]).matmul(weights.tensor).reshape(&shape);
        Some(x.product(weights, product)?.total(width, product)).filter(|product| product.is_exact()).map(Value::tamed)
    }

    fn branch(&self, x: Value<'b>) -> Vec<Value<'b>> {
        let (predicate, carried) = (x.resized(&[]).tensor.greater(0.0), self.carried(x));
        small(&self.builder.cond(predicate, || self.scope(&[], &carried), || self.scope(&[], &carried)))
    }

    /// The test answers each callback with its input.
    fn echo(&self, x: Value<'b>) -> Value<'b> {
        let id = self.callbacks.replace(self.callbacks.get() + 1);
        let results = vec![TensorType::real(x.dtype(), &[x.tensor.len()])];
        let echoed = self.builder.callback(Callback { id, name: format!("echo {id}"), results }, &[x.tensor]);
        x.moved(echoed[0].reshape(&x.tensor.shape()))
    }

    /// Small exact values for a loop or branch to carry. One may come twice.
    fn carried(&self, x: Value<'b>) -> Vec<Value<'b>> {
        let others = (0..self.below(3)).map(|_| self.pick(&[self.recent(), self.like(x.dtype(), &x.tensor.shape())]));
        others.chain([x]).filter(|value| value.is_exact()).map(Value::tamed).collect()
    }

    /// Builds a body, and gives a small exact successor for each of `carried`: new, updated, swapped or the same.
    fn scope(&self, locals: &[Value<'b>], carried: &[Value<'b>]) -> Vec<Tensor<'b>> {
        let outer = self.values.borrow().len();
        self.depth.set(self.depth.get() + 1);
        self.values.borrow_mut().extend(locals);
        self.grow(self.below(5));
        let successor = |&old: &Value<'b>| {
            let (dtype, shape) = (old.dtype(), old.tensor.shape());
            let new = match self.below(6) {
                0 => None,
                1 => self.update(old),
                2 => Some(self.like(dtype, &shape)),
                3 => self.recent().resized(&shape).cast(dtype),
                _ if self.kind == Kind::Bitwise => self.arithmetic(old).and_then(|new| self.arithmetic(new)),
                _ => self.binary(old),
            };
            new.filter(|new| new.is_exact()).unwrap_or(old).tamed().tensor
        };
        let results = carried.iter().map(successor).collect();
        self.values.borrow_mut().truncate(outer);
        self.depth.set(self.depth.get() - 1);
        results
    }
}

fn small<'b>(tensors: &[Tensor<'b>]) -> Vec<Value<'b>> {
    tensors.iter().map(|&tensor| Value::exact(tensor, SMALL)).collect()
}
