//! Quantized values: integers that stand for `(integer - zero point) * scale`.

use pleach_graph::{DType, Dim, ReduceOp, Value};

use super::Expansion::{Many, One};
use super::reduction::reduce;
use super::{Output, Outputs, Table, along, repeated, scalar};
use crate::Node;

pub const OPERATORS: Table = &[
    ("DequantizeLinear", One(dequantize)),
    ("QuantizeLinear", One(quantize)),
    ("DynamicQuantizeLinear", Many(quantize_by_range)),
];

/// A scale or a zero point, shaped to broadcast against `x`. It has one element for the whole of
/// `x`, for each index along the node's axis, or for each block along that axis.
fn spread<'g>(node: &Node<'_, 'g>, parameter: Value<'g>, x: Value<'g>) -> Output<'g> {
    if parameter.shape().elements() == Dim::ONE {
        return Ok(scalar(parameter));
    }
    let axis = node.axis(x, 1)?;
    Ok(match node.int("block_size").unwrap_or(0) {
        0 => along(parameter, axis, x.rank()),
        size => {
            repeated(parameter, axis, &size.into()).slice(axis as isize, 0, x.dim(axis as isize))
        }
    })
}

fn dequantize<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, scale) = (node.input(0)?, node.input(1)?);
    let mut steps = x.cast(DType::F32);
    if let Some(zero) = node.optional_input(2) {
        steps -= spread(node, zero, x)?.cast(DType::F32);
    }
    let y = steps * spread(node, scale, x)?.cast(DType::F32);
    Ok(y.cast(node.dtype("output_dtype")?.unwrap_or(scale.dtype())))
}

fn quantize<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, scale, zero) = (node.input(0)?, node.input(1)?, node.optional_input(2));
    let precision = node.dtype("precision")?.unwrap_or(scale.dtype());
    let ratio = x.cast(precision) / spread(node, scale, x)?.cast(precision);
    let mut steps = ratio.cast(DType::F32).round();
    if let Some(zero) = zero {
        steps += spread(node, zero, x)?.cast(DType::F32);
    }
    Ok(steps.cast(zero.map(Value::dtype).or(node.dtype("output_dtype")?).unwrap_or(DType::U8)))
}

fn quantize_by_range<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let x = node.input(0)?;
    let extreme = |op| scalar(reduce(x, op, &Vec::from_iter(0..x.rank())));
    let (least, greatest) = (extreme(ReduceOp::Min).minimum(0), extreme(ReduceOp::Max).maximum(0));
    let scale = greatest.not_equal(least).select((greatest - least) / 255, 1);
    let zero = (-least / scale).clamp(0, 255).round();
    Ok(vec![((x / scale).round() + zero).cast(DType::U8), scale, zero.cast(DType::U8)])
}
