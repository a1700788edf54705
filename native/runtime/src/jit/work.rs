//! How much arithmetic and memory traffic a launch stands for, so that a time can be given as a rate.

use excubecl_ir::{Access, Attention, Body, Fused, Kernel, Layout, Routine, Type};

/// Two for each multiply-add of a product or of attention, as if no key were masked. 0 for any other kernel.
pub fn flops(kernel: &Kernel) -> usize {
    let of_attention = |attention: &Attention| {
        let [queries, keys, depth, width] = attention.sizes();
        product(attention.batch().iter().copied().chain([2, queries, keys, depth + width]))
    };
    match &kernel.body {
        Body::Product(product) | Body::QuantizedProduct(product, _) => product.lhs.len().saturating_mul(2),
        Body::Attention(attention) => of_attention(attention),
        Body::BiasedAttention(attention) => of_attention(&attention.upgraded()),
        Body::Fused(_) | Body::Routine(_) => 0,
    }
}

/// The bytes that it reads and writes, each once. A lookup in a large table counts only what it takes.
pub fn bytes(kernel: &Kernel) -> usize {
    let lens = |types: &[Type]| types.iter().map(|ty| ty.len).collect::<Vec<_>>();
    let of_attention = |attention: &Attention| attention.layouts().map(Layout::distinct_len).collect();
    let (mut read, mut written) = (lens(&kernel.inputs), lens(&kernel.outputs));
    if let Some(fused) = kernel.fused() {
        (read, written) = accessed(kernel, fused);
    }
    match &kernel.body {
        Body::Product(product) => [read[0], read[1]] = [product.lhs.distinct_len(), product.rhs.distinct_len()],
        Body::QuantizedProduct(product, _) => [read[0], read[1]] = [product.lhs.distinct_len(), usize::MAX],
        Body::Attention(attention) => read = of_attention(attention),
        Body::BiasedAttention(attention) => read = of_attention(&attention.upgraded()),
        Body::Routine(Routine::Scatter(scatter)) => written[0] = scatter.count.saturating_mul(scatter.slice.len()),
        Body::Fused(_) | Body::Routine(_) => {}
    }
    let operands = kernel.inputs.iter().zip(read).chain(kernel.outputs.iter().zip(written));
    operands.map(|(ty, len)| Type::new(ty.dtype, len.min(ty.len)).size()).fold(0, usize::saturating_add)
}

/// How many elements the code takes from each input, and gives to each output.
fn accessed(kernel: &Kernel, fused: &Fused) -> (Vec<usize>, Vec<usize>) {
    let (mut read, mut written) = (vec![0usize; kernel.inputs.len()], vec![0usize; kernel.outputs.len()]);
    let add = |count: &mut usize, more| *count = count.saturating_add(more);
    for access in fused.loads() {
        add(&mut read[access.operand], elements(access));
        access.lookups.iter().for_each(|lookup| add(&mut read[lookup.input], lookup.layout.distinct_len()));
    }
    fused.stores.iter().for_each(|store| add(&mut written[store.access.operand], elements(&store.access)));
    (read, written)
}

fn elements(access: &Access) -> usize {
    let moves = |&axis: &usize| access.layouts().any(|layout| layout.strides[axis] != 0);
    product((0..access.layout.rank()).filter(moves).map(|axis| access.layout.shape[axis]))
}

fn product(factors: impl Iterator<Item = usize>) -> usize {
    factors.fold(1, usize::saturating_mul)
}
