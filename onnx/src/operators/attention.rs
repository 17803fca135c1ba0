//! Attention and rotary position embeddings. Heads are `[batch, heads, positions, features]`.

use pleach_graph::{DType, Dim, Value};

use super::Expansion::{Many, One};
use super::products::matmul;
use super::{Output, Outputs, Table, along, regrouped, repeated, share};
use crate::Node;

pub const OPERATORS: Table = &[("Attention", Many(attention)), ("RotaryEmbedding", One(rotary))];

/// The input at `position` as heads. With three axes, the attribute `count` says how many it has.
fn heads<'g>(node: &Node<'_, 'g>, position: usize, count: &str) -> Output<'g> {
    let x = node.input(position)?;
    if x.rank() == 4 {
        return Ok(x);
    }
    require!(x.rank() == 3, "{} has neither 3 nor 4 axes", x.shape());
    let count = Dim::from(node.required_int(count)?);
    let features = share(&x.dim(2), &count)?;
    Ok(regrouped(x, 2, &[count, features]).transpose(1, 2))
}

/// Heads, in the form that the node's first input has.
fn like_input<'g>(node: &Node<'_, 'g>, x: Value<'g>) -> Output<'g> {
    let joined = [x.dim(0), x.dim(2), x.dim(1) * x.dim(3)];
    Ok(if node.input(0)?.rank() == 4 { x } else { x.transpose(1, 2).reshape(joined) })
}

fn attention<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let (graph, query) = (node.graph(), heads(node, 0, "q_num_heads")?);
    let with_past = |position, past| {
        let new = heads(node, position, "kv_num_heads")?;
        Ok::<_, String>(node.optional_input(past).map_or(new, |old| graph.concat(&[old, new], 2)))
    };
    let (keys, values) = (with_past(1, 4)?, with_past(2, 5)?);
    let group = share(&query.dim(1), &keys.dim(1))?;

    let raw = scaled_scores(node, query, repeated(keys, 1, &group).transpose(2, 3));
    let capped = match node.float("softcap") {
        Some(cap) if cap > 0.0 => (raw / cap).tanh() * cap,
        _ => raw,
    };
    let bias = bias(node, raw);
    let biased = bias.map_or(capped, |bias| capped + bias);
    let is_precise = node.dtype("softmax_precision")? == Some(DType::F64);
    let weights = if is_precise { biased.cast(DType::F64) } else { biased }.softmax(-1);
    let y = matmul(node, weights.cast(values.dtype()), repeated(values, 1, &group));

    // A query that may see no key gives zeros. Under a causal mask alone, each sees the first.
    let may_be_blind = [3, 6].iter().any(|&position| node.optional_input(position).is_some())
        || node.int("left_window_size").is_some_and(|size| size >= 0);
    let sees = bias.filter(|_| may_be_blind).map(|bias| bias.max(-1).not_equal(f64::NEG_INFINITY));
    let guarded = |x: Value<'g>| sees.map_or(x, |sees| sees.select(x, 0));
    let mut outputs = vec![like_input(node, guarded(y).cast(query.dtype()))?, keys, values];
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

fn scaled_scores<'g>(node: &Node<'_, 'g>, query: Value<'g>, keys: Value<'g>) -> Value<'g> {
    let wide = query.widened();
    let scale = match node.float("scale") {
        Some(scale) => wide.scalar_like(scale),
        None => 1.0 / node.graph().size(query.dim(3)).cast(wide.dtype()).sqrt(),
    };
    if wide.dtype() == query.dtype() {
        return matmul(node, query, keys) * scale;
    }
    // The product of 16-bit floats could overflow before it is scaled.
    matmul(node, (wide * scale).cast(query.dtype()), keys).widened()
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

fn rotary<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (graph, whole) = (node.graph(), heads(node, 0, "num_heads")?);
    let width = node.int("rotary_embedding_dim").filter(|&width| width != 0);
    let width = width.map_or(whole.dim(3), Dim::from);
    let pairs = share(&width, &2.into())?;
    let table = |position| {
        let table = node.input(position)?;
        let rows = node.optional_input(3).map_or(table, |places| table.gather(0, places));
        Ok::<_, String>(rows.unsqueeze(1).widened())
    };
    let (cos, sin) = (table(1)?, table(2)?);

    // The two members of each pair lie along `axis`.
    let is_interleaved = node.flag("interleaved");
    let (axis, split) =
        if is_interleaved { (4, [pairs, 2.into()]) } else { (3, [2.into(), pairs]) };
    let x = whole.slice(3, 0, &width);
    let paired = regrouped(x.widened(), 3, &split);
    let signs = along(graph.constant(vec![-1.0_f32, 1.0]), axis as usize, 5).cast(paired.dtype());
    let turned = paired * cos.unsqueeze(axis) + paired.flip(axis) * (sin.unsqueeze(axis) * signs);
    let turned = turned.cast(x.dtype()).reshape(x.shape());
    if width == whole.dim(3) {
        return like_input(node, turned);
    }
    like_input(node, graph.concat(&[turned, whole.slice(3, &width, whole.dim(3) - &width)], 3))
}
