//! Pleach's side of `benches/suite/speech.py`: a speech model on the CPU, at changing lengths.
//!
//! Usage: `speech MODEL.onnx CACHE_DIR WARM SENTENCE...`
//!
//! Each sentence is a folder of `.pb` inputs. The first `WARM` are spoken and tuned for. The rest, which
//! have other lengths, are then timed the first time that each is spoken.

use std::path::Path;
use std::time::Instant;

use pleach::{Engine, Placement, Tensor, Tuning, TuningMode, onnx};
use serde_json::json;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

fn inputs(folder: &Path) -> Outcome<Vec<(String, Tensor)>> {
    folder.read_dir()?.map(|file| Ok(onnx::read_tensor(file?.path())?)).collect()
}

fn main() -> Outcome<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|own| own != "--bench").collect();
    let [model, cache, warm, sentences @ ..] = &arguments[..] else {
        return Err("usage: speech MODEL.onnx CACHE_DIR WARM SENTENCE...".into());
    };
    let (warm, timed) = sentences.split_at_checked(warm.parse()?).ok_or("too few sentences")?;
    let builder = Engine::builder().placement(Placement::Cpu).cache_dir(cache);
    let engine = builder.tuning(Tuning::new(TuningMode::Blocking)).build()?;
    let program = engine.compile(&onnx::import(model)?)?;
    for sentence in warm {
        program.run(inputs(sentence.as_ref())?)?;
    }
    let mut reports = Vec::new();
    for sentence in timed {
        let (inputs, before) = (inputs(sentence.as_ref())?, engine.statistics());
        let start = Instant::now();
        let outputs = program.run(inputs)?;
        let (seconds, after) = (start.elapsed().as_secs_f64(), engine.statistics());
        let samples: usize = outputs.iter().map(|(_, waveform)| waveform.len()).sum();
        let compiled = after.compiled - before.compiled;
        reports.push(json!({ "seconds": seconds, "samples": samples, "compiled": compiled }));
    }
    println!("{}", json!(reports));
    Ok(())
}
