//! Turns a loop that counts up to a bound into one whose trips are known when it starts. It then needs no
//! kernel for its condition, and on a GPU no read back, for each trip.

use egg::Id;
use excubecl_ir::{Binary, Compare, DType, Graph, Node, Op, Scalar, Type, While};

use super::Rewriter;
use crate::order::tidy;

impl Rewriter {
    /// Makes the loop a counted one if it can. Gives the counter's place in the state, and its last value.
    pub(super) fn count_trips(&mut self, op: &mut While, operands: &[Id]) -> Option<(usize, Id)> {
        let (counter, bound) = counter_and_bound(op)?;
        let ty = op.body.parameters[counter];
        let mut count = Graph { parameters: op.condition.parameters.clone(), ..Graph::default() };
        let [first, end] = [Op::Parameter(counter), bound.clone()].map(|op| count.push(op, &[], ty));
        let last = count.push(Op::Binary(Binary::Max), &[first, end], ty);
        let span = count.push(Op::Binary(Binary::Subtract), &[last, first], ty);
        let unsigned = if ty.dtype.bits() == 64 { DType::U64 } else { DType::U32 };
        count.results = vec![count.push(Op::Cast, &[span], Type::new(unsigned, 1))];
        (op.condition, op.is_counted) = (count, true);

        // A counter that only counts need not be kept up.
        let body = &mut op.body;
        let next = body.results[counter];
        let current = body.nodes.iter().position(|node| node.op == Op::Parameter(counter))?;
        let reads = || body.nodes.iter().flat_map(|node| &node.operands).chain(&body.results);
        if reads().filter(|&&value| value == current || value == next).count() == 2 {
            body.results[counter] = current;
            *body = tidy(body);
        }

        self.note("count-trips");
        let end = if let Op::Parameter(index) = bound { operands[index] } else { self.add(bound, &[], ty) };
        Some((counter, self.add(Op::Binary(Binary::Max), &[operands[counter], end], ty)))
    }
}

/// The state that goes up by 1, and the constant or invariant parameter that it stays below.
fn counter_and_bound(While { condition, body, .. }: &While) -> Option<(usize, Op)> {
    let test = &condition.nodes[condition.results[0]];
    let (Op::Compare(compare), &[counter, bound]) = (&test.op, &test.operands[..]) else { return None };
    let Node { op: Op::Parameter(counter), ty, .. } = condition.nodes[counter] else { return None };
    let next = &body.nodes[*body.results.get(counter)?];
    let has = |op| next.operands.iter().any(|&operand| body.nodes[operand].op == op);
    let counts = next.op == Op::Binary(Binary::Add) && has(Op::Parameter(counter)) && has(Op::Constant(Scalar(1)));
    if !counts || ty.dtype.is_float() || ty.dtype.is_narrow() || condition.has_effects() {
        return None;
    }
    let bound = match (compare, &condition.nodes[bound].op) {
        (Compare::Less, &Op::Parameter(index)) if index >= body.results.len() => Op::Parameter(index),
        (Compare::Less, &Op::Constant(end)) => Op::Constant(end),
        (Compare::LessEqual, Op::Constant(last)) => {
            let end = Some(last.to_integer(ty.dtype.lane()) + 1).filter(|&end| end <= ty.dtype.integer_range().1)?;
            Op::Constant(Scalar::from_integer(end, ty.dtype))
        }
        _ => return None,
    };
    Some((counter, bound))
}
