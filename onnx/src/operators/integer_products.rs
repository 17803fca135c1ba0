//! Products of 8-bit integers, summed exactly in `i32`, and the operators that scale those sums.

use pleach_graph::{DType, Dim, Value};

use super::Expansion::One;
use super::convolution::{channels_moved, conv};
use super::products::matmul;
use super::quantization::{by_range, zero_point};
use super::{Output, Table, along, scalar};
use crate::Node;

pub const OPERATORS: Table = &[
    ("MatMulInteger", One(|node| product(node, factor(node, 0, 2)?, factor(node, 1, 3)?))),
    ("ConvInteger", One(|node| convolution(node, factor(node, 0, 2)?, factor(node, 1, 3)?, None))),
    ("QLinearMatMul", One(linear_matmul)),
    ("QLinearConv", One(linear_conv)),
    ("com.microsoft.QLinearConv", One(linear_conv)),
    ("com.microsoft.QGemm", One(gemm)),
    ("com.microsoft.MatMulIntegerToFloat", One(matmul_to_float)),
    ("com.microsoft.DynamicQuantizeMatMul", One(dynamic_matmul)),
];

/// Codes, and their zero point.
pub type Factor<'g> = (Value<'g>, Option<Value<'g>>);

/// The factor whose codes and zero point are the inputs at these positions.
pub fn factor<'g>(node: &Node<'_, 'g>, codes: usize, zero: usize) -> Result<Factor<'g>, String> {
    let x = node.input(codes)?;
    require!(x.dtype().is_byte(), "{} are not 8-bit integers", x.ty());
    require!(
        node.optional_input(zero).is_none_or(|zero| zero.dtype() == x.dtype()),
        "the zero point of {} is of another type",
        x.ty()
    );
    Ok((x, zero_point(node, zero)))
}

/// A scale or a zero point for `rank` axes. If it is a vector, it lies along `axis`.
fn placed(parameter: Value, axis: i64, rank: usize) -> Output {
    Ok(match parameter.rank() {
        _ if parameter.shape().elements() == Dim::ONE => scalar(parameter),
        1 => along(parameter, super::axis(axis, rank)?, rank),
        _ => parameter,
    })
}

fn centred((codes, zero): Factor, axis: i64) -> Output {
    let x = codes.cast(DType::I32);
    zero.map_or(Ok(x), |zero| Ok(x - placed(zero, axis, x.rank())?.cast(DType::I32)))
}

pub fn product<'g>(node: &Node<'_, 'g>, a: Factor<'g>, b: Factor<'g>) -> Output<'g> {
    Ok(matmul(node, centred(a, -2)?, centred(b, -1)?))
}

fn convolution<'g>(
    node: &Node<'_, 'g>,
    x: Factor<'g>,
    weights: Factor<'g>,
    bias: Option<Value<'g>>,
) -> Output<'g> {
    conv(node, centred(x, 1)?, centred(weights, 0)?, bias)
}

/// The input at `position` as a scale for the `axis` of `sums`.
fn scale<'g>(node: &Node<'_, 'g>, position: usize, sums: Value<'g>, axis: i64) -> Output<'g> {
    placed(node.input(position)?.cast(DType::F32), axis, sums.rank())
}

/// The `sums`, whose unit is `step`, as codes with the scale at `position` and the zero point after it.
fn requantized<'g>(
    node: &Node<'_, 'g>,
    sums: Value<'g>,
    step: Value<'g>,
    position: usize,
) -> Output<'g> {
    let steps = sums.cast(DType::F32) * (step / scale(node, position, sums, -2)?);
    let zero = placed(node.input(position + 1)?, -2, sums.rank())?;
    Ok((steps.round() + zero.cast(DType::F32)).cast(zero.dtype()))
}

fn linear_matmul<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let sums = product(node, factor(node, 0, 2)?, factor(node, 3, 5)?)?;
    requantized(node, sums, scale(node, 1, sums, -2)? * scale(node, 4, sums, -1)?, 6)
}

fn linear_conv<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let ((x, zero), weights) = (factor(node, 0, 2)?, factor(node, 3, 5)?);
    channels_first(node, x, |x| {
        let sums = convolution(node, (x, zero), weights, node.optional_input(8))?;
        requantized(node, sums, scale(node, 1, sums, 1)? * scale(node, 4, sums, 1)?, 6)
    })
}

/// `layer` of `x`, which has its channels last if the node says so, as the result then has.
pub fn channels_first<'g>(
    node: &Node,
    x: Value<'g>,
    layer: impl FnOnce(Value<'g>) -> Output<'g>,
) -> Output<'g> {
    if node.flag("channels_last") { channels_moved(x, layer) } else { layer(x) }
}

fn gemm<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let turned =
        |(x, zero): Factor<'g>, flag| (if node.flag(flag) { x.transpose(0, 1) } else { x }, zero);
    let (a, b) = (turned(factor(node, 0, 2)?, "transA"), turned(factor(node, 3, 5)?, "transB"));
    let sums = product(node, a, b)?;
    let sums = node.optional_input(6).map_or(sums, |bias| sums + bias);
    let step = scale(node, 1, sums, -2)? * scale(node, 4, sums, -1)?;
    let step = node.float("alpha").map_or(step, |alpha| step * alpha);
    match node.optional_input(7) {
        Some(_) => requantized(node, sums, step, 7),
        None => Ok(sums.cast(DType::F32) * step),
    }
}

fn matmul_to_float<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let sums = product(node, factor(node, 0, 4)?, factor(node, 1, 5)?)?;
    // ONNX Runtime's optimiser gives the two scales in either order, so a vector is the columns'.
    let y = sums.cast(DType::F32) * (scale(node, 2, sums, -1)? * scale(node, 3, sums, -1)?);
    Ok(node.optional_input(6).map_or(y, |bias| y + bias.widened()).cast(node.input(2)?.dtype()))
}

fn dynamic_matmul<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let [codes, step, zero] = by_range(node.input(0)?);
    let sums = product(node, (codes, Some(zero)), factor(node, 1, 3)?)?;
    let y = sums.cast(DType::F32) * (step * scale(node, 2, sums, -1)?);
    Ok(node.optional_input(4).map_or(y, |bias| y + bias))
}
