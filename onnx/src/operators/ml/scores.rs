//! From a model's raw scores, which are samples by classes or targets, to its outputs.

use std::f64::consts::{PI, SQRT_2};

use pleach_graph::{DType, Dim, Value};

use super::{ints, not_numbers};
use crate::Node;
use crate::operators::{Output, Outputs};

/// The constant of Winitzki's approximation to the inverse error function.
const WINITZKI: f64 = 0.147;

/// The node's `post_transform`, where that is a name.
pub fn transform<'a>(node: &Node<'a, '_>) -> &'a str {
    node.string("post_transform").unwrap_or("NONE")
}

/// A regression's `scores`, transformed. As in ONNX Runtime, a lone target takes only the probit.
pub fn regressed<'g>(scores: Value<'g>, transform: &str) -> Output<'g> {
    let is_lone = scores.dim(1) == Dim::ONE && transform != "PROBIT";
    transformed(scores, if is_lone { "NONE" } else { transform })
}

fn transformed<'g>(scores: Value<'g>, transform: &str) -> Output<'g> {
    Ok(match transform {
        "NONE" => scores,
        "LOGISTIC" => scores.sigmoid(),
        "SOFTMAX" => scores.softmax(-1),
        "SOFTMAX_ZERO" => scores.abs().greater(1e-7).select(scores, f64::NEG_INFINITY).softmax(-1),
        "PROBIT" => probit(scores),
        other => return Err(format!("the post_transform {other:?} is not supported")),
    })
}

/// The quantile of the normal distribution, approximated as in ONNX's reference and ONNX Runtime.
fn probit(p: Value) -> Value {
    let logarithm = (4.0 * p * (1.0 - p)).log();
    let middle = 2.0 / (PI * WINITZKI) + 0.5 * logarithm;
    let magnitude =
        SQRT_2 * ((middle * middle - logarithm / WINITZKI).sqrt() - middle).abs().sqrt();
    p.less(0.5).select(-magnitude, magnitude)
}

/// The labels that the attribute `name` gives the classes.
pub fn labels<'g>(node: &Node<'_, 'g>, name: &str) -> Output<'g> {
    ints(node, name).ok_or_else(|| not_numbers("class labels"))
}

/// Each sample's label and transformed scores.
pub fn classified<'g>(node: &Node, scores: Value<'g>, labels: Value<'g>) -> Outputs<'g> {
    let winners = labels.gather(0, scores.argmax(1).squeeze(1));
    Ok(vec![winners, transformed(scores, transform(node))?.cast(DType::F32)])
}

/// Like [`classified`], for two classes with one `score`, which favours the second from `threshold`
/// on. The first class's score is `opposite`, unless the logistic function makes probabilities.
pub fn classified_in_two<'g>(
    node: &Node,
    [opposite, score]: [Value<'g>; 2],
    threshold: f64,
    labels: Value<'g>,
) -> Outputs<'g> {
    let both = |first: Value<'g>| score.graph().concat(&[first, score], 1);
    let scores = match transform(node) {
        "LOGISTIC" => both(-score).sigmoid(),
        "PROBIT" => probit(both(opposite)),
        _ => both(opposite),
    };
    let winners = labels.gather(0, score.greater(threshold).cast(DType::I64).squeeze(1));
    Ok(vec![winners, scores.cast(DType::F32)])
}
