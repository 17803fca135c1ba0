//! What adoption and telemetry cost a program that gains nothing from them.
//!
//!     cargo bench --bench overheads -- LARGE.onnx SMALL.onnx
//!
//! The first model is compiled beside 1,000 patterns that do not match it. The second, whose
//! dimensions must be numbers, is run with a detailed feed. `benches/suite/compare.py --keep`
//! leaves suitable ones: `minilm` and `lstm_steps`.

use std::error::Error;
use std::time::{Duration, Instant};

use pleach::{Engine, EngineBuilder, Feed, Kernel, Pattern, Placement, Scalar, Tensor, Value};

const PATTERNS: usize = 1000;

type Step = (for<'g> fn(Value<'g>) -> Value<'g>, fn(f32) -> f32);

/// Ops that transformers are full of, so that the matcher has to look.
const STEPS: [Step; 6] = [
    (|x| x + 0.3, |x| x + 0.3),
    (|x| x * 0.75, |x| x * 0.75),
    (|x| x.exp(), f32::exp),
    (|x| x.sqrt(), f32::sqrt),
    (|x| x.tanh(), f32::tanh),
    (|x| x / (x + 1.5), |x| x / (x + 1.5)),
];

/// The kernel for the chain of four steps that `number` spells.
fn chain(number: usize) -> Result<Kernel, Box<dyn Error>> {
    let steps = [0, 1, 2, 3].map(|digit| STEPS[number / STEPS.len().pow(digit) % STEPS.len()]);
    let pattern = Pattern::new(|[x]| steps.iter().fold(x, |x, step| step.0(x)))?;
    let kernel = Kernel::cpu(&format!("chain {number}"), pattern, move |call| {
        for (y, &x) in call.output::<f32>(0).iter_mut().zip(call.input::<f32>(0)) {
            *y = steps.iter().fold(x, |x, step| step.1(x));
        }
    });
    Ok(kernel.domain(0, 0.1..=0.3).gate("between(0, 0, 1, 4) and between(0, 1, 1, 4)".parse()?))
}

fn on_cpu() -> EngineBuilder {
    Engine::builder().placement(Placement::Cpu).tuning(pleach::TuningMode::Blocking)
}

/// Times the two in turns, and prints their medians and the median of their ratios.
fn compare(what: &str, rounds: usize, work: impl Fn(usize)) {
    let time = |side| {
        let start = Instant::now();
        work(side);
        start.elapsed()
    };
    let pair = |round: usize| {
        let (first, second) = (time(round % 2), time(1 - round % 2));
        if round.is_multiple_of(2) { (first, second) } else { (second, first) }
    };
    let pairs: Vec<(Duration, Duration)> = (0..rounds).map(pair).collect();
    let median = |of: fn(&(Duration, Duration)) -> f64| {
        let mut values: Vec<_> = pairs.iter().map(of).collect();
        values.sort_by(f64::total_cmp);
        values[rounds / 2]
    };
    let (without, with) =
        (median(|p| p.0.as_secs_f64() * 1e3), median(|p| p.1.as_secs_f64() * 1e3));
    let added = median(|(without, with)| with.div_duration_f64(*without) - 1.0) * 100.0;
    println!("{what}: {without:.3} ms without, {with:.3} ms with, {added:+.1}%");
}

fn patterns(model: &str) -> Result<(), Box<dyn Error>> {
    let (graph, engines) = (pleach::onnx::import(model)?, [on_cpu().build()?, on_cpu().build()?]);
    for number in 0..PATTERNS {
        engines[1].adopt(chain(number)?)?;
    }
    assert_eq!(engines[1].compile(&graph)?.explain()?.unmatched.len(), PATTERNS);
    compare("compiling, and 1,000 patterns", 101, |side| {
        engines[side].compile(&graph).expect("it compiled above");
    });
    Ok(())
}

fn telemetry(model: &str) -> Result<(), Box<dyn Error>> {
    let (graph, folder) = (pleach::onnx::import(model)?, tempfile::tempdir()?);
    // With one cache, both engines run the same kernels.
    let cached = || on_cpu().cache_dir(folder.path().join("cache"));
    let feed = Feed::directory(folder.path().join("feed")).interval(Duration::from_millis(100));
    let programs =
        [cached().build()?.compile(&graph)?, cached().telemetry(feed).build()?.compile(&graph)?];
    let mut inputs = Vec::new();
    for (name, ty) in programs[0].inputs() {
        let shape = ty.shape.iter().map(|dim| dim.known().map(|size| size as usize));
        let shape: Vec<_> = shape.collect::<Option<_>>().ok_or("a dimension has a name")?;
        let value = |i: usize| Scalar::Float((i as f64).sin() / 8.0);
        inputs.push((name, Tensor::from_scalars(ty.dtype, &shape, value)));
    }
    let run = |side: usize| programs[side].run(inputs.iter().map(|(name, x)| (name, x))).map(drop);
    (0..2).try_for_each(run)?;
    compare("100 runs, and a detailed feed", 501, |side| {
        (0..100).try_for_each(|_| run(side)).expect("it ran above");
    });
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let models: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect();
    let [large, small] = &models[..] else {
        return Err("usage: cargo bench --bench overheads -- LARGE.onnx SMALL.onnx".into());
    };
    patterns(large)?;
    telemetry(small)
}
