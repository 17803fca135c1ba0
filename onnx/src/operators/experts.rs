//! Products in which each token picks its own weights, as in a mixture of experts.

use pleach_graph::Value;

use super::Expansion::One;
use super::{Output, Table, dims};
use crate::Node;

pub const OPERATORS: Table = &[("GroupedMatMul", One(grouped_matmul))];

/// `x`, which is `[tokens, 1 or picks, inputs]`, times each of the `weights` that its token `picks`.
/// The weights are `[experts, inputs, outputs]`, and the bias `[experts, outputs]`.
fn projected<'g>(
    x: Value<'g>,
    weights: Value<'g>,
    bias: Option<Value<'g>>,
    picks: Value<'g>,
) -> Value<'g> {
    let y = x.unsqueeze(2).matmul(weights.gather(0, picks)).squeeze(2);
    bias.map_or(y, |bias| y + bias.gather(0, picks))
}

fn grouped_matmul<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, weights, picks) = (node.input(0)?, node.input(1)?, node.input(2)?);
    let ([tokens, _], [picking, _]) = (dims(x)?, dims(picks)?);
    node.sizes().equate(&tokens, &picking);
    let weights = if node.flag("transB") { weights.transpose(1, 2) } else { weights };
    Ok(projected(x.unsqueeze(1), weights, node.optional_input(3), picks))
}
