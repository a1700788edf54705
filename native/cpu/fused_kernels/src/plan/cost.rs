//! Estimates that size chunks and decide on threads. The figures are from one Zen 3 core with AVX2.

use excubecl_ir::{Access, Binary, Fused, Instruction, Lane, Type, Unary};

use super::node::{Domain, Node, Op};
use super::space::Space;
use super::survey::{is_copy, quick_op_count, rearranges_channels};
use crate::function::Function;

/// How many elements a chunk should have: enough to pay for its steps, and few enough that its slots stay in L1.
pub fn chunk_budget(fused: &Fused, inputs: &[Type], outputs: &[Type]) -> usize {
    let only_loads = fused.instructions.iter().all(|(instruction, _)| matches!(instruction, Instruction::Load(_)));
    if is_copy(fused) && inputs.iter().any(|input| input.dtype == outputs[0].dtype) {
        // A plain copy needs no slot, so it only has to stay in L2. 24 KB is 25% slower on a large transpose.
        return (64 << 10) / outputs[0].dtype.size();
    }
    let is_wide = inputs.iter().chain(outputs).any(|operand| operand.dtype == excubecl_ir::DType::F64);
    // Reductions have more steps to pay for: layer norm is 12% quicker with the larger chunk.
    let bytes = if only_loads || fused.reduced.contains(&true) { 16 << 10 } else { 8 << 10 };
    // Setting a chunk up is a tenth of a few quick ops on it.
    // Channels are copied in and out, and setting those copies up is a fifth of an alpha blend in chunks of 8 KB.
    let bytes =
        if is_quick_and_in_place(fused, inputs, outputs) || rearranges_channels(fused) { 32 << 10 } else { bytes };
    // Rows of an image are best taken whole, if they are looked up or are bytes: a chunk takes about 90 ns to set up.
    let is_bytes = inputs.iter().chain(outputs).all(|operand| operand.dtype.size() <= 2 && !operand.dtype.is_float());
    let looks_up_rows = fused.shape.len() > 1 && fused.loads().any(|access| !access.lookups.is_empty());
    let bytes = match (fused.reduced.contains(&true), is_bytes, looks_up_rows) {
        (false, true, _) => 64 << 10,
        (false, _, true) => 32 << 10,
        _ => bytes,
    };
    // A long chain pays for its steps sooner, and then even a few elements make enough chunks for the threads.
    let enough = if fused.reduced.contains(&true) {
        bytes
    } else {
        ((512 << 10) / fused.instructions.len()).max(fused.element_count() / 64)
    };
    bytes.min(enough.next_power_of_two().max(1 << 10)) / if is_wide { 8 } else { 4 }
}

/// Whether it is one short chain from its inputs to its outputs, with nothing in slots.
fn is_quick_and_in_place(fused: &Fused, inputs: &[Type], outputs: &[Type]) -> bool {
    const MAX_INSTRUCTIONS: usize = 24;
    let size = outputs[0].dtype.size();
    let is_direct = |access: &Access, of: &[Type]| {
        let is_run = access.layout.strides.last() == Some(&1) && of[access.operand].dtype.size() == size;
        let is_per_row = access.layout.strides.last() == Some(&0);
        (is_run || is_per_row) && access.lookups.iter().all(|lookup| lookup.layout.is_uniform())
    };
    size >= 4
        && fused.shape.last().is_some_and(|&len| len >= 80)
        && fused.instructions.len() <= MAX_INSTRUCTIONS
        && quick_op_count(fused).is_some()
        && fused.loads().all(|access| is_direct(access, inputs))
        && fused.stores.iter().all(|store| is_direct(&store.access, outputs))
}

/// Nanoseconds on one thread.
pub fn estimate(nodes: &[Node], space: &Space) -> u64 {
    let count = |domain| space.shape[space.axes(domain)].iter().product::<usize>() as u64;
    let (kept, elements) = (count(Domain::Kept), count(Domain::Element));
    let picoseconds = nodes.iter().map(|node| {
        let count = match (&node.op, node.domain) {
            (Op::Reduce(..), _) | (_, Domain::Element) => elements,
            (_, Domain::Kept) => kept,
            (_, Domain::Uniform) => 0,
        };
        count.saturating_mul(picoseconds_per_element(node, space)).saturating_add(3000)
    });
    picoseconds.fold(0, u64::saturating_add) / 1000
}

fn picoseconds_per_element(node: &Node, space: &Space) -> u64 {
    let for_four_bytes = match node.op {
        Op::Load(ref view) | Op::Store(ref view) if view.strides.last().is_some_and(|&stride| stride.abs() > 1) => 250,
        Op::Load(_) | Op::Store(_) | Op::Gather(_) if space.is_flat && space.split > 0 => 150,
        Op::Gather(ref view) if view.strides.iter().all(|&stride| stride == 0) => 800,
        Op::Load(_) | Op::Store(_) | Op::Gather(_) => 70,
        Op::Shifted(_) => 0,
        Op::Binary(Binary::Pow, Lane::F64) => 12_000,
        Op::Binary(Binary::Pow, _) => 3000,
        Op::Unary(op, lane) if Function::Unary(op, lane).is_approximated() => 400,
        Op::Binary(Binary::Divide, lane) | Op::Unary(Unary::Sqrt | Unary::Rsqrt, lane) if lane.is_float() => 150,
        Op::Binary(Binary::Divide | Binary::Remainder | Binary::Atan2, _) => 800,
        _ => 25,
    };
    for_four_bytes * node.size.max(2) as u64 / 4
}
