//! Losses of class scores, which are `[batch, classes, others...]`.

use pleach_graph::{DType, ReduceOp, Value};

use super::Expansion::{Many, One};
use super::reduction::reduce;
use super::{Output, Outputs, Table, scalar};
use crate::Node;

pub const OPERATORS: Table = &[
    ("NegativeLogLikelihoodLoss", One(|node| likelihood_loss(node, node.input(0)?.widened()))),
    ("SoftmaxCrossEntropyLoss", Many(cross_entropy)),
];

fn cross_entropy<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let scores = node.input(0)?;
    let logarithms = scores.widened().log_softmax(1);
    Ok(vec![likelihood_loss(node, logarithms)?, logarithms.cast(scores.dtype())])
}

fn likelihood_loss<'g>(node: &Node<'_, 'g>, logarithms: Value<'g>) -> Output<'g> {
    let (mut labels, one) = (node.input(1)?, logarithms.scalar_like(1));
    let is_counted = node.int("ignore_index").map(|ignored| labels.not_equal(ignored));
    let counted = |x: Value<'g>| is_counted.map_or(x, |is_counted| is_counted.select(x, 0));
    labels = counted(labels);
    let weights = node.optional_input(2).map_or(one, |table| table.gather(0, labels).widened());
    let losses = counted(-picked(logarithms, labels.unsqueeze(1)).squeeze(1) * weights);
    let total = |x: Value<'g>| scalar(reduce(x, ReduceOp::Sum, &Vec::from_iter(0..x.rank())));
    let loss = match node.string("reduction").unwrap_or("mean") {
        "none" => losses,
        "sum" => total(losses),
        "mean" => total(losses) / total(counted(weights).broadcast(labels.shape())),
        other => return Err(format!("the reduction {other:?} is not supported")),
    };
    Ok(loss.cast(node.input(0)?.dtype()))
}

/// As a sum it fuses with the softmax, and so does its gradient. A gather would have both stored.
fn picked<'g>(logarithms: Value<'g>, labels: Value<'g>) -> Value<'g> {
    let classes = logarithms.graph().iota(logarithms.dim(1)).cast(DType::I32);
    let column = (2..logarithms.rank()).fold(classes, |column, _| column.unsqueeze(-1));
    // Gathered, since a negative label counts from the end.
    let is_label = column.equal(classes.gather(0, labels));
    is_label.select(logarithms, 0).sum(1)
}
