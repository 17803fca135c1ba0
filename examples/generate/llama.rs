//! A decoder of the Llama family, as a graph that reads some tokens and scores the next.

use std::collections::BTreeMap;
use std::convert::identity;

use pleach::{BlockFormat, DType, Dim, Graph, Tensor, Value, shape};
use serde::Deserialize;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const EMBEDDING: &str = "model.embed_tokens";

/// How many of a quantised product's activations share a scale.
const ACTIVATION_BLOCK: usize = 32;

/// The part of `config.json` that shapes the graph.
#[derive(Deserialize)]
pub struct Config {
    pub eos_token_id: u32,
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    pub rms_norm_eps: f64,
    pub rope_theta: f64,
    /// Whether the features that turn together are neighbours, and not half a head apart.
    #[serde(default)]
    pub rope_interleaved: bool,
}

/// A tensor as it is stored: floats, or the bytes of blocks of `format`.
pub struct Weight {
    pub tensor: Tensor,
    pub format: Option<BlockFormat>,
}

pub struct Model {
    pub config: Config,
    /// By their names in `transformers`.
    pub weights: BTreeMap<String, Weight>,
}

pub struct Decoder<'g> {
    graph: &'g Graph,
    config: &'g Config,
    weights: &'g BTreeMap<String, Weight>,
    /// The most tokens that the caches hold.
    capacity: usize,
    /// How many tokens they hold already, and how many of their places attention looks at.
    past: Value<'g>,
    window: Dim,
    /// The position of each new token in the text.
    pub positions: Value<'g>,
}

impl<'g> Decoder<'g> {
    /// One that reads `new` tokens. `past` is an `i32`, and `window` is at least the sum of the two.
    pub fn new(
        graph: &'g Graph,
        Model { config, weights }: &'g Model,
        capacity: usize,
        past: Value<'g>,
        [new, window]: [Dim; 2],
    ) -> Self {
        let positions = graph.iota(new).cast(DType::I32) + past;
        Self { graph, config, weights, capacity, past, window, positions }
    }

    /// What the last layer makes of each token.
    pub fn hidden(&self, tokens: Value<'g>) -> Result<Value<'g>> {
        let mut x = self.weight(EMBEDDING, |rows| rows.gather(0, tokens))?;
        for layer in 0..self.config.num_hidden_layers {
            let name = |part| format!("model.layers.{layer}.{part}");
            x = x + self.attention(&name("self_attn"), self.norm(&name("input_layernorm"), x)?)?;
            x = x + self.mlp(&name("mlp"), self.norm(&name("post_attention_layernorm"), x)?)?;
        }
        Ok(x)
    }

    pub fn logits(&self, hidden: Value<'g>) -> Result<Value<'g>> {
        let head = if self.weights.contains_key("lm_head.weight") { "lm_head" } else { EMBEDDING };
        self.linear(head, self.norm("model.norm", hidden)?)
    }

    fn mlp(&self, name: &str, x: Value<'g>) -> Result<Value<'g>> {
        let linear = |part, x| self.linear(&format!("{name}.{part}_proj"), x);
        linear("down", linear("gate", x)?.silu() * linear("up", x)?)
    }

    /// Heads are `[groups, heads in a group, positions, features]`. A group shares keys and values.
    fn attention(&self, name: &str, x: Value<'g>) -> Result<Value<'g>> {
        let Config { hidden_size, num_attention_heads: heads, num_key_value_heads: groups, .. } =
            *self.config;
        let project = |part, heads: usize| -> Result<_> {
            let y = self.linear(&format!("{name}.{part}_proj"), x)?;
            let features = y.dim(1).floor_div(heads);
            Ok(y.reshape(shape![y.dim(0), groups, heads / groups, features]).permute(&[1, 2, 0, 3]))
        };
        let queries = self.rotated(project("q", heads)?)?;
        let keys = self.cached(&format!("{name}.keys"), self.rotated(project("k", groups)?)?);
        let values = self.cached(&format!("{name}.values"), project("v", groups)?);

        let is_later =
            self.graph.iota(keys.dim(2)).cast(DType::I32).greater(self.positions.unsqueeze(1));
        let mask = is_later.select(x.scalar_like(f64::NEG_INFINITY), 0);
        let mixed = queries.attention(keys, values, Some(mask)).permute(&[2, 0, 1, 3]);
        self.linear(&format!("{name}.o_proj"), mixed.reshape(shape![x.dim(0), hidden_size]))
    }

    /// Appends `new` to the state called `name`, and gives its window.
    fn cached(&self, name: &str, new: Value<'g>) -> Value<'g> {
        let cache = self.graph.state(name, DType::F32, new.shape().with_axis(2, [self.capacity]));
        let updated = cache.update_slice(2, new, self.past);
        self.graph.update(cache, updated);
        updated.slice(2, 0, &self.window)
    }

    /// Turns each feature and its partner by an angle that grows with position.
    fn rotated(&self, x: Value<'g>) -> Result<Value<'g>> {
        let pairs = self.config.hidden_size / self.config.num_attention_heads / 2;
        let speed = |pair| self.config.rope_theta.powf(-(pair as f64) / pairs as f64) as f32;
        let mut speeds = self.graph.constant(Tensor::from_fn(&[pairs], speed));
        if self.weights.contains_key("rope_freqs.weight") {
            speeds /= self.weight("rope_freqs", identity)?;
        }
        let angles =
            self.positions.cast(DType::F32).reshape(shape![self.positions.dim(0), 1, 1]) * speeds;
        let signs = self.graph.constant(vec![-1.0_f32, 1.0]).unsqueeze(1);
        // Scores do not depend on the order of features, so both kinds end up in halves.
        let halves = if self.config.rope_interleaved {
            x.reshape(x.shape().with_axis(3, [pairs, 2])).transpose(3, 4)
        } else {
            x.reshape(x.shape().with_axis(3, [2, pairs]))
        };
        Ok((halves * angles.cos() + halves.flip(3) * (angles.sin() * signs)).reshape(x.shape()))
    }

    /// As `transformers` writes it, with one division for a row. Whatever leads to the choice of a
    /// token is divided exactly, which a GPU is slow at.
    fn norm(&self, name: &str, x: Value<'g>) -> Result<Value<'g>> {
        let factor = 1.0 / ((x * x).mean(-1) + self.config.rms_norm_eps).sqrt();
        Ok(x * factor * self.weight(name, identity)?)
    }

    /// With both factors quantised, the product multiplies integers, and with both in `f16` a GPU's
    /// matrix units take them as they are.
    fn linear(&self, name: &str, mut x: Value<'g>) -> Result<Value<'g>> {
        let Weight { tensor, format } = self.stored(name)?;
        if tensor.dtype() == DType::F16 {
            let weight = self.graph.constant(tensor.clone()).transpose(0, 1);
            return Ok(x.cast(DType::F16).matmul(weight).cast(DType::F32));
        } else if format.is_some() {
            let (codes, scales) = x.quantize_blocks(ACTIVATION_BLOCK);
            x = codes.dequantize(scales, None);
        }
        Ok(x.matmul(self.weight(name, identity)?.transpose(0, 1)))
    }

    /// The `rows` of a weight. It stays as it is stored: making floats is fused into what reads it.
    fn weight(&self, name: &str, rows: impl Fn(Value<'g>) -> Value<'g>) -> Result<Value<'g>> {
        let Weight { tensor, format } = self.stored(name)?;
        let stored = rows(self.graph.constant(tensor.clone()));
        Ok(format
            .map_or_else(|| stored.cast(DType::F32), |format| stored.dequantize_blocks(format)))
    }

    fn stored(&self, name: &str) -> Result<&Weight> {
        Ok(self.weights.get(&format!("{name}.weight")).ok_or(format!("the model has no {name}"))?)
    }
}
