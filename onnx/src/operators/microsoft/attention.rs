//! Multi-head attention, as ONNX Runtime fuses it in encoders and in older decoders.

use pleach_graph::{DType, Dim, Value};

use crate::Node;
use crate::operators::Expansion::Many;
use crate::operators::heads::{joined, scores, split, weighted};
use crate::operators::products::matmul;
use crate::operators::slicing::concatenated;
use crate::operators::{Output, Outputs, Table, along, refuse, share};

pub const OPERATORS: Table = &[
    ("com.microsoft.Attention", Many(with_projection)),
    ("com.microsoft.MultiHeadAttention", Many(multi_head)),
];

fn with_projection<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let (x, weights) = (node.input(0)?, node.input(1)?);
    let project = |start: &Dim, width: &Dim| {
        let y = matmul(node, x, weights.slice(-1, start, width));
        node.optional_input(2).map_or(y, |bias| y + bias.slice(0, start, width))
    };
    let [mask, past, bias] = [3, 4, 5].map(|position| node.optional_input(position));
    self_attention(node, &weights.dim(-1), project, mask, past, bias)
}

/// Attention among the queries, keys and values that lie side by side in `width` features.
/// `project` gives the features from a start, and of a width. `past` is keys on top of values.
pub fn self_attention<'g>(
    node: &Node<'_, 'g>,
    width: &Dim,
    project: impl Fn(&Dim, &Dim) -> Value<'g>,
    mask: Option<Value<'g>>,
    past: Option<Value<'g>>,
    bias: Option<Value<'g>>,
) -> Outputs<'g> {
    refuse(node, &["do_rotary", "past_present_share_buffer"])?;
    let (graph, count) = (node.graph(), Dim::from(node.required_int("num_heads")?));
    let widths = match node.ints("qkv_hidden_sizes") {
        Some(&[query, key, value]) => [query, key, value].map(Dim::from).into(),
        _ => vec![share(width, &3.into())?; 3],
    };
    let part = |at: usize| split(project(&widths[..at].iter().sum(), &widths[at]), &count);
    let with_past = |at: usize| {
        let (old, new) = (past.map(|past| past.slice(0, at, 1).squeeze(0)), part(at + 1)?);
        Ok::<_, String>(old.map_or(new, |old| concatenated(node, &[old, new], 2)))
    };
    let (query, keys, values) = (part(0)?, with_past(0)?, with_past(1)?);
    let first = past.map_or(Dim::ZERO, |past| past.dim(3));
    let scores = masked(node, scores(node, query, keys)?, &first, mask, bias)?;
    let mut outputs = vec![joined(weighted(node, scores.softmax(-1), values)?)];
    if node.wants(1) {
        outputs.push(graph.stack(&[keys, values], 0));
    }
    Ok(outputs)
}

fn multi_head<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    require!(
        node.optional_input(8).or(node.optional_input(9)).is_none(),
        "a cache that is shared between past and present is not supported"
    );
    let [query, keys, values] = projections(node)?;
    let with_past = |new, position| {
        node.optional_input(position).map_or(new, |old| concatenated(node, &[old, new], 2))
    };
    let (keys, values) = (with_past(keys, 6), with_past(values, 7));
    let first = node.optional_input(6).map_or(Dim::ZERO, |past| past.dim(2));
    let (mask, bias) = (node.optional_input(4), node.optional_input(5));
    let scores = masked(node, scores(node, query, keys)?, &first, mask, bias)?;
    let y = joined(weighted(node, scores.softmax(-1), values)?);
    Ok(vec![y, keys, values, scores.cast(y.dtype())])
}

/// The queries, keys and values of a MultiHeadAttention as heads, however they were packed.
fn projections<'g>(node: &Node<'_, 'g>) -> Result<[Value<'g>; 3], String> {
    let count = Dim::from(node.required_int("num_heads")?);
    let unpacked = |x: Value<'g>, at: usize| joined(x.slice(3, at, 1).squeeze(3).transpose(1, 2));
    let mut parts = match (node.input(0)?, node.optional_input(1), node.optional_input(2)) {
        (query, Some(keys), Some(values)) => [query, keys, values],
        (query, Some(both), None) => [query, unpacked(both, 0), unpacked(both, 1)],
        (all, None, _) => [0, 1, 2].map(|at| unpacked(all, at)),
    };
    let mut start = Dim::ZERO;
    // Keys and values that are heads already come from a cache, and have their bias.
    for part in parts.iter_mut().filter(|part| part.rank() != 4) {
        let (x, width) = (*part, part.dim(-1));
        let bias = node.optional_input(3).map(|bias| bias.slice(0, &start, &width));
        *part = split(bias.map_or(x, |bias| x + bias), &count)?;
        start = start + width;
    }
    Ok(parts)
}

/// `scores` with the node's masks and `bias` added. The first query is at the position `first`.
fn masked<'g>(
    node: &Node<'_, 'g>,
    scores: Value<'g>,
    first: &Dim,
    mask: Option<Value<'g>>,
    bias: Option<Value<'g>>,
) -> Output<'g> {
    let (graph, zero) = (node.graph(), scores.scalar_like(0));
    let mut terms = Vec::from_iter(bias.map(|bias| bias.cast(scores.dtype())));
    if let Some(mask) = mask {
        let penalty = node.float("mask_filter_value").unwrap_or(-10000.0);
        terms.push(unmasked(node, mask, scores, first)?.select(zero, penalty));
    }
    if node.flag("unidirectional") {
        let (queries, keys) = (scores.dim(2), scores.dim(3));
        let (query, end) = (graph.iota(&queries).unsqueeze(1) + graph.size(first), first + queries);
        let mut sees = graph.iota(&keys).less_equal(query);
        if keys != end {
            // The last query sees every key, wherever it is.
            sees = sees | query.equal(graph.size(end - 1));
        }
        terms.push(sees.select(zero, f64::NEG_INFINITY));
    }
    terms.iter().for_each(|term| node.sizes().align(&[scores.shape(), term.shape()]));
    Ok(terms.into_iter().reduce(|a, b| a + b).map_or(scores, |terms| scores + terms))
}

/// Which of `scores` a mask keeps. It has a flag for each key, or else where each sequence ends,
/// and then perhaps where each starts.
fn unmasked<'g>(node: &Node, mask: Value<'g>, scores: Value<'g>, first: &Dim) -> Output<'g> {
    let (batch, queries, keys) = (scores.dim(0), scores.dim(2), scores.dim(3));
    let flags = match mask.rank() {
        1 => {
            let key = mask.graph().iota(keys);
            let bound = |start: &Dim| along(mask.slice(0, start, &batch).cast(DType::I64), 0, 4);
            if mask.dim(0) == &batch * 2 {
                return Ok(key.less(bound(&Dim::ZERO)) & key.greater_equal(bound(&batch)));
            }
            if mask.dim(0) != &batch * 3 + 2 {
                node.sizes().equate(&batch, &mask.dim(0));
                require!(
                    mask.dim(0) == batch,
                    "{} are not lengths of {batch} sequences",
                    mask.ty()
                );
            }
            return Ok(key.less(bound(&Dim::ZERO)));
        }
        2 => mask.unsqueeze(1).unsqueeze(1),
        3 => mask.unsqueeze(1),
        _ => mask.slice(2, first, queries).slice(3, 0, keys),
    };
    Ok(flags.greater(0))
}
