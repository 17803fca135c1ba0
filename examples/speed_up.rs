//! From a published model's feed to a rewrite that makes the whole model faster.
//!
//! Piper's attention has a table of nine relative positions. The exported graph pads it with zeros to
//! twice the length of the text, and multiplies by all of that. On a long text the feed shows the cost.

#[allow(dead_code, reason = "it needs no tokenizer")]
mod hub;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use pleach::telemetry::{Filter, Ranking};
use pleach::{Feed, Kernel, Program, ProgramOptions, Tensor, TuningMode};

const REPOSITORY: &str = "rhasspy/piper-voices";
const VOICE: &str = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx";

/// The voice's numbers for a few sounds, which are repeated to the length of a paragraph.
const SOUNDS: [i64; 12] = [20, 0, 59, 0, 24, 0, 27, 0, 100, 0, 3, 0];
const LENGTH: usize = 1000;
const TURNS: usize = 11;

/// The feed's pattern, with names of our own. Row `i` of `skewed` has key `i` in column `n`.
const SKEWED: &str = "
    input sums: f32[batch, 2, n, 96]
    input weights: f32[batch, 2, n, n]
    input table: f32[1, 9, 96]
    %flat = reshape(pad(weights, 0.0, axis=3, before=0, after=n - 1), shape=[batch, 2, 2 * n * n - n])
    %skewed = reshape(pad(%flat, 0.0, axis=2, before=n, after=0), shape=[batch, 2, n, 2 * n])";
const AS_EXPORTED: &str = "
    %padded = reshape(pad(table, 0.0, axis=1, before=n - 5, after=n - 5), shape=[1, 1, 2 * n - 1, 96])
    output y = add(sums, matmul(slice(%skewed, axis=3, start=1, length=2 * n - 1), %padded))";
const WITHOUT_THE_ZEROS: &str = "
    output y = add(sums, matmul(slice(%skewed, axis=3, start=n - 4, length=9), table))";

/// Finds a kernel that Piper wants, adopts it, and times the model with and without.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: hub::Options,
}

fn main() -> ExitCode {
    hub::exit_with(speed_up(Arguments::parse()))
}

fn speed_up(Arguments { options }: Arguments) -> hub::Result<()> {
    let (feed, records) = Feed::channel(1 << 14);
    let engine = options.builder()?.tuning(TuningMode::Blocking).telemetry(feed).build()?;
    let graph = pleach::onnx::import(options.file(REPOSITORY, VOICE)?)?;
    let program = engine.compile(&graph)?;
    (0..3).try_for_each(|_| speak(&program).map(drop))?;

    engine.flush_telemetry()?;
    let mut ranking = Ranking::new(Filter::new());
    records.try_iter().for_each(|record| ranking.add(&record));
    for (rank, row) in (1..).zip(ranking.rows()).take(5) {
        let (lost, ops) = (row.lost_ms.unwrap_or(0.0), row.ops.unwrap_or_default());
        println!("{rank}. {lost:6.1} ms to win in {ops}");
    }

    // Pinned plans stay as they are, so that both can be timed in turns.
    let pinned = ProgramOptions::new().pinned_plans(program.pin_plans()?);
    let before = engine.compile_with(&graph, pinned)?;
    engine.adopt(band_product()?)?;
    let ((expected, _), (samples, _)) = (speak(&before)?, speak(&program)?);
    let pairs = expected.scalars().zip(samples.scalars());
    let difference = pairs.map(|(a, b)| (a.to_f64() - b.to_f64()).abs()).fold(0.0, f64::max);
    if samples.len() != expected.len() || difference > 1e-3 {
        return Err(format!("the speech has changed, by up to {difference}").into());
    }

    let mut least = [Duration::MAX; 2];
    for _ in 0..TURNS {
        for (least, program) in least.iter_mut().zip([&before, &program]) {
            *least = speak(program)?.1.min(*least);
        }
    }
    let ([before, after], gain) = (least, least[0].div_duration_f64(least[1]));
    println!(
        "A run took {before:.0?}. With the rewrite it takes {after:.0?}: {gain:.2} times as fast."
    );
    Ok(())
}

fn band_product() -> hub::Result<Kernel> {
    let pattern = |rest| [SKEWED, rest].concat().parse();
    let kernel =
        Kernel::rewrite("band product", pattern(AS_EXPORTED)?, pattern(WITHOUT_THE_ZEROS)?);
    // An infinite weight would turn the zeros into NaN.
    Ok(kernel.gate("between(1, -1, 5, 32768)".parse()?).domain(1, 0.0..=1.0))
}

/// The samples, without noise, and the time that they took.
fn speak(program: &Program) -> hub::Result<(Tensor, Duration)> {
    let start = Instant::now();
    let outputs = program.run([
        ("input", Tensor::from_fn(&[1, LENGTH], |at| SOUNDS[at % SOUNDS.len()])),
        ("input_lengths", Tensor::from(vec![LENGTH as i64])),
        ("scales", Tensor::from(vec![0.0_f32, 1.0, 0.0])),
    ])?;
    Ok((outputs["output"].clone(), start.elapsed()))
}
