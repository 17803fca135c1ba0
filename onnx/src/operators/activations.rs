//! Activations: as operators of their own, and by name inside another operator.

use pleach_graph::Value;

use super::Expansion::{One, Unary, Wide};
use super::{Output, Table, along, floating};
use crate::Node;

pub const OPERATORS: Table = &[
    ("Relu", Unary(|x| x.relu())),
    ("Sigmoid", Unary(|x| x.sigmoid())),
    ("Affine", One(standalone)),
    ("Celu", One(standalone)),
    ("Elu", One(standalone)),
    ("HardSigmoid", One(standalone)),
    ("HardSwish", One(standalone)),
    ("LeakyRelu", One(standalone)),
    ("Mish", One(standalone)),
    ("ParametricSoftplus", One(standalone)),
    ("ScaledTanh", One(standalone)),
    ("Selu", One(standalone)),
    ("Softplus", One(standalone)),
    ("Softsign", One(standalone)),
    ("Swish", One(standalone)),
    ("ThresholdedRelu", One(standalone)),
    ("PRelu", One(parametric_relu)),
    ("Gelu", One(|node| Ok(gelu(node)?.cast(node.input(0)?.dtype())))),
    ("GeGLU", One(|node| gated(node, gelu(node)?))),
    ("SwiGLU", One(|node| gated(node, swish(node.input(0)?.widened(), node.float("alpha"))))),
    ("Shrink", Wide(shrink)),
];

/// The activation that ONNX calls `name`, of the floats `x`. Its parameters are in the order of
/// its operator's attributes, whose defaults they have.
pub fn activated<'g>(name: &str, x: Value<'g>, [alpha, beta]: [Option<f64>; 2]) -> Output<'g> {
    let [a, b] = [alpha, beta].map(|parameter| parameter.unwrap_or(1.0));
    Ok(match name {
        "Affine" => a * x + beta.unwrap_or(0.0),
        "Celu" => x.less(0).select(a * (x / a).expm1(), x),
        "Clip" => x.clamp(alpha.unwrap_or(f64::NEG_INFINITY), beta.unwrap_or(f64::INFINITY)),
        "Elu" => x.less(0).select(a * x.expm1(), x),
        "HardSigmoid" => (alpha.unwrap_or(0.2) * x + beta.unwrap_or(0.5)).clamp(0, 1),
        "HardSwish" => x * (x / 6.0 + 0.5).clamp(0, 1),
        "LeakyRelu" => x.less(0).select(x * alpha.unwrap_or(0.01), x),
        "Mish" => x * softplus(x).tanh(),
        "ParametricSoftplus" => a * softplus(b * x),
        "Relu" => x.relu(),
        "ScaledTanh" => a * (b * x).tanh(),
        "Selu" => {
            let below = alpha.unwrap_or(1.673_263_192_176_819) * x.expm1();
            beta.unwrap_or(1.050_701_022_148_132_3) * x.less(0).select(below, x)
        }
        "Sigmoid" => x.sigmoid(),
        "Softplus" => softplus(x),
        "Softsign" => x / (1.0 + x.abs()),
        "Swish" => swish(x, alpha),
        "Tanh" => x.tanh(),
        "ThresholdedRelu" => x.greater(a).select(x, 0),
        _ => return Err(format!("the activation {name:?} is not supported")),
    })
}

fn standalone<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    let parameters = [node.float("alpha"), node.float("beta").or(node.float("gamma"))];
    Ok(activated(&node.proto.operator, floating(x), parameters)?.cast(x.dtype()))
}

/// Before opset 7, a vector of slopes lies along the channels.
fn parametric_relu<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let [x, slope] = match [node.input(0)?, node.input(1)?] {
        [x, slope] if node.opset < 7 && slope.rank() == 1 => [x, along(slope, 1, x.rank())],
        _ => node.broadcast_inputs()?,
    };
    Ok(x.less(0).select(x * slope, x))
}

fn gelu<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    match node.string("approximate").unwrap_or("none") {
        "none" => Ok(x.widened().gelu()),
        "tanh" => Ok(x.widened().gelu_tanh()),
        other => Err(format!("the approximation {other:?} is not supported")),
    }
}

pub fn swish(x: Value, alpha: Option<f64>) -> Value {
    match alpha {
        None | Some(1.0) => x.silu(),
        Some(alpha) => x * (alpha * x).sigmoid(),
    }
}

fn gated<'g>(node: &Node<'_, 'g>, gate: Value<'g>) -> Output<'g> {
    let x = node.input(1)?;
    Ok((gate * x.widened()).cast(x.dtype()))
}

pub fn softplus(x: Value) -> Value {
    x.relu() + (-x.abs()).exp().log1p()
}

fn shrink<'g>(x: Value<'g>, node: &Node<'_, 'g>) -> Value<'g> {
    let (bias, limit) = (node.float("bias").unwrap_or(0.0), node.float("lambd").unwrap_or(0.5));
    x.less(-limit).select(x + bias, x.greater(limit).select(x - bias, 0))
}
