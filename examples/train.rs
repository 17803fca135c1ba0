//! Trains a small transformer on the Apache licence, byte by byte, until it can recite from it.

mod adam;

use std::cell::RefCell;
use std::error::Error;

use fastrand::Rng;
use pleach::{DType, Engine, Graph, Tensor, Value, shape};

const TEXT: &str = include_str!("../LICENSE-APACHE");
const PROMPT: &str = "each Contributor hereby grants";

const BYTES: usize = 128;
const LENGTH: usize = 48;
const WIDTH: usize = 96;
const HEADS: usize = 4;
const LAYERS: usize = 2;
const BATCH: usize = 16;
const STEPS: usize = 1500;

fn main() -> Result<(), Box<dyn Error>> {
    let text = Vec::from_iter(TEXT.split_whitespace()).join(" ");
    let (model, engine) = (transformer(), Engine::new()?);

    let g = Graph::new();
    let passages = g.input("passages", DType::U8, [BATCH, LENGTH + 1]);
    let logits = g.call(&model, [("tokens", passages.slice(1, 0, LENGTH))])["logits"];
    let is_next = passages.slice(1, 1, LENGTH).unsqueeze(-1).cast(DType::I64).equal(g.iota(BYTES));
    let loss = -is_next.select(logits.log_softmax(-1), 0).sum(-1).mean_all();
    g.output("loss", loss);
    let weights = adam::minimise(&g, loss, 3e-3);
    let mut session = engine.compile(&g)?.session(weights)?;

    let mut random = Rng::with_seed(0);
    for step in 1..=STEPS {
        let starts = [(); BATCH].map(|()| random.usize(..text.len() - LENGTH));
        let passages = starts.iter().flat_map(|&start| &text.as_bytes()[start..=start + LENGTH]);
        let passages = Tensor::new(&[BATCH, LENGTH + 1], passages.copied().collect())?;
        let loss = session.run([("passages", passages)])?["loss"].get(0).to_f64();
        if step % 100 == 0 {
            println!("step {step}: loss {loss:.3}");
        }
    }

    for (name, _) in model.constants() {
        model.set_constant(&name, session.state(&name)?.to_host()?);
    }
    let logits = model.remove_output("logits").ok_or("the model has no logits")?;
    model.output("next", logits.slice(1, -1, 1).argmax(-1).cast(DType::U8));
    let (program, mut recited) = (engine.compile(&model)?, PROMPT.as_bytes().to_vec());
    while recited.len() < LENGTH {
        let tokens = Tensor::new(&[1, recited.len()], recited.clone())?;
        recited.extend(program.run([("tokens", tokens)])?["next"].as_slice::<u8>()?);
    }
    let recited = String::from_utf8(recited)?;
    println!("{recited}");
    assert!(text.contains(&recited), "that is not in the licence");
    Ok(())
}

/// A decoder with random weights, from `tokens` to the `logits` of the byte after each.
fn transformer() -> Graph {
    let (g, random) = (Graph::new(), RefCell::new(Rng::with_seed(1)));
    let weights = |name: &str, rows: usize, columns: usize| {
        let uniform = |_| (2.0 * random.borrow_mut().f32() - 1.0) / (rows as f32).sqrt();
        g.named_constant(name, Tensor::from_fn(&[rows, columns], uniform))
    };
    let tokens = g.input("tokens", DType::U8, shape!["batch", "length"]);
    let places = weights("places", LENGTH, WIDTH).slice(0, 0, "length");
    let is_earlier = g.iota("length").less_equal(g.iota("length").unsqueeze(-1));
    let mut x = weights("bytes", BYTES, WIDTH).gather(0, tokens) + places;
    for layer in 0..LAYERS {
        let weights = |name, rows, columns| weights(&format!("{layer}.{name}"), rows, columns);
        let normed = x.layer_norm(-1, 1e-5);
        let [q, k, v] =
            ["q", "k", "v"].map(|name| heads(normed.matmul(weights(name, WIDTH, WIDTH))));
        let attended = q.attention(k, v, Some(is_earlier)).transpose(1, 2).reshape(x.shape());
        x += attended.matmul(weights("out", WIDTH, WIDTH));
        let hidden = x.layer_norm(-1, 1e-5).matmul(weights("up", WIDTH, 4 * WIDTH)).gelu();
        x += hidden.matmul(weights("down", 4 * WIDTH, WIDTH));
    }
    g.output("logits", x.layer_norm(-1, 1e-5).matmul(weights("head", WIDTH, BYTES)));
    g
}

fn heads(x: Value) -> Value {
    x.reshape(shape![x.dim(0), x.dim(1), HEADS, -1]).transpose(1, 2)
}
