//! Reads the term that the Elixir tracer makes: `{input_types, nodes, results}`, and then, if any input is quantised,
//! a list of `{number, matrix}`.
//!
//! The term is flat, so decoding needs little stack however deep the graph is.

use excubecl_frontend::trace::{QuantizedTuple, Trace, TraceNode, TraceOp, quantized, tensor_types};
use rustler::serde::from_term;
use rustler::{Atom, ListIterator, Term};

use crate::error::{Error, Result};

pub fn decode(term: Term) -> Result<Trace> {
    let plain = |(inputs, nodes, results)| (inputs, nodes, results, Term::list_new_empty(term.get_env()));
    let (inputs, nodes, results, matrices): (Term, ListIterator, Term, Term) = (term.decode().map(plain))
        .or_else(|_| term.decode())
        .map_err(|_| Error::invalid("expected a trace to be {input_types, nodes, results}"))?;
    let matrices: Vec<(usize, QuantizedTuple)> = part(matrices, "a quantised input")?;
    let node = |(index, node)| {
        part::<TraceNode>(node, format_args!("node {index}")).map_err(|malformed| unknown_op(node).unwrap_or(malformed))
    };
    Ok(Trace {
        inputs: tensor_types(part(inputs, "an input type")?),
        nodes: nodes.enumerate().map(node).collect::<Result<_>>()?,
        results: part(results, "a result")?,
        quantized: matrices.into_iter().map(|(input, matrix)| (input, quantized(matrix))).collect(),
    })
}

/// Elixir passes on the name of any elementwise op, for the IR's table to accept or not.
fn unknown_op(node: Term) -> Option<Error> {
    let (op, _operands, _types): (Term, Term, Term) = node.decode().ok()?;
    let (_kind, name): (Atom, Atom) = op.decode().ok().filter(|_| from_term::<TraceOp>(op).is_err())?;
    Some(Error::invalid(format!("there is no operation {name:?}, which may be from a newer Nx than ExCubecl supports")))
}

fn part<'a, T: serde::Deserialize<'a>>(term: Term<'a>, what: impl std::fmt::Display) -> Result<T> {
    from_term(term).map_err(|cause| {
        Error::invalid(format!("{what} of the trace is malformed, or has a negative or overflowing size: {cause}"))
    })
}
