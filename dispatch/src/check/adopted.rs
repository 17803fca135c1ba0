//! The check of a user's kernel.
//!
//! A *trial* runs the kernel on made-up inputs at one set of sizes, and has an [`Auditor`] judge the
//! results. On plain values it runs twice, over outputs filled with different bytes, so an element
//! that it leaves unwritten shows wherever it is.

use pleach_fusion::flow::Signature;
use pleach_graph::{DType, Sizes, Tensor};
use pleach_kernel::DeviceError;
use pleach_plan::{Launchable, RunError, Weights, contain};

use super::{Auditor, InputMaker, Rig, Values};
use crate::{Context, KernelFault, PlanningError, UserKernel};

/// The check of one kernel as one signature: its own pattern, or a part of a graph.
#[derive(Clone, Copy)]
pub(crate) struct AdoptedCheck<'a> {
    pub(crate) kernel: &'a UserKernel,
    pub(crate) tolerance: f64,
    pub(crate) auditor: &'a Auditor,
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
    /// Tries each of `variants` on plain values at each of `sizes`, and on those that break kernels at
    /// the first `stressed`.
    pub(crate) fn run(
        &self,
        variants: &[Launchable],
        sizes: &[Sizes],
        stressed: usize,
    ) -> Result<(), Refused> {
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
        for sizes in sizes.iter().take(stressed) {
            for values in Values::breaking(self.maker.signature) {
                self.trial(variants, sizes, values)?;
            }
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
        let Some(mut expectation) = self.auditor.expect(&inputs, sizes, self.tolerance) else {
            return Ok(false);
        };
        let mut is_conclusive = true;
        for (position, variant) in variants.iter().enumerate() {
            self.maker.interrupt.check_pace().map_err(Refused::ForNow)?;
            let fault = |problem: String| {
                let inputs = kernel.describe_inputs(signature, sizes) + &values.remark();
                Refused::Variant(position, KernelFault::Trial { inputs, problem })
            };
            let results = match self.results(variant, &inputs, sizes, values.is_plain()) {
                Ok(results) => results,
                Err(error @ RunError::Device(DeviceError::OutOfMemory { .. })) => {
                    return Err(Refused::ForNow(error.into()));
                }
                Err(RunError::Device(
                    DeviceError::Launch { message, .. } | DeviceError::Compile(message),
                )) => Err(message),
                Err(other) => Err(other.to_string()),
            };
            match results {
                Ok(results) => {
                    is_conclusive &= expectation.judge(kernel, &results).map_err(fault)?
                }
                Err(_) if !expectation.has_value(signature.output_types().len()) => {
                    return Ok(false);
                }
                Err(problem) => return Err(fault(problem)),
            }
        }
        Ok(is_conclusive)
    }

    /// The inner error says how two runs differ.
    fn results(
        &self,
        variant: &Launchable,
        inputs: &[Tensor],
        sizes: &Sizes,
        twice: bool,
    ) -> Result<Result<Vec<Tensor>, String>, RunError> {
        let mut rig = Rig::new(variant, inputs, self.weights, sizes)?;
        let mut run = |fill: fn(DType) -> u8| rig.results(&rig.outputs(fill)?);
        let (first, second) = (run(poison)?, twice.then(|| run(|_| 0)).transpose()?);
        Ok(second.map_or(Ok(()), |second| self.compare(&first, &second)).map(|()| first))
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

impl Context<'_> {
    /// What makes up inputs for `signature`, but for those that are `known`.
    pub(crate) fn input_maker<'b>(
        &'b self,
        signature: &'b Signature,
        known: &'b [Option<Tensor>],
    ) -> InputMaker<'b> {
        let adopted = self.rewrite.entry(signature.backing()).map(|entry| &entry.kernel);
        let (threads, interrupt) = (self.threads(), self.interrupt);
        InputMaker { signature, known, adopted, threads, interrupt }
    }

    /// Holds a variant of `kernel` against the graph's own nodes, throughout the size bucket. The
    /// inner error says what is wrong with it.
    pub(crate) fn check_adopted(
        &self,
        kernel: &UserKernel,
        variant: &Launchable,
        constants: &[Option<Tensor>],
    ) -> Result<Result<(), String>, PlanningError> {
        let maker = self.input_maker(&variant.signature, constants);
        let Launchable { signature, device, .. } = variant;
        let auditor = &Auditor::new(&self.compiler.dispatcher, signature, device, self.sizes);
        let (tolerance, weights) = (kernel.recipe.tolerance, &self.compiler.weights);
        let check = AdoptedCheck { kernel, tolerance, auditor, maker, weights };
        let sizes = kernel.sizes_in_bucket(&variant.signature, self.sizes);
        match contain(|| check.run(std::slice::from_ref(variant), &sizes, 1)) {
            Ok(Err(Refused::ForNow(error))) => Err(error),
            Ok(Err(Refused::Variant(_, fault))) => Ok(Err(fault.to_string())),
            passed_or_panicked => Ok(passed_or_panicked.map(drop)),
        }
    }
}

fn coordinates(shape: &[usize], position: usize) -> Vec<usize> {
    let along = |axis: usize| position / shape[axis + 1..].iter().product::<usize>() % shape[axis];
    (0..shape.len()).map(along).collect()
}
