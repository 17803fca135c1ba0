//! The probe, which a driver must pass before it is trusted.
//!
//! A few *trials* run small shaders whose results are known. Each wrong result names its *suspects*:
//! the [`Flaw`]s that could explain it. The first that is not yet avoided is avoided from then on,
//! and the trials run again. A driver that is still wrong with no suspect left is refused.

mod formulas;
mod record;
mod subgroups;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use pleach_graph::{Sizes, Tensor};
use pleach_kernel::{Buffer, DeviceError, Launch, Sequence};
use pleach_platform::in_parallel;

pub(super) use self::record::Record;
use super::executable::Executable;
use super::gpu::Gpu;
use super::sequence::GpuSequence;
use crate::codegen::{Capabilities, Flaw};

/// A wrong result.
struct Finding {
    /// In the order in which to try avoiding them.
    suspects: &'static [Flaw],
    evidence: String,
}

type Trial = fn(&Arc<Gpu>) -> Result<Vec<Finding>, DeviceError>;

/// Each trial, and the suspects if its shader does not compile.
const TRIALS: [(Trial, &[Flaw]); 3] = [
    (formulas::in_32_bits, &[Flaw::U16]),
    (formulas::in_f64, &[Flaw::F64]),
    (subgroups::layout, &[Flaw::Subgroups]),
];

/// `caps` less what the driver gets wrong, or why it cannot be used. `open` gives the device as if it
/// had some capabilities.
pub(super) fn trusted(
    mut caps: Capabilities,
    open: impl Fn(Capabilities) -> Result<Gpu, DeviceError>,
) -> Result<Capabilities, String> {
    loop {
        let findings = open(caps.clone()).and_then(|gpu| run_trials(&Arc::new(gpu)));
        let findings = findings.map_err(|error| error.to_string())?;
        let Some(first) = findings.first() else { return Ok(caps) };
        let avoided = caps.flaws.clone();
        for Finding { suspects, evidence } in &findings {
            if let Some(&flaw) = suspects.iter().find(|flaw| !avoided.contains(flaw)) {
                tracing::info!("the driver may have the flaw {flaw:?}: {evidence}");
                caps.avoid(flaw);
            }
        }
        if caps.flaws == avoided {
            return Err(format!("its driver is faulty: {}", first.evidence));
        }
    }
}

/// Side by side, since nearly all of a trial's time goes to the driver's compiler.
fn run_trials(gpu: &Arc<Gpu>) -> Result<Vec<Finding>, DeviceError> {
    let outcomes = in_parallel(TRIALS.len(), TRIALS.iter(), |(run, suspects)| match run(gpu) {
        Err(error @ DeviceError::Compile(_)) => {
            Ok(vec![Finding { suspects, evidence: error.to_string() }])
        }
        found => found,
    });
    Ok(outcomes.into_iter().collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
}

/// Runs `executable` once, and gives the bytes of its outputs, which have these `sizes`.
fn launch(
    executable: Executable,
    inputs: &[Tensor],
    sizes: &[usize],
) -> Result<Vec<Vec<u8>>, DeviceError> {
    let gpu = executable.gpu.clone();
    let inputs = inputs.iter().map(|input| gpu.upload(input.bytes()));
    let outputs = sizes.iter().map(|&bytes| gpu.allocate(bytes as u64));
    let own = inputs.chain(outputs).collect::<Result<Vec<_>, _>>()?;
    let first_output = own.len() - sizes.len();
    let (inputs, outputs) = ((0..first_output).collect(), (first_output..own.len()).collect());
    let launch = Launch { compiled: Arc::new(executable), inputs, outputs };
    let mut sequence = GpuSequence::new(&gpu, &[launch])?;
    sequence.resize(&Sizes::default())?;
    sequence.run(&Vec::from_iter(own.iter().map(|buffer| Buffer::Device(buffer.clone()))))?;
    let mut results = Vec::from_iter(sizes.iter().map(|&bytes| vec![0; bytes]));
    for (buffer, bytes) in own[first_output..].iter().zip(&mut results) {
        gpu.download(&buffer.raw, 0, bytes)?;
    }
    Ok(results)
}
