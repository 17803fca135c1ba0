//! ONNX Runtime's quantized forms of float operators, which dequantize their inputs.

use pleach_graph::{DType, Dim, Value};

use super::attention::self_attention;
use super::normalization::embedded;
use crate::Node;
use crate::operators::Expansion::{Many, One};
use crate::operators::activations::activated;
use crate::operators::convolution::averaged;
use crate::operators::integer_products::{channels_first, factor, product};
use crate::operators::quantization::zero_point;
use crate::operators::reduction::mean;
use crate::operators::{Output, Outputs, Table, scalar};

pub const OPERATORS: Table = &[
    ("com.microsoft.QLinearAdd", One(|node| binary(node, |a, b| a + b))),
    ("com.microsoft.QLinearMul", One(|node| binary(node, |a, b| a * b))),
    ("com.microsoft.QLinearSigmoid", One(|node| unary(node, |x| Ok(x.sigmoid())))),
    ("com.microsoft.QLinearLeakyRelu", One(leaky_relu)),
    ("com.microsoft.QLinearSoftmax", One(softmax)),
    ("com.microsoft.QLinearAveragePool", One(average_pool)),
    ("com.microsoft.QLinearGlobalAveragePool", One(global_average_pool)),
    ("com.microsoft.QLinearConcat", One(concat)),
    ("com.microsoft.QLinearWhere", One(select)),
    ("com.microsoft.QAttention", Many(attention)),
    ("com.microsoft.QEmbedLayerNormalization", Many(embeddings)),
];

/// The floats whose codes, scale and zero point are the inputs from `position` on.
fn floats<'g>(node: &Node<'_, 'g>, position: usize) -> Output<'g> {
    let (scale, zero) = (scalar(node.input(position + 1)?), zero_point(node, position + 2));
    Ok(node.input(position)?.dequantize(scale, zero.map(scalar)))
}

/// `y` as codes of `dtype`, by the scale at `position` and the zero point after it.
fn codes<'g>(node: &Node<'_, 'g>, y: Value<'g>, position: usize, dtype: DType) -> Output<'g> {
    let (scale, zero) = (scalar(node.input(position)?), zero_point(node, position + 1));
    Ok(y.quantize(scale, zero.map(scalar), dtype))
}

fn unary<'g>(node: &Node<'_, 'g>, layer: impl FnOnce(Value<'g>) -> Output<'g>) -> Output<'g> {
    codes(node, channels_first(node, floats(node, 0)?, layer)?, 3, node.input(0)?.dtype())
}

fn binary<'g>(node: &Node<'_, 'g>, combine: fn(Value<'g>, Value<'g>) -> Value<'g>) -> Output<'g> {
    node.sizes().align(&[node.input(0)?.shape(), node.input(3)?.shape()]);
    codes(node, combine(floats(node, 0)?, floats(node, 3)?), 6, node.input(0)?.dtype())
}

fn leaky_relu<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    unary(node, |x| activated("LeakyRelu", x, [node.float("alpha"), None]))
}

fn softmax<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    unary(node, |x| {
        let axis = node.axis(x, -1)?;
        if node.required_int("opset")? >= 13 {
            return Ok(x.softmax(axis as isize));
        }
        let shape = x.shape();
        let rows = [&shape[..axis], &shape[axis..]].map(|dims| dims.iter().product::<Dim>());
        Ok(x.reshape(rows).softmax(1).reshape(shape))
    })
}

fn average_pool<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    unary(node, |x| averaged(node, x))
}

fn global_average_pool<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    unary(node, |x| Ok(mean(x, &Vec::from_iter(2..x.rank()))))
}

fn concat<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (first, positions) = (node.input(2)?, (2..node.inputs.len()).step_by(3));
    let parts = positions.map(|position| codes(node, floats(node, position)?, 0, first.dtype()));
    let parts = parts.collect::<Result<Vec<_>, _>>()?;
    Ok(node.graph().concat(&parts, node.axis(first, 0)? as isize))
}

fn select<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let y = node.input(0)?.select(floats(node, 1)?, floats(node, 4)?);
    codes(node, y, 7, node.input(1)?.dtype())
}

fn attention<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let (x, (weights, zero)) = (factor(node, 0, 6)?, factor(node, 1, 7)?);
    let (bias, step) = (node.input(2)?, node.input(3)?.widened() * node.input(4)?.widened());
    let project = |start: &Dim, width: &Dim| {
        let own = |x: Value<'g>| match x.shape().elements() == Dim::ONE {
            true => scalar(x),
            false => x.slice(-1, start, width),
        };
        let sums = product(node, x, (weights.slice(-1, start, width), zero.map(own)));
        let sums = sums.unwrap_or_else(|problem| node.graph().fail("QAttention", problem));
        (sums.cast(DType::F32) * own(step) + own(bias).widened()).cast(bias.dtype())
    };
    let [mask, past] = [5, 8].map(|position| node.optional_input(position));
    self_attention(node, &weights.dim(-1), project, mask, past, None)
}

fn embeddings<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    embedded(node, |position, rows| {
        let (codes, scale) = (node.input(position)?, scalar(node.input(position + 6)?));
        let zero = zero_point(node, position + 11).map(scalar);
        Ok(rows.map_or(codes, |rows| codes.gather(0, rows)).dequantize(scale, zero))
    })
}
