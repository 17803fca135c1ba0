//! Products, biases and activations that were fused into one operator.

use pleach_graph::Value;

use crate::Node;
use crate::operators::Expansion::{Many, One, Wide};
use crate::operators::activations::{activated, softplus, swish};
use crate::operators::convolution::{channels_moved, conv};
use crate::operators::products::{gemm, matmul};
use crate::operators::{Output, Outputs, Table, moved, share};

pub const OPERATORS: Table = &[
    (
        "com.microsoft.BiasAdd",
        One(|node| node.broadcast_inputs().map(|[x, bias, skip]| x + bias + skip)),
    ),
    (
        "com.microsoft.BiasGelu",
        One(|node| biased(node.input(0)?, node.optional_input(1), Value::gelu)),
    ),
    ("com.microsoft.BiasSplitGelu", One(split_gelu)),
    ("com.microsoft.CDist", One(distances)),
    (
        "com.microsoft.FastGelu",
        One(|node| biased(node.input(0)?, node.optional_input(1), Value::gelu_tanh)),
    ),
    ("com.microsoft.FusedConv", One(fused_conv)),
    ("com.microsoft.FusedGemm", One(|node| with_activation(node, gemm(node)?))),
    ("com.microsoft.FusedMatMul", One(fused_matmul)),
    ("com.microsoft.FusedMatMulActivation", One(|node| with_activation(node, fused_matmul(node)?))),
    ("com.microsoft.GatedAdd", One(gated_add)),
    ("com.microsoft.Gelu", Wide(|x, _| x.gelu())),
    ("com.microsoft.GemmFastGelu", One(product_gelu)),
    ("com.microsoft.LinearAttentionGate", Many(attention_gates)),
    ("com.microsoft.NhwcConv", One(channels_last_conv)),
    ("com.microsoft.QuickGelu", Wide(|x, node| swish(x, node.float("alpha").or(Some(1.702))))),
    ("com.microsoft.ScaledSiLU", One(scaled_silu)),
    ("com.microsoft.TransposeMatMul", One(fused_matmul)),
];

fn biased<'g>(
    x: Value<'g>,
    bias: Option<Value<'g>>,
    activate: fn(Value<'g>) -> Value<'g>,
) -> Output<'g> {
    let wide = x.widened();
    Ok(activate(bias.map_or(wide, |bias| wide + bias.widened())).cast(x.dtype()))
}

fn product_gelu<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    biased(matmul(node, node.input(0)?, node.input(1)?), node.optional_input(2), Value::gelu_tanh)
}

fn split_gelu<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    let (sum, half) = (x.widened() + node.input(1)?.widened(), share(&x.dim(-1), &2.into())?);
    Ok((sum.slice(-1, 0, &half) * sum.slice(-1, &half, &half).gelu()).cast(x.dtype()))
}

fn scaled_silu<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    let scaled = match node.optional_input(1) {
        Some(scale) => x.widened() * scale.cast(x.widened().dtype()),
        None => x.widened() * node.float("alpha").unwrap_or(1.0),
    };
    Ok(scaled.cast(x.dtype()).silu())
}

fn gated_add<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, y, gate) = (node.input(0)?, node.input(1)?, node.input(2)?);
    Ok(x + y * node.optional_input(3).map_or(gate, |weights| gate.matmul(weights).sigmoid()))
}

/// The decay and the rate of a LinearAttention.
fn attention_gates<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let x = node.input(0)?;
    let decay = node.input(2)? * softplus(x.widened() + node.input(1)?);
    let rate = node.optional_input(3).map(Value::sigmoid);
    Ok([decay.cast(x.dtype())].into_iter().chain(rate).collect())
}

fn with_activation<'g>(node: &Node<'_, 'g>, x: Value<'g>) -> Output<'g> {
    let Some(name) = node.string("activation").filter(|name| !name.is_empty()) else {
        return Ok(x);
    };
    if name == "Softmax" {
        return Ok(x.softmax(node.int("activation_axis").unwrap_or(-1) as isize));
    }
    let parameters = match node.floats("activation_params") {
        Some(listed) => [0, 1].map(|at| listed.get(at).map(|&parameter| parameter.into())),
        None => [
            node.float("activation_alpha"),
            node.float("activation_beta").or(node.float("activation_gamma")),
        ],
    };
    Ok(activated(name, x.widened(), parameters)?.cast(x.dtype()))
}

fn fused_conv<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let y = conv(node, node.input(0)?, node.input(1)?, node.optional_input(2))?;
    with_activation(node, node.optional_input(3).map_or(y, |residual| y + residual))
}

fn channels_last_conv<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let weights = node.input(1)?.permute(&[0, 3, 1, 2]);
    channels_moved(node.input(0)?, |x| conv(node, x, weights, node.optional_input(2)))
}

fn fused_matmul<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let operand = |position, batch_flag, flag| {
        let mut x = node.input(position)?;
        // The rows come before the batch's axes.
        if node.flag(batch_flag) && x.rank() > 2 {
            x = moved(x, 0, x.rank() - 2);
        }
        Ok::<_, String>(if node.flag(flag) && x.rank() > 1 { x.transpose(-2, -1) } else { x })
    };
    let (a, b) = (operand(0, "transBatchA", "transA")?, operand(1, "transBatchB", "transB")?);
    let product = matmul(node, a, b);
    Ok(node.float("alpha").filter(|&alpha| alpha != 1.0).map_or(product, |alpha| product * alpha))
}

fn distances<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (a, b) = (node.input(0)?, node.input(1)?);
    let differences = a.unsqueeze(1) - b;
    let squares = (differences * differences).sum(2).squeeze(2);
    match node.string("metric").unwrap_or("sqeuclidean") {
        "sqeuclidean" => Ok(squares),
        "euclidean" => Ok(squares.sqrt()),
        other => Err(format!("the metric {other:?} is not supported")),
    }
}
