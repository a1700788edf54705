//! Writes a run of nodes as ops on the accumulator, spilling only the values that are read from memory.

use std::ops::Range;

use excubecl_ir::{Binary, Compare, DType, Lane, Reduction, Scalar, Unary};
use smallvec::{SmallVec, smallvec};

use super::Plan;
use super::node::{self, Cast, Domain, Half, Id};
use super::space::Orientation;
use crate::chain::{Call, Chain, Code, Op};
use crate::function::Function;

/// For each node, those that read it, in order and once for each time.
pub type Readers = Vec<SmallVec<[Id; 2]>>;

/// An op whose operands are still nodes.
struct Draft {
    code: Code,
    operands: SmallVec<[Id; 4]>,
    call: Call,
    /// The node that it computes.
    result: Option<Id>,
    /// The identity, if the result goes to its place and not to the accumulator.
    folds: Option<Id>,
}

/// Gives the chain, and how many temporaries it needs.
pub fn emit(plan: &Plan, ids: Range<Id>, readers: &Readers) -> (Chain, usize) {
    let emitter = Emitter { plan, domain: plan.nodes[ids.start].domain, ids, readers };
    emitter.assemble(&emitter.drafts())
}

struct Emitter<'a> {
    plan: &'a Plan,
    ids: Range<Id>,
    domain: Domain,
    readers: &'a Readers,
}

impl Emitter<'_> {
    fn is_scalar(&self, id: Id) -> bool {
        self.plan.is_scalar(id, self.domain)
    }

    fn drafts(&self) -> Vec<Draft> {
        let mut drafts: Vec<Draft> = Vec::with_capacity(self.ids.len() + 2);
        let (mut id, mut held, mut last_input) = (self.ids.start, None, None);
        while id < self.ids.end {
            if let Some(code) = widening(&self.plan.nodes[id].op) {
                let operands = self.plan.nodes[id].operands[..].into();
                drafts.push(Draft { code, operands, call: None, result: Some(id), folds: None });
                (held, id) = (Some(id), id + 1);
                continue;
            }
            let (input, draft) = self.mix(id).unwrap_or_else(|| self.draft(id, held));
            if held != Some(input) {
                drafts.push(Draft {
                    code: Code::Load,
                    operands: smallvec![input],
                    call: None,
                    result: None,
                    folds: None,
                });
            }
            held = if draft.folds.is_some() || is_store(draft.code) { Some(input) } else { draft.result };
            id = draft.result.unwrap_or(id) + 1;
            let is_only_reader = self.readers[input].len() == 1;
            match drafts.last_mut() {
                Some(last)
                    if is_only_reader
                        && let Some(code) = paired(last.code, draft.code)
                        && self.suits(code, last, &draft) =>
                {
                    if draft.folds.is_some() {
                        held = last_input;
                    }
                    (last.code, last.result, last.folds) = (code, draft.result, draft.folds);
                    last.operands.extend(draft.operands);
                }
                _ => drafts.push(draft),
            }
            last_input = Some(input);
        }
        drafts
    }

    /// Whether the pair's one op has a form for its operands.
    fn suits(&self, pair: Code, first: &Draft, second: &Draft) -> bool {
        match pair {
            Code::FoldProducts | Code::TotalProducts => !self.is_scalar(first.operands[0]),
            Code::LoadThenScaleBytes => self.is_scalar(second.operands[0]),
            _ => true,
        }
    }

    /// The operand that the accumulator must hold, and the op on it.
    fn draft(&self, id: Id, held: Option<Id>) -> (Id, Draft) {
        let node = &self.plan.nodes[id];
        let mut operands: SmallVec<[Id; 4]> = node.operands[..].into();
        let at = operands.iter().position(|&operand| Some(operand) == held);
        let at = at.or_else(|| operands.iter().position(|&operand| !self.is_scalar(operand))).unwrap_or(0);
        let at = match node.op {
            node::Op::Interpolate { to_bytes: false } if at == 1 => 1,
            node::Op::AddScaledBytes | node::Op::Interpolate { .. } | node::Op::Half(Half::AddScaledSum { .. }) => 0,
            _ => at,
        };
        let input = operands.remove(at);
        let (mut call, mut folds) = (None, None);
        let code = match node.op {
            node::Op::Unary(op, lane) => unary(op, lane).unwrap_or_else(|| {
                call = Some((Function::Unary(op, lane), false));
                match op {
                    Unary::Exp => Code::Exp,
                    Unary::Log => Code::Log,
                    Unary::Tanh => Code::Tanh,
                    Unary::Erf => Code::Erf,
                    Unary::Sigmoid => Code::Sigmoid,
                    _ => Code::CallUnary,
                }
            }),
            node::Op::Binary(Binary::Multiply, lane) if lane.is_float() && operands[0] == input => {
                operands.clear();
                Code::Square
            }
            node::Op::Binary(op, lane)
                if let node::Op::Constant(bits) = self.plan.nodes[operands[0]].op
                    && let Some(code) = with_bound(op, lane, Scalar(bits).to_float(lane)) =>
            {
                code
            }
            node::Op::Binary(op, lane) => binary(op, lane, at == 1, self.is_scalar(operands[0])).unwrap_or_else(|| {
                call = Some((Function::Binary(op, lane), at == 1));
                Code::CallBinary
            }),
            node::Op::Compare(op, lane) => compare(op, lane, at == 1),
            node::Op::Select => [Code::Select, Code::KeepIf, Code::ReplaceIf][at],
            node::Op::Convert(Lane::S32 | Lane::S64, _) => Code::FromSigned,
            node::Op::Convert(Lane::U32 | Lane::U64, _) => Code::FromUnsigned,
            node::Op::Convert(_, Lane::S32 | Lane::S64) => Code::ToSigned,
            node::Op::Convert(..) => Code::ToUnsigned,
            node::Op::AddScaledBytes => Code::AddScaledBytes,
            node::Op::Interpolate { to_bytes: true } => Code::InterpolateToBytes,
            node::Op::Interpolate { .. } => [Code::InterpolateTo, Code::InterpolateFrom][at],
            node::Op::Saturate => Code::Saturate,
            node::Op::Half(op) => half(op, at),
            node::Op::MultiplyAdd { negates_product: true, .. } => {
                [Code::MultiplySubtractFrom, Code::SubtractProduct][at / 2]
            }
            node::Op::MultiplyAdd { negates_term: true, .. } => {
                [Code::MultiplySubtract, Code::SubtractFromProduct][at / 2]
            }
            node::Op::MultiplyAdd { .. } => [Code::MultiplyAdd, Code::AddProduct][at / 2],
            node::Op::RoundTo(DType::BF16) => Code::RoundToBf16,
            node::Op::RoundTo(_) => Code::RoundToF16,
            node::Op::Rotate => Code::Rotate,
            node::Op::Resize(cast) => resize(cast).expect("it was chained"),
            node::Op::Fold(op, lane) => {
                folds = operands.pop();
                match self.plan.space.orientation {
                    Orientation::Vertical => by_class(lane, [Code::Total, Code::TotalInteger, Code::TotalInteger]),
                    _ => fold(op, lane),
                }
            }
            _ => unreachable!("{node:?} is a step of its own"),
        };
        (input, Draft { code, operands, call, result: Some(id), folds })
    }

    /// Matches the three nodes from `first` on as a sum and a rotation of one value, and the xor of the two.
    fn mix(&self, first: Id) -> Option<(Id, Draft)> {
        let (nodes, xor) = (&self.plan.nodes, first + 2);
        if xor >= self.ids.end || !matches!(nodes[xor].op, node::Op::Binary(Binary::BitwiseXor, _)) {
            return None;
        }
        let (sum, rotation) =
            if matches!(nodes[first].op, node::Op::Rotate) { (first + 1, first) } else { (first, first + 1) };
        let (node::Op::Binary(Binary::Add, Lane::U32 | Lane::U64), node::Op::Rotate) =
            (&nodes[sum].op, &nodes[rotation].op)
        else {
            return None;
        };
        let &[input, left, right] = &nodes[rotation].operands[..] else { return None };
        let term = nodes[sum].operands[1 - nodes[sum].operands.iter().position(|&operand| operand == input)?];
        let is_round = input < first && self.readers[rotation][..] == [xor] && nodes[xor].operands.contains(&sum);
        let stays_inside = self.readers[sum].iter().all(|reader| self.ids.contains(reader));
        let draft = Draft {
            code: Code::Mix,
            operands: smallvec![left, right, term, sum],
            call: None,
            result: Some(xor),
            folds: None,
        };
        (is_round && stays_inside && !self.is_scalar(term)).then_some((input, draft))
    }

    fn assemble(&self, drafts: &[Draft]) -> (Chain, usize) {
        let local = |id: Id| self.ids.contains(&id).then(|| id - self.ids.start);
        let mut last_reads = vec![None; self.ids.len()];
        for (index, draft) in drafts.iter().enumerate() {
            draft.operands.iter().filter_map(|&id| local(id)).for_each(|local| last_reads[local] = Some(index));
        }
        let mut chain = Chain {
            width: self.plan.nodes[self.ids.start].width() as u8,
            ops: Vec::with_capacity(drafts.len() + 4),
            linked: Default::default(),
            results: Vec::new(),
            fetches: false,
        };
        let mut temporaries = Temporaries { first: self.plan.nodes.len(), count: 0, free: Vec::new() };
        let mut held_in: Vec<Option<Id>> = vec![None; self.ids.len()];
        for (index, draft) in drafts.iter().enumerate() {
            if let (true, Some(id)) = (is_store(draft.code), draft.result) {
                self.export(id, Some(draft.code), &mut chain);
                continue;
            }
            if draft.code == Code::Mix {
                held_in[draft.operands[3] - self.ids.start] = Some(temporaries.take());
            }
            let mut op = Op { call: draft.call, ..Op::new(draft.code, 0) };
            for (at, &id) in draft.operands.iter().enumerate() {
                op.scalars |= u8::from(self.is_scalar(id)) << at;
                op.operands[at] = local(id).and_then(|local| held_in[local]).unwrap_or(id) as u32;
            }
            if let (Some(identity), Some(id)) = (draft.folds, draft.result) {
                (op.operands[2], op.operands[3]) = (id as u32, identity as u32);
                chain.results.push(id);
            }
            chain.ops.push(op);
            for local in
                draft.operands.iter().filter_map(|&id| local(id)).filter(|&local| last_reads[local] == Some(index))
            {
                temporaries.free.extend(held_in[local].take());
            }
            if let (Some(id), None) = (draft.result, draft.folds)
                && !self.export(id, None, &mut chain)
                && last_reads[id - self.ids.start].is_some()
            {
                let temporary = *held_in[id - self.ids.start].insert(temporaries.take());
                chain.ops.push(Op::new(Code::Spill, temporary));
            }
        }
        chain.ops.push(Op::new(Code::End, 0));
        (chain, temporaries.count)
    }

    /// Writes the accumulator for the node's readers outside the chain, or for all if it takes a `narrowing` store.
    /// Says whether it now has a slot.
    fn export(&self, id: Id, narrowing: Option<Code>, chain: &mut Chain) -> bool {
        let store = narrowing.unwrap_or(if chain.width == 2 { Code::StoreHalves } else { Code::Store });
        let mut needs_slot = false;
        for &reader in self.readers[id].iter().filter(|reader| narrowing.is_some() || !self.ids.contains(reader)) {
            if self.plan.homes[reader].is_fed {
                chain.ops.push(Op::new(store, reader));
                chain.results.push(reader);
            } else {
                needs_slot = true;
            }
        }
        if needs_slot {
            let is_one_row = self.plan.space.is_flat || self.domain == Domain::Kept;
            chain.ops.push(Op::new(if is_one_row && narrowing.is_none() { Code::Spill } else { store }, id));
            chain.results.push(id);
        }
        needs_slot
    }
}

struct Temporaries {
    first: usize,
    count: usize,
    free: Vec<usize>,
}

impl Temporaries {
    fn take(&mut self) -> usize {
        self.free.pop().unwrap_or_else(|| {
            self.count += 1;
            self.first + self.count - 1
        })
    }
}

pub fn can_resize(cast: Cast) -> bool {
    resize(cast).is_some()
}

fn resize(cast: Cast) -> Option<Code> {
    match cast {
        Cast::Widen(DType::U8) => Some(Code::LoadUnsignedBytes),
        Cast::Widen(DType::S8) => Some(Code::LoadSignedBytes),
        Cast::Widen(DType::U16) => Some(Code::LoadUnsignedHalves),
        Cast::Widen(DType::S16) => Some(Code::LoadSignedHalves),
        Cast::Widen(DType::BF16) => Some(Code::LoadBf16),
        Cast::Narrow(DType::U8 | DType::S8) => Some(Code::StoreBytes),
        Cast::Narrow(DType::BF16) => Some(Code::StoreBf16),
        _ => None,
    }
}

/// The code of an op that fills the accumulator from narrower elements in memory.
fn widening(op: &node::Op) -> Option<Code> {
    match *op {
        node::Op::Resize(cast @ Cast::Widen(_)) => resize(cast),
        node::Op::Half(Half::FromBytes) => Some(Code::LoadBytesAsHalves),
        _ => None,
    }
}

fn is_store(code: Code) -> bool {
    matches!(code, Code::StoreBytes | Code::StoreBf16 | Code::StoreHalvesAsBytes)
}

fn paired(first: Code, second: Code) -> Option<Code> {
    match (first, second) {
        (Code::Add, Code::Add) => Some(Code::AddThenAdd),
        (Code::Add, Code::Multiply) => Some(Code::AddThenMultiply),
        (Code::Subtract, Code::Multiply) => Some(Code::SubtractThenMultiply),
        (Code::Multiply, Code::Multiply) => Some(Code::MultiplyThenMultiply),
        (Code::MultiplyInteger, Code::AddInteger) => Some(Code::MultiplyThenAddInteger),
        (Code::AtLeast, Code::AtMost) => Some(Code::AtLeastThenAtMost),
        (Code::Relu, Code::AtMost) => Some(Code::ReluThenAtMost),
        (Code::Add, Code::Saturate) => Some(Code::AddThenSaturate),
        (Code::LoadUnsignedBytes, Code::FromSigned) => Some(Code::LoadBytesAsFloats),
        (Code::LoadBytesAsHalves, Code::AddBytes) => Some(Code::LoadThenAddBytes),
        (Code::LoadBytesAsHalves, Code::MultiplyHalves) => Some(Code::LoadThenScaleBytes),
        (Code::AddHalves, Code::ShiftRightUnsignedHalves) => Some(Code::AddThenShiftHalves),
        (Code::AddThenAddHalves, Code::ShiftRightUnsignedHalves) => Some(Code::AddTwiceThenShiftHalves),
        (Code::AddBytes, Code::AddBytes) => Some(Code::AddThenAddBytes),
        (Code::AddHalves, Code::AddHalves) => Some(Code::AddThenAddHalves),
        (Code::MultiplyHalves, Code::AddHalves) => Some(Code::MultiplyThenAddHalves),
        (Code::Square, Code::Total) => Some(Code::TotalSquares),
        (Code::Multiply, Code::Total) => Some(Code::TotalProducts),
        (Code::Square, Code::FoldSum) => Some(Code::FoldSquares),
        (Code::Multiply, Code::FoldSum) => Some(Code::FoldProducts),
        _ => None,
    }
}

/// A minimum or maximum with a constant need not look for a NaN on that side.
fn with_bound(op: Binary, lane: Lane, constant: f64) -> Option<Code> {
    match op {
        _ if !lane.is_float() || constant.is_nan() => None,
        Binary::Max if constant.to_bits() == 0 => Some(Code::Relu),
        Binary::Max if constant != 0.0 => Some(Code::AtLeast),
        Binary::Min if constant != 0.0 => Some(Code::AtMost),
        _ => None,
    }
}

fn fold(op: Reduction, lane: Lane) -> Code {
    use Code::*;
    let choices = match op {
        Reduction::Sum => [FoldSum, FoldSumInteger, FoldSumInteger],
        Reduction::Min => [FoldMin, FoldMinSigned, FoldMinUnsigned],
        Reduction::Max => [FoldMax, FoldMaxSigned, FoldMaxUnsigned],
        Reduction::Product => unreachable!("products are not folded"),
    };
    by_class(lane, choices)
}

/// The one of `[float, signed, unsigned]` that fits the lane.
fn by_class<T: Copy>(lane: Lane, choices: [T; 3]) -> T {
    match lane {
        Lane::F32 | Lane::F64 => choices[0],
        Lane::S32 | Lane::S64 => choices[1],
        Lane::U32 | Lane::U64 => choices[2],
    }
}

fn unary(op: Unary, lane: Lane) -> Option<Code> {
    use Code::*;
    match op {
        Unary::Abs => by_class(lane, [Some(Abs), Some(AbsInteger), None]),
        Unary::Negate => Some(by_class(lane, [Negate, NegateInteger, NegateInteger])),
        Unary::Sign => lane.is_float().then_some(Sign),
        Unary::Ceil => Some(Ceil),
        Unary::Floor => Some(Floor),
        Unary::Round => Some(Round),
        Unary::Sqrt => Some(Sqrt),
        Unary::Rsqrt => Some(Rsqrt),
        Unary::BitwiseNot => Some(Not),
        Unary::PopulationCount => Some(CountOnes),
        _ => None,
    }
}

/// `is_swapped` when the accumulator holds the second operand.
fn binary(op: Binary, lane: Lane, is_swapped: bool, other_is_scalar: bool) -> Option<Code> {
    use Code::*;
    let shifts = other_is_scalar && !is_swapped;
    let choices = match (op, is_swapped) {
        (Binary::Add, _) => [Add, AddInteger, AddInteger],
        (Binary::Subtract, false) => [Subtract, SubtractInteger, SubtractInteger],
        (Binary::Subtract, true) => [SubtractFrom, SubtractIntegerFrom, SubtractIntegerFrom],
        (Binary::Multiply, _) => [Multiply, MultiplyInteger, MultiplyInteger],
        (Binary::Divide, _) if lane.is_float() => [if is_swapped { DivideInto } else { Divide }; 3],
        (Binary::Min, _) => [Min, MinSigned, MinUnsigned],
        (Binary::Max, _) => [Max, MaxSigned, MaxUnsigned],
        (Binary::BitwiseAnd, _) => [And; 3],
        (Binary::BitwiseOr, _) => [Or; 3],
        (Binary::BitwiseXor, _) => [Xor; 3],
        (Binary::LeftShift, _) if shifts => [ShiftLeft; 3],
        (Binary::RightShift, _) if shifts => [ShiftRightSigned, ShiftRightSigned, ShiftRightUnsigned],
        _ => return None,
    };
    Some(by_class(lane, choices))
}

fn compare(op: Compare, lane: Lane, is_swapped: bool) -> Code {
    use Code::*;
    let choices = match (op, is_swapped) {
        (Compare::Equal, _) => [Equal, EqualInteger, EqualInteger],
        (Compare::NotEqual, _) => [NotEqual, NotEqualInteger, NotEqualInteger],
        (Compare::Less, false) => [Less, LessSigned, LessUnsigned],
        (Compare::Less, true) => [Greater, GreaterSigned, GreaterUnsigned],
        (Compare::LessEqual, false) => [LessEqual, LessEqualSigned, LessEqualUnsigned],
        (Compare::LessEqual, true) => [GreaterEqual, GreaterEqualSigned, GreaterEqualUnsigned],
    };
    by_class(lane, choices)
}

/// The accumulator holds the operand `at`.
fn half(op: Half, at: usize) -> Code {
    use Code::*;
    match op {
        Half::FromBytes => LoadBytesAsHalves,
        Half::ToBytes => StoreHalvesAsBytes,
        Half::AddBytes => AddBytes,
        Half::SubtractBytes => SubtractBytes,
        Half::AddScaledSum { of_bytes: true } => AddScaledSumOfBytes,
        Half::AddScaledSum { of_bytes: false } => AddScaledSumOfHalves,
        Half::Abs => AbsHalves,
        Half::Binary(Binary::Add) => AddHalves,
        Half::Binary(Binary::Subtract) => [SubtractHalves, SubtractHalvesFrom][at],
        Half::Binary(Binary::Multiply) => MultiplyHalves,
        Half::Binary(Binary::Min) => MinHalves,
        Half::Binary(Binary::Max) => MaxHalves,
        Half::Binary(Binary::BitwiseAnd) => And,
        Half::Binary(Binary::BitwiseOr) => Or,
        Half::Binary(Binary::BitwiseXor) => Xor,
        Half::Binary(op) => unreachable!("{op:?} has no bounds"),
        Half::ShiftRight { is_signed: true } => ShiftRightSignedHalves,
        Half::ShiftRight { is_signed: false } => ShiftRightUnsignedHalves,
        Half::Compare(Compare::Equal) => EqualHalves,
        Half::Compare(Compare::NotEqual) => NotEqualHalves,
        Half::Compare(Compare::Less) => [LessHalves, GreaterHalves][at],
        Half::Compare(Compare::LessEqual) => [LessEqualHalves, GreaterEqualHalves][at],
        Half::Select => [SelectHalves, KeepHalvesIf, ReplaceHalvesIf][at],
    }
}
