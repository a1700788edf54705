//! From instructions to nodes.
//!
//! Widening, narrowing and the arithmetic of lookups become nodes like any other, so that they are
//! vectorised, and done only as often as they vary. Nodes that end up unused are left for the scheduler to drop.

mod halves;

use excubecl_ir::{Access, Binary, DType, Fused, Instruction, Lane, Layout, Lookup, Register, Scalar, Store, Type};

use smallvec::SmallVec;

use super::emit::can_resize;
use super::halves::Bounds;
use super::node::{Cast, Domain, Id, Node, Op, View, unsigned};
use super::shifts::Shifts;
use super::space::{Orientation, Space};

/// Shorter runs are gathered as quickly one element at a time.
const MIN_GATHERED_RUN: usize = 4;
/// A lookup is sought among this many earlier ones, which keeps planning linear.
const RECENT_LOOKUPS: usize = 8;

pub fn lower(fused: &Fused, space: &Space, shifts: &Shifts, inputs: &[Type], outputs: &[Type]) -> Vec<Node> {
    let count = fused.instructions.len();
    let mut reads = vec![0; count];
    let read = fused.instructions.iter().flat_map(|(instruction, _)| instruction.operands());
    read.chain(fused.stores.iter().map(|store| store.value)).for_each(|register| reads[register] += 1);
    let mut lowering = Lowering {
        fused,
        space,
        inputs,
        reads,
        bounds: super::halves::find(fused, space, inputs, outputs),
        nodes: Vec::with_capacity(count + 8),
        ids: Vec::with_capacity(count),
        halves: Vec::with_capacity(count),
        shifted: Vec::new(),
        expanded: Vec::new(),
        clamped: Vec::new(),
    };
    if shifts.halo > 0 {
        lowering.lower_halo(shifts);
    }
    lowering.lower_instructions();
    for store in &fused.stores {
        lowering.store(store, outputs[store.access.operand]);
    }
    lowering.nodes
}

/// Nodes that add up to an offset.
type Terms = SmallVec<[Id; 3]>;

struct Lowering<'a> {
    fused: &'a Fused,
    space: &'a Space,
    inputs: &'a [Type],
    /// How often each register is read.
    reads: Vec<u32>,
    /// From [`super::halves::find`].
    bounds: Vec<Option<Bounds>>,
    nodes: Vec<Node>,
    /// The node of each register.
    ids: Vec<Id>,
    /// Its node on 16-bit lanes.
    halves: Vec<Option<Id>>,
    /// The node with a halo that it is a shift of, and by how much.
    shifted: Vec<Option<(Id, usize)>>,
    /// The `Expand` of each node that has one.
    expanded: Vec<Option<Id>>,
    /// What each lookup so far adds to positions.
    clamped: Vec<(&'a Lookup, Lane, Id)>,
}

impl<'a> Lowering<'a> {
    fn lower_instructions(&mut self) {
        for (register, (instruction, lane)) in self.fused.instructions.iter().enumerate() {
            let (id, half) = match self.shifted.get(register) {
                Some(&Some((source, by))) => {
                    let size = self.nodes[source].size;
                    let id = self.push(Op::Shifted(by), &[source], size, Domain::Element);
                    (id, (size == 2).then_some(id))
                }
                _ => {
                    let id = self.instruction(instruction, *lane);
                    (id, self.half(register, id))
                }
            };
            let computed = half.filter(|&half| self.is_computed(half));
            let id = computed.map_or(id, |half| self.widen_half(register, half));
            self.ids.push(id);
            self.halves.push(half);
        }
    }

    /// Lowers every instruction with a halo. Only the nodes that the shifts need will be kept.
    fn lower_halo(&mut self, shifts: &Shifts) {
        self.lower_instructions();
        self.nodes.iter_mut().for_each(|node| node.has_halo = true);
        let source = |(register, by): (Register, usize)| {
            let id = self.halves[register].filter(|&half| self.is_computed(half)).unwrap_or(self.ids[register]);
            self.nodes[id].op.is_chained().then_some((id, by))
        };
        self.shifted = shifts.sources.iter().map(|shift| shift.and_then(source)).collect();
        self.ids.clear();
        self.halves.clear();
        self.clamped.clear();
    }

    fn is_shifted(&self, register: Register) -> bool {
        matches!(self.shifted.get(register), Some(Some(_)))
    }

    fn push(&mut self, op: Op, operands: &[Id], size: usize, domain: Domain) -> Id {
        self.nodes.push(Node { op, operands: operands.into(), size, domain, has_halo: false });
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

    fn instruction(&mut self, instruction: &'a Instruction, lane: Lane) -> Id {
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
            Instruction::Binary(Binary::Multiply, x, y)
                if x != y && self.reads[register] == 1 && !self.is_shifted(register) =>
            {
                (self.nodes[self.ids[register]].domain == domain).then(|| (self.ids[x], self.ids[y]))
            }
            _ => None,
        };
        let is_first = factors(b).is_none();
        let ((x, y), term) = if is_first { (factors(a)?, b) } else { (factors(b)?, a) };
        let subtracts = op == Binary::Subtract;
        if !subtracts
            && lane == Lane::F32
            && let Some((op, operands)) =
                [(x, y), (y, x)].into_iter().find_map(|(x, y)| self.weighted(self.ids[term], x, y))
        {
            return Some(self.apply(op, operands, 4));
        }
        let op = Op::MultiplyAdd { negates_product: subtracts && !is_first, negates_term: subtracts && is_first };
        Some(self.apply(op, [x, y, self.ids[term]], lane.size()))
    }

    /// One op for `term + value weight` in f32, if it interpolates or scales bytes.
    fn weighted(&self, term: Id, value: Id, weight: Id) -> Option<(Op, [Id; 3])> {
        if let (Op::Binary(Binary::Subtract, _), &[to, from]) = (&self.nodes[value].op, &self.nodes[value].operands[..])
        {
            let bytes = self.as_bytes(to);
            let interpolates = from == term && self.nodes[value].domain == Domain::Element;
            return interpolates
                .then(|| (Op::Interpolate { to_bytes: bytes.is_some() }, [from, bytes.unwrap_or(to), weight]));
        }
        let bytes = self.as_bytes(value).filter(|_| self.nodes[weight].domain == Domain::Uniform)?;
        Some((Op::AddScaledBytes, [term, bytes, weight]))
    }

    /// The unsigned bytes that a chain makes these floats from, if it does.
    fn as_bytes(&self, float: Id) -> Option<Id> {
        let (Op::Convert(_, Lane::F32), &[widened]) = (&self.nodes[float].op, &self.nodes[float].operands[..]) else {
            return None;
        };
        matches!(self.nodes[widened].op, Op::Resize(Cast::Widen(DType::U8))).then(|| self.nodes[widened].operands[0])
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
                let saturated = if from.is_float() { self.saturate(id) } else { None };
                saturated.unwrap_or_else(|| self.apply(Op::Convert(from, to), [id], to.size()))
            }
            (false, _) => self.apply(Op::Cast(Cast::Lanes(from, to)), [id], to.size()),
        }
    }

    /// Clamps and converts in one op, if the node is a float that has been clamped to a narrow unsigned type's range.
    fn saturate(&mut self, id: Id) -> Option<Id> {
        let (inner, most) = self.bound(id, Binary::Min)?;
        let (value, least) = self.bound(inner, Binary::Max)?;
        let fits = (0.0..=65_535.0).contains(&most) && least >= 0.0 && self.nodes[id].domain != Domain::Uniform;
        let operands = [if least == 0.0 { value } else { inner }, self.nodes[id].operands[1]];
        fits.then(|| self.apply(Op::Saturate, operands, self.nodes[id].size))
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
            op => matches!(op, Op::Resize(_) | Op::Gather(_)),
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

    fn load(&mut self, access: &'a Access) -> Id {
        let input = self.inputs[access.operand];
        let view = self.view(access.operand, &access.layout);
        let (terms, lane) = self.lookups(access, input.len);
        let stored = if terms.iter().all(|&term| self.nodes[term].domain == Domain::Uniform) {
            let (shift, domain) = (self.sum(terms, lane), self.space.domain(&view.strides));
            self.push(Op::Load(view), shift.as_slice(), input.dtype.size(), domain)
        } else {
            self.gather(access, view, terms, lane)
        };
        self.widen(stored, input.dtype)
    }

    /// The offsets take over the layout, except along rows or runs in which no lookup moves.
    fn gather(&mut self, access: &Access, mut view: View, mut terms: Terms, lane: Lane) -> Id {
        let space = self.space;
        let moving = terms.iter().map(|&term| self.nodes[term].domain).max().unwrap_or(Domain::Uniform);
        let domain = moving.max(space.domain(&view.strides));
        let last = view.strides.len() - 1;
        let is_still = |lookup: &Lookup| space.strides(&lookup.layout)[last] == 0;
        let has_runs =
            view.strides[last] == 1 && space.chunk[last] >= MIN_GATHERED_RUN && access.lookups.iter().all(is_still);
        let keeps_rows = space.orientation != Orientation::Vertical;
        let taken = match moving {
            Domain::Kept if keeps_rows => space.split,
            _ => view.strides.len() - usize::from(has_runs),
        };
        let mut start = view.clone();
        start.strides[taken..].fill(0);
        view.strides[..taken].fill(0);
        if space.domain(&start.strides) != Domain::Uniform {
            view.offset = 0;
            terms.push(self.position(start, lane));
        }
        // What is the same along a row is not added to each of its offsets.
        let has_row_offsets = moving == Domain::Element && keeps_rows && !space.is_flat && !has_runs;
        let (of_rows, own) = terms.into_iter().partition(|&term| has_row_offsets && self.nodes[term].domain != moving);
        let operands: SmallVec<[Id; 2]> =
            [self.sum(own, lane), self.sum(of_rows, lane)].into_iter().flatten().collect();
        let size = self.inputs[access.operand].dtype.size();
        self.push(Op::Gather(view), &operands, size, domain)
    }

    fn sum(&mut self, terms: Terms, lane: Lane) -> Option<Id> {
        terms.into_iter().reduce(|sum, term| self.binary(Binary::Add, lane, sum, term))
    }

    /// What each lookup adds to positions in an operand of `len` elements, in a lane that holds any of those.
    fn lookups(&mut self, access: &'a Access, len: usize) -> (Terms, Lane) {
        let is_wide = access.lookups.iter().any(|lookup| self.inputs[lookup.input].dtype.size() == 8);
        let lane = unsigned(if is_wide || len > i32::MAX as usize { 8 } else { 4 });
        let moving = access.lookups.iter().filter(|lookup| lookup.axis.stride != 0);
        (moving.map(|lookup| self.lookup(lookup, lane)).collect(), lane)
    }

    fn lookup(&mut self, lookup: &'a Lookup, lane: Lane) -> Id {
        let mut recent = self.clamped.iter().rev().take(RECENT_LOOKUPS);
        if let Some(&(.., id)) = recent.find(|&&(other, other_lane, _)| other == lookup && other_lane == lane) {
            return id;
        }
        let (dtype, view) = (self.inputs[lookup.input].dtype, self.view(lookup.input, &lookup.layout));
        let (own_lane, domain) = (dtype.lane(), self.space.domain(&view.strides));
        let stored = self.push(Op::Load(view), &[], dtype.size(), domain);
        let mut index = self.widen(stored, dtype);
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
        self.clamped.push((lookup, lane, index));
        index
    }

    fn store(&mut self, store: &'a Store, output: Type) {
        let value = self.narrow_half(store.value, output.dtype);
        let value = value.unwrap_or_else(|| self.narrow(self.ids[store.value], output.dtype));
        let (terms, lane) = self.lookups(&store.access, output.len);
        let shift = self.sum(terms, lane);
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
