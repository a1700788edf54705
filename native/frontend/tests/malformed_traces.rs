//! Whatever a trace holds, lowering it gives an error or a valid graph of the promised types.

use excubecl_frontend::lower;
use excubecl_frontend::trace::{Bytes, Trace, TraceNode, TraceOp, Transform};
use excubecl_ir::{Binary, Compare, DType, Dims, Reduction, TensorType, Unary};

struct Dice(fastrand::Rng);

impl Dice {
    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.0.usize(..items.len())].clone()
    }

    /// Nearly always small, so that many ops happen to fit.
    fn size(&mut self) -> usize {
        if self.0.u8(..40) == 0 {
            self.pick(&[1 << 31, 1 << 62, usize::MAX])
        } else {
            self.pick(&[0, 1, 1, 1, 2, 2, 3])
        }
    }

    fn edge(&mut self) -> isize {
        (self.size() as isize).wrapping_mul(self.pick(&[0, 1, -1]))
    }

    fn several<T, C: FromIterator<T>>(&mut self, item: impl Fn(&mut Dice) -> T) -> C {
        (0..self.pick(&[0, 1, 1, 2, 2, 3])).map(|_| item(self)).collect()
    }

    fn tensor_type(&mut self) -> TensorType {
        let dtype = self.pick(&[DType::F32, DType::F32, DType::S32, DType::U8, DType::BF16]);
        TensorType { dtype, complex: self.0.u8(..5) == 0, shape: self.several(Dice::size) }
    }

    fn op(&mut self, value_count: usize) -> TraceOp {
        use TraceOp::*;
        let [a, b, c, d]: [Dims; 4] = std::array::from_fn(|_| self.several(Dice::size));
        let (axis, len, flag, reduction) = (self.size(), self.size(), self.0.bool(), self.pick(Reduction::ALL));
        let window: Vec<_> = self.several(|dice| (dice.size(), dice.size(), dice.size(), dice.edge(), dice.edge()));
        let [one, other]: [Vec<_>; 2] = std::array::from_fn(|_| self.several(|dice| dice.0.usize(..value_count)));
        let (value, bytes) = (self.0.usize(..value_count), Bytes(vec![0; self.pick(&[0, 4, 8, 16])].into()));
        let in_order = Dims::from_iter(0..window.len() + 2);
        #[rustfmt::skip]
        let ops = [
            Parameter(axis), Constant(bytes.clone()), Literal(bytes), Iota(flag.then_some(axis)), Eye,
            Unary(self.pick(self::Unary::ALL)), Binary(self.pick(self::Binary::ALL)),
            Compare(self.pick(self::Compare::ALL), self.pick(&DType::ALL)), Logical(self.pick(self::Binary::ALL)),
            Conjugate, Imag, IsNan, IsInfinity, AsType, Bitcast, Select, Clip,
            Reshape, Broadcast(a.clone()), Transpose(a.clone()), Reverse(a.clone()), Concatenate(axis), Stack(axis),
            Pad(self.several(|dice| (dice.edge(), dice.edge(), dice.size()))), Slice(a.clone(), b.clone()), PutSlice,
            Gather(a.clone()), Take(axis), TakeAlongAxis(axis), IndexedAdd(a.clone()), IndexedPut(a.clone()),
            Reduce(reduction, a.clone()), All(a.clone()), Any(a.clone()), ArgExtreme(reduction, Some(axis), flag),
            Window(reduction, window.clone()), WindowScatter(reduction, window.clone()),
            Fold(a.clone(), value), WindowFold(window.clone(), value),
            Cumulative(reduction, axis, flag), Sort(axis, flag), Argsort(axis, flag), TopK,
            Dot(a, b, c, d), Conv(window, axis, len, Box::new([in_order.clone(), in_order.clone(), in_order])),
            Fft(axis, flag), RealFft(axis, len, flag), TriangularSolve(flag, len == 1, Transform::Transpose),
            Solve, Qr, Lu, Cholesky, Eigh(1e-4), Svd(false), Svd(true), Determinant,
            While(value, one.clone()), Cond(one, other), Call(0, "call".into()), Show(0, "show".into()), After,
        ];
        self.pick(&ops)
    }

    /// Appends a node, and makes its results the trace's.
    fn extend(&mut self, trace: &mut Trace) {
        let types: Vec<_> = trace.nodes.iter().flat_map(|node| node.results.clone()).collect();
        let result = |dice: &mut Dice| if dice.0.bool() { dice.pick(&types) } else { dice.tensor_type() };
        let results = if self.0.u8(..4) == 0 { self.several(result) } else { vec![result(self)] };
        trace.results = (types.len()..types.len() + results.len()).collect();
        let operands = self.several(|dice| dice.0.usize(..types.len()));
        trace.nodes.push(TraceNode { op: self.op(types.len()), operands, results });
    }
}

#[test]
fn random_nodes_lower_to_an_error_or_a_valid_graph() {
    let mut valid_count = 0;
    for seed in 0..1500 {
        let mut dice = Dice(fastrand::Rng::with_seed(seed));
        let inputs: Vec<_> = (0..3).map(|_| dice.tensor_type()).collect();
        let parameter = |(index, ty)| TraceNode { op: TraceOp::Parameter(index), operands: vec![], results: vec![ty] };
        let nodes = inputs.iter().cloned().enumerate().map(parameter).collect();
        let mut trace = Trace { inputs, nodes, ..Trace::default() };
        for _ in 0..40 {
            dice.extend(&mut trace);
            let Ok(function) = lower(&trace) else {
                trace.nodes.pop();
                continue;
            };
            assert_eq!(function.graph.verify(), Ok(()), "{trace:?}");
            assert_eq!(function.outputs, trace.nodes.last().unwrap().results, "{trace:?}");
            let stored: Vec<_> = function.outputs.iter().map(TensorType::flat).collect();
            assert_eq!(function.graph.types(&function.graph.results), stored, "{trace:?}");
            valid_count += 1;
        }
    }
    assert!(valid_count > 2500, "only {valid_count} traces were valid");
}
