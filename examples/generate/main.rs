//! Streamed text from a language model that is built with the graph API, with its keys and values
//! kept as a session's state.

#[path = "../hub/mod.rs"]
mod hub;
mod llama;

use std::fs;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use pleach::Tensor;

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
    #[command(flatten)]
    options: hub::Options,
}

fn main() -> ExitCode {
    hub::exit_with(generate(Arguments::parse()))
}

fn generate(Arguments { prompt, tokens: limit, ids, options }: Arguments) -> hub::Result<()> {
    let tokenizer = options.tokenizer(REPOSITORY)?;
    let turn = |role, text| format!("<|im_start|>{role}\n{text}<|im_end|>\n");
    let chat = turn("system", SYSTEM) + &turn("user", &prompt) + "<|im_start|>assistant\n";
    let mut new = tokenizer.encode(chat, false)?.get_ids().to_vec();

    let config = fs::read(options.file(REPOSITORY, "config.json")?)?;
    let config: llama::Config = serde_json::from_slice(&config)?;
    // Rounded up, so that prompts of about one length share their tuning.
    let capacity = (new.len() + usize::from(limit)).next_power_of_two();
    let weights = options.file(REPOSITORY, "model.safetensors")?;
    let graph = llama::build(&config, &fs::read(weights)?, capacity)?;
    let mut session = options.engine()?.compile(&graph)?.session(pleach::NO_INPUTS)?;

    let (mut seen, mut times) = (Vec::<u32>::new(), Vec::new());
    let mut text = tokenizer.decode_stream(true);
    for _ in 0..limit {
        let start = Instant::now();
        let inputs = [("seen", Tensor::from(seen.clone())), ("tokens", Tensor::from(new.clone()))];
        let next = session.run(inputs)?["next"].as_slice::<u32>()?[0];
        times.push(start.elapsed());
        let piece = if ids { Some(format!("{next} ")) } else { text.step(next)? };
        write!(io::stdout(), "{}", piece.unwrap_or_default())?;
        io::stdout().flush()?;
        if next == config.eos_token_id {
            break;
        }
        seen.append(&mut new);
        new.push(next);
    }
    writeln!(io::stdout())?;
    report(&mut times);
    Ok(())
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
