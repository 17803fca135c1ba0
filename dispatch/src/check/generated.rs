//! The check of generated kernels.
//!
//! The reference judges the same sample of every candidate's elements. Then all the elements are
//! searched for suspects, which it judges too: those that still hold the poison that outputs are
//! filled with, and those that differ most from the first candidate that passed. Of that one only a
//! digest is kept, so a check needs no second output.

use pleach_fusion::flow::Signature;
use pleach_graph::reference::{Judge, Verdict};
use pleach_graph::{DType, GraphError, Sizes, Tensor};
use pleach_kernel::DeviceInfo;
use pleach_platform::Instant;

use super::Digest;

const SAMPLES: usize = 24;

/// The reference's work for the sample, and again for each candidate's suspects: about 20 ms.
const BUDGET: u64 = 20_000_000;

/// The work for a first element, however long a reduction it takes.
const FIRST_ELEMENT_BUDGET: u64 = 1_000_000_000;

/// How many elements the reference keeps at hand: about a mebibyte.
const REMEMBERED: usize = 1 << 14;

/// How many suspects of each output are judged.
const SUSPECTS: usize = 4;

/// The byte that outputs are filled with: a NaN that no arithmetic makes, or an unlikely integer.
pub(crate) fn poison(dtype: DType) -> u8 {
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
}

pub(crate) struct GeneratedCheck {
    judge: Judge,
    /// Outputs and positions.
    sample: Vec<(usize, usize)>,
    /// The digest of each output of the first candidate that passed.
    first_passed: Option<Vec<Digest>>,
}

impl GeneratedCheck {
    pub(crate) fn new(
        signature: &Signature,
        inputs: &[Tensor],
        sizes: &Sizes,
        device: &DeviceInfo,
        deadline: Option<Instant>,
    ) -> Result<Self, Uncheckable> {
        let mut judge = Judge::new(signature.body(), inputs, sizes)?;
        judge.remember_at_most(REMEMBERED);
        if device.reduced_precision {
            judge.allow_reduced_precision();
        }
        let mut turns = Vec::new();
        for output in 0..signature.output_types().len() {
            let positions = judge.sample(output, SAMPLES).into_iter().enumerate();
            turns.extend(positions.map(|(turn, position)| (turn, output, position)));
        }
        turns.sort_unstable();
        let (mut sample, mut telling) = (Vec::new(), 0);
        let left = deadline.map(|end| end.duration_since(Instant::now()).as_nanos() as u64);
        judge.set_budget(left.unwrap_or(u64::MAX).clamp(BUDGET, FIRST_ELEMENT_BUDGET));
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
    pub(crate) fn judge(&mut self, results: &[Tensor], threads: usize) -> Result<(), String> {
        let digests =
            results.iter().map(|result| Digest::brief(result, poison(result.dtype()), threads));
        let digests: Vec<_> = digests.collect();
        let mut elements = self.sample.clone();
        for (output, own) in digests.iter().enumerate() {
            let other = self.first_passed.as_ref().map_or(own, |first| &first[output]);
            let blocks = own.suspects(other).take(SUSPECTS).map(|(_, block)| block);
            elements.extend(blocks.flatten().map(|position| (output, position)));
        }
        self.judge.set_budget(BUDGET);
        for (output, position) in elements {
            // The reference fails on an element whose made-up index is out of range.
            let verdict = self.judge.verdict(output, position, results[output].get(position));
            if let Ok(Verdict::Mismatch(mismatch)) = verdict {
                return Err(mismatch.to_string());
            }
        }
        self.first_passed.get_or_insert(digests);
        Ok(())
    }
}
