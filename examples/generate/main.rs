//! Streamed text from a language model that is built with the graph API, with its keys and values
//! kept as a session's state.

mod generator;
mod gguf;
#[path = "../hub/mod.rs"]
mod hub;
mod llama;

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;

use crate::generator::{Generator, Sampling};
use crate::llama::{Model, Weight};

const REPOSITORY: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// What the model was trained to see before a conversation.
const SYSTEM: &str = "You are a helpful AI assistant named SmolLM, trained by Hugging Face";

/// The tokens that are made before any of them is shown. A GPU makes them without the host.
const BURST: usize = 8;

/// Answers a prompt.
#[derive(Parser)]
struct Arguments {
    /// What to ask
    prompt: String,
    /// The most tokens to give
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u16).range(1..))]
    tokens: u16,
    /// Draw each token at this temperature, instead of taking the likeliest
    #[arg(long, value_parser = positive)]
    temperature: Option<f64>,
    /// How many of the likeliest tokens to draw from
    #[arg(long, default_value_t = 40, requires = "temperature", value_parser = clap::value_parser!(u16).range(1..))]
    top_k: u16,
    /// What the draws follow from
    #[arg(long, default_value_t = 0, requires = "temperature")]
    seed: u32,
    /// Print the tokens' numbers instead of their text
    #[arg(long)]
    ids: bool,
    /// Take the weights from this GGUF file, of a Llama with the same tokenizer
    #[arg(long, value_name = "FILE")]
    gguf: Option<PathBuf>,
    #[command(flatten)]
    options: hub::Options,
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&number| number > 0.0).ok_or("it must be a number above 0")
}

fn main() -> ExitCode {
    hub::exit_with(generate(Arguments::parse()))
}

fn generate(arguments: Arguments) -> hub::Result<()> {
    let Arguments { prompt, tokens, temperature, top_k, seed, ids, gguf, options } = arguments;
    let tokenizer = options.tokenizer(REPOSITORY)?;
    let turn = |role, text| format!("<|im_start|>{role}\n{text}<|im_end|>\n");
    let chat = turn("system", SYSTEM) + &turn("user", &prompt) + "<|im_start|>assistant\n";
    let prompt = tokenizer.encode(chat, false)?.get_ids().to_vec();

    let model = gguf.map_or_else(|| published(&options), |path| gguf::load(&path))?;
    // Rounded up, so that prompts of about one length share their tuning.
    let capacity = (prompt.len() + usize::from(tokens)).next_power_of_two();
    let sampling =
        temperature.map(|temperature| Sampling { temperature, likeliest: top_k.into(), seed });
    let mut generator = Generator::new(&options.engine()?, &model, capacity, sampling)?;
    generator.begin(&prompt)?;

    let (mut left, mut times) = (usize::from(tokens), Vec::new());
    let mut text = tokenizer.decode_stream(true);
    'answer: while left > 0 {
        let (start, count) = (Instant::now(), if times.is_empty() { 1 } else { left.min(BURST) });
        let burst = generator.extend(count)?;
        times.push(start.elapsed() / count as u32);
        left -= count;
        for token in burst {
            let piece = if ids { Some(format!("{token} ")) } else { text.step(token)? };
            write!(io::stdout(), "{}", piece.unwrap_or_default())?;
            io::stdout().flush()?;
            if token == model.config.eos_token_id {
                break 'answer;
            }
        }
    }
    writeln!(io::stdout())?;
    report(&mut times);
    Ok(())
}

fn published(options: &hub::Options) -> hub::Result<Model> {
    let config = serde_json::from_slice(&fs::read(options.file(REPOSITORY, "config.json")?)?)?;
    let tensors = pleach::load_tensors(options.file(REPOSITORY, "model.safetensors")?)?;
    let weights = tensors.into_iter().map(|(name, tensor)| (name, Weight { tensor, format: None }));
    Ok(Model { config, weights: weights.collect() })
}

/// `times` are for a token of each burst. The first reads the whole prompt, and later slow ones compile
/// for a new range of lengths.
fn report(times: &mut [Duration]) {
    eprintln!("the first token took {:.1?}", times[0]);
    let later = &mut times[1..];
    later.sort();
    if let Some(median) = later.get(later.len() / 2) {
        eprintln!("then {:.1} tokens per second (the median burst)", median.as_secs_f64().recip());
    }
}
