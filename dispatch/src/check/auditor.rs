//! Holds the results of a user's kernel against its *twin*, which is the same primitives by generated
//! kernels. Every element is compared, and the judge settles the greatest differences. It also judges
//! a sample, since the twin could be wrong in the same way.

use std::sync::Arc;

use pleach_fusion::flow::Signature;
use pleach_graph::reference::{Judge, JudgeError, Verdict};
use pleach_graph::{DeviceKind, GraphError, Origin, Sizes, Tensor};
use pleach_plan::{Data, Device, Run, RunError, contain};

use super::Digest;
use crate::{Dispatcher, Subprogram, UserKernel};

/// The elements of one output that are judged beside a twin's, and where there is no twin.
const SAMPLES: usize = 256;
const SAMPLES_ALONE: usize = 8192;

/// The differences in one output that are judged.
const SUSPECTS: usize = 32;

/// The work that the judge may do on one set of results: a fraction of a second.
const BUDGET: u64 = 150_000_000;

/// Where the judge is too slow to tell, results this near the twin's are right, and this far are wrong.
const NEAR: f64 = 1e-3;
const FAR: f64 = 0.1;

/// Judges one kernel as one signature: its own pattern, or a part of a graph.
pub struct Auditor {
    /// What the kernel computes.
    pub signature: Arc<Signature>,
    twin: Option<Subprogram>,
    threads: usize,
}

/// What some inputs should give.
pub(crate) struct Expectation {
    judge: Judge,
    twin: Option<Vec<Digest>>,
    threads: usize,
}

impl Auditor {
    /// One for a kernel that runs on `device`, at about `sizes`.
    pub(crate) fn new(
        dispatcher: &Arc<Dispatcher>,
        signature: &Arc<Signature>,
        device: &Device,
        sizes: &Sizes,
    ) -> Self {
        let body = signature.body();
        let cpu =
            dispatcher.devices.first_of(DeviceKind::Cpu).ok().filter(|_| device.info().software);
        // The judge has an opaque op's whole result anyway.
        let twin = (!body.has_opaque_ops())
            .then(|| Subprogram::new(dispatcher, body, cpu.as_ref().unwrap_or(device), sizes).ok());
        Self { signature: Arc::clone(signature), twin: twin.flatten(), threads: dispatcher.threads }
    }

    /// `None` if the graph has no value on `inputs`, as when an index is out of range.
    pub(crate) fn expect(
        &self,
        inputs: &[Tensor],
        sizes: &Sizes,
        tolerance: f64,
    ) -> Option<Expectation> {
        let mut judge = contain(|| Judge::new(self.signature.body(), inputs, sizes)).ok()?.ok()?;
        judge.set_tolerance(tolerance);
        let inputs: Vec<Data> = inputs.iter().cloned().map(Data::Host).collect();
        let twin = match self.twin.as_ref().map(|own| own.runner().run(Run::new(sizes), &inputs)) {
            Some(Err(RunError::BadIndex(_))) => return None,
            twin => twin.and_then(Result::ok),
        };
        let digests = |all: Vec<_>| all.iter().map(|own| Digest::of(own, self.threads)).collect();
        Some(Expectation { judge, twin: twin.map(digests), threads: self.threads })
    }

    /// Holds the `results` of a live run of `kernel` against its `inputs`.
    pub fn audit(
        &self,
        kernel: &UserKernel,
        inputs: &[Tensor],
        results: &[Tensor],
        sizes: &Sizes,
    ) -> Result<(), String> {
        let expectation = self.expect(inputs, sizes, kernel.recipe.tolerance);
        expectation.map_or(Ok(false), |mut own| own.judge(kernel, results)).map(drop).map_err(
            |wrong| {
                format!("an audit on {}: {wrong}", kernel.describe_inputs(&self.signature, sizes))
            },
        )
    }
}

impl Expectation {
    /// Whether `results` are shown to be right; or what is wrong with them.
    pub(crate) fn judge(
        &mut self,
        kernel: &UserKernel,
        results: &[Tensor],
    ) -> Result<bool, String> {
        // An opaque op's reference function is the user's too, and may panic.
        let no_reference = |why| Err(GraphError::op("the reference", &Origin::Unknown, why).into());
        match contain(|| self.compare(results)).unwrap_or_else(no_reference) {
            Ok(outcome) => outcome,
            Err(JudgeError::Graph(_)) => Ok(false),
            Err(JudgeError::Mismatch(mut mismatch)) => {
                let own_name = kernel.template.outputs().nth(mismatch.output);
                own_name.into_iter().for_each(|(name, _)| mismatch.name = name.into());
                Err(mismatch.to_string())
            }
            Err(other) => Err(other.to_string()),
        }
    }

    /// Whether the graph has a value here. Where it has none, a kernel may fail too.
    pub(crate) fn has_value(&mut self, outputs: usize) -> bool {
        let judge = &mut self.judge;
        judge.set_budget(BUDGET);
        let has_value = |output| {
            let positions = judge.sample(output, SAMPLES_ALONE);
            positions.into_iter().all(|position| judge.expected(output, position).is_ok())
        };
        self.twin.is_some() || contain(|| (0..outputs).all(has_value)).unwrap_or(false)
    }

    fn compare(&mut self, results: &[Tensor]) -> Result<Result<bool, String>, JudgeError> {
        let (judge, is_alone) = (&mut self.judge, self.twin.is_none());
        judge.set_budget(if is_alone { BUDGET } else { BUDGET / 16 });
        let report =
            judge.check_sampled(results, if is_alone { SAMPLES_ALONE } else { SAMPLES })?;
        let mut is_near = !is_alone && report.out_of_budget > 0;
        for (output, (result, twin)) in results.iter().zip(self.twin.iter().flatten()).enumerate() {
            is_near &= twin.is_telling();
            for (distance, elements) in
                Digest::of(result, self.threads).suspects(twin).take(SUSPECTS)
            {
                is_near &= distance < NEAR;
                judge.set_budget(match distance {
                    ..NEAR => BUDGET / 1024,
                    ..=FAR => BUDGET / 8,
                    // Without a verdict it would be refused, and the twin may be the one that is off.
                    _ => 4 * BUDGET,
                });
                for position in elements {
                    match judge.verdict(output, position, result.get(position))? {
                        Verdict::Mismatch(mismatch) => return Err(mismatch.into()),
                        Verdict::OutOfBudget if distance > FAR => {
                            return Ok(Err(format!(
                                "output {output} is far from a generated kernel's at position {position}"
                            )));
                        }
                        _ => {}
                    }
                }
            }
        }
        Ok(Ok(report.is_conclusive() || is_near))
    }
}
