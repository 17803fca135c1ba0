//! Grouped-query attention with its cache, as the model builder writes decoders.
//!
//! The sequences of a batch are padded at their ends, so each has its own place for new tokens. A
//! cache grows to the longest, unless it came with more room. A *sliding* one keeps its size, and
//! drops its oldest tokens.

use pleach_graph::{DType, Dim, Value};

use crate::Node;
use crate::known::Assuming;
use crate::operators::Expansion::Many;
use crate::operators::heads::{capped, joined, scores, split, weighted};
use crate::operators::rotary::rotated;
use crate::operators::slicing::{concatenated, equate_across};
use crate::operators::{Outputs, Table, along, as_size, positions, share};

pub const OPERATORS: Table = &[("com.microsoft.GroupQueryAttention", Many(attention))];

/// Where a step's tokens go. Each value has a row for each sequence.
struct Step<'g> {
    /// How many tokens there were before it.
    before: Value<'g>,
    after: Value<'g>,
    /// The most that `after` can be.
    longest: Dim,
}

/// Keys or values.
struct Cache<'g> {
    /// Those that the queries may attend to.
    visible: Value<'g>,
    /// The position of each of those in its sequence, or past the end if it is unused.
    places: Value<'g>,
    present: Value<'g>,
}

fn attention<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    require!(node.optional_input(12).is_none(), "a quantized cache is not supported");
    let (graph, [mut query, mut keys, values]) = (node.graph(), projections(node)?);
    let longest = as_size(node, node.input(6)?)?;
    node.sizes().equate(&query.dim(0), &node.input(5)?.dim(0));
    // The gather fails the run if a sequence is said to be longer than the longest.
    let after = graph.iota(&longest).gather(0, along(node.input(5)?, 0, 2)) + 1;
    let added = node.optional_input(16).map(|counts| along(counts.cast(DType::I64), 0, 2));
    let before = (after - added.unwrap_or_else(|| graph.size(query.dim(2)))).maximum(0);
    // Padding takes the place of the last token, where it has a row in each table and keys to see.
    let places = (before + graph.iota(query.dim(2))).minimum(after - 1);

    if node.flag("do_rotary") {
        let rows = node.optional_input(9).unwrap_or(places);
        let angles = [node.input(7)?, node.input(8)?].map(|table| table.gather(0, rows));
        [query, keys] = [query, keys].map(|x| rotated(x, angles, node.flag("rotary_interleaved")));
    }
    let (step, window) = (Step { before, after, longest }, node.int("local_window_size"));
    let cache = |position, new| match window.filter(|_| node.flag("sliding_window_cache")) {
        Some(window) => step.slide(node, node.input(position)?, new, window),
        None => Ok(step.append(node, node.optional_input(position), new)),
    };
    let (keys, values) = (cache(3, keys)?, cache(4, values)?);

    let (key, place) = (keys.places.unsqueeze(1).unsqueeze(1), places.unsqueeze(1).unsqueeze(3));
    let is_causal = node.int("causal") != Some(0);
    let mut sees = key.less_equal(if is_causal { place } else { along(after - 1, 0, 4) });
    if let Some(window) = window.filter(|&size| size > 0) {
        sees = sees & (place - key).less(window);
    }
    let raw = capped(node, scores(node, query, keys.visible)?);
    let bias = match node.optional_input(10) {
        Some(_) if node.flag("sliding_window_cache") => {
            return Err("a bias beside a sliding cache is not supported".into());
        }
        Some(bias) => bias.slice(3, 0, &step.longest).cast(raw.dtype()),
        None => raw.scalar_like(0),
    };
    let biased = raw + sees.select(bias, f64::NEG_INFINITY);
    let weights = softmax(node, biased);
    let y = joined(weighted(node, weights, values.visible)?);
    let shown = if node.int("qk_output") == Some(2) { weights } else { sees.select(biased, 0) };
    Ok(vec![y, keys.present, values.present, shown.cast(y.dtype())])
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

impl<'g> Step<'g> {
    fn append(&self, node: &Node, past: Option<Value<'g>>, new: Value<'g>) -> Cache<'g> {
        if let Some(past) = past {
            equate_across(node, [past, new], 2);
        }
        let (graph, longest) = (new.graph(), &self.longest);
        let room = past.map_or(longest.clone(), |past| past.dim(2).at_least(longest));
        let old = past.map_or(new.scalar_like(0), |past| past.pad(2, 0, &room - past.dim(2), 0));
        let offsets = graph.iota(room) - self.before;
        let is_old = offsets.less(0).unsqueeze(1).unsqueeze(3);
        let present = is_old.select(old, rows_at(new, offsets));
        let places = graph.iota(longest).unsqueeze(0);
        Cache { visible: present.slice(2, 0, longest), places, present }
    }

    fn slide(
        &self,
        node: &Node<'_, 'g>,
        past: Value<'g>,
        new: Value<'g>,
        window: i64,
    ) -> Result<Cache<'g>, String> {
        let (graph, room) = (new.graph(), past.dim(2));
        require!(
            window > 0 && node.sizes().holds(&(&room - window), Assuming::Little),
            "its cache of {room} does not hold a window of {window}"
        );
        // When it is full, it drops all that the next token's window leaves out.
        let (slot, size) = (graph.iota(&room), graph.size(&room));
        let dropped = size - window + 1;
        let oldest =
            |count: Value<'g>| ((count - size).maximum(0) + dropped - 1) / dropped * dropped;
        let (held, kept) = (oldest(self.before) + slot, oldest(self.after) + slot);
        let visible = concatenated(node, &[past, new], 2);
        let held_places = held.less(self.before).select(held, self.after);
        let places = graph.concat(&[held_places, self.before + graph.iota(new.dim(2))], 1);
        let sources =
            kept.less(self.before).select(kept - oldest(self.before), kept - self.before + size);
        Ok(Cache { visible, places, present: rows_at(visible, sources) })
    }
}

/// The positions `at` of every head, with a row of them for each sequence. Past the end they are 0.
fn rows_at<'g>(heads: Value<'g>, at: Value<'g>) -> Value<'g> {
    let (graph, at) = (heads.graph(), at.unsqueeze(1));
    let (count, length) = (graph.size(heads.dim(1)), graph.size(heads.dim(2)));
    let firsts = ((positions(heads, 0) * count + positions(heads, 1)) * length).squeeze(3);
    let rows = heads.reshape([heads.dim(0) * heads.dim(1) * heads.dim(2), heads.dim(3)]);
    at.less(length).unsqueeze(3).select(rows.gather(0, firsts + at.clamp(0, length - 1)), 0)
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
