//! A decoder of the Llama family, as a graph that reads some tokens and picks the next.

use pleach::{DType, Dim, Graph, Tensor, Value, shape};
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use crate::hub::Result;

/// The part of `config.json` that shapes the graph.
#[derive(Deserialize)]
pub struct Config {
    pub eos_token_id: u32,
    hidden_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    rms_norm_eps: f64,
    rope_theta: f64,
    tie_word_embeddings: bool,
}

struct Decoder<'g> {
    graph: &'g Graph,
    config: &'g Config,
    weights: SafeTensors<'g>,
    /// The most tokens that the caches hold.
    capacity: usize,
    /// The position of each new token in the text.
    positions: Value<'g>,
}

/// The graph's inputs are `tokens`, the new ones, and `seen`, those that the caches already hold.
/// Its output is `next`.
pub fn build(config: &Config, safetensors: &[u8], capacity: usize) -> Result<Graph> {
    let graph = Graph::new();
    let tokens = graph.input("tokens", DType::U32, shape!["new"]);
    let seen = graph.input("seen", DType::U32, shape!["past"]);
    let positions = graph.iota("new") + graph.size(seen.dim(0));
    let weights = SafeTensors::deserialize(safetensors)?;
    let decoder = Decoder { graph: &graph, config, weights, capacity, positions };
    graph.output("next", decoder.logits(tokens)?.argmax(-1).cast(DType::U32));
    Ok(graph)
}

impl<'g> Decoder<'g> {
    fn logits(&self, tokens: Value<'g>) -> Result<Value<'g>> {
        let embedding = self.weight("model.embed_tokens")?;
        let mut x = embedding.gather(0, tokens);
        for layer in 0..self.config.num_hidden_layers {
            let name = |part| format!("model.layers.{layer}.{part}");
            x = x + self.attention(&name("self_attn"), self.norm(&name("input_layernorm"), x)?)?;
            x = x + self.mlp(&name("mlp"), self.norm(&name("post_attention_layernorm"), x)?)?;
        }
        let last = self.norm("model.norm", x.slice(0, x.dim(0) - 1, 1))?;
        let head =
            if self.config.tie_word_embeddings { embedding } else { self.weight("lm_head")? };
        Ok(last.matmul(head.transpose(0, 1)))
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
            Ok(y.reshape(shape!["new", groups, heads / groups, features]).permute(&[1, 2, 0, 3]))
        };
        let queries = self.rotated(project("q", heads)?);
        let keys = self.cached(&format!("{name}.keys"), self.rotated(project("k", groups)?));
        let values = self.cached(&format!("{name}.values"), project("v", groups)?);

        let is_later = self.graph.iota(keys.dim(2)).greater(self.positions.unsqueeze(1));
        let mask = is_later.select(x.scalar_like(f64::NEG_INFINITY), 0);
        let mixed = queries.attention(keys, values, Some(mask)).permute(&[2, 0, 1, 3]);
        self.linear(&format!("{name}.o_proj"), mixed.reshape(shape!["new", hidden_size]))
    }

    /// Appends `new` to the state called `name`, and gives all that it then holds.
    fn cached(&self, name: &str, new: Value<'g>) -> Value<'g> {
        let cache = self.graph.state(name, DType::F32, new.shape().with_axis(2, [self.capacity]));
        let updated = cache.update_slice(2, new, self.graph.size("past"));
        self.graph.update(cache, updated);
        updated.slice(2, 0, Dim::named("past") + "new")
    }

    /// Turns each feature and its partner in the other half by an angle that grows with position.
    fn rotated(&self, x: Value<'g>) -> Value<'g> {
        let pairs = self.config.hidden_size / self.config.num_attention_heads / 2;
        let speed = |pair| self.config.rope_theta.powf(-(pair as f64) / pairs as f64) as f32;
        let speeds = self.graph.constant(Tensor::from_fn(&[pairs], speed));
        let angles = self.positions.cast(DType::F32).reshape(shape!["new", 1, 1]) * speeds;
        let signs = self.graph.constant(vec![-1.0_f32, 1.0]).unsqueeze(1);
        let halves = x.reshape(x.shape().with_axis(3, [2, pairs]));
        (halves * angles.cos() + halves.flip(3) * (angles.sin() * signs)).reshape(x.shape())
    }

    fn norm(&self, name: &str, x: Value<'g>) -> Result<Value<'g>> {
        Ok(x.rms_norm(-1, self.config.rms_norm_eps) * self.weight(name)?)
    }

    fn linear(&self, name: &str, x: Value<'g>) -> Result<Value<'g>> {
        Ok(x.matmul(self.weight(name)?.transpose(0, 1)))
    }

    /// Weights stay as they are stored. The cast is fused into what reads them.
    fn weight(&self, name: &str) -> Result<Value<'g>> {
        let stored = self.weights.tensor(&format!("{name}.weight"))?;
        let dtype = match stored.dtype() {
            Dtype::BF16 => DType::BF16,
            Dtype::F16 => DType::F16,
            Dtype::F32 => DType::F32,
            other => return Err(format!("{name} is of the type {other}").into()),
        };
        let tensor = Tensor::from_bytes(dtype, stored.shape(), stored.data())?;
        Ok(self.graph.constant(tensor).cast(DType::F32))
    }
}
