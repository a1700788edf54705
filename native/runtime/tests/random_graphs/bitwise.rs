//! The random ops whose bits compiling must keep: elementwise work, and whatever only moves or picks elements.
//!
//! Both sides do the same arithmetic, so every value counts as exact, and may feed a comparison or a loop.

use excubecl_frontend::Tensor;
use excubecl_ir::{Binary, Compare, DType, Dims, Reduction, Scalar, Unary};

use crate::generator::Generator;
use crate::value::{SMALL, Value};

pub const EVERY_FLOAT: [DType; 12] = {
    use DType::*;
    [F32, F32, F32, F32, F64, F64, BF16, BF16, F16, F16, F8E5M2, F8E4M3]
};

fn known(tensor: Tensor) -> Option<Value> {
    Some(Value::exact(tensor, SMALL))
}

impl<'b> Generator<'b> {
    pub fn bitwise_op(&self, x: Value<'b>) -> Option<Value<'b>> {
        let made = match self.below(32) {
            0..11 => self.arithmetic(x),
            11..14 => self.function(x),
            14..16 => self.choice(x),
            16..18 => known(x.tensor.cast(self.dtype())),
            18..21 => self.view(x),
            21..24 => self.less_its_extreme(x),
            24 => self.outer(x),
            25 => self.join(x),
            26 => self.gather(x),
            27 => self.update(x),
            28 => self.neighbours(x),
            _ => self.control(x),
        };
        known(made?.tensor)
    }

    pub fn arithmetic(&self, x: Value<'b>) -> Option<Value<'b>> {
        use Binary::*;
        let (dtype, shape) = (x.dtype(), x.tensor.shape());
        let usual = [Add, Add, Subtract, Subtract, Multiply, Multiply, Multiply, Divide, Min, Max];
        let op = self.pick(if self.one_in(8) { Binary::ALL } else { &usual });
        if op == Pow {
            // A constant power becomes products, which round otherwise. An iota is no constant.
            let steps =
                Some(&shape).filter(|_| x.tensor.len() > 1).map(|shape| self.builder.iota(dtype, shape, None))?;
            return known(x.tensor.binary(Pow, self.pick(&[steps % 4.0, steps * 0.37 % 3.0])));
        }
        let y = self.partner(dtype, &shape).tensor;
        let (a, b) = if self.one_in(2) { (x.tensor, y) } else { (y, x.tensor) };
        op.accepts(dtype.lane()).then(|| a.binary(op, b)).and_then(known)
    }

    fn function(&self, x: Value<'b>) -> Option<Value<'b>> {
        let op = Some(self.pick(Unary::ALL)).filter(|op| op.accepts(x.dtype().lane()))?;
        known(if self.one_in(2) { x.tensor.unary(Unary::Abs) } else { x.tensor }.unary(op))
    }

    fn choice(&self, x: Value<'b>) -> Option<Value<'b>> {
        let [y, z] = [(); 2].map(|()| self.partner(x.dtype(), &x.tensor.shape()).tensor);
        known(x.tensor.compare(self.pick(Compare::ALL), y).select(x.tensor, z))
    }

    /// The reduction and the subtraction may each compute the value for themselves.
    fn less_its_extreme(&self, x: Value<'b>) -> Option<Value<'b>> {
        let reduction = self.pick(&[Reduction::Min, Reduction::Max]);
        let extreme = x.tensor.reduce_keeping(reduction, &self.some_axes(x.tensor.rank()));
        known(self.pick(&[x.tensor - extreme, x.tensor - extreme, x.tensor * extreme, extreme]))
    }

    /// Every pair from two vectors.
    fn outer(&self, x: Value<'b>) -> Option<Value<'b>> {
        let &[rows, columns] = &self.shape_at_threshold()[..] else { return None };
        let (a, b) = (x.resized(&[rows, 1]).tensor, self.like(x.dtype(), &[columns]).tensor);
        known(a.binary(self.pick(&[Binary::Multiply, Binary::Add, Binary::Subtract]), b))
    }

    /// A matrix or vector of just under, exactly or just over a power of two elements. Each of the compiler's
    /// thresholds on sizes is one.
    pub fn shape_at_threshold(&self) -> Dims {
        let most = (self.max_len - self.max_len / 16).ilog2() as usize;
        let power = self.between(if most > 12 { 11 } else { 1 }..=most);
        let side = 1 << self.between(0..=power.min(6));
        let other = ((1usize << power) / side + self.below(3) - 1).max(1);
        match self.below(3) {
            0 if side == 1 => [other][..].into(),
            0 | 1 => [side, other][..].into(),
            _ => [other, side][..].into(),
        }
    }

    /// Numbers that use all their digits, with a few zeros, extremes and non-finite ones among them.
    pub fn inexact(&self, dtype: DType, shape: &[usize]) -> Value<'b> {
        const SPECIAL: [f64; 12] =
            [0.0, -0.0, 0.0, -0.0, 2.0, 1e-40, -3e-7, 60_000.0, -3e38, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
        let rarity = self.pick(&[4, 50, 1 << 30]);
        let number = || {
            let ordinary = 2.0 * SMALL * (self.random.borrow_mut().f64() - 0.5);
            Scalar::from_float(if self.one_in(rarity) { self.pick(&SPECIAL) } else { ordinary }, dtype)
        };
        let tensor = match self.below(8) {
            0 => self.builder.constant(number(), dtype, shape),
            1 => self.builder.full(self.pick(&[0.0, -0.0, 1.0, 0.25, 3.0, -8.0, 41.0]), dtype, shape),
            _ => self.data(dtype, shape, number),
        };
        Value::exact(tensor, SMALL)
    }
}
