//! Audits: now and then, a live run of an adopted kernel is held against the reference.
//!
//! An audited run stops after each launch that is due, while its operands are still in their buffers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pleach_graph::{Sizes, Tensor, Type};
use pleach_kernel::{Buffer, DeviceError};

use super::Failure;
use super::layout::Launches;

/// A launch that is audited once in so many runs.
pub(crate) struct Audit {
    launch: usize,
    period: u64,
    /// Each input of the launch's structure that is a constant: its buffer may hold it repacked.
    constants: Vec<Option<Tensor>>,
    runs: AtomicU64,
}

impl Audit {
    pub(super) fn new(launch: usize, period: u64, constants: Vec<Option<Tensor>>) -> Self {
        Self { launch, period, constants, runs: AtomicU64::new(0) }
    }
}

impl Launches {
    /// Counts a run, and gives the audits that fall on it.
    pub(super) fn due_audits(&self) -> Vec<&Audit> {
        let is_due =
            |audit: &&Audit| (audit.runs.fetch_add(1, Relaxed) + 1).is_multiple_of(audit.period);
        self.audits.iter().filter(is_due).collect()
    }

    pub(super) fn run_audited(
        &self,
        audits: &[&Audit],
        buffers: &[Buffer],
        sizes: &Sizes,
    ) -> Result<(), Failure> {
        let run = |first: usize, end: usize| {
            let sequence = self.device.runtime().sequence(&self.launches[first..end]);
            let issued = sequence.and_then(|mut sequence| {
                sequence.resize(sizes).and_then(|()| sequence.run(buffers))
            });
            issued.map_err(|error| self.blame(first, error))
        };
        let mut first = 0;
        for audit in audits {
            run(first, audit.launch + 1)?;
            self.judge(audit, buffers, sizes)?;
            first = audit.launch + 1;
        }
        run(first, self.launches.len())
    }

    fn judge(&self, audit: &Audit, buffers: &[Buffer], sizes: &Sizes) -> Result<(), Failure> {
        let (launch, pick) = (&self.launches[audit.launch], &self.launchers[audit.launch].pick);
        let Some(entry) = pick.entry() else { return Ok(()) };
        let shape = |ty: &Type| ty.shape.evaluate(sizes).unwrap_or_default();
        let download = |buffer: usize, ty: &Type| -> Result<Tensor, DeviceError> {
            self.device.runtime().download(&buffers[buffer], ty.dtype, &shape(ty))
        };
        let mut inputs = Vec::new();
        for (input, ty) in pick.structure.input_types().enumerate() {
            let hole = pick.wiring.inputs.iter().position(|&read| read == input);
            inputs.push(match (&audit.constants[input], hole) {
                (Some(tensor), _) => tensor.reshape(&shape(ty))?,
                (None, hole) => {
                    download(launch.inputs[hole.expect("only constants fill no hole")], ty)?
                }
            });
        }
        let outputs = launch.outputs.iter().zip(pick.structure.output_types());
        let results: Vec<_> =
            outputs.map(|(&buffer, ty)| download(buffer, ty)).collect::<Result<_, _>>()?;
        let audited = entry.kernel.audit(&pick.structure.outline, &inputs, &results, sizes);
        audited.map_err(|cause| Failure::Kernel { entry: Arc::clone(entry), cause })
    }
}
