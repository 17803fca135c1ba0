//! Grouped-query attention with its cache, as the model builder writes decoders.
//!
//! The sequences of a batch are padded at their ends, so each has its own place for new tokens. The
//! cache grows to the longest, unless it came with more room than that.

use pleach_graph::{DType, Dim, Value};

use crate::Node;
use crate::operators::Expansion::Many;
use crate::operators::heads::{capped, joined, scores, split, weighted};
use crate::operators::rotary::rotated;
use crate::operators::{Outputs, Table, along, positions, refuse, scalar, share};

pub const OPERATORS: Table = &[("com.microsoft.GroupQueryAttention", Many(attention))];

fn attention<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    refuse(node, &["sliding_window_cache"])?;
    require!(node.optional_input(12).is_none(), "a quantized cache is not supported");
    let (graph, [mut query, mut keys, values]) = (node.graph(), projections(node)?);
    let total = node.known_dims(scalar(node.input(6)?))?.swap_remove(0);
    // The gather fails the run if a sequence is said to be longer than the longest.
    let lengths = graph.iota(&total).gather(0, along(node.input(5)?, 0, 2)) + 1;
    let added = node.optional_input(16).map(|counts| along(counts.cast(DType::I64), 0, 2));
    let firsts = (lengths - added.unwrap_or_else(|| graph.size(query.dim(2)))).maximum(0);
    let places = firsts + graph.iota(query.dim(2));

    if node.flag("do_rotary") {
        // Padding may lie past the end of the tables.
        let rows = node.optional_input(9).unwrap_or_else(|| places.minimum(lengths - 1));
        let angles = [node.input(7)?, node.input(8)?].map(|table| table.gather(0, rows));
        [query, keys] = [query, keys].map(|x| rotated(x, angles, node.flag("rotary_interleaved")));
    }
    let keys = appended(node.optional_input(3), keys, firsts, &total);
    let values = appended(node.optional_input(4), values, firsts, &total);

    let raw = capped(node, scores(node, query, keys.slice(2, 0, &total))?);
    let (key, place) = (graph.iota(&total), places.unsqueeze(1).unsqueeze(3));
    let mut sees = key.less(along(lengths, 0, 4));
    if node.int("causal") != Some(0) {
        sees = sees & key.less_equal(place);
    }
    if let Some(window) = node.int("local_window_size").filter(|&size| size > 0) {
        // Padding keeps the window of the last token, so that it sees something.
        sees = sees & (place.minimum(along(lengths - 1, 0, 4)) - key).less(window);
    }
    let bias = node.optional_input(10).map(|bias| bias.slice(3, 0, &total).cast(raw.dtype()));
    let biased = raw + sees.select(bias.unwrap_or_else(|| raw.scalar_like(0)), f64::NEG_INFINITY);
    let weights = softmax(node, biased);
    let y = joined(weighted(node, weights, values.slice(2, 0, &total))?);
    let shown = if node.int("qk_output") == Some(2) { weights } else { sees.select(biased, 0) };
    Ok(vec![y, keys, values, shown.cast(y.dtype())])
}

/// The new queries, keys and values as heads, normalized if the node has weights for that.
fn projections<'g>(node: &Node<'_, 'g>) -> Result<[Value<'g>; 3], String> {
    let [many, few] =
        [node.required_int("num_heads")?, node.required_int("kv_num_heads")?].map(Dim::from);
    let x = node.input(0)?;
    let [query, keys, values] = match node.optional_input(1).zip(node.optional_input(2)) {
        Some((keys, values)) => [x, keys, values],
        None => {
            let size = share(&x.dim(-1), &(&many + &few * 2))?;
            let (wide, narrow) = (&many * &size, &few * &size);
            [(&Dim::ZERO, &wide), (&wide, &narrow), (&(&wide + &narrow), &narrow)]
                .map(|(start, width)| x.slice(-1, start, width))
        }
    };
    let normalized = |x: Value<'g>, position, name| {
        let epsilon = node.float(name).or(node.float("qk_norm_epsilon")).unwrap_or(1e-6);
        node.optional_input(position).map_or(x, |gain| x.rms_norm(-1, epsilon) * gain)
    };
    Ok([
        normalized(split(query, &many)?, 14, "q_norm_epsilon"),
        normalized(split(keys, &few)?, 15, "k_norm_epsilon"),
        split(values, &few)?,
    ])
}

/// The cache with room for `total` positions, and with `new` from each sequence's place in `firsts`.
fn appended<'g>(
    past: Option<Value<'g>>,
    new: Value<'g>,
    firsts: Value<'g>,
    total: &Dim,
) -> Value<'g> {
    let (graph, count) = (new.graph(), new.dim(2));
    let room = past.map_or(total.clone(), |past| past.dim(2).at_least(total));
    let old = past.map_or(new.scalar_like(0), |past| past.pad(2, 0, &room - past.dim(2), 0));
    let offsets = graph.iota(room) - along(firsts, 0, 3);
    let (head, size) =
        (positions(new, 0) * graph.size(new.dim(1)) + positions(new, 1), graph.size(&count));
    let rows = head.squeeze(3) * size + offsets.clamp(0, size - 1);
    let fresh = new.reshape([new.dim(0) * new.dim(1) * count, new.dim(3)]).gather(0, rows);
    let offsets = offsets.unsqueeze(3);
    offsets.less(0).select(old, offsets.less(size).select(fresh, 0))
}

/// A *sink* is a score for each head that takes its share of the weight, and has no value.
fn softmax<'g>(node: &Node<'_, 'g>, scores: Value<'g>) -> Value<'g> {
    let sink = match node.optional_input(11) {
        Some(sinks) => along(sinks.cast(scores.dtype()), 1, 4),
        None if node.int("smooth_softmax") == Some(1) => scores.scalar_like(0),
        None => return scores.softmax(-1),
    };
    let greatest = scores.max(-1).maximum(sink);
    let weights = (scores - greatest).exp();
    weights / (weights.sum(-1) + (sink - greatest).exp())
}
