//! The random ops on tensors. Each gives `None` if it does not suit its operand.

use excubecl_frontend::{Conv, DotAxes, Padding, Tensor, Window};
use excubecl_ir::{Axis, Binary, Compare, DType, Dims, Reduction, Routine, SortOutput, Unary};

use crate::generator::{FLOATS, Generator, INTEGERS};
use crate::value::{SMALL, Value};

/// The most multiply-adds of a product, for each element that a value may have.
const WORK_PER_ELEMENT: usize = 50;

impl<'b> Generator<'b> {
    pub fn op(&self, x: Value<'b>) -> Option<Value<'b>> {
        let x = if x.dtype().is_float() && x.bound > 64.0 && !self.one_in(4) { x.tamed() } else { x };
        match self.below(46) {
            0..8 => self.binary(x),
            8..11 => self.unary(x),
            11..13 => self.select(x),
            13..15 => x.cast(self.dtype()),
            15..23 => self.view(x),
            23..27 => self.reduce(x),
            27..30 => self.dot(x),
            30..32 => self.join(x),
            32..34 => self.gather(x),
            34..36 => self.update(x),
            36 => self.window(x),
            37 => self.convolve(x),
            38 => self.routine(x),
            39 => self.normalize(x),
            40 => self.attend(x),
            41..43 => self.neighbours(x),
            _ => self.control(x),
        }
    }

    pub fn binary(&self, x: Value<'b>) -> Option<Value<'b>> {
        let (dtype, y) = (x.dtype(), self.partner(x.dtype(), &x.tensor.shape()));
        let (a, b) = if self.one_in(2) { (x, y) } else { (y, x) };
        let apply = |op| a.tensor.binary(op, b.tensor);
        match self.below(10) {
            0..3 => Some(a.sum(b, apply(self.pick(&[Binary::Add, Binary::Add, Binary::Subtract])))),
            3..6 => a.product(b, apply(Binary::Multiply)),
            6 => Some(a.merged(b, apply(self.pick(&[Binary::Min, Binary::Max])))),
            _ if !dtype.is_float() => {
                let op = Some(self.pick(Binary::ALL)).filter(|op| op.accepts(dtype.lane()))?;
                Some(a.moved(apply(op)).rounded())
            }
            7 => {
                let divisor = b.tamed().sum(Value::exact(b.tensor, 1.0), b.tamed().tensor.unary(Unary::Abs) + 1.0);
                a.product(divisor.smooth(divisor.tensor, 1.0, 1.0), a.tensor / divisor.tensor)
            }
            8 => {
                Some(Value { infinite: x.infinite, ..x.smooth(x.tensor / self.pick(&[2.0, 3.0, -8.0]), 1.0, x.bound) })
            }
            _ => {
                let (base, power) = (x.tamed(), self.pick(&[2.0, 3.0]));
                Some(base.smooth(base.tensor.binary(Binary::Pow, power), 50.0, SMALL.powf(power)))
            }
        }
    }

    fn unary(&self, x: Value<'b>) -> Option<Value<'b>> {
        use Unary::*;
        let (op, dtype) = (self.pick(Unary::ALL), x.dtype());
        if !dtype.is_float() {
            let same_width = self.pick(&INTEGERS);
            let bitcast = (same_width.bits() == dtype.bits()).then(|| x.tensor.bitcast(same_width));
            let result = op.accepts(dtype.lane()).then(|| x.tensor.unary(op)).or(bitcast)?;
            return Some(x.moved(result).rounded());
        }
        let apply = |x: Value<'b>, slope, bound| Some(x.smooth(x.tensor.unary(op), slope, bound));
        match op {
            Abs | Negate => Some(x.moved(x.tensor.unary(op))),
            Sign | Ceil | Floor | Round if x.is_exact() => Some(x.moved(x.tensor.unary(op))),
            Tanh | Sigmoid | Erf | Erfc | Atan => apply(x, 1.2, 2.0),
            Sin | Cos | Asinh => apply(x.tamed(), 1.0, 3.0),
            Exp | Expm1 | Sinh | Cosh => apply(x.tamed(), 60.0, 60.0),
            Sqrt | Cbrt | Log | Log1p if x.is_exact() => Some(Value { infinite: true, ..apply(x, 0.0, x.bound)? }),
            _ => None,
        }
    }

    fn select(&self, x: Value<'b>) -> Option<Value<'b>> {
        let shape = x.tensor.shape();
        let a = Some(if self.one_in(2) { x } else { self.like(self.dtype(), &shape) }).filter(|a| a.is_exact())?;
        let b = Some(self.partner(a.dtype(), &shape)).filter(|b| b.is_exact())?;
        let predicate = a.tensor.compare(self.pick(Compare::ALL), b.tensor);
        if self.one_in(4) {
            return Some(Value::exact(predicate, 1.0));
        }
        let y = self.partner(x.dtype(), &shape);
        Some(x.merged(y, predicate.select(x.tensor, y.tensor)))
    }

    pub fn view(&self, x: Value<'b>) -> Option<Value<'b>> {
        let (tensor, shape, rank) = (x.tensor, x.tensor.shape(), x.tensor.rank());
        Some(x.moved(match self.below(8) {
            0..2 => tensor.transpose(&self.permutation(rank)),
            2..4 => tensor.reshape(&self.factors(tensor.len())),
            4 => tensor.reverse(&self.some_axes(rank)),
            5 if rank < 5 => {
                let (mut wider, at) = (shape.clone(), self.between(0..=rank));
                wider.insert(at, self.size());
                tensor.broadcast_axes(&wider, &(0..=rank).filter(|&axis| axis != at).collect::<Dims>())
            }
            _ => {
                let (lengths, strides) = self.region(&shape);
                let starts: Dims =
                    shape.iter().zip(&lengths).map(|(size, length)| self.between(0..=size - length)).collect();
                tensor.slice(&starts, &lengths, &strides)
            }
        }))
    }

    /// A shape with this many elements.
    fn factors(&self, mut len: usize) -> Dims {
        let mut shape = Dims::new();
        for _ in 0..self.below(4) {
            let divisors: Vec<_> = (1..=len.min(300)).filter(|&size| len.is_multiple_of(size)).collect();
            shape.push(self.pick(&divisors));
            len /= shape[shape.len() - 1];
        }
        shape.insert(self.between(0..=shape.len()), len);
        shape
    }

    /// The lengths and strides of a slice.
    fn region(&self, shape: &[usize]) -> (Dims, Dims) {
        let length = |size| if self.one_in(2) { size } else { self.between(1..=size) };
        shape.iter().map(|&size| (length(size), self.pick(&[1, 1, 1, 2, 3]))).unzip()
    }

    fn reduce(&self, x: Value<'b>) -> Option<Value<'b>> {
        let rank = x.tensor.rank();
        let axes = if rank > 0 && self.one_in(2) { [rank - 1][..].into() } else { self.some_axes(rank) };
        let reduced = self.reduce_along(x, &axes)?;
        let kept = x.tensor.shape().into_iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
        match self.below(3) {
            0 => Some(reduced.moved(reduced.tensor.reshape(&kept.map(|(_, size)| size).collect::<Dims>()))),
            1 => Some(x.sum(reduced, x.tensor - reduced.tensor)),
            _ => Some(reduced),
        }
    }

    /// Keeps the axes.
    fn reduce_along(&self, x: Value<'b>, axes: &[usize]) -> Option<Value<'b>> {
        let reduction = if self.one_in(2) { Reduction::Sum } else { self.pick(Reduction::ALL) };
        let (result, shape) = (x.tensor.reduce_keeping(reduction, axes), x.tensor.shape());
        match reduction {
            Reduction::Sum => Some(x.total(axes.iter().map(|&axis| shape[axis]).product(), result)),
            Reduction::Product => (!x.dtype().is_float()).then(|| x.moved(result).rounded()),
            Reduction::Min | Reduction::Max => Some(x.moved(result)),
        }
    }

    fn dot(&self, x: Value<'b>) -> Option<Value<'b>> {
        let (shape, order) = (x.tensor.shape(), self.permutation(x.tensor.rank()));
        let (contract, rest) = order.split_at(self.pick(&[0, 1, 1, 1, 1, 2]).min(order.len()));
        let batch = &rest[..self.pick(&[0, 0, 1, 2]).min(rest.len())];
        let columns: Dims = (0..self.pick(&[0, 1, 1, 1, 2])).map(|_| self.size()).collect();
        let sizes: Dims = contract.iter().chain(batch).map(|&axis| shape[axis]).chain(columns.clone()).collect();
        let work = x.tensor.len() * columns.iter().product::<usize>();
        if !self.fits(&sizes) || work > WORK_PER_ELEMENT * self.max_len {
            return None;
        }
        let places = self.permutation(sizes.len());
        let mut other_shape = sizes.clone();
        places.iter().zip(&sizes).for_each(|(&place, &size)| other_shape[place] = size);
        let y = self.like(x.dtype(), &other_shape);
        let (other_contract, rest) = places.split_at(contract.len());
        let other_axes = DotAxes { contract: other_contract, batch: &rest[..batch.len()] };
        let result = x.tensor.dot(DotAxes { contract, batch }, y.tensor, other_axes, x.dtype());
        Some(x.product(y, result)?.total(sizes[..contract.len()].iter().product(), result))
    }

    fn padding(&self, size: usize) -> Padding {
        let edge = || self.pick(&[0, 0, 1, 2, if size > 2 { -1 } else { 0 }]);
        Padding { low: edge(), high: edge(), interior: self.pick(&[0, 0, 0, 1]) }
    }

    pub fn join(&self, x: Value<'b>) -> Option<Value<'b>> {
        let mut shape = x.tensor.shape();
        if shape.is_empty() || self.one_in(2) {
            let fill = self.source(x.dtype(), &[]);
            let padding: Vec<_> = shape.iter().map(|&size| self.padding(size)).collect();
            return Some(x.merged(fill, x.tensor.pad(fill.tensor, &padding)));
        }
        let axis = self.below(shape.len());
        if shape[axis].is_multiple_of(2) && self.one_in(2) {
            return self.rotate(x, axis);
        }
        let mut parts = vec![x];
        for _ in 0..self.between(1..=3) {
            shape[axis] = self.pick(&[shape[axis], 1, 2]);
            parts.insert(
                self.between(0..=parts.len()),
                Some(&shape).filter(|shape| self.fits(shape)).map(|shape| self.like(x.dtype(), shape))?,
            );
        }
        let result = self.builder.concatenate(&parts.iter().map(|part| part.tensor).collect::<Vec<_>>(), axis);
        Some(parts.iter().fold(x, |whole, &part| whole.merged(part, result)))
    }

    /// Swaps the halves of an axis, as a rotary embedding does.
    fn rotate(&self, x: Value<'b>, axis: usize) -> Option<Value<'b>> {
        let (shape, negated) = (x.tensor.shape(), self.below(3));
        let half = |at: usize| {
            let half = x.tensor.slice_axis(axis, at * shape[axis] / 2, shape[axis] / 2);
            if at == negated { half.unary(Unary::Negate) } else { half }
        };
        let rotated = x.moved(self.builder.concatenate(&[half(1), half(0)], axis)).rounded();
        let factor = self.like(x.dtype(), &shape[axis..]);
        rotated.product(factor, rotated.tensor * factor.tensor)
    }

    /// A stencil on a ring, or on padding.
    pub fn neighbours(&self, x: Value<'b>) -> Option<Value<'b>> {
        let shape = Some(x.tensor.shape()).filter(|shape| !shape.is_empty())?;
        (0..self.between(1..=3)).try_fold(x, |total, _| {
            let axis = self.below(shape.len());
            let (size, from) = (shape[axis], self.pick(&[x, total]));
            let step = self.pick(&[1, size - 1, self.below(size)]).min(size);
            let around = if self.one_in(3) { self.like(x.dtype(), &shape) } else { from };
            let parts = [from.tensor.slice_axis(axis, step, size - step), around.tensor.slice_axis(axis, 0, step)];
            let mut moved = self.builder.concatenate(&parts, axis);
            if self.one_in(4) {
                moved = moved.reverse(&self.some_axes(shape.len()));
            }
            Some(total.sum(from.merged(around, moved), total.tensor + moved))
        })
    }

    pub fn gather(&self, x: Value<'b>) -> Option<Value<'b>> {
        let mut shape = Some(x.tensor.shape()).filter(|shape| !shape.is_empty())?;
        let (axis, count) = (self.below(shape.len()), self.between(1..=6));
        let size = shape[axis];
        Some(x.moved(match self.below(4) {
            0 => x.tensor.take(self.indices(&[count], size), axis),
            1 => {
                shape[axis] = count.min(size);
                x.tensor.take_along_axis(self.indices(&shape, size), axis)
            }
            2 => x.tensor.gather(self.indices(&[count, axis + 1], size), &(0..=axis).collect::<Dims>()),
            _ => {
                let (lengths, strides) = self.region(&shape);
                let starts: Vec<_> = shape.iter().map(|&size| self.indices(&[], size)).collect();
                x.tensor.dynamic_slice(&starts, &lengths, &strides)
            }
        }))
    }

    /// Keeps the type and shape. A scatter only adds, because a GPU may replace duplicates in any order.
    pub fn update(&self, x: Value<'b>) -> Option<Value<'b>> {
        let mut shape = x.tensor.shape();
        if shape.is_empty() || !self.one_in(3) {
            let update = self.like(x.dtype(), &self.region(&shape).0);
            let starts: Vec<_> = shape.iter().map(|&size| self.indices(&[], size)).collect();
            return Some(x.merged(update, x.tensor.place(&starts, update.tensor)));
        }
        let (axis, count) = (self.below(shape.len()), self.between(1..=4));
        let indices = self.indices(&[count, 1], shape.remove(axis));
        shape.insert(0, count);
        let updates = self.like(x.dtype(), &shape);
        let result = x.tensor.scatter(indices, updates.tensor, &[axis], true);
        Some(x.sum(updates.total(count, result), result))
    }

    fn window(&self, x: Value<'b>) -> Option<Value<'b>> {
        let shape = Some(x.tensor.shape()).filter(|shape| shape.len() <= 3)?;
        let window = |&size: &usize| {
            let dilation = if size > 4 { self.between(1..=2) } else { 1 };
            Window { size: self.between(1..=size.min(3)), stride: self.between(1..=2), dilation }
        };
        let windows = x.tensor.windows(&shape.iter().map(window).collect::<Vec<_>>());
        let reduced = self.reduce_along(x.moved(windows), &(shape.len()..2 * shape.len()).collect::<Dims>())?;
        Some(reduced.moved(reduced.tensor.reshape(&windows.shape()[..shape.len()])))
    }

    fn convolve(&self, x: Value<'b>) -> Option<Value<'b>> {
        let (x, rank) = (x.tamed(), Some(x.tensor.rank()).filter(|rank| (3..=4).contains(rank))?);
        let (input_permutation, kernel_permutation) = (self.permutation(rank), self.permutation(rank));
        let sizes: Dims = input_permutation.iter().map(|&axis| x.tensor.shape()[axis]).collect();
        let feature_groups = self.pick(&[1, 1, sizes[1], if sizes[1].is_multiple_of(2) { 2 } else { 1 }]);
        let mut extents: Dims = [feature_groups * self.between(1..=3), sizes[1] / feature_groups][..].into();
        extents.extend(sizes[2..].iter().map(|&size| self.between(1..=size.saturating_sub(2).clamp(1, 3))));
        let mut kernel_shape = extents.clone();
        kernel_permutation.iter().zip(&extents).for_each(|(&axis, &size)| kernel_shape[axis] = size);
        let kernel =
            Some(&kernel_shape).filter(|shape| self.fits(shape)).map(|shape| self.like(x.dtype(), shape))?.tamed();
        let conv = Conv {
            strides: (2..rank).map(|_| self.between(1..=2)).collect(),
            padding: sizes[2..].iter().map(|&size| self.padding(size)).collect(),
            feature_groups,
            input_permutation,
            kernel_permutation,
            output_permutation: self.permutation(rank),
            ..Conv::plain(rank - 2)
        };
        let result = x.tensor.conv(kernel.tensor, &conv, x.dtype());
        Some(x.product(kernel, result)?.total(extents[1..].iter().product(), result))
    }

    fn routine(&self, x: Value<'b>) -> Option<Value<'b>> {
        let shape = Some(x.tensor.shape()).filter(|shape| !shape.is_empty() && x.is_exact())?;
        let at = self.below(shape.len());
        let axis =
            Axis { outer: shape[..at].iter().product(), len: shape[at], inner: shape[at + 1..].iter().product() };
        if !x.dtype().is_narrow() && self.one_in(2) {
            let scan = Routine::Scan { reduction: Reduction::Sum, axis, reverse: self.one_in(2) };
            return Some(x.total(axis.len, self.builder.routine(scan, &[x.tensor], [&shape])[0]));
        }
        let sort = Routine::Sort { axis, descending: self.one_in(2), keep: axis.len, output: SortOutput::Both };
        let [values, indices] = self.builder.routine(sort, &[x.tensor], [&shape, &shape]);
        Some(self.pick(&[x.moved(values), Value::exact(indices, axis.len as f64)]))
    }

    /// A softmax or a layer norm, as Nx and Axon trace them.
    fn normalize(&self, x: Value<'b>) -> Option<Value<'b>> {
        let x = x.cast(self.pick(&FLOATS)).filter(|x| x.tensor.rank() > 0)?.tamed();
        let axis = self.pick(&[x.tensor.rank() - 1, self.below(x.tensor.rank())]);
        // A sum that overflows f16 if it is stored may not if it is fused.
        let may_overflow = x.dtype() == DType::F16 && x.tensor.shape()[axis] as f64 * (2.0 * SMALL).powi(2) > 65504.0;
        if self.one_in(2) || may_overflow {
            return Some(self.softmax(x, axis));
        }
        let mean = |of: Value<'b>| of.tensor.reduce_keeping(Reduction::Sum, &[axis]) / of.tensor.shape()[axis] as f64;
        let variance = mean(x.moved((x.tensor - mean(x)).binary(Binary::Pow, 2.0)));
        let result = (variance + 1.0).unary(Unary::Rsqrt) * (x.tensor - mean(x));
        Some(x.smooth(x.tensor, 1.0, SMALL).smooth(result, 4.0, 2.0 * SMALL))
    }

    fn softmax(&self, x: Value<'b>, axis: usize) -> Value<'b> {
        let powers = (x.tensor - x.tensor.reduce_keeping(Reduction::Max, &[axis])).unary(Unary::Exp);
        let total = powers.reduce_keeping(Reduction::Sum, &[axis]);
        let result = if self.one_in(2) { powers / total } else { total.full_like(1.0) / total * powers };
        x.smooth(x.tensor, 1.0, x.bound).smooth(result, 2.0, 1.0)
    }

    /// The indices of a matrix's rows and columns, as one column and one row, perhaps shifted.
    fn positions(&self, rows: usize, columns: usize) -> [Tensor<'b>; 2] {
        let dtype = self.pick(&[DType::S32, DType::S32, DType::S64, DType::U32, DType::U8]);
        [[rows, 1], [1, columns]].map(|shape| match (self.builder.iota(dtype, &shape, None), self.below(5)) {
            (index, 0) => index + self.source(dtype, &[]).tensor,
            (index, 1) => index - 3.0,
            (index, _) => index,
        })
    }

    /// Which keys each query sees: by padding, by order, by distance, or by two of those.
    fn mask(&self, batch: usize, queries: usize, keys: usize) -> Option<Tensor<'b>> {
        let ([row, column], op) = (self.positions(queries, keys), self.pick(Compare::ALL));
        let given = |shape: &[usize]| Some(self.like(DType::U8, shape)).filter(|kept| kept.is_exact());
        let mask = match self.below(6) {
            0 => given(&[batch, 1, 1, keys])?.tensor,
            1 => given(&[queries, keys])?.tensor,
            2 => column.compare(op, row),
            3 => row.compare(op, column),
            4 => (row - column).compare(op, 5.0),
            _ => (column - row).compare(op, 2.0),
        };
        if !self.one_in(3) {
            return Some(mask);
        }
        Some(mask.binary(self.pick(&[Binary::BitwiseAnd, Binary::BitwiseOr]), self.mask(batch, queries, keys)?))
    }

    fn attend(&self, x: Value<'b>) -> Option<Value<'b>> {
        let [batch, heads] = [2, 3].map(|most| self.between(1..=most));
        let [queries, keys, depth] = [self.size(), self.size(), self.size().min(16)];
        if !self.fits(&[batch, heads, queries.max(depth), keys.max(depth)]) {
            return None;
        }
        let by_head = |value: Value<'b>| value.moved(value.tensor.transpose(&[0, 2, 1, 3]));
        // A NaN that a mask rules out need not spread.
        let numbers = |value: Value<'b>| value.moved(value.tensor.equal(value.tensor).select(value.tensor, 0.0));
        let query = by_head(x.cast(DType::F32)?.tamed().resized(&[batch, queries, heads, depth]));
        let [key, value] =
            [(); 2].map(|()| by_head(numbers(self.like(DType::F32, &[batch, keys, heads, depth]).tamed())));
        let along = |contract| DotAxes { contract, batch: &[0, 1] };
        let products = query.tensor.dot(along(&[3]), key.tensor, along(&[3]), DType::F32);
        let scaled = self.pick(&[products * 0.125, products / 8.0]);
        let scores = query.product(key, products)?.total(depth, products);
        let mut scores = Value { tensor: scaled, bound: scores.bound / 8.0, ..scores };
        for _ in 0..self.below(3) {
            let (is_kept, fill) = (self.mask(batch, queries, keys)?, self.pick(&[f32::MIN.into(), f64::NEG_INFINITY]));
            let (shape, zero) = (scaled.shape(), is_kept.cast(DType::F32).full_like(0.0));
            scores.tensor = match self.below(4) {
                0 => is_kept.broadcast(&shape).select(scores.tensor, fill),
                1 => is_kept.equal(0.0).broadcast(&shape).select(scaled.full_like(fill), scores.tensor),
                2 => scores.tensor + is_kept.select(zero, fill),
                _ => {
                    let table = numbers(self.like(DType::F32, &[heads, 5]).tamed());
                    let [row, column] = self.positions(queries, keys);
                    let bias = table.tensor.take((column - row).unary(Unary::Abs), 1).broadcast(&shape);
                    scores = scores.sum(table, scores.tensor);
                    scores.tensor + is_kept.broadcast(&shape).select(bias, fill)
                }
            };
        }
        let weights = self.softmax(scores, 3);
        if self.one_in(4) {
            self.values.borrow_mut().push(weights);
        }
        let mixed = weights.tensor.dot(along(&[3]), value.tensor, along(&[2]), DType::F32);
        // The weights add up to 1, so their errors do not add up over the keys.
        Some(by_head(weights.product(value, mixed)?))
    }
}
