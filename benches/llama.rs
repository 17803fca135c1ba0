//! Pleach's side of `benches/suite/llama.py`: the model of the example `generate`, on the CPU.
//!
//! Usage: `llama MODEL.gguf [TOKENS.json]`
//!
//! Without tokens it measures what `llama-bench` does, and with them what `llama-perplexity` does.

#[path = "../examples/generate/gguf.rs"]
mod gguf;
#[path = "../examples/generate/llama.rs"]
mod llama;

use std::fs;
use std::time::Instant;

use pleach::{DType, Engine, Graph, Placement, Tensor, Tuning, TuningMode, shape};
use serde_json::json;

use crate::llama::{Decoder, Model, Result};

const PROMPT: usize = 512;
const GENERATED: usize = 128;
const ROUNDS: usize = 3;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|own| own != "--bench").collect();
    let builder = Engine::builder().placement(Placement::Cpu);
    let engine = builder.tuning(Tuning::new(TuningMode::Off)).build()?;
    let report = match &arguments[..] {
        [path] => {
            let model = gguf::load(path.as_ref())?;
            let [prompt, generation] = rates(&engine, &model)?;
            json!({ "prompt": prompt, "generation": generation })
        }
        [path, tokens] => {
            let tokens: Vec<u32> = serde_json::from_slice(&fs::read(tokens)?)?;
            json!({ "perplexity": perplexity(&engine, &gguf::load(path.as_ref())?, &tokens)? })
        }
        _ => return Err("usage: llama MODEL.gguf [TOKENS.json]".into()),
    };
    println!("{report}");
    Ok(())
}

/// Tokens a second, for a prompt and one at a time: the median of the rounds after a first one.
fn rates(engine: &Engine, model: &Model) -> Result<[f64; 2]> {
    let mut session = engine.compile(&model.generator(PROMPT)?)?.session(pleach::NO_INPUTS)?;
    let mut rate = |steps: usize, length: usize| -> Result<f64> {
        let tokens = Tensor::from_fn(&[length], |at| model.config.eos_token_id.abs_diff(at as u32));
        let mut seconds = Vec::new();
        for _ in 0..=ROUNDS {
            let start = Instant::now();
            for step in 0..steps {
                session.set_dimension("past", step * length)?;
                session.run([("tokens", tokens.clone())])?;
            }
            seconds.push(start.elapsed().as_secs_f64());
        }
        seconds[1..].sort_by(f64::total_cmp);
        Ok((steps * length) as f64 / seconds[1 + ROUNDS / 2])
    };
    Ok([rate(1, PROMPT)?, rate(GENERATED, 1)?])
}

/// Over the second half of each whole prompt that `tokens` can be cut into.
fn perplexity(engine: &Engine, model: &Model, tokens: &[u32]) -> Result<f64> {
    let (graph, first, count) = (Graph::new(), PROMPT / 2, PROMPT / 2 - 1);
    let decoder = Decoder::new(&graph, model, PROMPT);
    let text = graph.input("tokens", DType::U32, shape!["new"]);
    let logits = decoder.logits(decoder.hidden(text)?.slice(0, first, count))?;
    let following = text.slice(0, first + 1, count).unsqueeze(1);
    graph.output("loss", -logits.log_softmax(-1).take_along(1, following).mean(0));

    let mut session = engine.compile(&graph)?.session(pleach::NO_INPUTS)?;
    session.set_dimension("past", 0)?;
    let mut total = 0.0;
    for prompt in tokens.chunks_exact(PROMPT) {
        let outputs = session.run([("tokens", Tensor::from(prompt.to_vec()))])?;
        total += f64::from(outputs["loss"].as_slice::<f32>()?[0]);
    }
    Ok((total / (tokens.len() / PROMPT) as f64).exp())
}
