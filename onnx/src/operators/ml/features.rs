//! Operators that scale, fill in, encode or pick features.

use pleach_graph::{DType, Dim, Value};

use super::{floats, ints, not_numbers};
use crate::Node;
use crate::operators::Expansion::{One, Unary};
use crate::operators::{Output, Table, along, floating};

pub const OPERATORS: Table = &[
    ("ai.onnx.ml.ArrayFeatureExtractor", One(extract)),
    ("ai.onnx.ml.Binarizer", One(binarize)),
    ("ai.onnx.ml.FeatureVectorizer", One(vectorize)),
    ("ai.onnx.ml.Imputer", One(impute)),
    ("ai.onnx.ml.LabelEncoder", One(encode)),
    ("ai.onnx.ml.Normalizer", One(normalize)),
    ("ai.onnx.ml.OneHotEncoder", One(one_hot)),
    ("ai.onnx.ml.Scaler", One(scale)),
    // The maps are given as their values: a row for each sample, and a column for each class.
    ("ai.onnx.ml.ZipMap", Unary(|x| x)),
];

fn extract<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, columns) = (node.input(0)?, node.input(1)?);
    let x = if x.rank() == 1 { x.unsqueeze(0) } else { x };
    Ok(x.gather(-1, columns.flattened()))
}

fn binarize<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    let real = if x.dtype().is_float() { x } else { x.cast(DType::F64) };
    Ok(real.greater(node.float("threshold").unwrap_or(0.0)).cast(x.dtype()))
}

/// Each input is cut or padded to the width that is stated for it.
fn vectorize<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (inputs, widths) = (node.inputs(), node.ints("inputdimensions").unwrap_or_default());
    require!(inputs.len() == widths.len(), "{widths:?} are not widths of {} inputs", inputs.len());
    let fitted = |(x, &width): (Value<'g>, &i64)| {
        let x = if x.rank() < 2 { x.unsqueeze(0) } else { x }.cast(DType::F32);
        let given: Dim = x.shape().iter().skip(1).product();
        x.reshape([&x.dim(0), &given])
            .pad(1, 0, (Dim::from(width) - given).at_least(0), 0)
            .slice(1, 0, width)
    };
    let parts = Vec::from_iter(inputs.into_iter().zip(widths).map(fitted));
    parts.iter().for_each(|part| node.sizes().equate(&parts[0].dim(0), &part.dim(0)));
    Ok(node.graph().concat(&parts, 1))
}

/// Where `a` equals `b`, or both are NaN.
fn matches<'g>(a: Value<'g>, b: Value<'g>) -> Value<'g> {
    a.equal(b) | (a.not_equal(a) & b.not_equal(b))
}

fn impute<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    let (missing, values) = if x.dtype().is_float() {
        let missing = node.float("replaced_value_float").unwrap_or(0.0);
        (x.scalar_like(missing), floats(node, "imputed_value_floats"))
    } else {
        let missing = node.int("replaced_value_int64").unwrap_or(0);
        (x.scalar_like(missing), ints(node, "imputed_value_int64s"))
    };
    let values = values.ok_or_else(|| format!("it has no values to impute in {}", x.ty()))?;
    Ok(matches(x, missing).select(per_feature(node, values, x), x))
}

/// `parameters`, of which there is one for each feature of `x`, or one for all.
fn per_feature<'g>(node: &Node, parameters: Value<'g>, x: Value<'g>) -> Value<'g> {
    node.sizes().align(&[parameters.shape(), x.shape()]);
    parameters.cast(x.dtype())
}

fn scale<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = floating(node.input(0)?);
    let parameter = |name| floats(node, name).map(|list| per_feature(node, list, x));
    let centred = parameter("offset").map_or(x, |offset| x - offset);
    Ok(parameter("scale").map_or(centred, |scale| centred * scale).cast(DType::F32))
}

fn normalize<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?.cast(DType::F32);
    let norm = match node.string("norm").unwrap_or("MAX") {
        "MAX" => x.max(-1),
        "L1" => x.abs().sum(-1),
        "L2" => (x * x).sum(-1).sqrt(),
        other => return Err(format!("the norm {other:?} is not supported")),
    };
    Ok(norm.equal(0).select(x, x / norm))
}

/// The position of the last of `keys` that each element of `x` matches, or else -1.
fn position_among<'g>(x: Value<'g>, keys: Value<'g>) -> Value<'g> {
    let places = x.graph().iota(keys.dim(0));
    matches(x.unsqueeze(-1), keys).select(places, -1).max(-1).squeeze(-1)
}

fn encode<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (graph, x) = (node.graph(), node.input(0)?);
    let list = |name: &str| {
        (node.tensor(&format!("{name}_tensor")).map(|tensor| graph.constant(tensor)))
            .or_else(|| ints(node, &format!("{name}_int64s")))
            .or_else(|| floats(node, &format!("{name}_floats")))
            .ok_or_else(|| not_numbers(name))
    };
    let (keys, values) = (list("keys")?, list("values")?);
    require!(keys.shape() == values.shape(), "its keys and values differ in number");
    let default = match node.tensor("default_tensor") {
        Some(tensor) => graph.constant(tensor),
        None if values.dtype().is_float() => {
            values.scalar_like(node.float("default_float").unwrap_or(-0.0))
        }
        None => values.scalar_like(node.int("default_int64").unwrap_or(-1)),
    };
    Ok(graph.concat(&[values, along(default, 0, 1)], 0).gather(0, position_among(x, keys)))
}

fn one_hot<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let categories = ints(node, "cats_int64s").ok_or_else(|| not_numbers("categories"))?;
    let mut x = node.input(0)?.cast(DType::I64);
    if node.int("zeros") == Some(0) {
        // An unknown category has a position past the end, which fails the run.
        let (found, end) = (position_among(x, categories), node.graph().size(categories.dim(0)));
        x = categories.gather(0, found.less(0).select(end, found));
    }
    Ok(x.unsqueeze(-1).equal(categories).cast(DType::F32))
}
