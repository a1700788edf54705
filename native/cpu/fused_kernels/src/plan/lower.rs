//! From instructions to nodes.
//!
//! Widening, narrowing and the arithmetic of lookups become nodes like any other, so that they are
//! vectorised, and done only as often as they vary. Nodes that end up unused are left for the scheduler to drop.

use excubecl_ir::{Access, Binary, DType, Fused, Instruction, Lane, Layout, Lookup, Register, Scalar, Store, Type};

use super::emit::can_resize;
use super::node::{Cast, Domain, Id, Node, Op, View, unsigned};
use super::space::{Orientation, Space};

/// Shorter runs are gathered as quickly one element at a time.
const MIN_GATHERED_RUN: usize = 4;

pub fn lower(fused: &Fused, space: &Space, inputs: &[Type], outputs: &[Type]) -> Vec<Node> {
    let count = fused.instructions.len();
    let mut reads = vec![0; count];
    let read = fused.instructions.iter().flat_map(|(instruction, _)| instruction.operands());
    read.chain(fused.stores.iter().map(|store| store.value)).for_each(|register| reads[register] += 1);
    let (nodes, ids) = (Vec::with_capacity(count + 8), Vec::with_capacity(count));
    let mut lowering = Lowering { fused, space, inputs, reads, nodes, ids, expanded: Vec::new() };
    for (instruction, lane) in &fused.instructions {
        let id = lowering.instruction(instruction, *lane);
        lowering.ids.push(id);
    }
    for store in &fused.stores {
        lowering.store(store, outputs[store.access.operand]);
    }
    lowering.nodes
}

struct Lowering<'a> {
    fused: &'a Fused,
    space: &'a Space,
    inputs: &'a [Type],
    /// How often each register is read.
    reads: Vec<u32>,
    nodes: Vec<Node>,
    /// The node of each register.
    ids: Vec<Id>,
    /// The `Expand` of each node that has one.
    expanded: Vec<Option<Id>>,
}

impl Lowering<'_> {
    fn push(&mut self, op: Op, operands: &[Id], size: usize, domain: Domain) -> Id {
        self.nodes.push(Node { op, operands: operands.into(), size, domain });
        self.nodes.len() - 1
    }

    /// An op that varies as its operands do.
    fn apply<const N: usize>(&mut self, op: Op, mut operands: [Id; N], size: usize) -> Id {
        let domain = operands.iter().map(|&id| self.nodes[id].domain).max().unwrap_or(Domain::Uniform);
        for id in &mut operands {
            if self.space.is_flat
                && self.space.split > 0
                && domain == Domain::Element
                && self.nodes[*id].domain == Domain::Kept
            {
                *id = self.expand(*id);
            }
        }
        self.push(op, &operands, size, domain)
    }

    fn expand(&mut self, id: Id) -> Id {
        if self.nodes[id].domain == Domain::Element {
            return id;
        }
        self.expanded.resize(self.nodes.len(), None);
        let known = self.expanded[id];
        let expanded = known.unwrap_or_else(|| self.push(Op::Expand, &[id], self.nodes[id].size, Domain::Element));
        *self.expanded[id].insert(expanded)
    }

    fn instruction(&mut self, instruction: &Instruction, lane: Lane) -> Id {
        let size = lane.size();
        let lane_of = |register: Register| self.fused.instructions[register].1;
        match *instruction {
            Instruction::Constant(value) => self.constant(value.0, lane),
            Instruction::Load(ref access) => self.load(access),
            Instruction::Position(ref layout) => self.position(self.view(0, layout), lane),
            Instruction::Product => self.push(Op::Product, &[], size, Domain::Element),
            Instruction::Unary(op, a) => self.apply(Op::Unary(op, lane), [self.ids[a]], size),
            Instruction::Binary(op, a, b) => {
                let combined = self.multiply_add(op, lane, a, b).or_else(|| self.rotate(op, self.ids[a], self.ids[b]));
                combined.unwrap_or_else(|| self.binary(op, lane, self.ids[a], self.ids[b]))
            }
            Instruction::Compare(op, a, b) => {
                let lane = lane_of(a);
                let truth = self.apply(Op::Compare(op, lane), [self.ids[a], self.ids[b]], lane.size());
                self.convert(truth, unsigned(lane.size()), Lane::U32)
            }
            Instruction::Select(predicate, a, b) => {
                let node = &self.nodes[self.ids[predicate]];
                let is_comparison = |id: Id| matches!(self.nodes[id].op, Op::Compare(..));
                let predicate = match node.op {
                    Op::Cast(Cast::Lanes(Lane::U64, _)) if size == 8 && is_comparison(node.operands[0]) => {
                        node.operands[0]
                    }
                    _ => self.convert(self.ids[predicate], Lane::U32, unsigned(size)),
                };
                self.apply(Op::Select, [predicate, self.ids[a], self.ids[b]], size)
            }
            Instruction::Convert(a) => self.convert(self.ids[a], lane_of(a), lane),
            Instruction::Bitcast(a) => self.ids[a],
            Instruction::Encode(dtype, a) => {
                let stored = self.narrow(self.ids[a], dtype);
                self.widen(stored, bits_of(dtype))
            }
            Instruction::Decode(dtype @ (DType::F16 | DType::BF16), a)
                if let Instruction::Encode(encoded, value) = self.fused.instructions[a].0
                    && encoded == dtype =>
            {
                self.apply(Op::RoundTo(dtype), [self.ids[value]], size)
            }
            Instruction::Decode(dtype, a) => {
                let stored = self.narrow(self.ids[a], bits_of(dtype));
                self.widen(stored, dtype)
            }
            Instruction::Reduce(op, a) => {
                let mut terms = self.expand(self.ids[a]);
                if self.nodes[terms].op.is_chained() && self.space.can_fold(op) {
                    let identity = self.constant(op.identity(lane.dtype()).0, lane);
                    terms = self.push(Op::Fold(op, lane), &[terms, identity], size, Domain::Element);
                }
                self.push(Op::Reduce(op, lane), &[terms], size, Domain::Kept)
            }
        }
    }

    fn constant(&mut self, word: u64, lane: Lane) -> Id {
        self.push(Op::Constant(word & (u64::MAX >> (64 - 8 * lane.size()))), &[], lane.size(), Domain::Uniform)
    }

    fn binary(&mut self, op: Binary, lane: Lane, a: Id, b: Id) -> Id {
        self.apply(Op::Binary(op, lane), [a, b], lane.size())
    }

    /// Does a product that nothing else reads in the same step. A square is quicker left alone.
    fn multiply_add(&mut self, op: Binary, lane: Lane, a: Register, b: Register) -> Option<Id> {
        let domain = self.nodes[self.ids[a]].domain.max(self.nodes[self.ids[b]].domain);
        if !lane.is_float() || !matches!(op, Binary::Add | Binary::Subtract) || domain == Domain::Uniform {
            return None;
        }
        let factors = |register: Register| match self.fused.instructions[register].0 {
            Instruction::Binary(Binary::Multiply, x, y) if x != y && self.reads[register] == 1 => {
                (self.nodes[self.ids[register]].domain == domain).then(|| (self.ids[x], self.ids[y]))
            }
            _ => None,
        };
        let is_first = factors(b).is_none();
        let ((x, y), term) = if is_first { (factors(a)?, b) } else { (factors(b)?, a) };
        let subtracts = op == Binary::Subtract;
        let op = Op::MultiplyAdd { negates_product: subtracts && !is_first, negates_term: subtracts && is_first };
        Some(self.apply(op, [x, y, self.ids[term]], lane.size()))
    }

    fn rotate(&mut self, op: Binary, a: Id, b: Id) -> Option<Id> {
        let shift = |id: Id, wanted: Binary| match (&self.nodes[id].op, &self.nodes[id].operands[..]) {
            (&Op::Binary(op, Lane::U32 | Lane::U64), &[value, count]) if op == wanted => {
                let is_uniform = |id: Id| self.nodes[id].domain == Domain::Uniform;
                (is_uniform(count) && !is_uniform(value)).then_some((value, count))
            }
            _ => None,
        };
        let halves = |left, right| shift(left, Binary::LeftShift).zip(shift(right, Binary::RightShift));
        let ((value, left), (other, right)) = halves(a, b).or_else(|| halves(b, a))?;
        let is_rotation = op == Binary::BitwiseOr && value == other;
        is_rotation.then(|| self.apply(Op::Rotate, [value, left, right], self.nodes[value].size))
    }

    fn convert(&mut self, id: Id, from: Lane, to: Lane) -> Id {
        match (from.size() == to.size(), from.is_float() == to.is_float()) {
            (true, true) => id,
            (true, false) => {
                // A widened integer fits the signed lane, which converts in one instruction instead of five.
                let is_small = matches!(self.nodes[id].op, Op::Cast(Cast::Widen(dtype)) | Op::Resize(Cast::Widen(dtype)) if !dtype.is_float() && dtype.lane() == from);
                let from = if is_small { Lane::S32 } else { from };
                // So does a float that has been clamped to a narrow type's range.
                let is_clamped = self.bound(id, Binary::Min).is_some_and(|(inner, most)| {
                    (0.0..=65_535.0).contains(&most)
                        && self.bound(inner, Binary::Max).is_some_and(|(_, least)| least >= 0.0)
                });
                self.apply(
                    Op::Convert(from, if is_clamped && to == Lane::U32 { Lane::S32 } else { to }),
                    [id],
                    to.size(),
                )
            }
            (false, _) => self.apply(Op::Cast(Cast::Lanes(from, to)), [id], to.size()),
        }
    }

    /// The value and the constant, if the node is this op of the two.
    fn bound(&self, id: Id, op: Binary) -> Option<(Id, f64)> {
        let (&Op::Binary(own, lane), &[value, bound]) = (&self.nodes[id].op, &self.nodes[id].operands[..]) else {
            return None;
        };
        let Op::Constant(bits) = self.nodes[bound].op else { return None };
        (own == op).then(|| (value, Scalar(bits).to_float(lane)))
    }

    fn widen(&mut self, id: Id, dtype: DType) -> Id {
        if !dtype.is_narrow() {
            return id;
        }
        // What is broadcast is better widened once.
        let is_dense = match &self.nodes[id].op {
            Op::Load(view) => !view.strides.contains(&0),
            op => matches!(op, Op::Resize(_)),
        };
        self.resize(id, Cast::Widen(dtype), 4, is_dense)
    }

    fn narrow(&mut self, id: Id, dtype: DType) -> Id {
        match self.nodes[id].op {
            Op::Cast(Cast::Widen(stored)) | Op::Resize(Cast::Widen(stored)) if stored == dtype => {
                self.nodes[id].operands[0]
            }
            // Narrowing rounds anyway.
            Op::RoundTo(rounded) if rounded == dtype => self.narrow(self.nodes[id].operands[0], dtype),
            _ if dtype.is_narrow() => {
                self.resize(id, Cast::Narrow(dtype), dtype.size(), self.nodes[id].op.is_chained())
            }
            _ => id,
        }
    }

    fn resize(&mut self, id: Id, cast: Cast, size: usize, suits_chain: bool) -> Id {
        let is_chained = suits_chain && self.nodes[id].domain == Domain::Element && can_resize(cast);
        self.apply(if is_chained { Op::Resize(cast) } else { Op::Cast(cast) }, [id], size)
    }

    fn view(&self, operand: usize, layout: &Layout) -> View {
        View { operand, offset: layout.offset, strides: self.space.strides(layout) }
    }

    fn position(&mut self, view: View, lane: Lane) -> Id {
        match self.space.domain(&view.strides) {
            Domain::Uniform => self.constant(view.offset as u64, lane),
            domain => self.push(Op::Position(view), &[], lane.size(), domain),
        }
    }

    fn load(&mut self, access: &Access) -> Id {
        let input = self.inputs[access.operand];
        let mut view = self.view(access.operand, &access.layout);
        let (size, domain) = (input.dtype.size(), self.space.domain(&view.strides));
        let stored = match self.lookups(access, input.len) {
            Some((mut offsets, lane)) if self.nodes[offsets].domain != Domain::Uniform => {
                // The offsets take over the layout, except along rows or runs in which no lookup moves.
                let last = view.strides.len() - 1;
                let is_still = |lookup: &Lookup| self.space.strides(&lookup.layout)[last] == 0;
                let has_runs = view.strides[last] == 1
                    && self.space.chunk[last] >= MIN_GATHERED_RUN
                    && access.lookups.iter().all(is_still);
                let taken = match (self.nodes[offsets].domain, self.space.orientation) {
                    (Domain::Kept, Orientation::Map | Orientation::Horizontal) => self.space.split,
                    _ => view.strides.len() - usize::from(has_runs),
                };
                let mut start = view.clone();
                start.strides[taken..].fill(0);
                view.strides[..taken].fill(0);
                if self.space.domain(&start.strides) != Domain::Uniform {
                    view.offset = 0;
                    let start = self.position(start, lane);
                    offsets = self.binary(Binary::Add, lane, offsets, start);
                }
                self.push(Op::Gather(view), &[offsets], size, domain.max(self.nodes[offsets].domain))
            }
            shift => self.push(Op::Load(view), shift.map(|(id, _)| id).as_slice(), size, domain),
        };
        self.widen(stored, input.dtype)
    }

    /// What the lookups add to positions in an operand of `len` elements, in a lane that holds any of those.
    fn lookups(&mut self, access: &Access, len: usize) -> Option<(Id, Lane)> {
        let is_wide = access.lookups.iter().any(|lookup| self.inputs[lookup.input].dtype.size() == 8);
        let lane = unsigned(if is_wide || len > i32::MAX as usize { 8 } else { 4 });
        let mut sum = None;
        for lookup in access.lookups.iter().filter(|lookup| lookup.axis.stride != 0) {
            let own_lane = self.inputs[lookup.input].dtype.lane();
            let mut index =
                self.load(&Access { operand: lookup.input, layout: lookup.layout.clone(), lookups: Vec::new() });
            if own_lane.dtype().is_signed_integer() {
                let zero = self.constant(0, own_lane);
                index = self.binary(Binary::Max, own_lane, index, zero);
            }
            index = self.convert(index, unsigned(own_lane.size()), lane);
            let limit = self.constant(lookup.axis.limit as u64, lane);
            index = self.binary(Binary::Min, lane, index, limit);
            if lookup.axis.stride != 1 {
                let stride = self.constant(lookup.axis.stride as u64, lane);
                index = self.binary(Binary::Multiply, lane, index, stride);
            }
            sum = Some(sum.map_or(index, |sum| self.binary(Binary::Add, lane, sum, index)));
        }
        sum.map(|sum| (sum, lane))
    }

    fn store(&mut self, store: &Store, output: Type) {
        let value = self.narrow(self.ids[store.value], output.dtype);
        let shift = self.lookups(&store.access, output.len).map(|(id, _)| id);
        let domain = match self.fused.stores_per_row(store) {
            true => Domain::Kept,
            false if self.fused.shape.is_empty() && self.nodes[value].domain == Domain::Uniform => Domain::Uniform,
            false => Domain::Element,
        };
        let operands = [value, shift.unwrap_or(value)];
        let op = Op::Store(self.view(store.access.operand, &store.access.layout));
        self.push(op, &operands[..1 + usize::from(shift.is_some())], output.dtype.size(), domain);
    }
}

/// The unsigned type that holds the bits of a narrow float.
fn bits_of(dtype: DType) -> DType {
    if dtype.size() == 2 { DType::U16 } else { DType::U8 }
}
