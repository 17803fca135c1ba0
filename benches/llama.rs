//! Pleach's side of `benches/suite/llama.py`: the model of the example `generate`.
//!
//! Usage: `llama cpu|wgpu MODEL.gguf [TOKENS.json]`
//!
//! Without tokens it measures what `llama-bench` does, and with them what `llama-perplexity` does.

#[path = "../examples/generate/generator.rs"]
mod generator;
#[path = "../examples/generate/gguf.rs"]
mod gguf;
#[path = "../examples/generate/llama.rs"]
mod llama;

use std::fs;
use std::time::Instant;

use pleach::{DType, Engine, Graph, Placement, Tensor, Tuning, TuningMode};
use serde_json::json;

use crate::generator::Generator;
use crate::llama::{Decoder, Model, Result};

const PROMPT: usize = 512;
const GENERATED: usize = 128;
const ROUNDS: usize = 3;

const USAGE: &str = "usage: llama cpu|wgpu MODEL.gguf [TOKENS.json]";

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|own| own != "--bench").collect();
    let builder = Engine::builder().placement(match arguments.first().map(String::as_str) {
        Some("cpu") => Placement::Cpu,
        Some("wgpu") => Placement::Wgpu,
        _ => return Err(USAGE.into()),
    });
    let engine = builder.tuning(Tuning::new(TuningMode::Off)).build()?;
    let report = match &arguments[1..] {
        [path] => {
            let model = gguf::load(path.as_ref())?;
            let [prompt, generation, singly] = rates(&engine, &model)?;
            json!({ "prompt": prompt, "generation": generation, "singly": singly })
        }
        [path, tokens] => {
            let tokens: Vec<u32> = serde_json::from_slice(&fs::read(tokens)?)?;
            json!({ "perplexity": perplexity(&engine, &gguf::load(path.as_ref())?, &tokens)? })
        }
        _ => return Err(USAGE.into()),
    };
    println!("{report}");
    Ok(())
}

/// Tokens a second: for a prompt, generated in one run, and with the host reading each before the next.
/// Each is given for the rounds after a first one.
fn rates(engine: &Engine, model: &Model) -> Result<[Vec<f64>; 3]> {
    let mut generator = Generator::new(engine, model, PROMPT, None)?;
    let mut rate = |length: usize, runs: usize, count: usize| -> Result<Vec<f64>> {
        let prompt =
            Vec::from_iter((0..length as u32).map(|at| model.config.eos_token_id.abs_diff(at)));
        let mut seconds = Vec::new();
        for _ in 0..=ROUNDS {
            let start = Instant::now();
            generator.begin(&prompt)?;
            (0..runs).try_for_each(|_| generator.extend(count).map(drop))?;
            seconds.push(start.elapsed().as_secs_f64());
        }
        Ok(Vec::from_iter(seconds[1..].iter().map(|own| (length - 1 + runs * count) as f64 / own)))
    };
    Ok([rate(PROMPT, 1, 1)?, rate(1, 1, GENERATED)?, rate(1, GENERATED, 1)?])
}

/// Over the second half of each whole prompt that `tokens` can be cut into.
fn perplexity(engine: &Engine, model: &Model, tokens: &[u32]) -> Result<f64> {
    let (graph, first, count) = (Graph::new(), PROMPT / 2, PROMPT / 2 - 1);
    let decoder = Decoder::new(
        &graph,
        model,
        PROMPT,
        graph.scalar(DType::I32, 0),
        [PROMPT.into(), PROMPT.into()],
    );
    let text = graph.input("tokens", DType::U32, [PROMPT]);
    let logits = decoder.logits(decoder.hidden(text)?.slice(0, first, count))?;
    let following = text.slice(0, first + 1, count).unsqueeze(1);
    graph.output("loss", -logits.log_softmax(-1).take_along(1, following).mean(0));

    let mut session = engine.compile(&graph)?.session(pleach::NO_INPUTS)?;
    let mut total = 0.0;
    for prompt in tokens.chunks_exact(PROMPT) {
        let outputs = session.run([("tokens", Tensor::from(prompt.to_vec()))])?;
        total += f64::from(outputs["loss"].as_slice::<f32>()?[0]);
    }
    Ok((total / (tokens.len() / PROMPT) as f64).exp())
}
