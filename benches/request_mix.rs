//! Pleach's side of `benches/suite/serving.py`: a sentence encoder on the CPU, at many lengths.
//!
//! Usage: `request_mix MODEL.onnx CACHE_DIR (mix THREADS | exact) LENGTH...`
//!
//! `mix` warms up, serves a request of each length, and fails if that compiled or tuned anything.
//! `exact` times each length's bucket beside a program compiled for that length alone.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use pleach::{DeviceKind, Engine, Placement, Program, ProgramOptions, Tensor, Tuning};
use serde_json::{Value, json};

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

const MAX_LENGTH: usize = 256;
const ROUNDS: usize = 15;

/// Runs one sentence, and gives the sum of the magnitudes in its last word's hidden state.
fn encode(program: &Program, length: usize) -> Outcome<f64> {
    let row = |word: fn(i64) -> i64| Tensor::from_fn(&[1, length], |i| word(i as i64));
    let outputs = program.run([
        ("input_ids", row(|i| 1000 + i * 97)),
        ("attention_mask", row(|_| 1)),
        ("token_type_ids", row(|_| 0)),
    ])?;
    let hidden = outputs["last_hidden_state"].as_slice::<f32>()?;
    Ok(hidden[hidden.len() - hidden.len() / length..].iter().map(|&x| f64::from(x.abs())).sum())
}

fn mix(engine: &Engine, program: &Program, threads: usize, lengths: &[usize]) -> Outcome<Value> {
    let (warm, cpu) = (engine.statistics(), engine.device(DeviceKind::Cpu)?);
    let (mut megabytes, mut checksum, start) = (Vec::new(), 0.0, Instant::now());
    for quarter in lengths.chunks(lengths.len().div_ceil(4).max(1)) {
        let next = AtomicUsize::new(0);
        let requests = || std::iter::from_fn(|| quarter.get(next.fetch_add(1, Relaxed)));
        let work = || requests().map(|&length| encode(program, length)).sum::<Outcome<f64>>();
        checksum += std::thread::scope(|scope| {
            let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
            workers.into_iter().map(|own| own.join().expect("no panic")).sum::<Outcome<f64>>()
        })?;
        megabytes.push((cpu.memory().in_use + cpu.memory().pooled) >> 20);
    }
    let per_second = lengths.len() as f64 / start.elapsed().as_secs_f64();
    if engine.statistics() != warm {
        return Err(format!("it went from {warm:?} to {:?}", engine.statistics()).into());
    }
    Ok(json!({ "per_second": per_second, "checksum": checksum, "megabytes": megabytes }))
}

/// The median milliseconds of each program, which take turns.
fn race(programs: [&Program; 2], length: usize) -> Outcome<[f64; 2]> {
    let mut times = [[0.0; ROUNDS]; 2];
    for round in 0..ROUNDS {
        for (program, times) in programs.iter().zip(&mut times) {
            encode(program, length)?;
            let start = Instant::now();
            encode(program, length)?;
            times[round] = start.elapsed().as_secs_f64() * 1e3;
        }
    }
    times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
    Ok(times.map(|times| times[ROUNDS / 2]))
}

fn main() -> Outcome<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|own| own != "--bench").collect();
    let [model, cache, mode, numbers @ ..] = &arguments[..] else {
        eprintln!("request_mix is run by benches/suite/serving.py");
        return Ok(());
    };
    let numbers = numbers.iter().map(|number| number.parse()).collect::<Result<Vec<usize>, _>>()?;
    let builder = Engine::builder().placement(Placement::Cpu).cache_dir(cache);
    let engine = builder.tuning(Tuning::default().budget(None)).build()?;
    let graph = pleach::onnx::import(model)?;
    let compile = |lengths| {
        let options = ProgramOptions::new().range("batch_size", 1..=1);
        engine.compile_with(&graph, options.range("sequence_length", lengths))
    };
    let program = compile(1..=MAX_LENGTH)?;
    program.warm_up()?;
    let report = match (mode.as_str(), &numbers[..]) {
        ("mix", [threads, lengths @ ..]) => mix(&engine, &program, *threads, lengths)?,
        ("exact", lengths) => {
            let compare = |&length: &usize| {
                let [bucket_ms, exact_ms] = race([&program, &compile(length..=length)?], length)?;
                Ok(json!({ "length": length, "bucket_ms": bucket_ms, "exact_ms": exact_ms }))
            };
            lengths.iter().map(compare).collect::<Outcome<_>>()?
        }
        _ => return Err(format!("{mode:?} is neither `mix THREADS` nor `exact`").into()),
    };
    println!("{report}");
    Ok(())
}
