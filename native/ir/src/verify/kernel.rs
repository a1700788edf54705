//! The typing and bounds rules of a kernel.

use super::{Checked, MAX_INDICES, can_contract, get, in_bounds, require, verify_attention, within};
use crate::{
    Access, Attention, Body, Fused, Instruction, Invalid, Kernel, Lane, Layout, Level, Product, Role, Routine, Store,
    Target, Type,
};

/// Far more than fusion makes. It bounds the time to plan a kernel, which may grow as the square.
const MAX_CODE_LEN: usize = 16 * Target::CPU.max_nodes;

/// A kernel that has passed [`Kernel::verify`].
#[derive(Clone, Copy)]
pub struct Verified<'a>(&'a Kernel);

impl<'a> Verified<'a> {
    pub fn kernel(self) -> &'a Kernel {
        self.0
    }
}

impl Kernel {
    pub fn verified(&self) -> Result<Verified<'_>, Invalid> {
        self.verify().map(|()| Verified(self))
    }

    /// Passing means that no access, whatever the inputs hold, leaves its operand.
    pub fn verify(&self) -> Result<(), Invalid> {
        let is_sized = |operand: &Type| (1..=MAX_INDICES).contains(&operand.len);
        require(self.inputs.iter().chain(&self.outputs).all(is_sized), "an operand is empty or too large")?;
        require(!self.outputs.is_empty(), "a kernel has no output")?;
        match &self.body {
            Body::Fused(fused) => self.verify_fused(fused, None),
            Body::Product(product) => self.verify_product(product, *get(&self.inputs, 1)?),
            Body::QuantizedProduct(product, matrix) => {
                require(matrix.is_valid() && *get(&self.inputs, 1)? == matrix.stored(), "a bad quantised matrix")?;
                self.verify_product(product, matrix.decoded())?;
                require(product.lane == Lane::F32 && matrix.reading_in(product).is_some(), "a bad quantised product")
            }
            Body::BiasedAttention(attention) => self.verify_attention(&attention.upgraded()),
            Body::Attention(attention) => self.verify_attention(attention),
            Body::Routine(routine) => {
                let mut target = &[][..];
                if let Routine::Scatter(scatter) = routine {
                    target = &self.outputs[..1];
                    in_bounds(&scatter.slice, scatter.axes.iter().copied(), target[0].len)?;
                }
                let results = routine.results(&[target, &self.inputs].concat());
                require(results.as_ref() == Some(&self.outputs), "the operands do not fit the routine")
            }
        }
    }

    fn verify_attention(&self, attention: &Attention) -> Checked {
        require(self.outputs.len() == 1, "attention has one output")?;
        verify_attention(attention, &self.inputs, self.outputs[0])
    }

    fn verify_product(&self, product: &Product, right: Type) -> Checked {
        let Product { lhs, rhs, ranks, lane, epilogue } = product;
        in_bounds(lhs, [], get(&self.inputs, 0)?.len)?;
        in_bounds(rhs, [], right.len)?;
        let rank = ranks.iter().fold(0usize, |sum, &rank| sum.saturating_add(rank));
        require(lhs.shape == rhs.shape && rank <= lhs.rank(), "a product's shapes differ")?;
        let stands_still = |layout: &Layout, role| layout.strides[product.axes(role)].iter().all(|&stride| stride == 0);
        require(stands_still(lhs, Role::Column) && stands_still(rhs, Role::Row), "an axis has the wrong role")?;
        let has_lane = can_contract(lane.dtype(), [self.inputs[0], right]);
        require(has_lane && !epilogue.reduced.contains(&true), "a product has a bad lane or epilogue")?;
        self.verify_fused(epilogue, Some(*lane))?;
        require(epilogue.element_count() == lhs.len() / product.size(Role::Depth), "an epilogue has the wrong size")
    }

    fn verify_fused(&self, fused: &Fused, product: Option<Lane>) -> Checked {
        in_bounds(&Layout::uniform(&fused.shape, 0), [], 1)?;
        require(fused.reduced.len() == fused.shape.len() && !fused.shape.contains(&1), "a bad shape")?;
        require(self.code_len(fused) <= MAX_CODE_LEN, "a kernel is too long")?;
        let mut stored: Vec<_> = fused.stores.iter().map(|store| store.access.operand).collect();
        stored.sort_unstable();
        stored.dedup();
        require(stored.into_iter().eq(0..self.outputs.len()), "the stores and the outputs differ")?;
        for register in 0..fused.instructions.len() {
            within(format_args!("r{register}"), self.verify_instruction(fused, register, product))?;
        }
        let levels = fused.levels();
        fused.stores.iter().try_for_each(|store| self.verify_store(fused, store, &levels))?;
        let holds_rows = fused.reduced.is_sorted() && fused.row_len() <= Target::CPU.max_row_len;
        require(holds_rows || !fused.revisits_rows(), "only short trailing rows can be visited again")
    }

    /// Counts its operands, instructions, stores and lookups.
    fn code_len(&self, fused: &Fused) -> usize {
        let loads = fused.instructions.iter().map(|(instruction, _)| match instruction {
            Instruction::Load(access) => access.lookups.len(),
            _ => 0,
        });
        let lookups = loads.chain(fused.stores.iter().map(|store| store.access.lookups.len()));
        self.inputs.len() + self.outputs.len() + lookups.map(|count| 1 + count).sum::<usize>()
    }

    fn verify_instruction(&self, fused: &Fused, register: usize, product: Option<Lane>) -> Checked {
        let (instruction, lane) = &fused.instructions[register];
        let lane = *lane;
        require(instruction.operands().all(|operand| operand < register), "an operand follows its reader")?;
        let of = |operand: usize| fused.instructions[operand].1;
        let is_typed = match *instruction {
            Instruction::Constant(_) => true,
            Instruction::Load(ref access) => self.verify_access(fused, access, &self.inputs)?.dtype.lane() == lane,
            Instruction::Position(ref layout) => {
                in_bounds(layout, [], if lane == Lane::U32 { u32::MAX as usize } else { MAX_INDICES })?;
                layout.shape == fused.shape && matches!(lane, Lane::U32 | Lane::U64)
            }
            Instruction::Product => product == Some(lane),
            Instruction::Unary(op, a) => of(a) == lane && op.accepts(lane),
            Instruction::Binary(op, a, b) => of(a) == lane && of(b) == lane && op.accepts(lane),
            Instruction::Compare(_, a, b) => of(a) == of(b) && lane == Lane::U32,
            Instruction::Select(predicate, a, b) => of(predicate) == Lane::U32 && of(a) == lane && of(b) == lane,
            Instruction::Convert(a) => of(a) != lane,
            Instruction::Bitcast(a) => of(a).size() == lane.size(),
            Instruction::Encode(dtype, a) => dtype.is_narrow_float() && (of(a), lane) == (Lane::F32, Lane::U32),
            Instruction::Decode(dtype, a) => dtype.is_narrow_float() && (of(a), lane) == (Lane::U32, Lane::F32),
            Instruction::Reduce(_, a) => of(a) == lane && fused.reduced.contains(&true),
        };
        require(is_typed, "the operands and the result do not fit the instruction")
    }

    fn verify_store(&self, fused: &Fused, store: &Store, levels: &[Level]) -> Checked {
        let Store { value, access } = store;
        let output = self.verify_access(fused, access, &self.outputs)?;
        require(get(&fused.instructions, *value)?.1 == output.dtype.lane(), "a store has the wrong lane")?;
        require(access.lookups.iter().all(|lookup| lookup.layout.is_uniform()), "a store's lookup varies")?;
        let per_row = fused.stores_per_row(store);
        require(!per_row || levels[*value] != Level::Element, "a row's store varies within the row")?;
        let written = access.layout.select((0..fused.shape.len()).filter(|&axis| !(per_row && fused.reduced[axis])));
        require(written.is_injective(), "a store writes an element twice")
    }

    fn verify_access(&self, fused: &Fused, access: &Access, operands: &[Type]) -> Checked<Type> {
        let operand = *get(operands, access.operand)?;
        require(access.layouts().all(|layout| layout.shape == fused.shape), "a layout has the wrong shape")?;
        in_bounds(&access.layout, access.lookups.iter().map(|lookup| lookup.axis), operand.len)?;
        for lookup in &access.lookups {
            let indices = get(&self.inputs, lookup.input)?;
            require(!indices.dtype.is_float(), "indices are integers")?;
            in_bounds(&lookup.layout, [], indices.len)?;
        }
        Ok(operand)
    }
}
