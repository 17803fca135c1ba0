//! The check of generated kernels.
//!
//! The reference judges the same sample of every candidate's elements. Then all the elements are
//! searched for suspects, which it judges too: those that still hold the poison that outputs are
//! filled with, and those that differ most from the first candidate that passed. Of that one only a
//! *digest* is kept, with a number for each block of elements, so a check needs no second output.

use std::time::Instant;

use pleach_fusion::flow::Signature;
use pleach_graph::reference::{Judge, Verdict};
use pleach_graph::{DType, Element, GraphError, Sizes, Tensor, with_element};

use crate::threads::in_parallel;

const SAMPLES: usize = 24;

/// The reference's work for the sample, and again for each candidate's suspects: about 20 ms.
const BUDGET: u64 = 20_000_000;

/// The work for a first element, however long a reduction it takes.
const FIRST_ELEMENT_BUDGET: u64 = 1_000_000_000;

/// The most blocks in a digest. Up to this many elements, each is a block.
const MAX_BLOCKS: usize = 1 << 21;

/// The blocks of which only the worst is a suspect, so that suspects are spread out.
const SPAN: usize = 1 << 14;

/// How many suspects of each output are judged.
const SUSPECTS: usize = 4;

/// A digest's number for a block that holds poison.
const POISONED: f64 = f64::MIN;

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
    first_passed: Option<Vec<Vec<f64>>>,
}

impl GeneratedCheck {
    pub(crate) fn new(
        signature: &Signature,
        inputs: &[Tensor],
        sizes: &Sizes,
        deadline: Option<Instant>,
    ) -> Result<Self, Uncheckable> {
        let mut judge = Judge::new(signature.body(), inputs, sizes)?;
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
        let digest =
            |result: &Tensor| with_element!(result.dtype(), T => digest::<T>(result, threads));
        let digests: Vec<_> = results.iter().map(digest).collect();
        let mut elements = self.sample.clone();
        for (output, own) in digests.iter().enumerate() {
            let other = self.first_passed.as_ref().map_or(own, |first| &first[output]);
            let (length, block) = (results[output].len(), block_length(&results[output]));
            let blocks = suspects(own, other).map(|at| at * block..length.min((at + 1) * block));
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

fn block_length(result: &Tensor) -> usize {
    result.len().div_ceil(MAX_BLOCKS).max(1)
}

/// A sum for each block of `result`, weighted so that it tells the order of the elements too.
fn digest<T: Element>(result: &Tensor, threads: usize) -> Vec<f64> {
    let (elements, block) = (result.as_slice::<T>().unwrap_or_default(), block_length(result));
    let is_poison = |x: &T| bytemuck::bytes_of(x).iter().all(|&byte| byte == poison(T::DTYPE));
    let sum = |block: &[T]| match block.iter().any(is_poison) {
        true => POISONED,
        false => block.iter().zip(16..).map(|(x, k)| x.to_scalar().to_f64() * f64::from(k)).sum(),
    };
    let mut digest = vec![0.0; elements.len().div_ceil(block)];
    let shares = digest.chunks_mut(8 * SPAN).zip(elements.chunks(8 * SPAN * block));
    in_parallel(threads, shares, |(sums, elements)| {
        sums.iter_mut().zip(elements.chunks(block)).for_each(|(own, block)| *own = sum(block));
    });
    digest
}

/// The blocks that are poisoned in `digest`, or furthest from `other`.
fn suspects(digest: &[f64], other: &[f64]) -> impl Iterator<Item = usize> {
    let suspicion = |x: f64, y: f64| match (x - y).abs() / (x.abs() + y.abs() + 1e-2) {
        _ if x == POISONED => f64::MAX,
        _ if x == y || x.is_nan() && y.is_nan() => 0.0,
        distance if distance.is_nan() => f64::INFINITY,
        distance => distance,
    };
    let worst = (0..digest.len()).step_by(SPAN).map(|start| {
        let span =
            (start..digest.len().min(start + SPAN)).map(|i| (suspicion(digest[i], other[i]), i));
        span.fold((0.0, 0), |worst, next| if next.0 > worst.0 { next } else { worst })
    });
    let mut worst: Vec<(f64, usize)> = worst.filter(|(suspicion, _)| *suspicion > 0.0).collect();
    worst.sort_by(|a, b| b.0.total_cmp(&a.0));
    worst.into_iter().take(SUSPECTS).map(|(_, block)| block)
}
