//! What a function's author calls its parts: the names of inputs, and the layer and shape of each traced op.

use excubecl_frontend::trace::{Trace, ValueId};
use excubecl_ir::{Origin, TensorType, Type};

#[derive(Clone, Debug, Default)]
pub struct Labels {
    /// What the function was lowered from, so that its nodes are the graph's origins.
    pub(super) trace: Trace,
    pub(super) inputs: Vec<String>,
    layer_names: Vec<String>,
    /// For each node of the trace, an index among those.
    layers: Vec<Option<usize>>,
}

impl Labels {
    /// Takes a name for each input, and the value that each layer gives. An op belongs to the first layer that needs it.
    pub fn new(trace: Trace, inputs: Vec<String>, layer_results: Vec<(ValueId, String)>) -> Labels {
        let producers: Vec<usize> =
            trace.nodes.iter().enumerate().flat_map(|(index, node)| node.results.iter().map(move |_| index)).collect();
        let mut layers = vec![None; trace.nodes.len()];
        for (layer, (result, _)) in layer_results.iter().enumerate() {
            let mut pending = vec![*result];
            while let Some(value) = pending.pop() {
                if let Some(&node) = producers.get(value).filter(|&&node| layers[node].is_none()) {
                    layers[node] = Some(layer);
                    pending.extend(&trace.nodes[node].operands);
                }
            }
        }
        Labels { trace, inputs, layer_names: layer_results.into_iter().map(|(_, name)| name).collect(), layers }
    }

    pub(super) fn layer(&self, origin: Origin) -> Option<&str> {
        self.layers.get(origin as usize)?.map(|layer| &self.layer_names[layer][..])
    }

    /// The shape of a value that came from this op, if it has as many elements as one of the op's results.
    pub(super) fn shaped(&self, origin: Origin, ty: Type) -> Option<TensorType> {
        let results = &self.trace.nodes.get(origin as usize)?.results;
        let like = results.iter().find(|result| result.flat().len == ty.len)?;
        Some(TensorType { dtype: ty.dtype, ..like.clone() })
    }
}
