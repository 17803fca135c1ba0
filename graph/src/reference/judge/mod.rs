//! Judges a kernel's results, element by element, at any size.
//!
//! Each element is evaluated on demand as an [`Estimate`]: the reference value, and the range that
//! a correct kernel may give. The range starts as a point at the inputs, and each op widens it by
//! the freedoms that it has: fused multiply-add, any order within a reduction, a reciprocal for a
//! division, 16-bit intermediates kept in `f32`, flushed subnormals, the sign of a zero and the
//! bounds of the math functions. A node whose [rounding](crate::Rounding) is fixed has only the
//! order of its sums and those bounds. A comparison of overlapping ranges may go either way.
//!
//! A value outside the range is a *mismatch*. One inside a range so wide that a wrong value would
//! be inside too is *ill-conditioned*, which is not a pass.

mod demand;
mod elementwise;
mod estimate;
mod inline;
mod lines;
mod primitives;
mod sample;
mod totals;
mod whole_lines;

use std::sync::Arc;

pub use estimate::Estimate;

use super::check_inputs;
use super::control::Interpreter;
use super::elements::Reader;
use crate::{Dag, GraphError, Op, Rounding, Scalar, Sizes, Tensor, Type};
use demand::Memo;
use estimate::{Carrier, nearest};
use inline::Inliner;
use primitives::{Primitive, PrimitiveId};

/// The widest range that still tells right from wrong, relative to the size of the output's values.
const TELLING_WIDTH: f64 = 1.0 / 16.0;

/// The same for a graph with 16-bit floats, where one rounding is already a thousandth or more.
const TELLING_WIDTH_16_BIT: f64 = 1.0;

/// How many elements give the typical size of an output's values.
const TYPICAL_SAMPLES: usize = 12;

/// Says whether results of one graph, on one set of inputs, are right.
///
/// It remembers what it has evaluated, so judging a second candidate costs little.
pub struct Judge {
    primitives: Vec<Primitive>,
    memo: Memo,
    outputs: Vec<Output>,
    telling_width: f64,
    slack: f64,
}

struct Output {
    name: Arc<str>,
    primitive: PrimitiveId,
    typical_size: Option<f64>,
}

/// What a [`Judge`] makes of one element.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// It is within a narrow range of allowed values.
    Match,
    /// No correct kernel gives it.
    Mismatch(Mismatch),
    /// It is allowed, but so is nearly anything.
    IllConditioned,
    /// Evaluating it would take more work than is left.
    OutOfBudget,
}

/// An element that no correct kernel gives.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("element {element:?} of {name:?} is {got}, but should be {expected}")]
#[non_exhaustive]
pub struct Mismatch {
    /// The output's place among the graph's results.
    pub output: usize,
    /// The name of the output or state.
    pub name: Arc<str>,
    /// The element's index on each axis.
    pub element: Vec<usize>,
    /// The reference value and its bounds.
    pub expected: Estimate,
    /// The value that was judged.
    pub got: Scalar,
}

/// How many elements had each verdict, when none was a mismatch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Those that are right.
    pub matched: usize,
    /// Those among the right ones that are NaN or infinite, and so say little about a kernel.
    pub non_finite: usize,
    /// Those too ill-conditioned to judge.
    pub ill_conditioned: usize,
    /// Those that the budget did not reach.
    pub out_of_budget: usize,
}

impl Report {
    /// Whether it is evidence that the results are right: at least half of the elements that were
    /// evaluated are finite matches, and there are some, unless the results are empty.
    pub fn is_conclusive(&self) -> bool {
        let telling = self.matched - self.non_finite;
        2 * telling >= self.matched + self.ill_conditioned
            && (telling > 0 || self.out_of_budget == 0)
    }
}

impl std::ops::AddAssign for Report {
    fn add_assign(&mut self, other: Self) {
        self.matched += other.matched;
        self.non_finite += other.non_finite;
        self.ill_conditioned += other.ill_conditioned;
        self.out_of_budget += other.out_of_budget;
    }
}

/// Why results did not pass.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum JudgeError {
    /// An element is wrong.
    #[error(transparent)]
    Mismatch(#[from] Mismatch),
    /// There are too many or too few results, or one has the wrong dtype or shape.
    #[error("the results are {got}, but should be {expected}")]
    Types {
        /// The types of the graph's results.
        expected: String,
        /// The types that were given.
        got: String,
    },
    /// The graph has no value for these inputs, as when an index is out of range.
    #[error(transparent)]
    Graph(#[from] GraphError),
}

impl Judge {
    /// A judge of the results of `dag`, its outputs and then the next values of its state, for
    /// `inputs` in the order of [`Dag::inputs`]. It evaluates only what decides control flow, and
    /// has no budget.
    pub fn new(dag: &Dag, inputs: &[Tensor], sizes: &Sizes) -> Result<Self, GraphError> {
        check_inputs(dag, inputs, sizes)?;
        let primitives = inputs.iter().map(Primitive::given).collect();
        let mut inliner = Inliner { primitives, memo: Memo::new() };
        let results = inliner.run(dag, &Vec::from_iter(0..inputs.len()), &mut sizes.clone())?;
        let Inliner { primitives, memo } = inliner;
        let states = dag.updates().iter().filter_map(|update| match &dag[update.state].op {
            Op::Input { name, .. } => Some(name),
            _ => None,
        });
        let names = dag.outputs().keys().chain(states).cloned();
        let outputs = names
            .zip(results)
            .map(|(name, primitive)| Output { name, primitive, typical_size: None })
            .collect();
        let is_coarse = primitives.iter().any(|primitive| primitive.dtype.is_half());
        let telling_width = if is_coarse { TELLING_WIDTH_16_BIT } else { TELLING_WIDTH };
        Ok(Self { memo, primitives, outputs, telling_width, slack: 1.0 })
    }

    /// Allows `work` more than it has done so far. A unit takes very roughly a nanosecond.
    pub fn set_budget(&mut self, work: u64) {
        self.memo.budget = self.memo.work.saturating_add(work);
    }

    /// Has it forget elementwise results sooner, once there are so many `elements`. That suits a
    /// sample, whose elements share few of them.
    pub fn remember_at_most(&mut self, elements: usize) {
        self.memo.comfortable = elements;
    }

    /// The work done so far.
    pub fn work(&self) -> u64 {
        self.memo.work
    }

    /// Makes the range of each float result `factor` times as wide, and at least `factor - 1` units
    /// in the last place of a typical element. For kernels that group operations in their own way,
    /// and so are held to no fixed rounding either.
    pub fn set_tolerance(&mut self, factor: f64) {
        for primitive in &mut self.primitives {
            (primitive.rounding, primitive.is_regrouped) = (Rounding::Free, true);
        }
        self.memo.forget(&self.primitives, |_| true);
        self.slack = factor.max(1.0);
    }

    /// Lets matmuls of `f32`s round their operands to `bf16`.
    pub fn allow_reduced_precision(&mut self) {
        self.memo.forget(&self.primitives, |_| true);
        (self.memo.rounds_factors, self.telling_width) = (true, TELLING_WIDTH_16_BIT);
    }

    /// What the element at a row-major `position` of an output may be. `None` if out of budget.
    ///
    /// # Panics
    /// If there is no such output or position.
    pub fn expected(
        &mut self,
        output: usize,
        position: usize,
    ) -> Result<Option<Estimate>, GraphError> {
        let id = self.outputs[output].primitive;
        assert!(position < self.primitives[id].len(), "output {output} has no element {position}");
        let Some(mut estimate) = self.memo.element(&self.primitives, id, position)? else {
            return Ok(None);
        };
        let dtype = self.primitives[id].dtype;
        if !dtype.is_float() {
            return Ok(Some(estimate));
        }
        if self.slack > 1.0 {
            let (more, epsilon) = (self.slack - 1.0, Carrier::of(dtype).epsilon);
            let width = Some(estimate.high - estimate.low).filter(|width| width.is_finite());
            let margin = width.unwrap_or(0.0) / 2.0 + epsilon * self.typical_size(output)?;
            estimate = estimate.widened(more * epsilon, more * margin);
        }
        Ok(Some(estimate.mapped(|end| nearest(dtype, end))))
    }

    /// Judges `got` as the element at a row-major `position` of an output.
    ///
    /// # Panics
    /// If there is no such output or position.
    pub fn verdict(
        &mut self,
        output: usize,
        position: usize,
        got: Scalar,
    ) -> Result<Verdict, GraphError> {
        let Some(expected) = self.expected(output, position)? else {
            return Ok(Verdict::OutOfBudget);
        };
        if !expected.allows(got) {
            let Output { name, primitive, .. } = &self.outputs[output];
            let element = coordinates(&self.primitives[*primitive].shape, position);
            let name = name.clone();
            return Ok(Verdict::Mismatch(Mismatch { output, name, element, expected, got }));
        }
        Ok(if self.is_telling(output, expected)? {
            Verdict::Match
        } else {
            Verdict::IllConditioned
        })
    }

    /// Judges every element of `results`, up to the first mismatch.
    pub fn check(&mut self, results: &[Tensor]) -> Result<Report, JudgeError> {
        self.check_types(results)?;
        let elements = results.iter().enumerate();
        self.tally(results, elements.flat_map(|(i, result)| (0..result.len()).map(move |j| (i, j))))
    }

    /// Judges up to `count` elements of each result: its corners, the tails of its axes and a
    /// spread of others, always the same ones. The results take turns, and so share the budget.
    pub fn check_sampled(
        &mut self,
        results: &[Tensor],
        count: usize,
    ) -> Result<Report, JudgeError> {
        self.check_types(results)?;
        let samples = (0..results.len()).flat_map(|output| {
            let positions = self.sample(output, count).into_iter().enumerate();
            positions.map(move |(turn, position)| (turn, output, position))
        });
        let mut samples: Vec<_> = samples.collect();
        samples.sort_unstable();
        self.tally(results, samples.into_iter().map(|(_, output, position)| (output, position)))
    }

    /// The positions of an output that [`check_sampled`](Self::check_sampled) judges.
    pub fn sample(&self, output: usize, count: usize) -> Vec<usize> {
        sample::positions(&self.primitives[self.outputs[output].primitive].shape, count)
    }

    fn tally(
        &mut self,
        results: &[Tensor],
        elements: impl Iterator<Item = (usize, usize)>,
    ) -> Result<Report, JudgeError> {
        let (mut report, results) =
            (Report::default(), Vec::from_iter(results.iter().map(Reader::of)));
        for (output, position) in elements {
            let got = results[output].get(position);
            match self.verdict(output, position, got)? {
                Verdict::Match => {
                    report.matched += 1;
                    report.non_finite += usize::from(!got.to_f64().is_finite());
                }
                Verdict::Mismatch(mismatch) => return Err(mismatch.into()),
                Verdict::IllConditioned => report.ill_conditioned += 1,
                Verdict::OutOfBudget => report.out_of_budget += 1,
            }
        }
        Ok(report)
    }

    fn check_types(&self, results: &[Tensor]) -> Result<(), JudgeError> {
        let primitives = self.outputs.iter().map(|output| &self.primitives[output.primitive]);
        let expected: Vec<_> =
            primitives.map(|primitive| Type::new(primitive.dtype, &primitive.shape[..])).collect();
        let got: Vec<_> = results.iter().map(Tensor::ty).collect();
        if expected == got {
            return Ok(());
        }
        let [expected, got] = [expected, got].map(|types| {
            format!("({})", Vec::from_iter(types.iter().map(Type::to_string)).join(", "))
        });
        Err(JudgeError::Types { expected, got })
    }

    /// Whether the range is narrow beside the element, or beside its neighbours if it has cancelled.
    fn is_telling(&mut self, output: usize, expected: Estimate) -> Result<bool, GraphError> {
        let dtype = self.primitives[self.outputs[output].primitive].dtype;
        let width = expected.high - expected.low;
        if expected.is_exact() || expected.may_be_nan || !dtype.is_float() || !width.is_finite() {
            return Ok(expected.is_exact());
        }
        let least_size = width / self.telling_width;
        let underflow = Carrier::of(dtype).least_normal / Carrier::of(dtype).epsilon;
        Ok(least_size <= expected.magnitude().max(underflow) / 2.0
            || least_size <= self.typical_size(output)?)
    }

    /// The median size of a few finite, nonzero elements, or 0 if there are none.
    fn typical_size(&mut self, output: usize) -> Result<f64, GraphError> {
        if let Some(size) = self.outputs[output].typical_size {
            return Ok(size);
        }
        let mut sizes = Vec::new();
        for position in self.sample(output, TYPICAL_SAMPLES) {
            let element =
                self.memo.element(&self.primitives, self.outputs[output].primitive, position)?;
            sizes.extend(element.map(|element| element.value.to_f64().abs()));
        }
        sizes.retain(|size| size.is_normal());
        sizes.sort_by(f64::total_cmp);
        let median = sizes.get(sizes.len() / 2).copied().unwrap_or(0.0);
        Ok(*self.outputs[output].typical_size.insert(median))
    }
}

fn coordinates(shape: &[usize], mut position: usize) -> Vec<usize> {
    let mut coordinates = shape.to_vec();
    for size in coordinates.iter_mut().rev() {
        (*size, position) = (position % *size, position / *size);
    }
    coordinates
}
