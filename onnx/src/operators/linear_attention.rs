//! Linear attention: each head keeps a matrix from keys to values, which every token updates.

use pleach_graph::{Dim, Value};

use super::Expansion::Many;
use super::activations::softplus;
use super::{Output, Outputs, Table, dims, refuse, regrouped, repeated, share};
use crate::Node;

pub const OPERATORS: Table = &[
    ("LinearAttention", Many(linear_attention)),
    ("com.microsoft.GatedDeltaNet", Many(gated_delta_net)),
    ("com.microsoft.LinearAttention", Many(linear_attention)),
];

/// What the tokens bring. Each is `[batch, tokens, heads, features]`, in f32 at least.
struct Tokens<'g> {
    query: Value<'g>,
    key: Value<'g>,
    value: Value<'g>,
    /// The logarithm of how much of the state is kept.
    decay: Option<Value<'g>>,
    /// How far a key's old value is moved towards the new. With none, the new one is added.
    rate: Option<Value<'g>>,
}

impl<'g> Tokens<'g> {
    /// The outputs, the last state, and each token's if those are `wanted`. A state is
    /// `[batch, heads, key features, value features]`.
    fn attend(self, node: &Node, past: Option<Value<'g>>, wanted: bool) -> Outputs<'g> {
        let (graph, [batch, _, heads, width]) = (self.value.graph(), dims(self.value)?);
        let (depth, readers) = (self.query.dim(3), self.query.dim(2).at_least(&heads));
        let rule = node.string("update_rule").unwrap_or("gated_delta");
        require!(
            [rule.starts_with("gated"), rule.ends_with("delta")]
                == [self.decay.is_some(), self.rate.is_some()],
            "its decay and beta do not suit the update_rule {rule:?}"
        );
        let spread =
            |x: Value<'g>, count: &Dim| Ok::<_, String>(repeated(x, 2, &share(count, &x.dim(2))?));
        let query =
            regrouped(spread(self.query, &readers)?, 2, &[heads.clone(), share(&readers, &heads)?]);
        let scale = super::heads::scale(node, query);
        let given = [query, spread(self.key, &heads)?, self.value]
            .into_iter()
            .chain(self.decay)
            .chain(self.rate);
        let sequences = Vec::from_iter(given.map(|x| x.transpose(0, 1)));
        let empty = || query.scalar_like(0).broadcast([&batch, &heads, &depth, &width]);
        node.sizes().align(&Vec::from_iter(past.into_iter().chain([empty()]).map(Value::shape)));
        let first = past.map_or_else(empty, |past| past.cast(query.dtype()));
        let (last, stacked) = graph.scan(first, sequences, |mut state, token: Vec<Value<'g>>| {
            let (key, mut value) = (token[1].unsqueeze(3), token[2].unsqueeze(2));
            if self.decay.is_some() {
                state *= token[3].exp().unsqueeze(3);
            }
            if self.rate.is_some() {
                value = token[token.len() - 1].unsqueeze(3) * (value - (key * state).sum(2));
            }
            state += key * value;
            let read = (token[0].unsqueeze(4) * state.unsqueeze(2)).sum(3) * scale;
            let read = read.reshape([&batch, &readers, &width]);
            (state, Vec::from_iter([read].into_iter().chain(wanted.then_some(state))))
        });
        let mut outputs = Vec::from_iter(stacked.into_iter().map(|x| x.transpose(0, 1)));
        outputs.insert(1, last);
        Ok(outputs)
    }
}

/// `[batch, tokens, features]`, with the features of `count` heads side by side.
fn heads<'g>(x: Value<'g>, count: &Dim) -> Output<'g> {
    let [_, _, features] = dims(x)?;
    Ok(regrouped(x.widened(), 2, &[count.clone(), share(&features, count)?]))
}

fn linear_attention<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    refuse(node, &["state_window"])?;
    let (x, key, past) = (node.input(0)?, node.input(1)?, node.optional_input(3));
    let count = node.int("v_num_heads").filter(|&count| count != 0);
    let count = Dim::from(count.unwrap_or(node.required_int("kv_num_heads")?));
    let query = heads(x, &node.required_int("q_num_heads")?.into())?;
    let tokens = Tokens {
        query,
        key: heads(key, &share(&key.dim(-1), &query.dim(3))?)?,
        value: heads(node.input(2)?, &count)?,
        decay: node.optional_input(4).map(|decay| heads(decay, &count)).transpose()?,
        rate: node.optional_input(5).map(|rate| rate.widened().unsqueeze(3)),
    };
    let outputs = tokens.attend(node, past, node.wants(2))?;
    let y = outputs[0].reshape([x.dim(0), x.dim(1), outputs[0].dim(2) * outputs[0].dim(3)]);
    let states = outputs[1..].iter().map(|state| state.cast(past.unwrap_or(x).dtype()));
    Ok([y.cast(x.dtype())].into_iter().chain(states).collect())
}

/// Its states have the values' features first, and it may have one axis for all of a batch's tokens.
fn gated_delta_net<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    refuse(node, &["state_update_capacity"])?;
    require!(node.optional_input(3).is_none(), "sequences of different lengths are not supported");
    let (x, past) = (node.input(0)?, node.optional_input(6));
    let is_packed = node.optional_input(1).is_none();
    let is_flat = x.rank() == if is_packed { 2 } else { 3 };
    let batched = |x: Value<'g>| {
        let batch = if is_flat { node.input(6)?.dim(0) } else { return Ok(x.widened()) };
        Ok::<_, String>(regrouped(x.widened(), 0, &[batch.clone(), share(&x.dim(0), &batch)?]))
    };
    let [query, key, value] = if is_packed {
        let ([_, count, width, depth], all) = (dims(node.input(6)?)?, batched(x)?);
        let each = share(&(all.dim(2) - &count * &width), &2.into())?;
        let shared = |start: &Dim| heads(all.slice(2, start, &each), &share(&each, &depth)?);
        [
            shared(&Dim::ZERO)?,
            shared(&each)?,
            heads(all.slice(2, &each * 2, &count * width), &count)?,
        ]
    } else {
        [batched(x)?, batched(node.input(1)?)?, batched(node.input(2)?)?]
    };
    let unit = |x: Value<'g>| {
        if node.flag("qk_l2_norm") { x / ((x * x).sum(3) + 1e-12).sqrt() } else { x }
    };
    let gate = |position| {
        let gate = node.optional_input(position).map(batched).transpose()?;
        Ok::<_, String>(gate.map(|gate| if gate.rank() == 3 { gate.unsqueeze(3) } else { gate }))
    };
    let is_squashed = node.choice("beta_activation", &["none", "sigmoid"])? == "sigmoid";
    let tokens = Tokens {
        query: unit(query),
        key: unit(key),
        value,
        decay: gate(4)?.map(|raw| decay(node, raw)).transpose()?,
        rate: gate(5)?.map(|rate| if is_squashed { rate.sigmoid() } else { rate }),
    };
    let outputs = tokens.attend(node, past.map(|past| past.transpose(2, 3)), false)?;
    let y = outputs[0].cast(x.dtype());
    let y = if is_flat { y.reshape([x.dim(0), y.dim(2), y.dim(3)]) } else { y };
    Ok(vec![y, outputs[1].transpose(2, 3)])
}

/// The logarithm of a GatedDeltaNet's decay, from its `raw` projection.
fn decay<'g>(node: &Node<'_, 'g>, raw: Value<'g>) -> Output<'g> {
    let per_head = |position| {
        let (x, count) = (node.input(position)?.widened(), raw.dim(2));
        Ok::<_, String>(x.reshape([&count, &share(&x.shape().elements(), &count)?]))
    };
    Ok(match node.string("gate_activation").unwrap_or("none") {
        "none" => raw,
        "softplus" | "qwen" => -per_head(7)?.exp() * softplus(raw + per_head(8)?),
        "sigmoid" | "kda" => {
            node.float("gate_lower_bound").unwrap_or(-5.0)
                * (per_head(7)?.exp() * (raw + per_head(8)?)).sigmoid()
        }
        other => return Err(format!("the gate_activation {other:?} is not supported")),
    })
}
