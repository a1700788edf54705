//! Fused kernels: those without reductions, and the reshaping that all of them share.

use excubecl_ir::{Access, Fused, Instruction, Lane, Layout, Splits};
use smallvec::smallvec;

use super::evaluate::Evaluator;
use super::frame::{Frame, Lanes};
use super::{Plan, Planned, Refusal, reduce};
use crate::shader::{Op, Value};

/// A longer kernel is bound by arithmetic, and four copies of it would only compile slowly.
const MAX_VECTOR_INSTRUCTIONS: usize = 96;
/// What a function such as `exp` counts for.
const LONG_INSTRUCTION: usize = 16;
/// Small kernels are all given this many axes, so that their rank does not choose their shader.
const GENERAL_RANK: usize = 4;
/// A transposing kernel visits tiles of this size, so that 32 threads read and write whole 32-byte sectors.
const TILE: [usize; 2] = [8, 16];

/// The same code, with its outputs numbered from `first`.
pub fn with_outputs_from(fused: &Fused, first: usize) -> Fused {
    let mut fused = fused.clone();
    fused.stores.iter_mut().for_each(|store| store.access.operand += first);
    fused
}

/// A kernel whose operands span too many buffers is halved until each part's do not.
pub fn plan(plan: &mut Plan, fused: &Fused) -> Planned {
    let whole = |plan: &mut Plan| {
        if fused.reduced.contains(&true) { reduce::plan(plan, fused, None) } else { plan_map(plan, fused) }
    };
    plan.or_in_parts(whole, |plan| plan_halves(plan, fused))
}

fn plan_halves(plan: &mut Plan, fused: &Fused) -> Planned {
    let reach = |axis: usize| accesses(fused).map(|access| access.layout.strides[axis].unsigned_abs()).max();
    let axes = (0..fused.shape.len()).filter(|&axis| !fused.reduced[axis] && fused.shape[axis] > 1);
    // The most operands that a kernel has can all be packed from parts of this size, so smaller ones cannot help.
    let is_large = fused.element_count() > plan.limits.buffer_words() / 256;
    let axis = axes.max_by_key(|&axis| reach(axis)).filter(|_| is_large).ok_or(Refusal::TooManyBuffers)?;
    let (size, half) = (fused.shape[axis], fused.shape[axis].next_power_of_two() / 2);
    [(0, half), (half, size - half)].into_iter().try_for_each(|(start, len)| {
        let part = reshape(fused, |layout| {
            let offset = layout.offset.wrapping_add_signed(start as isize * layout.strides[axis]);
            let mut part = Layout { offset, ..layout.clone() };
            part.shape[axis] = len;
            part
        });
        self::plan(plan, &Fused { reduced: fused.reduced.clone(), ..part })
    })
}

fn plan_map(plan: &mut Plan, fused: &Fused) -> Planned {
    let count = fused.element_count();
    let (fused, width) = match as_dense(plan, fused) {
        Some(dense) => (dense, vector_width(fused, 4)),
        None if plan.is_general(count) => (with_general_rank(fused), 1),
        None => {
            let tiled = tiled(fused);
            let width = vector_width(&tiled, tiled.shape[tiled.shape.len() - 1]);
            (tiled, width)
        }
    };
    plan.for_each(count.div_ceil(width), |frame, index| run(frame, &fused, index * width, width, None))
}

/// Runs code without reductions at `width` neighbours from its `flat`th index.
pub fn run<'a>(frame: &'a Frame<'a>, fused: &Fused, flat: Value<'a>, width: usize, product: Option<Lanes<'a>>) {
    let rank = fused.shape.len();
    let mut evaluator = Evaluator::new(frame, fused, width, rank - 1);
    evaluator.locate(0..rank, flat);
    for (register, (instruction, _)) in fused.instructions.iter().enumerate() {
        if let (Instruction::Product, Some(product)) = (instruction, &product) {
            evaluator.define(register, product.clone());
        }
    }
    // Loads come before stores, which a compiler must assume may overlap them.
    evaluator.evaluate(fused.stores.iter().map(|store| store.value), |_| true);
    fused.stores.iter().for_each(|store| evaluator.store(store));
}

/// How many neighbours a thread takes along an axis of this size.
pub fn vector_width(fused: &Fused, size: usize) -> usize {
    let is_long = |(instruction, lane): &&(Instruction, Lane)| match *instruction {
        Instruction::Unary(op, _) => Op::Unary(op, *lane).is_long(),
        Instruction::Binary(op, ..) => Op::Binary(op, *lane).is_long(),
        _ => false,
    };
    let length = fused.instructions.len() + fused.instructions.iter().filter(is_long).count() * (LONG_INSTRUCTION - 1);
    if size.is_multiple_of(4) && length <= MAX_VECTOR_INSTRUCTIONS { 4 } else { 1 }
}

/// The kernel on one axis, if it reads whole operands or single elements, and writes whole outputs. Its last
/// vector may then run on into their padding.
fn as_dense(plan: &Plan, fused: &Fused) -> Option<Fused> {
    let count = fused.element_count();
    let is_whole = |access: &Access| access.layout.is_identity(plan.operands[access.operand].len);
    let is_dense = accesses(fused)
        .all(|access| access.lookups.is_empty() && (is_whole(access) || access.layout.is_uniform()))
        && fused.stores.iter().all(|store| is_whole(&store.access))
        && fused.shape.len() <= 1;
    let stride = |layout: &Layout| layout.strides.first().copied().unwrap_or((layout.offset == 0).into());
    is_dense.then(|| reshape(fused, |layout| Layout::from_axes([(count, stride(layout))], layout.offset)))
}

/// The kernel in an order that suits a transposed operand as well as the others, if it has one.
fn tiled(fused: &Fused) -> Fused {
    let last = fused.shape.len() - 1;
    let across = accesses(fused).filter(|access| access.layout.strides[last].abs() > 1).find_map(|access| {
        let unit = access.layout.strides.iter().position(|stride| stride.abs() == 1)?;
        (fused.shape[unit].is_multiple_of(TILE[0]) && fused.shape[last].is_multiple_of(TILE[1])).then_some(unit)
    });
    let Some(across) = across else { return fused.clone() };
    let mut splits: Splits = fused.shape.iter().map(|&size| smallvec![size]).collect();
    for (axis, tile) in [across, last].into_iter().zip(TILE) {
        splits[axis] = smallvec![fused.shape[axis] / tile, tile];
    }
    let order = (0..=last + 1).filter(|&axis| axis != across + 1).chain([across + 1, last + 2]);
    reshape(fused, |layout| layout.split(&splits).select(order.clone()))
}

pub fn with_general_rank(fused: &Fused) -> Fused {
    reshape(fused, |layout| with_rank(layout, GENERAL_RANK))
}

/// The same map, with leading axes of size 1 until it has `rank`.
pub fn with_rank(layout: &Layout, rank: usize) -> Layout {
    Layout::from_axes((layout.rank()..rank).map(|_| (1, 0)).chain(layout.axes()), layout.offset)
}

/// The same code with `change` made to every layout, and no axis reduced.
pub fn reshape(fused: &Fused, change: impl Fn(&Layout) -> Layout) -> Fused {
    let shape = change(&Layout::uniform(&fused.shape, 0)).shape;
    let mut fused = Fused { reduced: vec![false; shape.len()], shape, ..fused.clone() };
    fused.layouts_mut().into_iter().for_each(|layout| *layout = change(layout));
    fused
}

/// Its loads, then its stores.
pub fn accesses(fused: &Fused) -> impl Iterator<Item = &Access> {
    fused.loads().chain(fused.stores.iter().map(|store| &store.access))
}

pub fn access(operand: usize, layout: Layout) -> Access {
    Access { operand, layout, lookups: Vec::new() }
}
