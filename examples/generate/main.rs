//! Streamed text from a language model that is built with the graph API, with its keys and values
//! kept as a session's state.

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
use pleach::Tensor;

use crate::llama::{Model, Weight};

const REPOSITORY: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// What the model was trained to see before a conversation.
const SYSTEM: &str = "You are a helpful AI assistant named SmolLM, trained by Hugging Face";

/// Answers a prompt, always taking the likeliest token.
#[derive(Parser)]
struct Arguments {
    /// What to ask
    prompt: String,
    /// The most tokens to give
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u16).range(1..))]
    tokens: u16,
    /// Print the tokens' numbers instead of their text
    #[arg(long)]
    ids: bool,
    /// Take the weights from this GGUF file, of a Llama with the same tokenizer
    #[arg(long, value_name = "FILE")]
    gguf: Option<PathBuf>,
    #[command(flatten)]
    options: hub::Options,
}

fn main() -> ExitCode {
    hub::exit_with(generate(Arguments::parse()))
}

fn generate(Arguments { prompt, tokens: limit, ids, gguf, options }: Arguments) -> hub::Result<()> {
    let tokenizer = options.tokenizer(REPOSITORY)?;
    let turn = |role, text| format!("<|im_start|>{role}\n{text}<|im_end|>\n");
    let chat = turn("system", SYSTEM) + &turn("user", &prompt) + "<|im_start|>assistant\n";
    let mut new = tokenizer.encode(chat, false)?.get_ids().to_vec();

    let model = gguf.map_or_else(|| published(&options), |path| gguf::load(&path))?;
    // Rounded up, so that prompts of about one length share their tuning.
    let capacity = (new.len() + usize::from(limit)).next_power_of_two();
    let program = options.engine()?.compile(&model.generator(capacity)?)?;
    let mut session = program.session(pleach::NO_INPUTS)?;

    let (mut past, mut times) = (0, Vec::new());
    let mut text = tokenizer.decode_stream(true);
    for _ in 0..limit {
        let start = Instant::now();
        session.set_dimension("past", past)?;
        past += new.len();
        let next = session.run([("tokens", Tensor::from(new))])?["next"].as_slice::<u32>()?[0];
        times.push(start.elapsed());
        let piece = if ids { Some(format!("{next} ")) } else { text.step(next)? };
        write!(io::stdout(), "{}", piece.unwrap_or_default())?;
        io::stdout().flush()?;
        if next == model.config.eos_token_id {
            break;
        }
        new = vec![next];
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

/// The first step reads the whole prompt. Later slow ones compile for a new range of lengths.
fn report(times: &mut [Duration]) {
    let total: Duration = times.iter().sum();
    let slowest = times[1..].iter().max().copied().unwrap_or_default();
    times.sort();
    let rate = times[(times.len() - 1) / 2].as_secs_f64().recip();
    eprintln!("{rate:.1} tokens per second (median of {} steps, {total:.1?} in all)", times.len());
    eprintln!("the slowest step after the first took {slowest:.1?}");
}
