//! The model of the example `generate`, and what its tokens cost a GPU.

#[path = "../../examples/generate/generator.rs"]
mod generator;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use pleach::{BlockFormat, DType, Engine, Scalar, Tensor, f16};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use self::generator::{Generator, Sampling};
use crate::harness::{cpu, gpu, noise};
use crate::llama::{Config, Model, Weight};

const WIDTH: usize = 128;
const WORDS: usize = 256;
const PROMPT: [u32; 12] = [3, 141, 59, 26, 53, 58, 97, 93, 238, 46, 2, 64];

/// With weights in `format`, or else in `f16`.
fn model(layers: usize, format: Option<BlockFormat>) -> Model {
    let (mut weights, mut random) = (BTreeMap::new(), fastrand::Rng::with_seed(0));
    let mut add = |name: String, shape: &[usize]| {
        let floats = noise(shape, random.u64(..));
        let weight = match (shape, format) {
            ([_], _) => Weight { tensor: floats, format: None },
            (&[rows, columns], Some(own)) => {
                let scale = f16::from_f32(0.02).to_le_bytes();
                let byte = |at: usize| {
                    scale.get(at % own.bytes()).copied().unwrap_or_else(|| random.u8(..))
                };
                let tensor = Tensor::from_fn(&[rows, columns / own.elements() * own.bytes()], byte);
                Weight { tensor, format }
            }
            _ => {
                let element = |at| Scalar::Float(floats.get(at).to_f64() / 4.0);
                Weight { tensor: Tensor::from_scalars(DType::F16, shape, element), format: None }
            }
        };
        weights.insert(name + ".weight", weight);
    };
    add("model.embed_tokens".into(), &[WORDS, WIDTH]);
    add("model.norm".into(), &[WIDTH]);
    let parts: [(_, &[_]); 9] = [
        ("input_layernorm", &[WIDTH]),
        ("post_attention_layernorm", &[WIDTH]),
        ("self_attn.q_proj", &[WIDTH, WIDTH]),
        ("self_attn.k_proj", &[WIDTH / 2, WIDTH]),
        ("self_attn.v_proj", &[WIDTH / 2, WIDTH]),
        ("self_attn.o_proj", &[WIDTH, WIDTH]),
        ("mlp.gate_proj", &[2 * WIDTH, WIDTH]),
        ("mlp.up_proj", &[2 * WIDTH, WIDTH]),
        ("mlp.down_proj", &[WIDTH, 2 * WIDTH]),
    ];
    for (layer, (part, shape)) in (0..layers).flat_map(|layer| parts.map(|part| (layer, part))) {
        add(format!("model.layers.{layer}.{part}"), shape);
    }
    let config = Config {
        eos_token_id: 0,
        hidden_size: WIDTH,
        num_hidden_layers: layers,
        num_attention_heads: 4,
        num_key_value_heads: 2,
        rms_norm_eps: 1e-5,
        rope_theta: 1e4,
        rope_interleaved: format.is_some(),
    };
    Model { config, weights }
}

fn begun(engine: &Engine, model: &Model, sampling: Option<Sampling>) -> Generator {
    let mut generator = Generator::new(engine, model, 64, sampling).unwrap();
    generator.begin(&[&[model.config.eos_token_id], &PROMPT[..]].concat()).unwrap();
    generator
}

/// The messages of a thread's events.
#[derive(Clone, Default)]
struct Events(Arc<Mutex<Vec<String>>>);

impl Subscriber for Events {
    fn event(&self, event: &Event<'_>) {
        event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            self.0
                .lock()
                .unwrap()
                .extend((field.name() == "message").then(|| format!("{value:?}")));
        });
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// The dispatches, new bind groups and submits of so many tokens.
fn costs(generator: &mut Generator, tokens: usize) -> [usize; 3] {
    let events = Events::default();
    tracing::subscriber::with_default(events.clone(), || generator.extend(tokens).unwrap());
    let events = events.0.lock().unwrap();
    ["dispatch", "bind group", "submit"]
        .map(|name| events.iter().filter(|own| *own == name).count())
}

#[test]
fn a_gpu_makes_the_tokens_that_the_cpu_does_in_few_launches() {
    const LAYERS: usize = 3;
    const BURST: usize = 6;
    let Some(gpu) = gpu() else { return };
    for format in [None, Some(BlockFormat::Q4_0)] {
        let model = model(LAYERS, format);
        let mut generator = begun(&gpu, &model, None);
        let expected = begun(&cpu(), &model, None).extend(1 + BURST).unwrap();
        assert_eq!(generator.extend(1 + BURST).unwrap(), expected, "{format:?}");
        (0..4).for_each(|_| _ = generator.extend(BURST).unwrap());
        let [dispatches, bind_groups, submits] = costs(&mut generator, BURST);
        // Queries, keys and values; rotations and caches; attention; its output; gate and up; down.
        assert!(dispatches <= (6 * LAYERS + 6) * BURST, "{format:?}: {dispatches} dispatches");
        assert!(bind_groups == 0 && submits <= BURST, "{format:?}: {bind_groups}, {submits}");
    }
}

#[test]
fn draws_follow_from_the_seed_however_many_are_made_at_once() {
    let model = model(1, None);
    let sampling = |seed| Some(Sampling { temperature: 4.0, likeliest: 20, seed });
    let expected = begun(&cpu(), &model, sampling(1)).extend(8).unwrap();
    assert_ne!(begun(&cpu(), &model, sampling(2)).extend(8).unwrap(), expected);
    let mut generator = begun(&gpu().unwrap_or_else(cpu), &model, sampling(1));
    assert_eq!([1, 2, 5].map(|count| generator.extend(count).unwrap()).concat(), expected);
}
