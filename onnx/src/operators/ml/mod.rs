//! Classical machine learning, in `ai.onnx.ml`. A model's input is a matrix of samples by features.

pub mod ensembles;
pub mod features;
mod forest;
pub mod linear;
mod scores;

use pleach_graph::{Dim, Value};

use crate::Node;

/// The first input as samples by features. A vector is one sample.
fn samples<'g>(node: &Node<'_, 'g>) -> Result<Value<'g>, String> {
    let x = node.input(0)?;
    require!(matches!(x.rank(), 1 | 2), "{} is not a matrix of samples", x.shape());
    Ok(if x.rank() == 1 { x.reshape([Dim::ONE, x.dim(0)]) } else { x })
}

/// An attribute that lists floats, as a constant. An empty one counts as absent.
fn floats<'g>(node: &Node<'_, 'g>, name: &str) -> Option<Value<'g>> {
    node.floats(name)
        .filter(|list| !list.is_empty())
        .map(|list| node.graph().constant(list.to_vec()))
}

/// Like [`floats`], for integers.
fn ints<'g>(node: &Node<'_, 'g>, name: &str) -> Option<Value<'g>> {
    node.ints(name).filter(|list| !list.is_empty()).map(|list| node.graph().constant(list.to_vec()))
}

/// The problem with a node that lists no integers as its `what`.
fn not_numbers(what: &str) -> String {
    format!("its {what} are not numbers, and strings are out of scope: encode them as integers")
}
