//! Holds a user's kernel against the reference.
//!
//! A *trial* runs the kernel on made-up inputs at one set of sizes. It runs twice, over outputs
//! filled with different bytes, so an element that it leaves unwritten shows wherever it is. The
//! judge then looks at every element of a small result, and at a sample of a large one.

use std::sync::Arc;

use pleach_graph::reference::{Judge, JudgeError, Report};
use pleach_graph::{DType, GraphError, Origin, Sizes, Tensor};
use pleach_kernel::{Buffer, Compiled, DeviceError, Launch};

use super::KernelFault;
use super::recipe::UserKernel;
use super::values::Values;
use crate::Device;
use crate::error::contain;
use crate::structure::Outline;

/// The most elements of one output that are judged.
const SAMPLES: usize = 8192;

/// The work that the judge may do for one trial: a fraction of a second.
const BUDGET: u64 = 150_000_000;

/// A kernel at a site, or at its own pattern, on a device.
pub(super) struct Bench<'a> {
    pub(super) kernel: &'a UserKernel,
    pub(super) device: &'a Device,
    pub(super) site: &'a Outline,
    /// The real value of each input of the site that is a constant.
    pub(super) constants: &'a [Option<Tensor>],
}

impl Bench<'_> {
    /// Tries each of `variants` at each of `sizes`, and with extreme values at the first two.
    pub(super) fn check(
        &self,
        variants: &[Arc<dyn Compiled>],
        sizes: &[Sizes],
    ) -> Result<(), (usize, KernelFault)> {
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
        if 2 * conclusive >= sizes.len() { Ok(()) } else { Err((0, KernelFault::Inconclusive)) }
    }

    /// Whether the trial is evidence that the variants are right.
    fn trial(
        &self,
        variants: &[Arc<dyn Compiled>],
        sizes: &Sizes,
        values: Values,
    ) -> Result<bool, (usize, KernelFault)> {
        let Ok(inputs) = self.kernel.make_up(self.site, self.constants, sizes, values) else {
            return Ok(false);
        };
        let Ok(mut judge) = self.kernel.judge(self.site, &inputs, sizes) else { return Ok(false) };
        let mut is_conclusive = true;
        for (position, compiled) in variants.iter().enumerate() {
            let fault = |problem: String| {
                let inputs = self.kernel.describe_inputs(self.site, sizes);
                (
                    position,
                    KernelFault::Trial { inputs: format!("{inputs}{}", values.remark()), problem },
                )
            };
            let results = match self.run_twice(compiled, &inputs, sizes) {
                Ok(results) => results,
                Err(problem) if self.has_value(&mut judge) => return Err(fault(problem)),
                Err(_) => return Ok(false),
            };
            match verdict(&mut judge, &results) {
                Ok(report) => is_conclusive &= report.is_conclusive(),
                Err(JudgeError::Graph(_)) => return Ok(false),
                Err(wrong) => return Err(fault(self.kernel.describe_error(&wrong))),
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
        contain(|| (0..self.site.body.outputs().len()).all(has_value)).unwrap_or(false)
    }

    fn run_twice(
        &self,
        compiled: &Arc<dyn Compiled>,
        inputs: &[Tensor],
        sizes: &Sizes,
    ) -> Result<Vec<Tensor>, String> {
        let [first, second] = self.run(compiled, inputs, sizes).map_err(|error| match error {
            DeviceError::Launch { message, .. } | DeviceError::Compile(message) => message,
            other => other.to_string(),
        })?;
        let outputs = self.kernel.template.outputs();
        for ((first, second), (name, _)) in first.iter().zip(&second).zip(outputs) {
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
        Ok(first)
    }

    fn run(
        &self,
        compiled: &Arc<dyn Compiled>,
        inputs: &[Tensor],
        sizes: &Sizes,
    ) -> Result<[Vec<Tensor>; 2], DeviceError> {
        let (runtime, operands) = (self.device.runtime(), self.kernel.operands(self.site));
        let upload = |(hole, &input): (usize, &usize)| match compiled.packing(hole) {
            Some(_) => compiled.pack(hole, &inputs[input]),
            None => runtime.upload(&inputs[input]),
        };
        let given: Vec<Buffer> =
            operands.iter().enumerate().map(upload).collect::<Result<_, _>>()?;
        let results = self.site.result_types(sizes);
        let mut sequence = runtime.sequence(&[Launch {
            compiled: Arc::clone(compiled),
            inputs: (0..given.len()).collect(),
            outputs: (given.len()..given.len() + results.len()).collect(),
        }])?;
        sequence.resize(sizes)?;
        let mut run = |fill: fn(DType) -> u8| -> Result<Vec<Tensor>, DeviceError> {
            let mut buffers = given.clone();
            for (dtype, shape) in &results {
                buffers.push(runtime.allocate(dtype.size() * shape.iter().product::<usize>())?);
                runtime.fill(&buffers[buffers.len() - 1], fill(*dtype))?;
            }
            sequence.run(&buffers)?;
            let written = buffers[given.len()..].iter().zip(&results);
            written
                .map(|(buffer, (dtype, shape))| runtime.download(buffer, *dtype, shape))
                .collect()
        };
        Ok([run(poison)?, run(|_| 0)?])
    }
}

/// The byte that an output is filled with before the first run: NaN, or else a valid value.
fn poison(dtype: DType) -> u8 {
    if dtype == DType::Bool { 1 } else { 0xff }
}

impl Outline {
    fn result_types(&self, sizes: &Sizes) -> Vec<(DType, Vec<usize>)> {
        let types = self.body.results().map(|id| &self.body[id].ty);
        types.map(|ty| (ty.dtype, ty.shape.evaluate(sizes).unwrap_or_default().to_vec())).collect()
    }
}

impl UserKernel {
    /// Holds `compiled` against `site` throughout the bucket of `sizes`. `constants` has an entry
    /// for each input of the site.
    pub(crate) fn check(
        &self,
        device: &Device,
        site: &Outline,
        constants: &[Option<Tensor>],
        compiled: &Arc<dyn Compiled>,
        sizes: &Sizes,
    ) -> Result<(), String> {
        let bench = Bench { kernel: self, device, site, constants };
        let checked =
            bench.check(std::slice::from_ref(compiled), &self.sizes_in_bucket(site, sizes));
        checked.map_err(|(_, fault)| fault.to_string())
    }

    /// Holds the `results` of a live run against `site`.
    pub(crate) fn audit(
        &self,
        site: &Outline,
        inputs: &[Tensor],
        results: &[Tensor],
        sizes: &Sizes,
    ) -> Result<(), String> {
        let judged =
            self.judge(site, inputs, sizes).and_then(|mut judge| verdict(&mut judge, results));
        match judged {
            Ok(_) | Err(JudgeError::Graph(_)) => Ok(()),
            Err(wrong) => {
                let inputs = self.describe_inputs(site, sizes);
                Err(format!("an audit on {inputs}: {}", self.describe_error(&wrong)))
            }
        }
    }

    fn judge(&self, site: &Outline, inputs: &[Tensor], sizes: &Sizes) -> Result<Judge, JudgeError> {
        let judge = contain(|| Judge::new(&site.body, inputs, sizes));
        let mut judge = judge.unwrap_or_else(|why| Err(no_reference(why)))?;
        judge.set_tolerance(self.recipe.tolerance);
        judge.set_budget(BUDGET);
        Ok(judge)
    }

    /// The holes and their types, as the kernel sees them.
    fn describe_inputs(&self, site: &Outline, sizes: &Sizes) -> String {
        let binding = self.binding(site);
        let holes = self.template.holes().map(|(name, ty)| {
            let shape = self.shape_at(&binding, &ty.shape).evaluate(sizes).unwrap_or_default();
            format!("{name}: {}{shape:?}", ty.dtype)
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
