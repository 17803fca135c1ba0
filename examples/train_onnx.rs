//! Trains an ONNX model whose output is its `loss`, and prints the losses, times and memory as JSON.
//!
//!     train_onnx MODEL BATCHES STEPS RATE cpu|wgpu [CHECKPOINT]
//!
//! `BATCHES` is a safetensors file with each input's batches along a first axis. They are taken in turn.

mod adam;

use std::error::Error;
use std::time::Instant;

use pleach::{DeviceKind, Engine, Placement, Tensor, TensorError};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, batches, steps, rate, device, checkpoint @ ..] = &arguments[..] else {
        return Err("usage: train_onnx MODEL BATCHES STEPS RATE cpu|wgpu [CHECKPOINT]".into());
    };
    let (placement, kind) = match device.as_str() {
        "cpu" => (Placement::Cpu, DeviceKind::Cpu),
        "wgpu" => (Placement::Wgpu, DeviceKind::Wgpu),
        other => return Err(format!("{other:?} is neither cpu nor wgpu").into()),
    };
    let (batches, engine) =
        (pleach::load_tensors(batches)?, Engine::builder().placement(placement).build()?);
    let device = engine.device(kind)?;

    let (resident, started) = (peak_resident_bytes(), Instant::now());
    let graph = pleach::onnx::import(model)?;
    let loss = graph.find_output("loss").ok_or("the model has no output called loss")?;
    let weights = adam::minimise(&graph, loss, rate.parse()?);
    let program = engine.compile(&graph)?;
    let mut session = program.session(weights)?;
    let mut loading = started.elapsed();

    let (mut losses, mut times_ms, mut bytes) = (Vec::new(), Vec::new(), 0);
    for step in 0..steps.parse()? {
        let batch = batches.iter().map(|(name, all)| Ok((name, nth(all, step)?)));
        let (batch, clock) = (batch.collect::<Result<Vec<_>, TensorError>>()?, Instant::now());
        let outputs = session.run(batch)?;
        losses.push(outputs["loss"].get(0).to_f64());
        times_ms.push((std::mem::take(&mut loading) + clock.elapsed()).as_secs_f64() * 1e3);
        bytes = bytes.max(device.memory().in_use);
        program.wait_for_tuning();
    }
    checkpoint.iter().try_for_each(|path| session.save(path))?;
    let growth = peak_resident_bytes().zip(resident).map(|(after, before)| after - before);
    let bytes = if kind == DeviceKind::Cpu { growth } else { Some(bytes) };
    println!("{}", serde_json::json!({ "losses": losses, "times_ms": times_ms, "bytes": bytes }));
    Ok(())
}

/// The most memory that this process has had so far, on Linux.
fn peak_resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.split_once("VmHWM:")?.1.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? << 10)
}

/// The batch for `step`.
fn nth(all: &Tensor, step: usize) -> Result<Tensor, TensorError> {
    let (&count, shape) = all.shape().split_first().unwrap_or((&1, &[]));
    let bytes = all.bytes().len() / count.max(1);
    Tensor::from_bytes(all.dtype(), shape, &all.bytes()[step % count.max(1) * bytes..][..bytes])
}
