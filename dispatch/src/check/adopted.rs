//! The check of a user's kernel, and audits of its live runs.
//!
//! A *trial* runs the kernel on made-up inputs at one set of sizes. It runs twice, over outputs
//! filled with different bytes, so an element that it leaves unwritten shows wherever it is. The
//! judge then looks at every element of a small result, and at a sample of a large one.

use pleach_fusion::flow::Signature;
use pleach_graph::reference::{Judge, JudgeError, Report};
use pleach_graph::{DType, GraphError, Origin, Sizes, Tensor};
use pleach_kernel::DeviceError;
use pleach_plan::{Launchable, RunError, Weights, contain};

use super::{InputMaker, Rig, Values};
use crate::{KernelFault, PlanningError, UserKernel};

/// The most elements of one output that are judged.
const SAMPLES: usize = 8192;

/// The work that the judge may do for one trial: a fraction of a second.
const BUDGET: u64 = 150_000_000;

/// The check of one kernel as one signature: its own pattern, or a part of a graph.
pub(crate) struct AdoptedCheck<'a> {
    pub(crate) kernel: &'a UserKernel,
    pub(crate) maker: InputMaker<'a>,
    pub(crate) weights: &'a Weights,
}

/// Why a check was not passed.
pub(crate) enum Refused {
    Variant(usize, KernelFault),
    /// It could not be finished.
    ForNow(PlanningError),
}

impl AdoptedCheck<'_> {
    /// Tries each of `variants` at each of `sizes`, and with extreme values at the first two.
    pub(crate) fn run(&self, variants: &[Launchable], sizes: &[Sizes]) -> Result<(), Refused> {
        let mut conclusive = 0;
        for sizes in sizes {
            // Each kind is for the patterns that the one before it leaves mostly NaN or undefined.
            for values in [Values::Signed, Values::Positive, Values::Small] {
                if self.trial(variants, sizes, values)? {
                    conclusive += 1;
                    break;
                }
            }
        }
        for sizes in sizes.iter().take(2) {
            self.trial(variants, sizes, Values::Large)?;
            self.trial(variants, sizes, Values::Special)?;
        }
        let inconclusive = Refused::Variant(0, KernelFault::Inconclusive);
        if 2 * conclusive >= sizes.len() { Ok(()) } else { Err(inconclusive) }
    }

    /// Whether the trial is evidence that the variants are right.
    fn trial(
        &self,
        variants: &[Launchable],
        sizes: &Sizes,
        values: Values,
    ) -> Result<bool, Refused> {
        let (kernel, signature) = (self.kernel, self.maker.signature);
        let inputs = match self.maker.make(sizes, values) {
            Ok(inputs) => inputs,
            Err(error) if error.is_passing() => return Err(Refused::ForNow(error)),
            Err(_) => return Ok(false),
        };
        let Ok(mut judge) = kernel.judge(signature, &inputs, sizes) else { return Ok(false) };
        let mut is_conclusive = true;
        for (position, variant) in variants.iter().enumerate() {
            self.maker.interrupt.check().map_err(Refused::ForNow)?;
            let fault = |problem: String| {
                let inputs = kernel.describe_inputs(signature, sizes) + values.remark();
                Refused::Variant(position, KernelFault::Trial { inputs, problem })
            };
            let results = match self.run_twice(variant, &inputs, sizes) {
                Ok([first, second]) => self.compare(&first, &second).map(|()| first),
                Err(error @ RunError::Device(DeviceError::OutOfMemory { .. })) => {
                    return Err(Refused::ForNow(error.into()));
                }
                Err(RunError::Device(
                    DeviceError::Launch { message, .. } | DeviceError::Compile(message),
                )) => Err(message),
                Err(other) => Err(other.to_string()),
            };
            match results.map(|results| verdict(&mut judge, &results)) {
                Ok(Ok(report)) => is_conclusive &= report.is_conclusive(),
                Err(problem) if self.has_value(&mut judge) => return Err(fault(problem)),
                Err(_) | Ok(Err(JudgeError::Graph(_))) => return Ok(false),
                Ok(Err(wrong)) => return Err(fault(kernel.describe_error(&wrong))),
            }
        }
        Ok(is_conclusive)
    }

    /// Where the graph itself fails, as on an index out of range, the kernel may fail too.
    fn has_value(&self, judge: &mut Judge) -> bool {
        let has_value = |output| {
            let positions = judge.sample(output, SAMPLES);
            positions.into_iter().all(|position| judge.expected(output, position).is_ok())
        };
        contain(|| (0..self.maker.signature.output_types().len()).all(has_value)).unwrap_or(false)
    }

    fn run_twice(
        &self,
        variant: &Launchable,
        inputs: &[Tensor],
        sizes: &Sizes,
    ) -> Result<[Vec<Tensor>; 2], RunError> {
        let mut rig = Rig::new(variant, inputs, self.weights, sizes)?;
        let mut run = |fill: fn(DType) -> u8| rig.results(&rig.outputs(fill)?);
        Ok([run(poison)?, run(|_| 0)?])
    }

    fn compare(&self, first: &[Tensor], second: &[Tensor]) -> Result<(), String> {
        let outputs = self.kernel.template.outputs();
        for ((first, second), (name, _)) in first.iter().zip(second).zip(outputs) {
            let size = first.dtype().size();
            let mut pairs = first.bytes().chunks(size).zip(second.bytes().chunks(size));
            let Some(position) =
                (first != second).then(|| pairs.position(|(a, b)| a != b)).flatten()
            else {
                continue;
            };
            let element = format!("element {:?} of {name:?}", coordinates(first.shape(), position));
            let is_unwritten = first.bytes()[position * size..][..size]
                .iter()
                .all(|&b| b == poison(first.dtype()));
            return Err(if is_unwritten {
                format!("{element} was not written")
            } else {
                let [a, b] = [first, second].map(|result| result.get(position));
                format!("{element} is {a} in one run and {b} in the next")
            });
        }
        Ok(())
    }
}

/// The byte that an output is filled with before the first run: NaN, or else a valid value.
fn poison(dtype: DType) -> u8 {
    if dtype == DType::Bool { 1 } else { 0xff }
}

impl UserKernel {
    /// Holds the `results` of a live run against `signature`.
    pub fn audit(
        &self,
        signature: &Signature,
        inputs: &[Tensor],
        results: &[Tensor],
        sizes: &Sizes,
    ) -> Result<(), String> {
        let judged =
            self.judge(signature, inputs, sizes).and_then(|mut judge| verdict(&mut judge, results));
        match judged {
            Ok(_) | Err(JudgeError::Graph(_)) => Ok(()),
            Err(wrong) => {
                let inputs = self.describe_inputs(signature, sizes);
                Err(format!("an audit on {inputs}: {}", self.describe_error(&wrong)))
            }
        }
    }

    fn judge(
        &self,
        signature: &Signature,
        inputs: &[Tensor],
        sizes: &Sizes,
    ) -> Result<Judge, JudgeError> {
        let judge = contain(|| Judge::new(signature.body(), inputs, sizes));
        let mut judge = judge.unwrap_or_else(|why| Err(no_reference(why)))?;
        judge.set_tolerance(self.recipe.tolerance);
        judge.set_budget(BUDGET);
        Ok(judge)
    }

    /// The holes and their types, as the kernel sees them.
    fn describe_inputs(&self, signature: &Signature, sizes: &Sizes) -> String {
        let binding = self.binding(signature);
        let holes = self.template.holes().map(|(name, ty)| {
            let shape = self.shape_at(&binding, &ty.shape);
            let shape = shape.evaluate(sizes).map_or(shape, |numbers| numbers[..].into());
            format!("{name}: {}{shape}", ty.dtype)
        });
        holes.collect::<Vec<_>>().join(", ")
    }

    /// `error`, with the pattern's name for the output.
    fn describe_error(&self, error: &JudgeError) -> String {
        let JudgeError::Mismatch(mut mismatch) = error.clone() else { return error.to_string() };
        if let Some((name, _)) = self.template.outputs().nth(mismatch.output) {
            mismatch.name = name.into();
        }
        mismatch.to_string()
    }
}

/// An opaque op's reference function is the user's too, and may panic.
fn verdict(judge: &mut Judge, results: &[Tensor]) -> Result<Report, JudgeError> {
    contain(|| judge.check_sampled(results, SAMPLES))
        .unwrap_or_else(|why| Err(no_reference(why).into()))
}

fn no_reference(why: String) -> GraphError {
    GraphError::op("the reference", &Origin::Unknown, why)
}

fn coordinates(shape: &[usize], position: usize) -> Vec<usize> {
    let along = |axis: usize| position / shape[axis + 1..].iter().product::<usize>() % shape[axis];
    (0..shape.len()).map(along).collect()
}
