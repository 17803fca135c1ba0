//! Linear models.

use pleach_graph::{DType, Dim};

use super::scores::{classified, classified_in_two, labels, regressed, transform};
use super::{floats, samples};
use crate::Node;
use crate::operators::Expansion::{Many, One};
use crate::operators::products::matmul;
use crate::operators::{Output, Outputs, Table, share};

pub const OPERATORS: Table = &[
    ("ai.onnx.ml.LinearClassifier", Many(classifier)),
    ("ai.onnx.ml.LinearRegressor", One(regressor)),
];

/// `count` scores for each sample.
fn linear<'g>(node: &Node<'_, 'g>, count: &Dim) -> Output<'g> {
    let weights = floats(node, "coefficients").ok_or("it has no coefficients")?;
    let weights = weights.reshape([count, &share(&weights.dim(0), count)?]).transpose(0, 1);
    let scores = matmul(node, samples(node)?.cast(DType::F32), weights);
    Ok(floats(node, "intercepts").map_or(scores, |intercepts| scores + intercepts))
}

fn regressor<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    regressed(linear(node, &node.int("targets").unwrap_or(1).into())?, transform(node))
}

fn classifier<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let labels = labels(node, "classlabels_ints")?;
    let count = floats(node, "intercepts").unwrap_or(labels).dim(0);
    let scores = linear(node, &count)?;
    if count == Dim::ONE && labels.dim(0) == 2.into() {
        return classified_in_two(node, [1.0 - scores, scores], 0.0, labels);
    }
    classified(node, scores, labels)
}
