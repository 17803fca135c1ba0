//! Products in which each token picks its own weights, as in a mixture of experts.

use pleach_graph::{DType, Dim, Value};

use super::Expansion::One;
use super::activations::swish;
use super::{Output, Table, dims, refuse, share};
use crate::Node;

pub const OPERATORS: Table = &[
    ("GroupedMatMul", One(grouped_matmul)),
    ("com.microsoft.MoE", One(float_mixture)),
    ("com.microsoft.QMoE", One(quantized_mixture)),
];

/// One layer of every expert.
struct Layer<'g> {
    /// `[experts, outputs, inputs]`.
    weights: Value<'g>,
    /// `[experts, outputs]`.
    bias: Option<Value<'g>>,
}

impl<'g> Layer<'g> {
    /// `x`, which is `[tokens, 1 or picks, inputs]`, through each expert that its token `picks`.
    fn apply(&self, x: Value<'g>, picks: Value<'g>) -> Value<'g> {
        let y = x.unsqueeze(2).matmul(self.weights.gather(0, picks).transpose(2, 3)).squeeze(2);
        self.bias.map_or(y, |bias| y + bias.gather(0, picks))
    }
}

fn grouped_matmul<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, weights, picks) = (node.input(0)?, node.input(1)?, node.input(2)?);
    let ([tokens, _], [picking, _]) = (dims(x)?, dims(picks)?);
    node.sizes().equate(&tokens, &picking);
    let weights = if node.flag("transB") { weights } else { weights.transpose(1, 2) };
    Ok(Layer { weights, bias: node.optional_input(3) }.apply(x.unsqueeze(1), picks))
}

fn float_mixture<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let layer =
        |at| Ok::<_, String>(Layer { weights: node.input(at)?, bias: node.optional_input(at + 1) });
    mixture(
        node,
        [layer(2)?, layer(4)?],
        node.optional_input(6).map(|_| layer(6)).transpose()?,
        None,
    )
}

/// The weights are unsigned codes, with a scale for each row or for each block of one.
fn quantized_mixture<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let format = node.string("quant_type").unwrap_or("int");
    require!(format == "int", "the quant_type {format:?} is not supported");
    require!(
        node.int("weights_prepacked") != Some(1),
        "its weights are packed for one kind of GPU"
    );
    let layer = |index: usize| {
        let own = node.int(&format!("fc{}_expert_weight_bits", index + 1));
        let bits = own.or(node.int("expert_weight_bits")).unwrap_or(4);
        require!([2, 4, 8].contains(&bits), "weights of {bits} bits are not supported");
        let (at, unpacked) =
            (2 + 3 * index, |bytes: Value<'g>| bytes.unpack_bits(bits as usize, 1));
        let scales = node.input(at + 1)?;
        let zeros = match node.optional_input(11 + index) {
            Some(bytes) => unpacked(bytes).slice(-1, 0, scales.dim(-1)),
            None => node.graph().scalar(DType::U8, 1_i64 << (bits - 1)).broadcast(scales.shape()),
        };
        let [scales, zeros] =
            [scales, zeros].map(|x| if x.rank() == 2 { x.unsqueeze(2) } else { x });
        let weights = unpacked(node.input(at)?).dequantize(scales, Some(zeros));
        Ok(Layer {
            weights: weights.cast(node.input(0)?.dtype()),
            bias: node.optional_input(at + 2),
        })
    };
    let third = node.optional_input(8).map(|_| layer(2)).transpose()?;
    mixture(node, [layer(0)?, layer(1)?], third, node.optional_input(14))
}

/// Each token through the experts that score highest for it, weighted by the softmax of those
/// scores or else by `shares`. The result of a `third` layer multiplies that of the first.
fn mixture<'g>(
    node: &Node<'_, 'g>,
    [first, second]: [Layer<'g>; 2],
    third: Option<Layer<'g>>,
    shares: Option<Value<'g>>,
) -> Output<'g> {
    refuse(node, &["use_sparse_mixer", "swiglu_limit_after_activation"])?;
    let (input, scores) = (node.input(0)?, node.input(1)?.widened());
    let (_, picks) = scores.top_k(1, node.int("k").unwrap_or(1));
    let mut shares = shares.map_or_else(|| scores.softmax(1), Value::widened).take_along(1, picks);
    if node.flag("normalize_routing_weights") {
        shares /= shares.sum(1);
    }
    let x = input.reshape([scores.dim(0), Dim::ONE, input.dim(-1)]);
    let through = |layer: &Layer<'g>| layer.apply(x, picks).widened();
    let hidden = activated(node, through(&first), third.as_ref().map(through))?;
    let y = second.apply(hidden.cast(x.dtype()), picks).widened() * shares.unsqueeze(2);
    Ok(y.sum(1).cast(x.dtype()).reshape(input.shape()))
}

fn activated<'g>(node: &Node, x: Value<'g>, factor: Option<Value<'g>>) -> Output<'g> {
    // One layer may give both a gate and what it multiplies, in turn or one after the other.
    let halves = || {
        let half = share(&x.dim(2), &2.into())?;
        Ok::<_, String>(match (factor, node.int("swiglu_fusion")) {
            (Some(factor), _) => [x, factor],
            (None, Some(2)) => [x.slice(2, 0, &half), x.slice(2, &half, &half)],
            (None, _) => [0, 1].map(|start| x.strided_slice(2, start, &half, 2)),
        })
    };
    let y = match node.string("activation_type").unwrap_or("relu") {
        "identity" => x,
        "relu" => x.relu(),
        "relu2" => x.relu() * x.relu(),
        "gelu" => x.gelu_tanh(),
        "silu" => x.silu(),
        "geglu" => return halves().map(|[gate, factor]| gate.gelu_tanh() * factor),
        "swiglu" => {
            let ([gate, factor], limit) =
                (halves()?, node.float("swiglu_limit").unwrap_or(f64::INFINITY));
            let factor = factor.clamp(-limit, limit) + node.float("activation_beta").unwrap_or(0.0);
            return Ok(swish(gate.minimum(limit), node.float("activation_alpha")) * factor);
        }
        other => return Err(format!("the activation_type {other:?} is not supported")),
    };
    Ok(factor.map_or(y, |factor| y * factor))
}
