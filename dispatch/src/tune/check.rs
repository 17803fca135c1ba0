//! The tuner's check of generated kernels.
//!
//! The reference judges the same sample of every candidate's elements. Then all the elements are
//! searched for suspects, which it judges too: those that still hold the poison that outputs are
//! filled with, and those that differ most from the first candidate that passed.

use pleach_graph::reference::{Judge, Verdict};
use pleach_graph::{DType, Element, GraphError, Sizes, Tensor, with_element};
use pleach_kernel::{DeviceError, Inst};
use rayon::prelude::*;

use super::inputs::{Domain, made_up};
use crate::Error;
use crate::structure::Structure;

const SAMPLES: usize = 24;

/// The reference's work for the sample, and again for each candidate's suspects: about 20 ms.
const BUDGET: u64 = 20_000_000;

/// The work for a first element, however long a reduction it takes.
const FIRST_ELEMENT_BUDGET: u64 = 1_000_000_000;

/// The elements searched in one piece. Each piece gives its worst suspect.
const SPAN: usize = 1 << 14;

/// How many suspects of each output are judged.
const SUSPECTS: usize = 4;

/// The byte that outputs are filled with: a NaN that no arithmetic makes, or an unlikely integer.
pub(super) fn poison(dtype: DType) -> u8 {
    if dtype.is_float() { 0xff } else { 0xa5 }
}

/// Why the reference cannot tell right from wrong on some inputs.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Uncheckable {
    #[error("made-up inputs give too few finite results to check")]
    NotTelling,
    #[error("the reference would take too long over one element")]
    TooCostly,
    #[error(transparent)]
    Graph(#[from] GraphError),
    #[error(transparent)]
    Inputs(#[from] Error),
    #[error(transparent)]
    Threads(#[from] DeviceError),
}

pub(super) struct Check {
    judge: Judge,
    /// Outputs and positions.
    sample: Vec<(usize, usize)>,
    first_passed: Option<Vec<Tensor>>,
}

/// Inputs for `structure` from `domain`, with the real ones where there are `constants`.
pub(super) fn inputs(
    structure: &Structure,
    constants: &[Option<Tensor>],
    sizes: &Sizes,
    domain: Domain,
) -> Result<Vec<Tensor>, Error> {
    let inputs = structure.input_types().zip(constants).zip(0..).map(|((ty, constant), seed)| {
        let shape = ty.shape.evaluate(sizes).unwrap_or_default();
        match constant {
            Some(tensor) => Ok(tensor.reshape(&shape)?),
            None => made_up(ty.dtype, &shape, domain, seed),
        }
    });
    inputs.collect()
}

pub(super) fn domains(structure: &Structure, sizes: &Sizes) -> [Domain; 3] {
    let body = structure.generated().into_iter().flat_map(|generated| generated.kernel.body.iter());
    let limits = body.filter_map(|(_, inst)| match inst {
        Inst::Position { limit, .. } => limit.evaluate(sizes),
        _ => None,
    });
    Domain::ladder(limits.min())
}

impl Check {
    pub(super) fn new(
        structure: &Structure,
        inputs: &[Tensor],
        sizes: &Sizes,
    ) -> Result<Self, Uncheckable> {
        let mut judge = Judge::new(structure.body(), inputs, sizes)?;
        let mut turns = Vec::new();
        for output in 0..structure.output_types().len() {
            let positions = judge.sample(output, SAMPLES).into_iter().enumerate();
            turns.extend(positions.map(|(turn, position)| (turn, output, position)));
        }
        turns.sort_unstable();
        let (mut sample, mut telling) = (Vec::new(), 0);
        judge.set_budget(FIRST_ELEMENT_BUDGET);
        for (_, output, position) in turns {
            let Some(expected) = judge.expected(output, position)? else { break };
            let verdict = judge.verdict(output, position, expected.value)?;
            telling +=
                usize::from(verdict == Verdict::Match && expected.value.to_f64().is_finite());
            if sample.is_empty() {
                judge.set_budget(BUDGET);
            }
            sample.push((output, position));
        }
        match sample.len() {
            0 => Err(Uncheckable::TooCostly),
            judged if 2 * telling < judged => Err(Uncheckable::NotTelling),
            _ => Ok(Self { judge, sample, first_passed: None }),
        }
    }

    /// What is wrong with `results`, if anything.
    pub(super) fn judge(&mut self, results: Vec<Tensor>) -> Result<(), String> {
        let mut elements = self.sample.clone();
        for (output, result) in results.iter().enumerate() {
            let other = self.first_passed.as_ref().map_or(result, |first| &first[output]);
            let suspects = with_element!(result.dtype(), T => suspects::<T>(result, other));
            elements.extend(suspects.into_iter().map(|position| (output, position)));
        }
        self.judge.set_budget(BUDGET);
        for (output, position) in elements {
            // The reference fails on an element whose made-up index is out of range.
            let verdict = self.judge.verdict(output, position, results[output].get(position));
            if let Ok(Verdict::Mismatch(mismatch)) = verdict {
                return Err(mismatch.to_string());
            }
        }
        self.first_passed.get_or_insert(results);
        Ok(())
    }
}

/// The positions at which `result` is poisoned, or furthest from `other`.
fn suspects<T: Element>(result: &Tensor, other: &Tensor) -> Vec<usize> {
    let (Ok(result), Ok(other)) = (result.as_slice::<T>(), other.as_slice::<T>()) else {
        return Vec::new();
    };
    let is_poison = |x: &T| bytemuck::bytes_of(x).iter().all(|&byte| byte == poison(T::DTYPE));
    let suspicion = |x: &T, y: &T| {
        if is_poison(x) {
            return f64::MAX;
        }
        if bytemuck::bytes_of(x) == bytemuck::bytes_of(y) {
            return 0.0;
        }
        let (x, y) = (x.to_scalar().to_f64(), y.to_scalar().to_f64());
        let distance = (x - y).abs() / (x.abs() + y.abs() + 1e-3);
        if x.is_nan() && y.is_nan() {
            0.0
        } else if distance.is_nan() {
            f64::INFINITY
        } else {
            distance
        }
    };
    let spans = result.par_chunks(SPAN).zip(other.par_chunks(SPAN)).enumerate();
    let worst = spans.filter_map(|(span, (result, other))| {
        let mut worst = (0.0, 0);
        for (offset, (x, y)) in result.iter().zip(other).enumerate() {
            let suspicion = suspicion(x, y);
            if suspicion > worst.0 {
                worst = (suspicion, span * SPAN + offset);
            }
        }
        (worst.0 > 0.0).then_some(worst)
    });
    let mut worst: Vec<(f64, usize)> = worst.collect();
    worst.sort_by(|a, b| b.0.total_cmp(&a.0));
    worst.into_iter().take(SUSPECTS).map(|(_, position)| position).collect()
}
