//! What every kind of attention shares. Heads are `[batch, heads, positions, features]`.

use pleach_graph::{Dim, Value};

use super::products::matmul;
use super::{Output, regrouped, repeated, share};
use crate::Node;

/// `[batch, positions, features]` as `count` heads.
pub fn split<'g>(x: Value<'g>, count: &Dim) -> Output<'g> {
    require!(x.rank() == 3, "{} is not a batch of sequences of features", x.shape());
    Ok(regrouped(x, 2, &[count.clone(), share(&x.dim(2), count)?]).transpose(1, 2))
}

/// The inverse of [`split`].
pub fn joined(heads: Value) -> Value {
    heads.transpose(1, 2).reshape([heads.dim(0), heads.dim(2), heads.dim(1) * heads.dim(3)])
}

/// `shared` with each head repeated for its group of the heads of `other`.
fn spread<'g>(shared: Value<'g>, other: Value<'g>) -> Output<'g> {
    Ok(repeated(shared, 1, &share(&other.dim(1), &shared.dim(1))?))
}

/// The node's `scale`, or else the usual one for the features of `query`.
pub fn scale<'g>(node: &Node, query: Value<'g>) -> Value<'g> {
    match node.float("scale").filter(|&scale| scale != 0.0) {
        Some(scale) => query.scalar_like(scale),
        None => 1.0 / query.graph().size(query.dim(-1)).cast(query.dtype()).sqrt(),
    }
}

/// The products of queries and keys, in f32 at least, times the [`scale`].
pub fn scores<'g>(node: &Node<'_, 'g>, query: Value<'g>, keys: Value<'g>) -> Output<'g> {
    let (wide, keys) = (query.widened(), spread(keys, query)?.transpose(2, 3));
    let scale = scale(node, wide);
    if wide.dtype() == query.dtype() {
        return Ok(matmul(node, query, keys) * scale);
    }
    // The product of 16-bit floats could overflow before it is scaled.
    Ok(matmul(node, (wide * scale).cast(query.dtype()), keys).widened())
}

/// `scores` brought smoothly within the node's `softcap`, if it has one.
pub fn capped<'g>(node: &Node, scores: Value<'g>) -> Value<'g> {
    match node.float("softcap") {
        Some(cap) if cap > 0.0 => (scores / cap).tanh() * cap,
        _ => scores,
    }
}

/// The sum of `values` by `weights`, for each query.
pub fn weighted<'g>(node: &Node<'_, 'g>, weights: Value<'g>, values: Value<'g>) -> Output<'g> {
    Ok(matmul(node, weights.cast(values.dtype()), spread(values, weights)?))
}
