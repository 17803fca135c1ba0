//! The standard attention operators. Heads are `[batch, heads, positions, features]`.

use pleach_graph::{DType, Dim, Value};

use super::Expansion::{Many, One};
use super::heads::{capped, joined, scores, split, weighted};
use super::slicing::concatenated;
use super::{Output, Outputs, Table, along};
use crate::Node;

pub const OPERATORS: Table =
    &[("Attention", Many(attention)), ("ai.onnx.preview.FlexAttention", One(flexible))];

/// The input at `position` as heads. With three axes, the attribute `count` says how many it has.
fn heads<'g>(node: &Node<'_, 'g>, position: usize, count: &str) -> Output<'g> {
    let x = node.input(position)?;
    if x.rank() == 4 { Ok(x) } else { split(x, &node.required_int(count)?.into()) }
}

fn attention<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let query = heads(node, 0, "q_num_heads")?;
    let with_past = |position, past| {
        let new = heads(node, position, "kv_num_heads")?;
        Ok::<_, String>(
            node.optional_input(past).map_or(new, |old| concatenated(node, &[old, new], 2)),
        )
    };
    let (keys, values) = (with_past(1, 4)?, with_past(2, 5)?);

    let raw = scores(node, query, keys)?;
    let capped = capped(node, raw);
    let bias = bias(node, raw);
    let biased = bias.map_or(capped, |bias| capped + bias);
    let is_precise = node.dtype("softmax_precision")? == Some(DType::F64);
    let weights = if is_precise { biased.cast(DType::F64) } else { biased }.softmax(-1);
    let y = weighted(node, weights, values)?;

    // A query that may see no key gives zeros. Under a causal mask alone, each sees the first.
    let may_be_blind = [3, 6].iter().any(|&position| node.optional_input(position).is_some())
        || node.int("left_window_size").is_some_and(|size| size >= 0);
    let sees = bias.filter(|_| may_be_blind).map(|bias| bias.max(-1).not_equal(f64::NEG_INFINITY));
    let guarded = |x: Value<'g>| sees.map_or(x, |sees| sees.select(x, 0));
    let y = guarded(y).cast(query.dtype());
    let mut outputs = vec![if node.input(0)?.rank() == 4 { y } else { joined(y) }, keys, values];
    if node.wants(3) {
        let shown = match node.int("qk_matmul_output_mode").unwrap_or(0) {
            0 => raw,
            1 => capped,
            2 => biased,
            3 => guarded(weights),
            other => return Err(format!("the qk_matmul_output_mode {other} is not supported")),
        };
        outputs.push(shown.cast(query.dtype()));
    }
    Ok(outputs)
}

/// Attention whose scores, and then whose weights, go through graphs that the node has.
fn flexible<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (raw, values) = (scores(node, node.input(0)?, node.input(1)?)?, node.input(2)?);
    let modified = |name: &str, x: Value<'g>| {
        if node.attributes.iter().all(|attribute| attribute.0 != name) {
            return Ok(x);
        }
        node.call_graph(name, &[x])?.pop().ok_or_else(|| format!("its {name} has no output"))
    };
    let precise = raw.cast(node.dtype("softmax_precision")?.unwrap_or(raw.dtype()));
    weighted(node, modified("prob_mod", modified("score_mod", precise)?.softmax(-1))?, values)
}

/// What the masks add to `scores`, if there are any.
fn bias<'g>(node: &Node<'_, 'g>, scores: Value<'g>) -> Option<Value<'g>> {
    let (graph, queries, keys) = (node.graph(), scores.dim(2), scores.dim(3));
    let lengths = node.optional_input(6).map(|lengths| along(lengths, 0, 4));
    let offset = match (node.optional_input(4), lengths) {
        (Some(past), _) => graph.size(past.dim(2)),
        (None, Some(lengths)) => lengths - graph.size(&queries),
        (None, None) => graph.size(0),
    };
    let (query, key) = (graph.iota(queries).unsqueeze(1) + offset, graph.iota(&keys));
    let window = |name| node.int(name).filter(|&size| size >= 0);
    let conditions = [
        node.flag("is_causal").then(|| key.less_equal(query)),
        window("left_window_size").map(|size| (query - key).less_equal(size)),
        window("right_window_size").map(|size| (key - query).less_equal(size)),
        lengths.map(|lengths| key.less(lengths)),
    ];
    let (zero, hidden) = (scores.scalar_like(0), scores.scalar_like(f64::NEG_INFINITY));
    let mask = node.optional_input(3).map(|mask| {
        let mask = match mask.dtype() {
            DType::Bool => mask.select(zero, hidden),
            _ => mask.cast(scores.dtype()),
        };
        let missing = &keys - mask.dim(-1);
        let is_short = node.opset >= 24 && missing != Dim::ZERO && mask.dim(-1).as_name().is_none();
        if is_short { mask.pad(-1, 0, missing, hidden) } else { mask }
    });
    if let Some(mask) = mask {
        node.sizes().align(&[scores.shape(), mask.shape()]);
    }
    let allowed = conditions.into_iter().flatten().reduce(|a, b| a & b);
    allowed.map(|allowed| allowed.select(mask.unwrap_or(zero), hidden)).or(mask)
}
