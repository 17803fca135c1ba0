//! Operators that draw random numbers. A node's key is its seed, if it has one.

use pleach_graph::{DType, Random, Shape, Value};

use super::Expansion::{Many, One};
use super::{Output, Outputs, Table, scalar};
use crate::{Node, proto};

pub const OPERATORS: Table = &[
    ("RandomUniform", One(uniform)),
    ("RandomUniformLike", One(uniform)),
    ("RandomNormal", One(normal)),
    ("RandomNormalLike", One(normal)),
    ("Bernoulli", One(bernoulli)),
    ("Multinomial", One(multinomial)),
    ("Dropout", Many(dropout)),
];

/// Whether `node` may draw, by itself, in a body or in a function.
pub fn may_draw(node: &proto::Node) -> bool {
    OPERATORS.iter().any(|(name, _)| *name == node.operator)
        || !proto::domain(&node.domain).is_empty()
        || node.subgraphs().any(|body| body.nodes.iter().any(may_draw))
}

/// The source of a node whose seed is a float. A whole one is the key as it is.
fn seeded<'g>(node: &Node<'_, 'g>) -> Random<'g> {
    let key = |seed: f64| if seed == f64::from(seed as u32) { seed as u64 } else { seed.to_bits() };
    node.known.draws.source(node.graph(), node.float("seed").map(key))
}

/// The dtype and shape that are asked for, by attributes or by example.
fn wanted(node: &Node) -> Result<(DType, Shape), String> {
    let (dtype, shape) = match node.optional_input(0) {
        Some(like) => (like.dtype(), like.shape()),
        None => (DType::F32, node.ints("shape").ok_or("it has no shape")?.into()),
    };
    Ok((node.dtype("dtype")?.unwrap_or(dtype), shape))
}

fn uniform<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (dtype, shape) = wanted(node)?;
    let (low, high) = (node.float("low").unwrap_or(0.0), node.float("high").unwrap_or(1.0));
    Ok((seeded(node).uniform(dtype, shape).widened() * (high - low) + low).cast(dtype))
}

fn normal<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (dtype, shape) = wanted(node)?;
    let (mean, scale) = (node.float("mean").unwrap_or(0.0), node.float("scale").unwrap_or(1.0));
    Ok((seeded(node).normal(dtype, shape).widened() * scale + mean).cast(dtype))
}

fn bernoulli<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let ((dtype, shape), chance) = (wanted(node)?, node.input(0)?.widened());
    Ok(seeded(node).uniform(chance.dtype(), shape).less(chance).cast(dtype))
}

fn multinomial<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (logits, samples) = (node.input(0)?, node.int("sample_size").unwrap_or(1));
    require!(logits.rank() == 2, "{} is not a batch of logits", logits.ty());
    let repeated = logits.unsqueeze(1).broadcast([logits.dim(0), samples.into(), logits.dim(1)]);
    let classes = seeded(node).categorical(repeated, -1).squeeze(-1);
    Ok(classes.cast(node.dtype("dtype")?.unwrap_or(DType::I32)))
}

fn dropout<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let x = node.input(0)?;
    let may_train =
        |mode: &Value<'g>| node.known.single(*mode).is_none_or(|mode| mode.known() != Some(0));
    let Some(trains) = node.optional_input(2).filter(may_train) else {
        let kept = x.scalar_like(1).cast(if node.opset < 10 { x.dtype() } else { DType::Bool });
        return Ok(vec![x, kept.broadcast(x.shape())]);
    };
    let ratio = node.optional_input(1).map_or(node.graph().scalar(DType::F32, 0.5), scalar);
    let ratio = scalar(trains).select(ratio, 0).cast(x.widened().dtype());
    let random = node.known.draws.source(node.graph(), node.int("seed").map(|seed| seed as u64));
    let kept = random.uniform(DType::F32, x.shape()).greater_equal(ratio.cast(DType::F32));
    Ok(vec![kept.select(x.widened() / (1.0 - ratio), 0).cast(x.dtype()), kept])
}
